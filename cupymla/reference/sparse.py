"""Selection of keys, and attention over those selected, in float32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..specs.metadata import DecodeArrays, Selection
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
        best = np.sort(order[:, :k])
        out[rows, :k] = np.where(best < limits, best, -1)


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
    for sequence in np.flatnonzero(seq_lens >= pool.tokens_per_row):
        (first, end), keys = cu_q_lens[sequence : sequence + 2], np.arange(pool.rows_of(seq_lens[sequence]))
        slots, step = pool.slots_of(table[sequence], keys), max(min(ELEMENTS // len(keys), 256), 1)
        last_tokens = (keys + 1) * pool.tokens_per_row - 1
        for start in range(first, end, step):
            piece = slice(start, min(start + step, end))
            queries, older = np.arange(piece.start, piece.stop) - first, seq_lens[sequence] - (end - first)
            seen = visible(last_tokens, queries, older, masks is None, None if masks is None else masks[first:end])
            chosen = np.empty_like(out[piece])
            select_top_k(np.where(seen, index_scores(q[piece], weights[piece], pool, slots), np.nan), None, chosen)
            kept = (chosen >= 0) & np.take_along_axis(seen, chosen, 1)
            out[piece] = np.take_along_axis(np.where(kept, slots[chosen], -1), np.argsort(~kept, stable=True), 1)


def _counted_slots(selection: Selection, token: int, tokens: int) -> np.ndarray:
    pool, slots, lens = selection
    assert isinstance(slots, np.ndarray) and isinstance(lens, np.ndarray | None)
    own = slots[token, : None if lens is None else max(lens[token * len(lens) // tokens], 0)]
    return np.asarray(own[(own >= 0) & (own < pool.num_pages * pool.page_size)])


@np.errstate(all="ignore")
def sparse_decode(call: DecodeArrays, selections: Sequence[Selection], scale: float) -> None:
    q_latent, q_rope, out, lse = (each.numpy() for each in call[:4])
    tokens, heads, width = out.shape
    step = max(ELEMENTS // (width + q_rope.shape[2] + heads), 1)
    for token in range(tokens):
        q, state = [part[token].astype(np.float32) for part in (q_latent, q_rope)], RunningAttention((heads,), width)
        for selection in selections:
            own = _counted_slots(selection, token, tokens)
            for start in range(0, len(own), step):
                latent, rope = cache.load(selection.pool, own[start : start + step])
                state.add((q[0] @ latent.T + q[1] @ rope.T) * np.float32(scale), np.array(True), latent)
        values, of_keys = state.out(), state.lse()
        with_sinks, empty = of_keys, of_keys == -np.inf
        if call.sinks:
            with_sinks = np.logaddexp(of_keys, call.sinks.numpy())
            values *= np.where(empty, np.float32(0), np.exp(of_keys - with_sinks))[:, None]
        out[token], lse[token] = values, np.where(empty, np.inf, of_keys) if call.as_flash_mla else with_sinks
        if call.max_logits:
            call.max_logits.numpy()[token] = np.where(empty, -np.inf, state.row_max[:, 0])
