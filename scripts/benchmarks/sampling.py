"""The cases of softmax, sample and accept: float32 logits over DeepSeek-V3's vocabulary."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import cupymla

from . import timing
from .decode import assert_near
from .prefill import Call

VOCABULARY, TEMPERATURE, DRAFTS = 129280, 0.7, 4
SOFTMAX_CASES = "1", "64", "256"
"""Rows."""
SAMPLE_CASES = (
    *(f"{rows},{top_k},0.9" for top_k in (50, 0) for rows in SOFTMAX_CASES),
    "512,0,0.95",
    "16,0,0.95,163840",
    "96,0,1,102400",
)
"""Rows, top-k, top-p, and the vocabulary if it is another."""
ACCEPT_CASES = "1", "64"
"""Requests."""


def _logits(*shape: int, vocabulary: int = VOCABULARY) -> list[torch.Tensor]:
    first = 3 * torch.randn(*shape, vocabulary, device="cuda")
    return [first, *(3 * torch.randn_like(first) for _ in range(timing.copies(first.nbytes) - 1))]


class Softmax:
    def __init__(self, case: str) -> None:
        self.copies = _logits(int(case))
        self.bytes, self.flop = 2 * self.copies[0].nbytes, 0

    def ours(self, logits: torch.Tensor) -> Call:
        return lambda: cupymla.softmax(logits, TEMPERATURE)

    def check(self, name: str, out: torch.Tensor) -> None:
        assert_near(name, out, (self.copies[0] / TEMPERATURE).softmax(-1), 1e-4)


class Sample:
    """The temperature is 1, since two of FlashInfer's three calls take none."""

    def __init__(self, case: str) -> None:
        rows, top_k, top_p, vocabulary = f"{case},{VOCABULARY}".split(",")[:4]
        self.copies, self.seeds = _logits(int(rows), vocabulary=int(vocabulary)), torch.arange(int(rows), device="cuda")
        self.top_k, self.top_p = int(top_k), float(top_p)
        self.bytes, self.flop = self.copies[0].nbytes, 0

    def ours(self, logits: torch.Tensor) -> Call:
        top_k, top_p = self.top_k or None, self.top_p if self.top_p < 1 else None
        return lambda: cupymla.sample(logits, top_k=top_k, top_p=top_p, seeds=self.seeds)

    def check(self, name: str, tokens: torch.Tensor) -> None:
        kept = self.copies[0].topk(self.top_k).values if self.top_k else self.copies[0]
        likelier = kept > self.copies[0].gather(1, tokens.long()[:, None])
        if not (kept.softmax(-1) * likelier).sum(-1).max() < self.top_p + 1e-4:
            raise ArithmeticError(f"{name} drew a token that the filters drop")


class Accept:
    """Chains of drafts from a distribution near the target's. Each copy has drafts of its own."""

    def __init__(self, case: str) -> None:
        self.copies, self.seeds = [], torch.arange(int(case), device="cuda")
        for logits in _logits(int(case), DRAFTS + 1):
            near = logits[:, :DRAFTS] + 0.5 * torch.randn_like(logits[:, :DRAFTS])
            draft_probs = (near / TEMPERATURE).softmax(-1)
            drafts = torch.multinomial(draft_probs.flatten(0, 1), 1).view(-1, DRAFTS)
            self.copies.append((logits, draft_probs, torch.nn.functional.pad(drafts, (1, 0))))
        # What must be read: the rows up to the first refusal, and that draft's.
        correct = torch.cat([self.ours(each)().num_correct for each in self.copies]).float()
        self.bytes, self.flop = int((correct + 1 + (correct < DRAFTS)).mean() * int(case)) * VOCABULARY * 4, 0

    def ours(self, data: tuple[torch.Tensor, ...]) -> Callable[[], Any]:
        logits, draft_probs, candidates = data
        return lambda: cupymla.accept(
            candidates, logits, draft_probs=draft_probs, temperature=TEMPERATURE, seeds=self.seeds
        )

    def check(self, name: str, out: Any) -> None:
        """A refused draft was likelier to the drafter than to the target, and the token that replaces it is not."""
        logits, draft_probs, candidates = self.copies[0]
        if isinstance(out, torch.Tensor):  # the emitted tokens, padded with -1
            correct = (out >= 0).sum(1) - 1
            out = correct, out.gather(1, correct[:, None])[:, 0]
        for request, (correct, bonus) in enumerate(zip(out[0].tolist(), out[1].tolist(), strict=True)):
            if correct < DRAFTS:
                excess = (logits[request, correct] / TEMPERATURE).softmax(-1) - draft_probs[request, correct]
                if not excess[candidates[request, correct + 1]] < 0 < excess[bonus]:
                    raise ArithmeticError(f"{name} broke the rule of acceptance")
