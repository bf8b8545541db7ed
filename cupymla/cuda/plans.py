"""Launches plans.cu."""

from __future__ import annotations

from collections.abc import Sequence

from ..runtime import Array, ExecContext, Integers
from . import inputs, views
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import struct_named

THREADS = 512
_ARGS = struct_named("TileArgs")


def module(target: Target) -> Module:
    return loader.module("attention/plans.cu", target, THREADS=THREADS)


DEFAULT = module(Target())


def plan_tiles(
    ctx: ExecContext, cached: Integers, new: Integers, longest: int, tile_size: int, plan: Sequence[Array]
) -> None:
    cu_kv_lens, batch_ids, tile_ids, num_tiles, num_tokens = plan
    kernels, batch, room = module(loader.target_of(ctx.device)), cached.shape[0], batch_ids.shape[0]
    cached_lens, new_lens = map(views.integers, inputs.integers(ctx, cached, new))
    args = _ARGS(
        cached_lens=cached_lens,
        new_lens=new_lens,
        cu_kv_lens=cu_kv_lens,
        batch_ids=batch_ids,
        tile_ids=tile_ids,
        num_tiles=num_tiles,
        num_tokens=num_tokens,
        cu_tiles=ctx.workspace(4 * (batch + 1)),
        batch=batch,
        room=room,
        max_cached_len=longest,
        tile_size=tile_size,
    )
    kernels.kernel("count_tiles", ctx.device).launch(ctx, 1, args=args)
    kernels.kernel("list_tiles", ctx.device).launch(ctx, max(-(-room // THREADS), 1), args=args)
