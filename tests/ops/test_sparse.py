import numpy as np
import pytest

import cupymla
from cupymla import sparse_decode
from tests.support import FLOATS, FORMATS, TOLERANCE, Batch, assert_close, attend, get, rms, rounding_to

V4 = {"format": "fp8_v4"}
KINDS = [
    {},
    {"heads": 5, "dtype": "float16", "latent_dim": 256, "rope_dim": 32},
    {"heads": 64},
    {"heads": 128, "rope_dim": 0},
    {"heads": 64, "format": "fp8_grouped"},
    {"heads": 20, "format": "fp8", "scale": 0.5},
    {"heads": 20, **V4},
    {"heads": 128, **V4},
    {"heads": 3, "dtype": "float32", **V4},
]
"""Between them they reach every kernel."""


class Picks:
    """Each query's slots in a cache of its own, with holes and padding. Slots past a `lens` are poison."""

    def __init__(self, place, rng, tokens, k, heads=16, dtype="bfloat16", lens=False, **settings):
        self.batch = batch = Batch(place, rng, [700], tokens, heads, dtype, **settings)
        size, picks = batch.cache.page_size, rng.integers(700, size=(tokens, k))
        self.wanted = rng.random(picks.shape) < np.resize([1, 0.5, 0, 0.02, 1, 1], tokens)[:, None]
        self.wanted[4::6, : k // 2] = False
        self.wanted[5::6] &= np.arange(k) < rng.integers(k + 1, size=(len(self.wanted[5::6]), 1))
        padding = rng.choice([-1, -7, -(2**31)], picks.shape)
        self.slots = np.where(self.wanted, batch.table[0, picks // size] * size + picks % size, padding)
        self.picks, self.lens = picks, rng.integers(k + 1, size=tokens) if lens else None
        if lens:
            past = np.arange(k) >= self.lens[:, None]
            self.wanted &= ~past
            self.slots[past] = rng.integers(batch.cache.num_pages * size + 9, size=past.sum())

    def arrays(self, tokens=slice(None), dtype=np.int32):
        put = self.batch.place.put
        return self.batch.cache, put(self.slots[tokens], dtype), None if self.lens is None else put(self.lens[tokens])


class Case:
    def __init__(self, place, rng, tokens, k, extra_k=None, sinks=False, **settings):
        self.lists = [Picks(place, rng, tokens, k, **settings)]
        if extra_k is not None:
            self.lists.append(Picks(place, rng, tokens, extra_k, **{**settings, "page_size": 3}))
        self.batch, self.sinks = self.lists[0].batch, None
        if sinks:
            self.sinks = np.resize(np.float32([9, -np.inf, 0, 14, np.inf, -300, 300]), self.batch.q.shape[1])

    def run(self, tokens=slice(None), **keywords):
        batch, (cache, slots, lens) = self.batch, self.lists[0].arrays(tokens)
        for extra in self.lists[1:]:
            keywords |= zip(("extra_cache", "extra_slots", "extra_lens"), extra.arrays(tokens, np.int64), strict=True)
        sinks = None if self.sinks is None else batch.place.put(self.sinks)
        q = batch.halves(batch.place.put(batch.q[tokens]))
        return sparse_decode(*q, cache, slots, scale=batch.scale, lens=lens, sinks=sinks, **keywords)

    def formula(self, rounded=lambda x: x):
        batch, each = self.batch, []
        for token in range(len(batch.q)):
            rows = np.vstack([own.batch.rows[0][own.picks[token]] for own in self.lists])
            wanted = np.hstack([own.wanted[[token]] for own in self.lists])
            each.append(attend(batch.q[[token]], rows, batch.latent_dim, batch.scale, wanted, rounded))
        out, lse = map(np.concatenate, zip(*each, strict=True))
        if self.sinks is None:
            return out, lse
        total = np.logaddexp(lse, self.sinks)
        return rounded(out * np.exp(lse - np.where(lse == -np.inf, 0, total))[..., None]), total

    def check(self, **keywords):
        batch, dtype = self.batch, self.batch.dtype
        out = batch.place.put(np.full((*batch.q.shape[:2], batch.latent_dim), np.nan), dtype)
        got, lse = self.run(out=out, **keywords)
        assert got is out
        (want, want_lse), (plain, _) = self.formula(), self.formula(rounding_to(dtype))
        assert_close(out, want, TOLERANCE[dtype])
        assert_close(lse, want_lse, TOLERANCE[dtype])
        assert dtype == "float32" or rms(get(out).astype(np.float64) - want) <= 2 * rms(plain - want)
        return out, lse


def check_sparse(place, rng, tokens, k, heads=16, dtype="bfloat16", **settings):
    Case(place, rng, tokens, k, heads=heads, dtype=dtype, **settings).check()


@pytest.mark.parametrize("format", [*FORMATS, "fp8_v4"])
def test_sparse_decode_in_every_format(place, rng, format):
    for tokens, k, heads in ((1, 2048, 128), (5, 300, 16), (290, 40, 5)):
        check_sparse(place, rng, tokens, k, heads, format if format in FLOATS else "bfloat16", format=format, scale=0.5)


@pytest.mark.parametrize(
    "settings",
    [
        {"k": 0},
        {"k": 1, "page_size": 1},
        {"heads": 200, "page_size": 7},
        {"heads": 128, "tokens": 150, "k": 300},
        {"heads": 100, "dtype": "float16", "latent_dim": 256, "rope_dim": 32},
        {"dtype": "float16", "format": "fp8", "latent_dim": 256, "rope_dim": 32},
        {"dtype": "float16", "format": "fp8_grouped"},
        {"dtype": "float32", "format": "int8_grouped"},
        {"format": "int8_grouped", "rope_dim": 0},
        {"latent_dim": 80, "rope_dim": 16},
    ],
    ids=str,
)
def test_sparse_decode_of_other_shapes(place, rng, settings):
    check_sparse(place, rng, **{"tokens": 6, "k": 130, **settings})


@pytest.mark.parametrize("format", ["fp8_grouped", "bfloat16"])
def test_thousands_of_queries(gpu, rng, format):
    check_sparse(gpu, rng, 3000, 130, 4, format=format)


@pytest.mark.parametrize(("format", "scale"), [("bfloat16", 1), ("fp8", 0.5), ("fp8_grouped", 1)])
def test_padding_beside_a_poisoned_slot_0(place, format, scale):
    cache, rows = place.cache(1, format=format, scale=scale), place.put([[np.nan] * 576, [2] * 576], np.float32)
    cache.write(rows[:, :512], rows[:, 512:], [0, 5])
    q = place.put(np.zeros((1, 16, 576)), "bfloat16")
    out, lse = sparse_decode(q[..., :512], q[..., 512:], cache, [[5, -1, -1]], scale=1)
    assert_close(out, 2)
    assert_close(lse, 0)
    if place.on_gpu:  # device slots outside the pool are skipped too
        assert_close(
            sparse_decode(q[..., :512], q[..., 512:], cache, place.put([[64, 5, 2**32, 2**40 + 5]]), scale=1)[1], 0
        )


@pytest.mark.parametrize("settings", KINDS, ids=str)
def test_lengths_sinks_and_a_second_cache(place, rng, settings):
    """Few queries have fixed splits, or none; many are planned."""
    for tokens, k, extra_k in ((7, 100, 600), (12, 0, 50), (140, 70, 130)):
        Case(place, rng, tokens, k, extra_k, sinks=True, lens=True, **settings).check()
    Case(place, rng, 6, 1500, sinks=True, **settings).check()
    Case(place, rng, 6, 64, 0, **settings).check()


@pytest.mark.parametrize("settings", KINDS, ids=str)
def test_batch_invariant_results_do_not_depend_on_the_batch(place, rng, settings):
    case = Case(place, rng, 6, 2500, 200, sinks=True, **settings)
    whole = case.check(batch_invariant=True)
    for tokens in ([0], [5, 4, 1], [0, 5] * (100 if place.on_gpu else 1)):
        for got, want in zip(case.run(tokens, batch_invariant=True), whole, strict=True):
            assert_close(got, get(want)[tokens])
    for own in case.lists:
        own.slots = np.pad(own.slots, ((0, 0), (0, 777)), constant_values=-1)
    for got, want in zip(case.run(batch_invariant=True), whole, strict=True):
        assert_close(got, want)


def test_a_result_with_sinks_merges_with_one_without(place, rng):
    case = Case(place, rng, 6, 90, 70, sinks=True, dtype="float32")
    case.sinks = np.float32(rng.normal(8, 2, 16))
    (want, want_lse), (first, second) = case.formula(), case.lists
    case.lists = [first]
    with_sinks = case.run()
    case.lists, case.sinks = [second], None
    out, lse = cupymla.merge_states(*with_sinks, *case.run())
    assert_close(out, want, 1e-3)
    assert_close(lse, want_lse, 1e-3)


@pytest.mark.parametrize("scale", [0.05, -0.05])
def test_v4_rows_whose_groups_and_tail_differ_widely(place, rng, scale):
    cache, sizes = place.cache(4, **V4), 2.0 ** np.repeat([-20, 30, 0, -9, 12, 3, -1, 20], 64)
    cache.write(place.put(rng.standard_normal((256, 512)) * sizes, np.float32), None, range(256))
    rows = get(cache.read(range(256), dtype="float32")[0])
    q = (rng.standard_normal((1, 64, 512)) / sizes).astype("bfloat16")
    out, lse = sparse_decode(place.put(q), None, cache, [range(256)], scale=scale)
    want, want_lse = attend(q, rows, 512, scale, np.ones((1, 256), bool))
    assert_close(get(out) / sizes, want / sizes, 0.01)
    assert_close(lse, want_lse, 1e-4)


def test_a_repeated_call_reads_the_second_cache_that_it_is_given(place, rng):
    case = Case(place, rng, 6, 64, 64)
    case.check()
    case.lists[1] = Picks(place, rng, 6, 64, page_size=3)
    case.check()


def test_rows_that_tma_cannot_load(gpu, rng):
    rows = rng.standard_normal((50, 1, 576)).astype("bfloat16")
    cache, q = cupymla.PagedCache.from_rows(gpu.put(rows)[::-1]), rng.standard_normal((1, 8, 576)).astype("bfloat16")
    out, _ = sparse_decode(gpu.put(q[..., :512]), gpu.put(q[..., 512:]), cache, [range(40)], scale=0.1)
    assert_close(out, attend(q, rows[::-1, 0][:40], 512, 0.1, np.ones((1, 40), bool))[0], TOLERANCE["bfloat16"])


@pytest.mark.parametrize("tokens", [4, 200])
def test_device_lengths_are_clamped(gpu, rng, tokens):
    case = Case(gpu, rng, tokens, 200, lens=True)
    own = case.lists[0]
    own.lens = np.resize([0, 200], tokens)
    own.slots = np.where(own.wanted, own.slots, -1)
    want = case.run()
    own.lens = np.resize([-(2**40), 2**40], tokens)
    for got, each in zip(case.run(), want, strict=True):
        assert_close(got, each)


def test_bad_input():
    cache, q = cupymla.PagedCache(1, 8, device="cpu"), np.zeros((2, 4, 512), "bfloat16")
    fp8 = [cupymla.PagedCache(1, 8, format="fp8", scale=scale, device="cpu") for scale in (1, 2)]
    slots = [[0], [1]]
    for message, keywords in {
        "^slots: expected values under 8": {"slots": [[0], [8]]},
        "^slots: expected shape": {"slots": [[0]]},
        "^lens: expected values from 0 to 1": {"lens": [1, 2]},
        "^lens: expected shape": {"lens": [1]},
        "^sinks: expected shape": {"sinks": np.zeros(3, np.float32)},
        "^extra_cache: expected one": {"extra_slots": slots},
        "^extra_slots: expected an array": {"extra_cache": cache},
        "^extra_slots: expected values under 8": {"extra_cache": cache, "extra_slots": [[0], [8]]},
        "^extra_lens: expected values": {"extra_cache": cache, "extra_slots": slots, "extra_lens": [-1, 0]},
        "^extra_cache: expected bfloat16 rows": {"extra_cache": fp8[0], "extra_slots": slots},
        "^extra_cache: expected a scale of 1": {"cache": fp8[0], "extra_cache": fp8[1], "extra_slots": slots},
    }.items():
        with pytest.raises(ValueError, match=message):
            sparse_decode(q, q[..., :64], **{"cache": cache, "slots": slots, **keywords}, scale=1)
