"""GEMMs on fp8 weights: linear_fp8.cu for few tokens, linear_fp8_sm90.cu for many, and otherwise cuBLAS on a copy."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from ..runtime import ITEM_BYTES, Array, ExecContext, toolkit
from ..specs.formats import E4M3
from ..specs.projections import GROUP, GROUPED_ROWS, Projection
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
STREAM_BLOCKS = {8: ((16, 8), (16, 16)), 16: ((16, 8),), 32: ((64, 8), (32, 8), (16, 8))}
"""By a block's tokens, the rows and warps that it may have. The more rows, the fewer times the tokens are read."""
MOST_STREAMED = 64
"""Tokens. Each block of them reads the weights again, so more are quicker on a widened copy."""
TILES = {
    Tile(64, 1, 64): 0.2,
    Tile(64, 2, 64, shares_weights=True): 0.2,
    Tile(64, 2, 128, shares_weights=True): 0.22,
    Tile(128, 2, 128, shares_weights=True): 0.43,
    Tile(128, 2, 192, shares_weights=True): 0.56,
    Tile(128, 2, 256, shares_weights=True): 0.755,
}
"""The µs of a k-step, if its operands are there in time. These and the next two were measured on an H100."""
_L2_BYTES_A_US = 6.2e6
_STORED_A_US = 25000
"""Elements of the result, by one block."""
_BAND = 16
"""Tiles of tokens that take each tile of weights together."""
WIDENED_BYTES = 32 << 20
"""Of weights at a time."""


def convert_module(target: Target, dtype: str = "bfloat16") -> Module:
    return loader.module("gemm/convert_fp8.cu", target, T=dtype, THREADS=_CONVERT_THREADS)


def _stream_module(target: Target, dtype: str, tokens: int, rows: int, warps: int) -> Module:
    return loader.module(
        "gemm/linear_fp8.cu", target, T=dtype, ROWS=rows, TOKENS=tokens, RESIDENT=32 // warps if tokens == 8 else 1,
        THREADS=32 * warps, SHARED_BYTES=4 * warps * tokens * (rows + 4),
    )  # fmt: skip


def _tile_module(target: Target, dtype: str, tile: Tile) -> Module:
    stage, staging = 128 * (tile.tokens + tile.columns) + 1024, 128 * tile.tokens
    return pipelined("gemm/linear_fp8_sm90.cu", target, E4M3, tile, stage, staging, T=dtype)


def modules(target: Target, dtype: str = "bfloat16") -> list[Module]:
    found = [convert_module(target, dtype)]
    if dtype != "float32":
        found += [_stream_module(target, dtype, n, *each) for n, blocks in STREAM_BLOCKS.items() for each in blocks]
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
                outer=out.shape[1], inner=projection.matrix.shape[1], group_rows=out.shape[1] // projection.groups,
                row_shift=shifts[0], column_shift=shifts[1], in_float32=out.dtype == "float32",
            )
        )  # fmt: skip
    return [made[0], made[-1]]


def _is_aligned(projection: Projection) -> bool:
    matrix = projection.matrix
    return matrix.last_axis_contiguous and matrix.alignment == 16 and matrix.shape[1] % 16 == 0


def can_stream(projection: Projection, tokens: int, dtype: str) -> bool:
    shifts = projection.shifts if _is_aligned(projection) else None
    return dtype != "float32" and tokens <= MOST_STREAMED and shifts is not None and 1 << shifts[1] >= GROUP


def choose_block(tokens: int, projections: Sequence[Projection], multiprocessors: int) -> tuple[int, int]:
    """The most rows that still fill the GPU. On 8 tokens, more warps where the rows are long or few."""
    outer, inner = sum(each.matrix.shape[0] for each in projections), projections[0].matrix.shape[1]
    blocks, enough = STREAM_BLOCKS[tokens], multiprocessors * 3 // 4
    if tokens == 8:
        return blocks[inner >= 8192 or (inner >= 2048 and outer <= 32 * multiprocessors)]
    return next((each for each in blocks if outer >= enough * each[0]), blocks[-1])


