"""The cases of a whole attention layer of DeepSeek-V4-Flash, on fp8 weights and in its own cache formats."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

import cupymla
from cupymla.kvcache.cache import cache_of, group_of, rings_of
from cupymla.specs.projections import EXACT_TOKENS

from . import timing
from .selection import Positions
from .sparse import V4_ROW_BYTES
from .v4_model import Model, config_of

CASES = tuple(f"{ratio},{step},32768" for ratio in (0, 4, 128) for step in ("8,1", "128,1", "1,4096"))
"""Compress ratio, batch, new tokens, length."""
MILLION_CASES = tuple(f"{ratio},1,{new},1048576" for ratio in (4, 128) for new in (1, 4096))
"""The work of ratio 0 does not grow with the length."""
PAGE_TOKENS, KEY_BYTES = 256, 132
EXACT_ERROR, ROUNDED_ERROR, ROW_ERROR, MISSED_KEYS = 0.03, 0.13, 0.05, 0.2
"""Limits. A rounding to fp8 costs about 3%: a cached row has had one, and the output of rounded tokens up to six."""


class Outcome(NamedTuple):
    out: torch.Tensor
    chosen: torch.Tensor | Positions | None
    """By the indexer."""
    caches: Sequence[cupymla.PagedCache]
    """Each compressor's, after the step."""


class Deviation(NamedTuple):
    what: str
    size: float
    limit: float


def _error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.float() - want).norm() / want.norm())


