import tracemalloc

import numpy as np
import pytest

import cupymla
from cupymla import select_slots, select_top_k
from cupymla.cuda.jit import loader
from cupymla.runtime.toolkit import cupy
from tests.support import E4M3, FLOATS, FORMATS, Batch, assert_close, get, visibility


def assert_top_k(got, scores, k, lens=None):
    got = get(got)
    assert got.dtype == np.int32 and got.shape == (len(scores), k)
    for row, values in enumerate(scores.astype(np.float64)):
        values = values[: None if lens is None else lens[row]]
        want = np.lexsort(
            (np.arange(len(values)), -np.nan_to_num(values, nan=0, posinf=1e300, neginf=-1e300), np.isnan(values))
        )[:k]
        assert list(got[row, : len(want)]) == sorted(want) and (got[row, len(want) :] == -1).all(), row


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
    assert list(get(got)[0]) == list(range(14336, 16384))


def test_top_k_of_many_rows(place, rng):
    scores = rng.standard_normal((700, 1001), np.float32)
    assert_top_k(select_top_k(place.put(scores)[:, 1:], 17), scores[:, 1:], 17)


@pytest.mark.parametrize(("rows", "width", "k"), [(1, 140000, 2048), (9, 70000, 60000), (140, 70001, 300)])
def test_ties_are_cut_at_the_same_place_however_a_row_is_divided(place, rng, rows, width, k):
    scores = np.round(rng.standard_normal((rows if place.on_gpu else 1, width), np.float32), 1)
    lens = [width, *rng.integers(width, size=len(scores) - 1)]
    assert_top_k(select_top_k(place.put(scores), k, lens=place.put(lens)), scores, k, lens)


def is_tuned():
    return loader.target_of(0).hopper


def check_selection(
    place, rng, lengths, queries, k, heads=16, width=128, dtype="bfloat16", tree=False, fp8=None, **settings
):
    """With `fp8`, the queries' values are ones that fp8 holds, and are given in that dtype."""
    batch = Batch(place, rng, lengths, queries, heads, dtype, latent_dim=width, rope_dim=0, **settings)
    weights, size = rng.standard_normal(batch.q.shape[:2], np.float32), batch.cache.page_size
    masks = rng.integers(2**64, size=len(batch.q), dtype=np.uint64) if tree else None
    if fp8:
        batch.q = np.clip(batch.q.astype(np.float32), -3.5, 3.5).astype(E4M3).astype(dtype)
        batch.q[..., 0] = 3.5
    q, _, cache, table, lens = batch.arguments()
    if fp8 == "fp8":
        torch = pytest.importorskip("torch")  # CuPy has no fp8
        q = torch.from_numpy(batch.q.astype(E4M3).view(np.uint8)).to(place.device).view(torch.float8_e4m3fn)
    given = {
        "fp8_queries": bool(fp8),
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
            assert list(got[token, : chosen.sum()]) == list(slots[chosen])
            # The portable kernel rounds grouped keys to the queries' type, and Hopper sums fp8 products in 14 bits.
            rounds = cache.scales is not None and place.on_gpu and not (is_tuned() and width == 128 and heads <= 128)
            slack = (0.01 if rounds else 2e-3 if fp8 else 1e-5) * np.abs(scores).max(initial=0)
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


@pytest.mark.parametrize("heads", [7, 32, 33, 64, 100, 128, 130])
@pytest.mark.parametrize(
    "settings", [{"format": "fp8_index"}, {"format": "fp8", "scale": 0.02, "page_size": 5}], ids=str
)
def test_selection_on_fp8_keys(place, rng, heads, settings):
    check_selection(place, rng, [3000, 0, 200, 700], [1, 2, 27, 4], 100, heads, padding=1, **settings)


@pytest.mark.parametrize(
    ("format", "page_size"), [("fp8_index", 16), ("fp8_index", 192), ("bfloat16", 24), ("bfloat16", 128)]
)
def test_selection_on_pages_that_hold_whole_tiles_or_not(place, rng, format, page_size):
    check_selection(place, rng, [9000, 1, 200], [2, 1, 27], 100, 32, format=format, page_size=page_size)


@pytest.mark.parametrize("given_as", ["bfloat16", "float16", "fp8"])
@pytest.mark.parametrize(("heads", "tree"), [(32, False), (64, True)])
def test_fp8_queries_cost_only_their_rounding(place, rng, given_as, heads, tree):
    dtype = "bfloat16" if given_as == "fp8" else given_as
    check_selection(place, rng, [2500, 90], [2, 21], 64, heads, 128, dtype, tree, given_as, format="fp8_index")


def test_many_sequences_and_many_tokens(gpu, rng):
    check_selection(gpu, rng, rng.integers(300, size=600), 1, 32, 32, format="fp8_index")
    check_selection(gpu, rng, [4300, 100], [4200, 9], 8, 2, format="fp8_index")


def test_a_key_that_holds_nan_scores_0(place):
    cache, keys = place.cache(1, latent_dim=128, format="fp8_index"), np.ones((4, 128), np.float32)
    keys[2, 5] = np.nan
    cache.write(place.put(keys), None, range(4))
    q, weights = place.put(np.ones((1, 32, 128)), "bfloat16"), place.put(-np.ones((1, 32), np.float32))
    assert_close(select_slots(q, weights, cache, [[0]], [4], 2), [[0, 2]])


@pytest.mark.parametrize("fp8_queries", [False, True])
def test_a_selection_does_not_depend_on_the_batch(gpu, rng, fp8_queries):
    batch = Batch(gpu, rng, [40000, 3000], [30, 1], 64, latent_dim=128, rope_dim=0, format="fp8_index")
    (q, _, cache, table, lens), weights = batch.arguments(), gpu.put(rng.standard_normal((31, 64), np.float32))
    whole = select_slots(q, weights, cache, table, lens, 512, cu_q_lens=batch.totals, fp8_queries=fp8_queries)
    for token, sequence, length in ((0, 0, 39971), (7, 0, 39978), (29, 0, 40000), (30, 1, 3000)):
        own = q[token : token + 1], weights[token : token + 1], cache, table[sequence : sequence + 1], [length]
        assert_close(select_slots(*own, 512, fp8_queries=fp8_queries)[0], whole[token])


def test_bad_input():
    cache, q = cupymla.PagedCache(1, 8, device="cpu"), np.zeros((2, 4, 512), "bfloat16")
    keys, scores = cupymla.PagedCache(1, 8, rope_dim=0, device="cpu"), np.zeros((2, 4), np.float32)
    for message, call in {
        "k: expected at least 0": lambda: select_top_k(scores, -1),
        "lens: expected values from 0 to 4": lambda: select_top_k(scores, 1, lens=[1, 5]),
        "lens: expected shape": lambda: select_top_k(scores, 1, lens=[1]),
        "cache: expected keys with no rope": lambda: select_slots(q, scores, cache, [[0]], [2], 1),
        "weights: expected shape": lambda: select_slots(q, scores[:1], keys, [[0]], [2], 1),
        "seq_lens": lambda: select_slots(q, scores, keys, [[0]], [9], 1),
        "fp8_queries: expected False": lambda: select_slots(q, scores, keys, [[0]], [2], 1, fp8_queries=True),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="q: expected float32, float16 or bfloat16, got float8_e4m3fn"):
        select_slots(q.astype(E4M3), scores, keys, [[0]], [2], 1)
