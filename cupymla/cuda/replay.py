"""Runs a chain of operations once while noting its launches, and from then on only launches.

The chain is recorded on buffers that never move, so a replay needs to know nothing of what the launches mean:
replay.cu copies the caller's arrays in, and the results out. A CUDA graph would do the same, but capturing one behind
the caller's back makes another thread's device synchronisation fail.

A chain must be fit for a graph, and do all its work through `Kernel.launch` and `cublas.gemm`: a copy from the host
or a `Side.zeros` is not noted.
"""

from __future__ import annotations

import math
import struct
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..runtime import HOST, ITEM_BYTES, Array, ExecContext
from ..runtime.array import dense_strides
from ..runtime.context import this_thread
from ..runtime.libraries import Library
from .jit import loader
from .jit.loader import Module, Target

THREADS, ARRAYS = 256, 10
MOST_BYTES = 256 << 20
"""Of buffers for one thread and stream. A chain that needs more is not kept."""
_MOST_LAYOUTS, _LEAST_CHUNK_BYTES = 16, 1 << 20
_SPAN = struct.Struct("q4i")
_ARGUMENTS = loader.Arguments(f"{2 * ARRAYS}q{ARRAYS * _SPAN.size}s")

Arrays = Sequence[Array | None]
Chain = Callable[[ExecContext, Arrays], Arrays]
"""From inputs to dense results, all of one or two axes. What it makes, it makes through the side."""


def module(target: Target) -> Module:
    return loader.module("common/replay.cu", target, THREADS=THREADS, ARRAYS=ARRAYS)


DEFAULT = module(Target())


def _span(array: Array) -> tuple[int, int, int, int] | None:
    """A `Span` without its first block, or None if the kernel cannot read the array."""
    size, (rows, columns), row_stride = ITEM_BYTES[array.dtype], (1, *array.shape)[-2:], (0, *array.strides)[-2]
    if not array.last_axis_contiguous:
        if rows > 1:
            return None
        rows, columns, row_stride = columns, 1, array.strides[-1]
    bits = array.ptr | columns * size | (row_stride if rows > 1 else 0)
    piece = 2 if bits % 16 else 16
    if bits % 2 or rows * columns * size > MOST_BYTES:
        return None
    return row_stride, rows * columns * size // piece, columns * size // piece, piece


