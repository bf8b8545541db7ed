"""Rows as they are stored, out of a pool and into one: the bytes [rows, width] of each part."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..runtime import ITEM_BYTES, Array
from ..specs.pool import Pool


def _bytes(part: Array) -> np.ndarray:
    return part.columns(0, part.shape[2] * ITEM_BYTES[part.dtype], "uint8").numpy()


def fetch(pool: Pool, slots: np.ndarray) -> list[np.ndarray]:
    place = np.divmod(slots, max(pool.page_size, 1))
    return [np.ascontiguousarray(_bytes(part)[place]) for part in pool.parts]


def store(pool: Pool, slots: np.ndarray, rows: Sequence[np.ndarray]) -> None:
    place = np.divmod(slots, max(pool.page_size, 1))
    for part, values in zip(pool.parts, rows, strict=True):
        _bytes(part)[place] = values
