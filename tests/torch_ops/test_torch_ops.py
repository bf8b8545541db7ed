"""The custom operators, compiled and captured, against the plain calls."""

import copy
import gc
import itertools
import weakref

import numpy as np
import pytest

import cupymla
from tests.prologs import Model
from tests.runtime.test_arrays import both_sides, to_torch
from tests.support import BF16, FORMATS, Batch, Place, assert_close, get

torch = pytest.importorskip("torch")
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

from cupymla import torch_ops  # noqa: E402


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture
def addresses(monkeypatch):
    """Of the caches' memory, as the operators that ran were given it."""
    seen, cache_at = set(), cupymla.kvcache.borrowed.cache_at
    monkeypatch.setattr(cupymla.kvcache.borrowed, "cache_at", lambda *given: seen.update(given[1]) or cache_at(*given))
    return seen


def compiled(function, backend="aot_eager", **settings):
    return torch.compile(function, backend=backend, fullgraph=True, **settings)


def random(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def assert_same(got, want):
    assert type(got) is type(want)
    for one, other in zip(tree_leaves(got), tree_leaves(want), strict=True):
        assert (one is None) == (other is None)
        if other is not None:
            assert (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device)
            assert_close(one, other)


def calls(device):
    """By name, a call of each operator through a module, with new memory for what it writes to."""
    torch.manual_seed(1)
    put = lambda values, dtype=torch.int32: torch.tensor(values, dtype=dtype, device=device)  # noqa: E731
    cache = torch_ops.PagedCache.from_rows(pool := random(device, 4, 64, 576))
    keys = torch_ops.PagedCache.from_rows(random(device, 4, 64, 128), latent_dim=128)
    q, q_rope = random(device, 4, 16, 576).split([512, 64], -1)
    rows, rope = random(device, 3, 576).split([512, 64], -1)
    table, lens, totals = put([[2, 0], [3, 1]]), put([70, 9]), put([0, 3, 4])
    forked = put([[2, 0], [2, 1]])
    masks, slots = put([1, 3, 5, 1], torch.int64), put([[5, -1, 200], [1, 2, 3], [9, 9, 0], [-1, -1, -1]])
    heads, kv, w_uk = random(device, 4, 16, 128), random(device, 7, 16, 2, 128), random(device, 16, 128, 512) / 16
    lse, out = random(device, 4, 16, dtype=torch.float32), random(device, 16, 4, 512).transpose(0, 1)
    logits, seeds = random(device, 6, 50, dtype=torch.float32), put([7, 8], torch.int64)
    candidates, parents = put([[1, 2, 3], [4, 5, 6]]), put([[-1, 0, 0], [-1, 0, 1]])
    words = put([[-7, 12345]] * 6)
    extra = torch_ops.PagedCache.from_rows(random(device, 50, 5, 576))
    fp8_rows, fp8_heads = (each.to(torch.float8_e4m3fn) for each in (random(device, 4, 64, 128), heads))
    fp8_keys, counts = torch_ops.PagedCache.from_rows(fp8_rows, latent_dim=128), put([3, 1, 2, 0])
    model = Model(int8=("uq",))
    weights = torch_ops.PrologWeights(**{name: to_torch(each, device) for name, each in model.arrays.items()})
    x, cos, sin = (to_torch(each, device) for each in model.tokens(3))
    return {
        "write": lambda m: (m.PagedCache.write(cache, rows, rope, slots[0]), pool.clone()),
        "prolog": lambda m: (m.prolog(x, weights, cos, sin, cache, slots[0]), pool.clone()),
        "decode": lambda m: m.decode(q, q_rope, cache, table, lens, scale=0.1),
        "decode, tree": lambda m: m.decode(
            q, q_rope, cache, table, lens, scale=1, cu_q_lens=totals, tree_mask=masks, out=out
        ),
        "decode, lists": lambda m: m.decode(
            q, q_rope, cache, [[2, 0], [3, 1]], (70, 9), scale=0.1, tree_mask=[1, 2**64 - 1, 1, 2]
        ),
        "decode, prefix": lambda m: m.decode(q, q_rope, cache, forked, lens + 58, scale=0.1, shared_prefix=64),
        "decode, invariant": lambda m: m.decode(q, q_rope, cache, table, lens, scale=0.1, batch_invariant=True),
        "sparse_decode": lambda m: m.sparse_decode(q, q_rope, cache, slots, scale=0.1),
        "sparse_decode, two caches": lambda m: m.sparse_decode(
            q, q_rope, cache, slots, scale=0.1, out=out, lens=counts, sinks=lse[0], extra_cache=extra,
            extra_slots=slots[:, 1:], extra_lens=[0, 2, 1, 0], batch_invariant=True,
        ),
        "sparse_decode, one cache twice": lambda m: m.sparse_decode(
            q, q_rope, cache, slots, scale=0.1, extra_cache=cache, extra_slots=slots + 1
        ),
        "attention": lambda m: m.attention(heads, kv[:, :, 0], kv[:, :, 1], totals, [0, 2, 7], scale=0.1, causal=False),
        "merge_states": lambda m: m.merge_states(q, lse, out, -lse, cu_q_lens=totals, ops=[1, 2]),
        "prefill": lambda m: m.prefill(
            heads, q_rope, w_uk, w_uk.mT, cache, table, [70, 9], np.array([0, 3, 4]), scale=0.1, budget=50
        ),
        "select_top_k": lambda m: m.select_top_k(logits[:2], 12, lens=lens - 20 * (lens > 50)),
        "select_slots": lambda m: m.select_slots(heads, lse, keys, table, lens, 12, cu_q_lens=totals),
        "select_slots, rounded": lambda m: m.select_slots(heads, lse, fp8_keys, table, lens, 12, fp8_queries=True),
        "select_slots, fp8": lambda m: m.select_slots(fp8_heads, lse, fp8_keys, table, lens, 12),
        "adjust_logits": lambda m: m.adjust_logits(
            logits, prompt_tokens=table, output_tokens=candidates, repetition_penalty=[1.5, 2], frequency_penalty=0.5,
            bias=(forked, lse[:2, :2]), bitmask=words,
        ),
        "adjust_logits, in place": lambda m: (
            m.adjust_logits(logits, output_tokens=[[1, -1, 2]] * 2, presence_penalty=2, out=logits), logits.clone()
        ),
        "logprobs": lambda m: m.logprobs(logits.view(2, 3, 50), candidates, top=4),
        "logprobs, no tokens": lambda m: m.logprobs(logits, top=2),
        "logprobs, a list": lambda m: m.logprobs(logits, [0, 1, -1, 3, 4, 49]),
        "sample, some seeds": lambda m: m.sample(logits, temperature=[1, 0], seeds=[2**64 - 5, None]),
        "softmax": lambda m: m.softmax(logits, [0.5, 2], top_k=5, top_p=0.9),
        "sample": lambda m: m.sample(logits, temperature=0.7, seeds=seeds, offsets=3, return_logprobs=True),
        "sample, one seed": lambda m: m.sample(logits.view(2, 3, 50), seeds=2**64 - 5, min_p=0.01),
        "accept": lambda m: m.accept(candidates, logits, temperature=5, seeds=seeds, greedy=[True, False]),
        "accept, tree": lambda m: m.accept(
            candidates, logits, uniforms=0.01, prefix_lens=lens, parents=parents, return_logprobs=True
        ),
    }  # fmt: skip


NAMES = list(calls("cpu"))


@both_sides
@pytest.mark.parametrize("name", NAMES)
def test_compiled_calls_equal_plain_ones(device, name):
    want = calls(device)[name](cupymla)
    assert_same(calls(device)[name](torch_ops), want)
    assert_same(compiled(calls(device)[name], dynamic=True)(torch_ops), want)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "cupymla":
            self.calls.append((operator, arguments))
        return operator(*arguments, **keywords or {})


def opcheck(function, *arguments):
    with Recorder() as recorder:
        function(*arguments)
    ((operator, arguments),) = recorder.calls
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
    return operator


@pytest.mark.parametrize("name", [name for name in NAMES if "," not in name or "tree" in name or "two" in name])
def test_opcheck(name):
    assert opcheck(calls("cpu")[name], torch_ops).__name__ == f"{name.split(',')[0]}.default"


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "unsafe"), [("decode", False), ("decode, lists", True), ("prefill", True)])
def test_calls_that_read_the_host_stay_out_of_the_compilers_graphs(name, unsafe):
    assert (torch.Tag.cudagraph_unsafe in opcheck(calls("cuda")[name], torch_ops).tags) == unsafe


