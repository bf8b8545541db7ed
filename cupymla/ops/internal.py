"""Steps of a layer that have no public name. Their arguments have been checked."""

from __future__ import annotations

from ..cuda import cublas
from ..cuda import decode as cuda_decode
from ..cuda import indexer as cuda_indexer
from ..cuda import rope as cuda_rotary
from ..cuda import sparse as cuda_sparse
from ..cuda.replay import Recordings as Recordings
from ..reference import decode as reference_decode
from ..reference import gemm
from ..reference import indexer as reference_indexer
from ..reference import rope as reference_rotary
from ..reference import sparse as reference_sparse
from ..runtime import Array, Integers, Side
from ..specs.metadata import Paging
from ..specs.pool import Pool
from ..specs.projections import KeyNorm, Rotary, Tokens


def check_widths(side: Side, pool: Pool) -> None:
    """Refuses, before the prolog has written to it, a cache that attention would."""
    if not side.on_host:
        cuda_decode.check_widths(pool)


def check_keys(side: Side, keys: Pool, dtype: str, heads: int) -> None:
    """Likewise for an indexer of that many heads."""
    if not side.on_host:
        cuda_sparse.check_keys(keys, dtype, heads)


def with_angles(
    side: Side, x: Array, rotary: Rotary, positions: Integers, seq_lens: Integers, cu_q_lens: Integers
) -> Tokens:
    shape = x.shape[0], 2 * rotary.frequencies.shape[1]
    factors = side.empty(shape[:1], "float32") if rotary.growth else None
    tokens = Tokens(x, side.empty(shape, x.dtype), side.empty(shape, x.dtype), factors)
    if side.on_host:
        reference_rotary.fill(rotary, positions, seq_lens, cu_q_lens, tokens)
    else:
        cuda_rotary.fill(side, rotary, positions, seq_lens, cu_q_lens, tokens)
    return tokens


def prepare_indexer(
    side: Side, q: Array, keys: Array, tokens: Tokens, norm: KeyNorm, pool: Pool, slots: Integers
) -> None:
    if side.on_host:
        reference_indexer.prepare(q, keys, tokens, norm, pool, slots)
    else:
        cuda_indexer.prepare(side, q, keys, tokens, norm, pool, slots)


def select_slots(side: Side, q: Array, weights: Array, keys: Pool, paging: Paging, k: int) -> Array:
    out = side.empty((q.shape[0], k), "int32")
    if side.on_host:
        reference_sparse.select_slots(q.numpy(), weights.numpy(), keys, *paging, out.numpy())
    else:
        cuda_sparse.select_slots(side, q, weights, keys, *paging, out)
    return out


def decode(side: Side, q: Array, q_rope: Array, pool: Pool, paging: Paging, scale: float) -> None:
    """The output takes the place of `q`."""
    lse, causal = side.empty(q.shape[:2], "float32"), paging.tree_mask is None
    if side.on_host:
        reference_decode.decode(q.numpy(), q_rope.numpy(), pool, *paging, scale, causal, q.numpy(), lse.numpy())
    else:
        cuda_decode.decode(side, q, q_rope, pool, *paging, scale, causal, q, lse)


def product(side: Side, rows: Array, matrices: Array, out: Array, bias: Array | None = None) -> None:
    """out [tokens, heads, m] = rows [tokens, heads, n] by matrices [heads, n, m], plus a bias [m]."""
    if side.on_host:
        gemm.product(rows.numpy(), matrices.numpy(), out.numpy(), bias.numpy() if bias else None)
    elif out.shape[0]:
        cublas.product(side, cublas.operand(side, rows), cublas.weights(side, matrices), out, bias)
