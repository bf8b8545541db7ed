"""MLALayer against each family's own attention in transformers."""

import numpy as np
import pytest

from cupymla import BlockManager, MLALayer
from cupymla.runtime.toolkit import cupy
from tests import checkpoints
from tests.checkpoints import MODELS, ORIGINAL, Sequence
from tests.support import assert_close, get, rms

TURNS = [
    {"a": 40, "b": 5},
    *[{"b": 1, "a": 1}] * 10,  # a passes the original length, and b does not
    {"a": 1, "c": 100, "b": 3},
    {"b": 70, "a": 0, "c": 1},
    {"a": 4, "b": 4, "c": 4},
]


def inputs(dtype):
    rng = np.random.default_rng(0)
    return [{key: rng.standard_normal((count, 160)).astype(dtype) for key, count in turn.items()} for turn in TURNS]


def theirs(name, turns, dtype="float32"):
    sequences = {key: Sequence(*checkpoints.build(name), dtype) for key in "abc"}
    outs = [np.concatenate([sequences[key](x) for key, x in turn.items() if len(x)]) for turn in turns]
    assert sequences["c"].sharpness > 0.2 and sequences["a"].length > ORIGINAL
    return outs


def run(place, layer, name, format=None):
    """Our output and the model's in float32, for each turn."""
    cache, turns = layer.new_cache(32, 16, format), inputs(layer.dtype)
    manager = BlockManager(cache)
    for counts, turn, want in zip(TURNS, turns, theirs(name, turns), strict=True):
        out = layer(place.put(np.concatenate(list(turn.values()))), cache, manager.advance(counts))
        assert out.dtype == np.dtype(layer.dtype)
        yield get(out).astype(np.float64), want


@pytest.mark.parametrize("name", MODELS)
def test_every_family_in_float32(place, saved, name):
    layer = MLALayer.from_pretrained(saved(name), 1, device=place.device)
    assert (layer.dtype, layer.hidden_size) == ("float32", 160)
    assert layer.scale == pytest.approx(checkpoints.build(name)[1].scaling)
    for got, want in run(place, layer, name):
        assert_close(got, want, 2e-4)


@pytest.mark.parametrize("name", MODELS)
def test_every_family_in_16_bits(place, saved, name):
    dtype = "float16" if "V3" in name else "bfloat16"
    layer = MLALayer.from_pretrained(saved(name), 1, dtype=dtype, device=place.device)
    for (got, want), plain in zip(run(place, layer, name), theirs(name, inputs(dtype), dtype), strict=True):
        assert rms(got - want) <= 2 * rms(plain - want)


@pytest.mark.parametrize(
    ("name", "int8", "format", "allowed"),
    [
        ("DeepSeek-V3", "w_uq", None, 0.04),
        ("DeepSeek-V2-Lite", "all", "int8_grouped", 0.06),
        ("Mistral Small 4", "all", None, 0.07),
        ("DeepSeek-V3", None, "fp8_grouped", 0.1),
    ],
)
def test_quantised(place, saved, name, int8, format, allowed):
    layer = MLALayer.from_pretrained(saved(name), 1, dtype="bfloat16", device=place.device, int8=int8)
    for got, want in run(place, layer, name, format):
        assert rms(got - want) < allowed * rms(want)


def test_a_tree_gives_each_branch_its_own_chain(place, saved, rng):
    layer = MLALayer.from_pretrained(saved("DeepSeek-V3"), 1, device=place.device)
    cache, x = layer.new_cache(8, 16), rng.standard_normal((26, 160), np.float32)
    manager = BlockManager(cache)
    layer(place.put(x[:20]), cache, manager.advance({0: 20}))
    got = get(layer(place.put(x[20:]), cache, manager.advance({0: 6}, parents=[[-1, 0, 0, 1, 2, 4]])))
    for branch in ([0, 1, 3], [0, 2, 4, 5]):
        want = Sequence(*checkpoints.build("DeepSeek-V3"))(np.concatenate([x[:20], x[20:][branch]]))
        assert_close(got[branch], want[20:], 2e-4)


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_other_libraries(place, saved, rng, library):
    module = pytest.importorskip(library)
    if place.on_gpu and not (module.cuda.is_available() if library == "torch" else module.default_backend() == "gpu"):
        pytest.skip(f"needs {library} with CUDA")
    layer = MLALayer.from_pretrained(saved("Youtu-LLM"), 1, device=place.device)
    cache, theirs = layer.new_cache(8), Sequence(*checkpoints.build("Youtu-LLM"))
    manager = BlockManager(cache)
    for count in (70, 0, 1):
        x = rng.standard_normal((count, 160), np.float32)
        if library == "torch":
            given = module.tensor(x, device=place.device)
        else:
            given = module.device_put(x, module.devices("gpu" if place.on_gpu else "cpu")[0])
        out = layer(given, cache, manager.advance({0: count}))
        assert type(out) is type(given)
        assert_close(out, theirs(x) if count else x, 2e-4)


@pytest.mark.parametrize("name", ["MiniCPM3", "V3, biases, half-split"])
def test_a_captured_step_replays_at_other_lengths(gpu, saved, rng, name):
    layer = MLALayer.from_pretrained(saved(name), 1, dtype="bfloat16", device="cuda", int8="all")
    cache = layer.new_cache(64, 16)
    manager = BlockManager(cache)

    def tokens(count):
        return gpu.put(rng.standard_normal((count, 160)), "bfloat16")

    with cupy.cuda.Stream() as stream:
        layer(tokens(300), cache, manager.advance({"long": 200, "other": 100}))
        layer(tokens(10), cache, manager.advance({0: 7, 1: 3}))
        step, x = manager.advance({0: 1, 1: 2}), tokens(3)
        fields = ("seq_lens", "cu_q_lens", "slots", "positions")
        fixed = type(step)(cupy.zeros((2, 16), np.int32), *(getattr(step, name).copy() for name in fields), None)
        stream.begin_capture()
        out = layer(x, cache, fixed)
        graph = stream.end_capture()

        step, x[...] = manager.advance({"long": 2, "other": 1}), tokens(3)
        fixed.block_table[:, :13] = step.block_table[:, :13]
        for name in fields:
            getattr(fixed, name)[...] = getattr(step, name)
        graph.launch()
        assert_close(out, layer(x, cache, step))


def test_bad_calls_write_nothing(place, saved):
    layer = MLALayer.from_pretrained(saved("Youtu-LLM"), device=place.device)
    cache, x = layer.new_cache(2), place.put(np.ones((3, 160), np.float32))
    good = {"x": x, "cache": cache, "step": BlockManager(cache).advance({0: 3})}
    for name, bad in (
        ("x", x[:2]),
        ("x", x[None]),
        ("x", x.astype(np.float16)),
        ("step", None),
        ("cache", place.cache(2, rope_dim=32)),
    ):
        with pytest.raises((TypeError, ValueError), match=f"^{name}:"):
            layer(**{**good, name: bad})
    assert_close(cache.latent, 0)
