"""What a cached launch replays, beside what the same call launches on the full path. No GPU is needed."""

import gc
import itertools
import weakref
from unittest import mock

import numpy as np
import pytest

import cupymla
from cupymla.runtime import ExecContext, LaunchCache, cached_launch, view
from tests.cuda import launches
from tests.cuda.recording_gpu import Pointer, RecordingGpu
from tests.support import every_prefix_shared, random_layer

pytest.importorskip("cupy")


@pytest.fixture(params=[90, 80])
def gpu(request, monkeypatch):
    monkeypatch.setattr("cupymla.options.portable", False)
    monkeypatch.setattr("cupymla.options.debug", False)
    with RecordingGpu(request.param).installed() as gpu:
        yield gpu


def launched(gpu, call):
    gpu.launches = []
    return call(), gpu.launches


def replayed(gpu, call):
    with mock.patch.object(ExecContext, "__init__", None):
        return launched(gpu, call)


def leaves(values):
    return [leaf for each in values for leaf in (leaves(each) if isinstance(each, tuple) else [each])]


def assert_replays(gpu, new_call):
    """`new_call` makes arrays, and returns a function that makes the call on them."""
    new_call()()
    call, existing = new_call(), {start for start, *_ in gpu.blocks}
    got, quick = replayed(gpu, call)
    with mock.patch.object(cached_launch, "layout_key", lambda *_: (None, [])):
        want, full = launched(gpu, call)
    assert [each[:3] for each in quick] == [each[:3] for each in full] and full

    pairs = [
        pair
        for one, other in zip(quick, full, strict=True)
        for pair in zip(*(leaves(each.values.values()) for each in (one, other)), strict=True)
    ]
    for one, other in zip(got or (), want or (), strict=True):
        assert (one is None) == (other is None)
        if other is not None:
            assert (type(one), one.shape, one.dtype) == (type(other), other.shape, other.dtype)
            pairs.append((Pointer(one.data.ptr), Pointer(other.data.ptr)))
    moved = {}
    for one, other in pairs:
        if not (isinstance(other, Pointer) and other) or (block := gpu.block_of(other))[0] in existing:
            assert one == other
        else:  # what the call allocates may lie elsewhere, but as a whole
            assert moved.setdefault(block, one - other) == one - other
    spans = sorted((start + shift, start + shift + size) for (start, size), shift in moved.items())
    assert all(first % 512 == 0 and end <= sum(gpu.block_of(first)) for first, end in spans)
    assert all(end <= first for (_, end), (first, _) in itertools.pairwise(spans))


@pytest.mark.parametrize("out", ["new", "given", "in place"])
@pytest.mark.parametrize("prefix", [0, 128])
def test_decode(gpu, out, prefix):
    cache = launches.new_cache(gpu)

    def new_call():
        q = gpu.array("q", 6, 5, 576)
        given = {"new": None, "given": gpu.array("out", 6, 5, 512), "in place": q[..., :512]}[out]
        arguments = (
            q[..., :512],
            q[..., 512:],
            cache,
            gpu.array("table", 3, 7, dtype="int16"),
            launches.metadata(gpu)[1],
        )
        keywords = launches.ragged(gpu, 6) | {"scale": 0.5, "shared_prefix": prefix, "out": given}
        return lambda: cupymla.decode(*arguments, **keywords)

    with every_prefix_shared():
        assert_replays(gpu, new_call)


def test_write_and_the_sparse_operations(gpu):
    cache, keys = launches.new_cache(gpu), launches.new_cache(gpu, latent_dim=128, rope_dim=0)

    def bound(function, *arguments, **keywords):
        return lambda: (result,) if hasattr(result := function(*arguments, **keywords), "shape") else result

    def slots(*shape):
        return gpu.array("slots", *shape, dtype="int32")

    assert_replays(gpu, lambda: bound(cache.write, gpu.array("latent", 512, 9).T, gpu.array("rope", 9, 64), slots(9)))
    assert_replays(gpu, lambda: bound(cupymla.sparse_decode, *launches.queries(gpu, 6, 5), cache, slots(6, 9), scale=1))
    index = lambda: (gpu.array("q", 6, 32, 128), gpu.array("weights", 6, 32, dtype="float32"))  # noqa: E731
    assert_replays(gpu, lambda: bound(cupymla.select_slots, *index(), keys, *launches.metadata(gpu), 24))


