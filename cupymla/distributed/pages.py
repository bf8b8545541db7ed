"""Sequences whose pages are dealt out to the ranks in turn.

The pages of one number on all ranks make one wide page, of which each rank holds a stripe. Tables and slots count
wide pages, so they are the same on every rank, and the ranks' managers agree without a word between them.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable
from typing import Any

import torch

from .. import runtime
from ..kvcache.cache import PagedCache, pool_of
from ..kvcache.manager import BlockManager
from ..specs import checks
from .groups import as_tensor, place_in


class SpreadCache:
    """This rank's `local` cache as its part of one that spans `group`. All ranks' caches must be alike."""

    def __init__(self, local: PagedCache, group: Any = None) -> None:
        self.rank, self.ranks = place_in(group)
        self.local, self.group = local, group
        self.page_size = pool_of(local).page_size * self.ranks
        """Of a wide page."""

    def __copy__(self) -> SpreadCache:
        """As for a `PagedCache`, a copy has memory of its own. Only the default group can be copied."""
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        return f"<SpreadCache, rank {self.rank} of {self.ranks}, in {self.local!r}>"

    def rank_of(self, tokens: Any) -> Any:
        """The rank that holds a token, from its index in its sequence or from its slot: a number, or an array."""
        return tokens // self.local.page_size % self.ranks

    def held(self, lengths: torch.Tensor) -> torch.Tensor:
        """How many of a sequence's first `lengths` tokens this rank holds."""
        size, lengths = self.local.page_size, lengths.clamp(min=0)
        return lengths // self.page_size * size + (lengths % self.page_size - self.rank * size).clamp(0, size)

    def local_slots(self, slots: Any) -> torch.Tensor:
        """The slots in `local`, as for `prolog`: -1 for padding, and for what another rank holds."""
        checked = runtime.integers(slots, "slots")
        with runtime.ExecContext({"cache": pool_of(self.local).latent, "slots": checked}, shared=True) as ctx:
            checks.slots(ctx, checked, self.local.num_pages * self.page_size)
        wide = as_tensor(checked, slots)
        return torch.where((wide >= 0) & (self.rank_of(wide) == self.rank), self.held(wide), -1)

    def write(self, latent: Any, rope: Any, slots: Any) -> None:
        """As `PagedCache.write`. Every rank is given all rows, and stores its own."""
        self.local.write(latent, rope, self.local_slots(slots))


def spread(cache: object) -> SpreadCache:
    if not isinstance(cache, SpreadCache):
        raise TypeError(f"cache: expected a SpreadCache, got {type(cache).__name__}")
    return cache


class SpreadManager(BlockManager):
    """A `BlockManager` of the wide pages of `SpreadCache`s. It does not communicate."""

    def __init__(self, *caches: SpreadCache) -> None:
        super().__init__(*(spread(cache).local for cache in caches))
        if len(places := {(cache.rank, cache.ranks) for cache in caches}) > 1:
            raise ValueError(f"caches: expected the same (rank, ranks) in all, got {sorted(places)}")
        self._page_size = caches[0].page_size  # and copying a wide page is copying the local one, on every rank

    def keep(self, seq_id: Hashable, path: Any) -> None:
        raise NotImplementedError("keep would move rows between ranks: truncate, and write the kept tokens again")
