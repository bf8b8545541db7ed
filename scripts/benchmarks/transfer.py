"""Saved sequences on their way to the host and back, beside the link. The calls wait, so a clock times them."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

import cupymla

CASES = tuple(
    f"{call},{sizes}" for sizes in ("61,32768,bfloat16", "61,4096,fp8_grouped", "27,2048,bfloat16")
    for call in ("export", "restore")
)  # fmt: skip
"""The call, layers, tokens, and the caches' format."""
PAGE_SIZE, ROUNDS = 64, 7


def _median_us(call: Callable[[], object], undo: Callable[[], object] = lambda: None) -> float:
    times = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        undo()
    return round(1e6 * statistics.median(times), 1)


def measure(case: str) -> tuple[float, float]:
    """The µs of the call, and those of one copy of as many bytes between the device and pinned memory."""
    call, layers, length, format = case.split(",")
    tokens = int(length)
    caches = [
        cupymla.PagedCache(3 * tokens // PAGE_SIZE, PAGE_SIZE, format=format, device="cuda") for _ in range(int(layers))
    ]
    manager = cupymla.BlockManager(*caches)
    for _ in range(tokens // PAGE_SIZE):  # so that its pages are not adjacent
        manager.advance({"saved": PAGE_SIZE, "other": PAGE_SIZE})
    state = manager.export("saved")
    host = torch.empty(state.nbytes, dtype=torch.uint8, pin_memory=True)
    device = torch.empty_like(host, device="cuda")
    if call == "export":
        return _median_us(lambda: manager.export("saved")), _median_us(lambda: host.copy_(device, non_blocking=True))
    ours = _median_us(lambda: manager.restore("back", state), lambda: manager.free("back"))
    return ours, _median_us(lambda: device.copy_(host, non_blocking=True))
