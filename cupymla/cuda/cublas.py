"""A plain GEMM for each head, by cuBLAS. It is called through nvmath, since CuPy refuses it during capture."""

from __future__ import annotations

import ctypes
import functools
import importlib
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int
from dataclasses import replace
from typing import Any, NamedTuple

from ..runtime import ITEM_BYTES, Array, ExecContext, toolkit
from ..runtime.diagnosis import Problem, dotted, first_line
from ..runtime.recording import Locate, Replay
from ..runtime.streams import outside_capture_rules
from . import inputs

_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14, "int8": 3, "int32": 10}
_NO_REDUCED_PRECISION_REDUCTION, _DEFAULT_ALGORITHM = 16, -1
_WORKSPACE_BYTES = 4 << 20
_IN_FLOAT32, _IN_INT32 = (68, c_float(0), c_float(1)), (72, c_int(0), c_int(1))
"""A type to sum in, with its zero and its one."""


@functools.cache
def _library() -> Any:
    return importlib.import_module("nvmath.bindings.cublas")


def version() -> tuple[int, int]:
    return _library().get_property(0), _library().get_property(1)


def problem() -> Problem | None:
    """Kept apart from the machine's others, since this loads a large library that only a prolog or a layer needs."""
    try:
        found = version()
    except Exception as error:  # nvmath has classes of its own for a missing driver and a missing library
        return Problem(f"cuBLAS cannot be loaded ({first_line(error)})", toolkit.machine().install)
    return toolkit.machine().of_library(f"cuBLAS {dotted(found)}", found[0])


_spare_handles: dict[int, list[int]] = {}
"""Of threads that have ended. Destroying one waits for the device, which would invalidate any thread's capture."""


class _Handle:
    def __init__(self, device: int) -> None:
        spare = _spare_handles.setdefault(device, [])
        try:
            self.pointer = spare.pop()
        except IndexError:
            with outside_capture_rules():
                toolkit.report(problem())
                self.pointer = _library().create()
            _library().set_math_mode(self.pointer, _NO_REDUCED_PRECISION_REDUCTION)
        weakref.finalize(self, spare.append, self.pointer)


class _Handles(threading.local):
    def __init__(self) -> None:
        self._by_device: dict[int, _Handle] = {}

    def of(self, device: int) -> int:
        if device not in self._by_device:
            self._by_device[device] = _Handle(device)
        return self._by_device[device].pointer


_handles = _Handles()


def operand(ctx: ExecContext, array: Array) -> Array:
    """An array of two or three axes with rows that cuBLAS can step through quickly; a copy if they are not."""
    array = inputs.rows(ctx, array, forward=True)
    row_bytes = array.shape[-1] * ITEM_BYTES[array.dtype]
    steps = [stride for size, stride in zip(array.shape[:-1], array.strides, strict=False) if size > 1]
    fit = all(row_bytes <= stride < 2**31 for stride in steps) and (array.dtype != "int8" or array.alignment >= 8)
    return array if fit else inputs.dense(ctx, array)


def weights(ctx: ExecContext, matrices: Array) -> Array:
    """[heads, n, m] for `gemm`. Either of the last two axes may be the contiguous one."""
    if matrices.last_axis_contiguous:
        return operand(ctx, matrices)
    return operand(ctx, matrices.transposed()).transposed()


class _Matrix(NamedTuple):
    """How cuBLAS steps through one operand, in elements."""

    type: int
    pitch: int
    head_stride: int

    @classmethod
    def of(cls, array: Array, row_axis: int, head_axis: int) -> _Matrix:
        size = ITEM_BYTES[array.dtype]
        pitch = array.strides[row_axis] // size if array.shape[row_axis] > 1 else array.shape[2]
        return cls(_TYPES[array.dtype], pitch, array.strides[head_axis] // size if array.shape[head_axis] > 1 else 0)


class _Gemm(NamedTuple):
    """A `Launch`."""

    start: Callable[..., None]
    """Takes the stream, and the address of each of `arrays`."""
    arrays: tuple[Array, ...]

    def run(self, stream: int) -> None:
        self.start(stream, *[each.ptr for each in self.arrays])

    def relocatable(self, locate: Locate) -> Replay:
        start, places, pointers = self.start, [locate(each) for each in self.arrays], [0] * len(self.arrays)

        def relocate(addresses: Sequence[int]) -> None:
            pointers[:] = [addresses[at] + distance for at, distance in places]

        return Replay(relocate, lambda stream: start(stream, *pointers))


def gemm(
    ctx: ExecContext, rows: Array, matrices: Array, out: Array, bias: Array | None = None, add: bool = False
) -> None:
    """out [tokens, heads, m] = rows [tokens, heads or 1, n] by matrices [heads, n, m], from `operand` and `weights`.

    `out` is of their dtype or float32; or int32 for int8, where n must be the contiguous axis of the matrices.
    With `add`, the product is added to what `out` holds.
    """
    if bias is not None:
        assert bias.dtype == out.dtype
        inputs.copy(ctx, replace(bias, shape=out.shape, strides=(0, 0, *bias.strides)), out)
    sum_type, zero, one = _IN_INT32 if out.dtype == "int32" else _IN_FLOAT32
    alpha, beta = ctypes.addressof(one), ctypes.addressof(one if bias or add else zero)
    # cuBLAS is column-major, so it sees each matrix transposed: out^T = matrices^T . rows^T.
    flipped = not matrices.last_axis_contiguous
    (heads, inner, width), stored = matrices.shape, matrices.transposed() if flipped else matrices
    a, b, c = _Matrix.of(stored, 1, 0), _Matrix.of(rows, 0, 1), _Matrix.of(out, 0, 1)
    library, device, sizes = _library(), ctx.device, (width, out.shape[0], inner)

    def start(stream: int, a_ptr: int, b_ptr: int, c_ptr: int, workspace: int) -> None:
        handle = _handles.of(device)
        library.set_stream(handle, stream)
        library.set_workspace(handle, workspace, _WORKSPACE_BYTES)
        library.gemm_strided_batched_ex(
            handle,
            flipped,
            0,
            *sizes,
            alpha,
            a_ptr,
            *a,
            b_ptr,
            *b,
            beta,
            c_ptr,
            *c,
            heads,
            sum_type,
            _DEFAULT_ALGORITHM,
        )

    ctx.run(_Gemm(start, (stored, rows, out, ctx.workspace(_WORKSPACE_BYTES))))
