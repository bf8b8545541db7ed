"""The descriptions of arrays from which TMA copies."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Sequence

from ..runtime import ITEM_BYTES, Array, libcuda
from ..specs.pool import Pool
from .jit.loader import Block

_ATOM_ROWS, _ATOM_COLUMNS, _LARGEST_BOX_ROWS = 8, 64, 32
_FAR = 2**30
_UINT16, _INTERLEAVE_NONE, _L2_PROMOTION_128B, _FILL_WITH_ZEROS = 1, 0, 2, 0
_SWIZZLES = {16: 0, 128: 3}
"""By the bytes in a row of a box."""


def _page_stride(part: Array) -> int:
    return part.strides[0] if part.shape[0] > 1 else part.shape[1] * part.strides[1]  # a lone page may have any


def can_describe(pool: Pool) -> bool:
    """Whether TMA can copy the pool's rows in whole boxes. The caller checks how latent and rope are aligned."""
    strides = [stride for part in pool.parts if part.shape[2] for stride in (_page_stride(part), part.strides[1])]
    scales_fit = pool.scales.shape[2] in (0, 4) and pool.scales.alignment == 16
    whole = pool.page_size % _ATOM_ROWS == 0
    return whole and scales_fit and all(0 < stride < 2**37 and stride % 16 == 0 for stride in strides)


@functools.lru_cache(maxsize=256)
def _encode(ptr: int, shape: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]) -> bytes:
    """A map of 16-bit elements, with the swizzle of its boxes' width. Axes go from the contiguous one up."""
    encoded, rank = Block(bytes(128)), len(shape)  # cuda-bindings would encode into an object that it does not align
    libcuda.call(
        "cuTensorMapEncodeTiled",
        ctypes.c_void_p(encoded.address),
        _UINT16,
        rank,
        ctypes.c_void_p(ptr),
        (ctypes.c_uint64 * rank)(*shape),
        (ctypes.c_uint64 * (rank - 1))(*strides),
        (ctypes.c_uint32 * rank)(*box),
        (ctypes.c_uint32 * rank)(*[1] * rank),
        _INTERLEAVE_NONE,
        _SWIZZLES[2 * box[0]],
        _L2_PROMOTION_128B,
        _FILL_WITH_ZEROS,
    )
    return ctypes.string_at(encoded.address, 128)


def box_map(array: Array | None, box_rows: int, row_axis: int = 0) -> bytes:
    """Of [rows, width] or a stack of them, of any type, in boxes of 128 bytes by `box_rows`, counted in 16 bits."""
    if array is None:
        return bytes(128)
    axes = [row_axis, *({*range(len(array.shape) - 1)} - {row_axis})]
    shape = (array.shape[-1] * ITEM_BYTES[array.dtype] // 2, *(array.shape[axis] for axis in axes), 1, 1, 1)
    strides = (*(array.strides[axis] if array.shape[axis] > 1 else 16 for axis in axes), 16, 16, 16)
    return _encode(array.ptr, shape[:5], strides[:4], (_ATOM_COLUMNS, box_rows, 1, 1, 1))


def _paged_map(part: Array, box_rows: int, box_columns: int = _ATOM_COLUMNS) -> bytes:
    (pages, page_size, _), width = part.shape, part.shape[2] * ITEM_BYTES[part.dtype] // 2
    if not width:
        return bytes(128)
    shape = min(width, _ATOM_COLUMNS), _ATOM_ROWS, -(-width // _ATOM_COLUMNS), page_size // _ATOM_ROWS, pages
    strides = part.strides[1], 2 * _ATOM_COLUMNS, _ATOM_ROWS * part.strides[1], _page_stride(part)
    return _encode(part.ptr, shape, strides, (box_columns, _ATOM_ROWS, shape[2], box_rows // _ATOM_ROWS, 1))


def pool_maps(pool: Pool) -> Block:
    """`PoolMaps` in pages_sm90.cuh."""
    box_rows = math.gcd(pool.page_size, _LARGEST_BOX_ROWS)
    maps = _paged_map(pool.latent, box_rows), _paged_map(pool.rope, box_rows), _paged_map(pool.scales, box_rows, 8)
    return Block(b"".join(maps) + struct.pack("@i60x", box_rows))


def _token_map(array: Array | None, box_rows: int, spare: int) -> bytes:
    if array is None:
        return bytes(128)
    tokens, heads, width = array.shape
    step, head_step = (
        stride if size > 1 and tokens else 16 for size, stride in zip(array.shape[:2], array.strides, strict=False)
    )
    shape, strides = (width, _FAR, tokens + 1, heads, _FAR + 1), (step, step, head_step, 2**64 // _FAR - step)
    return _encode(array.ptr if tokens else spare, shape, strides, (_ATOM_COLUMNS, box_rows, 1, 1, 1))


def token_maps(arrays: Sequence[Array | None], box_rows: Sequence[int], spare: int) -> Block:
    """`Maps` in attention_sm90.cu, of arrays [tokens, heads, width]. An empty array's map points at `spare`."""
    return Block(b"".join(_token_map(array, rows, spare) for array, rows in zip(arrays, box_rows, strict=True)))
