"""Sparse attention's metadata, and its back end's part in a layer. `sparse_layer.py` runs the step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.utils.torch_utils import np_to_pinned_tensor
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadata,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

from .. import sparse_decode
from . import prompts, warm_up
from .caches import PagedImpl
from .launches import Cache, call


@dataclass
class ShortPrompts:
    """The end of a batch, where it holds only prompts so short that their tokens select every key that they see."""

    first_sequence: int
    first_token: int
    keys: int
    cu_q_lens: torch.Tensor
    cu_kv_lens: torch.Tensor
    zeros: torch.Tensor
    """For each sequence, the first key."""


@dataclass
class SparseMetadata(AttentionMetadata):
    """The tensors are views of vLLM's own buffers, which it refills before it replays a graph."""

    num_actual_tokens: int
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    query_start_loc: torch.Tensor
    short_prompts: ShortPrompts | None


class SparseBuilder(AttentionMetadataBuilder):
    """For the rows and for the indexer's keys."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)
        always_selects = envs.VLLM_BATCH_INVARIANT or vllm_config.attention_config.sparse_mla_force_mqa
        always_selects |= vllm_config.lora_config is not None  # kv_b_proj's adapters go by the step's tokens
        self._longest_dense = 0 if always_selects else vllm_config.model_config.hf_text_config.index_topk
        self._most_keys = vllm_config.scheduler_config.max_num_batched_tokens  # which vLLM has left memory for
        for layer in map(vllm_config.compilation_config.static_forward_context.get, layer_names):
            if isinstance(getattr(layer, "impl", None), SparseImpl):
                warm_up.sparse(layer)

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> int:
        return int(max_decode_query_len(vllm_config))

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> SparseMetadata:
        batch, short_prompts = common_attn_metadata, None
        table = batch.block_table_tensor
        if batch.max_query_len > self.reorder_batch_threshold:  # never a graph's step, so its shapes may vary
            table = table[:, : -(-batch.max_seq_len // self.kv_cache_spec.block_size)]  # its width sizes the scores
            short_prompts = self._short_prompts(batch)
        return SparseMetadata(batch.num_actual_tokens, table, batch.seq_lens, batch.query_start_loc, short_prompts)

    def _short_prompts(self, batch: CommonAttentionMetadata) -> ShortPrompts | None:
        first, count, first_token, _ = split_decodes_and_prefills(batch, self.reorder_batch_threshold)
        lengths = batch.seq_lens_cpu_upper_bound[first : first + count].numpy()
        totals = batch.query_start_loc_cpu[first : first + count + 1].numpy()
        keys = int(lengths.sum())  # for prompts, the upper bound is exact
        if not count or lengths.max() > self._longest_dense or keys > self._most_keys:
            return None
        of_queries, of_keys, zeros = np_to_pinned_tensor(
            np.array([totals - first_token, [0, *lengths.cumsum()], 0 * totals], np.int32)
        ).to(self.device, non_blocking=True)
        return ShortPrompts(first, first_token, keys, of_queries, of_keys, zeros[:count])

    def update_draft_decode_metadata(self, metadata: SparseMetadata) -> None:
        """There is no plan to renew."""


class SparseImpl(PagedImpl):
    is_sparse = True

    def __init__(self, **settings: Any) -> None:
        kept = "num_heads head_size scale num_kv_heads kv_cache_dtype kv_b_proj kv_lora_rank"
        for name in f"{kept} qk_nope_head_dim qk_rope_head_dim v_head_dim".split():
            setattr(self, name, settings.pop(name))
        for name in "q_lora_rank", "qk_head_dim", "indexer", "topk_indices_buffer", "index_group_builder":
            settings.pop(name, None)  # the layer has them too
        self._set_up(settings)
        self._batch_invariant = envs.VLLM_BATCH_INVARIANT

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """The first call that finds the layer whole, and it comes before vLLM asks the indexer for its back end."""
        from .sparse_layer import adopt

        adopt(self.layer)

    def forward_mqa(
        self, q: tuple[torch.Tensor, torch.Tensor], kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self.attend(*q, self.cache(kv_c_and_k_pe_cache), layer.topk_indices_buffer[: len(q[0])])

    def attend_densely(self, q: torch.Tensor, rows: torch.Tensor, step: SparseMetadata, output: torch.Tensor) -> None:
        """Of the step's short prompts. `q` and `output` are the whole step's."""
        short = step.short_prompts
        assert short
        span = slice(short.first_token, step.num_actual_tokens)
        table = step.block_table[short.first_sequence :][: len(short.zeros)]
        keys = prompts.gather(self, q, short.keys, self.cache(rows), table, short.cu_kv_lens, short.zeros)
        out = output[span].view(-1, self.num_heads, self.v_head_dim)
        prompts.attend(self, q[span], *keys, short.cu_q_lens, short.cu_kv_lens, causal=True, out=out)

    def attend(
        self, q_latent: torch.Tensor, q_rope: torch.Tensor, cache: Cache, slots: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The output replaces `q_latent`, which for a prompt can be a gigabyte."""
        options = {"scale": self.scale, "batch_invariant": self._batch_invariant}
        return call(sparse_decode, q_latent, q_rope, cache, slots, out=q_latent, **options)
