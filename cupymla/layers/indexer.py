"""The indexer of DeepSeek-V3.2 and GLM-5, which chooses the keys that each query attends to."""

from __future__ import annotations

from collections.abc import Mapping

from ..kvcache.cache import PagedCache, pool_of
from ..models.config import NORM_EPS, Config
from ..ops import internal
from ..runtime import Array, ExecContext, Integers
from ..specs.metadata import AttentionMetadata
from ..specs.projections import KeyNorm, Tokens

TENSORS = tuple(
    f"indexer.{name}" for name in ("wq_b.weight", "wk.weight", "weights_proj.weight", "k_norm.weight", "k_norm.bias")
)


class Indexer:
    def __init__(self, config: Config, tensors: Mapping[str, Array], hidden: int, q_rank: int, rope: int) -> None:
        w_q, w_k, w_heads, gamma, beta = given = [tensors[name] for name in TENSORS]
        self.heads = config.integer("index_n_heads", w_heads.shape[0])
        self.width = width = config.integer("index_head_dim", w_k.shape[0])
        shapes = (self.heads * width, q_rank), (width, hidden), (self.heads, hidden), (width,), (width,)
        for name, array, shape in zip(TENSORS, given, shapes, strict=True):
            if array.shape != shape:
                raise ValueError(f"{name}: expected shape {shape}, got {array.shape}")
        if width < rope:
            raise ValueError(f"index_head_dim: expected at least the {rope} columns that are rotated, got {width}")
        self.top_k = config.integer("index_topk")
        self._matrices = [each.split(0, 1).transposed() for each in (w_q, w_k, w_heads)]
        self._norm = KeyNorm(gamma, beta, NORM_EPS, config.get("indexer_rope_interleave", bool, False))

    def prepare(
        self, ctx: ExecContext, tokens: Tokens, c: Array, keys: PagedCache, slots: Integers
    ) -> tuple[Array, Array]:
        """Caches the tokens' keys, and returns their queries and the weights of their heads.

        The models also scale both by positive constants, which cannot change what is chosen.
        """
        count, dtype = c.shape[0], c.dtype
        q, new_keys = ctx.empty((count, self.heads * self.width), dtype), ctx.empty((count, self.width), dtype)
        weights = ctx.empty((count, self.heads), "float32")
        for rows, matrix, out in zip((c, tokens.x, tokens.x), self._matrices, (q, new_keys, weights), strict=True):
            internal.gemm(ctx, rows.split(1, 1), matrix, out.split(1, 1))
        internal.prepare_indexer(ctx, q.split(1, self.heads), new_keys, tokens, self._norm, pool_of(keys), slots)
        return q.split(1, self.heads), weights

    def select(
        self, ctx: ExecContext, queries: tuple[Array, Array], keys: PagedCache, metadata: AttentionMetadata
    ) -> Array:
        k = min(self.top_k, metadata.block_table.shape[1] * keys.page_size)
        return internal.select_slots(ctx, *queries, pool_of(keys), metadata, k)
