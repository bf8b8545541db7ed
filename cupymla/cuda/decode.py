"""Launches a dense decode."""

from __future__ import annotations

from ..runtime import ExecContext, Integers
from ..specs import checks
from ..specs.metadata import AttentionMetadata, DecodeArrays
from ..specs.options import DecodeOptions
from ..specs.pool import Pool
from . import decode_launch, inputs, merge, prefix_groups, views, window
from .decode_kernels import FLOAT32, HOPPER, PORTABLE, check_widths, choose, takes
from .jit import loader

__all__ = ["FLOAT32", "HOPPER", "PORTABLE", "check_widths", "choose", "decode", "takes"]

LEAST_SAVING = 2**15
"""Tokens that need not be read again, for a shared prefix to pay for its three further kernels."""
_BUSY_ROWS = 128
"""With so many query rows a sequence the tensor cores set the pace, and reading less gains nothing."""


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
    rows: int = 0,
) -> None:
    """Without `seq_lens` the sequences fill the table.

    `skipped` tokens of each sequence lie before the table's first column, and are not attended. `rows` are the query
    rows that a sequence is expected to have, if that is not their mean.
    """
    (tokens, heads), batch, out = call.lse.shape, table.shape[0], call.out
    if not inputs.count_rows(tokens, heads, "q_latent"):
        return
    kind = choose(loader.target_of(ctx.device), pool, out.dtype, out.alignment, fp8_queries=options.fp8_queries)
    variants = decode_launch.load(kind._replace(float32_partials=call.as_flash_mla), ctx.device)
    rows = heads if options.batch_invariant else rows or -(-tokens * heads // (batch or 1))
    variant = decode_launch.cheapest(variants, rows)
    pages, lengths, totals, masks = inputs.integers(ctx, table, seq_lens, cu_q_lens, tree_mask)
    decode_launch.launch(
        ctx,
        variant,
        call,
        pool,
        options.scale,
        options.batch_invariant,
        batch=batch,
        longest=min(checks.table_capacity(table, pool.page_size), checks.LONGEST - skipped),
        table=views.table(pages),
        seq_lens=views.integers(lengths),
        cu_q_lens=views.integers(totals),
        tree_mask=views.integers(masks),
        causal=options.causal,
        skipped=skipped,
    )


def _in_groups(
    ctx: ExecContext, call: DecodeArrays, pool: Pool, metadata: AttentionMetadata, options: DecodeOptions,
    groups: Integers,
) -> None:  # fmt: skip
    """Only the device knows the groups' sizes, so the variant is the one for a group of a few sequences."""
    parts, rows = (
        prefix_groups.split(ctx, call, metadata, groups, pool.page_size),
        call.lse.shape[0] * call.lse.shape[1],
    )
    rows = min(rows, max(4 * rows // metadata.seq_lens.shape[0], 64))
    _attend(ctx, parts.grouped, pool, options._replace(causal=False), *parts.prefixes, rows=rows)
    _attend(ctx, call, pool, options, *parts.rests)
    prefix_groups.join(ctx, call, parts)


def decode(
    ctx: ExecContext, call: DecodeArrays, pool: Pool, metadata: AttentionMetadata, options: DecodeOptions,
    groups: Integers | None = None,
) -> None:  # fmt: skip
    """All queries attend to a shared prefix as if of one sequence, and each sequence to the rest alone."""
    if options.window:
        window.decode(ctx, call, pool, metadata, options)
        return
    out, lse = call.out, call.lse
    batch, pages = metadata.block_table.shape[0], options.shared_prefix // pool.page_size
    rows = inputs.count_rows(lse.shape[0], lse.shape[1], "q_latent")
    if groups is not None and batch > 1 and 0 < rows < _BUSY_ROWS * batch and not options.batch_invariant:
        _in_groups(ctx, call, pool, metadata, options, groups)
        return
    if options.shared_prefix:  # now, so that no later batch has to wait for the compiler
        merging = merge.module(loader.target_of(ctx.device), pool.latent_dim, (out.dtype,) * 3, out.alignment)
        merging.kernel("merge", ctx.device)
    if (batch - 1) * pages * pool.page_size < LEAST_SAVING or rows >= _BUSY_ROWS * batch:
        _attend(ctx, call, pool, options, *metadata)
        return
    (table,) = inputs.placed(ctx, metadata.block_table)
    front = call._replace(out=ctx.empty(out.shape, out.dtype), lse=ctx.empty(lse.shape, "float32"))
    _attend(ctx, front, pool, options._replace(causal=False), table[:1].narrowed(1, 0, pages))
    tails = metadata._replace(block_table=table.narrowed(1, pages, table.shape[1] - pages))
    _attend(ctx, call, pool, options, *tails, skipped=pages * pool.page_size)
    merge.merge_states(ctx, out, lse, front.out, front.lse, metadata.cu_q_lens, None, out, lse)
