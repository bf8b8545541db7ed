"""decode's shared prefixes, batch invariance and fp8 queries."""

import numpy as np
import pytest

from cupymla import decode
from cupymla.cuda import decode as launcher
from tests.support import E4M3, Batch, assert_close, get, rms


def forked(place, rng, prefix, tails, queries, heads=16, **settings):
    """A batch whose sequences all start with the first one's `prefix` tokens, as far as those fill pages."""
    batch = Batch(place, rng, [prefix + tail for tail in tails], queries, heads, **settings)
    pages = prefix // batch.cache.page_size
    batch.table[:, :pages] = batch.table[0, :pages]
    for rows in batch.rows:
        rows[: pages * batch.cache.page_size] = batch.rows[0][: pages * batch.cache.page_size]
    return batch


@pytest.fixture
def always_shared(monkeypatch):
    monkeypatch.setattr(launcher, "LEAST_SAVING", 1)


@pytest.mark.parametrize("settings", [{}, {"dtype": "float32"}, {"format": "fp8_grouped"}, {"page_size": 5}], ids=str)
def test_a_shared_prefix_changes_no_result(place, rng, always_shared, settings):
    batch = forked(place, rng, 1300, [1, 70, 3, 900, 5], [1, 2, 0, 1, 5], padding=2, **settings)
    batch.assert_right(batch.decode(shared_prefix=1300))
    batch.assert_right(batch.decode(shared_prefix=70, causal=False), causal=False)
    masks = rng.integers(0, 2**64, len(batch.q), np.uint64)
    batch.assert_right(batch.decode(shared_prefix=1280, tree_mask=masks), tree_mask=masks)


def test_a_shared_prefix_in_place_with_host_metadata(place, rng):
    batch = forked(place, rng, 2048, rng.integers(1, 100, 20), 1)
    q, rope, cache, *_ = batch.arguments()
    result = decode(q, rope, cache, batch.table, batch.lengths, scale=batch.scale, shared_prefix=2048, out=q)
    batch.assert_right(result)


def test_a_shared_prefix_is_read_through_the_first_sequence_alone(gpu, rng, always_shared):
    batch = forked(gpu, rng, 640, [1, 70, 3], 1)
    batch.table[1:, :10] = -1
    batch.assert_right(batch.decode(shared_prefix=640))


def test_a_prefix_that_is_not_shared_is_refused(place, rng):
    batch = forked(place, rng, 128, [70, 80], 2)
    q, rope, cache, *_ = batch.arguments()
    for keywords, error, message in (
        ({"shared_prefix": 192}, ValueError, "at most 128, where sequences 0 and 1 part"),
        ({"shared_prefix": 197}, ValueError, "at most 196, the fewest tokens before new ones"),
        ({"shared_prefix": 10**6}, ValueError, "at most 320, what a row of block_table holds"),
        ({"shared_prefix": -1}, ValueError, "at least 0"),
        ({"shared_prefix": 1.5}, TypeError, "an integer"),
        ({"shared_prefix": 64, "batch_invariant": True}, ValueError, "0 if batch_invariant"),
    ):
        with pytest.raises(error, match=f"shared_prefix: expected {message}"):
            decode(q, rope, cache, batch.table, batch.lengths, scale=1, **keywords)


@pytest.mark.parametrize(
    ("heads", "settings"),
    [(16, {}), (40, {}), (128, {}), (16, {"dtype": "float32"}), (40, {"format": "fp8"}), (5, {"page_size": 1})],
    ids=str,
)
def test_batch_invariant_results_do_not_depend_on_the_batch(place, rng, heads, settings):
    lengths, queries = [5000, 0, 70, 513, 2049, *rng.integers(1, 700, 9)], [1, 1, 3, 1, 2, *rng.integers(0, 5, 9)]
    batch = Batch(place, rng, lengths, queries, heads, padding=1, **settings)
    whole = batch.decode(batch_invariant=True)
    batch.assert_right(whole)
    for rows in ([0], [4], [4, 3, 2, 1, 0], [0] * 40 + [2] * 150 if place.on_gpu else [0, 0]):
        tokens = np.concatenate([np.arange(*batch.totals[row : row + 2]) for row in rows])
        own_lengths, totals = np.take(lengths, rows), np.cumsum([0, *np.take(queries, rows)])
        table = batch.table[rows, : -(-own_lengths.max() // batch.cache.page_size)]
        q = batch.halves(place.put(batch.q[tokens]))
        part = decode(*q, batch.cache, table, own_lengths, scale=batch.scale, cu_q_lens=totals, batch_invariant=True)
        for got, want in zip(part, whole, strict=True):
            assert_close(got, get(want)[tokens])


def test_a_batch_invariant_sequence_of_the_most_pieces(gpu, rng):
    batch = Batch(gpu, rng, [140001, 131072, 1024, 1025], heads=16)
    batch.assert_right(batch.decode(batch_invariant=True))


@pytest.mark.parametrize(
    "settings", [{"scale": 0.3}, {"dtype": "float16", "latent_dim": 256, "rope_dim": 32, "page_size": 5}], ids=str
)
def test_fp8_queries_cost_only_their_rounding(place, rng, settings):
    batch = Batch(place, rng, [2000, 70, 0, 513], [1, 3, 1, 2], 64, padding=1, format="fp8", **settings)
    want, _ = batch.expected()
    assert rms(get(batch.decode(fp8_queries=True)[0]).astype(np.float64) - want) < 0.08 * rms(want)

    batch.q = np.clip(batch.q.astype(np.float32), -3.5, 3.5).astype(E4M3).astype(batch.dtype)
    batch.q[..., 0] = 3.5  # so that the rounding changes nothing
    (out, lse), (want, want_lse) = batch.decode(fp8_queries=True, scale=-0.1), batch.expected(scale=-0.1)
    assert rms(get(out).astype(np.float64) - want) < 0.01 * rms(want)
    assert_close(lse, want_lse, 0.05)


def test_fp8_queries_need_an_fp8_cache(place, rng):
    with pytest.raises(ValueError, match="fp8_queries: expected False, since the cache's format is bfloat16"):
        Batch(place, rng, [3]).decode(fp8_queries=True)
