"""The one way to skip host work: a call that differs from an earlier one only in where its arrays lie is replayed.

Describing and checking arrays, and planning kernels, takes Python longer than small kernels run. The outcome depends
only on the arrays' layouts and the call's options. So the first such call is recorded while it runs, and later ones
launch the same kernels with other pointers. A CUDA graph would need fixed addresses, and capturing one behind the
caller's back makes another thread's device synchronisation fail.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from . import streams
from .array import Array
from .context import reserve_workspace, this_thread
from .libraries import view
from .recording import Recording
from .switches import options
from .toolkit import cupy

CAPACITY = 256
"""Calls that one `LaunchCache` remembers."""
_ALIGNMENT = 512
"""Of temporaries, as the libraries' allocators give it."""
_CUPY_ARRAY = cupy.ndarray if cupy else None
Results = tuple[Any, ...]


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
        elif (kind is tensor or kind is getattr(sys.modules.get("torch.nn"), "Parameter", None)) and source.is_cuda:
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


class _Distances:
    """Where other arrays lie beside `out`. With the layouts, that decides whether they overlap it."""

    def __init__(self, out: int, arrays: Sequence[Array | None]) -> None:
        self._out, written = out, arrays[out]
        assert written
        self._ranges = [(at, _meeting(written, each)) for at, each in enumerate(arrays) if each and at != out]
        self._checked = self._near([each.ptr if each else 0 for each in arrays])

    def _near(self, addresses: Sequence[int]) -> list[tuple[int, int]]:
        out = addresses[self._out]
        return [(at, addresses[at] - out) for at, meeting in self._ranges if addresses[at] - out in meeting]

    def are_safe(self, addresses: Sequence[int]) -> bool:
        """Whether the arrays are far from `out`, or lie as in the call that passed the checks."""
        return not (near := self._near(addresses)) or near == self._checked


def _meeting(out: Array, other: Array) -> range:
    """The values of other.ptr - out.ptr at which the bounds of two arrays of these layouts meet."""
    (low, size), (other_low, other_size) = out.extent(), other.extent()
    shift = (low - out.ptr) - (other_low - other.ptr)
    return range(shift - other_size + 1, shift + size) if size and other_size else range(0)


class CachedLaunch:
    """One call's launches, for any arguments of the same layouts.

    A replay lists the addresses of the arguments, of the new results, of one block for all temporaries, of the
    workspace, and 0 for memory that never moves. Every pointer is a distance from one of those.
    """

    def __init__(self, recording: Recording, arguments: int, results: Results, distances: _Distances | None) -> None:
        assert recording.place
        self._device, _, self._library = recording.place
        self._distances, self._lock = distances, threading.Lock()
        given, made = recording.origins[:arguments], [array for _, array in recording.results]
        self._other_libraries = {each.library for each in given if each} - {self._library}

        objects = [*given, *(result for result, _ in recording.results)]
        self._results = [None if each is None else [*map(id, objects)].index(id(each)) for each in results]
        places = {each.origin: (at, 0) for at, each in enumerate([*given, *made]) if each}
        temporaries, workspace, fixed = range(len(objects), len(objects) + 3)
        places |= {each.origin: (workspace, 0) for each in recording.workspaces}
        size = 0
        for each in recording.origins:
            if each and each.origin not in places:
                places[each.origin], size = (temporaries, size), size + -(-each.extent()[1] // _ALIGNMENT) * _ALIGNMENT

        def locate(array: Array) -> tuple[int, int]:
            if array.origin is None or not (origin := recording.origins[array.origin]):
                return fixed, array.ptr
            at, offset = places[array.origin]
            return at, offset + array.ptr - origin.ptr

        self._replays = [launch.relocatable(locate) for launch in recording.launches]
        self._addresses: list[int] | None = None
        self._makers = [self._library.maker(each.shape, each.dtype) for each in made]
        self._makers.append(self._library.maker((size,), "uint8") if size else lambda: (None, 0))
        self._workspace_bytes = max((each.shape[0] for each in recording.workspaces), default=0)

    def accepts(self, addresses: Sequence[int], kept: Sequence[Array]) -> bool:
        """Whether the checks of the recorded call hold for arguments at these addresses."""
        return self._distances is None or self._distances.are_safe([*addresses, *[each.ptr for each in kept]])

    def replay(self, sources: Sequence[Any], addresses: list[int], kept: Sequence[Array]) -> Results | None:
        """None if the call needs an `ExecContext` after all."""
        device, library = self._device, self._library
        stream = library.stream(device)
        if not (this_thread.bound and library.is_current(device)) or (stream and streams.capturing(stream)):
            return None
        for each in kept:
            if each.lease:
                each.lease.lend(stream, library)
        objects = list(sources)
        for make in self._makers:
            made, address = make()
            objects.append(made)
            addresses.append(address)
        addresses += self._workspace_bytes and reserve_workspace(device, stream, library, self._workspace_bytes), 0
        with self._lock:  # a replay writes its pointers into the launch's own bytes
            if addresses != self._addresses:  # in a decoding loop the allocators tend to give the same ones
                self._addresses = None
                for relocate, _ in self._replays:
                    relocate(addresses)
                self._addresses = addresses
            for _, run in self._replays:
                run(stream)
        for other in self._other_libraries:
            if other.stream(device) != stream:  # its allocator would reuse its arrays without waiting for our stream
                streams.keep_alive(sources, stream)
        return tuple([None if at is None else objects[at] for at in self._results])


class LaunchCache:
    """Recent calls. Most are those on one KV cache, whose memory never moves while this lives."""

    def __init__(self) -> None:
        self._calls: dict[Hashable, CachedLaunch] = {}

    def call(
        self,
        function: Callable[..., Results],
        sources: Sequence[Any],
        key: Hashable,
        kept: Sequence[Array],
        out: int | None = None,
    ) -> Results:
        """`function(*sources)`, or a replay of an earlier call that gives the same.

        Args:
            function: returns a tuple of its arguments, of what `ExecContext.result` gave it, and of Nones.
            sources: the caller's arrays, or None.
            key: all else that the call depends on. It must hold no memory alive.
            kept: the call's other arrays, which the key identifies: the cache's, and weights.
            out: the index of the source that is written, and must not overlap the others.
        """
        layouts, addresses = layout_key(*sources)
        if layouts is None or options.debug:
            return function(*sources)
        key = key, layouts, options.portable
        if (earlier := self._calls.get(key)) and earlier.accepts(addresses, kept):
            results = earlier.replay(sources, addresses, kept)
            return function(*sources) if results is None else results
        try:
            arguments = [None if each is None else view(each, "") for each in sources]
        except TypeError:  # which the function raises again, with the argument's name
            return function(*sources)

        recording = Recording()
        for each in arguments:
            recording.track(each)
        this_thread.recording = recording
        try:
            results = function(*arguments)
        finally:
            this_thread.recording = None
        if recording.place and not recording.refused:
            for oldest in list(self._calls)[: 1 - CAPACITY]:
                self._calls.pop(oldest, None)
            distances = None if out is None or sources[out] is None else _Distances(out, [*arguments, *kept])
            self._calls[key] = CachedLaunch(recording, len(arguments), results, distances)
        return tuple(each.owner if type(each) is Array else each for each in results)
