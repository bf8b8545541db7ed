"""What dense and sparse decode share: loading a kind's kernels, and launching one, followed by decode_combine.cu."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..runtime import ITEM_BYTES, ExecContext, toolkit
from ..specs.metadata import DecodeArrays
from ..specs.pool import Pool
from . import inputs, tensor_maps, views
from .decode_kernels import GATHER, HOPPER, Kind
from .jit import loader
from .jit.kernel import Kernel
from .jit.structs import struct_named

_ARGS = struct_named("DecodeArgs")
_DENSE_MEMBERS = {"table": None, "seq_lens": None, "cu_q_lens": None, "tree_mask": None, "causal": 0, "skipped": 0}
_SPARSE_MEMBERS = {"lists": (None, None), "lengths": None, "fixed_splits": 0}
_SPLIT_BYTES = 32
_MANY_ROWS = 1024
"""Of a batch-invariant call, from which its pieces are merged by as many blocks as the GPU holds."""
_DOUBLING = 1.7
"""What a variant's pass over a sequence costs, beside that of the one before it."""


class Loaded(NamedTuple):
    """A variant's kernels on one device."""

    attend: Kernel
    combine: Kernel
    blocks: int
    combiners: int
    """Blocks of the combine kernel that fit the place of each of those."""
    rows: int
    partials: int
    """Rows of the workspace that the blocks' slots take."""
    kind: Kind


@functools.cache
def load(kind: Kind, device: int) -> list[Loaded]:
    """Every variant at once, so that no later batch has to wait for the compiler."""
    variants, loaded = kind.variants(), []
    loader.build_together(*{module for variant in variants for module in variant})
    for variant in variants:
        attend, parameters = variant.attend.kernel(variant.attend.name, device), variant.attend.parameters
        resident = 1 if kind.name == HOPPER else min(attend.blocks_per_multiprocessor(), 2)
        blocks = toolkit.multiprocessors(device) * resident // parameters["CLUSTER"] * parameters["CLUSTER"]
        combine = variant.combine.kernel("decode_combine", device)
        combiners, partials = max(combine.blocks_per_multiprocessor() // resident, 1), 2 * blocks * parameters["ROWS"]
        loaded.append(Loaded(attend, combine, blocks, combiners, variant.rows, partials, kind))
    return loaded


def cheapest(variants: Sequence[Loaded], rows: int) -> Loaded:
    """For sequences of this many query rows."""
    costs = [-(-rows // each.rows) * _DOUBLING**index for index, each in enumerate(variants)]
    if rows > variants[0].rows:  # on Hopper several passes of the first are never the quickest
        costs[0] *= 1.5
    return variants[costs.index(min(costs))]


def most_pieces(heads: int) -> int:
    """Of a sequence in a batch-invariant call; a power of two. Each takes room for a copy of the output."""
    return min(max(4096 >> (heads - 1).bit_length(), 64), 256)


def _pieces(tokens: int, heads: int, longest: int, sparse: bool) -> tuple[int, int]:
    """DecodeArgs' `least_piece`, and the rows of all results.

    Small pieces fill the GPU with a small batch, but each has a result, which costs a large batch time.
    """
    piece = min(max(-(-heads // 8) * 128, 512), 2048 if sparse else 1024)
    count = min(-(-longest // piece), most_pieces(heads))
    if not sparse:
        count = max(count, -(-min(longest, 2 * piece) // (piece // 2)))
    partials = -(-count * tokens * heads // 8) * 8 if count > 1 else 0
    if partials >= 2**31:
        raise ValueError(
            f"q_latent: expected under {2**31 // count} tokens times heads if batch_invariant, got {tokens} x {heads}"
        )
    return piece, partials


def launch(
    ctx: ExecContext,
    variant: Loaded,
    call: DecodeArrays,
    pool: Pool,
    scale: float,
    batch_invariant: bool,
    *,
    batch: int,
    longest: int,
    extra_pool: Pool | None = None,
    combines: bool = True,
    **members: Any,
) -> None:
    """`members` are those of DecodeArgs that only a dense call has, or only a sparse one."""
    (tokens, heads), kind = call.lse.shape, variant.kind
    piece, partials = _pieces(tokens, heads, longest, kind.sparse) if batch_invariant else (0, variant.partials)
    partial_bytes = pool.latent_dim * ITEM_BYTES[kind.partial_dtype] + 4
    args = _ARGS(
        q_latent=views.tensor(inputs.rows(ctx, call.q_latent)),
        q_rope=views.tensor(inputs.rows(ctx, call.q_rope)),
        out=views.tensor(call.out),
        lse=call.lse,
        workspace=ctx.workspace(partials * partial_bytes + 2 * variant.blocks * _SPLIT_BYTES),
        batch=batch,
        tokens=tokens,
        heads=heads,
        queries_each=tokens // (batch or 1),
        longest=longest,
        least_piece=piece,
        pieces_log2=most_pieces(heads).bit_length() - 1,
        partials=partials,
        scale=scale,
        flash_mla_lse=call.as_flash_mla,
        extra_pool=extra_pool and views.pool(extra_pool),
        sinks=call.sinks,
        max_logits=call.max_logits,
        query_eps=call.query_eps,
        **(_DENSE_MEMBERS | _SPARSE_MEMBERS | members),
    )
    if kind.name == HOPPER:
        maps = None if kind.by_rows else tensor_maps.pool_maps(pool)
        if variant.attend.name == GATHER:
            maps = tensor_maps.row_maps(pool, extra_pool)
        variant.attend.launch(ctx, variant.blocks, args=args, pool=views.pool(pool), maps=maps)
    else:
        variant.attend.launch(ctx, variant.blocks, args=args, pool=views.pool(pool))
    if combines:
        is_large = piece and partials and tokens * heads >= _MANY_ROWS
        variant.combine.launch(ctx, variant.blocks * (variant.combiners if is_large else 1), args=args)
