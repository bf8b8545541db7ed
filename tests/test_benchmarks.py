"""The published figures: what the docs show is what docs/h100.json holds."""

import json
import statistics
from pathlib import Path

from benchmarks import report

ROOT = Path(__file__).parents[1]


def test_the_docs_show_the_published_figures():
    results = json.loads((ROOT / "docs" / "h100.json").read_text(encoding="utf-8"))
    page = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    assert all(f"<!-- {name} -->" in page for name in report.tables(results))
    assert report.with_tables(page, results) == page
    leads = [min(row["peers"].values()) / row["us"] for row in results["rows"] if row["op"] == "decode"]
    assert f"{statistics.geometric_mean(leads):.2f}" in (ROOT / "README.md").read_text(encoding="utf-8")


def test_a_table_with_peers_missing():
    rows = [
        {"op": "decode", "case": "a", "us": 10, "limit_us": 5, "peers": {"X": 40, "Y": 20}},
        {"op": "decode", "case": "b", "us": 10, "limit_us": 5, "peers": {"Y": 80}},
        {"op": "decode", "case": "c", "us": 10, "limit_us": 5, "peers": {}},
    ]
    table = report.tables({"rows": rows})["decode"]
    assert [line[-1] for line in table[1:]] == ["2.00", "8.00", "", "4.00"]
    assert table[2] == ["b", "10.0", "", "80.0", "5.0", "50%", "8.00"]