@both_sides
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_fused_and_in_parts(rng, device, format):
    batch = Batch(Place("cpu"), rng, [70, 3], format=format, scale=0.5)
    want = batch.expected()
    parts = [
        None if each is None else to_torch(each, device)[:, :, None]
        for each in (batch.cache.latent, batch.cache.rope, batch.cache.scales)
    ]
    fused = torch_ops.PagedCache(batch.cache.num_pages, 64, format=format, scale=0.5, device=device)
    for target, source in zip((fused.latent, fused.rope, fused.scales), parts, strict=True):
        if source is not None:
            target.copy_(source[:, :, 0])
    q = batch.halves(to_torch(batch.q, device))
    for cache in (fused, torch_ops.PagedCache.from_parts(*parts, scale=0.5)):
        assert cache.format == format
        out, lse = torch_ops.decode(*q, cache, batch.table, batch.lengths, scale=batch.scale)
        assert_close(out, want[0], 5e-2)
        assert_close(lse, want[1], 5e-2)


@both_sides
@pytest.mark.parametrize("page_size", [1, 3, 64])
@pytest.mark.parametrize(("format", "width"), [("fp8_v4", 512), ("fp8_index", 128)])
def test_formats_whose_scales_lie_apart(device, format, width, page_size):
    settings = {"format": format, "latent_dim": width, "device": device}
    plain, cache = (each.PagedCache(3, page_size, **settings) for each in (cupymla, torch_ops))
    rows, q = random(device, 3 * page_size, width), random(device, 1, 4, width)
    slots = torch.arange(len(rows), device=device)
    table, lens = torch.tensor([[2, 0, 1]], device=device), torch.tensor([len(rows)], device=device)

    def run(module, cache):
        cache.write(rows, None, slots)
        return module.decode(q, None, cache, table, lens, scale=0.1)

    want = run(cupymla, plain)
    assert_same(compiled(run)(torch_ops, cache), want)
    assert_same(torch_ops.decode(q, None, copy.deepcopy(cache), table, lens, scale=0.1), want)
    assert cache.latent.stride() == plain.latent.strides


