"""Paged latents behind transformers' `DynamicCache`, and the layers that stand for pages in any cache.

transformers sees a rectangle: a row for each sequence and a column for each token, padding included. Only the tokens
that the attention mask shows are cached.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from transformers import cache_utils
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    StaticLayer,
    StaticSlidingWindowLayer,
)

from ..kvcache.cache import PagedCache
from ..kvcache.group import ROLLBACK
from ..kvcache.steps import Step
from .pages import Kind, Pages, RowKind, StatefulKind
from .static import StaticStore

_SPARSE_LAYER, _STATIC_SPARSE_LAYER = (
    vars(cache_utils).get(f"{kind}IndexedLayer") or vars(cache_utils)[f"{kind}CompressedLayer"]
    for kind in ("Dynamic", "Static")
)
"""Up to transformers 5.25, and from 5.26 on."""
_EMPTY_LAYER = vars(cache_utils).get("DummyLayer")
"""Of a module that reads another's cache, in the versions that have such."""


class Store:
    """What all the layers of one cache hold. A call's tokens count only from `commit` on."""

    def __init__(self, kinds: Mapping[int, Kind]) -> None:
        self.kinds = kinds
        self.clear()

    def clear(self) -> None:
        self.pages = {
            device: Pages({index: kind for index, kind in self.kinds.items() if kind.device == device})
            for device in {kind.device for kind in self.kinds.values()}
        }
        self.cached = np.zeros((0, 0), bool)
        """[rows, columns]"""
        self._ids: list[int] = []
        self._backups: list[int] = []
        """Forks from before a call that adds more tokens than a state can take back."""
        self._next_id, self._uncommitted = 0, False

    @property
    def columns(self) -> int:
        return int(self.cached.shape[1])

    @property
    def caches(self) -> dict[int, PagedCache]:
        return {index: cache for pages in self.pages.values() for index, cache in pages.caches.items()}

    def _new_id(self) -> int:
        self._next_id += 1
        return self._next_id

    def _truncate(self, columns: int) -> None:
        if not columns:
            return self.clear()
        self._check_lengths(self.cached[:, :columns])
        self.cached, self._uncommitted = self.cached[:, :columns], False
        for seq_id, row in zip(self._ids, self.cached, strict=True):
            for pages in self.pages.values():
                pages.manager.truncate(seq_id, int(np.count_nonzero(row)))

    def _check_lengths(self, mask: np.ndarray) -> None:
        lengths = list(zip(self._ids, mask.sum(1).tolist(), strict=True))
        if not all(pages.can_truncate(*each) for pages in self.pages.values() for each in lengths):
            raise ValueError(
                f"this model's cache can drop only the last {ROLLBACK} tokens that it has held, or all of them. "
                "Use a copy of the cache from before, or hf.new_caches with a larger rollback"
            )

    def _free(self, ids: Sequence[int]) -> None:
        for seq_id in ids:
            for pages in self.pages.values():
                pages.manager.free(seq_id)

    def _settle(self) -> None:
        """Forgets the tokens of a call that failed."""
        if self._backups:
            self._free(self._ids)
            self._ids, self._backups = self._backups, []
        if self._uncommitted:
            self._truncate(self.columns)

    def show(self, mask: np.ndarray) -> None:
        """Makes the cached tokens those that `mask [rows, columns]` shows."""
        self._settle()
        if not self.columns or np.array_equal(mask, self.cached):
            return
        if len(mask) != len(self.cached):
            raise ValueError(f"past_key_values: expected a cache of {len(mask)} sequences, got {len(self.cached)}")
        for row, column in np.argwhere(mask & ~self.cached)[:1]:
            raise ValueError(
                f"attention_mask: expected 0 at [{row}, {column}], since an earlier mask hid that token and it is "
                "not cached, got 1 or no mask"
            )
        hidden_before = np.logical_or.accumulate(self.cached & ~mask, 1)
        if (hidden_before & mask).any() and any(kind.pools_keys for kind in self.kinds.values()):
            raise ValueError(
                "attention_mask: expected it to hide only the last of a sequence's cached tokens, since this model "
                "pools the keys of adjacent ones"
            )
        self._check_lengths(mask)
        for row in np.flatnonzero((mask != self.cached).any(1)):
            for pages in self.pages.values():
                pages.thin(self._ids[row], np.flatnonzero(mask[row, self.cached[row]]))
            self.cached[row] = mask[row]

    def advance(self, counts: Sequence[int]) -> dict[str, Step]:
        """By device. Every device's manager is told the same, so a token has the same slot on all."""
        self._ids, self._uncommitted = self._ids or [self._new_id() for _ in counts], True
        if (
            self.columns
            and max(counts) > ROLLBACK
            and any(isinstance(each, StatefulKind) for each in self.kinds.values())
        ):
            self._backups = [self._new_id() for _ in self._ids]
            for pages in self.pages.values():
                for seq_id, backup in zip(self._ids, self._backups, strict=True):
                    pages.manager.fork(seq_id, backup)
        new_tokens = dict(zip(self._ids, counts, strict=True))
        return {device: pages.advance(new_tokens) for device, pages in self.pages.items()}

    def commit(self, mask: np.ndarray) -> None:
        self._free(self._backups)
        self.cached, self._uncommitted, self._backups = mask, False, []

    def crop(self, columns: int) -> None:
        self._settle()
        if columns < self.columns:
            self._truncate(max(columns, 0))

    def select(self, rows: Any) -> None:
        """The rows become those at these indices, which may repeat. Nothing is copied until it is written."""
        self._settle()
        if not self.columns:
            return
        chosen = torch.arange(len(self._ids))[rows.cpu() if isinstance(rows, torch.Tensor) else rows].tolist()
        unused, ids = set(self._ids), []
        for source in (self._ids[row] for row in chosen):
            ids.append(source if source in unused else self._new_id())
            for pages in () if source in unused else self.pages.values():
                pages.manager.fork(source, ids[-1])
            unused.discard(source)
        self._free(sorted(unused))
        self._ids, self.cached = ids, self.cached[chosen]


