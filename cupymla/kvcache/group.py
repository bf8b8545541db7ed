"""The caches that a layer needs, as the layer states them."""

from __future__ import annotations

from typing import NamedTuple

from ..specs import checks
from ..specs import pool as pools
from ..specs.formats import FLOATS
from ..specs.pool import Memory
from ..specs.trees import LARGEST_TREE
from .cache import PagedCache, cache_of, memory_of
from .states import Ring

ROLLBACK = LARGEST_TREE
"""By default. It covers the drafts of any speculative step."""
_LEAST_STATES, _TOKENS_FOR_A_STATE = 64, 16384


class CacheSettings(NamedTuple):
    """The arguments of `MLALayer.new_cache`."""

    num_pages: int
    page_size: int
    format: str | None = None
    scale: float = 1.0
    index_format: str | None = None
    num_states: int | None = None
    rollback: int = ROLLBACK

    def checked(self) -> CacheSettings:
        most = checks.LONGEST
        return self._replace(
            num_pages=checks.count(self.num_pages, "num_pages", 1, most),
            page_size=checks.count(self.page_size, "page_size", 1, most),
            num_states=None if self.num_states is None else checks.count(self.num_states, "num_states", 1, most),
            rollback=checks.count(self.rollback, "rollback", 0, most // 2),
        )


class CacheSpec(NamedTuple):
    """One paged cache of a layer."""

    latent_dim: int
    rope_dim: int
    dtype: str
    """What the layer computes in."""
    tokens_per_row: int = 1
    """0 if the layer keeps no rows beyond its rings."""

    def allocate(self, num_pages: int, page_size: int, format: str | None, scale: float, memory: Memory) -> PagedCache:
        sample = PagedCache(
            1, 1, latent_dim=self.latent_dim, rope_dim=self.rope_dim, format=self.dtype if format is None else format,
            dtype=None if format in FLOATS else self.dtype, scale=scale, device="cpu",
        )  # fmt: skip
        return cache_of(
            pools.another(memory_of(sample), num_pages, page_size, self.tokens_per_row, memory), sample.scale
        )


class RingSpec(NamedTuple):
    """A cache of each sequence's latest tokens."""

    reach: int
    """How many tokens before a new one the layer may read."""
    width: int | None = None
    """Of rows in float32. None for a window, whose rows are like the paged ones."""

    def length(self, rollback: int) -> int:
        """Attention reads a short step's own rows from the window's ring too."""
        return self.reach + max(rollback, 1 if self.width else LARGEST_TREE)


class CacheGroup(NamedTuple):
    """The paged ones share one block table, and the rings share a sequence's state."""

    rows: CacheSpec
    index_keys: CacheSpec | None = None
    rings: tuple[RingSpec, ...] = ()

    def allocate(self, settings: CacheSettings, memory: Memory) -> PagedCache:
        """The rows' cache, which holds the others."""
        num_pages, page_size, format, scale, index_format, num_states, rollback = settings.checked()
        if self.index_keys and page_size % (ratio := self.index_keys.tokens_per_row):
            raise ValueError(f"page_size: expected a multiple of the {ratio} tokens of an index key, got {page_size}")
        cache = self.rows.allocate(num_pages, page_size, format, scale, memory)
        if self.index_keys:
            cache.index_keys = self.index_keys.allocate(num_pages, page_size, index_format, 1.0, memory)
        usual = min(2 * num_pages, max(_LEAST_STATES, num_pages * page_size // _TOKENS_FOR_A_STATE))

        def ring(spec: RingSpec) -> Ring:
            rows = CacheSpec(spec.width, 0, "float32") if spec.width else self.rows._replace(tokens_per_row=1)
            made = rows.allocate(
                num_states or usual, spec.length(rollback), None if spec.width else format, scale, memory
            )
            return Ring(memory_of(made), spec.reach, rollback)

        cache._rings = tuple(map(ring, self.rings))
        return cache

    def check(self, cache: PagedCache) -> None:
        """Refuses a cache that was made for a layer of another kind."""
        rows, keys = memory_of(cache), memory_of(cache.index_keys) if cache.index_keys else None
        found = CacheGroup(
            CacheSpec(rows.latent_dim, rows.rope_dim, self.rows.dtype, rows.tokens_per_row),
            CacheSpec(keys.latent_dim, keys.rope_dim, self.rows.dtype, keys.tokens_per_row) if keys else None,
            tuple(
                RingSpec(ring.reach, spec.width and ring.pool.latent_dim)
                for ring, spec in zip(cache._rings, self.rings, strict=False)
            ),
        )
        if found != self or len(cache._rings) != len(self.rings):
            raise ValueError(
                "cache: expected one from this layer's new_cache, got one for another layer: "
                f"{found._described()}, where this has {self._described()}"
            )

    def _described(self) -> str:
        keys = f", index keys of {self.index_keys.latent_dim}" if self.index_keys else ""
        window = f" and a window of {self.rings[0].reach + 1}" if self.rings else ""
        return f"rows of {self.rows.latent_dim} at ratio {self.rows.tokens_per_row}{keys}{window}"
