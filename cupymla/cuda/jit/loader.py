"""Each .cu file, at each set of parameters, as a memoised CuPy RawModule that compiles on first use."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import struct
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from ...runtime import toolkit
from ...runtime.streams import outside_capture_rules
from ...runtime.switches import options
from ...runtime.toolkit import check, cupy, driver
from . import compiler, disk_cache, structs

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
                self._kernels[name, device] = Kernel(self, self.raw.get_function(name))
        return self._kernels[name, device]


@functools.cache
def module(file: str, target: Target, **parameters: object) -> Module:
    return Module(file, target, parameters)


def build_together(*modules: Module) -> None:
    """Every new cache asks again, and starting threads takes milliseconds."""
    if missing := [each for each in modules if not each.built]:
        with ThreadPoolExecutor(len(missing)) as pool:
            list(pool.map(Module.build, missing))


class _Tape(threading.local):
    launches: list[Callable[[], object]] | None = None
    """While replay.py records, each launch adds a call that repeats it."""


tape = _Tape()


def _driver_supports(version: tuple[int, int]) -> bool:
    found = toolkit.machine().driver
    return found is not None and found.version >= version


def can_record() -> bool:
    """Whether the driver tells the sizes of a kernel's parameters."""
    return _driver_supports((12, 4))


class Kernel:
    def __init__(self, owner: Module, raw: Any) -> None:
        self._raw = raw
        self._function = driver.CUfunction(raw.kernel.ptr)
        self.threads = owner.parameters["THREADS"]
        self._shared_bytes = raw.max_dynamic_shared_size_bytes = owner.parameters.get("SHARED_BYTES", 0)
        self._clusters = owner.target.capability >= 90 and not owner.target.portable
        # Any launch may be captured, and an older driver's graphs have no programmatic edges.
        self._overlaps = self._clusters and _driver_supports((12, 3))
        self._config = functools.lru_cache(maxsize=256)(self._new_config)

    def blocks_per_multiprocessor(self) -> int:
        sizes = self.threads, self._shared_bytes
        with outside_capture_rules():
            return int(check(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(self._function, *sizes)))

    @functools.cached_property
    def largest_cluster(self) -> int:
        """For a kernel whose launch chooses the size."""
        if not self._clusters:
            return 1
        allowed = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        with outside_capture_rules():
            check(driver.cuFuncSetAttribute(self._function, allowed, 1))
            return int(check(driver.cuOccupancyMaxPotentialClusterSize(self._function, self._new_config(0, 16, 1))))

    def _new_config(self, stream: int, blocks: int, cluster: int) -> Any:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self.threads, 1, 1
        config.sharedMemBytes, config.hStream = self._shared_bytes, driver.CUstream(stream)
        attributes = []
        if self._overlaps:  # every kernel calls await_earlier_kernels()
            early = driver.CUlaunchAttribute()
            early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            attributes.append(early)
        if cluster > 1:
            size = driver.CUlaunchAttribute()
            size.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            size.value.clusterDim.x, size.value.clusterDim.y, size.value.clusterDim.z = cluster, 1, 1
            attributes.append(size)
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)
        return config

    def launch(self, stream: int, blocks: int, arguments: int, cluster: int = 1) -> None:
        """`arguments` comes from `Arguments.pack`."""
        result = driver.cuLaunchKernelEx(self._config(stream, blocks, cluster), self._function, arguments, 0)
        if result[0]:
            check(result)
        if tape.launches is not None:
            tape.launches.append(self._repeat(stream, blocks, arguments, cluster))

    @functools.cached_property
    def _parameter_sizes(self) -> list[int]:
        sizes: list[int] = []
        while not (found := driver.cuFuncGetParamInfo(self._function, len(sizes)))[0]:
            sizes.append(found[2])
        if not sizes or found[0] != driver.CUresult.CUDA_ERROR_INVALID_VALUE:  # which marks the end
            check(found)
        return sizes

    def _repeat(self, stream: int, blocks: int, arguments: int, cluster: int) -> Callable[[], None]:
        """The same launch, with its own copy of every parameter."""
        count = len(self._parameter_sizes)
        addresses = (ctypes.c_uint64 * count).from_address(arguments)
        parameters = [Block(content) for content in map(ctypes.string_at, addresses, self._parameter_sizes)]
        kept = Block(struct.pack(f"{count}P", *(each.address for each in parameters))), parameters
        return lambda: self.launch(stream, blocks, kept[0].address, cluster)


class Block:
    """Bytes at a fixed, aligned host address: a kernel parameter that is the same in many launches."""

    def __init__(self, content: bytes) -> None:
        self._buffer = ctypes.create_string_buffer(len(content) + 128)
        self.address = -(-ctypes.addressof(self._buffer) // 128) * 128  # a tensor map needs 64, or 128 in CUDA 13
        ctypes.memmove(self.address, content, len(content))


class Arguments(threading.local):
    """A kernel's parameters: a struct with the `struct` layout `fields`, then `blocks` Blocks."""

    def __init__(self, fields: str, blocks: int = 0) -> None:
        layout = struct.Struct(f"@{1 + blocks}P{fields}0q")  # the driver's array of pointers, then the struct
        buffer = ctypes.create_string_buffer(layout.size)
        self.address = ctypes.addressof(buffer)
        self.write = functools.partial(layout.pack_into, buffer, 0, self.address + 8 * (1 + blocks))

    def pack(self, *values: float | bytes) -> int:
        """Takes the Blocks' addresses, then the fields. The result is good until this thread packs again."""
        self.write(*values)
        return self.address
