"""The cache formats, as data."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from ..runtime import ITEM_BYTES

FLOATS = ("float32", "float16", "bfloat16")
E4M3 = "float8_e4m3fn"
LARGEST = {"int8": 127.0, E4M3: 448.0}


class Part(NamedTuple):
    """Of a fused row."""

    first_byte: int
    width: int
    dtype: str


@dataclass(frozen=True)
class Format:
    """How a row is stored."""

    name: str
    latent: str
    rope: str | None
    """None: the cache's `dtype`."""
    group: int = 0
    """Latent columns that share a scale, or 0."""
    scaled: bool = False
    """Whether values are divided by the cache's `scale` before they are stored."""
    scales: str = "float32"
    """The dtype of the groups' scales."""
    order: tuple[str, ...] = ("latent", "scales", "rope")
    """Of the parts in a fused row."""

    def groups(self, latent_dim: int) -> int:
        return -(-latent_dim // self.group) if self.group else 0

    def parts(self, latent_dim: int, rope_dim: int, dtype: str) -> dict[str, Part]:
        """Where each lies in a fused row of a cache that reads as `dtype`."""
        widths = {"latent": latent_dim, "scales": self.groups(latent_dim), "rope": rope_dim}
        dtypes = {"latent": self.latent, "scales": self.scales, "rope": self.rope or dtype}
        starts = itertools.accumulate((widths[name] * ITEM_BYTES[dtypes[name]] for name in self.order), initial=0)
        return {name: Part(start, widths[name], dtypes[name]) for name, start in zip(self.order, starts, strict=False)}

    def row_bytes(self, latent_dim: int, rope_dim: int, dtype: str) -> int:
        return sum(each.width * ITEM_BYTES[each.dtype] for each in self.parts(latent_dim, rope_dim, dtype).values())


FORMATS = {
    each.name: each
    for each in (
        *(Format(name, name, name) for name in FLOATS),
        Format("fp8", E4M3, E4M3, scaled=True),
        Format("int8_grouped", "int8", None, group=128),
        Format("fp8_grouped", E4M3, "bfloat16", group=128),
    )
}


def format_named(name: object) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format: expected one of {', '.join(FORMATS)}, got {name!r}")
    return FORMATS[name]
