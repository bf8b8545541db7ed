"""Launches quantise.cu."""

from __future__ import annotations

from ..runtime import Array, ExecContext
from . import inputs
from .jit import loader
from .jit.loader import Module, Target

_ARGUMENTS = loader.Arguments("5q")


def module(target: Target, dtype: str = "bfloat16", width: int = 7168) -> Module:
    return loader.module("gemm/quantise.cu", target, T=dtype, COLUMNS=width, THREADS=256 if width <= 8192 else 1024)


DEFAULT = module(Target())


def quantise_rows(ctx: ExecContext, rows: Array, values: Array, scales: Array) -> None:
    """`values` and `scales` are dense."""
    rows = inputs.rows(ctx, rows)
    kernel = module(loader.target_of(ctx.device), rows.dtype, rows.shape[1]).kernel("quantise_rows", ctx.device)
    kernel.launch(ctx.stream, rows.shape[0], _ARGUMENTS.pack(*inputs.matrix(rows), *inputs.matrix(values), scales.ptr))
