"""What the operations need to know about one step, in new arrays or in fixed ones that a graph can read."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from ..runtime import ExecContext
from ..specs.pool import Pool
from ..specs.trees import LARGEST_TREE, Tree
from . import sharing
from .mirror import PageList, Table, Vectors

_NOTHING = np.zeros(0, np.int32)


@dataclass(eq=False)
class ManagerIdentity:
    """What a manager's steps and caches know of it. It keeps neither the manager nor any memory alive."""

    num_pages: int
    addresses: frozenset[int]
    """Of its caches."""
    moved_rows: bool = False
    """Whether it has ever copied rows, which it does in its own caches only."""


@dataclass(eq=False)
class Stamp:
    """Where a step comes from, and whether it still holds. The manager marks it stale when it next changes."""

    manager: ManagerIdentity
    page_size: int
    stale: bool = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Stamp:
        """A copy of a step ages with the original, unless the manager was copied too."""
        return replace(self, manager=memo[id(self.manager)]) if id(self.manager) in memo else self

    def check(self, pool: Pool) -> None:
        """Refuses a cache for which the step's slots and table would be wrong."""
        if self.stale:
            raise ValueError(
                "step: expected the manager's latest, got one from before an advance, fork, truncate, free or keep"
            )
        if pool.page_tokens != self.page_size:
            raise ValueError(f"step: expected one for pages of {pool.page_tokens} rows, got one for {self.page_size}")
        if pool.manager is self.manager:
            return
        # A cache that no manager was given can follow this one's steps, until it misses a copy of rows.
        if pool.manager is not None or pool.num_pages < self.manager.num_pages:
            raise ValueError("step: expected one from this cache's BlockManager, got one from another")
        if self.manager.moved_rows and pool.latent.ptr not in self.manager.addresses:
            raise ValueError("cache: expected one that the step's BlockManager was given, since that has copied rows")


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
    shared_prefix: int = 0
    """For `decode`: the leading tokens, in whole pages and older than every new one, that all sequences hold on
    the same pages. It is 0 for fewer than two sequences, and in a fixed step, since a graph would freeze it."""
    _stamp: Stamp | None = field(default=None, repr=False)
    """None in a step that was made by hand."""
    states: Any = None
    """int32 [2 B], for layers that keep a state; otherwise None. For each sequence, the state in which they find its
    earlier tokens, and the one in which they leave the new ones."""
    prefix_groups: Any = None
    """For `decode`, where groups of sequences share enough leading pages; otherwise None. int32 [2 B]: for each
    sequence, the first of its group or -1, and the tokens that the group shares."""

    @property
    def host(self) -> Step:
        """The same step in NumPy arrays."""
        return self._host or self


class _HostStep(Step):
    """The `host` of a mirrored step. Its table is put in order only if someone reads it."""

    _table: Any
    """The array, or a function that gives it."""

    @property
    def block_table(self) -> Any:
        return self._table() if callable(self._table) else self._table

    @block_table.setter
    def block_table(self, table: Any) -> None:
        vars(self)["_table"] = table

    def __reduce__(self) -> tuple[Any, ...]:
        return Step, tuple(getattr(self, each.name) for each in fields(self))


@dataclass(slots=True)
class Growth:
    """Sequences that have the pages for their new tokens."""

    lists: Sequence[PageList]
    lengths: list[int]
    """The new tokens included."""
    counts: list[int]
    trees: list[Tree] | None
    page_size: int
    states: list[int] | None = None
    has_copies: bool = False
    """As in `PrefixIndex`."""

    def vectors(self, table: Table) -> dict[str, np.ndarray]:
        """The arrays of a Step but its table and its groups, without those that are None."""
        seq_lens, counts = np.array(self.lengths, np.int32), np.array(self.counts, np.int32)
        cu_q_lens = np.zeros(len(counts) + 1, np.int32)
        counts.cumsum(out=cu_q_lens[1:])
        rows = np.arange(len(counts)).repeat(counts)
        tokens = np.arange(len(rows), dtype=np.int64) + (seq_lens - cu_q_lens[1:])[rows]
        columns, slots = np.divmod(tokens, self.page_size)
        slots += table.pages_at(rows, columns) * np.int64(self.page_size)
        found = {"seq_lens": seq_lens, "cu_q_lens": cu_q_lens, "slots": slots, "positions": tokens}
        if self.trees is not None:
            depths = np.concatenate([np.zeros(0, np.int64), *(tree.depths for tree in self.trees)])
            found["positions"] = (seq_lens - counts)[rows] + depths
            found["tree_mask"] = np.concatenate([np.zeros(0, np.uint64), *(tree.masks for tree in self.trees)])
        if self.states is not None:
            found["states"] = np.array(self.states, np.int32)
        return found

    def sharing(self) -> sharing.Sharing:
        return sharing.find(self.lists, self.lengths, self.counts, self.page_size, self.has_copies)


