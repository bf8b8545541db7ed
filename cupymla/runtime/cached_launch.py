"""A short cut for a call that differs from an earlier one only in where its arrays lie.

Describing and checking arrays in Python takes longer than a small kernel runs. The outcome depends
only on their layouts, so an operation can do it once for each layout.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from typing import Any

from . import streams
from .array import Array
from .context import ExecContext, this_thread
from .toolkit import cupy

_CUPY_ARRAY = cupy.ndarray if cupy else None


def layout_key(*sources: Any) -> tuple[Hashable, list[int]]:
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
            if source.is_neg() or (address == source.storage_offset() * source.itemsize and source.numel()):  # likewise
                return None, []
        else:
            return None, []
        addresses.append(address)
    return tuple(layouts), addresses


class Repeat:
    """Stands in for the `ExecContext` of later calls like the one that took `arguments` and made `outputs`.

    The last argument is the caller's `out`, or None. `kept` are arrays that every such call uses: a cache's parts.
    """

    def __init__(self, ctx: ExecContext, arguments: Sequence[Any], kept: Sequence[Array], *outputs: Array) -> None:
        self.device, self.library = ctx.device, ctx.library
        self.makers = [ctx.library.maker(each.shape, each.dtype) for each in outputs]
        """Each returns a new array for the caller, and its address."""
        self._capturing = cupy.cuda.runtime.streamIsCapturing
        self._lease = kept[0].lease
        self._other_libraries = {each.library for each in arguments if each} - {ctx.library}
        *inputs, out = arguments
        self._kept = [each.ptr for each in kept]
        self._ranges = [(index, _meeting(out, each)) for index, each in enumerate([*inputs, *kept]) if out and each]
        self._near = self._near_out([each.ptr if each else 0 for each in arguments])

    def _near_out(self, addresses: Sequence[int]) -> list[tuple[int, int]]:
        """The arrays whose bounds meet those of `out`, and how far from it they start. That decides any overlap."""
        if not self._ranges:
            return []
        out, others = addresses[-1], [*addresses[:-1], *self._kept]
        return [(index, others[index] - out) for index, meeting in self._ranges if others[index] - out in meeting]

    def prepare(self, addresses: Sequence[int], workspace_bytes: int) -> tuple[int, int] | None:
        """The stream and a workspace; or None if the call needs a `ExecContext`, or the checks, after all."""
        stream = self.library.stream(self.device)
        device, its_stream, size, address, _ = this_thread.workspace
        if (
            stream != its_stream
            or size < workspace_bytes
            or device != self.device
            or not self.library.is_current(device)
        ):
            return None
        if (stream and self._capturing(stream)) or (self._near_out(addresses) not in ([], self._near)):
            return None
        if self._lease:
            self._lease.lend(stream, self.library)
        return stream, address

    def finish(self, sources: Sequence[Any], stream: int) -> None:
        """As a `ExecContext` does, holds arrays whose own allocator would reuse them without waiting for `stream`."""
        for library in self._other_libraries:
            if library.stream(self.device) != stream:
                streams.keep_alive(sources, stream)


def _meeting(out: Array, other: Array) -> range:
    """The values of other.ptr - out.ptr at which the bounds of two arrays of these layouts meet."""
    (low, size), (other_low, other_size) = out.extent(), other.extent()
    shift = (low - out.ptr) - (other_low - other.ptr)
    return range(shift - other_size + 1, shift + size) if size and other_size else range(0)
