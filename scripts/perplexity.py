"""A model's perplexity with every token decoded one at a time: unpatched, patched in each cache format, and with its
attention's weights in fp8.

On a GPU it also names the kernels of cupymla that one more step launches. It fails if the cache of the model's own
dtype is more than 0.5% from the unpatched model.
"""

from __future__ import annotations

import argparse
import functools
import math
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import transformers

import cupymla.hf
from cupymla.models.quantisation import BLOCK, quantised
from cupymla.runtime.toolkit import default_device
from cupymla.specs.formats import WITH_ROPE

TEXT = topics["compound"]
"""The chapter "Compound statements" of Python's manual. The conversion calibrates on another."""
TOLERANCE = 0.005
FP8_WEIGHTS = "fp8 weights"
KERNELS = {path.stem for path in (Path(__file__).parents[1] / "kernels_cu").glob("*/*.cu")}


class Result(NamedTuple):
    perplexity: float
    dtype: str
    kernels: list[str]


@torch.inference_mode()
def decode(model: transformers.PreTrainedModel, tokens: torch.Tensor) -> tuple[float, list[str]]:
    """The perplexity of each of `tokens [sequences, length + 1]` but the first, and the kernels of a step."""
    cache, losses = transformers.DynamicCache(config=model.config), []
    for given, wanted in zip(tokens.T[:-1], tokens.T[1:], strict=True):
        logits = model(given[:, None], past_key_values=cache, use_cache=True).logits[:, 0]
        losses.append(torch.nn.functional.cross_entropy(logits.float(), wanted))
    launched = set()
    if tokens.is_cuda:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
            model(tokens[:, -1:], past_key_values=cache, use_cache=True)
            torch.cuda.synchronize()
        launched = {event.name for event in profile.events()}
    return math.exp(torch.stack(losses).double().mean()), sorted(launched & KERNELS)


def to_fp8(model: transformers.PreTrainedModel) -> None:
    """Quantises every matrix of attention in blocks, as DeepSeek's checkpoints have them."""
    from transformers.integrations.finegrained_fp8 import FP8Linear

    for name, plain in list(model.named_modules()):
        if ".self_attn." in name and type(plain) is torch.nn.Linear:
            values, scales = quantised(plain.weight.detach().float().cpu().numpy(), name)
            module = FP8Linear(plain.in_features, plain.out_features, (BLOCK, BLOCK))
            module.weight.data = torch.from_numpy(values.view("uint8")).view(torch.float8_e4m3fn)
            module.weight_scale_inv.data, module.bias = torch.from_numpy(scales.values), plain.bias
            model.set_submodule(name, module.to(model.device))


def measure(arguments: argparse.Namespace, source: str, format: str | None) -> Result:
    """A `format` of None leaves the model unpatched. It may also be FP8_WEIGHTS."""
    transformers.logging.disable_progress_bar()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it makes a new plan for every length
    tokens = transformers.AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) <= (count := arguments.sequences * arguments.length):
        raise ValueError(f"expected fewer than the text's {len(tokens):,} tokens, got {count:,}")
    tokens = tokens[: count + 1].unfold(0, arguments.length + 1, arguments.length)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto").to(arguments.device)
    if format == FP8_WEIGHTS:
        to_fp8(model)
    if format:
        cupymla.hf.patch(model, format=None if format == FP8_WEIGHTS else format)
    perplexity, kernels = decode(model, tokens.to(model.device))
    return Result(perplexity, str(model.dtype).removeprefix("torch."), kernels)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", metavar="PATH_OR_ID", required=True)
    parser.add_argument("--original", metavar="PATH_OR_ID", help="the model that it was converted from, to compare")
    parser.add_argument("--formats", nargs="+", choices=WITH_ROPE, default=list(WITH_ROPE))
    parser.add_argument("--fp8-weights", action="store_true", help="also try those, on a cache of the model's dtype")
    parser.add_argument("--sequences", type=int, default=8, help="decoded as one batch (default: %(default)s)")
    parser.add_argument("--length", type=int, default=512, help="of each (default: %(default)s)")
    parser.add_argument("--device", default=default_device())
    parser.add_argument("--jobs", type=int, default=1, help="processes at once (default: %(default)s)")
    arguments = parser.parse_args()

    runs = {"unpatched": (arguments.model, None)} | {each: (arguments.model, each) for each in arguments.formats}
    if arguments.fp8_weights:
        runs[FP8_WEIGHTS] = arguments.model, FP8_WEIGHTS
    if arguments.original:
        runs["original"] = arguments.original, None
    print(f"{arguments.sequences} sequences of {arguments.length:,} tokens on {arguments.device}")
    results = {}
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        measured = pool.map(functools.partial(measure, arguments), *zip(*runs.values(), strict=True))
        for name, result in zip(runs, measured, strict=True):
            results[name] = result
            change = result.perplexity / results["unpatched"].perplexity - 1
            print(f"{name:<14}{result.perplexity:9.4f}{change:+9.3%}  {', '.join(result.kernels)}", flush=True)
    plain = results["unpatched"]
    own = results.get(plain.dtype, plain)
    return 0 if abs(own.perplexity / plain.perplexity - 1) <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
