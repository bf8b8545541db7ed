"""Launches compress.cu, ring_rows.cu and head_rope.cu."""

from __future__ import annotations

import operator
from dataclasses import replace

from ..runtime import ITEM_BYTES, Array, ExecContext, Integers, toolkit
from ..specs import checks
from ..specs.pool import Pool
from ..specs.projections import Rotary
from ..specs.rings import AllPooled, Pooling, Sequences, Window, WindowInputs
from . import inputs, views
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import Value, struct_named
from .row_type import RowType

_COMPRESS_ARGS, _WINDOW_ARGS, _HEAD_ARGS, _SEQUENCES, _FREQUENCIES = map(
    struct_named, ("CompressArgs", "RingRowsArgs", "HeadRopeArgs", "StepSequences", "Frequencies")
)
THREADS = 256
_POOLING_THREADS = 512
_WIDEST, _LARGEST_RANK = 1024, 4096


def compress_module(
    target: Target, row: RowType, dtype: str = "bfloat16", ratio: int = 4, overlaps: bool = True, rotated: int = 64,
    bias: str = "float32",
) -> Module:  # fmt: skip
    """One multiprocessor would take tens of microseconds to read a long group, so a cluster shares it."""
    span = ratio * (1 + overlaps)
    cluster = 8 if target.hopper and span >= 32 else 1
    columns = row.latent_dim // cluster
    parts = max(min(span // 8, _POOLING_THREADS // columns), 1)
    threads = 32 + -(-min(parts * columns, _POOLING_THREADS) // 32) * 32
    return loader.module(
        "cache/compress.cu", target, **row.parameters(), T=dtype, BIAS_T=bias, RATIO=ratio, OVERLAP=int(overlaps),
        ROTATED=rotated, PARTS=parts, CLUSTER=cluster, THREADS=threads,
    )  # fmt: skip


def window_module(target: Target, row: RowType, dtype: str = "bfloat16", rotated: int = 64, rank: int = 1024) -> Module:
    parameters = row.parameters()
    return loader.module(
        "cache/ring_rows.cu", target, **parameters, T=dtype, ROTATED=rotated, Q_RANK=rank, THREADS=THREADS
    )


def head_module(target: Target, dtype: str = "bfloat16", width: int = 512, rotated: int = 64) -> Module:
    return loader.module("gemm/head_rope.cu", target, T=dtype, HEAD=width, ROTATED=rotated, THREADS=THREADS)


DEFAULT = compress_module(Target(), RowType(512, 0)), window_module(Target(), RowType(512, 0)), head_module(Target())


def check_limits(pools: list[Pool], rotated: int, rank: int) -> None:
    widths = [pool.latent_dim for pool in pools]
    if any(size % 8 for size in (*widths, rotated, rank)) or max(widths) > _WIDEST or rank > _LARGEST_RANK:
        raise ValueError(
            f"on a GPU, expected multiples of 8 for the widths of rows (up to {_WIDEST}), of RoPE and of the "
            f"compressed query (up to {_LARGEST_RANK}), got {widths}, {rotated} and {rank}"
        )
    for pool in pools:
        if pool.num_pages * pool.page_size >= 2**31:
            raise ValueError(f"cache: expected under 2**31 rows on a GPU, got {pool.num_pages} x {pool.page_size}")


def _rotated(rotary: Rotary) -> int:
    return 2 * rotary.frequencies.shape[1]


def _frequencies(rotary: Rotary) -> Value:
    return _FREQUENCIES(values=rotary.frequencies, amplitude=rotary.amplitude)


def _sequences(ctx: ExecContext, sequences: Sequences, page_tokens: int) -> Value:
    table, seq_lens, cu_q_lens, states = inputs.integers(ctx, *sequences)
    return _SEQUENCES(
        seq_lens=views.integers(seq_lens), cu_q_lens=views.integers(cu_q_lens), states=views.integers(states),
        table=views.table(table), batch=table.shape[0], page_tokens=page_tokens,
        longest=checks.table_capacity(table, page_tokens),
    )  # fmt: skip


def rotate_heads(
    ctx: ExecContext, heads: Array, rotary: Rotary, positions: Integers, sign: int, eps: float | None
) -> None:
    """`heads` is dense."""
    tokens, count, width = heads.shape
    name, threads_each = ("rotate_heads", _rotated(rotary) // 8) if eps is None else ("normalise_heads", 32)
    blocks_each = -(-count * threads_each // THREADS)
    args = _HEAD_ARGS(
        heads=views.tensor(heads), positions=views.integers(*inputs.integers(ctx, positions)),
        frequencies=_frequencies(rotary), count=count, blocks_each=blocks_each, sign=sign, eps=eps or 0.0,
    )  # fmt: skip
    kernels = head_module(loader.target_of(ctx.device), heads.dtype, width, _rotated(rotary))
    kernels.kernel(name, ctx.device).launch(ctx, inputs.count_rows(tokens, blocks_each, "x"), args=args)


def compress(
    ctx: ExecContext, values: Array, logits: Array, pooling: Pooling, dtype: str, ring: Pool, pool: Pool,
    sequences: Sequences,
) -> None:  # fmt: skip
    (ratio, columns), tokens = pooling.bias.shape, values.shape[0]
    flat = replace(pooling.bias, shape=(ratio * columns,), strides=(ITEM_BYTES[pooling.bias.dtype],))
    given = values, logits, flat, pooling.gamma
    values, logits, flat, gamma = readable = [inputs.rows(ctx, each) for each in given]
    placed = inputs.integers(ctx, *sequences)
    settings = dtype, ratio, pooling.overlaps, _rotated(pooling.rotary), flat.dtype
    kernels = compress_module(loader.target_of(ctx.device), RowType.of(pool), *settings)
    cluster = kernels.parameters["CLUSTER"]
    # One wave, although clusters leave some multiprocessors idle; but no cluster should close groups one after another.
    each = min(-(-tokens // (toolkit.multiprocessors(ctx.device) * 7 // 8)), max(ratio // cluster, 1))
    args = _COMPRESS_ARGS(
        values=views.matrix(values),
        logits=views.matrix(logits),
        bias=flat,
        gamma=views.floats(gamma),
        ring=views.tensor(ring.latent),
        sequences=_sequences(ctx, Sequences(*placed), pool.page_tokens),
        frequencies=_frequencies(pooling.rotary),
        tokens=tokens,
        tokens_each=each,
        states=ring.num_pages,
        ring_length=ring.page_size,
        eps=pooling.eps,
        fenced=all(map(operator.is_, (*readable, *placed), (*given, *sequences))),  # or a copy has come between
    )
    blocks = -(-tokens // (each * cluster)) * cluster
    kernels.kernel("compress", ctx.device).launch(ctx, blocks, cluster, args=args, pool=views.pool(pool))


def window_rows(
    ctx: ExecContext, given: WindowInputs, window: Window, pooled: AllPooled | None, sequences: Sequences,
    page_tokens: int,
) -> None:  # fmt: skip
    """`given.c` has aligned rows, and the scratch pool is at least as aligned as the ring."""
    (tokens, rank), (ring, reach, scratch, slots) = given.c.shape, window
    args = _WINDOW_ARGS(
        rows=views.matrix(inputs.rows(ctx, given.rows)),
        c=views.matrix(given.c),
        gamma_row=views.floats(inputs.rows(ctx, given.gamma_row)),
        gamma_c=views.floats(inputs.rows(ctx, given.gamma_c)),
        positions=views.integers(*inputs.integers(ctx, given.positions)),
        sequences=_sequences(ctx, sequences, page_tokens),
        frequencies=_frequencies(given.rotary),
        scratch=scratch and views.pool(scratch),
        window_slots=slots,
        pooled_slots=pooled and pooled.slots,
        pooled_lens=pooled and pooled.lens,
        tokens=tokens,
        reach=reach,
        ratio=pooled.pool.tokens_per_row if pooled else 0,
        most_pooled=pooled.slots.shape[1] if pooled else 0,
        pooled_pages=pooled.pool.num_pages if pooled else 0,
        pooled_page_rows=pooled.pool.page_size if pooled else 0,
        eps=given.eps,
    )
    copying = -(-sequences.seq_lens.shape[0] * reach // (THREADS // 32)) if scratch else 0
    kernels = window_module(loader.target_of(ctx.device), RowType.of(ring), given.c.dtype, _rotated(given.rotary), rank)
    kernels.kernel("ring_rows", ctx.device).launch(ctx, tokens + copying, args=args, ring=views.pool(ring))
