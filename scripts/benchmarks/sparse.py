"""The cases of attention over chosen rows."""

from __future__ import annotations

import functools

import torch

import cupymla

from . import timing
from .decode import LATENT, ROPE, SCALE, assert_near
from .formats import ROW_BYTES, stored
from .prefill import Call

CASES = (
    "128,128,2",
    "128,64,1",
    "8,128,1",
    "74,64,2",
    "32,128,1",
    "64,16,1",
    "2,64,2",
    "8,8,6",
    "96,64,1,fp8_grouped,500",
    "64,16,1,bfloat16",
    "8,8,1,bfloat16",
    "128,64,1,bfloat16",
    "4096",
)
"""Batch, heads and new tokens; then the format and how many picks are not -1, unless fp8_grouped and all.
A lone number is that many queries of 128 heads, on 32,768 bfloat16 rows."""
PROMPT_CASES = "4096,64,4096", "2048,128,60000", "4096,16,20000"
"""A prompt's last tokens, heads, its length."""
V4_CASES = "128,64,512", "256,128,1024", "8,64,512", "64,64,512"
"""Tokens, heads, picks."""
PICKS, POOL_ROWS, WINDOW, V4_ROW_BYTES = 2048, 2**20, 128, 584
_normal = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
_slots = functools.partial(torch.randint, device="cuda", dtype=torch.int32)


def _rows(cache: cupymla.PagedCache, slots: torch.Tensor) -> torch.Tensor:
    return torch.cat(cache.read(slots[slots >= 0], dtype="float32"), 1)


class Picked:
    """Queries, a pool of rows, and the copies, which are of the slots that the queries pick."""

    q: torch.Tensor
    pool: torch.Tensor
    cache: cupymla.PagedCache
    copies: list[torch.Tensor]

    def _count_work(self) -> None:
        self.lens = (self.copies[0] >= 0).sum(1, dtype=torch.int32)
        (tokens, heads, _), picked = self.q.shape, int(self.lens.sum())
        rows = min(picked * ROW_BYTES[self.cache.format], self.pool.nbytes)
        self.bytes, self.flop = (
            rows + 2 * tokens * heads * (2 * LATENT + ROPE),
            2 * picked * heads * (2 * LATENT + ROPE),
        )

    def ours(self, slots: torch.Tensor) -> Call:
        q_latent, q_rope = self.q.split([LATENT, ROPE], -1)
        return lambda: cupymla.sparse_decode(q_latent, q_rope, self.cache, slots, scale=SCALE)[0]

    def check(self, name: str, out: torch.Tensor) -> None:
        out = out.reshape(*self.q.shape[:2], LATENT)
        for token in (0, len(out) // 3, -1):
            rows = _rows(self.cache, self.copies[0][token])
            assert_near(name, out[token], (self.q[token].float() @ rows.T * SCALE).softmax(-1) @ rows[:, :LATENT], 0.02)


class Sparse(Picked):
    """Each query picks its slots at random from the whole pool."""

    def __init__(self, case: str) -> None:
        fields, rows = (case.split(","), POOL_ROWS) if "," in case else (["1", "128", case, "bfloat16"], 32768)
        batch, heads, new, format, valid = [*fields, *["fp8_grouped", str(PICKS)][len(fields) - 3 :]]
        self.batch, tokens = int(batch), int(batch) * int(new)
        self.q = 2 * _normal(tokens, int(heads), LATENT + ROPE)
        self.pool = stored(_normal(rows // 64, 64, LATENT + ROPE), format)
        self.cache = cupymla.PagedCache.from_rows(self.pool, format=format)
        picks = _slots(rows, (timing.copies(tokens * int(valid) * ROW_BYTES[format]), tokens, PICKS))
        picks[..., int(valid) :] = -1
        self.copies = list(picks)
        self._count_work()


class Prompt(Picked):
    """Each query picks distinct rows among those up to its own. Where there are too few, -1 follows them."""

    def __init__(self, case: str) -> None:
        tokens, heads, length = map(int, case.split(","))
        self.q, self.pool = 2 * _normal(tokens, heads, LATENT + ROPE), _normal(length, 1, LATENT + ROPE)
        self.cache = cupymla.PagedCache.from_rows(self.pool)
        draws, picks = (1 + torch.rand(tokens, length, device="cuda")).tril_(length - tokens).topk(PICKS)
        self.copies = [torch.where(draws > 0, picks, -1).int()]
        self._count_work()


def _v4_pool(rows: int) -> torch.Tensor:
    """As FlashMLA takes it: [pages, 64, 1, 584], with each page padded to a multiple of 576 bytes."""
    memory = torch.zeros(rows // 64, -(-64 * V4_ROW_BYTES // 576) * 576, dtype=torch.uint8, device="cuda")
    pool = memory[:, : 64 * V4_ROW_BYTES].unflatten(1, (64, 1, V4_ROW_BYTES))
    cache = cupymla.PagedCache.from_rows(pool, format="fp8_v4")
    cache.write(_normal(rows, LATENT), None, torch.arange(rows, device="cuda"))
    return pool


class V4:
    """DeepSeek-V4's attention: a window of consecutive rows in one cache, picks at random from another, and sinks."""

    scale = LATENT**-0.5

    def __init__(self, case: str) -> None:
        tokens, heads, picks = map(int, case.split(","))
        self.pools = [_v4_pool(rows) for rows in (POOL_ROWS // 4, POOL_ROWS)]
        self.caches = [cupymla.PagedCache.from_rows(each, format="fp8_v4") for each in self.pools]
        self.q = 2 * _normal(tokens, heads, LATENT)
        self.sinks = 8 + torch.randn(heads, device="cuda")  # as heavy as all the rows, so that the check sees them
        picked = tokens * (WINDOW + picks)
        self.bytes, self.flop = picked * V4_ROW_BYTES + 2 * self.q.nbytes, 4 * picked * heads * LATENT
        count = timing.copies(picked * V4_ROW_BYTES)
        starts = 64 * _slots(len(self.pools[0]) - WINDOW // 64, (count, tokens, 1))
        windows = starts + torch.arange(WINDOW, dtype=torch.int32, device="cuda")
        self.copies = list(zip(windows, _slots(POOL_ROWS, (count, tokens, picks)), strict=True))

    def ours(self, slots: tuple[torch.Tensor, torch.Tensor]) -> Call:
        extra = {"sinks": self.sinks, "extra_cache": self.caches[1], "extra_slots": slots[1]}
        return lambda: cupymla.sparse_decode(self.q, None, self.caches[0], slots[0], scale=self.scale, **extra)[0]

    def check(self, name: str, out: torch.Tensor) -> None:
        out = out.reshape(self.q.shape)
        for token in (0, len(out) // 2, -1):
            rows = torch.cat([_rows(each, own[token]) for each, own in zip(self.caches, self.copies[0], strict=True)])
            logits = torch.cat([self.q[token].float() @ rows.T * self.scale, self.sinks[:, None]], 1)
            assert_near(name, out[token], logits.softmax(-1)[:, :-1] @ rows, 0.02)
