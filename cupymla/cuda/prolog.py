"""The prolog: a product, prolog.cu's rows, and two more products. Hopper has its own; elsewhere cuBLAS makes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..runtime import Array, ExecContext, Integers
from ..specs.pool import Pool
from ..specs.projections import Projection, Results, Tokens, Weights
from . import cublas, inputs, prolog_sm90, quantise
from .inputs import INTEGERS
from .jit import loader
from .jit.loader import Kernel, Module, Target
from .pool import RowType, describe
from .prolog_sm90 import Shape

LARGEST_ROPE = 128
_FEW_TOKENS = 256
_PRODUCT = "9q"
_ROWS = loader.Arguments(f"{_PRODUCT}{_PRODUCT}6q6q3q2q{INTEGERS}3fi", blocks=1)
_HEADS = loader.Arguments("9q4q3q2q")


def module(target: Target, row: RowType, shape: Shape, few_tokens: bool = False) -> Module:
    """Few tokens come in many splits, and want the least latency. Many want the most blocks at once."""
    octets = -(-(shape.q_rank or shape.hidden) // 8)
    threads = min(max(-(-octets // (32 if few_tokens else 64)) * 32, 96), 512)
    return loader.module(
        "gemm/prolog.cu", target, **row.parameters(), T=shape.dtype, HIDDEN=shape.hidden, Q_RANK=shape.q_rank,
        NOPE=shape.nope, ROTATED=shape.rope, DQ_T=shape.dq, DKV_T=shape.dkv, UQ_T=shape.uq, ANGLE_T=shape.angles,
        INTERLEAVED=int(shape.interleaved), THREADS=threads, SPLITS=6 if few_tokens and shape.q_rank <= 4096 else 1,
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
        return Projection(cublas.operand(ctx, given.matrix), vector(given.scale), vector(given.bias))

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
    tuned: prolog_sm90.Gemms | None


def _route(device: int, weights: Weights, row: RowType, angles: str) -> _Route:
    """Builds every variant now, so that no later batch has to wait for the compiler."""
    target = loader.target_of(device)
    if (key := (target, row, angles)) not in weights.prepared:
        shape = Shape.of(weights, angles)
        own, tuned = module(target, row, shape), target.hopper and prolog_sm90.takes(shape)
        quantisers = [quantise.module(target, shape.dtype, shape.hidden)] if "int8" in (shape.dq, shape.dkv) else []
        few = module(target, row, shape, tuned)
        loader.build_together(own, few, *quantisers, *(prolog_sm90.modules(target, shape) if tuned else ()))
        products = prolog_sm90.Gemms(device, target, shape, weights) if tuned else None
        rows = own.kernel("prolog_rows", device), few.kernel("prolog_rows", device)
        weights.prepared[key] = _Route(*rows, own.kernel("prolog_heads", device), products)
    return weights.prepared[key]  # type: ignore[no-any-return]


def _down_by_cublas(ctx: ExecContext, rows: Array, projections: Sequence[Projection]) -> list[Array]:
    sums, rows = [], cublas.operand(ctx, rows).split(0, rows.shape[0])
    for each in projections:
        width = each.matrix.shape[0]
        padded = ctx.empty((rows.shape[0], 1, -(-width // 8) * 8), "int32" if each.int8 else "float32")
        cublas.gemm(ctx, rows, each.matrix.split(0, 1).transposed(), padded.narrowed(2, 0, width))
        sums.append(replace(padded, shape=(1, rows.shape[0], width), strides=(0, *padded.strides[1:])))
    return sums


def _down(ctx: ExecContext, route: _Route, x: Array, weights: Weights) -> list[int]:
    """Multiplies x by w_dq and w_dkv, and returns the fields of a `Product` for each."""
    fields = {}
    for int8 in (True, False):
        if projections := [each for each in (weights.dq, weights.dkv) if each and each.int8 == int8]:
            rows, scales = x, None
            if int8:
                rows, scales = ctx.empty(x.shape, "int8"), ctx.empty(x.shape[:1], "float32")
                quantise.quantise_rows(ctx, x, rows, scales)
            multiply = route.tuned.down if route.tuned else _down_by_cublas
            for each, sums in zip(projections, multiply(ctx, rows, projections), strict=True):
                rest = inputs.address(scales), *inputs.floats(each.scale), *inputs.floats(each.bias)
                fields[each] = *inputs.tensor(sums), sums.shape[0], *rest
    return [*(fields[weights.dq] if weights.dq else [0] * 9), *fields[weights.dkv]]


def _up_by_cublas(ctx: ExecContext, route: _Route, tokens: Tokens, weights: Weights, results: Results) -> None:
    (count, heads, _), uq = results.q.shape, weights.uq
    sums = ctx.empty((count, uq.matrix.shape[0]), "int32" if uq.int8 else weights.dtype)
    cublas.gemm(ctx, results.c.split(0, count), uq.matrix.split(0, 1).transposed(), sums.split(0, count))
    sums = sums.split(1, heads)
    q_nope = None if results.absorbed else results.q
    if results.absorbed and (uq.int8 or tokens.factors):
        q_nope = ctx.empty((count, heads, weights.nope), weights.dtype)
    arguments = _HEADS.pack(
        *inputs.tensor(sums), *(inputs.tensor(q_nope) if q_nope else (0, 0, 0)), *inputs.tensor(results.q_rope),
        *inputs.matrix(tokens.cos), *inputs.matrix(tokens.sin),
        *map(inputs.address, (results.c_scale, uq.scale, tokens.factors)), count * heads, heads,
    )  # fmt: skip
    route.heads.launch(ctx.stream, -(-count * heads // (route.heads.threads // 32)), arguments)
    if results.absorbed:
        cublas.gemm(ctx, q_nope or sums.narrowed(2, 0, weights.nope), weights.w_uk, results.q)


def prolog(ctx: ExecContext, tokens: Tokens, weights: Weights, pool: Pool, slots: Integers, results: Results) -> None:
    count = tokens.x.shape[0]
    inputs.count_rows(count, weights.heads, "x")
    row, pool_struct = describe(pool)
    route = _route(ctx.device, weights, row, tokens.cos.dtype)
    # Whatever has to be copied is copied now: nothing may come between the three kernels of the tuned route.
    x, cos, sin = (
        inputs.rows(ctx, tokens.x, forward=True),
        inputs.rows(ctx, tokens.cos),
        inputs.rows(ctx, tokens.sin),
    )
    tokens, (slot_fields,) = Tokens(x, cos, sin, tokens.factors), inputs.integers(ctx, slots)

    products = _down(ctx, route, x, weights)
    arguments = _ROWS.pack(
        pool_struct.address, *products, *inputs.matrix(x), *inputs.matrix(cos), *inputs.matrix(sin),
        *inputs.floats(weights.gamma_q), *inputs.floats(weights.gamma_kv), *inputs.floats(weights.smooth),
        *inputs.matrix(results.c), inputs.address(results.c_scale),
        *(inputs.matrix(results.plain_c) if results.plain_c else (0, 0)), *slot_fields,
        *weights.eps, weights.latent_factor, route.tuned is not None,
    )  # fmt: skip
    (route.few_rows if count <= _FEW_TOKENS else route.rows).launch(ctx.stream, 2 * count, arguments)
    if route.tuned:
        route.tuned.up(ctx, tokens, weights, results)
    else:
        _up_by_cublas(ctx, route, tokens, weights, results)
