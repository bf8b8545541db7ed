"""An attention module's sizes, from its config and its tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from .config import Config

INDEXER_TENSORS = tuple(
    f"indexer.{name}" for name in ("wq_b.weight", "wk.weight", "weights_proj.weight", "k_norm.weight", "k_norm.bias")
)


class Geometry(NamedTuple):
    """The names are those of config.json."""

    hidden_size: int
    num_attention_heads: int
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int

    def shapes(self, biases: bool) -> dict[str, tuple[int, ...]]:
        hidden, heads, q_rank, latent, nope, rope, value = self
        matrices = {"kv_a_proj_with_mqa": (latent + rope, hidden), "o_proj": (hidden, heads * value)}
        if q_rank:
            matrices["q_a_proj"] = q_rank, hidden
        shapes: dict[str, tuple[int, ...]] = {f"{name}.bias": shape[:1] for name, shape in matrices.items() if biases}
        matrices["kv_b_proj"] = heads * (nope + value), latent
        matrices["q_b_proj" if q_rank else "q_proj"] = heads * (nope + rope), q_rank or hidden
        norms = {"kv_a_layernorm": (latent,), "q_a_layernorm": (q_rank,)} if q_rank else {"kv_a_layernorm": (latent,)}
        return shapes | {f"{name}.weight": shape for name, shape in (*matrices.items(), *norms.items())}


def geometry_of(config: Config, shapes: Mapping[str, tuple[int, ...]]) -> Geometry:
    """From the config, and from the tensors where that is silent. The two must agree."""

    def size(key: str, tensor: str, axis: int, parts: int = 1, less: int = 0) -> int:
        if key in config:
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
    for name, shape in geometry.shapes("o_proj.bias" in shapes).items():
        if shapes[name] != shape:
            raise ValueError(f"{name}: expected shape {shape} for {geometry}, got {shapes[name]}")
    return geometry
