"""Choosing a few keys for each query, and attending to those alone."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import runtime
from ..cuda import sparse as cuda
from ..cuda import sparse_decode as cuda_decode
from ..kvcache.cache import PagedCache, pool_of
from ..reference import sparse as reference
from ..runtime import Array, ExecContext
from ..specs import checks
from ..specs.formats import E4M3
from ..specs.metadata import AttentionMetadata, DecodeArrays, Selection
from ..specs.options import SparseOptions
from ..specs.pool import Pool


def select_top_k(scores: Any, k: int, *, lens: Any = None) -> Any:
    """The int32 positions [rows, k] of the largest `scores [rows, n]`, among each row's first `lens[row]`.

    Ties go to the lower position, and NaN ranks last. The positions ascend, and -1 pads a row that has fewer than k.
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
    fp8_queries: bool = False,
) -> Any:
    """The indexer's choice: for each query, the int32 slots [T, k] of the visible keys that score highest.

    A score is the sum over heads of weight * relu(q . key). Ties go to the earlier key. The slots come in the
    order of their tokens, and -1 pads. The other arguments are as in `decode`, and the mask is causal.

    Args:
        q: [T, heads, width]. On fp8 keys it may be fp8 too, with its scales folded into `weights`.
        weights: float32 [T, heads].
        cache: holds the indexer's keys, the new ones included, as latents with no rope part.
        fp8_queries: on fp8 keys, lets each head of a query be rounded to fp8 where that is quicker.
    """
    pool, k, rounds = pool_of(cache), checks.count(k, "k"), bool(fp8_queries)
    if pool.rope_dim:
        raise ValueError(f"cache: expected keys with no rope part, got a rope_dim of {pool.rope_dim}")
    if rounds and pool.latent.dtype != E4M3:
        raise ValueError(f"fp8_queries: expected False, since the cache's format is {pool.format.name}, got True")
    sources = None, q, weights, block_table, seq_lens, cu_q_lens, tree_mask
    select = functools.partial(_select_slots, pool, k, rounds)
    return pool.launches.call(select, sources, ("select_slots", k, rounds), pool.parts)[0]


def select_slots_into(
    out: Any, q: Any, weights: Any, cache: PagedCache, block_table: Any, seq_lens: Any, cu_q_lens: Any
) -> None:
    """`select_slots` for an engine that has a buffer for them: dense int32 [T, k]."""
    slots = checks.writable(checks.axes(runtime.view(out, "out"), "out", (q.shape[0], "k")), "out")
    if slots.dtype != "int32" or slots.extent() != (slots.ptr, 4 * math.prod(slots.shape)):
        raise ValueError(f"out: expected dense int32, got {slots.dtype} with byte strides {slots.strides}")
    _select_slots(pool_of(cache), slots.shape[1], False, slots, q, weights, block_table, seq_lens, cu_q_lens, None)


def _select_slots(
    pool: Pool, k: int, fp8_queries: bool, out: Array | None, q: Any, weights: Any, *step: Any
) -> tuple[Any]:
    queries = runtime.view(q, "q")
    if not queries.dtype == pool.latent.dtype == E4M3:
        checks.float_dtype(queries.dtype, "q")
    checks.axes(queries, "q", ("tokens", "heads", pool.latent_dim))
    checks.count(queries.shape[1], "q's heads", 1)
    of_heads = checks.floats(weights, "weights", queries.shape[:2], "float32")
    metadata = AttentionMetadata.read(*step)
    metadata.check_shapes(queries.shape[0], "q")
    with ExecContext(
        {"q": queries, "weights": of_heads, "cache": pool.latent, "out": out, **metadata._asdict()}
    ) as ctx:
        metadata.check_values(ctx, pool, queries.shape[0])
        slots = run_select_slots(ctx, queries, of_heads, pool, metadata, k, fp8_queries, out)
        return (out or ctx.result(slots),)


def run_select_slots(
    ctx: ExecContext,
    q: Array,
    weights: Array,
    keys: Pool,
    metadata: AttentionMetadata,
    k: int,
    fp8_queries: bool = False,
    out: Array | None = None,
) -> Array:
    """On arguments that have been checked. Keys that pool several tokens fill their pages, and take no `tree_mask`."""
    out = out or ctx.empty((q.shape[0], k), "int32")
    if ctx.on_host:
        reference.select_slots(q.numpy(), weights.numpy(), keys, *metadata, out.numpy())
    else:
        cuda.select_slots(ctx, q, weights, keys, metadata, out, fp8_queries)
    return out


def sparse_decode(
    q_latent: Any,
    q_rope: Any,
    cache: PagedCache,
    slots: Any,
    *,
    scale: float,
    out: Any = None,
    lens: Any = None,
    sinks: Any = None,
    extra_cache: PagedCache | None = None,
    extra_slots: Any = None,
    extra_lens: Any = None,
    batch_invariant: bool = False,
) -> tuple[Any, Any]:
    """`decode`, with each query attending to its own `slots [T, k]`. Negative ones are skipped, wherever they stand.

    Args:
        lens: [T], how many of each query's leading slots count. The others may be anything.
        sinks: float32 [H], an unscaled logit for each head that joins the softmax's denominator, and so `lse`.
        extra_cache: a second cache of the same format, widths and scale, whose rows join the same softmax.
        extra_slots: [T, any number], the queries' slots in `extra_cache`.
        extra_lens: [T], as `lens`, for `extra_slots`.
        batch_invariant: makes a query's results the same to the bit, whatever else is in the batch.
    """
    pools, options = pools_of(cache, extra_cache), SparseOptions.checked(scale, batch_invariant)
    sources = q_latent, q_rope, slots, lens, sinks, extra_slots, extra_lens, out
    key = "sparse_decode", options, *(pool.identity for pool in pools[1:])
    kept = [part for pool in pools for part in pool.parts]
    return pools[0].launches.call(functools.partial(_sparse_decode, pools, options), sources, key, kept, out=7)


