"""GEMMs on fp8 weights: linear_fp8.cu for few tokens, linear_fp8_sm90.cu for many, and otherwise cuBLAS on a copy."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ..runtime import ITEM_BYTES, Array, ExecContext, toolkit
from ..specs.formats import E4M3
from ..specs.projections import EXACT_TOKENS, GROUP, Projection
from . import cublas, inputs, views
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import Value, struct_named
from .prolog_sm90 import Tile, pipelined
from .tensor_maps import box_map

_LINEAR, _ARGS, _TILES_ARGS, _MAPS, _TILING = map(
    struct_named, ("LinearFp8", "LinearFp8Args", "LinearFp8TilesArgs", "LinearFp8Maps", "Tiling")
)
_QUANTISE_ARGS, _DEQUANTISE_ARGS = struct_named("QuantiseGroupsArgs"), struct_named("DequantiseBlocksArgs")
_CONVERT_THREADS = 256
STREAM_ROWS = {8: (32, 16), 16: (64, 32, 16), EXACT_TOKENS: (64, 32, 16)}
"""By a block's tokens, the rows that it may take. The more rows, the fewer times the tokens are read."""
MOST_STREAMED = 2 * EXACT_TOKENS
"""Tokens. Each block of them reads the weights again, so more are quicker on a widened copy."""
TILES = (
    Tile(64, 1, 32),
    Tile(64, 1, 64),
    *(Tile(128, 2, columns) for columns in (64, 128, 192)),
    *(Tile(128, 2, columns, shares_weights=True) for columns in (192, 256)),
)
_BAND = 16
"""Tiles of tokens that take each tile of weights together."""
WIDENED_BYTES = 32 << 20
"""Of weights at a time."""


def convert_module(target: Target, dtype: str = "bfloat16") -> Module:
    return loader.module("gemm/convert_fp8.cu", target, T=dtype, THREADS=_CONVERT_THREADS)


def _stream_module(target: Target, dtype: str, tokens: int, rows: int) -> Module:
    # NVRTC 12.9 crashes for sm_120 if 32 tokens must fit the 128 registers that 16 warps leave a thread.
    warps = 16 if rows == 16 and (tokens < 32 or target.capability < 120) else 8
    shared = 4 * warps * tokens * (rows + 4)
    return loader.module(
        "gemm/linear_fp8.cu", target, T=dtype, ROWS=rows, TOKENS=tokens, THREADS=32 * warps, SHARED_BYTES=shared
    )


def _tile_module(target: Target, dtype: str, tile: Tile) -> Module:
    stage, staging = 128 * (tile.tokens + tile.columns) + 1024, 128 * tile.tokens
    return pipelined("gemm/linear_fp8_sm90.cu", target, E4M3, tile, stage, staging, T=dtype)


def modules(target: Target, dtype: str = "bfloat16") -> list[Module]:
    found = [convert_module(target, dtype)]
    if dtype != "float32":
        found += [_stream_module(target, dtype, tokens, each) for tokens, rows in STREAM_ROWS.items() for each in rows]
        found += [_tile_module(target, dtype, tile) for tile in TILES if target.hopper]
    return found


DEFAULT = modules(Target())


@functools.cache
def build_kernels(target: Target, dtype: str) -> None:
    """All at once, so that no later batch has to wait for the compiler."""
    loader.build_together(*modules(target, dtype))


def _arguments(projections: Sequence[Projection], outs: Sequence[Array]) -> list[Value]:
    made = []
    for projection, out in zip(projections, outs, strict=True):
        shifts = projection.shifts
        assert projection.blocks and shifts
        matrices = {"weights": projection.matrix, "scales": projection.blocks.scales, "out": out}
        made.append(
            _LINEAR(
                **{name: views.matrix(each) for name, each in matrices.items()}, bias=projection.bias,
                outer=out.shape[1], row_shift=shifts[0], column_shift=shifts[1], in_float32=out.dtype == "float32",
            )
        )  # fmt: skip
    return [made[0], made[-1]]


def _is_aligned(projection: Projection) -> bool:
    matrix = projection.matrix
    return matrix.last_axis_contiguous and matrix.alignment == 16 and matrix.shape[1] % 16 == 0


def _can_stream(x: Array, projection: Projection) -> bool:
    shifts = projection.shifts
    return x.dtype != "float32" and x.shape[0] <= MOST_STREAMED and shifts is not None and shifts[1] >= 4


