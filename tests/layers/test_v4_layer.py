"""DeepSeek-V4's three kinds of layer against their formula, however a sequence comes about."""

import copy
import functools
import pickle

import numpy as np
import pytest

import cupymla
from cupymla import BlockManager, OutOfPages
from cupymla.kvcache.cache import cache_of, memory_of, rings_of
from cupymla.runtime.toolkit import cupy
from tests import v4
from tests.support import Place, assert_close, get, random_layer, rms
from tests.v4 import HIDDEN, RATIOS, run, v4_layer

LENGTH, EXACT = 420, 3e-4
X, OTHER = np.random.default_rng(0).standard_normal((2, LENGTH, HIDDEN), np.float32)
each_kind = pytest.mark.parametrize("ratio", RATIOS)


def formula(ratio, x, **settings):
    return v4.plain(v4.tensors_of(ratio), ratio, x, v4.CONFIG | settings)


@functools.cache
def expected(ratio, other=False):
    return formula(ratio, OTHER if other else X)


class Server:
    """All memory that no sequence has written is NaN."""

    def __init__(self, place, ratio, pages=40, page_size=32, **settings):
        self.place, self.layer = place, v4_layer(ratio, place.device)
        self.cache = cache = self.layer.new_cache(pages, page_size, **{"num_states": 5} | settings)
        for pool in (
            *(memory_of(each) for each in (cache, cache.index_keys) if each),
            *(each.pool for each in rings_of(cache)),
        ):
            slots = np.arange(pool.num_pages * pool.page_size)
            cache_of(pool, 1.0).write(place.put(np.full((len(slots), pool.latent_dim), np.nan, "f")), None, slots)
        self.manager = BlockManager(cache)

    def step(self, **new):
        step = self.manager.advance({name: len(x) for name, x in new.items()})
        out = get(self.layer(self.place.put(np.concatenate([*new.values()])), self.cache, step))
        return np.split(out, np.cumsum([len(x) for x in new.values()])[:-1])


@each_kind
@pytest.mark.parametrize(
    ("cuts", "page_size", "rollback"),
    [
        ([], 256, 64),
        ([1, 3, 4, 8, 127, 128, 129, 193, 255, 257, 257, 419], 64, 64),
        ([5, 70, 120, 121, 122, 130], 12, 0),
    ],
    ids=["whole", "at the ends of groups", "small pages and rings"],
)
def test_any_way_of_cutting_a_prompt(place, ratio, cuts, page_size, rollback):
    assert_close(
        run(v4_layer(ratio, place.device), place, X, cuts, page_size, rollback=rollback), expected(ratio), EXACT
    )


@each_kind
def test_mixed_steps(place, ratio):
    server = Server(place, ratio)
    server.step(a=X[:126])
    for (a, b), (a_end, b_end) in zip(
        [(126, 0), (127, 200), (131, 201), (400, 204)], [(127, 200), (131, 201), (400, 204), (400, 260)], strict=True
    ):
        of_b, of_a = server.step(b=OTHER[b:b_end], a=X[a:a_end])
        assert_close(of_a, expected(ratio)[a:a_end], EXACT)
        assert_close(of_b, expected(ratio, True)[b:b_end], EXACT)


@each_kind
@pytest.mark.parametrize("count", [9, 170])
def test_a_fork_equals_a_fresh_run(place, ratio, count):
    server, end = Server(place, ratio), 250 + count
    server.step(a=X[:250])
    server.manager.fork("a", "b")
    server.manager.truncate("b", 245)
    of_a, of_b = server.step(a=X[250:end], b=OTHER[245:260])
    assert_close(of_a, expected(ratio)[250:end], EXACT)
    assert_close(of_b, formula(ratio, np.vstack([X[:245], OTHER[245:260]]))[245:], EXACT)


@each_kind
@pytest.mark.parametrize(("rollback", "drafts"), [(64, 7), (64, 64), (7, 7), (150, 150)])
def test_drafts_that_are_rolled_back_across_the_end_of_a_group_leave_no_trace(place, ratio, rollback, drafts):
    server = Server(place, ratio, rollback=rollback)
    server.step(a=X[:253])
    server.step(a=np.full((drafts, HIDDEN), np.nan, "f"))
    with pytest.raises(ValueError, match=f"at least {253 + drafts - rollback},.*larger rollback"):
        server.manager.truncate("a", 252 + drafts - rollback)
    assert server.manager.length("a") == 253 + drafts
    server.manager.keep("a", [])
    assert_close(np.vstack([*server.step(a=X[253:255]), *server.step(a=X[255:390])]), expected(ratio)[253:390], EXACT)


