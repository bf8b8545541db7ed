"""GLM-5.3-Flash's pooled index keys, wherever a sequence is cut, forked or rolled back."""

import numpy as np
import pytest

from cupymla import BlockManager, MLALayer
from tests import checkpoints
from tests.checkpoints import TOP_K, whole
from tests.layers.test_families import check, load, theirs, traced
from tests.support import assert_close, get

torch = pytest.importorskip("torch")
NAME = "GLM-5.3-Flash"


@pytest.mark.parametrize(
    "changes",
    [
        {"index_kpool": 16, "index_topk": 80},
        {"index_kpool": 1},
        {"index_kpool_always_select_tail": False, "index_topk": 100},
    ],
    ids=str,
)
def test_other_pools(place, tmp_path, changes):
    stem, usual = checkpoints.NEWER_MODELS[NAME]
    model = checkpoints.sharpened(checkpoints.new_model(stem, usual | changes))
    model.set_attn_implementation("sdpa")  # under which a query that takes no key gives 0
    model.save_pretrained(tmp_path)
    seen = traced(model, 160)
    check(place, load(tmp_path, seen, place), seen, [(70, 5), (1, 1), (9, 10), (1, 1), (70, 120), (3, 3)])


def test_forks_and_drafts_that_are_rolled_back(place, saved):
    layer, (x, want) = MLALayer.from_pretrained(saved(NAME), 1, device=place.device), theirs(NAME)[1]
    manager = BlockManager(cache := layer.new_cache(16, 16))

    def run(key, tokens):
        return layer(place.put(tokens), cache, manager.advance({key: len(tokens)}))

    run("a", x[0, :50])
    manager.fork("a", "b")
    for length in (50, 48, 47, 13):  # within a pool, at its end, before its last token, and pages back
        run("b", x[1, :7])
        manager.truncate("b", length)
    assert_close(run("a", x[0, 50:70]), want[0, 50:70], 2e-4)
    run("a", x[1, :7])
    for length in (69, 68, 67):
        manager.truncate("a", length)
        assert_close(run("a", x[0, length:90]), want[0, length:90], 2e-4)
    assert_close(run("b", x[0, 13:70]), want[0, 13:70], 2e-4)


def test_a_fixed_steps_padding_is_left_alone(place, saved):
    layer, (x, want) = MLALayer.from_pretrained(saved(NAME), 1, device=place.device), theirs(NAME)[1]
    manager = BlockManager(cache := layer.new_cache(8, 16))
    step = manager.fixed_step(2, 40, 100)
    for start in (0, 35):
        manager.advance({0: 35}, into=step)
        out, selection = layer(place.put(x[0, start : start + 40]), cache, step, return_selection=True)
        assert_close(get(out)[:35], want[0, start : start + 35], 2e-4)
        assert selection.shape == (40, TOP_K + 3) and (get(selection)[35:] == -1).all()


def test_as_a_torch_operator(saved):
    from cupymla import torch_ops

    layer, (x, want) = torch_ops.MLALayer.from_pretrained(saved(NAME), 1, device="cpu"), theirs(NAME)[1]
    step = BlockManager(cache := layer.new_cache(8, 16)).advance({0: 50})
    call = torch.compile(lambda x: layer(x, cache, step, return_selection=True), backend="aot_eager")
    out, selection = call(torch.from_numpy(x[0, :50]))
    assert_close(out, want[0, :50], 2e-4)
    assert (selection >= 0).sum(1)[-4:].tolist() == [TOP_K + 3, TOP_K, TOP_K + 1, TOP_K + 2]


def test_what_pools_cannot_do(place, saved):
    layer = MLALayer.from_pretrained(saved(NAME), 1, device=place.device)
    with pytest.raises(ValueError, match="page_size: expected a multiple of the 4 tokens"):
        layer.new_cache(2, 6)
    with pytest.raises(ValueError, match=r"index_format: expected one of .* got 'fp8'"):
        layer.new_cache(2, index_format="fp8")
    step = BlockManager(cache := layer.new_cache(2)).advance({0: 3}, parents=[[-1, 0, 0]])
    cache.write(place.put(np.ones((3, 512), "f")), None, step.slots)
    with pytest.raises(ValueError, match="step: expected one without a tree_mask"):
        layer(place.put(np.zeros((3, 160), "f")), cache, step)
    assert_close(cache.read(step.slots)[0], 1)


def test_a_patched_model_refuses_to_hide_tokens_within_its_pools():
    from cupymla.hf import patch

    model, ids = patch(whole(NAME)), torch.arange(31)[None] % 15 + 1
    cache = model(ids[:, :30]).past_key_values
    with pytest.raises(ValueError, match="attention_mask: expected it to hide only the last"):
        model(ids[:, 30:], attention_mask=(torch.arange(31) != 9)[None], past_key_values=cache)