def overwrite(cache, rows, q, table, lens, out):
    """Each read sees the write before it, and not the one after, though its result is used only at the end."""
    means = []
    for value in (1, 2, 3):
        cache.write(rows * value, None, table[0] * 64)
        means.append(torch_ops.decode(q, None, cache, table, lens, scale=1.0)[0])
    torch_ops.decode(q, None, cache, table, lens, scale=1.0, out=out[:, 16:])
    cache.write(rows * 4, None, table[0] * 64)  # which nothing here reads
    return means[0] + 8 * means[1] + 64 * means[2]


@both_sides
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_writes_are_kept_in_order_and_in_place(device, backend, addresses):
    pool = torch.zeros(3, 2, 64, 512, dtype=torch.bfloat16, device=device)
    cache, out = torch_ops.PagedCache.from_rows(pool[:, 1]), pool.new_zeros(1, 32, 512)
    table, lens = torch.tensor([[2]], device=device), torch.tensor([1], device=device)
    got = compiled(overwrite, backend)(cache, pool.new_ones(1, 512), pool.new_zeros(1, 16, 512), table, lens, out)
    assert_close(got, 1 + 8 * 2 + 64 * 3)
    assert_close(out, np.repeat([0, 3], 16)[:, None])
    assert_close(pool[2, 1, 0], 4)
    assert pool.float().sum() == 4 * 512
    if backend == "inductor":  # aot_eager copies whatever is written
        assert addresses == {pool.data_ptr()}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_one_compiled_function_on_views_of_one_pool(mode):
    @compiled
    def write(caches, rows):
        for cache in caches:
            cache.write(rows[:, :16], rows[:, 16:], [0])

    with mode():
        pool = torch.zeros(1, 3, 2, 4, 32)
        for layer in range(3):
            fused, parts = pool[:, layer].unbind(1)
            from_rows, from_parts = torch_ops.PagedCache.from_rows, torch_ops.PagedCache.from_parts
            write([from_rows(fused, latent_dim=16), from_parts(*parts.split(16, -1))], torch.full((1, 32), layer + 1.0))
    assert_close(pool[0, :, :, 0], np.reshape([1, 2, 3], (3, 1, 1)))
    assert not pool[:, :, :, 1:].any()