def pools_of(cache: object, extra_cache: object) -> list[Pool]:
    """One kernel reads both caches, so their rows must be of one kind."""
    pool = pool_of(cache)
    if extra_cache is None:
        return [pool]
    extra = pool_of(extra_cache, "extra_cache")
    kinds = [
        f"{each.format.name} rows of {each.latent_dim} + {each.rope_dim} {each.rope.dtype}" for each in (pool, extra)
    ]
    if kinds[0] != kinds[1]:
        raise ValueError(f"extra_cache: expected {kinds[0]}, as in cache, got {kinds[1]}")
    if pool.scale != extra.scale:
        raise ValueError(f"extra_cache: expected a scale of {pool.scale}, as in cache, got {extra.scale}")
    return [pool, extra]


class Arguments(NamedTuple):
    q_latent: Array
    q_rope: Array
    selections: list[Selection]
    sinks: Array | None
    out: Array | None


_PREFIXES = "", "extra_"
"""Of the names of each selection's arguments."""


def check_shapes(
    pools: Sequence[Pool],
    q_latent: Any,
    q_rope: Any,
    slots: Any,
    lens: Any,
    sinks: Any,
    extra_slots: Any,
    extra_lens: Any,
    out: Any = None,
) -> Arguments:
    """All checks of `sparse_decode` that read no array, and so can be made while a function is traced."""
    if len(pools) == 1 and not (extra_slots is extra_lens is None):
        raise ValueError("extra_cache: expected one, since extra_slots or extra_lens is given, got None")
    if len(pools) == 2 and extra_slots is None:
        raise ValueError("extra_slots: expected an array, since extra_cache is given, got None")
    q = checks.floats(q_latent, "q_latent", ("tokens", "heads", pools[0].latent_dim))
    rope, selections = checks.rope_part(q_rope, "q_rope", q, pools[0].rope_dim), []
    for pool, prefix, own, limits in zip(pools, _PREFIXES, (slots, extra_slots), (lens, extra_lens), strict=False):
        own = runtime.integers(own, f"{prefix}slots", 2)
        checks.shape(own, f"{prefix}slots", (q.shape[0], own.shape[1]))
        if limits is not None:
            checks.shape(limits := runtime.integers(limits, f"{prefix}lens"), f"{prefix}lens", q.shape[:1])
        selections.append(Selection(pool, own, limits))
    of_heads = None if sinks is None else checks.floats(sinks, "sinks", q.shape[1:2], "float32")
    return Arguments(q, rope, selections, of_heads, checks.output(out, "out", q.dtype, q.shape))


def _check_values(ctx: ExecContext, selection: Selection, prefix: str) -> None:
    pool, slots, lens = selection
    if (limits := checks.known(ctx, lens, f"{prefix}lens")) is not None:
        checks.within(limits, f"{prefix}lens", 0, slots.shape[1], f"the width of {prefix}slots")
    if (lens is None or limits is not None) and (values := checks.known(ctx, slots, f"{prefix}slots")) is not None:
        counted = values if limits is None else values[np.arange(slots.shape[1]) < limits[:, None]]
        checks.slots(ctx, counted, pool.num_pages * pool.page_size, f"{prefix}slots")


def _sparse_decode(pools: Sequence[Pool], options: SparseOptions, *sources: Any) -> tuple[Any, Any]:
    q, rope, selections, sinks, given = check_shapes(pools, *sources)
    inputs: dict[str, Any] = {"q_latent": q, "q_rope": rope, "sinks": sinks}
    for prefix, (pool, slots, lens) in zip(_PREFIXES, selections, strict=False):
        inputs |= {f"{prefix}slots": slots, f"{prefix}lens": lens, f"{prefix}cache": pool.latent}
        checks.apart("out", given, {name.replace("cache", f"{prefix}cache"): part for name, part in pool.named.items()})
    checks.apart("out", given, inputs, ["q_latent"])
    with ExecContext({**inputs, "out": given}) as ctx:
        for prefix, selection in zip(_PREFIXES, selections, strict=False):
            _check_values(ctx, selection, prefix)
        out, lse = given or ctx.empty(q.shape, q.dtype), ctx.empty(q.shape[:2], "float32")
        run_sparse_decode(ctx, DecodeArrays(q, rope, out, lse, sinks), selections, options)
        return sources[-1] if given else ctx.result(out), ctx.result(lse)


def run_sparse_decode(
    ctx: ExecContext, call: DecodeArrays, selections: Sequence[Selection], options: SparseOptions
) -> None:
    """On arguments that have been checked."""
    if ctx.on_host:
        reference.sparse_decode(call, selections, options.scale)
    else:
        cuda_decode.sparse_decode(ctx, call, selections, options)
