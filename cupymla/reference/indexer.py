"""What the indexer does between its GEMMs and its scores."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..runtime import Array
from ..specs.pool import Pool
from ..specs.projections import KeyNorm, Tokens
from . import cache
from .prolog import TOKENS, rotate


def layer_norm(keys: np.ndarray, norm: KeyNorm) -> np.ndarray:
    """In float32."""
    rows, gamma, beta = (each.astype(np.float32) for each in (keys, norm.gamma.numpy(), norm.beta.numpy()))
    rows = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + np.float32(norm.eps))
    return np.asarray(rows * gamma + beta)


@np.errstate(all="ignore")
def prepare(q: Array, keys: Array, tokens: Tokens, norm: KeyNorm, pool: Pool, slots: Any) -> None:
    """Rotates some columns of `q` in place. The keys are normalised, rotated alike and cached."""
    rope = slice(norm.first_rotated, norm.first_rotated + tokens.cos.shape[1])
    for start in range(0, len(slots), TOKENS):
        span = slice(start, start + TOKENS)
        cos, sin = (each.numpy()[span].astype(np.float32) for each in (tokens.cos, tokens.sin))
        rows = layer_norm(keys.numpy()[span], norm).astype(keys.numpy().dtype)
        for part in (rows[:, None, rope], q.numpy()[span, :, rope]):
            part[...] = rotate(part.astype(np.float32), cos[:, None], sin[:, None], norm.interleaved)
        cache.write(pool, rows, rows[:, :0], slots[span])
