"""Dense and sparse attention. An operator always writes into an `out`, which its caller makes if there is none."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.types import Number

import cupymla

from ..specs.options import DecodeOptions, SparseOptions
from .cache import PagedCache, joined, shown
from .operators import metadata, operator, require_tensors


def _lse(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape[:2], dtype=torch.float32)


def _output(out: Tensor | None, q: Tensor, values: Tensor) -> Tensor:
    return q.new_empty((*q.shape[:2], *values.shape[2:])) if out is None else out


@operator(_lse, mutates=("out",))
def _decode(
    q_latent: Tensor, q_rope: Tensor | None, memory: list[Tensor], cache: Tensor, block_table: Tensor, seq_lens: Tensor,
    cu_q_lens: Tensor | None, tree_mask: Tensor | None, prefix_groups: Tensor | None, sinks: Tensor | None,
    scale: Number, causal: bool, shared_prefix: int, batch_invariant: bool, fp8_queries: bool, window: int | None,
    out: Tensor,
) -> Tensor:  # fmt: skip
    return cupymla.decode(
        q_latent, q_rope, joined(memory, cache), block_table, seq_lens, scale=scale, cu_q_lens=cu_q_lens,
        causal=causal, tree_mask=tree_mask, out=out, shared_prefix=shared_prefix, batch_invariant=batch_invariant,
        fp8_queries=fp8_queries, sinks=sinks, window=window, prefix_groups=prefix_groups,
    )[1]  # fmt: skip


def decode(
    q_latent: Tensor, q_rope: Tensor | None, cache: PagedCache, block_table: Any, seq_lens: Any, *, scale: float,
    cu_q_lens: Any = None, causal: bool = True, tree_mask: Any = None, out: Tensor | None = None,
    shared_prefix: int = 0, batch_invariant: bool = False, fp8_queries: bool = False, sinks: Tensor | None = None,
    window: int | None = None, prefix_groups: Any = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`cupymla.decode`."""
    require_tensors(q_latent=q_latent, q_rope=q_rope, out=out, sinks=sinks)
    step = metadata(
        block_table=block_table,
        seq_lens=seq_lens,
        cu_q_lens=cu_q_lens,
        tree_mask=tree_mask,
        prefix_groups=prefix_groups,
    )
    out = _output(out, q_latent, q_latent)
    options = DecodeOptions(scale, causal, shared_prefix, batch_invariant, fp8_queries, window)
    return out, _decode(q_latent, q_rope, *shown(cache), *step, sinks, *options, out)


@operator(_lse, mutates=("out",))
def _sparse_decode(
    q_latent: Tensor, q_rope: Tensor | None, memory: list[Tensor], cache: Tensor, extra_memory: list[Tensor],
    extra_cache: Tensor | None, slots: Tensor, lens: Tensor | None, extra_slots: Tensor | None,
    extra_lens: Tensor | None, sinks: Tensor | None, scale: Number, batch_invariant: bool, out: Tensor,
) -> Tensor:  # fmt: skip
    return cupymla.sparse_decode(
        q_latent, q_rope, joined(memory, cache), slots, scale=scale, out=out, lens=lens, sinks=sinks,
        extra_cache=None if extra_cache is None else joined(extra_memory, extra_cache), extra_slots=extra_slots,
        extra_lens=extra_lens, batch_invariant=batch_invariant,
    )[1]  # fmt: skip


