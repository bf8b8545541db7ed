"""How a function becomes an operator in `torch.ops.cupymla`, and how arguments become an operator's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LIBRARY = torch.library.Library("cupymla", "DEF")
_NUMPY = np.generic, np.ndarray


def operator(
    results: Callable[..., Any], *, mutates: tuple[str, ...] = (), reads_host: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register an annotated function. `results` takes its arguments, and makes empty tensors like its results.

    A CUDA graph freezes what a call reads on the host, so the compiler must leave such calls out of its own graphs.
    They go to a second overload, `host`, which says so. An operator that always `reads_host` says so in both.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        name, schema = function.__name__.lstrip("_"), torch.library.infer_schema(function, mutates_args=mutates)
        for overload, unsafe in ((name, reads_host), (f"{name}.host", True)):
            tags = [torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides, *[torch.Tag.cudagraph_unsafe] * unsafe]
            _LIBRARY.define(overload + schema, tags=tags)
            _LIBRARY.impl(overload, function, "CompositeExplicitAutograd")
            _LIBRARY.impl(overload, torch.library.fallthrough_kernel, "Autograd")  # results are outside autograd
            torch.library.register_fake(f"cupymla::{overload}", results, lib=_LIBRARY)
        usual, host = getattr(torch.ops.cupymla, name).default, getattr(torch.ops.cupymla, name).host

        def call(*arguments: Any) -> Any:
            if any(isinstance(each, _NUMPY) for each in arguments):  # scalars, which the compiler reads at each call
                return host(*[each.item() if isinstance(each, _NUMPY) else each for each in arguments])
            items = [item for each in arguments for item in (each if isinstance(each, list) else [each])]
            mixed = arguments[0].is_cuda and any(isinstance(each, Tensor) and each.is_cpu for each in items)
            return host(*arguments) if mixed else usual(*arguments)

        return call

    return register


def require_tensors(**arguments: object) -> None:
    """The first must be a tensor, and the others tensors or None."""
    for index, (name, value) in enumerate(arguments.items()):
        if not isinstance(value, Tensor) and (value is not None or not index):
            raise TypeError(f"{name}: expected a torch tensor, got {type(value).__name__}")


def metadata(**arguments: Any) -> list[Any]:
    """Lists and NumPy arrays as tensors on the host. Tensors and None stay."""
    return [_as_tensor(value, name) for name, value in arguments.items()]


def _as_tensor(value: Any, name: str) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())  # which may be read-only or reversed, and torch takes neither
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name}: expected a torch tensor, a NumPy array or a list, got {type(value).__name__}")
    values, kinds = _plain(value)
    return torch.tensor(values, dtype=torch.float64 if float in kinds else torch.int64, device="cpu")


def _plain(value: Any) -> tuple[Any, list[type]]:
    """Nested lists of `signed` numbers, and the types of those."""
    if not isinstance(value, list | tuple):
        return signed(value), [float if isinstance(value, float | np.floating) else int]
    pairs = [_plain(each) for each in value]
    return [each for each, _ in pairs], [kind for _, kinds in pairs for kind in kinds]


def signed(value: Any) -> Any:
    """An unsigned seed or mask as the int64 of the same bits."""
    return value - 2**64 if isinstance(value, int) and value >= 2**63 else value
