"""The rows of logits and the settings of a batch of requests."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np

from ..runtime import Array, Integers

Setting: TypeAlias = "np.ndarray | Array"
"""[requests], or on the host without an axis if all share it. There it is float64 or int64."""

SAMPLE, ACCEPTANCE, BONUS = range(3)
"""The purposes of random numbers."""


class Requests(NamedTuple):
    logits: Array
    """[requests, rows each, vocabulary]"""
    temperature: Setting
    top_k: Setting
    top_p: Setting
    min_p: Setting
    greedy: Setting
    seeds: Setting
    offsets: Setting
    uniforms: Setting | None
    """[requests, rows each]"""
    fresh: bool
    """Whether neither seeds nor uniforms were given. `seeds` is then random, and offsets must be made to differ."""


class Drafts(NamedTuple):
    candidates: Integers
    probabilities: Array | None
    parents: Integers | None
    verify_lens: Setting
    prefix_lens: Setting


class Verdict(NamedTuple):
    """The dense arrays of an `Accepted`, and the log-probabilities."""

    num_correct: Array
    bonus: Array
    trimmed: Array
    commit_lens: Array
    seq_lens: Array | None
    path: Array | None
    logprobs: Array | None
