"""The published figures: what the README and the performance page show is what docs/h100.json holds.

Also how a run gets into that file.
"""

import copy
import functools
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from benchmarks import report, runs, worker

from tests.pages import ROOT, prose, read

RESULTS = json.loads(read(ROOT / "docs" / "h100.json"))
README, PERFORMANCE = "README.md", "docs/performance.md"
_TABLE = re.compile(r"(?s)<!-- (\w+) -->\n(.*?)<!-- end -->")
_MEASUREMENT = re.compile(r"\d[\d.,]* ?(?:%|\u00d7|x\b|times\b|µs|TFLOP)")
OTHER_SOURCES = {
    README: ["within 0.1% of transformers'"],
    PERFORMANCE: ["vary by up to 5% between machines"],
}
"""Measurements in the prose that are not from h100.json."""


def claims(results):
    """For each page, the phrases of its prose that follow from the results."""
    rows = {}
    for row in results["rows"]:
        rows.setdefault(row["op"], {})[row["case"]] = row

    def longer(row, us=None):
        return (us or row["us"]) / min(row["peers"].values()) - 1

    def query_rows(case):
        _, heads, new_tokens, _ = case.split(",")
        return int(heads) * int(new_tokens)

    formats = results["comparisons"]["decode_formats"]
    unrounded = {case: longer(row, formats[case]["fp8"]) for case, row in rows["decode_fp8"].items() if case in formats}
    unrounded |= {case: longer(row) for case, row in rows.get("decode_fp8_exact", {}).items()}
    unrounded = {case: loss for case, loss in unrounded.items() if loss > 0}
    fewest = min(map(query_rows, unrounded))
    attention, gemms = (
        [longer(row) for row in rows[op].values() if longer(row) > 0] for op in ("attention_portable", "gemm_fp8")
    )
    versions = results["versions"]
    return {
        README: [
            f"heads times new tokens reaches {fewest},",
            f"vLLM {versions['vllm']} and FlashInfer {versions['flashinfer']}",
        ],
        PERFORMANCE: [
            f"an {results['device']}, with CUDA {versions['cuda']}, CuPy {versions['cupy']}",
            f"torch {versions['torch'].split('+')[0]}.",
            f"in bfloat16 takes {longer(rows['sparse']['128,64,1,bfloat16']):.0%} longer",
            f"takes {min(attention):.0%} to {max(attention):.0%} longer",
            f"takes {longer(rows['sample_portable']['1,0,0.9']):.0%} longer than FlashInfer's",
            f"with {fewest} or more query rows",
            f"we take {min(unrounded.values()):.0%} to {max(unrounded.values()):.0%} longer",
            f"take {min(gemms):.0%} to {max(gemms):.0%} longer than DeepGEMM's",
            f"takes up to {max(map(longer, rows['layer_v4'].values())):.0%} longer than vLLM's",
            f"takes {longer(rows['layer_v4_million']['128,1,4096,1048576']):.0%} longer at the end",
            f"cuBLAS GEMM, {results['matrix_tflops']} TFLOP/s",
            f"ran on torch {versions['torch in vllm'].split('+')[0]}.",
            f"These {len(rows['decode_sweep'])} cases",
        ],
    }


def faults(page, text, results=RESULTS):
    wanted = report.headlines(results) if page == README else report.tables(results)
    shown = _TABLE.findall(text)
    found = [f"table {name} is missing" for name in wanted if name not in dict(shown)]
    found += [
        f"table {name} is wrong" for name, body in shown if name not in wanted or body != report.markdown(wanted[name])
    ]

    rest = prose(_TABLE.sub("", text))
    found += [f"a figure in a table made by hand: {row}" for row in re.findall(r"(?m)^\|.*\| *\d[\d.,%]* *\|.*", rest)]
    rest = " ".join(rest.split())
    for phrase in (*claims(results)[page], *OTHER_SOURCES[page]):
        found += [] if phrase in rest else [f"should say: {phrase}"]
        rest = rest.replace(phrase, "", 1)
    return found + [f"a figure without a source: {each}" for each in _MEASUREMENT.findall(rest)]