def _new_step(
    table: Table, shape: tuple[int, int], vectors: Mapping[str, Any], mirrored: Sequence[Any], prefix: int, stamp: Stamp
) -> Step:
    """`mirrored` is the table and the vectors in the caches' kind of array, or nothing if that is NumPy."""
    others: dict[str, Any] = {"tree_mask": None, "shared_prefix": prefix, "_stamp": stamp}
    if not mirrored:
        return Step(table.on_host(shape), **{**others, **vectors})
    host = _HostStep(functools.partial(table.on_host, shape), **{**others, **vectors})
    return Step(mirrored[0], _host=host, **{**others, **dict(zip(vectors, mirrored[1:], strict=True))})


def check_step(step: object, pool: Pool) -> Step:
    """The argument `step` of a call on this cache."""
    if not isinstance(step, Step):
        raise TypeError(f"step: expected the Step from BlockManager.advance, got {type(step).__name__}")
    if step._stamp is not None:
        step._stamp.check(pool)
    return step


def check_stateful_step(step: object, pool: Pool) -> Step:
    """Likewise for a cache with rings, whose states only its own manager hands out."""
    checked = check_step(step, pool)
    if checked.states is None or (checked._stamp and pool.latent.ptr not in checked._stamp.manager.addresses):
        raise ValueError("step: expected one from a BlockManager that was given this cache, got another")
    return checked


class NewSteps:
    """Makes each step in new arrays of its own size, but for the table, which grows as needed."""

    def __init__(self) -> None:
        self._table = Table(0, 0)
        self._last: Step | None = None

    def make(self, ctx: ExecContext, growth: Growth, stamp: Stamp) -> Step:
        shape = len(growth.lists), max(-(-max(growth.lengths, default=0) // growth.page_size), 1)
        table = self._table.with_room(*shape)
        table.lay_out(growth.lists)
        vectors, (shared_prefix, groups) = growth.vectors(table), growth.sharing()
        if groups is not None:
            vectors["prefix_groups"] = groups
        step = _new_step(table, shape, vectors, table.publish(ctx, shape, [*vectors.values()]), shared_prefix, stamp)
        # Work on another library's stream may read a step until the next one orders the streams.
        self._table, self._last = table, step
        return step


class FixedStep:
    """Fills the same padded arrays at every step."""

    def __init__(
        self, ctx: ExecContext, batch: int, tokens: int, max_length: int, stamp: Stamp, *, trees: bool, states: bool,
        groups: bool,
    ) -> None:  # fmt: skip
        self.stamp, page_size = stamp, stamp.page_size
        self._limits, self.has_trees = (batch, tokens, LARGEST_TREE, max_length), trees
        layout = {"seq_lens": (batch, "int32"), "cu_q_lens": (batch + 1, "int32")}
        layout |= {"slots": (tokens, "int64"), "positions": (tokens, "int64")}
        layout |= {"tree_mask": (tokens, "uint64")} if trees else {}
        layout |= {name: (2 * batch, "int32") for name, has in (("states", states), ("prefix_groups", groups)) if has}
        self._table, self._vectors = Table(batch, -(-max_length // page_size)), Vectors(ctx, [*layout.values()])
        self._names = [*layout]
        self._fill(ctx, Growth([], [], [], None, page_size))

    def new_step(self, ctx: ExecContext) -> Step:
        """A Step over these arrays."""
        shape = self._table.shape
        mirrored = self._table.publish(ctx, shape, [])
        mirrored += self._vectors.mirrored(ctx) if mirrored else []
        vectors = dict(zip(self._names, self._vectors.on_host(), strict=True))
        return _new_step(self._table, shape, vectors, mirrored, 0, self.stamp)

    def check(self, lengths: list[int], counts: list[int], has_trees: bool) -> None:
        if has_trees and not self.has_trees:
            raise ValueError("parents: expected None, since the fixed step was made without trees=True, got trees")
        sizes = len(counts), sum(counts), max(counts, default=0), max(lengths, default=0)
        names = "sequences", "new tokens", "new tokens a sequence", "tokens a sequence"
        for size, limit, name in zip(sizes, self._limits, names, strict=True):
            if size > limit:
                raise ValueError(f"new_tokens: expected at most {limit} {name} for the fixed step, got {size}")

    def refill(self, ctx: ExecContext, growth: Growth) -> None:
        self._fill(ctx, growth)
        self._table.send_edits(ctx)

    def _fill(self, ctx: ExecContext, growth: Growth) -> None:
        self._table.lay_out(growth.lists)
        vectors = growth.vectors(self._table)
        if "prefix_groups" in self._names and (groups := growth.sharing().groups) is not None:
            vectors["prefix_groups"] = groups
        paddings = {"cu_q_lens": vectors["cu_q_lens"][-1], "slots": -1, "prefix_groups": -1}
        values = [vectors.get(name, _NOTHING) for name in self._names]
        self._vectors.fill(ctx, values, [paddings.get(name, 0) for name in self._names])
