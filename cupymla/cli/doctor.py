"""Says what the kernels need, what was found, and how to mend what is missing."""

from __future__ import annotations

import importlib
import importlib.metadata
import platform
from collections.abc import Callable

import numpy as np

from .. import PagedCache, __version__, decode, options
from ..cuda import cublas
from ..cuda.jit import compiler, disk_cache
from ..runtime import toolkit
from ..runtime.diagnosis import Machine, Problem, dotted, first_line
from ..runtime.toolkit import cupy


def _driver(machine: Machine) -> str | Problem:
    if problem := machine.of_driver():
        return problem
    assert machine.driver
    return f"supports CUDA {dotted(machine.driver.version)}"


def _gpus(machine: Machine) -> str | Problem:
    if not (machine.driver and machine.driver.gpus):
        return Problem("none can be seen", "see the driver's line")
    return machine.of_gpus() or "; ".join(map(str, machine.driver.gpus))


def _cupy(machine: Machine) -> str | Problem:
    return machine.of_cupy() or f"{cupy.__version__}, for CUDA {machine.cupy}"


def _bindings(machine: Machine) -> str | Problem:
    return machine.of_bindings() or importlib.metadata.version("cuda-bindings")


def _nvrtc(machine: Machine) -> str | Problem:
    return machine.of_nvrtc() or dotted(compiler.version())


def _cuda_core(machine: Machine) -> str | Problem:
    try:
        return str(compiler.cuda_core().__version__)
    except RuntimeError as error:
        return Problem(str(error).removesuffix(f"; {machine.install}"), machine.install)


def _cublas(machine: Machine) -> str | Problem:
    if machine.of_driver():
        return Problem("it cannot be loaded without a driver", "see the driver's line")
    return cublas.problem() or dotted(cublas.version())


def _headers(machine: Machine) -> str | Problem:
    ours = f"{len(list(compiler.SOURCES.glob('*/*.cuh')))} of ours in {compiler.SOURCES}"
    try:
        folder = importlib.import_module("cuda.pathfinder").find_nvidia_header_directory("cudart")
    except (ImportError, AttributeError, RuntimeError):
        folder = None
    if not folder:
        cause = f"{ours}; none of CUDA's, which CuPy's own kernels need, though ours do not"
        return Problem(cause, machine.install, fatal=False)
    return f"{ours}; CUDA's in {folder}"


def _disk_cache(machine: Machine) -> str | Problem:
    wanted = disk_cache.directory()
    used = disk_cache.entry("probe", lambda: b"").parent
    return str(used) if used == wanted else f"{used}, as {wanted} is not writable (CUPYMLA_CACHE_DIR chooses another)"


def _kernels(machine: Machine) -> str | Problem:
    with cupy.cuda.Device(machine.usable_gpus()[0]):
        cache = PagedCache(1, 64, format="float16", device="cuda")
        rows, q = cupy.asarray(np.ones((3, 576), np.float16)), cupy.asarray(np.zeros((1, 1, 576), np.float16))
        cache.write(rows[:, :512], rows[:, 512:], [0, 1, 2])
        out, _ = decode(q[..., :512], q[..., 512:], cache, [[0]], [3], scale=1.0)
        if not (out.get() == 1).all():
            return Problem("decode gave a wrong result", "please report this, with the lines above")
    which = "; only the portable ones, as CUPYMLA_PORTABLE is set" if options.portable else ""
    return f"compile, load and give the right result{which}"


def main() -> int:
    """Fails where there is an NVIDIA GPU and a line is not ok."""
    machine = toolkit.machine()
    probes: dict[str, Callable[[Machine], str | Problem]] = {
        "driver": _driver,
        "GPU": _gpus,
        "CuPy": _cupy,
        "cuda-bindings": _bindings,
        "NVRTC": _nvrtc,
        "cuda.core": _cuda_core,
        "cuBLAS": _cublas,
        "headers": _headers,
        "kernel cache": _disk_cache,
        **({} if toolkit.why_no_gpu() else {"kernels": _kernels}),
    }
    print(f"cupymla {__version__}, Python {platform.python_version()}, NumPy {np.__version__}")
    healthy = True
    for name, probe in probes.items():
        try:
            found = probe(machine)
        except Exception as error:
            found = Problem(f"{type(error).__name__}: {first_line(error)}", "mend that, and any line above")
        if isinstance(found, Problem):
            status, healthy = "missing" if found.fatal else "warning", False
            print(f"{status:<9}{name:<14}{found.cause}\n{'':<23}-> {found.advice}", flush=True)
        else:
            print(f"ok       {name:<14}{found}", flush=True)
    if "kernels" not in probes:
        print("Every operation still runs on host arrays, in NumPy.")
    return int(machine.has_gpu and not healthy)
