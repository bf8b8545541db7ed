"""Checks the benchmark's DeepSeek-V4 peer with no GPU, which needs a process of its own.

python -m tests.vllm.v4_peer CASE...

vLLM's Triton kernels are interpreted. Its compiled ones are replaced by their formulas, on the layouts that they take.
"""

import sys
from types import SimpleNamespace

import torch

import cupymla
from tests.v4 import SMALL_FLASH
from tests.vllm import on_cpu


def _cache(memory):
    width, format = {584: (512, "fp8_v4"), 132: (128, "fp8_index")}[memory.shape[-1]]
    return cupymla.PagedCache.from_rows(memory, latent_dim=width, format=format)


def _read(memory, slots):
    return torch.from_dlpack(_cache(memory).read(slots, dtype="float32")[0])


def _tokens(values, scales):
    return values.float() * scales.repeat_interleave(128, -1)


def _weights(values, scales):
    return _tokens(values, scales.repeat_interleave(128, -2))


def _insert(q, rows, memory, slots, positions, cos_sin, heads, eps, page_size):
    def rotated(values):
        pairs = torch.complex(values[..., -64::2], values[..., -63::2])
        turned = pairs * torch.complex(*cos_sin[positions, None].chunk(2, -1))
        return torch.cat([values[..., :-64], torch.view_as_real(turned).flatten(-2)], -1).bfloat16()

    _cache(memory.unflatten(1, (page_size, -1))).write(rotated(rows[:, None].float())[:, 0], None, slots)
    return rotated(torch.nn.functional.rms_norm(q.float(), q.shape[-1:], eps=eps))


def _gather_keys(memory, codes, scales, table, totals):
    pages, cut = memory[table[0].long()].flatten(1), memory.shape[1] * 128
    codes.view(torch.uint8).copy_(pages[:, :cut].reshape(-1, 128)[: totals[1]])
    scales.copy_(pages[:, cut:].reshape(-1, 4)[: totals[1]])


def _scores(q, keys, weights):
    return (weights[..., None] * (q.float() @ keys.T).relu()).sum(-2)


def _paged_scores(q, memory, weights, lens, table, plan, most):
    slots = (table[..., None] * memory.shape[1] + torch.arange(memory.shape[1])).flatten(1)[:, :most]
    return torch.stack([_scores(q[0][row, 0], _read(memory, each), weights[row]) for row, each in enumerate(slots)])


class _TopK:
    def __call__(self, scores, lens, new_tokens, out, k, most):
        self.forward_prefill(scores, None, lens.flatten(), out, k)

    def forward_prefill(self, scores, starts, ends, out, k):
        for row, end in enumerate(ends.tolist()):
            out[row, : min(k, end)] = scores[row, :end].topk(min(k, end)).indices


def _attend(q, seen, scale, sinks):
    def one(heads, rows):
        return torch.cat([heads.float() @ rows.T * scale, sinks[:, None]], 1).softmax(1)[:, :-1] @ rows

    return torch.stack([*map(one, q, seen)]).bfloat16()


def _decode(q, k_cache, indices, topk_length, softmax_scale, attn_sink, **rest):
    sources = [(k_cache, indices, topk_length)]
    if "extra_k_cache" in rest:
        sources.append((rest["extra_k_cache"], rest["extra_indices_in_kvcache"], rest["extra_topk_length"]))
    assert all(slots.dtype == lens.dtype == torch.int32 for _, slots, lens in sources)
    seen = (torch.cat([_read(pool, slots[b, 0, : lens[b]]) for pool, slots, lens in sources]) for b in range(len(q)))
    return _attend(q[:, 0], seen, softmax_scale, attn_sink)[:, None], None


def _prefill(q, rows, indices, scale, attn_sink, topk_length):
    seen = (rows[each[0, :count], 0].float() for each, count in zip(indices, topk_length, strict=True))
    return _attend(q, seen, scale, attn_sink), None


def _replace_compiled_kernels(found):
    from vllm.platforms import current_platform

    current_platform.is_cpu = lambda: False  # else vLLM would leave its Triton kernels for those in C++
    mm = torch.mm
    torch.mm = lambda a, b, out_dtype: mm(a.to(out_dtype), b.to(out_dtype))
    torch.cuda.get_device_properties = lambda *_: SimpleNamespace(multi_processor_count=2)
    torch.ops._C.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert = _insert
    torch.ops._C_cache_ops.cp_gather_indexer_k_quant_cache = _gather_keys
    found.deep_gemm.get_tma_aligned_size = found.fp8.get_tma_aligned_size = lambda count, size: count + -count % 4
    found.deep_gemm = SimpleNamespace(
        fp8_gemm_nt=lambda x, w, out: out.copy_(_tokens(*x) @ _weights(*w).T),
        fp8_einsum=lambda form, x, w, out, recipe: out.copy_(torch.einsum(form, _tokens(*x), _weights(*w))),
        get_paged_mqa_logits_metadata=lambda *_: None,
        fp8_fp4_paged_mqa_logits=_paged_scores,
        fp8_fp4_mqa_logits=lambda q, keys, weights, *_: _scores(q[0], keys[0].float() * keys[1][:, None], weights),
    )
    found.top_k = SimpleNamespace(get_indexer_topk=lambda name: _TopK())
    found.flashmla = SimpleNamespace(
        FlashMLASchedMeta=object, flash_mla_with_kvcache=_decode, flash_mla_sparse_fwd=_prefill
    )


def main(cases):
    on_cpu.install()
    from benchmarks.peers import vllm_v4
    from benchmarks.v4_layer import V4Layer

    vllm_v4.import_deep_gemm = lambda file: None
    _replace_compiled_kernels(vllm_v4._vllm())
    torch.manual_seed(0)
    for case in cases:
        work = V4Layer(case, "cpu", **SMALL_FLASH)
        outcome = vllm_v4.CALLS[V4Layer]["vLLM's kernels (one stream)"](work, work.copies[0])()
        work.check("vLLM", outcome)


if __name__ == "__main__":
    main(sys.argv[1:])
