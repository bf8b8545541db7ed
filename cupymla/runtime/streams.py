"""Ordering between streams, and keeping memory alive for work that has not run yet."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import gc
import os
import threading
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from .toolkit import check, cupy, driver

_lock = threading.RLock()


def capturing(stream: int) -> bool:
    return bool(stream and cupy.cuda.runtime.streamIsCapturing(stream))


def can_order(stream: int) -> bool:
    """Whether `order` would disturb no capture. The default stream would, while any blocking stream is captured."""
    error, status = driver.cuStreamIsCapturing(stream)
    return not error and not status


def is_idle(stream: int) -> bool:
    with outside_capture_rules():
        return can_order(stream) and not driver.cuStreamQuery(stream)[0]


class outside_capture_rules:
    """Lets this thread allocate and free, load modules and query events while some stream is being captured."""

    def __enter__(self) -> None:
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._before = check(driver.cuThreadExchangeStreamCaptureMode(relaxed))

    def __exit__(self, *error: object) -> None:
        check(driver.cuThreadExchangeStreamCaptureMode(self._before))


@functools.cache
def shield_captures_from_collector() -> None:
    """From now on, Python's garbage collector runs outside the rules of capture.

    It runs on whichever thread allocates, ours that compile included. If it then finds device memory or a graph
    of anyone's in a dead cycle, freeing that would invalidate every capture that is under way in the global mode.
    """
    collection, process = contextlib.ExitStack(), os.getpid()  # only one runs at a time

    def around(phase: str, _: object) -> None:
        if phase == "stop":
            collection.close()
        elif os.getpid() == process:  # a forked child cannot call CUDA
            collection.enter_context(outside_capture_rules())

    gc.callbacks.append(around)
    atexit.register(gc.callbacks.remove, around)


def _mark(stream: int) -> Any:
    event = cupy.cuda.Event(disable_timing=True)
    cupy.cuda.runtime.eventRecord(event.ptr, stream)
    return event


def order(first: int, then: int) -> None:
    """Make later work on stream `then` wait for the work now queued on `first`."""
    if first != then:
        event = _mark(first)
        cupy.cuda.runtime.streamWaitEvent(then, event.ptr)


# CUDA reports the end of a graph by calling a C function on a thread of its own. Releasing one of
# Python's raw locks is such a function, and unlike a Python callback it is safe during shutdown.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_try_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_RELEASE_LOCK = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, ctypes.c_void_p).value


@dataclass
class GraphMemory:
    """What a captured graph uses. It is dropped once the graph and all its instances are gone."""

    alive: int
    owners: list[Any] = field(default_factory=list)
    workspaces: dict[int, tuple[int, int]] = field(default_factory=dict)
    """Address and size, by stream: calls that follow each other can share one."""


_graphs: dict[int, GraphMemory] = {}
_in_flight: deque[tuple[Any, Any]] = deque()


def _release_finished() -> None:
    with outside_capture_rules():  # the last reference to an owner may free device memory
        for capture in [capture for capture, memory in _graphs.items() if _try_lock(memory.alive, 0)]:
            _free_lock(_graphs.pop(capture).alive)
        while _in_flight and _in_flight[0][0].done:
            _in_flight.popleft()


def graph_memory(stream: int) -> GraphMemory:
    """The memory of the graph that `stream` is being captured into."""
    _, capture, graph, *_ = check(driver.cuStreamGetCaptureInfo(stream))
    with _lock:
        if int(capture) not in _graphs:
            _release_finished()
            alive = _new_lock()
            _try_lock(alive, 0)
            no_sync = driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
            token = check(driver.cuUserObjectCreate(alive, driver.CUhostFn(_RELEASE_LOCK), 1, no_sync))
            move = driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
            check(driver.cuGraphRetainUserObject(graph, token, 1, move))
            _graphs[int(capture)] = GraphMemory(alive)
        return _graphs[int(capture)]


def keep_alive(owners: Any, stream: int) -> None:
    """Hold `owners` until the work now queued on `stream` has run, or can never run again."""
    if capturing(stream):
        graph_memory(stream).owners.append(owners)
        return
    with _lock:
        _release_finished()
        _in_flight.append((_mark(stream), owners))