class PagedLayer(CacheLayerMixin):  # type: ignore[misc, no-untyped-call]
    """A cache passes each request to all of its layers. The one that `leads` carries it out for the whole store."""

    is_sliding, is_croppable = False, True

    def __init__(self, store: Store | StaticStore, leads: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.store, self._leads, self.is_initialized = store, leads, True

    def update(self, *arguments: object, **keywords: object) -> NoReturn:
        raise ValueError("past_key_values: expected a cache of keys and values, got one that a patched model filled")

    lazy_initialization = update_indexer = update

    @property
    def keys(self) -> NoReturn:
        raise TypeError(
            "a patched model's cache holds pages of latents, and has no keys or values to read or replace: "
            "use copy.deepcopy(cache) for a copy"
        )

    @keys.setter
    def keys(self, tensor: object) -> None:
        if tensor is not None:  # None comes from the base class's constructor
            self.keys  # noqa: B018

    values = indexer_keys = keys

    def offload(self) -> NoReturn:
        raise TypeError("a patched model's cache cannot be offloaded: its pages stay on the model's device")

    def prefetch(self) -> None:
        """The pages never left their device."""

    def get_seq_length(self) -> int:
        return self.store.columns

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.store.columns + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self.store.clear()

    def crop(self, tokens_to_remove: int) -> None:
        """As in transformers, a negative number of columns to remove, or a positive one to keep."""
        if self._leads and (count := int(tokens_to_remove)):
            self.store.crop(count if count > 0 else self.store.columns + count)

    def batch_select_indices(self, indices: Any) -> None:
        if self._leads:
            self.store.select(indices)

    def reorder_cache(self, beam_idx: Any) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.store.cached)).repeat_interleave(repeats))


class StaticPagedLayer(PagedLayer):  # type: ignore[no-untyped-call]
    is_compileable = True
    store: StaticStore

    @property
    def max_cache_len(self) -> int:
        return self.store.capacity

    def get_seq_length(self) -> Any:
        """A tensor, as for transformers' own, so that the compiler does not freeze it."""
        return self.store.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.store.capacity, 0

    def get_max_length(self) -> int:
        return self.store.capacity


def static_store(cache: object, index: int) -> StaticStore | None:
    """If a patched model has already used this static cache, whose layer of that index is an MLA layer."""
    layer = cache.layers[index] if isinstance(cache, Cache) and index < len(cache.layers) else None
    return layer.store if isinstance(layer, StaticPagedLayer) else None


def store_of(cache: object, kinds: Mapping[int, Kind], rows: int) -> Store | StaticStore:
    """The store behind a cache. An empty one is given a new store, in place of its attention layers."""
    if not isinstance(cache, Cache) or cache.offloading:
        got = "one that offloads" if isinstance(cache, Cache) else type(cache).__name__
        raise ValueError(f"past_key_values: expected a DynamicCache or StaticCache that stays on its device, got {got}")
    first = min(kinds)
    if first < len(cache.layers) and isinstance(layer := cache.layers[first], PagedLayer):
        if layer.store.kinds == kinds and len(layer.store.cached) == rows:
            return layer.store
        if layer.store.columns:
            if layer.store.kinds != kinds:
                raise ValueError("past_key_values: expected a cache of this model's layers, device, dtype and format")
            return layer.store
    layers: list[Any] = list(cache.layers)
    if cache.layer_class_to_replicate:
        layers += [cache.layer_class_to_replicate() for _ in range(len(layers), max(kinds) + 1)]
    if len(layers) <= max(kinds):
        raise ValueError(f"past_key_values: expected a cache of {max(kinds) + 1} layers, got {len(layers)}")
    static = StaticSlidingWindowLayer, StaticLayer, _STATIC_SPARSE_LAYER, StaticPagedLayer
    dynamic = DynamicSlidingWindowLayer, DynamicLayer, _SPARSE_LAYER, PagedLayer
    is_static = type(layers[first]) in static
    filled = [index for index in kinds if type(layers[index]) is not _EMPTY_LAYER]
    plain = {index: kind for index, kind in kinds.items() if isinstance(kind, RowKind)}
    if len(plain) < len(kinds) and any(layers[index].is_compileable for index in filled):
        raise ValueError("past_key_values: expected a DynamicCache, since this model keeps a state, got a static one")
    for index in filled:
        sliding, *others = static if is_static else dynamic
        slides = (
            type(layers[index]) is sliding and plain[index].has_window
            if index in plain
            else isinstance(layers[index], sliding)
        )
        if type(layers[index]) not in others and not slides:
            raise ValueError(
                f"past_key_values: expected a DynamicCache or StaticCache, got one of {type(layers[index]).__name__}s. "
                "patch(model, format=...) quantises the pages"
            )
        if layers[index].get_seq_length():
            raise ValueError("past_key_values: expected an empty cache or a patched model's, got an unpatched model's")
    store = (
        StaticStore(plain, rows, max(layers[index].max_cache_len for index in filled)) if is_static else Store(kinds)
    )
    for index in kinds:
        layers[index] = (StaticPagedLayer if is_static else PagedLayer)(store, index == first)
    cache.layers = layers
    return store
