"""The prolog: a GEMM, prolog.cu's rows, and two more GEMMs. Hopper has fused ones for plain and int8 weights."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..runtime import Array, ExecContext, Integers
from ..specs.pool import Pool
from ..specs.projections import Projection, Results, Tokens, Weights
from . import cublas, head_gemm, inputs, linear, prolog_sm90, quantise, views
from .jit import loader
from .jit.kernel import Kernel
from .jit.loader import Module, Target
from .jit.structs import Value, struct_named
from .prolog_sm90 import Shape
from .row_type import RowType

LARGEST_ROPE = 128
_FEW_TOKENS = 256
_ROWS_ARGS, _HEADS_ARGS, _GEMM_SUMS = map(struct_named, ("RowsArgs", "HeadsArgs", "GemmSums"))


def module(target: Target, row: RowType, shape: Shape, few_tokens: bool = False) -> Module:
    """Few tokens come in many splits, and want the least latency. Many want the most blocks at once."""
    vectors = -(-(shape.q_rank or shape.hidden) // 8)  # of eight columns, which a thread holds together
    threads = min(max(-(-vectors // (32 if few_tokens else 64)) * 32, 96), 512)
    return loader.module(
        "gemm/prolog.cu", target, **row.parameters(), T=shape.dtype, HIDDEN=shape.hidden, Q_RANK=shape.q_rank,
        NOPE=shape.nope, ROTATED=shape.rope, DQ_T=shape.dq, DKV_T=shape.dkv, UQ_T=shape.uq, ANGLE_T=shape.angles,
        INTERLEAVED=int(shape.interleaved), THREADS=threads, SPLITS=6 if few_tokens and shape.q_rank <= 4096 else 1,
        HEAD_LANES=32 if shape.nope % 8 or shape.rope % 16 else 4,
    )  # fmt: skip


DEFAULT = module(Target(), RowType(), Shape())


def lay_out(ctx: ExecContext, weights: Weights) -> Weights:
    """Refuses what no kernel takes, and copies the arrays that the kernels cannot read as they lie."""
    if weights.rope > LARGEST_ROPE:
        raise ValueError(f"w_dkv: expected a rope of at most {LARGEST_ROPE} on a GPU, got {weights.rope}")

    def vector(array: Array | None) -> Array | None:
        return array and inputs.rows(ctx, array)

    def projection(name: str, given: Projection) -> Projection:
        if given.int8 and any(size % 8 for size in given.matrix.shape):
            raise ValueError(f"{name}: expected int8 in multiples of 8 on a GPU, got shape {given.matrix.shape[::-1]}")
        matrix = cublas.operand(ctx, given.matrix)
        return replace(given, matrix=matrix, scale=vector(given.scale), bias=vector(given.bias))

    laid_out = replace(
        weights,
        dq=weights.dq and projection("w_dq", weights.dq),
        uq=projection("w_uq", weights.uq),
        dkv=projection("w_dkv", weights.dkv),
        w_uk=cublas.operand(ctx, weights.w_uk),
        gamma_q=vector(weights.gamma_q),
        gamma_kv=inputs.rows(ctx, weights.gamma_kv),
        smooth=vector(weights.smooth),
    )
    ctx.synchronize()  # the first call may come on any stream
    return laid_out


class _Route(NamedTuple):
    rows: Kernel
    few_rows: Kernel
    heads: Kernel
    heads_a_block: int
    tuned: prolog_sm90.Gemms | None


@functools.cache
def _route(device: int, target: Target, row: RowType, shape: Shape, are_plain: bool) -> _Route:
    """Builds every variant now, so that no later batch has to wait for the compiler."""
    own, tuned = module(target, row, shape), target.hopper and are_plain and prolog_sm90.takes(shape)
    quantisers = [quantise.module(target, shape.dtype, shape.hidden)] if "int8" in (shape.dq, shape.dkv) else []
    few = module(target, row, shape, tuned)
    loader.build_together(own, few, *quantisers, *(prolog_sm90.modules(target, shape) if tuned else ()))
    rows = own.kernel("prolog_rows", device), few.kernel("prolog_rows", device)
    heads = own.kernel("prolog_heads", device), own.parameters["THREADS"] // own.parameters["HEAD_LANES"]
    return _Route(*rows, *heads, prolog_sm90.Gemms(device, target, shape) if tuned else None)


def _down_unfused(ctx: ExecContext, rows: Array, projections: Sequence[Projection]) -> list[Array]:
    """As one split. prolog_rows adds the biases."""
    sums = []
    for each in projections:
        width = each.matrix.shape[0]
        padded = ctx.empty((rows.shape[0], -(-width // 8) * 8), "int32" if each.int8 else "float32")
        sums.append(padded.narrowed(1, 0, width))
    linear.linear(ctx, rows, [replace(each, bias=None) for each in projections], sums)
    return [replace(each, shape=(1, *each.shape), strides=(0, *each.strides)) for each in sums]


def _down(ctx: ExecContext, route: _Route, x: Array, weights: Weights) -> dict[Projection | None, Value]:
    """Multiplies x by w_dq and w_dkv, and returns the `GemmSums` of each."""
    results: dict[Projection | None, Value] = {}
    for int8 in (True, False):
        if projections := [each for each in (weights.dq, weights.dkv) if each and each.int8 == int8]:
            rows, scales = x, None
            if int8:
                rows, scales = ctx.empty(x.shape, "int8"), ctx.empty(x.shape[:1], "float32")
                quantise.quantise_rows(ctx, x, rows, scales)
            multiply = route.tuned.down if route.tuned else _down_unfused
            for each, sums in zip(projections, multiply(ctx, rows, projections), strict=True):
                results[each] = _GEMM_SUMS(
                    sums=views.tensor(sums),
                    splits=sums.shape[0],
                    token_scales=scales,
                    channel_scales=views.floats(each.scale),
                    bias=views.floats(each.bias),
                )
    return results


def _up_unfused(ctx: ExecContext, route: _Route, tokens: Tokens, weights: Weights, results: Results) -> None:
    (count, heads, _), uq = results.q.shape, weights.uq
    sums = results.unrotated or ctx.empty((count, uq.matrix.shape[0]), "int32" if uq.int8 else weights.dtype)
    linear.linear(ctx, results.c, [uq], [sums])
    sums = sums.split(1, heads)
    q_nope = None if results.absorbed or results.unrotated else results.q
    if uq.int8 or tokens.factors:
        q_nope = ctx.empty((count, heads, weights.nope), weights.dtype) if results.absorbed else results.q
    args = _HEADS_ARGS(
        sums=views.tensor(sums),
        q_nope=views.tensor(q_nope),
        q_rope=views.tensor(results.q_rope),
        cos=views.matrix(tokens.cos),
        sin=views.matrix(tokens.sin),
        token_scales=results.c_scale,
        channel_scales=uq.scale,
        factors=tokens.factors,
        rows=count * heads,
        heads=heads,
    )
    route.heads.launch(ctx, -(-count * heads // route.heads_a_block), args=args)
    if results.absorbed:
        head_gemm.gemm(ctx, q_nope or sums.narrowed(2, 0, weights.nope), weights.w_uk, results.q)


def prolog(ctx: ExecContext, tokens: Tokens, weights: Weights, pool: Pool, slots: Integers, results: Results) -> None:
    count = tokens.x.shape[0]
    inputs.count_rows(count, weights.heads, "x")
    shape = Shape.of(weights, tokens.cos.dtype)
    route = _route(ctx.device, loader.target_of(ctx.device), RowType.of(pool), shape, weights.are_plain)
    # Whatever has to be copied is copied now: nothing may come between the three kernels of the tuned route.
    x, cos, sin = (
        inputs.rows(ctx, tokens.x, forward=True),
        inputs.rows(ctx, tokens.cos),
        inputs.rows(ctx, tokens.sin),
    )
    tokens, (places,) = Tokens(x, cos, sin, tokens.factors), inputs.integers(ctx, slots)

    sums = _down(ctx, route, x, weights)
    args = _ROWS_ARGS(
        q=sums.get(weights.dq),
        kv=sums[weights.dkv],
        x=views.matrix(x),
        cos=views.matrix(cos),
        sin=views.matrix(sin),
        gamma_q=views.floats(weights.gamma_q),
        gamma_kv=views.floats(weights.gamma_kv),
        smooth=views.floats(weights.smooth),
        c=quantise.quantised_rows(results.c, results.c_scale),
        plain_c=views.matrix(results.plain_c),
        slots=views.integers(places),
        q_eps=weights.eps[0],
        kv_eps=weights.eps[1],
        latent_factor=weights.latent_factor,
        fenced=route.tuned is not None,
    )
    (route.few_rows if count <= _FEW_TOKENS else route.rows).launch(ctx, 2 * count, args=args, pool=views.pool(pool))
    if route.tuned:
        route.tuned.up(ctx, tokens, weights, results)
    else:
        _up_unfused(ctx, route, tokens, weights, results)
