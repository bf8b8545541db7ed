"""Sequences that are exported, saved, loaded and restored."""

import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy

from cupymla import BlockManager, OutOfPages, PagedCache, SequenceState
from cupymla.kvcache.cache import cache_of, memory_of, rings_of
from cupymla.kvcache.group import CacheGroup, CacheSettings, CacheSpec, RingSpec
from cupymla.runtime import HOST, ExecContext
from cupymla.specs.pool import Memory
from tests.support import FORMATS, Place

VERSION_1 = Path(__file__).with_name("sequence_v1.safetensors")
"""As format version 1 wrote `filled(stored_caches(4), 7)`. It must never be written again."""


def slots(manager, cache, seq_id):
    table = manager.advance({seq_id: 0}).host.block_table[0]
    tokens = np.arange(manager.length(seq_id))
    return table[tokens // cache.page_size].astype(np.int64) * cache.page_size + tokens % cache.page_size


def random_sequence(place, rng, page_size=8, length=37, **settings):
    cache = place.cache(12, page_size, **settings)
    manager = BlockManager(cache)
    manager.advance({"other": 3})
    step = manager.advance({"a": length})
    parts = (rng.standard_normal((length, width), np.float32) for width in (cache.latent_dim, cache.rope_dim))
    cache.write(*map(place.put, parts), step.slots)
    return manager, cache


def stored_bytes(manager, cache, seq_id):
    places = np.divmod(slots(manager, cache, seq_id), cache.page_size)
    with ExecContext((pool := memory_of(cache)).named) as ctx:  # CuPy cannot copy elements that are not aligned
        return [ctx.fetch(part)[places].tobytes() for part in pool.parts]


@pytest.mark.parametrize("format", [*FORMATS, "fp8_v4", "fp8_index", "odd widths"])
def test_rows_come_back_to_the_bit_on_other_pages_and_devices(place, rng, tmp_path, format, monkeypatch):
    monkeypatch.setattr("cupymla.cuda.transfer.SLICE_BYTES", 5000)
    settings = {"format": "int8_grouped", "latent_dim": 261, "rope_dim": 7} if " " in format else {"format": format}
    manager, cache = random_sequence(place, rng, **settings)
    want, state = stored_bytes(manager, cache, "a"), manager.export("a")
    assert (state.length, state.nbytes) == (37, sum(map(len, want))) and manager.length("a") == 37
    state.save(tmp_path / "a.safetensors")
    copies = state, SequenceState.load(tmp_path / "a.safetensors"), pickle.loads(pickle.dumps(state))
    for where, page_size, each in zip((place, Place("cpu"), place), (5, 64, 16), copies, strict=True):
        other, its_cache = random_sequence(where, rng, page_size, 9, **settings)
        before = stored_bytes(other, its_cache, "a")
        other.restore("b", each)
        assert stored_bytes(other, its_cache, "b") == want and stored_bytes(other, its_cache, "a") == before


def test_a_state_is_a_copy_and_may_be_empty(place, rng, tmp_path):
    manager, cache = random_sequence(place, rng)
    want, state = stored_bytes(manager, cache, "a"), manager.export("a")
    cache.write(place.put(np.ones((37, 512), "f")), place.put(np.ones((37, 64), "f")), slots(manager, cache, "a"))
    manager.restore("b", state)
    assert stored_bytes(manager, cache, "b") == want
    manager.truncate("a", 0)
    manager.export("a").save(str(tmp_path / "empty"))
    manager.restore("c", SequenceState.load(str(tmp_path / "empty")))
    assert manager.length("c") == 0


def test_refusals_change_nothing(place, rng):
    state = random_sequence(place, rng, format="fp8", scale=0.5)[0].export("a")
    like = {"format": "fp8", "scale": 0.5}
    for error, words, pages, settings in [
        (ValueError, "format 'bfloat16' in cache 0.*got 'fp8'", 9, [{}]),
        (ValueError, "scale 0.25", 9, [like | {"scale": 0.25}]),
        (ValueError, "latent_dim 256", 9, [like | {"latent_dim": 256}]),
        (ValueError, "the rows of 2 caches", 9, [like, like]),
        (OutOfPages, "5 pages are needed, and 4 of 5", 5, [like]),
    ]:
        manager = BlockManager(*(place.cache(pages, 8, **each) for each in settings))
        manager.advance({"kept": 9})
        manager.publish("kept", range(9))
        manager.free("kept")
        step = manager.advance({"live": 1})
        with pytest.raises(error, match=words):
            manager.restore("a", state)
        assert "a" not in manager and manager.free_pages == pages - 1 and not step._stamp.stale
        assert manager.match("kept", range(9)) == 8
    with pytest.raises(ValueError, match="not in use"):
        manager.restore("live", state)
    with pytest.raises(TypeError, match="expected a SequenceState, got str"):
        manager.restore("a", "a.safetensors")


def test_every_damaged_file_is_refused(tmp_path):
    whole, path = VERSION_1.read_bytes(), tmp_path / "damaged"
    want = SequenceState.load(VERSION_1)._contents
    for end in range(0, len(whole), 7):
        path.write_bytes(whole[:end])
        with pytest.raises(ValueError, match="damaged"):
            SequenceState.load(path)
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        with pytest.raises(ValueError, match=r"damaged|format version"):
            np.testing.assert_equal(SequenceState.load(path)._contents, want)
    safetensors.numpy.save_file({"weight": np.ones(3)}, path)
    with pytest.raises(ValueError, match="holds no saved sequence"):
        SequenceState.load(path)
    path.write_bytes(whole.replace(b'"version":"1"', b'"version":"2"'))
    with pytest.raises(ValueError, match="format version 2"):
        SequenceState.load(path)
    with pytest.raises(FileNotFoundError):
        SequenceState.load(tmp_path / "missing")


def test_a_save_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    state, path = SequenceState.load(VERSION_1), tmp_path / "sequence"
    path.write_bytes(b"old")

    def half(tensors, file, metadata):
        file.write_bytes(b"ha")
        raise safetensors.SafetensorError("No space left on device")

    with mock.patch("safetensors.numpy.save_file", half), pytest.raises(OSError, match="No space"):
        state.save(path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]
    state.save(path)
    assert SequenceState.load(path).length == 7 and list(tmp_path.iterdir()) == [path]


def stored_caches(page_size):
    """One of each kind: plain, with scales, compressed, and rings."""
    stateful = CacheGroup(CacheSpec(8, 0, "bfloat16", 2), None, (RingSpec(2), RingSpec(1, 8)))
    return [
        PagedCache(4, page_size, latent_dim=8, rope_dim=2, format="int8_grouped", device="cpu"),
        stateful.allocate(CacheSettings(4, page_size, "fp8", 0.5, num_states=2, rollback=1), Memory(HOST)),
    ]


def rows_of(manager, caches, length):
    """For each cache: itself, the slots of the sequence's rows, and what they should hold."""
    step = manager.advance({0: length - (manager.length(0) if 0 in manager else 0)})
    pools = [memory_of(each) for each in caches]
    places = [(pool, pool.slots_of(step.block_table[0], np.arange(pool.rows_of(length)))) for pool in pools]
    for pool, reach, _ in rings_of(caches[1]):
        places.append((pool, step.states[1] * pool.page_size + np.arange(length - 1 - reach, length) % pool.page_size))
    for index, (pool, its_slots) in enumerate(places):
        values = np.float32(np.arange(len(its_slots))[:, None] + index - np.arange(8))
        values[:, 0] = 127 if index == 0 else values[:, 0]  # so that int8 holds the row exactly
        yield cache_of(pool, pool.scale), its_slots, values


def filled(caches, length):
    manager = BlockManager(*caches)
    for cache, its_slots, values in rows_of(manager, caches, length):
        cache.write(values, values[:, 1 : 1 + cache.rope_dim], its_slots)
    return manager


def test_a_file_of_version_1_still_opens():
    manager = BlockManager(*(caches := stored_caches(6)))
    manager.restore(0, SequenceState.load(VERSION_1))
    for cache, its_slots, values in rows_of(manager, caches, 7):
        latent, rope = cache.read(its_slots, dtype="float32")
        np.testing.assert_array_equal(np.hstack([latent, rope]), np.hstack([values, values[:, 1 : 1 + cache.rope_dim]]))
    with pytest.raises(ValueError, match="at least 6"):
        manager.truncate(0, 5)
