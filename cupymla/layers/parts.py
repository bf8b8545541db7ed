"""The small parts of which layers are built. Their arrays are used in place."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..ops import internal
from ..ops.prolog import quantise_channels
from ..runtime import Array, ExecContext, view
from ..specs.projections import Blocks, LowRank, Norm, Projection

__all__ = ["Linear", "Norm", "arrays_of"]


def arrays_of(parts: object) -> Iterator[Array]:
    """All that some parts hold, in tuples of any depth."""
    if isinstance(parts, Array):
        yield parts
    elif isinstance(parts, tuple):
        yield from (array for each in parts for array in arrays_of(each))


class Linear(NamedTuple):
    """x . weight^T + bias. A layer need not know how the weight is stored."""

    weight: Array
    """[out, in]: floating; or int8, with a `scale` for each output; or e4m3, with `blocks`."""
    bias: Array | None = None
    scale: Array | None = None
    blocks: Blocks | None = None
    low_rank: LowRank | None = None

    @property
    def projection(self) -> Projection:
        return Projection(self.weight, self.scale, self.bias, self.blocks, self.low_rank)

    def as_int8(self) -> Linear:
        values, scale = quantise_channels(self.weight.transposed())
        return Linear(view(values, "weight").transposed(), self.bias, view(scale, "scale"))

    def __call__(self, ctx: ExecContext, x: Array, dtype: str | None = None) -> Array:
        """From [T, in] to [T, out], in the dtype of `x` or in float32."""
        assert self.scale is None, "only the prolog's fused kernels multiply by int8 weights"
        out = ctx.empty((x.shape[0], self.weight.shape[0]), dtype or x.dtype)
        internal.linear(ctx, x, self.projection, out)
        return out

    def for_prolog(self, name: str) -> dict[str, Any]:
        """As the arguments of `PrologWeights` for its matrix of that name."""
        if self.blocks or self.low_rank:
            return {f"w_{name}": self.projection}
        given = {f"w_{name}": self.weight.transposed(), f"{name}_bias": self.bias, f"{name}_scale": self.scale}
        return {key: array for key, array in given.items() if array}
