"""Selection of keys, and attention over those selected, in float32."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..specs.pool import Pool
from . import cache
from .decode import visible
from .softmax import RunningAttention

ELEMENTS = 2**22
"""Of scores or gathered rows at once, which bounds the working memory."""


def select_top_k(scores: np.ndarray, lens: Any, out: np.ndarray) -> None:
    out[...] = -1
    width, k = scores.shape[1], min(out.shape[1], scores.shape[1])
    step = max(ELEMENTS // max(width, 1), 1)
    for start in range(0, len(scores), step):
        rows = slice(start, start + step)
        limits = width if lens is None else lens[rows, None]
        # A stable sort puts NaN last, and of those the ones past a row's end.
        order = np.argsort(np.where(np.arange(width) < limits, -scores[rows].astype(np.float32), np.nan), stable=True)
        out[rows, :k] = np.where(order[:, :k] < limits, order[:, :k], -1)


def index_scores(q: np.ndarray, weights: np.ndarray, pool: Pool, slots: np.ndarray) -> np.ndarray:
    """[queries, slots]: the sum over heads of weight * relu(q . key). NaN counts as the least score."""
    scores = np.empty((len(q), len(slots)), np.float32)
    step, rows = max(ELEMENTS // (weights.size + q.shape[2]), 1), q.astype(np.float32).reshape(weights.size, -1)
    for start in range(0, len(slots), step):
        dots = np.fmax(rows @ cache.load(pool, slots[start : start + step])[0].T, 0)
        scores[:, start : start + step] = (weights[:, None] @ dots.reshape(*weights.shape, -1))[:, 0]
    return np.fmax(scores, -np.inf, out=scores)


@np.errstate(all="ignore")
def select_slots(
    q: np.ndarray,
    weights: np.ndarray,
    pool: Pool,
    table: Any,
    seq_lens: Any,
    cu_q_lens: Any,
    masks: Any,
    out: np.ndarray,
) -> None:
    out[...] = -1
    if cu_q_lens is None:
        cu_q_lens = np.arange(len(seq_lens) + 1) * (len(q) // max(len(seq_lens), 1))
    for sequence in np.flatnonzero(seq_lens):
        (first, end), keys = cu_q_lens[sequence : sequence + 2], np.arange(seq_lens[sequence])
        slots, step = cache.slots_of(pool, table, sequence, keys), max(min(ELEMENTS // len(keys), 256), 1)
        for start in range(first, end, step):
            piece = slice(start, min(start + step, end))
            queries, older = np.arange(piece.start, piece.stop) - first, len(keys) - (end - first)
            seen = visible(keys, queries, older, masks is None, None if masks is None else masks[first:end])
            chosen = np.empty_like(out[piece])
            select_top_k(np.where(seen, index_scores(q[piece], weights[piece], pool, slots), np.nan), None, chosen)
            out[piece] = np.where((chosen >= 0) & np.take_along_axis(seen, chosen, 1), slots[chosen], -1)


@np.errstate(all="ignore")
def sparse_decode(
    q_latent: np.ndarray, q_rope: np.ndarray, pool: Pool, slots: Any, scale: float, out: np.ndarray, lse: np.ndarray
) -> None:
    step = max(ELEMENTS // (pool.latent_dim + pool.rope_dim + lse.shape[1]), 1)
    for token, own in enumerate(slots):
        q, own = [part[token].astype(np.float32) for part in (q_latent, q_rope)], own[own >= 0]
        state = RunningAttention(lse.shape[1:], pool.latent_dim)
        for start in range(0, len(own), step):
            latent, rope = cache.load(pool, own[start : start + step])
            state.add((q[0] @ latent.T + q[1] @ rope.T) * np.float32(scale), np.array(True), latent)
        out[token], lse[token] = state.out(), state.lse()
