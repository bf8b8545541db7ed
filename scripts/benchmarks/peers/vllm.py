"""vLLM's top-k kernels, alone and on the scores that its DeepGEMM makes."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..prefill import Call
from ..selection import Indexer, Positions, TopK
from ..sparse import PICKS
from .base import Calls, serves

KERNELS = "cooperative", "persistent", "per row, decode", "per row, prefill"


@functools.cache
def _scratch(kernel: str) -> torch.Tensor:
    return torch.zeros(1 << 20, dtype=torch.uint8, device="cuda")


def _selector(kernel: str, lens: torch.Tensor, longest: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """From scores to the positions of the best among each row's first `lens`."""
    serves(kernel != "cooperative" or len(lens) <= 64)
    ops, rows, starts, scratch = torch.ops._C, len(lens), torch.zeros_like(lens), _scratch(kernel)

    def select(scores: torch.Tensor) -> torch.Tensor:
        out = lens.new_empty(rows, PICKS)
        if kernel == "per row, decode":
            ops.top_k_per_row_decode(scores, 1, lens, out, rows, *scores.stride(), PICKS)
        elif kernel == "per row, prefill":
            ops.top_k_per_row_prefill(scores, starts, lens, out, rows, *scores.stride(), PICKS)
        else:
            getattr(ops, f"{kernel}_topk")(scores, lens, out, scratch, PICKS, longest)
        return out

    return select


def _top_k(kernel: str, work: TopK, scores: torch.Tensor) -> Call:
    return functools.partial(_selector(kernel, work.lens, scores.shape[1]), scores)


@functools.cache
def import_deep_gemm(file: Path) -> Any:
    """Imported by its file, since the folder around it holds other packages, which would hide installed ones."""
    spec = importlib.util.spec_from_file_location("deep_gemm", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.set_pdl(True)  # as vLLM does
    return module


def _scorer(deep_gemm: Any, work: Indexer, pool: torch.Tensor) -> Call:
    if work.is_prompt:  # vLLM first gathers a prompt's keys from their pages, which is not counted
        serves(work.batch == 1)
        arguments = (work.q, None), work.keys_of(0), work.weights, torch.zeros_like(work.lens), work.lens, work.length
        return functools.partial(deep_gemm.fp8_fp4_mqa_logits, *arguments)
    q, lens = (each.unflatten(0, (work.batch, -1)) for each in (work.q, work.lens))
    plan = deep_gemm.get_paged_mqa_logits_metadata(lens, 64, torch.cuda.get_device_properties().multi_processor_count)
    return lambda: deep_gemm.fp8_fp4_paged_mqa_logits(
        (q, None), pool, work.weights, lens, work.table, plan, work.length
    )


def _indexer(file: Path, kernel: str, work: Indexer, pool: torch.Tensor) -> Callable[[], Positions]:
    select, scores = _selector(kernel, work.lens, work.length), _scorer(import_deep_gemm(file), work, pool)
    return lambda: Positions(select(scores()))


CALLS: Calls = {TopK: {f"vLLM ({kernel})": functools.partial(_top_k, kernel) for kernel in KERNELS}}


def indexer_calls(file: Path) -> Calls:
    """`file` is DeepGEMM's `__init__.py`."""
    return {Indexer: {f"DeepGEMM + vLLM ({kernel})": functools.partial(_indexer, file, kernel) for kernel in KERNELS}}
