"""The public attention layer, loaded from a checkpoint."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import runtime
from ..kvcache.cache import PagedCache, pool_of
from ..kvcache.group import ROLLBACK, CacheSettings
from ..kvcache.steps import Step, check_step
from ..layers.attention import with_rows_of
from ..layers.inputs import LayerOptions
from ..runtime import Array, ExecContext
from ..specs import checks
from ..specs.pool import Memory
from ..specs.projections import Blocks
from . import tensors as layer_tensors
from .architectures import architecture_of
from .assembly import INT8, PLAIN, Extras, assemble, calibrated, geometry_of_arrays
from .checkpoint import Checkpoint
from .config import Config

if TYPE_CHECKING:
    from .module_weights import ModuleWeights


def read_layer(
    path_or_hub_id: str | os.PathLike[str], layer: int, dtype: Any, device: Any, int8: str | None, weights: str | None,
    revision: str | None,
) -> tuple[int, Config, layer_tensors.Stored]:  # fmt: skip
    """Checks the arguments of `from_pretrained`. Gives the device's number, and what it reads."""
    number, dtype = runtime.parse_device(device), None if dtype is None else checks.float_dtype(dtype, "dtype")
    if int8 not in tuple(INT8):
        raise ValueError(f'int8: expected "w_uq", "all" or None, got {int8!r}')
    if weights not in ("fp8", None):
        raise ValueError(f'weights: expected "fp8" or None, got {weights!r}')
    if weights and int8:
        raise ValueError(f'int8: expected None beside weights="fp8", got {int8!r}')
    checkpoint = Checkpoint(path_or_hub_id, revision)
    config = Config(checkpoint.config(), layer := checks.count(layer, "layer"))
    return number, config, layer_tensors.read(checkpoint, config, layer, dtype, bool(weights))


def placed(config: Config, stored: layer_tensors.Stored, device: int) -> tuple[dict[str, Array], Extras]:
    left, arrays = dict(stored.tensors), {}
    with ExecContext.on(device) as ctx:
        for stack in architecture_of(config).stacks:
            names = [f"{name}.weight" for name in stack if f"{name}.weight" in left and name not in stored.scales]
            if len({left[name].shape[1:] for name in names}) == 1 and left[names[0]].ndim == 2:  # else it is refused
                whole, first = ctx.adopt(np.concatenate([left[name] for name in names])), 0
                for name in names:
                    arrays[name] = whole[first : (first := first + len(left.pop(name)))]
        blocks = {name: Blocks(ctx.adopt(scales), *sizes) for name, (scales, *sizes) in stored.scales.items()}
        return arrays | {name: ctx.adopt(values) for name, values in left.items()}, Extras(blocks, dtype=stored.dtype)


