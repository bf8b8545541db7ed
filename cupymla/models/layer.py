"""A whole attention layer."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import arrays, checks
from ..arrays import Array, Side
from ..blocks import LARGEST_TREE, Step
from ..cache import PagedCache, pool_of
from ..formats import FLOATS
from ..ops import internal
from ..ops.decode import check_metadata, decode
from ..ops.prefill import prefill
from ..ops.prolog import PrologWeights, project, quantise_channels, weights_of
from ..projections import Rotary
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
        self, num_pages: int, page_size: int = 64, format: str | None = None, scale: float = 1.0
    ) -> PagedCache:
        """An empty cache for this layer, by default in its dtype."""
        return PagedCache(
            num_pages,
            page_size,
            latent_dim=self._weights.latent,
            rope_dim=self._weights.rope,
            format=self.dtype if format is None else format,
            dtype=None if format in FLOATS else self.dtype,
            scale=scale,
            device=self.device,
        )

    def __call__(self, x: Any, cache: PagedCache, step: Step) -> Any:
        """Cache the step's tokens `x [T, hidden]`, attend, and return [T, hidden].

        The step may mix sequences that decode, verify drafts and prefill. If none has more than 64 new tokens,
        a graph of the call replays at other lengths.
        """
        pool, rows = pool_of(cache), checks.floats(x, "x", ("tokens", self.hidden_size), self.dtype)
        if not isinstance(step, Step):
            raise TypeError(f"step: expected the Step from BlockManager.advance, got {type(step).__name__}")
        table = arrays.integers(step.block_table, "block_table", 2, lenient=True)
        vectors = {
            name: arrays.integers(getattr(step, name), name) for name in ("slots", "positions", "seq_lens", "cu_q_lens")
        }
        slots, positions, lens, totals = vectors.values()
        masks = None if step.tree_mask is None else arrays.bit_masks(step.tree_mask, "tree_mask")
        count, (heads, _, value) = slots.shape[0], self._w_uv.shape
        if rows.shape[0] != count:
            raise ValueError(f"x: expected the step's {count} tokens, got {rows.shape[0]}")
        checks.shape(positions, "positions", (count,))

        with Side({"x": rows, "the layer": self._w_uk, "cache": pool.latent, "block_table": table, **vectors}) as side:
            check_metadata(side, pool, count, table, lens, totals, masks)
            absorb = masks is not None or count <= LARGEST_TREE or _most_new_tokens(side, step) <= LARGEST_TREE
            tokens = internal.with_angles(side, rows, self._rotary, positions, lens, totals)
            q, q_rope, *_ = project(side, tokens, self._weights, pool, slots, absorb)
            merged, scale = side.empty((count, heads * value), self.dtype), self.scale * self._query_factor
            values = merged.split(1, heads)
            if absorb:
                decode(q, q_rope, cache, table, lens, scale=scale, cu_q_lens=totals, tree_mask=masks, out=q)
                internal.product(side, q, self._w_uv, values)
            else:
                lengths = step.host.seq_lens, step.host.cu_q_lens
                prefill(q, q_rope, self._w_uk, self._w_uv, cache, table, *lengths, scale=scale, out=values)
            out = side.empty((count, self.hidden_size), self.dtype)
            internal.product(side, merged.split(1, 1), self._w_out, out.split(1, 1), self._out_bias)
            return side.result(out)


def _most_new_tokens(side: Side, step: Step) -> int:
    return int(np.diff(side.download(arrays.integers(step.host.cu_q_lens, "cu_q_lens"), "cu_q_lens")).max(initial=0))
