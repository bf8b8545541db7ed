"""A pool as the kernels see it: the parameters of pool.cuh, and its `Pool` struct."""

from __future__ import annotations

import struct
from typing import NamedTuple

from ..runtime import ITEM_BYTES
from ..specs.pool import Pool
from .jit.loader import Block

TABLE = "5q"
"""The layout of `BlockTable`."""


class RowType(NamedTuple):
    """All about a pool that is settled at compile time."""

    latent_dim: int = 512
    rope_dim: int = 64
    latent: str = "bfloat16"
    rope: str = "bfloat16"
    group: int = 0
    alignment: int = 16

    def parameters(self) -> dict[str, object]:
        return dict(zip(("LATENT", "ROPE", "LATENT_T", "ROPE_T", "GROUP", "POOL_ALIGN"), self, strict=True))


def describe(pool: Pool) -> tuple[RowType, Block]:
    if "pool" not in pool.prepared:
        # A scale is read alone, so it needs no more than its own alignment.
        scales = pool.scales.alignment if pool.scales.alignment < ITEM_BYTES["float32"] else 16
        alignment = min(pool.latent.alignment, pool.rope.alignment, scales)
        row = RowType(pool.latent_dim, pool.rope_dim, pool.latent.dtype, pool.rope.dtype, pool.format.group, alignment)
        tensors = [field for part in pool.parts for field in (part.ptr, *part.strides[:2])]
        pool.prepared["pool"] = (
            row,
            Block(struct.pack("@9q2if0q", *tensors, pool.num_pages, pool.page_size, pool.scale)),
        )
    return pool.prepared["pool"]  # type: ignore[no-any-return]
