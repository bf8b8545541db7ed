"""DeepSeek-V4's attention: over a window of rows, and over rows that each compress a group of tokens."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import runtime
from ..kvcache.cache import PagedCache, memory_of, rings_of
from ..kvcache.group import CacheGroup, CacheSpec, RingSpec
from ..kvcache.steps import Step, check_stateful_step
from ..ops import internal, rings
from ..ops.sparse import run_select_slots, run_sparse_decode
from ..runtime import Array, ExecContext, Integers
from ..specs import checks
from ..specs.formats import E4M3, format_named
from ..specs.metadata import AttentionMetadata, DecodeArrays
from ..specs.options import SparseOptions
from ..specs.pool import Pool
from ..specs.projections import Rotary
from ..specs.rings import Sequences, WindowInputs
from .compressor import Compressor
from .inputs import USUAL, LayerOptions, plainly_few
from .parts import Linear, arrays_of
from .stacked import Grouped, Stacked


class CompressedParts(NamedTuple):
    dtype: str
    down: Stacked
    """From a token to its compressed query and its row."""
    gamma_c: Array
    gamma_row: Array
    eps: float
    up: Stacked
    """From the compressed query to the heads, and to the indexer's."""
    sinks: Array
    """float32 [heads]"""
    rotary: Rotary
    window: int
    out_down: Grouped
    out_up: Linear
    compressors: tuple[Compressor, ...] = ()
    """That of the rows, and that of the index keys. Without the second, a query sees all compressed rows."""
    pooled: Stacked = Stacked((), ())
    """From a token to the values and the logits of each compressor, and then to the weights of the indexer's heads."""
    top_k: int = 0


class _Caches(NamedTuple):
    paged: list[Pool]
    """One for each compressor, or one without rows."""
    window: Pool
    open_groups: list[Pool]

    @classmethod
    def of(cls, cache: PagedCache) -> _Caches:
        if not rings_of(cache):
            raise ValueError(f"cache: expected one from this layer's new_cache, got one without a window: {cache!r}")
        window, *open_groups = (ring.pool for ring in rings_of(cache))
        return cls([memory_of(each) for each in (cache, cache.index_keys) if each], window, open_groups)

    @property
    def all(self) -> list[Pool]:
        return [*self.paged, self.window, *self.open_groups]


