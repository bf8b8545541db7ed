"""Decoding with `model.generate`, patched against unpatched.

The models have the attention of DeepSeek-V2-Lite and of V3, but only four layers, dense MLPs of width 1,024 and a
vocabulary of 1,024, with random weights in bfloat16. So attention is a far larger share of them than of the real ones.
Their caches are filled with random rows, the same on both sides, and not by a prompt.
"""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from cupymla import hf
from cupymla.runtime.context import this_thread

LAYERS, SMALL, LATENT, ROPE = 4, 1024, 512, 64
GEOMETRIES: dict[str, tuple[str, dict[str, Any]]] = {
    "V2-Lite": ("deepseek_v2", {"hidden_size": 2048, "num_attention_heads": 16, "q_lora_rank": None}),
    "V3": ("deepseek_v3", {"hidden_size": 7168, "num_attention_heads": 128, "q_lora_rank": 1536}),
}
CONTEXTS, BATCHES = (1024, 32768), (1, 16)
ROUNDS, MOST_TOKENS, ROUND_SECONDS = 3, 64, 0.5
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Figures(NamedTuple):
    tokens_a_second: float
    peak_bytes: int
    """Weights and cache included."""
    first_output: torch.Tensor
    """Of the first attention module, to compare the two sides by."""


def _build(model_type: str, sizes: dict[str, Any]) -> Any:
    yarn = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096, "rope_theta": 1e4}
    config = transformers.AutoConfig.for_model(
        model_type, **sizes, num_key_value_heads=sizes["num_attention_heads"], num_hidden_layers=LAYERS,
        first_k_dense_replace=LAYERS, intermediate_size=SMALL, vocab_size=SMALL, max_position_embeddings=163840,
        rope_parameters=yarn, eos_token_id=None,
    )  # fmt: skip
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    for weight in model.eval().requires_grad_(False).parameters():
        if weight.ndim == 2:  # outputs of unit size, and so a softmax that is far from uniform
            weight.normal_(std=weight.shape[1] ** -0.5)
    return model


def _rows(batch: int, context: int) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    torch.manual_seed(0)
    for layer in range(LAYERS):
        latent, rope = (
            torch.randn(batch, 1, context, width, device="cuda", dtype=torch.bfloat16) for width in (LATENT, ROPE)
        )
        yield layer, latent, rope


def _empty_cache(model: Any, context: int, static: bool) -> Any:
    if static:
        return transformers.StaticCache(model.config, context + (ROUNDS + 1) * MOST_TOKENS)
    return transformers.DynamicCache(config=model.config)


def _plain_cache(model: Any, batch: int, context: int, static: bool = False) -> Any:
    cache = _empty_cache(model, context, static)
    for layer, latent, rope in _rows(batch, context):
        if model.config.model_type == "deepseek_v2":  # which keeps the two entries of a pair side by side
            rope = torch.stack(rope.chunk(2, -1), -1).flatten(-2)
        cache.update(latent, rope, layer)
    return cache


def _paged_cache(model: Any, batch: int, context: int, static: bool = False) -> Any:
    cache = _empty_cache(model, context, static)
    model(torch.zeros((batch, 1), dtype=torch.long, device="cuda"), past_key_values=cache)
    cache.reset()
    store = cache.layers[0].store
    (step,) = store.advance([context] * batch).values()
    for layer, latent, rope in _rows(batch, context):
        store.caches[layer].write(latent.flatten(0, 2), rope.flatten(0, 2), step.slots)
    store.commit(np.ones((batch, context), bool))
    return cache


