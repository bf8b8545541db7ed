"""Every way in which a GPU goes unused or misused is said aloud, by the doctor and by the first call."""

import configparser
import ctypes
import dataclasses
import os
import subprocess
import sys
import types
import warnings
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from cupymla import PagedCache
from cupymla.cli import doctor
from cupymla.cuda import cublas
from cupymla.cuda.jit import compiler, loader
from cupymla.runtime import diagnosis, libcuda, toolkit
from cupymla.runtime.diagnosis import Machine
from cupymla.runtime.libcuda import Driver, Gpu

H100, T4, B300 = Gpu("H100", 90), Gpu("Tesla T4", 75), Gpu("B300", 103)
HEALTHY = Machine(Driver((12, 8), (H100,)), True, None, 12, ("cupy-cuda12x",), 12, (12, 8), (75, 80, 90, 100, 120))
CUDA_13 = Driver((13, 0), (H100,))
NO_CUPY = ModuleNotFoundError("No module named 'cupy'", name="cupy")


def failing(name):
    return Driver((12, 8), failure=f"CUDA_ERROR_{name}")


def forget():
    for function in (toolkit.why_no_gpu, toolkit.require_device, toolkit._warn_once):
        function.cache_clear()


@pytest.fixture
def pretend(monkeypatch):
    """Puts a machine that differs from a healthy one in the place of this one."""

    def change(**differences):
        machine = dataclasses.replace(HEALTHY, **differences)
        runtime = types.SimpleNamespace(getDevice=lambda: 0)
        monkeypatch.setattr(toolkit, "machine", lambda: machine)
        monkeypatch.setattr(toolkit, "nvrtc_version", lambda: machine.nvrtc)
        monkeypatch.setattr(toolkit, "cupy", types.SimpleNamespace(cuda=types.SimpleNamespace(runtime=runtime)))
        monkeypatch.setattr(toolkit, "capability", lambda device: machine.driver.gpus[device].capability)
        monkeypatch.setattr(cublas, "version", lambda: (12, 8))
        monkeypatch.setattr(doctor, "cupy", types.SimpleNamespace(__version__="14"))
        monkeypatch.setattr(doctor.importlib.metadata, "version", lambda name: "12.9")
        for probe in ("_cuda_core", "_headers", "_kernels"):
            monkeypatch.setattr(doctor, probe, lambda machine: "as on a healthy machine")
        forget()

    yield change
    forget()


UNUSED = {
    "no driver": ({"driver": None}, "an NVIDIA GPU, but no driver", "--gpus all"),
    "a driver for CUDA 11": ({"driver": Driver((11, 8), (H100,))}, "only CUDA 11.8", "release 525"),
    "a half-updated driver": ({"driver": failing("SYSTEM_DRIVER_MISMATCH")}, "DRIVER_MISMATCH", "reboot"),
    "the toolkit's stub": ({"driver": failing("STUB_LIBRARY")}, "STUB_LIBRARY", "LD_LIBRARY_PATH"),
    "a forked process": ({"driver": failing("NOT_INITIALIZED")}, "NOT_INITIALIZED", "spawn"),
    "any other failure": ({"driver": failing("UNKNOWN"), "gpu_on_the_bus": False}, "UNKNOWN", "nvidia-smi"),
    "a hidden GPU": ({"driver": failing("NO_DEVICE"), "visible_devices": "7"}, "CUDA_VISIBLE_DEVICES='7'", "unset"),
    "a T4": ({"driver": Driver((12, 8), (T4,))}, "Tesla T4 (sm_75), and the kernels need sm_80", 'device="cpu"'),
    "a T4 without CuPy": ({"driver": Driver((12, 8), (T4,)), "cupy": NO_CUPY}, "need sm_80", 'device="cpu"'),
    "no CuPy, CUDA 12": ({"cupy": NO_CUPY}, "CuPy is not installed", 'install ".[cuda12]" in'),
    "no CuPy, CUDA 13": ({"cupy": NO_CUPY, "driver": CUDA_13}, "CuPy is not installed", 'install ".[cuda13]" in'),
    "CuPy lacks a module": (
        {"cupy": ModuleNotFoundError("No module named 'nvmath'", name="nvmath")},
        "CuPy cannot be imported (No module named 'nvmath')",
        "mend that",
    ),
    "two CuPys": (
        {"cupy": ImportError("undefined symbol"), "cupy_builds": ("cupy-cuda12x", "cupy-cuda13x")},
        "cupy-cuda12x and cupy-cuda13x overwrite",
        "uninstall",
    ),
    "CuPy newer than the driver": ({"cupy": 13}, "CuPy is for CUDA 13, and the driver", '".[cuda12]"'),
    "no bindings": (
        {"bindings": ModuleNotFoundError("No module named 'cuda'", name="cuda")},
        "cuda-bindings is not installed",
        '".[cuda12]"',
    ),
    "bindings newer than the driver": ({"bindings": 13}, "cuda-bindings is for CUDA 13", "release 580"),
    "no NVRTC": ({"nvrtc": RuntimeError("no libnvrtc"), "architectures": ()}, "(no libnvrtc)", '".[cuda12]"'),
    "NVRTC 12.3": ({"nvrtc": (12, 3)}, "NVRTC 12.3 is too old", "--upgrade nvidia-cuda-nvrtc-cu12"),
    "NVRTC 12.8 on sm_103": ({"driver": Driver((12, 9), (B300,))}, "cannot compile for cuda:0", "--upgrade"),
    "NVRTC newer than the driver": ({"nvrtc": (13, 0)}, "NVRTC 13.0 is for CUDA 13, and the driver", "release 580"),
}


