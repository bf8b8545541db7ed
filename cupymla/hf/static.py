"""Paged latents behind transformers' `StaticCache`.

Each sequence owns a run of pages from the start, and what the cache holds is recorded on the device. So a step of one
token for each sequence needs nothing from the host, and the compiler can trace it and replay it as a CUDA graph.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kvcache.cache import PagedCache
from ..kvcache.steps import Step
from .batch import cos_and_sin
from .pages import PAGE_SIZE, RowKind

_OTHER_MASK = "attention_mask: expected it to show just the tokens that a static cache's earlier masks showed"


def padded_mask(attention_mask: Tensor | None, cache: Any = None, past_key_values: Any = None, **others: object) -> Any:
    """In place of the mask of [queries, keys] that `generate` makes for a static cache. It has one shape throughout."""
    if attention_mask is None:
        return None
    longest = max(getattr(each, "max_cache_len", 0) for each in (past_key_values if cache is None else cache).layers)
    return torch.nn.functional.pad(attention_mask != 0, (0, max(longest - attention_mask.shape[1], 0)))


class StaticStore:
    """What all the layers of one cache hold. A call's tokens count only from its end on."""

    def __init__(self, kinds: Mapping[int, RowKind], rows: int, capacity: int) -> None:
        self.kinds, self.capacity, pages = kinds, capacity, -(-capacity // PAGE_SIZE)
        self.labels = {index: repr(kind) for index, kind in kinds.items()}
        self.memory = {index: kind.memory(rows * pages) for index, kind in kinds.items()}
        device = kinds[min(kinds)].device
        self.table = torch.arange(rows * pages, dtype=torch.int32, device=device).view(rows, pages)
        self.cached = torch.zeros((rows, capacity), dtype=torch.bool, device=device)
        self.length = torch.zeros((), dtype=torch.int64, device=device)
        """In columns."""
        for each in (self.table, self.cached, self.length, *(each for parts in self.memory.values() for each in parts)):
            torch._dynamo.mark_static_address(each)
        self._caches: dict[int, PagedCache] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_caches": {}}  # a copy has its own addresses

    @property
    def columns(self) -> int:
        return int(self.length)

    @property
    def caches(self) -> dict[int, PagedCache]:
        self._caches = self._caches or {index: self.kinds[index].cache(each) for index, each in self.memory.items()}
        return self._caches

    def show(self, mask: np.ndarray) -> None:
        if len(mask) != len(self.cached):
            raise ValueError(f"past_key_values: expected a cache of {len(mask)} sequences, got {len(self.cached)}")
        if not np.array_equal(mask, self.cached[:, : mask.shape[1]].cpu()):
            raise ValueError(_OTHER_MASK)

    def check_room(self, columns: int) -> None:
        if columns > self.capacity:
            raise ValueError(f"past_key_values: expected a max_cache_len of at least {columns}, got {self.capacity}")

    def advance(self, counts: Sequence[int]) -> dict[str, Step]:
        """By device."""
        seq_lens, cu_q_lens = self.cached.sum(1).cpu().numpy() + counts, np.cumsum([0, *counts])
        rows = np.arange(len(counts)).repeat(counts)
        positions = np.arange(len(rows)) + (seq_lens - cu_q_lens[1:])[rows]
        of_tokens = torch.from_numpy(np.stack([rows * self.table.shape[1] * PAGE_SIZE + positions, positions]))
        steps = {}
        for device in {kind.device for kind in self.kinds.values()}:
            slots, its_positions = of_tokens.to(device)
            steps[device] = Step(self.table.to(device), seq_lens, cu_q_lens, slots, its_positions, None)
        return steps

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def commit(self, mask: np.ndarray) -> None:
        self.cached[:, : mask.shape[1]] = torch.from_numpy(mask)
        self.length.fill_(mask.shape[1])

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def crop(self, columns: int) -> None:
        if columns < self.columns:
            self.cached[:, max(columns, 0) :] = False
            self.length.fill_(max(columns, 0))

    def clear(self) -> None:
        self.crop(0)

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def select(self, rows: Any) -> None:
        """The rows become those at these indices. They are copied, so that no address changes."""
        chosen = torch.arange(len(self.cached))[rows.cpu() if isinstance(rows, Tensor) else rows]
        if len(chosen) != len(self.cached):
            raise ValueError(f"a static cache keeps its {len(self.cached)} sequences, and cannot have {len(chosen)}")
        used = -(-self.columns // PAGE_SIZE)
        pages = (each.unflatten(0, self.table.shape)[:, :used] for parts in self.memory.values() for each in parts)
        for each in (self.cached, *pages):
            each.copy_(each[chosen.to(each.device)])


class StaticStep(NamedTuple):
    """One new token for each sequence, in operations that the compiler traces."""

    store: StaticStore
    shown: Tensor
    """bool [rows, 1]: whether the new token is no padding."""
    seq_lens: Tensor
    slots: Tensor

    @classmethod
    def of(cls, store: StaticStore, mask: Tensor | None) -> StaticStep:
        cached, columns = store.cached, torch.arange(store.capacity, device=store.cached.device)
        whole = torch.ones_like(cached)
        if mask is not None:
            whole = torch.nn.functional.pad(mask.to(cached.device) != 0, (0, store.capacity - mask.shape[1]))
        room = store.capacity if mask is None else min(store.capacity, mask.shape[1])
        torch._assert_async(store.length < room, "the static cache is full, or attention_mask is too short")
        torch._assert_async(((whole & (columns < store.length)) == cached).all(), _OTHER_MASK)
        shown = (whole & (columns == store.length)).any(1)
        before = cached.sum(1)
        slots = torch.where(shown, store.table[:, 0].long() * PAGE_SIZE + before, -1)
        return cls(store, shown[:, None], before + shown, slots)

    @property
    def capacity(self) -> int:
        """Of a sequence's pages."""
        return int(self.store.table.shape[1] * PAGE_SIZE)

    def for_layer(self, index: int, x: Tensor, embeddings: Any, positions: Any) -> tuple[list[Tensor], str, list[Any]]:
        """A layer's memory, the kind of its rows, and the arrays of a `Step` with cos and sin after them."""

        def pack(values: Tensor) -> Tensor:
            return values[:, 0].expand(len(x), *values.shape[2:]).contiguous().to(x.device)

        own = (self.seq_lens - 1).clamp(min=0) if positions is None else pack(positions).long()
        step = self.store.table, self.seq_lens, torch.arange(len(x) + 1, device=x.device), self.slots, own
        angles = cos_and_sin(embeddings, lambda each: pack(each).to(x.dtype))
        return self.store.memory[index], self.store.labels[index], [*[each.to(x.device) for each in step], *angles]

    def finish(self) -> None:
        self.store.cached.index_copy_(1, self.store.length[None], self.shown)
        self.store.length.add_(1)
