"""Launches merge.cu."""

from __future__ import annotations

from ..runtime import Array, ExecContext, Integers
from . import inputs
from .inputs import INTEGERS
from .jit import loader
from .jit.loader import Module, Target

THREADS = 1024
_ARGUMENTS = loader.Arguments(f"9q12q{INTEGERS}{INTEGERS}3q")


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
    total_fields, op_fields = inputs.integers(ctx, cu_q_lens, ops)
    kernel = kernels.kernel("merge", ctx.device)
    arguments = _ARGUMENTS.pack(
        *(field for each in outputs for field in inputs.tensor(each)),
        *(field for each in statistics for field in (*inputs.tensor(each), each.strides[-1])),
        *total_fields, *op_fields, tokens, heads, 0 if cu_q_lens is None else cu_q_lens.shape[0] - 1,
    )  # fmt: skip
    kernel.launch(ctx.stream, -(-tokens * heads * kernels.parameters["ROW_LANES"] // THREADS), arguments)
    if statistics[2] is not lse:
        inputs.copy(ctx, statistics[2], lse)
