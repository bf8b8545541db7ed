"""Brings inputs into the forms that the kernels read, copying only those that are not."""

from __future__ import annotations

import math

from ..arrays import ITEM_BYTES, Array, Integers, Side
from . import loader
from .loader import Module, Target

THREADS = 256
_C_TYPES = {"int8": "signed char", "int16": "short", "int32": "int", "uint8": "u8", "uint16": "u16", "uint32": "u32"}
_READ_IN_PLACE = {"int32": 4, "int64": 8, "uint64": 8}
_ARGUMENTS = loader.Arguments("8q")

INTEGERS = "3q"
"""The layout of `Integers` in common.cuh."""


def module(target: Target, source: str = "u16", result: str = "u16") -> Module:
    return loader.module("inputs.cu", target, THREADS=THREADS, FROM_T=source, TO_T=result)


DEFAULT = module(Target())


def _copy(side: Side, array: Array, dtype: str, c_types: tuple[str, str]) -> Array:
    copy = side.empty(array.shape, dtype)
    if count := math.prod(array.shape):
        padding = 3 - len(array.shape)
        arguments = _ARGUMENTS.pack(copy.ptr, array.ptr, *[1] * padding, *array.shape, *[0] * padding, *array.strides)
        kernel = module(loader.target_of(side.device), *c_types).kernel("copy_dense", side.device)
        kernel.launch(side.stream, -(-count // THREADS), arguments)
    return copy


def rows(side: Side, array: Array) -> Array:
    """Floating data with a contiguous last axis, aligned to 16 bytes if its width allows."""
    if array.last_axis_contiguous and (array.alignment == 16 or array.shape[-1] * ITEM_BYTES[array.dtype] % 16):
        return array
    bits = f"u{8 * ITEM_BYTES[array.dtype]}"
    return _copy(side, array, array.dtype, (bits, bits))


def integers(side: Side, *metadata: Integers | None) -> list[tuple[int, ...]]:
    """The fields of each array's `Integers`, followed for a table by those that make it a `BlockTable`."""
    on_host = [each for each in metadata if each is not None and type(each) is not Array]
    uploaded = side.upload(on_host) if on_host else on_host  # type: ignore[arg-type]
    fields: list[tuple[int, ...]] = []
    for each in metadata:
        if each is None:
            fields.append((0, 0, 0))
            continue
        array: Array = each if type(each) is Array else uploaded.pop(0)  # type: ignore[assignment]
        size, strides = _READ_IN_PLACE.get(array.dtype), array.strides
        if size is None or (array.ptr | strides[0] | strides[-1]) % size:
            array = _copy(side, array, "int64", (_C_TYPES.get(array.dtype, "i64"), "i64"))
            size, strides = 8, array.strides
        vector = array.ptr, strides[-1], size
        fields.append(vector if len(strides) == 1 else (*vector, strides[0], array.shape[1]))
    return fields
