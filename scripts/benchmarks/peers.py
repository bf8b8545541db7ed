"""The other libraries' decode, where they are present. Their planning is done before the timing, if it can be."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .decode import LATENT, ROPE, SCALE, Contender, Workload


def _flashmla(work: Workload, pool: torch.Tensor) -> Callable[[], torch.Tensor]:
    q = work.q.unflatten(0, (work.batch, work.queries))
    run = functools.partial(
        torch.ops._flashmla_C.dense_decode_fwd, q, pool[:, :, None], LATENT, work.seq_lens, work.table, SCALE, True
    )
    plan = run(None, None, None)[2:]
    return lambda: run(*plan, None)[0]


def _flash_attention_3(work: Workload, pool: torch.Tensor) -> Callable[[], torch.Tensor]:
    # The rope parts go in as its queries and keys, and the latent queries as its `qv`.
    rows, unused = pool[:, :, None], None
    tensors = work.q[..., LATENT:], rows[..., LATENT:], rows[..., :LATENT], unused, unused, work.q[..., :LATENT], unused
    lengths = work.cu_q_lens, unused, unused, unused, work.seq_lens, work.queries, max(work.lengths), work.table
    softmax = SCALE, True, -1, -1, 0.0  # causal, with no window and no cap
    defaults = True, unused, 0, unused, 0, unused, 1, 0, unused  # it chooses its own splits
    return lambda: torch.ops._vllm_fa3_C.fwd(*tensors, *lengths, *[unused] * 8, *softmax, *defaults)[0]


@functools.lru_cache(maxsize=1)
def _flashinfer_plan(work: Workload) -> Any:
    import flashinfer

    scratch = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(scratch, backend="fa3")
    cu_pages = torch.tensor([0, *work.page_counts]).cumsum(0).int().cuda()
    geometry = work.heads, LATENT, ROPE, work.page_size
    wrapper.plan(
        work.cu_q_lens, cu_pages, work.pages.cuda(), work.seq_lens, *geometry, True, SCALE, *[work.q.dtype] * 2
    )
    return wrapper


def _flashinfer(work: Workload, pool: torch.Tensor) -> Callable[[], torch.Tensor]:
    parts = *work.q.split([LATENT, ROPE], -1), *pool.split([LATENT, ROPE], -1)
    return functools.partial(_flashinfer_plan(work).run, *parts)


def find(folder: Path | None) -> dict[str, Contender]:
    """`folder` holds, at any depth, the operator libraries of a vLLM wheel."""
    found: dict[str, Contender] = {}
    for name, file, contender in (
        ("FlashMLA", "_flashmla_C.abi3.so", _flashmla),
        ("FA3", "_vllm_fa3_C.abi3.so", _flash_attention_3),
    ):
        if folder and (library := next(folder.rglob(file), None)):
            torch.ops.load_library(library)
            found[name] = contender
    if importlib.util.find_spec("flashinfer"):
        found["FlashInfer"] = _flashinfer
    return found
