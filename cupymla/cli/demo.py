"""A whole attention layer on a ragged batch: its prompts, then steps of decoding."""

from __future__ import annotations

import dataclasses
import os
import statistics
import sys
import time
from typing import Any

import numpy as np

from .. import BlockManager, MLALayer, runtime
from ..cuda import decode as cuda_decode
from ..cuda.jit import loader
from ..kvcache.cache import pool_of
from ..models.synthetic import random_layer
from ..runtime import DTYPES, toolkit
from ..specs import checks
from ..specs.formats import FLOATS

PAGE_SIZE, STEPS, CHECKED_PROMPT = 64, 8, 80
TOLERANCE = {"float32": 1e-3, "float16": 5e-3, "bfloat16": 5e-2}
_BYTES_A_HEAD = 8 * (192 * 1536 + 256 * 512 + 128 * 7168)
"""At the least, while a wide random layer and its copy in float32 are made."""
_KERNELS = {
    cuda_decode.HOPPER: "Hopper tensor cores (wgmma, TMA)",
    cuda_decode.PORTABLE: "portable tensor cores (mma.sync)",
    cuda_decode.FLOAT32: "plain float32 arithmetic",
}


def main(device_name: str | None, format: str | None, heads: int | None, model: str | None, index: int) -> int:
    device = runtime.parse_device(device_name)
    if model is not None and heads is not None:
        raise ValueError("--heads: expected none beside --model, which has its own")
    heads = (16 if device == runtime.HOST else 128) if heads is None else checks.count(heads, "--heads", 1)
    if sys.platform != "win32":  # which refuses memory that it lacks, where others kill the process without a word
        most = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _BYTES_A_HEAD
        if heads > most:
            raise ValueError(f"--heads: expected at most {most:,}, which would fill the host's memory, got {heads:,}")

    def load(place: str, dtype: str | None) -> MLALayer:
        if model is None:
            return random_layer(heads, dtype or "bfloat16", place)
        return MLALayer.from_pretrained(model, index, dtype=dtype, device=place)

    layer, exact = load(runtime.place_name(device), format if format in FLOATS else None), load("cpu", "float32")
    if device == runtime.HOST:
        reason = toolkit.why_no_gpu()
        print(f"device   CPU{f', since {reason}' if reason else ''}")
    else:
        print(f"device   {toolkit.device_name(device)} (sm_{toolkit.capability(device)})")
    print(f"layer    {'random weights' if model is None else f'{index} of {model}'}: {repr(layer)[10:-1]}")
    if device == runtime.HOST:
        return _run(device, layer, exact, format, batch=4, typical_length=192)
    with toolkit.cupy.cuda.Device(device):
        return _run(device, layer, exact, format, batch=64, typical_length=2048)


def _run(device: int, layer: MLALayer, exact: MLALayer, format: str | None, batch: int, typical_length: int) -> int:
    on_host, random = device == runtime.HOST, np.random.default_rng(0)
    put: Any = np.asarray if on_host else toolkit.cupy.asarray
    get: Any = np.asarray if on_host else toolkit.cupy.asnumpy
    wait = (lambda: None) if on_host else toolkit.cupy.cuda.get_current_stream().synchronize
    lengths = [CHECKED_PROMPT, *np.ceil(random.lognormal(np.log(typical_length), 0.5, batch - 1)).astype(int).tolist()]
    cache = layer.new_cache(sum((length + STEPS) // PAGE_SIZE + 1 for length in lengths), PAGE_SIZE, format)
    print(f"batch    {batch} prompts of {min(lengths):,} to {max(lengths):,} tokens, then {STEPS} steps")
    print(f"cache    {cache.format}, {cache.num_pages:,} pages of {PAGE_SIZE}")
    if on_host:
        print("kernel   the NumPy reference", flush=True)
    else:
        name = cuda_decode.choose(loader.target_of(device), pool_of(cache), layer.dtype).name
        print(f"kernel   {_KERNELS[name]}", flush=True)

    stock = random.standard_normal((max(*lengths, batch) + batch + STEPS, layer.hidden_size), np.float32)
    stock = put(stock.astype(DTYPES[layer.dtype]))
    manager, seconds, first_sequence = BlockManager(cache), [], []
    prompts = [{index: length} for index, length in enumerate(lengths)]
    for turn, new_tokens in enumerate([*prompts, *[dict.fromkeys(range(batch), 1)] * STEPS]):
        x = stock[turn : turn + sum(new_tokens.values())]
        wait()
        start = time.perf_counter()
        step = manager.advance(new_tokens)
        out = layer(x, cache, step)
        wait()
        seconds.append(time.perf_counter() - start)
        if count := new_tokens.get(0):
            rows = cache.read(step.slots[:count], dtype="float32")
            first_sequence.append([get(each[:count]).astype(np.float32) for each in (x, out, *rows)])

    error, tolerance = (
        _error(exact, format, first_sequence),
        TOLERANCE[layer.dtype if format in (None, *FLOATS) else "bfloat16"],
    )
    print(f"error    {error:.1e} of the output or the rows, against NumPy in float32 (at most {tolerance:.0e})")
    prompt_rate = statistics.median(length / each for length, each in zip(lengths, seconds, strict=False))
    pace = statistics.median(seconds[batch:])
    print(
        f"rate     prompts {prompt_rate:,.0f} tokens/s; steps {batch / pace:,.0f} tokens/s, {pace * 1e6:,.0f} us each"
    )
    return 0 if error <= tolerance else 1


def _error(exact: MLALayer, format: str | None, turns: list[list[np.ndarray]]) -> float:
    """The worst root-mean-square error of one sequence's turns, each an input, its output, and the two parts cached.

    Two right layers round some values to different 8-bit neighbours, and a sharp softmax magnifies that. So the rows
    are checked by themselves, and the output against attention over those very rows.
    """
    length = sum(len(x) for x, *_ in turns)
    own, given = exact.new_cache(1, length, format), exact.new_cache(1, length)
    own_manager, given_manager, errors = BlockManager(own), BlockManager(given), []
    for x, out, *rows in turns:
        step = own_manager.advance({0: len(x)})
        exact(x, own, step)
        errors.append(_relative(np.hstack(rows), np.hstack(own.read(step.slots, dtype="float32"))))

        step = given_manager.advance({0: len(x)})
        given.write(rows[0], rows[1], step.slots)
        given.index_keys = own.index_keys
        errors.append(_relative(out, exact(x, given, dataclasses.replace(step, slots=np.full(len(x), -1)))))
    return float(np.max(errors))


def _relative(got: np.ndarray, want: np.ndarray) -> float:
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))
