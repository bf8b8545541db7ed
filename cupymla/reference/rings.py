"""Compressed rows, windows, and RoPE on a row's last columns. All arithmetic is in float32."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..runtime import DTYPES, Array
from ..specs.pool import Pool
from ..specs.projections import Rotary
from ..specs.rings import AllPooled, Pooling, Sequences, Window, WindowInputs
from . import cache, transfer

ELEMENTS = 2**22
"""At once, which bounds the working memory."""


class _Sequence(NamedTuple):
    number: int
    first_token: int
    cached: int
    length: int
    source: int
    target: int
    pages: np.ndarray


def _with_new_tokens(sequences: Any) -> Iterator[_Sequence]:
    table, seq_lens, cu_q_lens, states = sequences
    for number in np.flatnonzero(counts := np.diff(cu_q_lens)).tolist():
        length, (source, target) = int(seq_lens[number]), states[2 * number : 2 * number + 2].tolist()
        cached = max(length - int(counts[number]), 0)
        yield _Sequence(number, int(cu_q_lens[number]), cached, length, source, target, table[number])


def _runs(start: int, stop: int, elements_each: int) -> Iterator[np.ndarray]:
    step = max(ELEMENTS // max(elements_each, 1), 1)
    return (np.arange(first, min(first + step, stop)) for first in range(start, stop, step))


def _normalised(rows: np.ndarray, gamma: Array | None, eps: float) -> np.ndarray:
    rows = rows.astype(np.float32)
    rows /= np.sqrt(np.square(rows).mean(-1, keepdims=True) + np.float32(eps))
    return rows * gamma.numpy().astype(np.float32) if gamma else rows


def _rotate(rows: np.ndarray, rotary: Rotary, positions: np.ndarray, sign: int = 1) -> None:
    """Of float32 rows [T, ..., width], in place."""
    angles = positions.astype(np.float32).reshape(-1, *[1] * (rows.ndim - 1)) * rotary.frequencies.numpy()[0]
    cos, sin = np.cos(angles) * np.float32(rotary.amplitude), np.sin(angles) * np.float32(sign * rotary.amplitude)
    tail = rows[..., rows.shape[-1] - 2 * angles.shape[-1] :]
    first, second = tail[..., 0::2], tail[..., 1::2]
    tail[..., 0::2], tail[..., 1::2] = first * cos - second * sin, second * cos + first * sin


def _write(pool: Pool, rows: np.ndarray, dtype: str, slots: np.ndarray) -> None:
    cache.write(pool, rows.astype(DTYPES[dtype]), rows[:, :0], slots)


@np.errstate(all="ignore")
def rotate_heads(heads: np.ndarray, rotary: Rotary, positions: Any, sign: int, eps: float | None) -> None:
    for tokens in _runs(0, len(heads), heads[:1].size):
        rows = heads[tokens].astype(np.float32) if eps is None else _normalised(heads[tokens], None, eps)
        _rotate(rows, rotary, positions[tokens], sign)
        heads[tokens] = rows


@np.errstate(all="ignore")
def compress(
    values: np.ndarray, logits: np.ndarray, pooling: Pooling, dtype: str, ring: Pool, pool: Pool, sequences: Sequences
) -> None:
    ratio, width, kept = pooling.ratio, pooling.width, ring.latent.numpy()
    places = np.arange(pooling.reach + 1)
    columns = (places // ratio * width)[:, None] + np.arange(width)
    bias = pooling.bias.numpy().astype(np.float32)[places[:, None] % ratio, columns]

    def inputs(sequence: _Sequence, indices: np.ndarray) -> np.ndarray:
        """[..., values | logits] of these tokens, whether they are new or cached."""
        tokens = sequence.first_token + np.maximum(indices - sequence.cached, 0)
        found = np.concatenate([values[tokens], logits[tokens]], -1)
        found[indices < sequence.cached] = kept[sequence.source, indices[indices < sequence.cached] % ring.page_size]
        return found

    for each in _with_new_tokens(sequences):
        for groups in _runs(each.cached // ratio, each.length // ratio, len(places) * ring.latent_dim):
            indices = (groups[:, None] + 1) * ratio - len(places) + places
            found, exists = inputs(each, indices), (indices >= 0)[..., None]
            terms, scores = (half[:, places[:, None], columns] for half in np.split(found, 2, -1))
            scores = np.where(exists, scores + bias, -np.inf)
            weights = np.exp(scores - scores.max(1, keepdims=True))
            rows = (weights * np.where(exists, terms, 0)).sum(1) / weights.sum(1)
            rows = _normalised(rows, pooling.gamma, pooling.eps)
            _rotate(rows, pooling.rotary, groups * ratio)
            _write(pool, rows, dtype, pool.slots_of(each.pages, groups))
        for indices in _runs(max(each.cached, each.length - ring.page_size), each.length, ring.latent_dim):
            kept[each.target, indices % ring.page_size] = inputs(each, indices)


@np.errstate(all="ignore")
def window_rows(given: WindowInputs, window: Window, pooled: AllPooled | None, sequences: Sequences) -> None:
    c, (ring, reach, scratch, _), listed = given.c.numpy(), window, window.slots.numpy()
    for tokens in _runs(0, len(c), c.shape[1]):
        c[tokens] = _normalised(c[tokens], given.gamma_c, given.eps)
    listed[...] = -1
    if pooled:
        pooled.lens.numpy()[...] = 0
    for each in _with_new_tokens(sequences):
        in_scratch = each.first_token + reach * (each.number + 1) - each.cached
        if scratch:
            older = np.arange(max(each.cached - reach, 0), each.cached)
            copied = transfer.fetch(ring, each.source * ring.page_size + older % ring.page_size)
            transfer.store(scratch, in_scratch + older, copied)
        for indices in _runs(each.cached, each.length, ring.latent_dim + reach):
            tokens = each.first_token + indices - each.cached
            rows = _normalised(given.rows.numpy()[tokens], given.gamma_row, given.eps)
            _rotate(rows, given.rotary, np.asarray(given.positions)[tokens])
            slots = each.target * ring.page_size + indices % ring.page_size
            _write(ring, rows, given.rows.dtype, np.where(indices >= each.length - ring.page_size, slots, -1))
            if scratch:
                _write(scratch, rows, given.rows.dtype, in_scratch + indices)
            seen = np.maximum(indices - reach, 0)[:, None] + np.arange(reach + 1)
            slots = in_scratch + seen if scratch else each.target * ring.page_size + seen % ring.page_size
            listed[tokens] = np.where(seen <= indices[:, None], slots, -1)
        if pooled:
            own, count = (
                slice(each.first_token, each.first_token + each.length - each.cached),
                pooled.pool.rows_of(each.length),
            )
            pooled.slots.numpy()[own, :count] = pooled.pool.slots_of(each.pages, np.arange(count))
            pooled.lens.numpy()[own] = np.arange(each.cached + 1, each.length + 1) // pooled.pool.tokens_per_row
