"""Launches logprobs.cu."""

from __future__ import annotations

from ..runtime import Array, ExecContext, Integers
from ..specs.requests import LARGEST_TOP
from . import inputs, settings, views
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import struct_named

THREADS, TURN = 512, 512
_ARGS = struct_named("LogprobsArgs")


def module(target: Target, dtype: str = "float32") -> Module:
    return loader.module("sampling/logprobs.cu", target, T=dtype, THREADS=THREADS, TURN=TURN, LARGEST_TOP=LARGEST_TOP)


DEFAULT = module(Target())


def logprobs(
    ctx: ExecContext, logits: Array, tokens: Integers | None, chosen: Array | None, top_tokens: Array, top_values: Array
) -> None:
    rows, vocabulary, top = logits.shape[0] * logits.shape[1], settings.vocabulary(logits), top_tokens.shape[-1]
    if not rows or not (chosen or top):
        return
    group_tokens = TURN * -(-vocabulary // (TURN * THREADS))
    groups = -(-vocabulary // group_tokens)
    if rows * groups > 2**30:
        raise ValueError(f"logits: expected at most {2**30 // groups} rows of this vocabulary on a GPU, got {rows}")
    args = _ARGS(
        logits=views.tensor(inputs.long_rows(ctx, logits)),
        tokens=views.table(*inputs.integers(ctx, tokens)),
        sums=ctx.empty((rows, groups, 2), "float32"),
        chosen=chosen,
        top_values=top_values if top else None,
        top_tokens=top_tokens if top else None,
        rows=rows,
        rows_each=logits.shape[1],
        vocabulary=vocabulary,
        top=top,
        groups=groups,
        group_tokens=group_tokens,
    )
    kernels = module(loader.target_of(ctx.device), logits.dtype)
    kernels.kernel("logprobs_groups", ctx.device).launch(ctx, -(-rows * groups // (THREADS // 32)), args=args)
    kernels.kernel("logprobs", ctx.device).launch(ctx, rows, args=args)
