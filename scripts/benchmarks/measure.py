"""Runs the cases."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cupy
import torch
from rich.progress import track

import cupymla

from . import decode, overheads, peers, timing
from .report import Results

VARIATIONS: dict[str, dict[str, int]] = {
    "pages of 16": {"page_size": 16},
    "pages of 64": {},
    "pages of 128": {"page_size": 128},
    "512+0": {"rope": 0},
    "256+64": {"latent": 256},
    "256+32": {"latent": 256, "rope": 32},
}


def _variations(case: str) -> dict[str, float]:
    works = {name: decode.Workload(case, **changes) for name, changes in VARIATIONS.items()}
    times = timing.microseconds({name: decode.checked_calls(name, decode.ours, work) for name, work in works.items()})
    before, cupymla.options.portable = cupymla.options.portable, True
    try:
        calls = decode.checked_calls("portable", decode.ours, works["pages of 64"])
        return times | timing.microseconds({"portable": calls})
    finally:
        cupymla.options.portable = before


def _decode(case: str, others: dict[str, decode.Contender], thorough: bool) -> dict[str, Any]:
    work = decode.Workload(case)
    contenders = {"cupymla": decode.checked_calls("cupymla", decode.ours, work)}
    for name, contender in others.items():
        try:
            contenders[name] = decode.checked_calls(name, contender, work)
        except Exception as error:
            print(f"{name} is left out of {case}: {error!r}")
    times = {name: round(us, 2) for name, us in timing.microseconds(contenders).items()}
    limit = round(timing.limit_us(work.bytes, work.flop), 2)
    row = {"op": "decode", "case": case, "us": times.pop("cupymla"), "limit_us": limit, "peers": times}
    if thorough:
        row["variations"] = {name: round(us, 2) for name, us in _variations(case).items()}
    return row


def run(cases: Sequence[str] | None, peer_folder: Path | None, thorough: bool) -> Results:
    others = peers.find(peer_folder)
    print(f"{torch.cuda.get_device_name()}; peers: {', '.join(others) or 'none'}")
    results: Results = {
        "device": torch.cuda.get_device_name(),
        "versions": {"cupy": cupy.__version__, "torch": torch.__version__, "cuda": torch.version.cuda},
        "matrix_tflops": round(timing.matrix_rate() / 1e6),
        "rows": [_decode(case, others, thorough) for case in track(cases or decode.CASES, "decode")],
    }
    if thorough:
        cold, warm = overheads.first_call_seconds()
        host = {f"eager call, {name} arrays (µs)": overheads.eager_call_us(name) for name in ("CuPy", "torch")}
        host |= {"first call, compiling (s)": cold, "first call, from the disk cache (s)": warm}
        results["host"] = {name: round(value, 3) for name, value in host.items()}
    return results
