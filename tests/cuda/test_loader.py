"""Modules and their disk cache."""

import dataclasses
import os
import shutil
import subprocess
import sys
import tempfile
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from cupymla.cuda import tensor_maps
from cupymla.cuda.jit import compiler, disk_cache
from cupymla.cuda.jit.kernel import Kernel
from cupymla.cuda.jit.loader import Module, Target
from cupymla.runtime import libcuda, toolkit
from tests.ops.test_prefill import Turn
from tests.support import Batch


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPYMLA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    names, original = [], compiler.compile_source
    monkeypatch.setattr(compiler, "compile_source", lambda *all: names.append(all[1]) or original(*all))
    return names


def build():
    """As a new process would."""
    Module("cache/blocks.cu", Target(80), {"THREADS": 32}).build()


def test_a_later_process_does_not_compile(nvrtc, folder, compiles):
    build()
    build()
    (entry,) = folder.iterdir()
    assert compiles == ["cache/blocks.cu"] and entry.read_bytes().startswith(b"\x7fELF")


def test_another_nvrtc_compiles_again(nvrtc, folder, compiles, monkeypatch):
    build()
    monkeypatch.setattr(toolkit, "nvrtc_version", lambda: (nvrtc[0], nvrtc[1] + 1))
    monkeypatch.setattr(compiler, "version", lambda: nvrtc)  # which chooses the options
    build()
    assert len(compiles) == len(list(folder.iterdir())) == 2


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:900] + bytes([b[900] ^ 1]) + b[901:]]
)
def test_a_damaged_entry_is_made_again(nvrtc, folder, damage):
    build()
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    build()
    assert entry.read_bytes() == whole


def test_a_changed_header_is_noticed(nvrtc, folder, compiles, monkeypatch):
    build()
    edited = shutil.copytree(compiler.SOURCES, folder.parent / "sources")
    with (edited / "common/common.cuh").open("a") as header:
        header.write("#error edited\n")
    monkeypatch.setattr(compiler, "SOURCES", edited)
    with pytest.raises(RuntimeError, match=r"common.cuh\(\d+\).*edited"):
        build()
    assert len(list(folder.iterdir())) == 1


def test_an_unwritable_home(nvrtc, folder, compiles, monkeypatch):
    folder.write_text("nothing can be made under a file, not even by root")
    monkeypatch.delenv("CUPYMLA_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(folder))
    build()
    build()
    assert compiles == ["cache/blocks.cu"]


def test_a_spare_folder_that_others_can_write_is_not_trusted(folder):
    folder.touch()
    spare = folder.parent / f"cupymla-{os.getuid()}"
    spare.mkdir()
    spare.chmod(0o777)
    path = disk_cache.entry("kernel", lambda: b"code")
    assert path.parent != spare and path.read_bytes().startswith(b"code")


def test_concurrent_processes(folder):
    program = """if True:
        import os
        from cupymla.cuda.jit import disk_cache
        for index in range(100):
            entry = disk_cache.entry(str(index), lambda: os.urandom(1) * 200_000).read_bytes()
            assert entry[:-32] == entry[:1] * 200_000
    """
    processes = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    assert sorted(path.name for path in folder.iterdir()) == sorted(map(str, range(100)))


def test_threads_import_cuda_core_one_at_a_time(monkeypatch):
    """A process's first kernels are compiled together, and cuda.core does not survive being imported like that."""
    inside, crowds = [], []

    def importing(name):
        inside.append(name)
        time.sleep(0.02)
        crowds.append(len(inside))
        inside.pop()

    monkeypatch.setattr(compiler, "importlib", types.SimpleNamespace(import_module=importing))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: compiler.cuda_core(), range(4)))
    assert crowds == [1] * 4


def test_import_makes_a_raw_module_of_every_source_and_compiles_none(folder):
    pytest.importorskip("cupy")
    program = """if True:
        import gc, cupy, cupymla
        from cupymla.cuda.jit import compiler, loader
        loaded = {m.name for m in gc.get_objects() if type(m) is loader.Module and type(m.raw) is cupy.RawModule}
        assert loaded == {path.stem for path in compiler.SOURCES.glob("*/*.cu")}, loaded
    """
    subprocess.run([sys.executable, "-c", program], check=True, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert not folder.exists()


@pytest.mark.parametrize(("version", "overlaps"), [((12, 2), False), ((12, 3), True)])
def test_programmatic_launches_need_a_driver_that_can_capture_them(nvrtc, monkeypatch, version, overlaps):
    machine = dataclasses.replace(toolkit.machine(), driver=libcuda.Driver(version))
    monkeypatch.setattr(toolkit, "machine", lambda: machine)
    raw = types.SimpleNamespace(kernel=types.SimpleNamespace(ptr=0))
    config = Kernel(Module("cache/blocks.cu", Target(90), {"THREADS": 32}), "copy_runs", raw)._config(0, 2, 2)
    names = {each.id.name.removeprefix("CU_LAUNCH_ATTRIBUTE_") for each in config.attrs}
    assert names == {"CLUSTER_DIMENSION", *["PROGRAMMATIC_STREAM_SERIALIZATION"] * overlaps}


def test_tensor_maps_are_encoded_at_aligned_addresses(monkeypatch):
    addresses = []
    monkeypatch.setattr(libcuda, "call", lambda function, encoded, *rest: addresses.append(encoded.value))
    for rows in range(1, 20):
        tensor_maps._encode.__wrapped__(1024, (64, rows), (128,), (64, 1))
    assert [address % 128 for address in addresses] == [0] * 19


def test_the_constants_of_a_tensor_map_are_the_drivers(nvrtc):
    driver, swizzles = toolkit.driver, toolkit.driver.CUtensorMapSwizzle
    assert driver.CUtensorMapDataType(tensor_maps._UINT16).name.endswith("_UINT16")
    assert driver.CUtensorMapInterleave(tensor_maps._INTERLEAVE_NONE).name.endswith("_NONE")
    assert driver.CUtensorMapL2promotion(tensor_maps._L2_PROMOTION_128B).name.endswith("_128B")
    assert driver.CUtensorMapFloatOOBfill(tensor_maps._FILL_WITH_ZEROS).name.endswith("_NONE")
    assert [swizzles(tensor_maps._SWIZZLES[each]).name.split("_")[-1] for each in (16, 128)] == ["NONE", "128B"]


def test_other_batches_never_compile(gpu, rng, monkeypatch):
    Batch(gpu, rng, [3]).check()
    monkeypatch.setattr(Module, "__init__", None)
    monkeypatch.setattr(compiler, "compile_source", None)
    Batch(gpu, rng, [900, 1, 70], queries=2, heads=128, page_size=16).check()


def test_other_prefills_never_compile(gpu, rng, monkeypatch):
    first, built, build = Turn(gpu, rng, [0], [3]), set(), Module.build
    monkeypatch.setattr(Module, "build", lambda module: built.add(module) or build(module))
    first.check()
    later, before = Turn(gpu, rng, [300, 9], [70, 1], padding=1), set(built)
    for form in ("expanded", "absorbed"):
        later.check(budget=100, form=form)
    assert built == before
