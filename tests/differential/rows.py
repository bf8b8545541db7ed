"""Cases of the operations that make rows, move them or plan for them."""

import functools

import numpy as np

import cupymla
from cupymla import PagedCache
from tests.prologs import Model
from tests.support import FLOATS, assert_close

from .trial import Cache


def _target(trial, tokens):
    """A cache to write to, and a slot or padding for each token."""
    pages = tokens // trial.page_size + 2
    cache = Cache(trial, pages, trial.page_size, np.arange(pages * trial.page_size), written=True)
    slots = trial.rng.permutation(cache.size)[:tokens]
    return cache, np.where(trial.rng.random(tokens) < 0.15, trial.pick(-1, -(2**31)), slots)


def _write(trial):
    tokens = trial.size(300)
    cache, slots = _target(trial, tokens)
    sizes = np.float32(trial.rng.choice([0, 1e-3, 1, 1, 30, 900], (tokens, 1)))
    parts = [trial.normal(tokens, width, dtype="float32") * sizes for width in trial.profile.widths]
    trial.both(
        PagedCache.write, cache, *(trial.data(x.astype(trial.profile.dtype)) for x in parts), trial.integers(slots)
    )
    for part in cache.parts:
        np.testing.assert_array_equal(part.after, part.wanted)


def _read(trial):
    cache, _, (live,) = trial.pages([trial.size(300, 1)])
    slots = trial.rng.choice(np.r_[live, -1, -9], trial.size(300))
    return trial.both(PagedCache.read, cache, trial.integers(slots), dtype=trial.profile.dtype)


def _gather(trial):
    lengths = [trial.size(200) for _ in range(trial.size(20, 1))]
    cache, table, _ = trial.pages(lengths)
    offsets = [trial.size(length) for length in lengths]
    totals = np.cumsum([0, *(trial.size(length - offset) for length, offset in zip(lengths, offsets, strict=True))])
    outs, tokens = [], totals[-1] + trial.pick(0, 5)
    if trial.wild or trial.chance(0.6):
        outs = [trial.out(tokens, width, optional=False) for width in trial.profile.widths]

    def gather(cache, table, totals, offsets, *out):
        return cache.gather(table, totals, offsets, dtype=trial.profile.dtype, out=out or None)

    return trial.both(gather, cache, *map(trial.integers, (table, totals, offsets)), *outs)


def cache(trial):
    """Both sides store the same bytes, and read the same values."""
    for got, want in zip(*trial.pick(_write, _read, _gather)(trial) or ((), ()), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert_close(got, want)


def plans(trial):
    longest, batch = trial.size(5000), trial.size(1500, 1)
    lengths = trial.rng.integers(longest + 1, size=batch), trial.rng.integers(4, size=batch)
    if trial.wild or trial.chance(0.7):
        function, sizes = cupymla.plan_tiles, (longest, trial.size(1000, 16))
    else:
        function, sizes = cupymla.plan_chunks, (max(int(lengths[0].sum()) // trial.size(20, 1), 1),)
    for got, want in zip(*trial.both(function, *map(trial.integers, lengths), *sizes), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@functools.lru_cache(maxsize=32)
def _model(profile, heads, extras):
    latent, rope, nope, hidden, q_rank = profile.widths
    settings = {"int8": profile.int8, "smooth": extras and "uq" in profile.int8, "biases": extras}
    return Model(hidden, q_rank, heads, nope, rope, latent, profile.dtype, **settings)


def prolog(trial):
    profile, heads = trial.profile, trial.pick(1, 2, 5)
    model, tokens = _model(profile, heads, trial.chance(0.5)), trial.size(300)
    cache, slots = _target(trial, tokens)
    x, cos, sin = (trial.data(trial.normal(tokens, width)) for width in (model.hidden, model.rope, model.rope))
    arrays = {name: None if values is None else trial.data(values) for name, values in model.arrays.items()}

    def call(x, cos, sin, cache, slots, **arrays):
        weights = cupymla.PrologWeights(**arrays, rope_pairs="half" if model.nope == 64 else "interleaved")
        return cupymla.prolog(x, weights, cos, sin, cache, slots)

    got, want = trial.both(call, x, cos, sin, cache, trial.integers(slots), **arrays)
    for results, name in ((got, "after"), (want, "wanted")):
        results += cache.over([getattr(part, name) for part in cache.parts]).read(range(cache.size), dtype="float32")
    # Another order of summation flips a few roundings, each by a step of its type.
    step = {"float32": 2e-5, "float16": 2**-10, "bfloat16": 2**-7}[profile.dtype]
    step = max(step, 2**-7) if profile.int8 or profile.format not in FLOATS else step
    for index, (mine, right) in enumerate(zip(got, want, strict=True)):
        assert (mine is None) == (right is None)
        if right is not None:
            assert (mine.dtype, mine.shape) == (right.dtype, right.shape)
            mine, right = mine.astype(np.float32), right.astype(np.float32)
            share = 2**-3 if index >= 4 and "fp8" in profile.format else 2 * step
            assert (np.abs(mine - right) <= share * np.abs(right).max(-1, keepdims=True, initial=0)).all(), index


def quantise_channels(trial):
    matrix = trial.normal(*trial.profile.widths, trial.size(300, 1))
    matrix[:, trial.rng.random(matrix.shape[1]) < 0.1] = 0
    for got, want in zip(*trial.both(cupymla.quantise_channels, trial.data(matrix)), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