def test_torchs_own_reads_and_writes_of_the_pool_are_in_order():
    pool, q = torch.zeros(1, 2, 4, 512), torch.zeros(1, 1, 512)
    cache = torch_ops.PagedCache.from_rows(pool[:, 1])

    def step():
        pool[0, 1, 0] = 3
        out, _ = torch_ops.decode(q, None, cache, [[0]], [1], scale=1)
        cache.write(out[0] + 1, None, [1])
        return pool[0, 1, :2].sum(0)

    assert_close(compiled(step)(), 7)


def test_scales_of_any_type():
    cache, q = torch_ops.PagedCache.from_rows(random("cpu", 1, 4, 512)), random("cpu", 1, 2, 512)

    def decode(m, scale):
        return m.decode(q, None, cache, [[0]], [3], scale=scale)

    for scale in (0.25, 1, np.float64(0.5), np.float64(0.125)):
        assert_same(compiled(decode)(torch_ops, scale), decode(cupymla, scale))


def test_results_may_overwrite_inputs():
    cache, table, lens = torch_ops.PagedCache.from_rows(random("cpu", 2, 64, 576)), [[0], [1]], [30, 50]

    def halves(m, q, q_rope):
        out, lse = m.decode(q, q_rope, cache, table, lens, scale=0.1)
        _, other = m.decode(q, q_rope, cache, table[::-1], lens, scale=0.1, out=q)
        m.merge_states(out, lse, q, other, out=out, lse_out=lse)
        return out, lse, q

    q, q_rope = random("cpu", 2, 4, 512), random("cpu", 2, 4, 64)
    assert_same(compiled(halves)(torch_ops, q.clone(), q_rope), halves(cupymla, q.clone(), q_rope))


@both_sides
def test_fresh_draws_are_torchs(device):
    twice = compiled(lambda logits: (torch_ops.sample(logits), torch_ops.sample(logits)))
    logits, draws = torch.zeros(8, 1000, device=device), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append([each.tolist() for each in twice(logits)])
    assert draws[0] == draws[1] != draws[2] and draws[0][0] != draws[0][1]


@both_sides
def test_equal_calls_draw_apart_for_the_requests_without_a_seed(device):
    twice = compiled(lambda logits: [torch_ops.sample(logits, seeds=[3] + [None] * 7) for _ in range(2)])
    first, second = (each.tolist() for each in twice(torch.zeros(8, 1000, device=device)))
    assert first[0] == second[0] and first[1:] != second[1:]


