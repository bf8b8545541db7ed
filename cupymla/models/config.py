"""What config.json says about attention, and how the families of models differ."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

NORM_EPS = 1e-6
"""Of the two latent norms, and the indexer's. No family passes them its `rms_norm_eps`."""


@dataclass(frozen=True)
class Family:
    rope_pairs: str | None = None
    """None: `rope_interleave` says."""
    rotates: bool = True
    theta: float = 1e4
    default_rotary: Mapping[str, Any] = field(default_factory=dict)
    rotary_of_whole_head: bool = False
    """Whether `partial_rotary_factor` is a share of nope + rope, and not of rope."""
    query_grows: bool = False
    """With position, by `llama_4_scaling_beta`."""
    rescales_latents: bool = False
    """Whether query and latent are multiplied by sqrt(hidden / their rank)."""
    modules: tuple[str, ...] = ("self_attn",)
    """The attention modules of a block."""
    indexer_pairs: str | None = None
    """How the indexer rotates; None for a dense family."""
    shares_selections: bool = False


_MISTRAL_ROTARY = {
    "rope_type": "yarn",
    "factor": 128.0,
    "original_max_position_embeddings": 8192,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
FAMILIES = {
    "deepseek_v2": Family("interleaved"),
    "deepseek_v3": Family(),
    "deepseek_v32": Family("interleaved", indexer_pairs="half"),
    "glm4_moe_lite": Family(),
    "glm_moe_dsa": Family("interleaved", indexer_pairs="interleaved", shares_selections=True),
    "kimi_k2": Family(),
    "kimi_linear": Family("half", rotates=False),
    "longcat_flash": Family("interleaved", theta=1e7, rescales_latents=True, modules=("self_attn.0", "self_attn.1")),
    "minicpm3": Family("half"),
    "mistral4": Family(default_rotary=_MISTRAL_ROTARY, rotary_of_whole_head=True, query_grows=True),
    "youtu": Family(),
}


class Settings:
    """A JSON object in which null means absent, read with checks."""

    def __init__(self, values: object, name: str = "config.json") -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{name}: expected a JSON object, got {values!r}")
        self.name, self.values = name, {key: value for key, value in values.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.values.get(key, default)
        if key in self and not isinstance(value, kind):
            raise ValueError(f"{key} in {self.name}: expected a {kind.__name__}, got {value!r}")
        return value

    def number(self, key: str, default: float | None = None, *, may_be_zero: bool = False) -> float:
        """A positive number, which must be there if it has no default."""
        value: Any = self.values.get(key, default)
        if type(value) not in (int, float) or not (0 < value < math.inf or (may_be_zero and value == 0)):
            raise ValueError(f"{key} in {self.name}: expected a positive number, got {value!r}")
        return value  # type: ignore[no-any-return]


class Config(Settings):
    """The settings of the language model, which may be nested in those of a larger one."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        outer = Settings(values)
        super().__init__(outer.values | Settings(outer.get("text_config", dict, {})).values)
        self.model_type = self.get("model_type", str)
        if self.model_type not in FAMILIES:
            problem = "is an MLA family that is not supported" if "kv_lora_rank" in self else "is not an MLA model"
            raise ValueError(f"model_type {self.model_type!r} {problem}: expected one of {', '.join(FAMILIES)}")
        self.family = FAMILIES[self.model_type]
        interleaved = self.get("rope_interleave", bool, True)
        self.rope_pairs = self.family.rope_pairs or ("interleaved" if interleaved else "half")
        self.scale_blocks = self._scale_blocks()

    def _scale_blocks(self) -> list[int] | None:
        """The rows and columns of an fp8 matrix that share a scale; None for the whole matrix."""
        quantisation = Settings(self.get("quantization_config", dict, {}), "quantization_config")
        if quantisation.values and (method := quantisation.values.get("quant_method")) != "fp8":
            raise ValueError(f"quant_method in quantization_config: expected 'fp8', got {method!r}")
        blocks: list[int] | None = quantisation.get("weight_block_size", list)
        if blocks is not None and (len(blocks) != 2 or not all(type(size) is int and size > 0 for size in blocks)):
            raise ValueError(f"weight_block_size in quantization_config: expected two sizes, got {blocks}")
        return blocks

    def has_indexer(self, layer: int) -> bool:
        """A sparse layer without one uses the selection of the layer before."""
        if not self.family.shares_selections:
            return self.family.indexer_pairs is not None
        kinds = self.get("indexer_types", list, self.values.get("index_topk_pattern"))
        if kinds is None:
            every, skipped = (
                self.get(key, int, usual) for key, usual in (("index_topk_freq", 1), ("index_skip_topk_offset", 2))
            )
            return bool(max(layer - skipped + 1, 0) % max(every, 1) == 0)
        kind = kinds[layer] if isinstance(kinds, list | str) and layer < len(kinds) else None
        if kind not in ("full", "F", "shared", "S"):
            raise ValueError(f"indexer_types: expected 'full' or 'shared' for layer {layer}, got {kind!r}")
        return kind in ("full", "F")

    def module(self, layer: int) -> str:
        """The name of an attention module, from `layers` on."""
        block, index = divmod(layer, len(self.family.modules))
        kinds = self.get("layer_types", list, [])
        linear = Settings(self.get("linear_attn_config", dict, {})).get("kda_layers", list, [])  # counted from 1
        if kinds[block : block + 1] == ["linear_attention"] or (not kinds and block + 1 in linear):
            raise ValueError(f"layer: expected an MLA layer, got {layer}, which is not one: it is linear_attention")
        return f"layers.{block}.{self.family.modules[index]}."
