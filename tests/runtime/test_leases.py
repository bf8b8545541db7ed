"""Memory is not reused while a stream that was given it may still touch it."""

import gc

import numpy as np
import pytest

from cupymla import BlockManager, decode
from cupymla.runtime import leases
from cupymla.runtime.toolkit import cupy
from tests.runtime.test_streams import replay, torch  # noqa: F401
from tests.support import BF16, assert_close, get, random_layer

# ruff: noqa: F811


def behind_a_long_kernel(torch, call):
    """Queues `call` on a side stream, which will not reach it for a while. The first two calls warm up."""
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        call(False), call(False)
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9)
        result = call(True)
    assert not stream.query()
    return result


@pytest.mark.parametrize("kind", ["plain", "torch_ops"])
def test_a_write_to_a_dropped_cache_does_not_land_in_the_next(gpu, torch, kind):
    from cupymla import torch_ops

    new = gpu.cache if kind == "plain" else lambda pages: torch_ops.PagedCache(pages, 64, device="cuda")
    caches, rows = [new(300)], torch.ones(64, 576, dtype=torch.bfloat16, device="cuda")
    slots = torch.arange(64, device="cuda")
    behind_a_long_kernel(torch, lambda last: caches[0].write(rows[:, :512], rows[:, 512:], slots))
    address = caches.pop()._pool.latent.ptr
    fresh = new(300)
    torch.cuda.synchronize()
    assert fresh._pool.latent.ptr == address
    assert_close(fresh.latent, 0)


@pytest.mark.parametrize("dropped", ["cache", "lengths"])
def test_a_repeated_decode_reads_what_it_was_given(gpu, torch, dropped):
    q, table = torch.zeros(1, 16, 576, dtype=torch.bfloat16, device="cuda"), gpu.put([[0]])
    held = {"cache": gpu.cache(300), "lengths": gpu.put([64])}
    held["cache"].write(gpu.put(np.ones((64, 512), BF16)), gpu.put(np.ones((64, 64), BF16)), np.arange(64))
    call = lambda last: decode(q[..., :512], q[..., 512:], held["cache"], table, held["lengths"], scale=1)  # noqa: E731
    out, _ = behind_a_long_kernel(torch, call)
    del held[dropped]
    bystanders = [cupy.zeros(size, np.uint8) for size in (8, 300 * 64 * 1152) * 20]
    torch.cuda.synchronize()
    assert_close(out, 1)
    assert len(bystanders) == 40


@pytest.mark.parametrize("then", ["advance", "drop the layer"])
def test_a_layer_on_a_side_stream(gpu, torch, tmp_path, then):
    layers = [random_layer(tmp_path, "cuda")]
    manager, x = BlockManager(cache := layers[0].new_cache(4)), torch.randn(2, 320, device="cuda").bfloat16()
    step = manager.advance({"a": 2})
    want = get(layers[0](x, cache, step))
    got = behind_a_long_kernel(torch, lambda last: layers[0](x, cache, step))
    if then == "advance":
        del step
        for seq_id in "bcd":
            manager.advance({seq_id: 1})
    else:
        layers.clear()
        gc.collect()
    bystanders = [cupy.zeros(2**power, np.uint8) for power in list(range(9, 21)) * 8]
    torch.cuda.synchronize()
    assert_close(got, want)
    assert not any(get(each).any() for each in bystanders)


@pytest.mark.parametrize("blocking", [False, True])
def test_dropping_a_cache_during_a_capture_leaves_the_capture_alone(gpu, blocking):
    caches, rows = [gpu.cache(1), gpu.cache(1)], gpu.put(np.ones((1, 576), BF16))
    slots = gpu.put([0])
    with cupy.cuda.Stream(non_blocking=not blocking) as stream:
        for cache in caches:
            cache.write(rows[:, :512], rows[:, 512:], slots + 1)
        stream.begin_capture()
        del caches[0]
        cache.write(rows[:, :512], rows[:, 512:], slots)
        graph = stream.end_capture()
    replay(graph)
    assert_close(cache.latent[0, 0], 1)
    assert len(leases._ended) == 1
    gpu.cache(1)
    assert not leases._ended


def test_a_stream_for_every_call_is_not_kept_for_ever(gpu):
    cache, rows = gpu.cache(1), gpu.put(np.ones((1, 576), BF16))
    for _ in range(200):
        with cupy.cuda.Stream() as stream:
            cache.write(rows[:, :512], rows[:, 512:], [0])
            stream.synchronize()
    assert len(cache._pool.latent.lease._streams) < 70
