"""The prefix cache's index: from tokens to the published pages that hold them.

It is a tree with a node for each page, which its parent finds by the page's tokens themselves, so that equal hashes
prove nothing. Nodes refer to each other by number, since a chain of objects would be too deep to pickle.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .allocator import PageAllocator
from .sequences import NO_STATE, LiveSequence

_NONE, _TOKEN_BYTES = -1, 8


class _Anchor(NamedTuple):
    """The least prefix that a state serves: a node, and some tokens of the page after it."""

    node: int
    tokens: bytes


@dataclass(slots=True)
class _Node:
    parent: int
    key: Hashable
    """The bytes of its tokens; for a root, the salt."""
    depth: int
    """The pages up to and with its own. A root has none."""
    pages: list[int] = field(default_factory=list)
    """Several if sequences computed its tokens apart, for as long as they hold them."""
    children: dict[Hashable, int] = field(default_factory=dict)
    anchored: dict[int, dict[bytes, set[int]]] = field(default_factory=dict)
    """The nodes whose states are anchored here, by the size and the bytes of the anchor's tokens."""


@dataclass(slots=True)
class _End:
    """The state of a sequence that ended with a node's tokens."""

    state: int
    earliest: int
    anchor: _Anchor
    was_matched: bool = False


class Match(NamedTuple):
    length: int
    pages: list[int]
    state: int = NO_STATE
    earliest: int = 0


class _Published:
    """Which nodes each page, or each state, is published under."""

    def __init__(self, allocator: PageAllocator) -> None:
        self.allocator = allocator
        self.nodes: dict[int, set[int]] = {}

    def add(self, page: int, node: int) -> None:
        self.nodes.setdefault(page, set()).add(node)
        self.allocator.published.add(page)

    def remove(self, page: int, node: int) -> None:
        self.nodes[page].remove(node)
        if not self.nodes[page]:
            del self.nodes[page]
            self.allocator.withdraw(page)


