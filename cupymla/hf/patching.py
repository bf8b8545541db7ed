"""`patch` and `unpatch`, which can be imported beside any version of transformers."""

from __future__ import annotations

from typing import TypeVar

import torch

from ..models.config import Config
from ..specs.formats import format_named
from .versions import check_version

Model = TypeVar("Model")
_PATCH = "_cupymla_patch"


def patch(model: Model, *, format: str | None = None) -> Model:
    """Run a transformers model's attention through cupymla, on paged latents. Returns the model itself.

    `model(...)` and `model.generate(...)` are called as before. The weights stay where they are, and later changes
    to them are seen. Patching again sets another format.

    Args:
        model: of a family that `MLALayer` takes, on the CPU or on GPUs.
        format: of the cached rows, as in `PagedCache`; by default the model's dtype.
    """
    check_version()
    from transformers import PreTrainedModel

    from .model import Patch, attention_modules  # whose own imports may fail on other versions

    if format is not None:
        format_named(format)
    decoders = [each for each in _modules(model) if isinstance(each, PreTrainedModel) and attention_modules(each)]
    if not decoders:
        if isinstance(model, PreTrainedModel):
            Config(model.config.to_dict())  # which says what is wrong with the family
        raise ValueError(f"model: expected a transformers model with MLA layers, got {type(model).__name__}")
    patches = [Patch(decoder, format) for decoder in decoders]
    unpatch(model)
    for decoder, each in zip(decoders, patches, strict=True):
        each.apply(decoder)
        setattr(decoder, _PATCH, each)
    return model


def unpatch(model: Model) -> Model:
    """Give the model its own attention back, if it is patched. Returns the model itself."""
    for module in _modules(model):
        if _PATCH in vars(module):
            vars(module)[_PATCH].undo(module)
            delattr(module, _PATCH)
    return model


def _modules(model: object) -> list[torch.nn.Module]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model: expected a transformers model, got {type(model).__name__}")
    return list(model.modules())
