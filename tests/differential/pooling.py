"""Cases of the steps that keep a window of a sequence's tokens, or pool groups of them into rows."""

from dataclasses import replace

import numpy as np

from cupymla import runtime
from cupymla.kvcache.cache import cache_of
from cupymla.ops import key_pools as pools
from cupymla.ops import rings
from cupymla.specs import pool as memory
from cupymla.specs.projections import Rotary
from cupymla.specs.rings import Pooling, Sequences, WindowInputs

from .trial import assert_rounded_alike

ROTATED = 64


class _Step:
    """Sequences that each read one state and write one, as a manager gives them out. Tokens of padding may follow."""

    def __init__(self, trial, room, ratio):
        """`room` is for how many new tokens a ring has room, beyond those that it must keep."""
        batch, most = trial.pick(1, 2, trial.size(40, 1)), trial.pick(1, room, 300)
        counts = np.array([trial.size(min(most, 600 // batch)) for _ in range(batch)])
        older = [trial.pick(0, trial.size(600), max(ratio * trial.size(4, 1) - trial.size(3), 0)) for _ in counts]
        lengths, states = counts + older, trial.rng.permutation(2 * batch + 1)[1:].reshape(batch, 2)
        states[counts <= room, 0] = states[counts <= room, 1]
        width = max(-(-lengths.max() // trial.page_size), 1)
        table = trial.rng.permutation(batch * width).reshape(batch, width)
        self.states, self.pages, self.fits = 2 * batch + 1, table.size, counts.max() <= room
        self.positions = np.pad(np.concatenate([*map(np.arange, older, lengths)]), (0, trial.pick(0, 0, 3)))
        self.tokens = len(self.positions)
        given = table, lengths, np.cumsum([0, *counts]), states.ravel()
        self.metadata = dict(zip(Sequences._fields, map(trial.integers, given), strict=True))


def _pooled(pool, ratio, page_tokens):
    return replace(pool, tokens_per_row=ratio, page_tokens=page_tokens)


def window_rows(trial):
    (width, _, rank), reach, room = trial.profile.widths, trial.pick(127, 127, 1, 20), trial.pick(1, 8, 64)
    step, lists_paged = _Step(trial, room, ratio := trial.pick(4, 128)), trial.chance(0.5)
    ring, paged = trial.filled(step.states, reach + room), trial.filled(step.pages, -(-trial.page_size // ratio))
    c = trial.in_place(trial.normal(step.tokens, rank), written=True)
    eps, amplitude, columns = trial.pick(1e-6, 0.3), trial.pick(1, 1.3), [0, reach, trial.size(reach)]

    def run(ctx, rows, c, gamma_row, gamma_c, frequencies, positions, ring, paged, **metadata):
        """Returns some of the rows that are listed, since they may lie in a scratch pool, and then the lists."""
        given = WindowInputs(rows, c, gamma_row, gamma_c, eps, Rotary(frequencies, amplitude, 0, 0), positions)
        paged, sequences = _pooled(paged, ratio, trial.page_size), Sequences(**metadata)
        seen = rings.window_rows(ctx, given, ring, reach, step.fits, paged, lists_paged, sequences)
        lists = [runtime.view(each, "") for selection in seen for each in selection[1:] if each is not None]
        cache, slots = cache_of(seen[0].pool, 1.0), ctx.result(lists[0])
        read = [cache.read(slots[:, column], dtype="float32") for column in columns]
        return [runtime.view(latent, "") for latent, _ in read] + lists

    arrays = {"rows": trial.data(trial.normal(step.tokens, width)), "c": c, "ring": ring, "paged": paged}
    arrays |= {"gamma_row": trial.gamma(width), "gamma_c": trial.gamma(rank), "frequencies": trial.frequencies(ROTATED)}
    got, want = trial.step(run, **arrays, positions=trial.integers(step.positions), **step.metadata)
    assert_rounded_alike(c.after, c.wanted)
    ring.assert_written_alike()
    for mine, right in zip(got[: len(columns)], want, strict=False):
        ring.assert_stored_alike(mine, right)
    if lists_paged:
        for slots, lens in (got[-2:], want[-2:]):
            slots[np.arange(slots.shape[1]) >= lens[:, None]] = -1  # which nothing reads
    for mine, right in list(zip(got, want, strict=True))[len(columns) :]:
        np.testing.assert_array_equal(mine, right, strict=True)


def compress(trial):
    (width, _, ratio), room = trial.profile.widths, trial.pick(1, 8, 64)
    overlaps, step = ratio == 4, _Step(trial, room, ratio)
    columns, reach = width * (1 + overlaps), ratio * (1 + overlaps) - 1
    ring = trial.in_place(trial.normal(step.states, reach + room, 2 * columns, dtype="float32"), written=True)
    paged, eps = trial.filled(step.pages, -(-trial.page_size // ratio)), trial.pick(1e-6, 0.3)

    def run(ctx, values, logits, bias, gamma, frequencies, ring, paged, **metadata):
        pooling = Pooling(bias, overlaps, gamma, eps, Rotary(frequencies, 1, 0, 0))
        caches = memory.from_parts(ring, None, None, None, None, 1.0), _pooled(paged, ratio, trial.page_size)
        rings.compress(ctx, values, logits, pooling, trial.profile.dtype, *caches, Sequences(**metadata))

    values, logits = (trial.normal(step.tokens, columns, dtype="float32") * size for size in (1, trial.pick(1, 30)))
    arrays = {"values": trial.data(values), "logits": trial.data(logits), "ring": ring, "paged": paged}
    arrays["bias"] = trial.dense(trial.normal(ratio, columns, dtype=trial.pick("float32", trial.profile.dtype)))
    trial.step(run, gamma=trial.gamma(width), frequencies=trial.frequencies(ROTATED), **arrays, **step.metadata)
    np.testing.assert_array_equal(ring.after, ring.wanted)
    paged.assert_written_alike()


def key_pools(trial):
    size, tokens, count = trial.pick(2, 4, 4, 16), trial.size(300), trial.size(100)
    page_size, tail = size * trial.pick(1, 3, 16), trial.pick(0, size - 1)
    keys, slots = trial.target(tokens, page_size)
    chosen = trial.rng.integers(-1, keys.size // size, (tokens, count), np.int32)

    def run(ctx, keys, bias, slots, chosen):
        pools.close(ctx, keys, bias, slots)
        return [pools.list_tokens(ctx, keys, runtime.view(chosen, "chosen"), slots, size, tail)]

    bias = trial.data(3 * trial.normal(size, trial.profile.widths[0], dtype="float32"))
    (got,), (want,) = trial.step(run, keys=keys, bias=bias, slots=trial.integers(slots), chosen=trial.dense(chosen))
    np.testing.assert_array_equal(got, want, strict=True)
    keys.assert_written_alike()
