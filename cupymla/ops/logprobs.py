"""The log-probabilities that an API reports."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .. import runtime
from ..cuda import logprobs as cuda
from ..reference import logprobs as reference
from ..runtime import Array, ExecContext
from ..specs import checks
from ..specs.requests import LARGEST_TOP
from .requests import check_tokens, logits_of


class Logprobs(NamedTuple):
    chosen: Any
    """float32, in the shape of `tokens`: their log-probabilities, and 0 for padding. None without them."""
    top_tokens: Any
    """int64 [..., top], from the likeliest down. Of equal logits the first comes first."""
    top_values: Any
    """float32 [..., top], their log-probabilities."""


def logprobs(logits: Any, tokens: Any = None, *, top: int = 0) -> Logprobs:
    """The log-softmax of the logits as they are, with no temperature or filter, at some of each row's tokens.

    Args:
        logits: [rows, V] or [requests, rows each, V]. NaN counts as -inf.
        tokens: one for each row, in the shape of `logits` without its last axis; -1 is padding.
        top: how many of each row's likeliest tokens to list, up to 100.
    """
    given = logits_of(logits)
    rows, vocabulary = given.shape[:-1], given.shape[-1]
    top = checks.count(top, "top", 0, min(LARGEST_TOP, vocabulary))
    asked = None if tokens is None else checks.axes(runtime.integers(tokens, "tokens", len(rows)), "tokens", rows)
    with ExecContext({"logits": given, "tokens": asked}) as ctx:
        check_tokens(ctx, asked, "tokens", vocabulary)
        chosen = None if asked is None else ctx.empty(rows, "float32")
        results = chosen, ctx.empty((*rows, top), "int64"), ctx.empty((*rows, top), "float32")
        arrays: list[Any] = [given, asked, *results]
        if len(rows) == 1:
            arrays = [_with_first_axis(each) for each in arrays]
        if ctx.on_host:
            reference.logprobs(*(each.numpy() if isinstance(each, Array) else each for each in arrays))
        else:
            cuda.logprobs(ctx, *arrays)
        return Logprobs(*(each and ctx.result(each) for each in results))


def _with_first_axis(values: np.ndarray | Array | None) -> np.ndarray | Array | None:
    if isinstance(values, Array):
        return replace(values, shape=(1, *values.shape), strides=(0, *values.strides))
    return None if values is None else values[None]
