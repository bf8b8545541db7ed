"""Choosing a few keys for each query, and attending to those alone."""

from __future__ import annotations

import functools
from typing import Any

from .. import runtime
from ..cuda import decode as cuda_decode
from ..cuda import sparse as cuda
from ..kvcache.cache import PagedCache, pool_of
from ..reference import sparse as reference
from ..runtime import Array, ExecContext, Integers
from ..specs import checks
from ..specs.metadata import AttentionMetadata, DecodeArrays
from ..specs.options import DecodeOptions
from ..specs.pool import Pool


def select_top_k(scores: Any, k: int, *, lens: Any = None) -> Any:
    """The int32 positions [rows, k] of the largest `scores [rows, n]`, among each row's first `lens[row]`.

    Ties go to the lower position, and NaN ranks last. The order is free, and -1 pads a row that has fewer than k.
    """
    given, k = checks.floats(scores, "scores", ("rows", "n")), checks.count(k, "k")
    limits = None if lens is None else runtime.integers(lens, "lens")
    if limits is not None:
        checks.shape(limits, "lens", given.shape[:1])
    with ExecContext({"scores": given, "lens": limits}) as ctx:
        if (values := checks.known(ctx, limits, "lens")) is not None:
            checks.within(values, "lens", 0, given.shape[1], "the length of a row")
        out = ctx.empty((given.shape[0], k), "int32")
        if ctx.on_host:
            reference.select_top_k(given.numpy(), limits, out.numpy())
        else:
            cuda.select_top_k(ctx, given, limits, out)
        return ctx.result(out)


def select_slots(
    q: Any,
    weights: Any,
    cache: PagedCache,
    block_table: Any,
    seq_lens: Any,
    k: int,
    *,
    cu_q_lens: Any = None,
    tree_mask: Any = None,
) -> Any:
    """The indexer's choice: for each query, the int32 slots [T, k] of the visible keys that score highest.

    A score is the sum over heads of weight * relu(q . key). Ties go to the earlier key, and -1 pads. The scores
    of only some queries exist at a time. The other arguments are as in `decode`, and the mask is causal.

    Args:
        q: [T, heads, width].
        weights: float32 [T, heads].
        cache: holds the indexer's keys, the new ones included, as latents with no rope part.
    """
    pool, k = pool_of(cache), checks.count(k, "k")
    if pool.rope_dim:
        raise ValueError(f"cache: expected keys with no rope part, got a rope_dim of {pool.rope_dim}")
    sources = q, weights, block_table, seq_lens, cu_q_lens, tree_mask
    return pool.launches.call(functools.partial(_select_slots, pool, k), sources, ("select_slots", k), pool.parts)[0]


def _select_slots(pool: Pool, k: int, q: Any, weights: Any, *step: Any) -> tuple[Any]:
    queries = checks.floats(q, "q", ("tokens", "heads", pool.latent_dim))
    checks.count(queries.shape[1], "q's heads", 1)
    of_heads = checks.floats(weights, "weights", queries.shape[:2], "float32")
    metadata = AttentionMetadata.read(*step)
    metadata.check_shapes(queries.shape[0], "q")
    with ExecContext({"q": queries, "weights": of_heads, "cache": pool.latent, **metadata._asdict()}) as ctx:
        metadata.check_values(ctx, pool, queries.shape[0])
        return (ctx.result(run_select_slots(ctx, queries, of_heads, pool, metadata, k)),)


def run_select_slots(
    ctx: ExecContext, q: Array, weights: Array, keys: Pool, metadata: AttentionMetadata, k: int
) -> Array:
    """On arguments that have been checked."""
    out = ctx.empty((q.shape[0], k), "int32")
    if ctx.on_host:
        reference.select_slots(q.numpy(), weights.numpy(), keys, *metadata, out.numpy())
    else:
        cuda.select_slots(ctx, q, weights, keys, metadata, out)
    return out


def sparse_decode(
    q_latent: Any, q_rope: Any, cache: PagedCache, slots: Any, *, scale: float, out: Any = None
) -> tuple[Any, Any]:
    """`decode`, with each query attending to its own `slots [T, k]`. Negative ones are skipped, wherever they stand."""
    pool, options = pool_of(cache), DecodeOptions(checks.real(scale, "scale"), causal=False)
    attend = functools.partial(_sparse_decode, pool, options)
    return pool.launches.call(attend, (q_latent, q_rope, slots, out), ("sparse_decode", options), pool.parts, out=3)


def _sparse_decode(
    pool: Pool, options: DecodeOptions, q_latent: Any, q_rope: Any, slots: Any, out: Any
) -> tuple[Any, Any]:
    q = checks.floats(q_latent, "q_latent", ("tokens", "heads", pool.latent_dim))
    rope = checks.rope_part(q_rope, "q_rope", q, pool.rope_dim)
    given, chosen = checks.output(out, "out", q.dtype, q.shape), runtime.integers(slots, "slots", 2)
    checks.shape(chosen, "slots", (q.shape[0], chosen.shape[1]))
    inputs = {"q_latent": q, "q_rope": rope, "slots": chosen}
    checks.apart("out", given, inputs | pool.named, ["q_latent"])
    with ExecContext({**inputs, "cache": pool.latent, "out": given}) as ctx:
        checks.slots(ctx, chosen, pool.num_pages * pool.page_size)
        result, lse = given or ctx.empty(q.shape, q.dtype), ctx.empty(q.shape[:2], "float32")
        run_sparse_decode(ctx, DecodeArrays(q, rope, result, lse), pool, chosen, options)
        return out if given else ctx.result(result), ctx.result(lse)


def run_sparse_decode(
    ctx: ExecContext, call: DecodeArrays, pool: Pool, slots: Integers, options: DecodeOptions
) -> None:
    """On arguments that have been checked."""
    if ctx.on_host:
        q_latent, q_rope, out, lse = (each.numpy() for each in call)
        reference.sparse_decode(q_latent, q_rope, pool, slots, options.scale, out, lse)
    else:
        cuda_decode.sparse_decode(ctx, call, pool, slots, options)
