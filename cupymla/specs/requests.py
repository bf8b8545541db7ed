"""The rows of logits and the settings of a batch of requests."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..runtime import Array, Integers

Setting: TypeAlias = "np.ndarray | Array"
"""[requests], or on the host without an axis if all share it. There it is float64 or int64."""

SAMPLE, ACCEPTANCE, BONUS = range(3)
"""The purposes of random numbers."""
PADDING = -1
"""In place of a token."""
LARGEST_TOP = 100
"""Of the likeliest tokens that `logprobs` lists."""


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
    seeded: Setting
    """0 for a request whose draws are fresh. It takes `fresh_seed`, and an offset that no other request has."""
    uniforms: Setting | None
    """[requests, rows each]"""
    fresh_seed: int


def split_seeds(seeds: Any, seeded: Any) -> tuple[Any, Any]:
    """A list of seeds in which some are None, as `seeds` and `seeded`. Anything else stays as it is."""
    if not isinstance(seeds, list | tuple) or all(each is not None for each in seeds):
        return seeds, seeded
    if seeded is not None:
        raise ValueError("seeded: expected None beside seeds of which some are None, got both")
    return [0 if each is None else each for each in seeds], [each is not None for each in seeds]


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


class Adjustments(NamedTuple):
    """What `adjust_logits` applies. The histories and the bias have a row for each request."""

    prompt_tokens: Integers | None
    output_tokens: Integers | None
    """Where a request has G + 1 rows of logits, the last G columns are its drafts."""
    repetition_penalty: Setting
    presence_penalty: Setting
    frequency_penalty: Setting
    bias_tokens: Integers | None
    bias_values: Setting | None
    bitmask: np.ndarray | Array | None
    """[requests, rows each, words], of 32 bits."""


def bias_pair(bias: Any) -> tuple[Any, Any]:
    """Its tokens and its values, or two Nones."""
    if bias is None:
        return None, None
    if not isinstance(bias, list | tuple) or len(bias) != 2 or bias[0] is None or bias[1] is None:
        raise TypeError(f"bias: expected a pair of arrays, (tokens, values), got another {type(bias).__name__}")
    return bias[0], bias[1]
