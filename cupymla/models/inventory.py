"""Accounts for every tensor of an attention module: it is read, known to be harmless, or refused."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable

import numpy as np

from .config import Config
from .geometry import Geometry, optional_tensors
from .quantisation import SCALE_NAMES
from .unsupported import SWITCHED_OFF, TENSOR_NEEDS

_K_SCALE = re.compile(r"(\w+\.)*(k_scale|kv_scale)|k_cache\.scale|k_proj\.output_scale")
_ZERO_POINT = re.compile(r"(\w+\.)*(weight|input|output|[qkv])_zero_point")
_HARMLESS = re.compile(
    r"(\w+\.)*("
    r"rotary_emb\.((main_|compress_)?(original_)?inv_freq|cos_cached|sin_cached)"  # they follow from the settings
    r"|(input|activation|output|prob|prob_output|[qv])_scale|input_scale_ub"  # for rounding that we do not do
    r"|_extra_state"  # Transformer Engine's, from training
    r")|q\.scale|v_cache\.scale|indexer\.(\w+\.)*k_scale"
)


def _spelt(config: Config, name: str, present: Collection[str]) -> str:
    """A tensor's name among those present; or ours, which `check` then misses."""
    others = (
        f".{name}.".replace(f".{ours}.", f".{theirs}.").strip(".")
        for ours, spellings in config.family.spellings.items()
        for theirs in spellings
    )
    return next((each for each in (name, *others) if each in present), name)


def weight_names(config: Config, present: Collection[str]) -> dict[str, str]:
    """The tensors that the layer is made of: from our name of each to its name within the module."""
    compressed = "q_lora_rank" in config or _spelt(config, "q_proj.weight", present) not in present
    biases, gated = config.get("attention_bias", bool, False), config.family.gate_in_query
    names = Geometry(1, 1, 1 if compressed or gated else None, 1, 1, 1, 1).shapes(biases)
    needed = [name for name in names if config.cache_source is None or not name.startswith("kv_a_")]
    return {name: _spelt(config, name, present) for name in (*needed, *optional_tensors(config))}


def scale_name(weight: str, present: Collection[str]) -> str:
    """Of an fp8 matrix's scales. If there are none it is the usual name, which `check` then misses."""
    spellings = [weight.removesuffix("weight") + each for each in SCALE_NAMES]
    return next((each for each in spellings if each in present), spellings[0])


def check(config: Config, prefix: str, present: Collection[str], read: Collection[str]) -> None:
    """Refuses a module with a tensor that nothing reads, or without one of those to be `read`."""
    shares = config.is_sparse and not config.has_indexer  # such a layer may keep the indexer it was trained with
    unread = sorted(
        name
        for name in present
        if not (name in read or (shares and name.startswith("indexer.")))
        and not any(pattern.fullmatch(name) for pattern in (_HARMLESS, _K_SCALE, _ZERO_POINT))
    )
    if unread:
        raise ValueError(
            f"nothing reads {', '.join(prefix + name for name in unread)}, so the layer could be wrong"
            + _explanation(config, unread)
        )
    for name in read:
        if name not in present:
            why = f", which {setting} calls for" if (setting := optional_tensors(config).get(name)) else ""
            raise ValueError(f"the model has no tensor {prefix}{name}{why}")


def _explanation(config: Config, unread: Iterable[str]) -> str:
    parts = {part for name in unread for part in name.split(".")}
    if needs := sorted({TENSOR_NEEDS[part] for part in parts if part in TENSOR_NEEDS}):
        return f". It needs {' and '.join(needs)}: that is not supported"
    if off := sorted({SWITCHED_OFF[part] for part in parts if part in SWITCHED_OFF}):
        return f". It is for {' and '.join(off)}, which {config.name} does not ask for under that name"
    if "indexer" in parts and not config.is_sparse:
        return f". {config.name} has no index_topk"
    if method := config.section("quantization_config").values.get("quant_method"):
        return f". Its quant_method is {method!r}, and attention's weights must be plain, or fp8 with one set of scales"
    return ""


def calibrated_scale(prefix: str, present: Iterable[str], tensor: Callable[[str], np.ndarray]) -> float:
    """The scale of an fp8 cache, or 1. Heads share their rows, so of a scale for each the largest holds for all."""
    scales = []
    for name in present:
        if _ZERO_POINT.fullmatch(name) and tensor(name).astype(np.float32).any():
            raise ValueError(f"{prefix}{name}: expected zeros, since only symmetric quantisation is supported")
        if _K_SCALE.fullmatch(name) and not name.startswith("indexer."):
            scales += tensor(name).astype(np.float64).ravel().tolist()
    return float(np.max(scales)) if scales else 1.0
