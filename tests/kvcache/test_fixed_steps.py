"""Steps in fixed, padded arrays, and graphs that read them."""

import numpy as np
import pytest

from cupymla import BlockManager, OutOfPages, PagedCache
from cupymla.runtime import ExecContext
from cupymla.runtime.toolkit import cupy
from tests.support import BF16, assert_close, get, random_layer, rms

FIELDS = ("block_table", "seq_lens", "cu_q_lens", "slots", "positions", "tree_mask")


def fields(step):
    return {name: get(getattr(step, name)).tolist() for name in FIELDS if getattr(step, name) is not None}


def test_the_padding(place):
    manager = BlockManager(place.cache(8, 4))
    step = manager.fixed_step(3, 6, 9, trees=True)
    arrays = [getattr(step, name) for name in FIELDS]
    blank = {"seq_lens": [0] * 3, "cu_q_lens": [0] * 4, "slots": [-1] * 6, "positions": [0] * 6, "tree_mask": [0] * 6}
    assert blank.items() <= fields(step).items() and step.block_table.shape == (3, 3)
    manager.advance({"a": 5})
    assert manager.advance({"b": 2, "a": 3}, parents=[[-1, -1], [-1, 0, 0]], into=step) is step
    assert fields(step) == fields(step.host)
    assert fields(step) == {
        "block_table": [[2, 0, 0], [0, 1, 0], [0, 0, 0]],
        "seq_lens": [2, 8, 0],
        "cu_q_lens": [0, 2, 5, 5],
        "slots": [8, 9, 5, 6, 7, -1],
        "positions": [0, 0, 5, 6, 6, 0],
        "tree_mask": [1, 2, 1, 3, 5, 0],
    }
    assert fields(manager.advance({"b": 3}, into=step))["tree_mask"] == [1, 3, 7, 0, 0, 0]
    assert blank.items() <= fields(manager.advance({}, into=step)).items()
    assert all(getattr(step, name) is array for name, array in zip(FIELDS, arrays, strict=True))
    assert type(step.slots) is type(place.put([0])) and manager.fixed_step(1, 1, 1).tree_mask is None


def test_a_step_that_does_not_fit_changes_nothing(place):
    manager = BlockManager(place.cache(3))
    step, other = manager.fixed_step(2, 70, 130), BlockManager(place.cache(1)).fixed_step(1, 1, 1)
    plain = manager.advance({"a": 69})
    manager.advance({"a": 1}, into=step)
    manager.fork("a", "b")
    before = fields(step)
    for counts, keywords, error, message in [
        ({"a": 1, "b": 1, "c": 0}, {}, ValueError, "new_tokens: expected at most 2 sequences .*got 3"),
        ({"a": 40, "c": 31}, {}, ValueError, "new_tokens: expected at most 70 new tokens .*got 71"),
        ({"c": 65}, {}, ValueError, "new_tokens: expected at most 64 new tokens a sequence .*got 65"),
        ({"a": 61}, {}, ValueError, "new_tokens: expected at most 130 tokens a sequence .*got 131"),
        ({"a": 1}, {"parents": [[-1]]}, ValueError, "parents: expected None"),
        ({"a": 1, "c": 1}, {}, OutOfPages, "2 pages are needed"),
        ({"a": 1}, {"into": other}, ValueError, "into: expected a Step from this manager's fixed_step"),
        ({"a": 1}, {"into": plain}, ValueError, "into: expected a Step from this manager's fixed_step"),
        ({"a": 1}, {"into": []}, TypeError, "into: .*got list"),
    ]:
        with pytest.raises(error, match=message):
            manager.advance(counts, **{"into": step, **keywords})
        assert (manager.free_pages, manager.length("a"), "c" in manager) == (1, 70, False)
        assert fields(step) == fields(step.host) == before
    for sizes, name in (((0, 1, 1), "batch"), ((1, 1.5, 1), "tokens"), ((1, 1, 2**30 + 1), "max_length")):
        with pytest.raises((TypeError, ValueError), match=f"^{name}: expected"):
            manager.fixed_step(*sizes)


def test_only_changes_travel(gpu, monkeypatch):
    manager, sent, send = BlockManager(gpu.cache(8000, 1, latent_dim=16, rope_dim=0)), [], ExecContext._send
    steps = [manager.fixed_step(batch, batch, 2000) for batch in (4, 8)]
    manager.advance(dict.fromkeys(range(4), 1500))
    for step in steps:
        manager.advance(dict.fromkeys(range(4), 1), into=step)
    monkeypatch.setattr(
        ExecContext, "_send", lambda ctx, values, *rest: sent.extend(values) or send(ctx, values, *rest)
    )
    for step in steps:
        assert fields(manager.advance(dict.fromkeys(range(4), 1), into=step)) == fields(step.host)
    assert 0 < sum(each.nbytes for each in sent) < 600


