"""Launches indexer.cu."""

from __future__ import annotations

from ..runtime import Array, ExecContext, Integers
from ..specs.pool import Pool
from ..specs.projections import KeyNorm, Tokens
from . import inputs
from .inputs import INTEGERS
from .jit import loader
from .jit.loader import Module, Target
from .pool import RowType, describe

_ARGUMENTS = loader.Arguments(f"3q6q4q{INTEGERS}f", blocks=1)


def module(
    target: Target, row: RowType, dtype: str = "bfloat16", heads: int = 64, rope: int = 64, interleaved: bool = False
) -> Module:
    return loader.module(
        "sparse/indexer.cu", target, **row.parameters(), T=dtype, ANGLE_T=dtype, HEADS=heads, ROTATED=rope,
        INTERLEAVED=int(interleaved), THREADS=544,
    )  # fmt: skip


DEFAULT = module(Target(), RowType(128, 0))


def prepare(
    ctx: ExecContext, q: Array, keys: Array, tokens: Tokens, norm: KeyNorm, pool: Pool, slots: Integers
) -> None:
    """All arrays but the norm's are dense."""
    if count := q.shape[0]:
        row, pool_struct = describe(pool)
        kernels = module(loader.target_of(ctx.device), row, q.dtype, q.shape[1], tokens.cos.shape[1], norm.interleaved)
        arguments = _ARGUMENTS.pack(
            pool_struct.address, *inputs.tensor(q), *inputs.matrix(keys), *inputs.matrix(tokens.cos),
            *inputs.matrix(tokens.sin), *inputs.floats(inputs.rows(ctx, norm.gamma)),
            *inputs.floats(inputs.rows(ctx, norm.beta)), *inputs.integers(ctx, slots)[0], norm.eps,
        )  # fmt: skip
        kernels.kernel("indexer", ctx.device).launch(ctx.stream, count, arguments)
