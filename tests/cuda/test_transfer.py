"""The table from which transfer.cu copies. A recording holds only its address, so here NumPy carries it out."""

import ctypes

import numpy as np
import pytest

from cupymla import BlockManager, PagedCache
from cupymla.cuda.jit.structs import struct_named
from cupymla.kvcache.cache import memory_of, rings_of
from cupymla.kvcache.group import CacheGroup, CacheSettings, CacheSpec, RingSpec
from cupymla.runtime import HOST
from cupymla.specs.pool import Memory
from tests.cuda.recording_gpu import RecordingGpu

pytest.importorskip("cupy")
MEMBERS = [member.name for member in struct_named("TransferPart").members]


def words_at(address, count):
    return np.frombuffer(ctypes.string_at(address, 8 * count), np.int64).tolist()


class CopyingGpu(RecordingGpu):
    def _launch(self, *arguments):
        status, launch = super()._launch(*arguments), self.launches[-1]
        if launch.kernel == "transfer_rows":
            parts, slots, slices, to_pool = (
                launch.values[f"args.{n}"] for n in ("parts", "slots", "slices", "to_pool")
            )
            for index in range(launch.settings["grid"] // slices):
                words = words_at(parts + 8 * len(MEMBERS) * index, len(MEMBERS))
                self._copy(slots, to_pool, **dict(zip(MEMBERS, words, strict=True)))
        return status

    def _copy(self, slots, to_pool, *, pages, page_stride, row_stride, page_size, width, alignment, packed, **span):
        for row, slot in enumerate(words_at(slots + 8 * span["first_slot"], span["rows"])):
            stored, on_host = (
                pages + slot // page_size * page_stride + slot % page_size * row_stride,
                packed + row * width,
            )
            assert not any(each % min(alignment, 16) for each in (stored, on_host, width))
            assert self.block_of(stored) == self.block_of(stored + width - 1) == self.block_of(pages)
            ctypes.memmove(*((stored, on_host) if to_pool else (on_host, stored)), width)


def new_caches(device, page_size, rollback=3):
    """Rows of odd widths, rows with scales apart, and compressed rows with rings; all filled with random bytes."""
    stateful = CacheGroup(CacheSpec(8, 0, "bfloat16", 4), None, (RingSpec(5), RingSpec(2, 8)))
    where = "cpu" if device == HOST else f"cuda:{device}"
    caches = [
        PagedCache(30, page_size, latent_dim=261, rope_dim=7, format="int8_grouped", device=where),
        PagedCache(30, page_size, format="fp8_v4", device=where),
        stateful.allocate(CacheSettings(30, page_size, "fp8", 0.5, num_states=3, rollback=rollback), Memory(device)),
    ]
    rng = np.random.default_rng(page_size)
    for pool in [*map(memory_of, caches), *(ring.pool for ring in rings_of(caches[2]))]:
        for part in pool.parts:
            start, size = part.extent()
            ctypes.memmove(start, rng.bytes(size), size)
    return caches


def new_manager(caches, length):
    manager = BlockManager(*caches)
    for _ in range(length):  # so that the pages are not adjacent
        manager.advance({"a": 1, "other": 1})
    return manager


def rows(state):
    return [[(part.shape, part.tobytes()) for part in parts] for parts in state._contents.rows]


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr("cupymla.options.debug", False)
    with CopyingGpu(90).installed() as gpu:
        yield gpu


@pytest.mark.parametrize("length", [1, 16, 37])
def test_an_export_has_the_rows_of_the_reference(gpu, length):
    caches, theirs = new_caches(gpu.number, 8), new_caches(HOST, 8)
    for count in (3, 1, 2):  # the first cache is in several managers in turn
        ours, reference = (new_manager(each[:count], length) for each in (caches, theirs))
        for seq_id in ("a", "other"):
            assert rows(ours.export(seq_id)) == rows(reference.export(seq_id))


@pytest.mark.parametrize("rollback", [3, 1])
def test_a_restore_stores_what_the_reference_does(gpu, rollback):
    """With a shorter rollback, the rings take only the last of their rows."""
    state = new_manager(new_caches(HOST, 8), 37).export("a")
    ours, reference = (new_manager(new_caches(device, 12, rollback), 5) for device in (gpu.number, HOST))
    for manager in (ours, reference):
        manager.restore("b", state)
    for seq_id in ("a", "b", "other"):
        assert rows(ours.export(seq_id)) == rows(reference.export(seq_id))
    assert rows(ours.export("b"))[:3] == rows(state)[:3]
