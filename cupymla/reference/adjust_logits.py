"""A bias, penalties and a grammar's mask, applied to logits. All arithmetic is in float64."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..specs.requests import PADDING, Adjustments
from .sampling import chunks, setting_of


def _totals(tokens: np.ndarray, weights: Any, vocabulary: int) -> np.ndarray:
    """[rows, vocabulary]: the sum of the weights that each token has in each row."""
    real = tokens != PADDING
    places = (tokens + vocabulary * np.arange(len(tokens))[:, None])[real]
    totals = np.bincount(places, np.broadcast_to(weights, tokens.shape)[real], len(tokens) * vocabulary)
    return totals.reshape(len(tokens), vocabulary)


@np.errstate(all="ignore")
def adjust_logits(logits: np.ndarray, adjustments: Adjustments, out: np.ndarray) -> None:
    count, rows_each, vocabulary = logits.shape
    tables = adjustments.prompt_tokens, adjustments.output_tokens, adjustments.bias_tokens, adjustments.bias_values
    prompt, output, biased, biases = (
        np.empty((count, 0), int) if each is None else np.asarray(each) for each in tables
    )
    penalties = adjustments.repetition_penalty, adjustments.presence_penalty, adjustments.frequency_penalty
    for rows in chunks(count * rows_each, max(vocabulary, prompt.shape[1], output.shape[1], biased.shape[1])):
        owners, positions = np.divmod(rows, rows_each)
        repetition, presence, frequency = (setting_of(each, owners).astype(np.float32)[:, None] for each in penalties)
        earlier = np.arange(output.shape[1]) < output.shape[1] - (rows_each - 1 - positions[:, None])
        counts = _totals(output[owners], earlier, vocabulary)
        seen = counts + _totals(prompt[owners], 1, vocabulary) > 0

        values = logits[owners, positions].astype(np.float64) + _totals(biased[owners], biases[owners], vocabulary)
        values = np.where(seen, np.where(values > 0, values / repetition, values * repetition), values)
        values -= frequency * counts + presence * (counts > 0)
        if isinstance(adjustments.bitmask, np.ndarray):
            words = np.ascontiguousarray(adjustments.bitmask[owners, positions], "<u4")
            values[np.unpackbits(words.view(np.uint8), axis=1, count=vocabulary, bitorder="little") == 0] = -np.inf
        out[owners, positions] = values
