"""Slices of the long runs, and calls in adverse conditions."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import cupymla
from cupymla import BlockManager
from cupymla.cuda.jit import compiler
from cupymla.runtime import toolkit
from cupymla.runtime.toolkit import cupy
from tests import differential, endurance
from tests.differential import PROFILES
from tests.every_kernel import JOBS, kernels_of_the_sources
from tests.kvcache.test_manager import contents, write
from tests.support import BF16, Batch, Place, assert_close, get, random_layer

USUAL = [each for each in dict.fromkeys(PROFILES) if each.format == "bfloat16" and each.alignment == 16]
USUAL = [each for each in USUAL if each.dtype == ("bfloat16" if each.widths else "float32") and each.widths != (512, 0)]
"""Those whose kernels other tests compile too."""


def seeds(profile, count):
    return range(PROFILES.index(profile), count * len(PROFILES), len(PROFILES))


@pytest.mark.gpu
@pytest.mark.parametrize("profile", USUAL, ids=str)
def test_kernels_against_references(profile):
    for seed in seeds(profile, 12):
        print(f"scripts/differential --seed {seed}")
        differential.run(seed, on_gpu=True)


@pytest.mark.parametrize("profile", dict.fromkeys(PROFILES), ids=str)
def test_references_at_any_strides_among_poison(profile):
    for seed in seeds(profile, 6):
        print(f"scripts/differential --device cpu --seed {seed}")
        differential.run(seed, on_gpu=False)


@pytest.mark.parametrize("fault", ["a wrong number", "NaN", "a write past out", "a write to an input"])
def test_the_differential_run_sees_a_fault(monkeypatch, fault):
    attention, calls = cupymla.attention, []

    def faulty(q, *arguments, **keywords):
        out, lse = attention(q, *arguments, **keywords)
        if q.dtype == BF16 and out.size and keywords["out"] is not None:  # the side under test
            calls.append(fault)
            beyond = np.lib.stride_tricks.as_strided(out[-1, -1], (out.shape[2] + 1,))
            spoilt = {"a write past out": beyond, "a write to an input": q[0, 0]}.get(fault, out[0, 0])
            spoilt[-1] = np.nan if fault == "NaN" else 9
        return out, lse

    monkeypatch.setattr(cupymla, "attention", faulty)
    with pytest.raises(AssertionError):
        for seed in seeds(next(each for each in PROFILES if each.case.__name__ == "attention"), 5):
            differential.run(seed, on_gpu=False)
    assert len(calls) == 1


def test_the_differential_run_has_every_operation():
    text = "".join(path.read_text() for path in Path(differential.__file__).parent.glob("*.py"))
    functions = [name for name in cupymla.__all__ if name.islower() and callable(getattr(cupymla, name))]
    assert [name for name in functions if not re.search(rf"cupymla\.{name}\b", text)] == []


def test_the_sanitizer_leaves_no_kernel_out():
    """On a GPU each job asserts that it launches what it names."""
    names = kernels_of_the_sources()
    assert set().union(*(job.kernels for job in JOBS)) == names
    sources = "".join(path.read_text(encoding="utf-8") for path in compiler.SOURCES.glob("*/*.cu*"))
    assert len(re.findall(r"(?m)^(?![#/]).*(?:__global__|CLUSTERED_KERNEL)", sources)) == len(names)
    for job in JOBS:
        assert job.run(Place("cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("job", JOBS, ids=str)
def test_kernels_finish_while_other_work_holds_part_of_the_gpu(job):
    place, held = Place("cuda"), toolkit.multiprocessors(0) // 3
    spin = cupy.RawKernel(Path(__file__).with_name("spin.cu").read_text(encoding="utf-8"), "spin")
    spin.max_dynamic_shared_size_bytes = size = cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"]
    other = cupy.cuda.Stream(non_blocking=True)
    with cupy.cuda.Stream(non_blocking=True) as own:
        for _ in range(2):  # loading a kernel, and allocating, may wait for the whole device
            undisturbed = job.run(place)
        state = place.put([0, 0, 0], np.int32)
        own.synchronize()
        spin((held,), (1,), (state, np.uint64(10 * 10**9)), shared_mem=size, stream=other)
        try:
            while get(state)[1] < held and not other.done:
                time.sleep(0.001)
            results = job.run(place)
        finally:
            state[:1].set(np.ones(1, np.int32))
            other.synchronize()
        assert get(state).tolist() == [1, held, 0], "the job waited for the other work to end"
    for got, want in zip(results, undisturbed, strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model", endurance.MODELS)
def test_serving_loses_no_page_and_no_memory(device, model):
    counts, *_ = endurance.endure(Place(device), model, 3000 if device == "cuda" else 1000)
    events = ["forks", "frees", "roll-backs", "pre-emptions", "restores", "prefix hits"]
    events += ["branches kept", "audits with prefix groups"] if model.takes_trees else []
    assert [name for name in events if not counts[name]] == []


def test_two_threads_serve_on_two_streams(gpu, tmp_path):
    """One layer, with a cache and a manager for each."""
    layer = random_layer(tmp_path, "cuda")

    def serve(seed):
        rng = np.random.default_rng(seed)
        with cupy.cuda.Stream(non_blocking=True):
            cache = layer.new_cache(16)
            manager, outs = BlockManager(cache), []
            for counts in ({0: 150, 1: 20 + seed}, *[{0: 1, 1: 2}] * 40, {1: 70, 0: 1}):
                x = gpu.put(rng.standard_normal((sum(counts.values()), layer.hidden_size), np.float32), BF16)
                outs.append(layer(x, cache, manager.advance(counts)))
            return np.concatenate([get(out) for out in outs])

    alone = [serve(seed) for seed in range(2)]
    with ThreadPoolExecutor(2) as threads:
        for got, want in zip(threads.map(serve, [0, 1] * 3), alone * 3, strict=True):
            assert_close(got, want)


class Failing:
    """An allocator that is out of memory once, at its nth call."""

    def __init__(self, nth):
        self.left, self.full = nth, cupy.cuda.MemoryPool()
        self.full.set_limit(size=1)

    def __call__(self, size):
        self.left -= 1
        return (self.full if self.left == -1 else cupy.get_default_memory_pool()).malloc(size or 1)


def after_each_failure(call):
    """Lets each of the call's allocations fail in turn, and returns the result of the first call without one."""
    for nth in range(100):
        try:
            with cupy.cuda.using_allocator(Failing(nth)):
                result = call()
        except cupy.cuda.memory.OutOfMemoryError:
            continue
        assert nth
        return result
    raise AssertionError("it never succeeds")


