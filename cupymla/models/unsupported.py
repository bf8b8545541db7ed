"""What transformers or vLLM compute for some MLA model and we do not, with what each would need."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .settings import Settings

_SINKS, _WINDOW = "attention sinks", "a sliding window"
_POOLS, _COMPRESSED, _MROPE = "pooled index keys", "compressed rows", "multimodal RoPE"
_OUTPUT_NORM, _UNTESTED = "a norm on the output", "an implementation in transformers to be tested against"

FAMILY_NEEDS = {
    "deepseek_v41": f"{_COMPRESSED} and selections shared between layers, an indexer in two stages, and {_UNTESTED}",
    "hy_v4_flash": f"{_OUTPUT_NORM}, gated pools of index keys, and {_UNTESTED}",
    "hy_v4_vl": _MROPE,
    "kimi_k31": f"an indexer without RoPE, and {_UNTESTED}",
    "pangu_ultra_moe": _UNTESTED,
}

SETTING_NEEDS = {
    "param_sink_number": "sinks that are learned keys and values",
    "is_causal": "attention that is not causal",
    "attn_logit_softcapping": "a soft cap on the scores",
    "qk_norm": "norms on each head's query and key",
    "attn_post_proj_norm": _OUTPUT_NORM,
    "dsa_config": "an indexer without RoPE",
    "dfly_external_topk": "the selection of another model",
    "full_nope": "RoPE in window layers only",
    "mtp_per_layer_config": "settings that differ by draft layer",
}
ONLY_V4_NEEDS = {
    "o_groups": "a grouped output projection",
    "compress_ratios": _COMPRESSED,
    "compress_rates": _COMPRESSED,
}
NOT_IN_V4_NEEDS = {
    **dict.fromkeys(("attention_gate_type", "gated_mla", "mla_use_output_gate"), "an output gate"),
    **dict.fromkeys(("kv_source_layer_ids", "index_source_layer_ids"), "DeepSeek-V4.1's sharing between layers"),
    **dict.fromkeys(("index_topk_pattern", "use_index_cache"), "selections shared between layers"),
    **dict.fromkeys(("mla_use_nope", "lerope", "no_rope_layers", "no_rope_layer_interval"), "another RoPE"),
    "attention_bias": "biases",
    "per_layer_config": "settings that differ by layer",
}
WINDOW_NEEDS = {
    **dict.fromkeys(("sliding_window", "sliding_window_size"), f"{_WINDOW} on layers that layer_types does not name"),
    **dict.fromkeys(("interleaved_sliding_window", "rswa_window"), "another kind of sliding window"),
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
    "o_groups": (0, 1),
}
"""The values that ask for nothing, where those are not just the false, zero and empty ones."""

TENSOR_NEEDS = {
    "compressor": _COMPRESSED,
}
"""By a part of the name. Any tensor that nothing reads is refused: these only make the error say more."""


SWITCHED_OFF = {
    **dict.fromkeys(("g_proj", "gate_proj", "linear_gate", "q_gate_proj"), "an output gate"),
    **dict.fromkeys(("sinks", "attn_sink", "learnable_sink_param"), _SINKS),
    **dict.fromkeys(("index_kpool_compress_ape", "index_kpool_compress_gate"), _POOLS),
}
"""Likewise, for the parts that a setting or another family would switch on."""


def refuse(settings: Settings, needs: Mapping[str, str]) -> None:
    """Raises for the first of these settings that is switched on."""
    for key, value in settings.values.items():
        if key in needs and (value not in _OFF[key] if key in _OFF else value):
            raise ValueError(f"{key} in {settings.name} is {value!r}, which needs {needs[key]}: that is not supported")
