"""A whole attention layer."""

from __future__ import annotations

import copy
import dataclasses
import math
import operator
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import runtime
from ..kvcache.cache import PagedCache, pool_of
from ..kvcache.steps import Step, check_step
from ..layers import indexer
from ..layers.inputs import Inputs, Lengths, plainly_few, prompt_lengths
from ..ops import internal
from ..ops.internal import Recordings
from ..ops.prefill import prefill
from ..ops.prolog import PrologWeights, project, quantise_channels, weights_of
from ..ops.sparse import sparse_decode
from ..runtime import Array, ExecContext
from ..runtime.libraries import library_of
from ..runtime.switches import options
from ..specs import checks
from ..specs.formats import FLOATS, format_named
from ..specs.projections import Results, Rotary, Tokens
from . import tensors as layer_tensors
from .checkpoint import Checkpoint
from .config import NORM_EPS, Config
from .geometry import geometry_of
from .rope import rope_of
from .settings import is_positive

_INT8 = {None: (), "w_uq": ("uq",), "all": ("dq", "uq", "dkv")}
_switches = operator.attrgetter(*(field.name for field in dataclasses.fields(options)))


def read_layer(
    path_or_hub_id: str | os.PathLike[str], layer: int, dtype: Any, device: Any, int8: str | None, revision: str | None
) -> tuple[int, Config, dict[str, np.ndarray], float]:
    """Checks the arguments of `from_pretrained`. Gives the device's number, the config, the tensors and k_scale."""
    number, dtype = runtime.parse_device(device), None if dtype is None else checks.float_dtype(dtype, "dtype")
    if int8 not in tuple(_INT8):
        raise ValueError(f'int8: expected "w_uq", "all" or None, got {int8!r}')
    checkpoint = Checkpoint(path_or_hub_id, revision)
    config = Config(checkpoint.config())
    return number, config, *layer_tensors.read(checkpoint, config, checks.count(layer, "layer"), dtype)


