"""Reads DLPack capsules directly, since neither NumPy nor CuPy imports every dtype that we take."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from .array import HOST

_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_WITHOUT_WIDTH = {6: "bool", 10: "float8_e4m3fn"}
_READ_ONLY, _COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Exported(NamedTuple):
    """The capsule is never consumed: it keeps the memory alive, and frees it when it is dropped."""

    capsule: object
    ptr: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: str
    writable: bool


def device_of(source: Any, name: str) -> int:
    if not hasattr(source, "__dlpack_device__"):
        return HOST  # and `export` confirms it
    kind, number = source.__dlpack_device__()
    if kind not in (_CPU, _PINNED, _CUDA, _MANAGED):
        raise TypeError(f"{name}: expected an array in host or CUDA memory, got DLPack device type {int(kind)}")
    return HOST if kind in (_CPU, _PINNED) else int(number)


def export(source: Any, name: str, stream: int | None) -> Exported:
    """Describe `source`, whose library makes `stream` wait for the data. None: a host array."""
    keywords = {} if stream is None else {"stream": stream or 1}  # DLPack calls the default stream 1
    try:
        capsule = source.__dlpack__(max_version=(1, 1), **keywords)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = source.__dlpack__(**keywords)
    label = _capsule_name(capsule)
    address = _capsule_pointer(capsule, label)
    if label == b"dltensor_versioned":
        managed = _Versioned.from_address(address)
        if managed.major != 1:
            raise TypeError(f"{name}: expected DLPack version 1, got {managed.major}")
        tensor, flags = managed.tensor, managed.flags
    else:
        tensor, flags = _Tensor.from_address(address), 0
    if stream is None and tensor.device_type not in (_CPU, _PINNED):
        raise TypeError(f"{name}: expected __dlpack_device__ on an array that is not in host memory")

    dtype = f"{_KINDS.get(tensor.code, f'DLPack type {tensor.code} of width ')}{tensor.bits}"
    dtype = _WITHOUT_WIDTH.get(tensor.code, dtype)
    if tensor.lanes != 1:
        dtype += f"x{tensor.lanes}"
    strides = tuple(each * tensor.bits // 8 for each in tensor.strides[: tensor.ndim]) if tensor.strides else None
    ptr = (tensor.data or 0) + tensor.byte_offset
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    return Exported(capsule, ptr, shape, strides, dtype, not flags & (_READ_ONLY | _COPIED))
