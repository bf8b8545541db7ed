"""The block manager's table."""

from __future__ import annotations

import itertools

import numpy as np


def copy_runs(table: np.ndarray, packed: np.ndarray, places: np.ndarray, offsets: np.ndarray, to_table: bool) -> None:
    """Run i starts at `places[i]` in the flattened table, and is `packed[offsets[i] : offsets[i + 1]]`."""
    entries = table.reshape(-1)
    for place, (first, end) in zip(places.tolist(), itertools.pairwise(offsets.tolist()), strict=True):
        runs = entries[place : place + end - first], packed[first:end]
        np.copyto(*(runs if to_table else reversed(runs)))
