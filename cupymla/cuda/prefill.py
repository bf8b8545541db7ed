"""Prefill as a chain of the other kernels and cuBLAS. It has no kernel of its own."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..runtime import Array, ExecContext, Integers, toolkit
from ..specs.chunks import Geometry, Rates, Round, Run, totals_of
from ..specs.metadata import AttentionMetadata, DecodeArrays
from ..specs.options import AttentionOptions, DecodeOptions, PrefillOptions
from ..specs.pool import Pool
from . import attention, cache, cublas, decode, inputs, merge
from .decode_kernels import Kind
from .jit import loader
from .jit.loader import Target
from .row_type import RowType

# FLOP a microsecond, as measured on Hopper. The ratios are assumed to hold on other GPUs.
_GEMM, _TUNED_ATTENTION, _PORTABLE_ATTENTION = 6.0e8, 6.8e8, 2.6e8
_DECODE = {decode.HOPPER: 6.8e8, decode.PORTABLE: 2.4e8}
_FLOAT32 = Rates(gemm=4.8e7, attention=5.7e6, decode=9.9e6, round_us=150, query_tile=16)


def rates(ctx: ExecContext, pool: Pool, geometry: Geometry, dtype: str) -> Rates:
    """Also refuses widths that no kernel takes."""
    attention.Widths(geometry.nope, geometry.rope, geometry.value).check("q_nope and q_rope", "w_uv")
    target, blocks = loader.target_of(ctx.device), toolkit.multiprocessors(ctx.device)
    if dtype == "float32":
        found = _FLOAT32._replace(workers=blocks)
    elif target.hopper:
        found = Rates(_GEMM, _TUNED_ATTENTION, 0, round_us=150, query_tile=128, workers=blocks)
    else:
        found = Rates(_GEMM, _PORTABLE_ATTENTION, 0, round_us=150, query_tile=128, workers=blocks)
    if not decode.takes(pool):
        return found._replace(decode=0)
    return found._replace(decode=_DECODE.get(decode.choose(target, pool, dtype).name, found.decode))


@dataclass
class _Call:
    ctx: ExecContext
    q_nope: Array
    q_rope: Array
    w_uk: Array
    w_uv: Array
    pool: Pool
    table: Array
    options: PrefillOptions
    out: Array
    lse: Array

    def empty(self, tokens: int, width: int, dtype: str | None = None) -> Array:
        return self.ctx.empty((tokens, self.out.shape[1], width), dtype or self.out.dtype)

    def absorbed(self, runs: Sequence[Run]) -> None:
        """Queries go into the latent space, through decode in place, and out through w_uv."""
        ctx, q_nope = self.ctx, cublas.operand(self.ctx, self.q_nope)
        buffer = self.empty(max(run.tokens.stop - run.tokens.start for run in runs), self.pool.latent_dim)
        for run in runs:
            out, mixed = self.out[run.tokens], buffer[: run.tokens.stop - run.tokens.start]
            cublas.gemm(ctx, q_nope[run.tokens], self.w_uk, mixed)
            metadata = AttentionMetadata(self.table[run.sequences], run.cached + run.new, totals_of(run.new), None)
            call = DecodeArrays(mixed, self.q_rope[run.tokens], mixed, self.lse[run.tokens])
            decode.decode(ctx, call, self.pool, metadata, DecodeOptions(self.options.scale, window=self.options.window))
            if out.alignment == 16 and all(0 < stride < 2**31 for stride in out.strides):
                cublas.gemm(ctx, mixed, self.w_uv, out)
            else:
                cublas.gemm(ctx, mixed, self.w_uv, aligned := ctx.empty(out.shape, out.dtype))
                inputs.copy(ctx, aligned, out)

    def expanded(self, plans: Sequence[tuple[Run, list[Round]]]) -> None:
        """Each round's result is merged into float32, and the last merge rounds it into `out`."""
        ctx, pool, (_, heads, value) = self.ctx, self.pool, self.out.shape
        keys = max(int(each.counts.sum()) for _, rounds in plans for each in rounds)
        rows = [ctx.empty((keys, 1, width), self.out.dtype) for width in (pool.latent_dim, pool.rope_dim)]
        rows += self.empty(keys, self.q_nope.shape[2]), self.empty(keys, value)
        tokens = max((run.tokens.stop - run.tokens.start for run, rounds in plans if len(rounds) > 1), default=0)
        merged, part_lse = self.empty(tokens, value, "float32"), ctx.empty((tokens, heads), "float32")

        for run, rounds in plans:
            all_totals = totals_of(run.new)
            for each in rounds:
                span = slice(int(all_totals[each.sequences.start]), int(all_totals[each.sequences.stop]))
                q_nope, q_rope, out, lse = (x[run.tokens][span] for x in (self.q_nope, self.q_rope, self.out, self.lse))
                metadata = totals_of(run.new[each.sequences]), totals_of(each.counts), each.offsets, each.ops
                cu_q, cu_kv, offsets, ops = ctx.upload(metadata)
                latent, rope, k, v = (buffer[: int(each.counts.sum())] for buffer in rows)
                cache.gather(ctx, pool, self.table[run.sequences][each.sequences], cu_kv, offsets, latent, rope)
                cublas.gemm(ctx, latent, self.w_uk.transposed(), k)
                cublas.gemm(ctx, latent, self.w_uv, v)

                # `out` is free until the end, so it holds each round's own result meanwhile.
                last, its_lse = each is rounds[-1], lse if len(rounds) == 1 else part_lse[span]
                options = AttentionOptions(self.options.scale, causal=last)
                attention.attention(ctx, (q_nope, q_rope), (k, rope), v, cu_q, cu_kv, options, out, its_lse)
                if len(rounds) > 1:
                    merge.merge_states(
                        ctx, merged[span], lse, out, its_lse, cu_q, ops, out if last else merged[span], lse
                    )


