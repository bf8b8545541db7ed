"""Tables, lengths and slots: small integer arrays that may stay on the host beside device data."""

from __future__ import annotations

import operator
from typing import Any, TypeAlias

import numpy as np

from .array import HOST, Array
from .libraries import library_of, view

Integers: TypeAlias = "np.ndarray | Array"
"""int64 values on the host, or a device array of any integer type."""

NOT_AN_INTEGER = np.iinfo(np.int64).max
"""Stands for a value that is no int64, in arrays where some entries are never used."""


def _fetch(source: Any, name: str) -> Integers:
    """Host values in NumPy, or a device array."""
    if type(source) is Array or not (isinstance(source, np.ndarray) or library_of(source) is None):
        values = view(source, name)
        return values.numpy() if values.device == HOST else values
    try:
        return np.asarray(source)
    except ValueError:
        raise ValueError(f"{name}: expected rows of equal length, got ragged ones") from None


def _load(source: Any, name: str, ndim: int) -> Integers:
    values = _fetch(source, name)
    if isinstance(values, Array) and "int" not in values.dtype:
        raise TypeError(f"{name}: expected integers on the device, got {values.dtype}")
    if len(values.shape) != ndim:
        if values.shape == (0,):
            return np.empty((0,) * ndim, np.int64)
        if source is None or isinstance(source, str | dict | set):
            raise TypeError(f"{name}: expected an array or list of integers, got {type(source).__name__}")
        raise ValueError(f"{name}: expected {ndim} axes, got shape {values.shape}")
    return values


def _to_int64(values: np.ndarray, name: str, lenient: bool) -> np.ndarray:
    if values.dtype.kind == "i" or (values.dtype.kind == "u" and values.itemsize < 8):
        return values.astype(np.int64, copy=False)
    if values.dtype.kind in "bcSUMm":
        raise TypeError(f"{name}: expected integers, got {values.dtype}")
    try:
        floats = values.astype(np.float64)
    except (TypeError, ValueError):
        raise TypeError(f"{name}: expected integers, got {values.dtype}") from None
    whole = (np.abs(floats) < 2.0**63) & (floats == np.rint(floats))
    if not lenient and not whole.all():
        raise ValueError(f"{name}: expected whole numbers of 64 bits, got {values[~whole][0]}")
    result = np.full(values.shape, NOT_AN_INTEGER, np.int64)
    result[whole] = values[whole].astype(np.int64)
    return result


def integers(source: Any, name: str, ndim: int = 1, *, lenient: bool = False) -> Integers:
    """Take a list or any library's array. If `lenient`, an unfit host value becomes NOT_AN_INTEGER."""
    values = _load(source, name, ndim)
    return values if isinstance(values, Array) else _to_int64(values, name, lenient)


def _as_bits(source: Any, name: str) -> Any:
    """Python integers of 64 bits, signed or not, as uint64: NumPy would turn a mix of small and large into floats."""
    if not isinstance(source, list | tuple | int):
        return source
    given = np.array(source, object)
    try:
        exact = [operator.index(each) for each in given.flat]
    except TypeError:
        return source
    if any(not -(2**63) <= each < 2**64 for each in exact):
        raise ValueError(f"{name}: expected numbers of 64 bits, got {max(exact, key=abs)}")
    return np.array([each % 2**64 for each in exact], np.uint64).reshape(given.shape)


def whole_numbers(source: Any, name: str, as_bits: bool = False) -> Integers:
    """A scalar or an array of any shape, of integers or booleans. `as_bits` lets them be unsigned too."""
    values = _fetch(_as_bits(source, name) if as_bits else source, name)
    if isinstance(values, Array):
        if "float" in values.dtype:
            raise TypeError(f"{name}: expected integers on the device, got {values.dtype}")
        return values
    plain = values.dtype.kind == "b" or (as_bits and values.dtype.kind == "u")
    return values.astype(np.int64) if plain else _to_int64(values, name, False)


def reals(source: Any, name: str) -> np.ndarray | Array:
    """A scalar or an array of any shape: float64 on the host, or as it is on a device."""
    values = _fetch(source, name)
    if isinstance(values, Array):
        if values.dtype == "float8_e4m3fn":
            raise TypeError(f"{name}: expected floats of at least 16 bits, or integers, got {values.dtype}")
        return values
    if values.dtype.kind in "cOSUMm":
        raise TypeError(f"{name}: expected real numbers, got {values.dtype}")
    return values.astype(np.float64)


def bit_masks(source: Any, name: str) -> Integers:
    """Like `integers`, for 64-bit masks, which may come signed or unsigned."""
    source = _as_bits(source, name)
    values = _load(source, name, 1)
    if isinstance(values, Array):
        if values.dtype not in ("int64", "uint64"):
            raise TypeError(f"{name}: expected uint64 or int64 on the device, got {values.dtype}")
        return values
    return values.astype(np.int64) if values.dtype.kind == "u" else _to_int64(values, name, False)
