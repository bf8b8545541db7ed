"""Launches transfer.cu, and carries the rows that it packs between the device and pinned memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..runtime import ITEM_BYTES, Array, ExecContext
from ..runtime.toolkit import cupy
from ..specs.pool import Pool
from . import inputs, views
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import struct_named
from .row_type import RowType

THREADS = 256
STAGING_BYTES = 64 << 20
"""Of packed rows on the device at once. Packing runs at the speed of device memory, which is far above the link's."""
_ARGS = struct_named("TransferArgs")
Places = Sequence[tuple[Pool, np.ndarray]]
"""Pools, each with slots."""


def module(target: Target, row: RowType) -> Module:
    return loader.module("cache/transfer.cu", target, **row.parameters(), THREADS=THREADS)


DEFAULT = module(Target(), RowType())


def _widths(pool: Pool) -> list[int]:
    return [part.shape[2] * ITEM_BYTES[part.dtype] for part in pool.parts]


def _pieces(ctx: ExecContext, places: Places) -> Iterator[tuple[int, slice, Array, list[Array]]]:
    """The index of a pool, a run of its rows, their slots on the device, and room there for each of their parts."""
    distinct = {id(slots): slots for _, slots in places if len(slots)}
    uploaded = dict(zip(distinct, inputs.integers(ctx, *distinct.values()), strict=True))
    sizes = [(sum(_widths(pool)), len(slots)) for pool, slots in places]
    room = max(min(max(STAGING_BYTES, row), row * count) for row, count in sizes)
    staging = ctx.empty((room + 32,), "uint8")  # each part starts at a multiple of 16
    for index, ((pool, slots), (row, count)) in enumerate(zip(places, sizes, strict=True)):
        for first in range(0, count, step := max(room // row, 1)):
            run, offset, parts = slice(first, min(first + step, count)), 0, []
            for width in _widths(pool):
                shape = run.stop - first, width
                parts.append(replace(staging, ptr=staging.ptr + offset, shape=shape, strides=(width, 1)))
                offset += -(-shape[0] * width // 16) * 16
            yield index, run, uploaded[id(slots)][run], parts


def _launch(ctx: ExecContext, pool: Pool, slots: Array, parts: Sequence[Array], to_pool: bool) -> None:
    kernel = module(loader.target_of(ctx.device), RowType.of(pool)).kernel("transfer_rows", ctx.device)
    packed = [views.matrix(part) for part in parts]
    args = _ARGS(packed=packed, slots=views.integers(slots), rows=slots.shape[0], to_pool=to_pool)
    kernel.launch(ctx, -(-slots.shape[0] // (THREADS // 32)), args=args, pool=views.pool(pool))


def _pinned(rows: int, width: int) -> np.ndarray:
    if not rows * width:
        return np.empty((rows, width), np.uint8)
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(rows * width), np.uint8, rows * width).reshape(rows, width)


def fetch(ctx: ExecContext, places: Places) -> list[list[np.ndarray]]:
    """The results lie in pinned memory, so that they also go back at the link's speed."""
    rows, driver = (
        [[_pinned(len(slots), width) for width in _widths(pool)] for pool, slots in places],
        cupy.cuda.runtime,
    )
    try:
        for index, run, slots, parts in _pieces(ctx, places):
            _launch(ctx, places[index][0], slots, parts, to_pool=False)
            for host, part in zip(rows[index], parts, strict=True):
                if size := host[run].nbytes:
                    driver.memcpyAsync(host[run].ctypes.data, part.ptr, size, driver.memcpyDeviceToHost, ctx.stream)
    finally:
        ctx.synchronize()
    return rows


def store(ctx: ExecContext, places: Places, rows: Sequence[Sequence[np.ndarray]]) -> None:
    driver = cupy.cuda.runtime
    try:
        for index, run, slots, parts in _pieces(ctx, places):
            for host, part in zip(rows[index], parts, strict=True):
                if size := host[run].nbytes:
                    driver.memcpyAsync(part.ptr, host[run].ctypes.data, size, driver.memcpyHostToDevice, ctx.stream)
            _launch(ctx, places[index][0], slots, parts, to_pool=True)
    finally:
        ctx.synchronize()  # the caller may drop the rows
