"""The caller's stream, CUDA graphs and threads."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cupymla import BlockManager, attention, decode, merge_states, plan_tiles
from cupymla.cuda import decode_launch
from cupymla.cuda.blocks import DEFAULT
from cupymla.cuda.decode_kernels import choose
from cupymla.cuda.jit import loader
from cupymla.cuda.jit.loader import Module
from cupymla.kvcache.cache import pool_of
from cupymla.runtime import ExecContext, streams
from cupymla.runtime.libraries import library_of
from cupymla.runtime.toolkit import cupy
from tests.ops.test_attention import Problem
from tests.support import BF16, TOLERANCE, Batch, assert_close, get


@pytest.fixture
def torch(gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    return torch


def capture(call, mode=None):
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture(mode)
        result = call()
        return stream.end_capture(), result, stream


def replay(graph):
    graph.launch()
    cupy.cuda.Device().synchronize()


@pytest.mark.parametrize("heads", [16, 128])
def test_a_graph_replays_at_other_lengths(gpu, rng, heads):
    batch = Batch(gpu, rng, [4096, 700], [1, 2], heads)
    *arguments, _ = batch.arguments()
    lengths, totals = gpu.put([64, 64]), gpu.put([0, 3, 3])
    graph, result, _ = capture(lambda: decode(*arguments, lengths, scale=batch.scale, cu_q_lens=totals))
    lengths.set(np.array(batch.lengths))
    totals.set(batch.totals)
    replay(graph)
    batch.assert_right(result)
    assert_close(result[0], batch.decode()[0])


def test_the_pieces_of_prefill_replay_at_other_lengths(gpu, rng):
    problem = Problem(gpu, rng, [300, 5], [700, 90])
    data, (cu_q, cu_kv) = list(map(gpu.put, problem.data)), (gpu.put([0, 1, 2]) for _ in range(2))

    def calls():
        state = attention(*data, cu_q, cu_kv, scale=problem.scale)
        return merge_states(*state, *state, cu_q_lens=cu_q), plan_tiles(cu_kv[1:], cu_q[1:], 1024, 256)

    graph, ((out, lse), plan), _ = capture(calls)
    for on_device, totals in zip((cu_q, cu_kv), problem.totals, strict=True):
        on_device.set(totals)
    for _ in range(2):
        replay(graph)
    want, want_lse = problem.expected(problem.scale, True)
    assert_close(out, want, TOLERANCE["bfloat16"])
    assert_close(lse, want_lse + np.log(2), 2e-4)
    assert get(plan.batch_ids).tolist() == [0, 0, 0, 1, 1, 1, 1, -1]


def test_two_graphs_keep_their_memory(gpu, rng):
    """Host metadata is frozen; and the workspace, the copies and a dropped `lse` belong to their graph."""
    batches, graphs, bystanders = [Batch(gpu, rng, [3000, 90]) for _ in range(2)], [], []
    for batch in batches:
        q, table = batch.arguments()[:2], batch.table.copy()
        graphs.append(capture(lambda: decode(*q, batch.cache, table, batch.lengths, scale=batch.scale)[0]) + (q,))  # noqa: B023, RUF005
        table[:] = 0
        gc.collect()
        with graphs[-1][2]:  # CuPy's pool hands memory out again on the stream that freed it
            bystanders += [cupy.zeros(size, np.uint8) for size in (64, 128, 512, 2**15, 2**20, 2**23, 2**24) * 2]
        assert_close(batch.cache.read([-1] * 50)[1], 0)
    cupy.cuda.Device().synchronize()
    for graph, *_ in graphs * 2:
        replay(graph)
    for batch, (_, out, *_) in zip(batches, graphs, strict=True):
        assert_close(out, batch.decode()[0])
    assert not any(get(each).any() for each in bystanders)


def test_a_graphs_memory_goes_with_it(gpu, rng):
    batch = Batch(gpu, rng, [100])
    arguments, before = batch.arguments(), set(streams._graphs)
    graph, *_ = capture(lambda: [decode(*arguments, scale=1) for _ in range(3)])
    (mine,) = set(streams._graphs) - before
    assert len(streams._graphs[mine].workspaces) == 1
    replay(graph)
    batch.cache.read([0])  # any call with host metadata lets go of what has finished
    assert mine in streams._graphs
    del graph
    deadline = time.monotonic() + 5
    while mine in streams._graphs and time.monotonic() < deadline:
        batch.cache.read([0])
    assert mine not in streams._graphs


def device_memory():
    """Whose release is a call that a capture in the global mode, as torch's are, forbids."""
    return cupy.cuda.Memory(512)


