"""The public functions, which can be imported beside any version of transformers."""

from __future__ import annotations

from typing import TypeVar

import torch

from ..kvcache.cache import PagedCache
from ..kvcache.group import ROLLBACK
from ..layers.inputs import LayerOptions
from ..models.config import Config
from ..specs import checks
from ..specs.formats import format_named
from .versions import check_version

Model = TypeVar("Model")
_PATCH = "_cupymla_patch"
_MASKS, _BATCHING = "create_masks_for_generate", "init_continuous_batching"
"""Methods that a model which generates is given, over those of its class."""


def patch(
    model: Model, *, format: str | None = None, scale: float | None = None, fp8_queries: bool = False,
    batch_invariant: bool = False, index_format: str | None = None,
) -> Model:  # fmt: skip
    """Run a transformers model's attention through cupymla, on paged latents. Returns the model itself.

    `model(...)` and `model.generate(...)` are called as before. The weights stay where they are, and later changes
    to them are seen. Patching again sets other options.

    Args:
        model: of a family that `MLALayer` takes, on the CPU or on GPUs.
        format: of the cached rows, as in `PagedCache`; by default the model's dtype.
        scale: of an fp8 cache; by default each module's calibrated `k_scale`, or else 1.
        fp8_queries, batch_invariant: as in `decode`, for the steps that decode.
        index_format: of an indexer's keys; by default the model's dtype.
    """
    check_version()
    from transformers import PreTrainedModel

    from .continuous import InitContinuousBatching
    from .model import Patch, attention_modules  # whose own imports may fail on other versions
    from .static import padded_mask
    from .weights import PatchOptions

    for name in (format, index_format):
        if name is not None:
            format_named(name)
    if scale is not None and format != "fp8":
        raise ValueError(f'scale: expected format="fp8" beside it, got {format!r}')
    options = PatchOptions(format, scale, index_format, LayerOptions(bool(fp8_queries), bool(batch_invariant)))
    decoders = [each for each in _modules(model) if isinstance(each, PreTrainedModel) and attention_modules(each)]
    if not decoders:
        if isinstance(model, PreTrainedModel):
            Config(model.config.to_dict())  # which says what is wrong with the family
        raise ValueError(f"model: expected a transformers model with MLA layers, got {type(model).__name__}")
    patches = [Patch(decoder, options) for decoder in decoders]
    unpatch(model)
    for decoder, each in zip(decoders, patches, strict=True):
        each.apply(decoder)
        setattr(decoder, _PATCH, each)
        for outer in _modules(model):
            if isinstance(outer, PreTrainedModel) and outer.can_generate() and decoder in outer.modules():
                setattr(outer, _MASKS, padded_mask)
                setattr(outer, _BATCHING, InitContinuousBatching(outer, each.kinds))
    return model


def unpatch(model: Model) -> Model:
    """Give the model its own attention back, if it is patched. Returns the model itself."""
    for module in _modules(model):
        if _PATCH in vars(module):
            vars(module)[_PATCH].undo(module)
            delattr(module, _PATCH)
        if type(vars(module).get(_BATCHING)).__module__.startswith(__package__):
            delattr(module, _MASKS)
            delattr(module, _BATCHING)
    return model


def new_caches(
    model: object, num_pages: int, page_size: int = 64, *, num_states: int | None = None, rollback: int = ROLLBACK
) -> list[PagedCache]:
    """An empty cache for each MLA layer of a patched model, for `model(ids, step=step, caches=caches)`.

    The arguments are as in `MLALayer.new_cache`.
    """
    patches = [vars(each)[_PATCH] for each in _modules(model) if _PATCH in vars(each)]
    if len(patches) != 1:
        raise ValueError(f"model: expected a patched model with one stack of layers, got {len(patches)} patched stacks")
    sizes = checks.count(num_pages, "num_pages", 1), checks.count(page_size, "page_size", 1)
    return [kind.new_cache(*sizes, num_states, rollback) for kind in patches[0].kinds().values()]


def _modules(model: object) -> list[torch.nn.Module]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model: expected a transformers model, got {type(model).__name__}")
    return list(model.modules())
