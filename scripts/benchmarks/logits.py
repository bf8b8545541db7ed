"""The cases of adjust_logits and logprobs, over DeepSeek-V3's vocabulary."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import cupymla

from . import timing
from .prefill import Call
from .sampling import VOCABULARY

ADJUST_CASES = "64,2048,512,float32", "64,2048,512,bfloat16"
"""Rows, the most tokens in a prompt and in an output, and the logits' dtype."""
LOGPROBS_CASES = "64,20,float32", "64,20,bfloat16", "64,0,float32"
"""Rows, top, and the logits' dtype."""
BIASES = 16


def _copies(rows: str, dtype: str, vocabulary: int, device: str) -> list[torch.Tensor]:
    def made() -> torch.Tensor:
        return (3 * torch.randn(int(rows), vocabulary, device=device)).to(getattr(torch, dtype))

    first = made()
    return [first, *(made() for _ in range(timing.copies(first.nbytes) - 1 if first.is_cuda else 0))]


def _assert_close(name: str, got: torch.Tensor, want: torch.Tensor) -> None:
    if got.shape != want.shape or not torch.allclose(got.double(), want, rtol=1e-5, atol=1e-5):
        raise ArithmeticError(f"{name} does not follow the formula")


class Adjust:
    """Every request has all three penalties, a bias, and a mask that allows half of the tokens."""

    def __init__(self, case: str, vocabulary: int = VOCABULARY, device: str = "cuda") -> None:
        rows, *lengths, dtype = case.split(",")
        self.copies, count = _copies(rows, dtype, vocabulary, device), int(rows)
        uniform = functools.partial(torch.rand, count, device=device)

        def history(length: int) -> torch.Tensor:
            """Small ids are the common ones, and at least half of a row is not padding."""
            padding = torch.arange(length, device=device) >= length * (1 + uniform(1)) / 2
            return (vocabulary ** uniform(length) - 1).int().masked_fill(padding, -1)

        self.prompt, self.output = (history(int(each)) for each in lengths)
        self.repetition, self.presence, self.frequency = 1 + uniform(), uniform(), uniform() / 4
        self.bias = uniform(vocabulary).topk(BIASES).indices.int(), 10 * uniform(BIASES) - 5
        self.bitmask = torch.randint(-(2**31), 2**31, (count, -(-vocabulary // 32)), device=device).int()
        small = sum(each.nbytes for each in (self.prompt, self.output, self.bitmask, *self.bias))
        self.bytes, self.flop = self.copies[0].nbytes + 4 * count * vocabulary + small, 0

    def ours(self, logits: torch.Tensor) -> Call:
        return lambda: cupymla.adjust_logits(
            logits, prompt_tokens=self.prompt, output_tokens=self.output, repetition_penalty=self.repetition,
            presence_penalty=self.presence, frequency_penalty=self.frequency, bias=self.bias, bitmask=self.bitmask,
        )  # fmt: skip

    def counts(self, tokens: torch.Tensor) -> torch.Tensor:
        """int32 [rows, vocabulary]"""
        zeros = tokens.new_zeros(self.copies[0].shape)
        return zeros.scatter_add(1, tokens.long().clamp(min=0), (tokens >= 0).int())

    def check(self, name: str, out: torch.Tensor) -> None:
        want = self.copies[0].double().scatter_add(1, self.bias[0].long(), self.bias[1].double())
        counts, tokens = self.counts(self.output), torch.arange(want.shape[1], device=want.device)
        factor = torch.where(counts + self.counts(self.prompt) > 0, self.repetition[:, None], 1)
        want = torch.where(want > 0, want / factor, want * factor)
        want -= self.frequency[:, None].double() * counts + self.presence[:, None] * (counts > 0)
        _assert_close(name, out, want.masked_fill(self.bitmask[:, tokens // 32] >> tokens % 32 & 1 == 0, -torch.inf))


class Logprobs:
    def __init__(self, case: str, vocabulary: int = VOCABULARY, device: str = "cuda") -> None:
        rows, top, dtype = case.split(",")
        self.copies, self.top = _copies(rows, dtype, vocabulary, device), int(top)
        self.tokens = torch.randint(vocabulary, (int(rows),), device=device)
        self.bytes, self.flop = self.copies[0].nbytes, 0

    def ours(self, logits: torch.Tensor) -> Callable[[], Any]:
        return lambda: cupymla.logprobs(logits, self.tokens, top=self.top)

    def check(self, name: str, out: Sequence[torch.Tensor]) -> None:
        """Any of several equal logits may be listed, but none twice."""
        (chosen, top_tokens, top_values), logs = out, self.copies[0].double().log_softmax(-1)
        _assert_close(name, chosen, logs.gather(1, self.tokens[:, None])[:, 0])
        for values in (top_values, logs.gather(1, top_tokens)):
            _assert_close(name, values, logs.topk(self.top).values)
        if (top_tokens.sort().values.diff() == 0).any():
            raise ArithmeticError(f"{name} listed a token twice")
