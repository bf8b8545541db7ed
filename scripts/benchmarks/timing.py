"""How everything is timed, and the hardware's limits by the same method."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import cupy
import torch

Calls = Sequence[Callable[[], object]]
"""The same call on each of several copies of its data."""

ROUNDS, REPLAYS, WARM_UP, LEAST_CALLS = 3, 6, 2, 4
REST_SECONDS, LONG_SECONDS = 0.05, 0.005


def copies(size: int) -> int:
    """How many copies of `size` bytes to rotate through, so that none is still in L2 when its turn comes."""
    return math.ceil(8 * int(torch.cuda.get_device_properties().L2_cache_size) / size)


class GpuSpoiled(BaseException):
    """This process can time nothing more. Handlers of ordinary errors let it pass."""


def require_sound_gpu() -> None:
    """After an error, which may have been a kernel's fault."""
    try:
        torch.ones(1, device="cuda").sum().item()
    except Exception as error:
        raise GpuSpoiled from error


class Graph(NamedTuple):
    recorded: torch.cuda.CUDAGraph
    calls: Calls
    """All that one replay makes. They keep its arrays alive."""


def capture(calls: Calls) -> Graph:
    for call in calls:
        call()
    torch.cuda.synchronize()
    start = time.perf_counter()
    calls[0]()
    torch.cuda.synchronize()
    if time.perf_counter() - start < LONG_SECONDS:
        calls = list(calls) * math.ceil(LEAST_CALLS / len(calls))
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            for call in calls:
                call()
    except Exception as error:  # after which torch's stream and allocator may stay as they were for the capture
        raise GpuSpoiled from error
    return Graph(graph, calls)


def microseconds(graphs: Mapping[str, Graph]) -> dict[str, float]:
    """The median time of one call of each. They take turns, and each turn starts on a rested GPU."""
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(ROUNDS):
        for name, (graph, calls) in graphs.items():
            time.sleep(REST_SECONDS)
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(WARM_UP + REPLAYS)]
            for mark in marks:
                graph.replay()
                mark.record()
            torch.cuda.synchronize()
            samples[name] += [
                1e3 * marks[i - 1].elapsed_time(marks[i]) / len(calls) for i in range(WARM_UP, len(marks))
            ]
    return {name: round(statistics.median(times), 2) for name, times in samples.items()}


@functools.cache
def _streaming_us(size: int) -> float:
    kernel = cupy.RawKernel(Path(__file__).with_name("stream.cu").read_text(), "stream")
    sink, words = cupy.empty(1, "uint32"), size // 16
    buffers = [cupy.from_dlpack(torch.randn(size // 4, device="cuda")) for _ in range(copies(size))]

    def read(buffer: cupy.ndarray) -> None:
        with cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
            kernel((math.ceil(words / 2048),), (512,), (buffer, words, sink))

    return microseconds({"": capture([functools.partial(read, buffer) for buffer in buffers])})[""]


@functools.cache
def matrix_rate() -> float:
    """FLOP a microsecond in a large bfloat16 GEMM."""
    a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    return 2 * 8192**3 / microseconds({"": capture([lambda: a @ b.T])})[""]


def limit_us(size: int, flop: int) -> float:
    """The longer of the times to only read `size` bytes and to only multiply."""
    return round(max(_streaming_us(size), flop / matrix_rate()), 2)
