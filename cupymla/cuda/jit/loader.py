"""Each .cu file, at each set of parameters, as a memoised CuPy RawModule that compiles on first use."""

from __future__ import annotations

import functools
import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from ...runtime import toolkit
from ...runtime.streams import outside_capture_rules
from ...runtime.switches import options
from ...runtime.toolkit import cupy
from . import compiler, disk_cache, structs
from .kernel import Kernel

HOPPER_SHARED_BYTES = 227 * 1024
PORTABLE_SHARED_BYTES = 99 * 1024
"""What a block may have on sm_86, sm_89 and sm_120."""


class Target(NamedTuple):
    """What to compile for."""

    capability: int = 90
    portable: bool = False

    @property
    def arch(self) -> str:
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"

    @property
    def hopper(self) -> bool:
        return self.capability == 90 and not self.portable


def target_of(device: int) -> Target:
    toolkit.require_device(device)
    return Target(toolkit.capability(device), options.portable)


class Module:
    """`THREADS`, and `SHARED_BYTES` if it is given, are both parameters of the source and the launch's settings."""

    def __init__(self, file: str, target: Target, parameters: dict[str, Any]) -> None:
        self.file, self.target, self.parameters = file, target, parameters
        self.name = Path(file).stem
        macros, root = {"PORTABLE": int(target.portable), **parameters}, compiler.SOURCES
        self.source = "".join(f"#define {name} {value}\n" for name, value in macros.items())
        self.source += compiler.with_headers(root, file) + structs.assertions(root, file)
        key = self.source, target.arch, compiler.OPTIONS, toolkit.nvrtc_version()
        digest = hashlib.sha256(repr(key).encode()).hexdigest()
        self._path = disk_cache.directory() / f"{self.name}-{target.arch}-{digest[:32]}.cubin"
        self.raw = cupy and cupy.RawModule(path=str(self._path))  # which reads nothing until it is asked for a kernel
        self._kernels: dict[tuple[str, int], Kernel] = {}
        self._lock = threading.Lock()
        self.built = False

    def compile(self) -> compiler.Compiled:
        return compiler.compile_source(self.source, self.file, self.target.arch)

    def build(self) -> None:
        """See that the cubin is on disk."""
        with self._lock:
            path = disk_cache.entry(self._path.name, lambda: self.compile().cubin)
            if path != self._path:
                self._path, self.raw = path, cupy and cupy.RawModule(path=str(path))
            self.built = True

    def kernel(self, name: str, device: int) -> Kernel:
        """A kernel on `device`, which must be current."""
        if (name, device) not in self._kernels:
            if not (self.built and self._path.exists()):
                self.build()
            with outside_capture_rules():
                self._kernels[name, device] = Kernel(self, name, self.raw.get_function(name))
        return self._kernels[name, device]


@functools.cache
def module(file: str, target: Target, **parameters: object) -> Module:
    return Module(file, target, parameters)


def build_together(*modules: Module) -> None:
    """Compiles in parallel. Starting threads takes milliseconds, so none is started if all are built."""
    if missing := [each for each in modules if not each.built]:
        with ThreadPoolExecutor(len(missing)) as pool:
            list(pool.map(Module.build, missing))
