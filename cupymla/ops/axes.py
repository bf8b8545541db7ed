"""Fits arrays with a batch axis, or with groups of heads, to kernels that know neither."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..cuda import inputs
from ..runtime import Array, ExecContext, Integers


def _copy(ctx: ExecContext, source: Array, target: Array) -> None:
    if ctx.on_host:
        target.numpy()[...] = source.numpy()
    elif len(source.shape) <= 3:
        inputs.copy(ctx, source, target)
    else:
        axis = source.shape.index(min(source.shape))
        for index in range(source.shape[axis]):
            _copy(ctx, source.at(axis, index), target.at(axis, index))


def packed(ctx: ExecContext, array: Array) -> Array:
    """[batch, tokens, ...] as [batch * tokens, ...]. It is a view if one stride can step through both axes."""
    (batch, tokens, *sizes), (outer, inner, *strides) = array.shape, array.strides
    if min(batch, tokens) > 1 and outer != tokens * inner:
        _copy(ctx, array, dense := ctx.empty(array.shape, array.dtype))
        return packed(ctx, dense)
    return replace(array, shape=(batch * tokens, *sizes), strides=(inner if tokens > 1 else outer, *strides))


def packed_integers(ctx: ExecContext, values: Integers) -> Integers:
    if isinstance(values, np.ndarray):
        return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])
    return packed(ctx, values)


class HeadGroups(NamedTuple):
    """Deals the query heads, seen as [kv_heads, group], out to one launch for each index along `axis`."""

    kv_heads: int
    axis: int

    def parts(self, array: Array) -> list[Array]:
        """Each launch's view of [tokens, heads, ...]."""
        grouped = array.split(1, self.kv_heads)
        return [grouped.at(1 + self.axis, index) for index in range(grouped.shape[1 + self.axis])]

    @contextlib.contextmanager
    def dense_parts(self, ctx: ExecContext, result: Array | None) -> Iterator[Sequence[Array]]:
        """Likewise for a result [tokens, heads] that the kernels write without strides. It is filled at the end."""
        parts = self.parts(result) if result else []
        if not result or len(parts) < 2:
            yield parts
            return
        staged = ctx.empty((len(parts), *parts[0].shape), result.dtype)
        yield [staged.at(0, index) for index in range(len(parts))]
        strides = parts[1].ptr - parts[0].ptr, *parts[0].strides
        _copy(ctx, staged, replace(result, shape=staged.shape, strides=strides))
