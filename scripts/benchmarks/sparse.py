"""The cases of 8-bit caches and of sparse attention."""

from __future__ import annotations

import functools

import torch

import cupymla

from . import decode, timing
from .decode import LATENT, ROPE, SCALE, assert_near
from .prefill import Call

FP8_CASES = "128,16,1,4096", "32,32,1,16384", "64,64,1,8192", "128,128,1,4096"
SPARSE_CASES = "128,128,2", "128,64,1", "8,128,1", "4096"
"""Batch, heads and new tokens, on fp8_grouped; or queries of 128 heads, on 32,768 bfloat16 rows."""
TOP_K_CASES = ("128",)
"""Rows."""
INDEXER_CASES = "64,1,32768", "1,4096,32768"
"""Batch, new tokens, length."""
PICKS, LENGTH = 2048, 32768
ROW_BYTES = {"bfloat16": 1152, "fp8": 576, "fp8_grouped": 656, "int8_grouped": 656}
_normal = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def _stored(rows: torch.Tensor, format: str) -> torch.Tensor:
    """Pages of rows, as the bytes that the cache makes of them."""
    pool = torch.empty(*rows.shape[:2], ROW_BYTES[format], dtype=torch.uint8, device="cuda")
    flat, cache = rows.flatten(0, 1), cupymla.PagedCache.from_rows(pool, format=format)
    cache.write(flat[:, :LATENT], flat[:, LATENT:], torch.arange(len(flat), device="cuda"))
    return pool


class Stored:
    """A decode case in any format."""

    fp8_queries = False

    def __init__(self, case: str, format: str) -> None:
        self.paged, self.format = decode.Workload(case), format
        rows = self.paged.copies[0]
        first = _stored(rows, format)
        self.copies = [first, *(first.clone() for _ in range(timing.copies(first.nbytes) - 1))]
        self.bytes, self.flop = self.paged.bytes - rows.nbytes + first.nbytes, self.paged.flop
        read = cupymla.PagedCache.from_rows(first, format=format).read(torch.arange(len(rows) * 64, device="cuda"))
        self.paged.copies = [torch.cat(read, 1).view_as(rows)]

    def ours(self, pool: torch.Tensor) -> Call:
        paged, cache = self.paged, cupymla.PagedCache.from_rows(pool, format=self.format)
        arguments = *paged.q.split([LATENT, ROPE], -1), cache, paged.table, paged.seq_lens
        return lambda: cupymla.decode(*arguments, scale=SCALE, fp8_queries=self.fp8_queries)[0]

    def check(self, name: str, out: torch.Tensor) -> None:
        self.paged.check(name, out, 0.15 if self.fp8_queries else 0.01)


class Fp8(Stored):
    """The peer rounds queries and weights to fp8, so we may round the queries."""

    fp8_queries = True

    def __init__(self, case: str) -> None:
        super().__init__(case, "fp8")


class Sparse:
    """Each query picks its slots at random from the whole pool. The copies are of the picks."""

    def __init__(self, case: str) -> None:
        prefills = "," not in case
        self.batch, heads, new = (1, 128, int(case)) if prefills else map(int, case.split(","))
        tokens, rows, format = self.batch * new, *((LENGTH, "bfloat16") if prefills else (128 * LENGTH, "fp8_grouped"))
        self.pool, self.q = (
            _stored(_normal(rows // 64, 64, LATENT + ROPE), format),
            2 * _normal(tokens, heads, LATENT + ROPE),
        )
        self.cache, picked = cupymla.PagedCache.from_rows(self.pool, format=format), tokens * PICKS * ROW_BYTES[format]
        pick = functools.partial(torch.randint, rows, (tokens, PICKS), dtype=torch.int32, device="cuda")
        self.copies = [pick() for _ in range(timing.copies(picked))]
        self.bytes = min(picked, self.pool.nbytes) + 2 * tokens * heads * (2 * LATENT + ROPE)
        self.flop = 2 * tokens * heads * PICKS * (2 * LATENT + ROPE)

    def ours(self, slots: torch.Tensor) -> Call:
        q_latent, q_rope = self.q.split([LATENT, ROPE], -1)
        return lambda: cupymla.sparse_decode(q_latent, q_rope, self.cache, slots, scale=SCALE)[0]

    def check(self, name: str, out: torch.Tensor) -> None:
        for token in (0, len(self.q) // 2, -1):
            rows = torch.cat(self.cache.read(self.copies[0][token], dtype="float32"), 1)
            want = (self.q[token].float() @ rows.T * SCALE).softmax(-1) @ rows[:, :LATENT]
            assert_near(name, out.reshape(*self.q.shape[:2], LATENT)[token], want, 0.02)


class TopK:
    def __init__(self, case: str) -> None:
        self.bytes, self.flop = 4 * int(case) * (LENGTH + PICKS), 0
        self.copies = [torch.randn(int(case), LENGTH, device="cuda") for _ in range(timing.copies(self.bytes))]

    def ours(self, scores: torch.Tensor) -> Call:
        return lambda: cupymla.select_top_k(scores, PICKS)

    def check(self, name: str, out: torch.Tensor) -> None:
        got = self.copies[0].gather(1, out.long()).sort(descending=True).values
        assert_near(name, got, self.copies[0].topk(PICKS).values, 1e-9)


class Indexer:
    """DeepSeek-V3.2's scores and selection: 64 heads of 128, on bfloat16 keys."""

    def __init__(self, case: str) -> None:
        batch, new, length = map(int, case.split(","))
        self.paged = paged = decode.Workload(f"{batch},64,{new},{length}", latent=128, rope=0)
        self.copies, self.weights = paged.copies[:2], torch.randn(batch * new, 64, device="cuda")
        self.bytes, self.flop = (
            paged.copies[0].nbytes + paged.q.nbytes,
            2 * batch * new * (length - new // 2) * 64 * 128,
        )

    def ours(self, pool: torch.Tensor) -> Call:
        paged, cache = self.paged, cupymla.PagedCache.from_rows(pool, latent_dim=128)
        return lambda: cupymla.select_slots(paged.q, self.weights, cache, paged.table, paged.seq_lens, PICKS)

    def check(self, name: str, out: torch.Tensor) -> None:
        def scores(keys: torch.Tensor) -> torch.Tensor:
            return (self.weights[-1] @ (self.paged.q[-1].float() @ keys.float().T).relu()).topk(PICKS).values

        pool = self.copies[0]
        assert_near(name, scores(pool.flatten(0, 1)[out[-1]]), scores(pool[self.paged.table[-1]].flatten(0, 1)), 1e-5)
