"""Cases of the operations that attend. Each is compared with its reference in float32, on the same stored values."""

import numpy as np

import cupymla
from tests.support import E4M3, TOLERANCE, assert_close, every_prefix_shared, rms, visibility

from .trial import Cache, view_of

SPREAD = 2
"""Of the scores."""


def _compare(trial, got, want, exact_scores):
    """The documented bound on every element, and a fifth of it on the root-mean-square error."""
    (out, lse), (want_out, want_lse), tolerance = got, want, TOLERANCE[trial.profile.dtype]
    assert (out.dtype.name, out.shape, lse.shape) == (trial.profile.dtype, want_out.shape, want_lse.shape)
    assert_close(out, want_out, tolerance)
    assert_close(lse, want_lse, 2e-4 if exact_scores else tolerance, 1e-6)
    assert rms(out.astype(np.float32) - want_out) <= tolerance / 5


def _reads_rows_exactly(profile):
    return profile.dtype == "float32" or profile.format in (profile.dtype, "fp8")


def _scale(trial, width):
    return SPREAD / width**0.5 * trial.pick(1, 1, 1, 1, 0.3, 0, -1)


def _totals(counts):
    return np.cumsum([0, *counts])


def _queries(trial, tokens, heads):
    """q_latent, q_rope and out, which may be the first."""
    latent, rope = trial.profile.widths
    q, q_rope = trial.normal(tokens, heads, latent), trial.data(trial.normal(tokens, heads, rope))
    if trial.chance(0.2):
        return (q := trial.in_place(q, written=True)), q_rope, q
    return trial.data(q), q_rope, trial.out(tokens, heads, latent)


