"""A layer of which each rank computes some heads."""

from __future__ import annotations

import math
import os
from typing import Any, NoReturn

import numpy as np
import torch.distributed as dist

from ..models.geometry import GATE, QUERY_SCALE, SINKS, geometry_of
from ..models.layer import MLALayer, placed, read_layer
from ..models.quantisation import Scales
from ..models.tensors import Stored
from .groups import place_in, require_tensor

_HEAD_AXES = {"q_proj.weight": 0, "q_b_proj.weight": 0, "kv_b_proj.weight": 0, "o_proj.weight": 1}
_HEAD_AXES |= dict.fromkeys((GATE, SINKS, *QUERY_SCALE), 0)


class ShardedLayer(MLALayer):
    """An `MLALayer` with one rank's heads, whose output is summed over the group.

    All heads read the same rows, so every rank keeps the whole cache, the down projections and any indexer.
    """

    heads: range
    """Those of this rank. Where they do not divide evenly, the first ranks have one more."""
    group: Any

    @classmethod
    def from_pretrained(
        cls, path_or_hub_id: str | os.PathLike[str], layer: int = 0, *, group: Any = None, dtype: Any = None,
        device: Any = None, int8: str | None = None, weights: str | None = None, revision: str | None = None,
    ) -> ShardedLayer:  # fmt: skip
        """As `MLALayer.from_pretrained`, for the ranks of `group`; by default all. "cuda" is the current GPU."""
        rank, ranks = place_in(group)
        number, config, whole = read_layer(path_or_hub_id, layer, dtype, device, int8, weights, revision)
        if config.family.compresses:
            raise ValueError(f"{config.model_type} cannot be sharded by heads: use MLALayer")
        total = geometry_of(config, {name: each.shape for name, each in whole.tensors.items()}).num_attention_heads
        if ranks > total:
            raise ValueError(f"group: expected at most {total} ranks, one for each head, got {ranks}")
        heads = range(*(each * (total // ranks) + min(each, total % ranks) for each in (rank, rank + 1)))
        config = config.with_values({"num_attention_heads": len(heads)})
        made = cls(config, *placed(config, _share(whole, heads, total), number), int8, whole.k_scale)
        made.heads, made.group = heads, group
        return made

    @classmethod
    def from_module(cls, attention: Any) -> NoReturn:
        raise TypeError("a module holds all the heads: use ShardedLayer.from_pretrained, or MLALayer.from_module")

    def __call__(self, x: Any, *arguments: Any, **keywords: Any) -> Any:
        """As `MLALayer`'s, on a torch tensor. Every rank gets the whole output."""
        require_tensor(x, "x")
        results = super().__call__(x, *arguments, **keywords)
        dist.all_reduce(results[0] if isinstance(results, tuple) else results, group=self.group)
        return results


def _share(whole: Stored, heads: range, total: int) -> Stored:
    """Copies, which do not keep the other heads' memory alive. The output's bias goes with head 0 alone."""
    share = {name: each for name, each in whole.tensors.items() if name != "o_proj.bias" or 0 in heads}
    scales = dict(whole.scales)
    for name, axis in _HEAD_AXES.items():
        if name in share:
            width = share[name].shape[axis] // total
            span = range(heads.start * width, heads.stop * width)
            share[name] = share[name].take(span, axis)
            if (projection := name.removesuffix(".weight")) in scales:
                scales[projection] = _scales_of(scales[projection], span, axis)
    return whole._replace(tensors=share, scales=scales)


def _scales_of(whole: Scales, span: range, axis: int) -> Scales:
    """A span that starts within one block and ends in another gets smaller blocks."""
    values, *sizes = whole
    size = sizes[axis]
    sizes[axis] = len(span) if span[0] // size == span[-1] // size else math.gcd(size, span.start)
    return Scales(values.take(np.array(span[:: sizes[axis]]) // size, axis), *sizes)
