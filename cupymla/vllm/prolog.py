"""The small steps on both sides of attention, in two launches. vLLM's layers multiply by the large matrices."""

from __future__ import annotations

import functools
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import DeepseekScalingRotaryEmbedding, RotaryEmbedding

from ..ops.norm_rope import FEW_ROWS, head_gemm, norm_rope, takes_weights, takes_widths
from .launches import Cache, call

_PLAIN_ROPES = RotaryEmbedding.forward_native, DeepseekScalingRotaryEmbedding.forward_native


def is_plain_rope(module: Any, width: int) -> bool:
    """Whether all that it does is in its table."""
    return getattr(type(module), "forward_native", None) in _PLAIN_ROPES and module.rotary_dim == width


class Prolog:
    """Of one of vLLM's `MLAAttention` layers, with the norm and the RoPE that come before it."""

    def __init__(self, layer: Any, norm: Any, rope: Any) -> None:
        self._layer, self._norm, self._rope = layer, norm, rope

    def is_supported(self) -> bool:
        layer, norm = self._layer, self._norm
        plain_norm = type(norm) is RMSNorm and norm.has_weight and norm.variance_size_override is None
        widths = layer.qk_nope_head_dim, layer.qk_rope_head_dim, layer.kv_lora_rank
        return plain_norm and is_plain_rope(self._rope, layer.qk_rope_head_dim) and takes_widths(*widths)

    @functools.cached_property
    def most_absorbed(self) -> int:
        """The most tokens for `absorb` and `project_values`. It is known once vLLM has split `kv_b_proj`."""
        layer = self._layer
        # In batch-invariant mode the number of tokens must not choose the GEMM.
        if envs.VLLM_BATCH_INVARIANT or layer.impl.has_lora or layer.impl.dcp_world_size > 1:
            return 0
        return FEW_ROWS // layer.num_heads if takes_weights(layer.W_UK_T) and takes_weights(layer.W_UV) else 0

    def _call(self, q: torch.Tensor, kv: torch.Tensor, positions: torch.Tensor, *rest: Any) -> tuple[Any, ...]:
        options = {"eps": self._norm.variance_epsilon, "interleaved": not self._rope.is_neox_style}
        return call(norm_rope, q, kv, self._norm.weight, self._rope.cos_sin_cache, positions, *rest, **options)

    def write(
        self, q: torch.Tensor, kv: torch.Tensor, positions: torch.Tensor, cache: Cache, slots: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Rotates `q` in place and writes the cache. Returns the latent and the RoPE key."""
        return self._call(q, kv, positions, cache, slots)

    def absorb(
        self, q: torch.Tensor, kv: torch.Tensor, positions: torch.Tensor, cache: Cache, slots: torch.Tensor
    ) -> torch.Tensor:
        """The same, but it returns the absorbed queries."""
        return self._call(q, kv, positions, cache, slots, self._layer.W_UK_T)[0]

    def project_values(self, latents: torch.Tensor, output: torch.Tensor) -> None:
        layer = self._layer
        if len(latents) <= self.most_absorbed:
            call(head_gemm, latents, layer.W_UV, output.view(-1, layer.num_heads, layer.v_head_dim))
        else:
            layer._v_up_proj(latents, output)
