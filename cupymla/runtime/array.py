"""A description of strided memory that does not depend on who owns it."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np

from . import toolkit

if TYPE_CHECKING:
    from .leases import Lease
    from .libraries import Library

HOST = -1
"""The device number of host memory."""

DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(getattr(ml_dtypes, name, name) if name in ("bfloat16", "float8_e4m3fn") else name)
    for name in (
        *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "bool"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    )
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
ITEM_BYTES = {name: dtype.itemsize for name, dtype in DTYPES.items()}


@dataclass(slots=True, eq=False)
class Array:
    """Memory that `owner` keeps alive. Strides are in bytes."""

    ptr: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: int
    library: Library
    owner: Any
    writable: bool = True
    lease: Lease | None = None
    """Of memory that outlives the calls that use it: a cache, or weights."""
    origin: int | None = None
    """While a call is recorded: the number of the argument or allocation that this is a view of."""

    def numpy(self) -> np.ndarray:
        """A host array as a NumPy view."""
        assert self.device == HOST
        dtype = DTYPES[self.dtype]
        if 0 in self.shape:
            return np.empty(self.shape, dtype)
        interface = {
            "version": 3,
            "data": (self.ptr, not self.writable),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"u{dtype.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner)).view(dtype)

    def columns(self, first_byte: int, count: int, dtype: str) -> Array:
        """`count` elements of `dtype`, from `first_byte` of each run along the contiguous last axis."""
        return replace(
            self,
            ptr=self.ptr + first_byte,
            shape=(*self.shape[:-1], count),
            strides=(*self.strides[:-1], ITEM_BYTES[dtype]),
            dtype=dtype,
        )

    def __getitem__(self, rows: slice) -> Array:
        """A run along the first axis."""
        start, stop, _ = rows.indices(self.shape[0])
        ptr, shape = self.ptr + start * self.strides[0], (stop - start, *self.shape[1:])
        return replace(self, ptr=ptr, shape=shape)

    def transposed(self) -> Array:
        """With the last two axes swapped."""
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def narrowed(self, axis: int, start: int, count: int) -> Array:
        """A run along any axis."""
        shape = (*self.shape[:axis], count, *self.shape[axis + 1 :])
        return replace(self, ptr=self.ptr + start * self.strides[axis], shape=shape)

    def at(self, axis: int, index: int) -> Array:
        """One element along an axis, without that axis."""
        shape, strides = ((*each[:axis], *each[axis + 1 :]) for each in (self.shape, self.strides))
        return replace(self, ptr=self.ptr + index * self.strides[axis], shape=shape, strides=strides)

    def split(self, axis: int, count: int) -> Array:
        """With one axis as two, of which the first has `count` elements."""
        size, stride = self.shape[axis] // count, self.strides[axis]
        shape = (*self.shape[:axis], count, size, *self.shape[axis + 1 :])
        return replace(self, shape=shape, strides=(*self.strides[:axis], size * stride, *self.strides[axis:]))

    def extent(self) -> tuple[int, int]:
        """The address of the lowest byte, and the number of bytes from there through the highest."""
        if 0 in self.shape:
            return self.ptr, 0
        reach = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.ptr + sum(min(each, 0) for each in reach), sum(map(abs, reach)) + ITEM_BYTES[self.dtype]

    def overlaps(self, other: Array) -> bool:
        """Whether the two have a byte in common. Arrays that interleave, such as the halves of rows, have none."""
        (low, size), (other_low, other_size) = self.extent(), other.extent()
        if self.device != other.device or max(low, other_low) >= min(low + size, other_low + other_size):
            return False
        # NumPy looks at addresses alone, so it can be asked about device memory too.
        return np.shares_memory(replace(self, device=HOST).numpy(), replace(other, device=HOST).numpy())

    def is_same_as(self, other: Array) -> bool:
        """Whether both name the same elements in the same order."""
        return (self.ptr, self.shape, self.dtype) == (other.ptr, other.shape, other.dtype) and all(
            size < 2 or mine == its for size, mine, its in zip(self.shape, self.strides, other.strides, strict=True)
        )

    @property
    def last_axis_contiguous(self) -> bool:
        return self.strides[-1] == ITEM_BYTES[self.dtype] or self.shape[-1] == 1 or 0 in self.shape

    @property
    def alignment(self) -> int:
        """The largest power of two, up to 16, that divides the address of every run along the last axis."""
        bits = self.ptr | 16
        for stride in self.strides[:-1]:
            bits |= stride
        if bits & 15:  # an axis of one element may have any stride
            bits = 16 if 0 in self.shape else self.ptr | 16
            for size, stride in zip(self.shape[:-1], self.strides, strict=False):
                bits |= stride if size > 1 and 0 not in self.shape else 0
        return bits & -bits


@functools.lru_cache(maxsize=1024)
def dense_strides(shape: tuple[int, ...], dtype: str) -> tuple[int, ...]:
    strides = [ITEM_BYTES[dtype]]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * size)
    return tuple(reversed(strides)) if shape else ()


def dtype_name(dtype: object) -> str:
    """The name of a NumPy, torch or JAX dtype, or of one given by name."""
    if isinstance(dtype, str):
        return dtype
    try:
        found = np.dtype(dtype)  # type: ignore[call-overload]
        return NAMES.get(found) or str(found.name)
    except TypeError:
        return str(dtype).removeprefix("torch.")


def place_name(device: int) -> str:
    return "cpu" if device == HOST else f"cuda:{device}"


def parse_device(device: object) -> int:
    """A device number from "cpu", "cuda" or "cuda:N". None takes the GPU if there is one."""
    name = toolkit.default_device() if device is None else str(device)
    if name == "cpu":
        return HOST
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if not match:
        raise ValueError(f'device: expected "cpu", "cuda" or "cuda:N", got {device!r}')
    if reason := toolkit.why_no_gpu():
        raise ValueError(f'device: expected "cpu", since {reason}; got {device!r}')
    runtime = toolkit.cupy.cuda.runtime
    number = int(match[1] or runtime.getDevice())
    if number >= runtime.getDeviceCount():
        raise ValueError(f"device: expected a GPU number under {runtime.getDeviceCount()}, got {device!r}")
    return number
