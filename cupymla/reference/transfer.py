"""Rows as they are stored, out of a pool and into one: the bytes [rows, width] of each part."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..specs.pool import Pool


def _bytes(pool: Pool) -> list[np.ndarray]:
    return [part.columns(0, width, "uint8").numpy() for part, width in zip(pool.parts, pool.part_bytes, strict=True)]


def fetch(pool: Pool, slots: np.ndarray) -> list[np.ndarray]:
    place = np.divmod(slots, max(pool.page_size, 1))
    return [np.ascontiguousarray(part[place]) for part in _bytes(pool)]


def store(pool: Pool, slots: np.ndarray, rows: Sequence[np.ndarray]) -> None:
    """If there are fewer slots than rows, they take the last of those."""
    place = np.divmod(slots, max(pool.page_size, 1))
    for part, values in zip(_bytes(pool), rows, strict=True):
        part[place] = values[len(values) - len(slots) :]