@pytest.mark.parametrize(("differences", "cause", "advice"), UNUSED.values(), ids=UNUSED)
def test_an_unused_gpu(pretend, capsys, differences, cause, advice):
    pretend(**differences)
    with pytest.warns(RuntimeWarning, match="runs on the CPU") as warned:
        assert [toolkit.default_device(), toolkit.default_device()] == ["cpu", "cpu"]
    with pytest.raises(RuntimeError) as on_device_arrays:
        loader.target_of(0)
    with pytest.raises(ValueError, match="device") as on_request:
        PagedCache(1, 8, device="cuda")
    assert doctor.main() == 1 and len(warned) == 1
    for said in (warned[0].message, on_device_arrays.value, on_request.value, capsys.readouterr().out):
        assert cause in str(said) and advice in str(said)


@pytest.mark.parametrize(
    ("differences", "cause"),
    [
        ({"nvrtc": (13, 0)}, "NVRTC 13.0 is for CUDA 13, but CuPy is for CUDA 12"),
        ({"bindings": 13}, "cuda-bindings is for CUDA 13, but CuPy is for CUDA 12"),
        ({"cupy_builds": ("cupy", "cupy-cuda12x")}, "overwrite each other"),
    ],
)
def test_mixed_packages_that_the_driver_can_run(pretend, capsys, differences, cause):
    pretend(driver=CUDA_13, **differences)
    assert toolkit.default_device() == "cuda"
    with pytest.warns(RuntimeWarning, match=cause) as warned:
        assert loader.target_of(0).capability == loader.target_of(0).capability == 90
    assert len(warned) == 1 and doctor.main() == 1 and cause in capsys.readouterr().out


@pytest.mark.parametrize(("driver", "status"), [(HEALTHY.driver, "missing"), (CUDA_13, "warning")])
def test_cublas_of_another_cuda(pretend, monkeypatch, capsys, driver, status):
    pretend(driver=driver)
    monkeypatch.setattr(cublas, "version", lambda: (13, 1))
    assert doctor.main() == 1
    assert f"{status}  cuBLAS        cuBLAS 13.1 is for CUDA 13" in capsys.readouterr().out


def test_an_old_gpu_before_a_new_one(pretend):
    pretend(driver=Driver((12, 8), (T4, H100)))
    with pytest.warns(RuntimeWarning, match="cuda:0 is Tesla T4"):
        assert toolkit.default_device() == "cuda:1"
    assert loader.target_of(1).capability == 90
    with pytest.raises(RuntimeError, match="cuda:0 is Tesla T4"):
        loader.target_of(0)


