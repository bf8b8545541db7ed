"""Launches transfer.cu. One launch serves all caches, since a launch for each would take longer than the link."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ..runtime import ExecContext
from ..runtime.toolkit import cupy
from ..specs.pool import Pool
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import struct_named

THREADS = 256
SLICE_BYTES = 64 << 10
"""About what a block copies."""
_MOST_SLICES = 1024
_ARGS = struct_named("TransferArgs")
Places = Sequence[tuple[Pool, np.ndarray]]
"""Pools, each with its slots in int64."""
Rows = list[list[np.ndarray]]
"""For each pool and each of its parts, uint8 [rows, bytes]."""
_layouts: WeakKeyDictionary[Pool, np.ndarray] = WeakKeyDictionary()


def module(target: Target) -> Module:
    return loader.module("cache/transfer.cu", target, THREADS=THREADS)


DEFAULT = module(Target())


class Pinned(NamedTuple):
    """Rows in one allocation of pinned memory. The arrays after the first are [pools, parts]."""

    memory: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    widths: np.ndarray

    @classmethod
    def empty(cls, counts: Sequence[int], widths: Sequence[Sequence[int]]) -> Pinned:
        rows, row_bytes = np.broadcast_arrays(np.array(counts, np.int64)[:, None], np.array(widths, np.int64))
        sizes = -(-rows * row_bytes // 16) * 16
        total = max(int(sizes.sum()), 16)
        memory = np.frombuffer(cupy.cuda.alloc_pinned_memory(total), np.uint8, total)
        return cls(memory, sizes.cumsum().reshape(sizes.shape) - sizes, rows, row_bytes)

    @classmethod
    def copy_of(cls, rows: Rows) -> Pinned:
        made = cls.empty([len(parts[0]) for parts in rows], [[part.shape[1] for part in parts] for parts in rows])
        for targets, sources in zip(made.rows(), rows, strict=True):
            for target, source in zip(targets, sources, strict=True):
                target[...] = source
        return made

    def rows(self) -> Rows:
        return [
            [np.ndarray((count, width), np.uint8, self.memory, start) for start, count, width in parts]
            for parts in np.stack(self[1:], 2).tolist()
        ]


def _layout(pool: Pool) -> np.ndarray:
    """For each part, the members of a `Part` up to its alignment."""
    if (known := _layouts.get(pool)) is None:
        parts = zip(pool.parts, pool.part_bytes, strict=True)
        rows = [(p.ptr, *p.strides[:2], pool.page_size, width, math.gcd(p.alignment, width)) for p, width in parts]
        known = _layouts[pool] = np.array(rows, np.int64)
    return known


def _launch(ctx: ExecContext, places: Places, pinned: Pinned, to_pool: bool) -> None:
    """A pool with fewer slots than `pinned` has rows takes the last of those."""
    distinct = {id(slots): slots for _, slots in places}
    firsts = dict(zip(distinct, itertools.accumulate(map(len, distinct.values()), initial=0), strict=False))
    table = np.empty((*pinned.starts.shape, 9), np.int64)
    table[..., :6] = [_layout(pool) for pool, _ in places]
    table[..., 7:] = np.array([(firsts[id(slots)], len(slots)) for _, slots in places])[:, None]
    table[..., 6] = pinned.memory.ctypes.data + pinned.starts + (pinned.counts - table[..., 8]) * pinned.widths
    sizes = table[..., 8] * pinned.widths
    if len(table := table[sizes > 0]):
        slices = min(-(-int(sizes.max()) // SLICE_BYTES), _MOST_SLICES)
        kernel = module(loader.target_of(ctx.device)).kernel("transfer_rows", ctx.device)
        parts, all_slots = ctx.upload([table, np.concatenate([*distinct.values()])])
        kernel.launch(
            ctx, len(table) * slices, args=_ARGS(parts=parts, slots=all_slots, slices=slices, to_pool=to_pool)
        )


def fetch(ctx: ExecContext, places: Places) -> tuple[Pinned, Rows]:
    pinned = Pinned.empty([len(slots) for _, slots in places], [pool.part_bytes for pool, _ in places])
    try:
        _launch(ctx, places, pinned, to_pool=False)
        return pinned, pinned.rows()
    finally:
        ctx.synchronize()


def store(ctx: ExecContext, places: Places, pinned: Pinned) -> None:
    try:
        _launch(ctx, places, pinned, to_pool=True)
    finally:
        ctx.synchronize()  # the caller may drop the rows
