"""What some layers keep of only a sequence's latest tokens: the rows of a window, and the tokens of an open group.

Each such cache is a ring for each sequence, in which token t has row t % length. A sequence's rings in all layers
have one number, and are together its state. States are counted by reference like pages, and copied before a write.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..runtime import ExecContext
from ..specs.pool import Pool
from .allocator import OutOfPages, PageAllocator
from .mirror import copy_pages
from .sequences import NO_STATE, LiveSequence


class Ring(NamedTuple):
    pool: Pool
    """A page for each state."""
    reach: int
    """How many tokens before a new one a layer may read."""
    rollback: int
    """By how many tokens a sequence can be shortened. The ring has room for so many beyond `reach`, or for one."""


class StatePlan(NamedTuple):
    fresh: list[LiveSequence]
    """They start with this step."""
    moving: list[LiveSequence]
    """They go on in a copy of their state."""
    published: list[LiveSequence]
    """Likewise, if there is room for a copy."""


class States:
    def __init__(self, rings: Sequence[Ring], allocator: PageAllocator) -> None:
        if len(sizes := sorted({ring.pool.num_pages for ring in rings})) > 1:
            raise ValueError(f"caches: expected the same num_states in all, got {sizes}")
        self.rings, self.allocator, self.rollback = rings, allocator, min(ring.rollback for ring in rings)
        allocator.grow(sizes[0])

    def overwrites(self, count: int) -> bool:
        """Whether so many new tokens would take rows that the step itself reads. It then reads them from the old state.

        So a layer may also run twice on one step, as it does when a graph is warmed up.
        """
        return count > max(self.rollback, 1)

    def plan(self, sequences: Sequence[LiveSequence], counts: Sequence[int]) -> StatePlan:
        plan, users = StatePlan([], [], []), self.allocator.references
        read = {each.state for each, count in zip(sequences, counts, strict=True) if self.overwrites(count)}
        gone: Counter[int] = Counter()
        for each, count in zip(sequences, counts, strict=True):
            if not count:
                continue
            gone[each.state] += 1
            if each.state == NO_STATE:
                plan.fresh.append(each)
            elif each.state in read or gone[each.state] < users[each.state]:  # the last user keeps it
                plan.moving.append(each)
            elif each.state in self.allocator.published:
                plan.published.append(each)
        return plan

    def require(self, count: int) -> None:
        if count > self.allocator.free_pages:
            raise OutOfPages(
                f"{count} states are needed, and {self.allocator.free_pages} of {self.allocator.num_pages} are free. "
                "Each sequence has one, and a second while it continues a prompt: give new_cache a larger num_states"
            )

    def assign(
        self, ctx: ExecContext, plan: StatePlan, sequences: Sequence[LiveSequence], counts: Sequence[int]
    ) -> list[int]:
        """Gives the sequences the states that they will write, and returns `Step.states`.

        A state that is only read is free from here on. Nothing takes it before the step is out of date.
        """
        allocator, before = self.allocator, [each.state for each in sequences]
        spare = allocator.spare_copies([each.state for each in plan.published], len(plan.fresh) + len(plan.moving))
        moving = plan.moving + plan.published[:spare]
        sources, targets = [each.state for each in moving], allocator.peek(len(moving) + len(plan.fresh))
        if moving:
            copy_pages(ctx, [ring.pool for ring in self.rings], list(zip(sources, targets, strict=False)))
        for each, state in zip(moving + plan.fresh, allocator.take(len(targets)), strict=True):
            each.state = state
        allocator.release(sources)
        return [
            state
            for each, old, count in zip(sequences, before, counts, strict=True)
            for state in (old if old != NO_STATE and self.overwrites(count) else each.state, each.state)
        ]

    def check_truncate(self, sequence: LiveSequence, length: int) -> None:
        if 0 < length < sequence.earliest:
            raise ValueError(
                f"length: expected 0 or at least {sequence.earliest}, since the caches keep what is needed to go back "
                f"by {self.rollback} tokens from a sequence's greatest length, got {length}. "
                "Give new_cache a larger rollback"
            )

    def release(self, sequence: LiveSequence) -> None:
        if sequence.state != NO_STATE:
            self.allocator.release([sequence.state])
        sequence.state, sequence.earliest = NO_STATE, 0
