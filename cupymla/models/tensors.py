"""One attention module's tensors, from a checkpoint."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from ..runtime import DTYPES
from ..specs.formats import E4M3, FLOATS
from . import inventory
from .checkpoint import Checkpoint
from .config import Config
from .quantisation import Scales, checked_scales, dequantised, quantised

_STACKS = (
    "model.layers.",
    "layers.",
    "language_model.model.layers.",
    "model.language_model.layers.",
    "language_model.layers.",
    "language_model.model.blocks.",  # Kimi K2.5, from save_pretrained
)
_DRAFTS = "model.mtp.layers."
"""LongCat's, which we count on from its last block. The other families' are further blocks of the same stack."""
FP8 = "q_a_proj", "q_b_proj", "q_proj", "kv_a_proj_with_mqa", "o_proj", "indexer.wq_b", "indexer.wk"
"""The projections that a layer can hold in fp8. Attention multiplies by each head of kv_b_proj in 16 bits."""


class Stored(NamedTuple):
    tensors: dict[str, np.ndarray]
    """By their names within the module."""
    scales: dict[str, Scales]
    """By the names of the projections that are in fp8."""
    k_scale: float
    """The calibrated scale of an fp8 cache."""


def _blocks(checkpoint: Checkpoint, *stacks: str) -> int:
    pattern = re.compile(rf"(?:{'|'.join(map(re.escape, stacks))})(\d+)\.self_attn\.")
    return max((int(found[1]) + 1 for found in map(pattern.match, checkpoint.files) if found), default=0)


def _prefix(checkpoint: Checkpoint, config: Config, layer: int) -> str:
    modules = config.family.modules
    (block, index), own = divmod(layer, len(modules)), _blocks(checkpoint, *_STACKS) * len(modules)
    prefixes = [f"{stack}{block}.{modules[index]}." for stack in _STACKS]
    for prefix in [f"{_DRAFTS}{layer - own}.self_attn."] if 0 < own <= layer else prefixes:
        if any(name.startswith(prefix) for name in checkpoint.files):
            return prefix
    if 0 < (count := own + _blocks(checkpoint, _DRAFTS)) <= layer:
        raise ValueError(f"layer: expected 0 to {count - 1}, the attention modules of {checkpoint.name}, got {layer}")
    raise ValueError(f"{checkpoint.name} has no tensor of layers.{block}.{modules[index]}")


def _check_beside(checkpoint: Checkpoint, config: Config, layer: int, prefix: str) -> None:
    """Where a block has several attention modules, a tensor may lie under `self_attn` and in none of them."""
    parent = prefix[: prefix.rindex("self_attn.")] + "self_attn."
    if parent != prefix:
        names = [name.removeprefix(parent) for name in checkpoint.files if name.startswith(parent)]
        strays = [name for name in names if f"self_attn.{name.split('.')[0]}" not in config.family.modules]
        inventory.check(config, layer, parent, strays, ())


def read(checkpoint: Checkpoint, config: Config, layer: int, dtype: str | None, in_fp8: bool = False) -> Stored:
    """Matrices come in `dtype`, by default their own, or bfloat16 for fp8.

    With `in_fp8`, those that the checkpoint has in fp8 stay so; if it has none, they are quantised here.
    """
    config.check_layer(layer)
    prefix = _prefix(checkpoint, config, layer)
    _check_beside(checkpoint, config, layer, prefix)
    present = checkpoint.names_under(prefix)

    def tensor(name: str) -> np.ndarray:
        return checkpoint.tensor(prefix + name)

    names = inventory.weight_names(config, layer, present)
    tensors = {name: tensor(name) for name in names if name in present}
    scales = {}
    for name, values in tensors.items():
        if values.dtype.name == E4M3 and values.ndim == 2:
            scales[name] = inventory.scale_name(name, present)
        elif values.dtype.name not in FLOATS:
            raise ValueError(f"{prefix}{name}: expected float32, float16, bfloat16 or fp8, got {values.dtype}")
    inventory.check(config, layer, prefix, present, [*names, *scales.values()])

    stored = tensors["kv_b_proj.weight"].dtype.name
    dtype = dtype or (stored if stored in FLOATS else "bfloat16")
    kept = {}
    for name, values in tensors.items():
        projection = name.removesuffix(".weight")
        if scale := scales.get(name):
            found = checked_scales(values.shape, tensor(scale), config.section("quantization_config"), prefix + scale)
            if in_fp8 and projection in FP8:
                kept[projection] = found
            else:
                tensors[name] = dequantised(values, found, dtype)
        elif in_fp8 and projection in FP8 and values.ndim == 2 and not scales:
            tensors[name], kept[projection] = quantised(values, prefix + name)
        elif "norm" not in name:
            tensors[name] = values.astype(DTYPES[dtype], copy=False)
    return Stored(tensors, kept, inventory.calibrated_scale(prefix, present, tensor))
