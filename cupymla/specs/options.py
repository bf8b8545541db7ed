"""The options of each operation: all its arguments that are not arrays, checked once and passed on whole.

Each field has the name of a keyword of the public function, and a test holds the adapters to them.
Sampling's settings may be arrays, and travel as `requests.Requests`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from . import checks

FORMS = ("expanded", "absorbed")


def _window(window: Any) -> int | None:
    return None if window is None else min(checks.count(window, "window", 1), checks.LONGEST)


class AttentionOptions(NamedTuple):
    scale: float
    causal: bool = True

    @classmethod
    def checked(cls, scale: Any, causal: Any) -> AttentionOptions:
        return cls(checks.real(scale, "scale"), bool(causal))


class DecodeOptions(NamedTuple):
    scale: float
    causal: bool = True
    shared_prefix: int = 0
    batch_invariant: bool = False
    fp8_queries: bool = False
    window: int | None = None

    @classmethod
    def checked(
        cls, scale: Any, causal: Any, shared_prefix: Any, batch_invariant: Any, fp8_queries: Any, window: Any
    ) -> DecodeOptions:
        scale, prefix = checks.real(scale, "scale"), checks.count(shared_prefix, "shared_prefix")
        if prefix and batch_invariant:
            raise ValueError(f"shared_prefix: expected 0 if batch_invariant, as it depends on the batch, got {prefix}")
        return cls(scale, bool(causal), prefix, bool(batch_invariant), bool(fp8_queries), _window(window))


class SparseOptions(NamedTuple):
    scale: float
    batch_invariant: bool = False

    @classmethod
    def checked(cls, scale: Any, batch_invariant: Any) -> SparseOptions:
        return cls(checks.real(scale, "scale"), bool(batch_invariant))


class PrefillOptions(NamedTuple):
    scale: float
    budget: int
    form: str | None = None
    window: int | None = None

    @classmethod
    def checked(cls, scale: Any, budget: Any, form: Any, window: Any) -> PrefillOptions:
        scale, budget = checks.real(scale, "scale"), min(checks.count(budget, "budget", 1), checks.LONGEST)
        if form is not None and form not in FORMS:
            raise ValueError(f'form: expected "expanded", "absorbed" or None, got {form!r}')
        if form == "expanded" and window is not None:
            raise ValueError('form: expected "absorbed" or None beside a window, got "expanded"')
        return cls(scale, budget, form if window is None else "absorbed", _window(window))
