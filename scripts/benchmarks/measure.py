"""Runs the cases."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import cupy
import torch

from . import engines, overheads, timing, transfer
from .peers import NotServed, Peers
from .results import ALONE, Results
from .tables import COMPARISONS, RACES, Contender
from .worker import Reporter

OURS = "cupymla"
STATIC_CASES = tuple(f"V2-Lite,{batch},{context}" for context in (1024, 32768) for batch in (1, 16))
"""Of `models.static_step`."""
_Made = TypeVar("_Made")


def _attempt(reporter: Reporter, what: str, make: Callable[[], _Made]) -> _Made | None:
    try:
        return make()
    except NotServed:
        return None
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(place.filename).name}:{place.lineno}"
        reporter.failed(f"{what} is left out: {type(error).__name__} at {where}: {first_line[:300]}")
        timing.require_sound_gpu()
        return None


def _checked(name: str, contender: Contender) -> timing.Calls:
    """A case rotates through its `copies`, or has none because it is several times the size of L2."""
    work, prepare = contender
    calls = [prepare(work, each) for each in work.copies] if hasattr(work, "copies") else [prepare(work)]
    work.check(name, calls[0]())
    return calls


def _times(reporter: Reporter, contenders: Mapping[str, Contender]) -> dict[str, float]:
    """Of those that work. Any may fail but ours in a race."""
    checked, graphs = {}, {}
    for name, contender in contenders.items():
        check = functools.partial(_checked, name, contender)
        if name == OURS:
            checked[name] = check()
        elif reporter.lets_run(name) and (calls := _attempt(reporter, name, check)):
            checked[name] = calls
    for name, calls in checked.items():  # only now, since a library's first call may move memory that others share
        reporter.lets_run(None if name == OURS else name)
        graphs[name] = timing.capture(calls)
    reporter.lets_run(None)
    return timing.microseconds(graphs)


def _listed(times: Mapping[str, float]) -> str:
    return "; ".join(f"{name} {us:.1f}" for name, us in times.items())


def _race(reporter: Reporter, peers: Peers, op: str, case: str) -> tuple[Results, str]:
    _, workload, ours = RACES[op]
    work, fastest = workload(case), dict[str, float]()
    times = _times(reporter, {name: Contender(work, each) for name, each in {OURS: ours, **peers.of(workload)}.items()})
    for name, each in times.items():
        library = name.partition(" (")[0]
        fastest[library] = min(each, fastest.get(library, each))
    us, limit = fastest.pop(OURS), timing.limit_us(work.bytes, work.flop)
    speed_up = f"speed-up {min(fastest.values()) / us:.2f}; " if fastest else ""
    row = {"op": op, "case": case, "us": us, "limit_us": limit, "peers": fastest}
    return {"rows": [row]}, speed_up + _listed({**times, "roofline": limit})


@functools.cache
def _engines(model: str, cases: tuple[str, ...]) -> engines.Measured:
    return engines.measure(engines.MODELS[model], cases)


def _engine_step(reporter: Reporter, case: str, cases: Sequence[str]) -> tuple[Results, str]:
    """The first case that needs some engines measures all of `cases` that do."""
    work = engines.Workload.of(case)
    measured = _engines(work.model, tuple(each for each in cases if engines.Workload.of(each)[:2] == work[:2]))
    for text in measured.failures:
        reporter.failed(text)
    peers = dict(measured.times[case])
    us, limit = peers.pop(engines.OURS), timing.limit_us(*engines.least_work(case, measured.weights))
    row = {"op": "vllm", "case": case, "us": us, "limit_us": limit, "peers": peers}
    versions = {"vllm": importlib.metadata.version("vllm"), "torch in vllm": str(torch.__version__)}
    return {"rows": [row], "versions": versions}, _listed(measured.times[case])


def _host() -> dict[str, float]:
    cold, warm = overheads.first_call_seconds()
    host = {f"eager decode, {name} arrays (µs)": overheads.eager_call_us(name) for name in ("CuPy", "torch")}
    one, many = overheads.eager_layer_us()
    host |= {"eager layer, one batch size (µs)": one, "eager layer, 40 batch sizes in turn (µs)": many}
    host |= {"first decode, compiling (s)": cold, "first decode, from the disk cache (s)": warm}
    return {name: round(value, 3) for name, value in host.items()}


def _case(reporter: Reporter, peers: Peers, op: str, case: str, cases: Sequence[str]) -> tuple[Results, str]:
    """Its part of the results, and a line about it."""
    torch.manual_seed(0)
    if op in RACES:
        return _race(reporter, peers, op, case)
    if op in COMPARISONS:
        times = _times(reporter, COMPARISONS[op][1](case))
        return {"comparisons": {op: {case: times}}} if times else {}, _listed(times)
    if op == "vllm":
        return _engine_step(reporter, case, cases)
    if op == "transfer":
        us, link = transfer.measure(case)
        return {"rows": [{"op": op, "case": case, "us": us, "limit_us": link, "peers": {}}]}, f"{us}; the link {link}"
    if op == "host":
        return {op: _host()}, "done"
    from . import models  # late, since transformers is slow to import

    if op == "hf_static":
        us, times, size = models.static_step(case)
        row = {"op": op, "case": case, "us": us, "limit_us": timing.limit_us(size, 0), "peers": times}
        return {"rows": [row]}, _listed({OURS: us, **times})
    return {op: models.table()}, "done"


def run(ops: Sequence[str] | None, cases: Sequence[str] | None, peer_folder: Path | None, reporter: Reporter) -> None:
    usual = {op: each[0] for op, each in RACES.items()} | {op: each[0] for op, each in COMPARISONS.items()}
    usual |= {"hf_static": STATIC_CASES, "transfer": transfer.CASES}
    if "vllm" in (ops or ()) or importlib.util.find_spec("vllm"):  # these cases need the whole of it installed
        usual["vllm"] = engines.CASES
    if unknown := [op for op in ops or () if op not in (*usual, *ALONE)]:
        raise SystemExit(f"--op: expected some of {', '.join([*usual, *ALONE])}, got {', '.join(unknown)}")
    peers = Peers(peer_folder)
    for text in peers.failures:
        reporter.failed(text)
    versions = {"cupy": cupy.__version__, "torch": str(torch.__version__), "cuda": torch.version.cuda, **peers.versions}
    print(", ".join(f"{name} {version}" for name, version in versions.items()), flush=True)
    if set(ops or ()) != {"vllm"}:  # vLLM brings its own torch, which says nothing about the other tables
        reporter.measured({"versions": versions, "matrix_tflops": round(timing.matrix_rate() / 1e6)})

    for op in dict.fromkeys(ops or (*usual, *ALONE)):
        for case in (chosen := ("all",) if op in ALONE else cases or usual[op]):
            start, measure = time.perf_counter(), functools.partial(_case, reporter, peers, op, case, chosen)
            if reporter.begins(op, case) and (done := _attempt(reporter, "the case", measure)):
                reporter.measured(done[0])
                print(f"{op} {case}: {done[1]} [{time.perf_counter() - start:.1f} s]", flush=True)
