"""Launches a decode kernel, followed by decode_combine.cu."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ..runtime import ITEM_BYTES, ExecContext, Integers, toolkit
from ..specs import checks
from ..specs.metadata import AttentionMetadata, DecodeArrays, Selection
from ..specs.options import DecodeOptions, SparseOptions
from ..specs.pool import Pool
from . import inputs, merge, selection_lengths, tensor_maps, views
from .decode_kernels import FLOAT32, HOPPER, MOST_PIECES, PORTABLE, Kind, check_widths, choose, takes
from .jit import loader
from .jit.kernel import Kernel
from .jit.structs import struct_named

__all__ = ["FLOAT32", "HOPPER", "PORTABLE", "check_widths", "choose", "decode", "sparse_decode", "takes"]

_ARGS = struct_named("DecodeArgs")
_SPLIT_BYTES = 32
_DOUBLING = 1.7
"""What a variant's pass over a sequence costs, beside that of the one with half its rows."""
LEAST_SAVING = 2**15
"""Tokens that need not be read again, for a shared prefix to pay for its three further kernels."""
_BUSY_ROWS = 128
"""With so many query rows a sequence the tensor cores set the pace, and reading less gains nothing."""


class _Loaded(NamedTuple):
    """A variant's kernels on one device."""

    attend: Kernel
    combine: Kernel
    blocks: int
    rows: int
    partials: int
    """Rows of the workspace that the blocks' slots take."""


@functools.cache
def _load(kind: Kind, device: int) -> list[_Loaded]:
    """Every variant at once, so that no later batch has to wait for the compiler."""
    variants, loaded = kind.variants(), []
    loader.build_together(*{module for variant in variants for module in variant})
    for variant in variants:
        attend, parameters = variant.attend.kernel(variant.attend.name, device), variant.attend.parameters
        resident = 1 if kind.name == HOPPER else min(attend.blocks_per_multiprocessor(), 2)
        blocks = toolkit.multiprocessors(device) * resident // parameters["CLUSTER"] * parameters["CLUSTER"]
        combine = variant.combine.kernel("decode_combine", device)
        loaded.append(_Loaded(attend, combine, blocks, variant.rows, 2 * blocks * parameters["ROWS"]))
    return loaded


