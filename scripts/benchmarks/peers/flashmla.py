"""FlashMLA, from vLLM's operator libraries. It reads the very pools that we wrote."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..decode import LATENT, SCALE, Workload
from ..formats import Fp8
from ..prefill import Call
from ..prolog import Layer
from ..sparse import V4, Picked, Prompt, Sparse
from .base import Calls, compiled, serves


def _decode(work: Workload, pool: torch.Tensor) -> Call:
    q = work.q.unflatten(0, (work.batch, work.queries))
    run = functools.partial(
        torch.ops._flashmla_C.dense_decode_fwd, q, pool[:, :, None], LATENT, work.seq_lens, work.table, SCALE, True
    )
    plan = run(None, None, None)[2:]
    return lambda: run(*plan, None)[0]


def _decode_fp8(work: Fp8, pool: torch.Tensor) -> Call:
    paged, ops, one = work.paged, torch.ops._flashmla_extension_C, torch.ones(1, device="cuda")
    q, rows = paged.q.unflatten(0, (paged.batch, -1)).to(torch.float8_e4m3fn), pool.view(torch.float8_e4m3fn)
    plan = ops.get_mla_decoding_metadata_dense_fp8(paged.seq_lens, paged.queries * paged.heads, 1)
    arguments = q, rows[:, :, None], LATENT, paged.seq_lens, paged.table, SCALE, True, *plan, one, one
    return lambda: ops.fwd_kvcache_mla_fp8(*arguments)[0]


@functools.lru_cache(maxsize=1)
def _padded(work: Picked | V4) -> torch.Tensor:
    """The queries, with heads of zeros up to a multiple of 64. Its users pay for this on every call, but not here."""
    return torch.nn.functional.pad(work.q, (0, 0, 0, -work.q.shape[1] % 64))


def _sparse_decode(work: Sparse | V4, batch: int, scale: float, sinks: Any, *sources: torch.Tensor) -> Call:
    """`sources` are a pool and its slots, and may go on with a second pair."""
    q, heads = _padded(work).unflatten(0, (batch, -1)), work.q.shape[1]
    pools, slots = [*sources[::2], None], [*(each.unflatten(0, (batch, -1)) for each in sources[1::2]), None]

    def run(*plan: Any) -> Any:
        return torch.ops._flashmla_C.sparse_decode_fwd(
            q, pools[0], slots[0], None, sinks, *plan, pools[1], slots[1], None, LATENT, scale, None
        )

    plan = run(None, None)[2:]
    return lambda: run(*plan)[0][:, :, :heads]


def _sparse_prefill(work: Picked, slots: torch.Tensor, q: torch.Tensor) -> Call:
    rows, heads = work.pool.view(torch.bfloat16).flatten(0, 1)[:, None], work.q.shape[1]
    arguments = q, rows, slots[:, None], SCALE, LATENT, None, work.lens if isinstance(work, Prompt) else None, None
    return lambda: torch.ops._flashmla_C.sparse_prefill_fwd(*arguments)[0][:, :heads]


def _sparse(work: Picked, slots: torch.Tensor) -> Call:
    if isinstance(work, Sparse) and work.cache.format == "fp8_grouped":  # on Hopper it takes no lengths with these
        return _sparse_decode(work, work.batch, SCALE, None, work.pool[:, :, None], slots)
    serves(work.cache.format == "bfloat16")
    return _sparse_prefill(work, slots, _padded(work))


def _sparse_on_few_heads(work: Picked, slots: torch.Tensor) -> Call:
    serves(work.cache.format == "bfloat16" and work.q.shape[1] in (8, 16, 32))
    return _sparse_prefill(work, slots, work.q)


def _v4(work: V4, slots: tuple[torch.Tensor, torch.Tensor]) -> Call:
    sinks = torch.nn.functional.pad(work.sinks, (0, -len(work.sinks) % 64))
    return _sparse_decode(work, len(work.q), work.scale, sinks, work.pools[0], slots[0], work.pools[1], slots[1])


def _layer(work: Layer, pool: torch.Tensor) -> Call:
    before, after, rows = compiled(Layer.before), compiled(Layer.after), pool.flatten(0, 1)
    rest = pool[:, :, None], LATENT, work.paged.seq_lens, work.paged.table, SCALE, True
    attend = torch.ops._flashmla_C.dense_decode_fwd
    plan = attend(before(work, rows)[:, None], *rest, None, None, None)[2:]
    return lambda: after(work, attend(before(work, rows)[:, None], *rest, *plan, None)[0][:, 0])


_SPARSE = {"FlashMLA": _sparse, "FlashMLA (few heads)": _sparse_on_few_heads}
CALLS: Calls = {
    Workload: {"FlashMLA": _decode},
    Sparse: _SPARSE,
    Prompt: _SPARSE,
    V4: {"FlashMLA": _v4},
    Layer: {"torch.compile with FlashMLA": _layer},
}
FP8_CALLS: Calls = {Fp8: {"FlashMLA": _decode_fp8}}
"""These are in a library of their own."""