class V4Layer:
    """A step from the positions to the output projection, after a history of random rows.

    Each sequence is a token shorter than the next, so that only a share of them close a group, as in serving.
    """

    def __init__(self, case: str, device: str = "cuda", **changes: int) -> None:
        """`changes` are to Flash's config."""
        self.ratio, self.batch, self.new, self.length = map(int, case.split(","))
        config, self.device, pages = config_of(self.ratio, changes), device, -(-self.length // PAGE_TOKENS)
        self.sizes = sizes = config.compressed
        self.seq_lens = (self.length - self.arange(self.batch).flip(0)).int()
        self.positions = self.seq_lens[:, None] - self.new + self.arange(self.new)
        """[batch, new tokens]"""
        self.cu_q_lens = (self.new * self.arange(self.batch + 1)).int()
        self.table = torch.randperm(self.batch * pages, dtype=torch.int32, device=device).view(self.batch, -1)
        self.x = torch.randn(self.batch * self.new, sizes.hidden_size, device=device, dtype=torch.bfloat16)
        self.visible = (self.positions + 1) // self.ratio if self.ratio else torch.zeros_like(self.positions)
        """How many compressed rows each token may see."""

        picked = self.visible.clamp(max=sizes.index_topk) if sizes.index_topk else self.visible
        attended = picked + (self.positions + 1).clamp(max=sizes.sliding_window)
        sink = math.log(attended.max())  # as heavy as all the rows, so that the check sees the sinks
        model = Model(config, sink, device)
        self._count_work(model, attended)
        count = timing.copies(self.bytes) if self.new == 1 and device == "cuda" else 1
        self.copies = [model, *(Model(config, sink, device) for _ in range(count - 1))]

        self.window = self._rows(self.batch, sizes.sliding_window - 1, sizes.head_dim)
        self.open_groups = [
            torch.randn(self.batch, each.reach, len(each.matrix), device=device) for each in model.compressors
        ]
        """Like the window, of the tokens just before the new ones: their values and logits for each compressor."""
        self.stored = [
            self._rows(self.table.numel() * PAGE_TOKENS // self.ratio, width) for width in sizes.compressors.values()
        ]
        """Each compressor's rows, by slot."""

    def _count_work(self, model: Model, attended: torch.Tensor) -> None:
        sizes, keys = self.sizes, self.visible * bool(self.sizes.index_topk)
        rows = min(
            int(attended.sum()), int(self.visible[:, -1].sum()) + self.batch * sizes.sliding_window + len(self.x)
        )
        cached = rows * V4_ROW_BYTES + int(keys[:, -1].sum()) * KEY_BYTES
        self.bytes = model.fp8_elements + model.pooled.nbytes + cached + 2 * self.x.nbytes
        in_fp8 = len(self.x) * model.fp8_elements + int(keys.sum()) * sizes.index_n_heads * sizes.index_head_dim
        attention = 2 * int(attended.sum()) * sizes.num_attention_heads * sizes.head_dim
        self.flop = in_fp8 + 2 * (len(self.x) * model.pooled.numel() + attention)  # fp8 has twice the rate

    def arange(self, *bounds: int) -> torch.Tensor:
        return torch.arange(*bounds, device=self.device)

    def _rows(self, *shape: int) -> torch.Tensor:
        """Random ones that fp8 can hold."""
        return torch.randn(shape, device=self.device, dtype=torch.bfloat16).to(torch.float8_e4m3fn).bfloat16()

    def earlier(self, count: int) -> torch.Tensor:
        """The positions [batch, count] just before the new tokens. They are negative where a sequence has too few."""
        return self.positions[:, :1] + self.arange(-count, 0)

    def slots(self, rows: torch.Tensor, sequence: int | slice = slice(None)) -> torch.Tensor:
        """Where the compressed rows [batch, n] lie, or the rows [n] of one sequence."""
        page_rows = PAGE_TOKENS // self.ratio
        return self.table[sequence].long().gather(-1, rows // page_rows) * page_rows + rows % page_rows

    def fill(self, caches: Sequence[cupymla.PagedCache]) -> None:
        """Each compressor's."""
        for cache, rows in zip(caches, self.stored, strict=True):
            cache.write(rows, None, self.arange(len(rows)))

    def _step(self) -> cupymla.Step:
        """A prompt leaves its state in a second one. So every step can be repeated."""
        positions, sources = self.positions, self.arange(self.batch).int()
        slots = self.table.long().gather(1, positions // PAGE_TOKENS) * PAGE_TOKENS + positions % PAGE_TOKENS
        states = torch.stack([sources, sources + self.batch * (self.new > 1)], 1).flatten()
        vectors = self.table, self.seq_lens, self.cu_q_lens, slots.flatten(), positions.flatten()
        on_host = [each.cpu().numpy() for each in (*vectors, states)]
        host = cupymla.Step(*on_host[:-1], tree_mask=None, states=on_host[-1])  # type: ignore[misc]
        return cupymla.Step(*vectors, None, host, states=states)

    def ours(self, model: Model) -> Callable[[], Outcome]:
        """The indexer may round its queries to fp8, as vLLM's does."""
        layer, step, sequences = model.layer(), self._step(), self.arange(self.batch)[:, None]
        pages, states = self.table.numel(), 2 * self.batch
        cache = layer.new_cache(pages, PAGE_TOKENS, "fp8_v4", index_format="fp8_index", num_states=states)
        self.fill(compressed := group_of(cache) if self.ratio else [])
        window, *open_groups = (cache_of(ring.pool, 1.0) for ring in rings_of(cache))
        slots = sequences * window.page_size + self.earlier(self.window.shape[1]) % window.page_size
        window.write(self.window.flatten(0, 1), None, slots.flatten())
        for ring, inputs in zip(open_groups, self.open_groups, strict=True):
            torch.from_dlpack(ring.latent)[sequences, self.earlier(inputs.shape[1]) % ring.page_size] = inputs

        def call() -> Outcome:
            out, chosen = layer(self.x, cache, step, return_selection=True, fp8_queries=True)
            return Outcome(out, chosen, compressed)

        return call

    def _picked(self, outcome: Outcome, sequence: int, token: int) -> torch.Tensor:
        """The positions of those of a token's chosen rows that it may see."""
        index, visible = sequence * self.new + token, self.arange(int(self.visible[sequence, token]))
        if isinstance(outcome.chosen, Positions):
            return visible[torch.isin(visible, outcome.chosen.chosen[index])]
        assert outcome.chosen is not None
        return visible[torch.isin(self.slots(visible, sequence), outcome.chosen[index])]

    def _deviations(self, outcome: Outcome, sequence: int, limit: float) -> Iterator[Deviation]:
        model, positions, first = self.copies[0], self.positions[sequence], sequence * self.new
        x, cached, reach = self.x[first : first + self.new].float(), int(positions[0]), self.window.shape[1]
        c, rows = model.queries_and_rows(x, positions)
        window, compressed = torch.cat([self.window[sequence], rows]), []
        for index, (cache, kind) in enumerate(zip(outcome.caches, ("rows", "keys"), strict=False)):
            made = model.compressed(model.compressors[index], x, self.open_groups[index][sequence], cached)
            slots = self.slots(self.arange(int(self.visible[sequence, -1])), sequence)
            compressed.append(torch.cat([self.stored[index][slots[: cached // self.ratio]], made]))
            if len(made):
                got = torch.from_dlpack(cache.read(slots[-len(made) :], dtype="float32")[0])
                yield Deviation(f"the new compressed {kind} of sequence {sequence}", _error(got, made), ROW_ERROR)

        for token in sorted({0, self.new - 1}):
            seen = [window[max(token, reach - cached) : token + reach + 1]]
            visible = [each[: int(self.visible[sequence, token])] for each in compressed]
            if self.sizes.index_topk and len(visible[1]):
                scores = model.scores(x[token], c[token], positions[token], visible[1])
                best = scores.topk(min(self.sizes.index_topk, len(scores))).indices
                picked = self._picked(outcome, sequence, token)
                missed = 1 - float(torch.isin(best, picked).float().mean()) if len(picked) == len(best) else 1.0
                yield Deviation(f"the selection of token {first + token}", missed, MISSED_KEYS)
                visible = [visible[0][picked]]
            want = model.output(c[token], positions[token], torch.cat(seen + visible[:1]))
            yield Deviation(f"the output of token {first + token}", _error(outcome.out[first + token], want), limit)

    def deviations(self, name: str, outcome: Outcome) -> Iterator[Deviation]:
        """From the formula, at both ends of the first sequence and the last.

        Rounding decides among the keys at the edge of a selection. So that need only hold most of the best, and the
        formula then attends to the rows that were chosen. The output hardly shows one row, so new ones are read back.
        """
        limit = EXACT_ERROR if name == "cupymla" and len(self.x) <= EXACT_TOKENS else ROUNDED_ERROR
        for sequence in sorted({0, self.batch - 1}):
            yield from self._deviations(outcome, sequence, limit)

    def check(self, name: str, outcome: Outcome) -> None:
        if not outcome.out.isfinite().all():
            raise ArithmeticError(f"{name} has outputs that are not finite")
        for what, size, limit in self.deviations(name, outcome):
            if not size < limit:
                raise ArithmeticError(f"{name} is off by {size:.2g} in {what}")
