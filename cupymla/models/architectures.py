"""The two kinds of attention module, as loading them needs to know: DeepSeek-V3's and its kin, and DeepSeek-V4's."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

from . import geometry, inventory, v4
from .config import Config


class Architecture(NamedTuple):
    """All names are ours, within the attention module."""

    weight_names: Callable[[Config, Collection[str]], dict[str, str]]
    """From each tensor that the layer is made of, to its name among those present."""
    dtype_of: str
    """The matrix whose stored dtype is the layer's, unless it is fp8."""
    fp8: tuple[str, ...]
    """The projections that a layer can hold in fp8."""
    in_float32: Collection[str]
    kept_wide: Collection[str]
    """The matrices that transformers keeps in float32 in some 16-bit models."""
    stacks: tuple[tuple[str, ...], ...] = ()
    """Projections of one input, which are one GEMM if their weights lie one after another."""


_LATENT = Architecture(
    inventory.weight_names,
    "kv_b_proj.weight",
    # Attention multiplies by each head of kv_b_proj in 16 bits.
    ("q_a_proj", "q_b_proj", "q_proj", "kv_a_proj_with_mqa", "g_proj", "o_proj", "indexer.wq_b", "indexer.wk"),
    geometry.IN_FLOAT32,
    ("indexer.weights_proj.weight",),
)
_COMPRESSED = Architecture(
    lambda config, present: v4.weight_names(config.compressed, present),
    "o_b_proj.weight",
    v4.FP8,
    v4.IN_FLOAT32,
    [f"{name}.weight" for name in v4.POOLED],
    v4.STACKS,
)


def architecture_of(config: Config) -> Architecture:
    return _COMPRESSED if config.family.compresses else _LATENT
