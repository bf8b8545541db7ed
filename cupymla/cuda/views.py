"""Arrays and pools as the structs through which kernels read them. None stands for an array that is not given."""

from __future__ import annotations

from ..runtime import ITEM_BYTES, Array
from ..specs.formats import FLOATS
from ..specs.pool import Pool
from .jit.structs import Value, struct_named

_TENSOR, _MATRIX, _INTEGERS, _TABLE, _FLOATS, _POOL = map(
    struct_named, ("Tensor", "Matrix", "Integers", "Table", "Floats", "Pool")
)


def tensor(array: Array | None) -> Value | None:
    """Rows along the last axis, of which two axes before it choose one."""
    return None if array is None else _TENSOR(data=array, outer_stride=array.strides[0], inner_stride=array.strides[1])


def matrix(array: Array | None) -> Value | None:
    return None if array is None else _MATRIX(data=array, stride=array.strides[0])


def floats(vector: Array | None) -> Value | None:
    return None if vector is None else _FLOATS(data=vector, type=FLOATS.index(vector.dtype))


def integers(vector: Array | None) -> Value | None:
    """Of an array from `inputs.integers`, as for `table`."""
    if vector is None:
        return None
    return _INTEGERS(data=vector, stride=vector.strides[-1], item_bytes=ITEM_BYTES[vector.dtype])


def table(array: Array | None) -> Value | None:
    if array is None:
        return None
    return _TABLE(entries=integers(array), row_stride=array.strides[0], width=array.shape[1])


def pool(memory: Pool) -> Value:
    return _POOL(
        latent=tensor(memory.latent),
        rope=tensor(memory.rope),
        scales=tensor(memory.scales),
        pages=memory.num_pages,
        page_size=memory.page_size,
        scale=memory.scale,
    )
