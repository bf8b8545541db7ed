"""From what a machine has, to what keeps the kernels from its GPUs and how to mend that."""

from __future__ import annotations

import traceback
from dataclasses import dataclass
from typing import NamedTuple

from .libcuda import Driver

LEAST_CAPABILITY = 80
LEAST_NVRTC = 12, 4
"""The first with `__maxnreg__`. setup.cfg has the same bound."""
_DRIVER_RELEASES = {12: 525, 13: 580}
"""The first for each major version of CUDA."""
_AFTER_FAILED_START = {
    "CUDA_ERROR_NO_DEVICE": "see whether nvidia-smi lists one; in a container, pass it through (docker run --gpus all)",
    "CUDA_ERROR_NOT_INITIALIZED": 'CUDA does not survive a fork: start processes with the "spawn" method',
    "CUDA_ERROR_STUB_LIBRARY": "take the toolkit's stubs folder out of LD_LIBRARY_PATH",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "the driver's library and kernel module differ: reboot after an update",
    "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE": "take the cuda-compat folder out of LD_LIBRARY_PATH, or reboot",
    "CUDA_ERROR_SYSTEM_NOT_READY": "start nvidia-fabricmanager",
}


class Problem(NamedTuple):
    cause: str
    advice: str
    fatal: bool = True
    """Otherwise the kernels still run."""

    def __str__(self) -> str:
        return f"{self.cause}; {self.advice}"


def first_line(error: BaseException) -> str:
    """Of the error at the root, since CuPy wraps it in a banner."""
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0] or type(error).__name__


def dotted(version: tuple[int, int]) -> str:
    return "{}.{}".format(*version)


def _is_absent(error: Exception, package: str) -> bool:
    return isinstance(error, ModuleNotFoundError) and f"{package}.".startswith(f"{error.name}.")


def _failed_in_makedirs(error: Exception) -> bool:
    return any(frame.name == "makedirs" for frame in traceback.extract_tb(error.__traceback__))


