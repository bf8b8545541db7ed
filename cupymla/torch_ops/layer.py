"""The prolog and whole layers. Their weights are constants that the compiler does not see."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import cupymla

from .. import runtime
from ..kvcache.cache import pool_of
from ..kvcache.steps import check_step
from ..ops.prolog import weights_of
from ..runtime import tickets
from ..specs.trees import LARGEST_TREE
from .cache import PagedCache, joined, shown
from .operators import metadata, operator, require_tensors


class PrologWeights(tickets.Ticketed, cupymla.PrologWeights):
    """`cupymla.PrologWeights` for this module's `prolog`. Compiled code must neither make nor change them."""

    def __init__(self, *matrices: Any, **settings: Any) -> None:
        super().__init__(*matrices, **settings)
        own = weights_of(self)
        self._ticket = tickets.issue(self, runtime.place_name(own.w_uk.device))
        self._sizes, self._int8 = (own.heads, own.latent, own.rope, own.q_rank), own.uq.int8


def _queries(x: Tensor, sizes: list[int], int8: bool, *_: object) -> tuple[Tensor, ...]:
    (heads, latent, rope, q_rank), tokens = sizes, x.shape[0]
    return (
        x.new_empty(tokens, heads, latent),
        x.new_empty(tokens, heads, rope),
        x.new_empty(tokens, q_rank, dtype=torch.int8 if int8 else x.dtype),
        x.new_empty(tokens, int(int8), dtype=torch.float32),
    )


@operator(_queries, mutates=("memory",))
def _prolog(
    x: Tensor, sizes: list[int], int8: bool, weights: Tensor, cos: Tensor | None, sin: Tensor | None,
    memory: list[Tensor], cache: Tensor, slots: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    *queries, scale = cupymla.prolog(x, tickets.holder(weights), cos, sin, joined(memory, cache), slots)
    return *queries, scale if int8 else x.new_empty(x.shape[0], 0, dtype=torch.float32)  # type: ignore[return-value]


def prolog(
    x: Tensor, weights: PrologWeights, cos: Tensor | None, sin: Tensor | None, cache: PagedCache, slots: Any
) -> cupymla.Queries:
    """`cupymla.prolog`."""
    require_tensors(x=x, cos=cos, sin=sin)
    if not isinstance(weights, PrologWeights):
        raise TypeError(f"weights: expected torch_ops.PrologWeights, got {type(weights)}")
    own = list(weights._sizes), weights._int8, weights._ticket
    q_latent, q_rope, q_norm, scale = _prolog(x, *own, cos, sin, *shown(cache), *metadata(slots=slots))
    return cupymla.Queries(q_latent, q_rope, q_norm, scale if weights._int8 else None)


def _outputs(x: Tensor, picks: int, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[0], picks, dtype=torch.int32)


@operator(_outputs, mutates=("memory", "index_memory"))
def _layer(
    x: Tensor, picks: int, layer: Tensor, memory: list[Tensor], cache: Tensor, index_memory: list[Tensor],
    index_keys: Tensor | None,
    block_table: Tensor, seq_lens: Tensor, cu_q_lens: Tensor, slots: Tensor, positions: Tensor,
    tree_mask: Tensor | None, prefix_groups: Tensor | None, selection: Tensor | None, host_lens: Tensor | None,
    host_totals: Tensor | None, fp8_queries: bool, batch_invariant: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and the `picks` slots that its indexer chose for each token, or none."""
    rows = joined(memory, cache)
    rows.index_keys = None if index_keys is None else joined(index_memory, index_keys)
    step = cupymla.Step(block_table, seq_lens, cu_q_lens, slots, positions, tree_mask, prefix_groups=prefix_groups)
    if host_lens is not None and host_totals is not None:
        step = replace(step, _host=replace(step, seq_lens=host_lens.numpy(), cu_q_lens=host_totals.numpy()))
    own = tickets.holder(layer)
    results = cupymla.MLALayer.__call__(
        own, x, rows, step, selection=selection, return_selection=bool(picks),
        source_cache=None if own.cache_source is None else rows,
        fp8_queries=fp8_queries, batch_invariant=batch_invariant,
    )  # fmt: skip
    return results if picks else (results, x.new_empty(x.shape[0], 0, dtype=torch.int32))


class MLALayer(tickets.Ticketed, cupymla.MLALayer):
    """A `cupymla.MLALayer` whose call is one operator, and whose caches are this module's."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if self._attention.caches.rings:
            raise ValueError(
                "torch_ops has no caches for DeepSeek-V4: use cupymla.MLALayer, in a CUDA graph if need be"
            )
        self._ticket, (self._top_k, self._tail) = tickets.issue(self, self.device), self._attention.picks

    def new_cache(self, num_pages: int, page_size: int = 64, *arguments: Any, **keywords: Any) -> PagedCache:  # type: ignore[override]
        def enlarged(sample: cupymla.PagedCache) -> PagedCache:
            names = "latent_dim", "rope_dim", "format", "dtype", "scale", "device"
            return PagedCache(num_pages, page_size, **{name: getattr(sample, name) for name in names})

        sample = super().new_cache(1, page_size, *arguments, **keywords)
        cache = enlarged(sample)
        cache.index_keys = sample.index_keys and enlarged(sample.index_keys)
        return cache

    def __call__(
        self, x: Any, cache: Any, step: cupymla.Step, *, selection: Any = None, return_selection: bool = False,
        source_cache: Any = None, fp8_queries: bool = False, batch_invariant: bool = False,
    ) -> Any:  # fmt: skip
        require_tensors(x=x)
        self._check_source(source_cache)
        rows = shown(cache) if source_cache is None else shown(source_cache, "source_cache")
        keys = ([], None) if cache.index_keys is None else shown(cache.index_keys)
        for each in (cache,) if source_cache is None else (cache, source_cache):
            check_step(step, pool_of(each))
        may_prefill = x.is_cuda and step.tree_mask is None and x.shape[0] > LARGEST_TREE
        may_prefill = may_prefill and isinstance(step.host.cu_q_lens, np.ndarray)  # a Step made by hand has no host
        given = metadata(
            block_table=step.block_table, seq_lens=step.seq_lens, cu_q_lens=step.cu_q_lens, slots=step.slots,
            positions=step.positions, tree_mask=step.tree_mask, prefix_groups=step.prefix_groups, selection=selection,
            host_lens=step.host.seq_lens if may_prefill else None,
            host_totals=step.host.cu_q_lens if may_prefill else None,
        )  # fmt: skip
        picks = min(self._top_k, given[0].shape[1] * cache.page_size) + self._tail if return_selection else 0
        out, chosen = _layer(x, picks, self._ticket, *rows, *keys, *given, bool(fp8_queries), bool(batch_invariant))
        return (out, chosen if self._top_k else selection) if return_selection else out
