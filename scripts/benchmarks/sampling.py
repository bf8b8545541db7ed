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
SAMPLE_CASES = tuple(f"{rows},{top_k},0.9" for top_k in (50, 0) for rows in SOFTMAX_CASES)
"""Rows, top-k, top-p."""
ACCEPT_CASES = "1", "64"
"""Requests."""


def _logits(*shape: int) -> list[torch.Tensor]:
    first = 3 * torch.randn(*shape, VOCABULARY, device="cuda")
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
    """With top-k the temperature is 1, since FlashInfer's call takes none."""

    def __init__(self, case: str) -> None:
        rows, top_k, top_p = case.split(",")
        self.copies, self.top_k, self.top_p = _logits(int(rows)), int(top_k), float(top_p)
        self.temperature, self.seeds = 1.0 if self.top_k else TEMPERATURE, torch.arange(int(rows), device="cuda")
        self.bytes, self.flop = self.copies[0].nbytes, 0

    def ours(self, logits: torch.Tensor) -> Call:
        settings = {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p, "seeds": self.seeds}
        return lambda: cupymla.sample(logits, **settings)  # type: ignore[arg-type]

    def check(self, name: str, tokens: torch.Tensor) -> None:
        kept = self.copies[0].topk(self.top_k or VOCABULARY).values
        likelier = kept > self.copies[0].gather(1, tokens.long()[:, None])
        if not ((kept / self.temperature).softmax(-1) * likelier).sum(-1).max() < self.top_p + 1e-4:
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
