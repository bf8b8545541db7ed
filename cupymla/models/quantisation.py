"""Matrices that are stored in fp8, with a scale for the whole, for each row, or for each block."""

from __future__ import annotations

from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..runtime import DTYPES
from ..specs.formats import E4M3, LARGEST
from .settings import Settings

SCALE_NAMES = "weight_scale_inv", "weight_scale", "scale"
"""Beside a `weight`. Each of them multiplies it."""
BLOCK = 128
"""Rows and columns, where a checkpoint does not say."""


class Scales(NamedTuple):
    """As `Blocks`, in NumPy."""

    values: np.ndarray
    rows: int
    columns: int


def _declared_blocks(quantisation: Settings) -> set[tuple[int, int]]:
    """The rows and columns that share a scale: as DeepSeek states them, or each group of compressed-tensors."""
    stated = [("weight_block_size", quantisation.get("weight_block_size", list))]
    groups = quantisation.section("config_groups")
    for weights in (groups.section(name).section("weights") for name in groups.values):
        stated.append(("block_structure", weights.get("block_structure", list)))
        if weights.get("strategy", str) == "group":
            stated.append(("group_size", [1, weights.integer("group_size")]))
    for key, sizes in stated:
        if sizes is not None and (len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes)):
            raise ValueError(f"{key} in quantization_config: expected two sizes, got {sizes}")
    return {(sizes[0], sizes[1]) for _, sizes in stated if sizes}


def block_of(shape: tuple[int, ...], scales: tuple[int, ...], quantisation: Settings, name: str) -> tuple[int, int]:
    """The block that one scale covers, from the shapes of the matrix and of its scales."""
    (rows, columns), declared = shape, _declared_blocks(quantisation)
    if set(scales) <= {1} and (len(scales) < 2 or not declared):
        return rows, columns
    if scales in ((rows,), (rows, 1)):
        return 1, columns
    grids = {block: (-(-rows // block[0]), -(-columns // block[1])) for block in sorted(declared) or [(BLOCK, BLOCK)]}
    fitting = {(min(block[0], rows), min(block[1], columns)) for block, grid in grids.items() if grid == scales}
    if len(fitting) != 1:
        expected = " or ".join(f"{grid} for blocks of {block[0]} x {block[1]}" for block, grid in grids.items())
        raise ValueError(f"{name}: expected shape {expected}, got {scales}{', which fits several' * bool(fitting)}")
    return fitting.pop()


def checked_scales(shape: tuple[int, ...], stored: np.ndarray, quantisation: Settings, name: str) -> Scales:
    """Of a matrix of this shape. `name` is that of the scales. Bytes are E8M0: powers of two."""
    rows, columns = block_of(shape, stored.shape, quantisation, name)
    scales = (stored.view(ml_dtypes.float8_e8m0fnu) if stored.dtype == np.uint8 else stored).astype(np.float32)
    if not np.isfinite(scales).all():
        raise ValueError(f"{name}: expected finite scales, got {scales[~np.isfinite(scales)][0]}")
    return Scales(scales.reshape(-(-shape[0] // rows), -1), rows, columns)


def dequantised(values: np.ndarray, scales: Scales, dtype: str) -> np.ndarray:
    result = np.empty(values.shape, DTYPES[dtype])
    for band, of_band in enumerate(scales.values):
        span = slice(band * scales.rows, (band + 1) * scales.rows)
        result[span] = values[span].astype(np.float32) * of_band.repeat(scales.columns)[: values.shape[1]]
    return result


def quantised(matrix: np.ndarray, name: str) -> tuple[np.ndarray, Scales]:
    """In e4m3, under a scale for each block that brings its largest magnitude to 448."""
    values, scales = np.empty(matrix.shape, DTYPES[E4M3]), []
    for first in range(0, len(matrix), BLOCK):
        band = matrix[first : first + BLOCK].astype(np.float32)
        if not np.isfinite(band).all():
            raise ValueError(f"{name}: expected finite weights to quantise, got {band[~np.isfinite(band)][0]}")
        largest = np.maximum.reduceat(np.abs(band).max(0), np.arange(0, band.shape[1], BLOCK))
        scales.append(np.maximum(largest / np.float32(LARGEST[E4M3]), np.finfo(np.float32).tiny))
        values[first : first + BLOCK] = band / scales[-1].repeat(BLOCK)[: band.shape[1]]
    return values, Scales(np.stack(scales), BLOCK, BLOCK)
