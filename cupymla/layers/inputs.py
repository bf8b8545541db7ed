"""The arrays of one call of a layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import runtime
from ..kvcache.steps import Step
from ..runtime import Array, ExecContext, Integers
from ..specs import checks
from ..specs.metadata import AttentionMetadata, read_prefix_groups
from ..specs.trees import LARGEST_TREE


class LayerOptions(NamedTuple):
    fp8_queries: bool = False
    batch_invariant: bool = False
    absorbs: bool = False
    """Whether even a prompt goes through `decode`, so that the host need not know the step's lengths."""


USUAL = LayerOptions()


class Inputs(NamedTuple):
    x: Array
    slots: Integers
    positions: Integers
    block_table: Integers
    seq_lens: Integers
    cu_q_lens: Integers
    tree_mask: Integers | None
    prefix_groups: Integers | None
    selection: Integers | None
    cos: Array | None
    sin: Array | None

    @staticmethod
    def sources(x: object, step: Step, selection: object, angles: Sequence[object]) -> tuple[Any, ...]:
        """The caller's arrays, in the order of the fields."""
        metadata = step.block_table, step.seq_lens, step.cu_q_lens, step.tree_mask
        return x, step.slots, step.positions, *metadata, step.prefix_groups, selection, *angles

    @classmethod
    def checked(cls, sources: Sequence[Any], hidden: int, rope: int, dtype: str) -> Inputs:
        given = cls(*sources)
        x, slots = checks.floats(given.x, "x", ("tokens", hidden), dtype), runtime.integers(given.slots, "slots")
        if (count := x.shape[0]) != slots.shape[0]:
            raise ValueError(f"x: expected the step's {slots.shape[0]} tokens, got {count}")
        positions = runtime.integers(given.positions, "positions")
        checks.shape(positions, "positions", slots.shape)
        selection = None if given.selection is None else runtime.integers(given.selection, "selection", 2)
        if selection is not None:
            checks.shape(selection, "selection", (count, selection.shape[1]))
        table, seq_lens, cu_q_lens, tree_mask = AttentionMetadata.read(*given.metadata)
        if cu_q_lens is None:
            raise TypeError("cu_q_lens: expected an array or list of integers, got NoneType")
        return cls(
            x,
            slots,
            positions,
            table,
            seq_lens,
            cu_q_lens,
            tree_mask,
            read_prefix_groups(given.prefix_groups, seq_lens.shape[0]),
            selection,
            None if given.cos is None else checks.floats(given.cos, "cos", (count, rope), dtype),
            None if given.sin is None else checks.floats(given.sin, "sin", (count, rope), dtype),
        )

    @property
    def metadata(self) -> AttentionMetadata:
        return AttentionMetadata(self.block_table, self.seq_lens, self.cu_q_lens, self.tree_mask)


class Lengths(NamedTuple):
    """On the host."""

    seq_lens: np.ndarray
    cu_q_lens: np.ndarray


def _few(totals: np.ndarray) -> bool:
    return bool(np.diff(totals).max(initial=0) <= LARGEST_TREE)


def plainly_few(tokens: int, step: Step) -> bool:
    """Whether it is known, without asking the device, that no sequence has more new tokens than `decode` is for."""
    if tokens <= LARGEST_TREE or step.tree_mask is not None:
        return True
    totals = step.host.cu_q_lens
    return isinstance(totals, np.ndarray) and totals.ndim == 1 and _few(totals)


def prompt_lengths(ctx: ExecContext, tokens: int, step: Step) -> Lengths | None:
    """The step's lengths if it has a prompt; None if all its sequences have few new tokens."""

    def fetched(name: str) -> np.ndarray:
        return ctx.download(runtime.integers(getattr(step.host, name), "step"), "step")

    if plainly_few(tokens, step) or _few(totals := fetched("cu_q_lens")):
        return None
    return Lengths(fetched("seq_lens"), totals)
