"""Hands out the pages of a set of caches to sequences."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import arrays, checks
from .arrays import Side
from .cache import PagedCache, pool_of
from .mirror import Mirror, PageList

LARGEST_TREE = 64
"""New tokens of a sequence that a tree mask can describe."""


class OutOfPages(RuntimeError):
    """The caches have too few free pages for the request. Nothing was changed."""


@dataclass(frozen=True, eq=False)
class Step:
    """What the operations need to know about one step. It is valid until the manager next changes."""

    block_table: Any
    """int32 [B, pages]. Entries past a sequence's end mean nothing."""
    seq_lens: Any
    """int32 [B], the new tokens included."""
    cu_q_lens: Any
    """int32 [B + 1], running totals of the new tokens."""
    slots: Any
    """int64 [T], where to write each new token."""
    positions: Any
    """int64 [T], each new token's place in its sequence, or along its branch of a tree."""
    tree_mask: Any
    """uint64 [T] if the step has trees, otherwise None."""
    _host: Step | None = field(default=None, repr=False)

    @property
    def host(self) -> Step:
        """The same step in NumPy arrays."""
        return self._host or self


@dataclass(eq=False)
class _Sequence(PageList):
    length: int = 0
    new: int = 0
    """How many of the tokens came with its last step, and can still be passed to `keep`."""
    parents: list[int] | None = None
    """Of those tokens; None for a chain."""


