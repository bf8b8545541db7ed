"""The functions of vLLM's sampler. They are Triton kernels, and need vLLM installed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..logits import Adjust, Logprobs
from ..prefill import Call
from .base import Calls


def packed(flags: torch.Tensor) -> torch.Tensor:
    """32 to a word."""
    bits = torch.nn.functional.pad(flags.long(), (0, -flags.shape[1] % 32)).unflatten(1, (-1, 32))
    return (bits << torch.arange(32, device=flags.device)).sum(2).int()


def _adjust(work: Adjust, logits: torch.Tensor) -> Call:
    """As in a step of vLLM: the mask in place, a copy in float32, the bias and the penalties.

    vLLM keeps the counts of each request's tokens from step to step, so making those is not timed.
    """
    from vllm.v1.worker.gpu import structured_outputs
    from vllm.v1.worker.gpu.sample import logit_bias, penalties

    logits, (rows, vocabulary) = logits.clone(), logits.shape
    totals = torch.arange(rows + 1, dtype=torch.int32, device=logits.device)
    owners, zeros, no_tokens = totals[:-1], totals.new_zeros(rows), totals.new_zeros(rows, 1)
    biases = torch.full_like(zeros, work.bias[0].shape[1]), *work.bias
    state = packed(work.counts(work.prompt) > 0), work.counts(work.output)
    mask = structured_outputs._apply_grammar_bitmask_kernel[lambda meta: (rows, -(-vocabulary // meta["BLOCK_SIZE"]))]

    def call() -> torch.Tensor:
        mask(logits, logits.stride(0), owners, totals, work.bitmask, work.bitmask.stride(0), vocabulary, MASK_STRIDE=1)
        out = logits.to(torch.float32, copy=True)
        logit_bias.apply_logit_bias(out, owners, zeros, zeros, no_tokens, *biases, zeros, zeros, zeros, no_tokens)
        penalties.apply_penalties(out, owners, zeros, zeros, work.repetition, work.frequency, work.presence, *state)
        return out

    return call


def _logprobs(work: Logprobs, logits: torch.Tensor) -> Callable[[], Any]:
    """vLLM's `compute_topk_scores` would also rank the chosen token, which we do not, so that kernel is left out."""
    from vllm.v1.worker.gpu.sample.logprob import compute_token_logprobs

    def call() -> Any:
        tokens = work.tokens[:, None]
        if work.top:
            tokens = torch.cat([tokens, logits.topk(work.top).indices], 1)
        values = compute_token_logprobs(logits, tokens)
        return values[:, 0], tokens[:, 1:], values[:, 1:]

    return call


CALLS: Calls = {Adjust: {"vLLM": _adjust}, Logprobs: {"vLLM": _logprobs}}
