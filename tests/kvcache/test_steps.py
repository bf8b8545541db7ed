"""A layer refuses a step of another manager, or one that its manager has moved on from."""

import copy
import dataclasses

import numpy as np
import pytest

from cupymla import BlockManager, OutOfPages, Step
from tests.support import BF16, assert_close, get, random_layer

CHANGES = {
    "advance": lambda manager: manager.advance({"b": 1}),
    "advance into": lambda manager: manager.advance({"b": 1}, into=manager.fixed_step(1, 1, 9)),
    "fork": lambda manager: manager.fork("a", "b"),
    "truncate": lambda manager: manager.truncate("a", 1),
    "free": lambda manager: manager.free("a"),
    "keep": lambda manager: manager.keep("a", [0]),
}


@pytest.fixture
def layer(place, tmp_path):
    return random_layer(tmp_path, place.device)


@pytest.fixture
def x(place, rng):
    return place.put(rng.standard_normal((2, 320)), BF16)


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_step_from_before_a_change(layer, x, change, fixed):
    manager = BlockManager(cache := layer.new_cache(4, 4))
    step = manager.advance({"a": 2}, into=manager.fixed_step(1, 2, 9) if fixed else None)
    for _ in range(3):  # after which a GPU skips most checks
        layer(x, cache, step)
    others, before = [step.host, copy.deepcopy(step), dataclasses.replace(step)], get(cache.latent).copy()
    CHANGES[change](manager)
    for each in (step, *others):
        with pytest.raises(ValueError, match="step: expected the manager's latest, got one from before"):
            layer(x[::-1], cache, each)
    assert_close(cache.latent, before)


def test_what_changes_nothing_leaves_a_step_valid(layer, x):
    manager = BlockManager(cache := layer.new_cache(4, 4))
    padding, step = manager.fixed_step(1, 2, 9), manager.advance({"a": 2})
    want = layer(x, cache, step)
    with pytest.raises(OutOfPages):
        manager.advance({"b": 99})
    manager.truncate("a", 2), manager.keep("a", [0, 1]), manager.fixed_step(1, 1, 1), manager.pages_needed({"a": 9})
    assert_close(layer(x, cache, step), want)
    by_hand = Step(step.block_table, step.seq_lens, step.cu_q_lens, step.slots, step.positions, None)
    manager.fork("a", "b")
    assert_close(layer(x, cache, by_hand), want)

    before = get(cache.latent).copy()
    layer(x, cache, padding)
    manager.advance({"a": 1}, into=padding), manager.advance({}, into=padding), manager.free("b")
    layer(x, cache, padding)
    assert_close(cache.latent[0], before[0])


def test_a_step_of_another_manager(layer, x):
    cache, other, wider = layer.new_cache(4, 4), layer.new_cache(4, 4), layer.new_cache(4, 8)
    older = BlockManager(cache).advance({"a": 2})
    BlockManager(cache)
    for step, message in [
        (older, "step: expected one from this cache's BlockManager, got one from another"),
        (BlockManager(other).advance({"a": 2}), "step: expected one from this cache's BlockManager"),
        (BlockManager(wider).advance({"a": 2}), "step: expected one for pages of 4 rows, got one for 8"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(x, cache, step)
    assert_close(cache.latent, 0)


def test_a_cache_that_no_manager_was_given_follows_until_it_misses_a_copy(layer, x):
    cache, follower = layer.new_cache(4, 4), layer.new_cache(4, 4)
    manager = BlockManager(cache)
    step = manager.advance({"a": 2})
    assert_close(layer(x, follower, step), layer(x, cache, step))
    with pytest.raises(ValueError, match="step: expected one from this cache's BlockManager"):
        layer(x, layer.new_cache(3, 4), step)
    manager.fork("a", "b")
    with pytest.raises(ValueError, match="cache: expected one that the step's BlockManager was given"):
        layer(x, follower, manager.advance({"b": 2}))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_layer_of_torch_ops(tmp_path, compiled):
    torch = pytest.importorskip("torch")
    from torch._dynamo.testing import CompileCounter

    from cupymla import torch_ops

    random_layer(tmp_path, "cpu")
    layer, counter = torch_ops.MLALayer.from_pretrained(tmp_path, device="cpu"), CompileCounter()
    torch._dynamo.reset()
    call, x = torch.compile(layer, backend=counter, dynamic=True) if compiled else layer, torch.ones(2, 320)
    caches = [layer.new_cache(4, 4) for _ in range(4)]
    managers = [BlockManager(cache) for cache in caches]
    steps = [manager.advance({"a": 2}) for manager in managers]
    outs = [get(call(x, cache, step)) for cache, step in zip(caches, steps, strict=True)]
    assert_close(np.stack(outs), outs[0])
    assert counter.frame_count == compiled
    with pytest.raises(ValueError, match="got one from another"):
        call(x, caches[0], steps[1])
    managers[0].free("a")
    with pytest.raises(ValueError, match="step: expected the manager's latest"):
        call(x, caches[0], steps[0])
