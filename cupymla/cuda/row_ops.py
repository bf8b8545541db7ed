"""Launches row_ops.cu. Arrays are [tokens, heads, width], with a contiguous last axis."""

from __future__ import annotations

from typing import Any

from ..runtime import ITEM_BYTES, Array, ExecContext, Integers
from ..specs.projections import Norm, PositionScale, Tokens
from . import inputs, views
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import Value, struct_named

THREADS = 128
_SHAPE = struct_named("RowShape")
_ARGS = {f"{name.lower()}_rows": struct_named(f"{name}RowsArgs") for name in ("Norm", "Rope", "Scale", "Gate")}


def module(target: Target, dtype: str = "bfloat16", alignment: int = 16) -> Module:
    return loader.module(
        "gemm/row_ops.cu", target, T=dtype, IO_ALIGN=min(alignment, ITEM_BYTES[dtype]), THREADS=THREADS
    )


DEFAULT = module(Target())


def _launch(ctx: ExecContext, name: str, written: Array, **members: Any) -> None:
    """Only the array that is `written` may lie off its elements' alignment."""
    tokens, heads, width = written.shape
    if rows := inputs.count_rows(tokens, heads, "x"):
        kernel = module(loader.target_of(ctx.device), written.dtype, written.alignment).kernel(name, ctx.device)
        args = _ARGS[name](shape=_SHAPE(rows=rows, heads=heads, width=width), **members)
        kernel.launch(ctx, -(-rows // (THREADS // 32)), args=args)


def _vector(ctx: ExecContext, vector: Array | None) -> Value | None:
    return views.floats(vector and inputs.rows(ctx, vector))


def _readable(ctx: ExecContext, array: Array) -> Array:
    return inputs.elements(ctx, array) if array.last_axis_contiguous else inputs.dense(ctx, array)


def norm(ctx: ExecContext, source: Array, weights: Norm, factor: float, out: Array) -> None:
    _launch(
        ctx, "norm_rows", out, source=views.tensor(_readable(ctx, source)), out=views.tensor(out),
        gamma=_vector(ctx, weights.weight), beta=_vector(ctx, weights.bias), eps=weights.eps, factor=factor,
    )  # fmt: skip


def rope(ctx: ExecContext, source: Array, tokens: Tokens, interleaved: bool, out: Array) -> None:
    cos, sin = (views.matrix(_readable(ctx, each)) for each in (tokens.cos, tokens.sin))
    source = _readable(ctx, source)
    _launch(
        ctx, "rope_rows", out, source=views.tensor(source), out=views.tensor(out), cos=cos, sin=sin,
        interleaved=interleaved,
    )  # fmt: skip


def scale(ctx: ExecContext, values: Array, by: PositionScale, positions: Integers) -> None:
    _launch(
        ctx, "scale_rows", values, values=views.tensor(values),
        positions=views.integers(*inputs.integers(ctx, positions)), slopes=_vector(ctx, by.slopes),
        offsets=_vector(ctx, by.offsets),
    )  # fmt: skip


def gate(ctx: ExecContext, values: Array, lse: Array | None, sinks: Array | None, gates: Array | None) -> None:
    _launch(
        ctx, "gate_rows", values, values=views.tensor(values), gates=views.tensor(gates and _readable(ctx, gates)),
        gate_step=bool(gates and gates.shape[2] > 1), sinks=_vector(ctx, sinks), lse=lse if sinks else None,
    )  # fmt: skip
