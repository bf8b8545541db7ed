"""Causal attention of many new tokens over the paged cache, in bounded memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import runtime
from ..cuda import prefill as cuda
from ..kvcache.cache import PagedCache, pool_of
from ..reference import prefill as reference
from ..runtime import ITEM_BYTES, ExecContext
from ..specs import checks, chunks
from ..specs.options import PrefillOptions
from . import row_ops

DEFAULT_BYTES = 2**30
"""Of gathered and expanded rows in a round, where no budget is given."""


def prefill(
    q_nope: Any,
    q_rope: Any,
    w_uk: Any,
    w_uv: Any,
    cache: PagedCache,
    block_table: Any,
    seq_lens: Any,
    cu_q_lens: Any,
    *,
    scale: float,
    budget: int | None = None,
    out: Any = None,
    form: str | None = None,
    sinks: Any = None,
    window: int | None = None,
) -> tuple[Any, Any]:
    """Causal attention of the new tokens over their sequences, with k = [latent . w_uk^T, rope], v = latent . w_uv.

    Cached tokens are gathered, expanded, attended and merged in rounds, so working memory follows `budget`
    and T, never the cached length. Device `seq_lens` or `cu_q_lens` synchronise once: pass `step.host`'s.

    Args:
        q_nope: [T, H, nope], the new tokens of all sequences, packed in order.
        q_rope: [T, H, rope]; may be None if the cache has no rope part.
        w_uk: [H, nope, latent], in the queries' dtype.
        w_uv: [H, latent, v], in the queries' dtype.
        cache: holds the new tokens already.
        block_table: [B, pages], each sequence's pages.
        seq_lens: [B], the new tokens included.
        cu_q_lens: [B + 1] running totals of new tokens. Tokens past the last total see no key.
        scale: of the scores.
        budget: cached tokens a round; by default as many as expand to 1 GiB.
        out: [T, H, v], written in place. It must not overlap the inputs.
        form: "expanded", or "absorbed" to go through `decode`. By default each sequence takes the cheaper.
        sinks, window: as in `decode`. With a window the form is absorbed.

    Returns:
        `out` in the queries' dtype, and float32 `lse [T, H]`.
    """
    pool = pool_of(cache)
    q = checks.floats(q_nope, "q_nope", ("tokens", "heads", "nope"))
    rope = checks.rope_part(q_rope, "q_rope", q, pool.rope_dim)
    tokens, heads, nope = q.shape
    w_uk = checks.floats(w_uk, "w_uk", (heads, nope, pool.latent_dim), q.dtype)
    w_uv = checks.floats(w_uv, "w_uv", (heads, pool.latent_dim, "v"), q.dtype)
    geometry = chunks.Geometry(heads, nope, pool.rope_dim, w_uv.shape[2], pool.latent_dim)
    shape = tokens, heads, geometry.value
    given = checks.output(out, "out", q.dtype, shape)
    table = runtime.integers(block_table, "block_table", 2, lenient=True)
    lens, totals = runtime.integers(seq_lens, "seq_lens"), runtime.integers(cu_q_lens, "cu_q_lens")
    checks.batch(table, lens, totals)
    token_bytes = (heads * (nope + geometry.value) + pool.latent_dim + pool.rope_dim) * ITEM_BYTES[q.dtype]
    budget = max(DEFAULT_BYTES // token_bytes, 1) if budget is None else budget
    options = PrefillOptions.checked(scale, budget, form, window)
    of_heads = None if sinks is None else checks.floats(sinks, "sinks", (heads,), "float32")

    data = {"q_nope": q, "q_rope": rope, "w_uk": w_uk, "w_uv": w_uv, "sinks": of_heads}
    inputs = {**data, "block_table": table, "seq_lens": lens, "cu_q_lens": totals}
    checks.apart("out", given, inputs | pool.named)
    with ExecContext({**inputs, "cache": pool.latent, "out": given}) as ctx:
        lengths, new = ctx.download(lens, "seq_lens"), ctx.download(totals, "cu_q_lens")
        new = checks.totals(new, "cu_q_lens", tokens)
        checks.sequences(ctx, table, lengths, pool.page_size, pool.num_pages)
        for index in np.flatnonzero(lengths < new)[:1]:
            raise ValueError(
                f"seq_lens: expected at least the {new[index]} new tokens at index {index}, got {lengths[index]}"
            )
        rates = reference.RATES if ctx.on_host else cuda.rates(ctx, pool, geometry, q.dtype)
        runs = chunks.runs(lengths - new, new, geometry, options.budget, rates, options.form) if heads else []
        result, lse = given or ctx.empty(shape, q.dtype), ctx.empty(shape[:2], "float32")
        if ctx.on_host:
            values = q.numpy(), rope.numpy(), w_uk.numpy(), w_uv.numpy()
            reference.prefill(*values, pool, table, runs, options, result.numpy(), lse.numpy())
        else:
            cuda.prefill(ctx, q, rope, w_uk, w_uv, pool, table, runs, options, result, lse)
        row_ops.gate(ctx, result, lse, of_heads)
        return out if given else ctx.result(result), ctx.result(lse)
