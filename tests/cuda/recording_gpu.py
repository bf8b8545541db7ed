"""A stand-in for the CUDA driver that notes each launch and runs none, so that launchers can be tested with no GPU.

Its arrays are real CuPy arrays, on a GPU that does not exist and in the host's memory. Everything above the driver's
own calls runs as it does on a GPU.
"""

import bisect
import contextlib
import ctypes
import dataclasses
import itertools
import struct
from collections import deque
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np

from cupymla.cuda import cublas, linear_fp8, prefill, tensor_maps
from cupymla.cuda.jit import compiler, loader, structs
from cupymla.cuda.jit.kernel import Kernel
from cupymla.runtime import context, libcuda, streams, toolkit
from cupymla.runtime.toolkit import cupy, driver

MULTIPROCESSORS = 132
_GEMM = "transa transb m n k alpha a a_type lda a_stride b b_type ldb b_stride beta c c_type ldc c_stride batch sums"


class Pointer(int):
    """An address among a launch's values."""


class Launch(NamedTuple):
    kernel: str
    settings: dict
    """The grid, the block and shared memory."""
    macros: dict
    values: dict
    """What the parameters' bytes say, by the paths of their members."""


class RecordingGpu:
    def __init__(self, capability):
        self.capability = self.number = capability  # what is remembered by device must not meet a real one's
        self.device, self.stream, self.launches = f"cuda:{self.number}", 0, []
        self.blocks, self._names, self._maps, self._workspace = [], {}, [], None

    def allocate(self, size):
        memory = np.zeros(size + 1024, np.uint8)
        address = -(-memory.ctypes.data // 512) * 512
        bisect.insort(self.blocks, (address, size, memory), key=lambda block: block[0])
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, memory, self.number), 0)

    def array(self, name, *shape, dtype="bfloat16"):
        made = cupy.ndarray(shape, dtype)
        self.name(made.data.ptr, name)
        return made

    def name(self, address, name):
        self._names[self.block_of(address)[0]] = name

    def block_of(self, address):
        """The start and the size of the allocation that holds an address, which must be in one."""
        start, size, _ = self.blocks[bisect.bisect_right(self.blocks, address, key=lambda block: block[0]) - 1]
        assert start <= address <= start + size, "a pointer outside every allocation"
        return start, size

    def describe(self, value):
        """A pointer as an array's name and an offset. An array that has no name is numbered, and given its size."""
        if isinstance(value, tuple):
            return f"({', '.join(map(self.describe, value))})"
        if not isinstance(value, Pointer):
            return f"{value:.6g}" if isinstance(value, float) else str(value)
        start, size = self.block_of(value)
        if start not in self._names:
            self._names[start] = f"new{sum(each.startswith('new') for each in self._names.values())}[{size}]"
        return self._names[start] + (f"+{value - start}" if value > start else "")

    def _kernel(self, module, name, device):
        number = next(_function_numbers)
        _functions[number] = module, name
        return Kernel(module, name, SimpleNamespace(kernel=SimpleNamespace(ptr=number)))

    def _launch(self, config, function, parameters, extra):
        (module, name), values = _functions[int(function)], {}
        members = structs.signatures(compiler.SOURCES, module.file)[name].members
        for member, address in zip(members, (ctypes.c_uint64 * len(members)).from_address(parameters), strict=True):
            items = struct.unpack(member.kind.format, ctypes.string_at(address, member.kind.size))
            for leaf, item in zip(member.kind.leaves, items, strict=True):
                if leaf.code == structs.TENSOR_MAP:
                    item = any(item) and self._maps[int.from_bytes(item[:8], "little") - 1]
                values[f"{member.name}.{leaf.path}"] = Pointer(item) if leaf.code == structs.POINTER else item
        assert int(config.hStream) == self.stream and config.gridDimX > 0
        settings = {"grid": config.gridDimX, "block": config.blockDimX, "shared": config.sharedMemBytes}
        for each in config.attrs if config.numAttrs else ():
            is_cluster = each.id.name.endswith("CLUSTER_DIMENSION")
            settings |= {"cluster": each.value.clusterDim.x} if is_cluster else {"pdl": 1}
        self.launches.append(Launch(name, settings, module.parameters, values))
        return (0,)

    def _encode_map(self, function, encoded, dtype, rank, address, shape, strides, box, steps, interleave, swizzle, *_):
        self._maps.append((Pointer(address.value), tuple(shape), tuple(strides), tuple(box), swizzle))
        ctypes.c_uint64.from_address(encoded.value).value = len(self._maps)

    def _gemm(self, handle, *given):
        values = dict(zip(_GEMM.split(), map(int, given), strict=False))
        number = ctypes.c_int if values["sums"] == 72 else ctypes.c_float
        values |= {name: number.from_address(values[name]).value for name in ("alpha", "beta")}
        values |= {name: Pointer(values[name]) for name in "abc"} | {"workspace": self._workspace}
        self.launches.append(Launch("cublas", {}, {}, values))

    def _cublas(self):
        def set_stream(handle, stream):
            assert stream == self.stream

        def set_workspace(handle, address, size):
            self._workspace = Pointer(address), size

        return SimpleNamespace(
            create=lambda: 1,
            set_math_mode=lambda *_: None,
            set_stream=set_stream,
            set_workspace=set_workspace,
            gemm_strided_batched_ex=self._gemm,
        )

    @contextlib.contextmanager
    def installed(self):
        def nothing(*_, **__):
            return None

        def pinned(size):
            buffer = type("Pinned", (bytearray,), {})(size)
            buffer.ptr = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
            return buffer

        machine = dataclasses.replace(toolkit.machine(), driver=libcuda.Driver((13, 0)))
        replacements = {
            toolkit: {
                "why_no_gpu": nothing,
                "require_device": nothing,
                "machine": lambda: machine,
                "capability": lambda device: self.capability,
                "multiprocessors": lambda device: MULTIPROCESSORS,
            },
            cupy.cuda: {
                "get_current_stream": lambda *_: SimpleNamespace(ptr=self.stream),
                "alloc_pinned_memory": pinned,
                "Device": lambda device: contextlib.nullcontext(),
                "Event": lambda **_: SimpleNamespace(ptr=0, done=True),
            },
            cupy.cuda.runtime: {
                "getDevice": lambda: self.number,
                "getDeviceCount": lambda: self.number + 1,
                "memcpyAsync": lambda target, source, size, *_: ctypes.memmove(target, source, size),
                "memsetAsync": lambda target, value, size, _: ctypes.memset(target, value, size),
                **dict.fromkeys(("setDevice", "streamSynchronize", "streamIsCapturing"), nothing),
                **dict.fromkeys(("eventRecord", "streamWaitEvent"), nothing),
            },
            driver: {
                "cuLaunchKernelEx": self._launch,
                "cuThreadExchangeStreamCaptureMode": lambda mode: (0, mode),
                "cuStreamIsCapturing": lambda stream: (0, 0),
                "cuFuncSetAttribute": lambda *_: (0,),
                "cuOccupancyMaxActiveBlocksPerMultiprocessor": lambda *_: (0, 2),
                "cuOccupancyMaxPotentialClusterSize": lambda *_: (0, 16),
            },
            loader.Module: {"build": nothing, "kernel": lambda *given: self._kernel(*given)},
            libcuda: {"call": self._encode_map},
            cublas: {"_library": self._cublas, "problem": nothing},
            streams: {"shield_captures_from_collector": nothing, "_in_flight": deque()},
        }
        with contextlib.ExitStack() as stack:
            for owner, names in replacements.items():
                stack.enter_context(mock.patch.multiple(owner, **names))
            stack.enter_context(mock.patch.dict(vars(context.this_thread), clear=True))
            stack.enter_context(cupy.cuda.using_allocator(self.allocate))
            stack.callback(tensor_maps._encode.cache_clear)
            for builder in (prefill._build_kernels, linear_fp8.build_kernels):
                stack.callback(builder.cache_clear)  # nothing was built, which a real GPU must not inherit
            yield self


_functions, _function_numbers = {}, itertools.count(1)
"""Launchers keep their kernels, from one stand-in to the next."""
