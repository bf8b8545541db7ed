"""Arrays at any strides among guard bytes, and a device allocator that guards what a call allocates itself."""

import contextlib

import numpy as np

from cupymla.runtime.context import this_thread
from cupymla.runtime.toolkit import cupy

GUARD, POISON = 512, 0xFF
"""Bytes of 0xFF are NaN in every floating type."""


class Laid:
    """`values`, which the call under test finds `offset` bytes into a piece of the arena, at those strides."""

    def __init__(self, values, strides, shift=0, written=False):
        reach = [(size - 1) * stride for size, stride in zip(values.shape, strides, strict=True) if size]
        self.values, self.strides, self.written = values, strides, written
        self.offset = GUARD + shift - sum(min(each, 0) for each in reach)
        self.size = -(-(2 * GUARD + shift + sum(map(abs, reach)) + values.itemsize) // GUARD) * GUARD


class Arena:
    """All arrays of a call in one buffer, which goes to the device and comes back at once."""

    def __init__(self, arrays, on_gpu):
        *starts, size = np.cumsum([0, *(each.size for each in arrays)]).tolist()
        self._starts, self._on_gpu = dict(zip(arrays, starts, strict=True)), on_gpu
        self._before = np.full(size, POISON, np.uint8)
        for each in arrays:
            self._view(each, self._before)[...] = each.values
        self._memory = cupy.asarray(self._before) if on_gpu else self._before.copy()

    def _view(self, laid, buffer):
        return np.ndarray(laid.values.shape, laid.values.dtype, buffer, self._starts[laid] + laid.offset, laid.strides)

    def given(self, laid):
        if not self._on_gpu:
            return self._view(laid, self._memory)
        start = self._memory.data + self._starts[laid] + laid.offset
        return cupy.ndarray(laid.values.shape, laid.values.dtype, start, laid.strides)

    def close(self):
        """Gives each array that may be written its `after`, and asserts that no other byte changed."""
        after = self._memory.get() if self._on_gpu else self._memory.copy()
        for each in self._starts:
            if each.written:
                each.after = self._view(each, after).copy()
                self._view(each, after)[...] = each.values
        if not np.array_equal(after.view(np.uint64), self._before.view(np.uint64)):
            first = np.flatnonzero(after != self._before)[0]
            near = [each for each, start in self._starts.items() if start <= first][-1]
            raise AssertionError(
                f"byte {first - self._starts[near] - near.offset} changed, counted from a {near.values.dtype} array of "
                f"shape {near.values.shape} and strides {near.strides}"
            )


@contextlib.contextmanager
def guarded_allocations():
    """Results, copies and the workspace start as poison, between guards that must stay so."""
    made, runtime = [], cupy.cuda.runtime

    def allocate(size):
        memory = cupy.get_default_memory_pool().malloc(size + 2 * GUARD)
        runtime.memsetAsync(memory.ptr, POISON, size + 2 * GUARD, 0)
        made.append((memory, size))
        return memory + GUARD

    vars(this_thread).pop("workspace", None)
    try:
        with cupy.cuda.using_allocator(allocate):
            yield
    finally:
        vars(this_thread).pop("workspace", None)
    if made:
        guards = cupy.empty((len(made), 2, GUARD), np.uint8)
        starts = [memory.ptr + offset for memory, size in made for offset in (0, GUARD + size)]
        for index, start in enumerate(starts):
            runtime.memcpyAsync(guards.data.ptr + index * GUARD, start, GUARD, runtime.memcpyDeviceToDevice, 0)
        for index, end, _ in np.argwhere(guards.get() != POISON)[:1]:
            raise AssertionError(f"a write {('before', 'past')[end]} an allocation of {made[index][1]} bytes")


def to_host(array):
    """As `support.get`, but without a kernel of CuPy's, which would have to be compiled."""
    if isinstance(array, np.ndarray):
        return array
    if not array.size:
        return np.empty(array.shape, array.dtype)
    reach = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    low, copy = sum(min(each, 0) for each in reach), np.empty(sum(map(abs, reach)) + array.itemsize, np.uint8)
    cupy.cuda.runtime.memcpy(copy.ctypes.data, array.data.ptr + low, len(copy), cupy.cuda.runtime.memcpyDeviceToHost)
    return np.ndarray(array.shape, array.dtype, copy, -low, array.strides)
