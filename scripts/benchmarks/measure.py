"""Runs the cases."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cupy
import torch
from rich.progress import track

import cupymla

from . import decode, formats, models, overheads, peers, prefill, prolog, sampling, selection, sparse, timing
from .report import Results

Row = dict[str, Any]
VARIATIONS: dict[str, dict[str, int]] = {
    "pages of 16": {"page_size": 16},
    "pages of 64": {},
    "pages of 128": {"page_size": 128},
    "512+0": {"rope": 0},
    "256+64": {"latent": 256},
    "256+32": {"latent": 256, "rope": 32},
}


@contextlib.contextmanager
def _portable() -> Iterator[None]:
    before, cupymla.options.portable = cupymla.options.portable, True
    try:
        yield
    finally:
        cupymla.options.portable = before


def _checked(name: str, work: Any, prepare: Callable[..., Any]) -> timing.Calls:
    """A case rotates through its `copies`, or has none because it is several times the size of L2."""
    calls = [prepare(work, each) for each in work.copies] if hasattr(work, "copies") else [prepare(work)]
    work.check(name, calls[0]())
    return calls


def _race(work: Any, ours: Callable[..., Any], others: dict[str, Callable[..., Any]]) -> Row:
    contenders = {"cupymla": _checked("cupymla", work, ours)}
    for name, prepare in others.items():
        try:
            contenders[name] = _checked(name, work, prepare)
        except peers.NotServed:
            pass
        except Exception as error:
            print(f"{name} is left out: {str(error).splitlines()[0][:100]}")
    times = timing.microseconds(contenders)
    us, fastest = times.pop("cupymla"), dict[str, float]()
    for name, each in times.items():
        peer = name.partition(" (")[0]
        fastest[peer] = min(each, fastest.get(peer, each))
    return {"us": us, "limit_us": timing.limit_us(work.bytes, work.flop), "peers": fastest}


def _decode_variations(case: str) -> dict[str, float]:
    works = {name: decode.Workload(case, **changes) for name, changes in VARIATIONS.items()}
    calls = {name: _checked(name, work, decode.ours) for name, work in works.items()}
    invariant = functools.partial(decode.ours, batch_invariant=True)
    return timing.microseconds(calls | {"batch-invariant": _checked("invariant", works["pages of 64"], invariant)})


def _decode_formats(case: str) -> dict[str, float]:
    works = {name: formats.Stored(case, name) for name in ("bfloat16", "fp8", "fp8_grouped", "int8_grouped")}
    return timing.microseconds({name: _checked(name, work, formats.Stored.ours) for name, work in works.items()})


def _attention_variations(case: str) -> dict[str, float]:
    with _portable():
        return timing.microseconds({"portable": _checked("portable", prefill.Attention(case), prefill.Attention.ours)})


def _forms(case: str) -> dict[str, float]:
    work, forms = prefill.Prefill(case), {"expanded": "expanded", "absorbed": "absorbed", "by default": None}
    return timing.microseconds(
        {name: _checked(name, work, functools.partial(prefill.Prefill.ours, form=form)) for name, form in forms.items()}
    )


def _prolog_variations(case: str) -> dict[str, float]:
    work, kinds = prolog.Prolog(case), {"bfloat16": (), "int8 w_uq": ("uq",), "all int8": ("dq", "uq", "dkv")}
    calls = {name: functools.partial(prolog.Prolog.ours, int8=int8) for name, int8 in kinds.items()}
    times = timing.microseconds({name: _checked(name, work, call) for name, call in calls.items()})
    with _portable():
        return times | timing.microseconds({"portable": _checked("portable", work, prolog.Prolog.ours)})


RACES: dict[str, tuple[Sequence[str], Any, Callable[..., Any]]] = {
    "decode": (decode.CASES + decode.RAGGED_CASES, decode.Workload, decode.ours),
    "decode_sweep": (decode.SWEEP_CASES, decode.Sweep, decode.ours),
    "decode_portable": (decode.CASES, decode.Portable, decode.ours),
    "shared_prefix": (decode.PREFIX_CASES, decode.SharedPrefix, decode.SharedPrefix.ours),
    "decode_fp8": (formats.FP8_CASES, formats.Fp8, formats.Fp8.ours),
    "decode_fp8_exact": (formats.EXACT_CASES, formats.ExactFp8, formats.ExactFp8.ours),
    "sparse": (sparse.CASES, sparse.Sparse, sparse.Sparse.ours),
    "sparse_prefill": (sparse.PROMPT_CASES, sparse.Prompt, sparse.Prompt.ours),
    "sparse_v4": (sparse.V4_CASES, sparse.V4, sparse.V4.ours),
    "top_k": (selection.TOP_K_CASES, selection.TopK, selection.TopK.ours),
    "indexer": (selection.INDEXER_CASES, selection.Indexer, selection.Indexer.ours),
    "attention": (prefill.ATTENTION_CASES + prefill.RAGGED_CASES, prefill.Attention, prefill.Attention.ours),
    "attention_widths": (prefill.WIDTH_CASES, prefill.Attention, prefill.Attention.ours),
    "merge": (prefill.MERGE_CASES, prefill.Merge, prefill.Merge.ours),
    "gather": (prefill.GATHER_CASES, prefill.Gather, prefill.Gather.ours),
    "prefill": (prefill.PREFILL_CASES, prefill.Prefill, prefill.Prefill.ours),
    "prolog": (prolog.CASES, prolog.Prolog, prolog.Prolog.ours),
    "layer": (prolog.LAYER_CASES, prolog.Layer, prolog.Layer.ours),
    "softmax": (sampling.SOFTMAX_CASES, sampling.Softmax, sampling.Softmax.ours),
    "sample": (sampling.SAMPLE_CASES, sampling.Sample, sampling.Sample.ours),
    "accept": (sampling.ACCEPT_CASES, sampling.Accept, sampling.Accept.ours),
}
"""Against the peers: an operation's cases, its workload and our call."""
COMPARISONS: dict[str, tuple[Sequence[str], Callable[[str], dict[str, float]]]] = {
    "decode_variations": (decode.CASES, _decode_variations),
    "decode_formats": (formats.CASES, _decode_formats),
    "attention_variations": (prefill.ATTENTION_CASES, _attention_variations),
    "prefill_forms": (prefill.FORM_CASES, _forms),
    "prolog_variations": (prolog.CASES, _prolog_variations),
}
"""Among our own settings."""


