"""DeepSeek-V3.2's and GLM-5's layers against transformers."""

import shutil

import numpy as np
import pytest

from cupymla import BlockManager, MLALayer
from cupymla.runtime.toolkit import cupy
from tests import checkpoints
from tests.checkpoints import SPARSE_MODELS, TOP_K, Sequence
from tests.support import assert_close, get, rms

TURNS = [
    {"a": TOP_K - 3, "b": 5},
    *[{"a": 1, "b": 1}] * 5,  # a comes to the number that is selected, and passes it
    {"c": 150, "a": 1, "b": TOP_K - 10},
    {"b": 80, "c": 1},
    {"a": 3, "b": 3, "c": 3},
]


def turns(rng, dtype="float32"):
    return [
        (counts, {key: rng.standard_normal((n, 160)).astype(dtype) for key, n in counts.items()}) for counts in TURNS
    ]


def packed(parts):
    return np.concatenate(list(parts))


@pytest.mark.parametrize("name", SPARSE_MODELS)
def test_below_at_and_above_the_number_selected(place, saved, rng, name):
    layer = MLALayer.from_pretrained(saved(name), 1, device=place.device)
    cache, theirs = layer.new_cache(32, 16), {key: Sequence(*checkpoints.build(name)) for key in "abc"}
    manager = BlockManager(cache)
    for counts, parts in turns(rng):
        got = layer(place.put(packed(parts.values())), cache, manager.advance(counts))
        assert_close(got, packed(theirs[key](x) for key, x in parts.items()), 2e-4)


def test_a_prompt_that_is_selected_whole(place, saved, rng, tmp_path):
    folder, x = shutil.copytree(saved("DeepSeek-V3.2"), tmp_path / "copy"), rng.standard_normal((104, 160), np.float32)
    checkpoints.rewrite_config(folder, lambda config: config | {"index_topk": 100})
    layer, theirs = (
        MLALayer.from_pretrained(folder, 1, device=place.device),
        Sequence(*checkpoints.build("DeepSeek-V3.2")),
    )
    theirs.attention.indexer.index_topk, cache = 100, layer.new_cache(2)
    manager = BlockManager(cache)
    for part in np.split(x, [100]):
        assert_close(layer(place.put(part), cache, manager.advance({0: len(part)})), theirs(part), 2e-4)


def test_a_shared_layer_takes_the_selection_of_the_one_before(place, saved, rng):
    full, shared = (MLALayer.from_pretrained(saved("GLM-5"), index, device=place.device) for index in (1, 2))
    caches, model = [each.new_cache(32, 16) for each in (full, shared)], checkpoints.build("GLM-5")[0]
    theirs = {key: [Sequence(model, model.model.layers[index].self_attn) for index in (1, 2)] for key in "abc"}
    manager = BlockManager(*caches)
    assert shared.needs_selection and not full.needs_selection and caches[1].index_keys is None
    for counts, parts in turns(rng):
        x, step, want = place.put(packed(parts.values())), manager.advance(counts), []
        _, selection = full(x, caches[0], step, return_selection=True)
        for key, part in parts.items():
            theirs[key][0](part)
            want.append(theirs[key][1](part, prev_topk_indices=theirs[key][0].selection[0]))
        assert_close(shared(x, caches[1], step, selection=selection), packed(want), 2e-4)
    for message, call in {
        "selection: expected an earlier layer's": lambda: shared(x, caches[1], step),
        "selection: expected None": lambda: full(x, caches[0], step, selection=selection),
        "selection: expected shape": lambda: shared(x, caches[1], step, selection=selection[1:]),
        "cache: expected one from this layer's new_cache": lambda: full(x, caches[1], step),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("pattern", [{"index_topk_pattern": "FFS"}, {"index_topk_freq": 2}])
def test_the_other_spellings_of_shared_layers(saved, tmp_path, pattern):
    folder = shutil.copytree(saved("GLM-5"), tmp_path / "copy")
    checkpoints.rewrite_config(folder, lambda config: config | {"indexer_types": None} | pattern)
    assert [MLALayer.from_pretrained(folder, index, device="cpu").needs_selection for index in range(3)] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("int8", "format", "index_format", "allowed"),
    [(None, None, None, 0.03), ("all", "fp8_grouped", "fp8_grouped", 0.15), (None, "int8_grouped", "fp8", 0.06)],
)
def test_in_bfloat16(place, saved, rng, int8, format, index_format, allowed):
    """Rounding swaps a few keys at the edge of the selection, so the outputs are compared by the median token."""
    layer = MLALayer.from_pretrained(saved("DeepSeek-V3.2"), 1, dtype="bfloat16", device=place.device, int8=int8)
    cache, theirs = (
        layer.new_cache(32, 16, format, index_format=index_format),
        {key: Sequence(*checkpoints.build("DeepSeek-V3.2")) for key in "abc"},
    )
    manager, errors = BlockManager(cache), []
    for counts, parts in turns(rng, "bfloat16"):
        got = get(layer(place.put(packed(parts.values())), cache, manager.advance(counts))).astype(np.float64)
        errors += [
            rms(a - b) / rms(b) for a, b in zip(got, packed(theirs[key](x) for key, x in parts.items()), strict=True)
        ]
    assert np.median(errors) < allowed