class MLALayer:
    """From normalised hidden states to the output projection. Make one with `from_pretrained`."""

    hidden_size: int
    dtype: str
    scale: float
    """Of the scores."""
    needs_selection: bool
    """Whether this is a sparse layer without an indexer, which must be handed an earlier layer's selection."""

    @classmethod
    def from_pretrained(
        cls,
        path_or_hub_id: str | os.PathLike[str],
        layer: int = 0,
        *,
        dtype: Any = None,
        device: Any = None,
        int8: str | None = None,
        revision: str | None = None,
    ) -> MLALayer:
        """Load one attention module of a Hugging Face checkpoint, and nothing else of it.

        Args:
            path_or_hub_id: a folder with config.json and weights, or a model on the hub.
            layer: counts attention modules, of which LongCat has two a block.
            dtype: to compute in; by default the checkpoint's, or bfloat16 for fp8.
            device: "cpu", "cuda" or "cuda:N"; None takes the GPU if there is one.
            int8: "w_uq" quantises the largest matrix of the prolog, and "all" also `w_dq` and `w_dkv`.
            revision: a branch, tag or commit on the hub.
        """
        number, config, tensors, k_scale = read_layer(path_or_hub_id, layer, dtype, device, int8, revision)
        with ExecContext.on(number) as ctx:
            return cls(config, {name: ctx.adopt(values) for name, values in tensors.items()}, int8, k_scale)

    def __init__(
        self, config: Config, tensors: Mapping[str, Array], int8: str | None = None, k_scale: float = 1.0
    ) -> None:
        """Not public. The tensors, by their names within the module, are used in place."""
        self._geometry = geometry_of(config, {name: each.shape for name, each in tensors.items()})
        self.hidden_size, heads, q_rank, latent, nope, rope, value = self._geometry
        both = tensors["kv_b_proj.weight"].split(0, heads)
        self._w_uk, self._w_uv = both.narrowed(1, 0, nope), both.narrowed(1, nope, value).transposed()
        self._w_out, self._out_bias = tensors["o_proj.weight"].split(0, 1).transposed(), tensors.get("o_proj.bias")
        self.dtype, self._k_scale = both.dtype, k_scale

        given: dict[str, Any] = {"w_dq": None}
        for name, source in (
            ("dq", "q_a_proj"),
            ("uq", "q_b_proj" if q_rank else "q_proj"),
            ("dkv", "kv_a_proj_with_mqa"),
        ):
            if matrix := tensors.get(f"{source}.weight"):
                given[f"w_{name}"] = matrix.transposed()
                if name in _INT8[int8]:
                    given[f"w_{name}"], given[f"{name}_scale"] = quantise_channels(matrix.transposed())
            if bias := tensors.get(f"{source}.bias"):
                given[f"{name}_bias"] = bias
        gammas = {"gamma_q": tensors.get("q_a_layernorm.weight"), "gamma_kv": tensors["kv_a_layernorm.weight"]}
        self._weights = weights_of(
            PrologWeights(w_uk=self._w_uk, eps=NORM_EPS, rope_pairs=config.rope_pairs, **gammas, **given)
        )

        self._indexer = None
        if indexer.TENSORS[0] in tensors:
            self._indexer = indexer.Indexer(config, tensors, self.hidden_size, q_rank or self.hidden_size, rope)
        self.needs_selection = config.is_sparse and not self._indexer

        rotation = rope_of(config, nope, rope)
        with ExecContext({"weights": both}) as ctx:
            self._rotary = Rotary(
                ctx.adopt(rotation.frequencies), rotation.amplitude, rotation.original, rotation.growth
            )
        self.scale, self._query_factor = (nope + rope) ** -0.5 * rotation.score_factor, 1.0
        if config.rescales_query:
            self._query_factor = math.sqrt(self.hidden_size / (q_rank or self.hidden_size))
        if config.rescales_latent:
            self._weights.latent_factor = math.sqrt(self.hidden_size / latent)
        self._attach(*tensors.values())

    def _attach(self, *tensors: Array) -> None:
        """Sets up all that depends on where the weights lie."""
        self._recordings: weakref.WeakKeyDictionary[PagedCache, Recordings] = weakref.WeakKeyDictionary()
        others = self._w_uv, self._w_out, self._out_bias, self._rotary.frequencies
        self._w_uk = runtime.leased(self._w_uk, *others, *tensors)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_recordings"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()

    def __copy__(self) -> MLALayer:
        """As for an array, a copy has memory of its own."""
        return copy.deepcopy(self)

    @property
    def device(self) -> str:
        return runtime.place_name(self._w_uk.device)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name} {size}" for name, size in self._geometry._asdict().items())
        return f"<MLALayer {sizes}, {self.dtype} on {self.device}>"

    def new_cache(
        self,
        num_pages: int,
        page_size: int = 64,
        format: str | None = None,
        scale: float | None = None,
        *,
        index_format: str | None = None,
    ) -> PagedCache:
        """An empty cache for this layer, with its indexer's keys if it has one. Formats default to its dtype.

        The `scale` of an fp8 cache defaults to the checkpoint's calibrated `k_scale`, or else to 1.
        """
        if scale is None:
            scale = self._k_scale if format is not None and format_named(format).scaled else 1.0
            if not is_positive(scale):
                raise ValueError(f"k_scale in the checkpoint: expected a positive number, got {scale}. Pass a scale")

        def paged(latent: int, rope: int, format: str | None, scale: float) -> PagedCache:
            return PagedCache(
                num_pages,
                page_size,
                latent_dim=latent,
                rope_dim=rope,
                format=self.dtype if format is None else format,
                dtype=None if format in FLOATS else self.dtype,
                scale=scale,
                device=self.device,
            )

        cache = paged(self._weights.latent, self._weights.rope, format, scale)
        if self._indexer:
            cache.index_keys = paged(self._indexer.width, 0, index_format, 1.0)
        return cache

    def __call__(
        self, x: Any, cache: PagedCache, step: Step, *, selection: Any = None, return_selection: bool = False
    ) -> Any:
        """Cache the step's tokens `x [T, hidden]`, attend, and return [T, hidden].

        The step may mix sequences that decode, verify drafts and prefill. If none has more than 64 new tokens,
        a graph of the call replays at other lengths.

        With `return_selection` the result is (output, selection): the slots [T, k] that a sparse layer attended
        to, or None for a dense one. A later layer on the same manager that `needs_selection` takes them.
        """
        out, chosen = self._call(x, cache, step, selection, bool(return_selection))
        return (out, chosen) if return_selection else out

    def _call(
        self, x: Any, cache: PagedCache, step: Step, selection: Any, selects: bool, angles: Sequence[Any] = (None, None)
    ) -> tuple[Any, Any]:
        """The output, and if it `selects` the selection. `angles`, cos and sin [T, rope], replace the layer's own."""
        pool = pool_of(cache)
        sources = Inputs.sources(x, check_step(step, pool), selection, angles)
        kept = {"the layer": self._w_uk, "its prolog": self._weights.w_uk, "cache": pool.latent}
        if self._indexer and cache.index_keys:
            kept["cache.index_keys"] = pool_of(cache.index_keys).latent
        layouts, addresses = runtime.layout_key(*sources)
        key = None
        if layouts and x is not None and x.ndim and not options.debug and plainly_few(x.shape[0], step):
            key = layouts, selects, self.scale, cache.index_keys, _switches(options)
            recordings = self._recordings.get(cache) or self._recordings.setdefault(cache, Recordings())
            ctx = ExecContext.on(self._w_uk.device, library_of(x))
            ctx.takes(kept.values(), sources)
            if results := recordings.replay(ctx, key, addresses):
                return results[0], results[1] if selection is None else selection

        given = Inputs.checked(sources, self.hidden_size, self._weights.rope, self.dtype)
        self._check_sparse(cache, selection)
        with ExecContext({"x": given.x, **kept, **given._asdict()}) as ctx:
            self._check_limits(ctx, cache, given)
            lengths = prompt_lengths(ctx, given.x.shape[0], step)

            def chain(ctx: ExecContext, inputs: Sequence[Any]) -> tuple[Array, Array | None]:
                return self._run(ctx, Inputs(*inputs), cache, lengths, selects)

            results = recordings.record(ctx, key, given, chain) if key else None  # type: ignore[arg-type]
            out, chosen = results or [each and ctx.result(each) for each in chain(ctx, given)]
            return out, chosen if selection is None else selection

    def _check_sparse(self, cache: PagedCache, selection: object) -> None:
        if self._indexer and not (cache.index_keys and cache.index_keys.latent_dim == self._indexer.width):
            raise ValueError("cache: expected one from this layer's new_cache, got one without its indexer's keys")
        if (selection is None) == self.needs_selection:
            wanted = "an earlier layer's, since this one has no indexer" if self.needs_selection else "None"
            raise ValueError(f"selection: expected {wanted}, got {type(selection).__name__}")

    def _check_limits(self, ctx: ExecContext, cache: PagedCache, given: Inputs) -> None:
        """What attention would refuse only after the prolog has written the step's rows."""
        pool = pool_of(cache)
        internal.check_widths(ctx, pool)
        if self._indexer:
            internal.check_keys(ctx, pool_of(cache.index_keys), self.dtype, self._indexer.heads)
        if given.selection is not None:
            checks.slots(ctx, given.selection, pool.num_pages * pool.page_size)
        given.metadata.check(ctx, pool, given.x.shape[0], "x")

    def _run(
        self, ctx: ExecContext, given: Inputs, cache: PagedCache, lengths: Lengths | None, selects: bool
    ) -> tuple[Array, Array | None]:
        """The output, and the layer's own selection if it is wanted. Only a step with a prompt has `lengths`."""
        (count, _), (heads, _, value), pool = given.x.shape, self._w_uv.shape, pool_of(cache)
        # Prompts that the indexer would select whole are attended densely, which is the same and quicker.
        sparse = self.needs_selection or bool(
            self._indexer and (not lengths or lengths.seq_lens.max() > self._indexer.top_k)
        )
        tokens = self._tokens(ctx, given)
        made = project(ctx, tokens, self._weights, pool, given.slots, sparse or not lengths, bool(self._indexer))
        own = self._index(ctx, given, tokens, made, cache, sparse or selects)

        merged, scale = ctx.empty((count, heads * value), self.dtype), self.scale * self._query_factor
        q, values = (made.q, made.q_rope), merged.split(1, heads)
        if sparse:
            sparse_decode(*q, cache, own or given.selection, scale=scale, out=made.q)
        elif lengths:
            prefill(*q, self._w_uk, self._w_uv, cache, given.block_table, *lengths, scale=scale, out=values)
        else:
            internal.decode(ctx, *q, pool, given.metadata, scale)
        if made.absorbed:
            internal.gemm(ctx, made.q, self._w_uv, values)
        out = ctx.empty((count, self.hidden_size), self.dtype)
        internal.gemm(ctx, merged.split(1, 1), self._w_out, out.split(1, 1), self._out_bias)
        return out, own if selects else None

    def _tokens(self, ctx: ExecContext, given: Inputs) -> Tokens:
        if given.cos and given.sin and not self._rotary.growth:
            return Tokens(given.x, given.cos, given.sin)
        own = internal.with_angles(ctx, given.x, self._rotary, given.positions, given.seq_lens, given.cu_q_lens)
        return own._replace(cos=given.cos or own.cos, sin=given.sin or own.sin)

    def _index(
        self, ctx: ExecContext, given: Inputs, tokens: Tokens, made: Results, cache: PagedCache, selects: bool
    ) -> Array | None:
        """Caches the indexer's keys, if the layer has one, and perhaps selects."""
        if not (self._indexer and cache.index_keys):
            return None
        queries = self._indexer.prepare(ctx, tokens, made.plain_c or made.c, cache.index_keys, given.slots)
        return self._indexer.select(ctx, queries, cache.index_keys, given.metadata) if selects else None
