"""Launches prefix_groups.cu, before and after the two decodes that share a batch's prefixes."""

from __future__ import annotations

from typing import NamedTuple

from ..runtime import Array, ExecContext, Integers
from ..specs.metadata import AttentionMetadata, DecodeArrays
from . import inputs, views
from .jit import loader
from .jit.kernel import Kernel
from .jit.loader import Module, Target
from .jit.structs import struct_named

THREADS = 256
_SPLIT_ARGS, _JOIN_ARGS = struct_named("SplitGroupsArgs"), struct_named("JoinGroupsArgs")


def module(target: Target, dtype: str = "bfloat16", latent: int = 512, rope: int = 64, alignment: int = 16) -> Module:
    return loader.module(
        "decode/prefix_groups.cu", target, T=dtype, LATENT=latent, ROPE=rope, OUT_ALIGN=alignment, THREADS=THREADS
    )


DEFAULT = module(Target())


class Split(NamedTuple):
    grouped: DecodeArrays
    """The queries in the order of their groups, with room for their results on the prefixes."""
    prefixes: AttentionMetadata
    rests: AttentionMetadata
    places: Array


def _kernel(ctx: ExecContext, call: DecodeArrays, name: str) -> Kernel:
    widths = call.q_latent.shape[2], call.q_rope.shape[2]
    return module(loader.target_of(ctx.device), call.out.dtype, *widths, call.out.alignment).kernel(name, ctx.device)


def split(ctx: ExecContext, call: DecodeArrays, metadata: AttentionMetadata, groups: Integers, page_size: int) -> Split:
    table, seq_lens, cu_q_lens, tree_mask, leaders = inputs.integers(ctx, *metadata, groups)
    (tokens, heads), batch = call.lse.shape, table.shape[0]
    latent, rope, lse = (ctx.empty(each.shape, each.dtype) for each in (call.q_latent, call.q_rope, call.lse))
    totals, lens, rest_lens, places = (ctx.empty((size,), "int32") for size in (batch + 1, batch, batch, tokens))
    rest_table = ctx.empty(table.shape, "int32")
    args = _SPLIT_ARGS(
        q_latent=views.tensor(inputs.rows(ctx, call.q_latent)),
        q_rope=views.tensor(inputs.rows(ctx, call.q_rope)),
        grouped_latent=views.tensor(latent),
        grouped_rope=views.tensor(rope),
        table=views.table(table),
        seq_lens=views.integers(seq_lens),
        cu_q_lens=views.integers(cu_q_lens),
        groups=views.integers(leaders),
        group_totals=totals,
        group_lens=lens,
        rest_table=rest_table,
        rest_lens=rest_lens,
        places=places,
        batch=batch,
        tokens=tokens,
        heads=heads,
        queries_each=tokens // batch,
        page_size=page_size,
    )
    _kernel(ctx, call, "split_groups").launch(ctx, batch + tokens, args=args)
    prefixes, rests = (
        AttentionMetadata(table, lens, totals, None),
        AttentionMetadata(rest_table, rest_lens, cu_q_lens, tree_mask),
    )
    return Split(DecodeArrays(latent, rope, latent, lse), prefixes, rests, places)


def join(ctx: ExecContext, call: DecodeArrays, parts: Split) -> None:
    tokens, heads = call.lse.shape
    args = _JOIN_ARGS(
        out=views.tensor(call.out), of_prefix=views.tensor(parts.grouped.out), lse=call.lse,
        lse_of_prefix=parts.grouped.lse, places=parts.places, tokens=tokens, heads=heads,
    )  # fmt: skip
    _kernel(ctx, call, "join_groups").launch(ctx, -(-tokens * heads // (THREADS // 32)), args=args)