def _decode(model: Any, fill: Any, batch: int, context: int) -> Figures:
    """The median of some calls of `generate`, each timed whole, which continue each other."""
    vars(this_thread).pop("workspace", None)  # so that it counts for the side that makes it, and only for that
    others = torch.cuda.memory_allocated() - sum(each.nbytes for each in model.parameters())
    cache, ids = fill(model, batch, context), torch.ones((batch, context + 1), dtype=torch.long, device="cuda")
    torch.cuda.reset_peak_memory_stats()

    def seconds_a_token(count: int) -> float:
        nonlocal ids
        torch.cuda.synchronize()
        start = time.perf_counter()
        ids = model.generate(ids, attention_mask=torch.ones_like(ids), past_key_values=cache, max_new_tokens=count)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    outputs = []
    with model.model.layers[0].self_attn.register_forward_hook(lambda _, __, result: outputs.append(result[0])):
        seconds_a_token(1)
    seconds_a_token(4)  # on a static cache this compiles, and captures the graph
    count = MOST_TOKENS  # a call's first step is never compiled, so on a static cache its share must always be the same
    if not cache.is_compileable:
        count = min(max(int(ROUND_SECONDS / seconds_a_token(2)), 2), count)
    seconds = statistics.median(seconds_a_token(count) for _ in range(ROUNDS))
    return Figures(batch / seconds, torch.cuda.max_memory_allocated() - others, outputs[0].float())


def _unpatched(model: Any, batch: int, context: int) -> Figures | None:
    """None if it does not fit. cuDNN's attention is left out, since it makes a new plan for every length."""
    with contextlib.suppress(torch.OutOfMemoryError), sdpa_kernel(_WITHOUT_CUDNN):
        return _decode(hf.unpatch(model), _plain_cache, batch, context)
    torch.cuda.empty_cache()
    return None


def _check(ours: Figures, theirs: Figures) -> None:
    error = float((ours.first_output - theirs.first_output).norm() / theirs.first_output.norm())
    if not error < 0.05:
        raise RuntimeError(f"the patched model's attention is off by {error:.3f} of the unpatched one's")


def _case(model: Any, batch: int, context: int) -> tuple[int, dict[str, float]]:
    """At the largest batch, up to that one, which the unpatched model fits."""
    while not (theirs := _unpatched(model, batch, context)):
        if not (batch := batch - 1):
            raise RuntimeError(f"the unpatched model does not fit {context} tokens on this GPU")
    ours = _decode(hf.patch(model), _paged_cache, batch, context)
    _check(ours, theirs)
    return batch, {
        "tokens/s": round(ours.tokens_a_second, 1),
        "unpatched tokens/s": round(theirs.tokens_a_second, 1),
        "speed-up": round(ours.tokens_a_second / theirs.tokens_a_second, 2),
        "peak GiB": round(ours.peak_bytes / 2**30, 2),
        "unpatched peak GiB": round(theirs.peak_bytes / 2**30, 2),
    }


@torch.no_grad()  # type: ignore[untyped-decorator]
def static_step(case: str) -> tuple[float, dict[str, float], int]:
    """For "geometry,batch,context": the µs of a compiled step, the unpatched model's, and the bytes that it reads."""
    name, *sizes = case.split(",")
    model, (batch, context) = _build(*GEOMETRIES[name]), map(int, sizes)
    torch._dynamo.reset()  # or another case's sizes would make these dynamic
    with sdpa_kernel(_WITHOUT_CUDNN):
        found = {"eager": _decode(model, _plain_cache, batch, context)}
    found["compiled"] = _decode(model, functools.partial(_plain_cache, static=True), batch, context)
    ours = _decode(hf.patch(model), functools.partial(_paged_cache, static=True), batch, context)
    _check(ours, found["eager"])
    times = {f"unpatched, {form}": round(1e6 * batch / each.tokens_a_second, 1) for form, each in found.items()}
    size = sum(each.nbytes for each in model.parameters()) + 2 * LAYERS * batch * context * (LATENT + ROPE)
    return round(1e6 * batch / ours.tokens_a_second, 1), times, size


@torch.no_grad()  # type: ignore[untyped-decorator]
def table() -> dict[str, dict[str, float]]:
    """A row for each "geometry,batch,context"."""
    rows = {}
    for name, (model_type, sizes) in GEOMETRIES.items():
        model = _build(model_type, sizes)
        for context in CONTEXTS:
            for wanted in BATCHES:
                batch, row = _case(model, wanted, context)
                rows[f"{name},{batch},{context}"] = row
    torch.cuda.empty_cache()
    return rows
