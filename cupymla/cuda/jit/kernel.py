"""Launches a loaded kernel, with its parameters given by name."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...runtime import ExecContext, toolkit
from ...runtime.recording import Locate, Replay
from ...runtime.streams import outside_capture_rules
from ...runtime.toolkit import check, driver
from . import compiler, structs
from .structs import Value

if TYPE_CHECKING:
    from .loader import Module


def _driver_supports(version: tuple[int, int]) -> bool:
    found = toolkit.machine().driver
    return found is not None and found.version >= version


class Kernel:
    """One `__global__` function on one device."""

    def __init__(self, owner: Module, name: str, raw: Any) -> None:
        self.name, self._raw = name, raw
        self.signature = structs.signatures(compiler.SOURCES, owner.file)[name]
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
        if self._overlaps:  # every kernel calls pdl_wait()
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

    def launch(self, ctx: ExecContext, blocks: int, cluster: int = 1, **parameters: Value | None) -> None:
        ctx.run(_Launch(self, blocks, cluster, self.signature(**parameters)))

    def start(self, blocks: int, cluster: int, parameters: int, stream: int) -> None:
        result = driver.cuLaunchKernelEx(self._config(stream, blocks, cluster), self._function, parameters, 0)
        if result[0]:
            check(result)


@functools.cache
def _packer(signature: structs.Struct) -> struct.Struct:
    """For the parameters, and after them the pointer to each that the driver takes."""
    return struct.Struct(f"{signature.format}{len(signature.members)}Q")


class _Launch:
    def __init__(self, kernel: Kernel, blocks: int, cluster: int, parameters: Value) -> None:
        self._parameters = parameters
        signature, items = parameters.struct, parameters.items.copy()
        for index in signature.pointers:
            items[index] = items[index].ptr if items[index] else 0
        for index in signature.tensor_maps:
            items[index] = items[index].layout.encode(items[index].array.ptr) if items[index] else b""
        packer = _packer(signature)
        buffer = bytearray(packer.size + 64)
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        self._bytes = memoryview(buffer)[-address % 64 :][: packer.size]
        address += -address % 64
        packer.pack_into(self._bytes, 0, *items, *[address + each.offset for each in signature.members])
        self._start = functools.partial(kernel.start, blocks, cluster, address + signature.size)

    def run(self, stream: int) -> None:
        self._start(stream)

    def relocatable(self, locate: Locate) -> Replay:
        (signature, items), content = self._parameters, self._bytes
        pointers = [
            (signature.leaves[index].offset // 8, *locate(items[index]))
            for index in signature.pointers
            if items[index] and items[index].origin is not None
        ]
        maps = [
            (signature.leaves[index].offset, items[index].layout, *locate(items[index].array))
            for index in signature.tensor_maps
            if items[index] and items[index].array.origin is not None
        ]
        words = content.cast("Q")

        def relocate(addresses: Sequence[int]) -> None:
            for word, at, distance in pointers:
                words[word] = addresses[at] + distance
            for offset, layout, at, distance in maps:
                content[offset : offset + 128] = layout.encode(addresses[at] + distance)

        return Replay(relocate, self._start)
