"""Copying, pickling and sending to another process give an independent, equal object, or a TypeError."""

import copy
import gc
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import cupymla
from cupymla import BlockManager, PagedCache
from cupymla.runtime.toolkit import cupy
from tests.prologs import Model
from tests.support import BF16, FORMATS, Batch, assert_close, get, random_layer


def pickled(value):
    return pickle.loads(pickle.dumps(value))


deep = pytest.mark.parametrize("clone", [copy.deepcopy, pickled])
every = pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, pickled])


def contents(cache):
    return np.hstack([get(each) for each in cache.read(np.arange(cache.num_pages * cache.page_size), dtype="float32")])


def fill(place, cache, value):
    count = cache.num_pages * cache.page_size
    cache.write(*(place.put(np.full((count, width), value, "f")) for width in (512, 64)), np.arange(count))


@pytest.fixture
def torch(place):
    torch = pytest.importorskip("torch")
    if place.on_gpu and not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    return torch


@every
@pytest.mark.parametrize("format", FORMATS)
def test_a_cache(place, rng, clone, format):
    batch = Batch(place, rng, [70, 9], format=format, dtype="float16" if format == "float16" else "bfloat16", scale=0.5)
    want, original = [batch.decode() for _ in range(2)][-1], batch.cache
    batch.cache = twin = clone(original)
    assert repr(twin) == repr(original)
    fill(place, original, 3)
    for got, wanted in zip(batch.decode(), want, strict=True):
        assert_close(got, wanted, 1e-6)
    fill(place, twin, -2)
    assert_close(contents(original), 3, rtol=1e-6)


def test_a_cache_in_a_larger_array_takes_only_its_own_rows(place, rng):
    layers = place.put(rng.standard_normal((4, 10, 8, 576)), np.float32)
    cache = PagedCache.from_rows(layers[::-1, 3])
    assert len(pickle.dumps(cache)) < 1.1 * layers.nbytes / 10
    assert_close(contents(pickled(cache)), get(layers)[::-1, 3].reshape(-1, 576))


@every
def test_a_cache_in_torchs_memory_stays_there(place, torch, clone):
    rows = torch.randn(2, 4, 576, device=place.device).bfloat16()
    twin, want = clone(PagedCache.from_rows(rows)), rows.clone()
    rows.zero_()
    assert twin.latent.device == rows.device
    assert_close(torch.cat([twin.latent, twin.rope], -1), want)


@every
@pytest.mark.parametrize("settings", [{}, {"int8": ("uq", "dkv"), "smooth": True, "biases": True}, {"hidden": 324}])
def test_prolog_weights(place, clone, settings):
    model, arrays = Model(**settings), []
    weights = model.weights(lambda values: arrays.append(place.put(values)) or arrays[-1])
    x, cos, sin = map(place.put, model.tokens(3))
    want = cupymla.prolog(x, weights, cos, sin, cache := place.cache(1), [0, 1, 2])
    twin = clone(weights)
    for each in arrays:
        each[...] = place.put(np.zeros(each.shape, each.dtype))
    got = cupymla.prolog(x, twin, cos, sin, other := place.cache(1), [0, 1, 2])
    assert_close(got.q_latent, want.q_latent)
    assert_close(contents(other), contents(cache))


def serve(layer, cache, manager, counts, x):
    return get(layer(cupy.asarray(x) if layer.device != "cpu" else x, cache, manager.advance(counts)))


def in_use(place, rng, folder, top_k):
    """A layer, a cache and a manager after some steps, the next step, and what they give for it."""

    def made():
        layer = random_layer(folder, place.device, top_k=top_k)
        manager = BlockManager(cache := layer.new_cache(8, 16))
        for x in tokens:
            serve(layer, cache, manager, {"a": len(x)}, x)
        manager.fork("a", "b")
        return layer, cache, manager, manager.fixed_step(1, 1, 64)

    tokens = [rng.standard_normal((count, 320)).astype(BF16) for count in (30, 1, 1, 1)]
    step = {"b": 2, "a": 1}, rng.standard_normal((3, 320)).astype(BF16)
    return made()[:3], step, serve(*made()[:3], *step)


