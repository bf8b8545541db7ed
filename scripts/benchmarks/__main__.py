"""The command line of the benchmark."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import rich
from rich.table import Column, Table

from cupymla.runtime import toolkit

from . import report


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description="Times cupymla beside its peers, in µs.")
    parser.add_argument("--peers", type=Path, metavar="DIR", help="an unpacked vLLM wheel, for FlashMLA and FA3")
    parser.add_argument("--op", action="append", help="only this table of docs/performance.md; may be repeated")
    parser.add_argument("--case", action="append", help="with --op, this case instead of its usual ones")
    parser.add_argument(
        "--output", type=Path, metavar="JSON", help="default: docs/h100.json for a whole run on an H100"
    )
    parser.add_argument("--redraw", action="store_true", help="measure nothing: make tables and plot from the output")
    arguments = parser.parse_args()
    published = Path(__file__).resolve().parents[2] / "docs" / "h100.json"

    if arguments.redraw:
        output = arguments.output or published
        results = json.loads(output.read_text(encoding="utf-8"))
    else:
        if reason := toolkit.why_no_gpu():
            parser.error(f"the benchmark needs a GPU, but {reason}")
        if arguments.peers and not arguments.peers.is_dir():
            parser.error(f"--peers: {arguments.peers} is not a folder")
        if arguments.case and not arguments.op:
            parser.error("--case needs --op")
        from . import measure

        results = measure.run(arguments.op, arguments.case, arguments.peers)
        whole = "H100" in results["device"] and not arguments.op
        output = arguments.output or (published if whole else Path("build/benchmark.json"))
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")

    for name, (header, *rows) in report.tables(results).items():
        table = Table(header[0], *(Column(each, justify="right") for each in header[1:]), title=name)
        table.columns[0].no_wrap = True
        for row in rows:
            table.add_row(*row)
        rich.print(table)
    report.plot(results, output.with_suffix(".png"))
    if output.resolve() == published:
        for page, tables in (
            (published.with_name("performance.md"), report.tables(results)),
            (published.parents[1] / "README.md", report.headlines(results)),
        ):
            page.write_text(report.with_tables(page.read_text(encoding="utf-8"), tables), encoding="utf-8")
    print(f"Results are in {output}")


main()
