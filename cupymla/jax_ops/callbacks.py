"""Runs our operations on XLA's buffers while a computation runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from .. import runtime
from ..runtime import HOST, Array
from ..runtime.libraries import cupy_stream, native_library
from ..runtime.toolkit import cupy


def call(function: Callable[..., None], results: Any, *operands: Any, aliases: dict[int, int] | None = None) -> Any:
    """Have XLA call `function(results, *operands)`, with an `Array` for each leaf and its own stream current."""

    def callback(context: Any, *buffers: Any) -> None:
        outputs, *inputs = jax.tree.map(_described, buffers)
        with _on_stream(context, outputs[0].device):
            function(outputs, *inputs)

    return buffer_callback(callback, results, vmap_method="sequential", input_output_aliases=aliases)(*operands)


def _described(buffer: Any) -> Array:
    """As NumPy's or CuPy's: XLA's stream orders the buffer's use, so nothing has to wait for it or keep it alive."""
    array = runtime.view(buffer, "buffer")
    return replace(array, library=native_library(array.device))


@contextlib.contextmanager
def _on_stream(context: Any, device: int) -> Iterator[None]:
    if device == HOST:
        yield
        return
    with cupy.cuda.Device(device), cupy_stream(context.stream):
        yield


def copy(source: Any, target: Array) -> None:
    """From a dense result of an operation into XLA's buffer for it."""
    if target.device == HOST:
        target.numpy()[...] = source
    elif source.nbytes:
        runtime, stream = cupy.cuda.runtime, cupy.cuda.get_current_stream().ptr
        runtime.memcpyAsync(target.ptr, source.data.ptr, source.nbytes, runtime.memcpyDeviceToDevice, stream)


def operands(**arguments: Any) -> list[Any]:
    """JAX arrays and None stay as they are. Lists and NumPy arrays become JAX's."""
    return [_operand(value, name) for name, value in arguments.items()]


def _operand(value: Any, name: str) -> Any:
    if value is None or isinstance(value, jax.Array):
        return value
    if not isinstance(value, np.ndarray | list | tuple):
        raise TypeError(f"{name}: expected a JAX array, a NumPy array or a list, got {type(value).__name__}")
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        # JAX would keep the low 32 bits, and so turn a slot or a page that is out of range into another.
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
        value = value.clip(limits.min, limits.max)
    return jax.numpy.asarray(value)


def stand_in(traced: Any) -> np.ndarray | None:
    """Zeros of that shape and dtype, in the memory of one row."""
    return None if traced is None else np.broadcast_to(np.zeros(traced.shape[-1:], traced.dtype), traced.shape)
