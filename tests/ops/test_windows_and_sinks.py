"""`window` and `sinks` of dense decode and prefill, against the formula."""

from unittest import mock

import numpy as np
import pytest

import cupymla
from tests.support import FLOATS, TOLERANCE, Batch, assert_close, attend, get, visibility


def expected(batch, window=None, sinks=None, causal=True, tree_mask=None, q=None):
    q = batch.q if q is None else q
    out, lse = np.zeros((*q.shape[:2], batch.latent_dim)), np.full(q.shape[:2], -np.inf)
    for rows, first, end in zip(batch.rows, batch.totals, batch.totals[1:], strict=False):
        visible = visibility(end - first, len(rows), causal, None if tree_mask is None else tree_mask[first:end])
        for row in visible if window else ():
            row[np.flatnonzero(row)[:-window]] = False
        out[first:end], lse[first:end] = attend(q[first:end], rows, batch.latent_dim, batch.scale, visible)
    if sinks is None:
        return out, lse
    total = np.logaddexp(lse, sinks)
    return out * np.exp(lse - np.where(np.isinf(lse), 0, total))[..., None], total


def check(batch, sinks=None, **keywords):
    out, lse = batch.decode(sinks=None if sinks is None else batch.place.put(sinks), **keywords)
    want, want_lse = expected(batch, sinks=sinks, **keywords)
    assert_close(out, want, TOLERANCE[batch.dtype])
    assert_close(lse, want_lse, 2e-4 if batch.cache.format == batch.dtype else TOLERANCE[batch.dtype], 1e-6)


def some_sinks(rng, heads):
    """As heavy as all the keys, and one that is not there and one that takes all."""
    return np.float32([-np.inf, 200, *rng.normal(7, 2, heads - 2)])


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [1, 7, 128, 513, 2**40])
def test_a_window(place, rng, window, causal):
    batch = Batch(place, rng, [2500, 513, 512, 3, 0, 40, 2], [3, 1, 2, 3, 1, 0, 5], heads=5, padding=2)
    check(batch, window=window, causal=causal)


@pytest.mark.parametrize("format", ["float32", "float16", "fp8", "fp8_grouped"])
def test_a_window_and_sinks_in_any_format(place, rng, format):
    batch = Batch(place, rng, [300, 70], 2, 5, format if format in FLOATS else "bfloat16", 24, format=format)
    check(batch, some_sinks(rng, 5), window=100)


@pytest.mark.parametrize("window", [1, 3, 20, 70])
def test_a_window_holds_the_latest_keys_that_a_tree_shows(place, rng, window):
    batch = Batch(place, rng, [200, 66, 9, 4], [64, 64, 6, 7], heads=2)
    check(batch, window=window, tree_mask=rng.integers(0, 2**64, 141, np.uint64))


def test_rows_before_the_window_may_hold_anything(place, rng):
    batch = Batch(place, rng, [200], 3, heads=2)
    slots = (batch.table[0, :4, None] * 64 + np.arange(64)).ravel()[: 200 - 2 - 50]
    batch.cache.write(*batch.halves(place.put(np.full((len(slots), 576), np.nan, np.float32))), slots)
    check(batch, window=50)


def test_slots_are_listed_a_piece_at_a_time(place, rng):
    with mock.patch("cupymla.cuda.window.SLOTS", 100):
        check(Batch(place, rng, [90, 50], [7, 4], heads=2), window=30)


def test_a_window_is_batch_invariant(place, rng):
    batch = Batch(place, rng, [1500, 4000, 9])
    q, rope, cache, table, lengths = batch.arguments()
    options = {"scale": batch.scale, "window": 2000, "batch_invariant": True}
    alone = cupymla.decode(q[:1], rope[:1], cache, table[:1, :24], lengths[:1], **options)
    for got, want in zip(alone, batch.decode(**options), strict=True):
        assert_close(got, get(want)[:1])


@pytest.mark.parametrize("dtype", FLOATS)
def test_sinks(place, rng, dtype):
    batch, sinks = Batch(place, rng, [700, 1, 0], [2, 1, 1], 6, dtype, padding=1), some_sinks(rng, 6)
    assert np.abs(expected(batch, sinks=sinks)[0] - expected(batch)[0])[:, 2:].max() > 0.5
    check(batch, sinks)


