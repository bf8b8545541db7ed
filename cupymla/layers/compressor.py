"""Pools each group of tokens into one cached row, as DeepSeek-V4 does for its rows and its index keys."""

from __future__ import annotations

from typing import NamedTuple

from ..kvcache.group import CacheSpec, RingSpec
from ..ops import rings
from ..runtime import Array, ExecContext
from ..specs.pool import Pool
from ..specs.rings import Pooling, Sequences


class Compressor(NamedTuple):
    pooling: Pooling
    dtype: str
    """What the layer computes in."""

    @property
    def rows(self) -> CacheSpec:
        return CacheSpec(self.pooling.width, 0, self.dtype, self.pooling.ratio)

    @property
    def ring(self) -> RingSpec:
        """Of the values and logits of the tokens whose groups are still open."""
        return RingSpec(self.pooling.reach, 2 * self.pooling.bias.shape[1])

    def __call__(
        self, ctx: ExecContext, values: Array, logits: Array, ring: Pool, rows: Pool, sequences: Sequences
    ) -> None:
        """`values` and `logits` are float32 [T, the bias's columns]."""
        rings.compress(ctx, values, logits, self.pooling, self.dtype, ring, rows, sequences)
