"""Repeated calls replay their launches. They must give what the same calls give on the full path."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cupymla
from cupymla import BlockManager, MLALayer
from cupymla.runtime.context import this_thread
from cupymla.runtime.toolkit import cupy
from tests.prologs import Model
from tests.support import Batch, assert_close, get


class Twins:
    """Layers that replay, beside the same ones that never see a call twice."""

    def __init__(self, saved, name, indices=(1,), **settings):
        self.sides, self.long_calls = [], 0
        for _ in range(2):
            layers = [MLALayer.from_pretrained(saved(name), index, device="cuda", **settings) for index in indices]
            caches = [layer.new_cache(128, 32) for layer in layers]
            self.sides.append((layers, caches, BlockManager(*caches)))
        for layer in self.sides[0][0]:
            layer._attention._run = self.counted(layer._attention._run)
        self.dtype, self.rng = layers[0].dtype, np.random.default_rng(0)

    def counted(self, run):
        def call(*arguments):
            self.long_calls += 1
            return run(*arguments)

        return call

    def step(self, counts, lay_out=lambda x: x, **tree):
        values = self.rng.standard_normal((sum(counts.values()), 160))
        x, outputs = lay_out(cupy.asarray(values.astype(self.dtype))), []
        for cache in self.sides[1][1]:
            cache._pool.launches._calls.clear()
        for layers, caches, manager in self.sides:
            step, selection = manager.advance(counts, **tree), None
            for layer, cache in zip(layers, caches, strict=True):
                given = selection if layer.needs_selection else None
                out, selection = layer(x, cache, step, selection=given, return_selection=True)
                assert type(out) is type(x)
                outputs.append(out)
        half = len(outputs) // 2
        for got, want in zip(outputs[:half], outputs[half:], strict=True):
            assert_close(got, want, 1e-5 if self.dtype == "float32" else 0)  # a selection's order is free
        return outputs[0]


def poison():
    """Nothing may outlast a call in the workspace, or in the memory that its temporaries will get."""
    cupy.cuda.runtime.deviceSynchronize()
    *_, size, address, _ = this_thread.workspace
    cupy.cuda.runtime.memset(address, 0xFF, size)
    for block in [cupy.cuda.alloc(2**power) for power in range(9, 24)]:
        cupy.cuda.runtime.memset(block.ptr, 0xFF, block.mem.size)
    cupy.cuda.runtime.deviceSynchronize()


@pytest.mark.parametrize(
    ("name", "indices", "settings"),
    [("V3, biases, half-split", (0, 1), {"dtype": "bfloat16", "int8": "all"}), ("GLM-5", (1, 2), {})],
)
def test_steps_of_one_layout(gpu, saved, name, indices, settings):
    twins = Twins(saved, name, indices, **settings)
    twins.step({"a": 90, "b": 3, "c": 20})
    twins.step({"a": 1, "b": 2, "c": 1})
    kept = []
    for turn in range(12):  # the table grows wider once
        poison()
        out = twins.step({"a": 1, "c": 2, "b": 1} if turn % 2 else {"b": 3, "c": 0, "a": 1})
        kept.append((out, get(out)))
    assert twins.long_calls == 2 * 3
    for out, copy in kept:
        assert_close(out, copy)

    for parents in ([[-1, 0, 0]], [[-1, 0, 1]], [[-1, -1, 0]], [[-1, 0, 0]]):
        twins.step({"c": 3}, parents=parents)
    assert twins.long_calls == 2 * 4
    for counts in [{"d": 40, "e": 40, "a": 0}, {"f": 40, "g": 40, "a": 0}, {"h": 20, "i": 60, "a": 0}]:
        twins.step(counts)
    assert twins.long_calls == 2 * 5
    twins.step({"j": 70, "k": 10, "a": 0})  # the same layouts, but with a prompt
    assert twins.long_calls == 2 * 6
    for _ in range(3):
        twins.step({"a": 0})


def test_other_layouts_libraries_streams_and_threads(gpu, saved):
    torch, twins = pytest.importorskip("torch"), Twins(saved, "DeepSeek-V3")
    twins.step({0: 70, 1: 5})

    def four_steps(long_calls, lay_out=lambda x: x):
        twins.long_calls = 0
        for _ in range(4):
            twins.step({0: 1, 1: 1}, lay_out)
            for *_, manager in twins.sides:
                manager.truncate(0, 70)
        assert twins.long_calls == long_calls

    four_steps(1)
    four_steps(1, lambda x: cupy.hstack([x[:, :1], x])[:, 1:])
    four_steps(1, cupy.asfortranarray)
    if torch.cuda.is_available():
        four_steps(1, torch.from_dlpack)
    with cupy.cuda.Stream():
        four_steps(0)
    passed = []
    thread = threading.Thread(target=lambda: passed.append(four_steps(0)))
    thread.start(), thread.join()
    assert passed
    for layers, *_ in twins.sides:
        layers[0].scale *= 2
    four_steps(1)
    cupymla.options.debug = True
    four_steps(4)


def test_padded_steps(place, saved, rng):
    layer = MLALayer.from_pretrained(saved("GLM-5"), 1, device=place.device)
    caches = [layer.new_cache(16, 16) for _ in "12"]
    padded, plain = map(BlockManager, caches)
    fixed = padded.fixed_step(batch=4, tokens=70, max_length=128)
    for counts in ({0: 40}, {0: 1, 1: 30}, {1: 1}, {2: 3, 0: 2, 1: 1}, {0: 1}):
        x, count = place.put(rng.standard_normal((70, 160), np.float32)), sum(counts.values())
        got = layer(x, caches[0], padded.advance(counts, into=fixed))
        assert_close(got[:count], layer(x[:count], caches[1], plain.advance(counts)), 2e-4)
        assert_close(got[count:], 0)


def test_a_graph_is_captured_of_a_call_that_has_been_recorded(gpu, saved, rng):
    layer = MLALayer.from_pretrained(saved("DeepSeek-V3"), 1, device="cuda")
    cache, x = layer.new_cache(2), gpu.put(rng.standard_normal((3, 160), np.float32))
    with cupy.cuda.Stream() as stream:
        step = BlockManager(cache).advance({0: 3})
        want = [get(layer(x, cache, step)) for _ in range(3)][-1]
        stream.begin_capture()
        out = layer(x, cache, step)
        graph = stream.end_capture()
        poison()
        graph.launch()
        assert_close(out, want, 1e-5)


def test_threads_replay_one_call_on_their_own_arrays(gpu, rng):
    batch = Batch(gpu, rng, [900, 70])
    *_, cache, table, lengths = batch.arguments()
    queries = [batch.halves(gpu.put(rng.standard_normal(batch.q.shape), batch.dtype)) for _ in range(4)]
    wanted = [get(cupymla.decode(*q, cache, table, lengths, scale=0.1)[0]) for q in queries]

    def work(q):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            outs = [cupymla.decode(*q, cache, table, lengths, scale=0.1)[0] for _ in range(200)]
            stream.synchronize()
        return outs

    with ThreadPoolExecutor(4) as pool:
        for outs, want in zip(pool.map(work, queries), wanted, strict=True):
            assert_close(np.stack([get(out) for out in outs]), want)


def test_the_prolog_replays_with_new_tensor_maps(gpu):
    model, caches, kept = Model(), [gpu.cache(2), gpu.cache(2)], []
    weights = model.weights(gpu.put)
    for turn in range(3):
        x, cos, sin = map(gpu.put, model.tokens(5))
        slots = np.arange(5) + 5 * turn
        got = cupymla.prolog(x, weights, cos, sin, caches[0], gpu.put(slots))
        want = cupymla.prolog(x, weights, cos, sin, caches[1], slots)  # host metadata is never replayed
        for one, other in zip(got[:3], want[:3], strict=True):
            assert_close(one, other)
        kept.append((x, cos, sin, got))  # so that the next call's lie elsewhere
    assert [len(each._pool.launches._calls) for each in caches] == [1, 0]
    assert_close(caches[0].latent, caches[1].latent)
