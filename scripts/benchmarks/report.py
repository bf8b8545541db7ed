"""From the measurements to the tables and the plot of the docs."""

from __future__ import annotations

import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .results import Results

Table = list[list[str]]

_DECODE = "batch", "heads", "new tokens", "length", "dtype"
_ATTENTION = "batch", "heads", "length", "key width", "value width"
_PREFILL = "heads", "new tokens", "cached tokens"
CASE_COLUMNS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("decode", "decode_portable", "decode_fp8", "decode_variations", "decode_formats"), _DECODE),
    **dict.fromkeys(("attention", "attention_widths", "attention_portable"), _ATTENTION),
    **dict.fromkeys(("prefill", "prefill_forms"), _PREFILL),
    **dict.fromkeys(("prolog", "prolog_variations"), ("tokens",)),
    **dict.fromkeys(("decode_fp8_exact", "indexer", "indexer_variations"), _DECODE),
    "decode_sweep": ("batch", "heads", "new tokens", "median length", "dtype"),
    "shared_prefix": ("batch", "heads", "shared tokens", "own tokens"),
    "sparse": ("batch", "heads", "new tokens", "format", "picks"),
    "sparse_prefill": ("new tokens", "heads", "length"),
    "sparse_v4": ("tokens", "heads", "picks"),
    "top_k": ("rows", "length"),
    "merge": ("tokens", "heads", "width"),
    "gather": ("tokens", "format"),
    "layer": ("batch", "length"),
    "gemm_fp8": ("outputs", "inputs", "tokens"),
    "layer_fp8": ("batch", "new tokens", "length"),
    **dict.fromkeys(("layer_v4", "layer_v4_million"), ("compress ratio", "batch", "new tokens", "length")),
    "softmax": ("rows",),
    **dict.fromkeys(("sample", "sample_portable", "sample_trained"), ("rows", "top-k", "top-p", "vocabulary", "dtype")),
    "accept": ("requests",),
    "adjust_logits": ("rows", "prompt tokens", "output tokens", "dtype"),
    "logprobs": ("rows", "top", "dtype"),
    "transfer": ("call", "layers", "tokens", "format"),
    "vllm": ("model", "step", "batch", "length"),
    **dict.fromkeys(("models", "hf_static"), ("attention of", "batch", "context")),
}
"""What the comma-separated fields of each table's cases mean. A case may leave out the last ones."""
_USUAL = {
    "sparse": {"format": "fp8_grouped", "picks": "2048"},
    "attention_portable": {"key width": "192", "value width": "128"},
    **{op: {"vocabulary": "129280", "dtype": "float32"} for op in ("sample", "sample_portable")},
}
"""What is shown for those that are left out."""

_HEADLINES = {
    "vllm": ("whole steps in vLLM", "its own MLA back ends"),
    "decode": ("`decode`", "FlashMLA, FlashAttention-3, FlashInfer"),
    "decode_sweep": ("`decode`, random workloads", "the same three"),
    "shared_prefix": ("`decode` on a shared prefix", "the plain decode of the same three"),
    "decode_fp8": ("`decode` on an fp8 cache, with `fp8_queries`", "FlashMLA, FlashInfer"),
    "decode_fp8_exact": ("`decode` on an fp8 cache, with exact queries", "the same two"),
    "sparse": ("`sparse_decode`", "FlashMLA, FlashAttention-3, FlashInfer"),
    "sparse_prefill": ("`sparse_decode` on a prompt", "FlashMLA, FlashAttention-3"),
    "sparse_v4": ("`sparse_decode` as in DeepSeek-V4", "FlashMLA"),
    "indexer": ("`select_slots`", "DeepGEMM with vLLM's top-k"),
    "top_k": ("`select_top_k`", "vLLM, torch"),
    "attention": ("`attention`", "FlashAttention-3, cuDNN"),
    "decode_portable": ("`decode`, the kernel for other GPUs", "FlashInfer's for them"),
    "attention_portable": ("`attention`, the kernel for other GPUs", "FlashAttention-2"),
    "prefill": ("`prefill`", "the same steps in torch with FlashAttention-3"),
    "prolog": ("`prolog`", "torch.compile"),
    "gemm_fp8": ("GEMMs on fp8 weights", "DeepGEMM, cuBLASLt"),
    "layer_fp8": ("a whole DeepSeek-V3 layer on fp8 weights", "the same layer of vLLM's kernels"),
    "layer_v4": ("a whole DeepSeek-V4 layer", "the same layer of vLLM's kernels"),
    "hf_static": ("`generate` on a static cache", "the unpatched model, eager and compiled"),
    "sample": ("`sample`", "FlashInfer"),
    "accept": ("`accept`", "FlashInfer"),
    "adjust_logits": ("`adjust_logits`", "vLLM"),
    "logprobs": ("`logprobs`", "vLLM, torch"),
}
"""The rows of the README's table: what it calls an operation, and its peers."""


