"""Caches in memory that a compiler owns, and hands over only for the length of a call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ..runtime import Array
from ..runtime.libraries import Library
from .cache import PagedCache, pool_of


def row_bytes(**settings: Any) -> tuple[int, dict[str, Any]]:
    """`fused_row` of a `PagedCache` with these keywords."""
    return fused_row(PagedCache(1, 1, **settings, device="cpu"))


def fused_row(sample: PagedCache) -> tuple[int, dict[str, Any]]:
    """The width in bytes of the array that `from_rows` takes for a cache like this, and the keywords to give it."""
    names = "latent_dim", "format", "scale", "dtype"
    width = pool_of(sample).format.row_bytes(sample.latent_dim, sample.rope_dim, sample.dtype)
    return width, {name: getattr(sample, name) for name in names}


class _Part(NamedTuple):
    buffer: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


class Layout(NamedTuple):
    """All about a cache but where its buffers lie."""

    parts: tuple[_Part, ...]
    format: str
    scale: float
    dtype: str

    @classmethod
    def of(cls, cache: PagedCache, locate: Callable[[Array], tuple[int, int]]) -> Layout:
        """`locate` gives the number of the buffer that holds a part, and the part's offset there in bytes."""
        parts = tuple(_Part(*locate(each), each.shape, each.strides, each.dtype) for each in pool_of(cache).parts)
        return cls(parts, cache.format, cache.scale, cache.dtype)


@functools.lru_cache(maxsize=1024)
def cache_at(layout: Layout, addresses: tuple[int, ...], device: int, library: Library) -> PagedCache:
    """Remembered for its cached launches, which hold as long as the addresses do. It keeps no memory alive."""
    latent, rope, scales = (
        Array(addresses[part.buffer] + part.offset, part.shape, part.strides, part.dtype, device, library, None)
        for part in layout.parts
    )
    return PagedCache.from_parts(
        latent, rope, scales if scales.shape[2] else None, format=layout.format, scale=layout.scale, dtype=layout.dtype
    )
