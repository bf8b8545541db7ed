"""From the measurements to the tables and the plot of the docs."""

from __future__ import annotations

import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

Results = dict[str, Any]
Table = list[list[str]]


def _rows(results: Results, op: str) -> list[dict[str, Any]]:
    return [row for row in results["rows"] if row["op"] == op]


def _peers(rows: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row["peers"]))


def _time(us: float) -> str:
    return f"{us:.1f}" if us < 1000 else f"{us:,.0f}"


def _race(rows: list[dict[str, Any]]) -> Table:
    peers = _peers(rows)
    table, leads = [["case", "cupymla", *peers, "limit", "limit / ours", "fastest peer / ours"]], []
    for row in rows:
        times = [_time(row["peers"][name]) if name in row["peers"] else "" for name in peers]
        leads += [min(row["peers"].values()) / row["us"]] if row["peers"] else []
        ratios = f"{row['limit_us'] / row['us']:.0%}", f"{leads[-1]:.2f}" if row["peers"] else ""
        table.append([row["case"], _time(row["us"]), *times, _time(row["limit_us"]), *ratios])
    if len(leads) > 1:
        table.append(["geometric mean", *[""] * (len(peers) + 3), f"{statistics.geometric_mean(leads):.2f}"])
    return table if peers else [line[:-1] for line in table]


def _comparison(cases: dict[str, dict[str, float]], show: Callable[[float], str] = _time) -> Table:
    header = ["case", *next(iter(cases.values()))]
    return [header, *([case, *map(show, times.values())] for case, times in cases.items())]


def tables(results: Results) -> dict[str, Table]:
    """Each with its header first."""
    made = {row["op"]: _race(_rows(results, row["op"])) for row in results["rows"]}
    made |= {name: _comparison(cases) for name, cases in results.get("comparisons", {}).items()}
    if "models" in results:
        made["models"] = _comparison(
            results["models"], lambda value: f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        )
    if "host" in results:
        made["host"] = [["what", "cost"], *([name, f"{value:.3g}"] for name, value in results["host"].items())]
    return made


def with_tables(page: str, results: Results) -> str:
    """A Markdown page, with each table written between `<!-- name -->` and `<!-- end -->`."""
    for name, (header, *rows) in tables(results).items():
        lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
        text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        page = re.sub(f"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>{text}\g<2>", page)
    return page


_COLOURS = {"cupymla": "#1b7f4b", "FlashMLA": "#4c6a92", "FA3": "#93a7c4", "FlashInfer": "#c9b27c", "cuDNN": "#b58a9b"}
_CASE_AXES = {"decode": "batch, heads, new tokens, length", "attention": "batch, heads, length"}


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = {op: rows for op in _CASE_AXES if (rows := _rows(results, op))}
    if not panels:
        return
    figure, bars = Figure(figsize=(12, 4.2), layout="constrained"), {}
    grid = figure.subplots(1, len(panels), sharey=True, squeeze=False, width_ratios=list(map(len, panels.values())))
    for axes, (op, rows) in zip(grid[0], panels.items(), strict=True):
        names = ["cupymla", *_peers(rows)]
        width = 0.8 / len(names)
        for index, name in enumerate(names):
            times = [{"cupymla": row["us"], **row["peers"]}.get(name, float("inf")) for row in rows]
            shares = [100 * row["limit_us"] / us for row, us in zip(rows, times, strict=True)]
            places = [place - 0.4 + (index + 0.5) * width for place in range(len(rows))]
            bars[name] = axes.bar(places, shares, width, color=_COLOURS[name])
        axes.set_xticks(range(len(rows)), [row["case"] for row in rows], rotation=30, ha="right")
        axes.set(title=op, xlabel=_CASE_AXES[op])
        axes.spines[["top", "right"]].set_visible(False)
    grid[0, 0].set_ylabel(f"speed, % of the limit of\n{results['device']}")
    figure.legend(bars.values(), bars.keys(), frameon=False, ncols=len(bars), loc="outside upper center")
    figure.savefig(path, dpi=100)
