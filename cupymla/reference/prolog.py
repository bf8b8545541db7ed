"""The prolog, in float32 between its roundings."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..runtime import DTYPES, Array
from ..specs.pool import Pool
from ..specs.projections import Projection, Results, Tokens, Weights
from . import cache
from .gemm import gemm
from .linear import product

TOKENS = 256
"""Taken at once, which bounds the working memory."""


def _wide(array: Array) -> np.ndarray:
    return array.numpy().astype(np.float32)


def quantise_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """int8 rows, and their scales as a column."""
    return cache.quantise_groups(rows.astype(np.float32, copy=False), rows.shape[1], "int8")


def _project(rows: np.ndarray, scales: np.ndarray | None, projection: Projection, call: Array) -> np.ndarray:
    """`call` is the whole call's x."""
    sums = product(rows, projection, call.dtype, call.shape[0])
    if projection.scale is not None and scales is not None:
        sums = sums * scales * _wide(projection.scale)
    return sums if projection.bias is None else sums + _wide(projection.bias)


def _down(x: np.ndarray, projections: list[Projection], call: Array) -> list[np.ndarray]:
    rows, scales = quantise_rows(x) if any(each.int8 for each in projections) else (x, None)
    return [_project(rows, scales, each, call) if each.int8 else _project(x, None, each, call) for each in projections]


def rmsnorm(values: np.ndarray, eps: float) -> np.ndarray:
    return np.asarray(values / np.sqrt(np.square(values).mean(axis=-1, keepdims=True) + np.float32(eps)))


def rotate(values: np.ndarray, cos: np.ndarray, sin: np.ndarray, interleaved: bool) -> np.ndarray:
    a, b = (values[..., 0::2], values[..., 1::2]) if interleaved else np.split(values, 2, axis=-1)
    return np.asarray(np.concatenate([a, b], axis=-1) * cos + np.concatenate([-b, a], axis=-1) * sin)


@np.errstate(all="ignore")
def prolog(tokens: Tokens, weights: Weights, pool: Pool, slots: Any, results: Results) -> None:
    def rounded(values: np.ndarray) -> np.ndarray:
        return values.astype(DTYPES[weights.dtype]).astype(np.float32)

    for start in range(0, len(slots), TOKENS):
        span = slice(start, start + TOKENS)
        x, cos, sin = (_wide(each[span]) for each in (tokens.x, tokens.cos, tokens.sin))

        kv, *compressed = map(rounded, _down(x, [each for each in (weights.dkv, weights.dq) if each], tokens.x))
        c, c_scale = x, None
        if weights.gamma_q:
            c = rounded(rmsnorm(compressed[0], weights.eps[0]) * _wide(weights.gamma_q))
        if results.plain_c:
            results.plain_c.numpy()[span] = c
        if results.c_scale:
            c, c_scale = quantise_rows(c * _wide(weights.smooth) if weights.smooth else c)
            results.c_scale.numpy()[span] = c_scale
        results.c.numpy()[span] = c

        q = _project(c, c_scale, weights.uq, tokens.x)
        q *= _wide(tokens.factors[span])[:, None] if tokens.factors else 1
        q_nope, q_rope = np.split(rounded(q).reshape(len(x), weights.heads, -1), [weights.nope], axis=2)
        results.q_rope.numpy()[span] = rotate(q_rope, cos[:, None], sin[:, None], weights.interleaved)
        if results.absorbed:
            gemm(q_nope, weights.w_uk.numpy(), results.q.numpy()[span])
        else:
            results.q.numpy()[span] = q_nope

        latent, rope = np.split(kv, [weights.latent], axis=1)
        latent = rmsnorm(latent, weights.eps[1]) * (_wide(weights.gamma_kv) * np.float32(weights.latent_factor))
        cache.write(pool, rounded(latent), rounded(rotate(rope, cos, sin, weights.interleaved)), slots[span])
