"""What a call costs the host: once compiled, and the first time."""

from __future__ import annotations

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import torch

import cupymla
from cupymla.models.synthetic import random_layer

from .decode import LATENT, SCALE, Workload


def _arguments(work: Workload, library: str) -> tuple[Any, ...]:
    convert = cupy.from_dlpack if library == "CuPy" else torch.as_tensor
    q, cache = convert(work.q), cupymla.PagedCache.from_rows(convert(work.copies[0]))
    return q[..., :LATENT], q[..., LATENT:], cache, convert(work.table), convert(work.seq_lens)


def _host_us(calls: Sequence[Callable[[], object]]) -> float:
    """The median over short bursts, so that the host never waits for room in the GPU's queue."""
    times = []
    for _ in range(50):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in calls:
            call()
        times.append((time.perf_counter() - start) / len(calls) * 1e6)
    return statistics.median(times)


def eager_call_us(library: str) -> float:
    arguments = _arguments(Workload("16,16,1,1024"), library)
    return _host_us([lambda: cupymla.decode(*arguments, scale=SCALE)] * 50)


def eager_layer_us() -> tuple[float, float]:
    """Decoding steps of 20 sequences; and of 1 to 40 sequences in turn."""
    layer, calls = random_layer(16, "bfloat16", "cuda"), []
    manager = cupymla.BlockManager(cache := layer.new_cache(200))
    manager.advance(dict.fromkeys(range(40), 200))
    for batch in range(1, 41):
        step = manager.advance(dict.fromkeys(range(batch), 1))
        # Copies, since a manager's own step holds only until its next.
        arrays = (each.copy() for each in (step.block_table, step.seq_lens, step.cu_q_lens, step.slots, step.positions))
        x = torch.randn(batch, layer.hidden_size, dtype=torch.bfloat16, device="cuda")
        calls.append(functools.partial(layer, x, cache, cupymla.Step(*arrays, tree_mask=None)))  # type: ignore[misc]
    return _host_us([calls[19]] * 40), _host_us(calls)


_FIRST_CALL = """
import time, cupy, ml_dtypes, cupymla
cache, q = cupymla.PagedCache(1, 64), cupy.zeros((1, 16, 576), ml_dtypes.bfloat16)
start = time.perf_counter()
cupymla.decode(q[..., :512], q[..., 512:], cache, [[0]], [64], scale=1.0)[1].get()
print(time.perf_counter() - start)
"""


def first_call_seconds() -> tuple[float, float]:
    """In a new process with an empty kernel cache, and in the next one."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "CUPYMLA_CACHE_DIR": folder}
        cold, warm = (
            float(subprocess.check_output([sys.executable, "-c", _FIRST_CALL], env=environment)) for _ in "12"
        )
    return cold, warm
