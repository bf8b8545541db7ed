"""The decode cases: their data, their right answer, and our call."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import cupymla

from . import timing

LATENT, ROPE, SCALE = 512, 64, 192**-0.5
CASES = (
    "128,16,1,4096",
    "32,32,1,16384",
    "64,64,1,8192",
    "64,16,4,8192",
    "128,128,1,4096",
    "128,128,2,4096",
    "1,16,1,65536",
    "1,128,1,65536",
    "64,16,1,skew",
    "16,16,1,1024",
    "4,128,2,1024",
)
"""Batch, heads, new tokens, length. `skew` is one sequence of 131,072 tokens among others of 512."""
RAGGED_CASES = (
    "48,16,1,~6000",
    "256,128,1,~900",
    "96,64,2,~3000",
    "12,20,1,~20000",
    "1,32,1,3000",
    "200,8,1,~2500",
    "24,128,4,~5000",
    "2,64,1,120000",
    "64,32,1,~700",
    "8,16,2,~9000",
    "512,16,1,~200",
    "40,96,1,~7000",
)
"""After a tilde stands the median of lengths that are log-normal."""
PREFIX_CASES = "64,16,32768,512", "4x16+8,16,16384,512"
"""Batch, heads, shared tokens, and those of each sequence's own. `4x16+8` is four groups of 16, and 8 strangers."""


def _sweep() -> Iterator[str]:
    random = np.random.default_rng(0)
    for index in range(40):
        batch, heads = round(2 ** random.uniform(0, 8)), (4, 8, 16, 20, 32, 40, 64, 128)[index % 8]
        new, median = random.choice([1, 1, 1, 2, 3, 4, 5, 8]), 2 ** random.uniform(8, min(15, 19 - math.log2(batch)))
        yield f"{batch},{heads},{new},~{median:.0f},{random.choice(['bfloat16', 'float16'])}"


SWEEP_CASES = tuple(_sweep())
"""As RAGGED_CASES, with a dtype."""


def _lengths(text: str, batch: int, queries: int, spread: float) -> list[int]:
    if text.startswith("~"):
        drawn = np.random.default_rng(int(text[1:])).lognormal(math.log(int(text[1:])), spread, batch)
        return [max(round(each), queries) for each in drawn]
    return [131072] + [512] * (batch - 1) if text == "skew" else [int(text)] * batch


def assert_near(name: str, got: torch.Tensor, want: torch.Tensor, tolerance: float = 0.01) -> None:
    error = ((got.float() - want).norm() / want.norm()).item()
    if not error < tolerance:
        raise ArithmeticError(f"{name} is off by {error:.2g} of the norm")


class Workload:
    """Random rows on shuffled pages, in enough copies to defeat L2."""

    spread = 0.6
    """The standard deviation of the logarithms of log-normal lengths."""

    def __init__(self, case: str, page_size: int = 64, latent: int = LATENT, rope: int = ROPE) -> None:
        *counts, length, dtype = f"{case},bfloat16".split(",")[:5]
        self.batch, self.heads, self.queries = map(int, counts)
        self.lengths = _lengths(length, self.batch, self.queries, self.spread)
        self.page_size, self.latent = page_size, latent
        self.page_counts = [-(-each // page_size) for each in self.lengths]
        self.pages = torch.randperm(sum(self.page_counts), dtype=torch.int32)
        self.table = torch.nn.utils.rnn.pad_sequence(self.pages.split(self.page_counts), batch_first=True).cuda()
        self.seq_lens = torch.tensor(self.lengths, dtype=torch.int32, device="cuda")
        self.cu_q_lens = self.queries * torch.arange(self.batch + 1, dtype=torch.int32, device="cuda")

        normal, width = functools.partial(torch.randn, device="cuda", dtype=getattr(torch, dtype)), latent + rope
        self.q = 2 * normal(self.batch * self.queries, self.heads, width)  # so that the softmax is far from uniform
        cached = 2 * width * sum(self.lengths)
        self.copies = [normal(len(self.pages), page_size, width) for _ in range(timing.copies(cached))]
        self.bytes = cached + 2 * self.batch * self.queries * self.heads * (width + latent)
        self.flop = 2 * sum(self.lengths) * self.queries * self.heads * (width + latent)

    def check(self, name: str, out: torch.Tensor, tolerance: float = 0.01) -> None:
        """Compare the result on the first pool with the formula in float32, for the first, middle and last sequence."""
        out = out.reshape(self.batch, self.queries, self.heads, self.latent).float()
        for index in {0, self.batch // 2, self.batch - 1}:
            length = self.lengths[index]
            rows = self.copies[0][self.table[index].long()].flatten(0, 1)[:length].float()
            scores = self.q[index * self.queries :][: self.queries].float() @ rows.T * SCALE
            for query in range(self.queries):
                scores[query, :, length - self.queries + query + 1 :] = -torch.inf
            assert_near(name, out[index], scores.softmax(-1) @ rows[:, : self.latent], tolerance)


class Sweep(Workload):
    spread = 0.8


class Portable(Workload):
    """For the kernels that any GPU from sm_80 up runs."""


def shared_columns(batch: str, shared: int, own: int) -> tuple[np.ndarray, np.ndarray]:
    """A block table of consecutive pages, so many of which each group shares, and each sequence's leader or -1."""
    groups, members, strangers = map(int, re.split("[x+]", batch if "x" in batch else f"1x{batch}+0"))
    group_of = np.random.default_rng(0).permutation([*np.arange(groups).repeat(members), *[-1] * strangers])
    leaders = np.where(group_of < 0, -1, (group_of[:, None] == group_of).argmax(1))
    table = np.arange(len(leaders) * (shared + own)).reshape(len(leaders), -1)
    table[leaders >= 0, :shared] = table[leaders[leaders >= 0], :shared]
    return np.unique(table, return_inverse=True)[1].reshape(table.shape), leaders


class SharedPrefix(Workload):
    """The tables of a group's sequences start with the same pages."""

    def __init__(self, case: str) -> None:
        batch, *sizes = case.split(",")
        heads, self.prefix, own = map(int, sizes)
        places, leaders = shared_columns(batch, self.prefix // 64, own // 64)
        super().__init__(f"{len(leaders)},{heads},1,{-(-(places.max() + 1) // len(leaders)) * 64}")  # as many rows
        self.table = self.table.flatten()[torch.from_numpy(places).cuda()]
        self.lengths, self.page_counts = [self.prefix + own] * self.batch, [self.table.shape[1]] * self.batch
        self.pages = self.table.flatten().cpu()
        self.seq_lens.fill_(self.prefix + own)
        self.flop = 2 * sum(self.lengths) * heads * (2 * LATENT + ROPE)
        groups = np.stack([leaders, (leaders >= 0) * self.prefix], 1).ravel()
        self._groups = torch.from_numpy(groups).int().cuda() if leaders.any() else None

    def ours(self, pool: torch.Tensor) -> Callable[[], torch.Tensor]:
        sharing = {"shared_prefix": self.prefix} if self._groups is None else {"prefix_groups": self._groups}
        return ours(self, pool, **sharing)


def ours(work: Workload, pool: torch.Tensor, **keywords: Any) -> Callable[[], torch.Tensor]:
    cache = cupymla.PagedCache.from_rows(pool, latent_dim=work.latent)
    q_latent, q_rope = work.q[..., : work.latent], work.q[..., work.latent :]
    return lambda: cupymla.decode(q_latent, q_rope, cache, work.table, work.seq_lens, scale=SCALE, **keywords)[0]
