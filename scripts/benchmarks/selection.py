"""The cases of choosing keys: the top-k alone, and the indexer, which also makes the scores."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

import cupymla

from . import timing
from .decode import assert_near
from .prefill import Call
from .sparse import PICKS

TOP_K_CASES = "1,131072", "32,65536", "128,32768", "256,10000"
"""Rows, length."""
INDEXER_CASES = "64,64,1,32768", "4,32,1,131072", "32,32,2,16384", "1,64,4096,32768", "1,32,2048,65536"
"""Batch, heads, new tokens, length."""
WIDTH, FEWEST_OF_A_PROMPT = 128, 8
_normal = functools.partial(torch.randn, device="cuda")
_arange = functools.partial(torch.arange, device="cuda", dtype=torch.int32)


class TopK:
    def __init__(self, case: str) -> None:
        rows, length = map(int, case.split(","))
        self.bytes, self.flop = 4 * rows * (length + PICKS), 0
        self.copies = list(_normal(timing.copies(4 * rows * length), rows, length))
        self.lens = torch.full((rows,), length, dtype=torch.int32, device="cuda")

    def ours(self, scores: torch.Tensor) -> Call:
        return lambda: cupymla.select_top_k(scores, PICKS, lens=self.lens)

    def check(self, name: str, out: torch.Tensor) -> None:
        scores = self.copies[0]
        if out.min() < 0 or out.max() >= scores.shape[1]:  # which would fault in the gather
            raise ArithmeticError(f"{name} chose a position outside its row")
        assert_near(name, scores.gather(1, out.long()).sort(descending=True).values, scores.topk(PICKS).values, 1e-9)


class Positions(NamedTuple):
    """A selection that counts within each query's sequence. Ours is of slots in the cache."""

    chosen: torch.Tensor


def _in_fp8(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes, and a scale for each vector of them."""
    scales = values.abs().amax(-1) / 448
    return (values / scales[..., None]).to(torch.float8_e4m3fn), scales


class Indexer:
    """DeepSeek-V3.2's scores and selection, on shuffled pages of 64 keys whose sizes vary."""

    def __init__(self, case: str, keys: str = "fp8_index", queries: str = "fp8") -> None:
        """`keys` is a cache format. `queries` are "fp8" already, or bfloat16 that is "rounded" or stays "exact"."""
        self.batch, heads, self.new, self.length = map(int, case.split(","))
        self.format, self.rounds, self.is_prompt = keys, queries == "rounded", self.new >= FEWEST_OF_A_PROMPT
        tokens, pages = self.batch * self.new, self.batch * -(-self.length // 64)
        self.table = torch.randperm(pages, dtype=torch.int32, device="cuda").view(self.batch, -1)
        self.seq_lens = torch.full((self.batch,), self.length, dtype=torch.int32, device="cuda")
        self.lens = _arange(self.length - self.new + 1, self.length + 1).repeat(self.batch)
        """How many keys each query sees."""

        q, self.weights = _normal(tokens, heads, WIDTH), _normal(tokens, heads)
        self.q, q_scales = _in_fp8(q) if queries == "fp8" else (q.bfloat16(), 1)
        self.weights *= q_scales
        pool = self._store(_normal(pages, 64, WIDTH) * (_normal(pages, 64, 1) / 4).exp())
        self.copies = [pool, *(pool.clone() for _ in range(0 if self.is_prompt else timing.copies(pool.nbytes) - 1))]
        self.bytes = pool.nbytes + self.q.nbytes + self.weights.nbytes + 4 * tokens * PICKS
        flop = 2 * int(self.lens.sum()) * heads * WIDTH
        self.flop = flop // 2 if queries == "fp8" else flop  # the tensor cores take fp8 at twice the rate

    def _store(self, keys: torch.Tensor) -> torch.Tensor:
        if self.format == "bfloat16":
            self.codes, self.scales = keys.bfloat16(), torch.ones_like(keys[..., 0])
            return self.codes
        self.codes, self.scales = _in_fp8(keys)
        # In vLLM's layout all of a page's codes come before its scales. In the other, each row has its own after it.
        parts = (each.view(torch.uint8) for each in (self.codes, self.scales[..., None]))
        fused = torch.cat([each.flatten(1 if self.format == "fp8_index" else 2) for each in parts], -1)
        return fused.view(len(keys), 64, 1, WIDTH + 4)

    def keys_of(self, sequence: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Its codes and its scales, each in one piece."""
        own = self.table[sequence].long()
        codes = self.codes.view(torch.uint8)[own].view(self.codes.dtype)
        return codes.flatten(0, 1)[: self.length], self.scales[own].flatten()[: self.length]

    def ours(self, pool: torch.Tensor) -> Call:
        cache = cupymla.PagedCache.from_rows(pool, latent_dim=WIDTH, format=self.format)
        arguments = self.q, self.weights, cache, self.table, self.seq_lens, PICKS
        return lambda: cupymla.select_slots(*arguments, fp8_queries=self.rounds)

    def check(self, name: str, out: torch.Tensor | Positions) -> None:
        """Rounding decides among the keys at the edge of the selection, so a few of them may differ."""
        for token in {0, len(self.q) // 2, len(self.q) - 1}:
            sequence, seen = token // self.new, int(self.lens[token])
            codes, scales = (each[:seen] for each in self.keys_of(sequence))
            scores = self.weights[token] @ (self.q[token].float() @ codes.float().T).relu() * scales
            visible = _arange(seen)
            if isinstance(out, Positions):
                chosen = out.chosen[token]
            else:
                chosen, visible = out[token], self.table[sequence][visible // 64] * 64 + visible % 64
            best = visible[scores.topk(min(PICKS, seen)).indices]
            if int(torch.isin(visible, chosen).sum()) != len(best):
                raise ArithmeticError(f"{name} did not choose {len(best)} distinct keys among those visible")
            if (found := float(torch.isin(best, chosen).float().mean())) < (0.9 if self.rounds else 0.99):
                raise ArithmeticError(f"{name} found only {found:.1%} of the best keys")
