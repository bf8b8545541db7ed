"""Attention with FlashMLA's shapes and conventions, on arrays of any library. Errors name FlashMLA's arguments.

There a cache is a tensor that comes with every call, so here it is an argument like the queries: a replay moves the
launches to its address. One recorded call thus serves all layers of a model, and nothing keeps a cache alive.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .. import runtime
from ..cuda import attention as cuda_attention
from ..kvcache.cache import PagedCache, pool_of
from ..runtime import Array, ExecContext, Integers, LaunchCache
from ..specs import checks
from ..specs.formats import E4M3
from ..specs.metadata import AttentionMetadata, DecodeArrays, Selection
from ..specs.options import AttentionOptions, DecodeOptions, SparseOptions
from ..specs.pool import Pool
from . import attention as attention_op
from . import axes
from . import decode as decode_op
from . import sparse as sparse_op

_FP8_ROWS = {(576, 512): ("fp8_grouped", 656), (512, 512): ("fp8_v4", 584)}
"""The format and the bytes of a row, by the widths of keys and values."""
_SELECTIONS = ("k_cache", "indices", "topk_length"), ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length")
_decodes, _prefills = LaunchCache(), LaunchCache()


class Options(NamedTuple):
    """Of a call on latent rows. A `scale` of None stands for the default."""

    value_dim: int
    scale: float | None
    causal: bool = False
    fp8: bool = False

    def scale_for(self, q: Array) -> float:
        return float(q.shape[-1] ** -0.5) if self.scale is None else self.scale


def dense_decode(options: Options, *sources: Any) -> tuple[Any, ...]:
    """On q, k_cache, block_table and cache_seqlens. Gives `out [B, n, H, value]` and `lse [B, n, H]`."""
    return _decodes.call(functools.partial(_dense_decode, options), sources, ("dense", options), ())


def sparse_decode(options: Options, *sources: Any) -> tuple[Any, ...]:
    """Likewise on q, attn_sink, and the arguments in `_SELECTIONS`."""
    return _decodes.call(functools.partial(_sparse_decode, options), sources, ("sparse", options), ())


def sparse_prefill(options: Options, *sources: Any) -> tuple[Any, ...]:
    """On q, kv, indices, attn_sink and topk_length. Gives `out [T, H, value]`, `max_logits` and `lse [T, H]`."""
    return _prefills.call(functools.partial(_sparse_prefill, options), sources, ("sparse", options), ())


def varlen(names: tuple[str, ...], scale: float | None, causal: bool, ragged: bool, *sources: Any) -> tuple[Any, ...]:
    """On q, k, v and the totals of queries and keys, by these `names`. Unless `ragged`, all lengths are equal."""
    key = "varlen", scale, causal, ragged
    return _prefills.call(functools.partial(_varlen, names, scale, causal, ragged), sources, key, ())


# ---- Checks


def _queries(source: object, sizes: tuple[str, ...], options: Options, value_name: str) -> Array:
    q = checks.floats(source, "q", (*sizes, "heads", "width"))
    width, value = q.shape[-1], options.value_dim
    if options.fp8 and (width, value) not in _FP8_ROWS:
        raise ValueError(f"q and {value_name}: expected widths of 576 or 512, and 512, on fp8, got {width} and {value}")
    checks.count(value, value_name, 1, width)
    if q.device != runtime.HOST and (width % 16 or value % 16 or value > 512 or width > value + 128):
        raise ValueError(
            f"q and {value_name}: expected widths that are multiples of 16, with values of up to 512 and keys up to "
            f"128 wider, on a GPU, got {width} and {value}"
        )
    return q


def _check_groups(heads: int, kv_heads: int, name: str) -> None:
    if not kv_heads or heads % kv_heads:
        raise ValueError(f"{name}: expected a number of heads that divides the queries' {heads}, got {kv_heads}")


def _rows(source: object, name: str, q: Array, options: Options, kv_heads: int | str = "kv_heads") -> Array:
    rows, width = runtime.view(source, name), q.shape[-1]
    if options.fp8:
        width = _FP8_ROWS[width, options.value_dim][1]
        if rows.dtype not in (E4M3, "uint8", "int8"):
            raise TypeError(f"{name}: expected {E4M3}, uint8 or int8, since is_fp8_kvcache is True, got {rows.dtype}")
    elif rows.dtype != q.dtype:
        raise TypeError(f"{name}: expected {q.dtype}, as in q, since is_fp8_kvcache is False, got {rows.dtype}")
    checks.in_place(checks.axes(rows, name, ("pages", "page_size", kv_heads, width)), name)
    _check_groups(q.shape[-2], rows.shape[2], name)
    if options.fp8 and width == 584 and (rows.shape[2] > 1 or (rows.shape[1] > 1 and rows.strides[1] != width)):
        raise ValueError(
            f"{name}: expected contiguous pages of one head, since a page's scales follow all its rows, "
            f"got shape {rows.shape} with byte strides {rows.strides}"
        )
    return rows


def _integers(source: object, name: str, sizes: tuple[int | str, ...], lenient: bool = False) -> Integers:
    return checks.axes(runtime.integers(source, name, len(sizes), lenient=lenient), name, sizes)


def _lens(source: object, name: str, q: Array) -> Integers | None:
    return None if source is None else _integers(source, name, q.shape[:1])


def _sinks(source: object, q: Array) -> Array | None:
    return None if source is None else checks.floats(source, "attn_sink", q.shape[-2:-1], "float32")


# ---- Latent rows


def _pool(ctx: ExecContext, rows: Array, head: int, q: Array, options: Options) -> Pool:
    if 0 in rows.shape[:2]:  # a pool has at least one row, which `_within` keeps from being attended to
        rows = ctx.empty((1, 1, *rows.shape[2:]), rows.dtype)
    format = _FP8_ROWS[q.shape[-1], options.value_dim][0] if options.fp8 else None
    return pool_of(PagedCache.from_rows(rows.at(2, head), latent_dim=options.value_dim, format=format))


def _within(table: Integers, rows: Array) -> Integers:
    """A table of pages or slots, without its columns if there are no rows."""
    if 0 not in rows.shape[:2]:
        return table
    return table.narrowed(1, 0, 0) if isinstance(table, Array) else table[:, :0]


def _call(q: Array, out: Array, lse: Array, sinks: Array | None = None, maxima: Array | None = None) -> DecodeArrays:
    width, value = q.shape[2], out.shape[2]
    return DecodeArrays(q.narrowed(2, 0, value), q.narrowed(2, value, width - value), out, lse, sinks, maxima, True)


def _results(ctx: ExecContext, q: Array, value_dim: int) -> tuple[Array, Array]:
    return ctx.empty((*q.shape[:-1], value_dim), q.dtype), ctx.empty(q.shape[:-1], "float32")


def _dense_decode(options: Options, q: Any, k_cache: Any, block_table: Any, cache_seqlens: Any) -> tuple[Any, Any]:
    q = _queries(q, ("batch", "tokens"), options, "head_dim_v")
    rows = _rows(k_cache, "k_cache", q, options)
    table = _within(_integers(block_table, "block_table", (q.shape[0], "pages"), lenient=True), rows)
    seq_lens = _integers(cache_seqlens, "cache_seqlens", q.shape[:1])
    with ExecContext({"q": q, "k_cache": rows, "block_table": table, "cache_seqlens": seq_lens}) as ctx:
        checks.sequences(ctx, table, seq_lens, rows.shape[1], rows.shape[0], "cache_seqlens")
        out, lse = _results(ctx, q, options.value_dim)
        groups, metadata = axes.HeadGroups(rows.shape[2], 0), AttentionMetadata(table, seq_lens, None, None)
        settings = DecodeOptions(options.scale_for(q), options.causal)
        with groups.dense_parts(ctx, axes.packed(ctx, lse)) as lses:
            parts = zip(groups.parts(axes.packed(ctx, q)), groups.parts(axes.packed(ctx, out)), lses, strict=True)
            for head, part in enumerate(parts):
                decode_op.run(ctx, _call(*part), _pool(ctx, rows, head, q, options), metadata, settings)
        return ctx.result(out), ctx.result(lse)


class _Chosen(NamedTuple):
    """A selection in a cache that has an axis of kv heads, with `slots` for each head."""

    rows: Array
    slots: Sequence[Integers]
    lens: Integers | None


def _attend_sparsely(
    ctx: ExecContext, options: Options, q: Array, chosen: Sequence[_Chosen], sinks: Array | None,
    out: Array, lse: Array, maxima: Array | None = None,
) -> None:  # fmt: skip
    groups, settings = axes.HeadGroups(chosen[0].rows.shape[2], 0), SparseOptions(options.scale_for(q))
    with groups.dense_parts(ctx, lse) as lses, groups.dense_parts(ctx, maxima) as each_maxima:
        for head, part in enumerate(zip(groups.parts(q), groups.parts(out), lses, strict=True)):
            own_sinks = sinks and sinks.split(0, groups.kv_heads).at(0, head)
            call = _call(*part, own_sinks, maxima and each_maxima[head])
            selections = [
                Selection(_pool(ctx, rows, head, q, options), _within(slots[head], rows), lens)
                for rows, slots, lens in chosen
            ]
            sparse_op.run_sparse_decode(ctx, call, selections, settings)


def _sparse_decode(options: Options, q: Any, attn_sink: Any, *sources: Any) -> tuple[Any, Any]:
    q = _queries(q, ("batch", "tokens"), options, "head_dim_v")
    sinks, (*_, extra, extra_indices, extra_lens) = _sinks(attn_sink, q), sources
    if extra is None and not (extra_indices is extra_lens is None):
        raise ValueError("extra_k_cache: expected one, since its indices or lengths are given, got None")
    if extra is not None and extra_indices is None:
        raise ValueError("extra_indices_in_kvcache: expected a tensor, since extra_k_cache is given, got None")
    inputs: dict[str, Integers | None] = {"q": q, "attn_sink": sinks}
    given: list[tuple[Array, Integers, Integers | None]] = []
    for names, (cache, indices, lens) in zip(_SELECTIONS, (sources[:3], sources[3:]), strict=True):
        if cache is not None or not given:
            rows = _rows(cache, names[0], q, options, given[0][0].shape[2] if given else "kv_heads")
            given.append((rows, _integers(indices, names[1], (*q.shape[:2], "topk")), _lens(lens, names[2], q)))
            inputs |= zip(names, given[-1], strict=True)
    with ExecContext(inputs) as ctx:
        out, lse = _results(ctx, q, options.value_dim)
        chosen = [_Chosen(rows, [axes.packed_integers(ctx, own)] * rows.shape[2], lens) for rows, own, lens in given]
        _attend_sparsely(ctx, options, axes.packed(ctx, q), chosen, sinks, axes.packed(ctx, out), axes.packed(ctx, lse))
        return ctx.result(out), ctx.result(lse)


def _sparse_prefill(options: Options, q: Any, kv: Any, indices: Any, attn_sink: Any, topk_length: Any) -> Any:
    q = _queries(q, ("tokens",), options, "d_v")
    kv = checks.in_place(checks.floats(kv, "kv", ("keys", "kv_heads", q.shape[2]), q.dtype), "kv")
    _check_groups(q.shape[1], kv_heads := kv.shape[1], "kv")
    slots = _integers(indices, "indices", (q.shape[0], kv_heads, "topk"))
    sinks, lens = _sinks(attn_sink, q), _lens(topk_length, "topk_length", q)
    with ExecContext({"q": q, "kv": kv, "indices": slots, "attn_sink": sinks, "topk_length": lens}) as ctx:
        (out, lse), maxima = _results(ctx, q, options.value_dim), ctx.empty(q.shape[:2], "float32")
        pages = replace(kv, shape=(kv.shape[0], 1, *kv.shape[1:]), strides=(kv.strides[0], *kv.strides))
        by_head = [slots.at(1, head) if isinstance(slots, Array) else slots[:, head] for head in range(kv_heads)]
        _attend_sparsely(ctx, options, q, [_Chosen(pages, by_head, lens)], sinks, out, lse, maxima)
        return ctx.result(out), ctx.result(maxima), ctx.result(lse)


# ---- Expanded keys and values


def _totals(ctx: ExecContext, given: Integers, name: str, tokens: int, ragged: bool) -> Integers:
    if ragged:
        if (values := checks.known(ctx, given, name)) is not None:
            checks.totals(values, name, tokens)
        return given
    batch = given.shape[0] - 1
    if tokens % batch if batch else tokens:
        raise ValueError(f"is_varlen: expected True, since {name} cuts {tokens} tokens into {batch} parts, got False")
    return np.arange(batch + 1) * (tokens // max(batch, 1))


def _varlen(names: tuple[str, ...], scale: float | None, causal: bool, ragged: bool, *sources: Any) -> tuple[Any, Any]:
    q = checks.floats(sources[0], names[0], ("tokens", "heads", "width"))
    k = checks.floats(sources[1], names[1], ("keys", "kv_heads", q.shape[2]), q.dtype)
    v = checks.floats(sources[2], names[2], (*k.shape[:2], "width"), q.dtype)
    _check_groups(q.shape[1], k.shape[1], names[1])
    checks.count(q.shape[2], f"{names[0]}'s width", 1)
    q_totals = checks.some_totals(sources[3], names[3])
    kv_totals = _integers(sources[4], names[4], q_totals.shape)
    with ExecContext(dict(zip(names, (q, k, v, q_totals, kv_totals), strict=True))) as ctx:
        if not ctx.on_host:
            cuda_attention.Widths(q.shape[2], 0, v.shape[2]).check(names[0], names[2])
        q_totals = _totals(ctx, q_totals, names[3], q.shape[0], ragged)
        kv_totals = _totals(ctx, kv_totals, names[4], k.shape[0], ragged)
        options = AttentionOptions(q.shape[2] ** -0.5 if scale is None else scale, causal)
        (out, lse), groups = _results(ctx, q, v.shape[2]), axes.HeadGroups(k.shape[1], 1)
        with groups.dense_parts(ctx, lse) as lses:
            for its_q, its_out, its_lse in zip(groups.parts(q), groups.parts(out), lses, strict=True):
                attention_op.run(ctx, its_q, k, v, q_totals, kv_totals, options, its_out, its_lse)
        return ctx.result(out), ctx.result(lse)
