"""A serving loop: continuous batching, chunked prompts, a prefix cache, speculation, pre-emption and an API's sampling.

    python examples/serving.py [--model FOLDER] [--device cpu|cuda]

Without --model it serves a small model with random weights, which needs no transformers.
"""

from __future__ import annotations

import argparse
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from serving_models import Pretrained, Random

import cupymla

PAGE_SIZE = 16
BATCH = 4
"""Requests that run at once."""
CHUNK = 80
"""Prompt tokens in one step, so that a long prompt does not hold up the requests that are generating."""
DRAFTS = 3
"""At most."""


@dataclass(eq=False)
class Request:
    """Also its own id in the block manager."""

    prompt: list[int]
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    output: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    saved: cupymla.SequenceState | None = None
    """Its rows, while it is pre-empted."""

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.output


class Server:
    """The cache of a request that is generating holds all of its tokens but the last, which starts the next step."""

    def __init__(self, model: Pretrained | Random, num_pages: int) -> None:
        self.model, self.caches = model, model.new_caches(num_pages, PAGE_SIZE)
        self.manager = cupymla.BlockManager(*self.caches)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.counts: Counter[str] = Counter()

    def run(self) -> None:
        while self.waiting or self.running:
            self.step()

    def step(self) -> None:
        """One pass of the model, over chunks of prompts and over drafts alike."""
        self.admit()
        while True:
            drafts, chunks = self.plan()
            work = drafts | chunks
            try:
                step = self.manager.advance({request: len(tokens) for request, tokens in work.items()})
                break
            except cupymla.OutOfPages:  # nothing has changed
                if len(self.running) == 1:
                    raise
                self.preempt()
        logits = self.model([token for tokens in work.values() for token in tokens], self.caches, step)
        for request in chunks:
            self.manager.publish(request, request.prompt)
        if drafts:
            self.verify(drafts, logits)
        self.counts.update({"steps": 1, "prompt chunks": len(chunks)})

    def admit(self) -> None:
        """Start the next request if there is room for it: on its saved rows, or on the longest cached prefix."""
        if not self.waiting or len(self.running) == BATCH:
            return
        request = self.waiting[0]
        if self.running and self.manager.free_pages * PAGE_SIZE < (request.saved.length if request.saved else CHUNK):
            return
        self.running.append(self.waiting.popleft())
        if request.saved:
            self.manager.restore(request, request.saved)
            request.saved = None
        else:
            self.counts["tokens reused"] += self.manager.match(request, request.prompt)

    def preempt(self) -> None:
        """Move the youngest request's rows to the host."""
        request = self.running.pop()
        request.saved = self.manager.export(request)
        self.manager.free(request)
        self.waiting.appendleft(request)
        self.counts["pre-emptions"] += 1

    def plan(self) -> tuple[dict[Request, list[int]], dict[Request, list[int]]]:
        """The new tokens of the requests that are generating, and of those that are still reading their prompts."""
        drafts, chunks, room = {}, {}, CHUNK
        for request in self.running:
            if not (unread := request.tokens[self.manager.length(request) : -1]):
                drafts[request] = with_drafts(request.tokens)
            elif room:
                chunks[request] = unread[:room]
                room -= len(chunks[request])
        return drafts, chunks

    def verify(self, drafts: dict[Request, list[int]], logits: Any) -> None:
        """Keep the drafts that the model agrees with and the token after them, and roll the others back."""

        def each(name: str) -> list[Any]:
            return [getattr(request, name) for request in drafts]

        candidates, rows, first = padded(list(drafts.values())), [], 0
        for tokens in drafts.values():  # the logits of padding may be any row
            rows += [first + min(index, len(tokens) - 1) for index in range(len(candidates[0]))]
            first += len(tokens)
        logits = logits[rows].reshape(len(drafts), len(candidates[0]), -1)
        adjusted = cupymla.adjust_logits(
            logits,
            prompt_tokens=padded(each("prompt")),
            output_tokens=[output + row[1:] for output, row in zip(padded(each("output")), candidates, strict=True)],
            bias=(
                padded([[*bias] for bias in each("logit_bias")]),
                padded([[*bias.values()] for bias in each("logit_bias")]),
            ),
            **{name: each(name) for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")},
        )
        result = cupymla.accept(
            candidates,
            adjusted,
            temperature=each("temperature"),
            top_p=each("top_p"),
            seeds=each("seed"),
            offsets=[len(request.output) for request in drafts],
            verify_lens=[request.max_tokens - len(request.output) for request in drafts],
        )
        outcomes = zip(candidates, result.num_correct.tolist(), result.bonus.tolist(), strict=True)
        emitted = [[*row[1 : 1 + correct], bonus] for row, correct, bonus in outcomes]
        reported = cupymla.logprobs(logits, padded(emitted, len(candidates[0]))).chosen.tolist()
        for (request, tried), tokens, logprobs in zip(drafts.items(), emitted, reported, strict=True):
            self.counts.update({"drafts kept": len(tokens) - 1, "drafts rolled back": len(tried) - len(tokens)})
            self.extend(request, tokens, logprobs)

    def extend(self, request: Request, tokens: list[int], logprobs: list[float]) -> None:
        count = tokens.index(self.model.end) + 1 if self.model.end in tokens else len(tokens)
        request.output += tokens[:count]
        request.logprobs += logprobs[:count]
        self.manager.truncate(request, len(request.tokens) - 1)
        if len(request.output) == request.max_tokens or request.output[-1] == self.model.end:
            self.manager.publish(request, request.tokens)  # for the conversation's next turn
            self.manager.free(request)
            self.running.remove(request)


def padded(rows: list[list[Any]], width: int = 1) -> list[list[Any]]:
    width = max(width, *map(len, rows))
    return [row + [-1] * (width - len(row)) for row in rows]


def with_drafts(tokens: list[int]) -> list[int]:
    """The last token, and drafts without a second model: after each token, what followed it last time, if any."""
    follower, candidates = dict(pairwise(tokens)), tokens[-1:]
    while len(candidates) <= DRAFTS and candidates[-1] in follower:
        candidates.append(follower[candidates[-1]])
    return candidates


def workload(model: Pretrained | Random) -> list[Request]:
    """Questions after one system prompt."""
    system = "You are a helpful assistant in a library. You answer each question in one sentence."
    asked: dict[str, dict[str, Any]] = {
        "What is the capital of France?": {},
        "Say hello three times, and then say goodbye three times.": {"frequency_penalty": 0.5},
        "What is gravity?": {"temperature": 0.8, "top_p": 0.9, "seed": 1},
        "Who wrote Hamlet, and what is the play about?": {"repetition_penalty": 1.2},
        "Name a colour.": {"temperature": 0.8},
        "Why is the sky blue?": {"temperature": 0.5, "seed": 2, "presence_penalty": 0.5, "logit_bias": {5: -100}},
    }
    return [Request(model.encode(system, question), 40, **settings) for question, settings in asked.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description="Serves a few requests from a cache that is too small for them all.")
    parser.add_argument(
        "--model", metavar="PATH_OR_ID", help="a chat model that hf.patch takes (default: a random one)"
    )
    parser.add_argument("--device", help='"cpu" or "cuda" (default: the GPU if there is one)')
    parser.add_argument("--pages", type=int, default=18, help="of the cache (default: %(default)s)")
    arguments = parser.parse_args()
    model = Pretrained(arguments.model, arguments.device) if arguments.model else Random(arguments.device)
    server, requests = Server(model, arguments.pages), workload(model)
    for request in requests:  # they arrive while others run
        server.waiting.append(request)
        server.step()
    server.run()
    for index, request in enumerate(requests):
        print(f"request {index}, log-probability {sum(request.logprobs):.1f}: {model.decode(request.output)}")
    print(", ".join(f"{count} {name}" for name, count in server.counts.items()))
    print(f"{server.manager.free_pages} of {arguments.pages} pages are free")


if __name__ == "__main__":
    main()
