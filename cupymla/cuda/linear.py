"""Tokens by projections, however those are stored."""

from __future__ import annotations

from collections.abc import Sequence

from ..runtime import Array, ExecContext
from ..specs.projections import Projection
from . import cublas, linear_fp8


def _gemm(ctx: ExecContext, x: Array, matrix: Array, out: Array, bias: Array | None = None, add: bool = False) -> None:
    cublas.gemm(ctx, x.split(1, 1), cublas.weights(ctx, matrix.split(0, 1).transposed()), out.split(1, 1), bias, add)


def linear(ctx: ExecContext, x: Array, projections: Sequence[Projection], outs: Sequence[Array]) -> None:
    """By one or two. Each out [tokens, outer] is in the dtype of `x` or float32; for int8 it takes raw int32 sums."""
    x, pairs = cublas.operand(ctx, x), list(zip(projections, outs, strict=True))
    if in_fp8 := [(each, out) for each, out in pairs if each.blocks]:
        linear_fp8.linear(ctx, x, *zip(*in_fp8, strict=True))
    for each, out in pairs:
        if not each.blocks:
            _gemm(ctx, x, each.matrix, out, each.bias)
        if each.low_rank:
            _gemm(ctx, x, each.low_rank.down, narrow := ctx.empty((x.shape[0], each.low_rank.down.shape[0]), x.dtype))
            _gemm(ctx, narrow, each.low_rank.up, out, add=True)