class Block(torch.nn.Module):
    def __init__(self, layer, format=None):
        super().__init__()
        self.layer, self.cache = layer, layer.new_cache(16, 16, format)

    def forward(self, x, step, selection=None):
        out, selection = self.layer(x * 2, self.cache, step, selection=selection, return_selection=True)
        return out / 2, selection  # which is exact, however it is fused


def stacks(saved, name, layers, device, format=None):
    """The same layers twice, in torch_ops and plain, each with its manager."""
    for module in (torch_ops, cupymla):
        load = module.MLALayer.from_pretrained
        blocks = [Block(load(saved(name), layer, dtype="bfloat16", device=device), format) for layer in layers]
        yield blocks, cupymla.BlockManager(*(block.cache for block in blocks))


def through(blocks, x, step):
    selection = None
    for block in blocks:
        x, selection = block(x, step, selection)
    return x, selection if selection is None else selection.sort().values


TURNS = [{"a": 70, "b": 5}, {"a": 1, "b": 1}, {"a": 1, "b": 3, "c": 2}, {"c": 30, "a": 1}]


@both_sides
@pytest.mark.parametrize(("name", "layers"), [("DeepSeek-V3", (0, 1)), ("GLM-5", (1, 2))])
def test_layers(saved, device, name, layers):
    (ours, manager), (plain, plain_manager) = stacks(saved, name, layers, device)
    run = compiled(through, dynamic=True)
    for turn in TURNS:
        x = random(device, sum(turn.values()), 160)
        assert_same(run(ours, x, manager.advance(turn)), through(plain, x, plain_manager.advance(turn)))
    if device == "cpu":
        opcheck(ours[0], random(device, 2, 160), manager.advance(TURNS[1]))


@torch.fx.experimental._config.patch(use_duck_shape=False)  # which would tie sizes that are equal by chance
def test_one_compilation_serves_every_layer_and_size(saved):
    (ours, manager), (plain, plain_manager) = stacks(saved, "DeepSeek-V3", (0, 1, 1, 0), "cpu")
    counter = CompileCounterWithBackend("aot_eager")
    for block in ours:
        block.compile(backend=counter, fullgraph=True, dynamic=True)
    for turn in ({"a": 40, "b": 16}, {"a": 1, "b": 1}, {"a": 1, "b": 2, "c": 4}):
        x = random("cpu", sum(turn.values()), 160)
        assert_same(through(ours, x, manager.advance(turn)), through(plain, x, plain_manager.advance(turn)))
    assert counter.frame_count == 1


@both_sides
def test_a_whole_step_in_inductor(saved, device, addresses):
    """On a GPU, in the compiler's own CUDA graphs, of which the prompts must stay out."""
    (ours, manager), (plain, plain_manager) = stacks(saved, "DeepSeek-V3", (0, 1), device, "fp8_grouped")

    def step(m, blocks, x, step, seeds):
        hidden = through(blocks, x, step)[0]
        return hidden, m.sample(hidden[-2:], temperature=0.8, top_k=20, seeds=seeds)

    run = compiled(step, "inductor", mode="reduce-overhead" if device == "cuda" else None)
    fixed = [each.fixed_step(2, 2, 128) for each in (manager, plain_manager)]
    prompts = [{"a": 66, "b": 2}, {"a": 2, "b": 66}, {"a": 1, "b": 67}]  # a graph replays at its third call
    for number, turn in enumerate(prompts + [{"a": 1, "b": 1}] * 4):
        x, seeds = random(device, sum(turn.values()), 160), torch.tensor([number, 9], device=device)
        into = fixed if len(x) == 2 else (None, None)
        addresses.clear()
        got = run(torch_ops, ours, x, manager.advance(turn, into=into[0]), seeds)
        assert_same(got, step(cupymla, plain, x, plain_manager.advance(turn, into=into[1]), seeds))
        for each, key in itertools.product((manager, plain_manager), "ab" if turn in prompts[:2] else ""):
            each.free(key)
    assert addresses == ({block.cache.latent.data_ptr() for block in ours} if device == "cpu" else set())


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_capture(saved, wrap):
    (ours, manager), (plain, plain_manager) = stacks(saved, "DeepSeek-V3", (0, 1), "cuda")
    fixed, plain_fixed = (each.fixed_step(3, 70, 128) for each in (manager, plain_manager))
    x, run, graph = random("cuda", 70, 160), wrap(through), torch.cuda.CUDAGraph()
    run(ours, x, fixed)
    with torch.cuda.graph(graph):
        out, _ = run(ours, x, fixed)
        drawn = torch_ops.sample(out * 0)
    draws = set()
    for turn in ({"a": 60, "b": 5}, {"a": 1, "b": 1, "c": 9}):
        x.normal_()
        manager.advance(turn, into=fixed)
        graph.replay()
        assert_same(out, through(plain, x, plain_manager.advance(turn, into=plain_fixed))[0])
        draws.add(tuple(drawn.tolist()))
    assert len(draws) == 2


