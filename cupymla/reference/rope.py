"""cos and sin for the positions of a step. Angles are float32, as in the models."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..specs.projections import Rotary, Tokens


def fill(rotary: Rotary, positions: Any, seq_lens: Any, cu_q_lens: Any, tokens: Tokens) -> None:
    frequencies = rotary.frequencies.numpy()
    is_long = np.append(seq_lens > rotary.original, False) & (len(frequencies) > 1)  # the last is for padding
    sequences = np.searchsorted(cu_q_lens[1:], np.arange(len(positions)), side="right")
    angles = np.tile(positions.astype(np.float32)[:, None] * frequencies[is_long[sequences].astype(int)], 2)
    tokens.cos.numpy()[...], tokens.sin.numpy()[...] = (each(angles) * rotary.amplitude for each in (np.cos, np.sin))
    if tokens.factors:
        tokens.factors.numpy()[...] = 1 + rotary.growth * np.log1p(np.maximum(positions, 0) // rotary.original)