@pytest.mark.parametrize("page", [README, PERFORMANCE])
def test_the_docs_show_the_published_figures(page):
    """`scripts/benchmark --redraw` rewrites the tables. The prose is changed by hand."""
    assert faults(page, read(ROOT / page)) == []


def test_every_loss_is_admitted():
    """The list of losses names these."""
    losing = {row["op"] for row in RESULTS["rows"] if row["peers"] and row["us"] > min(row["peers"].values())}
    on_fp8_weights = {"gemm_fp8", "layer_v4", "layer_v4_million"}
    assert losing == {"sparse", "attention_portable", "sample_portable", "decode_fp8_exact", *on_fp8_weights}


def bumped(text, end):
    """With another digit before `end`."""
    return f"{text[: end - 1]}{(int(text[end - 1]) + 1) % 10}{text[end:]}"


@pytest.mark.parametrize("page", [README, PERFORMANCE])
def test_a_wrong_figure_in_any_table_is_found(page):
    """Every column is tried, in a table's first row and its last."""
    text = read(ROOT / page)
    tables = list(_TABLE.finditer(text))
    assert tables
    for table in tables:
        _, _, *rows = re.compile(r".+").finditer(text, *table.span(2))
        ends = [each.end() for row in (rows[0], rows[-1]) for each in re.compile(r"\d+").finditer(text, *row.span())]
        assert ends
        for end in ends:
            assert faults(page, bumped(text, end)) == [f"table {table[1]} is wrong"]


@pytest.mark.parametrize(("page", "phrase"), [(page, each) for page, all_ in claims(RESULTS).items() for each in all_])
def test_a_wrong_figure_in_the_prose_is_found(page, phrase):
    text = read(ROOT / page)
    place = re.search(r"\s+".join(map(re.escape, phrase.split())), text)
    numbers = list(re.compile(r"\d+").finditer(text, *place.span()))
    assert numbers
    for number in numbers:
        assert f"should say: {phrase}" in faults(page, bumped(text, number.end()))


@pytest.mark.parametrize(
    ("added", "fault"),
    [
        ("Decode is 1.4x as fast.", "a figure without a source: 1.4x"),
        ("A step takes 120 µs.", "a figure without a source: 120 µs"),
        ("| decode | 1.40 |", "a figure in a table made by hand: | decode | 1.40 |"),
        ("<!-- gone -->\n| decode | 1.40 |\n<!-- end -->", "table gone is wrong"),
    ],
)
def test_a_figure_that_nothing_measured_is_found(added, fault):
    assert faults(README, f"{read(ROOT / README)}\n{added}\n") == [fault]


def test_new_results_show_up_in_tables_and_outdate_the_prose():
    results, text = copy.deepcopy(RESULTS), read(ROOT / PERFORMANCE)
    results["host"]["a new cost (µs)"] = 1234.5678
    (row,) = (row for row in results["rows"] if (row["op"], row["case"]) == ("sparse", "128,64,1,bfloat16"))
    row["us"] = 1.5 * min(row["peers"].values())
    outdated = "should say: in bfloat16 takes 50% longer"
    assert {"table host is wrong", "table sparse is wrong", outdated} <= {*faults(PERFORMANCE, text, results)}

    redrawn = report.with_tables(text, report.tables(results))
    assert "| a new cost (µs) | 1,235 |" in redrawn
    assert [each for each in faults(PERFORMANCE, redrawn, results) if "without a source" not in each] == [outdated]


def test_every_published_table_names_its_columns():
    tables = report.tables(RESULTS)
    assert [name for name, (header, *_) in tables.items() if "case" in header] == []
    assert [name for name, table in tables.items() if len({*map(len, table)}) > 1] == []


