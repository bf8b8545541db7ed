"""An attention module's sizes, from its config and its tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from .config import Config

INDEXER_TENSORS = tuple(
    f"indexer.{name}" for name in ("wq_b.weight", "wk.weight", "weights_proj.weight", "k_norm.weight", "k_norm.bias")
)
GATE, SINKS, ROPE_KEY_NORM, LEARNED_ROPE = "g_proj.weight", "sinks", "k_rope_only_layernorm.weight", "rotary_emb.alpha"
"""The last belongs to the whole model, and not to an attention module."""
QUERY_SCALE = "softmax_scaling.scale", "softmax_scaling.bias"
INDEX_QUERY_SCALE = tuple(f"indexer.{name}" for name in QUERY_SCALE)
INDEX_INPUT_NORM = "indexer.q_input_norm.weight", "indexer.q_input_norm.bias"
POOL_LOGITS, POOL_BIAS = "indexer.index_kpool_compress_gate", "indexer.index_kpool_compress_ape"
IN_FLOAT32 = POOL_BIAS, SINKS, LEARNED_ROPE, *QUERY_SCALE, *INDEX_QUERY_SCALE
"""Whatever a layer computes in."""


class Geometry(NamedTuple):
    """The names are those of config.json."""

    hidden_size: int
    num_attention_heads: int
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int

    def shapes(self, biases: bool, gate_in_query: bool = False) -> dict[str, tuple[int, ...]]:
        hidden, heads, q_rank, latent, nope, rope, value = self
        matrices = {"kv_a_proj_with_mqa": (latent + rope, hidden), "o_proj": (hidden, heads * value)}
        if q_rank:
            matrices["q_a_proj"] = q_rank, hidden
        shapes: dict[str, tuple[int, ...]] = {f"{name}.bias": shape[:1] for name, shape in matrices.items() if biases}
        matrices["kv_b_proj"] = heads * (nope + value), latent
        matrices["q_b_proj" if q_rank else "q_proj"] = heads * (nope + rope), q_rank or hidden
        if gate_in_query:
            matrices["q_b_proj"] = heads * (nope + rope + value), 2 * (q_rank or 0)
        norms = {"kv_a_layernorm": (latent,), "q_a_layernorm": (q_rank,)} if q_rank else {"kv_a_layernorm": (latent,)}
        return shapes | {f"{name}.weight": shape for name, shape in (*matrices.items(), *norms.items())}


def optional_tensors(config: Config) -> dict[str, str]:
    """Those of the parts that are switched on, each with the setting that calls for it."""
    family, indexes, of_family = config.family, config.has_indexer, f"model_type {config.model_type!r}"
    parts = [
        (INDEXER_TENSORS, "index_topk", indexes),
        ((POOL_LOGITS, POOL_BIAS), "index_kpool", indexes and config.index_pool),
        ((GATE,), config.gate.setting if config.gate else "", config.gate),
        ((SINKS,), "learnable_sink", config.get("learnable_sink", bool)),
        (QUERY_SCALE, "ssmax_scaling", config.values.get("ssmax_scaling")),
        (INDEX_QUERY_SCALE, "indexer_ssmax_scaling", indexes and config.values.get("indexer_ssmax_scaling")),
        (INDEX_INPUT_NORM, of_family, indexes and family.indexer_norms_input),
        ((ROPE_KEY_NORM,), of_family, family.norms_rope_key),
    ]
    return {name: setting for names, setting, is_on in parts if is_on for name in names}


def geometry_of(config: Config, shapes: Mapping[str, tuple[int, ...]]) -> Geometry:
    """From the config, and from the tensors where that is silent. The two must agree."""

    def size(key: str, tensor: str, axis: int, parts: int = 1, less: int = 0) -> int:
        if key in config or f"{tensor}.weight" not in shapes:
            return config.integer(key, may_be_zero=key == "qk_rope_head_dim")
        return (*shapes[f"{tensor}.weight"], 0, 0)[axis] // parts - less

    heads, latent = config.integer("num_attention_heads"), size("kv_lora_rank", "kv_b_proj", 1)
    value = size("v_head_dim", "o_proj", 1, heads)
    geometry = Geometry(
        size("hidden_size", "o_proj", 0),
        heads,
        size("q_lora_rank", "q_a_proj", 0) if "q_a_proj.weight" in shapes else None,
        latent,
        size("qk_nope_head_dim", "kv_b_proj", 0, heads, value),
        size("qk_rope_head_dim", "kv_a_proj_with_mqa", 0, 1, latent),
        value,
    )
    optional: dict[str, tuple[int, ...]] = dict.fromkeys((SINKS, *QUERY_SCALE), (heads,))
    optional[GATE] = heads if config.gate and config.gate.per_head else heads * value, geometry.hidden_size
    optional |= {ROPE_KEY_NORM: (geometry.qk_rope_head_dim,), LEARNED_ROPE: (geometry.qk_rope_head_dim // 2,)}
    for name, shape in (geometry.shapes("o_proj.bias" in shapes, config.family.gate_in_query) | optional).items():
        if shapes.get(name, shape) != shape:
            raise ValueError(f"{name}: expected shape {shape} for {geometry}, got {shapes[name]}")
    return geometry
