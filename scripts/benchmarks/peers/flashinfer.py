"""FlashInfer, which compiles each of its modules at first use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..decode import LATENT, ROPE, SCALE, Portable, Workload
from ..formats import Fp8
from ..prefill import Call, Merge
from ..sampling import TEMPERATURE, Accept, Sample, Softmax
from ..sparse import Sparse
from .base import Calls, serves


@functools.lru_cache(maxsize=2)
def _planned(work: Workload, q_dtype: torch.dtype, cache_dtype: torch.dtype) -> Any:
    from flashinfer import mla

    scratch = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    backend = "fa2" if isinstance(work, Portable) else "fa3"
    # Left to itself, it falls back quietly when its kernel for fp8 queries does not build.
    wrapper = mla.BatchMLAPagedAttentionWrapper(
        scratch, backend=backend, fp8q_backend="specialized" if q_dtype == torch.float8_e4m3fn else "auto"
    )
    cu_pages = torch.tensor([0, *work.page_counts]).cumsum(0).int().cuda()
    wrapper.plan(
        metadata=mla.MLAPlanMetadata.csr(work.cu_q_lens, cu_pages, work.pages.cuda(), work.seq_lens),
        num_heads=work.heads,
        head_dim_ckv=LATENT,
        head_dim_kpe=ROPE,
        page_size=work.page_size,
        causal=True,
        sm_scale=SCALE,
        q_data_type=q_dtype,
        kv_data_type=cache_dtype,
    )
    return wrapper


def _decode(work: Workload, pool: torch.Tensor) -> Call:
    try:
        wrapper = _planned(work, work.q.dtype, pool.dtype)
    except Exception as error:  # it refuses some lengths where a tile of query rows ends among one token's heads
        serves("causal tile boundary is unsupported" not in str(error))
        raise
    return functools.partial(wrapper.run, query=work.q, kv_cache=pool)


def _decode_fp8(work: Fp8, pool: torch.Tensor, q_dtype: torch.dtype = torch.bfloat16) -> Call:
    rows = pool.view(torch.float8_e4m3fn)
    run = _planned(work.paged, q_dtype, rows.dtype).run
    return functools.partial(run, query=work.paged.q.to(q_dtype), kv_cache=rows, ckv_scale=1.0, kpe_scale=1.0)


def _decode_fp8_on_8_heads(work: Fp8, pool: torch.Tensor) -> Call:
    serves(work.paged.heads == 8 and work.paged.queries <= 6 and work.paged.batch <= 128)
    return _decode_fp8(work, pool, torch.float8_e4m3fn)


def _sparse_on_8_heads(work: Sparse, slots: torch.Tensor) -> Call:
    serves(work.cache.format == "fp8_grouped" and work.q.shape[1] == 8 and len(work.q) <= 64)
    from flashinfer import mla

    q, picks, lens = (each.unflatten(0, (work.batch, -1)) for each in (work.q, slots, work.lens))
    scratch = work.pool.new_empty(mla.get_sparse_mla_sm90_workspace_size_bytes(*q.shape[:2]))
    arguments = q, work.pool, picks, lens[:, -1].contiguous(), scratch
    return lambda: mla.sparse_mla_decode_sm90(*arguments, sm_scale=SCALE, backend="specialized")


def _merge(work: Merge) -> Call:
    import flashinfer

    serves(work.sides[0][0].numel() <= 8192)  # its block has a thread for every 8 elements of a token
    return lambda: flashinfer.merge_state(*work.sides)[0]


def _softmax(work: Softmax, logits: torch.Tensor) -> Call:
    import flashinfer

    return lambda: flashinfer.sampling.softmax(logits, TEMPERATURE)


def _sample(work: Sample, logits: torch.Tensor) -> Call:
    from flashinfer import sampling

    if work.top_k:
        return lambda: sampling.top_k_top_p_sampling_from_logits(logits, work.top_k, work.top_p, seed=1, offset=0)
    if work.top_p < 1:
        return lambda: sampling.top_p_sampling_from_probs(sampling.softmax(logits), work.top_p, seed=1, offset=0)
    return lambda: sampling.sampling_from_logits(logits, seed=1, offset=0)


def _accept(work: Accept, data: tuple[torch.Tensor, ...]) -> Callable[[], Any]:
    from flashinfer import sampling

    logits, draft_probs, candidates = data
    drafts = candidates[:, 1:].int().contiguous()

    def call() -> Any:
        target = sampling.softmax(logits.flatten(0, 1), TEMPERATURE).view_as(logits)
        return sampling.chain_speculative_sampling(draft_probs, drafts, target, seed=1, offset=0)[0]

    return call


CALLS: Calls = {
    Workload: {"FlashInfer": _decode},
    Portable: {"FlashInfer fa2": _decode},
    Fp8: {"FlashInfer": _decode_fp8, "FlashInfer (8 heads)": _decode_fp8_on_8_heads},
    Sparse: {"FlashInfer": _sparse_on_8_heads},
    Merge: {"FlashInfer": _merge},
    Softmax: {"FlashInfer": _softmax},
    Sample: {"FlashInfer": _sample},
    Accept: {"FlashInfer": _accept},
}
