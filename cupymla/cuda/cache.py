"""Launches cache.cu."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..runtime import Array, ExecContext, Integers
from ..specs import checks
from ..specs.pool import Pool
from . import inputs, views
from .jit import loader
from .jit.kernel import Kernel
from .jit.loader import Module, Target
from .jit.structs import struct_named
from .row_type import RowType

THREADS, READ_ROWS = 128, 8
_WRITE_ARGS, _READ_ARGS, _MOVE_ARGS = map(struct_named, ("WriteArgs", "ReadArgs", "MoveArgs"))


def module(target: Target, row: RowType, dtype: str = "bfloat16", alignment: int = 16) -> Module:
    return loader.module(
        "cache/cache.cu",
        target,
        **row.parameters(),
        IO_T=dtype,
        IO_ALIGN=alignment,
        THREADS=THREADS,
        READ_ROWS=READ_ROWS,
    )


DEFAULT = module(Target(), RowType())


def _kernel(ctx: ExecContext, pool: Pool, name: str, dtype: str, alignment: int) -> Kernel:
    return module(loader.target_of(ctx.device), RowType.of(pool), dtype, alignment).kernel(name, ctx.device)


def write(ctx: ExecContext, pool: Pool, latent: Array, rope: Array, slots: Integers) -> None:
    if count := latent.shape[0]:
        latent, rope = inputs.rows(ctx, latent), inputs.rows(ctx, rope)
        kernel = _kernel(ctx, pool, "cache_write", latent.dtype, min(latent.alignment, rope.alignment))
        (places,) = inputs.integers(ctx, slots)
        args = _WRITE_ARGS(
            latent=views.matrix(latent), rope=views.matrix(rope), slots=views.integers(places), rows=count
        )
        kernel.launch(ctx, -(-count // (THREADS // 32)), args=args, pool=views.pool(pool))


def _read(ctx: ExecContext, pool: Pool, latent: Array, rope: Array, *metadata: Integers | None) -> None:
    """The rows are named by slots, or else by a table, totals and offsets."""
    if count := latent.shape[0]:
        slots, table, cu_lens, offsets = inputs.integers(ctx, *metadata)
        kernel = _kernel(ctx, pool, "cache_read", latent.dtype, min(latent.alignment, rope.alignment))
        args = _READ_ARGS(
            latent=views.matrix(latent),
            rope=views.matrix(rope),
            slots=views.integers(slots),
            table=views.table(table),
            cu_lens=views.integers(cu_lens),
            offsets=views.integers(offsets),
            rows=count,
            batch=table.shape[0] if table else 0,
            longest=checks.table_capacity(table, pool.page_size) if table else 0,
        )
        kernel.launch(ctx, -(-count // READ_ROWS), args=args, pool=views.pool(pool))


def read(ctx: ExecContext, pool: Pool, slots: Integers, latent: Array, rope: Array) -> None:
    _read(ctx, pool, latent, rope, slots, None, None, None)


def gather(
    ctx: ExecContext, pool: Pool, table: Integers, cu_lens: Integers, offsets: Integers, latent: Array, rope: Array
) -> None:
    _read(ctx, pool, latent, rope, None, table, cu_lens, offsets)


def move(ctx: ExecContext, pools: Sequence[Pool], sources: np.ndarray, targets: np.ndarray, chain: int) -> None:
    """Copy rows as they are stored, in every pool. Each run of `chain` moves happens in order."""
    source_slots, target_slots = map(views.integers, inputs.integers(ctx, sources, targets))
    args = _MOVE_ARGS(sources=source_slots, targets=target_slots, chain=chain)
    for pool in pools:
        kernel = _kernel(ctx, pool, "cache_move", pool.dtype, 16)
        kernel.launch(ctx, len(sources) // chain, args=args, pool=views.pool(pool))
