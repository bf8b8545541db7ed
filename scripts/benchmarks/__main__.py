"""The command line of the benchmark."""

from __future__ import annotations

import argparse
import functools
from pathlib import Path

import rich
from rich.table import Column, Table

from cupymla.runtime import toolkit

from . import report, results, runs, worker
from .results import Results

PUBLISHED = Path(__file__).resolve().parents[2] / "docs" / "h100.json"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description="Times cupymla beside its peers, in µs.")
    parser.add_argument("--peers", type=Path, metavar="DIR", help="an unzipped vLLM wheel, or the vllm folder in it")
    parser.add_argument("--op", action="append", help="only this table of docs/performance.md; may be repeated")
    parser.add_argument("--case", action="append", help="with --op, this case instead of its usual ones")
    parser.add_argument(
        "--output",
        type=Path,
        metavar="JSON",
        help="keeps the tables that are not measured; default: docs/h100.json for a whole run on an H100",
    )
    parser.add_argument("--redraw", action="store_true", help="measure nothing: make tables and plot from the output")
    parser.add_argument(
        "--add", type=Path, action="append", metavar="JSON", help="as --redraw, but first take over this run's tables"
    )
    return parser


def _publish(whole: Results, output: Path) -> None:
    report.plot(whole, output.with_suffix(".png"))
    if output.resolve() == PUBLISHED:
        for page, tables in (
            (PUBLISHED.with_name("performance.md"), report.tables(whole)),
            (PUBLISHED.parents[1] / "README.md", report.headlines(whole)),
        ):
            page.write_text(report.with_tables(page.read_text(encoding="utf-8"), tables), encoding="utf-8")
    print(f"Results are in {output}", flush=True)


def _show(name: str, lines: report.Table) -> None:
    header, *rows = lines
    table = Table(header[0], *(Column(each, justify="right") for each in header[1:]), title=name)
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*row)
    rich.print(table)


def _redraw(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    output = arguments.output or PUBLISHED
    if missing := [each for each in arguments.add or [output] if not each.is_file()]:
        parser.error(f"{missing[0]} is not a file")
    for each in arguments.add or ():
        runs.add(results.load(each), output)
    for name, lines in report.tables(whole := results.load(output)).items():
        _show(name, lines)
    _publish(whole, output)


def _measure(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    if reason := toolkit.why_no_gpu():
        parser.error(f"the benchmark needs a GPU, but {reason}")
    if arguments.peers and not arguments.peers.is_dir():
        parser.error(f"--peers: {arguments.peers} is not a folder")
    if arguments.case and not arguments.op:
        parser.error("--case needs --op")
    device = toolkit.device_name(0)
    output = arguments.output or (PUBLISHED if "H100" in device and not arguments.op else Path("build/benchmark.json"))
    events = worker.events(functools.partial(runs.work, arguments.op, arguments.case, arguments.peers))
    failures = runs.record(events, device, output, whole_tables=not arguments.case)
    if output.exists():
        for op, mean in report.means(whole := results.load(output)).items():
            if not arguments.op or op in arguments.op:
                print(f"{op}: the speed-ups have a geometric mean of {mean:.2f}")
        _publish(whole, output)
    if failures:
        raise SystemExit("\n".join(["Not measured:", *failures]))


def main() -> None:
    parser = _parser()
    arguments = parser.parse_args()
    (_redraw if arguments.redraw or arguments.add else _measure)(parser, arguments)


if __name__ == "__main__":
    main()