@pytest.mark.parametrize(
    ("differences", "device"),
    [
        ({}, "cuda"),
        ({"driver": None, "gpu_on_the_bus": False, "cupy": NO_CUPY}, "cpu"),
        ({"driver": None, "gpu_on_the_bus": False, "visible_devices": ""}, "cpu"),
        ({"driver": failing("NO_DEVICE"), "gpu_on_the_bus": False}, "cpu"),
        ({"driver": failing("STUB_LIBRARY"), "gpu_on_the_bus": False}, "cpu"),
    ],
)
def test_silence_where_no_gpu_is_wasted(pretend, differences, device):
    pretend(**differences)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert toolkit.default_device() == device
    assert doctor.main() == 0


def test_an_old_nvrtc_is_not_given_the_source(pretend):
    pretend(nvrtc=(12, 3))
    with pytest.raises(RuntimeError, match=r"NVRTC 12\.3 is too old: the kernels need 12\.4"):
        compiler.compile_source("", "empty.cu", "sm_80")


def test_without_cuda_core(nvrtc, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cuda.core", None)
    with pytest.raises(RuntimeError, match=r"cuda\.core cannot be imported .*; run pip install"):
        compiler.compile_source("", "empty.cu", "sm_80")
    assert doctor.main() == toolkit.machine().has_gpu
    assert "missing  cuda.core     cuda.core cannot be imported" in capsys.readouterr().out


def test_a_home_that_cannot_be_written(tmp_path):
    """With the real CuPy, which makes its cache when it is imported."""
    pytest.importorskip("cupy")
    (home := tmp_path / "home").write_text("nothing can be made under a file, not even by root")
    program = """if True:
        import sys
        from cupymla import PagedCache
        from cupymla.runtime import libcuda
        from cupymla.cli import doctor
        libcuda.driver = lambda: libcuda.Driver((13, 0), (libcuda.Gpu("H100", 90),))
        assert PagedCache(1, 8).device == "cpu"
        sys.exit(doctor.main())
    """
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment |= {"HOME": str(home), "TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    for said in (done.stdout, done.stderr):
        assert f"cannot create {home}" in said and "set CUPY_CACHE_DIR" in said


def test_the_cause_under_cupys_banner():
    error = ImportError("\n=====\nFailed to import CuPy.")
    error.__cause__ = ImportError("libcudart.so.12: cannot open shared object file")
    assert "libcudart.so.12" in dataclasses.replace(HEALTHY, cupy=error).of_cupy().cause


@pytest.mark.parametrize(
    ("vendor", "kind", "found"),
    [("0x10de", "0x030200", True), ("0x10de", "0x040300", False), ("0x1002", "0x030000", False)],
)
def test_a_gpu_is_seen_without_its_driver(tmp_path, monkeypatch, vendor, kind, found):
    (device := tmp_path / "0000:01:00.0").mkdir()
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "class").write_text(f"{kind}\n")
    monkeypatch.setattr(libcuda, "_PCI_DEVICES", tmp_path)
    assert libcuda.gpu_on_the_bus() is found


def test_the_extra_asks_for_the_least_nvrtc():
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    (wanted,) = (Requirement(line) for line in setup["options.extras_require"]["cuda12"].split() if "nvrtc" in line)
    assert str(wanted.specifier) == f">={diagnosis.dotted(diagnosis.LEAST_NVRTC)}"


@pytest.mark.gpu
def test_the_driver_tells_what_cupy_sees():
    runtime, found = toolkit.cupy.cuda.runtime, libcuda.driver()
    assert found.version == (runtime.driverGetVersion() // 1000, runtime.driverGetVersion() % 1000 // 10)
    devices = range(runtime.getDeviceCount())
    assert found.gpus == tuple(Gpu(toolkit.device_name(each), toolkit.capability(each)) for each in devices)
    with pytest.raises(RuntimeError, match="cuDeviceGet failed with CUDA_ERROR_INVALID_DEVICE"):
        libcuda.call("cuDeviceGet", ctypes.byref(ctypes.c_int()), 999)


@pytest.mark.gpu
def test_a_real_gpu_that_is_hidden():
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "99"}
    done = subprocess.run([sys.executable, "-m", "cupymla", "doctor"], env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "CUDA_VISIBLE_DEVICES='99' leaves no GPU" in done.stdout