def test_calls_after_running_out_of_memory(gpu, rng, tmp_path):
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        gpu.cache(2**30)  # 79 TB
    with cupy.cuda.Stream():  # whose workspace is still to be allocated
        batch = Batch(gpu, rng, [900, 70], [2, 1])
        batch.assert_right(after_each_failure(batch.decode))

    layer = random_layer(tmp_path, "cuda")
    caches = [layer.new_cache(8) for _ in range(2)]
    managers = [BlockManager(cache) for cache in caches]
    for count in (100, 1, 1, 1, 80):
        x = gpu.put(rng.standard_normal((count, layer.hidden_size)), BF16)
        steps = [manager.advance({0: count}) for manager in managers]
        got = after_each_failure(lambda: layer(x, caches[0], steps[0]))  # noqa: B023
        assert_close(got, layer(x, caches[1], steps[1]))


@pytest.mark.parametrize("fixed", [False, True])
def test_a_step_that_runs_out_of_device_memory_can_be_tried_again(gpu, fixed):
    cache = gpu.cache(8, 4, latent_dim=16, rope_dim=16, format="float32")
    manager = BlockManager(cache)
    into = manager.fixed_step(3, 9, 16) if fixed else None
    write(gpu, cache, manager.advance({"a": 6}), range(6))
    manager.fork("a", "b")

    def advance():
        assert (manager.length("a"), manager.length("b"), "c" in manager) == (6, 6, False)
        return manager.advance({"a": 3, "b": 1, "c": 5}, into=into)

    step = after_each_failure(advance)
    write(gpu, cache, step, range(10, 19))
    assert contents(cache, step) == [[*range(6), 10, 11, 12], [*range(6), 13], [*range(14, 19)]]
    assert manager.free_pages == 2
