"""Decode in float32, a block of queries against a block of keys at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..specs.pool import Pool
from . import cache
from .softmax import RunningAttention

ROWS, KEYS = 1024, 2048
"""Query heads and keys in a block, which bound the working memory."""


def visible(keys: np.ndarray, queries: np.ndarray, older: int, causal: bool, masks: np.ndarray | None) -> np.ndarray:
    """[queries, keys]: what each of a sequence's queries sees. `older` keys come before the new tokens."""
    new_token = keys - older
    if masks is not None:
        return np.asarray((new_token < 0) | (masks[queries, None] >> np.maximum(new_token, 0) & 1 == 1))
    return np.asarray((new_token <= queries[:, None]) | (not causal))


def window_starts(
    queries: np.ndarray, older: int, length: int, causal: bool, masks: np.ndarray | None, window: int
) -> np.ndarray:
    """The first key of each query's window, which may be negative."""
    if masks is None:
        return np.asarray((older + queries + 1 if causal else np.full(len(queries), length)) - window)
    new_keys = np.arange(max(older, 0), length)
    seen = visible(new_keys, queries, older, causal, masks)
    from_here_on = seen[:, ::-1].cumsum(1)[:, ::-1]
    return np.asarray(max(older, 0) + (from_here_on > window).sum(1) - np.maximum(window - seen.sum(1), 0))


@np.errstate(all="ignore")
def decode(
    q_latent: np.ndarray,
    q_rope: np.ndarray,
    pool: Pool,
    table: Any,
    seq_lens: Any,
    cu_q_lens: Any,
    tree_mask: Any,
    scale: float,
    causal: bool,
    out: np.ndarray,
    lse: np.ndarray,
    window: int | None = None,
) -> None:
    if not lse.size:
        return
    tokens, heads = lse.shape
    if cu_q_lens is None:
        cu_q_lens = np.arange(len(seq_lens) + 1) * (tokens // len(seq_lens))
    out[cu_q_lens[-1] :], lse[cu_q_lens[-1] :] = 0, -np.inf
    step = max(ROWS // heads, 1)

    for sequence, length in enumerate(seq_lens):
        first, end = cu_q_lens[sequence : sequence + 2]
        older, masks = length - (end - first), None if tree_mask is None else tree_mask[first:end]
        for start in range(first, end, step):
            block = slice(start, min(start + step, end))
            queries = np.arange(block.start, block.stop) - first
            rows = len(queries) * heads
            q = [part[block].astype(np.float32).reshape(rows, part.shape[2]) for part in (q_latent, q_rope)]
            state = RunningAttention((rows,), pool.latent_dim)

            last = older + queries[-1] + 1 if causal else length
            starts = window_starts(queries, older, length, causal, masks, window) if window else np.zeros(1, int)
            for first_key in range(max(starts.min(), 0), last, KEYS):
                keys = np.arange(first_key, min(first_key + KEYS, last))
                latent, rope = cache.load(pool, cache.slots_of(pool, table, sequence, keys))
                scores = (q[0] @ latent.T + q[1] @ rope.T) * np.float32(scale)
                seen = visible(keys, queries, older, causal, masks) & (keys >= starts[:, None])
                state.add(scores, seen.repeat(heads, axis=0), latent)

            out[block], lse[block] = state.out().reshape(-1, heads, pool.latent_dim), state.lse().reshape(-1, heads)
