"""The steps that some models add around attention. Their arguments have been checked.

Arrays are [tokens, heads, width], of one dtype. Those that are written have a contiguous last axis.
"""

from __future__ import annotations

from ..cuda import row_ops as cuda
from ..reference import row_ops as reference
from ..runtime import Array, ExecContext, Integers
from ..specs.projections import Norm, PositionScale, Tokens


def norm(ctx: ExecContext, source: Array, weights: Norm, factor: float = 1.0, out: Array | None = None) -> Array:
    """`factor` multiplies the norm's weight."""
    out = out or ctx.empty(source.shape, source.dtype)
    if ctx.on_host:
        reference.norm(source, weights, factor, out)
    else:
        cuda.norm(ctx, source, weights, factor, out)
    return out


def rope(ctx: ExecContext, source: Array, tokens: Tokens, interleaved: bool) -> Array:
    """As in the prolog, the results are the pairs' first halves and then their second ones."""
    out = ctx.empty(source.shape, source.dtype)
    if out.shape[2] and ctx.on_host:
        reference.rope(source, tokens, interleaved, out)
    elif out.shape[2]:
        cuda.rope(ctx, source, tokens, interleaved, out)
    return out


def scale(ctx: ExecContext, values: Array, by: PositionScale, positions: Integers) -> None:
    """In place."""
    if values.shape[2] and ctx.on_host:
        reference.scale(values, by, positions)
    elif values.shape[2]:
        cuda.scale(ctx, values, by, positions)


def gate(ctx: ExecContext, values: Array, lse: Array | None, sinks: Array | None, gates: Array | None = None) -> None:
    """Changes attention's results in place, as if `sinks [heads]` had joined its softmax. They need a dense `lse`.

    The values are also multiplied by the sigmoid of `gates`, whose width may be 1. With neither, nothing runs.
    """
    if (sinks or gates) and ctx.on_host:
        reference.gate(values, lse, sinks, gates)
    elif sinks or gates:
        cuda.gate(ctx, values, lse, sinks, gates)
