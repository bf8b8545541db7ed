"""Index keys that each stand for a pool of adjacent tokens."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..runtime import Array
from ..specs.pool import Pool
from .prolog import TOKENS


@np.errstate(all="ignore")
def close(keys: Pool, bias: Array, slots: Any) -> None:
    size = bias.shape[0]
    ends = slots[(slots >= 0) & (slots % size == size - 1)]
    for start in range(0, len(ends), TOKENS):
        pages, rows = np.divmod(ends[start : start + TOKENS, None] + np.arange(1 - size, 1), keys.page_size)
        own, logits = (part.numpy()[pages, rows].astype(np.float32) for part in (keys.latent, keys.rope))
        logits += bias.numpy()
        weights = np.exp(logits - logits.max(1, keepdims=True))
        keys.latent.numpy()[pages[:, -1], rows[:, -1]] = (weights * own).sum(1) / weights.sum(1)


def list_tokens(chosen: np.ndarray, slots: Any, size: int, out: np.ndarray) -> None:
    tail = out.shape[1] - chosen.shape[1] * size
    open_tokens = (np.maximum(slots, -1)[:, None] + 1) % size
    out[:, :tail] = np.where(np.arange(tail) < open_tokens, slots[:, None] + 1 - open_tokens + np.arange(tail), -1)
    for place in range(size):
        out[:, tail + place :: size] = np.where(chosen >= 0, chosen * size + place, -1)
