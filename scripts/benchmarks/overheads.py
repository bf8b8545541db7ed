"""What a call costs the host: once compiled, and the first time."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import cupy
import torch

import cupymla

from .decode import LATENT, SCALE, Workload


def _arguments(work: Workload, library: str) -> tuple[Any, ...]:
    convert = cupy.from_dlpack if library == "CuPy" else torch.as_tensor
    q, cache = convert(work.q), cupymla.PagedCache.from_rows(convert(work.copies[0]))
    return q[..., :LATENT], q[..., LATENT:], cache, convert(work.table), convert(work.seq_lens)


def eager_call_us(library: str) -> float:
    """The median over short bursts, so that the host never waits for room in the GPU's queue."""
    arguments, times = _arguments(Workload("16,16,1,1024"), library), []
    for _ in range(50):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(50):
            cupymla.decode(*arguments, scale=SCALE)
        times.append((time.perf_counter() - start) / 50 * 1e6)
    return statistics.median(times)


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
