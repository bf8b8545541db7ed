"""Launches sampling.cu and accept.cu, and summarise.cu before them."""

from __future__ import annotations

from ..runtime import ITEM_BYTES, Array, ExecContext, toolkit
from ..specs.requests import Drafts, Requests, Verdict
from . import inputs, settings, views
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import Value, struct_named

_THREADS, _SUMMARY_WARPS, _GROUP_TOKENS = 1024, 8, 512
_SAMPLING_ARGS, _ACCEPT_ARGS, _REQUESTS = map(struct_named, ("SamplingArgs", "AcceptArgs", "Requests"))


def _by_rows(file: str, target: Target, dtype: str, **own: object) -> Module:
    """A longer list would leave L1 too small for the loads in flight."""
    listed = 45 if target.hopper else 22
    return loader.module(
        file, target, T=dtype, GROUP_TOKENS=_GROUP_TOKENS, THREADS=_THREADS, SHARED_BYTES=4 * _THREADS * listed,
        **own,
    )  # fmt: skip


def module(target: Target, dtype: str = "float32") -> Module:
    return _by_rows("sampling/sampling.cu", target, dtype)


def accept_module(target: Target, dtype: str = "float32", draft_dtype: str = "float32") -> Module:
    return _by_rows("sampling/accept.cu", target, dtype, DRAFT_T=draft_dtype)


def summaries_module(target: Target, dtype: str = "float32") -> Module:
    shape = {"GROUP_TOKENS": _GROUP_TOKENS, "THREADS": 32 * _SUMMARY_WARPS}
    return loader.module("sampling/summarise.cu", target, T=dtype, **shape)


DEFAULT = module(Target()), accept_module(Target()), summaries_module(Target())


def _requests(ctx: ExecContext, requests: Requests, blocks: int) -> Value:
    """Where the `blocks` that take the rows would leave much of the GPU idle, this first has them summarised."""
    logits, vocabulary = requests.logits, settings.vocabulary(requests.logits)
    reals, whole = ("temperature", "top_p", "min_p", "uniforms"), ("top_k", "greedy", "seeds", "offsets", "seeded")
    placed = inputs.placed(ctx, *(getattr(requests, name) for name in reals + whole))
    given = {
        name: settings.reals(ctx, each) if name in reals else settings.whole(ctx, each)
        for name, each in zip(reals + whole, placed, strict=True)
    }
    rows, groups = logits.shape[0] * logits.shape[1], -(-vocabulary // _GROUP_TOKENS)
    multiprocessors = toolkit.multiprocessors(ctx.device)
    spreads = 2 * blocks <= multiprocessors and rows <= 2 * multiprocessors and groups > _THREADS // 32
    # Loaded in any case, so that no later batch has to wait for the compiler.
    summarise = summaries_module(loader.target_of(ctx.device), logits.dtype).kernel("summarise", ctx.device)
    made = _REQUESTS(
        logits=views.tensor(inputs.long_rows(ctx, logits)),
        summaries=ctx.empty((rows, groups, 2), "float32") if spreads else None,
        **given,
        fresh_seed=requests.fresh_seed,
        rows_each=logits.shape[1],
        vocabulary=vocabulary,
    )
    if spreads:
        summarise.launch(ctx, rows * -(-groups // _SUMMARY_WARPS), requests=made)
    return made


def _each_row(ctx: ExecContext, name: str, requests: Requests, **outputs: Array | None) -> None:
    logits = requests.logits
    if rows := logits.shape[0] * logits.shape[1]:
        groups_each = -(-logits.shape[2] // (_THREADS // 32 * _GROUP_TOKENS))
        each = max(min(toolkit.multiprocessors(ctx.device) // rows, groups_each), 1) if name == "softmax" else 1
        args = _SAMPLING_ARGS(requests=_requests(ctx, requests, rows), **outputs, blocks_each=each)
        module(loader.target_of(ctx.device), logits.dtype).kernel(name, ctx.device).launch(ctx, rows * each, args=args)


def softmax(ctx: ExecContext, requests: Requests, out: Array) -> None:
    _each_row(ctx, "softmax", requests, probabilities=out, tokens=None, log_probabilities=None)


def sample(ctx: ExecContext, requests: Requests, tokens: Array, logprobs: Array | None) -> None:
    _each_row(ctx, "sample", requests, probabilities=None, tokens=tokens, log_probabilities=logprobs)


def accept(ctx: ExecContext, requests: Requests, drafts: Drafts, verdict: Verdict) -> None:
    logits, drafted = requests.logits, drafts.probabilities
    if not logits.shape[0]:
        return
    given = _requests(ctx, requests, logits.shape[0])
    candidates, parents = map(views.table, inputs.integers(ctx, drafts.candidates, drafts.parents))
    verify_lens, prefix_lens = inputs.placed(ctx, drafts.verify_lens, drafts.prefix_lens)
    args = _ACCEPT_ARGS(
        requests=given,
        draft_probs=views.tensor(drafted and inputs.long_rows(ctx, drafted)),
        candidates=candidates,
        parents=parents,
        verify_lens=settings.whole(ctx, verify_lens),
        prefix_lens=settings.whole(ctx, prefix_lens),
        num_correct=verdict.num_correct,
        trimmed=verdict.trimmed,
        commit_lens=verdict.commit_lens,
        path=verdict.path,
        bonus=verdict.bonus,
        log_probabilities=verdict.logprobs,
        seq_lens=verdict.seq_lens,
        length_bytes=ITEM_BYTES[verdict.seq_lens.dtype] if verdict.seq_lens else 0,
    )
    kernels = accept_module(loader.target_of(ctx.device), logits.dtype, drafted.dtype if drafted else "float32")
    kernels.kernel("accept", ctx.device).launch(ctx, logits.shape[0], args=args)