@each_kind
def test_a_step_can_be_run_twice(place, ratio):
    server = Server(place, ratio)
    for first, end in ((0, 150), (150, 400), (400, 420)):
        step, x = server.manager.advance({0: end - first}), place.put(X[first:end])
        for _ in range(3 if end == 420 else 2):
            assert_close(server.layer(x, server.cache, step), expected(ratio)[first:end], EXACT)


@each_kind
def test_a_prefix_hit_and_a_restored_sequence_equal_a_fresh_run(place, ratio):
    server, tokens = Server(place, ratio), list(range(LENGTH))
    server.step(a=X[:300])
    server.manager.publish("a", tokens)
    state = server.manager.export("a")
    server.step(a=OTHER[:100])
    server.manager.free("a")
    assert server.manager.match("b", [*tokens[:251], -5, -5]) == 251
    assert_close(server.step(b=X[251:])[0], expected(ratio)[251:], EXACT)
    elsewhere = Server(Place("cpu"), ratio, 5, 100, rollback=3)
    elsewhere.manager.restore("c", state)
    assert_close(elsewhere.step(c=X[300:])[0], expected(ratio)[300:], EXACT)


@each_kind
def test_fixed_steps(place, ratio):
    server = Server(place, ratio)
    server.step(a=X[:250], b=OTHER[:120])
    step, x = server.manager.fixed_step(3, 9, LENGTH, trees=True), place.put(np.zeros((9, HIDDEN), "f"))
    call = functools.partial(server.layer, x, server.cache, step)
    assert not get(call()).any(), "padding gives zeros"
    for a, b in ((250, 120), (253, 124), (256, 128)):
        server.manager.advance({"a": 3, "b": 4}, into=step)
        out = server.layer(place.put(np.vstack([X[a : a + 3], OTHER[b : b + 6]])), server.cache, step)
        assert_close(out, np.vstack([expected(ratio)[a : a + 3], expected(ratio, True)[b : b + 4], 0 * X[:2]]), EXACT)


@each_kind
def test_a_captured_step_replays_at_other_lengths(gpu, ratio):
    server = Server(gpu, ratio)
    server.step(a=X[:250])
    step, x = server.manager.fixed_step(2, 4, LENGTH), gpu.put(X[:4])
    with cupy.cuda.Stream(non_blocking=True) as stream:
        server.layer(x, server.cache, step)
        stream.begin_capture()
        out = server.layer(x, server.cache, step)
        graph = stream.end_capture()
        for first in range(250, 262, 3):
            server.manager.advance({"a": 3}, into=step)
            x.set(X[first : first + 4])
            graph.launch()
            assert_close(out[:3], expected(ratio)[first : first + 3], EXACT)


@each_kind
@pytest.mark.parametrize(
    ("dtype", "format", "weights", "error"),
    [
        ("bfloat16", None, None, 0.03),
        ("float16", None, None, 0.004),
        ("bfloat16", "fp8_v4", None, 0.1),
        ("bfloat16", "fp8_v4", "fp8", 0.2),
    ],
)
def test_other_types(place, ratio, dtype, format, weights, error):
    """Beside the output's size. A sharp softmax magnifies the rounding of rows. All rows are selected."""
    layer, want = v4_layer(ratio, place.device, dtype, weights, index_topk=128), formula(ratio, X[:270], index_topk=128)
    formats = {"format": format, "index_format": format and "fp8_index"}
    assert rms(run(layer, place, X[:270], [200, 250, 253], **formats) - want) < error * rms(want)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_attention_that_normalises_the_queries_gives_what_a_pass_before_it_does(gpu, monkeypatch, dtype):
    """The test's eps is large enough to show if it were left out."""
    layers = [v4_layer(128, gpu.device, dtype) for _ in range(2)]
    within = run(layers[0], gpu, X[:270], [200, 269], format="fp8_v4")
    monkeypatch.setattr("cupymla.ops.rings.attention_normalises", lambda *_: False)
    before = run(layers[1], gpu, X[:270], [200, 269], format="fp8_v4")
    assert rms(within - before) < 0.02 * rms(before)


