"""Which pages are free, how many sequences hold each of the others, and which keep their contents for reuse."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable


class OutOfPages(RuntimeError):
    """The caches have too few free pages for the request. Nothing was changed."""


class PageAllocator:
    """Pages are numbers here: it knows neither sequences nor memory.

    A published page that nobody holds counts as free. It is taken last, and the least recently used first.
    """

    def __init__(self, num_pages: int = 0) -> None:
        self.references: list[int] = []
        """For each page. Read it, and change it through the methods."""
        self.published: set[int] = set()
        self.on_evict: Callable[[int], None] | None = None
        """Is told of a published page whose contents are about to be lost."""
        self._free: list[int] = []
        """The next to be taken comes last."""
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Published pages that nobody holds. The next to be evicted comes first."""
        self.grow(num_pages)

    @property
    def num_pages(self) -> int:
        return len(self.references)

    @property
    def free_pages(self) -> int:
        return len(self._free) + len(self._idle)

    def grow(self, num_pages: int) -> None:
        """The new pages are taken last."""
        self._free[:0] = reversed(range(self.num_pages, num_pages))
        self.references += [0] * (num_pages - self.num_pages)

    def require(self, count: int) -> None:
        if count > self.free_pages:
            raise OutOfPages(f"{count} pages are needed, and {self.free_pages} of {self.num_pages} are free")

    def peek(self, count: int) -> list[int]:
        """The pages that `take` would give. They may be written, since published ones among them are evicted now."""
        self.require(count)
        while len(self._free) < count:
            self.evict(next(iter(self._idle)))
        return self._free[: -count - 1 : -1]

    def take(self, count: int) -> list[int]:
        pages = self.peek(count)
        del self._free[len(self._free) - count :]
        for page in pages:
            self.references[page] = 1
        return pages

    def share(self, pages: Iterable[int]) -> None:
        """Of pages that are held or published."""
        for page in pages:
            if not self.references[page]:
                del self._idle[page]
            self.references[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.references[page] -= 1
            if self.references[page]:
                continue
            if page in self.published:
                self._idle[page] = None
            else:
                self._free.append(page)

    def touch(self, page: int, last: bool = True) -> None:
        """Makes it the last to be evicted, or the first."""
        if page in self._idle:
            self._idle.move_to_end(page, last)

    def withdraw(self, page: int) -> None:
        """The page's contents are of no more use to anyone who does not hold it."""
        self.published.discard(page)
        if page in self._idle:
            del self._idle[page]
            self._free.append(page)

    def evict(self, page: int) -> None:
        if self.on_evict and page in self.published:  # it may have gone with another
            self.on_evict(page)
        self.withdraw(page)

    def spare_copies(self, pages: list[int], reserved: int) -> int:
        """For published pages that their one holder is about to write, when `reserved` free pages are spoken for.

        Returns how many of them, from the first on, there is room to copy. The others are evicted.
        """
        count = min(len(pages), self.free_pages - reserved)
        for page in pages[count:]:
            self.evict(page)
        return count
