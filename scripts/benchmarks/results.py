"""The file of results, which grows as a run goes and may be made of several runs."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

Results = dict[str, Any]
"""A whole file, or a part of one in the same form."""
ALONE = "models", "host"
"""Tables that are measured in one piece, and lie under their own names."""


def empty(device: str) -> Results:
    return {"device": device, "versions": {}, "matrix_tflops": None, "rows": [], "comparisons": {}}


def load(path: Path) -> Results:
    results: Results = json.loads(path.read_text(encoding="utf-8"))
    return results


def save(results: Results, path: Path) -> None:
    """A run that is killed meanwhile leaves the file as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    draft.replace(path)


def ops(results: Results) -> list[str]:
    raced = dict.fromkeys(row["op"] for row in results.get("rows", ()))
    return [*raced, *results.get("comparisons", ()), *(name for name in ALONE if name in results)]


def forget(results: Results, op: str, case: str | None = None) -> None:
    """One case of a table, or all."""
    results["rows"] = [row for row in results["rows"] if row["op"] != op or case not in (None, row["case"])]
    compared = results["comparisons"].get(op, {})
    compared.pop(case, None)
    if case is None or not compared:
        results["comparisons"].pop(op, None)
    if op in ALONE:
        results.pop(op, None)


def add(results: Results, part: Results) -> None:
    """A case that is there already keeps its place."""
    rows = {(row["op"], row["case"]): row for row in (*results["rows"], *part.get("rows", ()))}
    results["rows"] = list(rows.values())
    for op, cases in part.get("comparisons", {}).items():
        results["comparisons"].setdefault(op, {}).update(cases)
    results["versions"] |= part.get("versions", {})
    results |= {name: part[name] for name in ("matrix_tflops", *ALONE) if part.get(name)}


def other_versions(results: Results, part: Results) -> list[str]:
    """The libraries that `part` ran in another version than `results` records."""
    old = results["versions"]
    return [f"{name} {old[name]}" for name, new in part.get("versions", {}).items() if old.get(name, new) != new]
