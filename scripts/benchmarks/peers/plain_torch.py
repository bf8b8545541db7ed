"""torch's own kernels, cuDNN's and cuBLASLt's, and those that torch.compile makes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..decode import SCALE
from ..fp8_weights import Fp8, Gemm
from ..logits import Logprobs
from ..prefill import Attention, Call
from ..prolog import Prolog, Weights, in_torch
from ..selection import TopK
from ..sparse import PICKS
from .base import Calls, compiled, serves


def _cudnn_attention(work: Attention) -> Call:
    serves(len({*work.lengths}) == 1)
    dense = [each.unflatten(0, (len(work.lengths), -1)).transpose(1, 2) for each in (work.q, work.k, work.v)]

    def call() -> torch.Tensor:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(*dense, is_causal=True, scale=SCALE).transpose(1, 2)

    return call


def _compiled_prolog(work: Prolog, weights: Weights) -> Any:
    return work.theirs(weights, compiled(in_torch))


def _top_k(work: TopK, scores: torch.Tensor) -> Call:
    return lambda: scores.topk(PICKS, sorted=False).indices


def _logprobs(work: Logprobs, logits: torch.Tensor) -> Callable[[], Any]:
    def call() -> Any:
        logs = logits.log_softmax(-1, dtype=torch.float32)
        top_values, top_tokens = logs.topk(work.top)
        return logs.gather(1, work.tokens[:, None])[:, 0], top_tokens, top_values

    return call


def _scaled_mm(work: Gemm, weights: Fp8) -> Call:
    """torch hands these scales to cuBLASLt."""
    scales = work.scales_by_group.T, weights.scales.T
    return lambda: torch._scaled_mm(work.x.values, weights.values.T, *scales, out_dtype=torch.bfloat16)


CALLS: Calls = {
    Gemm: {"cuBLASLt": _scaled_mm},
    Attention: {"cuDNN": _cudnn_attention},
    Logprobs: {"torch": _logprobs},
    Prolog: {"torch.compile": _compiled_prolog, "torch": Prolog.theirs},
    TopK: {"torch": _top_k},
}
