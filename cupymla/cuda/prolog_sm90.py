"""Divides the prolog's GEMMs among Hopper's multiprocessors: prolog_down_sm90.cu and prolog_up_sm90.cu."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..runtime import ITEM_BYTES, Array, ExecContext, toolkit
from ..specs.projections import Projection, Results, Tokens, Weights
from . import views
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import struct_named
from .tensor_maps import TensorMap, box_map

_DOWN_ARGS, _DOWN_MAPS, _UP_ARGS, _UP_MAPS, _TILING = map(
    struct_named, ("DownArgs", "DownMaps", "UpArgs", "UpMaps", "Tiling")
)
_HEAD_WIDTHS = 64, 96, 128, 192, 256
_CHUNK, _STAGING_BYTES = 128, 4096
BAND_BYTES = 16 << 20
"""Of c, that stay in L2 while every head takes its turn."""


class Shape(NamedTuple):
    """All about the weights that is settled at compile time."""

    dtype: str = "bfloat16"
    hidden: int = 7168
    q_rank: int = 1536
    """0 where c is x."""
    nope: int = 128
    rope: int = 64
    latent: int = 512
    dq: str = "bfloat16"
    dkv: str = "bfloat16"
    uq: str = "bfloat16"
    angles: str = "bfloat16"
    interleaved: bool = True

    @classmethod
    def of(cls, weights: Weights, angles: str) -> Shape:
        widths = weights.hidden, weights.q_rank if weights.dq else 0, weights.nope, weights.rope, weights.latent
        projections = weights.dq or weights.dkv, weights.dkv, weights.uq
        dq, dkv, uq = ("int8" if each.int8 else weights.dtype for each in projections)
        return cls(weights.dtype, *widths, dq, dkv, uq, angles, weights.interleaved)


def takes(shape: Shape) -> bool:
    whole = all(width % 16 == 0 for width in (shape.hidden, shape.q_rank, shape.nope, shape.rope, shape.latent))
    return whole and shape.dtype != "float32" and shape.rope <= 64 and shape.nope + shape.rope in _HEAD_WIDTHS


class Tile(NamedTuple):
    tokens: int
    cluster: int
    columns: int = 0
    """0: a head."""
    shares_weights: bool = False
    """Whether a cluster's blocks take the same weights, and not the same tokens."""

    def counts(self, tokens: int, column_tiles: int) -> tuple[int, int]:
        """A whole cluster's tiles along both."""
        down, across = (self.cluster, 1) if self.shares_weights else (1, self.cluster)
        return -(-tokens // (self.tokens * down)), -(-column_tiles // across)

    def token_map(self, rows: Array) -> TensorMap:
        return box_map(rows, -(-min(rows.shape[0], self.tokens) // (1 if self.shares_weights else self.cluster)))

    def weight_map(self, matrix: Array) -> TensorMap:
        return box_map(matrix, self.columns // (self.cluster if self.shares_weights else 1))


DOWN_TILES = {64: Tile(64, 1, 64), 128: Tile(128, 2, 64), 2**31: Tile(128, 2, 192, True)}
UP_TILES = {64: Tile(64, 1), 2**31: Tile(128, 2)}
"""By the most tokens that each takes."""


def pipelined(file: str, target: Target, dtype: str, tile: Tile, stage: int, other: int, **own: object) -> Module:
    stage = max(stage, 128 * (tile.tokens + tile.columns))
    stages = (loader.HOPPER_SHARED_BYTES - other - 1024) // stage
    return loader.module(
        file, target, IN_T=dtype, TOKENS=tile.tokens, COLUMNS=tile.columns, CLUSTER=tile.cluster, STAGES=stages,
        STAGE_BYTES=stage, THREADS=2 * tile.tokens + 128, SHARED_BYTES=stages * stage + other + 1024,
        SHARE_WEIGHTS=int(tile.shares_weights), **own,
    )  # fmt: skip


def _down_module(target: Target, dtype: str, tile: Tile) -> Module:
    return pipelined("gemm/prolog_down_sm90.cu", target, dtype, tile, 0, 0)


def _up_module(target: Target, shape: Shape, tile: Tile) -> Module:
    return pipelined(
        "gemm/prolog_up_sm90.cu", target, shape.uq, tile._replace(columns=shape.nope + shape.rope),
        2 * _CHUNK * shape.nope, tile.tokens // 16 * _STAGING_BYTES,
        T=shape.dtype, NOPE=shape.nope, ROPE=shape.rope, ROTATED=shape.rope, ANGLE_T=shape.angles,
        INTERLEAVED=int(shape.interleaved),
    )  # fmt: skip


def modules(target: Target, shape: Shape) -> list[Module]:
    downs = [_down_module(target, dtype, tile) for dtype in {shape.dq, shape.dkv} for tile in DOWN_TILES.values()]
    return [*downs, *(_up_module(target, shape, tile) for tile in UP_TILES.values())]


DEFAULT = modules(Target(), Shape())


def _tile_for(tiles: dict[int, Tile], tokens: int) -> Tile:
    return next(tile for most, tile in tiles.items() if tokens <= most)


def _steps(matrix: Array) -> int:
    return -(-matrix.shape[1] * ITEM_BYTES[matrix.dtype] // 128)


class Gemms:
    """The kernels for weights of one shape, on one device."""

    def __init__(self, device: int, target: Target, shape: Shape) -> None:
        self._multiprocessors = toolkit.multiprocessors(device)
        self._down = {
            (dtype, tile): _down_module(target, dtype, tile).kernel("prolog_down_sm90", device)
            for dtype in (shape.dq, shape.dkv)
            for tile in DOWN_TILES.values()
        }
        self._up = {
            tile: _up_module(target, shape, tile).kernel("prolog_up_sm90", device) for tile in UP_TILES.values()
        }

    def down(self, ctx: ExecContext, rows: Array, projections: Sequence[Projection]) -> list[Array]:
        """The sums of one or two GEMMs, each as [splits, tokens, columns]."""
        tokens, steps, widths = rows.shape[0], _steps(rows), [each.matrix.shape[0] for each in projections]
        tile = _tile_for(DOWN_TILES, tokens)
        counts, clusters = [-(-width // tile.columns) for width in widths], self._multiprocessors // tile.cluster
        token_tiles, column_tiles = tile.counts(tokens, sum(counts))
        splits = max(min(clusters // (token_tiles * column_tiles), steps // 4), 1)
        shape = splits, tokens, (sum(counts) + 1) * tile.columns  # a cluster's last tile may be an empty one
        sums = ctx.empty(shape, "int32" if rows.dtype == "int8" else "float32")

        tiling = _TILING(
            token_tiles=token_tiles, column_tiles=column_tiles, tokens=tokens, band=1, steps=steps, splits=splits
        )
        matrices = [tile.weight_map(each.matrix) for each in (projections[0], projections[-1])]
        self._down[rows.dtype, tile].launch(
            ctx,
            min(token_tiles * column_tiles * splits, clusters) * tile.cluster,
            args=_DOWN_ARGS(sums=views.tensor(sums), tiling=tiling, first_tiles=counts[0]),
            maps=_DOWN_MAPS(tokens=tile.token_map(rows), weights=matrices),
        )
        return [sums.narrowed(2, index * counts[0] * tile.columns, width) for index, width in enumerate(widths)]

    def up(self, ctx: ExecContext, tokens: Tokens, weights: Weights, results: Results) -> None:
        count, steps = results.c.shape[0], _steps(results.c)
        tile = _tile_for(UP_TILES, count)
        token_tiles, head_tiles = tile.counts(count, weights.heads)
        band = max(BAND_BYTES // (128 * steps * tile.tokens), 1)
        args = _UP_ARGS(
            q_rope=views.tensor(results.q_rope),
            cos=views.matrix(tokens.cos),
            sin=views.matrix(tokens.sin),
            token_scales=results.c_scale,
            channel_scales=weights.uq.scale,
            factors=tokens.factors,
            tiling=_TILING(
                token_tiles=token_tiles, column_tiles=head_tiles, tokens=count, band=band, steps=steps, splits=1
            ),
            heads=weights.heads,
            chunks=-(-weights.latent // _CHUNK) if results.absorbed else 0,
        )
        maps = _UP_MAPS(
            tokens=tile.token_map(results.c),
            w_uq=box_map(weights.uq.matrix, weights.nope + weights.rope),
            w_uk=box_map(weights.w_uk, weights.nope, 1),
            out=box_map(results.q, min(count, 16)),
        )
        blocks = min(token_tiles * head_tiles, self._multiprocessors // tile.cluster) * tile.cluster
        self._up[tile].launch(ctx, blocks, args=args, maps=maps)
