"""Plain GEMMs, which widen only a part of the matrices at a time."""

from __future__ import annotations

import numpy as np

ELEMENTS = 2**20
"""Of weights that are widened at once."""


def by_head(rows: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """[tokens, heads or 1, n] by [heads, n, m], as [tokens, heads, m]: in float32, or exactly for int8."""
    wide = np.float64 if matrices.dtype == np.int8 else np.float32
    rows, (heads, inner, width) = rows.astype(wide, copy=False).swapaxes(0, 1), matrices.shape
    out, step = np.empty((heads, rows.shape[1], width), np.float32), max(ELEMENTS // max(heads * inner, 1), 64)
    for start in range(0, width, step):
        out[..., start : start + step] = rows @ matrices[..., start : start + step].astype(wide, copy=False)
    return out.swapaxes(0, 1)


@np.errstate(all="ignore")
def gemm(rows: np.ndarray, matrices: np.ndarray, out: np.ndarray) -> None:
    step = max(16 * ELEMENTS // (len(matrices) * max(matrices.shape[1:])), 1)
    for start in range(0, len(rows), step):
        out[start : start + step] = by_head(rows[start : start + step], matrices)
