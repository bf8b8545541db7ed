"""Choosing a few keys for each query, and attending to those alone."""

from __future__ import annotations

from typing import Any

from .. import runtime
from ..cuda import decode as cuda_decode
from ..cuda import sparse as cuda
from ..kvcache.cache import PagedCache, pool_of
from ..reference import sparse as reference
from ..runtime import ExecContext
from ..specs import checks
from ..specs.metadata import AttentionMetadata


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
    queries = checks.floats(q, "q", ("tokens", "heads", pool.latent_dim))
    checks.count(queries.shape[1], "q's heads", 1)
    of_heads = checks.floats(weights, "weights", queries.shape[:2], "float32")
    metadata = AttentionMetadata.read(block_table, seq_lens, cu_q_lens, tree_mask)
    with ExecContext({"q": queries, "weights": of_heads, "cache": pool.latent, **metadata._asdict()}) as ctx:
        metadata.check(ctx, pool, queries.shape[0], "q")
        out = ctx.empty((queries.shape[0], k), "int32")
        if ctx.on_host:
            reference.select_slots(queries.numpy(), of_heads.numpy(), pool, *metadata, out.numpy())
        else:
            cuda.select_slots(ctx, queries, of_heads, pool, *metadata, out)
        return ctx.result(out)


def sparse_decode(
    q_latent: Any, q_rope: Any, cache: PagedCache, slots: Any, *, scale: float, out: Any = None
) -> tuple[Any, Any]:
    """`decode`, with each query attending to its own `slots [T, k]`. Negative ones are skipped, wherever they stand."""
    pool, scale = pool_of(cache), checks.real(scale, "scale")
    q = checks.floats(q_latent, "q_latent", ("tokens", "heads", pool.latent_dim))
    rope = checks.rope_part(q_rope, "q_rope", q, pool.rope_dim)
    given, chosen = checks.output(out, "out", q.dtype, q.shape), runtime.integers(slots, "slots", 2)
    checks.shape(chosen, "slots", (q.shape[0], chosen.shape[1]))
    inputs = {"q_latent": q, "q_rope": rope, "slots": chosen}
    checks.apart("out", given, inputs | pool.named, ["q_latent"])
    with ExecContext({**inputs, "cache": pool.latent, "out": given}) as ctx:
        checks.slots(ctx, chosen, pool.num_pages * pool.page_size)
        result, lse = given or ctx.empty(q.shape, q.dtype), ctx.empty(q.shape[:2], "float32")
        if ctx.on_host:
            reference.sparse_decode(q.numpy(), rope.numpy(), pool, chosen, scale, result.numpy(), lse.numpy())
        else:
            cuda_decode.decode(ctx, q, rope, pool, chosen, None, None, None, scale, False, result, lse, sparse=True)
        return out if given else ctx.result(result), ctx.result(lse)
