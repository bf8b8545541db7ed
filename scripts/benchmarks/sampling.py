"""The cases of softmax, sample and accept: unless a case says otherwise, on float32 logits of DeepSeek-V3's size."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pydoc_data.topics import topics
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
    *(f"{each},{VOCABULARY},bfloat16" for each in ("1,0,0.9", "64,50,0.9", "256,0,0.9", "64,0,1")),
)
"""Rows, top-k, top-p, and the vocabulary and dtype if they are others."""
PORTABLE_CASES = "1,50,0.9", "1,0,0.9", "1,0,1", "16,0,0.9", "256,0,0.9"
TRAINED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINED_CASES = (
    *(f"{each},49152,float32" for each in ("1,0,0.9", "64,50,0.9", "64,0,0.9", "256,0,0.95")),
    "64,0,0.9,49152,bfloat16",
)
ACCEPT_CASES = "1", "64"
"""Requests."""


def _logits(*shape: int, vocabulary: int = VOCABULARY, dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
    first = 3 * torch.randn(*shape, vocabulary, device="cuda", dtype=dtype)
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
        rows, top_k, top_p, *given = case.split(",")
        vocabulary, dtype = *given, *(str(VOCABULARY), "float32")[len(given) :]
        self.copies = self.logits(int(rows), int(vocabulary), getattr(torch, dtype))
        self.top_k, self.top_p, self.seeds = int(top_k), float(top_p), torch.arange(int(rows), device="cuda")
        self.bytes, self.flop = self.copies[0].nbytes, 0

    def logits(self, rows: int, vocabulary: int, dtype: torch.dtype) -> list[torch.Tensor]:
        return _logits(rows, vocabulary=vocabulary, dtype=dtype)

    def ours(self, logits: torch.Tensor) -> Call:
        top_k, top_p = self.top_k or None, self.top_p if self.top_p < 1 else None
        return lambda: cupymla.sample(logits, top_k=top_k, top_p=top_p, seeds=self.seeds)

    def check(self, name: str, tokens: torch.Tensor) -> None:
        kept = self.copies[0]
        if self.top_k:  # with those that tie with the last
            kept = kept.masked_fill(kept < kept.topk(self.top_k).values[:, -1:], -torch.inf)
        likelier = kept > self.copies[0].gather(1, tokens.long()[:, None])
        if not (kept.float().softmax(-1) * likelier).sum(-1).max() < self.top_p + 1e-4:
            raise ArithmeticError(f"{name} drew a token that the filters drop")


@functools.cache
def _trained_logits() -> torch.Tensor:
    """For each of the first 2,048 tokens of a part of Python's manual."""
    import transformers  # late, since it is slow to import

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(TRAINED_MODEL, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(TRAINED_MODEL)(topics["types"][:16000]).input_ids[:2048]
    with torch.no_grad():
        logits: torch.Tensor = model.cuda()(torch.tensor([tokens], device="cuda")).logits[0]
    return logits


class TrainedSample(Sample):
    """Such rows have most of their probability in a few tokens, and the likelier tokens have the lower numbers."""

    def logits(self, rows: int, vocabulary: int, dtype: torch.dtype) -> list[torch.Tensor]:
        known = _trained_logits()[:, :vocabulary].to(dtype)
        return [known[torch.randint(len(known), (rows,))] for _ in range(timing.copies(rows * known[0].nbytes))]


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
