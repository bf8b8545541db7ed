"""The LoRA adapters that PEFT wraps around a Linear. PEFT itself is not imported."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch


class Adapter(NamedTuple):
    """It adds scale * up(down(x))."""

    down: torch.nn.Module
    up: torch.nn.Module
    scale: float


def is_lora(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "Linear" and type(module).__module__ == "peft.tuners.lora.layer"


def _active(wrapper: Any) -> list[str]:
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [name for name in wrapper.active_adapters if name in wrapper.lora_A]


def adapters(wrapper: Any) -> list[Adapter]:
    """Those that the wrapper's own `forward` would add now."""
    return [Adapter(wrapper.lora_A[name], wrapper.lora_B[name], wrapper.scaling[name]) for name in _active(wrapper)]


def switches(wrapper: Any) -> list[object]:
    """All that is not a tensor and decides the wrapper's result."""
    active = [(name, wrapper.scaling[name], wrapper.lora_dropout[name].training) for name in _active(wrapper)]
    return [wrapper.disable_adapters, wrapper.merged, *active]


def prepare(wrapper: Any, name: str) -> None:
    """Refuses what is more than a plain pair of matrices."""
    if wrapper.disable_adapters and wrapper.merged:
        wrapper.unmerge()  # as its `forward` does
    for each in _active(wrapper):
        if variant := getattr(wrapper, "lora_variant", {}).get(each):
            raise TypeError(f"{name}: expected plain LoRA in adapter {each!r}, got {type(variant).__name__}. Merge it")
        if wrapper.lora_B[each].bias is not None:
            raise ValueError(f"{name}: expected no lora_bias in adapter {each!r}, got one. Merge it")
        if (dropout := wrapper.lora_dropout[each]).training and getattr(dropout, "p", 0):
            raise RuntimeError(f"{name}: adapter {each!r} would drop out inputs: call model.eval()")
