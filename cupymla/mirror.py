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

from .arrays import ITEM_BYTES, Array, Side
from .arrays.libraries import NUMPY
from .cuda import blocks as cuda_blocks
from .cuda import cache as cuda_cache
from .pool import Pool
from .reference import blocks as reference_blocks
from .reference import cache as reference_cache

_SMALL_TABLE = 2**22
"""Entries. A larger table keeps no room that its step does not need."""
_table_numbers = itertools.count()


def copy_pages(side: Side, pools: Sequence[Pool], pairs: Sequence[tuple[int, int]]) -> None:
    """Copy pages (from, to) in every cache. No target is also a source."""
    size = pools[0].page_size
    sources, targets = (np.array(pairs, np.int64).T[:, :, None] * size + np.arange(size)).reshape(2, -1)
    _move(side, pools, sources, targets, 1)


def move_rows(side: Side, pools: Sequence[Pool], pairs: Sequence[Sequence[int]]) -> None:
    """Copy slots (from, to) in every cache. A target may be the source of an earlier pair."""
    sources, targets = np.array(pairs, np.int64).T
    _move(side, pools, sources, targets, len(pairs))


def _move(side: Side, pools: Sequence[Pool], sources: np.ndarray, targets: np.ndarray, chain: int) -> None:
    if side.on_host:
        for pool in pools:
            reference_cache.move(pool, sources, targets)
    else:
        cuda_cache.move(side, pools, sources, targets, chain)


def _needs_copies(side: Side) -> bool:
    return not (side.on_host and (side.library is NUMPY or side.library.foreign))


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
    """By the number of a Table: how many of the pages are as it last saw them."""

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
        self.shown = {table: min(count, index) for table, count in self.shown.items()}


class Table:
    """A block table, whose copy is sent only the entries that changed."""

    def __init__(self, rows: int, width: int) -> None:
        self.shape = rows, width
        self._number = next(_table_numbers)
        self._entries = np.zeros(self.shape, np.int32)
        self._occupants: Sequence[PageList] = ()
        self._edited: list[np.ndarray] = []  # indices into the flattened table
        self._copy: Array | None = None
        self._wrapped: tuple[tuple[int, int], Any] = (-1, -1), None

    def with_room(self, rows: int, width: int) -> Table:
        """This table, or an empty one that is large enough."""
        if rows <= self.shape[0] and width <= self.shape[1]:
            return self
        rows, width = (1 << (max(need, 1) - 1).bit_length() for need in (rows, width))
        both = max(rows, self.shape[0]), max(width, self.shape[1])
        return Table(*both) if both[0] * both[1] <= _SMALL_TABLE else Table(rows, width)

    def lay_out(self, lists: Sequence[PageList]) -> None:
        """Give each list a row, in order."""
        number, width = self._number, self.shape[1]
        pages, shifts, counts = array("i"), [], []
        for row, (each, occupant) in enumerate(zip(lists, itertools.chain(self._occupants, itertools.repeat(None)))):  # noqa: B905
            first, end = each.shown[number] if each is occupant else 0, len(each.pages)
            if first < end or not end:
                shifts.append(row * width + first - len(pages))
                counts.append(end - first)
                pages += each.pages[first:]
                each.shown[number] = end
        self._occupants = lists
        if pages:
            indices, values = np.array(shifts).repeat(counts) + np.arange(len(pages)), np.frombuffer(pages, np.int32)
            entries = self._entries.ravel()
            self._edited.append(indices[entries[indices] != values])
            entries[indices] = values

    def on_host(self, shape: tuple[int, int]) -> np.ndarray:
        return _read_only(self._entries[: shape[0], : shape[1]])

    def send_edits(self, side: Side, vectors: Sequence[np.ndarray] = ()) -> list[Array]:
        """Brings the copy up to date, and returns copies of `vectors`, which travel with the edits."""
        sent: list[Array] = []
        if _needs_copies(side):
            self._copy = copy = self._copy or side.zeros(self.shape, "int32")
            if self._edited:
                edited = np.concatenate(self._edited)
                indices, pages, *sent = side.upload([edited, self._entries.ravel()[edited], *vectors])
                if side.on_host:
                    reference_blocks.edit_table(copy.numpy(), indices.numpy(), pages.numpy())
                else:
                    cuda_blocks.edit_table(side, copy, indices, pages)
            elif vectors:
                sent = side.upload(vectors)
        self._edited = []
        return sent

    def publish(self, side: Side, shape: tuple[int, int], vectors: Sequence[np.ndarray]) -> list[Any]:
        """That corner of the table, and `vectors`, in the caches' kind of array; nothing if that is NumPy."""
        sent = self.send_edits(side, vectors)
        if self._copy is None:
            return []
        if self._wrapped[0] != shape:
            self._wrapped = shape, side.wrap(replace(self._copy, shape=shape))
        return [self._wrapped[1], *map(side.wrap, sent)]


class Vectors:
    """Vectors of fixed (size, dtype), side by side, so that one transfer fills the copies of all."""

    def __init__(self, side: Side, layout: Sequence[tuple[int, str]]) -> None:
        *starts, size = itertools.accumulate((-(-n * ITEM_BYTES[dtype] // 16) * 16 for n, dtype in layout), initial=0)
        self._places = [(start, *each) for start, each in zip(starts, layout, strict=True)]
        self._bytes = np.zeros(size, np.uint8)
        self._vectors = [self._bytes[start:].view(dtype)[:count] for start, count, dtype in self._places]
        self._copy = side.empty((size,), "uint8") if _needs_copies(side) else None

    def fill(self, side: Side, values: Sequence[np.ndarray], paddings: Sequence[int]) -> None:
        for vector, given, padding in zip(self._vectors, values, paddings, strict=False):
            vector[: len(given)], vector[len(given) :] = given, padding
        if self._copy:
            side.fill(self._copy, self._bytes)

    def on_host(self) -> list[np.ndarray]:
        return [_read_only(vector) for vector in self._vectors]

    def mirrored(self, side: Side) -> list[Any]:
        assert self._copy
        return [side.wrap(self._copy.columns(*place)) for place in self._places]
