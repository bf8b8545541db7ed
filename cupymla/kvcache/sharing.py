"""Which sequences of a step start on the same pages, so that attention can read those once."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .mirror import PageList

LEAST_SAVING = 2**15
"""Tokens that need not be read again, for groups to pay for their further kernels."""
LARGE_FIXED_STEP = 2**20
"""Tokens. So large a step can save some tens of times what its groups cost when they are empty."""
_DEEPEST = 6
"""Levels of prefixes within prefixes that are looked at, which bounds the host's time."""


class Sharing(NamedTuple):
    prefix: int
    """`Step.shared_prefix`"""
    groups: np.ndarray | None
    """`Step.prefix_groups`, if they save enough."""


class _Group(NamedTuple):
    rows: list[int]
    pages: int

    @property
    def saving(self) -> int:
        return (len(self.rows) - 1) * self.pages


class _Finder:
    def __init__(self, lists: Sequence[PageList], cached: list[int], has_copies: bool) -> None:
        self._pages, self._cached, self._has_copies = [each.pages for each in lists], cached, has_copies

    def common(self, rows: list[int]) -> int:
        """The leading pages that these sequences share. Each that lowers the count costs a bisection."""
        first, count = self._pages[rows[0]], min([self._cached[row] for row in rows])

        def differs(index: int) -> bool:
            return other[: index + 1] != first[: index + 1] if self._has_copies else other[index] != first[index]

        for row in reversed(rows[1:]):
            other = self._pages[row]
            if count and differs(count - 1):
                count = bisect_left(range(count), True, key=differs)
        return count

    def best(self, rows: list[int], pages: int, levels: int) -> list[_Group]:
        """These sequences, which share so many pages, as one group; or as several, if that saves more."""
        by_next: dict[int, list[int]] = {}
        for row in rows if levels else ():
            if self._cached[row] > pages:
                by_next.setdefault(self._pages[row][pages], []).append(row)
        parts = [each for each in by_next.values() if len(each) > 1]
        finer = [group for each in parts for group in self.best(each, self.common(each), levels - 1)]
        whole = _Group(rows, pages)
        return finer if sum(each.saving for each in finer) >= whole.saving else [whole]


def find(lists: Sequence[PageList], lengths: list[int], counts: list[int], page_size: int, has_copies: bool) -> Sharing:
    """Only whole pages from before the step count.

    Sequences that share a page share all before it too, unless the prefix cache `has_copies`: two pages of the same
    tokens, which were computed at the same time.
    """
    if len(lists) < 2 or len({each.pages[0] for each in lists if each.pages}) == len(lists):
        return Sharing(0, None)
    finder = _Finder(
        lists, [(length - count) // page_size for length, count in zip(lengths, counts, strict=True)], has_copies
    )
    pages = finder.common(list(range(len(lists))))
    rows = [row for row, count in enumerate(counts) if count] if sum(lengths) > LEAST_SAVING else []
    found = finder.best(rows, pages if len(rows) == len(lists) else finder.common(rows), _DEEPEST) if rows else []
    if sum(each.saving for each in found) * page_size < LEAST_SAVING:
        return Sharing(pages * page_size, None)
    groups = np.full((len(lists), 2), (-1, 0), np.int32)
    for each in found:
        groups[each.rows] = each.rows[0], each.pages * page_size
    return Sharing(pages * page_size, groups.ravel())
