"""The indexer of a sparse model, which chooses the keys that each query attends to."""

from __future__ import annotations

from typing import NamedTuple

from ..ops import internal, row_ops
from ..ops.sparse import run_select_slots
from ..runtime import Array, ExecContext, Integers
from ..specs.metadata import AttentionMetadata
from ..specs.pool import Pool
from ..specs.projections import KeyNorm, PositionScale, Tokens
from .parts import Linear, Norm


class Indexer(NamedTuple):
    q_proj: Linear
    """From the compressed query."""
    k_proj: Linear
    weights_proj: Linear
    """From a token to a weight for each head."""
    k_norm: Norm
    interleaved: bool
    """Whether RoPE pairs neighbouring columns, and not the two halves."""
    top_k: int
    rotates_last: bool = False
    """Whether RoPE takes the last columns, and not the first."""
    input_norm: Norm | None = None
    """Of what `q_proj` reads."""
    query_scale: PositionScale | None = None

    @property
    def heads(self) -> int:
        return self.weights_proj.weight.shape[0]

    @property
    def width(self) -> int:
        return self.k_proj.weight.shape[0]

    def prepare(
        self, ctx: ExecContext, tokens: Tokens, c: Array, keys: Pool, slots: Integers, positions: Integers
    ) -> tuple[Array, Array]:
        """Caches the tokens' keys, and returns their queries and the weights of their heads.

        The models also scale both by positive constants, which cannot change what is chosen.
        """
        if self.input_norm:
            c = row_ops.norm(ctx, c.split(1, 1), self.input_norm).at(1, 0)
        q, new_keys = self.q_proj(ctx, c).split(1, self.heads), self.k_proj(ctx, tokens.x)
        weights = self.weights_proj(ctx, tokens.x, "float32")
        if self.query_scale:
            row_ops.scale(ctx, q, self.query_scale, positions)
        assert self.k_norm.bias
        first = self.width - tokens.cos.shape[1] if self.rotates_last else 0
        norm = KeyNorm(self.k_norm.weight, self.k_norm.bias, self.k_norm.eps, self.interleaved, first)
        internal.prepare_indexer(ctx, q, new_keys, tokens, norm, keys, slots)
        return q, weights

    def select(self, ctx: ExecContext, queries: tuple[Array, Array], keys: Pool, metadata: AttentionMetadata) -> Array:
        k = min(self.top_k, metadata.block_table.shape[1] * keys.page_size)
        return run_select_slots(ctx, *queries, keys, metadata, k)
