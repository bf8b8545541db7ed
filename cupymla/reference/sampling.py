"""Distributions from logits, draws from them, and speculative acceptance. All arithmetic is in float64."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..specs.requests import ACCEPTANCE, BONUS, PADDING, SAMPLE, Drafts, Requests, Verdict
from . import philox

ELEMENTS = 2**20
"""Of logits taken at once, which bounds the working memory."""


class Target(NamedTuple):
    """Each [rows, vocabulary]."""

    probabilities: np.ndarray
    logs: np.ndarray
    """Of those; for a greedy row, of the probabilities at temperature 1 with no filter."""
    greedy: np.ndarray
    """[rows]"""


def setting_of(setting: Any, owners: np.ndarray) -> np.ndarray:
    return np.asarray(setting[owners] if setting.ndim else np.full(len(owners), setting))


def chunks(count: int, vocabulary: int) -> Iterator[np.ndarray]:
    step = max(ELEMENTS // vocabulary, 1)
    return (np.arange(start, min(start + step, count)) for start in range(0, count, step))


def _floor(logits: np.ndarray, exponents: np.ndarray, top_k: np.ndarray, top_p: np.ndarray) -> np.ndarray:
    """The least logit that top-k and then top-p keep."""
    rows, vocabulary = np.arange(len(logits)), logits.shape[1]
    falling, weights = -np.sort(-logits), np.exp(-np.sort(-exponents))
    kth = falling[rows, np.where((top_k > 0) & (top_k < vocabulary), top_k, vocabulary) - 1]
    totals = np.cumsum(np.where(falling >= kth[:, None], weights, 0), axis=1)
    last = np.argmax(totals >= top_p[:, None] * totals[:, -1:], axis=1)
    return np.asarray(np.where(top_p < 1, falling[rows, last], kth))


def target(requests: Requests, owners: np.ndarray, rows: np.ndarray) -> Target:
    """The distributions of row `rows[i]` of request `owners[i]`."""
    logits = np.fmax(requests.logits.numpy()[owners, rows].astype(np.float64), -np.inf)  # NaN counts as -inf
    reals = requests.temperature, requests.top_p, requests.min_p
    temperature, top_p, min_p = (setting_of(each, owners).astype(np.float32).astype(np.float64) for each in reals)
    top_k, row_max = setting_of(requests.top_k, owners), logits.max(axis=1, keepdims=True)
    broken = ~np.isfinite(row_max)
    greedy = broken | ((temperature == 0) | (setting_of(requests.greedy, owners) != 0))[:, None]

    exponents = (logits - row_max) / np.where(greedy, 1, temperature[:, None])
    dropped = exponents < np.log(min_p)[:, None]
    if (top_k > 0).any() or (top_p < 1).any():
        dropped |= logits < _floor(logits, exponents, top_k, top_p)[:, None]
    exponents[dropped & ~greedy] = -np.inf
    logs = exponents - np.log(np.exp(exponents).sum(axis=1, keepdims=True))
    best = np.arange(logits.shape[1]) == logits.argmax(axis=1)[:, None]
    return Target(np.where(greedy, best, np.exp(logs)), np.where(broken, np.minimum(row_max, 0), logs), greedy[:, 0])


def draw(weights: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    totals = np.cumsum(weights, axis=1)
    return np.asarray(
        np.argmax(totals > np.minimum(uniforms * totals[:, -1], np.nextafter(totals[:, -1], 0))[:, None], axis=1)
    )


def _uniforms(requests: Requests, owners: np.ndarray, columns: Any, positions: Any, purpose: int) -> np.ndarray:
    if isinstance(requests.uniforms, np.ndarray):
        return np.asarray(requests.uniforms[owners, columns])
    seeded = setting_of(requests.seeded, owners) != 0
    seeds = np.where(seeded, setting_of(requests.seeds, owners), requests.fresh_seed)
    return philox.uniforms(seeds, np.where(seeded, setting_of(requests.offsets, owners), owners), positions, purpose)


@np.errstate(all="ignore")
def softmax(requests: Requests, out: np.ndarray) -> None:
    for rows in chunks(*out.shape):
        out[rows] = target(requests, *np.divmod(rows, requests.logits.shape[1])).probabilities


@np.errstate(all="ignore")
def sample(requests: Requests, tokens: np.ndarray, logprobs: np.ndarray | None) -> None:
    _, rows_each, vocabulary = requests.logits.shape
    for rows in chunks(len(tokens), vocabulary):
        owners, positions = np.divmod(rows, rows_each)
        probabilities, logs, _ = target(requests, owners, positions)
        tokens[rows] = draw(probabilities, _uniforms(requests, owners, positions, positions, SAMPLE))
        if logprobs is not None:
            logprobs[rows] = logs[np.arange(len(rows)), tokens[rows]]


def residual(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    """What is left of p after a draft from q was refused; p itself if that is nothing."""
    left = np.where(p > 0, np.clip(np.fmax(p - q, 0), 0, 1), 0)
    totals = left.sum(axis=1, keepdims=True)
    return np.where(totals > 0, left / totals, p)


def _walk(requests: Requests, drafts: Drafts, owners: np.ndarray) -> tuple[np.ndarray, ...]:
    """With no cap: the drafts accepted, the path, and the token emitted at each depth with its log-probability."""
    (_, count, vocabulary), every = requests.logits.shape, np.arange(len(owners))
    candidates, parents = (
        each[owners] if isinstance(each, np.ndarray) else None for each in (drafts.candidates, drafts.parents)
    )
    assert candidates is not None
    depth, path, tokens = np.zeros(len(owners), int), np.zeros(candidates.shape, int), np.zeros(candidates.shape, int)
    left, logs, greedy = target(requests, owners, depth)
    logprobs = np.zeros(candidates.shape)
    for child in range(1, count):  # parents come first, so one pass in order meets all children on the path
        reached = path[every, depth] == (child - 1 if parents is None else parents[:, child])
        at = np.flatnonzero(reached & (candidates[:, child] != PADDING))
        token = candidates[at, child]
        known = (token >= 0) & (token < vocabulary)
        if drafts.probabilities:
            q = drafts.probabilities.numpy()[owners[at], child - 1].astype(np.float64)
        else:
            q = (np.arange(vocabulary) == token[:, None]).astype(np.float64)
        token, u = np.where(known, token, 0), _uniforms(requests, owners[at], child - 1, child - 1, ACCEPTANCE)
        p = left[at, token]
        taken = known & (p > 0) & (greedy[at] | (u * q[np.arange(len(at)), token] < p))
        left[at[~taken]] = residual(left[at[~taken]], q[~taken])
        at, token = at[taken], token[taken]
        tokens[at, depth[at]], logprobs[at, depth[at]] = token, logs[at, token]
        depth[at] += 1
        path[at, depth[at]] = child
        left[at], logs[at], greedy[at] = target(requests, owners[at], np.full(len(at), child))
    bonus = draw(left, _uniforms(requests, owners, count - 1, 0, BONUS))
    tokens[every, depth], logprobs[every, depth] = bonus, logs[every, bonus]
    return depth, path, tokens, logprobs


@np.errstate(all="ignore")
def accept(requests: Requests, drafts: Drafts, verdict: Verdict) -> None:
    batch, count, vocabulary = requests.logits.shape
    for owners in chunks(batch, max(vocabulary, count)):
        accepted, path, tokens, logprobs = _walk(requests, drafts, owners)
        correct = np.minimum(accepted, setting_of(drafts.verify_lens, owners) - 1)
        kept = np.arange(count) <= correct[:, None]
        values = (
            correct,
            tokens[np.arange(len(owners)), correct],
            accepted - correct,
            correct + 1,
            setting_of(drafts.prefix_lens, owners) + correct + 1,
            np.where(kept, path, -1),
            np.where(kept, logprobs, 0),
        )
        for array, each in zip(verdict, values, strict=True):
            if array:
                array.numpy()[owners] = each