def _rows(results: Results, op: str) -> list[dict[str, Any]]:
    return [row for row in results["rows"] if row["op"] == op]


def _peers(rows: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row["peers"]))


def _time(us: float) -> str:
    return f"{us:.1f}" if us < 1000 else f"{us:,.0f}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _speed_ups(rows: list[dict[str, Any]]) -> list[float]:
    return [min(row["peers"].values()) / row["us"] for row in rows if row["peers"]]


def _readable(field: str) -> str:
    if not re.fullmatch(r"[\d~+]+", field):
        return {"skew": "skewed"}.get(field, field)
    return re.sub(r"\d+", lambda number: f"{int(number[0]):,}", field).replace("+", " + ")


def _fields(op: str, case: str) -> list[str]:
    if op == "sparse" and "," not in case:  # a prefill of that many queries
        case = f"1,128,{case},bfloat16"
    fields = (case.replace("~", "") if op == "decode_sweep" else case).split(",")
    if op in _USUAL:
        fields += [_USUAL[op].get(name, "") for name in CASE_COLUMNS[op][len(fields) :]]
    return [_readable(each) for each in fields]


def _cases(op: str, cases: list[str]) -> Table:
    """The left part of a table: a named column for each field of its cases."""
    rows, names = [_fields(op, case) for case in cases], CASE_COLUMNS.get(op, ())
    width = max(map(len, rows))
    if width > len(names):
        return [["case"], *([case] for case in cases)]
    return [list(names[:width]), *(row + [""] * (width - len(row)) for row in rows)]


def _race(op: str, rows: list[dict[str, Any]]) -> Table:
    peers, table = _peers(rows), _cases(op, [row["case"] for row in rows])
    table[0] += ["cupymla", *peers, "roofline", "% of roofline", "speed-up"]
    for line, row in zip(table[1:], rows, strict=True):
        times = [_time(row["peers"][name]) if name in row["peers"] else "" for name in peers]
        line += [_time(row["us"]), *times, _time(row["limit_us"]), f"{row['limit_us'] / row['us']:.0%}"]
        line.append(f"{_speed_ups([row])[0]:.2f}" if row["peers"] else "")
    if len(speed_ups := _speed_ups(rows)) > 1:
        table.append(["geometric mean", *[""] * (len(table[0]) - 2), f"{statistics.geometric_mean(speed_ups):.2f}"])
    return table if peers else [line[:-1] for line in table]


def _comparison(op: str, cases: dict[str, dict[str, float]], show: Callable[[float], str] = _time) -> Table:
    table, settings = _cases(op, list(cases)), list(dict.fromkeys(each for row in cases.values() for each in row))
    table[0] += [re.sub(r"^(\d+)\+(\d+)$", r"latent \1, RoPE \2", each) for each in settings]
    for line, figures in zip(table[1:], cases.values(), strict=True):
        line += [show(figures[each]) if each in figures else "" for each in settings]
    return table


