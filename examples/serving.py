"""A serving loop: continuous batching, chunked prompts, a forked system prompt, speculation and pre-emption.

    python examples/serving.py [--device cpu|cuda]

The model is a small one with random weights, so its tokens mean nothing. The loop is the same for a real one.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

import cupymla

VOCABULARY, HIDDEN, LAYERS = 32, 128, 2
PAGE_SIZE = 16
BATCH = 4
"""Requests that run at once."""
CHUNK = 80
"""Prompt tokens in one step, so that a long prompt does not hold up the requests that are generating."""
DRAFTS = 3
SYSTEM = "system prompt"


@dataclass(eq=False)
class Request:
    """Also its own id in the block manager."""

    prompt: list[int]
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    output: list[int] = field(default_factory=list)


class Server:
    """The cache of a request that is generating holds all of its tokens but the last, which starts the next step."""

    def __init__(self, model: Model, system_prompt: list[int], num_pages: int) -> None:
        self.model, self.system_prompt = model, system_prompt
        self.caches = [layer.new_cache(num_pages, PAGE_SIZE) for layer in model.layers]
        self.manager = cupymla.BlockManager(*self.caches)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.counts: Counter[str] = Counter()
        model(system_prompt, self.caches, self.manager.advance({SYSTEM: len(system_prompt)}))

    def submit(self, request: Request) -> None:
        self.waiting.append(request)

    def run(self) -> None:
        while self.waiting or self.running:
            self.step()

    def close(self) -> None:
        self.manager.free(SYSTEM)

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
        if drafts:
            self.verify(drafts, logits[: len(drafts) * (1 + DRAFTS)])
        self.counts.update({"steps": 1, "prompt chunks": len(chunks)})

    def tokens(self, request: Request) -> list[int]:
        return self.system_prompt + request.prompt + request.output

    def admit(self) -> None:
        """Start the next request, on the system prompt's pages, if there seems to be room for it."""
        if self.waiting and len(self.running) < BATCH:
            request = self.waiting[0]
            if not self.running or len(request.prompt + request.output) < self.manager.free_pages * PAGE_SIZE:
                self.manager.fork(SYSTEM, request)
                self.running.append(self.waiting.popleft())

    def preempt(self) -> None:
        """Take the pages of the youngest request. It keeps its output, whose rows will be computed again."""
        request = self.running.pop()
        self.manager.free(request)
        self.waiting.appendleft(request)
        self.counts["pre-emptions"] += 1

    def plan(self) -> tuple[dict[Request, list[int]], dict[Request, list[int]]]:
        """The new tokens of the requests that are generating, and of those that are still reading their prompts."""
        drafts, chunks, room = {}, {}, CHUNK
        for request in self.running:
            tokens = self.tokens(request)
            if not (unread := tokens[self.manager.length(request) : -1]):
                drafts[request] = [tokens[-1], *guess(tokens)]
            elif room:
                chunks[request] = unread[:room]
                room -= len(chunks[request])
        return drafts, chunks

    def verify(self, drafts: dict[Request, list[int]], logits: Any) -> None:
        """Keep the drafts that the model agrees with and the token after them, and roll the others back."""
        result = cupymla.accept(
            list(drafts.values()),
            logits,
            temperature=[request.temperature for request in drafts],
            seeds=[request.seed for request in drafts],
            offsets=[len(request.output) for request in drafts],
            verify_lens=[request.max_tokens - len(request.output) for request in drafts],
        )
        for request, correct, bonus in zip(drafts, result.num_correct.tolist(), result.bonus.tolist(), strict=True):
            request.output += [*drafts[request][1 : 1 + correct], bonus]
            self.counts.update({"drafts kept": correct, "drafts rolled back": DRAFTS - correct})
            if len(request.output) < request.max_tokens:
                self.manager.truncate(request, len(self.tokens(request)) - 1)
            else:
                self.manager.free(request)
                self.running.remove(request)


def guess(tokens: list[int]) -> list[int]:
    """Drafts without a second model: after each token, what followed it last time."""
    follower, drafts = dict(pairwise(tokens)), [tokens[-1]]
    for _ in range(DRAFTS):
        drafts.append(follower.get(drafts[-1], 0))
    return drafts[1:]


class Model:
    """Embeddings, attention layers and an output head. A real model also has an MLP after each layer."""

    def __init__(self, device: str | None = None) -> None:
        random = np.random.default_rng(0)
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(Path(folder), random)
            self.layers = [cupymla.MLALayer.from_pretrained(folder, index, device=device) for index in range(LAYERS)]
        self.xp: Any = np if self.layers[0].device == "cpu" else __import__("cupy")
        self.embeddings = self.xp.asarray(random.standard_normal((VOCABULARY, HIDDEN), np.float32))
        self.head = self.xp.asarray(random.standard_normal((HIDDEN, VOCABULARY), np.float32) / 4)

    def __call__(self, tokens: list[int], caches: list[cupymla.PagedCache], step: cupymla.Step) -> Any:
        """Cache a step's tokens, and return their logits."""
        x = self.embeddings[self.xp.asarray(tokens, dtype=np.int64)]
        for layer, cache in zip(self.layers, caches, strict=True):
            x = x + layer(normalised(x), cache, step)
        return normalised(x) @ self.head


def normalised(x: Any) -> Any:
    return x / (x * x).mean(axis=1, keepdims=True) ** 0.5


def write_checkpoint(folder: Path, random: np.random.Generator) -> None:
    heads, latent, nope, rope, value = 4, 64, 32, 16, 32
    shapes = {
        "q_proj": (heads * (nope + rope), HIDDEN),
        "kv_a_proj_with_mqa": (latent + rope, HIDDEN),
        "kv_b_proj": (heads * (nope + value), latent),
        "o_proj": (HIDDEN, heads * value),
    }
    tensors = {}
    for prefix in (f"model.layers.{index}.self_attn" for index in range(LAYERS)):
        tensors[f"{prefix}.kv_a_layernorm.weight"] = np.ones(latent, np.float32)
        for name, shape in shapes.items():
            tensors[f"{prefix}.{name}.weight"] = random.standard_normal(shape, np.float32) * 1.2 / shape[1] ** 0.5
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "deepseek_v3", "num_attention_heads": heads}))


def workload() -> tuple[list[int], list[Request]]:
    """A system prompt, and requests of which every other one samples."""
    random = np.random.default_rng(1)
    sizes = (40, 12), (5, 60), (170, 30), (33, 50), (90, 45), (1, 70), (120, 8), (20, 40), (64, 25)
    system_prompt, *prompts = (random.integers(VOCABULARY, size=length).tolist() for length, _ in sizes)
    return system_prompt, [
        Request(prompt, sizes[index][1], temperature=0.8 * (index % 2), seed=index)
        for index, prompt in enumerate(prompts, 1)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description="Serves a few requests from a cache that is too small for them all.")
    parser.add_argument("--device", help='"cpu" or "cuda" (default: the GPU if there is one)')
    parser.add_argument("--pages", type=int, default=22, help="of the cache (default: %(default)s)")
    arguments = parser.parse_args()
    system_prompt, requests = workload()
    server = Server(Model(arguments.device), system_prompt, arguments.pages)
    for request in requests:  # they arrive while others run
        server.submit(request)
        server.step()
    server.run()
    server.close()
    for index, request in enumerate(requests):
        print(f"request {index}: {len(request.prompt)} tokens, then", *request.output)
    print(", ".join(f"{count} {name}" for name, count in server.counts.items()))
    print(f"{server.manager.free_pages} of {arguments.pages} pages are free")


if __name__ == "__main__":
    main()
