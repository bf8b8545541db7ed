"""The settings in which one layer differs from the rest of its model.

Each function gives changes to the model's settings. `layer_type` is ours, and None removes a setting.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .settings import Settings

FULL, INDEXED, SLIDING, LINEAR = "full_attention", "indexed_attention", "sliding_attention", "linear_attention"
Changes = dict[str, Any]
Rule = Callable[[Settings, int], Changes]
"""A family's own, for a layer of that index. The settings have a `layer_type` if config.json states one."""

_DOTS3_WINDOWS = {"num_attention_heads": 64, "q_lora_rank": 1024, "kv_lora_rank": 1024, "head_dim": 256}
_DOTS3_WINDOWS |= {"qk_nope_head_dim": 192, "v_head_dim": 128}


def linear_but_every(usual: int, key: str = "") -> Rule:
    """For a hybrid model in which the last layer of each run is MLA. That setting may give a run's length."""

    def rule(settings: Settings, layer: int) -> Changes:
        is_mla = (layer + 1) % settings.integer(key, usual) == 0 or draft_index(settings, layer) is not None
        return {} if is_mla or "layer_type" in settings else {"layer_type": LINEAR}

    return rule


def dots3(settings: Settings, layer: int) -> Changes:
    """As released, the window layers' settings start with `swa_`. transformers saves a `per_layer_config` instead."""
    slides = settings.get("use_sliding_window", bool, True) and layer >= 2 and layer % 4 != 1
    kind, is_saved = settings.get("layer_type", str, SLIDING if slides else INDEXED), "per_layer_config" in settings
    if kind in (FULL, INDEXED):
        is_sparse = settings.get("use_dsa", bool, kind == INDEXED or not is_saved)
        return {"layer_type": INDEXED} if is_sparse else {"layer_type": FULL, "index_topk": None}
    own = {key.removeprefix("swa_"): value for key, value in settings.values.items() if key.startswith("swa_")}
    theta = own.pop("rope_theta", 5e4)
    if not ("rope_parameters" in settings or "rope_scaling" in settings):
        own["rope_theta"] = theta
    if not is_saved:
        sizes = Settings(own := _DOTS3_WINDOWS | own)
        own.setdefault("qk_rope_head_dim", sizes.integer("head_dim") - sizes.integer("qk_nope_head_dim"))
    return own | {"layer_type": kind}


def draft_index(settings: Settings, layer: int) -> int | None:
    """Which of the multi-token prediction layers it is, if it lies past the model's own."""
    count = settings.integer("num_hidden_layers") if "num_hidden_layers" in settings else None
    return None if count is None or layer < count else layer - count


def stated_type(settings: Settings, layer: int, block: int) -> tuple[str, Any]:
    """The setting that lists the types of layers, and this layer's type if it is stated."""
    key = "layer_types"
    if "mtp_layer_types" in settings and (draft := draft_index(settings, layer)) is not None:
        key, block = "mtp_layer_types", draft
    if kinds := settings.get(key, list, []):
        return key, kinds[block] if block < len(kinds) else None
    linear = settings.section("linear_attn_config").get("kda_layers", list, [])  # counted from 1
    return key, LINEAR if block + 1 in linear else None


def listed(settings: Settings, layer: int) -> Changes:
    """Its entry in transformers' `per_layer_config`."""
    for key, own in settings.get("per_layer_config", dict, {}).items():
        if not str(key).isdecimal() or not isinstance(own, dict):
            raise ValueError(f"per_layer_config in {settings.name}: expected settings by index, got {key!r}: {own!r}")
        if int(key) == layer:
            return own
    return {}


def rope_by_type(settings: Settings, layer: int) -> Changes:
    """Where RoPE's settings are nested under the types of layers."""
    kind = settings.get("layer_type", str, FULL)
    sections = {key: settings.section(key) for key in ("rope_parameters", "rope_scaling")}
    return {key: each.get(kind, dict) for key, each in sections.items() if kind in each}


def without_rope(settings: Settings, layer: int) -> Changes:
    """Such a layer's heads are as wide as the others', and its rows are only the latent."""
    if (flags := settings.get("no_rope_layers", list)) is None:
        every = settings.integer("no_rope_layer_interval", 0, may_be_zero=True)
        rotates = not every or (layer + 1) % every
    elif layer >= len(flags) or (rotates := flags[layer]) not in (0, 1):
        raise ValueError(f"no_rope_layers in {settings.name}: expected 0 or 1 for layer {layer}, got {flags}")
    if rotates:
        return {}
    parts = [
        settings.integer(key, may_be_zero=True) for key in ("qk_nope_head_dim", "qk_rope_head_dim") if key in settings
    ]
    return {"mla_use_nope": True, "qk_rope_head_dim": 0, "qk_nope_head_dim": sum(parts) if len(parts) == 2 else None}


def cache_source(settings: Settings, layer: int) -> int | None:
    """The earlier layer whose cached rows this one reads, if it makes none."""
    sources = settings.get("kv_source_layers", list, [])
    if layer >= len(sources) or (source := sources[layer]) == layer:
        return None
    # transformers would read the last such layer whatever the list says, and vLLM the one that it names.
    lenders = [index for index in range(layer) if sources[index] == index and index in sources[index + 1 :]]
    alike = [index for index in lenders if bool(without_rope(settings, index)) == bool(without_rope(settings, layer))]
    if [source] != alike[-1:]:
        raise ValueError(
            f"kv_source_layers in {settings.name}: expected layer {layer} to read the nearest earlier layer that "
            f"shares its own cache and has the same RoPE, got {source!r}"
        )
    return alike[-1]
