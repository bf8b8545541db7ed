"""vLLM's module around dense attention, with our prolog.

A back end is only handed queries and keys that are already normalised and rotated. So once CUPYMLA has been chosen for
a layer, `adopt` gives the module that holds it a subclass. A module that it does not know keeps vLLM's prolog.
"""

# Annotations are not postponed here, since torch reads the operator's through its decorators.
from typing import Any

import torch
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.utils.torch_utils import LayerNameType, _encode_layer_name, _resolve_layer_name, direct_register_custom_op

from .prolog import Prolog

_OP, _VLLMS_OP = "cupymla_attention", "vllm::unified_mla_attention_with_output"


@eager_break_during_capture
@maybe_transfer_kv_layer
def _attention(
    q: torch.Tensor, kv: torch.Tensor, positions: torch.Tensor, output: torch.Tensor, layer_name: LayerNameType
) -> None:
    step, layer, rows, slots = get_attention_context(_resolve_layer_name(layer_name))
    impl, prolog = layer.impl, layer.impl.prolog
    given = q, kv, positions, impl.cache(rows), positions[:0] if slots is None else slots[: len(q)]
    if step is not None and step.num_decodes and not step.num_prefills and len(q) <= prolog.most_absorbed:
        queries = prolog.absorb(*given), q[..., layer.qk_nope_head_dim :]
        prolog.project_values(impl.forward_mqa(queries, rows, step, layer)[0], output)
        return
    # While vLLM profiles memory there is no cache, and it reads neither of these.
    latent, rope = prolog.write(*given) if rows.numel() else (kv, kv)
    layer.forward_impl(q, latent, rope[:, None], rows, step, output)


direct_register_custom_op(_OP, _attention, mutates_args=["q", "output"])


class DenseAttention(MultiHeadLatentAttentionWrapper):
    q_and_kv_weight: torch.Tensor | None

    def _project(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        row = self.kv_lora_rank + self.qk_rope_head_dim
        if self.q_lora_rank is not None:
            q_c, kv = self.fused_qkv_a_proj(x)[0].split([self.q_lora_rank, row], -1)
            return self.q_b_proj(self.q_a_layernorm(q_c))[0], kv
        if self.q_and_kv_weight is None:
            return self.q_proj(x)[0], self.kv_a_proj_with_mqa(x)[0]
        both = torch.nn.functional.linear(x, self.q_and_kv_weight)
        return both[:, :-row], both[:, -row:]

    def forward(
        self,
        positions: torch.Tensor,
        hidden_states: torch.Tensor,
        llama_4_scaling: torch.Tensor | None = None,
        skip_o_proj: bool = False,
    ) -> torch.Tensor:
        q, kv = self._project(hidden_states)
        q = q.view(-1, self.num_heads, self.qk_head_dim)
        q = q if llama_4_scaling is None else (q * llama_4_scaling).to(q.dtype)
        output = q.new_empty(q.shape[0], self.num_heads * self.v_head_dim)
        torch.ops.vllm.cupymla_attention(q, kv, positions, output, _encode_layer_name(self.mla_attn.layer_name))
        if self.g_proj is not None:
            output = output * torch.sigmoid(self.g_proj(hidden_states)[0])
        return output if skip_o_proj else self.o_proj(output)[0]


def _join(linears: tuple[Any, ...], config: VllmConfig) -> torch.Tensor | None:
    """One matrix for layers that read the same input, if they are plain. Their own weights become views of it."""
    offload = config.offload_config
    if config.lora_config or offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        return None
    if envs.VLLM_BATCH_INVARIANT:  # in which vLLM's layers use a GEMM of their own
        return None
    if any(type(each.quant_method) is not UnquantizedLinearMethod or each.bias is not None for each in linears):
        return None
    joined = torch.cat([each.weight.data for each in linears])
    for each, part in zip(linears, joined.split([len(each.weight) for each in linears]), strict=True):
        each.weight.data = part
    return joined


def adopt(module: Any, config: VllmConfig) -> None:
    if type(module) is not MultiHeadLatentAttentionWrapper:  # or it is ours already, and its weights were loaded again
        return
    layer, compilation = module.mla_attn, config.compilation_config
    prolog = Prolog(layer, module.kv_a_layernorm, module.rotary_emb)
    if not prolog.is_supported() or module.dcp_q_replicate or compilation.pass_config.fuse_attn_quant:
        return
    module.__class__, layer.impl.prolog = DenseAttention, prolog
    module.q_and_kv_weight = None if module.q_lora_rank else _join((module.q_proj, module.kv_a_proj_with_mqa), config)
    splitting = compilation.splitting_ops or []
    if _VLLMS_OP in splitting and f"vllm::{_OP}" not in splitting:  # piecewise CUDA graphs must leave ours out too
        splitting.append(f"vllm::{_OP}")
