"""Matrices that are stored in fp8, with a scale for the whole, for each row, or for each block."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from ..runtime import DTYPES
from .settings import Settings

SCALE_NAMES = "weight_scale_inv", "weight_scale", "scale"
"""Beside a `weight`. Each of them multiplies it."""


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


def _block(shape: tuple[int, ...], scales: np.ndarray, quantisation: Settings, name: str) -> tuple[int, int]:
    """The block that one of these scales covers, in a matrix of this shape."""
    (rows, columns), declared = shape, _declared_blocks(quantisation)
    if scales.size == 1 and (scales.ndim < 2 or not declared):
        return rows, columns
    if scales.shape in ((rows,), (rows, 1)):
        return 1, columns
    grids = {block: (-(-rows // block[0]), -(-columns // block[1])) for block in sorted(declared) or [(128, 128)]}
    fitting = {(min(block[0], rows), min(block[1], columns)) for block, grid in grids.items() if grid == scales.shape}
    if len(fitting) != 1:
        expected = " or ".join(f"{grid} for blocks of {block[0]} x {block[1]}" for block, grid in grids.items())
        raise ValueError(
            f"{name}: expected shape {expected}, got {scales.shape}{', which fits several' * bool(fitting)}"
        )
    return fitting.pop()


def dequantised(values: np.ndarray, scales: np.ndarray, quantisation: Settings, name: str, dtype: str) -> np.ndarray:
    """`name` is that of the scales. Bytes are E8M0: powers of two."""
    rows, columns = _block(values.shape, scales, quantisation, name)
    scales = (scales.view(ml_dtypes.float8_e8m0fnu) if scales.dtype == np.uint8 else scales).astype(np.float32)
    if not np.isfinite(scales).all():
        raise ValueError(f"{name}: expected finite scales, got {scales[~np.isfinite(scales)][0]}")
    result = np.empty(values.shape, DTYPES[dtype])
    for band, of_band in enumerate(scales.reshape(-(-len(values) // rows), -1)):
        span = slice(band * rows, (band + 1) * rows)
        result[span] = values[span].astype(np.float32) * np.repeat(of_band, columns)[: values.shape[1]]
    return result