@dataclass(frozen=True)
class Machine:
    """What was found. A package that failed to load is given as its error."""

    driver: Driver | None
    gpu_on_the_bus: bool
    visible_devices: str | None
    """CUDA_VISIBLE_DEVICES."""
    cupy: int | Exception
    """The major version of CUDA that it was built for."""
    cupy_builds: tuple[str, ...]
    bindings: int | Exception
    nvrtc: tuple[int, int] | Exception
    architectures: tuple[int, ...]
    """That NVRTC compiles for."""

    @property
    def has_gpu(self) -> bool:
        """Whether there is a sign of an NVIDIA GPU, usable or not."""
        if self.driver is None or self.driver.failure == "CUDA_ERROR_STUB_LIBRARY":
            return self.gpu_on_the_bus
        no_device = self.driver.failure == "CUDA_ERROR_NO_DEVICE" and self.visible_devices is None
        return self.gpu_on_the_bus or not no_device

    @property
    def _driver_major(self) -> int | None:
        return self.driver.version[0] if self.driver and not self.driver.failure else None

    @property
    def install(self) -> str:
        """The advice for a missing package: the extra that suits CuPy if it is there, and the driver."""
        majors = [each for each in (self.cupy, self._driver_major) if isinstance(each, int)]
        extra = '".[cuda12]" (or ".[cuda13]")'
        if majors:
            extra = '".[cuda13]"' if min(majors) >= 13 else '".[cuda12]"'
        return f"run pip install {extra} in a clone of cupymla"

    def problems(self) -> list[Problem]:
        """Those of the hardware come first, since no package would mend them."""
        found = self.of_driver(), self.of_gpus(), self.of_cupy(), self.of_bindings(), self.of_nvrtc()
        return [each for each in found if each]

    def usable_gpus(self) -> list[int]:
        return [device for device in range(len(self.driver.gpus if self.driver else ())) if not self.of_gpu(device)]

    def of_driver(self) -> Problem | None:
        if self.driver is None:
            if not self.gpu_on_the_bus:
                return Problem("there is no NVIDIA driver", "the kernels need an NVIDIA GPU and its driver")
            return Problem(
                "there is an NVIDIA GPU, but no driver",
                "install one; in a container, pass the GPU through (docker run --gpus all)",
            )
        failure, hidden = self.driver.failure, self.visible_devices
        if failure in ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_INVALID_DEVICE") and hidden is not None:
            return Problem(f"CUDA_VISIBLE_DEVICES={hidden!r} leaves no GPU", "unset it, or name a GPU of nvidia-smi -L")
        if failure:
            advice = _AFTER_FAILED_START.get(failure, "see what nvidia-smi says")
            return Problem(f"the driver does not start ({failure})", advice)
        if self.driver.version[0] < 12:
            cause = f"the driver supports only CUDA {dotted(self.driver.version)}"
            return Problem(cause, f"update it to release {_DRIVER_RELEASES[12]} or later")
        return None

    def of_gpu(self, device: int) -> Problem | None:
        assert self.driver
        gpu = self.driver.gpus[device]
        if gpu.capability < LEAST_CAPABILITY:
            return Problem(
                f"cuda:{device} is {gpu}, and the kernels need sm_{LEAST_CAPABILITY} or newer",
                'use a newer GPU, or device="cpu"',
            )
        if isinstance(self.nvrtc, tuple) and self.architectures and gpu.capability not in self.architectures:
            return Problem(
                f"NVRTC {dotted(self.nvrtc)} cannot compile for cuda:{device}, which is {gpu}", self._upgrade_nvrtc
            )
        return None

    def of_gpus(self) -> Problem | None:
        """Of the first that cannot be used. It is fatal if none can."""
        problems = (self.of_gpu(device) for device in range(len(self.driver.gpus if self.driver else ())))
        first = next(filter(None, problems), None)
        return first and first._replace(fatal=not self.usable_gpus())

    def of_cupy(self) -> Problem | None:
        error = self.cupy
        if isinstance(error, OSError) and _failed_in_makedirs(error):
            return Problem(
                f"CuPy cannot be imported, as it cannot create {error.filename} ({error.strerror})",
                "set CUPY_CACHE_DIR, or HOME, to a folder that can be written",
            )
        if len(self.cupy_builds) > 1:
            builds = " and ".join(self.cupy_builds)
            advice = f"uninstall them all, then {self.install}"
            return Problem(f"{builds} overwrite each other", advice, isinstance(error, Exception))
        return self._of_package("CuPy", "cupy", self.cupy)

    def of_bindings(self) -> Problem | None:
        return self._of_package("cuda-bindings", "cuda.bindings.driver", self.bindings)

    def of_nvrtc(self) -> Problem | None:
        if isinstance(self.nvrtc, Exception):
            return Problem(f"NVRTC cannot be loaded ({first_line(self.nvrtc)})", self.install)
        name = f"NVRTC {dotted(self.nvrtc)}"
        if self.nvrtc < LEAST_NVRTC:
            return Problem(f"{name} is too old: the kernels need {dotted(LEAST_NVRTC)}", self._upgrade_nvrtc)
        return self.of_library(name, self.nvrtc[0])

    def of_library(self, name: str, major: int) -> Problem | None:
        """Of one that was built for this major version of CUDA."""
        mixed = isinstance(self.cupy, int) and major != self.cupy
        if self.driver and self._driver_major and major > self._driver_major:
            release = f" to release {_DRIVER_RELEASES[major]} or later" if major in _DRIVER_RELEASES else ""
            return Problem(
                f"{name} is for CUDA {major}, and the driver supports only CUDA {dotted(self.driver.version)}",
                f"update the driver{release}, or in a new environment with no CUDA {major} packages {self.install}",
            )
        if mixed:
            return Problem(
                f"{name} is for CUDA {major}, but CuPy is for CUDA {self.cupy}",
                "make a new environment in which CuPy, torch and the nvidia-* packages are all for one of them",
                fatal=False,
            )
        return None

    def _of_package(self, name: str, module: str, found: int | Exception) -> Problem | None:
        if isinstance(found, int):
            return self.of_library(name, found)
        if _is_absent(found, module):
            return Problem(f"{name} is not installed", self.install)
        return Problem(
            f"{name} cannot be imported ({first_line(found)})", f"mend that, or in a new environment {self.install}"
        )

    @property
    def _upgrade_nvrtc(self) -> str:
        major = self.nvrtc[0] if isinstance(self.nvrtc, tuple) else 12
        return f"run pip install --upgrade nvidia-cuda-nvrtc{'-cu12' if major <= 12 else ''}"
