"""Multi-head Latent Attention, from normalised hidden states to the output projection."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import runtime
from ..kvcache.cache import PagedCache, cache_of, pool_of
from ..kvcache.group import CacheGroup, CacheSpec
from ..kvcache.steps import Step, check_step
from ..ops import decode, internal, row_ops
from ..ops.prefill import prefill
from ..ops.sparse import run_sparse_decode
from ..runtime import Array, ExecContext
from ..specs import checks
from ..specs.metadata import DecodeArrays, Selection
from ..specs.options import DecodeOptions, SparseOptions
from ..specs.pool import Pool
from ..specs.projections import PositionScale, Rotary, Tokens
from .indexer import Indexer
from .inputs import USUAL, Inputs, LayerOptions, Lengths, plainly_few, prompt_lengths
from .parts import Linear, arrays_of
from .prologs import FusedProlog, Projections, StepwiseProlog

_UNUSED_ROW = 8
"""The width of the rows of a layer that reads another's. Its index keys must have a cache to go with."""


def with_rows_of(source: PagedCache, own: PagedCache) -> PagedCache:
    """What a layer that reads another's rows is called on: those, with its own index keys."""
    pool_of(own)  # which refuses what is no cache
    joined = cache_of(pool_of(source, "source_cache"), source.scale)
    joined.index_keys = own.index_keys
    return joined


class OptionalParts(NamedTuple):
    """The parts that only some families have."""

    query_scale: PositionScale | None = None
    window: int | None = None
    sinks: Array | None = None
    """float32 [heads]"""
    gate: Linear | None = None
    """From x to a logit for each head, or for each of its values."""


_NONE = OptionalParts()


class Parts(NamedTuple):
    projections: Projections
    w_uv: Array
    """[heads, latent, value]"""
    out_proj: Linear
    rotary: Rotary
    scale: float
    """Of the scores."""
    query_factor: float = 1.0
    """Multiplies the normalised query."""
    is_sparse: bool = False
    indexer: Indexer | None = None
    optional: OptionalParts = _NONE


