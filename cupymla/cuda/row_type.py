"""The macros of pool.cuh."""

from __future__ import annotations

from typing import NamedTuple

from ..runtime import ITEM_BYTES
from ..specs.pool import Pool


class RowType(NamedTuple):
    """All about a pool that is settled at compile time."""

    latent_dim: int = 512
    rope_dim: int = 64
    latent: str = "bfloat16"
    rope: str = "bfloat16"
    group: int = 0
    alignment: int = 16

    @classmethod
    def of(cls, pool: Pool) -> RowType:
        # A scale is read alone, so it needs no more than its own alignment.
        scales = pool.scales.alignment if pool.scales.alignment < ITEM_BYTES[pool.scales.dtype] else 16
        alignment = min(pool.latent.alignment, pool.rope.alignment, scales)
        return cls(pool.latent_dim, pool.rope_dim, pool.latent.dtype, pool.rope.dtype, pool.format.group, alignment)

    def parameters(self) -> dict[str, object]:
        return dict(zip(("LATENT", "ROPE", "LATENT_T", "ROPE_T", "GROUP", "POOL_ALIGN"), self, strict=True))
