"""Attention of prompts in the expanded form. Every launch is cached, since a short prompt's time is the host's."""

from __future__ import annotations

from typing import Any

import torch

from .. import PagedCache
from ..ops.attention import shared_rope_attention
from .launches import Cache, call


def _gather_into(cache: PagedCache, table: Any, totals: Any, starts: Any, latent: Any, rope: Any) -> tuple[Any, Any]:
    return cache.gather(table, totals, starts, out=(latent, rope))


def gather(impl: Any, like: torch.Tensor, tokens: int, cache: Cache, *where: torch.Tensor) -> tuple[Any, ...]:
    """The latents and RoPE keys of so many cached tokens. `where` are the arguments of `PagedCache.gather`."""
    outs = (like.new_empty(tokens, each) for each in (impl.kv_lora_rank, impl.qk_rope_head_dim))
    return call(_gather_into, cache, *where, *outs)


def attend(
    impl: Any, q: torch.Tensor, latent: torch.Tensor, rope: torch.Tensor, *totals: torch.Tensor, **options: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """vLLM's own layer expands the latents, since it knows how its weights are stored."""
    expanded = impl.kv_b_proj(latent)[0].view(len(latent), impl.num_heads, -1)
    k_nope, v = expanded.split([impl.qk_nope_head_dim, impl.v_head_dim], -1)
    return call(shared_rope_attention, q, k_nope, rope, v, *totals, scale=impl.scale, **options)
