"""Dense attention. vLLM sorts a batch into decodes and prompts, and cuts the prompts' cached tokens into chunks."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, max_decode_query_len

from .. import decode, merge_states
from ..cuda.decode_launch import most_pieces
from . import dense_layer, prompts, warm_up
from .caches import PagedImpl
from .launches import call

_INVARIANT_ROWS = 2**18
"""Of the workspace of one batch-invariant call, which holds a copy of the output for each piece."""


@dataclass
class Decodes(MLACommonDecodeMetadata):
    """Views of vLLM's own buffers, which it refills before it replays a graph."""

    cu_q_lens: torch.Tensor


def _shards_context(config: VllmConfig) -> bool:
    return bool(config.parallel_config.decode_context_parallel_size > 1)


class DenseBuilder(MLACommonMetadataBuilder):
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = 256
    """Up to so many new tokens, the absorbed form is the faster. Under context parallelism vLLM lowers it to 1."""

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any) -> None:
        if envs.VLLM_BATCH_INVARIANT:  # how a prompt is chunked depends on the batch, so it must not choose the kernel
            self.reorder_batch_threshold = vllm_config.scheduler_config.max_num_batched_tokens
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if self.non_causal_multi_token_decode:
            raise NotImplementedError("CUPYMLA does not support a draft model whose attention is not causal")
        self.supports_draft_decode_metadata_update = self.dcp_world_size == 1  # no draft step advances local lengths
        for name in layer_names:
            warm_up.dense(self.compilation_config.static_forward_context[name].impl, self.model_config.dtype, device)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> AttentionCGSupport:
        if _shards_context(vllm_config):
            return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
        return AttentionCGSupport.UNIFORM_BATCH

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> int | None:
        return None if _shards_context(vllm_config) else max_decode_query_len(vllm_config)

    def _build_decode(self, **given: Any) -> Decodes:
        names = "block_table_tensor", "seq_lens_device", "dcp_tot_seq_lens_device", "query_start_loc_device"
        return Decodes(*(given[name] for name in names))

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """There is no plan to renew."""


def _as_sequences(step: Decodes, first: int, end: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A block table and lengths in which each of these tokens is a sequence that ends with it. Padding is empty."""
    tokens = torch.arange(first, end, dtype=step.cu_q_lens.dtype, device=step.cu_q_lens.device)
    ends = step.cu_q_lens[1:]
    sequences = torch.searchsorted(ends[:-1], tokens, right=True)
    later = ends[sequences] - 1 - tokens
    return step.block_table[sequences], torch.where(later < 0, 0, step.seq_lens[sequences] - later).clamp_(min=0)


class DenseImpl(PagedImpl, MLACommonImpl):
    can_return_lse_for_decode = True
    supports_dcp = True
    outer_module: torch.nn.Module | None = None

    def __init__(self, **settings: Any) -> None:
        used = "num_heads head_size scale num_kv_heads kv_cache_dtype q_lora_rank kv_lora_rank kv_b_proj"
        used += " qk_nope_head_dim qk_rope_head_dim qk_head_dim v_head_dim"
        shape = {name: settings.pop(name) for name in used.split()}
        unused = dict.fromkeys(("alibi_slopes", "sliding_window", "logits_soft_cap", "kv_sharing_target_layer_name"))
        MLACommonImpl.__init__(self, **shape, **unused, attn_type=settings["attn_type"])
        self._set_up(settings)
        self._batch_invariant = envs.VLLM_BATCH_INVARIANT
        self.decode = functools.partial(
            call, decode, scale=self.scale, batch_invariant=self._batch_invariant, fp8_queries=self.format == "fp8"
        )
        chosen = get_current_vllm_config().attention_config
        # Under context parallelism a prompt's cached tokens have to be gathered from the other ranks.
        self._leaves_prompts = self.dcp_world_size > 1 or chosen.mla_prefill_backend is not None
        self._leaves_prompts |= chosen.use_prefill_query_quantization

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        dense_layer.adopt(self.outer_module, self._config)

    def reserve_workspace(self) -> None:
        if self._batch_invariant:
            self.layer.W_UV.new_empty(_INVARIANT_ROWS * self.kv_lora_rank)

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        q_latent, q_rope = q if isinstance(q, tuple) else q.split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        cache, step = self.cache(kv_c_and_k_pe_cache), attn_metadata.decode
        if not self._batch_invariant:
            return self.decode(q_latent, q_rope, cache, step.block_table, step.seq_lens, cu_q_lens=step.cu_q_lens)
        # decode splits a sequence by its length, which for a prompt's token would depend on where its chunk ends.
        out, heads = q_latent.new_empty(q_latent.shape), q_latent.shape[1]
        count = max(_INVARIANT_ROWS // (heads * most_pieces(heads)), 1)
        for first in range(0, len(out), count):
            span = slice(first, min(first + count, len(out)))
            self.decode(q_latent[span], q_rope[span], cache, *_as_sequences(step, first, span.stop), out=out[span])
        return out, None

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: Any,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
    ) -> None:
        if self._leaves_prompts or output_scale is not None:
            arguments = q, kv_c_normed, k_pe, kv_c_and_k_pe_cache, attn_metadata, k_scale, output, output_scale
            MLACommonImpl.forward_mha(self, *arguments)
            return
        step, out = attn_metadata.prefill, output.view(-1, self.num_heads, self.v_head_dim)
        cache, totals = self.cache(kv_c_and_k_pe_cache), step.query_start_loc
        _, lse = prompts.attend(self, q, kv_c_normed, k_pe.flatten(1), totals, totals, causal=True, out=out)
        for chunk in step.chunked_context.chunks if step.chunked_context else ():
            table, span = step.block_table[chunk.request_slice], chunk.token_slice
            rows = prompts.gather(self, q, chunk.num_context_tokens, cache, table, chunk.cu_seq_lens, chunk.starts)
            part = prompts.attend(self, q[span], *rows, chunk.query_start_loc, chunk.cu_seq_lens, causal=False)
            so_far = out[span], lse[span]
            call(merge_states, *so_far, *part, out=so_far[0], lse_out=so_far[1])


@torch.nn.modules.module.register_module_module_registration_hook
def _note_outer_module(module: torch.nn.Module, name: str, member: torch.nn.Module | None) -> None:
    """torch calls this whenever a module is given another. vLLM's layer does not know which one holds it."""
    if isinstance(impl := getattr(member, "impl", None), DenseImpl):
        impl.outer_module = impl.outer_module or module
