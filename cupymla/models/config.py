"""What config.json says about attention."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from . import per_layer, v4
from .families import FAMILIES, model_type_of
from .per_layer import FULL, INDEXED, LINEAR, SLIDING
from .settings import Settings, is_positive
from .unsupported import NOT_IN_V4_NEEDS, ONLY_V4_NEEDS, SETTING_NEEDS, WINDOW_NEEDS, refuse

NORM_EPS = 1e-6
"""Of the norms within attention, but for those to which a family passes its `rms_norm_eps`."""

_DENSE, _SPARSE = (FULL, "attention"), (INDEXED, "deepseek_sparse_attention")
_PER_HEAD = {"headwise": True, "head_wise": True, "elementwise": False, "element_wise": False}


class Gate(NamedTuple):
    setting: str
    """That switches it on."""
    per_head: bool


class Config(Settings):
    """The settings of the language model, which may be nested in those of a larger one, over its family's defaults."""

    def __init__(self, values: Mapping[str, Any], layer: int | None = None) -> None:
        """With `layer`, they are those of that attention module, which must be of a supported type."""
        self._given, outer = values, Settings(values)
        super().__init__(outer.values | outer.section("text_config").values)
        self.model_type = model_type_of(self, outer)
        self.family = FAMILIES[self.model_type]
        self.values = {**self.family.defaults, **self.values}
        self._layer = layer
        if self.family.compresses:  # whose layers `compressed` tells apart
            layer = None
        self.cache_source = None if layer is None else per_layer.cache_source(self, layer)
        """The earlier layer whose cached rows this one reads, if it makes none."""
        self.window = None if layer is None else self._narrow_to(layer)

        refuse(self, SETTING_NEEDS | (NOT_IN_V4_NEEDS if self.family.compresses else ONLY_V4_NEEDS))
        self.rotates = not self.get("mla_use_nope", bool, False)
        if self.rotates and self.family.defaults.get("mla_use_nope"):
            raise ValueError(f"mla_use_nope in {self.name}: expected true, since {self.model_type} defines no RoPE")
        self.rope_pairs = "interleaved" if self.get("rope_interleave", bool, True) else "half"
        self.learns_rope = self.rotates and bool(self.values.get("lerope"))
        self.is_sparse = "index_topk" in self and not self.window and not self.family.compresses
        self.has_indexer = self.is_sparse and (layer is None or self._selects(layer))
        """A sparse layer without one uses the selection of the layer before."""
        self.index_pool, self.gate = self._index_pool(), self._gate()
        both = self.get("apply_mla_qkv_lora_rescale", bool, False)
        self.rescales_query: bool = self.get("mla_scale_q_lora", bool, both)
        """By sqrt(hidden / its rank), like `rescales_latent`."""
        self.rescales_latent: bool = self.get("mla_scale_kv_lora", bool, both)

    def for_layer(self, layer: int) -> Config:
        return Config(self._given, layer)

    @property
    def compressed(self) -> v4.Geometry:
        """Of this layer, in a family that `compresses`."""
        assert self._layer is not None
        return v4.geometry_of(self, self._layer)

    def with_values(self, changes: per_layer.Changes) -> Config:
        made = copy.copy(self)
        made._change(changes)
        return made

    def eps_of(self, norm: str) -> float:
        """By the norm's name within the attention module."""
        is_given = norm in self.family.rms_norm_eps_for or self.family.compresses
        return self.number("rms_norm_eps") if is_given else NORM_EPS

    def _change(self, changes: per_layer.Changes) -> None:
        self.values = Settings(self.values | changes).values

    def _narrow_to(self, layer: int) -> int | None:
        """Gives the layer's window, if it has one."""
        key, stated = per_layer.stated_type(self, layer, layer // len(self.family.modules))
        self._change({"layer_type": stated})
        for rule in (*self.family.rules, per_layer.listed, per_layer.rope_by_type, per_layer.without_rope):
            self._change(rule(self, layer))
        self._refuse_windows()
        kind = self.get("layer_type", str, FULL)
        if kind == LINEAR:
            raise ValueError(f"layer: expected an MLA layer, got {layer}, which is not one: it is linear_attention")
        size = self.spelling("sliding_window", "sliding_window_size")
        for kinds, needed in ((_SPARSE, "index_topk"), ((SLIDING,), size)):
            if kind in kinds and needed not in self:
                raise ValueError(f"{key} in {self.name} is {kind!r} for layer {layer}, but there is no {needed}")
        if kind not in (*_DENSE, *_SPARSE, SLIDING):
            raise ValueError(
                f"{key} in {self.name} is {kind!r} for layer {layer}: "
                "only full, sliding and indexed attention are supported"
            )
        return self.integer(size) if kind == SLIDING and self.get("use_sliding_window", bool, True) else None

    def _refuse_windows(self) -> None:
        """But for those that are switched off, are left to the types of layers, or span the whole context."""
        if self.get("layer_types", list) or "layer_type" in self or not self.get("use_sliding_window", bool, True):
            return
        for key, needs in WINDOW_NEEDS.items():
            if not is_positive(size := self.values.get(key, 0)) or size < self.number("max_position_embeddings", 2**31):
                refuse(self, {key: needs})

    def _index_pool(self) -> int | None:
        """The tokens that share an index key, if they are pooled."""
        least = 1 if "index_kpool" in self.family.defaults else 2  # only these have weights for pools of one
        if (size := self.integer("index_kpool", 0, may_be_zero=True)) < least:
            return None
        if "index_topk" not in self or self.integer("index_topk") % size:
            got = self.values.get("index_topk")
            raise ValueError(f"index_topk in {self.name}: expected a multiple of index_kpool, {size}, got {got}")
        if self.rotates:
            raise ValueError(f"index_kpool in {self.name} is {size}: pooled index keys are not supported with RoPE")
        return size

    def _gate(self) -> Gate | None:
        stated = {
            key: (key, self.get(key, str, "none"))
            for key in ("attention_gate_type", "gated_attention_proj_granularity_type")
        }
        for key in ("gated_mla", "mla_use_output_gate"):
            stated[key] = "gating_type", self.get("gating_type", str, "elementwise") if self.get(key, bool) else "none"
        for setting, (key, kind) in stated.items():
            if kind in _PER_HEAD and not self.family.gate_in_query:
                return Gate(setting, _PER_HEAD[kind])
            if kind in _PER_HEAD:
                raise ValueError(f"{setting} in {self.name}: expected no second gate beside that in q_b_proj, got one")
            if kind not in ("", "none"):
                raise ValueError(f"{key} in {self.name}: expected one of {', '.join(_PER_HEAD)}, got {kind!r}")
        return None

    def _selects(self, layer: int) -> bool:
        if per_layer.draft_index(self, layer) is not None:
            return True
        key = self.spelling("indexer_types", "index_topk_pattern")
        if (kinds := self.values.get(key)) is None:
            every = self.integer("index_topk_freq", 1, may_be_zero=True)
            skipped = self.integer("index_skip_topk_offset", 2, may_be_zero=True)
            return max(layer - skipped + 1, 0) % max(every, 1) == 0
        kind = kinds[layer] if isinstance(kinds, list | str) and layer < len(kinds) else None
        if kind not in ("full", "F", "shared", "S"):
            raise ValueError(f"{key}: expected 'full' (F) or 'shared' (S) for layer {layer}, got {kind!r}")
        return kind in ("full", "F")