def captured(library, layer, cache, step):
    """A function of a step's tokens. The rows of `x` that it does not fill are NaN."""
    shape = len(step.slots), layer.hidden_size
    if library == "numpy":
        x, run = np.empty(shape, layer.dtype), lambda: layer(x, cache, step)
    elif library == "cupy":
        x = cupy.empty(shape, layer.dtype)
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            out = layer(x, cache, step)
            graph = stream.end_capture()
        run = lambda: graph.launch() or out  # noqa: E731
    else:
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("needs torch with CUDA")
        x, graph = cupy.empty(shape, layer.dtype), torch.cuda.CUDAGraph()
        tensor = torch.from_dlpack(x)
        with torch.cuda.graph(graph):
            out = layer(tensor, cache, step)
        run = lambda: graph.replay() or out  # noqa: E731

    def call(tokens):
        padded = np.full(shape, np.nan, layer.dtype)
        padded[: len(tokens)] = tokens
        np.copyto(x, padded) if library == "numpy" else x.set(padded)
        return get(run())[: len(tokens)].astype(np.float64)

    return call


@pytest.mark.parametrize("top_k", [None, 24], ids=["dense", "sparse"])
@pytest.mark.parametrize("library", ["native", "torch"])
def test_one_graph_for_each_batch_size_serves_every_step(place, rng, tmp_path, library, top_k):
    """Against plain steps on another manager, while sequences come, grow, fork, branch and go."""
    if library == "torch" and (top_k or not place.on_gpu):
        pytest.skip("torch captures the same calls")
    dtype = "bfloat16" if place.on_gpu else "float32"
    layer = random_layer(tmp_path, place.device, dtype, top_k)
    caches = [layer.new_cache(200, 16) for _ in range(2)]
    managers = ours, plain = [BlockManager(cache) for cache in caches]
    steps = [ours.fixed_step(2, 10, 500), ours.fixed_step(3, 150, 500), ours.fixed_step(6, 30, 500, trees=True)]
    library = {"native": "cupy" if place.on_gpu else "numpy"}.get(library, library)
    graphs, live, used = [captured(library, layer, caches[0], step) for step in steps], [], set()

    for turn in range(45):
        for seq_id in [each for each in live if ours.length(each) > 400 or rng.random() < 0.1]:
            live.remove(seq_id)
            [manager.free(seq_id) for manager in managers]
        if live and rng.random() < 0.3:
            [manager.fork(live[0], turn) for manager in managers]
        live += [turn] if len(live) < 6 or turn in ours else []
        size = int(rng.integers(3))
        batch, most = ((2, 5), (3, 50), (6, 5))[size]
        counts = {seq_id: int(rng.integers(1, most + 1)) for seq_id in rng.permutation(live)[:batch].tolist()}
        [manager.advance({turn: 0}) for manager in managers if turn in live]
        parents = [[-1, 0, 0, 2, 1][:count] for count in counts.values()] if size == 2 and turn % 2 else None
        x = rng.standard_normal((sum(counts.values()), layer.hidden_size)).astype(dtype)
        ours.advance(counts, parents=parents, into=steps[size])
        got = graphs[size](x)
        want = get(layer(place.put(x), caches[1], plain.advance(counts, parents=parents))).astype(np.float64)
        # Another number of tokens sums in another order, which in 16 bits may also swap a key at a selection's edge.
        assert rms(got - want) < (1e-5 if dtype == "float32" else 0.05 if top_k else 0.01) * rms(want), turn
        used.add((size, bool(parents), len(counts) < batch))
        for seq_id, count in counts.items():
            for manager in managers:
                if parents:
                    manager.keep(seq_id, [0, 2, 3][: 1 + (count > 2) + (count > 3)])
                else:
                    manager.truncate(seq_id, manager.length(seq_id) - count // 3)
    assert {(0, False, False), (1, False, False), (2, False, True), (2, True, True)} <= used


def test_a_torch_cache_gets_torch_steps(place):
    torch = pytest.importorskip("torch")
    if place.on_gpu and not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    manager = BlockManager(PagedCache.from_rows(torch.zeros((4, 2, 576), device=place.device)))
    step = manager.fixed_step(2, 4, 8)
    for counts in ({"a": 3}, {"b": 1, "a": 2}):
        assert fields(manager.advance(counts, into=step)) == fields(step.host)
    assert type(step.slots) is type(step.block_table) is torch.Tensor and fields(step)["slots"] == [4, 3, 6, -1]


def test_the_manager_refuses_to_be_captured(gpu):
    cache = gpu.cache(2)
    manager, rows = BlockManager(cache), gpu.put(np.ones((2, 576)), BF16)
    step = manager.fixed_step(1, 2, 64)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="advance cannot be captured"):
            manager.advance({"a": 1}, into=step)
        cache.write(rows[:, :512], rows[:, 512:], step.slots)
        stream.end_capture().launch()
        assert "a" not in manager and manager.free_pages == 2
        assert_close(cache.latent, 0)
