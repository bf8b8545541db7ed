"""FlashInfer, which compiles each of its modules at first use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..decode import LATENT, ROPE, SCALE, Portable, Workload
from ..prefill import Call, Merge
from ..sampling import TEMPERATURE, Accept, Sample, Softmax
from .base import Calls


@functools.lru_cache(maxsize=1)
def _plan(work: Workload) -> Any:
    import flashinfer

    scratch = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(
        scratch, backend="fa2" if isinstance(work, Portable) else "fa3"
    )
    cu_pages = torch.tensor([0, *work.page_counts]).cumsum(0).int().cuda()
    geometry = work.heads, LATENT, ROPE, work.page_size
    wrapper.plan(
        work.cu_q_lens, cu_pages, work.pages.cuda(), work.seq_lens, *geometry, True, SCALE, *[work.q.dtype] * 2
    )
    return wrapper


def _decode(work: Workload, pool: torch.Tensor) -> Call:
    parts = *work.q.split([LATENT, ROPE], -1), *pool.split([LATENT, ROPE], -1)
    return functools.partial(_plan(work).run, *parts)


def _merge(work: Merge) -> Call:
    import flashinfer

    if work.sides[0][0].numel() > 8192:  # and the failure would be left for torch's next call to find
        raise ValueError("its launch fails, with a thread for every 8 elements of a token")
    return lambda: flashinfer.merge_state(*work.sides)[0]


def _softmax(work: Softmax, logits: torch.Tensor) -> Call:
    import flashinfer

    return lambda: flashinfer.sampling.softmax(logits, TEMPERATURE)


def _sample(work: Sample, logits: torch.Tensor) -> Call:
    from flashinfer import sampling

    if work.top_k:
        return lambda: sampling.top_k_top_p_sampling_from_logits(logits, work.top_k, work.top_p, seed=1, offset=0)
    return lambda: sampling.top_p_sampling_from_probs(
        sampling.softmax(logits, work.temperature), work.top_p, seed=1, offset=0
    )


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
    Merge: {"FlashInfer": _merge},
    Softmax: {"FlashInfer": _softmax},
    Sample: {"FlashInfer": _sample},
    Accept: {"FlashInfer": _accept},
}
