"""DeepSeek-V4: what its settings say of a layer, the tensors that the layer has, and the parts that they make.

Tensors go by the names that transformers gives them in memory.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from ..layers.compressed_attention import CompressedAttention, CompressedParts
from ..layers.compressor import Compressor
from ..layers.parts import Linear
from ..layers.stacked import Grouped, Stacked
from ..runtime import Array
from ..specs.projections import Rotary
from ..specs.rings import Pooling
from .per_layer import draft_index
from .settings import Settings

_WINDOW, _SELECTED, _ALL = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_KINDS = {0: _WINDOW, 4: _SELECTED, 128: _ALL}
"""By the entries of `compress_ratios`."""
_OLD_RATES = {_SELECTED: "compress_rate_csa", _ALL: "compress_rate_hca"}
_ROWS, _KEYS = "compressor", "compressor.indexer"
_HEAD_WEIGHTS = f"{_KEYS}.scorer.weights_proj"

_OFFICIAL = {
    r"^indexer\.compressor\.": f"{_KEYS}.",
    r"^indexer\.weights_proj\.": f"{_HEAD_WEIGHTS}.",
    r"^indexer\.wq_b\.": f"{_KEYS}.q_b_proj.",
    r"^attn_sink$": "sinks",
    r"\bape$": "position_bias",
    **{
        rf"\b{official}\.": f"{own}."
        for official, own in (
            *(("wq_a", "q_a_proj"), ("q_norm", "q_a_norm"), ("wq_b", "q_b_proj"), ("wkv", "kv_proj")),
            *(("wgate", "gate_proj"), ("norm", "kv_norm"), ("wo_a", "o_a_proj"), ("wo_b", "o_b_proj")),
        )
    },
}
FP8 = "q_a_proj", "kv_proj", "q_b_proj", f"{_KEYS}.q_b_proj", "o_a_proj", "o_b_proj"
"""The projections that the published models have in fp8."""
IN_FLOAT32 = "sinks", f"{_ROWS}.position_bias", f"{_KEYS}.position_bias"
_DOWN, _UP = ("q_a_proj", "kv_proj"), ("q_b_proj", f"{_KEYS}.q_b_proj")
POOLED = *(f"{owner}.{name}" for owner in (_ROWS, _KEYS) for name in ("kv_proj", "gate_proj")), _HEAD_WEIGHTS
STACKS = _DOWN, _UP, POOLED


def _own_name(stored: str) -> str:
    """From DeepSeek's spelling within an attention module, or from that of `save_pretrained`."""
    for pattern, replacement in _OFFICIAL.items():
        stored = re.sub(pattern, replacement, stored)
    return stored


