"""Launches quantise.cu."""

from __future__ import annotations

from ..runtime import Array, ExecContext
from . import inputs, views
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import Value, struct_named

_ARGS, _QUANTISED_ROWS = struct_named("QuantiseArgs"), struct_named("QuantisedRows")


def module(target: Target, dtype: str = "bfloat16", width: int = 7168) -> Module:
    return loader.module("gemm/quantise.cu", target, T=dtype, COLUMNS=width, THREADS=256 if width <= 8192 else 1024)


DEFAULT = module(Target())


def quantised_rows(values: Array, scales: Array | None) -> Value:
    """Where a kernel stores rows. Without `scales` they are not quantised."""
    return _QUANTISED_ROWS(rows=views.matrix(values), scales=scales)


def quantise_rows(ctx: ExecContext, rows: Array, values: Array, scales: Array) -> None:
    """`values` and `scales` are dense."""
    rows = inputs.rows(ctx, rows)
    kernel = module(loader.target_of(ctx.device), rows.dtype, rows.shape[1]).kernel("quantise_rows", ctx.device)
    kernel.launch(ctx, rows.shape[0], args=_ARGS(rows=views.matrix(rows), out=quantised_rows(values, scales)))
