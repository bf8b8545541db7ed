"""Launches norm_rope.cu and index_norm_rope.cu."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..runtime import Array, ExecContext, Integers
from ..specs.pool import Pool
from ..specs.projections import KeyNorm, RopeTable
from . import head_gemm, inputs, views
from .head_gemm import THREADS, Shape
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import struct_named
from .row_type import RowType

ROPE_WIDTHS = 16, 32, 64, 128
INDEX_WIDTH = 128
_ARGS, _INDEX_ARGS, _TABLE = map(struct_named, ("NormRopeArgs", "IndexNormRopeArgs", "RopeTable"))


class Rotation(NamedTuple):
    """The macros of rope_table.cuh, and the type of what is rotated."""

    dtype: str = "bfloat16"
    angles: str = "bfloat16"
    width: int = 64
    interleaved: bool = True

    @classmethod
    def of(cls, q: Array, table: RopeTable) -> Rotation:
        return cls(q.dtype, table.rows.dtype, table.rows.shape[1], table.interleaved)

    def parameters(self) -> dict[str, object]:
        return {"T": self.dtype, "ANGLE_T": self.angles, "ROTATED": self.width, "INTERLEAVED": int(self.interleaved)}


def module(target: Target, row: RowType, rotation: Rotation, w_uk: Shape) -> Module:
    return loader.module("gemm/norm_rope.cu", target, **row.parameters(), **rotation.parameters(), **w_uk.parameters())


def index_module(target: Target, row: RowType, rotation: Rotation) -> Module:
    parameters = row.parameters() | rotation.parameters()
    return loader.module("sparse/index_norm_rope.cu", target, **parameters, THREADS=THREADS)


DEFAULT = [
    module(Target(), RowType(), Rotation(), Shape()),
    index_module(Target(), RowType(INDEX_WIDTH, 0, "float8_e4m3fn", group=INDEX_WIDTH), Rotation(interleaved=False)),
]


def _shared_arguments(ctx: ExecContext, q: Array, table: RopeTable, slots: Integers) -> dict[str, Any]:
    tokens, heads, _ = q.shape
    inputs.count_rows(tokens, heads + 1, "q")
    rows, (positions, places) = inputs.rows(ctx, table.rows), inputs.integers(ctx, table.positions, slots)
    return {
        "table": _TABLE(rows=views.matrix(rows), count=rows.shape[0], positions=views.integers(positions)),
        "slots": views.integers(places),
        "tokens": tokens,
        "heads": heads,
        "slotted": places.shape[0],
    }


def norm_rope(
    ctx: ExecContext, q: Array, kv: Array, gamma: Array, eps: float, table: RopeTable, pool: Pool, slots: Integers,
    w_uk: Array | None, outs: tuple[Array, ...],
) -> None:  # fmt: skip
    """`outs` holds q_latent if there is a `w_uk`, and otherwise the latent and the RoPE key."""
    (tokens, heads, width), shape = q.shape, Shape.of(w_uk) if w_uk else Shape()
    nope, (latent, rope) = width - pool.rope_dim, (None, None) if w_uk else outs
    kernels = module(loader.target_of(ctx.device), RowType.of(pool), Rotation.of(q, table), shape)
    args = _ARGS(
        q_rope=views.tensor(q.narrowed(2, nope, pool.rope_dim)),
        kv=views.matrix(inputs.rows(ctx, kv)),
        latent=views.matrix(latent),
        rope=views.matrix(rope),
        gamma=views.floats(inputs.rows(ctx, gamma)),
        eps=eps,
        **_shared_arguments(ctx, q, table, slots),
    )
    blocks = -(-tokens // (THREADS // 32)) + -(-tokens * (heads + 1) * pool.rope_dim // (8 * THREADS))
    if w_uk:
        gemm, blocks = head_gemm.arguments(q, w_uk, outs[0]), blocks + shape.blocks(tokens, heads)
        kernels.kernel("norm_rope_absorb", ctx.device).launch(ctx, blocks, args=args, pool=views.pool(pool), gemm=gemm)
    else:
        kernels.kernel("norm_rope", ctx.device).launch(ctx, blocks, args=args, pool=views.pool(pool))


def index_norm_rope(
    ctx: ExecContext, q: Array, keys: Array, weights: Array, norm: KeyNorm, table: RopeTable, pool: Pool,
    slots: Integers, q_out: Array, weights_out: Array,
) -> None:  # fmt: skip
    kernels = index_module(loader.target_of(ctx.device), RowType.of(pool), Rotation.of(q, table))
    args = _INDEX_ARGS(
        q=views.tensor(inputs.rows(ctx, q)),
        keys=views.matrix(inputs.rows(ctx, keys)),
        weights=views.matrix(inputs.rows(ctx, weights)),
        q_out=q_out,
        weights_out=weights_out,
        gamma=views.floats(inputs.rows(ctx, norm.gamma)),
        beta=views.floats(inputs.rows(ctx, norm.beta)),
        eps=norm.eps,
        **_shared_arguments(ctx, q, table, slots),
    )
    blocks = -(-q.shape[0] * (q.shape[1] + 1) * INDEX_WIDTH // (8 * THREADS))
    kernels.kernel("index_norm_rope", ctx.device).launch(ctx, blocks, args=args, pool=views.pool(pool))
