"""Launches head_gemm.cu."""

from __future__ import annotations

from typing import NamedTuple

from ..runtime import Array, ExecContext
from . import cublas, inputs, views
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import Value, struct_named

THREADS, TOKENS = 128, 32
FEW_ROWS = 1024
"""Tokens times heads. Beyond them, cuBLAS multiplies by w_uk and w_uv faster."""
_LONGEST_INNER = 512
"""A block's weights must fit its registers."""
_GEMM = struct_named("HeadGemm")


class Shape(NamedTuple):
    """Of one head's weights."""

    inner: int = 128
    outer: int = 512
    inner_major: bool = False

    @classmethod
    def of(cls, weights: Array) -> Shape:
        return cls(weights.shape[1], weights.shape[2], not weights.last_axis_contiguous)

    @property
    def columns(self) -> int:
        """Of a block."""
        return 16 if self.inner_major else 64

    def blocks(self, tokens: int, heads: int) -> int:
        return self.outer // self.columns * heads * -(-tokens // TOKENS)

    def parameters(self) -> dict[str, int]:
        widths = {"INNER": self.inner, "OUTER": self.outer, "COLUMNS": self.columns}
        return widths | {"INNER_MAJOR": int(self.inner_major), "TOKENS": TOKENS, "THREADS": THREADS}


def module(target: Target, dtype: str = "bfloat16", shape: Shape = Shape(512, 128, True)) -> Module:  # noqa: B008
    return loader.module("gemm/head_gemm.cu", target, T=dtype, **shape.parameters())


DEFAULT = module(Target())


def _as_stored(weights: Array) -> Array:
    return weights if weights.last_axis_contiguous else weights.transposed()


def takes(weights: Array) -> bool:
    """Whether the kernel can multiply by [heads, inner, outer] where it lies."""
    shape, stored = Shape.of(weights), _as_stored(weights)
    fits = (
        0 not in weights.shape and shape.inner <= _LONGEST_INNER and not shape.inner % 32 + shape.outer % shape.columns
    )
    return fits and weights.dtype in ("bfloat16", "float16") and stored.last_axis_contiguous and stored.alignment == 16


def arguments(rows: Array, weights: Array, out: Array) -> Value:
    tokens, heads, _ = rows.shape
    return _GEMM(
        rows=views.tensor(rows), weights=views.tensor(_as_stored(weights)), out=views.tensor(out), tokens=tokens,
        heads=heads,
    )  # fmt: skip


def head_gemm(ctx: ExecContext, rows: Array, weights: Array, out: Array) -> None:
    shape, (tokens, heads, _) = Shape.of(weights), rows.shape
    if inputs.count_rows(tokens, heads, "rows"):
        kernel = module(loader.target_of(ctx.device), rows.dtype, shape).kernel("head_gemm", ctx.device)
        kernel.launch(ctx, shape.blocks(tokens, heads), args=arguments(inputs.rows(ctx, rows), weights, out))


def gemm(ctx: ExecContext, rows: Array, weights: Array, out: Array) -> None:
    """As `cublas.gemm`. On few tokens this kernel is the quicker, since it fetches its weights while it waits."""
    if takes(weights) and rows.dtype == out.dtype and rows.shape[1] == out.shape[1] and out.alignment >= 8:
        # At any number of tokens, so that no later batch has to wait for the compiler.
        module(loader.target_of(ctx.device), rows.dtype, Shape.of(weights)).kernel("head_gemm", ctx.device)
        if rows.shape[0] * rows.shape[1] <= FEW_ROWS:
            return head_gemm(ctx, rows, weights, out)
    cublas.gemm(ctx, rows, weights, out)
