"""Attention on JAX arrays, traced or not. The keywords that are no arrays must be static.

Shapes and dtypes are checked while a function is traced, since XLA would turn a later error into one of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

import cupymla

from .. import runtime
from ..kvcache.cache import pool_of
from ..ops import attention as attention_op
from ..ops import decode as decode_op
from ..runtime import Array
from ..specs.metadata import read_prefix_groups
from ..specs.options import AttentionOptions, DecodeOptions
from . import callbacks
from .cache import PagedCache, joined, model_of


def _results(out_shape: tuple[int, ...], dtype: Any) -> tuple[Any, Any]:
    like: Any = jax.ShapeDtypeStruct
    return like(out_shape, dtype), like(out_shape[:2], np.float32)


def _words(tree_mask: Any) -> Any:
    """Masks as uint32 [T, 2], low word first, since JAX by default has no integers of 64 bits."""
    if tree_mask is None:
        return None
    if not isinstance(tree_mask, jax.Array) and np.ndim(tree_mask) < 2:
        return np.array(runtime.bit_masks(tree_mask, "tree_mask")).view(np.uint32).reshape(-1, 2)
    (masks,) = callbacks.operands(tree_mask=tree_mask)
    if masks.ndim == 1 and masks.dtype in (np.int64, np.uint64):
        return jax.lax.bitcast_convert_type(masks, np.uint32)
    if masks.shape[1:] != (2,) or masks.dtype != np.uint32:
        raise TypeError(
            "tree_mask: expected 64 bits a token, which jit cuts to 32 unless they come as "
            f"masks.view(np.uint32).reshape(-1, 2), got {masks.dtype} of shape {masks.shape}"
        )
    return masks


def decode(
    q_latent: Any, q_rope: Any, cache: PagedCache, block_table: Any, seq_lens: Any, *, scale: float,
    cu_q_lens: Any = None, causal: bool = True, tree_mask: Any = None, shared_prefix: int = 0,
    batch_invariant: bool = False, fp8_queries: bool = False, sinks: Any = None, window: int | None = None,
    prefix_groups: Any = None,
) -> tuple[jax.Array, jax.Array]:  # fmt: skip
    """`cupymla.decode`. `tree_mask` may also be uint32 [T, 2], with the low word first."""
    q_latent, q_rope, table, lens, totals, words, sinks, groups = callbacks.operands(
        q_latent=q_latent, q_rope=q_rope, block_table=block_table, seq_lens=seq_lens, cu_q_lens=cu_q_lens,
        tree_mask=_words(tree_mask), sinks=sinks, prefix_groups=prefix_groups,
    )  # fmt: skip
    options = DecodeOptions.checked(scale, causal, shared_prefix, batch_invariant, fp8_queries, window)
    masks = None if words is None else np.zeros(len(words), np.uint64)
    stand_ins = [*map(callbacks.stand_in, (q_latent, q_rope, table, lens, totals)), masks, callbacks.stand_in(sinks)]
    shape = decode_op.check_shapes(pool_of(model_of(cache)), options, *stand_ins).out_shape
    read_prefix_groups(callbacks.stand_in(groups), len(lens))
    return _decode(q_latent, q_rope, cache, table, lens, totals, words, sinks, groups, options=options, shape=shape)  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnames=("options", "shape"))
def _decode(
    q_latent: Any, q_rope: Any, cache: PagedCache, *step: Any, options: DecodeOptions, shape: tuple[int, ...]
) -> Any:
    def run(results: Sequence[Array], memory: Sequence[Array], *given: Any) -> None:
        q_latent, q_rope, table, lens, totals, words, sinks, groups = given
        masks = words and replace(words, shape=words.shape[:1], strides=(8,), dtype="uint64")
        _, lse = cupymla.decode(
            q_latent, q_rope, joined(memory, layout), table, lens, cu_q_lens=totals, tree_mask=masks, out=results[0],
            sinks=sinks, prefix_groups=groups, **options._asdict(),
        )  # fmt: skip
        callbacks.copy(lse, results[1])

    layout = cache._layout
    return callbacks.call(run, _results(shape, q_latent.dtype), cache.arrays, q_latent, q_rope, *step)


def attention(
    q: Any, k: Any, v: Any, cu_q_lens: Any, cu_kv_lens: Any, *, scale: float, causal: bool = True
) -> tuple[jax.Array, jax.Array]:
    """`cupymla.attention`."""
    given = callbacks.operands(q=q, k=k, v=v, cu_q_lens=cu_q_lens, cu_kv_lens=cu_kv_lens)
    options = AttentionOptions.checked(scale, causal)
    shape = attention_op.check_shapes(*map(callbacks.stand_in, given)).out_shape
    return _attention(*given, options=options, shape=shape)  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnames=("options", "shape"))
def _attention(q: Any, *others: Any, options: AttentionOptions, shape: tuple[int, ...]) -> Any:
    def run(results: Sequence[Array], *given: Array) -> None:
        _, lse = cupymla.attention(*given, out=results[0], **options._asdict())
        callbacks.copy(lse, results[1])

    return callbacks.call(run, _results(shape, q.dtype), q, *others)