class LatentAttention:
    """The prolog, then dense or sparse attention, then the two GEMMs back to the hidden size."""

    def __init__(self, parts: Parts) -> None:
        own = parts.projections
        self._prolog = FusedProlog(own) if own.can_be_fused else StepwiseProlog(own)
        self._w_uv, self._out_proj, self._query_factor = parts.w_uv, parts.out_proj, parts.query_factor
        self.rotary, self.indexer, self.scale, self.optional = parts.rotary, parts.indexer, parts.scale, parts.optional
        self.needs_selection = parts.is_sparse and not parts.indexer
        self.hidden_size, self.dtype = parts.out_proj.weight.shape[0], own.w_uk.dtype
        self.device, self._rope = runtime.place_name(parts.w_uv.device), own.rope
        self.caches = CacheGroup(
            CacheSpec(own.w_uk.shape[2], own.rope, self.dtype)
            if own.kv_down
            else CacheSpec(_UNUSED_ROW, 0, self.dtype),
            parts.indexer.cache_spec(self.dtype) if parts.indexer else None,
        )
        self._take_weights()

    def _take_weights(self) -> None:
        """The prolog's have their own lease."""
        others = arrays_of((self._out_proj, self.rotary, self.indexer, self.optional))
        self._w_uv, self._identity = runtime.leased(self._w_uv, *others), object()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._take_weights()

    @property
    def reads_positions(self) -> bool:
        """Even when it is given `angles`."""
        return bool(self.rotary.growth or self.optional.query_scale or (self.indexer and self.indexer.query_scale))

    @property
    def picks(self) -> tuple[int, int]:
        """The tokens that its indexer chooses, and the columns of a selection beyond those."""
        return (self.indexer.top_k, self.indexer.tail) if self.indexer else (0, 0)

    def check_new_cache(self, index_format: str, page_size: int) -> None:
        if self.indexer and self.indexer.pools:
            self.indexer.pools.check_cache(index_format, page_size)

    def check_fp8_queries(self, format: str, index_format: str) -> None:
        if format != "fp8":
            raise ValueError(f'fp8_queries: expected format="fp8" beside it, got {format!r}')

    def __call__(
        self, x: Any, cache: PagedCache, step: Step, selection: Any, selects: bool,
        angles: Sequence[Any] = (None, None), options: LayerOptions = USUAL,
    ) -> tuple[Any, Any]:  # fmt: skip
        """The output, and if it `selects` the selection. `angles`, cos and sin [T, rope], replace the layer's own."""
        decode.check_format(pool := pool_of(cache), options.fp8_queries)
        sources = Inputs.sources(x, check_step(step, pool), selection, angles)
        keys = pool_of(cache.index_keys) if self.indexer and cache.index_keys else None
        kept = {"the layer": self._w_uv, "its prolog": self._prolog.w_uk, "cache": pool.latent}
        if keys:
            kept["cache.index_keys"] = keys.latent
        forward = functools.partial(self._forward, cache, keys, kept, step, selects, options)
        # A prompt's launches follow its lengths.
        if getattr(x, "shape", None) and (options.absorbs or plainly_few(x.shape[0], step)):
            key = self._identity, keys, self.scale, selects, options
            out, chosen = pool.launches.call(forward, sources, key, tuple(kept.values()))
        else:
            out, chosen = forward(*sources)
        return out, chosen if selection is None else selection

    def _forward(
        self, cache: PagedCache, keys: Pool | None, kept: dict[str, Array], step: Step, selects: bool,
        options: LayerOptions, *sources: Any,
    ) -> tuple[Any, Any]:  # fmt: skip
        given = Inputs.checked(sources, self.hidden_size, self._rope, self.dtype)
        self._check_sparse(keys, given)
        with ExecContext({"x": given.x, **kept, **given._asdict()}) as ctx:
            self._check_limits(ctx, pool_of(cache), keys, given)
            absorbs = options.absorbs or self.optional.window
            lengths = None if absorbs else prompt_lengths(ctx, given.x.shape[0], step)
            out, own = self._run(ctx, given, cache, keys, lengths, selects, options)
            return ctx.result(out), ctx.result(own) if own and selects else None

    def _check_sparse(self, keys: Pool | None, given: Inputs) -> None:
        if self.indexer:
            self.indexer.check(keys, given)
        if self.needs_selection and given.selection is None:
            raise ValueError("selection: expected an earlier layer's, since this one has no indexer, got None")
        if not self.needs_selection and given.selection is not None:
            raise ValueError("selection: expected None, got an array")

    def _check_limits(self, ctx: ExecContext, pool: Pool, keys: Pool | None, given: Inputs) -> None:
        """What attention would refuse only after the prolog has written the step's rows."""
        internal.check_widths(ctx, pool, bool(self.optional.window))
        if self.indexer and keys:
            internal.check_keys(ctx, keys, self.dtype, self.indexer.heads)
        if given.selection is not None:
            checks.slots(ctx, given.selection, pool.num_pages * pool.page_size)
        given.metadata.check_shapes(given.x.shape[0], "x")
        given.metadata.check_values(ctx, pool, given.x.shape[0])

    def _run(
        self,
        ctx: ExecContext,
        given: Inputs,
        cache: PagedCache,
        keys: Pool | None,
        lengths: Lengths | None,
        selects: bool,
        options: LayerOptions,
    ) -> tuple[Array, Array | None]:
        """The output, and the indexer's selection if one was made. Only a step with a prompt has `lengths`."""
        count, (heads, _, value), pool, indexer = given.x.shape[0], self._w_uv.shape, pool_of(cache), self.indexer
        # Prompts that the indexer would select whole are attended densely, which is the same and quicker.
        sparse = self.needs_selection or bool(indexer and not (lengths and indexer.selects_all(lengths.seq_lens.max())))
        tokens, own, (query_scale, window, sinks, gate) = self._tokens(ctx, given), None, self.optional
        made = self._prolog(ctx, tokens, pool, given.slots, sparse or not lengths, bool(indexer))
        if query_scale:
            for part in (made.q, made.q_rope):
                row_ops.scale(ctx, part, query_scale, given.positions)
        if indexer and keys:
            queries = indexer.prepare(ctx, tokens, made.c, keys, given)
            own = indexer.select(ctx, queries, keys, given) if sparse or selects else None

        merged, scale = ctx.empty((count, heads * value), self.dtype), self.scale * self._query_factor
        values, lse = merged.split(1, heads), None
        if lengths and not sparse:
            arrays = made.q, made.q_rope, self._prolog.w_uk, self._w_uv
            prefill(*arrays, cache, given.block_table, *lengths, scale=scale, out=values, sinks=sinks)
        else:
            in_place = DecodeArrays(made.q, made.q_rope, made.q, lse := ctx.empty((count, heads), "float32"))
            if sparse:
                slots = runtime.integers(own or given.selection, "selection", 2)
                run_sparse_decode(
                    ctx, in_place, [Selection(pool, slots)], SparseOptions(scale, options.batch_invariant)
                )
            else:
                chosen = DecodeOptions(scale, True, 0, options.batch_invariant, options.fp8_queries, window)
                decode.run(ctx, in_place, pool, given.metadata, chosen, given.prefix_groups)
            internal.gemm(ctx, made.q, self._w_uv, values)
        gates = gate(ctx, given.x).split(1, heads) if gate else made.gates
        row_ops.gate(ctx, values, lse, lse and sinks, gates)  # prefill has taken the sinks in already
        return self._out_proj(ctx, merged), own

    def _tokens(self, ctx: ExecContext, given: Inputs) -> Tokens:
        if given.cos and given.sin and not self.rotary.growth:
            return Tokens(given.x, given.cos, given.sin)
        own = internal.with_angles(ctx, given.x, self.rotary, given.positions, given.seq_lens, given.cu_q_lens)
        return own._replace(cos=given.cos or own.cos, sin=given.sin or own.sin)