class PrefixIndex:
    """Where the caches have rings, a prefix is of use only with a state. A last, partly filled page then counts too."""

    def __init__(self, page_size: int, pages: PageAllocator, states: PageAllocator | None) -> None:
        self._size, self._needs_states = page_size, states is not None
        self._pages, self._states = _Published(pages), _Published(states or PageAllocator())
        self._nodes: dict[int, _Node] = {}
        self._roots: dict[Hashable, int] = {}
        self._ends: dict[int, _End] = {}
        self._count = 0
        self.has_copies = False
        """Whether a prefix may consist of the pages of several sequences, which computed the same tokens apart."""
        pages.on_evict, self._states.allocator.on_evict = self._evict_page, self._evict_state

    def _keys(self, tokens: np.ndarray, partial: bool) -> Iterator[bytes]:
        end = len(tokens) if partial else len(tokens) - self._size + 1
        return (tokens[start : start + self._size].tobytes() for start in range(0, end, self._size))

    def _add(self, parent: int, key: Hashable, depth: int) -> int:
        self._count += 1
        self._nodes[self._count] = _Node(parent, key, depth)
        (self._roots if parent == _NONE else self._nodes[parent].children)[key] = self._count
        return self._count

    def publish(self, tokens: np.ndarray, salt: Hashable, sequence: LiveSequence) -> None:
        """The sequence starts with these tokens."""
        has_state = sequence.state != NO_STATE and sequence.earliest <= len(tokens)
        if not (keys := list(self._keys(tokens, has_state))):
            return
        path = [self._roots.get(salt) or self._add(_NONE, salt, 0)]
        for key, page in zip(keys, sequence.pages, strict=False):
            path.append(number := self._nodes[path[-1]].children.get(key) or self._add(path[-1], key, len(path)))
            if page not in (pages := self._nodes[number].pages):
                self.has_copies |= bool(pages)
                pages.append(page)
                self._pages.add(page, number)
                self._drop_idle_copies(number)
        if has_state:
            depth, rest = divmod(max(sequence.earliest, 1), self._size)
            anchor = _Anchor(path[depth], tokens[depth * self._size :][:rest].tobytes())
            self._publish_state(path[-1], _End(sequence.state, sequence.earliest, anchor), sequence)

    def _publish_state(self, number: int, end: _End, sequence: LiveSequence) -> None:
        """A sequence's earlier state goes first unless someone has used it, so that a long prompt flushes no others."""
        if sequence.published != number and (earlier := self._ends.get(sequence.published)) and not earlier.was_matched:
            self._states.allocator.touch(earlier.state, last=False)
        sequence.published = number
        if (known := self._ends.get(number)) and known.earliest <= end.earliest:  # which serves at least as much
            self._states.allocator.touch(known.state)
            return
        self._remove_end(number)
        self._ends[number], (anchor, tokens) = end, end.anchor
        self._states.add(end.state, number)
        self._nodes[anchor].anchored.setdefault(len(tokens), {}).setdefault(tokens, set()).add(number)

    def match(self, tokens: np.ndarray, salt: Hashable) -> Match:
        """The longest prefix of these tokens that can be had."""
        if not (root := self._roots.get(salt)):
            return Match(0, [])
        path = [root]
        for key in self._keys(tokens, False):
            if not (number := self._nodes[path[-1]].children.get(key)):
                break
            path.append(number)
        if not self._needs_states:
            return Match((len(path) - 1) * self._size, [self._nodes[each].pages[0] for each in path[1:]])
        found = [(*self._shared_with(end, path, tokens), end) for end in self._serving(path, tokens)]
        if not found:
            return Match(0, [])
        length, last, number = max(found)
        end, nodes = self._ends[number], [*path[1 : self._nodes[last].depth], last]
        end.was_matched = True
        pages = [self._nodes[each].pages[0] for each in nodes[: -(-length // self._size)]]
        return Match(length, pages, end.state, end.earliest)

    def _serving(self, path: list[int], tokens: np.ndarray) -> Iterator[int]:
        """The nodes whose states serve some prefix of the tokens."""
        for depth, number in enumerate(path):
            for size, ends in self._nodes[number].anchored.items():
                yield from ends.get(tokens[depth * self._size :][: size // tokens.itemsize].tobytes(), ())

    def _shared_with(self, number: int, path: list[int], tokens: np.ndarray) -> tuple[int, int]:
        """How many of the tokens lie on the way to that node, and the node in which they end or part from it."""
        while (node := self._nodes[number]).depth > len(path) or node.parent != path[node.depth - 1]:
            number = node.parent
        assert isinstance(node.key, bytes)
        start, own = (node.depth - 1) * self._size, np.frombuffer(node.key, tokens.dtype)
        given = tokens[start : start + len(own)]
        return start + int(np.append(own[: len(given)] == given, False).argmin()), number

    def released(self, pages: Sequence[int]) -> None:
        """A sequence has let these pages go. Those before them, which may be another's copies, must outlast them."""
        if not (published := [self._pages.nodes[page].copy() for page in pages if page in self._pages.nodes]):
            return
        for number in itertools.chain(*published) if self.has_copies else ():
            self._drop_idle_copies(number)
        for number in published[-1]:
            while (node := self._nodes[number]).depth:
                self._pages.allocator.touch(node.pages[0])
                number = node.parent

    def _drop_idle_copies(self, number: int) -> None:
        pages = self._nodes[number].pages
        for page in [page for page in pages if not self._pages.allocator.references[page]][: len(pages) - 1]:
            pages.remove(page)
            self._pages.remove(page, number)

    def _remove_end(self, number: int) -> None:
        if end := self._ends.pop(number, None):
            self._states.remove(end.state, number)
            anchored, tokens = self._nodes[end.anchor.node].anchored, end.anchor.tokens
            anchored[len(tokens)][tokens].remove(number)
            if not anchored[len(tokens)][tokens]:
                del anchored[len(tokens)][tokens]
            if not anchored[len(tokens)]:
                del anchored[len(tokens)]

    def _remove(self, number: int) -> None:
        """With all that follows it."""
        parent, doomed = self._nodes[number].parent, [number]
        del self._nodes[parent].children[self._nodes[number].key]
        for each in doomed:  # which grows
            self._remove_end(each)
            doomed += self._nodes[each].children.values()
        for each in doomed:
            for page in self._nodes.pop(each).pages:
                self._pages.remove(page, each)
        if not self._nodes[parent].children and not self._nodes[parent].depth:
            del self._roots[self._nodes.pop(parent).key]

    def _evict_state(self, state: int) -> None:
        for number in self._states.nodes[state].copy():
            key = self._nodes[number].key
            if (
                isinstance(key, bytes) and len(key) < self._size * _TOKEN_BYTES
            ):  # a partly filled page is of no other use
                self._remove(number)
            else:
                self._remove_end(number)

    def _evict_page(self, page: int) -> None:
        while page in self._pages.nodes:
            number = next(iter(self._pages.nodes[page]))
            if len(pages := self._nodes[number].pages) > 1:
                pages.remove(page)
                self._pages.remove(page, number)
            else:
                self._remove(number)
