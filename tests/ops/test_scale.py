"""A million tokens and 4,096 sequences: time and memory beside those of an eighth of the work."""

import time
import tracemalloc

import numpy as np
import pytest

from cupymla import BlockManager, PagedCache, attention, decode, prefill
from cupymla.runtime.context import this_thread
from cupymla.runtime.toolkit import cupy
from tests.support import BF16, assert_close

SIZES = {"a million tokens": ((1, 2**17), (1, 2**20)), "4,096 sequences": ((512, 256), (4096, 256))}
POOL = 16
"""Pages, which the tables repeat. Page p holds p + 1."""


def cost(place, call):
    """The least seconds of several calls, and the bytes that one takes."""
    pool, times = cupy.cuda.MemoryPool() if place.on_gpu else None, []
    with cupy.cuda.using_allocator(pool.malloc) if pool else np.errstate():
        for _ in range(6 if pool else 3):
            start = time.perf_counter() if pool else time.process_time()
            call()
            if pool:
                cupy.cuda.get_current_stream().synchronize()
            times.append((time.perf_counter() if pool else time.process_time()) - start)
            if not pool and times[-1] > 2:  # beside which a pause of the garbage collector is nothing
                break
        tracemalloc.start()
        call()
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    if pool:
        size += pool.total_bytes()
        vars(this_thread).pop("workspace", None)
        pool.free_all_blocks()
    return min(times), size


def assert_linear(place, name, make, memory=8):
    """Eight times the work. What grew with its square would take 64 times as long."""
    (quick, small), (slow, large) = (cost(place, make(*size)) for size in SIZES[name])
    print(f"{quick * 1e3:.2f} ms and {small >> 10} KiB, then {slow * 1e3:.2f} ms and {large >> 10} KiB")
    assert slow < 24 * quick + 0.02 and large < 1.1 * memory * small + 2**20


