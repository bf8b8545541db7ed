"""The other libraries, where they are present. Their planning is done before the timing, if it can be."""

from __future__ import annotations

import collections
import functools
import importlib.util
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .decode import LATENT, ROPE, SCALE, Portable, SharedPrefix, Workload
from .prefill import NOPE, VALUE, Attention, Call, Merge, Prefill
from .prolog import Layer, Prolog, in_torch
from .sampling import TEMPERATURE, Accept, Sample, Softmax
from .sparse import PICKS, Fp8, Sparse, TopK


def _flashmla(work: Workload, pool: torch.Tensor) -> Call:
    q = work.q.unflatten(0, (work.batch, work.queries))
    run = functools.partial(
        torch.ops._flashmla_C.dense_decode_fwd, q, pool[:, :, None], LATENT, work.seq_lens, work.table, SCALE, True
    )
    plan = run(None, None, None)[2:]
    return lambda: run(*plan, None)[0]


def _flashmla_fp8(work: Fp8, pool: torch.Tensor) -> Call:
    paged, ops, one = work.paged, torch.ops._flashmla_extension_C, torch.ones(1, device="cuda")
    q, rows = (
        paged.q.unflatten(0, (paged.batch, -1)).to(torch.float8_e4m3fn),
        pool.view(torch.float8_e4m3fn)[:, :, None],
    )
    plan = ops.get_mla_decoding_metadata_dense_fp8(paged.seq_lens, paged.queries * paged.heads, 1)
    return lambda: ops.fwd_kvcache_mla_fp8(q, rows, LATENT, paged.seq_lens, paged.table, SCALE, True, *plan, one, one)[
        0
    ]


def _flashmla_sparse(work: Sparse, slots: torch.Tensor) -> Call:
    """It reads the very pool that we wrote."""
    ops = torch.ops._flashmla_C
    if work.cache.format == "bfloat16":
        rows = work.pool.view(torch.bfloat16).flatten(0, 1)[:, None]
        return lambda: ops.sparse_prefill_fwd(work.q, rows, slots[:, None], SCALE, LATENT, None, None, None)[0]
    data = (
        work.q.unflatten(0, (work.batch, -1)),
        work.pool[:, :, None],
        slots.unflatten(0, (work.batch, -1)),
        None,
        None,
    )
    plan = ops.sparse_decode_fwd(*data, *[None] * 5, LATENT, SCALE, None)[2:]
    return lambda: ops.sparse_decode_fwd(*data, *plan, *[None] * 3, LATENT, SCALE, None)[0]


@functools.cache
def _compiled(function: Callable[..., Any]) -> Any:
    return torch.compile(function, dynamic=False, fullgraph=True)


def _flashmla_layer(work: Layer, pool: torch.Tensor) -> Call:
    before, after, rows = _compiled(Layer.before), _compiled(Layer.after), pool.flatten(0, 1)
    rest = pool[:, :, None], LATENT, work.paged.seq_lens, work.paged.table, SCALE, True
    attend = torch.ops._flashmla_C.dense_decode_fwd
    plan = attend(before(work, rows)[:, None], *rest, None, None, None)[2:]
    return lambda: after(work, attend(before(work, rows)[:, None], *rest, *plan, None)[0][:, 0])


def _fa3(q: Any, k: Any, v: Any, cu_q: Any, most: tuple[int, int], causal: bool = True, **optional: Any) -> Any:
    """Its forward operator, which gives (out, lse [heads, tokens], ...). `most` bounds queries and keys."""
    qv, cu_k, lengths, table = map(optional.get, ("qv", "cu_k", "lengths", "table"))
    layout = cu_q, cu_k, None, None, lengths, *most, table, *[None] * 8
    softmax = SCALE, causal, -1, -1, 0.0  # no window and no cap
    defaults = True, None, 1 if table is None else 0, None, 0, None, 1, 0, None  # in decode it chooses its own splits
    return torch.ops._vllm_fa3_C.fwd(q, k, v, None, None, qv, None, *layout, *softmax, *defaults)


def _fa3_decode(work: Workload, pool: torch.Tensor) -> Call:
    # The rope parts go in as its queries and keys, and the latent queries as its `qv`.
    (q_latent, q_rope), (latent, rope) = (each.split([LATENT, ROPE], -1) for each in (work.q, pool[:, :, None]))
    most, paging = (work.queries, max(work.lengths)), {"lengths": work.seq_lens, "table": work.table}
    return lambda: _fa3(q_rope, rope, latent, work.cu_q_lens, most, True, qv=q_latent, **paging)[0]


def _fa3_attention(work: Attention) -> Call:
    return lambda: _fa3(work.q, work.k, work.v, work.totals, (work.length,) * 2, cu_k=work.totals)[0]


def _cudnn_attention(work: Attention) -> Call:
    dense = [each.unflatten(0, (work.batch, -1)).transpose(1, 2) for each in (work.q, work.k, work.v)]

    def call() -> torch.Tensor:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(*dense, is_causal=True, scale=SCALE).transpose(1, 2)

    return call


