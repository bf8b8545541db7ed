"""A thread that ends leaves its cuBLAS handle for another."""

from concurrent.futures import ThreadPoolExecutor

from cupymla import PagedCache, prefill
from cupymla.runtime.toolkit import cupy
from tests.runtime.test_streams import capture, replay
from tests.support import get


def test_a_capture_survives_the_end_of_a_thread_that_used_cublas(gpu):
    cache, q, weights = PagedCache(1, 64), cupy.zeros((1, 1, 192), "bfloat16"), cupy.zeros((1, 128, 512), "bfloat16")
    arguments = q[..., :128], q[..., 128:], weights, weights.swapaxes(1, 2), cache, [[0]], [1], [0, 1]
    thread = ThreadPoolExecutor(1)
    thread.submit(prefill, *arguments, scale=1).result()
    mode = cupy.cuda.runtime.streamCaptureModeGlobal
    graph, (latent, _), _ = capture(lambda: thread.shutdown() or cache.read([0]), mode)
    replay(graph)
    assert not get(latent).any()
