"""Attention of a few new tokens over the paged cache, in the absorbed form."""

from __future__ import annotations

from typing import Any

from .. import runtime
from ..cuda import decode as cuda
from ..kvcache.cache import PagedCache, pool_of
from ..reference import decode as reference
from ..runtime import ExecContext, Repeat
from ..runtime.switches import options
from ..specs import checks
from ..specs.metadata import AttentionMetadata

_MOST_LAYOUTS = 256


def decode(
    q_latent: Any,
    q_rope: Any,
    cache: PagedCache,
    block_table: Any,
    seq_lens: Any,
    *,
    scale: float,
    cu_q_lens: Any = None,
    causal: bool = True,
    tree_mask: Any = None,
    out: Any = None,
    shared_prefix: int = 0,
    batch_invariant: bool = False,
    fp8_queries: bool = False,
) -> tuple[Any, Any]:
    """softmax(scale * (q_latent . latent + q_rope . rope)) . latent over each sequence's cached rows.

    Args:
        q_latent: [T, H, latent], the new tokens of all sequences, packed in order.
        q_rope: [T, H, rope]; may be None if the cache has no rope part.
        cache: holds the new tokens already.
        block_table: [B, pages], each sequence's pages.
        seq_lens: [B], the new tokens included.
        scale: of the scores.
        cu_q_lens: [B + 1] running totals of new tokens; by default each sequence has T / B.
            Tokens past the last total see no key.
        causal: of n queries on L keys, query j sees keys 0 to L - n + j.
        tree_mask: [T] masks of 64 bits that replace `causal`: a query sees every older key, and
            its sequence's new token i if bit i is set.
        out: [T, H, latent], written in place. It may be `q_latent`, and must not overlap the inputs otherwise.
        shared_prefix: so many leading tokens lie on the same pages in every sequence, before its new ones, and
            are then read once for all. `step.shared_prefix` has it.
        batch_invariant: makes a sequence's results the same to the bit, whatever else is in the batch.
        fp8_queries: on an `fp8` cache, lets the queries be rounded to fp8 where that is quicker.

    Returns:
        `out` in the queries' dtype, and float32 `lse [T, H]`, the natural log of the sum of
        exp(scale * score). A query that sees no key gives 0 and -inf.
    """
    pool, scale, causal = pool_of(cache), checks.real(scale, "scale"), bool(causal) and tree_mask is None
    prefix, invariant, rounds = checks.count(shared_prefix, "shared_prefix"), bool(batch_invariant), bool(fp8_queries)
    if prefix and invariant:
        raise ValueError(f"shared_prefix: expected 0 if batch_invariant, as it depends on the batch, got {prefix}")
    if rounds and pool.format.name != "fp8":
        raise ValueError(f"fp8_queries: expected False, since the cache's format is {pool.format.name}, got True")
    sources = q_latent, q_rope, block_table, seq_lens, cu_q_lens, tree_mask, out
    layouts, addresses = runtime.layout_key(*sources)
    repeats = layouts and not (prefix or options.debug)
    key = (layouts, causal, invariant, rounds, options.portable) if repeats else None
    if (earlier := pool.decodes.get(key)) and (results := earlier.again(sources, addresses, scale)):
        return results  # type: ignore[no-any-return]

    q = checks.floats(q_latent, "q_latent", ("tokens", "heads", pool.latent_dim))
    rope = checks.rope_part(q_rope, "q_rope", q, pool.rope_dim)
    given = checks.output(out, "out", q.dtype, q.shape)
    metadata = AttentionMetadata.read(block_table, seq_lens, cu_q_lens, tree_mask)

    inputs = {"q_latent": q, "q_rope": rope, **metadata._asdict()}
    checks.apart("out", given, inputs | pool.named, ["q_latent"])
    with ExecContext({**inputs, "cache": pool.latent, "out": given}) as ctx:
        metadata.check(ctx, pool, q.shape[0], "q_latent")
        if prefix:
            metadata.check_prefix(ctx, pool, q.shape[0], prefix)
        result, lse = given or ctx.empty(q.shape, q.dtype), ctx.empty(q.shape[:2], "float32")
        arguments = ctx, q, rope, pool, *metadata, scale, causal, result, lse
        if ctx.on_host:
            reference.decode(q.numpy(), rope.numpy(), pool, *metadata, scale, causal, result.numpy(), lse.numpy())
        elif prefix:
            cuda.decode_on_prefix(*arguments, prefix=prefix, fp8_queries=rounds)
        elif (call := cuda.decode(*arguments, invariant=invariant, fp8_queries=rounds)) and key and not earlier:
            if len(pool.decodes) >= _MOST_LAYOUTS:
                pool.decodes.clear()
            call.repeat, pool.decodes[key] = Repeat(ctx, [q, rope, *metadata, given], pool.parts, result, lse), call
        return out if given else ctx.result(result), ctx.result(lse)
