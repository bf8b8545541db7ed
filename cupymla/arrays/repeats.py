"""A short cut for a call that differs from an earlier one only in where its arrays lie.

Describing and checking arrays in Python takes longer than a small kernel runs. The outcome depends
only on their layouts, so an operation can do it once for each layout.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable
from typing import Any

from ..toolkit import cupy
from .array import Array
from .side import Side, this_thread

_CUPY_ARRAY = cupy.ndarray if cupy else None


def glance(*sources: Any) -> tuple[Hashable, list[int]]:
    """The layouts and the addresses of CuPy arrays, torch tensors and Nones. Anything else makes the layouts None."""
    layouts: list[object] = []
    addresses, tensor = [], getattr(sys.modules.get("torch"), "Tensor", None)
    for source in sources:
        kind = type(source)
        if kind is _CUPY_ARRAY:
            data = source.data
            address = data.ptr
            layouts += source.shape, source.strides, source.dtype, data.device_id, address & 15
        elif source is None:
            address = 0
            layouts.append(None)
        elif kind is tensor and source.is_cuda:
            try:
                address = source.data_ptr()
                layouts += source.shape, source.stride(), source.dtype, source.get_device(), address & 15
            except RuntimeError:  # it has no strided memory, which `view` will say
                return None, []
        else:
            return None, []
        addresses.append(address)
    return tuple(layouts), addresses


class Repeat:
    """Stands in for the `Side` of later calls like the one that made `outputs`."""

    def __init__(self, side: Side, *outputs: Array) -> None:
        self.device, self.library = side.device, side.library
        self.makers = [side.library.maker(each.shape, each.dtype) for each in outputs]
        """Each returns a new array for the caller, and its address."""
        self._current_device, self._capturing = cupy.cuda.runtime.getDevice, cupy.cuda.runtime.streamIsCapturing

    def prepare(self, workspace_bytes: int) -> tuple[int, int] | None:
        """The stream and a workspace; or None if the call needs a `Side` after all."""
        stream = self.library.stream(self.device)
        device, its_stream, size, address, _ = this_thread.workspace
        if stream != its_stream or size < workspace_bytes or not device == self.device == self._current_device():
            return None
        return None if stream and self._capturing(stream) else (stream, address)
