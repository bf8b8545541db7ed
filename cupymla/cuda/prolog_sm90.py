"""Divides the prolog's products among Hopper's multiprocessors: prolog_down_sm90.cu and prolog_up_sm90.cu."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .. import toolkit
from ..arrays import ITEM_BYTES, Array, Side
from ..projections import Projection, Results, Tokens, Weights
from . import inputs, loader
from .loader import Block, Module, Target
from .tensor_maps import box_map

_TILING = "5i"
_DOWN = loader.Arguments(f"3q{_TILING}5i", blocks=1)
_UP = loader.Arguments(f"3q4q3q{_TILING}3i", blocks=1)
_HEAD_WIDTHS = 64, 96, 128, 192, 256
_CHUNK, _TRAY_BYTES = 128, 4096
AHEAD_BYTES = 8 << 20
"""Of w_uq, that the first kernel brings into L2: what device memory delivers until the last one has started."""
BAND_BYTES = 16 << 20
"""Of c, that stay in L2 while every head takes its turn."""
EARLY = 8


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
        dq, dkv, uq = (each.matrix.dtype for each in (weights.dq or weights.dkv, weights.dkv, weights.uq))
        return cls(weights.dtype, *widths, dq, dkv, uq, angles, weights.interleaved)


def takes(shape: Shape) -> bool:
    whole = all(width % 16 == 0 for width in (shape.hidden, shape.q_rank, shape.nope, shape.rope, shape.latent))
    return whole and shape.dtype != "float32" and shape.rope <= 64 and shape.nope + shape.rope in _HEAD_WIDTHS


class Tile(NamedTuple):
    tokens: int
    cluster: int
    columns: int = 0
    """0: a head."""
    share_weights: int = 0
    pending: int = 0
    stages: int = 16

    @property
    def weight_sharers(self) -> int:
        return self.cluster if self.share_weights else 1

    @property
    def token_sharers(self) -> int:
        return self.cluster // self.weight_sharers


DOWN_TILES = {64: Tile(64, 1, 96), 512: Tile(128, 2, 96), 2**31: Tile(128, 2, 192, 1)}
UP_TILES = {64: Tile(64, 1), 2**31: Tile(128, 2)}
"""By the most tokens that each takes."""


def _pipelined(file: str, target: Target, dtype: str, tile: Tile, stage: int, other: int, **own: object) -> Module:
    stage = max(stage, 128 * (tile.tokens + tile.columns))
    stages = min((loader.HOPPER_SHARED_BYTES - other - 1024) // stage, tile.stages)
    return loader.module(
        file, target, IN_T=dtype, TOKENS=tile.tokens, COLUMNS=tile.columns, CLUSTER=tile.cluster, STAGES=stages,
        STAGE_BYTES=stage, THREADS=2 * tile.tokens + 128, SHARED_BYTES=stages * stage + other + 1024,
        SHARE_WEIGHTS=tile.share_weights, LAGGED=tile.pending, **own,
    )  # fmt: skip


def _down_module(target: Target, dtype: str, tile: Tile) -> Module:
    return _pipelined("prolog_down_sm90.cu", target, dtype, tile, 0, 0, EARLY=EARLY)


def _up_module(target: Target, shape: Shape, tile: Tile) -> Module:
    return _pipelined(
        "prolog_up_sm90.cu", target, shape.uq, tile._replace(columns=shape.nope + shape.rope),
        2 * _CHUNK * shape.nope, tile.tokens // 16 * _TRAY_BYTES,
        T=shape.dtype, NOPE=shape.nope, ROPE=shape.rope, ANGLE_T=shape.angles, INTERLEAVED=int(shape.interleaved),
    )  # fmt: skip


def modules(target: Target, shape: Shape) -> list[Module]:
    downs = [_down_module(target, dtype, tile) for dtype in {shape.dq, shape.dkv} for tile in DOWN_TILES.values()]
    return [*downs, *(_up_module(target, shape, tile) for tile in UP_TILES.values())]


DEFAULT = modules(Target(), Shape())


def _tile_for(tiles: dict[int, Tile], tokens: int) -> Tile:
    return next(tile for most, tile in tiles.items() if tokens <= most)


def _steps(matrix: Array) -> int:
    return -(-matrix.shape[1] * ITEM_BYTES[matrix.dtype] // 128)


class Products:
    """The kernels and tensor maps of one set of weights."""

    def __init__(self, device: int, target: Target, shape: Shape, weights: Weights) -> None:
        self._multiprocessors, self._head = toolkit.multiprocessors(device), shape.nope + shape.rope
        self._down = {
            (dtype, tile): _down_module(target, dtype, tile).kernel("prolog_down_sm90", device)
            for dtype in (shape.dq, shape.dkv)
            for tile in DOWN_TILES.values()
        }
        self._up = {
            tile: _up_module(target, shape, tile).kernel("prolog_up_sm90", device) for tile in UP_TILES.values()
        }
        uq = weights.uq.matrix
        self._down_maps = {
            (each, tile): box_map(each.matrix, tile.columns // tile.weight_sharers)
            for each in (weights.dq, weights.dkv)
            for tile in DOWN_TILES.values()
            if each
        }
        self._up_maps = {
            tile: box_map(uq, self._head // tile.weight_sharers) + box_map(weights.w_uk, shape.nope, 1)
            for tile in UP_TILES.values()
        }
        self._ahead_map = box_map(uq, self._head)
        self._ahead = weights.heads, self._head, min(AHEAD_BYTES // (128 * uq.shape[0]), _steps(uq))

    def down(self, side: Side, rows: Array, projections: Sequence[Projection]) -> list[Array]:
        """The sums of one or two products, each as [splits, tokens, columns]."""
        tokens, steps = rows.shape[0], _steps(rows)
        tile = _tile_for(DOWN_TILES, tokens)
        counts = [-(-each.matrix.shape[0] // tile.columns) for each in projections]
        token_tiles, column_tiles = (
            -(-tokens // (tile.tokens * tile.weight_sharers)),
            -(-sum(counts) // tile.token_sharers),
        )
        clusters = self._multiprocessors // tile.cluster
        splits = max(min(clusters // (token_tiles * column_tiles), steps // 4), 1)
        shape = splits, tokens, column_tiles * tile.token_sharers * tile.columns
        sums = side.empty(shape, "int32" if rows.dtype == "int8" else "float32")

        first, second = (self._down_maps[each, tile] for each in (projections[0], projections[-1]))
        maps = Block(box_map(rows, tile.tokens // tile.token_sharers) + first + second + self._ahead_map)
        ahead = self._ahead if tokens <= 256 else (0, 0, 0)
        tiling = token_tiles, column_tiles, 1, steps, splits
        arguments = _DOWN.pack(maps.address, *inputs.tensor(sums), *tiling, tokens, counts[0], *ahead)
        blocks = min(token_tiles * column_tiles * splits, clusters) * tile.cluster
        self._down[rows.dtype, tile].launch(side.stream, blocks, arguments)
        return [
            sums.narrowed(2, i * counts[0] * tile.columns, each.matrix.shape[0]) for i, each in enumerate(projections)
        ]

    def up(self, side: Side, tokens: Tokens, weights: Weights, results: Results) -> None:
        count, steps = results.c.shape[0], _steps(results.c)
        tile = _tile_for(UP_TILES, count)
        token_tiles, head_tiles = (
            -(-count // (tile.tokens * tile.weight_sharers)),
            -(-weights.heads // tile.token_sharers),
        )
        band = max(BAND_BYTES // (128 * steps * tile.tokens * tile.weight_sharers), 1)
        maps = Block(
            box_map(results.c, tile.tokens // tile.token_sharers) + self._up_maps[tile] + box_map(results.q, 16)
        )
        arguments = _UP.pack(
            maps.address, *inputs.tensor(results.q_rope), *inputs.matrix(tokens.cos), *inputs.matrix(tokens.sin),
            *map(inputs.address, (results.c_scale, weights.uq.scale, tokens.factors)),
            token_tiles, head_tiles, band, steps, 1,
            count, weights.heads, -(-weights.latent // _CHUNK) if results.absorbed else 0,
        )  # fmt: skip
        blocks = min(token_tiles * head_tiles, self._multiprocessors // tile.cluster) * tile.cluster
        self._up[tile].launch(side.stream, blocks, arguments)
