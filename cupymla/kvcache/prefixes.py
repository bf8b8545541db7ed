"""The prefix cache's index: from tokens to the published pages that hold them.

It is a tree with a node for each page, which its parent finds by the page's tokens themselves, so that equal hashes
prove nothing. Nodes refer to each other by number, since a chain of objects would be too deep to pickle.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .allocator import PageAllocator
from .recent import NO_STATE

_NONE = -1


@dataclass(slots=True)
class _Node:
    parent: int
    key: Hashable
    """The bytes of its tokens; for a root, the salt."""
    page: int
    depth: int
    """The pages up to and with its own. A root has none."""
    children: dict[Hashable, int] = field(default_factory=dict)
    state: int = NO_STATE
    """That of a sequence which ended with this node's tokens."""
    earliest: int = 0
    """The least length that the state serves."""


class Match(NamedTuple):
    length: int
    pages: list[int]
    state: int = NO_STATE
    earliest: int = 0


class PrefixIndex:
    """Where the caches have rings, a prefix is of use only with a state. A last, partly filled page then counts too."""

    def __init__(self, page_size: int, pages: PageAllocator, states: PageAllocator | None) -> None:
        self._size, self._pages, self._states = page_size, pages, states
        self._nodes: dict[int, _Node] = {}
        self._roots: dict[Hashable, int] = {}
        self._of_page: dict[int, set[int]] = {}
        self._of_state: dict[int, set[int]] = {}
        self._count = 0
        self.has_copies = False
        """Whether a prefix may consist of the pages of several sequences, which computed the same tokens apart."""
        pages.on_evict = self._evict_page
        if states:
            states.on_evict = self._evict_state

    def _keys(self, tokens: np.ndarray, partial: bool) -> Iterator[bytes]:
        end = len(tokens) if partial else len(tokens) - self._size + 1
        return (tokens[start : start + self._size].tobytes() for start in range(0, end, self._size))

    def _add(self, parent: int, key: Hashable, page: int, depth: int) -> int:
        self._count += 1
        self._nodes[self._count] = _Node(parent, key, _NONE, depth)
        (self._roots if parent == _NONE else self._nodes[parent].children)[key] = self._count
        if page != _NONE:
            self._set_page(self._count, page)
        return self._count

    def _set_page(self, number: int, page: int) -> None:
        node = self._nodes[number]
        _unlist(self._of_page, node.page, number, self._pages)
        node.page = page
        _list(self._of_page, page, number, self._pages)

    def _set_state(self, number: int, state: int, earliest: int) -> None:
        node = self._nodes[number]
        if self._states and node.state != state:
            _unlist(self._of_state, node.state, number, self._states)
            _list(self._of_state, state, number, self._states)
        node.state, node.earliest = state, earliest

    def publish(self, tokens: np.ndarray, salt: Hashable, pages: Sequence[int], state: int, earliest: int) -> None:
        """The pages, and the state if there is one, are held, and contain these tokens."""
        has_state = state != NO_STATE and earliest <= len(tokens)
        if not (keys := list(self._keys(tokens, has_state))):
            return
        number = self._roots.get(salt) or self._add(_NONE, salt, _NONE, 0)
        for depth, (key, page) in enumerate(zip(keys, pages, strict=False), 1):
            number = self._nodes[number].children.get(key) or self._add(number, key, page, depth)
            self.has_copies |= self._nodes[number].page != page
            if not self._pages.references[self._nodes[number].page]:  # a second copy, which nobody holds
                self._set_page(number, page)
        if has_state:
            self._set_state(number, state, earliest)

    def match(self, tokens: np.ndarray, salt: Hashable) -> Match:
        """The longest prefix of these tokens that can be had."""
        if not (root := self._roots.get(salt)):
            return Match(0, [])
        path = [root]
        for key in self._keys(tokens, False):
            if not (number := self._nodes[path[-1]].children.get(key)):
                break
            path.append(number)
        if not self._states:
            return Match((len(path) - 1) * self._size, [self._nodes[each].page for each in path[1:]])
        ends = [self._nodes[number] for numbers in self._of_state.values() for number in numbers]
        found = [(*self._shared_with(end, path, tokens), end) for end in ends]
        length, last, end = max(found, key=lambda each: each[0], default=(0, None, None))
        if not (length and last and end):
            return Match(0, [])
        pages = [*(self._nodes[each].page for each in path[1 : last.depth]), last.page]
        return Match(length, pages[: -(-length // self._size)], end.state, end.earliest)

    def _shared_with(self, end: _Node, path: list[int], tokens: np.ndarray) -> tuple[int, _Node | None]:
        """How many tokens the state at `end` can serve, and the node on its way in which they end or part."""
        node = end
        while node.depth and node.depth * self._size >= end.earliest:
            if node.depth <= len(path) and node.parent == path[node.depth - 1]:
                assert isinstance(node.key, bytes)
                start, own = (node.depth - 1) * self._size, np.frombuffer(node.key, tokens.dtype)
                given = tokens[start : start + len(own)]
                length = start + int(np.append(own[: len(given)] == given, False).argmin())
                return (length, node) if length >= end.earliest else (0, None)
            node = self._nodes[node.parent]
        return 0, None

    def released(self, pages: Sequence[int]) -> None:
        """A sequence has let these pages go. Those before them, which may be another's copies, must outlast them."""
        if (last := next((page for page in reversed(pages) if page in self._of_page), None)) is None:
            return
        for number in self._of_page[last]:
            while (node := self._nodes[number]).depth:
                self._pages.touch(node.page)
                number = node.parent

    def _evict_state(self, state: int) -> None:
        for number in self._of_state.pop(state, ()):
            self._nodes[number].state = NO_STATE

    def _evict_page(self, page: int) -> None:
        """All that follows a page goes with it."""
        while page in self._of_page:
            first = next(iter(self._of_page[page]))
            parent, doomed = self._nodes[first].parent, [first]
            del (siblings := self._nodes[parent].children)[self._nodes[first].key]
            if not siblings and not self._nodes[parent].depth:
                del self._roots[self._nodes.pop(parent).key]
            while doomed:
                self._set_page(number := doomed.pop(), _NONE)
                self._set_state(number, NO_STATE, 0)
                doomed += self._nodes.pop(number).children.values()


def _list(nodes: dict[int, set[int]], page: int, number: int, allocator: PageAllocator) -> None:
    if page >= 0:
        nodes.setdefault(page, set()).add(number)
        allocator.published.add(page)


def _unlist(nodes: dict[int, set[int]], page: int, number: int, allocator: PageAllocator) -> None:
    if page >= 0:
        nodes[page].remove(number)
        if not nodes[page]:
            del nodes[page]
            allocator.withdraw(page)
