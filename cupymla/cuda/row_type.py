"""The macros of pool.cuh."""

from __future__ import annotations

from typing import NamedTuple

from ..runtime import ITEM_BYTES
from ..specs.formats import E8M0
from ..specs.pool import Pool

_MACROS = "LATENT", "ROPE", "LATENT_T", "ROPE_T", "GROUP", "POOL_ALIGN", "TAIL", "SCALE_T"


class RowType(NamedTuple):
    """All about a pool that is settled at compile time."""

    latent_dim: int = 512
    rope_dim: int = 64
    latent: str = "bfloat16"
    rope: str = "bfloat16"
    group: int = 0
    alignment: int = 16
    tail: int = 0
    scales: str = "float32"

    @classmethod
    def of(cls, pool: Pool) -> RowType:
        latent, rope, scales, format = *pool.parts, pool.format
        # A scale is read alone, or a padded row of them at once, so they need no more alignment than that.
        aligned = scales.alignment >= (format.scale_pitch or ITEM_BYTES[scales.dtype])
        alignment = min(latent.alignment, rope.alignment, 16 if aligned else scales.alignment)
        scale_type = "e8m0" if format.scales == E8M0 else format.scales
        return cls(
            pool.latent_dim, pool.rope_dim, latent.dtype, rope.dtype, format.group, alignment, format.tail, scale_type
        )

    def parameters(self) -> dict[str, object]:
        return dict(zip(_MACROS, self, strict=True))
