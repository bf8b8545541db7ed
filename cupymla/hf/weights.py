"""A layer over an attention module's own parameters, as a patched model runs it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..kvcache.group import CacheSettings
from ..layers.inputs import LayerOptions
from ..models.assembly import assemble, calibrated
from ..models.config import Config
from ..models.module_weights import ModuleWeights
from ..models.modules import Contents
from .pages import PAGE_SIZE, Kind, kind_of


class PatchOptions(NamedTuple):
    format: str | None
    scale: float | None
    index_format: str | None
    of_layers: LayerOptions


class Binding:
    def __init__(self, contents: Contents, name: str, config: Config, options: PatchOptions) -> None:
        if config.is_sparse and not config.has_indexer and not config.family.passes_selections:
            key = config.spelling("indexer_types", "index_topk_pattern", "index_topk_freq")
            raise ValueError(
                f"{key} makes {name} share a selection, which transformers' {config.model_type} does not pass "
                "from layer to layer. Use MLALayer"
            )
        self.weights = weights = ModuleWeights(contents, f"{name}.", config)
        self.layer = assemble(config, weights.tensors, extras=weights.extras)
        scale = calibrated(options.format, weights.k_scale) if options.scale is None else options.scale
        format, scale = (options.format, scale) if config.cache_source is None else (None, 1.0)
        self.layer.check_new_cache(index_format := options.index_format or self.layer.dtype, PAGE_SIZE)
        if options.of_layers.fp8_queries:
            self.layer.check_fp8_queries(options.format or self.layer.dtype, index_format)
        settings = CacheSettings(1, PAGE_SIZE, format, scale, options.index_format, num_states=1)
        self.traits = Traits(
            kind_of(self.layer.caches, settings, self.layer.device, bool(config.window)),
            weights.dtype,
            config.rotates and not config.family.compresses,
            self.layer.reads_positions,
            self.layer.needs_selection,
            *self.layer.picks,
            config.family.passes_selections,
            config.cache_source,
        )


class Traits(NamedTuple):
    """What the rest of a patched model knows of a layer. It holds no weights, which may be offloaded."""

    rows: Kind
    dtype: torch.dtype
    rotates: bool
    """By the cos and sin that the model makes."""
    reads_positions: bool
    needs_selection: bool
    top_k: int
    tail: int
    """The columns of a selection beyond `top_k`."""
    returns_selection: bool
    cache_source: int | None


def offloaded(contents: Contents) -> list[torch.nn.Module]:
    """The modules whose weights accelerate fetches for each of their calls."""
    return [each for each in contents.modules() if getattr(vars(each).get("_hf_hook"), "offload", False)]


@contextlib.contextmanager
def fetched(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    from accelerate.utils import align_module_device

    with contextlib.ExitStack() as stack:
        for each in modules:
            stack.enter_context(align_module_device(each))
        yield
