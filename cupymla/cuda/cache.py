"""Launches cache.cu."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..runtime import Array, ExecContext, Integers
from ..specs import checks
from ..specs.pool import Pool
from . import inputs
from .inputs import INTEGERS
from .jit import loader
from .jit.loader import Kernel, Module, Target
from .pool import TABLE, RowType, describe

THREADS, READ_ROWS = 128, 8
_WRITE = loader.Arguments(f"4q{INTEGERS}q", blocks=1)
_READ = loader.Arguments(f"4q{INTEGERS}{TABLE}{INTEGERS}{INTEGERS}3q", blocks=1)
_MOVE = loader.Arguments(f"{INTEGERS}{INTEGERS}q", blocks=1)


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


def _kernel(ctx: ExecContext, pool: Pool, name: str, dtype: str, alignment: int) -> tuple[Kernel, int]:
    """The kernel, and the address of the pool's struct."""
    row, block = describe(pool)
    key = name, loader.target_of(ctx.device), dtype, alignment
    if key not in pool.prepared:
        pool.prepared[key] = module(key[1], row, dtype, alignment).kernel(name, ctx.device)
    return pool.prepared[key], block.address


def _alignment(latent: Array, rope: Array) -> int:
    return min(latent.alignment, rope.alignment)


def write(ctx: ExecContext, pool: Pool, latent: Array, rope: Array, slots: Integers) -> None:
    if count := latent.shape[0]:
        latent, rope = inputs.rows(ctx, latent), inputs.rows(ctx, rope)
        kernel, pool_struct = _kernel(ctx, pool, "cache_write", latent.dtype, _alignment(latent, rope))
        (slot_fields,) = inputs.integers(ctx, slots)
        arguments = _WRITE.pack(
            pool_struct, latent.ptr, latent.strides[0], rope.ptr, rope.strides[0], *slot_fields, count
        )
        kernel.launch(ctx.stream, -(-count // (THREADS // 32)), arguments)


def _read(
    ctx: ExecContext, pool: Pool, latent: Array, rope: Array, places: Sequence[int], batch: int, longest: int
) -> None:
    if count := latent.shape[0]:
        kernel, pool_struct = _kernel(ctx, pool, "cache_read", latent.dtype, _alignment(latent, rope))
        targets = latent.ptr, latent.strides[0], rope.ptr, rope.strides[0]
        kernel.launch(
            ctx.stream, -(-count // READ_ROWS), _READ.pack(pool_struct, *targets, *places, count, batch, longest)
        )


def read(ctx: ExecContext, pool: Pool, slots: Integers, latent: Array, rope: Array) -> None:
    (slot_fields,) = inputs.integers(ctx, slots)
    _read(ctx, pool, latent, rope, (*slot_fields, *[0] * 11), 0, 0)


def gather(
    ctx: ExecContext, pool: Pool, table: Integers, cu_lens: Integers, offsets: Integers, latent: Array, rope: Array
) -> None:
    places = [field for fields in inputs.integers(ctx, None, table, cu_lens, offsets) for field in fields]
    _read(ctx, pool, latent, rope, places, table.shape[0], checks.table_capacity(table, pool.page_size))


def move(ctx: ExecContext, pools: Sequence[Pool], sources: np.ndarray, targets: np.ndarray, chain: int) -> None:
    """Copy rows as they are stored, in every pool. Each run of `chain` moves happens in order."""
    source_fields, target_fields = inputs.integers(ctx, sources, targets)
    for pool in pools:
        kernel, pool_struct = _kernel(ctx, pool, "cache_move", pool.dtype, 16)
        kernel.launch(ctx.stream, len(sources) // chain, _MOVE.pack(pool_struct, *source_fields, *target_fields, chain))
