"""The decode cases on 8-bit caches."""

from __future__ import annotations

import torch

import cupymla

from . import decode, timing
from .decode import LATENT, ROPE, SCALE
from .prefill import Call

CASES = "128,16,1,4096", "32,32,1,16384", "64,64,1,8192", "128,128,1,4096"
EXACT_CASES = "96,64,2,~3000", "100,128,1,~4000"
FP8_CASES = *CASES, "48,16,1,~6000", *EXACT_CASES, "4,32,1,~30000", "32,8,6,~8000"
"""The last is one that FlashInfer has a kernel of its own for."""
ROW_BYTES = {"bfloat16": 1152, "fp8": 576, "fp8_grouped": 656, "int8_grouped": 656}


def stored(rows: torch.Tensor, format: str) -> torch.Tensor:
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
        first = stored(rows, format)
        self.copies = [first, *(first.clone() for _ in range(timing.copies(first.nbytes) - 1))]
        saved = sum(self.paged.lengths) * (ROW_BYTES["bfloat16"] - ROW_BYTES[format])
        self.bytes, self.flop = self.paged.bytes - saved, self.paged.flop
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


class ExactFp8(Fp8):
    """Our queries keep their precision, as they do by default. A peer's need not."""

    fp8_queries = False

    def check(self, name: str, out: torch.Tensor) -> None:
        self.paged.check(name, out, 0.01 if name == "cupymla" else 0.15)
