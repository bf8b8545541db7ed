"""The cases of prefill and its pieces: their data, their right answer, and our calls."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

import cupymla

from . import decode
from .decode import LATENT, ROPE, SCALE, assert_near

ATTENTION_CASES = "1,128,4096", "1,128,16384", "8,16,4096", "16,128,1024"
"""Batch, heads, length: causal, with keys of 192 and values of 128."""
RAGGED_CASES = "4,16,9000+300+2100+50", "2,128,2500+700", "40,64,180", "1,20,30000"
"""The same. Lengths that differ are all given."""
WIDTH_CASES = "2,32,4096,256,256", "2,32,4096,128,128", "2,32,4096,96,64"
"""As ATTENTION_CASES, followed by other widths of keys and values."""
MERGE_CASES = "65536,16,128", "8192,128,128"
"""Tokens, heads, width."""
GATHER_CASES = "131072,bfloat16", "131072,fp8", "131072,fp8_grouped"
"""Tokens, format."""
PREFILL_CASES = "128,4096,32768", "128,4096,131072"
"""Heads, new tokens, cached tokens."""
FORM_CASES = tuple(f"{heads},{new},32768" for heads in (16, 128) for new in (64, 128, 256, 512, 1024))
NOPE = VALUE = 128

Call = Callable[[], torch.Tensor]
_normal = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def _last_rows(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Causal attention of one head's last queries, in float32."""
    scores = q.float() @ k.float().T * SCALE
    hidden = torch.ones_like(scores, dtype=torch.bool).triu(len(k) - len(q) + 1)
    return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v.float()


class Attention:
    def __init__(self, case: str) -> None:
        batch, count, lengths, *widths = case.split(",")
        self.lengths = [int(each) for each in lengths.split("+")] if "+" in lengths else [int(lengths)] * int(batch)
        tokens, heads, (key_width, value_width) = (
            sum(self.lengths),
            int(count),
            map(int, widths or (NOPE + ROPE, VALUE)),
        )
        self.q, self.k, self.v = (_normal(tokens, heads, width) for width in (key_width, key_width, value_width))
        self.totals = torch.tensor([0, *self.lengths]).cumsum(0).int().cuda()
        self.bytes = 4 * tokens * heads * (key_width + value_width)
        self.flop = heads * sum(each**2 for each in self.lengths) * (key_width + value_width)

    def ours(self) -> Call:
        return lambda: cupymla.attention(self.q, self.k, self.v, self.totals, self.totals, scale=SCALE)[0]

    def check(self, name: str, out: torch.Tensor) -> None:
        out = out.reshape(self.v.shape)
        for end, length, head in ((self.lengths[0], self.lengths[0], 0), (len(out), self.lengths[-1], -1)):
            queries, keys = slice(end - min(length, 1024), end), slice(end - length, end)
            assert_near(
                name, out[queries, head], _last_rows(self.q[queries, head], self.k[keys, head], self.v[keys, head])
            )


class PortableAttention(Attention):
    """Beside the peers that a GPU other than Hopper can run."""


class Merge:
    def __init__(self, case: str) -> None:
        shape = tuple(map(int, case.split(",")))
        self.sides = [each for _ in "ab" for each in (_normal(shape), torch.randn(shape[:2], device="cuda"))]
        self.bytes, self.flop = 3 * (self.sides[0].nbytes + self.sides[1].nbytes), 0

    def ours(self) -> Call:
        return lambda: cupymla.merge_states(*self.sides)[0]

    def check(self, name: str, out: torch.Tensor) -> None:
        a, lse_a, b, lse_b = (each[-1000:].float() for each in self.sides)
        base = 2.0 if name == "FlashInfer" else torch.e  # in which it takes lse
        assert_near(name, out[-1000:], torch.lerp(b, a, (1 / (1 + base ** (lse_b - lse_a)))[..., None]))


class Gather:
    """One sequence on shuffled pages of 64."""

    def __init__(self, case: str) -> None:
        tokens, format = int(case.split(",")[0]), case.split(",")[1]
        row_bytes = {"bfloat16": 1152, "fp8": 576, "fp8_grouped": 656}[format]
        pool = torch.empty(tokens // 64, 64, row_bytes, dtype=torch.uint8, device="cuda")
        self.cache = cupymla.PagedCache.from_rows(pool, format=format)
        self.table = torch.randperm(len(pool), dtype=torch.int32, device="cuda")[None]
        self.rows = torch.randint(-7, 8, (tokens, LATENT + ROPE), device="cuda").bfloat16()
        slots = self.table.T * 64 + torch.arange(64, device="cuda")
        self.cache.write(self.rows[:, :LATENT], self.rows[:, LATENT:], slots.flatten())
        self.bytes, self.flop = pool.nbytes + self.rows.nbytes, 0

    def ours(self) -> Call:
        totals, out = (
            torch.tensor([0, len(self.rows)]).cuda(),
            tuple(_normal(len(self.rows), n) for n in (LATENT, ROPE)),
        )
        return lambda: self.cache.gather(self.table, totals, totals[:1], out=out)[0]  # type: ignore[arg-type]

    def check(self, name: str, out: torch.Tensor) -> None:
        assert_near(name, out, self.rows[:, :LATENT].float(), tolerance=0.03)


class Prefill:
    """One sequence on shuffled pages of 64. The weights are views of one matrix, as in a checkpoint."""

    def __init__(self, case: str) -> None:
        self.heads, self.new, self.cached = map(int, case.split(","))
        self.length = self.cached + self.new
        paged = decode.Workload(f"1,1,1,{self.length}")
        self.pool, self.table = paged.copies[0], paged.table
        self.q = _normal(self.new, self.heads, NOPE + ROPE)
        self.kv_b_proj = _normal(self.heads, NOPE + VALUE, LATENT) / LATENT**0.5
        self.bytes = self.pool.nbytes + self.q.nbytes
        scores = self.new * (self.cached + self.new // 2)
        self.flop = 2 * self.heads * (scores * (NOPE + ROPE + VALUE) + self.length * LATENT * (NOPE + VALUE))

    def ours(self, form: str | None = None) -> Call:
        data = (
            self.q[..., :NOPE],
            self.q[..., NOPE:],
            self.kv_b_proj[:, :NOPE],
            self.kv_b_proj[:, NOPE:].transpose(1, 2),
        )
        metadata = cupymla.PagedCache.from_rows(self.pool), self.table, [self.length], [0, self.new]
        return lambda: cupymla.prefill(*data, *metadata, scale=SCALE, form=form)[0]

    def check(self, name: str, out: torch.Tensor) -> None:
        rows = self.pool[self.table[0].long()].flatten(0, 1)[: self.length].float()
        k, v = (rows[:, :LATENT] @ self.kv_b_proj[-1].float().T).split([NOPE, VALUE], -1)
        assert_near(name, out[-512:, -1], _last_rows(self.q[-512:, -1], torch.cat([k, rows[:, LATENT:]], -1), v))
