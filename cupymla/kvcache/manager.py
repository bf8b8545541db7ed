"""Hands out the pages of a set of caches to sequences."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import numpy as np

from .. import runtime
from ..runtime import ExecContext
from ..specs import checks, trees
from . import mirror, saved
from .allocator import PageAllocator
from .cache import PagedCache, group_of, memory_of, rings_of
from .prefixes import Match, PrefixIndex
from .saved import SequenceState
from .sequences import NO_STATE, LiveSequence
from .sharing import LARGE_FIXED_STEP
from .states import StatePlan, States
from .steps import FixedStep, Growth, ManagerIdentity, NewSteps, Stamp, Step

_Places = list[tuple[LiveSequence, int]]
"""Sequences, each with an index into its pages or a number of pages."""


class BlockManager:
    """One block table for the caches of all layers, which must agree in pages, page size and device.

    Pages are counted by reference: `fork` shares them, and a shared page is copied before it is written.
    A manager is not thread-safe.
    """

    def __init__(self, *caches: PagedCache) -> None:
        pools = [memory_of(cache) for cache in caches]
        if not pools:
            raise ValueError("caches: expected at least one PagedCache, got none")
        pools += [memory_of(each) for cache in caches for each in group_of(cache)[1:]]
        layouts = {(pool.num_pages, pool.page_tokens, runtime.place_name(pool.latent.device)) for pool in pools}
        if len(layouts) > 1:
            raise ValueError(f"caches: expected the same (num_pages, page_size, device) in all, got {sorted(layouts)}")
        rings = [ring for cache in caches for ring in rings_of(cache)]
        addresses = [pool.latent.ptr for pool in (*pools, *(ring.pool for ring in rings)) if pool.page_size]
        if len({*addresses}) < len(addresses):
            raise ValueError("caches: expected each cache once, got two over the same memory")
        for pool in pools:
            for part in pool.parts:
                checks.writable(part, "caches")
        self._pools, self._page_size = pools, pools[0].page_tokens
        self._identity = ManagerIdentity(pools[0].num_pages, frozenset())
        self._latest: Stamp | None = None
        """Of the step that holds until the next change."""
        self._sequences: dict[Hashable, LiveSequence] = {}
        self._allocator = PageAllocator(pools[0].num_pages)
        self._states = States(rings, PageAllocator()) if rings else None
        self._prefixes: PrefixIndex | None = None
        self._has_forked = False
        self._attach()

    def _attach(self) -> None:
        """Sets up all that depends on where the caches lie."""
        self._steps = NewSteps()
        self._fixed: WeakKeyDictionary[Step, FixedStep] = WeakKeyDictionary()
        self._identity.addresses = frozenset(pool.latent.ptr for pool in self._pools)
        for pool in self._pools:
            pool.manager = self._identity

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the sequences, and copies of the caches. Fixed steps stay with the original."""
        return {name: value for name, value in vars(self).items() if name not in ("_steps", "_fixed")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()

    def __copy__(self) -> NoReturn:
        raise TypeError("two managers cannot hand out the same pages: use copy.deepcopy((manager, caches))")

    @property
    def free_pages(self) -> int:
        return self._allocator.free_pages

    @property
    def free_states(self) -> int | None:
        """None unless a layer keeps a state for each sequence, as DeepSeek-V4's do."""
        return self._states.allocator.free_pages if self._states else None

    def __contains__(self, seq_id: Hashable) -> bool:
        return seq_id in self._sequences

    def length(self, seq_id: Hashable) -> int:
        return self._find(seq_id, "seq_id").length

    def pages_needed(self, new_tokens: Mapping[Any, int]) -> int:
        """The free pages that `advance(new_tokens)` would take, copies of shared pages included."""
        return self._needs(*self._requests(new_tokens))[0]

    def states_needed(self, new_tokens: Mapping[Any, int]) -> int:
        """Likewise, the free states."""
        plan = self._plan_states(*self._requests(new_tokens)[:2])
        return len(plan.fresh) + len(plan.moving) if plan else 0

    def fixed_step(
        self, batch: int, tokens: int, max_length: int, *, trees: bool = False, prefix_groups: bool | None = None
    ) -> Step:
        """A step whose arrays stay where they are, for a CUDA graph. `advance(..., into=step)` fills them.

        It has room for `batch` sequences of up to `max_length` tokens, with `tokens` new ones among them and at
        most 64 in each. The rest is padding, which is all that it holds at first: sequences of length 0, and tokens
        with slot -1 past the last total. With `trees` it always has a `tree_mask`, and takes chains too.

        With `prefix_groups` it always has those, so that a graph reads shared prefixes once. They cost every replay a
        little, so by default it has them if this manager has forked or published, or if it has room for 2**20 tokens.
        """
        sizes = {"batch": batch, "tokens": tokens, "max_length": max_length}
        batch, tokens, max_length = (checks.count(size, name, 1, checks.LONGEST) for name, size in sizes.items())
        if prefix_groups is None:
            may_share = self._has_forked or self._prefixes is not None or batch * max_length >= LARGE_FIXED_STEP
            prefix_groups = may_share and batch > 1 and not self._states
        with self._context("fixed_step") as ctx:
            kinds = {"trees": bool(trees), "states": bool(self._states), "groups": bool(prefix_groups)}
            fixed = FixedStep(ctx, batch, tokens, max_length, Stamp(self._identity, self._page_size), **kinds)
            step = fixed.new_step(ctx)
            ctx.synchronize()  # the graph may be captured and replayed on any stream
        self._fixed[step] = fixed
        return step

    def advance(self, new_tokens: Mapping[Any, int], *, parents: Any = None, into: Step | None = None) -> Step:
        """Make room for each sequence's new tokens, starting the sequences that are new.

        The step's rows follow the order of `new_tokens`. `parents` has a row for each, with the index of
        each new token's parent among them, or -1 for a root: a [B, n] array, or lists of any lengths.
        `into`, from `fixed_step`, is filled and returned in place of a new step.
        """
        sequences, counts, lengths = self._requests(new_tokens)
        fixed = None if into is None else self._find_fixed(into)
        if fixed:
            fixed.check(lengths, counts, parents is not None)
        shapes = trees.read(parents, counts) if parents is not None or (fixed and fixed.has_trees) else None
        needed, shared, published, growing = self._needs(sequences, counts, lengths)
        self._allocator.require(needed)
        if self._states and (plan := self._plan_states(sequences, counts)):
            if not all(tree.is_chain for tree in shapes or ()):
                raise ValueError("parents: expected chains, since these caches keep one state a sequence, got a tree")
            self._states.require(len(plan.fresh) + len(plan.moving))
        growth = Growth(sequences, lengths, counts, shapes, self._page_size)
        growth.has_copies = bool(self._prefixes and self._prefixes.has_copies)
        stamp = fixed.stamp if fixed else Stamp(self._identity, self._page_size)
        with self._context("advance") as ctx:
            self._changed()
            self._wait_for_caches(ctx)
            self._unshare(ctx, shared + self._worth_copying(published, needed) if published else shared)
            try:
                if self._states and plan:
                    growth.states = self._states.assign(ctx, plan, sequences, counts)
                for sequence, pages in growing:
                    sequence.pages.extend(self._allocator.take(pages))
                if fixed:
                    fixed.refill(ctx, growth)
                step = into or self._steps.make(ctx, growth, stamp)
            except BaseException:  # such as a device that is out of memory
                for sequence, _ in reversed(growing):
                    self._release(sequence, sequence.length)
                raise
        stamp.stale, self._latest = False, stamp if sequences else None  # a step of no sequence never goes stale
        self._sequences.update(zip(new_tokens, sequences, strict=True))
        for sequence, length, count, tree in zip(sequences, lengths, counts, shapes or repeat(None), strict=False):
            sequence.length, sequence.new, sequence.tree = length, count, tree
        if self._states:
            for sequence in sequences:
                sequence.earliest = max(sequence.earliest, sequence.length - self._states.rollback)
        return step

    def fork(self, parent: Hashable, child: Hashable) -> None:
        """Start `child` with all of `parent`'s tokens. No page is taken until one of them writes."""
        source = self._find(parent, "parent")
        self._check_unused(child, "child")
        self._start(child, replace(source, pages=source.pages[:], shown={}, published=0))
        self._has_forked = True

    def truncate(self, seq_id: Hashable, length: int) -> None:
        """Keep only the first `length` tokens."""
        sequence, length = self._find(seq_id, "seq_id"), checks.count(length, "length")
        if length > sequence.length:
            raise ValueError(f"length: expected at most {sequence.length}, the length of {seq_id!r}, got {length}")
        if self._states:
            self._states.check_truncate(sequence, length)
        if length < sequence.length:
            self._changed()
        self._release(sequence, length)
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
        kept = trees.read_path(path, sequence.new, sequence.tree)
        base, size = sequence.length - sequence.new, self._page_size
        if moves := [(base + index, base + place) for place, index in enumerate(kept) if index != place]:
            shared, published = self._shared((sequence, index) for index in sorted({to // size for _, to in moves}))
            self._allocator.require(len(shared))
            with self._context("keep") as ctx:
                self._changed()
                self._wait_for_caches(ctx)
                self._identity.moved_rows = True
                self._unshare(ctx, shared + self._worth_copying(published, len(shared)))
                slots = [[sequence.pages[token // size] * size + token % size for token in move] for move in moves]
                mirror.move_rows(ctx, self._pools, slots)
        self.truncate(seq_id, base + len(kept))
        sequence.new = 0

    def publish(self, seq_id: Hashable, tokens: Any, *, salt: Hashable = None) -> None:
        """Offer the sequence's full pages for `match`. `tokens` are its ids from the start, as far as they are offered.

        Call it once all layers have run on those tokens. The pages stay when the sequence is freed, until they are
        needed. Only a `match` with an equal `salt` finds them.
        """
        sequence, ids = self._find(seq_id, "seq_id"), _token_ids(tokens, salt)
        if not self._prefixes:
            states = self._states.allocator if self._states else None
            self._prefixes = PrefixIndex(self._page_size, self._allocator, states)
        self._prefixes.publish(ids[: sequence.settled], salt, sequence)

    def match(self, seq_id: Hashable, tokens: Any, *, salt: Hashable = None) -> int:
        """Start a sequence on the longest published prefix of `tokens`, and return its length, which may be 0.

        The last token is always left to compute, since its logits are needed.
        """
        self._check_unused(seq_id, "seq_id")
        ids = _token_ids(tokens, salt)
        length, pages, state, earliest = self._prefixes.match(ids[:-1], salt) if self._prefixes else Match(0, [])
        self._start(seq_id, LiveSequence(array("i", pages), length=length, state=state, earliest=earliest))
        return length

    def export(self, seq_id: Hashable) -> SequenceState:
        """A copy on the host of all that the caches hold of the sequence, which stays as it is."""
        sequence = self._find(seq_id, "seq_id")
        if sequence.settled < sequence.length:
            raise ValueError(f"seq_id: expected a sequence without an open tree, got {seq_id!r}: call keep first")
        with self._context("export") as ctx:
            self._wait_for_caches(ctx)
            return saved.export(ctx, self._pools, self._states.rings if self._states else (), sequence)

    def restore(self, seq_id: Hashable, state: SequenceState) -> None:
        """Start a sequence on the rows of an `export`, from caches like these in all but page size and device."""
        self._check_unused(seq_id, "seq_id")
        rings = self._states.rings if self._states else ()
        length, earliest = saved.check(state, self._pools, rings)
        self._allocator.require(pages := -(-length // self._page_size))
        if self._states and length:
            self._states.require(1)
        with self._context("restore") as ctx:
            self._changed()
            self._wait_for_caches(ctx)
            sequence = LiveSequence(array("i", self._allocator.take(pages)), length=length)
            if self._states and length:
                (sequence.state,) = self._states.allocator.take(1)
                sequence.earliest = max(earliest, length - self._states.rollback)
            try:
                self._identity.moved_rows = True
                saved.restore(ctx, self._pools, rings, sequence, state)
            except BaseException:
                self._release(sequence, 0)
                raise
        self._sequences[seq_id] = sequence

    def _check_unused(self, seq_id: Hashable, name: str) -> None:
        if seq_id in self._sequences:
            raise ValueError(f"{name}: expected an id that is not in use, got {seq_id!r}")

    def _start(self, seq_id: Hashable, sequence: LiveSequence) -> None:
        """On pages and a state that exist."""
        self._changed()
        self._sequences[seq_id] = sequence
        self._allocator.share(sequence.pages)
        if self._states and sequence.state != NO_STATE:
            self._states.allocator.share([sequence.state])

    def _changed(self) -> None:
        if self._latest:
            self._latest.stale, self._latest = True, None

    def _wait_for_caches(self, ctx: ExecContext) -> None:
        """Pages, the table and the last step's arrays are about to be reused, and any stream may be reading them."""
        stream = ctx.stream
        for pool in self._pools:
            pool.manager = self._identity
            if lease := pool.latent.lease:
                lease.wait(stream)

    def _context(self, call: str) -> ExecContext:
        ctx = ExecContext({"cache": self._pools[0].latent}, shared=True)
        if ctx.capturing:
            raise RuntimeError(f"{call} cannot be captured in a graph: call it before, and capture a fixed_step")
        return ctx

    def _find(self, seq_id: Hashable, name: str) -> LiveSequence:
        if seq_id not in self._sequences:
            raise ValueError(f"{name}: expected the id of a live sequence, got {seq_id!r}")
        return self._sequences[seq_id]

    def _find_fixed(self, step: object) -> FixedStep:
        if not isinstance(step, Step):
            raise TypeError(f"into: expected a Step from fixed_step, got {type(step).__name__}")
        if (fixed := self._fixed.get(step)) is None:
            raise ValueError("into: expected a Step from this manager's fixed_step, got another")
        return fixed

    def _requests(self, new_tokens: Mapping[Any, int]) -> tuple[list[LiveSequence], list[int], list[int]]:
        """The sequences, their new tokens, and their lengths with those."""
        if not isinstance(new_tokens, Mapping):
            raise TypeError(f"new_tokens: expected a dict of sequence id to count, got {type(new_tokens).__name__}")
        counts = [
            count if type(count) is int and count >= 0 else checks.count(count, f"new_tokens[{seq_id!r}]")
            for seq_id, count in new_tokens.items()
        ]
        sequences = [sequence or LiveSequence() for sequence in map(self._sequences.get, new_tokens)]
        lengths = [sequence.length + count for sequence, count in zip(sequences, counts, strict=True)]
        if (most := max(sum(counts), max(lengths, default=0))) > checks.LONGEST:
            raise ValueError(f"new_tokens: expected at most 2**30 tokens in a step and in a sequence, got {most}")
        return sequences, counts, lengths

    def _plan_states(self, sequences: list[LiveSequence], counts: list[int]) -> StatePlan | None:
        return self._states.plan(sequences, counts) if self._states else None

    def _needs(
        self, sequences: list[LiveSequence], counts: list[int], lengths: list[int]
    ) -> tuple[int, _Places, _Places, _Places]:
        """The free pages that a step takes; the pages that it writes to, as from `_shared`; and those that it adds."""
        size, users, offered = self._page_size, self._allocator.references, self._allocator.published
        written, growing = [], []
        for sequence, count, length in zip(sequences, counts, lengths, strict=True):
            pages = sequence.pages
            if length > len(pages) * size:
                growing.append((sequence, -(-length // size) - len(pages)))
            if count and sequence.length % size and (users[pages[-1]] > 1 or pages[-1] in offered):
                written.append((sequence, len(pages) - 1))
        shared, published = self._shared(written)
        return len(shared) + sum([pages for _, pages in growing]), shared, published, growing

    def _shared(self, written: Iterable[tuple[LiveSequence, int]]) -> tuple[_Places, _Places]:
        """Of the pages that are about to be written: those that must be copied first, and the other published ones.

        The last user of a page keeps it.
        """
        left: dict[int, int] = {}
        shared, published = [], []
        for sequence, index in written:
            page = sequence.pages[index]
            left[page] = left.get(page, self._allocator.references[page]) - 1
            if left[page]:
                shared.append((sequence, index))
            elif page in self._allocator.published:
                published.append((sequence, index))
        return shared, published

    def _worth_copying(self, published: _Places, reserved: int) -> _Places:
        return published[: self._allocator.spare_copies([each.pages[index] for each, index in published], reserved)]

    def _release(self, sequence: LiveSequence, length: int) -> None:
        """Take away the pages that `length` tokens do not need."""
        dropped = sequence.cut(-(-length // self._page_size))
        self._allocator.release(reversed(dropped))
        if self._prefixes:
            self._prefixes.released(dropped)
        if self._states and not length:
            self._states.release(sequence)

    def _unshare(self, ctx: ExecContext, shared: _Places) -> None:
        """Give the sequences pages of their own there. The copies come first, in case they fail."""
        if shared:
            self._identity.moved_rows = True
            sources = [sequence.pages[index] for sequence, index in shared]
            mirror.copy_pages(ctx, self._pools, list(zip(sources, self._allocator.peek(len(shared)), strict=True)))
            for (sequence, index), source, page in zip(shared, sources, self._allocator.take(len(shared)), strict=True):
                self._allocator.release([source])
                sequence.replace(index, page)


def _token_ids(tokens: Any, salt: object) -> np.ndarray:
    if not isinstance(salt, Hashable):
        raise TypeError(f"salt: expected a hashable value, such as a string, got {type(salt).__name__}")
    ids = runtime.integers(tokens, "tokens")
    if not isinstance(ids, np.ndarray):
        with ExecContext({"tokens": ids}) as ctx:
            ids = ctx.download(ids, "tokens")
    return ids.astype(np.int64, copy=False)


@dataclass(eq=False)
class Ledger:
    """A manager's sequences and pages without its caches, for an owner that moves the caches' memory."""

    allocator: PageAllocator = field(default_factory=PageAllocator)
    states: PageAllocator = field(default_factory=PageAllocator)
    sequences: dict[Hashable, LiveSequence] = field(default_factory=dict)

    def manager(self, *caches: PagedCache) -> BlockManager:
        """One that carries on with these caches, which hold the earlier ones' pages and may have more."""
        manager = BlockManager(*caches)
        self.allocator.grow(caches[0].num_pages)
        manager._allocator, manager._sequences = self.allocator, self.sequences
        manager._states = manager._states and States(manager._states.rings, self.states)
        return manager
