"""Launches sampling.cu and accept.cu."""

from __future__ import annotations

from ..runtime import ITEM_BYTES, Array, ExecContext
from ..specs.requests import Drafts, Requests, Verdict
from . import clusters, inputs, settings, views
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import Value, struct_named

_SAMPLING_ARGS, _ACCEPT_ARGS, _REQUESTS = map(struct_named, ("SamplingArgs", "AcceptArgs", "Requests"))


def module(target: Target, dtype: str = "float32") -> Module:
    return clusters.module("sampling/sampling.cu", target, dtype)


def accept_module(target: Target, dtype: str = "float32", draft_dtype: str = "float32") -> Module:
    return clusters.module("sampling/accept.cu", target, dtype, DRAFT_T=draft_dtype)


DEFAULT = module(Target()), accept_module(Target())


def _requests(ctx: ExecContext, requests: Requests) -> Value:
    rows_each, vocabulary = requests.logits.shape[1], settings.vocabulary(requests.logits)
    reals, whole = ("temperature", "top_p", "min_p", "uniforms"), ("top_k", "greedy", "seeds", "offsets", "seeded")
    placed = inputs.placed(ctx, *(getattr(requests, name) for name in reals + whole))
    given = {
        name: settings.reals(ctx, each) if name in reals else settings.whole(ctx, each)
        for name, each in zip(reals + whole, placed, strict=True)
    }
    logits = views.tensor(clusters.rows(ctx, requests.logits))
    return _REQUESTS(logits=logits, **given, fresh_seed=requests.fresh_seed, rows_each=rows_each, vocabulary=vocabulary)


def _each_row(ctx: ExecContext, name: str, requests: Requests, **outputs: Array | None) -> None:
    logits = requests.logits
    if count := logits.shape[0] * logits.shape[1]:
        args = _SAMPLING_ARGS(requests=_requests(ctx, requests), **outputs)
        kernels = module(loader.target_of(ctx.device), logits.dtype)
        clusters.launch(ctx, kernels, name, count, logits.shape[2] * ITEM_BYTES[logits.dtype], args)


def softmax(ctx: ExecContext, requests: Requests, out: Array) -> None:
    _each_row(ctx, "softmax", requests, probabilities=out, tokens=None, log_probabilities=None)


def sample(ctx: ExecContext, requests: Requests, tokens: Array, logprobs: Array | None) -> None:
    _each_row(ctx, "sample", requests, probabilities=None, tokens=tokens, log_probabilities=logprobs)


def accept(ctx: ExecContext, requests: Requests, drafts: Drafts, verdict: Verdict) -> None:
    logits, drafted = requests.logits, drafts.probabilities
    if not logits.shape[0]:
        return
    row_bytes, given = logits.shape[2] * ITEM_BYTES[logits.dtype], _requests(ctx, requests)
    candidates, parents = map(views.table, inputs.integers(ctx, drafts.candidates, drafts.parents))
    verify_lens, prefix_lens = inputs.placed(ctx, drafts.verify_lens, drafts.prefix_lens)
    args = _ACCEPT_ARGS(
        requests=given,
        draft_probs=views.tensor(drafted and clusters.rows(ctx, drafted)),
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
        reads_ahead=drafts.parents is None and logits.shape[0] * row_bytes <= 8 << 20,
    )
    kernels = accept_module(loader.target_of(ctx.device), logits.dtype, drafted.dtype if drafted else "float32")
    clusters.launch(ctx, kernels, "accept", logits.shape[0], row_bytes, args)
