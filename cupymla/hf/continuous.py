"""transformers' continuous batching, as in `generate_batch`.

It schedules the requests and owns the memory, which it shares, copies and offloads by blocks. Our rows lie in the
place of its keys, and its blocks are our pages.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchingManager
from transformers.generation.continuous_batching.model_runner import ModelRunner

from ..kvcache.cache import PagedCache
from ..kvcache.steps import Step
from ..specs.trees import LARGEST_TREE
from .batch import Batch
from .pages import Kind, RowKind

Kinds = Mapping[int, Kind]
_caches: weakref.WeakKeyDictionary[Any, dict[tuple[int, int, str], PagedCache]] = weakref.WeakKeyDictionary()
"""For each of transformers' caches, by layer, address and kind of row."""


def _plain(kind: Kind) -> RowKind:
    if not isinstance(kind, RowKind):
        raise ValueError("transformers' continuous batching has no cache for layers that keep a state: use a Step")
    return kind


def _elements(kinds: Kinds, dtype: torch.dtype) -> int:
    """Of a key that can hold our row, and keeps it aligned."""
    return int(-(-max(_plain(kind).parts[0][0] for kind in kinds.values()) // 16) * 16 // dtype.itemsize)


class _Resized:
    """A model whose config makes transformers allocate one head of our rows' width, and build no masks."""

    def __init__(self, model: Any, kinds: Kinds) -> None:
        config = copy.deepcopy(model.config)
        text = config.get_text_config()
        text.num_key_value_heads, text.head_dim = 1, _elements(kinds, model.dtype)
        text._attn_implementation = "cupymla"
        vars(self).update(model=model, config=config)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["model"], name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(vars(self)["model"], name, value)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return vars(self)["model"](*arguments, **keywords)


class _WaitingRunner(ModelRunner):
    """Synchronous batching fills a step's inputs on the current stream, and then runs the model on a stream that does
    not wait for that one. The wait cannot be in the model, whose Python does not run when a graph is replayed."""

    def compute_batch(self, *arguments: Any, **keywords: Any) -> None:
        stream = self.inputs_and_outputs.compute_stream
        if stream is not None and stream.device.type == "cuda":
            stream.wait_stream(torch.cuda.current_stream(stream.device))
        super().compute_batch(*arguments, **keywords)


class _WaitingManager(ContinuousBatchingManager):
    """A manager makes its batch processor late, in a private method whose name differs between versions."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "batch_processor" and value is not None:
            value.model_runner.__class__ = _WaitingRunner
        super().__setattr__(name, value)


class InitContinuousBatching:
    """In place of a model's `init_continuous_batching`. It does not keep the model alive."""

    def __init__(self, model: torch.nn.Module, kinds: Callable[[], Kinds]) -> None:
        self._model, self._kinds = weakref.ref(model), kinds

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model(), self._kinds)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        model: Any = self._model()
        if others := set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - {"full_attention"}:
            raise ValueError(f"transformers' continuous batching has no cache for {min(others)} layers: use a Step")
        manager = type(model).init_continuous_batching(model, *arguments, **keywords)
        manager.__class__, manager.model = _WaitingManager, _Resized(model, self._kinds())
        return manager


def is_probe(cache: object) -> bool:
    """From 5.26 on, transformers learns the size of a token from a call with such a cache."""
    return type(cache).__name__ == "HookedDummyCache"


def answer_probe(cache: Any, kinds: Kinds, dtype: torch.dtype) -> None:
    for index, kind in kinds.items():
        row = torch.empty((1, 1, 0, _elements(kinds, dtype)), dtype=dtype, device=kind.device)
        cache.update(row, row[..., :0], index, {})


def _keys(cache: Any, index: int) -> Tensor:
    """A layer's, as [pages, page size, width]. Its pages may lie among those of other layers."""
    if not hasattr(cache, "cache_allocators"):  # up to 5.18
        keys = cache.key_cache[cache.layer_index_to_group_indices[index][1]]
        return keys.flatten(1).unflatten(0, (-1, cache.block_size))
    (allocator,) = cache.cache_allocators.values()
    whole, halves = allocator.cache_tensor, 2 if allocator.cache_tensor.ndim == 4 else 1  # keys and values, or latents
    pages = whole.view(len(whole) * halves // allocator.tokens_per_page, allocator.tokens_per_page, -1)
    return pages[halves * allocator.layer_indices.index(index) :]


def _our_cache(cache: Any, index: int, kind: RowKind) -> PagedCache:
    keys, known, width = _keys(cache, index).view(torch.uint8), _caches.setdefault(cache, {}), kind.parts[0][0]
    if (key := (index, keys.data_ptr(), repr(kind))) not in known:
        if keys.shape[2] < width:
            raise ValueError(f"format: expected rows of at most {keys.shape[2]} bytes in this manager, got {width}")
        known[key] = kind.cache([keys[..., :width]])
    return known[key]


def _from_slots(read: Tensor, totals: Tensor, page_size: int) -> Tensor:
    """A block table from the slots of all the sequences' tokens, end to end."""
    starts = totals[:-1, None] + torch.arange(0, len(read), page_size, device=read.device)
    return read[starts.clamp(max=len(read) - 1)] // page_size


def batch_of(given: dict[str, Any], kinds: Kinds) -> Batch:
    """From the keywords that the manager gives the model."""
    caches = {index: _our_cache(given["cache"], index, _plain(kind)) for index, kind in kinds.items()}
    first, totals, cu_q_lens = caches[min(caches)], given["cu_seq_lens_k"], given["cu_seq_lens_q"]
    totals = totals["full_attention"] if isinstance(totals, dict) else totals
    seq_lens, positions, size = totals.diff(), given["position_ids"][0], first.page_size
    if (tables := given.get("block_table")) is None:
        (slots,), (read,) = given["write_index"], given["read_index"]
        table = _from_slots(read if len(read) else slots, totals, size)  # nothing is read where nothing was cached
    else:  # every sequence has one new token, or none if it is padding
        table, last = tables[0, : len(seq_lens)], (seq_lens.long() - 1).clamp(min=0)
        slots = torch.where(seq_lens > 0, table.gather(1, last[:, None] // size)[:, 0].long() * size + last % size, -1)
    longest = given["max_length_q" if "max_length_q" in given else "max_seqlen_q"]
    absorbs = longest <= LARGEST_TREE or (table.is_cuda and torch.cuda.is_current_stream_capturing())
    if not absorbs:  # a prompt's launches follow its lengths
        seq_lens, cu_q_lens = seq_lens.cpu().numpy(), cu_q_lens.cpu().numpy()
    return Batch(caches, {first.device: Step(table, seq_lens, cu_q_lens, slots, positions, None)}, absorbs)
