"""Projections that work together: several of one input, or one for each group of an input's columns."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import NamedTuple

from ..ops import internal
from ..runtime import Array, ExecContext
from ..specs.projections import GROUPED_ROWS, Blocks, LowRank
from .parts import Linear


def _is_plain(linear: Linear) -> bool:
    return linear == Linear(linear.weight)


def _follows(first: Linear, second: Linear) -> bool:
    """Whether both are plain, and the second's rows carry on from the first's in one allocation."""
    a, b = first.weight, second.weight
    alike = (a.strides, a.shape[1], a.dtype) == (b.strides, b.shape[1], b.dtype) and a.owner is b.owner
    return alike and _is_plain(first) and _is_plain(second) and b.ptr == a.ptr + a.shape[0] * a.strides[0]


class Stacked(NamedTuple):
    """Projections of one input. Those whose weights lie one after another are one GEMM."""

    gemms: tuple[Linear, ...]
    widths: tuple[tuple[int, ...], ...]
    """Of the results that each GEMM holds."""

    @classmethod
    def of(cls, *linears: Linear) -> Stacked:
        gemms: list[Linear] = []
        widths: list[tuple[int, ...]] = []
        for each in linears:
            rows, inner = each.weight.shape
            if gemms and _follows(gemms[-1], each):
                widths[-1] += (rows,)
                gemms[-1] = Linear(replace(gemms[-1].weight, shape=(sum(widths[-1]), inner)))
            else:
                gemms.append(each)
                widths.append((rows,))
        return cls(tuple(gemms), tuple(widths))

    def __call__(self, ctx: ExecContext, x: Array, dtype: str | None = None) -> list[Array]:
        outs = [ctx.empty((x.shape[0], sum(widths)), dtype or x.dtype) for widths in self.widths]
        for first in range(0, len(outs), 2):  # two in fp8 share a launch
            pair = slice(first, first + 2)
            internal.linears(ctx, x, [each.projection for each in self.gemms[pair]], outs[pair])
        return [
            out.narrowed(1, end - width, width)
            for out, widths in zip(outs, self.widths, strict=True)
            for end, width in zip(itertools.accumulate(widths), widths, strict=True)
        ]


def _rows(linear: Linear, rows: slice) -> Linear:
    blocks, low_rank, count = linear.blocks, linear.low_rank, rows.stop - rows.start
    if blocks:
        scales = blocks.scales[rows.start // blocks.rows : -(-rows.stop // blocks.rows)]
        if scales.shape[0] > 1 and rows.start % blocks.rows:
            raise ValueError(f"expected each group of {count} outputs to start a block of {blocks.rows} scaled rows")
        blocks = Blocks(scales, min(blocks.rows, count), blocks.columns)
    low_rank = low_rank and LowRank(low_rank.down, low_rank.up[rows])
    return Linear(linear.weight[rows], linear.bias and linear.bias[rows], blocks=blocks, low_rank=low_rank)


class Grouped(NamedTuple):
    """Each group of an input's columns goes through its own rows of the weight."""

    whole: Linear
    groups: int

    def linears(self) -> list[Linear]:
        """Raises if the weight's scales cannot be shared out among the groups."""
        rank = self.whole.weight.shape[0] // self.groups
        return [_rows(self.whole, slice(group * rank, (group + 1) * rank)) for group in range(self.groups)]

    def __call__(self, ctx: ExecContext, x: Array) -> Array:
        count, out = self.groups, ctx.empty((x.shape[0], self.whole.weight.shape[0]), x.dtype)
        inputs, outputs = x.split(1, count), out.split(1, count)
        if _is_plain(self.whole):
            internal.gemm(ctx, inputs, self.whole.weight.split(0, count).transposed(), outputs)
        elif self.whole.blocks and not self.whole.low_rank and outputs.shape[2] % GROUPED_ROWS == 0:
            internal.linear(ctx, x, replace(self.whole.projection, groups=count), out)
        else:
            for group, linear in enumerate(self.linears()):
                internal.linear(ctx, inputs.at(1, group), linear.projection, outputs.at(1, group))
        return out
