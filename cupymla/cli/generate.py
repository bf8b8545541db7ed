"""A patched transformers model answers a prompt. Importing this imports torch and transformers."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from .. import MLALayer, hf, runtime
from ..models.checkpoint import Checkpoint
from ..models.config import Config
from ..models.modules import is_attention
from ..runtime import toolkit


class _Streamer(transformers.TextStreamer):
    """Prints the answer as it comes, and notes when the prompt and each new token came."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)  # type: ignore[no-untyped-call]


def main(source: str, prompt: str, device_name: str | None, format: str | None, max_new_tokens: int) -> int:
    """The answer goes to standard output, and all else to standard error."""
    device, source = runtime.parse_device(device_name), os.path.expanduser(source)
    if device != runtime.HOST and not torch.cuda.is_available():
        raise ValueError(f"torch {torch.__version__} cannot use the GPU: install one that can, or pass --device cpu")
    settings = Checkpoint(source).config()
    config = Config(settings)  # refuses other models before their weights are fetched
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    tokens = _encode(tokenizer, prompt, source)
    if len(tokens) + max_new_tokens > (context := config.values.get("max_position_embeddings", sys.maxsize)):
        raise ValueError(
            f"the prompt's {len(tokens):,} tokens and --max-new-tokens {max_new_tokens:,} "
            f"exceed the model's context of {context:,}"
        )

    place = "the CPU, in NumPy" if device == runtime.HOST else toolkit.device_name(device)
    print(f"Loading {source}, to run on {place}", file=sys.stderr)
    model = _load(source, settings.get("architectures") or (), format)
    hf.patch(model.to(runtime.place_name(device)), format=format)
    inputs, streamer = torch.tensor([tokens], device=model.device), _Streamer(tokenizer)
    settings = {"max_new_tokens": max_new_tokens, "num_beams": 1, "streamer": streamer}
    if device != runtime.HOST and not config.family.compresses:  # whose state has no static cache
        print("Compiling the decoding step, so the second token takes a while", file=sys.stderr)
        settings["cache_implementation"] = "static"
        _batch_experts_after_prompt(model)
    model.generate(inputs, attention_mask=torch.ones_like(inputs), **settings)
    print(_summary(len(tokens), streamer.times), file=sys.stderr)
    return 0


def _batch_experts_after_prompt(model: Any) -> None:
    """Left to choose, newer transformers may compile experts that ask the host, which a CUDA graph cannot hold.

    `batched_mm` never does, but it copies an expert's weights for each token, so the prompt must not use it.
    """

    def switch(*_: object) -> None:
        hook.remove()
        chosen = model.get_experts_implementation()
        if "auto" in chosen.values():
            model.set_experts_implementation({key: "batched_mm" if v == "auto" else v for key, v in chosen.items()})

    hook = model.register_forward_hook(switch)


def _encode(tokenizer: Any, prompt: str, source: str) -> list[int]:
    """As a user's turn for a model that chats, and otherwise as text to continue."""
    if not tokenizer.encode(prompt, add_special_tokens=False, verbose=False):  # transformers makes up an empty one
        raise ValueError(f"{source} has no tokenizer that can encode the prompt")
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    return list(tokenizer.encode(prompt, add_special_tokens=not tokenizer.chat_template, verbose=False))


def _load(source: str, architectures: Sequence[str], format: str | None) -> Any:
    """transformers only warns of weights that it makes up or leaves out. Here either is an error."""
    # Published configs name their class, though some have a model_type that the Auto classes lack, or none.
    known = [getattr(transformers, name) for name in architectures if hasattr(transformers, name)]
    model_class = next((each for each in known if each.can_generate()), transformers.AutoModelForCausalLM)
    model, report = model_class.from_pretrained(
        source, dtype="auto", trust_remote_code=False, output_loading_info=True, ignore_mismatched_sizes=True
    )
    for name in sorted(report["missing_keys"]):
        raise ValueError(f"{source} has no tensor {name}")
    for name, got, wanted in sorted(report["mismatched_keys"]):
        raise ValueError(f"{name}: expected shape {tuple(wanted)}, as config.json says, got {tuple(got)}")
    for name, module in model.named_modules():
        if is_attention(module) and any(key.startswith(f"{name}.") for key in report["unexpected_keys"]):
            layer = MLALayer.from_pretrained(source, module.layer_idx, device="cpu")  # refuses all but harmless ones
            if format == "fp8":  # transformers has dropped any calibrated scale, and `patch` looks for it here
                module.register_buffer("k_scale", torch.tensor(layer.new_cache(1, format=format).scale))
    return model


def _summary(prompt_tokens: int, times: Sequence[float]) -> str:
    """The first three tokens wait for the compilers and for a CUDA graph's capture, so the rate leaves them out."""
    start, *arrivals = times
    timed = arrivals[2:] if len(arrivals) > 3 else times
    return (
        f"Prompt of {prompt_tokens:,} tokens in {arrivals[0] - start:.2f} s; "
        f"answer of {len(arrivals):,} at {(len(timed) - 1) / (timed[-1] - timed[0]):,.1f} tokens/s"
    )
