"""The small parts of which layers are built. Their arrays are used in place."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..ops import internal
from ..ops.prolog import quantise_channels
from ..runtime import Array, ExecContext, view


class Linear(NamedTuple):
    """x . weight^T + bias. A layer need not know how the weight is stored."""

    weight: Array
    """[out, in]: floating, or int8 with a `scale` for each output."""
    bias: Array | None = None
    scale: Array | None = None

    def as_int8(self) -> Linear:
        values, scale = quantise_channels(self.weight.transposed())
        return Linear(view(values, "weight").transposed(), self.bias, view(scale, "scale"))

    def __call__(self, ctx: ExecContext, x: Array, dtype: str | None = None) -> Array:
        """From [T, in] to [T, out], in the dtype of `x` or in float32."""
        assert self.scale is None, "only the prolog's fused kernels multiply by int8 weights"
        out = ctx.empty((x.shape[0], self.weight.shape[0]), dtype or x.dtype)
        internal.gemm(ctx, x.split(1, 1), self.weight.split(0, 1).transposed(), out.split(1, 1), self.bias)
        return out

    def for_prolog(self, name: str) -> dict[str, Any]:
        """As the arguments of `PrologWeights` for its matrix of that name."""
        given = {f"w_{name}": self.weight.transposed(), f"{name}_bias": self.bias, f"{name}_scale": self.scale}
        return {key: array for key, array in given.items() if array}


class Norm(NamedTuple):
    """An RMSNorm, or with a bias a LayerNorm. The kernel that writes its input applies it."""

    weight: Array
    eps: float
    bias: Array | None = None
