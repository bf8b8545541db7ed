import itertools

import numpy as np
import pytest

from cupymla import plan_chunks, plan_tiles
from cupymla.specs import chunks
from tests.support import get


def lists(plan):
    assert all(each.dtype == np.int32 for each in plan)
    return [get(each).tolist() for each in plan]


def test_the_documented_tile_plan(place):
    plan = plan_tiles(place.put([8, 4, 2]), [2, 3, 1], 16, 4)
    assert lists(plan) == [[0, 10, 17, 20], [0, 0, 1, 2] + [-1] * 8, [0, 1, 0, 0] + [-1] * 8, [4], [20]]
    assert type(plan.batch_ids) is type(place.put([0]))


@pytest.mark.parametrize("batch", [0, 1, 33, 512, 513, 5000])
def test_tiles_against_a_loop(place, rng, batch):
    cached, new = rng.integers(0, 101, batch), rng.integers(0, 3, batch)
    counted = [int(length) if count else 0 for length, count in zip(cached, new, strict=True)]
    tiles = [(b, tile) for b, length in enumerate(counted) for tile, _ in enumerate(range(0, length, 7))]
    totals, batch_ids, tile_ids, count, tokens = lists(plan_tiles(place.put(cached), place.put(new, np.int32), 100, 7))
    assert list(zip(batch_ids, tile_ids, strict=True)) == tiles + [(-1, -1)] * (15 * batch - len(tiles))
    assert totals == [0, *itertools.accumulate(counted + new)] and (count, tokens) == ([len(tiles)], totals[-1:])


def test_wild_device_lengths_fill_no_more_than_the_room(gpu):
    plan = plan_tiles(gpu.put([2**62, -5, 9]), gpu.put([1, 1, -1]), 8, 4)
    assert lists(plan) == [[0, 9, 10, 10], [0, 0, -1, -1, -1, -1], [0, 1, -1, -1, -1, -1], [2], [10]]


def test_a_chunk_plan(place):
    plan = plan_chunks(place.put([5, 9, 0, 3]), place.put([2, 0, 1, 4]), 4)
    cu_lens, offsets, ops, max_lens = lists(plan)
    assert cu_lens == [[0, 4, 4, 4, 4], [0, 1, 1, 1, 4], [0, 2, 2, 3, 7]]
    assert (offsets[0][0], offsets[1][0], offsets[1][3], offsets[2][0], offsets[2][2:]) == (0, 4, 0, 5, [0, 3])
    assert ops == [[2, 0, 0, 0], [1, 0, 0, 2], [1, 0, 2, 1]] and max_lens == [4, 3, 4]
    assert type(plan.ops) is type(place.put([0]))
    assert lists(plan_chunks([], [], 4)) == [[[0]], [[]], [[]], [0]]


@pytest.mark.parametrize("budget", [1, 2, 7, 64, 10**12])
def test_chunks_cover_every_token_once_and_in_order(rng, budget):
    cached, new = rng.integers(0, 30, 12) * rng.integers(0, 2, 12), rng.integers(0, 4, 12)
    plan, seen = plan_chunks(cached, new, budget), [[] for _ in new]
    cached = cached * (new > 0)
    assert len(plan.ops) == -(-cached.sum() // budget) + 1 and (plan.cu_lens[:-2, -1] == budget).all()
    for totals, offsets, ops, longest in zip(*plan, strict=True):
        assert longest == np.diff(totals).max()
        for tokens, count, offset, op in zip(seen, np.diff(totals), offsets, ops, strict=True):
            assert op == (0 if not count else 1 if tokens else 2)
            tokens += range(offset, offset + count)
    assert seen == [list(range(length)) for length in cached + new]


def test_forms_are_the_cheapest_of_all_choices(rng):
    def total(forms, costs, change):
        return costs[np.array(forms, int), range(len(forms))].sum() + change * np.count_nonzero(np.diff(forms))

    for change in rng.uniform(0, 1, 30):
        costs = rng.uniform(0, 1, (2, 7))
        best = min(total(forms, costs, change) for forms in itertools.product([0, 1], repeat=7))
        assert total(chunks._cheapest_forms(costs, change), costs, change) == pytest.approx(best)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: plan_chunks([1], [1], 0), ValueError, "budget: expected at least 1, got 0"),
        (lambda: plan_chunks([1], [1], 2.5), TypeError, "budget: expected an integer"),
        (lambda: plan_chunks([1, 2], [1], 4), ValueError, "new_lens: expected shape"),
        (lambda: plan_chunks([-1], [1], 4), ValueError, "cached_lens: .*got -1"),
        (lambda: plan_tiles([1], [-1], 4, 4), ValueError, "new_lens: .*got -1"),
        (lambda: plan_tiles([5], [1], 4, 4), ValueError, r"cached_lens: .*0 to 4 \(max_cached_len\), got 5"),
        (lambda: plan_tiles([1], [1], 4, 0), ValueError, "tile_size: expected at least 1"),
        (lambda: plan_tiles([2**30] * 2, [1] * 2, 2**30, 2**20), ValueError, "a total that fits int32"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
