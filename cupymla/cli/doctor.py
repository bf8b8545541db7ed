"""Says what the kernels need, what was found, and how to mend what is missing."""

from __future__ import annotations

import importlib
import importlib.metadata
import os
import platform
from collections.abc import Callable

import numpy as np

from .. import PagedCache, __version__, decode, toolkit
from ..cuda import compiler, disk_cache
from ..toolkit import INSTALL, cupy


class _Missing(Exception):
    """Its arguments are what is wrong and how to mend it."""


def _require(module: str) -> None:
    if error := toolkit.import_errors.get(module):
        raise _Missing(str(error).strip().splitlines()[0], INSTALL)


def _cupy() -> str:
    builds = sorted({each.name for each in importlib.metadata.distributions() if each.name.startswith("cupy-")})
    if len(builds) > 1:
        raise _Missing(f"{' and '.join(builds)} overwrite each other", "uninstall them all, then install one")
    _require("cupy")
    return f"{cupy.__version__}, for CUDA {cupy.cuda.driver.get_build_version() // 1000}"


def _bindings() -> str:
    _require("cuda.bindings.driver")
    return importlib.metadata.version("cuda-bindings")


def _driver() -> str:
    if cupy is None:
        raise _Missing("not looked for", "install CuPy first")
    version, wanted = cupy.cuda.runtime.driverGetVersion(), cupy.cuda.driver.get_build_version() // 1000
    if not version:
        raise _Missing("no NVIDIA driver", "install one; in a container, pass the GPU through (docker run --gpus all)")
    found = f"supports CUDA {version // 1000}.{version % 1000 // 10}"
    if version // 1000 < wanted:
        raise _Missing(f"{found}, and CuPy needs {wanted}", "update the driver, or install the cuda12 extra instead")
    return found


def _nvrtc() -> str:
    try:
        return "{}.{}".format(*compiler.version())
    except RuntimeError as error:
        raise _Missing(str(error).removesuffix(f": {INSTALL}"), INSTALL) from None


def _headers() -> str:
    ours = f"{len(list(compiler.SOURCES.glob('*.cuh')))} of ours in {compiler.SOURCES}"
    try:
        folder = importlib.import_module("cuda.pathfinder").find_nvidia_header_directory("cudart")
    except (ImportError, AttributeError, RuntimeError):
        folder = None
    if not folder:
        raise _Missing(f"{ours}; none of CUDA's, which CuPy's own kernels need, though ours do not", INSTALL)
    return f"{ours}; CUDA's in {folder}"


def _gpus() -> str:
    if reason := toolkit.why_no_gpu():
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        advice = (
            "mend the above, if this machine has one" if hidden is None else f"check CUDA_VISIBLE_DEVICES={hidden!r}"
        )
        raise _Missing(reason.removesuffix(f"; {INSTALL}"), advice)
    devices = range(cupy.cuda.runtime.getDeviceCount())
    found = "; ".join(f"{toolkit.device_name(each)} (sm_{toolkit.capability(each)})" for each in devices)
    if max(map(toolkit.capability, devices)) < 80:
        raise _Missing(found, 'the kernels need sm_80 or newer; use device="cpu"')
    return found


def _disk_cache() -> str:
    wanted = disk_cache.directory()
    used = disk_cache.entry("probe", lambda: b"").parent
    return str(used) if used == wanted else f"{used}, as {wanted} is not writable (CUPYMLA_CACHE_DIR chooses another)"


def _kernels() -> str:
    cache = PagedCache(1, 64, format="float16", device="cuda")
    rows, q = cupy.asarray(np.ones((3, 576), np.float16)), cupy.asarray(np.zeros((1, 1, 576), np.float16))
    cache.write(rows[:, :512], rows[:, 512:], [0, 1, 2])
    out, _ = decode(q[..., :512], q[..., 512:], cache, [[0]], [3], scale=1.0)
    if not (out.get() == 1).all():
        raise _Missing("decode gave a wrong result", "please report this, with the lines above")
    return "compile, load and give the right result"


def main() -> int:
    """Fails only where there is a GPU and the kernels do not run on it."""
    probes: dict[str, Callable[[], str]] = {
        "CuPy": _cupy,
        "cuda-bindings": _bindings,
        "driver": _driver,
        "NVRTC": _nvrtc,
        "headers": _headers,
        "GPU": _gpus,
        "kernel cache": _disk_cache,
        **({} if toolkit.why_no_gpu() else {"kernels": _kernels}),
    }
    print(f"cupymla {__version__}, Python {platform.python_version()}, NumPy {np.__version__}")
    missing = []
    for name, probe in probes.items():
        try:
            print(f"ok       {name:<14}{probe()}", flush=True)
        except Exception as error:
            problem, advice = error.args if isinstance(error, _Missing) else (repr(error), "mend the above first")
            print(f"missing  {name:<14}{problem}\n{'':<23}-> {advice}")
            missing.append(name)
    if "kernels" not in probes:
        print("Every operation still runs on host arrays, in NumPy.")
    return int("kernels" in missing)
