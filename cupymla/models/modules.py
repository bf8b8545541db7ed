"""What a transformers attention module holds. Importing this imports torch."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from . import lora
from .config import Config

_FP8_LINEARS = {"FP8Linear", "FP8GroupedLinear", "FbgemmFp8Linear"}
"""In `transformers.integrations`."""
_OWN_CLASSES = "RMSNorm", "Indexer", "IndexerScorer", "SoftmaxScaling", "Compressor", "GroupedLinear", "RotaryEmbedding"
"""How the names end of a family's classes whose arithmetic we know."""


def is_attention(module: object) -> bool:
    return not {"kv_b_proj", "o_b_proj"}.isdisjoint(getattr(module, "_modules", ()))


def config_of(config: Any) -> Config:
    """From transformers' own, whose classes that have a `rope_interleave` take None for False."""
    values = config.to_dict()
    if hasattr(type(config), "rope_interleave"):
        values["rope_interleave"] = bool(config.rope_interleave)
    if values.get("model_type") == "hy_v4" and "rope_interleave" not in values and _rotates_halves(config):
        warnings.warn(
            "this transformers rotates the two halves of Hy4's RoPE channels, and cupymla follows the loaded model. "
            "transformers 5.27, vLLM and MLALayer.from_pretrained rotate neighbouring channels of the same weights",
            stacklevel=1,
        )
        values |= {"rope_interleave": False, "indexer_rope_interleave": False}
    return Config(values)


def _rotates_halves(config: Any) -> bool:
    modeling = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    return hasattr(modeling, "apply_rotary_pos_emb") and not hasattr(modeling, "apply_rotary_pos_emb_interleave")


class Part(NamedTuple):
    """A projection, a norm or the indexer."""

    name: str
    module: torch.nn.Module
    wrapper: torch.nn.Module | None
    """PEFT's, around the module."""

    def modules(self) -> list[torch.nn.Module]:
        """All that transformers would call for it."""
        if self.wrapper is None:
            return [self.module]
        return [self.module, self.wrapper, *[each for pair in lora.adapters(self.wrapper) for each in pair[:2]]]


def _parts(children: Mapping[str, Any], prefix: str) -> list[Part]:
    found = []
    for name, child in children.items():
        if child is not None:
            part = (
                Part(prefix + name, child.base_layer, child)
                if lora.is_lora(child)
                else Part(prefix + name, child, None)
            )
            found += [part, *_parts(part.module._modules, f"{part.name}.")]
    return found


def _epsilon(module: torch.nn.Module) -> object:
    return vars(module).get("variance_epsilon", vars(module).get("eps"))


def _is_known(kind: type) -> bool:
    in_fp8 = kind.__name__ in _FP8_LINEARS and kind.__module__.startswith("transformers.integrations.")
    return in_fp8 or kind in (torch.nn.Linear, torch.nn.LayerNorm) or kind.__name__.endswith(_OWN_CLASSES)


class Contents(NamedTuple):
    """The dictionaries in which an attention module keeps what it holds, and so whatever it is given later."""

    children: Mapping[str, torch.nn.Module | None]
    parameters: Mapping[str, torch.Tensor | None]
    buffers: Mapping[str, torch.Tensor | None]

    @classmethod
    def of(cls, module: torch.nn.Module) -> Contents:
        return cls(module._modules, module._parameters, module._buffers)

    def parts(self) -> list[Part]:
        return _parts(self.children, "")

    def modules(self) -> list[torch.nn.Module]:
        return [each for part in self.parts() for each in part.modules()]

    def tensors(self) -> dict[str, torch.Tensor]:
        """Every parameter and buffer but the adapters', by the name that a checkpoint gives it within the module."""
        found = {**self.parameters, **self.buffers}
        for name, module, _ in self.parts():
            found |= {f"{name}.{key}": each for key, each in (module._parameters | module._buffers).items()}
        return {name: each for name, each in found.items() if each is not None}

    def switches(self) -> list[object]:
        return [lora.switches(part.wrapper) for part in self.parts() if part.wrapper is not None]

    def fingerprint(self) -> list[object]:
        """All that a layer depends on, but for the values that it reads where they lie."""
        found: list[object] = [*map(id, self.parameters.values()), *map(id, self.buffers.values())]
        for part in self.parts():
            found.append(part.wrapper and lora.switches(part.wrapper))
            for module in part.modules():
                found += type(module), len(module._forward_hooks) + len(module._forward_pre_hooks), _epsilon(module)
                for each in (*module._parameters.values(), *module._buffers.values()):
                    if each is not None:
                        found += id(each), each.data_ptr(), each.dtype, each.shape, each.stride()
        return found

    def check(self, prefix: str, config: Config) -> None:
        """Refuses the modules that do more than hold weights, since they are never called."""
        for part in self.parts():
            name, kind = prefix + part.name, type(part.module)
            if not _is_known(kind):
                raise TypeError(
                    f"{name}: expected a plain Linear or norm, an fp8 Linear or LoRA, got {kind.__module__}."
                    f"{kind.__name__}. Merge other adapters into the attention's weights, and load those dequantised"
                )
            if part.wrapper is not None:
                lora.prepare(part.wrapper, name)
            if any(each._forward_hooks or each._forward_pre_hooks for each in part.modules()):
                raise ValueError(f"{name}: expected no forward hook, since cupymla never calls the module, got one")
            if (eps := _epsilon(part.module)) not in (None, usual := config.eps_of(part.name)):
                raise ValueError(f"{name}: expected the epsilon that its family gives it, {usual}, got {eps}")
