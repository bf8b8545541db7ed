"""Seeded random calls of every operation, on the kernels and on the references. scripts/differential runs many.

A seed chooses a profile, which fixes all that is settled at compile time, and then everything else.
"""

import contextlib

import numpy as np

import cupymla

from .profiles import PROFILES
from .trial import Survived, Trial


def profile_of(seed):
    return PROFILES[seed % len(PROFILES)]


def is_wild(seed):
    """Whether the case's device metadata is nonsense, so that only its guards can be checked."""
    return seed // len(PROFILES) % 6 == 5


def run(seed, on_gpu):
    """Raises if the case fails. Without a GPU the references themselves get its strides and its poison."""
    profile, before = profile_of(seed), cupymla.options.portable
    cupymla.options.portable = profile.portable
    try:
        with contextlib.suppress(Survived):
            profile.case(Trial(np.random.default_rng(seed), profile, on_gpu, is_wild(seed)))
    finally:
        cupymla.options.portable = before