def test_the_indexers_keys_follow_forks_trees_and_truncation(place, saved, rng):
    layer = MLALayer.from_pretrained(saved("GLM-5"), 1, device=place.device)
    cache, x = layer.new_cache(16, 16), rng.standard_normal((90, 160), np.float32)
    manager = BlockManager(cache)

    def run(sequence, rows, **tree):
        return layer(place.put(x[rows]), cache, manager.advance({sequence: len(rows)}, **tree))

    def theirs(rows):
        return Sequence(*checkpoints.build("GLM-5"))(x[rows])

    run("parent", range(75))
    manager.truncate("parent", 70)
    manager.fork("parent", "child")
    tree = get(run("child", range(80, 86), parents=[[-1, 0, 0, 1, 2, 4]]))
    assert_close(tree[[0, 2, 4, 5]], theirs([*range(70), 80, 82, 84, 85])[70:], 2e-4)
    manager.keep("child", [0, 2, 4])
    assert_close(run("parent", [76, 77]), theirs([*range(70), 76, 77])[70:], 2e-4)
    assert_close(run("child", [88, 89]), theirs([*range(70), 80, 82, 84, 88, 89])[73:], 2e-4)


def test_a_graph_captured_below_the_number_selected_replays_above_it(gpu, saved, rng):
    layer = MLALayer.from_pretrained(saved("DeepSeek-V3.2"), 1, dtype="bfloat16", device="cuda")
    cache, x = layer.new_cache(16, 16, "fp8_grouped"), gpu.put(rng.standard_normal((200, 160)), "bfloat16")
    manager, fields = BlockManager(cache), ("seq_lens", "cu_q_lens", "slots", "positions")
    layer(x, cache, manager.advance({"long": 200}))
    step = manager.advance({"short": 2})
    fixed = type(step)(cupy.zeros((1, 13), np.int32), *(getattr(step, name).copy() for name in fields), None)
    step = manager.advance({"long": 2})
    want = get(layer(x[:2], cache, step))
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        out = layer(x[:2], cache, fixed)
        graph = stream.end_capture()
        for name in ("block_table", *fields):
            getattr(fixed, name)[...] = getattr(step, name)
        graph.launch()
        assert_close(out, want)


def test_an_indexer_that_no_kernel_takes_is_refused_before_anything_is_written(gpu, tmp_path):
    model = checkpoints.whole("DeepSeek-V3.2")
    model.config.index_head_dim = 68
    type(model)(model.config).save_pretrained(tmp_path)
    layer = MLALayer.from_pretrained(tmp_path, 1, device="cuda")
    cache = layer.new_cache(1)
    with pytest.raises(ValueError, match="expected keys of a multiple of 8"):
        layer(gpu.put(np.ones((3, 160), np.float32)), cache, BlockManager(cache).advance({0: 3}))
    assert_close(cache.latent, 0)
