"""The optional CUDA packages. Without them, or without a GPU, everything runs on the host."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import os
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from . import libcuda
from .diagnosis import Machine, Problem

_CUPY_BUILDS = "cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x"
_SEE_DOCTOR = "Run `python -m cupymla doctor` for more."
_Found = TypeVar("_Found")
import_errors: dict[str, Exception] = {}


def _optional(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except Exception as error:  # a broken install must not take the NumPy references down with it
        import_errors[name] = error
        return None


cupy = _optional("cupy")
driver = _optional("cuda.bindings.driver")
nvrtc = _optional("cuda.bindings.nvrtc")


def check(result: tuple[Any, ...]) -> Any:
    """Unpack what a cuda-bindings call returned, raising if it failed."""
    if result[0]:
        raise RuntimeError(f"CUDA call failed with {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


def _ask(module: str, question: Callable[[], _Found]) -> _Found | Exception:
    try:
        return import_errors.get(module) or question()
    except Exception as error:  # the type depends on the version of cuda-bindings
        return error


@functools.cache
def nvrtc_version() -> tuple[int, int] | Exception:
    """Or why NVRTC cannot be loaded. This does not start the driver."""
    return _ask("cuda.bindings.nvrtc", lambda: check(nvrtc.nvrtcVersion()))


@functools.cache
def machine() -> Machine:
    compiles = isinstance(nvrtc_version(), tuple)
    return Machine(
        driver=libcuda.driver(),
        gpu_on_the_bus=libcuda.gpu_on_the_bus(),
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        cupy=_ask("cupy", lambda: int(cupy.cuda.driver.get_build_version()) // 1000),
        cupy_builds=tuple(name for name in _CUPY_BUILDS if any(importlib.metadata.distributions(name=name))),
        bindings=_ask("cuda.bindings.driver", lambda: int(driver.CUDA_VERSION) // 1000),
        nvrtc=nvrtc_version(),
        architectures=tuple(check(nvrtc.nvrtcGetSupportedArchs())) if compiles else (),
    )


@functools.cache
def why_no_gpu() -> str | None:
    """What keeps kernels from running here, with what to do about it; or None if nothing does."""
    return next((str(each) for each in machine().problems() if each.fatal), None)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"{message}. {_SEE_DOCTOR}", RuntimeWarning, stacklevel=3)


def report(problem: Problem | None) -> None:
    """Raises if it is fatal, and otherwise warns once."""
    if problem and problem.fatal:
        raise RuntimeError(f"{problem}. {_SEE_DOCTOR}")
    if problem:
        _warn_once(str(problem))


def default_device() -> str:
    """What `device=None` means: a GPU on which the kernels run, or else "cpu". It warns once if a GPU goes unused."""
    if reason := why_no_gpu():
        if machine().has_gpu:
            _warn_once(f"cupymla runs on the CPU, since {reason}")
        return "cpu"
    report(machine().of_gpus())
    usable = machine().usable_gpus()
    return "cuda" if cupy.cuda.runtime.getDevice() in usable else f"cuda:{usable[0]}"


def require_gpu() -> None:
    if reason := why_no_gpu():
        raise RuntimeError(f"this needs a GPU, but {reason}. {_SEE_DOCTOR}")


@functools.cache
def require_device(device: int) -> None:
    """Comes before the first kernel on a GPU."""
    require_gpu()
    for problem in (machine().of_gpu(device), machine().of_cupy(), machine().of_bindings(), machine().of_nvrtc()):
        report(problem)


@functools.cache
def capability(device: int) -> int:
    """The compute capability as one number: 90 for an H100."""
    return int(cupy.cuda.Device(device).compute_capability)


@functools.cache
def multiprocessors(device: int) -> int:
    return int(cupy.cuda.Device(device).attributes["MultiProcessorCount"])


def device_name(device: int) -> str:
    return str(cupy.cuda.runtime.getDeviceProperties(device)["name"].decode())
