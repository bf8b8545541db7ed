"""From a checkpoint's settings and tensors to a layer's parts."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from ..layers.attention import LatentAttention, OptionalParts, Parts
from ..layers.compressed_attention import CompressedAttention
from ..layers.indexer import Indexer, PooledKeys, SingleKeys
from ..layers.parts import Linear, Norm
from ..layers.prologs import Projections
from ..runtime import Array, ExecContext
from ..specs.formats import format_named
from ..specs.projections import Blocks, LowRank, PositionScale, Rotary
from . import v4
from .config import Config
from .geometry import (
    GATE,
    INDEX_INPUT_NORM,
    INDEX_QUERY_SCALE,
    INDEXER_TENSORS,
    LEARNED_ROPE,
    POOL_BIAS,
    POOL_LOGITS,
    QUERY_SCALE,
    ROPE_KEY_NORM,
    SINKS,
    Geometry,
    geometry_of,
)
from .rope import Rope, rope_of
from .settings import is_positive

INT8 = {None: (), "w_uq": ("q_b_proj", "q_proj"), "all": ("q_a_proj", "q_b_proj", "q_proj", "kv_a_proj_with_mqa")}
"""The projections that each choice quantises."""


class Extras(NamedTuple):
    """What projections have beyond a weight and a bias, by their names."""

    blocks: Mapping[str, Blocks] = MappingProxyType({})
    low_ranks: Mapping[str, LowRank] = MappingProxyType({})
    dtype: str = "bfloat16"
    """Of the layer, for one whose matrices may all be in fp8."""


PLAIN = Extras()


def geometry_of_arrays(config: Config, tensors: Mapping[str, Array]) -> Geometry | v4.Geometry:
    return config.compressed if config.family.compresses else _latent_geometry(config, tensors)


def _latent_geometry(config: Config, tensors: Mapping[str, Array]) -> Geometry:
    return geometry_of(config, {name: each.shape for name, each in tensors.items()})


class _Tensors(NamedTuple):
    """Makes parts of a module's tensors, by our names."""

    config: Config
    arrays: Mapping[str, Array]
    int8: str | None
    extras: Extras

    def linear(self, name: str) -> Linear:
        weight, bias = self.arrays[f"{name}.weight"], self.arrays.get(f"{name}.bias")
        stored = Linear(weight, bias, blocks=self.extras.blocks.get(name), low_rank=self.extras.low_ranks.get(name))
        return stored.as_int8() if name in INT8[self.int8] else stored

    def norm(self, name: str) -> Norm:
        return Norm(self.arrays[f"{name}.weight"], self.config.eps_of(name), self.arrays.get(f"{name}.bias"))

    def scale(self, names: Sequence[str]) -> PositionScale | None:
        return PositionScale(*(self.arrays[name] for name in names)) if names[0] in self.arrays else None


def assemble(
    config: Config, tensors: Mapping[str, Array], int8: str | None = None, extras: Extras = PLAIN
) -> LatentAttention | CompressedAttention:
    """The config is one layer's. The tensors, by our names within the attention module, are used in place."""
    return (_compressed if config.family.compresses else _latent)(_Tensors(config, tensors, int8, extras))


def compressed_rope(config: Config) -> Rope:
    geometry = config.compressed
    settings = {
        "rope_scaling": None,
        "original_max_position_embeddings": None,
        "rope_parameters": v4.rope_settings(config, geometry),
    }
    embedding = rope_of(config.with_values(settings), 0, geometry.qk_rope_head_dim)
    if embedding.growth or embedding.score_factor != 1:
        raise ValueError(
            f"mscale_all_dim and llama_4_scaling in {config.name} are not supported for {config.model_type}"
        )
    return embedding


def _compressed(own: _Tensors) -> CompressedAttention:
    config, geometry = own.config, own.config.compressed
    if own.int8:
        raise ValueError(f'int8: expected None for {config.model_type}, got {own.int8!r}. It takes weights="fp8"')
    embedding = compressed_rope(config)
    with ExecContext({"weights": own.arrays["sinks"]}) as ctx:
        rotary = Rotary(ctx.adopt(embedding.frequencies), embedding.amplitude, embedding.original, 0.0)
    return v4.assemble(geometry, own.arrays, own.linear, rotary, config.eps_of("kv_norm"), own.extras.dtype)


