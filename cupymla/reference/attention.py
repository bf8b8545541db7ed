"""Packed multi-head attention in float32, a block of heads, queries and keys at a time."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from .softmax import RunningAttention

HEADS, QUERIES, KEYS = 8, 256, 1024
"""In a block, which bounds the working memory."""


def _by_head(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32, copy=False).swapaxes(0, 1)


@np.errstate(all="ignore")
def attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    cu_q_lens: Any,
    cu_kv_lens: Any,
    scale: float,
    causal: bool,
    out: np.ndarray,
    lse: np.ndarray,
) -> None:
    out[cu_q_lens[-1] :], lse[cu_q_lens[-1] :] = 0, -np.inf
    for (first, end), (first_key, end_key) in zip(*map(itertools.pairwise, (cu_q_lens, cu_kv_lens)), strict=True):
        for head, start in itertools.product(range(0, q.shape[1], HEADS), range(first, end, QUERIES)):
            heads, queries = slice(head, head + HEADS), slice(start, min(start + QUERIES, end))
            last_seen = end_key - end + np.arange(queries.start, queries.stop) if causal else np.array([end_key - 1])
            block = _by_head(q[queries, heads])
            state = RunningAttention(block.shape[:2], v.shape[2])
            for key in range(first_key, last_seen[-1] + 1, KEYS):
                keys = slice(key, min(key + KEYS, last_seen[-1] + 1))
                scores = block @ _by_head(k[keys, heads]).swapaxes(1, 2) * np.float32(scale)
                state.add(scores, np.arange(keys.start, keys.stop) <= last_seen[:, None], _by_head(v[keys, heads]))
            out[queries, heads], lse[queries, heads] = state.out().swapaxes(0, 1), state.lse().T
