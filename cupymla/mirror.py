"""Carries a block manager's decisions out: in the caches' memory, and in a copy of its table beside them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .arrays import Array, Side
from .arrays.libraries import NUMPY
from .cuda import blocks as cuda_blocks
from .cuda import cache as cuda_cache
from .pool import Pool
from .reference import blocks as reference_blocks
from .reference import cache as reference_cache


@dataclass(eq=False)
class PageList:
    """A sequence's pages, and how many of them row `row` of the table already shows."""

    pages: list[int] = field(default_factory=list)
    row: int = -1
    shown: int = 0

    def replace(self, index: int, page: int) -> None:
        self.pages[index] = page
        self.shown = min(self.shown, index)

    def cut(self, count: int) -> list[int]:
        """Keep `count` pages, and return the others."""
        dropped = self.pages[count:]
        del self.pages[count:]
        self.shown = min(self.shown, count)
        return dropped


class Mirror:
    """The host's table holds the truth. The copy, of the caches' kind, is sent only the entries that changed."""

    def __init__(self, pools: Sequence[Pool]) -> None:
        self._pools = pools
        self._table = np.zeros((0, 0), np.int32)
        self._occupants: dict[int, PageList] = {}
        self._edited: list[int] = []  # indices into the flattened table
        self._copy: Array | None = None
        self._published: object = None

    def _side(self) -> Side:
        return Side({"cache": self._pools[0].latent}, shared=True)

    def copy_pages(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy pages (from, to) in every cache. No target is also a source."""
        if pairs:
            size = self._pools[0].page_size
            sources, targets = (np.array(pairs, np.int64).T[:, :, None] * size + np.arange(size)).reshape(2, -1)
            self._move(sources, targets, 1)

    def move_rows(self, pairs: Sequence[Sequence[int]]) -> None:
        """Copy slots (from, to) in every cache. A target may be the source of an earlier pair."""
        if pairs:
            sources, targets = np.array(pairs, np.int64).T
            self._move(sources, targets, len(pairs))

    def _move(self, sources: np.ndarray, targets: np.ndarray, chain: int) -> None:
        with self._side() as side:
            if side.on_host:
                for pool in self._pools:
                    reference_cache.move(pool, sources, targets)
            else:
                cuda_cache.move(side, self._pools, sources, targets, chain)

    def lay_out(self, lists: Sequence[PageList]) -> np.ndarray:
        """The host's table with a row for each list, as a view."""
        width = max(1, max((len(each.pages) for each in lists), default=0))
        self._make_room(len(lists), width)
        for row, each in enumerate(lists):
            first = each.shown if each.row == row and self._occupants.get(row) is each else 0
            if first < len(each.pages):
                entries = self._table[row, first : len(each.pages)]
                changed = np.flatnonzero(entries != each.pages[first:])
                entries[:] = each.pages[first:]
                self._edited += (changed + (row * self._table.shape[1] + first)).tolist()
            self._occupants[row], each.row, each.shown = each, row, len(each.pages)
        table = self._table[: len(lists), :width]
        table.flags.writeable = False  # later steps build on it
        return table

    def _make_room(self, rows: int, width: int) -> None:
        old = self._table
        if rows > old.shape[0] or width > old.shape[1]:
            shape = [
                max(have, 1 << (max(need, 1) - 1).bit_length())
                for have, need in zip(old.shape, (rows, width), strict=True)
            ]
            self._table = np.zeros(shape, np.int32)
            self._table[: old.shape[0], : old.shape[1]] = old
            self._edited = np.flatnonzero(self._table).tolist()

    def publish(self, table: np.ndarray, vectors: Sequence[np.ndarray | None]) -> list[Any] | None:
        """`table`, from `lay_out`, and `vectors` in the caches' kind of array; None if that is NumPy."""
        with self._side() as side:
            if side.on_host and (side.library is NUMPY or side.library.foreign):
                self._edited = []
                return None
            copy = self._copy
            if copy is None or copy.shape != self._table.shape:
                copy = side.zeros(self._table.shape, "int32")
            edited = np.array(self._edited, np.int64)
            present = [each for each in vectors if each is not None]
            indices, pages, *sent = side.upload([edited, self._table.ravel()[edited], *present])
            if side.on_host:
                reference_blocks.edit_table(copy.numpy(), indices.numpy(), pages.numpy())
            else:
                cuda_blocks.edit_table(side, copy, indices, pages)
            # Work on another library's stream may read a step until the next one orders the streams.
            self._copy, self._edited, self._published = copy, [], sent
        wrapped = [array.library.wrap(array) for array in (replace(copy, shape=table.shape), *sent)]
        return wrapped + [None] * (len(vectors) - len(present))
