"""A layer over an attention module's own parameters, which follows them when they change."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .. import runtime
from ..models import inventory
from ..models.assembly import assemble, calibrated
from ..models.config import NORM_EPS, Config
from ..specs import checks
from .pages import RowKind

Children = Mapping[str, "torch.nn.Module | None"]
_KEPT_IN_FLOAT32 = "indexer.weights_proj.weight"
"""By transformers, in a float16 model."""


class Contents(NamedTuple):
    """The dictionaries in which an attention module keeps what it holds, and so whatever it is given later."""

    children: Children
    parameters: Mapping[str, torch.Tensor | None]
    buffers: Mapping[str, torch.Tensor | None]

    @classmethod
    def of(cls, module: torch.nn.Module) -> Contents:
        return cls(module._modules, module._parameters, module._buffers)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Every parameter and buffer, by its name within the module."""
        found = {**self.parameters, **self.buffers}
        for name, module in _descendants(self.children):
            found |= {f"{name}.{key}": each for key, each in (module._parameters | module._buffers).items()}
        return {name: each for name, each in found.items() if each is not None}


def config_of(config: Any) -> Config:
    """From transformers' own, whose classes that have a `rope_interleave` take None for False."""
    values = config.to_dict()
    if hasattr(type(config), "rope_interleave"):
        values["rope_interleave"] = bool(config.rope_interleave)
    return Config(values)


def _descendants(children: Children, prefix: str = "") -> Iterator[tuple[str, torch.nn.Module]]:
    for name, child in children.items():
        if child is not None:
            yield prefix + name, child
            if child._modules:
                yield from _descendants(child._modules, f"{prefix}{name}.")


def _epsilon(module: torch.nn.Module) -> object:
    return vars(module).get("variance_epsilon", vars(module).get("eps", NORM_EPS))


def _fingerprint(contents: Contents) -> list[object]:
    """All that a layer depends on, but for the values that it reads where they lie."""
    found: list[object] = [*map(id, contents.parameters.values()), *map(id, contents.buffers.values())]
    for _, module in _descendants(contents.children):
        found += type(module), len(module._forward_hooks) + len(module._forward_pre_hooks), len(module._buffers)
        found.append(_epsilon(module))
        for each in module._parameters.values():
            if each is not None:
                found += id(each), each.data_ptr(), each.dtype, each.shape, each.stride()
    return found


def _check_modules(children: Children, prefix: str) -> None:
    """Refuses the modules that do more than hold plain weights, since they are never called."""
    for name, module in _descendants(children):
        kind = type(module)
        if kind not in (torch.nn.Linear, torch.nn.LayerNorm) and not kind.__name__.endswith(("RMSNorm", "Indexer")):
            raise TypeError(
                f"{prefix}{name}: expected a plain Linear or norm, got {kind.__module__}.{kind.__name__}. "
                "Merge adapters into the attention's weights, and load those dequantised"
            )
        if module._forward_hooks or module._forward_pre_hooks:
            raise ValueError(f"{prefix}{name}: expected no forward hook, since a patched model never calls it, got one")
        if (eps := _epsilon(module)) != NORM_EPS:
            raise ValueError(f"{prefix}{name}: expected the epsilon that transformers gives it, {NORM_EPS}, got {eps}")


def _check_weight(weight: torch.Tensor, name: str) -> None:
    if type(weight) not in (torch.nn.Parameter, torch.Tensor):
        raise TypeError(f"{name}: expected a plain tensor, got a {type(weight).__name__}")
    if not (weight.is_cuda or weight.is_cpu):
        raise ValueError(f"{name}: expected weights on a CPU or CUDA device, got them on {weight.device}")
    checks.float_dtype(weight.dtype, name)


def _weights(contents: Contents, prefix: str, config: Config, index: int) -> tuple[dict[str, torch.Tensor], float]:
    """What `MLALayer.from_pretrained` would read of this module: its weights, and its calibrated k_scale."""
    _check_modules(contents.children, prefix)
    config.check_layer(index)
    if config.is_sparse and not config.has_indexer(index) and not config.family.passes_selections:
        key = config.spelling("indexer_types", "index_topk_pattern", "index_topk_freq")
        raise ValueError(
            f"{key} makes {prefix[:-1]} share a selection, which transformers' {config.model_type} does not pass "
            "from layer to layer. Use MLALayer"
        )
    present = contents.tensors()
    names = inventory.weight_names(config, index, present)
    inventory.check(config, index, prefix, present, names)
    for name in names:
        _check_weight(present[name], prefix + name)
    k_scale = inventory.calibrated_scale(prefix, present, lambda name: present[name].detach().cpu().float().numpy())
    return {name: present[name] for name in names}, k_scale


class Binding:
    """A parameter that the kernels cannot read as it lies has a stand-in, which is refilled for every call."""

    def __init__(self, contents: Contents, name: str, config: Config, index: int, format: str | None) -> None:
        self.parameters, k_scale = _weights(contents, f"{name}.", config, index)
        self._contents, self._fingerprint = contents, _fingerprint(contents)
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
            tensors[key] = runtime.view(used, key)
        self.config, self.layer = config, assemble(config, tensors)
        self.query_grows = bool(self.layer.rotary.growth)
        scale = calibrated(format, k_scale)
        self.rows = RowKind.of(self.layer.caches.allocate(1, 1, format, scale, None, self.layer.device))

    @property
    def stale(self) -> bool:
        return _fingerprint(self._contents) != self._fingerprint

    def refill(self) -> None:
        for stand_in, parameter in self._stand_ins:
            with torch.inference_mode():
                stand_in.copy_(parameter)
