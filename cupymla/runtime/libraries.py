"""What differs between array libraries: how to look at an array, make one, and find the stream.

An array of torch or JAX can only come from a caller who has imported them, so this module does not, except to unpickle.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from . import dlpack, toolkit
from .array import DTYPES, HOST, ITEM_BYTES, NAMES, Array, dense_strides
from .toolkit import cupy


def _unsupported(name: str, dtype: object) -> TypeError:
    return TypeError(f"{name}: expected an array of {', '.join(DTYPES)}, got {dtype}")


def cupy_stream(handle: int) -> Any:
    """Another library's stream, which `with` makes CuPy's current one."""
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


class Library:
    """The base serves any object with `__dlpack__`, whose results are NumPy's or CuPy's arrays."""

    foreign = True
    """Its arrays are not ordered on a stream that we can ask for, and it does not allocate for us."""
    immutable = False
    name = "native"
    """Of the library that allocates for it: "torch", or "native" for NumPy and CuPy."""

    def view(self, source: Any, name: str) -> Array:
        try:
            if (device := dlpack.device_of(source, name)) == HOST:
                seen = dlpack.export(source, name, None)
            else:
                toolkit.require_gpu()
                with cupy.cuda.Device(device):  # producers take the current device's stream for the array's
                    seen = dlpack.export(source, name, CUPY.stream(device))
        except BufferError as error:
            raise TypeError(f"{name}: expected an array that DLPack can share, got one that says: {error}") from None
        if seen.dtype not in DTYPES:
            raise _unsupported(name, seen.dtype)
        strides = seen.strides or dense_strides(seen.shape, seen.dtype)
        return Array(seen.ptr, seen.shape, strides, seen.dtype, device, self, (source, seen.capsule), seen.writable)

    def empty(self, shape: tuple[int, ...], dtype: str, device: int) -> Array:
        return native_library(device).empty(shape, dtype, device)

    def maker(self, shape: tuple[int, ...], dtype: str) -> Callable[[], tuple[Any, int]]:
        """The quickest way to make many such arrays on the current device, each with its address."""
        raise NotImplementedError

    def is_current(self, device: int) -> bool:
        """Whether launches, and the arrays of a `maker`, go to this device."""
        return bool(cupy.cuda.runtime.getDevice() == device)

    def result(self, made: Array) -> Any:
        """What the caller gets for an array from `empty`, once the work on it is queued."""
        return made.owner

    def wrap(self, array: Array) -> Any:
        """An array of this library over the same memory."""
        return native_library(array.device).wrap(array)

    def stream(self, device: int) -> int:
        return CUPY.stream(device)

    def stream_owner(self, device: int) -> Any:
        """What keeps the current stream from being destroyed. torch never destroys its own."""
        return cupy.cuda.get_current_stream(device)

    def allocate(self, size: int, device: int) -> tuple[int, Any]:
        """Device bytes, ordered on `stream`: their address and their owner."""
        return CUPY.allocate(size, device)


class _NumPy(Library):
    foreign = False

    def view(self, source: Any, name: str) -> Array:
        if source.dtype not in NAMES:
            raise _unsupported(name, source.dtype)
        ptr, dtype = source.ctypes.data, NAMES[source.dtype]
        return Array(ptr, source.shape, source.strides, dtype, HOST, self, source, source.flags.writeable)

    def empty(self, shape: tuple[int, ...], dtype: str, device: int) -> Array:
        return self.view(np.empty(shape, DTYPES[dtype]), "")

    def wrap(self, array: Array) -> Any:
        return array.numpy()


class _CuPy(Library):
    foreign = False
    _dtypes: ClassVar = {**DTYPES, "float8_e4m3fn": DTYPES["uint8"]}  # CuPy has no fp8

    def view(self, source: Any, name: str) -> Array:
        data, dtype = source.data, NAMES.get(source.dtype)
        if dtype is None:
            raise _unsupported(name, source.dtype)
        return Array(data.ptr, source.shape, source.strides, dtype, data.device_id, self, source)

    def empty(self, shape: tuple[int, ...], dtype: str, device: int) -> Array:
        made = cupy.ndarray(shape, self._dtypes[dtype])
        return Array(made.data.ptr, shape, dense_strides(shape, dtype), dtype, device, self, made)

    def maker(self, shape: tuple[int, ...], dtype: str) -> Callable[[], tuple[Any, int]]:
        new, numpy_dtype = cupy.ndarray, self._dtypes[dtype]
        return lambda: (made := new(shape, numpy_dtype), made.data.ptr)

    def wrap(self, array: Array) -> Any:
        dtype, (low, size) = self._dtypes[array.dtype], array.extent()
        memory = cupy.cuda.UnownedMemory(low, size, array.owner, array.device)
        with cupy.cuda.Device(array.device):
            return cupy.ndarray(array.shape, dtype, cupy.cuda.MemoryPointer(memory, array.ptr - low), array.strides)

    def stream(self, device: int) -> int:
        return cupy.cuda.get_current_stream(device).ptr  # type: ignore[no-any-return]

    def allocate(self, size: int, device: int) -> tuple[int, Any]:
        memory = cupy.cuda.alloc(size)
        return memory.ptr, memory


class _Torch(Library):
    foreign, name = False, "torch"

    def __init__(self) -> None:
        torch = self.torch = sys.modules["torch"]
        self.dtypes = {name: getattr(torch, name) for name in DTYPES if hasattr(torch, name)}
        self.names = {dtype: name for name, dtype in self.dtypes.items()}
        self.devices: dict[int, Any] = {HOST: torch.device("cpu")}
        # What torch's compiled code calls, where it is there: the public ways each cost more than a launch.
        guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
        self.empty_strided = getattr(guards, "_empty_strided_cuda", None) or (
            lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda")
        )
        self.raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None) or (
            lambda device: torch.cuda.current_stream(device).cuda_stream
        )

    def view(self, source: Any, name: str) -> Array:
        dtype = self.names.get(source.dtype)
        if dtype is None:
            raise _unsupported(name, source.dtype)
        if source.is_cuda:
            device = source.get_device()
        elif source.is_cpu:
            device = HOST
        else:
            raise TypeError(f"{name}: expected a CPU or CUDA tensor, got one on {source.device}")
        try:
            ptr, strides = source.data_ptr(), source.stride()
        except RuntimeError as error:
            raise TypeError(f"{name}: expected a strided tensor, got one for which {error}") from None
        size = ITEM_BYTES[dtype]
        if ptr == source.storage_offset() * size and source.numel():
            raise TypeError(f"{name}: expected a tensor with memory of its own, got a {type(source).__name__} without")
        if source.is_neg():
            raise TypeError(f"{name}: expected a tensor that stores its values, got a negated view: use resolve_neg()")
        return Array(ptr, tuple(source.shape), tuple([size * each for each in strides]), dtype, device, self, source)

    def _device(self, device: int) -> Any:
        if device not in self.devices:
            self.devices[device] = self.torch.device("cuda", device)
        return self.devices[device]

    def empty(self, shape: tuple[int, ...], dtype: str, device: int) -> Array:
        made = self.torch.empty(*shape, dtype=self.dtypes[dtype], device=self._device(device))
        return Array(made.data_ptr(), shape, dense_strides(shape, dtype), dtype, device, self, made)

    def maker(self, shape: tuple[int, ...], dtype: str) -> Callable[[], tuple[Any, int]]:
        like = self.torch.empty(shape, dtype=self.dtypes[dtype], device="meta")
        new, strides, torch_dtype = self.empty_strided, like.stride(), like.dtype
        return lambda: (made := new(shape, strides, torch_dtype), made.data_ptr())

    def is_current(self, device: int) -> bool:
        """torch may note a change of device without telling CUDA, until it next needs to."""
        return bool(self.torch._C._cuda_getDevice() == device == cupy.cuda.runtime.getDevice())

    def wrap(self, array: Array) -> Any:
        dtype, device, size = self.dtypes[array.dtype], self._device(array.device), ITEM_BYTES[array.dtype]
        if 0 in array.shape:
            return self.torch.empty(array.shape, dtype=dtype, device=device)
        storage = array.owner.untyped_storage()
        offset, *strides = steps = array.ptr - storage.data_ptr(), *array.strides
        if any(each % size for each in steps):
            raise ValueError(f"torch cannot view {array.dtype} at byte offset {offset} with byte strides {strides}")
        made = self.torch.empty(0, dtype=dtype, device=device)
        return made.set_(storage, offset // size, array.shape, [each // size for each in strides])

    def stream(self, device: int) -> int:
        return self.raw_stream(device)  # type: ignore[no-any-return]

    def allocate(self, size: int, device: int) -> tuple[int, Any]:
        # These bytes outlive the call. torch.compile warms its graphs up on a stream of its own, where torch allocates
        # from the graphs' pool, and nothing may stay behind in that.
        if "torch._inductor.cudagraph_trees" in sys.modules and (stream := self.stream(device)):
            with cupy_stream(stream):
                return CUPY.allocate(size, device)
        made = self.torch.empty(size, dtype=self.torch.uint8, device=self._device(device))
        return made.data_ptr(), made


class _Jax(Library):
    immutable = True

    def __init__(self) -> None:
        self.jax = sys.modules["jax"]

    def view(self, source: Any, name: str) -> Array:
        if isinstance(source, self.jax.core.Tracer):
            raise TypeError(f"{name}: expected a concrete JAX array, got one traced by jit, vmap or grad")
        if all(device.platform == "cpu" for device in source.devices()):
            array = NUMPY.view(np.asarray(source), name)
        else:
            array = super().view(source, name)
        array.library, array.writable = self, False
        return array

    def result(self, made: Array) -> Any:
        if made.device == HOST:
            return self.jax.device_put(made.owner, self.jax.devices("cpu")[0])
        return self.jax.dlpack.from_dlpack(made.owner)


DLPACK, NUMPY, CUPY = Library(), _NumPy(), _CuPy()
_by_type: dict[type, Library] = {np.ndarray: NUMPY}
_imported: dict[str, Library] = {}


def native_library(device: int) -> Library:
    return NUMPY if device == HOST else CUPY


def _of_module(name: str) -> Library:
    if name not in _imported:
        _imported[name] = _Torch() if name == "torch" else _Jax()
    return _imported[name]


def library_named(name: str, device: int) -> Library:
    """The library with that `name`, which is imported if need be."""
    if name != "torch":
        return native_library(device)
    importlib.import_module(name)
    return _of_module(name)


def library_of(source: object) -> Library | None:
    """The library of an array, or None for anything else."""
    library = _by_type.get(type(source))
    if library is not None:
        return library
    if isinstance(source, np.ndarray):
        library = NUMPY
    elif cupy and isinstance(source, cupy.ndarray):
        library = CUPY
    elif isinstance(source, getattr(sys.modules.get("torch"), "Tensor", ())):
        library = _of_module("torch")
    elif isinstance(source, getattr(sys.modules.get("jax"), "Array", ())):
        library = _of_module("jax")
    else:
        return DLPACK if hasattr(source, "__dlpack__") else None
    _by_type[type(source)] = library
    return library


def view(source: object, name: str) -> Array:
    """Describe the argument `name` without copying it."""
    if type(source) is Array:
        return source
    library = _by_type.get(type(source)) or library_of(source)
    if library is None:
        raise TypeError(f"{name}: expected a NumPy, CuPy, torch, JAX or DLPack array, got {type(source).__name__}")
    return library.view(source, name)


def libraries_with_streams() -> list[Library]:
    """Those in which the caller may have chosen a current stream."""
    torch = sys.modules.get("torch")
    return [CUPY, _of_module("torch")] if torch and torch.cuda.is_initialized() else [CUPY]
