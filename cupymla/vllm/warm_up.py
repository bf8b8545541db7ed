"""Makes each call once on a page of zeros, while vLLM loads the model.

So no request waits for the compiler, and widths that no kernel takes are refused before the server is up.
"""

from __future__ import annotations

from typing import Any

import torch

from .. import PagedCache, merge_states, prefill, select_slots
from ..ops.attention import shared_rope_attention
from .caches import PAGE_SIZE


class _OneToken:
    """A sequence of one token, on the device of a module's weights."""

    def __init__(self, module: torch.nn.Module, dtype: torch.dtype) -> None:
        self._device, self._dtype = next(module.parameters()).device, dtype
        self.totals = torch.arange(2, dtype=torch.int32, device=self._device)
        self.table, self.lens = self.totals[None, :1], self.totals[1:]

    def zeros(self, *shape: int) -> torch.Tensor:
        return torch.zeros(1, *shape, dtype=self._dtype, device=self._device)

    def cache(self, latent_dim: int, rope_dim: int, format: str | None) -> PagedCache:
        widths: dict[str, Any] = {"latent_dim": latent_dim, "rope_dim": rope_dim}
        format = format or str(self._dtype).removeprefix("torch.")
        made = PagedCache(1, PAGE_SIZE, **widths, format=format, device=str(self._device))
        made.write(self.zeros(latent_dim), self.zeros(rope_dim), self.table[0])
        return made


def _step(impl: Any, dtype: torch.dtype) -> tuple[_OneToken, PagedCache, torch.Tensor, torch.Tensor]:
    one, widths = _OneToken(impl.kv_b_proj, dtype), (impl.kv_lora_rank, impl.qk_rope_head_dim)
    q_latent, q_rope = (one.zeros(impl.num_heads, width) for width in widths)
    return one, one.cache(*widths, impl.format), q_latent, q_rope


def dense(impl: Any, dtype: torch.dtype) -> None:
    one, cache, q_latent, q_rope = _step(impl, dtype)
    impl.decode(q_latent, q_rope, cache, one.table, one.lens, cu_q_lens=one.totals)
    _, rope = cache.gather(one.table, one.totals, one.table[0], out=(q_latent[:, 0], q_rope[:, 0]))
    q, k, v = (one.zeros(impl.num_heads, width) for width in (impl.qk_head_dim, impl.qk_nope_head_dim, impl.v_head_dim))
    part = shared_rope_attention(q, k, rope, v, one.totals, one.totals, scale=impl.scale, causal=True)
    merge_states(*part, *part)


def sparse(impl: Any, dtype: torch.dtype) -> None:
    one, cache, q_latent, q_rope = _step(impl, dtype)
    impl.attend(q_latent, q_rope, cache, one.table)
    heads, latent, nope = impl.num_heads, impl.kv_lora_rank, impl.qk_nope_head_dim
    weights = one.zeros(heads, nope, latent)[0], one.zeros(heads, latent, impl.v_head_dim)[0]
    prefill(one.zeros(heads, nope), q_rope, *weights, cache, one.table, [1], [0, 1], scale=impl.scale)


def indexer(module: Any, dtype: torch.dtype, q_dtype: torch.dtype) -> None:
    one = _OneToken(module, dtype)
    q, weights = one.zeros(module.n_head, module.head_dim).to(q_dtype), one.zeros(module.n_head).float()
    select_slots(q, weights, one.cache(module.head_dim, 0, "fp8_index"), one.table, one.lens, module.topk_tokens)
