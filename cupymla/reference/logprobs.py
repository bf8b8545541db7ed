"""The log-softmax of logits, at chosen tokens and at the likeliest ones. All arithmetic is in float64."""

from __future__ import annotations

import numpy as np

from ..specs.requests import PADDING
from .sampling import chunks


def _likeliest(logits: np.ndarray, top: int) -> np.ndarray:
    """[rows, top], from the largest logit down, and the first of equal ones first."""
    least = np.partition(logits, -top, axis=1)[:, -top, None]
    above, tied = logits > least, logits == least
    taken = above | (tied & (np.cumsum(tied, axis=1) <= top - above.sum(axis=1, keepdims=True)))
    tokens = np.nonzero(taken)[1].reshape(-1, top)
    return np.take_along_axis(tokens, np.argsort(-np.take_along_axis(logits, tokens, 1), axis=1, kind="stable"), 1)


@np.errstate(all="ignore")
def logprobs(
    logits: np.ndarray,
    tokens: np.ndarray | None,
    chosen: np.ndarray | None,
    top_tokens: np.ndarray,
    top_values: np.ndarray,
) -> None:
    """All have the same first two axes."""
    count, rows_each, vocabulary = logits.shape
    for rows in chunks(count * rows_each, vocabulary):
        at = np.divmod(rows, rows_each)
        values = np.fmax(logits[at].astype(np.float64), -np.inf)  # NaN counts as -inf
        row_max = values.max(axis=1, keepdims=True)
        logs = values - row_max - np.log(np.exp(values - row_max).sum(axis=1, keepdims=True))
        logs = np.where(np.isfinite(row_max), logs, np.where(values == np.inf, 0, -np.inf))
        if tokens is not None and chosen is not None:
            chosen[at] = np.where(tokens[at] == PADDING, 0, logs[np.arange(len(rows)), tokens[at]])
        if top := top_tokens.shape[2]:
            top_tokens[at] = _likeliest(values, top)
            top_values[at] = np.take_along_axis(logs, top_tokens[at], 1)
