"""What follows the projections that an engine does itself."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..runtime import Array
from ..specs.pool import Pool
from ..specs.projections import KeyNorm, RopeTable
from . import cache
from .gemm import gemm
from .indexer import layer_norm
from .prolog import TOKENS, rmsnorm


def _rotated(heads: np.ndarray, table: RopeTable, span: slice) -> np.ndarray:
    """[tokens, heads, width] in float32, with RoPE on its first columns."""
    out, rope = heads.astype(np.float32), table.rows.shape[1]
    cos, sin = np.split(table.rows.numpy()[np.asarray(table.positions)[span], None].astype(np.float32), 2, axis=2)
    first, second = (out[..., :rope:2], out[..., 1:rope:2]) if table.interleaved else np.split(out[..., :rope], 2, 2)
    first[...], second[...] = first * cos - second * sin, second * cos + first * sin
    return out


@np.errstate(all="ignore")
def norm_rope(
    q: Array, kv: Array, gamma: Array, eps: float, table: RopeTable, pool: Pool, slots: Any, w_uk: Array | None,
    outs: tuple[Array, ...],
) -> None:  # fmt: skip
    """`outs` holds q_latent if there is a `w_uk`, and otherwise the latent and the RoPE key."""
    for start in range(0, q.shape[0], TOKENS):
        span = slice(start, start + TOKENS)
        q_nope, q_rope = np.split(q.numpy()[span], [q.shape[2] - pool.rope_dim], axis=2)
        q_rope[...] = _rotated(q_rope, table, span)
        latent, rope = np.hsplit(kv.numpy()[span], [pool.latent_dim])
        latent = (rmsnorm(latent.astype(np.float32), eps) * gamma.numpy().astype(np.float32)).astype(latent.dtype)
        rope = _rotated(rope[:, None], table, span)[:, 0].astype(rope.dtype)
        cache.write(pool, latent, rope, slots[span])
        if w_uk:
            gemm(q_nope, w_uk.numpy(), outs[0].numpy()[span])
        else:
            outs[0].numpy()[span], outs[1].numpy()[span] = latent, rope


@np.errstate(all="ignore")
def index_norm_rope(
    q: Array, keys: Array, weights: Array, norm: KeyNorm, table: RopeTable, pool: Pool, slots: Any, q_out: Array,
    weights_out: Array,
) -> None:  # fmt: skip
    width = q.shape[2]
    for start in range(0, q.shape[0], TOKENS):
        span = slice(start, start + TOKENS)
        heads = np.hstack([q.numpy()[span].astype(np.float32), layer_norm(keys.numpy()[span], norm)[:, None]])
        values, exponents = cache.quantise_e8m0(_rotated(heads, table, span).reshape(-1, width), width)
        values, scales = values.reshape(heads.shape), cache.e8m0_values(exponents).reshape(heads.shape[:2])
        q_out.numpy()[span] = values[:, :-1]
        weights_out.numpy()[span] = weights.numpy()[span].astype(np.float32) * scales[:, :-1]
        wanted = np.flatnonzero(slots[span] >= 0)
        place = np.divmod(slots[span][wanted], pool.page_size)
        pool.latent.numpy()[place], pool.scales.numpy()[place] = values[wanted, -1], scales[wanted, -1:]
