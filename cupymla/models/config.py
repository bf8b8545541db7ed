"""What config.json says about attention."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .families import FAMILIES, model_type_of
from .settings import Settings, is_positive
from .unsupported import SETTING_NEEDS, WINDOW_NEEDS, refuse

NORM_EPS = 1e-6
"""Of the two latent norms, and the indexer's. In transformers no family passes them its `rms_norm_eps`."""

_DENSE, _SPARSE = ("full_attention", "attention"), ("indexed_attention", "deepseek_sparse_attention")


class Config(Settings):
    """The settings of the language model, which may be nested in those of a larger one, over its family's defaults."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        outer = Settings(values)
        super().__init__(outer.values | outer.section("text_config").values)
        self.model_type = model_type_of(self)
        self.family = FAMILIES[self.model_type]
        self.values = {**self.family.defaults, **self.values}

        refuse(self, SETTING_NEEDS)
        self._refuse_windows()
        self.rotates = not self.get("mla_use_nope", bool, False)
        if self.rotates and self.family.defaults.get("mla_use_nope"):
            raise ValueError(f"mla_use_nope in {self.name}: expected true, since {self.model_type} defines no RoPE")
        self.rope_pairs = "interleaved" if self.get("rope_interleave", bool, True) else "half"
        self.is_sparse = "index_topk" in self
        both = self.get("apply_mla_qkv_lora_rescale", bool, False)
        self.rescales_query: bool = self.get("mla_scale_q_lora", bool, both)
        """By sqrt(hidden / its rank), like `rescales_latent`."""
        self.rescales_latent: bool = self.get("mla_scale_kv_lora", bool, both)

    def _refuse_windows(self) -> None:
        """But for those that are switched off, are left to `layer_types`, or span the whole context."""
        if self.get("layer_types", list) or not self.get("use_sliding_window", bool, True):
            return
        for key, needs in WINDOW_NEEDS.items():
            if not is_positive(size := self.values.get(key, 0)) or size < self.number("max_position_embeddings", 2**31):
                refuse(self, {key: needs})

    def _draft_index(self, layer: int) -> int | None:
        """Which of the multi-token prediction layers it is, if it lies past the model's own."""
        count = self.integer("num_hidden_layers") if "num_hidden_layers" in self else None
        return None if count is None or layer < count else layer - count

    def has_indexer(self, layer: int) -> bool:
        """A sparse layer without one uses the selection of the layer before."""
        if not self.is_sparse or self._draft_index(layer) is not None:
            return self.is_sparse
        key = self.spelling("indexer_types", "index_topk_pattern")
        if (kinds := self.values.get(key)) is None:
            every = self.integer("index_topk_freq", 1, may_be_zero=True)
            skipped = self.integer("index_skip_topk_offset", 2, may_be_zero=True)
            return max(layer - skipped + 1, 0) % max(every, 1) == 0
        kind = kinds[layer] if isinstance(kinds, list | str) and layer < len(kinds) else None
        if kind not in ("full", "F", "shared", "S"):
            raise ValueError(f"{key}: expected 'full' (F) or 'shared' (S) for layer {layer}, got {kind!r}")
        return kind in ("full", "F")

    def check_layer(self, layer: int) -> None:
        """Refuses a layer whose attention is of another type."""
        key, block = "layer_types", layer // len(self.family.modules)
        if "mtp_layer_types" in self and (draft := self._draft_index(layer)) is not None:
            key, block = "mtp_layer_types", draft
        kinds = self.get(key, list, [])
        kind = kinds[block] if block < len(kinds) else _DENSE[0]
        linear = self.section("linear_attn_config").get("kda_layers", list, [])  # counted from 1
        if kind == "linear_attention" or (not kinds and block + 1 in linear):
            raise ValueError(f"layer: expected an MLA layer, got {layer}, which is not one: it is linear_attention")
        if kind in _SPARSE and not self.is_sparse:
            raise ValueError(f"{key} in {self.name} is {kind!r} for layer {layer}, but there is no index_topk")
        if kind not in _DENSE + _SPARSE:
            raise ValueError(
                f"{key} in {self.name} is {kind!r} for layer {layer}: only full and indexed attention are supported"
            )
