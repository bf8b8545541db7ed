"""Launches sampling.cu and accept.cu."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..runtime import ITEM_BYTES, Array, ExecContext
from ..specs.formats import FLOATS
from ..specs.requests import Drafts, Requests, Setting, Verdict
from . import clusters, inputs, views
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import Value, struct_named

LARGEST_VOCABULARY = 2**23
_SAMPLING_ARGS, _ACCEPT_ARGS = struct_named("SamplingArgs"), struct_named("AcceptArgs")
_REQUESTS, _REALS, _WHOLE = map(struct_named, ("Requests", "Reals", "Whole"))
_REAL_TYPES = (*FLOATS, "float64", "int64")


def module(target: Target, dtype: str = "float32") -> Module:
    return clusters.module("sampling/sampling.cu", target, dtype)


def accept_module(target: Target, dtype: str = "float32", draft_dtype: str = "float32") -> Module:
    return clusters.module("sampling/accept.cu", target, dtype, DRAFT_T=draft_dtype)


DEFAULT = module(Target()), accept_module(Target())


def _reals(ctx: ExecContext, values: Setting | None) -> Value:
    if not isinstance(values, Array):
        return _REALS(array=None, type=0, otherwise=0.0 if values is None else values.item())
    values = inputs.elements(ctx, values) if values.dtype in _REAL_TYPES else inputs.as_int64(ctx, values)
    by_request_and_row = replace(values, strides=(values.strides[0], values.strides[-1]))
    return _REALS(array=views.tensor(by_request_and_row), type=_REAL_TYPES.index(values.dtype), otherwise=0.0)


def _whole(ctx: ExecContext, values: Setting) -> Value:
    if isinstance(values, np.ndarray):
        return _WHOLE(array=None, otherwise=values.item())
    return _WHOLE(array=views.integers(inputs.readable(ctx, values)), otherwise=0)


def _requests(ctx: ExecContext, requests: Requests) -> Value:
    _, rows_each, vocabulary = requests.logits.shape
    if vocabulary > LARGEST_VOCABULARY:
        raise ValueError(f"logits: expected a vocabulary of at most 2**23 on a GPU, got {vocabulary}")
    reals, whole = ("temperature", "top_p", "min_p", "uniforms"), ("top_k", "greedy", "seeds", "offsets")
    placed = inputs.placed(ctx, *(getattr(requests, name) for name in reals + whole))
    settings = {
        name: _reals(ctx, each) if name in reals else _whole(ctx, each)
        for name, each in zip(reals + whole, placed, strict=True)
    }
    logits = views.tensor(clusters.rows(ctx, requests.logits))
    return _REQUESTS(logits=logits, **settings, rows_each=rows_each, vocabulary=vocabulary, fresh=requests.fresh)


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
    row_bytes, settings = logits.shape[2] * ITEM_BYTES[logits.dtype], _requests(ctx, requests)
    candidates, parents = map(views.table, inputs.integers(ctx, drafts.candidates, drafts.parents))
    verify_lens, prefix_lens = inputs.placed(ctx, drafts.verify_lens, drafts.prefix_lens)
    args = _ACCEPT_ARGS(
        requests=settings,
        draft_probs=views.tensor(drafted and clusters.rows(ctx, drafted)),
        candidates=candidates,
        parents=parents,
        verify_lens=_whole(ctx, verify_lens),
        prefix_lens=_whole(ctx, prefix_lens),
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
