"""For the kernels in which a cluster of blocks takes one long row: cluster.cuh and logits.cuh."""

from __future__ import annotations

from ..runtime import Array, ExecContext, toolkit
from . import inputs
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import Value

_LEAST_SHARE_BYTES = 8192


def module(file: str, target: Target, dtype: str, **own: object) -> Module:
    """On Hopper, eight blocks hold DeepSeek's 129,280 floats, and three such blocks fit a multiprocessor."""
    threads, turns, resident, blocks = (320, 13, 3, 16) if target.hopper else (1024, 5, 1, 1)
    return loader.module(
        file, target, T=dtype, THREADS=threads, HELD_TURNS=turns, RESIDENT=resident, MOST_BLOCKS=blocks,
        SHARED_BYTES=16 * threads * turns, **own,
    )  # fmt: skip


def rows(ctx: ExecContext, array: Array) -> Array:
    """With a contiguous last axis. The kernels take any alignment of whole elements."""
    return inputs.elements(ctx, array) if array.last_axis_contiguous else inputs.dense(ctx, array)


def launch(ctx: ExecContext, kernels: Module, name: str, rows: int, row_bytes: int, args: Value) -> None:
    """A cluster has blocks enough to hold most of its row, and more while multiprocessors would stay idle."""
    kernel, blocks = kernels.kernel(name, ctx.device), 1
    while 2 * blocks <= min(kernels.parameters["MOST_BLOCKS"], kernel.largest_cluster) and (
        row_bytes > 1.25 * blocks * kernels.parameters["SHARED_BYTES"]
        or (2 * blocks * rows <= toolkit.multiprocessors(ctx.device) and row_bytes >= 2 * blocks * _LEAST_SHARE_BYTES)
    ):
        blocks *= 2
    kernel.launch(ctx, rows * blocks, cluster=blocks, args=args)