@deep
@pytest.mark.parametrize("top_k", [None, 24])
def test_a_layer_with_its_cache_and_manager_outlives_the_originals(place, rng, tmp_path, clone, top_k):
    originals, step, want = in_use(place, rng, tmp_path, top_k)
    twins = clone(originals)
    serve(*originals, {"b": 3}, step[1])
    assert twins[2].length("b") == 33 and twins[2].free_pages == 5
    del originals
    gc.collect()
    bystanders = [place.put(np.full(2**power, np.nan, "f")) for power in range(7, 20)]
    assert_close(serve(*twins, *step), want)
    assert all(np.isnan(get(each)).all() for each in bystanders)


def test_a_spawned_process(place, rng, tmp_path):
    originals, step, want = in_use(place, rng, tmp_path, 24)
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), _set_portable, (cupymla.options.portable,)
    ) as pool:
        assert_close(pool.submit(serve, *originals, *step).result(), want)
    assert originals[2].length("b") == 33


def _set_portable(portable):
    cupymla.options.portable = portable


def test_two_managers_never_share_pages():
    with pytest.raises(TypeError, match=r"two managers cannot hand out the same pages: use copy\.deepcopy"):
        copy.copy(BlockManager(PagedCache(1, 1, device="cpu")))


@every
@pytest.mark.parametrize("fixed", [False, True])
def test_a_step(place, clone, fixed):
    manager = BlockManager(place.cache(4, 4))
    step = manager.advance(
        {0: 3, 1: 2}, parents=[[-1, 0, 0], [-1, 0]], into=manager.fixed_step(2, 6, 8, trees=True) if fixed else None
    )
    twin = clone(step)
    for name in ("block_table", "seq_lens", "cu_q_lens", "slots", "positions", "tree_mask"):
        assert type(getattr(twin, name)) is type(getattr(step, name))
        assert (
            get(getattr(twin, name)).tolist() == getattr(twin.host, name).tolist() == getattr(step.host, name).tolist()
        )


@every
def test_results_and_errors(clone):
    for result in (
        cupymla.plan_chunks([5], [2], 4),
        cupymla.plan_tiles([5], [2], 8, 4),
        cupymla.accept([[0, 1]], np.eye(2, dtype="f")[::-1], temperature=0),
    ):
        np.testing.assert_equal(twin := clone(result), result)
        assert type(twin) is type(result)
    assert clone(cupymla.options) == cupymla.options
    assert repr(clone(cupymla.OutOfPages("why"))) == "OutOfPages('why')"


@every
def test_the_objects_of_torch_ops(place, torch, rng, tmp_path, clone):
    from cupymla import torch_ops

    random_layer(tmp_path, "cpu", top_k=24)
    layer = torch_ops.MLALayer.from_pretrained(tmp_path, dtype="bfloat16", device=place.device)
    cache, x = layer.new_cache(4, 16), torch.randn(3, 320, device=place.device).bfloat16()
    step = BlockManager(cache).advance({0: 3})
    twin_layer, twin_cache = clone(layer), clone(cache)
    want = layer(x, cache, step)
    assert_close(contents(twin_cache), 0)
    del layer, cache
    gc.collect()
    assert_close(torch.compile(twin_layer, backend="aot_eager", fullgraph=True)(x, twin_cache, step), want)

    model = Model()
    weights = torch_ops.PrologWeights(**{k: None if v is None else place.put(v) for k, v in model.arrays.items()})
    angles, twin = torch.ones(3, 64, device=place.device), clone(weights)
    want = torch_ops.prolog(x, weights, angles, angles, twin_cache, [0, 1, 2]).q_latent
    del weights
    assert_close(torch_ops.prolog(x, twin, angles, angles, twin_cache, [0, 1, 2]).q_latent, want)


@every
def test_a_jax_cache(clone):
    jax_ops = pytest.importorskip("cupymla.jax_ops")
    rows = np.ones((1, 512), "f"), np.ones((1, 64), "f")
    cache = jax_ops.PagedCache.zeros(1, 2, format="float32").write(*rows, [0])
    twin = clone(cache).write(*rows, [1])
    assert get(twin.arrays[0]).view("f").sum() == 2 * get(cache.arrays[0]).view("f").sum() == 2 * 576
