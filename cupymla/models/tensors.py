"""One attention module's tensors: read from a checkpoint, and checked against each other and the config."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..arrays import DTYPES
from ..formats import E4M3, FLOATS
from . import indexer
from .checkpoint import Checkpoint
from .config import Config

_ROOTS = "model.", "", "language_model.model.", "model.language_model.", "language_model."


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
            return int(config.number(key, may_be_zero=key == "qk_rope_head_dim"))
        return (*shapes[f"{tensor}.weight"], 0, 0)[axis] // parts - less

    heads, latent = int(config.number("num_attention_heads")), size("kv_lora_rank", "kv_b_proj", 1)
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


def _prefix(checkpoint: Checkpoint, config: Config, layer: int) -> str:
    module = config.module(layer)
    for root in _ROOTS:
        if any(name.startswith(root + module) for name in checkpoint.files):
            return root + module
    pattern = re.compile(rf"(?:{'|'.join(map(re.escape, _ROOTS))})layers\.(\d+)\.self_attn\.")
    blocks = {int(found[1]) for found in map(pattern.match, checkpoint.files) if found}
    count = (max(blocks, default=-1) + 1) * len(config.family.modules)
    if blocks and layer >= count:
        raise ValueError(f"layer: expected 0 to {count - 1}, the attention modules of {checkpoint.name}, got {layer}")
    raise ValueError(f"{checkpoint.name} has no tensor of {module[:-1]}")


def _dequantised(values: np.ndarray, scales: np.ndarray, blocks: list[int] | None, name: str, dtype: str) -> np.ndarray:
    if blocks is None and scales.size == 1:
        blocks, scales = list(values.shape), scales.reshape(1, 1)
    rows, columns = blocks or (128, 128)
    if scales.shape != (shape := (-(-values.shape[0] // rows), -(-values.shape[1] // columns))):
        raise ValueError(f"{name}: expected shape {shape} for blocks of {rows} x {columns}, got {scales.shape}")
    result = np.empty(values.shape, DTYPES[dtype])
    for band, of_band in enumerate(scales.astype(np.float32)):
        span = slice(band * rows, (band + 1) * rows)
        result[span] = values[span].astype(np.float32) * np.repeat(of_band, columns)[: values.shape[1]]
    return result


def read(checkpoint: Checkpoint, config: Config, layer: int, dtype: str | None) -> dict[str, np.ndarray]:
    """By their names within the module. Matrices come in `dtype`, by default their own, or bfloat16 for fp8."""
    prefix = _prefix(checkpoint, config, layer)
    compressed = "q_lora_rank" in config or f"{prefix}q_proj.weight" not in checkpoint.files
    names = Geometry(1, 1, 1 if compressed else None, 1, 1, 1, 1).shapes(config.get("attention_bias", bool, False))
    tensors = {
        name: checkpoint.tensor(prefix + name)
        for name in (*names, *(indexer.TENSORS if config.has_indexer(layer) else ()))
    }
    stored = tensors["kv_b_proj.weight"].dtype.name
    dtype = dtype or (stored if stored in FLOATS else "bfloat16")
    for name, values in tensors.items():
        if values.dtype.name == E4M3 and values.ndim == 2:
            scales = f"{prefix}{name}_scale_inv"
            tensors[name] = _dequantised(values, checkpoint.tensor(scales), config.scale_blocks, scales, dtype)
        elif values.dtype.name not in FLOATS:
            raise ValueError(f"{prefix}{name}: expected float32, float16 or bfloat16, got {values.dtype}")
        elif "norm" not in name:
            tensors[name] = values.astype(DTYPES[dtype], copy=False)
    return tensors
