"""Cached launches that all layers share.

An operation keeps its launches with its `PagedCache`, so each layer would plan a new batch for itself. Here the cache's
tensor is one more argument whose address may change, and only a step's first layer plans.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import PagedCache
from ..runtime import LaunchCache

_launches = LaunchCache()


class Cache(NamedTuple):
    """One of vLLM's KV caches. `call` takes it in place of a `PagedCache`."""

    rows: Any
    latent_dim: int
    format: str | None
    scale: float = 1.0

    def paged(self) -> PagedCache:
        return PagedCache.from_rows(self.rows, latent_dim=self.latent_dim, format=self.format, scale=self.scale)


def call(operation: Callable[..., tuple[Any, ...] | None], *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
    """Calls one operation. Arguments that are neither tensors nor a `Cache` must be hashable.

    A replay does not check again that an output lies apart from the inputs.
    """
    values = *arguments, *keywords.values()
    tensors = [
        each.rows if type(each) is Cache else each if isinstance(each, torch.Tensor) else None for each in values
    ]
    settings = [
        each if tensor is None else type(each) is Cache and each[1:]
        for each, tensor in zip(values, tensors, strict=True)
    ]

    def run(*arrays: Any) -> tuple[Any, ...]:
        given = [
            each if array is None else each._replace(rows=array).paged() if type(each) is Cache else array
            for each, array in zip(values, arrays, strict=True)
        ]
        return operation(*given[: len(arguments)], **dict(zip(keywords, given[len(arguments) :], strict=True))) or ()

    return _launches.call(run, tensors, (operation, *keywords, *settings), ())
