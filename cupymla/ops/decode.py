"""Attention of a few new tokens over the paged cache, in the absorbed form."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from ..cuda import decode as cuda
from ..kvcache.cache import PagedCache, pool_of
from ..reference import decode as reference
from ..runtime import Array, ExecContext, Integers
from ..specs import checks
from ..specs.metadata import AttentionMetadata, DecodeArrays, read_prefix_groups
from ..specs.options import DecodeOptions
from ..specs.pool import Pool
from . import row_ops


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
    sinks: Any = None,
    window: int | None = None,
    prefix_groups: Any = None,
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
        sinks: float32 [H], an unscaled logit for each head that joins the softmax's denominator, and so `lse`.
        window: a query sees only so many of its keys, the latest ones. Its own counts.
        prefix_groups: `step.prefix_groups`, so that each group of sequences reads the prefix that it shares once. It
            replaces `shared_prefix`, and is not used beside `batch_invariant` or a `window`.

    Returns:
        `out` in the queries' dtype, and float32 `lse [T, H]`, the natural log of the sum of
        exp(scale * score). A query that sees no key gives 0 and -inf.
    """
    pool = pool_of(cache)
    options = DecodeOptions.checked(scale, causal, shared_prefix, batch_invariant, fp8_queries, window)
    sources = q_latent, q_rope, block_table, seq_lens, cu_q_lens, tree_mask, sinks, out, prefix_groups
    return pool.launches.call(
        functools.partial(_decode, pool, options), sources, ("decode", options), pool.parts, out=7
    )


class Arguments(NamedTuple):
    q_latent: Array
    q_rope: Array
    metadata: AttentionMetadata
    sinks: Array | None
    out: Array | None

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.q_latent.shape


def check_format(pool: Pool, fp8_queries: bool) -> None:
    if fp8_queries and pool.format.name != "fp8":
        raise ValueError(f"fp8_queries: expected False, since the cache's format is {pool.format.name}, got True")


def check_shapes(
    pool: Pool,
    options: DecodeOptions,
    q_latent: Any,
    q_rope: Any,
    block_table: Any,
    seq_lens: Any,
    cu_q_lens: Any,
    tree_mask: Any,
    sinks: Any,
    out: Any = None,
) -> Arguments:
    """All checks that read no array, and so can be made while a function is traced."""
    check_format(pool, options.fp8_queries)
    q = checks.floats(q_latent, "q_latent", ("tokens", "heads", pool.latent_dim))
    rope = checks.rope_part(q_rope, "q_rope", q, pool.rope_dim)
    given = checks.output(out, "out", q.dtype, q.shape)
    metadata = AttentionMetadata.read(block_table, seq_lens, cu_q_lens, tree_mask)
    metadata.check_shapes(q.shape[0], "q_latent")
    of_heads = None if sinks is None else checks.floats(sinks, "sinks", q.shape[1:2], "float32")
    return Arguments(q, rope, metadata, of_heads, given)


def _decode(pool: Pool, options: DecodeOptions, *sources: Any) -> tuple[Any, Any]:
    q, rope, metadata, sinks, given = checked = check_shapes(pool, options, *sources[:-1])
    groups = read_prefix_groups(sources[-1], metadata.seq_lens.shape[0])
    inputs = {"q_latent": q, "q_rope": rope, "sinks": sinks, "prefix_groups": groups, **metadata._asdict()}
    checks.apart("out", given, inputs | pool.named, ["q_latent"])
    with ExecContext({**inputs, "cache": pool.latent, "out": given}) as ctx:
        metadata.check_values(ctx, pool, q.shape[0])
        if options.shared_prefix:
            metadata.check_prefix(ctx, pool, q.shape[0], options.shared_prefix)
        if groups is not None:
            metadata.check_groups(ctx, pool, q.shape[0], groups)
        out, lse = given or ctx.empty(checked.out_shape, q.dtype), ctx.empty(q.shape[:2], "float32")
        run(ctx, DecodeArrays(q, rope, out, lse, sinks), pool, metadata, options, groups)
        return sources[-2] if given else ctx.result(out), ctx.result(lse)


def run(
    ctx: ExecContext, call: DecodeArrays, pool: Pool, metadata: AttentionMetadata, options: DecodeOptions,
    groups: Integers | None = None,
) -> None:  # fmt: skip
    """On arguments that have been checked."""
    if metadata.tree_mask is not None:
        options = options._replace(causal=False)
    if ctx.on_host:
        q_latent, q_rope, out, lse = (each.numpy() for each in call[:4])
        reference.decode(q_latent, q_rope, pool, *metadata, options.scale, options.causal, out, lse, options.window)
        if call.as_flash_mla:
            lse[lse == -np.inf] = np.inf
    else:
        cuda.decode(ctx, call._replace(sinks=None), pool, metadata, options, groups)
    row_ops.gate(ctx, call.out, call.lse, call.sinks)