class CompressedAttention:
    """A row is both key and value of all heads, so nothing is absorbed, and prompts take the same path as drafts."""

    needs_selection, reads_positions, picks = False, True, (0, 0)
    """No later layer takes its selection."""

    def __init__(self, parts: CompressedParts) -> None:
        self._parts, self.rotary, self.top_k = parts, parts.rotary, parts.top_k
        self.hidden_size, self.dtype, width = parts.out_up.weight.shape[0], parts.dtype, parts.gamma_row.shape[0]
        self.scale, self.device = width**-0.5, runtime.place_name(parts.sinks.device)
        rows, *keys = [each.rows for each in parts.compressors] or [CacheSpec(width, 0, self.dtype, 0)]
        open_groups = (each.ring for each in parts.compressors)
        self.caches = CacheGroup(rows, keys[0] if keys else None, (RingSpec(parts.window - 1), *open_groups))
        self._lease_weights()

    def _lease_weights(self) -> None:
        self._sinks, self._identity = runtime.leased(self._parts.sinks, *arrays_of(self._parts)), object()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._lease_weights()

    def check_new_cache(self, index_format: str, page_size: int) -> None:
        """Its keys may have any format, and `caches` checks the page size."""

    def check_fp8_queries(self, format: str, index_format: str) -> None:
        if self.top_k and format_named(index_format).latent != E4M3:
            raise ValueError(f"fp8_queries: expected False, since the index_format is {index_format}, got True")

    def __call__(
        self, x: Any, cache: PagedCache, step: Step, selection: Any, selects: bool,
        angles: Sequence[Any] = (None, None), options: LayerOptions = USUAL,
    ) -> tuple[Any, Any]:  # fmt: skip
        """The output, and if it `selects` the indexer's selection. RoPE is its own, so it reads no `angles`."""
        paged, caches = memory_of(cache), _Caches.of(cache)
        check_stateful_step(step, paged)
        if selection is not None:
            raise ValueError("selection: expected None, got an array")
        few = bool(getattr(x, "shape", None)) and plainly_few(x.shape[0], step)
        sources = x, step.positions, step.block_table, step.seq_lens, step.cu_q_lens, step.states
        kept = {"the layer": self._sinks} | {f"cache {index}": pool.latent for index, pool in enumerate(caches.all)}
        forward = functools.partial(self._forward, cache, kept, few, selects, options)
        if not few:
            return forward(*sources)
        key = self._identity, *(pool.identity for pool in caches.all), self.scale, selects, options
        out, chosen = paged.launches.call(forward, sources, key, tuple(kept.values()))
        return out, chosen

    def _forward(
        self, cache: PagedCache, kept: dict[str, Array], few: bool, selects: bool, options: LayerOptions,
        x: Any, positions: Any, block_table: Any, seq_lens: Any, cu_q_lens: Any, states: Any,
    ) -> tuple[Any, Any]:  # fmt: skip
        self.caches.check(cache)
        caches, parts = _Caches.of(cache), self._parts
        x = checks.floats(x, "x", ("tokens", self.hidden_size), self.dtype)
        positions = runtime.integers(positions, "positions")
        if x.shape[0] != positions.shape[0]:
            raise ValueError(f"x: expected the step's {positions.shape[0]} tokens, got {x.shape[0]}")
        metadata = AttentionMetadata.read(block_table, seq_lens, cu_q_lens, None)
        metadata.check_shapes(x.shape[0], "x")
        assert metadata.cu_q_lens is not None
        sequences = Sequences(*metadata[:2], metadata.cu_q_lens, runtime.integers(states, "states"))
        checks.shape(sequences.states, "states", (2 * metadata.seq_lens.shape[0],))
        if options.fp8_queries:
            self.check_fp8_queries(caches.window.format.name, caches.paged[-1].format.name)
        with ExecContext({"x": x, **kept, "positions": positions, **sequences._asdict()}) as ctx:
            internal.check_widths(ctx, caches.window)
            rings.check_limits(
                ctx, [caches.window, *caches.paged], 2 * self.rotary.frequencies.shape[1], parts.gamma_c.shape[0]
            )
            if self.top_k:
                internal.check_keys(ctx, caches.paged[1], self.dtype, parts.pooled.widths[-1][-1])
            out, chosen = self._run(ctx, x, positions, sequences, caches, few, options)
            return ctx.result(out), ctx.result(chosen) if chosen and selects else None

    def _run(
        self, ctx: ExecContext, x: Array, positions: Integers, sequences: Sequences, caches: _Caches, few: bool,
        options: LayerOptions,
    ) -> tuple[Array, Array | None]:  # fmt: skip
        parts, tokens, heads = self._parts, x.shape[0], self._sinks.shape[0]
        (c, rows), pooled = parts.down(ctx, x), parts.pooled(ctx, x, "float32")
        given = WindowInputs(rows, c, parts.gamma_row, parts.gamma_c, parts.eps, self.rotary, positions)
        sees_all = len(parts.compressors) == 1
        seen = rings.window_rows(ctx, given, caches.window, parts.window - 1, few, caches.paged[0], sees_all, sequences)
        for index, compressor in enumerate(parts.compressors):
            values, logits = pooled[2 * index : 2 * index + 2]
            compressor(ctx, values, logits, caches.open_groups[index], caches.paged[index], sequences)

        (merged, *index_queries), chosen = parts.up(ctx, c), None
        if self.top_k:
            # The model also scales the heads' weights by a positive constant, which cannot change what is chosen.
            weights, keys = pooled[-1], caches.paged[1]
            rings.rotate_heads(ctx, queries := index_queries[0].split(1, weights.shape[1]), self.rotary, positions)
            k = min(self.top_k, sequences.block_table.shape[1] * keys.page_size)
            metadata = AttentionMetadata(*sequences[:3], None)
            chosen = run_select_slots(ctx, queries, weights, keys, metadata, k, options.fp8_queries)
            seen.append(rings.selection(ctx, caches.paged[0], chosen))

        q = merged.split(1, heads)
        later = parts.eps > 0 and rings.attention_normalises(ctx, q, seen, self.rotary)
        rings.rotate_heads(ctx, q, self.rotary, positions, eps=None if later else parts.eps)
        lse = ctx.empty((tokens, heads), "float32")
        in_place = DecodeArrays(q, q.narrowed(2, 0, 0), q, lse, self._sinks, query_eps=parts.eps if later else 0.0)
        run_sparse_decode(ctx, in_place, seen, SparseOptions(self.scale, options.batch_invariant))
        rings.rotate_heads(ctx, q, self.rotary, positions, sign=-1)
        return parts.out_up(ctx, parts.out_down(ctx, merged)), chosen