@pytest.mark.parametrize("window", [None, 512])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_latent_of_1024(place, rng, dtype, window):
    check(Batch(place, rng, [1300, 20], [1, 3], 11, dtype, latent_dim=1024), window=window)


@pytest.mark.parametrize(("window", "form"), [(None, "expanded"), (None, "absorbed"), (40, None), (4000, "absorbed")])
def test_prefill(place, rng, window, form):
    batch, sinks = Batch(place, rng, [300, 90, 5], [130, 90, 1], 4, "float32", padding=2), some_sinks(rng, 4)
    w_uk, w_uv = (rng.normal(0, shape[1] ** -0.5, shape).astype("f") for shape in ((4, 128, 512), (4, 512, 128)))
    q_nope, q_rope = batch.q[..., :128], batch.q[..., 512:]
    given = [*map(place.put, (q_nope, q_rope, w_uk, w_uv)), batch.cache, batch.table, batch.lengths, batch.totals]
    out, lse = cupymla.prefill(*given, scale=batch.scale, budget=64, form=form, sinks=place.put(sinks), window=window)
    want, want_lse = expected(batch, window, sinks, q=np.dstack([np.einsum("thn,hnl->thl", q_nope, w_uk), q_rope]))
    assert_close(out, np.einsum("thl,hlv->thv", want, w_uv), TOLERANCE["float32"])
    assert_close(lse, want_lse, 2e-4, 1e-6)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"window": 0}, ValueError, "window: expected at least 1, got 0"),
        ({"window": 2.5}, TypeError, "window: expected an integer"),
        ({"sinks": np.zeros(3, "f")}, ValueError, "sinks: expected shape"),
        ({"sinks": np.zeros(2, "e")}, TypeError, "sinks: expected float32"),
        ({"window": 4, "form": "expanded"}, ValueError, "form: .* beside a window"),
    ],
)
def test_bad_arguments_write_nothing(place, rng, keywords, error, message):
    batch, weights = Batch(place, rng, [9], heads=2, dtype="float32"), place.put(np.zeros((2, 512, 512), "f"))
    q, rope, *step = batch.arguments()
    out = place.put(np.ones((1, 2, 512), "f"))
    keywords = {key: place.put(each) if key == "sinks" else each for key, each in keywords.items()}
    with pytest.raises(error, match=message):
        cupymla.prefill(q, rope, weights, weights, *step, [0, 1], scale=1, out=out, **keywords)
    if "form" not in keywords:
        with pytest.raises(error, match=message):
            batch.decode(out=out, **keywords)
    assert_close(out, 1)


@pytest.mark.parametrize("name", ["torch_ops", "jax_ops"])
def test_the_adapters_pass_both_on(name, rng):
    adapter = pytest.importorskip(f"cupymla.{name}")
    convert = pytest.importorskip("torch").from_numpy if name == "torch_ops" else np.asarray
    rows, q, sinks = (rng.standard_normal(shape, np.float32) for shape in ((2, 4, 32), (1, 3, 16), 3))
    step, options = ([[1, 0]], [7]), {"scale": 0.5, "window": 3}
    want = cupymla.decode(q, q, cupymla.PagedCache.from_rows(rows, latent_dim=16), *step, sinks=sinks, **options)
    with pytest.importorskip("jax").default_device("cpu") if name == "jax_ops" else np.errstate():
        cache, q, sinks = adapter.PagedCache.from_rows(convert(rows), latent_dim=16), convert(q), convert(sinks)
        results = [adapter.decode(q, q, cache, *step, sinks=sinks, **options)]
        if name == "torch_ops":
            same = convert(np.tile(np.eye(16, dtype="f"), (3, 1, 1)))
            results.append(adapter.prefill(q, q, same, same, cache, *step, [0, 1], sinks=sinks, **options))
        for out, lse in results:
            assert_close(out, want[0], 1e-6)
            assert_close(lse, want[1], 1e-6)
