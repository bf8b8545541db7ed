"""Groups of sequences that share a prefix: how the manager finds them, and `decode` and a layer on them."""

import numpy as np
import pytest

import cupymla
from cupymla import BlockManager, PagedCache
from tests.cuda.recording_gpu import RecordingGpu
from tests.support import Batch, assert_close, launched_kernels, random_layer


@pytest.fixture
def any_saving(monkeypatch):
    monkeypatch.setattr("cupymla.kvcache.sharing.LEAST_SAVING", 1)


def grouped(batch, entries):
    """Makes the batch's sequences share as these (leader, tokens) say."""
    size = batch.cache.page_size
    for row, (leader, tokens) in enumerate(entries):
        if leader >= 0:
            count = tokens // size * size
            batch.table[row, : count // size] = batch.table[leader, : count // size]
            batch.rows[row] = np.vstack([batch.rows[leader][:count], batch.rows[row][count:]])
    return batch.place.put(np.ravel(entries), np.int32)


ENTRIES = [(3, 128), (-1, 0), (2, 70), (3, 128), (2, 70), (3, 128), (-1, 0)]
LENGTHS = [200, 90, 75, 129, 300, 131, 0]


@pytest.mark.parametrize(
    ("queries", "heads", "settings"),
    [
        (1, 16, {}),
        ([2, 1, 3, 1, 0, 3, 0], 5, {"padding": 2, "page_size": 8, "dtype": "float32"}),
        ([2, 1, 3, 0, 1, 3, 1], 32, {"format": "fp8", "dtype": "float16"}),
        (1, 8, {"rope_dim": 0, "page_size": 1, "latent_dim": 256}),
    ],
    ids=str,
)
def test_decode_on_groups_beside_strangers(place, rng, queries, heads, settings):
    batch = Batch(place, rng, LENGTHS, queries, heads, **settings)
    groups = grouped(batch, ENTRIES)
    with launched_kernels() as names:
        for _ in range(3):  # the last is replayed
            batch.assert_right(batch.decode(prefix_groups=groups))
    assert ({"split_groups", "join_groups"} <= names) == place.on_gpu
    masks = rng.integers(8, size=len(batch.q), dtype=np.uint64)
    batch.assert_right(batch.decode(prefix_groups=groups, tree_mask=masks), tree_mask=masks)
    batch.assert_right(batch.decode(prefix_groups=place.put(np.full(14, -1))))


def test_in_place_with_sinks_and_beside_options_that_do_without(place, rng):
    batch = Batch(place, rng, LENGTHS, 1, 4, "float32")
    groups, sinks = grouped(batch, ENTRIES), place.put(rng.normal(5, 2, 4), np.float32)
    for more in ({"sinks": sinks}, {"batch_invariant": True}, {"window": 80}):
        want, (q, *rest) = batch.decode(**more), batch.arguments()
        got = cupymla.decode(q, *rest, scale=batch.scale, out=q, prefix_groups=groups, **more)
        assert_close(got[0], want[0], 1e-5), assert_close(got[1], want[1], 1e-5)


def test_wild_groups_on_the_device_stay_within_the_arrays(gpu, rng):
    batch = Batch(gpu, rng, LENGTHS, 1)
    for _ in range(4):
        groups = rng.choice([-(2**40), -2, 0, 3, 6, 7, 64, 2**31 - 1, 2**40], 14)
        groups[2:4] = -1
        assert_close(batch.decode(prefix_groups=gpu.put(groups))[0][1], batch.expected()[0][1], 5e-2)


@pytest.mark.parametrize(
    ("groups", "words"),
    [
        ([0, 64], "shape"),
        ([2, 64, -1, 0], "a row of the batch"),
        ([-1, 0, 0, 64], "the same entry for sequence 1 as for its leader 0"),
        ([0, 64, 0, 63], "the same entry"),
        ([0, 70, 0, 70], "at most the 69 older tokens of sequence 1"),
        ([0, 64, 0, 64], "sequences 0 and 1 to share 64 tokens"),
    ],
)
def test_groups_on_the_host_are_checked(groups, words):
    q, cache = np.zeros((2, 1, 16), np.float32), PagedCache(4, 64, latent_dim=16, rope_dim=0, device="cpu")
    with pytest.raises(ValueError, match=f"prefix_groups.*{words}"):
        cupymla.decode(q, None, cache, [[0, 1], [2, 3]], [100, 70], scale=1, prefix_groups=groups)


def family_tree(manager, **branches):
    """Each is (its parent or None, its own tokens)."""
    for name, (parent, tokens) in branches.items():
        if parent:
            manager.fork(parent, name)
        manager.advance({name: tokens})


def test_the_manager_takes_the_groups_that_save_most(any_saving):
    manager = BlockManager(PagedCache(200, 4, latent_dim=1, rope_dim=0, device="cpu"))
    family_tree(manager, system=(None, 8), x=("system", 41), y=("system", 4), s=(None, 30))
    family_tree(manager, x1=("x", 2), x2=("x", 9), y1=("y", 1), y2=("y", 1), y3=("y", 1))
    for names, want in [
        ("x1 s y1 x2 y2", [0, 48, -1, 0, 2, 12, 0, 48, 2, 12]),
        ("s y1 y2 x1 y3", [-1, 0, 1, 12, 1, 12, -1, 0, 1, 12]),
        ("y1 x1 y2 system", [0, 8] * 4),
        ("s x1", None),
    ]:
        groups = manager.advance(dict.fromkeys(names.split(), 1)).prefix_groups
        assert (groups if groups is None else groups.tolist()) == want, names
    assert manager.advance({"x1": 0, "x2": 1, "x": 1}).prefix_groups.tolist() == [-1, 0, 1, 48, 1, 48]


def test_a_small_saving_makes_no_groups():
    manager = BlockManager(PagedCache(600, 64, latent_dim=1, rope_dim=0, device="cpu"))
    family_tree(manager, a=(None, 2**14), b=("a", 1), c=("a", 1))
    assert manager.advance({"a": 1, "b": 1}).prefix_groups is None
    assert manager.advance({"a": 1, "b": 1, "c": 1}).prefix_groups.tolist() == [0, 2**14] * 3


def test_only_the_same_pages_count_where_two_sequences_computed_the_same_tokens(any_saving):
    manager, text = BlockManager(PagedCache(20, 4, latent_dim=1, rope_dim=0, device="cpu")), list(range(17))
    family_tree(manager, a=(None, 4), b=("a", 12))
    manager.advance({"a": 4})
    manager.publish("a", text), manager.publish("b", text)
    assert manager.match("c", text) == 16  # on a's second page, and on b's later ones
    step = manager.advance({"b": 1, "c": 1})
    assert step.block_table[0, 3] == step.block_table[1, 3]
    assert (step.shared_prefix, step.prefix_groups.tolist()) == (4, [0, 4, 0, 4])


@pytest.mark.parametrize("fixed", [False, True])
def test_a_layer_takes_the_groups_of_its_step(place, rng, tmp_path, any_saving, fixed):
    layer = random_layer(tmp_path, place.device, "float32")
    manager = BlockManager(cache := layer.new_cache(12, 16))
    layer(place.put(rng.standard_normal((110, 320)), "f"), cache, manager.advance({"a": 50, "b": 40, "stranger": 20}))
    manager.fork("a", "a2"), manager.fork("b", "b2")
    into = manager.fixed_step(6, 8, 64) if fixed else None
    for new in ({"a": 1, "b2": 2, "stranger": 1, "a2": 3, "b": 1}, {"stranger": 4, "b": 4}):
        step, x = manager.advance(new, into=into), place.put(rng.standard_normal((8, 320)), "f")
        with launched_kernels() as names:
            got = layer(x, cache, step)
        assert ("split_groups" in names) == (place.on_gpu and "a" in new)  # a replay names no kernel
        assert_close(got, layer(x, cache, step, batch_invariant=True), 1e-4)
        if "a" in new:
            assert step.host.prefix_groups.tolist()[:10] == [0, 48, 1, 32, -1, 0, 0, 48, 1, 32]


def test_a_fixed_step_has_groups_where_they_may_pay():
    def has_groups(manager, batch=4, max_length=64, **keywords):
        return manager.fixed_step(batch, batch, max_length, **keywords).prefix_groups is not None

    plain, forked, published = managers = [BlockManager(PagedCache(4, 16, device="cpu")) for _ in range(3)]
    for each in managers:
        each.advance({"a": 20})
    forked.fork("a", "b"), published.publish("a", range(20))
    assert has_groups(forked) and has_groups(published) and not has_groups(plain)
    assert has_groups(plain, prefix_groups=True) and not has_groups(forked, prefix_groups=False)
    assert has_groups(plain, 64, 2**14) and not has_groups(plain, 63, 2**14) and not has_groups(forked, 1)


def test_queries_that_keep_the_tensor_cores_busy_take_the_plain_way():
    with RecordingGpu(90).installed() as gpu:
        q, cache = gpu.array("q", 2, 128, 512), PagedCache(4, 64, rope_dim=0, device=gpu.device)
        cupymla.decode(q, None, cache, [[0, 1], [0, 2]], [100, 70], scale=1, prefix_groups=[0, 64, 0, 64])
    assert [each.kernel for each in gpu.launches] == ["decode_sm90", "decode_combine"]
