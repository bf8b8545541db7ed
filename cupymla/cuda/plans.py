"""Launches plans.cu."""

from __future__ import annotations

from collections.abc import Sequence

from ..runtime import Array, ExecContext, Integers
from . import inputs
from .inputs import INTEGERS
from .jit import loader
from .jit.loader import Module, Target

THREADS = 512
_ARGUMENTS = loader.Arguments(f"{INTEGERS}{INTEGERS}6q4q")


def module(target: Target) -> Module:
    return loader.module("attention/plans.cu", target, THREADS=THREADS)


DEFAULT = module(Target())


def plan_tiles(
    ctx: ExecContext, cached: Integers, new: Integers, longest: int, tile_size: int, plan: Sequence[Array]
) -> None:
    kernels, batch, room = module(loader.target_of(ctx.device)), cached.shape[0], plan[1].shape[0]
    cached_fields, new_fields = inputs.integers(ctx, cached, new)
    results = *(each.ptr for each in plan), ctx.workspace(4 * (batch + 1))
    arguments = _ARGUMENTS.pack(*cached_fields, *new_fields, *results, batch, room, longest, tile_size)
    kernels.kernel("count_tiles", ctx.device).launch(ctx.stream, 1, arguments)
    kernels.kernel("list_tiles", ctx.device).launch(ctx.stream, max(-(-room // THREADS), 1), arguments)
