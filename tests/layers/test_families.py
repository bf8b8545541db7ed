"""The families with gates, sinks, windows and other optional parts, against transformers' own layers."""

import copy
import functools
import itertools
import pickle
import pkgutil
from unittest import mock

import numpy as np
import pytest

from cupymla import BlockManager, MLALayer
from tests import checkpoints
from tests.checkpoints import NEWER_MODELS, TOP_K
from tests.support import Place, assert_close, get, rms

torch = pytest.importorskip("torch")
every_family = pytest.mark.parametrize("name", NEWER_MODELS)
TURNS = [(TOP_K - 6, 5), *[(1, 1)] * 9, (100, 1), (1, 80), (3, 3)]
"""The new tokens of two sequences, which come to the window and the number selected, and pass them."""


def traced(model, length, sequences=2):
    """The input and output of each attention module, as [sequences, length, hidden], in one call without a cache."""
    seen, model = {}, copy.deepcopy(model)

    def note(module, arguments, keywords, output):
        seen[module.layer_idx] = get(keywords["hidden_states"]), get(output[0])

    for module in checkpoints.attention_modules(model).values():
        module.register_forward_hook(note, with_kwargs=True)
    x = torch.randn(sequences, length, 160, generator=torch.Generator().manual_seed(1))
    model.get_decoder()(inputs_embeds=x, use_cache=False)
    return seen


@functools.cache
def theirs(name):
    return traced(checkpoints.build(name)[0], 140)


def load(folder, indices, place, **settings):
    return {index: MLALayer.from_pretrained(folder, index, device=place.device, **settings) for index in indices}


def replayed(place, layers, seen, turns=TURNS, **cache_settings):
    """Gives (ours, theirs) for each layer in each turn."""
    caches = {index: layer.new_cache(150, 16, **cache_settings) for index, layer in layers.items()}
    manager = BlockManager(*caches.values())
    for starts, ends in itertools.pairwise(np.cumsum([[0] * len(turns[0]), *turns], 0)):
        step, selection = manager.advance(dict(enumerate((ends - starts).tolist()))), None
        for index, layer in layers.items():
            x, want = (
                np.concatenate([each[start:end] for each, start, end in zip(part, starts, ends, strict=True)])
                for part in seen[index]
            )
            given = selection if layer.needs_selection else None
            got, selection = layer(
                place.put(x, layer.dtype),
                caches[index],
                step,
                selection=given,
                return_selection=True,
                source_cache=caches.get(layer.cache_source),
            )
            yield got, want


def check(place, layers, seen, turns=TURNS):
    for got, want in replayed(place, layers, seen, turns):
        assert_close(got, want, 2e-4 * max(rms(want), 1))


@every_family
def test_every_layer_in_mixed_steps(place, saved, name):
    check(place, load(saved(name), theirs(name), place), theirs(name))


_FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 4096}
REAL_SIZES = {
    "A.X-K2": {"q_lora_rank": 384, "num_hidden_layers": 1},
    "Hy4": {"q_lora_rank": 1536, "num_hidden_layers": 2, "indexer_types": ["full", "shared"]},
    "GLM-5.3-Flash": {
        "q_lora_rank": 1536,
        "num_hidden_layers": 1,
        "layer_types": ["full_attention"],
        "indexer_types": None,
        "mlp_layer_types": ["dense"],
    },
    "Mistral Large 4": {"num_hidden_layers": 2, "indexer_types": None, "no_rope_layers": [1, 0]},
    "dots3": {"num_hidden_layers": 2, "layer_types": ["indexed_attention", "sliding_attention"], "sliding_window": 512},
}


class NearTies(torch.overrides.TorchFunctionMode):
    """Notes the tokens whose last selected key beats the next by no more than float32's rounding, and so may lose."""

    tokens = frozenset()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if function.__name__ == "topk" and 512 <= (count := result.values.shape[-1]) < arguments[0].shape[-1]:
            best = arguments[0].flatten(0, -2).topk(count + 1).values
            gaps = (best[:, -2] - best[:, -1]) / best.square().mean(1).sqrt()
            self.tokens |= {*((gaps > 0) & (gaps < 1e-5)).nonzero().flatten().tolist()}
        return result


@pytest.mark.parametrize("name", REAL_SIZES)
def test_the_real_selection_and_window(place, tmp_path, name):
    stem, changes = NEWER_MODELS[name]
    sizes = _FEW_HEADS | {"index_topk": 2048, "index_n_heads": 16} | REAL_SIZES[name]
    (model := checkpoints.sharpened(checkpoints.new_model(stem, changes | sizes))).save_pretrained(tmp_path)
    with NearTies() as ties:
        seen = traced(model, 2200, 1)
    assert len(ties.tokens) <= 4
    turns = [(510,), (1,), (3,), (1533,), (1,), (1,), (140,), (1,), (4,)]
    starts = np.repeat(np.cumsum([(0,), *turns[:-1]]), len(seen))
    for start, (got, want) in zip(starts, replayed(place, load(tmp_path, seen, place), seen, turns), strict=True):
        clear = ~np.isin(start + np.arange(len(want)), list(ties.tokens))
        assert_close(get(got)[clear], want[clear], 2e-4 * max(rms(want), 1))


@every_family
@pytest.mark.parametrize(("weights", "format", "allowed"), [(None, None, 0.03), ("fp8", "fp8", 0.25)])
def test_in_bfloat16(place, saved, name, weights, format, allowed):
    """Rounding swaps a few keys at the edge of a selection, so the outputs are compared by the median token."""
    for index in [index for index in theirs(name) if index < 2]:
        layers = load(saved(name), [index], place, dtype="bfloat16", weights=weights)
        pairs = replayed(place, layers, theirs(name), [(70, 5), (1, 1), (2, 30)], format=format)
        errors = [rms(a - b) / rms(b) for got, want in pairs for a, b in zip(get(got).astype("f"), want, strict=True)]
        assert np.median(errors) < allowed


