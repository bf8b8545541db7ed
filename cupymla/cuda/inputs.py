"""Brings inputs into the forms that the kernels read, copying only those that are not."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..runtime import ITEM_BYTES, Array, ExecContext, Integers
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import struct_named

THREADS = 256
_C_TYPES = {
    "bool": "u8",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "uint8": "u8",
    "uint16": "u16",
    "uint32": "u32",
}
_READ_IN_PLACE = {"int32": 4, "int64": 8, "uint64": 8}
_COPY_ARGS, _STRIDED = struct_named("CopyArgs"), struct_named("Strided")


def module(target: Target, source: str = "u16", result: str = "u16") -> Module:
    return loader.module("common/inputs.cu", target, THREADS=THREADS, FROM_T=source, TO_T=result)


DEFAULT = module(Target())


def copy(ctx: ExecContext, source: Array, target: Array) -> Array:
    """Between arrays of one shape, of up to three axes. Integers may change their type."""
    if count := math.prod(source.shape):
        bits, padding = f"u{8 * ITEM_BYTES[source.dtype]}", 3 - len(source.shape)
        c_types = (bits, bits) if source.dtype == target.dtype else (_C_TYPES.get(source.dtype, "i64"), "i64")
        kernel = module(loader.target_of(ctx.device), *c_types).kernel("copy_strided", ctx.device)
        args = _COPY_ARGS(
            source=_STRIDED(data=source, strides=(0,) * padding + source.strides),
            target=_STRIDED(data=target, strides=(0,) * padding + target.strides),
            shape=(1,) * padding + source.shape,
        )
        kernel.launch(ctx, -(-count // THREADS), args=args)
    return target


def dense(ctx: ExecContext, array: Array) -> Array:
    return copy(ctx, array, ctx.empty(array.shape, array.dtype))


def _small_copy(ctx: ExecContext, array: Array, dtype: str) -> Array:
    """A copy in which one value that is broadcast stays so."""
    made = copy(ctx, array, ctx.empty(array.shape, dtype))
    return made if any(array.strides) else replace(made, strides=array.strides)


def elements(ctx: ExecContext, array: Array) -> Array:
    """Data at any strides, with each element at its natural alignment."""
    size = ITEM_BYTES[array.dtype]
    if not any(each % size for each in (array.ptr, *array.strides)):
        return array
    return _small_copy(ctx, array, array.dtype)


def rows(ctx: ExecContext, array: Array, *, forward: bool = False) -> Array:
    """Floating data with a contiguous last axis, aligned to 16 bytes if its width allows.

    With `forward`, also with strides that TMA can take, as a reversed or broadcast array's are not.
    """
    size = ITEM_BYTES[array.dtype]
    fit = array.last_axis_contiguous and array.alignment >= (size if array.shape[-1] * size % 16 else 16)
    if forward:
        fit = fit and all(
            size <= 1 or 0 < stride < 2**32 for size, stride in zip(array.shape, array.strides, strict=True)
        )
    return array if fit else dense(ctx, array)


def long_rows(ctx: ExecContext, array: Array) -> Array:
    """With a contiguous last axis, for the kernels that take any alignment of whole elements."""
    return elements(ctx, array) if array.last_axis_contiguous else dense(ctx, array)


def count_rows(tokens: int, heads: int, name: str) -> int:
    """The kernels number rows in 32 bits."""
    if tokens * heads > 2**30:
        raise ValueError(f"{name}: expected at most 2**30 tokens times heads on a GPU, got {tokens} x {heads}")
    return tokens * heads


def as_int64(ctx: ExecContext, array: Array) -> Array:
    return _small_copy(ctx, array, "int64")


def readable(ctx: ExecContext, array: Array) -> Array:
    """Integers as int32 or int64, at their natural alignment."""
    size = _READ_IN_PLACE.get(array.dtype)
    if size and not (array.ptr | array.strides[0] | array.strides[-1]) % size:
        return array
    return as_int64(ctx, array)


def placed(ctx: ExecContext, *values: np.ndarray | Array | None) -> list[Any]:
    """The same, but that host arrays have gone to the device, all at once. Host scalars stay."""
    results: list[Any] = list(values)
    if on_host := [index for index, each in enumerate(values) if isinstance(each, np.ndarray) and each.ndim]:
        for index, array in zip(on_host, ctx.upload([results[index] for index in on_host]), strict=True):
            results[index] = array
    return results


def integers(ctx: ExecContext, *metadata: Integers | None) -> list[Any]:
    """Each on the device and `readable`, or None."""
    return [each and readable(ctx, each) for each in placed(ctx, *metadata)]
