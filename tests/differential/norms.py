"""Cases of the norms, rotations and gates around attention, in a layer and in an engine's prolog."""

import numpy as np

from cupymla.ops import internal, norm_rope, rings, row_ops
from cupymla.specs.projections import KeyNorm, Norm, PositionScale, Rotary, Tokens
from tests.support import E4M3, assert_close

from .trial import STEP, assert_rounded_alike

_POSITIONS = 2**20


def _engine_metadata(trial, tokens, rotated):
    """The table of angles, positions in it, a cache, and slots that may be fewer than the tokens."""
    angles = trial.rng.uniform(-4, 4, (trial.size(200, 1), rotated // 2))
    table = np.hstack([np.cos(angles), np.sin(angles)]).astype(trial.pick("float32", trial.profile.dtype))
    cache, slots = trial.target(trial.pick(tokens, trial.size(tokens)))
    return trial.data(table), trial.integers(trial.rng.integers(len(table), size=tokens)), cache, trial.integers(slots)


def engine_rows(trial):
    (latent, rope, nope), heads = trial.profile.widths, trial.pick(1, 3, 16, 20)
    tokens = trial.size(1500 // heads)
    q, kv = trial.in_place(trial.normal(tokens, heads, nope + rope), written=True), trial.normal(tokens, latent + rope)
    table, positions, cache, slots = _engine_metadata(trial, tokens, rope)
    w_uk = trial.matrices(heads, nope, latent) if trial.chance(0.5) else None
    arguments = q, trial.data(kv), trial.gamma(latent), table, positions, cache, slots, w_uk
    got, want = trial.both(norm_rope.norm_rope, *arguments, eps=trial.pick(1e-6, 0.3), interleaved=trial.chance(0.5))
    for mine, right in zip([*got, q.after], [*want, q.wanted], strict=True):
        assert_rounded_alike(mine, right)
    cache.assert_written_alike()


def engine_index_keys(trial):
    (width, _, rotated), heads = trial.profile.widths, trial.pick(1, 5, 32, 64)
    tokens = trial.size(3000 // heads)
    data = [trial.data(trial.normal(tokens, *shape)) for shape in ((heads, width), (width,), (heads,))]
    table, positions, cache, slots = _engine_metadata(trial, tokens, rotated)
    arguments = *data, trial.gamma(width), trial.gamma(width), table, positions, cache, slots
    sides = trial.both(norm_rope.index_norm_rope, *arguments, eps=trial.pick(1e-6, 0.3), interleaved=trial.chance(0.5))
    got, want = (q.view(E4M3).astype(np.float32) * weights[..., None] for q, weights in sides)
    assert_rounded_alike(got, want, 2**-3)
    assert (got != want).sum() <= 2 + got.size / 1000
    cache.assert_written_alike()


def _angles(trial, tokens, rotated):
    angles = trial.rng.uniform(-4, 4, (tokens, rotated // 2))
    cos, sin = (trial.data(np.tile(each(angles), 2).astype(trial.profile.dtype)) for each in (np.cos, np.sin))
    return {"cos": cos, "sin": sin}


def index_keys(trial):
    (width, _, rotated), heads = trial.profile.widths, trial.pick(1, 5, 32, 64)
    tokens = trial.size(3000 // heads)
    q, (cache, slots) = trial.dense(trial.normal(tokens, heads, width), written=True), trial.target(tokens)
    settings = trial.pick(1e-6, 0.3), trial.chance(0.5), trial.pick(0, width - rotated)

    def prepare(ctx, q, keys, cos, sin, gamma, beta, pool, slots):
        internal.prepare_indexer(ctx, q, keys, Tokens(keys, cos, sin), KeyNorm(gamma, beta, *settings), pool, slots)

    arrays = _angles(trial, tokens, rotated)
    arrays |= {"keys": trial.dense(trial.normal(tokens, width)), "gamma": trial.gamma(width)}
    trial.step(prepare, q=q, beta=trial.gamma(width), pool=cache, slots=trial.integers(slots), **arrays)
    assert_rounded_alike(q.after, q.wanted)
    cache.assert_written_alike(of_largest=STEP[trial.profile.dtype])  # a key is rounded before its RoPE too


def rotate_heads(trial):
    (width, rotated), count = trial.profile.widths, trial.pick(1, 3, 8, 33, 64)
    heads = trial.dense(trial.normal(tokens := trial.size(2000 // count), count, width), written=True)
    amplitude, sign, eps = trial.pick(1, 1.3), trial.pick(1, -1), trial.pick(None, 1e-6, 0.3)

    def rotate(ctx, heads, frequencies, positions):
        rings.rotate_heads(ctx, heads, Rotary(frequencies, amplitude, _POSITIONS, 0), positions, sign, eps)

    positions = trial.integers(trial.rng.integers(trial.size(_POSITIONS, 1), size=tokens))
    trial.step(rotate, heads=heads, frequencies=trial.frequencies(rotated), positions=positions)
    assert_rounded_alike(heads.after, heads.wanted)


def angles(trial):
    """With one set of frequencies, or with a second for long sequences."""
    (rotated,), counts = trial.profile.widths, [trial.size(60) for _ in range(trial.size(20, 1))]
    original, lengths = trial.size(9000, 1), [count + trial.size(trial.pick(9000, _POSITIONS)) for count in counts]
    positions = np.concatenate([np.arange(end - count, end) for count, end in zip(counts, lengths, strict=True)])
    positions = np.pad(positions, (0, trial.pick(0, 3)))
    frequencies = np.vstack([trial.frequencies(rotated).values / stretch for stretch in trial.pick([1], [1, 8])])
    amplitude, growth = trial.pick(1, 1.3), trial.pick(0, 0.1)

    def fill(ctx, x, frequencies, **metadata):
        made = internal.with_angles(ctx, x, Rotary(frequencies, amplitude, original, growth), **metadata)
        return filter(None, made[1:])

    metadata = {"positions": positions, "seq_lens": lengths, "cu_q_lens": np.cumsum([0, *counts])}
    arrays = {"x": trial.dense(trial.normal(len(positions), 1)), "frequencies": trial.dense(frequencies)}
    sides = trial.step(fill, **arrays, **{name: trial.integers(values) for name, values in metadata.items()})
    for got, want in zip(*sides, strict=True):
        assert_rounded_alike(got, want)


def _norm(trial, shape):
    eps, factor = trial.pick(1e-6, 0.3), trial.pick(1, 2.5)

    def norm(ctx, source, gamma, beta):
        return [row_ops.norm(ctx, source, Norm(gamma, eps, beta), factor)]

    beta = trial.gamma(shape[2]) if trial.chance(0.5) else None
    return trial.step(norm, source=trial.data(trial.normal(*shape)), gamma=trial.gamma(shape[2]), beta=beta)


def _rope(trial, shape):
    rotated, interleaved = shape[2] // 2 * 2, trial.chance(0.5)

    def rope(ctx, source, cos, sin):
        return [row_ops.rope(ctx, source, Tokens(source, cos, sin), interleaved)]

    return trial.step(rope, source=trial.data(trial.normal(*shape[:2], rotated)), **_angles(trial, shape[0], rotated))


def _scale(trial, shape):
    def scale(ctx, values, slopes, offsets, positions):
        row_ops.scale(ctx, values, PositionScale(slopes, offsets), positions)

    values = trial.in_place(trial.normal(*shape), written=True)
    positions = trial.integers(trial.rng.integers(-1, trial.size(_POSITIONS), size=shape[0]))
    trial.step(scale, values=values, slopes=trial.gamma(shape[1]), offsets=trial.gamma(shape[1]), positions=positions)
    return [values.after], [values.wanted]


def _gate(trial, shape):
    values = trial.in_place(trial.normal(*shape), written=True)
    lse = trial.dense(np.float32(trial.rng.choice([-np.inf, *trial.rng.normal(4, 4, 9)], shape[:2])), written=True)
    sinks = trial.sinks(shape[1], share=0.6)
    gates = trial.data(trial.normal(*shape[:2], trial.pick(1, shape[2]))) if trial.chance(0.7) else None
    trial.step(row_ops.gate, values=values, lse=lse, sinks=sinks, gates=gates)
    assert_close(lse.after, lse.wanted, 2e-5, 1e-6)
    return [values.after], [values.wanted]


def row_steps(trial):
    heads = trial.pick(1, 3, 16)
    shape = trial.size(300 // heads), heads, trial.size(1600, 1)
    (got,), (want,) = trial.pick(_norm, _rope, _scale, _gate)(trial, shape)
    assert_rounded_alike(got, want, least=STEP["float32"])
