"""Filters, draws and acceptance for one request at a time, in float64 and by their definitions."""

import numpy as np
from scipy import stats

ROUNDING = 2e-5
"""A comparison of probabilities that is closer than this may fall either way."""


class TooClose(Exception):
    pass


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    logits = logits.astype(np.float64)
    if temperature == 0:
        return (np.arange(len(logits)) == logits.argmax()).astype(np.float64)
    p = np.exp((logits - logits.max()) / np.float32(temperature))
    falling = np.argsort(-logits)
    if 0 < top_k < len(p):
        p[logits < logits[falling[top_k - 1]]] = 0
    if top_p < 1:
        totals = np.cumsum(p[falling]) / p.sum()
        lasts = {logits[falling[min(np.searchsorted(totals, top_p + e), len(p) - 1)]] for e in (-1e-6, 1e-6)}
        if len(lasts) > 1:
            raise TooClose
        p[logits < lasts.pop()] = 0
    if min_p and np.isclose(p[p < 1], min_p, rtol=1e-5, atol=0).any():
        raise TooClose
    p[p < min_p] = 0
    return p / p.sum()


def possible_draws(p, u):
    """The token that u draws, and those whose boundary lies within rounding."""
    totals = np.cumsum(p)
    return np.flatnonzero((p > 0) & (totals > u - ROUNDING) & (totals - p <= u + ROUNDING))


def walk(targets, candidates, parents, draft_probs, uniforms):
    """The accepted path, and the tokens that may follow it."""
    path = [0]
    while True:
        p = targets(path[-1])
        for child in np.flatnonzero((parents == path[-1]) & (candidates != -1)):
            token = candidates[child]
            q = np.arange(len(p)) == token if draft_probs is None else draft_probs[child - 1].astype(np.float64)
            if p[token] and abs(uniforms[child - 1] * q[token] / p[token] - 1) < 10 * ROUNDING:
                raise TooClose
            if uniforms[child - 1] * q[token] < p[token]:
                path.append(child)
                break
            left = np.maximum(p - q, 0)
            p = left / left.sum() if left.any() else p
        else:
            return path, possible_draws(p, uniforms[-1])


def fit(tokens, p):
    """The p-value of a chi-square test that `tokens` were drawn from `p`."""
    counts = np.bincount(tokens, minlength=len(p))
    return 0.0 if counts[p == 0].any() else stats.chisquare(counts[p > 0], p[p > 0] / p.sum() * len(tokens)).pvalue
