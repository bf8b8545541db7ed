"""Steps of a layer that have no public name. Their arguments have been checked."""

from __future__ import annotations

from ..cuda import cublas
from ..cuda import decode as cuda_decode
from ..cuda import indexer as cuda_indexer
from ..cuda import rope as cuda_rope
from ..cuda import sparse as cuda_sparse
from ..cuda.replay import Recordings as Recordings
from ..reference import decode as reference_decode
from ..reference import gemm as reference_gemm
from ..reference import indexer as reference_indexer
from ..reference import rope as reference_rope
from ..reference import sparse as reference_sparse
from ..runtime import Array, ExecContext, Integers
from ..specs.metadata import AttentionMetadata
from ..specs.pool import Pool
from ..specs.projections import KeyNorm, Rotary, Tokens


def check_widths(ctx: ExecContext, pool: Pool) -> None:
    """Refuses, before the prolog has written to it, a cache that attention would."""
    if not ctx.on_host:
        cuda_decode.check_widths(pool)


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


def select_slots(ctx: ExecContext, q: Array, weights: Array, keys: Pool, metadata: AttentionMetadata, k: int) -> Array:
    out = ctx.empty((q.shape[0], k), "int32")
    if ctx.on_host:
        reference_sparse.select_slots(q.numpy(), weights.numpy(), keys, *metadata, out.numpy())
    else:
        cuda_sparse.select_slots(ctx, q, weights, keys, *metadata, out)
    return out


def decode(ctx: ExecContext, q: Array, q_rope: Array, pool: Pool, metadata: AttentionMetadata, scale: float) -> None:
    """The output takes the place of `q`."""
    lse, causal = ctx.empty(q.shape[:2], "float32"), metadata.tree_mask is None
    if ctx.on_host:
        reference_decode.decode(q.numpy(), q_rope.numpy(), pool, *metadata, scale, causal, q.numpy(), lse.numpy())
    else:
        cuda_decode.decode(ctx, q, q_rope, pool, *metadata, scale, causal, q, lse)


def gemm(ctx: ExecContext, rows: Array, matrices: Array, out: Array, bias: Array | None = None) -> None:
    """out [tokens, heads, m] = rows [tokens, heads, n] by matrices [heads, n, m], plus a bias [m]."""
    if ctx.on_host:
        reference_gemm.gemm(rows.numpy(), matrices.numpy(), out.numpy(), bias.numpy() if bias else None)
    elif out.shape[0]:
        cublas.gemm(ctx, cublas.operand(ctx, rows), cublas.weights(ctx, matrices), out, bias)
