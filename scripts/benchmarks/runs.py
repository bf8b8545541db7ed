"""Puts a run into a file of results: while it goes, or afterwards from a file of its own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from . import results, worker
from .results import Results


def work(ops: Sequence[str] | None, cases: Sequence[str] | None, peers: Path | None, reporter: worker.Reporter) -> None:
    """Only the process that measures imports torch."""
    from . import measure

    measure.run(ops, cases, peers, reporter)


def _opened(output: Path, device: str) -> Results:
    found = results.load(output) if output.exists() else results.empty(device)
    if found["device"] != device:
        raise SystemExit(f"--output: {output} holds times of another GPU: {found['device']}, not {device}")
    return found


def _add(whole: Results, part: Results) -> None:
    if older := results.other_versions(whole, part):
        print(f"Tables that are not replaced were measured with {', '.join(older)}", flush=True)
    results.add(whole, part)


def record(events: Iterable[worker.Event], device: str, output: Path, whole_tables: bool = True) -> list[str]:
    """Saves after every case, and returns the failures. A case that fails leaves no older figure in its place."""
    whole, failures, cleared = _opened(output, device), [], set()
    for event in events:
        if isinstance(event, worker.Failure):
            print(event.text, flush=True)
            failures.append(event.text)
        elif isinstance(event, worker.Turn):
            if (old := (event.op, None if whole_tables else event.case)) not in cleared:
                cleared.add(old)
                results.forget(whole, *old)
                results.save(whole, output)
        else:
            _add(whole, event)
            if cleared:
                results.save(whole, output)
    return list(dict.fromkeys(failures))


def add(part: Results, output: Path) -> None:
    """Its tables replace those of the same names."""
    whole = _opened(output, part["device"])
    for op in results.ops(part):
        results.forget(whole, op)
    _add(whole, part)
    results.save(whole, output)
