"""vLLM's layer of DeepSeek-V3.2 and GLM-5, with our indexer.

That layer calls DeepGEMM directly, and no back end is asked. So once CUPYMLA has been chosen for a layer, `adopt` gives
it a subclass. vLLM's buffer of selections then holds slots, not positions. Layers that share a selection and draft
steps that reuse one work as before, since all layers have one block table.
"""

from __future__ import annotations

from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.model_executor.models.utils import extract_layer_index
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
from vllm.models.common.ops.sequence_parallel import sp_all_gather
from vllm.models.deepseek_v32.attention import DeepseekV32Attention
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.attention.ops.common import _PACK_SEQ_TRITON_KERNEL

from .. import PagedCache, options, prefill, select_slots
from ..cuda.sparse import SCORE_BYTES
from . import warm_up
from .caches import CacheView, PageSizes
from .sparse import SparseBuilder, SparseMetadata


class IndexerBackend(PageSizes, AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUPYMLA_INDEXER"

    @staticmethod
    def get_builder_cls() -> type:
        return SparseBuilder


class IndexKeys(DeepseekV32IndexerCache):
    _view: CacheView

    def get_attn_backend(self) -> type:
        return IndexerBackend

    @property
    def kv_cache(self) -> torch.Tensor:
        return self._rows

    @kv_cache.setter
    def kv_cache(self, rows: torch.Tensor) -> None:
        """The old view goes with the old tensor, whose memory it would keep."""
        self._rows, self._view = rows, CacheView(self.head_dim - 4, "fp8_index")  # a row ends with its float32 scale

    def cache(self) -> PagedCache:
        return self._view(self._rows)


class SparseAttention(DeepseekV32Attention):
    def _use_sparse_mha(self, attn_metadata: SparseMetadata) -> bool:
        """If so, vLLM need not absorb the queries."""
        return attn_metadata.short_prompts is not None

    @property
    def _selects(self) -> bool:
        return self.indexer is not None and not self.skip_topk

    @eager_break_during_capture
    def _sparse_indexer_and_attn(
        self,
        positions: torch.Tensor,
        q_c: torch.Tensor,
        q_nope: torch.Tensor,
        unrotated_q_rope: torch.Tensor,
        index_q: torch.Tensor,
        index_k: None,
        index_weights: torch.Tensor,
        latent: torch.Tensor,
        rope: torch.Tensor,
        q_latent: torch.Tensor,
        q_rope: torch.Tensor,
        output: torch.Tensor,
    ) -> None:
        """vLLM's `forward` calls this once it has written both caches."""
        self._attend(q_nope, q_latent, q_rope, index_q, index_weights, output)

    def _attend(
        self,
        q_nope: torch.Tensor,
        q_latent: torch.Tensor | None,
        q_rope: torch.Tensor,
        index_q: torch.Tensor,
        index_weights: torch.Tensor,
        output: torch.Tensor,
    ) -> None:
        step, _, rows, _ = get_attention_context(self.layer_name)
        if step is None:  # vLLM is profiling memory
            self._claim_memory(len(output))
            output.zero_()
            return
        tokens, prompts = step.num_actual_tokens, step.short_prompts
        sparse = slice(prompts.first_token if prompts else tokens)
        if self._selects:
            self._select(step, index_q, index_weights)
        if sparse.stop:
            if prompts or q_latent is None:
                q_latent = torch.bmm(q_nope[sparse].transpose(0, 1), self.W_UK_T).transpose(0, 1)
            out, _ = self.impl.forward_mqa((q_latent[sparse], q_rope[sparse]), rows, step, self)
            self._v_up_proj(out, output[sparse])
        if prompts:
            dense, table = slice(sparse.stop, tokens), step.block_table[prompts.first_sequence :]
            prefill(
                *(q_nope[dense], q_rope[dense], self.W_UK_T, self.W_UV, self.impl.cache(rows)),
                *(table, prompts.seq_lens, prompts.cu_q_lens),
                scale=self.scale,
                budget=len(self.topk_indices_buffer),  # a step's most tokens, so that `_claim_memory` covers it
                out=output[dense].unflatten(1, (self.num_heads, self.v_head_dim)),
            )

    def _select(self, step: SparseMetadata, q: torch.Tensor, weights: torch.Tensor) -> None:
        keys = self.indexer.k_cache
        if get_attention_context(keys.prefix)[0].block_table.data_ptr() != step.block_table.data_ptr():
            raise NotImplementedError("CUPYMLA needs the indexer's keys in the same KV cache group as the rows")
        tokens, batch = step.num_actual_tokens, len(step.seq_lens)
        if step.short_prompts and not self._is_draft:  # later draft steps may reuse what a prompt's last token selects
            tokens, batch = step.short_prompts.first_token, step.short_prompts.first_sequence
        if tokens:
            self.topk_indices_buffer[:tokens] = select_slots(
                *(q[:tokens], weights[:tokens], keys.cache(), step.block_table[:batch], step.seq_lens[:batch]),
                self.indexer.topk_tokens,
                cu_q_lens=step.query_start_loc[: batch + 1],
            )

    @property
    def _is_draft(self) -> bool:
        layers = self._vllm_config.model_config.hf_text_config.num_hidden_layers
        return bool(extract_layer_index(self.layer_name) >= layers)

    def _claim_memory(self, tokens: int) -> None:
        """Allocates and frees the most that a step takes, so that vLLM leaves room for it."""
        selecting = SCORE_BYTES + self.topk_indices_buffer[:tokens].nbytes
        of_prompts = self.qk_nope_head_dim + 3 * self.v_head_dim  # keys, values, and the output in float32
        attending = tokens * self.num_heads * (self.kv_lora_rank + of_prompts) * self.W_UV.itemsize
        self.W_UV.new_empty(max(selecting, attending), dtype=torch.uint8)


class PortableSparseAttention(SparseAttention):
    """With the steps before attention in plain layers: vLLM fuses them in Triton, whose fp8 needs sm_89."""

    def forward(self, positions: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
        x = hidden_states
        if self.sequence_parallel_moe or len(x) < len(positions):
            x = sp_all_gather(x)[: len(positions)]
        q_c, latent, rope = self.fused_qkv_a_proj(x)[0].split(
            [self.q_lora_rank, self.kv_lora_rank, self.qk_rope_head_dim], -1
        )
        q_c, latent = self.q_a_layernorm(q_c), self.kv_a_layernorm(latent)
        q = self.q_b_proj(q_c)[0].view(len(x), self.num_heads, self.qk_head_dim)
        q_nope, q_rope = q.split([self.qk_nope_head_dim, self.qk_rope_head_dim], -1)
        q_rope, rope = self.rotary_emb(positions, q_rope, rope[:, None])
        _, _, rows, slots = get_attention_context(self.layer_name)
        if slots is not None:
            self.impl.do_kv_cache_update(latent, rope, rows, slots, self.kv_cache_dtype, self._k_scale)
        index_q, index_weights = self._index(positions, x, q_c) if self._selects else (None, None)
        output = x.new_empty(len(x), self.num_heads * self.v_head_dim)
        self._attend_eagerly(q_nope, None, q_rope, index_q, index_weights, output)
        return self.o_proj(output)[0]

    _attend_eagerly = eager_break_during_capture(SparseAttention._attend)

    def _index(self, positions: torch.Tensor, x: torch.Tensor, q_c: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Writes the indexer's keys, and returns its queries and their weights."""
        indexer, rotated = self.indexer, self.qk_rope_head_dim
        k, weights = indexer.wk_weights_proj(x)[0].split([indexer.head_dim, indexer.n_head], -1)
        q, k = indexer.wq_b(q_c)[0].view(len(x), indexer.n_head, indexer.head_dim), indexer.k_norm(k)
        q[..., :rotated], k[:, None, :rotated] = self.indexer_rope_emb(
            positions, q[..., :rotated], k[:, None, :rotated]
        )
        _, keys, rows, slots = get_attention_context(indexer.k_cache.prefix)
        if slots is not None and rows.numel():
            keys.cache().write(k[: len(slots)], None, slots)
        return q, weights.float()  # vLLM also scales them, which changes no selection


def adopt(layer: Any, dtype: torch.dtype) -> None:
    if isinstance(layer, SparseAttention):  # its weights have been loaded again
        return
    if type(layer) is not DeepseekV32Attention:
        raise NotImplementedError(f"CUPYMLA does not support the sparse attention layer {type(layer).__name__}")
    fused = current_platform.has_device_capability(89) and not options.portable
    layer.__class__ = SparseAttention if fused else PortableSparseAttention
    warm_up.sparse(layer.impl, dtype)
    if layer.indexer is not None:
        warm_up.indexer(layer.indexer, dtype, torch.float8_e4m3fn if fused else dtype)
        keys = layer.indexer.k_cache
        rows, keys.__class__ = vars(keys).pop("kv_cache"), IndexKeys
        keys.kv_cache = rows
        # vLLM would compile this fp8 kernel of its own indexer as it starts, which fails below sm_89.
        if registry := JitWarmupRegistry._active.get():
            registry._registrations.pop(_PACK_SEQ_TRITON_KERNEL, None)
