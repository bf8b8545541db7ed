"""A sequence's new tokens as a tree: the masks and depths that follow from their parents, and paths through them."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from .. import runtime
from ..runtime import ExecContext

LARGEST_TREE = 64
"""New tokens of a sequence that a tree mask can describe."""


class Tree(NamedTuple):
    parents: tuple[int, ...]
    masks: np.ndarray
    """uint64: for each token, itself and its ancestors."""
    depths: np.ndarray

    @property
    def is_chain(self) -> bool:
        return not self.parents or self.depths[-1] == len(self.parents) - 1


@functools.lru_cache(maxsize=256)  # a server drafts the same few shapes at every step
def _tree(parents: tuple[int, ...]) -> Tree | int:
    """The tree, or else the index of the first token whose parent is impossible."""
    masks: list[int] = []
    for index, parent in enumerate(parents):
        if not -1 <= parent < index:
            return index
        masks.append(1 << index | (masks[parent] if parent >= 0 else 0))
    return Tree(parents, np.array(masks, np.uint64), np.array([mask.bit_count() - 1 for mask in masks], np.int64))


def _on_host(source: Any, name: str, ndim: int) -> Any:
    if ndim == 1 and type(source) is list and {*map(type, source)} <= {int}:
        return source
    values = runtime.integers(source, name, ndim)
    if isinstance(values, np.ndarray):
        return values.tolist()
    with ExecContext({name: values}) as ctx:
        return ctx.download(values, name).tolist()


def read(parents: Any, counts: list[int]) -> list[Tree]:
    """A tree for each row of `parents`, which must have those lengths. None stands for chains."""
    if parents is None:
        rows: list[Any] = [range(-1, count - 1) for count in counts]
    elif isinstance(parents, list | tuple):
        rows = [_on_host(row, "parents", 1) for row in parents]
    else:
        rows = _on_host(parents, "parents", 2)
    if [len(row) for row in rows] != counts:
        raise ValueError(f"parents: expected rows of lengths {counts}, got {[len(row) for row in rows]}")
    if max(counts, default=0) > LARGEST_TREE:
        raise ValueError(f"parents: expected at most {LARGEST_TREE} tokens in a tree, got {max(counts)}")
    trees = []
    for number, row in enumerate(rows):
        if isinstance(tree := _tree(tuple(row)), int):
            raise ValueError(f"parents: expected -1 or an earlier token at [{number}, {tree}], got {row[tree]}")
        trees.append(tree)
    return trees


def read_path(path: Any, count: int, tree: Tree | None) -> list[int]:
    """A path from a root down, without its padding, among the first `count` tokens of a tree or a chain."""
    kept: list[int] = list(_on_host(path, "path", 1))
    while kept and kept[-1] == -1:
        kept.pop()
    for above, index in zip([-1, *kept], kept, strict=False):
        if not 0 <= index < count:
            raise ValueError(f"path: expected indices of the {count} tokens of the last step, got {index}")
        if (tree.parents[index] if tree else index - 1) != above:
            raise ValueError(f"path: expected a root and then each token's child, got {kept}")
    return kept
