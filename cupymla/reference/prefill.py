"""Prefill in float32, in either form. Nothing is rounded but the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..specs.chunks import Rates, Run, totals_of
from ..specs.options import PrefillOptions
from ..specs.pool import Pool
from . import cache
from .attention import HEADS, attention
from .decode import decode
from .gemm import by_head
from .merge import merge_states

RATES = Rates(gemm=8e4, attention=6e4, decode=1e5, round_us=300)
"""As measured on two cores."""


def _empty(*shape: int) -> np.ndarray:
    return np.empty(shape, np.float32)


def _absorbed(
    inputs: Sequence[np.ndarray], pool: Pool, table: Any, run: Run, options: PrefillOptions
) -> Sequence[np.ndarray]:
    q_nope, q_rope, w_uk, w_uv = inputs
    mixed, lse = by_head(q_nope, w_uk), _empty(*q_nope.shape[:2])
    metadata = table, run.cached + run.new, totals_of(run.new), None
    decode(mixed, q_rope, pool, *metadata, options.scale, True, mixed, lse, options.window)
    return by_head(mixed, w_uv), lse


def _expanded(
    inputs: Sequence[np.ndarray], pool: Pool, table: Any, run: Run, options: PrefillOptions
) -> Sequence[np.ndarray]:
    q_nope, q_rope, w_uk, w_uv = inputs
    out, lse = _empty(*q_nope.shape[:2], w_uv.shape[2]), _empty(*q_nope.shape[:2])
    rounds, all_totals = run.rounds(options.budget), totals_of(run.new)
    for each in rounds:
        cu_q, cu_kv = totals_of(run.new[each.sequences]), totals_of(each.counts)
        latent, rope = _empty(cu_kv[-1], pool.latent_dim), _empty(cu_kv[-1], pool.rope_dim)
        cache.gather(pool, table[each.sequences], cu_kv, each.offsets, latent, rope)
        for head in range(0, len(w_uk), HEADS):
            heads = slice(head, head + HEADS)
            block = slice(all_totals[each.sequences.start], all_totals[each.sequences.stop]), heads
            k, v = by_head(latent[:, None], w_uk[heads].swapaxes(1, 2)), by_head(latent[:, None], w_uv[heads])
            k = np.concatenate([k, np.broadcast_to(rope[:, None], (*k.shape[:2], pool.rope_dim))], axis=2)
            part = np.empty_like(out[block]), np.empty_like(lse[block])
            q = np.concatenate([q_nope[block], q_rope[block]], axis=2)
            attention(q, k, v, cu_q, cu_kv, options.scale, each is rounds[-1], *part)
            merge_states(out[block], lse[block], *part, cu_q, each.ops, out[block], lse[block])
    return out, lse


@np.errstate(all="ignore")
def prefill(
    q_nope: np.ndarray,
    q_rope: np.ndarray,
    w_uk: np.ndarray,
    w_uv: np.ndarray,
    pool: Pool,
    table: Any,
    runs: Sequence[Run],
    options: PrefillOptions,
    out: np.ndarray,
    lse: np.ndarray,
) -> None:
    for run in runs:
        arguments = (q_nope[run.tokens], q_rope[run.tokens], w_uk, w_uv), pool, table[run.sequences], run, options
        out[run.tokens], lse[run.tokens] = (_absorbed if run.absorbed else _expanded)(*arguments)
    padding = slice(runs[-1].tokens.stop if runs else 0, None)
    out[padding], lse[padding] = 0, -np.inf