def sparse_decode(
    q_latent: Tensor, q_rope: Tensor | None, cache: PagedCache, slots: Any, *, scale: float, out: Tensor | None = None,
    lens: Any = None, sinks: Tensor | None = None, extra_cache: PagedCache | None = None, extra_slots: Any = None,
    extra_lens: Any = None, batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`cupymla.sparse_decode`."""
    require_tensors(q_latent=q_latent, q_rope=q_rope, out=out, sinks=sinks)
    caches = *shown(cache), *(([], None) if extra_cache is None else shown(extra_cache, "extra_cache"))
    chosen = metadata(slots=slots, lens=lens, extra_slots=extra_slots, extra_lens=extra_lens)
    out = _output(out, q_latent, q_latent)
    return out, _sparse_decode(q_latent, q_rope, *caches, *chosen, sinks, *SparseOptions(scale, batch_invariant), out)


@operator(_lse, mutates=("out",))
def _attention(
    q: Tensor, k: Tensor, v: Tensor, cu_q_lens: Tensor, cu_kv_lens: Tensor, scale: Number, causal: bool, out: Tensor
) -> Tensor:
    return cupymla.attention(q, k, v, cu_q_lens, cu_kv_lens, scale=scale, causal=causal, out=out)[1]


def attention(
    q: Tensor, k: Tensor, v: Tensor, cu_q_lens: Any, cu_kv_lens: Any, *, scale: float, causal: bool = True,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`cupymla.attention`."""
    require_tensors(q=q, k=k, v=v, out=out)
    out = _output(out, q, v)
    return out, _attention(q, k, v, *metadata(cu_q_lens=cu_q_lens, cu_kv_lens=cu_kv_lens), scale, causal, out)


@operator(_lse, mutates=("out",), reads_host=True)
def _prefill(
    q_nope: Tensor, q_rope: Tensor | None, w_uk: Tensor, w_uv: Tensor, memory: list[Tensor], cache: Tensor,
    block_table: Tensor, seq_lens: Tensor, cu_q_lens: Tensor, sinks: Tensor | None, scale: Number, budget: int | None,
    form: str | None, window: int | None, out: Tensor,
) -> Tensor:  # fmt: skip
    return cupymla.prefill(
        q_nope, q_rope, w_uk, w_uv, joined(memory, cache), block_table, seq_lens, cu_q_lens,
        scale=scale, budget=budget, out=out, form=form, sinks=sinks, window=window,
    )[1]  # fmt: skip


def prefill(
    q_nope: Tensor, q_rope: Tensor | None, w_uk: Tensor, w_uv: Tensor, cache: PagedCache, block_table: Any,
    seq_lens: Any, cu_q_lens: Any, *, scale: float, budget: int | None = None, out: Tensor | None = None,
    form: str | None = None, sinks: Tensor | None = None, window: int | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`cupymla.prefill`."""
    require_tensors(q_nope=q_nope, q_rope=q_rope, w_uk=w_uk, w_uv=w_uv, out=out, sinks=sinks)
    step, out = metadata(block_table=block_table, seq_lens=seq_lens, cu_q_lens=cu_q_lens), _output(out, q_nope, w_uv)
    return out, _prefill(q_nope, q_rope, w_uk, w_uv, *shown(cache), *step, sinks, scale, budget, form, window, out)


@operator(lambda *_: None, mutates=("out", "lse_out"))
def _merge_states(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, cu_q_lens: Tensor | None, ops: Tensor | None,
    out: Tensor, lse_out: Tensor,
) -> None:  # fmt: skip
    cupymla.merge_states(out_a, lse_a, out_b, lse_b, cu_q_lens=cu_q_lens, ops=ops, out=out, lse_out=lse_out)


def merge_states(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, *, cu_q_lens: Any = None, ops: Any = None,
    out: Tensor | None = None, lse_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`cupymla.merge_states`."""
    require_tensors(out_a=out_a, lse_a=lse_a, out_b=out_b, lse_b=lse_b, out=out, lse_out=lse_out)
    out, lse_out = _output(out, out_a, out_a), _output(lse_out, lse_a, lse_a)
    _merge_states(out_a, lse_a, out_b, lse_b, *metadata(cu_q_lens=cu_q_lens, ops=ops), out, lse_out)
    return out, lse_out


def _choices(rows: Tensor, k: int, *_: object) -> Tensor:
    return rows.new_empty((*rows.shape[:1], k), dtype=torch.int32)


@operator(_choices)
def _select_top_k(scores: Tensor, k: int, lens: Tensor | None) -> Tensor:
    return cupymla.select_top_k(scores, k, lens=lens)


def select_top_k(scores: Tensor, k: int, *, lens: Any = None) -> Tensor:
    """`cupymla.select_top_k`."""
    require_tensors(scores=scores)
    return _select_top_k(scores, k, *metadata(lens=lens))


@operator(_choices)
def _select_slots(
    q: Tensor, k: int, weights: Tensor, memory: list[Tensor], cache: Tensor, block_table: Tensor, seq_lens: Tensor,
    cu_q_lens: Tensor | None, tree_mask: Tensor | None, fp8_queries: bool,
) -> Tensor:  # fmt: skip
    return cupymla.select_slots(
        q, weights, joined(memory, cache), block_table, seq_lens, k, cu_q_lens=cu_q_lens, tree_mask=tree_mask,
        fp8_queries=fp8_queries,
    )  # fmt: skip


def select_slots(
    q: Tensor, weights: Tensor, cache: PagedCache, block_table: Any, seq_lens: Any, k: int, *, cu_q_lens: Any = None,
    tree_mask: Any = None, fp8_queries: bool = False,
) -> Tensor:  # fmt: skip
    """`cupymla.select_slots`."""
    require_tensors(q=q, weights=weights)
    step = metadata(block_table=block_table, seq_lens=seq_lens, cu_q_lens=cu_q_lens, tree_mask=tree_mask)
    return _select_slots(q, k, weights, *shown(cache), *step, fp8_queries)
