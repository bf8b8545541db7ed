"""FlashAttention-3, from vLLM's operator libraries."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from ..decode import LATENT, ROPE, SCALE, Workload
from ..prefill import NOPE, VALUE, Attention, Call, Prefill
from ..sparse import Picked, Prompt, Sparse
from .base import Calls, serves


def forward(q: Any, k: Any, v: Any, cu_q: Any, most: tuple[int, int], causal: bool = True, **optional: Any) -> Any:
    """Its forward operator, which gives (out, lse [heads, tokens], ...). `most` bounds queries and keys."""
    qv, cu_k, lengths, table = map(optional.get, ("qv", "cu_k", "lengths", "table"))
    layout = cu_q, cu_k, None, None, lengths, *most, table, *[None] * 8
    softmax = SCALE, causal, -1, -1, 0.0  # no window and no cap
    defaults = True, None, 1 if table is None else 0, None, 0, None, 1, 0, None  # in decode it chooses its own splits
    return torch.ops._vllm_fa3_C.fwd(q, k, v, None, None, qv, None, *layout, *softmax, *defaults)


def _paged(q: Any, pool: Any, cu_q: Any, most: tuple[int, int], **paging: Any) -> Call:
    """The rope parts go in as its queries and keys, and the latent queries as its `qv`."""
    (q_latent, q_rope), (latent, rope) = (each.split([LATENT, ROPE], -1) for each in (q, pool[:, :, None]))
    return lambda: forward(q_rope, rope, latent, cu_q, most, True, qv=q_latent, **paging)[0]


def _decode(work: Workload, pool: torch.Tensor) -> Call:
    most = work.queries, max(work.lengths)
    return _paged(work.q, pool, work.cu_q_lens, most, lengths=work.seq_lens, table=work.table)


def _sparse(work: Picked, slots: torch.Tensor) -> Call:
    """Each query is a sequence, on pages of one row."""
    serves(work.cache.format == "bfloat16")
    rows = work.pool.view(torch.bfloat16).flatten(0, 1)[:, None]
    cu_q = torch.arange(len(slots) + 1, dtype=torch.int32, device="cuda")
    return _paged(work.q, rows, cu_q, (1, slots.shape[1]), lengths=work.lens, table=slots)


def _attention(work: Attention) -> Call:
    key, value = work.k.shape[-1], work.v.shape[-1]
    serves(key == value or (128 < key <= 192 and 96 < value <= 128) or key <= 64)
    return lambda: forward(work.q, work.k, work.v, work.totals, (max(work.lengths),) * 2, cu_k=work.totals)[0]


def _prefill(work: Prefill) -> Call:
    """Our steps in torch, in rounds of 16,384, as near our default as whole pages are. It merges in bfloat16."""
    edges = [*range(0, work.cached, 16384), work.cached, work.length]
    spans = list(itertools.pairwise(edges))
    cu_q, *cu_ks = (torch.tensor([0, n], dtype=torch.int32).cuda() for n in (work.new, *(b - a for a, b in spans)))

    def attend(start: int, end: int, cu_k: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        latent, rope = work.pool[work.table[0, start // 64 : end // 64]].flatten(0, 1).split([LATENT, ROPE], -1)
        k, v = (latent @ work.kv_b_proj.flatten(0, 1).T).unflatten(1, (work.heads, -1)).split([NOPE, VALUE], -1)
        k = torch.cat([k, rope[:, None].expand(-1, work.heads, -1)], -1)
        out, lse, *_ = forward(work.q, k, v, cu_q, (work.new, end - start), end == work.length, cu_k=cu_k)
        return out, lse.T

    def call() -> torch.Tensor:
        parts = (attend(*span, cu_k) for span, cu_k in zip(spans, cu_ks, strict=True))
        out, lse = next(parts)
        for part, its_lse in parts:
            out.lerp_(part, torch.sigmoid(its_lse - lse)[..., None].to(out.dtype))
            lse = torch.logaddexp(lse, its_lse)
        return out

    return call


CALLS: Calls = {
    Workload: {"FA3": _decode},
    Sparse: {"FA3": _sparse},
    Prompt: {"FA3": _sparse},
    Attention: {"FA3": _attention},
    Prefill: {"torch with FA3": _prefill},
}
