"""Tokens by a projection, however it is stored."""

from __future__ import annotations

import numpy as np

from ..runtime import DTYPES
from ..specs.formats import E4M3
from ..specs.projections import GROUP, Projection
from .cache import quantise_groups
from .gemm import ELEMENTS, by_head


def _times(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return by_head(rows[:, None], matrix.T[None])[:, 0]


def dequantised(projection: Projection, first: int, end: int) -> np.ndarray:
    """These rows of an fp8 matrix, in float32."""
    assert projection.blocks
    (scales, rows, columns), values = projection.blocks, projection.matrix.numpy()[first:end]
    of_rows = scales.numpy()[np.arange(first, first + len(values)) // rows]
    return np.asarray(values.astype(np.float32) * of_rows[:, np.arange(values.shape[1]) // columns])


def _by_fp8(x: np.ndarray, projection: Projection, rounds_tokens: bool) -> np.ndarray:
    if rounds_tokens:
        values, scales = quantise_groups(x.astype(np.float32), GROUP, E4M3)
        x = values.astype(np.float32) * scales.repeat(GROUP, 1)
    (outer, inner), parts = projection.matrix.shape, []
    rows, step = outer // projection.groups, max(ELEMENTS // inner, 64)
    for group, own in enumerate(np.split(x, projection.groups, 1)):
        for first in range(group * rows, end := (group + 1) * rows, step):
            parts.append(_times(own, dequantised(projection, first, min(first + step, end))))
    return np.concatenate(parts, 1)


def product(x: np.ndarray, projection: Projection, dtype: str, tokens: int) -> np.ndarray:
    """In float32, without the bias or int8's scales. `x` is a part of a call's `tokens`, which are in `dtype`."""
    if projection.blocks:
        sums = _by_fp8(x, projection, projection.rounds_tokens(tokens, dtype))
    else:
        sums = _times(x, projection.matrix.numpy())
    if projection.low_rank:
        down, up = (each.numpy() for each in projection.low_rank)
        sums += _times(_times(x, down).astype(DTYPES[dtype]), up)
    return sums


@np.errstate(all="ignore")
def linear(x: np.ndarray, projection: Projection, out: np.ndarray) -> None:
    for start in range(0, len(x), step := max(16 * ELEMENTS // max(projection.matrix.shape), 1)):
        sums = product(x[start : start + step], projection, x.dtype.name, len(x))
        out[start : start + step] = sums + projection.bias.numpy().astype(np.float32) if projection.bias else sums
