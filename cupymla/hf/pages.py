"""The caches of a model's layers on one device, in torch's memory, which grow as they fill."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import runtime
from ..kvcache.borrowed import fused_row
from ..kvcache.cache import PagedCache, group_of, pool_of
from ..kvcache.group import CacheGroup, CacheSettings
from ..kvcache.manager import BlockManager, Ledger
from ..kvcache.steps import Step
from ..specs.pool import Memory

PAGE_SIZE = 64
_COMPRESSED_PAGE_SIZE = 256
"""In tokens, of which 64 index keys are made."""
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

    def new_cache(self, num_pages: int, page_size: int, num_states: int | None, rollback: int) -> PagedCache:
        """Of zeros, since columns that no layer writes are exported too."""
        return self.cache([each.zero_() for each in self.memory(num_pages, page_size)])

    def resized(self, memory: list[torch.Tensor], pages: int, states: int) -> PagedCache:
        """On `memory`, whose tensors are made or replaced one at a time, and keep what they hold."""
        memory[:] = memory or self.memory(0)
        for place in range(len(memory)):
            memory[place] = _resized(memory[place], pages)
        return self.cache(memory)


class StatefulKind(NamedTuple):
    """What an attention module caches that keeps a state for each sequence."""

    device: str
    group: CacheGroup
    settings: CacheSettings
    """All but the numbers of pages and states."""
    pools_keys: bool = True

    def allocate(self, settings: CacheSettings, provide: Callable[[int, int], torch.Tensor]) -> PagedCache:
        memory = Memory(runtime.parse_device(self.device), lambda *shape: runtime.view(provide(*shape), "cache"))
        return self.group.allocate(settings, memory)

    def empty(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.uint8, device=self.device)

    def new_cache(self, num_pages: int, page_size: int, num_states: int | None, rollback: int) -> PagedCache:
        sizes = self.settings._replace(
            num_pages=num_pages, page_size=page_size, num_states=num_states, rollback=rollback
        )
        return self.allocate(sizes, self.empty)

    def resized(self, memory: list[torch.Tensor], pages: int, states: int) -> PagedCache:
        places = itertools.count()

        def provide(count: int, size: int) -> torch.Tensor:
            if (place := next(places)) == len(memory):
                memory.append(self.empty(count, size))
            memory[place] = _resized(memory[place], count)
            return memory[place]

        return self.allocate(self.settings._replace(num_pages=pages, num_states=states), provide)


Kind = RowKind | StatefulKind


def kind_of(group: CacheGroup, settings: CacheSettings, device: str, has_window: bool) -> Kind:
    sample = group.allocate(settings, Memory(runtime.HOST))  # which refuses a format that does not suit
    if group.rings:
        return StatefulKind(device, group, settings._replace(page_size=_COMPRESSED_PAGE_SIZE))
    return RowKind.of(sample, has_window)._replace(device=device)


class Pages:
    """Caches and a manager hold addresses. They are made anew whenever the memory moves, by growing or in a copy."""

    def __init__(self, kinds: Mapping[int, Kind]) -> None:
        self._kinds = kinds
        self._memory: dict[int, list[torch.Tensor]] = {index: [] for index in kinds}
        self.caches: dict[int, PagedCache] = {}
        self._manager: BlockManager | None = None
        self._ledger = Ledger()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"caches": {}, "_manager": None}

    @property
    def manager(self) -> BlockManager:
        return self._manager or self._resize(
            max(self._ledger.allocator.num_pages, 1), max(self._ledger.states.num_pages, 1)
        )

    def _resize(self, pages: int, states: int) -> BlockManager:
        """One layer at a time, so that only that one exists twice. If memory runs out, nothing is lost."""
        self.caches, self._manager = {}, None
        self.caches = {index: self._kinds[index].resized(parts, pages, states) for index, parts in self._memory.items()}
        self._manager = self._ledger.manager(*self.caches.values())
        return self._manager

    def advance(self, new_tokens: Mapping[Any, int]) -> Step:
        missing = self.manager.pages_needed(new_tokens) - self.manager.free_pages
        free_states = self.manager.free_states
        missing_states = 0 if free_states is None else self.manager.states_needed(new_tokens) - free_states
        pages, states = self._ledger.allocator.num_pages, self._ledger.states.num_pages
        if missing > 0:
            pages += missing + max(int((pages + missing) * _SPARE_SHARE), _SPARE_PAGES * len(new_tokens))
        if missing > 0 or missing_states > 0:
            self._resize(pages, states + max(missing_states, 0))
        return self.manager.advance(new_tokens)

    def can_truncate(self, seq_id: Hashable, length: int) -> bool:
        return not 0 < length < self._ledger.sequences[seq_id].earliest

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def thin(self, seq_id: Hashable, kept: np.ndarray) -> None:
        """Keep only these of a sequence's tokens, and move them together."""
        in_place, thinned = int((kept == np.arange(len(kept))).sum()), object()
        if in_place == len(kept):
            return self.manager.truncate(seq_id, in_place)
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


def _resized(rows: torch.Tensor, count: int) -> torch.Tensor:
    if len(rows) == count:
        return rows
    made = rows.new_empty((count, *rows.shape[1:]))
    made[: len(rows)] = rows[:count]
    return made