@functools.cache
def _build_kernels(
    target: Target,
    row: RowType,
    absorbed: Kind | None,
    widths: attention.Widths,
    dtype: str,
    alignment: int,
    positive_scale: bool,
) -> None:
    """All that any lengths may need, so that no later batch has to wait for the compiler."""
    modules = {cache.module(target, row, dtype), attention.module(target, widths, dtype, alignment, positive_scale)}
    for first, result in (("float32", "float32"), ("float32", dtype), (dtype, dtype)):
        modules.add(merge.module(target, widths.value, (first, dtype, result), alignment))
    if absorbed:
        modules.update(*absorbed.variants())
    loader.build_together(*modules)


def prefill(
    ctx: ExecContext,
    q_nope: Array,
    q_rope: Array,
    w_uk: Array,
    w_uv: Array,
    pool: Pool,
    table: Integers,
    runs: Sequence[Run],
    options: PrefillOptions,
    out: Array,
    lse: Array,
) -> None:
    inputs.count_rows(lse.shape[0], lse.shape[1], "q_nope")
    widths = attention.Widths(q_nope.shape[2], pool.rope_dim, out.shape[2])
    target, positive_scale = loader.target_of(ctx.device), options.scale > attention.LEAST_SCALE
    kind = decode.choose(target, pool, out.dtype) if decode.takes(pool) else None
    if not options.window:  # whose kernels are the same at all lengths
        _build_kernels(target, RowType.of(pool), kind, widths, out.dtype, out.alignment, positive_scale)
    if runs:
        queries = [inputs.rows(ctx, each, forward=True) for each in (q_nope, q_rope)]
        table = inputs.readable(ctx, ctx.upload([table])[0] if isinstance(table, np.ndarray) else table)
        weights = cublas.weights(ctx, w_uk), cublas.weights(ctx, w_uv)
        call = _Call(ctx, queries[0], queries[1], *weights, pool, table, options, out, lse)
        if absorbed := [run for run in runs if run.absorbed]:
            call.absorbed(absorbed)
        if expanded := [(run, run.rounds(options.budget)) for run in runs if not run.absorbed]:
            call.expanded(expanded)
    if (end := runs[-1].tokens.stop if runs else 0) < out.shape[0]:  # a merge of no sequence leaves padding empty
        state = out[end:], lse[end:]
        merge.merge_states(ctx, *state, *state, np.zeros(1, np.int64), None, *state)
