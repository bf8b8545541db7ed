"""The caches of a model's layers on one device, in torch's memory, which grow as they fill."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..kvcache.borrowed import fused_row
from ..kvcache.cache import PagedCache, group_of, pool_of
from ..kvcache.manager import BlockManager, Ledger
from ..kvcache.steps import Step

PAGE_SIZE = 64
_SPARE_SHARE, _SPARE_PAGES = 1 / 8, 2
"""What growing leaves free: a share of the pages in use, or so many for each sequence if that is more."""


class RowKind(NamedTuple):
    """What one attention module caches of a token."""

    device: str
    parts: list[tuple[int, dict[str, Any]]]
    """The bytes and the settings of its row, and of its indexer's key if it has one."""
    pools_keys: bool
    """Whether an index key depends on the tokens before it, which therefore cannot be dropped."""
    has_window: bool

    @classmethod
    def of(cls, sample: PagedCache, has_window: bool = False) -> RowKind:
        for each in group_of(sample):
            if pool_of(each).format.scales_apart:  # `thin` moves each row in one piece
                raise ValueError(f"format: expected one that stores a row in one piece, got {each.format!r}")
        pools_keys = bool(sample.index_keys and sample.index_keys.rope_dim)
        return cls(sample.device, [fused_row(each) for each in group_of(sample)], pools_keys, has_window)

    def memory(self, pages: int, page_size: int = PAGE_SIZE) -> list[torch.Tensor]:
        return [torch.empty((pages, page_size, size), dtype=torch.uint8, device=self.device) for size, _ in self.parts]

    def cache(self, memory: Sequence[torch.Tensor]) -> PagedCache:
        parts = zip(memory, self.parts, strict=True)
        cache, *keys = (PagedCache.from_rows(rows, **settings) for rows, (_, settings) in parts)
        cache.index_keys = keys[0] if keys else None
        return cache


class Pages:
    """Caches and a manager hold addresses. They are made anew whenever the memory moves, by growing or in a copy."""

    def __init__(self, kinds: Mapping[int, RowKind]) -> None:
        self._kinds = kinds
        self._memory = {index: kind.memory(0) for index, kind in kinds.items()}
        self.caches: dict[int, PagedCache] = {}
        self._manager: BlockManager | None = None
        self._ledger = Ledger()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"caches": {}, "_manager": None}

    @property
    def manager(self) -> BlockManager:
        return self._manager or self._resize(max(self._ledger.allocator.num_pages, 1))

    def _resize(self, count: int) -> BlockManager:
        """One layer at a time, so that only that one exists twice. If memory runs out, nothing is lost."""
        self.caches, self._manager = {}, None
        for parts in self._memory.values():
            for place in range(len(parts)):
                if len(parts[place]) != count:
                    parts[place] = _resized(parts[place], count, self._ledger.allocator.num_pages)
        self.caches = {index: self._kinds[index].cache(parts) for index, parts in self._memory.items()}
        self._manager = self._ledger.manager(*self.caches.values())
        return self._manager

    def advance(self, new_tokens: Mapping[Any, int]) -> Step:
        if (missing := self.manager.pages_needed(new_tokens) - self.manager.free_pages) > 0:
            count = self._ledger.allocator.num_pages + missing
            self._resize(count + max(int(count * _SPARE_SHARE), _SPARE_PAGES * len(new_tokens)))
        return self.manager.advance(new_tokens)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def thin(self, seq_id: Hashable, kept: np.ndarray) -> None:
        """Keep only these of a sequence's tokens, and move them together."""
        in_place, thinned = int((kept == np.arange(len(kept))).sum()), object()
        self.manager.fork(seq_id, thinned)
        try:
            self.manager.truncate(thinned, in_place)
            step, (columns, rows) = self.advance({seq_id: 0, thinned: len(kept) - in_place}), divmod(kept, PAGE_SIZE)
            slots = step.host.block_table[0, columns].astype(np.int64) * PAGE_SIZE + rows
            sources = torch.as_tensor(slots[in_place:], device=step.slots.device)
            for parts in self._memory.values():
                for part in parts:
                    part.flatten(0, 1)[step.slots] = part.flatten(0, 1)[sources]
            self.manager.free(seq_id)
            self.manager.fork(thinned, seq_id)
        finally:
            self.manager.free(thinned)


def _resized(rows: torch.Tensor, count: int, used: int) -> torch.Tensor:
    made = rows.new_empty((count, *rows.shape[1:]))
    made[:used] = rows[:used]
    return made
