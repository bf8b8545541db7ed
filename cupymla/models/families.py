"""The families of models. A family gives defaults, which a checkpoint's own settings override."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .settings import Settings
from .unsupported import FAMILY_NEEDS


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Under the names of config.json, where they are not DeepSeek-V3's."""
    rotary_of_whole_head: bool = False
    """Whether `partial_rotary_factor` is a share of nope + rope, and not of rope."""
    modules: tuple[str, ...] = ("self_attn",)
    """The attention modules of a block."""
    passes_selections: bool = False
    """Whether transformers hands each layer's selection to the next."""


_MISTRAL_ROTARY = {
    "rope_type": "yarn",
    "factor": 128.0,
    "original_max_position_embeddings": 8192,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
FAMILIES = {
    "deepseek_v2": Family(),
    "deepseek_v3": Family(),
    "deepseek_v32": Family({"index_topk": 2048}),
    "glm4_moe_lite": Family(),
    "glm_moe_dsa": Family({"index_topk": 2048, "indexer_rope_interleave": True}, passes_selections=True),
    "kimi_k2": Family(),
    "kimi_linear": Family({"mla_use_nope": True, "rope_interleave": False}),
    "longcat_flash": Family(
        {"rope_theta": 1e7, "apply_mla_qkv_lora_rescale": True}, modules=("self_attn.0", "self_attn.1")
    ),
    "minicpm3": Family({"rope_interleave": False}),
    "mistral4": Family({"rope_parameters": _MISTRAL_ROTARY}, rotary_of_whole_head=True),
    "youtu": Family(),
}
_ALIASES = {"kimi_k25": "kimi_k2", "longcat_flash_ngram": "longcat_flash"}
_ARCHITECTURES = {f"{name.replace('_', '')}forcausallm": name for name in (*FAMILIES, *_ALIASES, *FAMILY_NEEDS)}


def model_type_of(settings: Settings) -> str:
    """A key of `FAMILIES`: from `model_type`, or without that from `architectures`."""
    name: str | None = settings.get("model_type", str)
    if name is None:
        classes = settings.get("architectures", list, [])
        name = _ARCHITECTURES.get(str(classes[0]).lower()) if classes else None
        if name is None:
            raise ValueError(f"{settings.name} has no model_type, and no MLA model in its architectures: {classes}")
    if (known := _ALIASES.get(name, name)) in FAMILIES:
        return known
    problem = "is not an MLA model"
    if needs := FAMILY_NEEDS.get(name.removesuffix("_text")):
        problem = f"is an MLA family that is not supported, as it needs {needs}"
    elif "kv_lora_rank" in settings:
        problem = "is an MLA family that is not supported"
    raise ValueError(f"model_type {name!r} {problem}: expected one of {', '.join(FAMILIES)}")
