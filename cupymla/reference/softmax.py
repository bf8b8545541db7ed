"""Softmax-weighted sums in float32, a block of keys at a time."""

from __future__ import annotations

import numpy as np


def _weighted_sum(weights: np.ndarray, visible: np.ndarray, values: np.ndarray) -> np.ndarray:
    """weights @ values, in which a hidden value counts for nothing even if it is not finite. 0 * NaN would be NaN."""
    if visible.all() or (finite := np.isfinite(values)).all():
        return np.asarray(weights @ values)
    sees_one = visible.astype(np.float32) @ (~finite).astype(np.float32) > 0
    return np.asarray(np.where(sees_one, weights @ values, weights @ np.where(finite, values, 0)))


class RunningAttention:
    """For rows of queries of any leading shape. Call it with NumPy's floating-point warnings off."""

    def __init__(self, rows: tuple[int, ...], width: int) -> None:
        self.row_max = np.full(
            (*rows, 1), np.finfo(np.float32).min
        )  # finite, so that an empty row never meets inf - inf
        self.total, self.weighted = np.zeros((*rows, 1), np.float32), np.zeros((*rows, width), np.float32)

    def add(self, scores: np.ndarray, visible: np.ndarray, values: np.ndarray) -> None:
        """`scores [..., rows, keys]`, already scaled, are overwritten."""
        np.copyto(scores, -np.inf, where=~visible)
        peak = np.maximum(self.row_max, scores.max(axis=-1, keepdims=True))
        weights, rescale = np.exp(np.subtract(scores, peak, out=scores), out=scores), np.exp(self.row_max - peak)
        self.total = self.total * rescale + weights.sum(axis=-1, keepdims=True)
        self.weighted = self.weighted * rescale + _weighted_sum(weights, visible, values)
        self.row_max = peak

    def out(self) -> np.ndarray:
        return np.where(self.total == 0, np.float32(0), self.weighted / self.total)

    def lse(self) -> np.ndarray:
        return np.asarray(self.row_max + np.log(self.total))[..., 0]
