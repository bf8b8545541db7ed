"""A whole attention layer."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import arrays, checks
from ..arrays import Array, Integers, Side
from ..blocks import LARGEST_TREE, Step
from ..cache import PagedCache, pool_of
from ..formats import FLOATS
from ..ops import internal
from ..ops.decode import check_metadata, decode
from ..ops.prefill import prefill
from ..ops.prolog import PrologWeights, project, quantise_channels, weights_of
from ..ops.sparse import sparse_decode
from ..projections import Rotary
from . import indexer
from . import tensors as layer_tensors
from .checkpoint import Checkpoint
from .config import NORM_EPS, Config
from .rotary import rotation_of

_INT8 = {None: (), "w_uq": ("uq",), "all": ("dq", "uq", "dkv")}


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
            path_or_hub_id: a folder with config.json and safetensors, or a model on the hub.
            layer: counts attention modules, of which LongCat has two a block.
            dtype: to compute in; by default the checkpoint's, or bfloat16 for fp8.
            device: "cpu", "cuda" or "cuda:N"; None takes the GPU if there is one.
            int8: "w_uq" quantises the largest matrix of the prolog, and "all" also `w_dq` and `w_dkv`.
            revision: a branch, tag or commit on the hub.
        """
        number, dtype = arrays.parse_device(device), None if dtype is None else checks.float_dtype(dtype, "dtype")
        if int8 not in tuple(_INT8):
            raise ValueError(f'int8: expected "w_uq", "all" or None, got {int8!r}')
        checkpoint = Checkpoint(path_or_hub_id, revision)
        config = Config(checkpoint.json("config.json"))
        tensors = layer_tensors.read(checkpoint, config, checks.count(layer, "layer"), dtype)
        with Side.on(number) as side:
            return cls(config, {name: side.adopt(values) for name, values in tensors.items()}, int8)

    def __init__(self, config: Config, tensors: Mapping[str, Array], int8: str | None = None) -> None:
        """Not public. The tensors, by their names within the module, are used in place."""
        self._geometry = layer_tensors.geometry_of(config, {name: each.shape for name, each in tensors.items()})
        self.hidden_size, heads, q_rank, latent, nope, rope, value = self._geometry
        both = tensors["kv_b_proj.weight"].split(0, heads)
        self._w_uk, self._w_uv = both.narrowed(1, 0, nope), both.narrowed(1, nope, value).transposed()
        self._w_out, self._out_bias = tensors["o_proj.weight"].split(0, 1).transposed(), tensors.get("o_proj.bias")
        self.dtype = both.dtype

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
        self.needs_selection = config.family.indexer_pairs is not None and not self._indexer

        rotation = rotation_of(config, nope, rope)
        with Side({"weights": both}) as side:
            self._rotary = Rotary(
                side.adopt(rotation.frequencies), rotation.amplitude, rotation.original, rotation.growth
            )
        self.scale, self._query_factor = (nope + rope) ** -0.5 * rotation.score_factor, 1.0
        if config.family.rescales_latents:
            self._query_factor = math.sqrt(self.hidden_size / (q_rank or self.hidden_size))
            self._weights.latent_factor = math.sqrt(self.hidden_size / latent)

    @property
    def device(self) -> str:
        return arrays.place_name(self._w_uk.device)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name} {size}" for name, size in self._geometry._asdict().items())
        return f"<MLALayer {sizes}, {self.dtype} on {self.device}>"

    def new_cache(
        self,
        num_pages: int,
        page_size: int = 64,
        format: str | None = None,
        scale: float = 1.0,
        *,
        index_format: str | None = None,
    ) -> PagedCache:
        """An empty cache for this layer, with its indexer's keys if it has one. Formats default to its dtype."""
        cache = PagedCache(
            num_pages,
            page_size,
            latent_dim=self._weights.latent,
            rope_dim=self._weights.rope,
            format=self.dtype if format is None else format,
            dtype=None if format in FLOATS else self.dtype,
            scale=scale,
            device=self.device,
        )
        if self._indexer:
            cache.index_keys = self._indexer.new_cache(cache, index_format or self.dtype, self.dtype)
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
        pool, rows = pool_of(cache), checks.floats(x, "x", ("tokens", self.hidden_size), self.dtype)
        given, (heads, _, value) = _StepArrays.of(step), self._w_uv.shape
        if (count := rows.shape[0]) != given.slots.shape[0]:
            raise ValueError(f"x: expected the step's {given.slots.shape[0]} tokens, got {count}")
        chosen = self._check_sparse(cache, selection, count)
        slots, positions, table, lens, totals, masks = given

        with Side(
            {"x": rows, "the layer": self._w_uk, "cache": pool.latent, "selection": chosen, **given._asdict()}
        ) as side:
            internal.check_widths(side, pool)
            check_metadata(side, pool, count, table, lens, totals, masks)
            if chosen is not None:
                checks.slots(side, chosen, pool.num_pages * pool.page_size)
            few = (
                masks is not None or count <= LARGEST_TREE or _most(side, step.host.cu_q_lens, np.diff) <= LARGEST_TREE
            )
            # Prompts that the indexer would select whole are attended densely, which is the same and quicker.
            sparse = self.needs_selection or (
                self._indexer and (few or _most(side, step.host.seq_lens) > self._indexer.top_k)
            )
            tokens = internal.with_angles(side, rows, self._rotary, positions, lens, totals)
            made = project(side, tokens, self._weights, pool, slots, bool(few or sparse), self._indexer is not None)
            if self._indexer and cache.index_keys:
                queries = self._indexer.prepare(side, tokens, made.plain_c or made.c, cache.index_keys, slots)
                if sparse or return_selection:
                    chosen = self._indexer.select(
                        queries, cache.index_keys, table, seq_lens=lens, cu_q_lens=totals, tree_mask=masks
                    )

            merged, scale = side.empty((count, heads * value), self.dtype), self.scale * self._query_factor
            q, values = (made.q, made.q_rope), merged.split(1, heads)
            if sparse:
                sparse_decode(*q, cache, chosen, scale=scale, out=made.q)
            elif few:
                decode(*q, cache, table, lens, scale=scale, cu_q_lens=totals, tree_mask=masks, out=made.q)
            else:
                lengths = step.host.seq_lens, step.host.cu_q_lens
                prefill(*q, self._w_uk, self._w_uv, cache, table, *lengths, scale=scale, out=values)
            if made.absorbed:
                internal.product(side, made.q, self._w_uv, values)
            out = side.empty((count, self.hidden_size), self.dtype)
            internal.product(side, merged.split(1, 1), self._w_out, out.split(1, 1), self._out_bias)
            if self._indexer and isinstance(chosen, Array):
                selection = side.result(chosen)
            return (side.result(out), selection) if return_selection else side.result(out)

    def _check_sparse(self, cache: PagedCache, selection: object, count: int) -> Integers | None:
        if self._indexer and not (cache.index_keys and cache.index_keys.latent_dim == self._indexer.width):
            raise ValueError("cache: expected one from this layer's new_cache, got one without its indexer's keys")
        if (selection is None) == self.needs_selection:
            wanted = "an earlier layer's, since this one has no indexer" if self.needs_selection else "None"
            raise ValueError(f"selection: expected {wanted}, got {type(selection).__name__}")
        if selection is None:
            return None
        chosen = arrays.integers(selection, "selection", 2)
        checks.shape(chosen, "selection", (count, chosen.shape[1]))
        return chosen


class _StepArrays(NamedTuple):
    slots: Integers
    positions: Integers
    block_table: Integers
    seq_lens: Integers
    cu_q_lens: Integers
    tree_mask: Integers | None

    @classmethod
    def of(cls, step: object) -> _StepArrays:
        if not isinstance(step, Step):
            raise TypeError(f"step: expected the Step from BlockManager.advance, got {type(step).__name__}")
        slots, positions, lens, totals = (
            arrays.integers(getattr(step, name), name) for name in ("slots", "positions", "seq_lens", "cu_q_lens")
        )
        checks.shape(positions, "positions", slots.shape)
        masks = None if step.tree_mask is None else arrays.bit_masks(step.tree_mask, "tree_mask")
        return cls(
            slots, positions, arrays.integers(step.block_table, "block_table", 2, lenient=True), lens, totals, masks
        )


def _most(side: Side, source: object, convert: Any = np.asarray) -> int:
    return int(convert(side.download(arrays.integers(source, "step"), "step")).max(initial=0))
