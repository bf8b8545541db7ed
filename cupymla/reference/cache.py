"""Rows into, out of and within a pool. All arithmetic is in float32."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..runtime import DTYPES
from ..specs.formats import E4M3, E8M0, LARGEST
from ..specs.pool import Pool

CHUNK = 4096
"""Rows converted at once, which bounds the working memory."""
LEAST_TOP = np.float32(1e-4)
"""An E8M0 scale is at least that of a group whose largest magnitude is this."""
_E8M0_VALUES = np.append(np.ldexp(1.0, np.arange(-127, 128)), np.nan).astype(np.float32)


def stored(values: np.ndarray, dtype: str) -> np.ndarray:
    """Round to nearest, ties to even. The 8-bit types saturate, and int8 turns NaN into 0."""
    if dtype in LARGEST:
        values = np.clip(values, -LARGEST[dtype], LARGEST[dtype])
    if dtype == "int8":
        values = np.rint(np.nan_to_num(values))
    return values.astype(DTYPES[dtype])


def _by_column(per_group: np.ndarray, group: int, width: int) -> np.ndarray:
    return np.repeat(per_group, group, axis=1)[:, :width]


@np.errstate(all="ignore")
def quantise_groups(rows: np.ndarray, group: int, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """float32 rows in an 8-bit `dtype`, and a scale for each `group` columns."""
    largest, width = np.float32(LARGEST[dtype]), rows.shape[1]
    top = np.maximum.reduceat(np.abs(rows), np.arange(0, width, group), axis=1)
    scales = top / largest
    spread = _by_column(scales, group, width)
    scaled = rows * _by_column(largest / top, group, width) if dtype == "int8" else rows / spread
    return stored(np.where(spread == 0, np.float32(0), scaled), dtype), scales


@np.errstate(all="ignore")
def quantise_e8m0(rows: np.ndarray, group: int) -> tuple[np.ndarray, np.ndarray]:
    """float32 rows in e4m3, and for each `group` columns the least power of two under which none saturates."""
    width = rows.shape[1]
    top = np.maximum(np.maximum.reduceat(np.abs(rows), np.arange(0, width, group), axis=1), LEAST_TOP)
    (fraction, exponent), (most, its_exponent) = np.frexp(top), np.frexp(LARGEST[E4M3])  # exact, unlike log2
    scales = np.where(np.isfinite(top), exponent - its_exponent + (fraction > most) + 127, 255).astype(np.uint8)
    spread = _by_column(_E8M0_VALUES[scales], group, width)
    return stored(np.where(np.isnan(spread), spread, rows / spread), E4M3), scales


def e8m0_values(scales: np.ndarray) -> np.ndarray:
    return np.asarray(_E8M0_VALUES[scales])


def quantise(pool: Pool, latent: np.ndarray, rope: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows as the pool stores them: latent, rope and group scales."""
    latent, rope = (part.astype(np.float32) / np.float32(pool.scale) for part in (latent, rope))
    group, dtype = pool.format.group, pool.latent.dtype
    if pool.format.tail:
        latent, rope = np.hsplit(latent, [-pool.format.tail])
    if pool.format.scales == E8M0:
        latent, scales = quantise_e8m0(latent, group)
    else:
        latent, scales = quantise_groups(latent, group, dtype) if group else (stored(latent, dtype), latent[:, :0])
    return latent, stored(rope, pool.rope.dtype), scales


def load(pool: Pool, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The float32 latent and rope of slots that exist."""
    place = np.divmod(slots, pool.page_size)
    latent, rope = (part.numpy()[place].astype(np.float32, copy=False) for part in (pool.latent, pool.rope))
    if group := pool.format.group:
        scales = pool.scales.numpy()[place]
        latent *= _by_column(_E8M0_VALUES[scales] if pool.format.scales == E8M0 else scales, group, latent.shape[1])
    if pool.format.scaled:
        latent *= np.float32(pool.scale)
        rope *= np.float32(pool.scale)
    return (np.hstack([latent, rope]), rope[:, :0]) if pool.format.tail else (latent, rope)


def slots_of(pool: Pool, table: np.ndarray, sequences: Any, tokens: np.ndarray) -> np.ndarray:
    columns, rows = np.divmod(tokens, pool.page_size)
    return np.asarray(table[sequences, columns] * pool.page_size + rows)


@np.errstate(all="ignore")
def write(pool: Pool, latent: np.ndarray, rope: np.ndarray, slots: Any) -> None:
    wanted = np.flatnonzero(slots >= 0)
    for start in range(0, len(wanted), CHUNK):
        rows = wanted[start : start + CHUNK]
        for part, values in zip(pool.parts, quantise(pool, latent[rows], rope[rows]), strict=True):
            part.numpy()[np.divmod(slots[rows], pool.page_size)] = values


@np.errstate(all="ignore")
def read(pool: Pool, slots: Any, latent: np.ndarray, rope: np.ndarray) -> None:
    latent[slots < 0] = rope[slots < 0] = 0
    wanted = np.flatnonzero(slots >= 0)
    for start in range(0, len(wanted), CHUNK):
        rows = wanted[start : start + CHUNK]
        latent[rows], rope[rows] = load(pool, slots[rows])


def gather(pool: Pool, table: Any, cu_lens: Any, offsets: Any, latent: np.ndarray, rope: np.ndarray) -> None:
    sequences = np.repeat(np.arange(len(offsets)), np.diff(cu_lens))
    tokens = np.arange(cu_lens[-1]) - cu_lens[sequences] + offsets[sequences]
    slots = np.full(len(latent), -1)
    slots[: len(tokens)] = slots_of(pool, table, sequences, tokens)
    read(pool, slots, latent, rope)


def move(pool: Pool, sources: np.ndarray, targets: np.ndarray) -> None:
    """Copy rows as they are stored."""
    for part in pool.parts:
        rows = part.numpy()
        rows[np.divmod(targets, pool.page_size)] = rows[np.divmod(sources, pool.page_size)]
