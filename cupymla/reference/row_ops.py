"""The steps that some models add around attention, in float32 on arrays [tokens, heads, width]."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..runtime import Array
from ..specs.projections import Norm, PositionScale, Tokens
from .prolog import TOKENS, rmsnorm, rotate


def _wide(array: Array) -> np.ndarray:
    return array.numpy().astype(np.float32)


def _spans(array: Array) -> Iterator[slice]:
    return (slice(start, start + TOKENS) for start in range(0, array.shape[0], TOKENS))


@np.errstate(all="ignore")
def norm(source: Array, weights: Norm, factor: float, out: Array) -> None:
    for span in _spans(out):
        rows = _wide(source[span])
        rows -= rows.mean(2, keepdims=True) if weights.bias else 0
        rows = rmsnorm(rows, weights.eps) * (_wide(weights.weight) * np.float32(factor))
        out.numpy()[span] = rows + _wide(weights.bias) if weights.bias else rows


@np.errstate(all="ignore")
def rope(source: Array, tokens: Tokens, interleaved: bool, out: Array) -> None:
    for span in _spans(out):
        cos, sin = (_wide(each[span])[:, None] for each in (tokens.cos, tokens.sin))
        out.numpy()[span] = rotate(_wide(source[span]), cos, sin, interleaved)


@np.errstate(all="ignore")
def scale(values: Array, by: PositionScale, positions: Any) -> None:
    for span in _spans(values):
        logarithms = np.log(np.maximum(positions[span], 0).astype(np.float32) + 1)
        factors = logarithms[:, None] * _wide(by.slopes) + _wide(by.offsets)
        values.numpy()[span] = _wide(values[span]) * factors[..., None]


def _sigmoid(values: np.ndarray) -> np.ndarray:
    return np.asarray(1 / (1 + np.exp(-values)))


@np.errstate(all="ignore")
def gate(values: Array, lse: Array | None, sinks: Array | None, gates: Array | None) -> None:
    for span in _spans(values):
        factors = _sigmoid(_wide(gates[span])) if gates else np.float32(1)
        if sinks and lse:
            of_keys, sink = lse.numpy()[span], _wide(sinks)
            factors = factors * _sigmoid(np.where(of_keys == sink, 0, of_keys - sink))[..., None]  # both may be inf
            np.logaddexp(of_keys, sink, out=of_keys)
        values.numpy()[span] = _wide(values[span]) * factors