def tables(results: Results) -> dict[str, Table]:
    """Those of the performance page, each with its header first."""
    made = {op: _race(op, _rows(results, op)) for op in dict.fromkeys(row["op"] for row in results["rows"])}
    made |= {name: _comparison(name, cases) for name, cases in results.get("comparisons", {}).items()}
    if "models" in results:
        made["models"] = _comparison("models", results["models"], _figure)
    if "host" in results:
        made["host"] = [["what", "cost"], *([name, _figure(value)] for name, value in results["host"].items())]
    return made


def means(results: Results) -> dict[str, float]:
    """The geometric mean of the speed-ups in each table that has peers."""
    raced = dict.fromkeys(row["op"] for row in results["rows"] if row["peers"])
    return {op: statistics.geometric_mean(_speed_ups(_rows(results, op))) for op in raced}


def headlines(results: Results) -> dict[str, Table]:
    """The README's table."""
    table = [["Operation", "Peers", "Cases", "Speed-up (geometric mean)", "Lowest", "Highest"]]
    for op, words in _HEADLINES.items():
        if speed_ups := _speed_ups(_rows(results, op)):
            figures = statistics.geometric_mean(speed_ups), min(speed_ups), max(speed_ups)
            table.append([*words, str(len(speed_ups)), *(f"{each:.2f}" for each in figures)])
    return {"headlines": table}


def markdown(table: Table) -> str:
    """Columns of words are aligned left, and those of numbers right."""
    header, *rows = table
    cells = zip(*(row for row in rows if row[0] != "geometric mean"), strict=True)
    rule = ["---" if all(re.match(r"[A-Za-z`]|\d+ [a-z]", each) for each in column) else "--:" for column in cells]
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *rows))


def with_tables(page: str, named: dict[str, Table]) -> str:
    """A Markdown page, with each table written between `<!-- name -->` and `<!-- end -->`."""

    def filled(found: re.Match[str]) -> str:
        return f"<!-- {found[1]} -->\n{markdown(named[found[1]])}<!-- end -->" if found[1] in named else found[0]

    return re.sub(r"(?s)<!-- (\w+) -->\n.*?<!-- end -->", filled, page)


_COLOURS = {"cupymla": "#1b7f4b", "FlashMLA": "#4c6a92", "FA3": "#93a7c4", "FlashInfer": "#c9b27c", "cuDNN": "#b58a9b"}


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = {op: rows for op in ("decode", "attention") if (rows := _rows(results, op))}
    if not panels:
        return
    figure, bars = Figure(figsize=(14, 3.8 * len(panels)), layout="constrained"), {}
    grid = figure.subplots(len(panels), squeeze=False)
    for axes, (op, rows) in zip(grid[:, 0], panels.items(), strict=True):
        names = ["cupymla", *_peers(rows)]
        width = 0.8 / len(names)
        for index, name in enumerate(names):
            times = [{"cupymla": row["us"], **row["peers"]}.get(name, float("inf")) for row in rows]
            shares = [100 * row["limit_us"] / us for row, us in zip(rows, times, strict=True)]
            places = [place - 0.4 + (index + 0.5) * width for place in range(len(rows))]
            bars[name] = axes.bar(places, shares, width, color=_COLOURS[name])
        # The labels form a table under the bars, whose rows are named by a tick at the left edge.
        labels = ["\n".join(line) for line in _cases(op, [row["case"] for row in rows])]
        axes.set_xticks([-0.6, *range(len(rows))], labels, multialignment="center")
        axes.get_xticklabels()[0].set(horizontalalignment="right", multialignment="right", fontweight="bold")
        axes.tick_params(axis="x", length=0, pad=6, labelsize=8)
        axes.set(title=op, xlim=(-0.6, len(rows) - 0.4))
        axes.set_ylabel(f"% of the roofline (higher is faster)\n{results['device']}")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(bars.values(), bars.keys(), frameon=False, ncols=len(bars), loc="outside upper center")
    figure.savefig(path, dpi=100)