def test_results_are_outside_autograd():
    cache, q = torch_ops.PagedCache(1, 4, rope_dim=0, device="cpu"), random("cpu", 1, 2, 512).requires_grad_()

    def step(q):
        cache.write(q[0], None, [0, 1])
        return torch_ops.decode(q, None, cache, [[0]], [2], scale=0.1)

    assert not any(each.requires_grad for each in (*step(q), *compiled(step)(q), cache.latent))


def test_calls_keep_no_memory_alive():
    pool = random("cpu", 1, 4, 512)
    torch_ops.decode(pool, None, torch_ops.PagedCache.from_rows(pool), [[0]], [2], scale=0.1)
    alive = weakref.ref(pool)
    del pool
    gc.collect()
    assert alive() is None


def test_bad_input():
    cache, q = torch_ops.PagedCache(1, 4, rope_dim=0, device="cpu"), random("cpu", 1, 2, 512)
    for error, message, arguments in [
        (TypeError, "q_latent: expected a torch tensor, got ndarray", (get(q).astype(BF16), cache, [2])),
        (TypeError, "cache: expected a torch_ops.PagedCache, got a cupymla", (q, Place("cpu").cache(1), [2])),
        (TypeError, "seq_lens: expected a torch tensor, a NumPy array or a list", (q, cache, "2")),
        (TypeError, "seq_lens: expected an array or list of integers", (q, cache, None)),
        (ValueError, "q_latent: expected shape", (q[0], cache, [2])),
        (ValueError, "seq_lens: expected values from 0 to 4", (q, cache, [5])),
    ]:
        with pytest.raises(error, match=message):
            torch_ops.decode(arguments[0], None, arguments[1], [[0]], arguments[2], scale=1)
    with pytest.raises(ValueError, match="shared_prefix: expected 0 if batch_invariant"):
        torch_ops.decode(q, None, cache, [[0]], [2], scale=1, shared_prefix=1, batch_invariant=True)
    with pytest.raises(TypeError, match=r"extra_cache: expected a torch_ops\.PagedCache"):
        torch_ops.sparse_decode(q, None, cache, [[0]], scale=1, extra_cache=Place("cpu").cache(1), extra_slots=[[0]])
    with pytest.raises(ValueError, match="slots: expected values under 4"):
        compiled(lambda rows: cache.write(rows, None, [0, 4]))(q[0])
    assert not cache.latent.any()


@pytest.mark.parametrize(("where", "overload"), [("cuda", "default"), ("cpu", "host")])
def test_a_requests_settings_on_the_host_keep_sampling_out_of_the_compilers_graphs(where, overload):
    """A replay would go on with the temperatures that it was captured with."""
    called = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            called.append(str(function))
            return function(*arguments, **keywords or {})

    with torch._subclasses.FakeTensorMode(), Noting():
        torch_ops.softmax(torch.empty(2, 9, device="cuda"), torch.empty(2, device=where))
    assert [each for each in called if "cupymla" in each] == [f"cupymla.softmax.{overload}"]