class MLALayer:
    """From normalised hidden states to the output projection. Make one with `from_pretrained` or `from_module`."""

    hidden_size: int
    dtype: str
    needs_selection: bool
    """Whether this is a sparse layer without an indexer, which must be handed an earlier layer's selection."""
    cache_source: int | None
    """If this layer makes no rows: the index of the earlier layer whose cache it must be handed."""
    _module: ModuleWeights | None = None

    @classmethod
    def from_pretrained(
        cls,
        path_or_hub_id: str | os.PathLike[str],
        layer: int = 0,
        *,
        dtype: Any = None,
        device: Any = None,
        int8: str | None = None,
        weights: str | None = None,
        revision: str | None = None,
    ) -> MLALayer:
        """Load one attention module of a Hugging Face checkpoint, and nothing else of it.

        Args:
            path_or_hub_id: a folder with config.json and weights, or a model on the hub.
            layer: counts attention modules, of which LongCat has two a block.
            dtype: to compute in; by default the checkpoint's, or bfloat16 for fp8.
            device: "cpu", "cuda" or "cuda:N"; None takes the GPU if there is one.
            int8: "w_uq" quantises the largest matrix of the prolog, and "all" also `w_dq` and `w_dkv`.
            weights: "fp8" keeps fp8 matrices as they are, or quantises them if the checkpoint has none.
            revision: a branch, tag or commit on the hub.
        """
        number, config, stored = read_layer(path_or_hub_id, layer, dtype, device, int8, weights, revision)
        return cls(config, *placed(config, stored, number), int8, stored.k_scale)

    @classmethod
    def from_module(cls, attention: Any) -> MLALayer:
        """A layer on the weights of a transformers attention module, in place: plain or fp8, with any LoRA adapters.

        Its calls see changes to the weights' values. After any other change, such as a new parameter or another
        adapter, they raise `RuntimeError`: make a new layer then.
        """
        from .module_weights import ModuleWeights  # these import torch
        from .modules import Contents, config_of, is_attention

        if not is_attention(attention) or not hasattr(attention, "config"):
            raise TypeError(f"attention: expected an MLA module of transformers, got {type(attention).__name__}")
        config = config_of(attention.config).for_layer(attention.layer_idx)
        if config.learns_rope:
            raise ValueError(
                "attention: its RoPE frequencies are learned, and lie outside it. Use from_pretrained or hf.patch"
            )
        weights = ModuleWeights(Contents.of(attention), "attention.", config)
        weights.refill()
        layer = cls(config, weights.tensors, weights.extras, None, weights.k_scale)
        layer._module = weights
        return layer

    def __init__(
        self, config: Config, tensors: Mapping[str, Array], extras: Extras = PLAIN, int8: str | None = None,
        k_scale: float = 1.0,
    ) -> None:  # fmt: skip
        """Not public. The tensors, by our names within the module, are used in place."""
        self._attention, self._k_scale = assemble(config, tensors, int8, extras), k_scale
        self._geometry = geometry_of_arrays(config, tensors)
        self.hidden_size, self.dtype = self._attention.hidden_size, self._attention.dtype
        self.needs_selection, self.cache_source = self._attention.needs_selection, config.cache_source

    def __copy__(self) -> MLALayer:
        """As for an array, a copy has memory of its own."""
        return copy.deepcopy(self)

    def __getstate__(self) -> dict[str, Any]:
        self._follow_module()
        return vars(self) | {"_module": None}

    def _follow_module(self) -> None:
        if self._module:
            if self._module.stale:
                raise RuntimeError("the module's parameters or adapters are others now: call from_module again")
            self._module.refill()

    @property
    def device(self) -> str:
        return self._attention.device

    @property
    def scale(self) -> float:
        """Of the scores."""
        return self._attention.scale

    @scale.setter
    def scale(self, value: float) -> None:
        self._attention.scale = checks.real(value, "scale")

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name} {size}" for name, size in self._geometry._asdict().items())
        return f"<MLALayer {sizes}, {self.dtype} on {self.device}>"

    def new_cache(
        self,
        num_pages: int,
        page_size: int = 64,
        format: str | None = None,
        scale: float | None = None,
        *,
        index_format: str | None = None,
        num_states: int | None = None,
        rollback: int = ROLLBACK,
    ) -> PagedCache:
        """An empty cache for this layer, with its indexer's keys if it has one. Formats default to its dtype.

        The `scale` of an fp8 cache defaults to the checkpoint's calibrated `k_scale`, or else to 1.

        A DeepSeek-V4 layer also keeps a state for each sequence, of which there is room for `num_states`. With it, a
        sequence can be truncated by up to `rollback` tokens. Other layers need no state, and have no such limit.
        """
        self._attention.check_new_cache(index_format or self.dtype, checks.count(page_size, "page_size", 1))
        if self.cache_source is not None:  # the format is that of the rows, which are not in this cache
            format = scale = None
        scale = calibrated(format, self._k_scale) if scale is None else scale
        given = CacheSettings(num_pages, page_size, format, scale, index_format, num_states, rollback)
        return self._attention.caches.allocate(given, Memory(runtime.parse_device(self.device)))

    def _check_source(self, source_cache: PagedCache | None) -> None:
        if source_cache is None and self.cache_source is not None:
            raise ValueError(
                f"source_cache: expected that of layer {self.cache_source}, whose rows this reads, got None"
            )
        if source_cache is not None and self.cache_source is None:
            raise ValueError("source_cache: expected None, since this layer has its own rows, got a cache")

    def __call__(
        self, x: Any, cache: PagedCache, step: Step, *, selection: Any = None, return_selection: bool = False,
        source_cache: PagedCache | None = None, fp8_queries: bool = False, batch_invariant: bool = False,
    ) -> Any:  # fmt: skip
        """Cache the step's tokens `x [T, hidden]`, attend, and return [T, hidden].

        The step may mix sequences that decode, verify drafts and prefill. If none has more than 64 new tokens,
        a graph of the call replays at other lengths.

        With `return_selection` the result is (output, selection): the slots [T, k] that a sparse layer attended
        to, or None for a dense one. A later layer on the same manager that `needs_selection` takes them.
        A layer with a `cache_source` takes that layer's cache as `source_cache`, once that one has run the step.

        `fp8_queries` and `batch_invariant` are as in `decode`, for attention in the steps that decode.
        """
        self._follow_module()
        self._check_source(source_cache)
        if source_cache is not None:
            check_step(step, pool_of(cache))  # for its index keys, which the manager must move too
            cache = with_rows_of(source_cache, cache)
        options = LayerOptions(bool(fp8_queries), bool(batch_invariant))
        out, chosen = self._attention(x, cache, step, selection, bool(return_selection), options=options)
        return (out, chosen) if return_selection else out
