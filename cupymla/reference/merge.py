"""Attention over the union of two sets of keys, from each set's output and statistics."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..specs.chunks import KEEP, MERGE, TAKE

ELEMENTS = 2**20
"""Of the outputs, merged at once, which bounds the working memory."""


def _state(statistics: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(max, sum), with a side that is empty or unused as (-inf, 0)."""
    row_max, total = np.moveaxis(statistics, -1, 0) if statistics.ndim == 3 else (statistics, np.float32(1))
    present = used[:, None] & (row_max != -np.inf) & (total != 0)
    return np.where(present, row_max, np.float32(-np.inf)), np.where(present, total, np.float32(0))


@np.errstate(all="ignore")
def merge_states(
    out_a: np.ndarray,
    lse_a: np.ndarray,
    out_b: np.ndarray,
    lse_b: np.ndarray,
    cu_q_lens: Any,
    ops: Any,
    out: np.ndarray,
    lse: np.ndarray,
) -> None:
    uses_a, uses_b = np.ones((2, len(out)), bool)
    if cu_q_lens is not None:
        op = np.repeat(np.full(len(cu_q_lens) - 1, MERGE) if ops is None else ops, np.diff(cu_q_lens))
        uses_a, uses_b = (np.pad(op != unused, (0, len(out) - len(op))) for unused in (TAKE, KEEP))

    step = max(ELEMENTS // max(out[:1].size, 1), 1)
    for block in (slice(start, start + step) for start in range(0, len(out), step)):
        sides = _state(lse_a[block], uses_a[block]), _state(lse_b[block], uses_b[block])
        peak = np.maximum(sides[0][0], sides[1][0])
        weights = [np.where(total == 0, total, total * np.exp(row_max - peak)) for row_max, total in sides]
        merged_total = weights[0] + weights[1]
        out[block] = sum(
            np.where(total[..., None] == 0, 0, (weight / merged_total)[..., None] * values[block].astype(np.float32))
            for (_, total), weight, values in zip(sides, weights, (out_a, out_b), strict=True)
        )
        lse[block] = np.stack([peak, merged_total], -1) if lse.ndim == 3 else peak + np.log(merged_total)
