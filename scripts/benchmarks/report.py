"""From the measurements to the tables and the plot of the docs."""

from __future__ import annotations

import re
import statistics
from pathlib import Path
from typing import Any

Results = dict[str, Any]
Table = list[list[str]]


def _rows(results: Results, op: str) -> list[dict[str, Any]]:
    return [row for row in results["rows"] if row["op"] == op]


def _peers(rows: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row["peers"]))


def _decode(results: Results) -> Table:
    rows = _rows(results, "decode")
    peers = _peers(rows)
    table, leads = [["case", "cupymla", *peers, "limit", "fastest peer / ours"]], []
    for row in rows:
        times = [f"{row['peers'][name]:.1f}" if name in row["peers"] else "" for name in peers]
        leads += [min(row["peers"].values()) / row["us"]] if row["peers"] else []
        lead = f"{leads[-1]:.2f}" if row["peers"] else ""
        table.append([row["case"], f"{row['us']:.1f}", *times, f"{row['limit_us']:.1f}", lead])
    if leads:
        table.append(["geometric mean", *[""] * (len(peers) + 2), f"{statistics.geometric_mean(leads):.2f}"])
    return table


def _variations(results: Results) -> Table:
    rows = [row for row in _rows(results, "decode") if "variations" in row]
    names = list(rows[0]["variations"]) if rows else []
    return [["case", *names], *([row["case"], *(f"{row['variations'][name]:.1f}" for name in names)] for row in rows)]


def _host(results: Results) -> Table:
    return [["what", "cost"], *([name, f"{value:.3g}"] for name, value in results.get("host", {}).items())]


def tables(results: Results) -> dict[str, Table]:
    """Each with its header first."""
    made = {"decode": _decode(results), "variations": _variations(results), "host": _host(results)}
    return {name: table for name, table in made.items() if len(table) > 1}


def with_tables(page: str, results: Results) -> str:
    """A Markdown page, with each table written between `<!-- name -->` and `<!-- end -->`."""
    for name, (header, *rows) in tables(results).items():
        lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
        text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        page = re.sub(f"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>{text}\g<2>", page)
    return page


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = _rows(results, "decode")
    names = ["cupymla", *_peers(rows)]
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(names)
    for index, (name, colour) in enumerate(zip(names, ("#1b7f4b", "#4c6a92", "#93a7c4", "#c9b27c"), strict=False)):
        shares = [
            100 * row["limit_us"] / {"cupymla": row["us"], **row["peers"]}.get(name, float("inf")) for row in rows
        ]
        axes.bar(
            [place - 0.4 + (index + 0.5) * width for place in range(len(rows))], shares, width, label=name, color=colour
        )
    axes.set_xticks(range(len(rows)), [row["case"] for row in rows], rotation=25, ha="right")
    axes.set(xlabel="batch, heads, new tokens, length", ylabel="speed, % of the hardware's limit")
    axes.set_title(f"decode, bfloat16, on {results['device']} (higher is better)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=len(names), loc="upper right")
    axes.set_ylim(0, 112)
    figure.savefig(path, dpi=110)
