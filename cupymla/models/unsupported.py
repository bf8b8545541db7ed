"""What transformers or vLLM compute for some MLA model and we do not, with what each would need."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .settings import Settings

_GATE, _SINKS, _WINDOW = "an output gate", "attention sinks", "a sliding window"
_POOLS, _COMPRESSED, _MROPE = "pooled index keys", "compressed rows", "multimodal RoPE"
_SSMAX, _OUTPUT_NORM = "queries scaled per head by position", "a norm on the output"
_PER_LAYER = "settings that differ by layer"

FAMILY_NEEDS = {
    "axk1": "to be tested against its own implementation",
    "axk2": f"{_GATE} within q_b_proj",
    "bailing_hybrid": f"{_GATE} per head",
    "deepseek_v4": f"{_COMPRESSED}, {_WINDOW}, {_SINKS} and a grouped output projection",
    "deepseek_v41": f"{_COMPRESSED} shared between layers, {_WINDOW}, {_SINKS} and a grouped output projection",
    "dots3_note": f"{_GATE} per head, {_WINDOW} and a norm on the RoPE key",
    "glm5_next": f"{_POOLS} and latent norms that use rms_norm_eps",
    "hy_v4": f"{_GATE}, {_SINKS} and an indexer that rotates its last channels",
    "hy_v4_flash": f"{_GATE}, {_SINKS}, {_WINDOW}, {_POOLS} and {_OUTPUT_NORM}",
    "hy_v4_vl": f"{_GATE}, {_SINKS} and {_MROPE}",
    "kimi_k3": _GATE,
    "kimi_k31": f"{_GATE} and an indexer without RoPE",
    "mistral_large4": f"{_SSMAX}, learned RoPE frequencies and caches shared between layers",
    "pangu_ultra_moe": "latent norms that use rms_norm_eps",
    "sarvam_mla": "to be tested against its own implementation",
}
FAMILY_NEEDS["mistral_large_4"] = FAMILY_NEEDS["mistral_large4"]

SETTING_NEEDS = {
    "mla_use_output_gate": _GATE,
    "gated_mla": _GATE,
    "attention_gate_type": _GATE,
    "gated_attention_proj_granularity_type": _GATE,
    "learnable_sink": _SINKS,
    "param_sink_number": _SINKS,
    "is_causal": "attention that is not causal",
    "attn_logit_softcapping": "a soft cap on the scores",
    "qk_norm": "norms on each head's query and key",
    "attn_post_proj_norm": _OUTPUT_NORM,
    "o_groups": "a grouped output projection",
    "compress_ratios": _COMPRESSED,
    "compress_rates": _COMPRESSED,
    "index_kpool": _POOLS,
    "dsa_config": "an indexer without RoPE",
    "dfly_external_topk": "the selection of another model",
    "ssmax_scaling": _SSMAX,
    "indexer_ssmax_scaling": _SSMAX,
    "lerope": "learned RoPE frequencies",
    "full_nope": "layers without RoPE",
    "no_rope_layers": "layers without RoPE",
    "no_rope_layer_interval": "layers without RoPE",
    "kv_source_layers": "caches shared between layers",
    "per_layer_config": _PER_LAYER,
    "mtp_per_layer_config": _PER_LAYER,
}
WINDOW_NEEDS = {
    **dict.fromkeys(("sliding_window", "sliding_window_size", "interleaved_sliding_window", "rswa_window"), _WINDOW),
    "attention_chunk_size": "chunked attention",
}
"""These hold for every layer, unless `layer_types` says for which."""
ROTARY_NEEDS = {
    "mrope_section": _MROPE,
    "use_fope": "Fourier position embeddings",
    "is_deepseek_v4": "RoPE on a row's last channels",
    **dict.fromkeys(("short_mscale", "long_mscale"), "an amplitude that changes with the sequence's length"),
}
_OFF: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "index_kpool": (0, 1),
    "o_groups": (0, 1),
    "attention_gate_type": ("", "none"),
}
"""The values that ask for nothing, where those are not just the false, zero and empty ones."""

TENSOR_NEEDS = {
    **dict.fromkeys(("g_proj", "gate_proj", "linear_gate", "q_gate_proj"), _GATE),
    **dict.fromkeys(("sinks", "attn_sink", "learnable_sink_param"), _SINKS),
    **dict.fromkeys(("index_kpool_compress_ape", "index_kpool_compress_gate"), _POOLS),
    "compressor": _COMPRESSED,
}
"""By a part of the name. Any tensor that nothing reads is refused: these only make the error say more."""


def refuse(settings: Settings, needs: Mapping[str, str]) -> None:
    """Raises for the first of these settings that is switched on."""
    for key, value in settings.values.items():
        if key in needs and (value not in _OFF[key] if key in _OFF else value):
            raise ValueError(f"{key} in {settings.name} is {value!r}, which needs {needs[key]}: that is not supported")
