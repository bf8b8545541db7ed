"""The decode cases: their data, their right answer, and our call."""

from __future__ import annotations

import functools
from collections.abc import Callable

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


def assert_near(name: str, got: torch.Tensor, want: torch.Tensor, tolerance: float = 0.01) -> None:
    error = ((got.float() - want).norm() / want.norm()).item()
    if not error < tolerance:
        raise ArithmeticError(f"{name} is off by {error:.2g} of the norm")


class Workload:
    """Random bfloat16 rows on shuffled pages, in enough copies to defeat L2."""

    def __init__(self, case: str, page_size: int = 64, latent: int = LATENT, rope: int = ROPE) -> None:
        *counts, length = case.split(",")
        self.batch, self.heads, self.queries = map(int, counts)
        self.lengths = [131072] + [512] * (self.batch - 1) if length == "skew" else [int(length)] * self.batch
        self.page_size, self.latent = page_size, latent
        self.page_counts = [-(-each // page_size) for each in self.lengths]
        self.pages = torch.randperm(sum(self.page_counts), dtype=torch.int32)
        self.table = torch.nn.utils.rnn.pad_sequence(self.pages.split(self.page_counts), batch_first=True).cuda()
        self.seq_lens = torch.tensor(self.lengths, dtype=torch.int32, device="cuda")
        self.cu_q_lens = self.queries * torch.arange(self.batch + 1, dtype=torch.int32, device="cuda")

        normal, width = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16), latent + rope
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


def ours(work: Workload, pool: torch.Tensor) -> Callable[[], torch.Tensor]:
    cache = cupymla.PagedCache.from_rows(pool, latent_dim=work.latent)
    q_latent, q_rope = work.q[..., : work.latent], work.q[..., work.latent :]
    return lambda: cupymla.decode(q_latent, q_rope, cache, work.table, work.seq_lens, scale=SCALE)[0]
