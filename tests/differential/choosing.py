"""Cases of the operations that choose from a long row. The sides may differ only within rounding of a boundary."""

import contextlib

import numpy as np

import cupymla
from tests import draws
from tests.support import assert_close


def _logits(trial, *rows):
    """A few cases have rows that are both many and long, for which the kernels share the work out in another way."""
    elements, least = (5_000_000, 20_000) if trial.chance(0.05) else (200_000, 1)
    vocabulary = trial.size(min(elements // max(int(np.prod(rows)), 1), 140_000), least)
    logits = trial.normal(*rows, vocabulary, dtype="float32") * trial.pick(0.5, 3, 10)
    if trial.chance(0.2):
        logits[..., 1:][trial.rng.random(logits[..., 1:].shape) < 0.5] = -np.inf
    return (np.round(logits) if trial.chance(0.1) else logits).astype(trial.profile.dtype)


def _filters(trial, batch):
    """Each request's (temperature, top_k, top_p, min_p), and the same as keywords."""
    choices = [0, 0.5, 1, 1, 2], [0, 0, -1, 1, 7, 50, 3000], [1, 1, 0.97, 0.61, 0.013], [0, 0, 0, 0.003, 0.2]
    temperature, top_k, top_p, min_p = columns = [trial.rng.choice(each, batch) for each in choices]
    keywords = {"temperature": trial.reals(temperature), "top_p": trial.reals(top_p), "min_p": trial.reals(min_p)}
    return list(zip(*columns, strict=True)), {**keywords, "top_k": trial.integers(top_k)}


def _sample(trial, logits, settings, keywords):
    batch, seeded = len(logits), np.ones(len(logits), bool)
    if trial.chance(0.5):
        keywords["uniforms"] = trial.reals(trial.rng.random(batch, np.float32))
    else:
        keywords |= {name: trial.integers(trial.rng.integers(2**40, size=batch)) for name in ("seeds", "offsets")}
        if trial.chance(0.4):
            keywords["seeded"] = trial.integers(seeded := trial.rng.random(batch) < 0.6)
    (got, logprobs), (want, _) = trial.both(cupymla.sample, trial.data(logits), return_logprobs=True, **keywords)
    for row, setting in enumerate(settings):
        with contextlib.suppress(draws.TooClose):
            p, (low, high) = draws.probabilities(logits[row], *setting), sorted((got[row], want[row]))
            assert p[got[row]] > 0 and (p[low + 1 : high].sum() < draws.ROUNDING or not seeded[row])
            assert_close(logprobs[row], np.log((p if setting[0] else draws.probabilities(logits[row]))[got[row]]), 1e-4)


def sampling(trial):
    logits = _logits(trial, trial.pick(1, trial.size(40, 1), trial.size(200, 1)))
    settings, keywords = _filters(trial, len(logits))
    if trial.chance(0.6):
        return _sample(trial, logits, settings, keywords)
    (got,), (want,) = trial.both(cupymla.softmax, trial.data(logits), **keywords)
    for row in np.flatnonzero(~np.isclose(got, want, 1e-4, 1e-9).all(1)):
        with contextlib.suppress(draws.TooClose):
            assert_close(got[row], draws.probabilities(logits[row], *settings[row]), 1e-9, 1e-4)


def accept(trial):
    count, tree = trial.pick(1, 2, 4, trial.size(64, 1)), trial.chance(0.5)
    batch = trial.size(trial.pick(12, 12, 400 // count), 1)
    parents = np.tile(np.arange(-1, count - 1), (batch, 1))
    parents[:, 1:] = trial.rng.integers(parents[:, 1:] + 1) if tree else parents[:, 1:]
    logits, (settings, keywords) = _logits(trial, batch, count), _filters(trial, batch)
    near = np.take_along_axis(logits.astype(np.float32), parents[:, 1:, None], 1)
    near += trial.normal(*near.shape, dtype="float32")
    candidates = np.pad(near.argmax(2), ((0, 0), (1, 0)))
    candidates[:, 1:][trial.rng.random((batch, count - 1)) < trial.pick(0, 0, 0.3)] = -1
    q = cupymla.softmax(near) if count > 1 and trial.chance(0.5) else None
    uniforms, caps = trial.rng.random((batch, count), np.float32), trial.rng.integers(1, count + 3, batch)
    keywords |= {"uniforms": trial.reals(uniforms), "verify_lens": trial.integers(caps)}
    keywords |= {
        "draft_probs": None if q is None else trial.data(q),
        "parents": trial.integers(parents) if tree else None,
    }
    keywords["prefix_lens"] = trial.integers(trial.rng.integers(9999, size=batch))
    got, want = trial.both(cupymla.accept, trial.integers(candidates), trial.data(logits), **keywords)
    got, want = cupymla.Accepted(*got), cupymla.Accepted(*want)
    for row, setting in enumerate(settings):
        differ = [
            name
            for name, x, y in zip(got._fields, got, want, strict=True)
            if y is not None and (x[row] != y[row]).any()
        ]
        if differ:
            with contextlib.suppress(draws.TooClose):
                targets = lambda node: draws.probabilities(logits[row, node], *setting)  # noqa: B023, E731
                drafted = q[row] if q is not None and setting[0] else None
                _, possible = draws.walk(targets, candidates[row], parents[row], drafted, uniforms[row])
                assert differ == ["bonus"] and got.bonus[row] in possible, (row, differ)


def adjust_logits(trial):
    batch, rows_each = trial.size(12, 1), trial.pick(1, 1, trial.size(6, 1))
    logits = _logits(trial, batch, rows_each)
    vocabulary, common = logits.shape[2], trial.rng.integers(-1, logits.shape[2], trial.size(3000, 1))
    logits = logits if trial.chance(0.5) else logits.reshape(-1, vocabulary)

    def tokens(width):
        return trial.integers(trial.rng.choice(common, (batch, width)))

    choices = {"repetition": [1, 1.25, 0.5], "presence": [0, 0.5, -2], "frequency": [0, 0.125, -0.25]}
    keywords = {f"{name}_penalty": trial.reals(trial.rng.choice(each, batch)) for name, each in choices.items()}
    words = trial.rng.integers(-(2**31), 2**31, (*logits.shape[:-1], -(-vocabulary // 32)), np.int32)
    biases = trial.rng.integers(-40, 40, (batch, trial.size(300))) / 4  # whose sums are exact in any order
    optional = {
        "prompt_tokens": tokens(trial.size(5000)),
        "output_tokens": tokens(trial.size(3000) + rows_each - 1),
        "bias": (tokens(biases.shape[1]), trial.reals(biases)),
        "bitmask": words if trial.chance(0.3) else trial.data(words),
    }
    keywords |= {name: each for name, each in optional.items() if trial.chance(0.7)}
    bias, out = keywords.pop("bias", ()), trial.out(*logits.shape, dtype="float32")

    def call(logits, *bias, **keywords):
        return cupymla.adjust_logits(logits, bias=bias or None, **keywords)

    (got,), (want,) = trial.both(call, trial.data(logits), *bias, out=out, **keywords)
    largest = np.abs(logits[np.isfinite(logits)].astype(np.float32)).max()
    assert_close(got, want, 2**-21 * (largest + np.abs(want[np.isfinite(want)]).max(initial=0)))


def logprobs(trial):
    logits = _logits(trial, *trial.pick((trial.size(40, 1),), (trial.size(8, 1), trial.size(5, 1))))
    logits[trial.rng.random(logits.shape) < trial.pick(0, 0, 0.01, 0.9)] = np.nan
    tokens = trial.integers(trial.rng.integers(-1, logits.shape[-1], logits.shape[:-1])) if trial.chance(0.8) else None
    got, want = trial.both(cupymla.logprobs, trial.data(logits), tokens, top=trial.size(min(logits.shape[-1], 100)))
    np.testing.assert_array_equal(got[1], want[1], strict=True)
    for index in (2,) if tokens is None else (0, 2):
        assert_close(got[index], want[index], 2e-6, 2e-7)


def select_top_k(trial):
    scores = _logits(trial, trial.pick(1, trial.size(300, 1)))
    scores[trial.rng.random(scores.shape) < trial.pick(0, 0, 0.01, 0.9)] = np.nan
    lens = trial.integers(trial.rng.integers(scores.shape[1] + 1, size=len(scores))) if trial.chance(0.6) else None
    (got,), (want,) = trial.both(cupymla.select_top_k, trial.data(scores), trial.size(2100), lens=lens)
    np.testing.assert_array_equal(got, want, strict=True)
