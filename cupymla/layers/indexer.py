"""The indexer of a sparse model, which chooses the keys that each query attends to."""

from __future__ import annotations

from typing import NamedTuple

from ..kvcache.group import CacheSpec
from ..ops import internal, key_pools, row_ops
from ..ops.sparse import run_select_slots
from ..runtime import Array, ExecContext, Integers
from ..specs.formats import FLOATS
from ..specs.pool import Pool
from ..specs.projections import KeyNorm, PositionScale, Tokens
from .inputs import Inputs
from .parts import Linear, Norm


class SingleKeys(NamedTuple):
    """Each token has a key, which RoPE rotates like the queries."""

    norm: Norm
    interleaved: bool
    """Whether RoPE pairs neighbouring columns, and not the two halves."""
    rotates_last: bool
    """Whether it takes the last columns, and not the first."""

    def write(self, ctx: ExecContext, q: Array, new: Array, tokens: Tokens, keys: Pool, slots: Integers) -> None:
        assert self.norm.bias
        first = keys.latent_dim - tokens.cos.shape[1] if self.rotates_last else 0
        norm = KeyNorm(self.norm.weight, self.norm.bias, self.norm.eps, self.interleaved, first)
        internal.prepare_indexer(ctx, q, new, tokens, norm, keys, slots)

    def select(self, ctx: ExecContext, queries: tuple[Array, Array], keys: Pool, given: Inputs, k: int) -> Array:
        return run_select_slots(ctx, *queries, keys, given.metadata, k)


class PooledKeys(NamedTuple):
    """Adjacent tokens share a key: the mean of theirs under a softmax for each column. There is no RoPE."""

    norm: Norm
    logits_proj: Linear
    bias: Array
    """float32 [tokens of a pool, width], added to the logits."""
    tail: int
    """How many tokens of its own open pool a query may take, beside those that it chooses."""

    def check_cache(self, format: str, page_size: int) -> None:
        if format not in FLOATS:
            raise ValueError(f"index_format: expected one of {', '.join(FLOATS)} for pooled keys, got {format!r}")
        if page_size % (size := self.bias.shape[0]):
            raise ValueError(f"page_size: expected a multiple of the {size} tokens of an index key, got {page_size}")

    def write(self, ctx: ExecContext, q: Array, new: Array, tokens: Tokens, keys: Pool, slots: Integers) -> None:
        normalised = row_ops.norm(ctx, new.split(1, 1), self.norm).at(1, 0)
        internal.write(ctx, keys, normalised, self.logits_proj(ctx, tokens.x), slots)
        key_pools.close(ctx, keys, self.bias, slots)

    def select(self, ctx: ExecContext, queries: tuple[Array, Array], keys: Pool, given: Inputs, k: int) -> Array:
        size = self.bias.shape[0]
        chosen = run_select_slots(ctx, *queries, key_pools.pooled(keys, size), given.metadata, k // size)
        return key_pools.list_tokens(ctx, keys, chosen, given.slots, size, self.tail)


class Indexer(NamedTuple):
    q_proj: Linear
    """From the compressed query."""
    k_proj: Linear
    weights_proj: Linear
    """From a token to a weight for each head."""
    keys: SingleKeys | PooledKeys
    top_k: int
    """In tokens."""
    input_norm: Norm | None = None
    """Of what `q_proj` reads."""
    query_scale: PositionScale | None = None

    @property
    def heads(self) -> int:
        return self.weights_proj.weight.shape[0]

    @property
    def pools(self) -> PooledKeys | None:
        return self.keys if isinstance(self.keys, PooledKeys) else None

    @property
    def tail(self) -> int:
        """The columns of a selection beyond `top_k`."""
        return self.pools.tail if self.pools else 0

    def cache_spec(self, dtype: str) -> CacheSpec:
        width = self.k_proj.weight.shape[0]
        return CacheSpec(width, width if self.pools else 0, dtype)

    def selects_all(self, length: int) -> bool:
        """Whether each query of a sequence of that length takes all the keys that it sees."""
        return length <= self.top_k and (not self.pools or self.tail == self.pools.bias.shape[0] - 1)

    def check(self, keys: Pool | None, given: Inputs) -> None:
        if not keys or (keys.latent_dim, keys.rope_dim) != self.cache_spec(keys.dtype)[:2]:
            raise ValueError("cache: expected one from this layer's new_cache, got one without its indexer's keys")
        if self.pools:
            self.pools.check_cache(keys.format.name, keys.page_size)
            if given.tree_mask is not None:
                raise ValueError("step: expected one without a tree_mask, since the indexer pools adjacent tokens")

    def prepare(self, ctx: ExecContext, tokens: Tokens, c: Array, keys: Pool, given: Inputs) -> tuple[Array, Array]:
        """Caches the tokens' keys, and returns their queries and the weights of their heads.

        The models also scale both by positive constants, which cannot change what is chosen.
        """
        if self.input_norm:
            c = row_ops.norm(ctx, c.split(1, 1), self.input_norm).at(1, 0)
        q, new_keys = self.q_proj(ctx, c).split(1, self.heads), self.k_proj(ctx, tokens.x)
        weights = self.weights_proj(ctx, tokens.x, "float32")
        if self.query_scale:
            row_ops.scale(ctx, q, self.query_scale, given.positions)
        self.keys.write(ctx, q, new_keys, tokens, keys, given.slots)
        return q, weights

    def select(self, ctx: ExecContext, queries: tuple[Array, Array], keys: Pool, given: Inputs) -> Array:
        return self.keys.select(ctx, queries, keys, given, min(self.top_k, given.block_table.shape[1] * keys.page_size))