@pytest.mark.parametrize("settings", [{}, {"top_k": 24}, {"int8": "all", "attention_bias": True}], ids=str)
def test_a_layer(gpu, tmp_path, settings):
    layer = random_layer(tmp_path, gpu.device, **settings)
    manager = cupymla.BlockManager(cache := layer.new_cache(50))

    def new_call():
        x, step = gpu.array("x", 7, 320), manager.advance({0: 4, 1: 3})
        return lambda: layer(x, cache, step, return_selection=True)

    assert_replays(gpu, new_call)
    gpu.stream = 7
    assert replayed(gpu, new_call())[1]


def test_forty_shapes_in_turn_are_all_replayed_and_memory_is_bounded(gpu, tmp_path):
    layer = random_layer(tmp_path, gpu.device)
    manager = cupymla.BlockManager(cache := layer.new_cache(50, 128))
    manager.advance(dict.fromkeys(range(40), 1))
    for run in (launched, replayed):
        for batch in range(1, 41):
            x, step = gpu.array("x", batch, 320), manager.advance(dict.fromkeys(range(batch), 1))
            assert run(gpu, lambda: layer(x, cache, step))[1]  # noqa: B023
    for count in range(1, 300):
        cache.write(gpu.array("latent", count, 512), gpu.array("rope", count, 64), gpu.array("s", count, dtype="i"))
    assert len(cache._pool.launches._calls) == cached_launch.CAPACITY


def test_a_cached_launch_keeps_no_array_and_no_layer_alive(gpu, tmp_path):
    layer = random_layer(tmp_path, gpu.device, top_k=24)
    cache, x = layer.new_cache(50), gpu.array("x", 7, 320)
    out = layer(x, cache, cupymla.BlockManager(cache).advance({0: 7}))
    watched = [
        weakref.ref(each)
        for each in (x, out, layer._attention._w_uv.owner, layer._attention._prolog.weights.uq.matrix.owner)
    ]
    del layer, x, out
    gc.collect()
    assert len(cache._pool.launches._calls) == 1 and [each() for each in watched] == [None] * 4


@pytest.mark.parametrize(
    "work",
    [
        lambda ctx, array: ctx.upload([np.arange(3)]),
        lambda ctx, array: ctx.zeros((3,), "int32"),
        lambda ctx, array: ctx.download(array, "array"),
        lambda ctx, array: ctx.synchronize(),
        lambda ctx, array: ctx.stream,
    ],
    ids=["upload", "zeros", "download", "synchronize", "any other use of the stream"],
)
def test_work_that_cannot_be_recorded_is_done_every_time(gpu, work):
    calls, array, runs = LaunchCache(), gpu.array("array", 3, dtype="int32"), []

    def function(work, source):
        with ExecContext({"array": view(source, "array")}) as ctx:
            runs.append(work(ctx, view(source, "array")))
        return ()

    for each, times in ((work, 3), (lambda *_: None, 4)):
        for _ in range(3):
            calls.call(lambda source: function(each, source), [array], each, ())  # noqa: B023
        assert len(runs) == times


def test_a_replay_refuses_an_out_that_overlaps(gpu):
    cache, memory, metadata = launches.new_cache(gpu), gpu.array("memory", 12, 64, 576), launches.metadata(gpu)

    def call(q, out):
        return cupymla.decode(q[..., :512], q[..., 512:], cache, *metadata, scale=1, out=out)

    for out in (memory[6:, :, :512], memory[:6, :, :512]):
        call(memory[:6], out)
        assert replayed(gpu, lambda: call(memory[:6], out))[0][0] is out  # noqa: B023
        for bad, other in ((memory[3:9, :, :512], "q_latent"), (cache.latent[:6], "cache")):
            with pytest.raises(ValueError, match=f"got memory that overlaps {other}"):
                call(memory[:6], bad)
