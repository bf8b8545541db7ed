"""The block manager's table."""

from __future__ import annotations

import numpy as np


def copy_runs(
    source: np.ndarray, target: np.ndarray, source_starts: np.ndarray, target_starts: np.ndarray, counts: np.ndarray
) -> None:
    """Between flat arrays."""
    for first, to, count in zip(source_starts.tolist(), target_starts.tolist(), counts.tolist(), strict=True):
        target[to : to + count] = source[first : first + count]