def _latent(own: _Tensors) -> LatentAttention:
    config, tensors, int8, _ = own
    hidden, heads, q_rank, latent, nope, rope, value = _latent_geometry(config, tensors)
    keys_and_values = tensors["kv_b_proj.weight"].split(0, heads)
    with ExecContext({"weights": keys_and_values}) as ctx:
        embedding = rope_of(config, nope, rope, ctx.fetch(tensors[LEARNED_ROPE]) if LEARNED_ROPE in tensors else None)
        rotary = Rotary(ctx.adopt(embedding.frequencies), embedding.amplitude, embedding.original, embedding.growth)
    projections = Projections(
        q_down=own.linear("q_a_proj") if q_rank else None,
        q_norm=own.norm("q_a_layernorm") if q_rank else None,
        q_up=own.linear("q_b_proj" if q_rank else "q_proj"),
        kv_down=own.linear("kv_a_proj_with_mqa") if config.cache_source is None else None,
        kv_norm=own.norm("kv_a_layernorm") if config.cache_source is None else None,
        w_uk=keys_and_values.narrowed(1, 0, nope),
        rope=rope,
        rope_pairs=config.rope_pairs,
        latent_factor=math.sqrt(hidden / latent) if config.rescales_latent else 1.0,
        rope_key_norm=own.norm("k_rope_only_layernorm") if ROPE_KEY_NORM in tensors else None,
        gate_in_query=config.family.gate_in_query,
    )
    _check_prolog(config, projections, int8, rotary)
    gate = own.linear("g_proj") if GATE in tensors else None
    parts = Parts(
        projections,
        w_uv=keys_and_values.narrowed(1, nope, value).transposed(),
        out_proj=own.linear("o_proj"),
        rotary=rotary,
        scale=(nope + rope) ** -0.5 * embedding.score_factor,
        query_factor=math.sqrt(hidden / (q_rank or hidden)) if config.rescales_query else 1.0,
        is_sparse=config.is_sparse,
        indexer=_indexer(own, hidden, q_rank or hidden, rope) if INDEXER_TENSORS[0] in tensors else None,
        optional=OptionalParts(own.scale(QUERY_SCALE), config.window, tensors.get(SINKS), gate),
    )
    return LatentAttention(parts)


def _check_prolog(config: Config, projections: Projections, int8: str | None, rotary: Rotary) -> None:
    """Refuses what only the fused prolog does, for a family that cannot use it."""
    if not projections.can_be_fused and int8:
        raise ValueError(
            f'int8: expected None for this layer of {config.model_type}, got {int8!r}. It takes weights="fp8"'
        )
    if not projections.can_be_fused and rotary.growth:
        raise ValueError(f"llama_4_scaling in {config.name}: that is not supported for {config.model_type}")
    if projections.gate_in_query and config.rescales_query:
        raise ValueError(f"mla_scale_q_lora in {config.name}: that is not supported for {config.model_type}")


def _index_keys(own: _Tensors) -> SingleKeys | PooledKeys:
    config, norm = own.config, own.norm("indexer.k_norm")
    if not config.index_pool:
        return SingleKeys(norm, config.get("indexer_rope_interleave", bool, False), config.family.indexer_rotates_last)
    tail = config.index_pool - 1 if config.get("index_kpool_always_select_tail", bool, True) else 0
    return PooledKeys(norm, Linear(own.arrays[POOL_LOGITS]), own.arrays[POOL_BIAS], tail)


def _indexer(own: _Tensors, hidden: int, q_rank: int, rope: int) -> Indexer:
    config, (_, w_k, w_heads, _, _) = own.config, (own.arrays[name] for name in INDEXER_TENSORS)
    heads, width = config.integer("index_n_heads", w_heads.shape[0]), config.integer("index_head_dim", w_k.shape[0])
    usual = (heads * width, q_rank), (width, hidden), (heads, hidden), (width,), (width,)
    shapes = dict(zip(INDEXER_TENSORS, usual, strict=True))
    shapes |= dict.fromkeys(INDEX_INPUT_NORM, (q_rank,)) | dict.fromkeys(INDEX_QUERY_SCALE, (heads,))
    shapes |= {POOL_LOGITS: (width, hidden), POOL_BIAS: (config.index_pool or 0, width)}
    for name, shape in shapes.items():
        if name in own.arrays and own.arrays[name].shape != shape:
            raise ValueError(f"{name}: expected shape {shape}, got {own.arrays[name].shape}")
    if width < rope:
        raise ValueError(f"index_head_dim: expected at least the {rope} columns that are rotated, got {width}")
    return Indexer(
        q_proj=own.linear("indexer.wq_b"),
        k_proj=own.linear("indexer.wk"),
        weights_proj=own.linear("indexer.weights_proj"),
        keys=_index_keys(own),
        top_k=config.integer("index_topk"),
        input_norm=own.norm("indexer.q_input_norm") if INDEX_INPUT_NORM[0] in own.arrays else None,
        query_scale=own.scale(INDEX_QUERY_SCALE),
    )


def calibrated(format: str | None, k_scale: float) -> float:
    """The scale of a cache of that format, where the caller gives none."""
    scale = k_scale if format is not None and format_named(format).scaled else 1.0
    if not is_positive(scale):
        raise ValueError(f"k_scale in the checkpoint: expected a positive number, got {scale}. Pass a scale")
    return scale