@pytest.mark.parametrize("fp8_queries", [False, True])
def test_the_selection_on_fp8_keys_is_nearly_the_exact_one(place, fp8_queries):
    def selection(layer, place, **keywords):
        cache = layer.new_cache(2, 256, index_format="fp8_index" if keywords else None)
        step = BlockManager(cache).advance({0: LENGTH})
        return get(layer(place.put(X, layer.dtype), cache, step, return_selection=True, **keywords)[1])

    exact = selection(v4_layer(4, "cpu"), Place("cpu"))
    got = selection(v4_layer(4, place.device, "bfloat16"), place, fp8_queries=fp8_queries)
    assert ((got >= 0).sum(1) == np.minimum(np.arange(1, LENGTH + 1) // 4, 24)).all()
    assert np.mean([np.isin(ours, theirs).mean() for ours, theirs in zip(got[200:], exact[200:], strict=True)]) > 0.95


@pytest.mark.parametrize("page_size", [64, 256])
def test_a_sequence_of_v4_flash_takes_little_more_than_its_rows(page_size):
    tokens, taken, least = 2**17, 0, 0
    for ratio, layers in ((0, 2), (4, 21), (128, 20)):
        cache = v4_layer(ratio, "cpu", "bfloat16").new_cache(
            tokens // page_size, page_size, "fp8_v4", index_format="fp8_index", num_states=1
        )
        BlockManager(cache).advance({0: tokens})
        taken += layers * cache.nbytes
        least += layers * (128 * 584 + (ratio and tokens // ratio * (584 + 132 * (ratio == 4))))
    assert least < taken < 1.1 * least


def test_copies(place):
    server = Server(place, 4)
    server.step(a=X[:250])
    for other in (copy.deepcopy(server), pickle.loads(pickle.dumps(server)), server):
        assert_close(other.step(a=X[250:260])[0], expected(4)[250:260], EXACT)


def test_layers_of_every_kind_share_a_manager(place, tmp_path):
    layers = [*(v4_layer(ratio, place.device) for ratio in RATIOS), random_layer(tmp_path, place.device, "float32")]
    manager = BlockManager(*(caches := [layer.new_cache(5) for layer in layers]))
    for first, end in ((0, 200), (200, 260)):
        step = manager.advance({0: end - first})
        for ratio, layer, cache in zip(RATIOS, layers, caches, strict=False):
            assert_close(layer(place.put(X[first:end]), cache, step), expected(ratio)[first:end], EXACT)
    assert_close(layers[3](place.put(np.zeros((60, 320), "f")), caches[3], step), 0)


def test_bad_input(place, tmp_path):
    server, x = Server(place, 4, num_states=1), place.put(X[:3])
    layer, cache, step = server.layer, server.cache, server.manager.advance({0: 3})
    plain = place.cache(40, 32, rope_dim=0, format="float32")
    heavy, q = v4_layer(128, place.device), place.put(np.zeros((3, 4, 512), "f"))
    for words, call in {
        "page_size: expected a multiple of the 4 tokens": lambda: layer.new_cache(4, 30),
        "rollback: expected": lambda: layer.new_cache(4, rollback=-1),
        "num_states: expected": lambda: layer.new_cache(4, num_states=0),
        "same num_states": lambda: BlockManager(*(layer.new_cache(4, num_states=each) for each in (1, 2))),
        "this layer's new_cache, got one without a window": lambda: layer(x, plain, step),
        "this layer's new_cache, got one for another layer": lambda: heavy(x, cache, step),
        "BlockManager that was given this cache": lambda: layer(x, layer.new_cache(40, 32), step),
        "x: expected the step's 3 tokens": lambda: layer(place.put(X[:4]), cache, step),
        "selection: expected None": lambda: layer(x, cache, step, selection=[[0]] * 3),
        "fp8_queries: expected False": lambda: layer(x, cache, step, fp8_queries=True),
        "a compressed cache": lambda: cupymla.decode(q, None, cache, step.block_table, step.seq_lens, scale=1),
        "got a compressed cache": lambda: random_layer(tmp_path, place.device)(x, cache, step),
    }.items():
        with pytest.raises(ValueError, match=words):
            call()
    with pytest.raises(OutOfPages, match="num_states"):
        server.manager.advance({1: 1})
    assert_close(layer(x, cache, step), expected(4)[:3], EXACT)
