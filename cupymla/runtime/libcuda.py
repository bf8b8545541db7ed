"""The NVIDIA driver through ctypes, which answers even where CuPy and cuda-bindings are missing or broken."""

from __future__ import annotations

import ctypes
import functools
import sys
from pathlib import Path
from typing import NamedTuple

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"


class Gpu(NamedTuple):
    name: str
    capability: int

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.capability})"


class Driver(NamedTuple):
    version: tuple[int, int]
    """The newest CUDA that it supports."""
    gpus: tuple[Gpu, ...] = ()
    failure: str | None = None
    """The name of the error with which it refused to start."""


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _error_name(status: int) -> str:
    name = ctypes.c_char_p()
    _library().cuGetErrorName(status, ctypes.byref(name))
    return name.value.decode() if name.value else f"error {status}"


def call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise RuntimeError(f"{function} failed with {_error_name(status)}")


def _integer(function: str, *arguments: int) -> int:
    result = ctypes.c_int()
    call(function, ctypes.byref(result), *arguments)
    return result.value


def _gpu(ordinal: int) -> Gpu:
    device, name = _integer("cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), device)
    major, minor = (_integer("cuDeviceGetAttribute", each, device) for each in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR))
    return Gpu(name.value.decode(), 10 * major + minor)


def driver() -> Driver | None:
    """Starts the driver, if there is one. No context is made."""
    try:
        library = _library()
    except OSError:
        return None
    number = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(number))  # where this fails, cuInit says why
    version = number.value // 1000, number.value % 1000 // 10
    if status := library.cuInit(0):
        return Driver(version, failure=_error_name(status))
    return Driver(version, tuple(map(_gpu, range(_integer("cuDeviceGetCount")))))


def gpu_on_the_bus() -> bool:
    """Whether Linux lists an NVIDIA GPU, with or without a driver for it."""
    try:
        return any(
            (each / "vendor").read_text().startswith(_NVIDIA)
            and (each / "class").read_text().startswith(_DISPLAY_CONTROLLER)
            for each in _PCI_DEVICES.iterdir()
        )
    except OSError:
        return False