def _sequences(trial, most_queries, heads, keys, tree=False):
    """The new tokens and the lengths of a batch that has about that many keys at most, and fewer for many rows."""
    batch = trial.pick(1, 2, trial.size(12, 1), trial.size(150, 1))
    most_queries = max(min(most_queries, 1500 // (batch * heads)), 1)
    queries = [most_queries] * batch if trial.chance(0.5) else [trial.size(most_queries) for _ in range(batch)]
    longest = max(min(keys, 150 * keys // (most_queries * heads)) * 2 // (batch + 1), 2)
    lengths = [trial.size(longest)] * batch if trial.chance(0.2) else [trial.size(longest) for _ in range(batch)]
    if tree or trial.chance(0.8):  # otherwise some may have more queries than keys
        lengths = [length + count for length, count in zip(lengths, queries, strict=True)]
    return queries, lengths


def _step(trial, queries, tree):
    """The number of tokens, padding included, and the keywords that say whose they are and what they see."""
    ragged = len(set(queries)) > 1 or trial.chance(0.4)
    tokens = sum(queries) + (trial.pick(0, 0, 1, 5) if ragged else 0)
    masks = trial.rng.integers(2**64, size=tokens, dtype=np.uint64) if tree else None
    totals = trial.integers(_totals(queries)) if ragged else None
    return tokens, {"cu_q_lens": totals, "tree_mask": trial.data(masks) if tree else None}


def _prefix_groups(trial, batch):
    """A few groups among strangers. Any member may lead, and a prefix need not end with a page."""
    prefixes, groups = np.tile([-1, 0], (batch, 1)), trial.rng.integers(-1, count := trial.pick(1, 2, 5), batch)
    for members in (np.flatnonzero(groups == group) for group in np.unique(groups[groups >= 0])):
        prefixes[members] = trial.rng.choice(members), trial.size(2000 // count)
    return prefixes


def decode(trial):
    heads, tree = trial.pick(1, 4, 5, 8, 12, 16, 16, 20, 32, 40, 64, 128, 128), trial.chance(0.2)
    most = min(trial.pick(1, 1, 2, trial.size(8, 1), trial.size(700 // heads, 1), 700 // heads), 64 if tree else 700)
    shares = trial.pick(None, None, None, "all", "groups")
    queries, lengths = _sequences(trial, most, heads, 3000, tree or shares)
    shared = trial.size(1500) // trial.page_size * trial.page_size if shares == "all" else 0
    prefixes = _prefix_groups(trial, len(queries)) if shares == "groups" else np.tile([0, shared], (len(queries), 1))
    lengths = lengths + prefixes[:, 1]
    cache, table, _ = trial.pages(lengths, prefixes)
    tokens, keywords = _step(trial, queries, tree)
    q, q_rope, out = _queries(trial, tokens, heads)
    keywords |= {"scale": _scale(trial, sum(trial.profile.widths)), "causal": trial.chance(0.8)}
    keywords |= {"shared_prefix": shared, "batch_invariant": not shares and trial.chance(0.3)}
    keywords |= {"sinks": trial.sinks(heads), "window": trial.size(700, 1) if trial.chance(0.2) else None}
    if shares == "groups":
        keywords["prefix_groups"] = trial.integers(prefixes.ravel())
    if rounds := trial.profile.format == "fp8" and trial.chance(0.4):
        keywords["fp8_queries"] = True
        for part in (q.values, q_rope.values):  # values that the rounding leaves as they are
            part[...] = np.clip(part.astype(np.float32), -3.5, 3.5).astype(E4M3).astype(np.float32)
            part[..., ::32] = 3.5
    metadata = trial.integers(table), trial.integers(lengths)
    with every_prefix_shared():
        got, want = trial.both(cupymla.decode, q, q_rope, cache, *metadata, out=out, widen=True, **keywords)
    _compare(trial, got, want, _reads_rows_exactly(trial.profile) and not rounds)  # fp8 products sum in fewer bits

    if keywords["batch_invariant"] and trial.on_gpu:
        row = int(trial.rng.integers(len(queries)))
        span = slice(*_totals(queries)[row : row + 2])
        keywords |= {"cu_q_lens": None, "tree_mask": keywords["tree_mask"].values[span] if tree else None}
        own = trial.data(q.values[span]), trial.data(q_rope.values[span]), cache, table[[row]], [lengths[row]]
        alone = trial.call(cupymla.decode, *own, out=trial.out(*q.values[span].shape), **keywords)
        for part, in_batch in zip(alone, got, strict=True):
            assert_close(part, in_batch[span])


def _selection(trial, tokens):
    """A cache, slots in it, and maybe their lengths, past which they name poison or nothing."""
    k, size = trial.size(min(2100, 4000 // tokens)), trial.pick(trial.page_size, 2, 61)
    pages = -(-trial.size(1000, 2) // size)
    live = trial.rng.permutation(pages * size)[: max(pages * size // 2, 1)]
    wanted = trial.rng.random((tokens, k)) < trial.rng.choice([1, 1, 0.9, 0.5, 0.02, 0], (tokens, 1))
    slots = np.where(wanted, trial.rng.choice(live, (tokens, k)), trial.rng.choice([-1, -7, -(2**31)], (tokens, k)))
    ends, with_lens = np.array([trial.pick(k, trial.size(k)) for _ in range(tokens)]), trial.chance(0.4)
    rest = trial.rng.integers(-9, pages * size + 9, slots.shape) if with_lens else -1
    slots = np.where(np.arange(k) < ends[:, None], slots, rest)
    return Cache(trial, pages, size, live), slots, ends if with_lens else None


def sparse_decode(trial):
    heads = trial.pick(1, 5, 16, 16, 40, 64, 128, 200)
    tokens = trial.size(min(150, 1500 // heads), 1)
    selections = [_selection(trial, tokens) for _ in range(trial.pick(1, 1, 2))]
    q, q_rope, out = _queries(trial, tokens, heads)
    keywords = {"scale": _scale(trial, sum(trial.profile.widths)), "batch_invariant": trial.chance(0.3)}
    keywords["sinks"] = trial.sinks(heads, share=0.4)

    def chosen(rows):
        given = {}
        for prefix, (cache, slots, lens) in zip(("", "extra_"), selections, strict=False):
            given |= {f"{prefix}cache": cache, f"{prefix}slots": trial.integers(slots[rows])}
            given[f"{prefix}lens"] = None if lens is None else trial.integers(lens[rows])
        return given

    got, want = trial.both(cupymla.sparse_decode, q, q_rope, out=out, widen=True, **chosen(slice(None)), **keywords)
    _compare(trial, got, want, _reads_rows_exactly(trial.profile))

    if keywords["batch_invariant"] and trial.on_gpu:
        row = [int(trial.rng.integers(tokens))]
        own, out = (trial.data(part.values[row]) for part in (q, q_rope)), trial.out(*q.values[row].shape)
        alone = trial.call(cupymla.sparse_decode, *own, out=out, **chosen(row), **keywords)
        for part, in_batch in zip(alone, got, strict=True):
            assert_close(part, in_batch[row])


def attention(trial):
    (width, value), heads, batch = trial.profile.widths, trial.pick(1, 2, 3, 8), trial.pick(1, 2, trial.size(40, 1))
    most = 1600 // (heads * (batch + 1)) + 1
    queries, keys = ([trial.size(most) for _ in range(batch)] for _ in range(2))
    keys = queries if trial.chance(0.3) else keys
    tokens, spare = sum(queries) + trial.pick(0, 0, 3), trial.pick(0, 0, 70)
    k, v = (trial.normal(sum(keys) + spare, heads, each) for each in (width, value))
    k[sum(keys) :] = v[sum(keys) :] = np.nan
    data = map(trial.data, (trial.normal(tokens, heads, width), k, v))
    totals = trial.integers(_totals(queries)), trial.integers(_totals(keys))
    keywords = {"scale": _scale(trial, width), "causal": trial.chance(0.6), "out": trial.out(tokens, heads, value)}
    _compare(trial, *trial.both(cupymla.attention, *data, *totals, widen=True, **keywords), True)


def prefill(trial):
    (latent, rope, nope, value), heads, batch = trial.profile.widths, trial.pick(1, 2, 5), trial.size(6, 1)
    queries = [trial.size(600 // (batch + 1)) for _ in range(batch)]
    lengths = [count + trial.size(1200 // (batch + 1)) for count in queries]
    cache, table, _ = trial.pages(lengths)
    tokens = sum(queries) + trial.pick(0, 0, 3)
    q = [trial.data(trial.normal(tokens, heads, each)) for each in (nope, rope)]
    weights = [
        trial.data((trial.normal(heads, *shape, dtype="float32") / latent**0.5).astype(trial.profile.dtype))
        for shape in ((nope, latent), (latent, value))
    ]
    metadata = trial.integers(table), trial.integers(lengths, tame=True), trial.integers(_totals(queries), tame=True)
    keywords = {"budget": trial.pick(None, trial.size(600, 60)), "form": trial.pick(None, "expanded", "absorbed")}
    keywords |= {"scale": SPREAD / (nope + rope) ** 0.5, "out": trial.out(tokens, heads, value)}
    keywords["sinks"] = trial.sinks(heads)
    if keywords["form"] != "expanded" and trial.chance(0.3):
        keywords["window"] = trial.size(700, 1)
    got, want = trial.both(cupymla.prefill, *q, *weights, cache, *metadata, widen=True, **keywords)
    _compare(trial, got, want, trial.profile.dtype == "float32")


def merge_states(trial):
    counts, heads = [trial.size(40) for _ in range(trial.size(9, 1))], trial.pick(1, 3, 16)
    ragged, pairs, (width,) = trial.chance(0.7), trial.chance(0.4), trial.profile.widths
    tokens, ops = sum(counts) + ragged * trial.pick(0, 2), trial.rng.integers(3, size=len(counts))
    ops = ops if ragged and trial.chance(0.7) else None
    sides = []
    for unused, dtype in ((2, trial.pick("float32", trial.profile.dtype)), (0, trial.profile.dtype)):
        out, lse = trial.normal(tokens, heads, width, dtype=dtype), 9 * trial.normal(tokens, heads, dtype="float32")
        empty = trial.rng.random(lse.shape) < 0.2
        out[empty], lse[empty] = np.nan, -np.inf
        if pairs:
            lse = np.stack([lse, np.float32(~empty * trial.rng.uniform(1, 50, lse.shape))], 2)
        if ops is not None:
            ignored = np.flatnonzero(ops.repeat(counts) == unused)
            out[ignored] = lse[ignored] = np.nan
        sides += trial.in_place(out), trial.data(lse)
    keywords = {"out": trial.out(tokens, heads, width)}
    if trial.chance(0.3):
        keywords = {"out": sides[0], "lse_out": sides[1]}
        sides[0].written = sides[1].written = True
    if ragged:
        keywords |= {"cu_q_lens": trial.integers(_totals(counts)), "ops": None if ops is None else trial.integers(ops)}
    (out, lse), (want, want_lse) = trial.both(cupymla.merge_states, *sides, widen=True, **keywords)
    assert_close(out, want, 2e-5, {"float32": 0, "float16": 2**-11, "bfloat16": 2**-8}[out.dtype.name])
    assert_close(lse, want_lse, 2e-5, 1e-5)


def _select_on_fp8(q, *arguments, **keywords):
    return cupymla.select_slots(view_of(q, "q"), *arguments, **keywords)


def select_slots(trial):
    (width, _, heads), tree = trial.profile.widths, trial.chance(0.3)
    queries, lengths = _sequences(trial, trial.pick(1, trial.size(40, 1)), heads, 3000, tree)
    cache, table, live = trial.pages(lengths)
    tokens, keywords = _step(trial, queries, tree)
    q, weights, k = trial.normal(tokens, heads, width), trial.normal(tokens, heads, dtype="float32"), trial.size(300)
    function, given = cupymla.select_slots, q
    if narrow := trial.profile.format.startswith("fp8") and trial.chance(0.6):
        q[...] = np.clip(q.astype(np.float32), -3.5, 3.5).astype(E4M3).astype(np.float32)
        q[..., ::32] = 3.5  # values that rounding leaves as they are
        if trial.chance(0.5):
            function, given = _select_on_fp8, q.astype(np.float32).astype(E4M3).view(np.uint8)
        keywords["fp8_queries"] = given is q or trial.chance(0.5)
    metadata = trial.integers(table), trial.integers(lengths), k
    (got,), (want,) = trial.both(function, trial.data(given), trial.data(weights), cache, *metadata, **keywords)
    assert got.shape == want.shape and np.array_equal(got < 0, want < 0)
    totals, on_host = _totals(queries), cache.over([part.wanted for part in cache.parts])
    slack = 1e-5 if _reads_rows_exactly(trial.profile) and not narrow else 0.01  # fp8 products sum in fewer bits
    for token in np.flatnonzero((got != want).any(1)):  # only near ties may fall another way
        row = np.searchsorted(totals, token, "right") - 1
        masks = keywords["tree_mask"].values[totals[row] :] if tree else None
        slots = live[row][visibility(queries[row], lengths[row], True, masks)[token - totals[row]]]
        scores = weights[token] @ np.maximum(np.float64(q[token]) @ on_host.read(slots, dtype="float32")[0].T, 0)
        chosen = np.isin(slots, got[token])
        np.testing.assert_array_equal(got[token], slots[chosen])  # in the order of their tokens
        assert scores[chosen].min() >= scores[~chosen].max() - slack * np.abs(scores).max()