def _cheapest(variants: Sequence[_Loaded], rows: int) -> _Loaded:
    """For sequences of this many query rows."""
    costs = [-(-rows // each.rows) * _DOUBLING**index for index, each in enumerate(variants)]
    if rows > variants[0].rows:  # on Hopper several passes of the first are never the quickest
        costs[0] *= 1.5
    return variants[costs.index(min(costs))]


def _pieces(tokens: int, heads: int, longest: int) -> tuple[int, int]:
    """The least tokens in a fixed piece, so that its result is small beside them; and the rows of all results."""
    piece = min(max(-(-heads // 4) * 64, 512), 2048)
    partials = -(-min(-(-longest // piece), MOST_PIECES) * tokens * heads // 8) * 8 if longest > piece else 0
    if partials >= 2**31:
        raise ValueError(
            f"q_latent: expected under 2**26 tokens times heads if batch_invariant, got {tokens} x {heads}"
        )
    return piece, partials


def _attend(
    ctx: ExecContext,
    call: DecodeArrays,
    pool: Pool,
    options: DecodeOptions,
    table: Integers,
    seq_lens: Integers | None = None,
    cu_q_lens: Integers | None = None,
    tree_mask: Integers | None = None,
    *,
    skipped: int = 0,
    sparse: bool = False,
    extra: Selection | None = None,
) -> None:
    """Without `seq_lens` the sequences fill the table. If `sparse`, each query is one, and the table has its slots.

    `skipped` tokens of each sequence lie before the table's first column, and are not attended.
    """
    (tokens, heads), batch, out = call.lse.shape, table.shape[0], call.out
    if not inputs.count_rows(tokens, heads, "q_latent"):
        return
    target, extra_pool = loader.target_of(ctx.device), extra and extra.pool
    kind = choose(target, pool, out.dtype, out.alignment, sparse, options.fp8_queries, extra_pool)
    kind = kind._replace(float32_partials=call.flash_mla_lse)
    variants = _load(kind, ctx.device)
    if call.max_logits and kind.name == HOPPER:  # which the transposed kernel does not track
        assert kind.row.latent == kind.dtype
        variants = variants[1:]
    variant = _cheapest(variants, heads if options.batch_invariant else -(-tokens * heads // (batch or 1)))
    longest = min(checks.table_capacity(table, 1 if sparse else pool.page_size), checks.LONGEST - skipped)
    if extra:
        longest = -(-longest // 64) * 64 + extra.slots.shape[1]
    piece, partials = _pieces(tokens, heads, longest) if options.batch_invariant else (0, variant.partials)
    partial_bytes = pool.latent_dim * ITEM_BYTES[kind.partial_dtype] + 4

    q_latent, q_rope = inputs.rows(ctx, call.q_latent), inputs.rows(ctx, call.q_rope)
    pages, lengths, totals, masks, extra_slots = inputs.integers(ctx, table, seq_lens, cu_q_lens, tree_mask, extra and extra.slots)
    args = _ARGS(
        q_latent=views.tensor(q_latent),
        q_rope=views.tensor(q_rope),
        out=views.tensor(out),
        lse=call.lse,
        workspace=ctx.workspace(partials * partial_bytes + 2 * variant.blocks * _SPLIT_BYTES),
        table=views.table(pages),
        seq_lens=views.integers(lengths),
        cu_q_lens=views.integers(totals),
        tree_mask=views.integers(masks),
        batch=batch,
        tokens=tokens,
        heads=heads,
        causal=options.causal,
        queries_each=tokens // (batch or 1),
        longest=longest,
        skipped=skipped,
        least_piece=piece,
        partials=partials,
        scale=options.scale,
        flash_mla_lse=call.flash_mla_lse,
        extra_slots=views.table(extra_slots),
        extra_pool=extra_pool and views.pool(extra_pool),
        sinks=call.sinks,
        max_logits=call.max_logits,
    )
    if kind.name == HOPPER:
        maps = None if kind.by_rows else tensor_maps.pool_maps(pool)
        variant.attend.launch(ctx, variant.blocks, args=args, pool=views.pool(pool), maps=maps)
    else:
        variant.attend.launch(ctx, variant.blocks, args=args, pool=views.pool(pool))
    variant.combine.launch(ctx, variant.blocks, args=args)


def sparse_decode(
    ctx: ExecContext, call: DecodeArrays, selections: Sequence[Selection], options: SparseOptions
) -> None:
    for pool, _, _ in selections:
        check_widths(pool)
        if pool.num_pages * pool.page_size >= 2**32:
            raise ValueError(f"cache: expected under 2**32 slots on a GPU, got {pool.num_pages} x {pool.page_size}")
    if (width := sum(each.slots.shape[1] for each in selections)) > checks.LONGEST:
        raise ValueError(f"slots: expected at most 2**30 for each query on a GPU, got {width}")
    if not inputs.count_rows(call.lse.shape[0], call.lse.shape[1], "q_latent"):
        return
    first, *extra = placed = [Selection(pool, *inputs.integers(ctx, *arrays)) for pool, *arrays in selections]
    if call.sinks and (call.sinks.strides[0] != 4 or call.sinks.ptr % 4):
        call = call._replace(sinks=inputs.dense(ctx, call.sinks))
    lengths = selection_lengths.find(ctx, placed, call.max_logits)
    settings = DecodeOptions(options.scale, causal=False, batch_invariant=options.batch_invariant)
    _attend(ctx, call, first.pool, settings, first.slots, lengths, sparse=True, extra=extra[0] if extra else None)


def decode(
    ctx: ExecContext, call: DecodeArrays, pool: Pool, metadata: AttentionMetadata, options: DecodeOptions
) -> None:
    """All queries attend to a shared prefix as if of one sequence, and each sequence to the rest alone."""
    out, lse = call.out, call.lse
    batch, pages = metadata.block_table.shape[0], options.shared_prefix // pool.page_size
    if options.shared_prefix:  # now, so that no later batch has to wait for the compiler
        merging = merge.module(loader.target_of(ctx.device), pool.latent_dim, (out.dtype,) * 3, out.alignment)
        merging.kernel("merge", ctx.device)
    if (batch - 1) * pages * pool.page_size < LEAST_SAVING or lse.shape[0] * lse.shape[1] >= _BUSY_ROWS * batch:
        _attend(ctx, call, pool, options, *metadata)
        return
    (table,) = inputs.placed(ctx, metadata.block_table)
    front = call._replace(out=ctx.empty(out.shape, out.dtype), lse=ctx.empty(lse.shape, "float32"))
    _attend(ctx, front, pool, options._replace(causal=False), table[:1].narrowed(1, 0, pages))
    tails = metadata._replace(block_table=table.narrowed(1, pages, table.shape[1] - pages))
    _attend(ctx, call, pool, options, *tails, skipped=pages * pool.page_size)
    merge.merge_states(ctx, out, lse, front.out, front.lse, metadata.cu_q_lens, None, out, lse)