class _Copy:
    """Of arrays laid out like these, wherever they lie, to dense ones."""

    def __init__(self, device: int, like: Arrays) -> None:
        self._kernel = module(loader.target_of(device)).kernel("copy_arrays", device)
        self._spans, self._blocks, self._unused = b"", 0, (0,) * (ARRAYS - len(like))
        for array in (*like, *[None] * len(self._unused)):
            row_stride, pieces, *rest = (array and _span(array)) or (0, 0, 0, 0)
            self._spans += _SPAN.pack(row_stride, self._blocks, pieces, *rest)
            self._blocks += -(-pieces // THREADS)

    def __call__(self, stream: int, sources: Sequence[int], targets: Sequence[int]) -> None:
        arguments = _ARGUMENTS.pack(*sources, *self._unused, *targets, *self._unused, self._spans)
        self._kernel.launch(stream, max(self._blocks, 1), arguments)


def _addresses(arrays: Arrays) -> list[int]:
    return [array.ptr if array else 0 for array in arrays]


class _Arena:
    """Memory that all the recordings of one thread and stream share, since they run one after another."""

    def __init__(self) -> None:
        self.chunks: list[tuple[int, int, Any]] = []
        """Size, address and owner."""
        self.workspace: tuple[int, int, int, int, Any] = (HOST, 0, 0, 0, None)


_arenas: weakref.WeakValueDictionary[Hashable, _Arena] = weakref.WeakValueDictionary()


class _Buffers(Library):
    """The library of a chain's arrays while it is recorded: it hands out an arena, and keeps the workspaces."""

    foreign = False

    def __init__(self, ctx: ExecContext, arena: _Arena) -> None:
        self._library, self._stream, self._chunks = ctx.library, ctx.stream, arena.chunks
        self._used = [0] * len(arena.chunks)
        self.workspaces: list[Any] = []
        self.overflowed = False

    def empty(self, shape: tuple[int, ...], dtype: str, device: int) -> Array:
        size = -(-math.prod(shape) * ITEM_BYTES[dtype] // 512) * 512
        rooms = [chunk[0] - used for chunk, used in zip(self._chunks, self._used, strict=True)]
        index = next((index for index, room in enumerate(rooms) if room >= size), len(rooms))
        if index == len(rooms):
            room = max(1 << (size - 1).bit_length(), _LEAST_CHUNK_BYTES)
            if sum(chunk[0] for chunk in self._chunks) + room > MOST_BYTES:
                self.overflowed = True
                address, owner = self.allocate(size, device)
                return Array(address, shape, dense_strides(shape, dtype), dtype, device, self, owner)
            self._chunks.append((room, *self._library.allocate(room, device)))
            self._used.append(0)
        address = self._chunks[index][1] + self._used[index]
        self._used[index] += size
        return Array(address, shape, dense_strides(shape, dtype), dtype, device, self, None)

    def allocate(self, size: int, device: int) -> tuple[int, Any]:
        self.workspaces.append(made := self._library.allocate(size, device))
        return made

    def result(self, made: Array) -> Array:
        return made

    def stream(self, device: int) -> int:
        return self._stream


class Recording:
    """Making one runs the chain, whose results `collect` then fetches."""

    def __init__(self, ctx: ExecContext, inputs: Arrays, chain: Chain) -> None:
        place = ctx.device, ctx.stream
        self._arena = arena = _arenas.setdefault((threading.get_ident(), *place), _Arena())
        self._buffers = buffers = _Buffers(ctx, arena)
        usual = this_thread.workspace
        if usual[:2] == place and usual[2] > arena.workspace[2]:
            arena.workspace = usual
        buffers.workspaces.append(arena.workspace)
        with ExecContext.on(ctx.device, buffers) as inner:
            fixed = [array and inner.empty(array.shape, array.dtype) for array in inputs]
            self._copy_in, self._inputs = _Copy(ctx.device, inputs), _addresses(fixed)
            self._copy_in(ctx.stream, _addresses(inputs), self._inputs)
            self._launches: list[Callable[[], object]] = []
            this_thread.workspace, loader.tape.launches = arena.workspace, self._launches
            try:
                self._results = chain(inner, fixed)
            finally:
                arena.workspace, this_thread.workspace, loader.tape.launches = this_thread.workspace, usual, None
        self._copy_out, self._outputs = _Copy(ctx.device, self._results), _addresses(self._results)
        self.lasts = not buffers.overflowed

    def replay(self, ctx: ExecContext, addresses: Sequence[int]) -> list[Any]:
        self._copy_in(ctx.stream, addresses, self._inputs)
        for launch in self._launches:
            launch()
        return self.collect(ctx)

    def collect(self, ctx: ExecContext) -> list[Any]:
        made = [array and ctx.empty(array.shape, array.dtype) for array in self._results]
        self._copy_out(ctx.stream, self._outputs, _addresses(made))
        return [array and ctx.result(array) for array in made]


class Recordings:
    """Of one chain, by a key that covers all that it depends on but the addresses and values of its inputs.

    A key is recorded when it comes for the second time. Nothing is recorded or replayed while a graph is captured.
    """

    def __init__(self) -> None:
        self._by_key: dict[Hashable, Recording | bool] = {}
        """True: to be recorded. False: cannot be."""

    def replay(self, ctx: ExecContext, key: Hashable, addresses: Sequence[int]) -> list[Any] | None:
        found = self._by_key.get((key, ctx.stream, threading.get_ident()))
        if not isinstance(found, Recording) or ctx.capturing:
            return None
        with ctx:
            return found.replay(ctx, addresses)

    def record(self, ctx: ExecContext, key: Hashable, inputs: Arrays, chain: Chain) -> list[Any] | None:
        """The chain's results; or None if it was not run."""
        key = key, ctx.stream, threading.get_ident()
        if key not in self._by_key:
            for oldest in list(self._by_key)[: 1 - _MOST_LAYOUTS]:
                self._by_key.pop(oldest, None)
            self._by_key[key] = loader.can_record() and all(_span(array) for array in inputs if array)
            return None
        if not self._by_key.get(key) or ctx.capturing:
            return None
        recording = Recording(ctx, inputs, chain)
        self._by_key[key] = recording.lasts and recording
        return recording.collect(ctx)
