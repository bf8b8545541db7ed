"""From a checkpoint's settings and tensors to a layer's parts."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from ..layers.attention import LatentAttention, Parts
from ..layers.indexer import Indexer
from ..layers.parts import Linear, Norm
from ..runtime import Array, ExecContext
from ..specs.formats import format_named
from ..specs.projections import Blocks, LowRank, Rotary
from .config import NORM_EPS, Config
from .geometry import INDEXER_TENSORS, Geometry, geometry_of
from .rope import rope_of
from .settings import is_positive

INT8 = {None: (), "w_uq": ("q_b_proj", "q_proj"), "all": ("q_a_proj", "q_b_proj", "q_proj", "kv_a_proj_with_mqa")}
"""The projections that each choice quantises."""


class Extras(NamedTuple):
    """What projections have beyond a weight and a bias, by their names."""

    blocks: Mapping[str, Blocks] = MappingProxyType({})
    low_ranks: Mapping[str, LowRank] = MappingProxyType({})


PLAIN = Extras()


def geometry_of_arrays(config: Config, tensors: Mapping[str, Array]) -> Geometry:
    return geometry_of(config, {name: each.shape for name, each in tensors.items()})


def assemble(
    config: Config, tensors: Mapping[str, Array], int8: str | None = None, extras: Extras = PLAIN
) -> LatentAttention:
    """The tensors, by their names within the attention module, are used in place."""

    def linear(name: str) -> Linear:
        weight, bias = tensors[f"{name}.weight"], tensors.get(f"{name}.bias")
        stored = Linear(weight, bias, blocks=extras.blocks.get(name), low_rank=extras.low_ranks.get(name))
        return stored.as_int8() if name in INT8[int8] else stored

    hidden, heads, q_rank, latent, nope, rope, value = geometry_of_arrays(config, tensors)
    keys_and_values, embedding = tensors["kv_b_proj.weight"].split(0, heads), rope_of(config, nope, rope)
    with ExecContext({"weights": keys_and_values}) as ctx:
        rotary = Rotary(ctx.adopt(embedding.frequencies), embedding.amplitude, embedding.original, embedding.growth)
    has_indexer = INDEXER_TENSORS[0] in tensors
    parts = Parts(
        q_down=linear("q_a_proj") if q_rank else None,
        q_norm=Norm(tensors["q_a_layernorm.weight"], NORM_EPS) if q_rank else None,
        q_up=linear("q_b_proj" if q_rank else "q_proj"),
        kv_down=linear("kv_a_proj_with_mqa"),
        kv_norm=Norm(tensors["kv_a_layernorm.weight"], NORM_EPS),
        w_uk=keys_and_values.narrowed(1, 0, nope),
        w_uv=keys_and_values.narrowed(1, nope, value).transposed(),
        out_proj=linear("o_proj"),
        rotary=rotary,
        rope_pairs=config.rope_pairs,
        scale=(nope + rope) ** -0.5 * embedding.score_factor,
        query_factor=math.sqrt(hidden / (q_rank or hidden)) if config.rescales_query else 1.0,
        latent_factor=math.sqrt(hidden / latent) if config.rescales_latent else 1.0,
        is_sparse=config.is_sparse,
        indexer=_indexer(config, tensors, linear, hidden, q_rank or hidden, rope) if has_indexer else None,
    )
    return LatentAttention(parts)


def _indexer(
    config: Config, tensors: Mapping[str, Array], linear: Callable[[str], Linear], hidden: int, q_rank: int, rope: int
) -> Indexer:
    _, w_k, w_heads, gamma, beta = given = [tensors[name] for name in INDEXER_TENSORS]
    heads, width = config.integer("index_n_heads", w_heads.shape[0]), config.integer("index_head_dim", w_k.shape[0])
    shapes = (heads * width, q_rank), (width, hidden), (heads, hidden), (width,), (width,)
    for name, array, shape in zip(INDEXER_TENSORS, given, shapes, strict=True):
        if array.shape != shape:
            raise ValueError(f"{name}: expected shape {shape}, got {array.shape}")
    if width < rope:
        raise ValueError(f"index_head_dim: expected at least the {rope} columns that are rotated, got {width}")
    interleaved, top_k = config.get("indexer_rope_interleave", bool, False), config.integer("index_topk")
    q_proj, k_proj, weights_proj = (linear(name.removesuffix(".weight")) for name in INDEXER_TENSORS[:3])
    return Indexer(q_proj, k_proj, weights_proj, Norm(gamma, NORM_EPS, beta), interleaved, top_k)


def calibrated(format: str | None, k_scale: float) -> float:
    """The scale of a cache of that format, where the caller gives none."""
    scale = k_scale if format is not None and format_named(format).scaled else 1.0
    if not is_positive(scale):
        raise ValueError(f"k_scale in the checkpoint: expected a positive number, got {scale}. Pass a scale")
    return scale
