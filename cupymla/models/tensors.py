"""One attention module's tensors, from a checkpoint."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from ..runtime import DTYPES
from ..specs.formats import E4M3, FLOATS
from . import inventory
from .architectures import architecture_of
from .checkpoint import Checkpoint
from .config import Config
from .geometry import GATE, LEARNED_ROPE
from .quantisation import Scales, checked_scales, dequantised, quantised

_STACKS = (
    "model.layers.",
    "layers.",
    "language_model.model.layers.",
    "model.language_model.layers.",
    "language_model.layers.",
    "language_model.model.blocks.",  # Kimi K2.5, from save_pretrained
)
_DRAFTS = "model.mtp.layers.", "mtp."
"""LongCat's and DeepSeek-V4's, which we count on from the last block.

The other families' are further blocks of the same stack.
"""


class Stored(NamedTuple):
    tensors: dict[str, np.ndarray]
    """By our names within the module."""
    scales: dict[str, Scales]
    """By the names of the projections that are in fp8."""
    k_scale: float
    """The calibrated scale of an fp8 cache."""
    dtype: str


def _blocks(checkpoint: Checkpoint, *stacks: str) -> int:
    pattern = re.compile(rf"(?:{'|'.join(map(re.escape, stacks))})(\d+)\.(self_attn|attention|attn)\.")
    return max((int(found[1]) + 1 for found in map(pattern.match, checkpoint.files) if found), default=0)


def _prefix(checkpoint: Checkpoint, config: Config, layer: int) -> str:
    modules = config.family.modules
    (block, index), own = divmod(layer, len(modules)), _blocks(checkpoint, *_STACKS) * len(modules)
    spellings = modules[index], *config.family.spellings.get(modules[index], ())
    prefixes = [f"{stack}{block}.{module}." for stack in _STACKS for module in spellings]
    drafts = [f"{stack}{layer - own}.{module}." for stack in _DRAFTS for module in ("self_attn", *spellings)]
    for prefix in drafts if 0 < own <= layer else prefixes:
        if any(name.startswith(prefix) for name in checkpoint.files):
            return prefix
    if 0 < (count := own + _blocks(checkpoint, *_DRAFTS)) <= layer:
        raise ValueError(f"layer: expected 0 to {count - 1}, the attention modules of {checkpoint.name}, got {layer}")
    raise ValueError(f"{checkpoint.name} has no tensor of layers.{block}.{modules[index]}")


def _learned_rope(checkpoint: Checkpoint) -> np.ndarray:
    found = [
        name for name in checkpoint.files if re.fullmatch(r"((language_)?model\.)*(rotary_emb|lerope)\.alpha", name)
    ]
    if len(found) != 1:
        raise ValueError(
            f"{checkpoint.name}: expected one {LEARNED_ROPE} or lerope.alpha, which lerope calls for, got {found}"
        )
    return checkpoint.tensor(found[0]).astype(np.float32)


def _check_beside(checkpoint: Checkpoint, config: Config, prefix: str) -> None:
    """Where a block has several attention modules, a tensor may lie under `self_attn` and in none of them."""
    parent = re.sub(r"(?<=self_attn\.)\d+\.$", "", prefix)
    if parent != prefix:
        names = [name.removeprefix(parent) for name in checkpoint.files if name.startswith(parent)]
        strays = [name for name in names if f"self_attn.{name.split('.')[0]}" not in config.family.modules]
        inventory.check(config, parent, strays, ())


def read(checkpoint: Checkpoint, config: Config, layer: int, dtype: str | None, in_fp8: bool = False) -> Stored:
    """Matrices come in `dtype`, by default their own, or bfloat16 for fp8. The config is that layer's.

    With `in_fp8`, those that the checkpoint has in fp8 stay so; if it has none, they are quantised here.
    """
    prefix = _prefix(checkpoint, config, layer)
    _check_beside(checkpoint, config, prefix)
    present = checkpoint.names_under(prefix)

    def tensor(name: str) -> np.ndarray:
        return checkpoint.tensor(prefix + name)

    architecture = architecture_of(config)
    names = architecture.weight_names(config, present)
    tensors = {name: tensor(theirs) for name, theirs in names.items() if theirs in present}
    scales = {}
    for name, values in tensors.items():
        if values.dtype.name == E4M3 and values.ndim == 2:
            scales[name] = inventory.scale_name(names[name], present)
        elif values.dtype.name not in FLOATS:
            raise ValueError(f"{prefix}{names[name]}: expected float32, float16, bfloat16 or fp8, got {values.dtype}")
    inventory.check(config, prefix, present, [*names.values(), *scales.values()])

    stored = tensors[architecture.dtype_of].dtype.name
    dtype = dtype or (stored if stored in FLOATS else "bfloat16")
    kept, small = {}, GATE if config.gate and config.gate.per_head else None
    for name, values in tensors.items():
        projection = name.removesuffix(".weight")
        is_kept = in_fp8 and projection in architecture.fp8 and name != small
        if scale := scales.get(name):
            found = checked_scales(values.shape, tensor(scale), config.section("quantization_config"), prefix + scale)
            if is_kept:
                kept[projection] = found
            else:
                tensors[name] = dequantised(values, found, dtype)
        elif is_kept and values.ndim == 2 and not scales:
            tensors[name], kept[projection] = quantised(values, prefix + names[name])
        elif "norm" not in name:
            tensors[name] = values.astype(DTYPES["float32" if name in architecture.in_float32 else dtype], copy=False)
    if config.learns_rope:
        tensors[LEARNED_ROPE] = _learned_rope(checkpoint)
    return Stored(tensors, kept, inventory.calibrated_scale(prefix, present, tensor), dtype)
