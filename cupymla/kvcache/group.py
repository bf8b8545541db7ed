"""The caches that a layer needs, as the layer states them."""

from __future__ import annotations

from typing import NamedTuple

from ..specs.formats import FLOATS
from .cache import PagedCache


class CacheSpec(NamedTuple):
    """One cache of a layer."""

    latent_dim: int
    rope_dim: int
    dtype: str
    """What the layer computes in."""
    tokens_per_row: int = 1
    window: int | None = None
    """The latest tokens whose rows are read; None for all."""

    def allocate(self, num_pages: int, page_size: int, format: str | None, scale: float, device: str) -> PagedCache:
        if self.tokens_per_row != 1 or self.window is not None:
            raise NotImplementedError("a BlockManager gives every token a row, and keeps them all")
        return PagedCache(
            num_pages,
            page_size,
            latent_dim=self.latent_dim,
            rope_dim=self.rope_dim,
            format=self.dtype if format is None else format,
            dtype=None if format in FLOATS else self.dtype,
            scale=scale,
            device=device,
        )


class CacheGroup(NamedTuple):
    """They share one block table."""

    rows: CacheSpec
    index_keys: CacheSpec | None = None

    def allocate(
        self, num_pages: int, page_size: int, format: str | None, scale: float, index_format: str | None, device: str
    ) -> PagedCache:
        """The rows' cache, which holds the others."""
        cache = self.rows.allocate(num_pages, page_size, format, scale, device)
        if self.index_keys:
            cache.index_keys = self.index_keys.allocate(num_pages, page_size, index_format, 1.0, device)
        return cache
