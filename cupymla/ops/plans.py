"""Plans for attending a cached prefix in pieces."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .. import runtime
from ..cuda import plans as cuda
from ..reference import plans as reference
from ..runtime import ExecContext, Integers
from ..specs import checks, chunks

_INT32 = 2**31 - 1


class TilePlan(NamedTuple):
    """All int32."""

    cu_kv_lens: Any
    """[B + 1] running totals of cached and new tokens."""
    batch_ids: Any
    """Each tile's sequence, and -1 from `num_tiles` on."""
    tile_ids: Any
    """Each tile's place in its sequence, and -1 from `num_tiles` on."""
    num_tiles: Any
    """[1]"""
    num_tokens: Any
    """[1], the last of `cu_kv_lens`."""


class ChunkPlan(NamedTuple):
    """All int32, with a row for each of the R rounds of cached tokens and a last one for the new tokens."""

    cu_lens: Any
    """[R + 1, B + 1] running totals of each sequence's part."""
    offsets: Any
    """[R + 1, B], where each part starts in its sequence."""
    ops: Any
    """[R + 1, B], for `merge_states`: 2 for a sequence's first part, 1 for its later ones, 0 for an empty one."""
    max_lens: Any
    """[R + 1], each round's longest part."""


def _lengths(cached_lens: Any, new_lens: Any) -> tuple[Integers, Integers, ExecContext]:
    cached, new = runtime.integers(cached_lens, "cached_lens"), runtime.integers(new_lens, "new_lens")
    checks.shape(new, "new_lens", cached.shape)
    return cached, new, ExecContext.of_metadata({"cached_lens": cached, "new_lens": new}, cached_lens)


def _check_lengths(cached: np.ndarray | None, new: np.ndarray | None, longest: int, why: str) -> None:
    if new is not None:
        checks.within(new, "new_lens", 0, checks.LONGEST, "the longest sequence")
    if cached is not None:
        checks.within(cached, "cached_lens", 0, checks.LONGEST, "the longest sequence")
    if cached is not None and new is not None:
        cached = chunks.attended(cached, new)
        checks.within(cached, "cached_lens", 0, longest, why)
        if (total := (cached + new).sum()) > _INT32:
            raise ValueError(f"cached_lens and new_lens: expected a total that fits int32, got {total}")


def plan_tiles(cached_lens: Any, new_lens: Any, max_cached_len: int, tile_size: int) -> TilePlan:
    """List every sequence's tiles of cached tokens, without synchronising.

    A sequence with no new token counts as having no cached token either. The lists have room for
    B * ceil(max_cached_len / tile_size) tiles.
    """
    cached, new, ctx = _lengths(cached_lens, new_lens)
    longest = min(checks.count(max_cached_len, "max_cached_len"), checks.LONGEST)
    tile_size, batch = min(checks.count(tile_size, "tile_size", 1), checks.LONGEST), cached.shape[0]
    if (room := batch * -(-longest // tile_size)) > _INT32:
        raise ValueError(f"max_cached_len: expected room for under 2**31 tiles, got {room}")
    with ctx:
        known = checks.known(ctx, cached, "cached_lens"), checks.known(ctx, new, "new_lens")
        _check_lengths(*known, longest, "max_cached_len")
        plan = [ctx.empty((size,), "int32") for size in (batch + 1, room, room, 1, 1)]
        if ctx.on_host:
            reference.plan_tiles(cached, new, tile_size, [each.numpy() for each in plan])
        else:
            cuda.plan_tiles(ctx, cached, new, longest, tile_size, plan)
        return TilePlan(*map(ctx.result, plan))


def plan_chunks(cached_lens: Any, new_lens: Any, budget: int) -> ChunkPlan:
    """Split the cached tokens into rounds of `budget`, in sequence order, and add a round of the new tokens.

    A sequence with no new token counts as having no cached token either. The plan is made on the host,
    so device lengths synchronise once.
    """
    cached, new, ctx = _lengths(cached_lens, new_lens)
    budget = checks.count(budget, "budget", 1)
    with ctx:
        cached, new = ctx.download(cached, "cached_lens"), ctx.download(new, "new_lens")
        _check_lengths(cached, new, checks.LONGEST, "the longest sequence")
        rounds = list(chunks.rounds(cached, new, min(budget, _INT32)))
        counts, offsets, ops = np.zeros((3, len(rounds), len(new)), np.int32)
        for row, each in enumerate(rounds):
            place = row, each.sequences
            counts[place], offsets[place], ops[place] = each.counts, each.offsets, each.ops
        cu_lens = np.pad(counts, ((0, 0), (1, 0))).cumsum(axis=1, dtype=np.int32)
        return ChunkPlan(*(ctx.result(ctx.place(each)) for each in (cu_lens, offsets, ops, counts.max(1, initial=0))))
