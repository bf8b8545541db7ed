"""Carries a block manager's decisions out: in the caches' memory, and in copies of its arrays beside them.

The host's arrays hold the truth. The copies are of the caches' kind, and there are none if that is NumPy.
"""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..cuda import blocks as cuda_blocks
from ..cuda import cache as cuda_cache
from ..reference import blocks as reference_blocks
from ..reference import cache as reference_cache
from ..runtime import ITEM_BYTES, Array, ExecContext
from ..runtime.libraries import NUMPY
from ..specs.pool import Pool

_SMALL_TABLE = 2**22
"""Entries. A larger table keeps no room that its step does not need."""
_table_numbers = itertools.count()


def copy_pages(ctx: ExecContext, pools: Sequence[Pool], pairs: Sequence[tuple[int, int]]) -> None:
    """Copy pages (from, to) in every cache. No target is also a source."""
    for size in sorted({pool.page_size for pool in pools} - {0}):
        sources, targets = (np.array(pairs, np.int64).T[:, :, None] * size + np.arange(size)).reshape(2, -1)
        _move(ctx, [pool for pool in pools if pool.page_size == size], sources, targets, 1)


def move_rows(ctx: ExecContext, pools: Sequence[Pool], pairs: Sequence[Sequence[int]]) -> None:
    """Copy slots (from, to) in every cache. A target may be the source of an earlier pair."""
    sources, targets = np.array(pairs, np.int64).T
    _move(ctx, pools, sources, targets, len(pairs))


def _move(ctx: ExecContext, pools: Sequence[Pool], sources: np.ndarray, targets: np.ndarray, chain: int) -> None:
    if ctx.on_host:
        for pool in pools:
            reference_cache.move(pool, sources, targets)
    else:
        cuda_cache.move(ctx, pools, sources, targets, chain)


def _needs_copies(ctx: ExecContext) -> bool:
    return not (ctx.on_host and (ctx.library is NUMPY or ctx.library.foreign))


def _read_only(values: np.ndarray) -> np.ndarray:
    """Of an array that later steps build on."""
    view = values.view()
    view.flags.writeable = False
    return view


@dataclass(eq=False, slots=True)
class PageList:
    """A sequence's pages."""

    pages: array[int] = field(default_factory=lambda: array("i"))
    shown: dict[int, int] = field(default_factory=dict)
    """By the number of each Table in which it has a row: how many of the pages are as it last saw them."""

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """A copy has no row in any table."""
        for name, value in state[1].items():
            setattr(self, name, value)
        self.shown = {}

    def replace(self, index: int, page: int) -> None:
        self.pages[index] = page
        self._changed_from(index)

    def cut(self, count: int) -> array[int]:
        """Keep `count` pages, and return the others."""
        if dropped := self.pages[count:]:
            del self.pages[count:]
            self._changed_from(count)
        return dropped

    def _changed_from(self, index: int) -> None:
        # A copy, since the garbage collector may drop a table at any moment.
        self.shown = {table: min(count, index) for table, count in self.shown.copy().items()}


@dataclass(slots=True)
class _Changes:
    """What a table's copy has yet to do. Places are indices into the flattened table."""

    places: list[int] = field(default_factory=list)
    """Of each run of new entries."""
    offsets: list[int] = field(default_factory=lambda: [0])
    """Of those runs in `pages`."""
    pages: array[int] = field(default_factory=lambda: array("i"))
    moves: list[int] = field(default_factory=list)
    """Three numbers for each row that shifted: its old place, its new place, and the entries that still hold."""


def _copy_runs(ctx: ExecContext, table: Array, packed: Array, places: Array, offsets: Array, to_table: bool) -> None:
    if ctx.on_host:
        reference_blocks.copy_runs(table.numpy(), packed.numpy(), places.numpy(), offsets.numpy(), to_table)
    else:
        cuda_blocks.copy_runs(ctx, table, packed, places, offsets, to_table)


