import tracemalloc

import numpy as np
import pytest

import cupymla
from cupymla import select_slots, select_top_k, sparse_decode
from cupymla.runtime.toolkit import cupy
from tests.support import FLOATS, FORMATS, TOLERANCE, Batch, assert_close, attend, get, rms, rounding_to, visibility


def assert_top_k(got, scores, k, lens=None):
    got = get(got)
    assert got.dtype == np.int32 and got.shape == (len(scores), k)
    for row, values in enumerate(scores.astype(np.float64)):
        values = values[: None if lens is None else lens[row]]
        want = np.lexsort(
            (np.arange(len(values)), -np.nan_to_num(values, nan=0, posinf=1e300, neginf=-1e300), np.isnan(values))
        )[:k]
        assert sorted(got[row, : len(want)]) == sorted(want) and (got[row, len(want) :] == -1).all(), row


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("width", "k"), [(0, 3), (1, 1), (100, 0), (100, 128), (5001, 64), (32768, 2048), (400000, 2048)]
)
def test_top_k_of_awkward_rows(place, rng, dtype, width, k):
    scores = rng.standard_normal((10, width))
    scores[1], scores[2], scores[3], scores[4] = -np.inf, np.nan, np.round(scores[3]), np.copysign(0, scores[4])
    scores[5] = rng.choice([np.nan, -np.nan, -np.inf, 1], width, p=[0.49, 0.5, 0.009, 0.001])
    scores[6, ::7], scores[7] = np.inf, np.sort(scores[7])
    scores, lens = (
        scores.astype(dtype),
        np.minimum([0, k + 1, k - 1, width, k, width, *rng.integers(width + 1, size=4)], width).clip(0),
    )
    assert_top_k(select_top_k(place.put(scores), k), scores, k)
    assert_top_k(select_top_k(place.put(scores)[::-1], k, lens=place.put(lens[::-1])), scores[::-1], k, lens[::-1])


def test_top_k_of_near_equal_scores(place):
    got = select_top_k(place.put([1 + np.arange(16384) * 2.0**-23], np.float32), 2048)
    assert sorted(get(got)[0]) == list(range(14336, 16384))


def test_top_k_of_many_rows(place, rng):
    scores = rng.standard_normal((700, 1001), np.float32)
    assert_top_k(select_top_k(place.put(scores)[:, 1:], 17), scores[:, 1:], 17)


