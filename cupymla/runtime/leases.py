"""Keeps the memory of a cache, or of weights, from being reused while another stream still works on it.

CuPy's and torch's allocators hand freed memory out again at once, on the stream on which it was allocated: its home.
That is safe only if the home stream runs after every other stream that was given the memory.
"""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from . import streams
from .array import HOST, Array
from .libraries import Library
from .toolkit import cupy

_MOST_STREAMS = 64
"""Beyond so many, a lease forgets the idle ones: a program may make a new stream for every request."""


class Lease:
    """Notes the streams that use the memory. When it is dropped, the home stream waits for the others."""

    def __init__(self, device: int, library: Library, owners: list[Any]) -> None:
        self._device, self._home = device, library.stream(device)
        self._streams = {self._home: library.stream_owner(device)}
        self._recent: set[int] = set()
        """The streams that were given the memory since `wait`."""
        weakref.finalize(self, _end, os.getpid(), (device, self._home, self._streams, owners)).atexit = False

    def lend(self, stream: int, library: Library) -> None:
        """`stream`, the current one of `library`, is given the memory."""
        if stream in self._recent or streams.capturing(stream):
            return
        if len(self._streams) > _MOST_STREAMS:
            for other in [other for other in self._streams.copy() if other != self._home and streams.is_idle(other)]:
                self._recent.discard(other)
                self._streams.pop(other, None)
        self._streams.setdefault(stream, library.stream_owner(self._device))
        self._recent.add(stream)

    def wait(self, stream: int) -> None:
        """Makes `stream` run after the work that other streams have queued on the memory."""
        for other in self._recent - {stream}:
            if streams.can_order(other):
                self._recent.discard(other)
                streams.order(other, stream)


def leased(array: Array, *others: Array | None) -> Array:
    """`array` with a lease on its memory and that of `others`. A call that is given it counts as using them all."""
    if array.device == HOST or array.owner is None:
        return array
    end_leases()
    return replace(array, lease=Lease(array.device, array.library, [each.owner for each in (array, *others) if each]))


_Ended = tuple[int, int, Collection[int], list[Any]]
"""The device, the home stream, all streams, and the memory's owners."""
_ended: deque[_Ended] = deque()


def _end(process: int, lease: _Ended) -> None:
    if len(lease[2]) > 1 and os.getpid() == process:  # a forked child cannot call CUDA
        _ended.append(lease)
        end_leases()


def end_leases() -> None:
    """Lets go of the memory of dropped leases. One whose streams are being captured has to stay until a later call."""
    for _ in range(len(_ended)):
        try:
            device, home, used, _owners = lease = _ended.popleft()
        except IndexError:  # another thread took it
            return
        with cupy.cuda.Device(device), streams.outside_capture_rules():
            if all(map(streams.can_order, used)):
                for stream in used:
                    streams.order(stream, home)
            else:
                _ended.append(lease)
