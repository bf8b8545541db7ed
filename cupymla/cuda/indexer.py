"""Launches indexer.cu."""

from __future__ import annotations

from ..runtime import Array, ExecContext, Integers
from ..specs.pool import Pool
from ..specs.projections import KeyNorm, Tokens
from . import inputs, views
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import struct_named
from .row_type import RowType

_ARGS = struct_named("IndexerArgs")


def module(
    target: Target, row: RowType, dtype: str = "bfloat16", heads: int = 64, rope: int = 64, interleaved: bool = False,
    first_rotated: int = 0,
) -> Module:  # fmt: skip
    start = {"FIRST_ROTATED": first_rotated} if first_rotated else {}
    return loader.module(
        "sparse/indexer.cu", target, **row.parameters(), T=dtype, ANGLE_T=dtype, HEADS=heads, ROTATED=rope,
        INTERLEAVED=int(interleaved), THREADS=544, **start,
    )  # fmt: skip


DEFAULT = module(Target(), RowType(128, 0))


def prepare(
    ctx: ExecContext, q: Array, keys: Array, tokens: Tokens, norm: KeyNorm, pool: Pool, slots: Integers
) -> None:
    """`q` and `keys` are dense. The angles may be a model's own, at any strides."""
    if count := q.shape[0]:
        target, row = loader.target_of(ctx.device), RowType.of(pool)
        kernels = module(target, row, q.dtype, q.shape[1], tokens.cos.shape[1], norm.interleaved, norm.first_rotated)
        args = _ARGS(
            q=views.tensor(q),
            keys=views.matrix(keys),
            cos=views.matrix(inputs.rows(ctx, tokens.cos)),
            sin=views.matrix(inputs.rows(ctx, tokens.sin)),
            gamma=views.floats(inputs.rows(ctx, norm.gamma)),
            beta=views.floats(inputs.rows(ctx, norm.beta)),
            slots=views.integers(*inputs.integers(ctx, slots)),
            eps=norm.eps,
        )
        kernels.kernel("indexer", ctx.device).launch(ctx, count, args=args, pool=views.pool(pool))
