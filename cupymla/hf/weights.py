"""An `MLALayer` over an attention module's own parameters, which follows them when they change."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .. import arrays, checks
from ..models.config import Config
from ..models.layer import MLALayer
from .pages import RowKind

Children = Mapping[str, "torch.nn.Module | None"]
_KEPT_IN_FLOAT32 = "indexer.weights_proj.weight"
"""By transformers, in a float16 model."""


def _descendants(children: Children, prefix: str = "") -> Iterator[tuple[str, torch.nn.Module]]:
    for name, child in children.items():
        if child is not None:
            yield prefix + name, child
            if child._modules:
                yield from _descendants(child._modules, f"{prefix}{name}.")


def _fingerprint(children: Children) -> list[object]:
    """All that a layer depends on, but for the values that it reads where they lie."""
    found: list[object] = []
    for _, module in _descendants(children):
        found += type(module), len(module._forward_hooks) + len(module._forward_pre_hooks)
        for each in module._parameters.values():
            if each is not None:
                found += id(each), each.data_ptr(), each.dtype, each.shape, each.stride()
    return found


def _parameters(children: Children, prefix: str) -> dict[str, torch.Tensor]:
    """Refuses the modules that do more than hold plain weights, since they are never called."""
    found = {}
    for name, module in _descendants(children):
        kind = type(module)
        if kind not in (torch.nn.Linear, torch.nn.LayerNorm) and not kind.__name__.endswith(("RMSNorm", "Indexer")):
            raise TypeError(
                f"{prefix}{name}: expected a plain Linear or norm, got {kind.__module__}.{kind.__name__}. "
                "Merge adapters into the attention's weights, and load those dequantised"
            )
        if module._forward_hooks or module._forward_pre_hooks:
            raise ValueError(f"{prefix}{name}: expected no forward hook, since a patched model never calls it, got one")
        for key, each in module.named_parameters(name, recurse=False):
            if type(each) not in (torch.nn.Parameter, torch.Tensor):
                raise TypeError(f"{prefix}{key}: expected a plain tensor, got a {type(each).__name__}")
            if not (each.is_cuda or each.is_cpu):
                raise ValueError(f"{prefix}{key}: expected weights on a CPU or CUDA device, got them on {each.device}")
            checks.float_dtype(each.dtype, prefix + key)
            found[key] = each
    return found


class Binding:
    """A parameter that the kernels cannot read as it lies has a stand-in, which is refilled for every call."""

    def __init__(self, children: Children, name: str, settings: Mapping[str, Any], format: str | None) -> None:
        self.parameters = _parameters(children, f"{name}.")
        self._children, self._fingerprint = children, _fingerprint(children)
        self.dtype, device = self.parameters["o_proj.weight"].dtype, self.parameters["o_proj.weight"].device
        self._stand_ins, tensors = [], {}
        for key, each in self.parameters.items():
            dtype = self.dtype if key == _KEPT_IN_FLOAT32 else each.dtype
            if each.device != device or ("norm" not in key and dtype != self.dtype):
                raise ValueError(
                    f"{name}.{key}: expected {self.dtype} on {device}, as o_proj is, got {each.dtype} on {each.device}"
                )
            used = each
            if dtype != each.dtype or (each.is_cuda and (each.data_ptr() % 16 or not each.is_contiguous())):
                used = torch.empty(each.shape, dtype=dtype, device=device)
                self._stand_ins.append((used, each))
            tensors[key] = arrays.view(used, key)
        self.config = Config(settings)
        self.layer = MLALayer(self.config, tensors)
        self.rows = RowKind.of(self.layer.new_cache(1, 1, format))

    @property
    def stale(self) -> bool:
        return _fingerprint(self._children) != self._fingerprint

    def refill(self) -> None:
        for stand_in, parameter in self._stand_ins:
            with torch.inference_mode():
                stand_in.copy_(parameter)
