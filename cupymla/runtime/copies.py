"""Pickles and deep-copies an `Array` by its values. Its address means nothing to a copy, or in another process."""

from __future__ import annotations

import copyreg
from typing import Any

import numpy as np

from .array import DTYPES, HOST, ITEM_BYTES, Array, parse_device, place_name
from .context import ExecContext
from .libraries import library_named


def _packed_strides(array: Array) -> tuple[tuple[int, ...], int]:
    """Strides without gaps, in the array's order of axes and as aligned as its own; and the bytes that they span."""
    strides, size = [0] * len(array.shape), ITEM_BYTES[array.dtype]
    for axis in sorted(reversed(range(len(strides))), key=lambda axis: abs(array.strides[axis])):
        alignment = min(array.strides[axis] & -array.strides[axis], 16) or 1
        strides[axis] = -(-size // alignment) * alignment
        size = strides[axis] * array.shape[axis]
    if array.shape and array.shape[-1] < 2:
        strides[-1] = ITEM_BYTES[array.dtype]
    return tuple(strides), size


def _reduce(array: Array) -> tuple[Any, ...]:
    if array.owner is None:
        raise TypeError("cannot copy or pickle memory that a compiler has lent for one call")
    strides, size = _packed_strides(array)
    data = np.zeros(size, np.uint8)
    with ExecContext({"array": array}, shared=True) as ctx:
        if ctx.capturing:
            raise TypeError("cannot copy or pickle device memory while a graph is captured")
        if array.lease:
            array.lease.wait(ctx.stream)
        if size:
            np.ndarray(array.shape, DTYPES[array.dtype], data, 0, strides)[...] = ctx.fetch(array)
    return _restore, (data, array.shape, strides, array.dtype, place_name(array.device), array.library.name)


def _restore(
    data: np.ndarray, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str, place: str, library: str
) -> Array:
    device = parse_device(place)
    with ExecContext.on(device, library_named(library, device)) as ctx:
        made = ctx.place(data) if device == HOST else ctx.adopt(data)
    return Array(made.ptr, shape, strides, dtype, device, made.library, made.owner)


copyreg.pickle(Array, _reduce)