def run(ops: Sequence[str] | None, cases: Sequence[str] | None, peer_folder: Path | None) -> Results:
    if unknown := set(ops or ()) - {*RACES, *COMPARISONS, "models", "host"}:
        raise SystemExit(f"--op: expected some of {', '.join([*RACES, *COMPARISONS, 'models', 'host'])}, got {unknown}")
    others = peers.Peers(peer_folder)
    print(torch.cuda.get_device_name(), others.versions, *others.failures, sep="\n")
    results: Results = {
        "device": torch.cuda.get_device_name(),
        "versions": {
            "cupy": cupy.__version__,
            "torch": torch.__version__,
            "cuda": torch.version.cuda,
            **others.versions,
        },
        "matrix_tflops": round(timing.matrix_rate() / 1e6),
        "rows": [],
        "comparisons": {},
    }
    every = {op: each[0] for op, each in RACES.items()} | {op: each[0] for op, each in COMPARISONS.items()}
    wanted = {op: usual for op, usual in every.items() if not ops or op in ops}
    for op, case in track([(op, case) for op, usual in wanted.items() for case in cases or usual], "measuring"):
        torch.manual_seed(0)
        if op in RACES:
            _, workload, ours = RACES[op]
            with _portable() if workload is decode.Portable else contextlib.nullcontext():
                results["rows"].append({"op": op, "case": case, **_race(workload(case), ours, others.of(workload))})
        else:
            results["comparisons"].setdefault(op, {})[case] = COMPARISONS[op][1](case)
    if not ops or "models" in ops:
        results["models"] = models.table()
    if not ops or "host" in ops:
        cold, warm = overheads.first_call_seconds()
        host = {f"eager decode, {name} arrays (µs)": overheads.eager_call_us(name) for name in ("CuPy", "torch")}
        one, many = overheads.eager_layer_us()
        host |= {"eager layer, one batch size (µs)": one, "eager layer, 40 batch sizes in turn (µs)": many}
        host |= {"first decode, compiling (s)": cold, "first decode, from the disk cache (s)": warm}
        results["host"] = {name: round(value, 3) for name, value in host.items()}
    return results
