"""The optional CUDA packages. Without them, or without a GPU, everything runs on the host."""

from __future__ import annotations

import functools
import importlib
from typing import Any

INSTALL = 'install the extra: pip install ".[cuda12]" (or ".[cuda13]") in a clone of cupymla'
import_errors: dict[str, Exception] = {}


def _optional(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except Exception as error:  # a broken install must not take the host side down with it
        import_errors[name] = error
        return None


cupy = _optional("cupy")
driver = _optional("cuda.bindings.driver")
nvrtc = _optional("cuda.bindings.nvrtc")


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def check(result: tuple[Any, ...]) -> Any:
    """Unpack what a cuda-bindings call returned, raising if it failed."""
    if result[0]:
        raise RuntimeError(f"CUDA call failed with {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


@functools.cache
def why_no_gpu() -> str | None:
    """What keeps kernels from running here, or None if nothing does."""
    for name, error in import_errors.items():
        return f"{name} cannot be imported ({first_line(error)}); {INSTALL}"
    try:
        return None if cupy.cuda.runtime.getDeviceCount() else "CUDA finds no GPU"
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return f"CUDA finds no GPU ({error})"


def default_device() -> str:
    """What `device=None` means: "cuda" if the kernels can run here, and otherwise "cpu"."""
    return "cpu" if why_no_gpu() else "cuda"


def require_gpu() -> None:
    if reason := why_no_gpu():
        raise RuntimeError(f"this needs a GPU, but {reason}. Run `python -m cupymla doctor`.")


@functools.cache
def capability(device: int) -> int:
    """The compute capability as one number: 90 for an H100."""
    return int(cupy.cuda.Device(device).compute_capability)


@functools.cache
def multiprocessors(device: int) -> int:
    return int(cupy.cuda.Device(device).attributes["MultiProcessorCount"])


def device_name(device: int) -> str:
    return str(cupy.cuda.runtime.getDeviceProperties(device)["name"].decode())
