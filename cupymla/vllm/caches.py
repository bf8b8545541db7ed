"""vLLM's KV caches, which are used in place."""

from __future__ import annotations

import functools
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionType, MLAAttentionImpl, MultipleOf

from .. import PagedCache
from .launches import Cache, call
from .prolog import Prolog

FORMATS = {
    "auto": None,
    "float16": "float16",
    "bfloat16": "bfloat16",
    "fp8": "fp8",
    "fp8_e4m3": "fp8",
    "fp8_ds_mla": "fp8_grouped",
}
"""By vLLM's name. None is the model's dtype."""
PAGE_SIZE = 64
"""Unless the user chooses another. A tile of keys is then one page."""


class PageSizes:
    """What a back end declares of them. The indexer's keys must have the same as the rows."""

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return PAGE_SIZE


class PagedImpl(MLAAttentionImpl):
    """What dense and sparse attention share: their layer, its cache, and the settings that neither has."""

    supports_pcp = False
    prolog: Prolog | None = None
    """Set where the module around this layer has been adopted."""

    def _set_up(self, settings: dict[str, Any]) -> None:
        """`settings` are the constructor's arguments that it has not used."""
        if settings.pop("attn_type") != AttentionType.DECODER:
            raise NotImplementedError("CUPYMLA supports only the attention of a decoder")
        if given := [name for name, value in settings.items() if value is not None]:
            raise NotImplementedError(f"CUPYMLA does not support this model's {' and '.join(given)}")
        self.supports_quant_query_input = False  # the kernels round each head under a scale of its own
        self.format = FORMATS[self.kv_cache_dtype]
        self._config = get_current_vllm_config()
        self.has_lora = self._config.lora_config is not None

    @functools.cached_property
    def layer(self) -> Any:
        """vLLM passes it to some methods only."""
        layers = self._config.compilation_config.static_forward_context
        return next(each for each in layers.values() if getattr(each, "impl", None) is self)

    def cache(self, rows: torch.Tensor) -> Cache:
        return Cache(rows, self.kv_lora_rank, self.format, self.layer._k_scale_float if self.format == "fp8" else 1.0)

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():  # it is empty while vLLM profiles memory
            slots = slot_mapping.flatten()  # a graph may have padded the tokens further than the slots
            call(
                PagedCache.write, self.cache(kv_cache), kv_c_normed[: len(slots)], k_pe[: len(slots)].flatten(1), slots
            )
