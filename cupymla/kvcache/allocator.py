"""Which pages are free, and how many sequences hold each of the others."""

from __future__ import annotations

from collections.abc import Iterable


class OutOfPages(RuntimeError):
    """The caches have too few free pages for the request. Nothing was changed."""


class PageAllocator:
    """Pages are numbers here: it knows neither sequences nor memory."""

    def __init__(self, num_pages: int = 0) -> None:
        self.references: list[int] = []
        """For each page. Read it, and change it through the methods."""
        self._free: list[int] = []
        """The next to be taken comes last."""
        self.grow(num_pages)

    @property
    def num_pages(self) -> int:
        return len(self.references)

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def grow(self, num_pages: int) -> None:
        """The new pages are taken last."""
        self._free[:0] = reversed(range(self.num_pages, num_pages))
        self.references += [0] * (num_pages - self.num_pages)

    def require(self, count: int) -> None:
        if count > self.free_pages:
            raise OutOfPages(f"{count} pages are needed, and {self.free_pages} of {self.num_pages} are free")

    def peek(self, count: int) -> list[int]:
        """The pages that `take` would give."""
        return self._free[: -count - 1 : -1]

    def take(self, count: int) -> list[int]:
        self.require(count)
        pages = self.peek(count)
        del self._free[len(self._free) - count :]
        self.share(pages)
        return pages

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.references[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.references[page] -= 1
            if not self.references[page]:
                self._free.append(page)