class Geometry(NamedTuple):
    """Of one layer. The names are those of config.json, where it has them."""

    hidden_size: int
    num_attention_heads: int
    head_dim: int
    qk_rope_head_dim: int
    q_lora_rank: int
    o_groups: int
    o_lora_rank: int
    sliding_window: int
    compress_ratio: int
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    """0, like the two before it, in a layer without an indexer."""

    def shapes(self) -> dict[str, tuple[int, ...]]:
        hidden, heads, width, _, rank, groups, out_rank, _, ratio, index_heads, key_width, top_k = self
        matrices = {
            "q_a_proj": (rank, hidden),
            "kv_proj": (width, hidden),
            "q_b_proj": (heads * width, rank),
            "o_a_proj": (groups * out_rank, heads * width // groups),
            "o_b_proj": (hidden, groups * out_rank),
        }
        others: dict[str, tuple[int, ...]] = {"q_a_norm.weight": (rank,), "kv_norm.weight": (width,), "sinks": (heads,)}
        for owner, its_width in self.compressors.items():
            columns = its_width * (2 if top_k else 1)
            matrices |= {f"{owner}.{name}": (columns, hidden) for name in ("kv_proj", "gate_proj")}
            others |= {f"{owner}.position_bias": (ratio, columns), f"{owner}.kv_norm.weight": (its_width,)}
        if top_k:
            matrices |= {f"{_KEYS}.q_b_proj": (index_heads * key_width, rank), _HEAD_WEIGHTS: (index_heads, hidden)}
        return {f"{name}.weight": shape for name, shape in matrices.items()} | others

    @property
    def compressors(self) -> dict[str, int]:
        """The width of each one's rows."""
        found = {_ROWS: self.head_dim} if self.compress_ratio else {}
        return found | {_KEYS: self.index_head_dim} if self.index_topk else found


def weight_names(geometry: Geometry, present: Collection[str]) -> dict[str, str]:
    spelt = {_own_name(name): name for name in present}
    return {name: name if name in present else spelt.get(name, name) for name in geometry.shapes()}


def _kind(settings: Settings, layer: int) -> str:
    key = settings.spelling("layer_types", "compress_ratios")
    entries = settings.get(key, list, [])
    if layer >= len(entries) and "compress_ratios" in settings:  # which alone has the draft layers
        key, entries = "compress_ratios", settings.get("compress_ratios", list)
    if layer >= len(entries) and draft_index(settings, layer) is not None:
        return _WINDOW
    if key not in settings:  # V4-Pro's, as in transformers
        return _SELECTED if layer > 2 and layer % 2 else _ALL
    if layer >= len(entries):
        raise ValueError(f"{key} in {settings.name}: expected an entry for layer {layer}, got {len(entries)} entries")
    entry = entries[layer]
    kind = _KINDS.get(entry) if key == "compress_ratios" and type(entry) is int else entry
    if kind not in _KINDS.values():
        known = [*_KINDS] if key == "compress_ratios" else [*_KINDS.values()]
        raise ValueError(f"{key} in {settings.name}: expected one of {known} for layer {layer}, got {entry!r}")
    return str(kind)


def geometry_of(settings: Settings, layer: int) -> Geometry:
    """Sizes that the settings leave out are V4-Flash's, as in transformers."""
    kind, width, ratio = _kind(settings, layer), settings.integer("head_dim", 512), 0
    if kind != _WINDOW:
        usual = next(ratio for ratio, each in _KINDS.items() if each == kind)
        ratio = settings.integer(_OLD_RATES[kind], settings.section("compress_rates").integer(kind, usual))
        if ratio < 2:
            raise ValueError(f"compress_rates in {settings.name}: expected at least 2 for {kind}, got {ratio}")
    stated = settings.integer("qk_rope_head_dim", max(width // 8, 1))
    rope = int(width * settings.number("partial_rotary_factor", (stated + 0.5) / width))
    indexer = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512}
    geometry = Geometry(
        settings.integer("hidden_size", 4096),
        settings.integer("num_attention_heads", 64),
        width,
        rope,
        settings.integer("q_lora_rank", 1024),
        settings.integer("o_groups", 8),
        settings.integer("o_lora_rank", 1024),
        settings.integer("sliding_window", 128),
        ratio,
        *(settings.integer(key, usual) if kind == _SELECTED else 0 for key, usual in indexer.items()),
    )
    if (heads := settings.integer("num_key_value_heads", 1)) != 1:
        raise ValueError(
            f"num_key_value_heads in {settings.name}: expected 1, the row that all heads share, got {heads}"
        )
    if rope % 2 or not 0 < rope <= min([width, *geometry.compressors.values()]):
        raise ValueError(f"qk_rope_head_dim: expected an even number, up to the widths of rows and keys, got {rope}")
    if geometry.num_attention_heads * width % geometry.o_groups:
        raise ValueError(f"o_groups: expected a divisor of the heads' columns, got {geometry.o_groups}")
    return geometry


def rope_settings(settings: Settings, geometry: Geometry) -> dict[str, object]:
    """Of this layer. Only those that compress stretch their context, and their cos and sin keep a size of 1."""
    given = settings.section("rope_scaling" if settings.get("rope_scaling", dict) else "rope_parameters")
    if "main" in given and "compress" in given:
        own = dict(given.section("compress" if geometry.compress_ratio else "main").values)
    elif geometry.compress_ratio:
        own = {"attention_factor": 1.0, **given.values, "rope_theta": settings.number("compress_rope_theta", 1.6e5)}
    else:
        own = {"rope_theta": settings.number("rope_theta", 1e4)}
    if (kind := own.get("rope_type", own.get("type", "default"))) not in ("default", "yarn"):
        raise ValueError(f"rope_type in {given.name}: expected 'default' or 'yarn', got {kind!r}")
    share = Settings(own, given.name).number(
        "partial_rotary_factor", (geometry.qk_rope_head_dim + 0.5) / geometry.head_dim
    )
    if int(share * geometry.head_dim) != geometry.qk_rope_head_dim:
        raise ValueError(f"partial_rotary_factor in {given.name}: expected the same for all layers, got {share}")
    own.pop("partial_rotary_factor", None)
    return own


def assemble(
    geometry: Geometry, tensors: Mapping[str, Array], linear: Callable[[str], Linear], rotary: Rotary, eps: float,
    dtype: str,
) -> CompressedAttention:  # fmt: skip
    for name, shape in geometry.shapes().items():
        if tensors[name].shape != shape:
            raise ValueError(f"{name}: expected shape {shape} for {geometry}, got {tensors[name].shape}")

    def compressor(owner: str) -> Compressor:
        bias, gamma = tensors[f"{owner}.position_bias"], tensors[f"{owner}.kv_norm.weight"]
        return Compressor(Pooling(bias, bool(geometry.index_topk), gamma, eps, rotary), dtype)

    down, up, pooled = (Stacked.of(*(linear(name) for name in each if f"{name}.weight" in tensors)) for each in STACKS)
    (out_down := Grouped(linear("o_a_proj"), geometry.o_groups)).linears()
    parts = CompressedParts(
        dtype=dtype,
        down=down,
        gamma_c=tensors["q_a_norm.weight"],
        gamma_row=tensors["kv_norm.weight"],
        eps=eps,
        up=up,
        sinks=tensors["sinks"],
        rotary=rotary,
        window=geometry.sliding_window,
        out_down=out_down,
        out_up=linear("o_b_proj"),
        compressors=tuple(map(compressor, geometry.compressors)),
        pooled=pooled,
        top_k=geometry.index_topk,
    )
    return CompressedAttention(parts)