def check_sparse(place, rng, tokens, k, heads=16, dtype="bfloat16", **settings):
    batch = Batch(place, rng, [700], tokens, heads, dtype, **settings)
    size, picks = batch.cache.page_size, rng.integers(700, size=(tokens, k))
    wanted = rng.random(picks.shape) < np.resize([1, 0.5, 0, 0.02, 1], tokens)[:, None]
    wanted[4::5, : k // 2] = False
    slots = np.where(
        wanted, batch.table[0, picks // size] * size + picks % size, rng.choice([-1, -7, -(2**31)], picks.shape)
    )
    q_latent, q_rope = batch.halves(place.put(batch.q))
    out = place.put(np.full(q_latent.shape, np.nan), dtype)
    got, lse = sparse_decode(q_latent, q_rope, batch.cache, place.put(slots, np.int32), scale=batch.scale, out=out)
    assert got is out

    def formula(rounded):
        each = [
            attend(batch.q[[t]], batch.rows[0][picks[t]], batch.latent_dim, batch.scale, wanted[[t]], rounded)
            for t in range(tokens)
        ]
        return map(np.concatenate, zip(*each, strict=True))

    (want, want_lse), (plain, _) = formula(lambda x: x), formula(rounding_to(dtype))
    assert_close(out, want, TOLERANCE[dtype])
    assert_close(lse, want_lse, TOLERANCE[dtype])
    assert dtype == "float32" or rms(get(out).astype(np.float64) - want) <= 2 * rms(plain - want)


@pytest.mark.parametrize("format", FORMATS)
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


def test_thousands_of_queries(gpu, rng):
    check_sparse(gpu, rng, 3000, 130, 4, format="fp8_grouped")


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


def check_selection(place, rng, lengths, queries, k, heads=16, width=128, dtype="bfloat16", tree=False, **settings):
    batch = Batch(place, rng, lengths, queries, heads, dtype, latent_dim=width, rope_dim=0, **settings)
    weights, size = rng.standard_normal(batch.q.shape[:2], np.float32), batch.cache.page_size
    masks = rng.integers(2**64, size=len(batch.q), dtype=np.uint64) if tree else None
    q, _, cache, table, lens = batch.arguments()
    given = {
        "cu_q_lens": place.put(batch.totals) if batch.ragged else None,
        "tree_mask": place.put(masks) if tree else None,
    }
    got = get(select_slots(q, place.put(weights), cache, table, lens, k, **given))
    assert got.dtype == np.int32 and got.shape == (len(q), k) and (got[batch.totals[-1] :] == -1).all()
    for b, (keys, first, end) in enumerate(zip(batch.rows, batch.totals, batch.totals[1:], strict=False)):
        slots = batch.table[b, np.arange(len(keys)) // size] * size + np.arange(len(keys)) % size
        for token, seen in enumerate(
            visibility(end - first, len(keys), True, masks[first:end] if tree else None), first
        ):
            scores = weights[token] @ np.maximum(np.float64(batch.q[token]) @ keys.T, 0)
            chosen = np.isin(slots, got[token])
            assert chosen.sum() == (got[token] >= 0).sum() == min(seen.sum(), k) and not (chosen & ~seen).any()
            # Tensor cores take grouped keys rounded to the queries' type.
            slack = (0.01 if "grouped" in cache.format else 1e-5) * np.abs(scores).max(initial=0)
            assert scores[chosen].min(initial=np.inf) >= scores[seen & ~chosen].max(initial=-np.inf) - slack


@pytest.mark.parametrize("format", FORMATS)
def test_selection_in_every_format(place, rng, format):
    dtype = format if format in FLOATS else "bfloat16"
    check_selection(
        place, rng, [5000, 0, 70, 300, 9, 3], [1, 2, 70, 0, 3, 5], 48, 64, dtype=dtype, format=format, padding=2
    )


@pytest.mark.parametrize(
    "settings", [{"heads": 5, "width": 40}, {"heads": 32, "width": 256, "page_size": 3}, {"tree": True}], ids=str
)
def test_selection_of_other_shapes(place, rng, settings):
    check_selection(place, rng, [900, 64, 20], 11, 16, **settings)


def test_selection_comes_in_pieces(place, rng, monkeypatch):
    monkeypatch.setattr("cupymla.cuda.sparse.SCORE_BYTES", 100_000)
    monkeypatch.setattr("cupymla.reference.sparse.ELEMENTS", 20_000)
    check_selection(place, rng, [1500, 400], [100, 33], 64)


def test_selection_takes_far_less_memory_than_queries_times_length(place):
    tokens, length = (8192, 2**17) if place.on_gpu else (1024, 2**16)
    xp, cache = cupy if place.on_gpu else np, place.cache(length // 64, latent_dim=8, rope_dim=0, format="float16")
    q, weights = xp.zeros((tokens, 1, 8), np.float16), xp.ones((tokens, 1), np.float32)
    pool = cupy.cuda.MemoryPool() if place.on_gpu else None
    with cupy.cuda.using_allocator(pool.malloc) if pool else np.errstate():
        tracemalloc.start()
        got = select_slots(q, weights, cache, [range(length // 64)], [length], 4)
        peak = pool.total_bytes() if pool else tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert_close(got, range(4))  # ties go to the earlier key
    assert peak < 4 * tokens * length / 2
    del got
    if pool:  # or the garbage collector frees its memory later, which would break a capture
        pool.free_all_blocks()


def test_wild_device_metadata_gives_slots_in_range(gpu, rng):
    wild, cache = [-(2**62), -1, 0, 1, 3, 70, 2**31, 2**62], gpu.cache(4, latent_dim=128, rope_dim=0)
    q, weights = gpu.put(np.ones((9, 8, 128)), "bfloat16"), gpu.put(np.ones((9, 8), np.float32))
    for _ in range(30):
        table, lens, totals = (gpu.put(rng.choice(wild, shape)) for shape in ((3, 5), 3, 4))
        assert set(get(select_slots(q, weights, cache, table, lens, 50, cu_q_lens=totals)).ravel()) <= set(
            range(-1, 256)
        )


def test_bad_input():
    cache, q = cupymla.PagedCache(1, 8, device="cpu"), np.zeros((2, 4, 512), "bfloat16")
    keys, scores = cupymla.PagedCache(1, 8, rope_dim=0, device="cpu"), np.zeros((2, 4), np.float32)
    for message, call in {
        "k: expected at least 0": lambda: select_top_k(scores, -1),
        "lens: expected values from 0 to 4": lambda: select_top_k(scores, 1, lens=[1, 5]),
        "lens: expected shape": lambda: select_top_k(scores, 1, lens=[1]),
        "slots: expected values under 8": lambda: sparse_decode(q, q[..., :64], cache, [[0], [8]], scale=1),
        "slots: expected shape": lambda: sparse_decode(q, q[..., :64], cache, [[0]], scale=1),
        "cache: expected keys with no rope": lambda: select_slots(q, scores, cache, [[0]], [2], 1),
        "weights: expected shape": lambda: select_slots(q, scores[:1], keys, [[0]], [2], 1),
        "seq_lens": lambda: select_slots(q, scores, keys, [[0]], [9], 1),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
