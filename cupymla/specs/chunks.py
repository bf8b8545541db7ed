"""How prefill divides its work, on the host: sequences into runs of one form, cached tokens into rounds."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

KEEP, MERGE, TAKE = 0, 1, 2
"""The ops of merge_states."""


def totals_of(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


def attended(cached: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The cached lengths, where a sequence with no new token counts as having no cached one either."""
    return np.where(new > 0, cached, 0)


class Round(NamedTuple):
    """A part of each of a span of sequences, to be attended and merged."""

    sequences: slice
    counts: np.ndarray
    offsets: np.ndarray
    ops: np.ndarray


def _round(sequences: slice, counts: np.ndarray, offsets: np.ndarray) -> Round:
    return Round(sequences, counts, offsets, np.where(counts == 0, KEEP, np.where(offsets == 0, TAKE, MERGE)))


def rounds(cached: np.ndarray, new: np.ndarray, budget: int) -> Iterator[Round]:
    """Rounds of `budget` cached tokens in sequence order, and then one of the new tokens."""
    cached = attended(cached, new)
    totals = totals_of(cached)
    for start in range(0, totals[-1], budget):
        end = min(start + budget, totals[-1])
        first, last = np.searchsorted(totals, [start, end - 1], side="right") - 1
        edges = np.clip(totals[first : last + 2], start, end)
        yield _round(slice(first, last + 1), np.diff(edges), edges[:-1] - totals[first : last + 1])
    yield _round(slice(0, len(new)), new, cached)


class Rates(NamedTuple):
    """What the steps of prefill cost on the host or on a GPU. Only their ratios matter."""

    gemm: float
    """FLOP a microsecond: of a plain GEMM,"""
    attention: float
    """of `attention`,"""
    decode: float
    """and of `decode`; 0 if it does not take this cache."""
    round_us: float
    """The fixed cost of a round, or of a run in the absorbed form."""
    query_tile: int = 1
    """`attention` takes as long for fewer queries of one sequence as for this many,"""
    workers: int = 1
    """and for fewer such tiles, over all heads, as for this many."""


class Geometry(NamedTuple):
    heads: int
    nope: int
    rope: int
    value: int
    latent: int

    def microseconds(self, cached: np.ndarray, new: np.ndarray, budget: int, rates: Rates) -> np.ndarray:
        """[2, B]: what each sequence would cost in the expanded form, and in the absorbed one."""
        cached, new = attended(cached, new).astype(np.float64), new.astype(np.float64)
        keys, tiles = cached + new / 2, self.heads * np.ceil(new / rates.query_tile)
        share = np.minimum(keys / max(min(budget, keys.sum()), 1), 1)  # of a round, which may leave workers idle
        tiles = np.maximum(tiles, rates.workers * share)
        token_us = 2 * self.heads * self.latent * (self.nope + self.value) / rates.gemm
        attention_us = 2 * (self.nope + self.rope + self.value) * tiles * rates.query_tile * keys / rates.attention
        decode_us = 2 * (2 * self.latent + self.rope) * self.heads * new * keys / rates.decode
        expanded = (cached + new) * token_us + attention_us + cached / budget * rates.round_us
        return np.stack([expanded, new * token_us + decode_us])


@dataclass
class Run:
    """Neighbouring sequences that take the same form."""

    absorbed: bool
    sequences: slice
    tokens: slice
    cached: np.ndarray
    new: np.ndarray

    def rounds(self, budget: int) -> list[Round]:
        """For the expanded form. The last is causal, and holds whole sequences if they all fit the budget."""
        whole = attended(self.cached, self.new) + self.new
        if whole.sum() <= budget:
            return [_round(slice(0, len(whole)), whole, np.zeros_like(whole))]
        return list(rounds(self.cached, self.new, budget))


def _cheapest_forms(costs: np.ndarray, change_us: float) -> np.ndarray:
    """Whether each sequence is absorbed, so that the total is least, counting each change of form (Viterbi)."""
    leads, lead = [], 0.0  # how much cheaper it is to end absorbed than to end expanded
    for saving in (costs[0] - costs[1]).tolist():
        lead = min(max(lead, -change_us), change_us) + saving
        leads.append(lead)
    forms = [lead > 0]
    for lead in reversed(leads[:-1]):
        forms.append(forms[-1] if abs(lead) <= change_us else lead > 0)
    return np.array(forms[::-1])


def runs(
    cached: np.ndarray, new: np.ndarray, geometry: Geometry, budget: int, rates: Rates, form: str | None
) -> list[Run]:
    if not new.any():
        return []
    if form is None and rates.decode:
        absorbed = _cheapest_forms(geometry.microseconds(cached, new, budget, rates), rates.round_us)
    else:
        absorbed = np.full(len(new), form == "absorbed")
    edges, totals = [0, *(np.flatnonzero(np.diff(absorbed)) + 1).tolist(), len(new)], totals_of(new).tolist()
    return [
        Run(
            bool(absorbed[first]),
            slice(first, end),
            slice(totals[first], totals[end]),
            cached[first:end],
            new[first:end],
        )
        for first, end in itertools.pairwise(edges)
        if totals[end] > totals[first]
    ]
