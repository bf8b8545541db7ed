"""Makes each of a layer's calls once on a page of zeros, as vLLM starts.

So no request waits for the compiler, and widths that no kernel takes are refused before the server is up.
"""

from __future__ import annotations

from typing import Any

import torch

from .. import merge_states
from ..kvcache.borrowed import row_bytes
from ..ops.attention import shared_rope_attention
from ..ops.sparse import select_slots_into
from . import prompts
from .caches import PAGE_SIZE
from .launches import call


class _OneToken:
    """A sequence of one token, for one layer."""

    def __init__(self, impl: Any, dtype: torch.dtype, device: torch.device) -> None:
        self._impl, self._dtype = impl, dtype
        self.totals = torch.arange(2, dtype=torch.int32, device=device)
        self.table, self.lens, self.first = self.totals[None, :1], self.totals[1:], self.totals[:1]
        format = impl.format or str(dtype).removeprefix("torch.")
        self.cache = impl.cache(self.page(impl.kv_lora_rank, impl.qk_rope_head_dim, format))._replace(format=format)
        self.q_latent, self.q_rope = self.heads(impl.kv_lora_rank), self.heads(impl.qk_rope_head_dim)

    def zeros(self, *shape: int) -> torch.Tensor:
        return self.totals.new_zeros(1, *shape, dtype=self._dtype)

    def heads(self, width: int) -> torch.Tensor:
        return self.zeros(self._impl.num_heads, width)

    def page(self, latent_dim: int, rope_dim: int, format: str) -> torch.Tensor:
        width, _ = row_bytes(latent_dim=latent_dim, rope_dim=rope_dim, format=format)
        return self.totals.new_zeros(1, PAGE_SIZE, width, dtype=torch.uint8)

    def through_prolog(self) -> None:
        impl, prolog = self._impl, self._impl.prolog
        if prolog is None:
            self.cache.paged().write(self.q_latent[:, 0], self.q_rope[:, 0], self.first)
            return
        q = self.heads(impl.qk_nope_head_dim + impl.qk_rope_head_dim)
        given = q, self.zeros(impl.head_size), self.first, self.cache, self.first
        prolog.write(*given)
        if prolog.most_absorbed:
            prolog.project_values(prolog.absorb(*given), self.heads(impl.v_head_dim))

    def as_prompt(self) -> tuple[torch.Tensor, torch.Tensor]:
        impl, totals = self._impl, self.totals
        _, rope = prompts.gather(impl, self.q_rope, 1, self.cache, self.table, totals, self.first)
        nope = impl.qk_nope_head_dim
        q, k, v = map(self.heads, (nope + impl.qk_rope_head_dim, nope, impl.v_head_dim))
        return call(shared_rope_attention, q, k, rope, v, totals, totals, scale=impl.scale, causal=True)


def dense(impl: Any, dtype: torch.dtype, device: torch.device) -> None:
    one = _OneToken(impl, dtype, device)
    one.through_prolog()
    impl.decode(one.q_latent, one.q_rope, one.cache, one.table, one.lens, cu_q_lens=one.totals)
    part = one.as_prompt()
    call(merge_states, *part, *part)


def sparse(layer: Any) -> None:
    one, indexer = _OneToken(layer.impl, layer.W_UV.dtype, layer.W_UV.device), layer.indexer
    one.through_prolog()
    layer.impl.attend(one.q_latent, one.q_rope, one.cache, one.table)
    one.as_prompt()
    if indexer is not None:
        keys, heads, width = one.page(indexer.head_dim, 0, "fp8_index"), indexer.n_head, indexer.head_dim
        scored = layer.index((one.zeros(heads, width), one.zeros(width), one.zeros(heads)), one.first, keys, one.first)
        slots = torch.empty_like(layer.topk_indices_buffer[:1])
        call(select_slots_into, slots, *scored, layer.index_keys(keys), one.table, one.lens, one.totals)
