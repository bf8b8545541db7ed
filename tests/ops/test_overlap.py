"""An output may not overlap what a call reads, unless the docs allow it."""

import itertools

import numpy as np
import pytest

from cupymla import PagedCache, attention, decode, merge_states, prefill, sparse_decode
from cupymla.runtime import view
from tests.support import BF16, Batch, assert_close, get


def test_overlap_is_found_exactly(rng):
    memory = np.arange(600, dtype=np.int16).reshape(6, 10, 10)

    def part():
        return memory[tuple(slice(rng.integers(6), None, rng.choice([1, 2, 3, -1, -2])) for _ in range(3))]

    found = [
        (view(a, "").overlaps(view(b, "")), bool({*a.flat} & {*b.flat}))
        for a, b in itertools.combinations([part() for _ in range(30)], 2)
    ]
    assert set(found) == {(True, True), (False, False)}


@pytest.mark.parametrize("repeats", [0, 3])
def test_decode(place, rng, repeats):
    memory = place.put(rng.standard_normal((4, 16, 576)), BF16)
    rows = place.put(rng.standard_normal((4, 16, 576)), BF16)
    cache, metadata = PagedCache.from_rows(rows), (place.put([[0], [1]]), place.put([16, 9]))

    def call(q, out):
        return decode(q[..., :512], q[..., 512:], cache, *metadata, scale=0.1, out=out)[0]

    want = get(call(memory[:2], None))
    for _ in range(repeats):  # of the same layouts as the calls below
        assert_close(call(memory[:2], memory[2:, :, :512]), want)
    before = get(memory).copy(), get(rows).copy()
    for out, other in [
        (memory[1:3, :, :512], "q_latent"),
        (memory[:2, :, 64:], "q_latent"),
        (rows[2:, :, :512], "cache"),
    ]:
        with pytest.raises(ValueError, match=f"out: expected .*memory of its own, got memory that overlaps {other}"):
            call(memory[:2], out)
    assert_close(memory, before[0])
    assert_close(rows, before[1])
    assert_close(call(memory[:2], memory[:2, :, :512]), want)


def test_the_other_operations(place, rng):
    batch, zeros = Batch(place, rng, [70], 2, heads=2), lambda *shape, dtype=BF16: place.put(np.zeros(shape, dtype))
    q, q_rope, cache, table, lens = batch.arguments()
    wide, k, lse, in_cache = zeros(3, 2, 128), zeros(2, 2, 128), zeros(3, 2, dtype="f"), cache.latent[:2, :2]
    weights, x, rows = (zeros(2, 128, 512), zeros(2, 512, 128)), wide[:2], zeros(2, 576)
    for other, call in [
        ("cache", lambda: sparse_decode(q, q_rope, cache, [[0], [1]], scale=1, out=in_cache)),
        ("q_latent", lambda: sparse_decode(q, q_rope, cache, [[0], [1]], scale=1, out=q[::-1])),
        ("q", lambda: attention(x, k, k, [0, 2], [0, 2], scale=1, out=x)),
        ("v", lambda: attention(k, k, x, [0, 2], [0, 2], scale=1, out=wide[1:])),
        ("q_nope", lambda: prefill(x, q_rope, *weights, cache, table, lens, [0, 2], scale=1, out=x)),
        ("cache", lambda: prefill(x, q_rope, *weights, cache, table, lens, [0, 2], scale=1, out=in_cache[..., :128])),
        ("out_b", lambda: merge_states(k, lse[:2], x, lse[:2], out=wide[1:])),
        ("lse_a", lambda: merge_states(k, lse[:2], x, lse[:2], lse_out=lse[1:])),
        ("cache", lambda: cache.gather(table, [0, 2], [0], out=(cache.latent[0, :2], rows[:, 512:]))),
        (r"out\[1\]", lambda: cache.gather(table, [0, 2], [0], out=(rows[:, :512], rows[:, 500:564]))),
    ]:
        with pytest.raises(ValueError, match=f"got memory that overlaps {other}$"):
            call()


def test_an_output_that_overlaps_itself():
    q, out = np.zeros((3, 2, 16), "f"), np.lib.stride_tricks.as_strided(np.zeros(99, "f"), (3, 2, 16), (64, 32, 4))
    with pytest.raises(ValueError, match="out: expected distinct elements, got an array that overlaps itself"):
        attention(q, q, q, [0, 3], [0, 3], scale=1, out=out)
