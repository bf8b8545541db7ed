"""A ragged batch at DeepSeek's geometry, through the block manager and decode."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import BlockManager, PagedCache, arrays, checks, decode, toolkit
from ..cache import pool_of
from ..cuda import decode as cuda_decode
from ..cuda import loader

LATENT, ROPE, PAGE_SIZE, SCALE = 512, 64, 64, 0.135234
CHECKED = 4
"""Sequences whose results are compared."""
TOLERANCE = {"float32": 1e-3, "float16": 5e-3, "bfloat16": 5e-2}
_KERNELS = {
    cuda_decode.HOPPER: "Hopper tensor cores (wgmma, TMA)",
    cuda_decode.PORTABLE: "portable tensor cores (mma.sync)",
    cuda_decode.FLOAT32: "plain float32 arithmetic",
}


def _formula(q: np.ndarray, rows: np.ndarray) -> np.ndarray:
    scores = q.astype(np.float64) @ rows.T.astype(np.float64) * SCALE
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.asarray(weights @ rows[:, :LATENT] / weights.sum(axis=1, keepdims=True))


def _seconds(call: Callable[[], object], wait: Callable[[], None], repeats: int) -> float:
    times = []
    for _ in range(5):
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        wait()
        times.append((time.perf_counter() - start) / repeats)
    return statistics.median(times)


def main(device_name: str | None, format: str, heads: int) -> int:
    device, heads = arrays.parse_device(device_name), checks.count(heads, "--heads", 1)
    if device == arrays.HOST:
        reason = toolkit.why_no_gpu()
        print(f"device   CPU{f', since {reason}' if reason else ''}")
        return _run(device, format, heads, batch=8, typical_length=512)
    print(f"device   {toolkit.device_name(device)} (sm_{toolkit.capability(device)})")
    with toolkit.cupy.cuda.Device(device):
        return _run(device, format, heads, batch=64, typical_length=4096)


def _run(device: int, format: str, heads: int, batch: int, typical_length: int) -> int:
    on_host, random = device == arrays.HOST, np.random.default_rng(0)
    put: Any = np.asarray if on_host else toolkit.cupy.asarray
    get: Any = np.asarray if on_host else toolkit.cupy.asnumpy
    lengths = np.ceil(random.lognormal(np.log(typical_length), 0.6, batch)).astype(int).tolist()
    pages = sum(length // PAGE_SIZE + 1 for length in lengths)
    cache = PagedCache(pages, PAGE_SIZE, format=format, device=arrays.place_name(device))
    manager, dtype = BlockManager(cache), arrays.DTYPES[cache.dtype]

    # The prompts arrive one at a time, then every sequence takes a step.
    stock = put(random.standard_normal((2 * max(*lengths, batch), LATENT + ROPE), np.float32).astype(dtype))
    for new_tokens in (*({index: length - 1} for index, length in enumerate(lengths)), dict.fromkeys(range(batch), 1)):
        step = manager.advance(new_tokens)
        rows = stock[random.integers(len(stock) // 2) :][: len(step.slots)]
        cache.write(rows[:, :LATENT], rows[:, LATENT:], step.slots)
    queries = random.standard_normal((batch, heads, LATENT + ROPE), np.float32).astype(dtype)
    q = put(queries)
    q_latent, q_rope = q[..., :LATENT], q[..., LATENT:]

    def attend() -> Any:
        return decode(q_latent, q_rope, cache, step.block_table, step.seq_lens, scale=SCALE)[0]

    print(f"batch    {batch} sequences of {min(lengths):,} to {max(lengths):,} tokens, {heads} heads")
    print(f"cache    {format}, {LATENT}+{ROPE}, {pages:,} pages of {PAGE_SIZE}", flush=True)
    if on_host:
        print("kernel   the NumPy reference")
    else:
        name = cuda_decode.choose(loader.target_of(device), pool_of(cache), cache.dtype)
        print(f"kernel   {name}.cu: {_KERNELS[name]}", flush=True)

    out, errors = get(attend()).astype(np.float64), []
    for index in range(CHECKED):
        stored = cache.gather(step.host.block_table[index : index + 1], [0, lengths[index]], [0], dtype="float32")
        errors.append(np.abs(out[index] - _formula(queries[index], np.hstack([get(part) for part in stored]))).max())
    error, tolerance = float(np.max(errors)), TOLERANCE[cache.dtype]
    print(f"error    {error:.1e} at most, against the float64 reference formula ({cache.dtype} allows {tolerance:.0e})")

    wait = (lambda: None) if on_host else toolkit.cupy.cuda.get_current_stream().synchronize
    seconds = _seconds(attend, wait, 1 if on_host else 20)
    row_bytes = sum(part.shape[2] * arrays.ITEM_BYTES[part.dtype] for part in pool_of(cache).parts)
    read, flop = sum(lengths) * row_bytes, 2 * sum(lengths) * heads * (2 * LATENT + ROPE)
    rates = f"{read / seconds / 1e9:,.1f} GB/s, {flop / seconds / 1e12:,.2f} TFLOP/s"
    print(f"rate     {seconds * 1e6:,.0f} us a step: {rates}")
    return 0 if error <= tolerance else 1
