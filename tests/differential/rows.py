"""Cases of the operations that make rows, move them or plan for them."""

import functools

import numpy as np

import cupymla
from cupymla import PagedCache
from tests.prologs import Model
from tests.support import FLOATS, assert_close

from .trial import STEP, assert_rounded_alike


def _write(trial):
    tokens = trial.size(300)
    cache, slots = trial.target(tokens)
    sizes = np.float32(trial.rng.choice([0, 1e-3, 1, 1, 30, 900], (tokens, 1)))
    parts = [trial.normal(tokens, width, dtype="float32") * sizes for width in trial.profile.widths]
    trial.both(
        PagedCache.write, cache, *(trial.data(x.astype(trial.profile.dtype)) for x in parts), trial.integers(slots)
    )
    cache.assert_same_bytes()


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


def _export_and_restore(trial):
    """From pages that alternate with another sequence's, to pages of another size."""
    counts, size = [trial.size(90) for _ in range(trial.size(5, 1))], trial.pick(1, 7, 64)
    source = trial.filled(2 * (sum(counts) // trial.page_size + 1), trial.page_size)
    target = trial.filled(sum(counts) // size + 1, size)

    def move(source, target):
        manager = cupymla.BlockManager(source)
        for count in counts:
            manager.advance({"other": count, "moved": count})
        cupymla.BlockManager(target).restore("moved", manager.export("moved"))

    trial.both(move, source, target)
    source.assert_same_bytes()
    target.assert_same_bytes()


def _fork_and_keep(trial):
    """A fork copies the page that it writes to, and a tree's accepted branch moves up."""
    length, nodes = trial.size(150, 1), trial.size(64, 1)
    cache = trial.filled(2 * ((length + nodes) // trial.page_size + 1), trial.page_size)
    parents, path = [-1, *trial.rng.integers(np.arange(1, nodes))], [trial.size(nodes - 1)]
    while path[0]:
        path.insert(0, parents[path[0]])

    def speculate(cache):
        manager = cupymla.BlockManager(cache)
        manager.advance({"parent": length})
        manager.fork("parent", "child")
        manager.advance({"child": nodes}, parents=[parents])
        manager.keep("child", path)

    trial.both(speculate, cache)
    cache.assert_same_bytes()


def cache(trial):
    """Both sides store the same bytes, and read the same values."""
    case = trial.pick(_write, _write, _read, _gather, _export_and_restore, _fork_and_keep)
    for got, want in zip(*case(trial) or ((), ()), strict=True):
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
    cache, slots = trial.target(tokens)
    x, cos, sin = (trial.data(trial.normal(tokens, width)) for width in (model.hidden, model.rope, model.rope))
    arrays = {name: None if values is None else trial.data(values) for name, values in model.arrays.items()}

    def call(x, cos, sin, cache, slots, **arrays):
        weights = cupymla.PrologWeights(**arrays, rope_pairs="half" if model.nope == 64 else "interleaved")
        return cupymla.prolog(x, weights, cos, sin, cache, slots)

    got, want = trial.both(call, x, cos, sin, cache, trial.integers(slots), **arrays)
    got, want = [*got, *cache.rows("after")], [*want, *cache.rows("wanted")]
    step = STEP["bfloat16" if profile.int8 or profile.format not in FLOATS else profile.dtype]
    for index, (mine, right) in enumerate(zip(got, want, strict=True)):
        assert (mine is None) == (right is None)
        if right is not None:  # a flipped rounding of one step moves all that the next makes of that row
            share = 2**-3 if index >= 4 and "fp8" in profile.format else 2 * step
            assert_rounded_alike(mine, right, step=0, of_largest=share, least=0)


def quantise_channels(trial):
    matrix = trial.normal(*trial.profile.widths, trial.size(300, 1))
    matrix[:, trial.rng.random(matrix.shape[1]) < 0.1] = 0
    for got, want in zip(*trial.both(cupymla.quantise_channels, trial.data(matrix)), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