def test_tables_worked_by_hand():
    rows = [
        {"op": "decode", "case": "128,16,1,4096", "us": 10, "limit_us": 5, "peers": {"X": 40, "Y": 20}},
        {"op": "decode", "case": "64,16,1,skew", "us": 1000, "limit_us": 250, "peers": {"Y": 8000}},
        {"op": "decode", "case": "1,2,3,~300,float16", "us": 10, "limit_us": 5, "peers": {}},
    ]
    header = ["batch", "heads", "new tokens", "length", "dtype", "cupymla", "X", "Y"]
    assert report.tables({"rows": rows})["decode"] == [
        [*header, "roofline", "% of roofline", "speed-up"],
        ["128", "16", "1", "4,096", "", "10.0", "40.0", "20.0", "5.0", "50%", "2.00"],
        ["64", "16", "1", "skewed", "", "1,000", "", "8,000", "250.0", "25%", "8.00"],
        ["1", "2", "3", "~300", "float16", "10.0", "", "", "5.0", "50%", ""],
        ["geometric mean", *[""] * 9, "4.00"],
    ]
    (_, decode) = report.headlines({"rows": rows})["headlines"]
    assert decode[2:] == ["2", "4.00", "2.00", "8.00"]


def test_a_case_with_no_named_columns_is_shown_whole():
    rows = [{"op": "new", "case": "1,2", "us": 10, "limit_us": 5, "peers": {}}]
    assert report.tables({"rows": rows})["new"] == [
        ["case", "cupymla", "roofline", "% of roofline"],
        ["1,2", "10.0", "5.0", "50%"],
    ]


def test_fields_that_are_left_out_or_not_plain_numbers():
    def shown(op, case):
        (_, line) = report.tables({"rows": [{"op": op, "case": case, "us": 1, "limit_us": 1, "peers": {}}]})[op]
        return line[:-3]

    assert shown("sparse", "8,8,6") == ["8", "8", "6", "fp8_grouped", "2,048"]
    assert shown("sparse", "4096") == ["1", "128", "4,096", "bfloat16", "2,048"]
    assert shown("sparse", "9,64,1,fp8_grouped,500") == ["9", "64", "1", "fp8_grouped", "500"]
    assert shown("sample", "1,0,0.95") == ["1", "0", "0.95", "129,280", "float32"]
    assert shown("decode", "1,2,3,~6000") == ["1", "2", "3", "~6,000"]
    assert shown("attention", "2,16,2500+700") == ["2", "16", "2,500 + 700"]


def test_a_setting_that_failed_leaves_a_gap():
    compared = {"prolog_variations": {"8": {"b": 2}, "16": {"a": 1, "b": 3}}}
    table = report.tables({"rows": [], "comparisons": compared})["prolog_variations"]
    assert table == [["tokens", "b", "a"], ["8", "2.0", ""], ["16", "3.0", "1.0"]]


def part(op, case, us=1, peers=()):
    return {"rows": [{"op": op, "case": case, "us": us, "limit_us": 1, "peers": dict.fromkeys(peers, 2)}]}


def measured(op, *cases, us=1):
    return [event for case in cases for event in (worker.Turn(op, case), part(op, case, us))]


def saved(path):
    return [(row["op"], row["case"], row["us"]) for row in json.loads(read(path))["rows"]]


def test_a_run_replaces_its_own_tables_or_cases_and_keeps_the_rest(tmp_path):
    output = tmp_path / "new" / "run.json"
    compared = [worker.Turn("c", "1"), {"comparisons": {"c": {"1": {"x": 1}}}}]
    runs.record(
        [{"versions": {"vllm": "1"}}, *measured("a", "1", "2"), *measured("b", "1", "2"), *compared], "G", output
    )
    runs.record([{"versions": {"flashinfer": "2"}}, *measured("a", "3", us=5)], "G", output)
    runs.record(measured("b", "2", us=7), "G", output, whole_tables=False)
    assert saved(output) == [("b", "1", 1), ("a", "3", 5), ("b", "2", 7)]
    whole = json.loads(read(output))
    assert (whole["versions"], whole["comparisons"]) == ({"vllm": "1", "flashinfer": "2"}, {"c": {"1": {"x": 1}}})

    failing = [worker.Turn("a", "3"), worker.Failure("no"), worker.Turn("c", "1")]
    assert runs.record(failing, "G", output, whole_tables=False) == ["no"]
    assert (saved(output), json.loads(read(output))["comparisons"]) == ([("b", "1", 1), ("b", "2", 7)], {})
    with pytest.raises(SystemExit, match="another GPU"):
        runs.record(measured("b", "1"), "H", output)


