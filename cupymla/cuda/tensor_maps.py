"""The descriptions of arrays from which TMA copies."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import NamedTuple

from ..runtime import ITEM_BYTES, Array, libcuda
from ..specs.pool import Pool
from .jit.structs import Value, struct_named

_ATOM_ROWS, _ATOM_COLUMNS, _LARGEST_BOX_ROWS = 8, 64, 32
_FAR = 2**30
_POOL_MAPS, _ROW_MAPS, _KEY_PAGES = struct_named("PoolMaps"), struct_named("RowMaps"), struct_named("KeyPages")
_UINT16, _INTERLEAVE_NONE, _L2_PROMOTION_128B, _FILL_WITH_ZEROS = 1, 0, 2, 0
_SWIZZLES = {16: 0, 128: 3}
"""By the bytes in a row of a box."""


def _page_stride(part: Array) -> int:
    return part.strides[0] if part.shape[0] > 1 else part.shape[1] * part.strides[1]  # a lone page may have any


def can_describe_rows(pool: Pool) -> bool:
    """Whether TMA can copy the pool's rows one by one. The caller checks how latent and rope are aligned."""
    strides = [stride for part in pool.parts if part.shape[2] for stride in (_page_stride(part), part.strides[1])]
    return all(0 < stride < 2**37 and stride % 16 == 0 for stride in strides)


def can_describe(pool: Pool) -> bool:
    """The same in boxes of several rows."""
    scales_fit = pool.scales.shape[2] in (0, 4) and pool.scales.alignment == 16
    return pool.page_size % _ATOM_ROWS == 0 and scales_fit and can_describe_rows(pool)


class Layout(NamedTuple):
    """Of 16-bit elements, with the swizzle of its boxes' width. Axes go from the contiguous one up."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]

    def encode(self, ptr: int) -> bytes:
        return _encode(ptr, *self)


class TensorMap(NamedTuple):
    """What a `TensorMap` member of a kernel's parameter takes."""

    array: Array
    layout: Layout


@functools.lru_cache(maxsize=4096)  # the allocators hand the same addresses out again
def _encode(ptr: int, shape: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]) -> bytes:
    buffer, rank = ctypes.create_string_buffer(256), len(shape)
    address = -(-ctypes.addressof(buffer) // 128) * 128  # cuda-bindings would encode into an object that is not aligned
    libcuda.call(
        "cuTensorMapEncodeTiled",
        ctypes.c_void_p(address),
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
    return ctypes.string_at(address, 128)


def box_map(array: Array, box_rows: int, row_axis: int = 0) -> TensorMap:
    """Of [rows, width] or a stack of them, of any type, in boxes of 128 bytes by `box_rows`, counted in 16 bits."""
    axes = [row_axis, *({*range(len(array.shape) - 1)} - {row_axis})]
    shape = (array.shape[-1] * ITEM_BYTES[array.dtype] // 2, *(array.shape[axis] for axis in axes), 1, 1, 1)
    strides = (*(array.strides[axis] if array.shape[axis] > 1 else 16 for axis in axes), 16, 16, 16)
    return TensorMap(array, Layout(shape[:5], strides[:4], (_ATOM_COLUMNS, box_rows, 1, 1, 1)))


def _paged_map(part: Array, box_rows: int, box_columns: int = _ATOM_COLUMNS) -> TensorMap | None:
    (pages, page_size, _), width = part.shape, part.shape[2] * ITEM_BYTES[part.dtype] // 2
    if not width:
        return None
    shape = min(width, _ATOM_COLUMNS), _ATOM_ROWS, -(-width // _ATOM_COLUMNS), page_size // _ATOM_ROWS, pages
    strides = part.strides[1], 2 * _ATOM_COLUMNS, _ATOM_ROWS * part.strides[1], _page_stride(part)
    return TensorMap(part, Layout(shape, strides, (box_columns, _ATOM_ROWS, shape[2], box_rows // _ATOM_ROWS, 1)))


def pool_maps(pool: Pool) -> Value:
    box_rows = math.gcd(pool.page_size, _LARGEST_BOX_ROWS)
    return _POOL_MAPS(
        latent=_paged_map(pool.latent, box_rows),
        rope=_paged_map(pool.rope, box_rows),
        scales=_paged_map(pool.scales, box_rows, 8),
        box_rows=box_rows,
    )


def _row_map(part: Array) -> TensorMap | None:
    pages, page_size, width = part.shape
    if not width:
        return None
    shape = min(width, _ATOM_COLUMNS), -(-width // _ATOM_COLUMNS), page_size, pages
    strides = 2 * _ATOM_COLUMNS, part.strides[1], _page_stride(part)
    return TensorMap(part, Layout(shape, strides, (_ATOM_COLUMNS, shape[1], 1, 1)))


def row_maps(*pools: Pool | None) -> Value:
    """Of the one or two 16-bit pools that decode_gather_sm90.cu reads."""
    return _ROW_MAPS(
        latent=[each and _row_map(each.latent) for each in pools], rope=[each and _row_map(each.rope) for each in pools]
    )


def key_pages(pool: Pool, tile: int) -> Value:
    """For index_scores_sm90.cu, whose tiles have that many keys."""
    keys, scales = pool.latent, pool.scales
    whole_tiles = pool.page_size % tile == 0 and keys.alignment == 16 and pool.num_pages > 0
    whole_tiles = whole_tiles and all(0 < stride < 2**37 for stride in (_page_stride(keys), keys.strides[1]))
    if scales.shape[2]:
        whole_tiles = whole_tiles and scales.strides[1] == 4 and (scales.ptr | _page_stride(scales)) % 16 == 0
    return _KEY_PAGES(keys=box_map(keys, tile, 1) if whole_tiles else None, whole_tiles=whole_tiles)


def token_map(array: Array | None, box_rows: int, spare: Array) -> TensorMap | None:
    """Of [tokens, heads, width], for attention_sm90.cu. An empty array's map points at `spare`."""
    if array is None:
        return None
    tokens, heads, width = array.shape
    step, head_step = (
        stride if size > 1 and tokens else 16 for size, stride in zip(array.shape[:2], array.strides, strict=False)
    )
    shape, strides = (width, _FAR, tokens + 1, heads, _FAR + 1), (step, step, head_step, 2**64 // _FAR - step)
    return TensorMap(array if tokens else spare, Layout(shape, strides, (_ATOM_COLUMNS, box_rows, 1, 1, 1)))
