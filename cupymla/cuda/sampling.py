"""Launches sampling.cu and accept.cu."""

from __future__ import annotations

import numpy as np

from ..runtime import ITEM_BYTES, Array, ExecContext
from ..specs.formats import FLOATS
from ..specs.requests import Drafts, Requests, Setting, Verdict
from . import clusters, inputs
from .inputs import INTEGERS
from .jit import loader
from .jit.loader import Module, Target
from .pool import TABLE

LARGEST_VOCABULARY = 2**23
_REALS, _WHOLE = "4qd", f"{INTEGERS}q"
_REQUESTS = f"3q{_REALS * 4}{_WHOLE * 4}3i"
_SAMPLING = loader.Arguments(f"{_REQUESTS}3q")
_ACCEPT = loader.Arguments(f"{_REQUESTS}3q{TABLE * 2}{_WHOLE * 2}7q2i")
_REAL_TYPES = (*FLOATS, "float64", "int64")


def module(target: Target, dtype: str = "float32") -> Module:
    return clusters.module("sampling/sampling.cu", target, dtype)


def accept_module(target: Target, dtype: str = "float32", draft_dtype: str = "float32") -> Module:
    return clusters.module("sampling/accept.cu", target, dtype, DRAFT_T=draft_dtype)


DEFAULT = module(Target()), accept_module(Target())


def _reals(ctx: ExecContext, values: Setting | None) -> tuple[float, ...]:
    if not isinstance(values, Array):
        return 0, 0, 0, 0, 0.0 if values is None else values.item()
    known = values.dtype in _REAL_TYPES
    values = inputs.elements(ctx, values) if known else inputs.as_int64(ctx, values)
    return values.ptr, values.strides[0], values.strides[-1], _REAL_TYPES.index(values.dtype), 0.0


def _whole(ctx: ExecContext, values: Setting | None) -> tuple[int, ...]:
    return (0, 0, 0, values.item()) if isinstance(values, np.ndarray) else (*inputs.integers(ctx, values)[0], 0)


def _fields(ctx: ExecContext, requests: Requests) -> list[float]:
    _, rows_each, vocabulary = requests.logits.shape
    if vocabulary > LARGEST_VOCABULARY:
        raise ValueError(f"logits: expected a vocabulary of at most 2**23 on a GPU, got {vocabulary}")
    reals = requests.temperature, requests.top_p, requests.min_p, requests.uniforms
    placed = inputs.placed(ctx, *reals, requests.top_k, requests.greedy, requests.seeds, requests.offsets)
    settings = [*(_reals(ctx, each) for each in placed[:4]), *(_whole(ctx, each) for each in placed[4:])]
    fields = [field for each in settings for field in each]
    return [*inputs.tensor(clusters.rows(ctx, requests.logits)), *fields, rows_each, vocabulary, requests.fresh]


def _each_row(ctx: ExecContext, name: str, requests: Requests, *outputs: Array | None) -> None:
    logits = requests.logits
    if count := logits.shape[0] * logits.shape[1]:
        arguments = _SAMPLING.pack(*_fields(ctx, requests), *map(inputs.address, outputs))
        kernels = module(loader.target_of(ctx.device), logits.dtype)
        clusters.launch(ctx, kernels, name, count, logits.shape[2] * ITEM_BYTES[logits.dtype], arguments)


def softmax(ctx: ExecContext, requests: Requests, out: Array) -> None:
    _each_row(ctx, "softmax", requests, out, None, None)


def sample(ctx: ExecContext, requests: Requests, tokens: Array, logprobs: Array | None) -> None:
    _each_row(ctx, "sample", requests, None, tokens, logprobs)


def accept(ctx: ExecContext, requests: Requests, drafts: Drafts, verdict: Verdict) -> None:
    logits, drafted = requests.logits, drafts.probabilities
    if not logits.shape[0]:
        return
    fields = [*_fields(ctx, requests), *(inputs.tensor(clusters.rows(ctx, drafted)) if drafted else (0, 0, 0))]
    for table in inputs.integers(ctx, drafts.candidates, drafts.parents):
        fields += (*table, 0, 0)[:5]
    for lengths in inputs.placed(ctx, drafts.verify_lens, drafts.prefix_lens):
        fields += _whole(ctx, lengths)
    correct, bonus, trimmed, commit_lens, seq_lens, path, logprobs = map(inputs.address, verdict)
    row_bytes = logits.shape[2] * ITEM_BYTES[logits.dtype]
    reads_ahead = drafts.parents is None and logits.shape[0] * row_bytes <= 8 << 20
    arguments = _ACCEPT.pack(
        *fields, correct, trimmed, commit_lens, path, bonus, logprobs, seq_lens,
        ITEM_BYTES[verdict.seq_lens.dtype] if verdict.seq_lens else 0, reads_ahead,
    )  # fmt: skip
    kernels = accept_module(loader.target_of(ctx.device), logits.dtype, drafted.dtype if drafted else "float32")
    clusters.launch(ctx, kernels, "accept", logits.shape[0], row_bytes, arguments)