@pytest.mark.parametrize("thread", ["capturing", "compiling"])
def test_a_capture_survives_what_the_collector_frees(gpu, monkeypatch, request, thread):
    batch, collected, build = Batch(gpu, np.random.default_rng(0), [100]), [], Module.build
    # If earlier tests have used JAX, its threads end a capture that stays open for seconds. So this one must neither
    # compile nor search all their objects.
    decode_launch.load(choose(loader.target_of(0), pool_of(batch.cache), "bfloat16"), 0)
    gc.freeze()
    request.addfinalizer(gc.unfreeze)
    arguments, cycle = batch.arguments(), [device_memory()]
    cycle.append(cycle)
    garbage = [cycle]
    del cycle

    def building(module):
        if garbage and (threading.current_thread() is threading.main_thread()) == (thread == "capturing"):
            garbage.clear()
            collected.append(gc.collect())
        build(module)

    def calls():
        building(DEFAULT)
        return decode(*arguments, scale=batch.scale)

    decode_launch.load.cache_clear()
    monkeypatch.setattr(Module, "build", building)
    monkeypatch.setattr(Module, "built", property(lambda module: False, lambda module, value: None), raising=False)
    graph, result, _ = capture(calls, cupy.cuda.runtime.streamCaptureModeGlobal)
    replay(graph)
    assert collected and all(collected)
    batch.assert_right(result)


def test_a_capture_survives_the_release_of_an_earlier_graphs_memory(gpu, rng):
    batch = Batch(gpu, rng, [100])
    arguments, before = batch.arguments(), set(streams._graphs)
    with cupy.cuda.using_allocator(lambda size: cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)):
        earlier = [capture(lambda: decode(*arguments, scale=1))[0]]
    (its,) = set(streams._graphs) - before
    earlier.clear()
    time.sleep(0.2)  # for the driver to report its end
    graph, result, _ = capture(lambda: decode(*arguments, scale=batch.scale), cupy.cuda.runtime.streamCaptureModeGlobal)
    assert its not in streams._graphs
    replay(graph)
    batch.assert_right(result)


def test_gather_under_capture_needs_out(gpu):
    cache, metadata = gpu.cache(1), [gpu.put(each) for each in ([[0]], [0, 2], [0])]
    out = gpu.put(np.ones((2, 512), BF16)), gpu.put(np.ones((2, 64), BF16))

    def calls():
        with pytest.raises(ValueError, match="cu_lens: expected values on the host while a graph is captured"):
            cache.gather(*metadata)
        cache.gather(*metadata, out=out)

    replay(capture(calls)[0])
    assert_close(out[0], 0)