class BlockManager:
    """One block table for the caches of all layers, which must agree in pages, page size and device.

    Pages are counted by reference: `fork` shares them, and a shared page is copied before it is written.
    A manager is not thread-safe.
    """

    def __init__(self, *caches: PagedCache) -> None:
        pools = [pool_of(cache) for cache in caches]
        if not pools:
            raise ValueError("caches: expected at least one PagedCache, got none")
        pools += [pool_of(cache.index_keys) for cache in caches if cache.index_keys]
        layouts = {(pool.num_pages, pool.page_size, arrays.place_name(pool.latent.device)) for pool in pools}
        if len(layouts) > 1:
            raise ValueError(f"caches: expected the same (num_pages, page_size, device) in all, got {sorted(layouts)}")
        if len({pool.latent.ptr for pool in pools}) < len(pools):
            raise ValueError("caches: expected each cache once, got two over the same memory")
        for pool in pools:
            for part in pool.parts:
                checks.writable(part, "caches")
        self._page_size = pools[0].page_size
        self._mirror = Mirror(pools)
        self._sequences: dict[Hashable, _Sequence] = {}
        self._users = [0] * pools[0].num_pages
        self._free = list(reversed(range(pools[0].num_pages)))

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def __contains__(self, seq_id: Hashable) -> bool:
        return seq_id in self._sequences

    def length(self, seq_id: Hashable) -> int:
        return self._find(seq_id, "seq_id").length

    def pages_needed(self, new_tokens: Mapping[Any, int]) -> int:
        """The free pages that `advance(new_tokens)` would take, copies of shared pages included."""
        return self._pages_needed(*self._requests(new_tokens))

    def advance(self, new_tokens: Mapping[Any, int], *, parents: Any = None) -> Step:
        """Make room for each sequence's new tokens, starting the sequences that are new.

        The step's rows follow the order of `new_tokens`. `parents` has a row for each, with the index of
        each new token's parent among them, or -1 for a root: a [B, n] array, or lists of any lengths.
        """
        sequences, counts = self._requests(new_tokens)
        trees = None if parents is None else _read_trees(parents, counts)
        self._require(self._pages_needed(sequences, counts))
        copies = []
        for index, (seq_id, sequence, count) in enumerate(zip(new_tokens, sequences, counts, strict=True)):
            self._sequences[seq_id] = sequence
            if count and sequence.length % self._page_size:
                copies += self._unshare(sequence, len(sequence.pages) - 1)
            sequence.length += count
            sequence.new, sequence.parents = count, trees[index] if trees else None
            for _ in range(self._pages_for(sequence.length) - len(sequence.pages)):
                sequence.pages.append(self._take())
        self._mirror.copy_pages(copies)
        host = self._describe(sequences, counts, trees)
        vectors = [host.seq_lens, host.cu_q_lens, host.slots, host.positions, host.tree_mask]
        mirrored = self._mirror.publish(host.block_table, vectors)
        return host if mirrored is None else Step(*mirrored, _host=host)  # type: ignore[misc]

    def fork(self, parent: Hashable, child: Hashable) -> None:
        """Start `child` with all of `parent`'s tokens. No page is taken until one of them writes."""
        source = self._find(parent, "parent")
        if child in self._sequences:
            raise ValueError(f"child: expected an id that is not in use, got {child!r}")
        self._sequences[child] = _Sequence(
            list(source.pages), length=source.length, new=source.new, parents=source.parents
        )
        for page in source.pages:
            self._users[page] += 1

    def truncate(self, seq_id: Hashable, length: int) -> None:
        """Keep only the first `length` tokens."""
        sequence, length = self._find(seq_id, "seq_id"), checks.count(length, "length")
        if length > sequence.length:
            raise ValueError(f"length: expected at most {sequence.length}, the length of {seq_id!r}, got {length}")
        for page in reversed(sequence.cut(self._pages_for(length))):
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)
        sequence.new = max(sequence.new - (sequence.length - length), 0)
        sequence.length = length

    def free(self, seq_id: Hashable) -> None:
        self.truncate(seq_id, 0)
        del self._sequences[seq_id]

    def keep(self, seq_id: Hashable, path: Any) -> None:
        """Of the tokens that the sequence's last step added, keep only `path`, and move them together.

        `path` lists their indices from a root down; trailing -1s are padding.
        """
        sequence = self._find(seq_id, "seq_id")
        kept = _read_path(path, sequence)
        base, size = sequence.length - sequence.new, self._page_size
        moves = [(base + index, base + place) for place, index in enumerate(kept) if index != place]
        written = sorted({target // size for _, target in moves})
        self._require(sum(self._users[sequence.pages[index]] > 1 for index in written))
        self._mirror.copy_pages([copy for index in written for copy in self._unshare(sequence, index)])
        self._mirror.move_rows(
            [[sequence.pages[token // size] * size + token % size for token in move] for move in moves]
        )
        self.truncate(seq_id, base + len(kept))
        sequence.new = 0

    def _find(self, seq_id: Hashable, name: str) -> _Sequence:
        if seq_id not in self._sequences:
            raise ValueError(f"{name}: expected the id of a live sequence, got {seq_id!r}")
        return self._sequences[seq_id]

    def _requests(self, new_tokens: Mapping[Any, int]) -> tuple[list[_Sequence], list[int]]:
        if not isinstance(new_tokens, Mapping):
            raise TypeError(f"new_tokens: expected a dict of sequence id to count, got {type(new_tokens).__name__}")
        counts = [
            count if type(count) is int and count >= 0 else checks.count(count, f"new_tokens[{seq_id!r}]")
            for seq_id, count in new_tokens.items()
        ]
        return [self._sequences.get(seq_id) or _Sequence() for seq_id in new_tokens], counts

    def _pages_for(self, length: int) -> int:
        return -(-length // self._page_size)

    def _pages_needed(self, sequences: list[_Sequence], counts: list[int]) -> int:
        pairs = list(zip(sequences, counts, strict=True))
        added = sum(self._pages_for(sequence.length + count) - len(sequence.pages) for sequence, count in pairs)
        writers = Counter(
            sequence.pages[-1] for sequence, count in pairs if count and sequence.length % self._page_size
        )
        return added + sum(
            min(count, self._users[page] - 1) for page, count in writers.items()
        )  # the last user keeps it

    def _require(self, pages: int) -> None:
        if pages > len(self._free):
            raise OutOfPages(f"{pages} pages are needed, and {len(self._free)} of {len(self._users)} are free")

    def _take(self) -> int:
        page = self._free.pop()
        self._users[page] = 1
        return page

    def _unshare(self, sequence: _Sequence, index: int) -> list[tuple[int, int]]:
        """Give the sequence a page of its own at `index`, and return the copy that this needs, if any."""
        shared = sequence.pages[index]
        if self._users[shared] == 1:
            return []
        self._users[shared] -= 1
        sequence.replace(index, self._take())
        return [(shared, sequence.pages[index])]

    def _describe(self, sequences: list[_Sequence], counts: list[int], trees: list[list[int]] | None) -> Step:
        table = self._mirror.lay_out(sequences)
        seq_lens = np.array([sequence.length for sequence in sequences], np.int32)
        cu_q_lens = np.cumsum([0, *counts], dtype=np.int32)
        rows = np.repeat(np.arange(len(counts)), counts)
        tokens = np.arange(cu_q_lens[-1], dtype=np.int64) + (seq_lens - cu_q_lens[1:])[rows]
        slots = table[rows, tokens // self._page_size].astype(np.int64) * self._page_size + tokens % self._page_size
        if trees is None:
            return Step(table, seq_lens, cu_q_lens, slots, tokens, None)
        masks = [mask for tree in trees for mask in _ancestries(tree)]
        depths = np.array([mask.bit_count() - 1 for mask in masks], np.int64)
        positions = (seq_lens - np.diff(cu_q_lens))[rows] + depths
        return Step(table, seq_lens, cu_q_lens, slots, positions, np.array(masks, np.uint64))


def _ancestries(parents: list[int]) -> list[int]:
    """For each token, a mask of itself and its ancestors."""
    masks: list[int] = []
    for index, parent in enumerate(parents):
        masks.append(1 << index | (masks[parent] if parent >= 0 else 0))
    return masks


def _on_host(source: Any, name: str, ndim: int) -> Any:
    values = arrays.integers(source, name, ndim)
    if isinstance(values, np.ndarray):
        return values.tolist()
    with Side({name: values}) as side:
        return side.download(values, name).tolist()


def _read_trees(parents: Any, counts: list[int]) -> list[list[int]]:
    ragged = isinstance(parents, list | tuple)
    trees: list[list[int]] = (
        [_on_host(row, "parents", 1) for row in parents] if ragged else _on_host(parents, "parents", 2)
    )
    if [len(tree) for tree in trees] != counts:
        raise ValueError(f"parents: expected rows of lengths {counts}, got {[len(tree) for tree in trees]}")
    for row, tree in enumerate(trees):
        if len(tree) > LARGEST_TREE:
            raise ValueError(f"parents: expected at most {LARGEST_TREE} tokens in a tree, got {len(tree)}")
        for index, parent in enumerate(tree):
            if not -1 <= parent < index:
                raise ValueError(f"parents: expected -1 or an earlier token at [{row}, {index}], got {parent}")
    return trees


def _read_path(path: Any, sequence: _Sequence) -> list[int]:
    kept: list[int] = _on_host(path, "path", 1)
    while kept and kept[-1] == -1:
        kept.pop()
    for above, index in zip([-1, *kept], kept, strict=False):
        if not 0 <= index < sequence.new:
            raise ValueError(f"path: expected indices of the {sequence.new} tokens of the last step, got {index}")
        if (sequence.parents[index] if sequence.parents else index - 1) != above:
            raise ValueError(f"path: expected a root and then each token's child, got {kept}")
    return kept
