"""The cache formats, as data."""

from __future__ import annotations

from dataclasses import dataclass

FLOATS = ("float32", "float16", "bfloat16")
E4M3 = "float8_e4m3fn"
LARGEST = {"int8": 127.0, E4M3: 448.0}


@dataclass(frozen=True)
class Format:
    """How a row is stored. A fused row is its latent, then its group scales, then its rope."""

    name: str
    latent: str
    rope: str | None
    """None: the cache's `dtype`."""
    group: int = 0
    """Latent columns that share a float32 scale, or 0."""
    scaled: bool = False
    """Whether values are divided by the cache's `scale` before they are stored."""

    def groups(self, latent_dim: int) -> int:
        return -(-latent_dim // self.group) if self.group else 0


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
