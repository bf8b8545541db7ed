"""What the steps of a layer that keeps a state are given: its sequences, its compressors' settings, its lists."""

from __future__ import annotations

from typing import NamedTuple

from ..runtime import Array, Integers
from .pool import Pool
from .projections import Rotary


class Sequences(NamedTuple):
    """As in a `Step`."""

    block_table: Integers
    seq_lens: Integers
    cu_q_lens: Integers
    states: Integers


class Pooling(NamedTuple):
    """How a group of tokens becomes a row: by a softmax over them for each column."""

    bias: Array
    """Dense [tokens of a group, columns], added to the logits."""
    overlaps: bool
    """Whether a token has twice a row's columns, of which the first half goes into the next group's row."""
    gamma: Array
    """Of the row's RMSNorm."""
    eps: float
    rotary: Rotary
    """The row's last columns are rotated, in adjacent pairs, by the position of its group's first token."""

    @property
    def ratio(self) -> int:
        return self.bias.shape[0]

    @property
    def width(self) -> int:
        """Of a row."""
        return self.bias.shape[1] // (1 + self.overlaps)

    @property
    def reach(self) -> int:
        return (1 + self.overlaps) * self.ratio - 1


class WindowInputs(NamedTuple):
    rows: Array
    """[T, width], before their norm and RoPE."""
    c: Array
    """[T, rank], the compressed queries, which are normalised in place."""
    gamma_row: Array
    gamma_c: Array
    eps: float
    rotary: Rotary
    positions: Integers


class Window(NamedTuple):
    ring: Pool
    reach: int
    scratch: Pool | None
    """If the new rows may not fit the ring: room for each sequence's `reach` cached rows, and then its new ones."""
    slots: Array
    """int32 [T, reach + 1], to be filled: in the scratch pool if there is one, and otherwise in the ring."""


class AllPooled(NamedTuple):
    """To be filled with all the compressed rows that each token sees."""

    pool: Pool
    slots: Array
    """int32 [T, as many as a sequence can have]"""
    lens: Array