def stream(ctx: ExecContext, x: Array, projections: Sequence[Projection], outs: Sequence[Array]) -> None:
    count, enough = x.shape[0], toolkit.multiprocessors(ctx.device) * 3 // 4
    tokens = next((each for each in STREAM_ROWS if count <= each), EXACT_TOKENS)
    for rows in STREAM_ROWS[tokens]:
        if sum(tiles := [-(-out.shape[1] // rows) for out in outs]) >= enough:
            break
    args = _ARGS(
        linears=_arguments(projections, outs), x=views.matrix(x), tokens=count, inner=x.shape[1], first_tiles=tiles[0],
        tiles=sum(tiles),
    )  # fmt: skip
    kernel = _stream_module(loader.target_of(ctx.device), x.dtype, tokens, rows).kernel("linear_fp8", ctx.device)
    kernel.launch(ctx, sum(tiles) * -(-count // tokens), args=args)


def quantise_groups(ctx: ExecContext, x: Array) -> tuple[Array, Array]:
    """The values, and their scales as [groups, tokens]."""
    tokens, groups = x.shape[0], x.shape[1] // GROUP
    values, scales = ctx.empty(x.shape, E4M3), ctx.empty((groups, tokens), "float32")
    args = _QUANTISE_ARGS(
        rows=views.matrix(x), values=views.matrix(values), scales=views.matrix(scales), tokens=tokens, groups=groups
    )
    kernel = convert_module(loader.target_of(ctx.device), x.dtype).kernel("quantise_groups", ctx.device)
    kernel.launch(ctx, -(-inputs.count_rows(tokens, groups, "x") * 16 // _CONVERT_THREADS), args=args)
    return values, scales


def choose_tile(tokens: int, widths: Sequence[int], multiprocessors: int) -> Tile:
    """By the cycles of a k-step: its arithmetic, or its operands at the 48 bytes a cycle that an SM can take in."""

    def cycles(tile: Tile) -> tuple[float, int]:
        down, across = tile.counts(tokens, sum(-(-width // tile.columns) for width in widths))
        waves, rows = -(-down * across // (multiprocessors // tile.cluster)), tile.tokens + tile.columns
        return waves * max(tile.tokens * tile.columns / 32, rows * 128 / 48), not tile.shares_weights

    return min(TILES, key=cycles)


def multiply_quantised(
    ctx: ExecContext, values: Array, scales: Array, dtype: str, projections: Sequence[Projection], outs: Sequence[Array]
) -> None:
    """Of the results of `quantise_groups`. `outs` are in `dtype` or float32."""
    tokens, multiprocessors = values.shape[0], toolkit.multiprocessors(ctx.device)
    tile = choose_tile(tokens, [out.shape[1] for out in outs], multiprocessors)
    counts = [-(-out.shape[1] // tile.columns) for out in outs]
    down, across = tile.counts(tokens, sum(counts))
    tiling = _TILING(token_tiles=down, column_tiles=across, tokens=tokens, band=_BAND, steps=scales.shape[0], splits=1)
    args = _TILES_ARGS(
        linears=_arguments(projections, outs), token_scales=views.matrix(scales), tiling=tiling,
        first_tiles=counts[0] if len(outs) > 1 else counts[0] + 1,  # a cluster's last tile may be an empty one
    )  # fmt: skip
    maps = _MAPS(
        tokens=tile.token_map(values),
        weights=[tile.weight_map(each.matrix) for each in (projections[0], projections[-1])],
        out=[None if each.dtype == "float32" else box_map(each, min(tokens, 16)) for each in (outs[0], outs[-1])],
    )
    kernel = _tile_module(loader.target_of(ctx.device), dtype, tile).kernel("linear_fp8_sm90", ctx.device)
    kernel.launch(ctx, min(down * across, multiprocessors // tile.cluster) * tile.cluster, args=args, maps=maps)


def dequantise(ctx: ExecContext, projection: Projection, out: Array, first_row: int = 0) -> None:
    """`out` takes as many rows as it has."""
    assert projection.blocks
    (rows, columns), (scales, *block), matrix = out.shape, projection.blocks, projection.matrix
    in_vectors = min(matrix.alignment, out.alignment // 2) >= 8 and columns % 8 == 0
    args = _DEQUANTISE_ARGS(
        values=views.matrix(matrix), scales=views.matrix(scales), out=views.matrix(out), first_row=first_row, rows=rows,
        columns=columns, block_rows=block[0], block_columns=block[1], in_vectors=in_vectors and block[1] % 8 == 0,
    )  # fmt: skip
    kernel = convert_module(loader.target_of(ctx.device), out.dtype).kernel("dequantise_blocks", ctx.device)
    kernel.launch(ctx, -(-rows * -(-columns // 8) // _CONVERT_THREADS), args=args)


def _by_cublas(ctx: ExecContext, x: Array, projection: Projection, out: Array) -> None:
    outer, inner = projection.matrix.shape
    band = max(WIDENED_BYTES // (inner * ITEM_BYTES[x.dtype]) // 128, 1) * 128
    buffer = ctx.empty((min(band, outer), inner), x.dtype)
    for first in range(0, outer, band):
        widened = buffer[: outer - first]
        dequantise(ctx, projection, widened, first)
        part, bias = out.narrowed(1, first, widened.shape[0]), projection.bias and projection.bias[first : first + band]
        cublas.gemm(ctx, x.split(1, 1), widened.split(0, 1).transposed(), part.split(1, 1), bias)


def linear(ctx: ExecContext, x: Array, projections: Sequence[Projection], outs: Sequence[Array]) -> None:
    """`x`, from `cublas.operand`, by one or two projections. Those that take the same kernel share a launch."""
    target, streamed, quantised = loader.target_of(ctx.device), [], []
    build_kernels(target, x.dtype)
    for projection, out in zip(projections, outs, strict=True):
        if _is_aligned(projection) and target.hopper and projection.rounds_tokens(x.shape[0], x.dtype):
            quantised.append((projection, out))
        elif _is_aligned(projection) and _can_stream(x, projection):
            streamed.append((projection, out))
        else:
            _by_cublas(ctx, x, projection, out)
    if streamed:
        stream(ctx, x, *zip(*streamed, strict=True))
    if quantised:
        multiply_quantised(ctx, *quantise_groups(ctx, x), x.dtype, *zip(*quantised, strict=True))
