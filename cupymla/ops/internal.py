"""Steps of a layer that have no public name. Their arguments have been checked."""

from __future__ import annotations

from ..arrays import Array, Integers, Side
from ..cuda import cublas
from ..cuda import decode as cuda_decode
from ..cuda import indexer as cuda_indexer
from ..cuda import rotary as cuda_rotary
from ..pool import Pool
from ..projections import KeyNorm, Rotary, Tokens
from ..reference import indexer as reference_indexer
from ..reference import products
from ..reference import rotary as reference_rotary


def check_widths(side: Side, pool: Pool) -> None:
    """Refuses, before the prolog has written to it, a cache that attention would."""
    if not side.on_host:
        cuda_decode.check_widths(pool)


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


def product(side: Side, rows: Array, matrices: Array, out: Array, bias: Array | None = None) -> None:
    """out [tokens, heads, m] = rows [tokens, heads, n] by matrices [heads, n, m], plus a bias [m]."""
    if side.on_host:
        products.product(rows.numpy(), matrices.numpy(), out.numpy(), bias.numpy() if bias else None)
    elif out.shape[0]:
        cublas.product(side, cublas.operand(side, rows), cublas.weights(side, matrices), out, bias)