class Long:
    """Zero queries on long sequences. The host gets narrow rows, to be quick."""

    def __init__(self, place, batch, length):
        self.place, (self.latent, self.rope, self.heads) = place, (512, 64, 16) if place.on_gpu else (4, 0, 1)
        self.dtype = BF16 if place.on_gpu else np.float32
        rows = np.broadcast_to(np.arange(1, POOL + 1)[:, None, None], (POOL, 64, self.latent + self.rope))
        self.cache = PagedCache.from_rows(place.put(rows, self.dtype), latent_dim=self.latent)
        self.pages = np.tile(np.arange(length // 64) * POOL // (length // 64), (batch, 1))
        self.table, self.lengths = place.put(self.pages, np.int32), np.full(batch, length)

    def zeros(self, tokens, width):
        return self.place.put(np.zeros((tokens, self.heads, width), self.dtype))

    def assert_means(self, out, lse):
        assert_close(out[..., :2], self.pages.mean() + 1, rtol=2**-7)
        assert_close(lse, np.log(self.lengths[0]), 1e-4)


@pytest.mark.parametrize("name", SIZES)
def test_decode(place, name):
    def make(batch, length):
        long = Long(place, batch, length)
        arguments = long.zeros(batch, long.latent), long.zeros(batch, long.rope), long.cache, long.table
        lengths = place.put(long.lengths)
        long.assert_means(*decode(*arguments, lengths, scale=1.0))
        return lambda: decode(*arguments, lengths, scale=1.0)

    assert_linear(place, name, make, 1 if name == "a million tokens" else 8)


@pytest.mark.parametrize("form", ["expanded", "absorbed"])
@pytest.mark.parametrize("name", SIZES)
def test_prefill(place, name, form):
    def make(batch, length):
        long, width = Long(place, batch, length), 128 if place.on_gpu else 2
        shapes = (long.heads, width, long.latent), (long.heads, long.latent, width)
        weights = [place.put(np.full(shape, 1 / long.latent), long.dtype) for shape in shapes]
        arguments = long.zeros(batch, width), long.zeros(batch, long.rope), *weights, long.cache, long.table
        arguments += long.lengths, np.arange(batch + 1)
        long.assert_means(*prefill(*arguments, scale=1.0, budget=2**15, form=form))
        return lambda: prefill(*arguments, scale=1.0, budget=2**15, form=form)

    assert_linear(place, name, make, 1 if name == "a million tokens" else 8)


@pytest.mark.parametrize("name", SIZES)
def test_gather(place, name):
    def make(batch, length):
        long = Long(place, batch, length)
        arguments = long.table, length * np.arange(batch + 1), np.zeros(batch, np.int64)
        assert_close(long.cache.gather(*arguments)[0][63::64, -1], long.pages.ravel() + 1)
        return lambda: long.cache.gather(*arguments)

    assert_linear(place, name, make)


@pytest.mark.parametrize("name", SIZES)
def test_the_manager(place, name):
    def make(batch, length):
        cache = place.cache(batch * (length // 16 + 2), 16, latent_dim=8, rope_dim=0)

        def serve():
            manager = BlockManager(cache)
            for _ in range(4):
                manager.advance(dict.fromkeys(range(batch), length // 4 - 1))
            for seq_id in range(batch):
                manager.fork(seq_id, ~seq_id)
            for _ in range(3):
                step = manager.advance(dict.fromkeys(range(-batch, batch), 1))
            assert_close(step.seq_lens, length - 1)
            for seq_id in range(-batch, batch):
                manager.free(seq_id)
            assert manager.free_pages == cache.num_pages

        return serve

    assert_linear(place, name, make)


def test_a_step_costs_the_manager_the_same_at_any_length(place):
    def make(_, length):
        manager = BlockManager(place.cache(length + 1000, 1, latent_dim=8, rope_dim=0))
        manager.advance({0: length + 1})
        return lambda: [manager.advance({0: 1}) for _ in range(50)]

    (quick, small), (slow, large) = (cost(place, make(1, length)) for length in (2**10, 2**20))
    assert slow < 3 * quick + 0.01 and large < small + 2**16


def test_the_table_of_many_short_sequences_is_not_as_wide_as_an_earlier_long_one():
    manager = BlockManager(PagedCache(2**15, 64, latent_dim=1, rope_dim=0, device="cpu"))
    manager.advance({"long": 2**20})
    tracemalloc.start()
    manager.advance(dict.fromkeys(range(4096), 1))
    size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size < 2**23


def test_past_the_limits_comes_a_quick_refusal(place):
    xp, cache, start = cupy if place.on_gpu else np, place.cache(1), time.process_time()

    def many(*shape):
        return xp.broadcast_to(xp.zeros(shape[-1], BF16), shape)

    refusals = {
        "num_pages: expected at most 1073741824": lambda: place.cache(2**30 + 1),
        r"new_tokens: expected at most 2\*\*30": lambda: BlockManager(cache).advance({0: 2**40}),
        "max_length: expected at most 1073741824": lambda: BlockManager(cache).fixed_step(1, 1, 2**40),
        "seq_lens: expected values from 0": lambda: decode(
            many(1, 1, 512), many(1, 1, 64), cache, [[0]], [2**31], scale=1
        ),
    }
    if place.on_gpu:
        keys = many(2**30 + 1, 1, 64)
        refusals[r"k: expected at most 2\*\*30"] = lambda: attention(keys[:1], keys, keys, [0, 1], [0, 1], scale=1)
    for message, call in refusals.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert time.process_time() - start < 5


@pytest.mark.parametrize("fixed", [False, True])
def test_a_step_costs_little_more_when_its_rows_shift(place, fixed):
    """As they do when the first of 256 sequences of 128K tokens leaves."""
    manager = BlockManager(place.cache(270 * 2053, 64, latent_dim=1, rope_dim=0, format="fp8"))
    into = manager.fixed_step(270, 270, 2**17 + 320) if fixed else None
    manager.advance(dict.fromkeys(range(270), 2**17))

    def seconds(first):
        counts, start = dict.fromkeys(range(first, 270), 1), time.perf_counter()
        step = manager.advance(counts, into=into)
        return time.perf_counter() - start, step

    steady = shifting = np.inf
    for _ in range(10):  # the least of many, since other processes take their share of memory's bandwidth
        steady = min(steady, *(seconds(0)[0] for _ in range(10)))
        shifting = min(shifting, *(seconds(first)[0] for first in range(1, 14)))
    print(f"{steady * 1e6:.0f} us in a steady order, {shifting * 1e6:.0f} us when the rows shift")
    assert shifting < 3 * steady
    step = seconds(14)[1]
    assert_close(step.block_table[:256, :2049], step.host.block_table[:256, :2049])
    assert_close(step.host.block_table[:256, 0], np.arange(14, 270) * 2048)


def test_a_sequence_forgets_the_tables_that_it_has_left():
    manager = BlockManager(PagedCache(400, 1, latent_dim=1, rope_dim=0, device="cpu"))
    kept = manager.fixed_step(1, 1, 400)
    for size in range(1, 100):
        manager.advance({"a": 1}, into=manager.fixed_step(1, 1, 400))
        manager.advance({"a": 1} | dict.fromkeys(range(size), 0))
    for seq_id in "ab":
        manager.advance({seq_id: 1}, into=kept)
    assert len(manager._sequences["a"].shown) == 1
