"""Steps of a layer that have no public name. Their arguments have been checked."""

from __future__ import annotations

from collections.abc import Sequence

from ..cuda import cache as cuda_cache
from ..cuda import cublas, inputs, linear_fp8, window
from ..cuda import decode as cuda_decode
from ..cuda import indexer as cuda_indexer
from ..cuda import linear as cuda_linear
from ..cuda import rope as cuda_rope
from ..cuda import sparse as cuda_sparse
from ..reference import cache as reference_cache
from ..reference import gemm as reference_gemm
from ..reference import indexer as reference_indexer
from ..reference import linear as reference_linear
from ..reference import rope as reference_rope
from ..runtime import Array, ExecContext, Integers
from ..specs.pool import Pool
from ..specs.projections import KeyNorm, Projection, Rotary, Tokens


def check_widths(ctx: ExecContext, pool: Pool, has_window: bool = False) -> None:
    """Refuses, before the prolog has written to it, a cache that attention would."""
    if not ctx.on_host:
        cuda_decode.check_widths(pool)
        if has_window:
            window.check_size(pool)


def check_keys(ctx: ExecContext, keys: Pool, dtype: str, heads: int) -> None:
    """Likewise for an indexer of that many heads."""
    if not ctx.on_host:
        cuda_sparse.check_keys(keys, dtype, heads)


def with_angles(
    ctx: ExecContext, x: Array, rotary: Rotary, positions: Integers, seq_lens: Integers, cu_q_lens: Integers
) -> Tokens:
    shape = x.shape[0], 2 * rotary.frequencies.shape[1]
    factors = ctx.empty(shape[:1], "float32") if rotary.growth else None
    tokens = Tokens(x, ctx.empty(shape, x.dtype), ctx.empty(shape, x.dtype), factors)
    if ctx.on_host:
        reference_rope.fill(rotary, positions, seq_lens, cu_q_lens, tokens)
    else:
        cuda_rope.fill(ctx, rotary, positions, seq_lens, cu_q_lens, tokens)
    return tokens


def prepare_indexer(
    ctx: ExecContext, q: Array, keys: Array, tokens: Tokens, norm: KeyNorm, pool: Pool, slots: Integers
) -> None:
    if ctx.on_host:
        reference_indexer.prepare(q, keys, tokens, norm, pool, slots)
    else:
        cuda_indexer.prepare(ctx, q, keys, tokens, norm, pool, slots)


def write(ctx: ExecContext, pool: Pool, latent: Array, rope: Array, slots: Integers) -> None:
    if ctx.on_host:
        reference_cache.write(pool, latent.numpy(), rope.numpy(), slots)
    else:
        cuda_cache.write(ctx, pool, latent, rope, slots)


def copy(ctx: ExecContext, source: Array, target: Array) -> None:
    if ctx.on_host:
        target.numpy()[...] = source.numpy()
    else:
        inputs.copy(ctx, source, target)


def gemm(ctx: ExecContext, rows: Array, matrices: Array, out: Array) -> None:
    """out [tokens, heads, m] = rows [tokens, heads, n] by matrices [heads, n, m]."""
    if ctx.on_host:
        reference_gemm.gemm(rows.numpy(), matrices.numpy(), out.numpy())
    elif out.shape[0]:
        cublas.gemm(ctx, cublas.operand(ctx, rows), cublas.weights(ctx, matrices), out)


def linear(ctx: ExecContext, x: Array, projection: Projection, out: Array) -> None:
    """out [tokens, outer], in the dtype of x [tokens, inner] or in float32. The projection is not int8."""
    linears(ctx, x, [projection], [out])


def linears(ctx: ExecContext, x: Array, projections: Sequence[Projection], outs: Sequence[Array]) -> None:
    """`linear` by one projection or two."""
    if ctx.on_host:
        for projection, out in zip(projections, outs, strict=True):
            reference_linear.linear(x.numpy(), projection, out.numpy())
    elif x.shape[0]:
        cuda_linear.linear(ctx, x, projections, outs)


def dequantise(ctx: ExecContext, projection: Projection, out: Array) -> None:
    """An fp8 matrix times its scales, into a dense `out`."""
    if ctx.on_host:
        out.numpy()[...] = reference_linear.dequantised(projection, 0, out.shape[0])
    else:
        linear_fp8.dequantise(ctx, projection, out)
