"""Launches blocks.cu."""

from __future__ import annotations

from ..runtime import Array, ExecContext
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import struct_named

THREADS = 256
_ARGS = struct_named("CopyRunsArgs")


def module(target: Target) -> Module:
    return loader.module("cache/blocks.cu", target, THREADS=THREADS)


DEFAULT = module(Target())


def copy_runs(ctx: ExecContext, table: Array, packed: Array, places: Array, offsets: Array, to_table: bool) -> None:
    kernel = module(loader.target_of(ctx.device)).kernel("copy_runs", ctx.device)
    if runs := places.shape[0]:
        kernel.launch(
            ctx, runs, args=_ARGS(table=table, packed=packed, places=places, offsets=offsets, to_table=to_table)
        )
