"""Launches merge.cu."""

from __future__ import annotations

from ..runtime import Array, ExecContext, Integers
from . import inputs, views
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import struct_named

THREADS = 1024
_ARGS, _STATISTICS = struct_named("MergeArgs"), struct_named("Statistics")


def module(
    target: Target,
    width: int = 128,
    dtypes: tuple[str, ...] = ("bfloat16",) * 3,
    alignment: int = 16,
    pairs: bool = False,
) -> Module:
    lanes = min(1 << (max(width - 1, 0) // 8).bit_length(), 32)
    types = dict(zip(("A_T", "B_T", "OUT_T"), dtypes, strict=True))
    return loader.module(
        "attention/merge.cu",
        target,
        COLUMNS=width,
        **types,
        IO_ALIGN=alignment,
        PAIRS=int(pairs),
        ROW_LANES=lanes,
        THREADS=THREADS,
    )


DEFAULT = module(Target())


def merge_states(
    ctx: ExecContext,
    out_a: Array,
    lse_a: Array,
    out_b: Array,
    lse_b: Array,
    cu_q_lens: Integers | None,
    ops: Integers | None,
    out: Array,
    lse: Array,
) -> None:
    tokens, heads, width = out.shape
    if not inputs.count_rows(tokens, heads, "out_a"):
        return
    statistics = [inputs.elements(ctx, each) for each in (lse_a, lse_b, lse)]
    outputs = inputs.rows(ctx, out_a), inputs.rows(ctx, out_b), out
    dtypes, alignment = tuple(each.dtype for each in outputs), min(each.alignment for each in outputs)
    kernels = module(loader.target_of(ctx.device), width, dtypes, alignment, len(lse.shape) == 3)
    totals, choices = map(views.integers, inputs.integers(ctx, cu_q_lens, ops))
    of_a, of_b, of_out = (_STATISTICS(rows=views.tensor(each), sum_offset=each.strides[-1]) for each in statistics)
    a, b, merged = map(views.tensor, outputs)
    args = _ARGS(
        a=a,
        b=b,
        out=merged,
        of_a=of_a,
        of_b=of_b,
        of_out=of_out,
        cu_q_lens=totals,
        ops=choices,
        tokens=tokens,
        heads=heads,
        batch=0 if cu_q_lens is None else cu_q_lens.shape[0] - 1,
    )
    blocks = -(-tokens * heads * kernels.parameters["ROW_LANES"] // THREADS)
    kernels.kernel("merge", ctx.device).launch(ctx, blocks, args=args)
    if statistics[2] is not lse:
        inputs.copy(ctx, statistics[2], lse)
