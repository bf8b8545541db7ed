"""Philox4x32-10 (Salmon et al., 2011): random numbers as a function of a key and a counter."""

from __future__ import annotations

from typing import Any

import numpy as np

_LOW = np.uint64(0xFFFFFFFF)


def uniforms(seeds: Any, offsets: Any, positions: Any, purpose: int) -> np.ndarray:
    """The first 53 bits for the key `seed` and the counter (offset, position, purpose), as a number in [0, 1)."""
    seeds, offsets, c, d = (each.astype(np.uint64) for each in np.broadcast_arrays(seeds, offsets, positions, purpose))
    a, b, key_low, key_high = offsets & _LOW, offsets >> 32, seeds & _LOW, seeds >> 32
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ key_low, second & _LOW, first >> 32 ^ d ^ key_high, first & _LOW
        key_low, key_high = key_low + 0x9E3779B9 & _LOW, key_high + 0xBB67AE85 & _LOW
    return np.asarray(((a << 32 | b) >> 11) * 2.0**-53)
