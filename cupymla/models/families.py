"""The families of models. A family gives defaults, which a checkpoint's own settings override."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from . import per_layer
from .settings import Settings
from .unsupported import FAMILY_NEEDS


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Under the names of config.json, where they are not DeepSeek-V3's."""
    rules: tuple[per_layer.Rule, ...] = ()
    """How its layers differ from each other."""
    modules: tuple[str, ...] = ("self_attn",)
    """The attention modules of a block."""
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Other names of a module, a projection or a tensor, in its checkpoints or in transformers."""
    passes_selections: bool = False
    """Whether transformers hands each layer's selection to the next."""

    # What no setting says:
    compresses: bool = False
    """Whether its attention is DeepSeek-V4's, which v4.py describes."""
    rms_norm_eps_for: tuple[str, ...] = ()
    rotary_share_of: Literal["rope", "head"] | None = "rope"
    """What `partial_rotary_factor` is a share of. None if the family's MLA does not read it."""
    mscale_scales_scores: bool = True
    norms_rope_key: bool = False
    gate_in_query: bool = False
    indexer_rotates_last: bool = False
    indexer_norms_input: bool = False


_LATENT_NORMS = "q_a_layernorm", "kv_a_layernorm", "k_rope_only_layernorm"
_SPARSE = {"index_topk": 2048, "indexer_rope_interleave": True}
_UNROTATED = {"mla_use_nope": True, "rope_interleave": False}
_EPS = {"rms_norm_eps": 1e-5}
_MISTRAL_LARGE = {
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 2048.0,
        "original_max_position_embeddings": 512,
        "attention_factor": 1.0,
    },
    "no_rope_layer_interval": 4,
    **dict.fromkeys(("lerope", "ssmax_scaling", "indexer_ssmax_scaling"), True),
}
_MISTRAL_NAMES: dict[str, tuple[str, ...]] = {
    "self_attn": ("attention",),
    "q_proj": ("wq",),
    "kv_a_proj_with_mqa": ("wkv_a_with_mqa",),
    "kv_a_layernorm": ("kv_a_norm",),
    "kv_b_proj": ("wkv_b",),
    "o_proj": ("wo",),
    "softmax_scaling.scale": ("ssmax_scaling.s",),
    "softmax_scaling.bias": ("ssmax_scaling.b",),
}
_DOTS3 = {"rope_theta": 8e7, "sliding_window_size": 512, "attention_gate_type": "headwise"}
_MISTRAL_ROTARY = {
    "rope_type": "yarn",
    "factor": 128.0,
    "original_max_position_embeddings": 8192,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
FAMILIES = {
    "axk1": Family(),
    "axk2": Family({"index_topk": 2048}, spellings={"q_b_proj": ("q_gate_proj",)}, gate_in_query=True),
    "bailing_hybrid": Family(
        {"rope_theta": 6e6, "gated_attention_proj_granularity_type": "head_wise"},
        rules=(per_layer.linear_but_every(6, "layer_group_size"),),
        spellings={"self_attn": ("attention",), "o_proj": ("dense",)},
        rotary_share_of=None,
    ),
    "deepseek_v2": Family(),
    "deepseek_v3": Family(),
    "deepseek_v32": Family({"index_topk": 2048}),
    "deepseek_v4": Family(
        {"rms_norm_eps": 1e-6}, spellings={"self_attn": ("attn",)}, compresses=True, rotary_share_of=None
    ),
    "dots3_note": Family(
        _SPARSE | _EPS | _DOTS3 | {"apply_mla_qkv_lora_rescale": True},
        rules=(per_layer.dots3,),
        rms_norm_eps_for=_LATENT_NORMS,
        rotary_share_of=None,
        mscale_scales_scores=False,
        norms_rope_key=True,
    ),
    "glm4_moe_lite": Family(),
    "glm5_next": Family(
        _SPARSE | _UNROTATED | _EPS | {"index_kpool": 16},
        rules=(per_layer.linear_but_every(4),),
        passes_selections=True,
        rms_norm_eps_for=_LATENT_NORMS,
    ),
    "glm_moe_dsa": Family(_SPARSE, passes_selections=True),
    "hy_v4": Family(
        _SPARSE | _EPS | {"gated_mla": True, "learnable_sink": True, "index_topk_freq": 4},
        spellings={"g_proj": ("linear_gate", "gate_proj"), "sinks": ("learnable_sink_param",)},
        passes_selections=True,
        rms_norm_eps_for=("indexer.k_norm",),
        indexer_rotates_last=True,
    ),
    "kimi_k2": Family(),
    "kimi_k3": Family(_UNROTATED | _EPS | {"mla_use_output_gate": True}, rms_norm_eps_for=_LATENT_NORMS),
    "kimi_linear": Family(_UNROTATED),
    "longcat_flash": Family(
        {"rope_theta": 1e7, "apply_mla_qkv_lora_rescale": True}, modules=("self_attn.0", "self_attn.1")
    ),
    "minicpm3": Family({"rope_interleave": False}),
    "mistral4": Family({"rope_parameters": _MISTRAL_ROTARY}, rotary_share_of="head"),
    "mistral_large4": Family(
        _SPARSE | _EPS | _MISTRAL_LARGE,
        spellings=_MISTRAL_NAMES,
        passes_selections=True,
        rms_norm_eps_for=_LATENT_NORMS,
        indexer_norms_input=True,
    ),
    "sarvam_mla": Family(),
    "youtu": Family(),
}
_ALIASES = {"kimi_k25": "kimi_k2", "longcat_flash_ngram": "longcat_flash", "mistral_large_4": "mistral_large4"}
_TOLD_BY_THE_OUTER = "kimi_k3", *FAMILY_NEEDS
"""Their `text_config` may name an older family, from which they differ."""
_ARCHITECTURES = {f"{name.replace('_', '')}forcausallm": name for name in (*FAMILIES, *_ALIASES, *FAMILY_NEEDS)}


def model_type_of(settings: Settings, outer: Settings) -> str:
    """A key of `FAMILIES`: from `model_type`, or without that from `architectures`. `outer` is the whole model's."""
    settings = outer if outer.get("model_type", str) in _TOLD_BY_THE_OUTER else settings
    name: str | None = settings.get("model_type", str)
    if name is None:
        classes = settings.get("architectures", list, [])
        name = _ARCHITECTURES.get(str(classes[0]).lower()) if classes else None
        if name is None:
            raise ValueError(f"{settings.name} has no model_type, and no MLA model in its architectures: {classes}")
    if (known := _ALIASES.get(name, name.removesuffix("_text"))) in FAMILIES:
        return known
    problem = "is not an MLA model"
    if needs := FAMILY_NEEDS.get(name.removesuffix("_text")):
        problem = f"is an MLA family that is not supported, as it needs {needs}"
    elif "kv_lora_rank" in settings:
        problem = "is an MLA family that is not supported"
    raise ValueError(f"model_type {name!r} {problem}: expected one of {', '.join(FAMILIES)}")
