"""Launches adjust_logits.cu."""

from __future__ import annotations

from ..runtime import Array, ExecContext
from ..specs.requests import Adjustments
from . import inputs, settings, views
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import struct_named

THREADS = 256
TILE = 32 * THREADS
_ARGS = struct_named("AdjustArgs")
_TABLES = "prompt_tokens", "output_tokens", "bias_tokens"
_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"


def module(target: Target, dtype: str = "float32", out_dtype: str = "float32") -> Module:
    return loader.module(
        "sampling/adjust_logits.cu",
        target,
        T=dtype,
        OUT_T=out_dtype,
        THREADS=THREADS,
        SHARED_BYTES=8 * TILE + TILE // 8,
    )


DEFAULT = module(Target())


def adjust_logits(ctx: ExecContext, logits: Array, adjustments: Adjustments, out: Array) -> None:
    (count, rows_each, _), vocabulary = logits.shape, settings.vocabulary(logits)
    if not count * rows_each:
        return
    given = dict(zip(adjustments._fields, inputs.placed(ctx, *adjustments), strict=True))
    aligned = inputs.elements(ctx, out)
    args = _ARGS(
        logits=views.tensor(inputs.long_rows(ctx, logits)),
        out=views.tensor(aligned),
        bitmask=views.tensor(given["bitmask"] and inputs.long_rows(ctx, given["bitmask"])),
        **{name: views.table(given[name] and inputs.readable(ctx, given[name])) for name in _TABLES},
        bias_values=settings.reals(ctx, given["bias_values"]),
        penalties=[settings.reals(ctx, given[name]) for name in _PENALTIES],
        rows_each=rows_each,
        vocabulary=vocabulary,
    )
    kernel = module(loader.target_of(ctx.device), logits.dtype, out.dtype).kernel("adjust_logits", ctx.device)
    kernel.launch(ctx, count * rows_each * -(-vocabulary // TILE), args=args)
    if aligned is not out:
        inputs.copy(ctx, aligned, out)