def stream(ctx: ExecContext, x: Array, projections: Sequence[Projection], outs: Sequence[Array]) -> None:
    tokens = next((each for each in STREAM_BLOCKS if x.shape[0] <= each), max(STREAM_BLOCKS))
    count, (rows, warps) = x.shape[0], choose_block(tokens, projections, toolkit.multiprocessors(ctx.device))
    tiles = [-(-out.shape[1] // rows) for out in outs]
    args = _ARGS(
        linears=_arguments(projections, outs), x=views.matrix(x), tokens=count, first_tiles=tiles[0], tiles=sum(tiles)
    )
    module = _stream_module(loader.target_of(ctx.device), x.dtype, tokens, rows, warps)
    module.kernel("linear_fp8", ctx.device).launch(ctx, sum(tiles) * -(-count // tokens), args=args)


def quantise_groups(ctx: ExecContext, x: Array) -> tuple[Array, Array]:
    """The values, and their scales as [groups, tokens rounded up to a multiple of 4]."""
    tokens, groups = x.shape[0], x.shape[1] // GROUP
    values, scales = ctx.empty(x.shape, E4M3), ctx.empty((groups, -(-tokens // 4) * 4), "float32")
    args = _QUANTISE_ARGS(
        rows=views.matrix(x), values=views.matrix(values), scales=views.matrix(scales), tokens=tokens, groups=groups
    )
    kernel = convert_module(loader.target_of(ctx.device), x.dtype).kernel("quantise_groups", ctx.device)
    kernel.launch(ctx, -(-inputs.count_rows(tokens, groups, "x") * 8 // _CONVERT_THREADS), args=args)
    return values, scales


def choose_tile(tokens: int, projections: Sequence[Projection], multiprocessors: int) -> Tile:
    widths, steps = [each.matrix.shape[0] for each in projections], projections[0].matrix.shape[1] // GROUP

    def microseconds(tile: Tile) -> float:
        down, across = tile.counts(tokens, sum(-(-width // tile.columns) for width in widths))
        blocks, at_once = down * across * tile.cluster, multiprocessors // tile.cluster * tile.cluster
        from_l2 = min(blocks, at_once) * GROUP * (tile.tokens + tile.columns // tile.cluster) / _L2_BYTES_A_US
        return -(-blocks // at_once) * (steps * max(TILES[tile], from_l2) + tile.tokens * tile.columns / _STORED_A_US)

    is_grouped = projections[0].groups > 1
    return min((tile for tile in TILES if not (is_grouped and GROUPED_ROWS % tile.columns)), key=microseconds)


def multiply_quantised(
    ctx: ExecContext, values: Array, scales: Array, dtype: str, projections: Sequence[Projection], outs: Sequence[Array]
) -> None:
    """Of the results of `quantise_groups`. `outs` are in `dtype` or float32."""
    tokens, steps = values.shape[0], projections[0].matrix.shape[1] // GROUP
    tile = choose_tile(tokens, projections, multiprocessors := toolkit.multiprocessors(ctx.device))
    counts = [-(-out.shape[1] // tile.columns) for out in outs]
    down, across = tile.counts(tokens, sum(counts))
    tiling = _TILING(token_tiles=down, column_tiles=across, tokens=tokens, band=_BAND, steps=steps, splits=1)
    args = _TILES_ARGS(
        linears=_arguments(projections, outs), token_scales=views.matrix(scales), tiling=tiling, first_tiles=counts[0]
    )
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
    buffer = ctx.empty((min(band, rows := outer // projection.groups), inner), x.dtype)
    for group, start in itertools.product(range(projection.groups), range(0, rows, band)):
        first, count = group * rows + start, min(band, rows - start)
        dequantise(ctx, projection, widened := buffer[:count], first)
        own, part = x.narrowed(1, group * inner, inner), out.narrowed(1, first, count)
        bias = projection.bias and projection.bias[first : first + count]
        cublas.gemm(ctx, own.split(1, 1), widened.split(0, 1).transposed(), part.split(1, 1), bias)


def linear(ctx: ExecContext, x: Array, projections: Sequence[Projection], outs: Sequence[Array]) -> None:
    """`x`, from `cublas.operand`, by one projection, or two without groups. Those of one kernel share a launch."""
    target, streamed, quantised = loader.target_of(ctx.device), [], []
    build_kernels(target, x.dtype)
    for projection, out in zip(projections, outs, strict=True):
        if _is_aligned(projection) and target.hopper and projection.rounds_tokens(x.shape[0], x.dtype):
            quantised.append((projection, out))
        elif can_stream(projection, x.shape[0], x.dtype):
            streamed.append((projection, out))
        else:
            _by_cublas(ctx, x, projection, out)
    if streamed:
        stream(ctx, x, *zip(*streamed, strict=True))
    if quantised:
        multiply_quantised(ctx, *quantise_groups(ctx, x), x.dtype, *zip(*quantised, strict=True))
