"""The cache formats, as data."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from ..runtime import ITEM_BYTES

FLOATS = ("float32", "float16", "bfloat16")
E4M3 = "float8_e4m3fn"
E8M0 = "uint8"
"""The dtype of a scale that is a power of two: its exponent plus 127, or 255 for NaN."""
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
    tail: int = 0
    """The latent's last columns, which are not quantised. They are stored as the part called rope."""
    latent_dim: int | None = None
    """The only one that it stores, if it is made for one."""
    has_rope: bool = True
    scales_apart: bool = False
    """Whether the scales, last in `order`, are cut off their rows, and follow all rows of the page."""
    scale_pitch: int = 0
    """The bytes that a row's scales take with their pad, or 0 if they have none."""
    page_multiple: int = 1
    """A page that we allocate is padded to a multiple of so many bytes."""

    def check_widths(self, latent_dim: int, rope_dim: int) -> None:
        if self.latent_dim not in (None, latent_dim):
            raise ValueError(f"latent_dim: expected {self.latent_dim} for format {self.name}, got {latent_dim}")
        if rope_dim and not self.has_rope:
            why = f"keeps the rotated columns as the latent's last {self.tail}" if self.tail else "has no RoPE key"
            raise ValueError(f"rope_dim: expected 0, since format {self.name} {why}, got {rope_dim}")

    def groups(self, latent_dim: int) -> int:
        return -(-(latent_dim - self.tail) // self.group) if self.group else 0

    def parts(self, latent_dim: int, rope_dim: int, dtype: str) -> dict[str, Part]:
        """Where each lies in a fused row of a cache that reads as `dtype`."""
        widths = {"latent": latent_dim - self.tail, "scales": self.groups(latent_dim), "rope": rope_dim + self.tail}
        dtypes = {"latent": self.latent, "scales": self.scales, "rope": self.rope or dtype}
        starts = itertools.accumulate((widths[name] * ITEM_BYTES[dtypes[name]] for name in self.order), initial=0)
        return {name: Part(start, widths[name], dtypes[name]) for name, start in zip(self.order, starts, strict=False)}

    def row_bytes(self, latent_dim: int, rope_dim: int, dtype: str) -> int:
        """With its scales, wherever they lie."""
        start, width, kind = self.parts(latent_dim, rope_dim, dtype)[self.order[-1]]
        return start + (self.scale_pitch or width * ITEM_BYTES[kind])

    def page_bytes(self, page_size: int, row_bytes: int) -> int:
        """Of a page that we allocate."""
        return page_size * row_bytes + -(page_size * row_bytes) % self.page_multiple


_SCALES_LAST = "latent", "rope", "scales"
FORMATS = {
    each.name: each
    for each in (
        *(Format(name, name, name) for name in FLOATS),
        Format("fp8", E4M3, E4M3, scaled=True),
        Format("int8_grouped", "int8", None, group=128),
        Format("fp8_grouped", E4M3, "bfloat16", group=128),
        Format(
            "fp8_v4", E4M3, "bfloat16", group=64, scales=E8M0, order=_SCALES_LAST, tail=64, latent_dim=512,
            has_rope=False, scales_apart=True, scale_pitch=8, page_multiple=576,
        ),
        Format(
            "fp8_index", E4M3, "bfloat16", group=128, order=_SCALES_LAST, has_rope=False, scales_apart=True,
            page_multiple=16,
        ),
    )
}  # fmt: skip
WITH_ROPE = tuple(name for name, each in FORMATS.items() if each.has_rope)
"""The formats that can hold the rows of any MLA model."""


def format_named(name: object) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format: expected one of {', '.join(FORMATS)}, got {name!r}")
    return FORMATS[name]
