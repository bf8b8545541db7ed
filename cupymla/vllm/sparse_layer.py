"""vLLM's layer of DeepSeek-V3.2 and GLM-5, with our prolog and indexer.

That layer calls DeepGEMM directly, and no back end is asked. So once CUPYMLA has been chosen for a layer, `adopt` gives
it a subclass. vLLM's buffer of selections then holds slots, not positions. Layers that share a selection and draft
steps that reuse one work as before, since all layers have one block table.
"""

from __future__ import annotations

from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.model_executor.models.utils import extract_layer_index
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
from vllm.models.common.ops.sequence_parallel import sp_all_gather
from vllm.models.deepseek_v32.attention import DeepseekV32Attention
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.attention.ops.common import _PACK_SEQ_TRITON_KERNEL

from ..cuda.sparse import SCORE_BYTES
from ..ops.norm_rope import index_norm_rope
from ..ops.sparse import select_slots_into
from .caches import PageSizes
from .launches import Cache, call
from .prolog import Prolog, is_plain_rope
from .sparse import SparseBuilder, SparseMetadata


class IndexerBackend(PageSizes, AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUPYMLA_INDEXER"

    @staticmethod
    def get_builder_cls() -> type:
        return SparseBuilder

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class IndexKeys(DeepseekV32IndexerCache):
    def get_attn_backend(self) -> type:
        return IndexerBackend


def _slots(given: torch.Tensor | None, positions: torch.Tensor) -> torch.Tensor:
    return positions[:0] if given is None else given[: len(positions)]


class SparseAttention(DeepseekV32Attention):
    @property
    def _selects(self) -> bool:
        return self.indexer is not None and not self.skip_topk

    def _project_down(self, x: torch.Tensor, tokens: int) -> tuple[torch.Tensor, ...]:
        """The query's latent, the row, and if the layer selects, the indexer's key and weights."""
        widths = [self.q_lora_rank, self.kv_lora_rank + self.qk_rope_head_dim]
        parts = self.fused_qkv_a_proj(x)[0].split(widths, -1)
        if self._selects:
            parts += self.indexer.wk_weights_proj(x)[0].split([self.indexer.head_dim, self.indexer.n_head], -1)
        if self.sequence_parallel_moe or len(x) < tokens:  # each rank has projected its share of the tokens
            parts = sp_all_gather(torch.cat(parts, -1))[:tokens].split([each.shape[1] for each in parts], -1)
        return tuple(parts)

    def forward(self, positions: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
        tokens, prolog = len(positions), self.impl.prolog
        q_c, kv, *of_indexer = self._project_down(hidden_states, tokens)
        q_c = self.q_a_layernorm(q_c)
        q = self.q_b_proj(q_c)[0].view(tokens, self.num_heads, self.qk_head_dim)
        index_q = self.indexer.wq_b(q_c)[0].view(tokens, self.indexer.n_head, -1) if of_indexer else None
        _, _, rows, slots = get_attention_context(self.layer_name)
        q_latent = index_weights = None
        if rows.numel():  # there is no cache while vLLM profiles memory
            given = q, kv, positions, self.impl.cache(rows), _slots(slots, positions)
            if tokens <= prolog.most_absorbed:
                q_latent = prolog.absorb(*given)
            else:
                prolog.write(*given)
            if of_indexer:
                _, _, keys, slots = get_attention_context(self.indexer.k_cache.prefix)
                index_q, index_weights = self.index((index_q, *of_indexer), positions, keys, _slots(slots, positions))
        output = q.new_empty(tokens, self.num_heads * self.v_head_dim)
        self._attend(q, q_latent, index_q, index_weights, output, self.layer_name)
        return self.o_proj(output)[0]

    def index_keys(self, rows: torch.Tensor) -> Cache:
        return Cache(rows, self.indexer.head_dim, "fp8_index")

    def index(self, projected: tuple[Any, ...], positions: Any, rows: Any, slots: Any) -> tuple[torch.Tensor, ...]:
        """Of `projected` queries, keys and weights, writes the keys and returns the others.

        vLLM also multiplies the weights by a constant, which changes no selection.
        """
        norm, rope = self.indexer.k_norm, self.indexer_rope_emb
        arrays = *projected, norm.weight, norm.bias, rope.cos_sin_cache, positions, self.index_keys(rows), slots
        return call(index_norm_rope, *arrays, eps=norm.eps, interleaved=not rope.is_neox_style)

    @eager_break_during_capture
    @maybe_transfer_kv_layer
    def _attend(
        self,
        q: torch.Tensor,
        q_latent: torch.Tensor | None,
        index_q: torch.Tensor,
        index_weights: torch.Tensor,
        output: torch.Tensor,
        layer_name: str,
    ) -> None:
        step, _, rows, _ = get_attention_context(layer_name)
        if step is None:
            self._claim_memory(len(output))
            output.zero_()
            return
        tokens, prompts, nope = step.num_actual_tokens, step.short_prompts, self.qk_nope_head_dim
        sparse = slice(prompts.first_token if prompts else tokens)
        if self._selects:
            self._select(step, index_q, index_weights)
        if sparse.stop:
            if q_latent is None:
                queries = self._prepare_mqa_query(q[sparse], qrep_decode=False)
            else:
                queries = q_latent[sparse], q[sparse, :, nope:]
            self.impl.prolog.project_values(self.impl.forward_mqa(queries, rows, step, self)[0], output[sparse])
        if prompts:
            self.impl.attend_densely(q, rows, step, output)

    def _select(self, step: SparseMetadata, q: torch.Tensor, weights: torch.Tensor) -> None:
        of_keys, _, keys, _ = get_attention_context(self.indexer.k_cache.prefix)
        if of_keys.block_table.data_ptr() != step.block_table.data_ptr():
            raise NotImplementedError("CUPYMLA needs the indexer's keys in the same KV cache group as the rows")
        tokens, batch = step.num_actual_tokens, len(step.seq_lens)
        if step.short_prompts and not self._is_draft:  # later draft steps may reuse what a prompt's last token selects
            tokens, batch = step.short_prompts.first_token, step.short_prompts.first_sequence
        if tokens:
            call(
                *(select_slots_into, self.topk_indices_buffer[:tokens], q[:tokens], weights[:tokens]),
                *(self.index_keys(keys), step.block_table[:batch], step.seq_lens[:batch]),
                step.query_start_loc[: batch + 1],
            )

    @property
    def _is_draft(self) -> bool:
        layers = self._vllm_config.model_config.hf_text_config.num_hidden_layers
        return bool(extract_layer_index(self.layer_name) >= layers)

    def _claim_memory(self, tokens: int) -> None:
        """Allocates and frees the most that a step takes, so that vLLM leaves room for it."""
        index_queries = tokens * self.indexer.n_head * (self.indexer.head_dim + 4) if self.indexer else 0
        of_prompts = self.qk_nope_head_dim + self.v_head_dim
        attending = tokens * self.num_heads * (self.kv_lora_rank + of_prompts) * self.W_UV.itemsize
        self.W_UV.new_empty(index_queries + max(SCORE_BYTES, attending), dtype=torch.uint8)


def adopt(layer: Any) -> None:
    if isinstance(layer, SparseAttention):  # its weights have been loaded again
        return
    if type(layer) is not DeepseekV32Attention:
        raise NotImplementedError(f"CUPYMLA does not support the sparse attention layer {type(layer).__name__}")
    prolog, rope = Prolog(layer, layer.kv_a_layernorm, layer.rotary_emb), layer.qk_rope_head_dim
    if not (prolog.is_supported() and is_plain_rope(layer.indexer_rope_emb, rope)):
        raise NotImplementedError(
            f"CUPYMLA does not support a sparse model with a {type(layer.rotary_emb).__name__} on heads of "
            f"{layer.qk_nope_head_dim} + {rope}"
        )
    layer.__class__, layer.impl.prolog = SparseAttention, prolog
    if layer.indexer is not None:
        layer.indexer.k_cache.__class__ = IndexKeys
        # vLLM would compile this fp8 kernel of its own indexer as it starts, which fails below sm_89.
        if registry := JitWarmupRegistry._active.get():
            registry._registrations.pop(_PACK_SEQ_TRITON_KERNEL, None)