@every_family
def test_from_a_module(name):
    modules, place = checkpoints.attention_modules(checkpoints.build(name)[0]), Place("cpu")
    for index in [index for index, each in modules.items() if getattr(each, "use_rope", False)]:  # Mistral Large 4's
        with pytest.raises(ValueError, match="RoPE frequencies are learned"):
            MLALayer.from_module(modules.pop(index))
    modules = {index: each for index, each in modules.items() if len(modules) == len(theirs(name)) or each.indexer}
    check(
        place, {index: MLALayer.from_module(each) for index, each in modules.items()}, theirs(name), [(70, 5), (1, 1)]
    )


@pytest.mark.parametrize("name", ["A.X-K2", "Hy4"])
def test_copies(place, saved, name):
    layer = MLALayer.from_pretrained(saved(name), 1, device=place.device)
    copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    del layer
    for each in copies:
        check(place, {1: each}, theirs(name), [(30, 5), (1, 1)])


@pytest.mark.parametrize("name", ["Hy4", "Mistral Large 4", "dots3"])
def test_each_branch_of_a_tree_is_a_sequence_of_its_own(place, saved, name):
    layer, (x, want) = MLALayer.from_pretrained(saved(name), 1, device=place.device), theirs(name)[1]
    manager = BlockManager(cache := layer.new_cache(8, 16))
    layer(place.put(x[0, :40]), cache, manager.advance({0: 40}))
    drafts = np.stack([x[0, 40], x[1, 0], x[0, 41], x[1, 1], x[0, 42]])
    got = layer(place.put(drafts), cache, manager.advance({0: 5}, parents=[[-1, 0, 0, 1, 2]]))
    assert_close(get(got)[[0, 2, 4]], want[0, 40:43], 2e-4 * max(rms(want), 1))


@pytest.mark.parametrize("name", ["Hy4", "A.X-K2", "Mistral Large 4", "dots3"])
def test_the_ranks_of_a_sharded_layer_add_up(saved, name):
    from cupymla.distributed import ShardedLayer

    (x, want), total = theirs(name)[1], 0
    for rank in range(2):
        with mock.patch("cupymla.distributed.heads.place_in", return_value=(rank, 2)):
            layer = ShardedLayer.from_pretrained(saved(name), 1, device="cpu")
        step = BlockManager(cache := layer.new_cache(1)).advance({0: 50})
        total += MLALayer.__call__(layer, x[0, :50], cache, step)
    assert_close(total, want[0, :50], 2e-4 * max(rms(want), 1))


def test_a_layer_that_reads_anothers_cache(saved):
    from cupymla import torch_ops

    folder, seen = saved("Mistral Large 4, shared caches"), theirs("Mistral Large 4, shared caches")
    for kind in (MLALayer, torch_ops.MLALayer):
        first, other, reader = (kind.from_pretrained(folder, index, device="cpu") for index in range(3))
        caches = [each.new_cache(4, 16) for each in (first, other, reader)]
        step, x = BlockManager(*caches).advance({0: 50}), [torch.from_numpy(seen[i][0][0, :50]) for i in range(3)]
        assert (first.cache_source, reader.cache_source) == (None, 0) and caches[2].latent_dim < 16
        first(x[0], caches[0], step)
        BlockManager(*(strays := [each.new_cache(4, 16) for each in (reader, first)]))
        assert_close(reader(x[2], caches[2], step, source_cache=caches[0]), seen[2][1][0, :50], 2e-4)
        for layer, own, source, message in (
            (reader, caches[2], None, "source_cache: expected that of layer 0"),
            (reader, caches[2], caches[1], r"expected rows of 512 \+ 64, got 512 \+ 0"),
            (first, caches[0], caches[0], "source_cache: expected None"),
            (reader, strays[0], caches[0], "from this cache's BlockManager"),
            (reader, caches[2], strays[1], "from this cache's BlockManager"),
        ):
            with pytest.raises(ValueError, match=message):
                layer(x[2], own, step, source_cache=source)


def test_int8_needs_the_fused_prolog(saved):
    with pytest.raises(ValueError, match="int8: expected None for this layer of axk2"):
        MLALayer.from_pretrained(saved("A.X-K2"), device="cpu", int8="w_uq")


@pytest.mark.parametrize("name", ["A.X-K1", "A.X-K2"])
def test_the_options_of_decode(place, saved, name):
    layer, (x, want) = MLALayer.from_pretrained(saved(name), 1, device=place.device), theirs(name)[1]
    manager = BlockManager(cache := layer.new_cache(1))
    step, given = manager.advance({0: 9}), place.put(x[0, :9])
    cache.write(*(place.put(np.ones((9, width), "f")) for width in (cache.latent_dim, cache.rope_dim)), step.slots)
    with pytest.raises(ValueError, match="fp8_queries: expected False, since the cache's format is float32"):
        layer(given, cache, step, fp8_queries=True)
    assert_close(cache.read(step.slots)[0], 1)

    run = "cupymla.layers.attention.run_sparse_decode" if cache.index_keys else "cupymla.ops.decode.run"
    manager = BlockManager(cache := layer.new_cache(1, format="fp8"))
    with mock.patch(run, wraps=pkgutil.resolve_name(run)) as spy:
        got = layer(given, cache, manager.advance({0: 9}), fp8_queries=True, batch_invariant=True)
    options = spy.call_args.args[3 if cache.index_keys else 4]
    assert options.batch_invariant and (cache.index_keys or options.fp8_queries)
    assert rms(get(got) - want[0, :9]) < 0.15 * rms(want[0, :9])
