"""The block manager's table."""

from __future__ import annotations

import numpy as np


def edit_table(table: np.ndarray, indices: np.ndarray, pages: np.ndarray) -> None:
    np.put(table, indices, pages)
