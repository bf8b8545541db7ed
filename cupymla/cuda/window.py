"""Decode within a sliding window: window.cu lists each query's slots, and the sparse decode attends to them."""

from __future__ import annotations

from ..runtime import ExecContext
from ..specs import checks
from ..specs.metadata import AttentionMetadata, DecodeArrays, Selection
from ..specs.options import DecodeOptions, SparseOptions
from ..specs.pool import Pool
from . import inputs, views
from .decode_kernels import check_widths
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import struct_named
from .sparse_decode import sparse_decode

THREADS = 128
SLOTS = 2**24
"""Listed at once, which bounds the working memory."""
_ARGS = struct_named("WindowArgs")


def module(target: Target) -> Module:
    return loader.module("decode/window.cu", target, THREADS=THREADS)


DEFAULT = module(Target())


def check_size(pool: Pool) -> None:
    if pool.num_pages * pool.page_size >= 2**31:
        raise ValueError(f"cache: expected under 2**31 slots with a window, got {pool.num_pages} x {pool.page_size}")


def decode(
    ctx: ExecContext, call: DecodeArrays, pool: Pool, metadata: AttentionMetadata, options: DecodeOptions
) -> None:
    assert options.window
    check_widths(pool)
    check_size(pool)
    (tokens, heads), batch = call.lse.shape, metadata.block_table.shape[0]
    if not inputs.count_rows(tokens, heads, "q_latent"):
        return
    longest = checks.table_capacity(metadata.block_table, pool.page_size)
    width = max(min(options.window, longest), 1)
    step = min(max(SLOTS // width, 1), tokens)
    kernel, lists = (
        module(loader.target_of(ctx.device)).kernel("window_slots", ctx.device),
        ctx.empty((step, width), "int32"),
    )
    table, seq_lens, cu_q_lens, tree_mask = inputs.integers(ctx, *metadata)
    for first in range(0, tokens, step):
        q_latent, q_rope, out, lse = (each[first : first + step] for each in call[:4])
        piece, slots = DecodeArrays(q_latent, q_rope, out, lse), lists[: lse.shape[0]]
        args = _ARGS(
            table=views.table(table),
            seq_lens=views.integers(seq_lens),
            cu_q_lens=views.integers(cu_q_lens),
            tree_mask=views.integers(tree_mask),
            slots=slots,
            first_token=first,
            width=width,
            batch=batch,
            queries_each=tokens // (batch or 1),
            longest=longest,
            pages=pool.num_pages,
            page_size=pool.page_size,
            causal=options.causal,
        )
        kernel.launch(ctx, slots.shape[0], args=args)
        sparse_decode(ctx, piece, [Selection(pool, slots)], SparseOptions(options.scale, options.batch_invariant))
