"""Checks the logits and the settings that the sampling operations share."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .. import runtime
from ..runtime import Array, ExecContext, Integers
from ..specs import checks
from ..specs.requests import PADDING, Requests, Setting, split_seeds

_FILTERS = {"temperature": 1.0, "top_p": 1.0, "min_p": 0.0}
_REALS = {**_FILTERS, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_WHOLE = {"top_k": 0, "greedy": 0, "seeds": 0, "offsets": 0, "seeded": 1, "verify_lens": 2**31, "prefix_lens": 0}
"""With what None stands for."""
_RULES: dict[str, tuple[str, Callable[[np.ndarray], Any]]] = {
    "temperature": ("finite and at least 0", lambda values: (values >= 0) & (values < 3.4e38)),
    "top_p": ("in (0, 1]", lambda values: (values > 0) & (values <= 1)),
    "min_p": ("in [0, 1]", lambda values: (values >= 0) & (values <= 1)),
    "uniforms": ("in [0, 1)", lambda values: (values >= 0) & (values < 1)),
    "verify_lens": ("of at least 1", lambda values: values >= 1),
    "prefix_lens": ("of at least 0", lambda values: values >= 0),
    "repetition_penalty": ("finite and above 0", lambda values: (values > 1.2e-38) & (values < 3.4e38)),
    "presence_penalty": ("that are finite", lambda values: np.abs(values) < 3.4e38),
    "frequency_penalty": ("that are finite", lambda values: np.abs(values) < 3.4e38),
}


def logits_of(source: object) -> Array:
    logits = runtime.view(source, "logits")
    checks.floats(
        logits, "logits", ("requests", "rows", "vocabulary") if len(logits.shape) > 2 else ("rows", "vocabulary")
    )
    checks.count(logits.shape[-1], "logits' vocabulary", 1)
    return logits


def _reshaped(values: Setting, shape: tuple[int, ...], strides: tuple[int, ...]) -> Setting:
    return (
        replace(values, shape=shape, strides=strides)
        if isinstance(values, Array)
        else np.lib.stride_tricks.as_strided(values, shape, strides)
    )


def setting(source: object, name: str) -> Setting:
    """With one axis, or with none on the host."""
    if source is None:
        return np.asarray(_REALS.get(name, _WHOLE.get(name)))
    values = (
        runtime.reals(source, name)
        if name in _REALS
        else runtime.whole_numbers(source, name, name in ("seeds", "offsets"))
    )
    if len(values.shape) > 2 or values.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name}: expected a scalar, or shape (requests,) or (requests, 1), got {values.shape}")
    if values.shape[:1] in ((), (1,)):
        return values.reshape(()) if isinstance(values, np.ndarray) else replace(values, shape=(1,), strides=(0,))
    return _reshaped(values, values.shape[:1], values.strides[:1])


def check_values(ctx: ExecContext, settings: Mapping[str, Setting | None]) -> None:
    """As far as they are known."""
    for name, (wanted, holds) in _RULES.items():
        values = checks.known(ctx, settings.get(name), name)
        if values is not None and not np.all(good := holds(values)):
            raise ValueError(f"{name}: expected values {wanted}, got {values[~good].flat[0]}")


def check_tokens(ctx: ExecContext, tokens: Integers | None, name: str, vocabulary: int) -> np.ndarray | None:
    """Returns them, if they are known."""
    if (values := checks.known(ctx, tokens, name)) is not None:
        for place in np.argwhere((values < PADDING) | (values >= vocabulary))[:1]:
            got = f"{values[tuple(place)]} at {place.tolist()}"
            raise ValueError(f"{name}: expected tokens from 0 to {vocabulary - 1}, or -1 for padding, got {got}")
    return values


def by_request(logits: Array, count: int | None, settings: Mapping[str, Setting], counted_by: str = "") -> Array:
    """As [requests, rows each, vocabulary]. `count` is the number of requests, if an array, `counted_by`, tells it."""
    sizes = {name: each.shape[0] for name, each in settings.items() if each.shape not in ((), (1,))}
    rows = logits.shape[0] * (logits.shape[1] if len(logits.shape) == 3 else 1)
    if count is None:
        count = logits.shape[0] if len(logits.shape) == 3 else next(iter(sizes.values()), rows)
    if rows % count if count else rows:
        raise ValueError(
            f"{counted_by or next(iter(sizes))}: expected requests that share {rows} rows equally, got {count}"
        )
    for name, size in sizes.items():
        if size != count:
            raise ValueError(f"{name}: expected a scalar or {count} values, one for each request, got {size}")
    if len(logits.shape) == 3:
        return logits
    if not count:
        return replace(logits, shape=(0, 1, logits.shape[1]), strides=(0, *logits.strides))
    return logits.split(0, count)


class Batch:
    """`count` is the number of requests, if the caller's other arrays tell it."""

    def __init__(self, logits: Array, count: int | None, uniforms: object, **given: object) -> None:
        given["seeds"], given["seeded"] = split_seeds(given.get("seeds"), given.get("seeded"))
        self.settings = {name: setting(given.get(name), name) for name in (*_FILTERS, *_WHOLE)}
        self.logits = by_request(logits, count, self.settings)
        self.uniforms = None if uniforms is None else self._uniforms(uniforms, self.logits.shape[:2])

        if uniforms is not None and given.get("seeds") is not None:
            raise ValueError("uniforms: expected None beside seeds, got both")
        for name in ("offsets", "seeded"):
            if given.get(name) is not None and given["seeds"] is None:
                raise ValueError(f"{name}: expected None without seeds, got {name}")
        if uniforms is None and given["seeds"] is None:
            self.settings["seeded"] = np.asarray(0)

    @staticmethod
    def _uniforms(source: object, shape: tuple[int, ...]) -> Setting:
        values, rows = runtime.reals(source, "uniforms"), shape[0] * shape[1]
        if values.shape == shape:
            return values
        if values.shape not in ((), (rows,), (rows, 1)):
            raise ValueError(f"uniforms: expected shape {shape} or ({rows},), got {values.shape}")
        step = values.strides[0] if values.shape else 0
        return _reshaped(values, shape, (shape[1] * step, step))

    def ctx(self, **others: Integers | None) -> ExecContext:
        return ExecContext({"logits": self.logits, "uniforms": self.uniforms, **self.settings, **others})

    def requests(self, ctx: ExecContext) -> Requests:
        """Checks the values that are known."""
        check_values(ctx, {**self.settings, "uniforms": self.uniforms})
        settings = {name: each for name, each in self.settings.items() if name in Requests._fields}
        return Requests(self.logits, uniforms=self.uniforms, fresh_seed=secrets.randbits(63), **settings)
