"""Launches transfer.cu. One launch serves all caches, since a launch for each would take longer than the link."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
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
_PART = np.dtype([(member.name, np.int64) for member in struct_named("TransferPart").members])
Places = Sequence[tuple[Pool, np.ndarray]]
"""Pools, each with its slots in int64."""
Rows = list[list[np.ndarray]]
"""For each pool and each of its parts, uint8 [rows, bytes]."""
_layouts: WeakKeyDictionary[Pool, tuple[list[object], np.ndarray]] = WeakKeyDictionary()
"""By the first of the pools, with the identities of them all."""


def module(target: Target) -> Module:
    return loader.module("cache/transfer.cu", target, THREADS=THREADS)


DEFAULT = module(Target())


class Pinned(NamedTuple):
    """Rows in one allocation of pinned memory. `counts` is [pools, 1], and `starts` and `widths` are [pools, parts]."""

    memory: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    widths: np.ndarray

    @classmethod
    def empty(cls, counts: Sequence[int], widths: np.ndarray) -> Pinned:
        rows = np.array(counts, np.int64)[:, None]
        sizes = (rows * widths + 15) & -16
        ends = sizes.cumsum().reshape(sizes.shape)
        total = max(int(ends[-1, -1]), 16)
        return cls(np.frombuffer(cupy.cuda.alloc_pinned_memory(total), np.uint8, total), ends - sizes, rows, widths)

    @classmethod
    def copy_of(cls, rows: Rows) -> Pinned:
        widths = np.array([[part.shape[1] for part in parts] for parts in rows], np.int64)
        made = cls.empty([len(parts[0]) for parts in rows], widths)
        for targets, sources in zip(made.rows(), rows, strict=True):
            for target, source in zip(targets, sources, strict=True):
                target[...] = source
        return made

    def rows(self) -> Rows:
        pools = zip(self.starts.tolist(), self.counts.tolist(), self.widths.tolist(), strict=True)
        return [
            [np.ndarray((count, width), np.uint8, self.memory, at) for at, width in zip(starts, widths, strict=True)]
            for starts, (count,), widths in pools
        ]


def _layout(places: Places) -> np.ndarray:
    """A `TransferPart` for each pool and each of its parts, with the members that are the same in every call."""
    first, identities = places[0][0], [pool.identity for pool, _ in places]
    known = _layouts.get(first)
    if known and known[0] == identities:
        return known[1]
    table = np.zeros((len(places), len(first.parts)), _PART)
    for entries, (pool, _) in zip(table, places, strict=True):
        for entry, part, width in zip(entries, pool.parts, pool.part_bytes, strict=True):
            entry["pages"], entry["page_stride"], entry["row_stride"] = part.ptr, *part.strides[:2]
            entry["page_size"], entry["width"] = pool.page_size, width
            entry["alignment"] = math.gcd(part.alignment, width)
    _layouts[first] = identities, table
    return table


def _launch(ctx: ExecContext, places: Places, layout: np.ndarray, pinned: Pinned, to_pool: bool) -> None:
    """A pool with fewer slots than `pinned` has rows takes the last of those."""
    distinct = {id(slots): slots for _, slots in places}
    firsts = dict(zip(distinct, itertools.accumulate(map(len, distinct.values()), initial=0), strict=False))
    counts = np.array([len(slots) for _, slots in places], np.int64)[:, None]
    sizes = counts * pinned.widths
    if not (largest := int(sizes.max())):
        return
    words = layout.view(np.int64).copy()  # NumPy is slow to copy or select whole records
    table = words.view(_PART)
    table["rows"], table["first_slot"] = counts, np.array([firsts[id(slots)] for _, slots in places])[:, None]
    table["packed"] = pinned.memory.ctypes.data + pinned.starts + pinned.counts * pinned.widths - sizes
    words = words.reshape(*sizes.shape, -1)[sizes > 0]
    slices = min(-(-largest // SLICE_BYTES), _MOST_SLICES)
    kernel = module(loader.target_of(ctx.device)).kernel("transfer_rows", ctx.device)
    parts, all_slots = ctx.upload([words, np.concatenate([*distinct.values()])])
    kernel.launch(ctx, len(words) * slices, args=_ARGS(parts=parts, slots=all_slots, slices=slices, to_pool=to_pool))


@contextlib.contextmanager
def fetching(ctx: ExecContext, places: Places) -> Iterator[Pinned]:
    """The copy runs during the `with` block, and the rows have arrived when that ends."""
    layout = _layout(places)
    pinned = Pinned.empty([len(slots) for _, slots in places], layout["width"])
    try:
        _launch(ctx, places, layout, pinned, to_pool=False)
        yield pinned
    finally:
        ctx.synchronize()


def store(ctx: ExecContext, places: Places, pinned: Pinned) -> None:
    try:
        _launch(ctx, places, _layout(places), pinned, to_pool=True)
    finally:
        ctx.synchronize()  # the caller may drop the rows