def _fa3_prefill(work: Prefill) -> Call:
    """Our steps in torch, in rounds of 16,384, as near our default as whole pages are. It merges in bfloat16."""
    edges = [*range(0, work.cached, 16384), work.cached, work.length]
    spans = list(itertools.pairwise(edges))
    cu_q, *cu_ks = (torch.tensor([0, n], dtype=torch.int32).cuda() for n in (work.new, *(b - a for a, b in spans)))

    def attend(start: int, end: int, cu_k: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        latent, rope = work.pool[work.table[0, start // 64 : end // 64]].flatten(0, 1).split([LATENT, ROPE], -1)
        k, v = (latent @ work.kv_b_proj.flatten(0, 1).T).unflatten(1, (work.heads, -1)).split([NOPE, VALUE], -1)
        k = torch.cat([k, rope[:, None].expand(-1, work.heads, -1)], -1)
        out, lse, *_ = _fa3(work.q, k, v, cu_q, (work.new, end - start), end == work.length, cu_k=cu_k)
        return out, lse.T

    def call() -> torch.Tensor:
        parts = (attend(*span, cu_k) for span, cu_k in zip(spans, cu_ks, strict=True))
        out, lse = next(parts)
        for part, its_lse in parts:
            out.lerp_(part, torch.sigmoid(its_lse - lse)[..., None].to(out.dtype))
            lse = torch.logaddexp(lse, its_lse)
        return out

    return call


def _flashinfer_merge(work: Merge) -> Call:
    import flashinfer

    if work.sides[0][0].numel() > 8192:  # and the failure would be left for torch's next call to find
        raise ValueError("its launch fails, with a thread for every 8 elements of a token")
    return lambda: flashinfer.merge_state(*work.sides)[0]


@functools.lru_cache(maxsize=1)
def _flashinfer_plan(work: Workload) -> Any:
    import flashinfer

    scratch = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(
        scratch, backend="fa2" if isinstance(work, Portable) else "fa3"
    )
    cu_pages = torch.tensor([0, *work.page_counts]).cumsum(0).int().cuda()
    geometry = work.heads, LATENT, ROPE, work.page_size
    wrapper.plan(
        work.cu_q_lens, cu_pages, work.pages.cuda(), work.seq_lens, *geometry, True, SCALE, *[work.q.dtype] * 2
    )
    return wrapper


def _flashinfer(work: Workload, pool: torch.Tensor) -> Call:
    parts = *work.q.split([LATENT, ROPE], -1), *pool.split([LATENT, ROPE], -1)
    return functools.partial(_flashinfer_plan(work).run, *parts)


def _flashinfer_softmax(work: Softmax, logits: torch.Tensor) -> Call:
    import flashinfer

    return lambda: flashinfer.sampling.softmax(logits, TEMPERATURE)


def _flashinfer_sample(work: Sample, logits: torch.Tensor) -> Call:
    from flashinfer import sampling

    if work.top_k:
        return lambda: sampling.top_k_top_p_sampling_from_logits(logits, work.top_k, work.top_p, seed=1, offset=0)
    return lambda: sampling.top_p_sampling_from_probs(
        sampling.softmax(logits, work.temperature), work.top_p, seed=1, offset=0
    )


def _flashinfer_accept(work: Accept, data: tuple[torch.Tensor, ...]) -> Callable[[], Any]:
    from flashinfer import sampling

    logits, draft_probs, candidates = data
    drafts = candidates[:, 1:].int().contiguous()

    def call() -> Any:
        target = sampling.softmax(logits.flatten(0, 1), TEMPERATURE).view_as(logits)
        return sampling.chain_speculative_sampling(draft_probs, drafts, target, seed=1, offset=0)[0]

    return call


def _load(folder: Path | None, file: str) -> bool:
    library = folder and next(folder.rglob(file), None)
    if library:
        torch.ops.load_library(library)
    return bool(library)


def find(folder: Path | None) -> dict[type, dict[str, Callable[..., Call]]]:
    """By workload and name. `folder` holds, at any depth, the operator libraries of a vLLM wheel."""
    found: dict[type, dict[str, Callable[..., Call]]] = collections.defaultdict(dict)
    if _load(folder, "_flashmla_C.abi3.so"):
        found[Workload]["FlashMLA"] = _flashmla
        found[Layer]["torch.compile with FlashMLA"] = _flashmla_layer
        found[Sparse]["FlashMLA"] = _flashmla_sparse
    if _load(folder, "_flashmla_extension_C.abi3.so"):
        found[Fp8]["FlashMLA"] = _flashmla_fp8
    if _load(folder, "_vllm_fa3_C.abi3.so"):
        found[Workload]["FA3"], found[Attention]["FA3"] = _fa3_decode, _fa3_attention
        found[Prefill]["torch with FA3"] = _fa3_prefill
    if importlib.util.find_spec("flashinfer"):
        found[Workload]["FlashInfer"], found[Merge]["FlashInfer"] = _flashinfer, _flashinfer_merge
        found[Portable]["FlashInfer fa2"] = _flashinfer
        for workload, call in (
            (Softmax, _flashinfer_softmax),
            (Sample, _flashinfer_sample),
            (Accept, _flashinfer_accept),
        ):
            found[workload]["FlashInfer"] = call
    found[SharedPrefix] = found[Workload]
    found[Attention]["cuDNN"] = _cudnn_attention
    found[Prolog]["torch.compile"] = functools.partial(Prolog.theirs, function=_compiled(in_torch))
    found[Prolog]["torch"] = Prolog.theirs
    found[TopK]["torch"] = lambda work, scores: lambda: scores.topk(PICKS, sorted=False).indices
    return found