def test_a_torch_graph_of_a_whole_step(gpu, torch):
    cache = gpu.cache(70)
    rows, q = (torch.zeros(shape, dtype=torch.bfloat16, device="cuda") for shape in ((4096, 576), (1, 16, 576)))
    slots, lengths = torch.arange(4096, device="cuda"), torch.tensor([64], device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        cache.write(rows[:, :512], rows[:, 512:], slots)
        out, lse = decode(q[..., :512], q[..., 512:], cache, [range(64)], lengths, scale=1)
        first, _ = cache.read([4095])
    rows[3072:], lengths[0] = 1, 4096
    graph.replay()
    assert_close(out, 0.25)
    assert_close(lse, np.log(4096), 1e-5)
    assert_close(first, 1)


def test_work_follows_a_busy_torch_stream_without_waiting_for_it(gpu, torch):
    cache, stream = gpu.cache(4), torch.cuda.Stream()
    manager = BlockManager(cache)
    rows, q = (torch.zeros(shape, dtype=torch.bfloat16, device="cuda") for shape in ((3, 576), (1, 16, 576)))

    def step_of(seq_id, value):
        step = manager.advance({seq_id: 3})
        rows.fill_(value)
        cache.write(rows[:, :512], rows[:, 512:], step.slots)
        return decode(q[..., :512], q[..., 512:], cache, step.block_table, step.seq_lens, scale=1)[0]

    with torch.cuda.stream(stream):
        for _ in range(3):  # so that every kernel is loaded and every pool has memory
            step_of("warm", 1)
        stream.synchronize()
        torch.cuda._sleep(2 * 10**9)
        outs = [step_of("a", 5), step_of("b", 7)]
        assert not stream.query()
        stream.synchronize()
    assert_close(outs[0], 5)
    assert_close(outs[1], 7)


@pytest.mark.parametrize("own_streams", [True, False])
def test_threads(gpu, rng, own_streams):
    batches = [Batch(gpu, rng, [2000 + 500 * index, 70]) for index in range(3)]
    arguments = [batch.arguments() for batch in batches]
    cupy.cuda.Device().synchronize()

    def work(index):
        with cupy.cuda.Stream(non_blocking=True) if own_streams else cupy.cuda.Stream.null as stream:
            results = [decode(*arguments[index], scale=batches[index].scale) for _ in range(50)]
            stream.synchronize()
        return results

    with ThreadPoolExecutor(3) as pool:
        for batch, results in zip(batches, pool.map(work, range(3)), strict=True):
            batch.assert_right(results[0])
            assert len({get(out).tobytes() for out, _ in results}) == 1


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_repeated_calls_follow_their_arrays(gpu, rng, library, request, monkeypatch):
    """A call with the layouts of an earlier one skips the checks, and must differ from it in nothing else."""
    convert = request.getfixturevalue("torch").from_dlpack if library == "torch" else lambda array: array
    batch, results = Batch(gpu, rng, [900, 70], [2, 1]), []

    def call(shift=0, into=False, **keywords):
        batch.q = rng.standard_normal(batch.q.shape, "f").astype(BF16)
        q = convert(gpu.put(np.r_[np.zeros(shift, BF16), batch.q.ravel()]))[shift:].reshape(batch.q.shape)
        table, lengths, totals = (convert(gpu.put(each)) for each in (batch.table, batch.lengths, batch.totals))
        out = convert(gpu.put(np.zeros((3, 16, 512), BF16))) if into else None
        keywords = {"scale": batch.scale, **keywords}
        result = decode(*batch.halves(q), batch.cache, table, lengths, cu_q_lens=totals, out=out, **keywords)
        assert type(result[0]) is type(result[1]) is type(q) and (result[0] is out) == into
        batch.assert_right(result, **keywords)
        results.append((q, table, lengths, totals, result))  # so that the next call's lie elsewhere

    for keywords in ({}, {"into": True}, {"causal": False}, {"scale": 0.05}, {"shift": 1}):
        call(**keywords)
    monkeypatch.setattr(ExecContext, "__enter__", None)
    for keywords in ({}, {"into": True}, {"causal": False}, {"scale": 0.05}, {"shift": 8}, {"shift": 1}):
        call(**keywords)


def test_a_repeated_call_refuses_what_a_first_call_does(gpu, torch):
    cache, metadata = gpu.cache(1), [torch.tensor(each, device="cuda") for each in ([[0]], [1])]
    q, q_rope = (torch.ones(1, 16, width, dtype=torch.bfloat16, device="cuda") for width in (512, 64))
    emptied = q.clone()
    emptied.untyped_storage().resize_(0)
    for _ in range(3):
        for bad, message in ((torch._neg_view(q), "got a negated view"), (emptied, "with memory of its own")):
            with pytest.raises(TypeError, match=f"q_latent: .*{message}"):
                decode(bad, q_rope, cache, *metadata, scale=1)
        decode(q, q_rope, cache, *metadata, scale=1)


def test_a_repeated_call_allocates_on_its_datas_gpu(gpu, torch, monkeypatch):
    """The quick way to make a tensor takes torch's current GPU. One GPU can show that it is left alone."""
    cache, metadata = gpu.cache(1), [torch.tensor(each, device="cuda") for each in ([[0]], [1])]
    q, q_rope = (torch.ones(1, 16, width, dtype=torch.bfloat16, device="cuda") for width in (512, 64))
    library, quick = library_of(q), []
    make = library.empty_strided
    monkeypatch.setattr(library, "empty_strided", lambda *given: quick.append(given) or make(*given))
    for _ in range(2):
        decode(q, q_rope, cache, *metadata, scale=1)
    assert len(quick) == 2
    with monkeypatch.context() as patched:
        patched.setattr(torch._C, "_cuda_getDevice", lambda: 1)
        out, _ = decode(q, q_rope, cache, *metadata, scale=1)
    assert len(quick) == 2 and out.device == q.device