def test_a_run_that_is_cut_short_keeps_what_it_has_measured(tmp_path):
    def events():
        yield from measured("a", "1")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        runs.record(events(), "G", tmp_path / "run.json")
    assert saved(tmp_path / "run.json") == [("a", "1", 1)]


def test_parts_are_added_without_a_gpu(tmp_path):
    pytest.importorskip("rich"), pytest.importorskip("matplotlib")
    runs.record([{"versions": {"vllm": "1"}}, *measured("a", "1"), *measured("b", "1")], "G", tmp_path / "all.json")
    runs.record([{"versions": {"vllm": "2"}}, *measured("a", "2")], "G", tmp_path / "part.json")
    command = [sys.executable, "-m", "benchmarks", "--add", "part.json", "--output", "all.json"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "scripts"]))}
    assert "measured with vllm 1" in subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert saved(tmp_path / "all.json") == [("b", "1", 1), ("a", "2", 1)]


def dying(deaths, reporter):
    """Measures two cases of two ops against the peers X and Y, but ends its process at each of `deaths`."""

    def survives(*place):
        return place not in deaths or os._exit(1)

    survives()
    for op, case in ((op, case) for op in "ab" for case in "12"):
        if reporter.begins(op, case) and survives(op, case):
            peers = [name for name in "XY" if reporter.lets_run(name) and survives(op, case, name)]
            reporter.measured(part(op, case, peers=peers))


def test_a_run_outlives_a_peer_or_a_case_that_ends_the_process(tmp_path):
    work = functools.partial(dying, {("a", "1", "X"), ("b", "1")})
    failures = runs.record(worker.events(work), "G", tmp_path / "run.json")
    assert failures == ["a 1: X ended the process, and is left out of this table", "b 1: the process ended"]
    rows = [(row["op"], row["case"], [*row["peers"]]) for row in json.loads(read(tmp_path / "run.json"))["rows"]]
    assert rows == [("a", "1", ["Y"]), ("a", "2", ["Y"]), ("b", "2", ["X", "Y"])]


def test_a_run_that_cannot_start_is_not_tried_again(tmp_path):
    failures = runs.record(worker.events(functools.partial(dying, {()})), "G", tmp_path / "run.json")
    assert (failures, [*tmp_path.iterdir()]) == (["the run ended before a case began"], [])


def test_the_checks_of_adjust_logits_and_logprobs_pass_only_right_results():
    torch = pytest.importorskip("torch")
    pytest.importorskip("cupy")
    from benchmarks.logits import ADJUST_CASES, LOGPROBS_CASES, Adjust, Logprobs
    from benchmarks.peers import plain_torch

    for case in ADJUST_CASES:
        work = Adjust(case, 1000, "cpu")
        work.check("ours", out := work.ours(work.copies[0])())
        for wrong in (out + 1e-3, out.nan_to_num(neginf=torch.nan), work.copies[0]):
            with pytest.raises(ArithmeticError):
                work.check("wrong", wrong)
    for case in LOGPROBS_CASES:
        work = Logprobs(case, 1000, "cpu")
        work.check("torch", plain_torch.CALLS[Logprobs]["torch"](work, work.copies[0])())
        work.check("ours", out := work.ours(work.copies[0])())
        wrongs = {"chosen": out.chosen * torch.nan, "top_tokens": out.top_tokens.flip(1), "top_values": -out.top_values}
        for name in wrongs if work.top else ["chosen"]:
            with pytest.raises(ArithmeticError):
                work.check("wrong", out._replace(**{name: wrongs[name]}))


def test_the_groups_of_the_shared_prefix_cases():
    pytest.importorskip("torch"), pytest.importorskip("cupy")
    from benchmarks.decode import shared_columns

    table, leaders = shared_columns("4x16+8", 5, 2)
    assert sorted(np.unique(leaders, return_counts=True)[1]) == [8, 16, 16, 16, 16]
    assert np.array_equal(np.unique(table), np.arange((4 + 8) * 5 + 72 * 2))
    assert np.array_equal(table[leaders >= 0, :5], table[leaders[leaders >= 0], :5])
    assert not shared_columns("64", 5, 2)[1].any()