class Table:
    """A block table. Its copy is sent only new entries, and moves rows itself when sequences change places.

    On the host a sequence keeps its row, wherever it stands in the step, until someone asks for the table in order.
    Shifting rows costs the host several times the rest of a step, and beside a GPU few programs ever ask.
    """

    def __init__(self, rows: int, width: int) -> None:
        self.shape = rows, width
        self._number = next(_table_numbers)
        self._entries = np.zeros(self.shape, np.int32)
        self._flat = self._entries.ravel().data  # to whose slices a list's pages are assigned quicker than in NumPy
        self._rows: dict[PageList, int] = {}
        """Each sequence's place in the step."""
        self._host_rows: dict[PageList, int] | None = {}
        """Where each lies in `_entries`; None once they are kept in the step's order."""
        self._host_order = np.zeros(0, np.int64)
        self._unsent: _Changes | None = None
        self._copy: Array | None = None
        self._wrapped: tuple[tuple[int, int], Any] = (-1, -1), None

    def __del__(self) -> None:
        for each in getattr(self, "_rows", ()):
            each.shown.pop(self._number, None)

    def with_room(self, rows: int, width: int) -> Table:
        """This table, or an empty one that is large enough."""
        if rows <= self.shape[0] and width <= self.shape[1]:
            return self
        rows, width = (1 << (max(need, 1) - 1).bit_length() for need in (rows, width))
        both = max(rows, self.shape[0]), max(width, self.shape[1])
        return Table(*both) if both[0] * both[1] <= _SMALL_TABLE else Table(rows, width)

    def lay_out(self, lists: Sequence[PageList]) -> None:
        """Give each list a row, in order."""
        before = self._rows
        if list(before) != lists:
            self._seat(lists)
        number, width, flat, host_rows, changes = self._number, self.shape[1], self._flat, self._host_rows, _Changes()
        for row, each in enumerate(lists):
            old_row, end = before.get(each, -1), len(each.pages)
            first = each.shown[number] if old_row >= 0 else 0
            if first and old_row != row:
                place, old = row * width, old_row * width
                changes.moves += old, place, first
                if host_rows is None:  # a later row is as it was, and is in the processor's cache when its turn comes
                    flat[place : place + first] = flat[old : old + first] if old > place else each.pages[:first]
            if first < end:
                place, new = (row if host_rows is None else host_rows[each]) * width + first, each.pages[first:]
                flat[place : place + len(new)] = new
                changes.pages += new
                changes.places.append(row * width + first)
                changes.offsets.append(len(changes.pages))
            if first < end or old_row < 0:
                each.shown[number] = end
        if self._unsent:  # an earlier step failed before its changes were sent, so the copy gets everything
            changes = _Changes([0], [0, len(flat)], array("i", self.on_host(self.shape).tobytes()))
        self._unsent = changes

    def _seat(self, lists: Sequence[PageList]) -> None:
        rows = dict(zip(lists, itertools.count()))
        for each in self._rows.keys() - rows.keys():
            del each.shown[self._number]
        self._rows = rows
        if (old := self._host_rows) is not None:
            taken = {old[each] for each in lists if each in old}
            vacant = itertools.filterfalse(taken.__contains__, itertools.count())
            self._host_rows = {each: old[each] if each in old else next(vacant) for each in lists}
            self._host_order = np.fromiter(self._host_rows.values(), np.int64)

    def pages_at(self, rows: np.ndarray, columns: np.ndarray | int) -> np.ndarray:
        return np.asarray(self._entries[rows if self._host_rows is None else self._host_order[rows], columns])

    def on_host(self, shape: tuple[int, int]) -> np.ndarray:
        """That corner of the table, which stays up to date."""
        if self._host_rows is not None:
            moved = np.flatnonzero(self._host_order != np.arange(len(self._host_order)))
            self._entries[moved], self._host_rows = self._entries[self._host_order[moved]], None
        return _read_only(self._entries[: shape[0], : shape[1]])

    def send_edits(self, ctx: ExecContext, vectors: Sequence[np.ndarray] = ()) -> list[Array]:
        """Brings the copy up to date, and returns copies of `vectors`, which travel with the edits."""
        sent: list[Array] = []
        if _needs_copies(ctx):
            self._copy = self._copy or ctx.zeros(self.shape, "int32")
            sent = self._send(ctx, self._copy, self._unsent or _Changes(), vectors)
        self._unsent = None
        return sent

    def _send(self, ctx: ExecContext, copy: Array, changes: _Changes, vectors: Sequence[np.ndarray]) -> list[Array]:
        arrays = list(vectors)
        if changes.places:
            arrays += np.frombuffer(changes.pages, np.int32), np.array(changes.places), np.array(changes.offsets)
        if changes.moves:
            old, new, counts = np.array(changes.moves).reshape(-1, 3).T
            offsets = np.concatenate([[0], counts.cumsum()])
            arrays += old, new, offsets
        sent = ctx.upload(arrays) if arrays else []
        if changes.moves:  # rows may swap places, so they go through a spare array
            spare = ctx.empty((int(offsets[-1]),), "int32")
            _copy_runs(ctx, copy, spare, sent[-3], sent[-1], to_table=False)
            _copy_runs(ctx, copy, spare, sent[-2], sent[-1], to_table=True)
        if changes.places:
            pages, places, starts = sent[len(vectors) :][:3]
            _copy_runs(ctx, copy, pages, places, starts, to_table=True)
        return sent[: len(vectors)]

    def publish(self, ctx: ExecContext, shape: tuple[int, int], vectors: Sequence[np.ndarray]) -> list[Any]:
        """That corner of the table, and `vectors`, in the caches' kind of array; nothing if that is NumPy."""
        sent = self.send_edits(ctx, vectors)
        if self._copy is None:
            return []
        if self._wrapped[0] != shape:
            self._wrapped = shape, ctx.wrap(replace(self._copy, shape=shape))
        return [self._wrapped[1], *map(ctx.wrap, sent)]


class Vectors:
    """Vectors of fixed (size, dtype), side by side, so that one transfer fills the copies of all."""

    def __init__(self, ctx: ExecContext, layout: Sequence[tuple[int, str]]) -> None:
        *starts, size = itertools.accumulate((-(-n * ITEM_BYTES[dtype] // 16) * 16 for n, dtype in layout), initial=0)
        self._places = [(start, *each) for start, each in zip(starts, layout, strict=True)]
        self._bytes = np.zeros(size, np.uint8)
        self._vectors = [self._bytes[start:].view(dtype)[:count] for start, count, dtype in self._places]
        self._copy = ctx.empty((size,), "uint8") if _needs_copies(ctx) else None

    def fill(self, ctx: ExecContext, values: Sequence[np.ndarray], paddings: Sequence[int]) -> None:
        for vector, given, padding in zip(self._vectors, values, paddings, strict=False):
            vector[: len(given)], vector[len(given) :] = given, padding
        if self._copy:
            ctx.fill(self._copy, self._bytes)

    def on_host(self) -> list[np.ndarray]:
        return [_read_only(vector) for vector in self._vectors]

    def mirrored(self, ctx: ExecContext) -> list[Any]:
        assert self._copy
        return [ctx.wrap(self._copy.columns(*place)) for place in self._places]
