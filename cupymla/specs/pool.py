"""The memory of a paged cache: where the parts of its rows lie, in our arrays or the caller's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from .. import runtime
from ..runtime import ITEM_BYTES, Array, ExecContext, LaunchCache, leases
from . import checks
from .formats import E4M3, FLOATS, FORMATS, Format, format_named

_BYTES = ("uint8", "int8")


@dataclass(eq=False)
class Pool:
    """Each part is [pages, page_size, width], in its stored dtype. `scales` has width 0 where there are none.

    In a format with a tail, `latent` lacks those columns and `rope` holds them. `latent_dim` counts them.
    """

    format: Format
    latent: Array
    rope: Array
    scales: Array
    dtype: str
    """What rows read as."""
    scale: float
    """What stored values are multiplied by: 1 unless the format is scaled."""
    tokens_per_row: int = 1
    """A row that pools several tokens lies on the page of the last of them. 0: the pages have no rows."""
    page_tokens: int = 0
    """The tokens that a page stands for, which are by default its rows: `page_size`."""
    launches: LaunchCache = field(default_factory=LaunchCache)
    manager: object = None
    """The identity of the BlockManager that last took these pages over, if any has."""

    def __post_init__(self) -> None:
        self.num_pages, self.page_size, width = self.latent.shape
        self.latent_dim, self.rope_dim = width + self.format.tail, self.rope.shape[2] - self.format.tail
        self.page_tokens = self.page_tokens or self.page_size
        self.latent = runtime.leased(self.latent, self.rope, self.scales)
        self.parts = (self.latent, self.rope, self.scales)
        self.part_bytes = tuple(part.shape[2] * ITEM_BYTES[part.dtype] for part in self.parts)
        """Of a row."""
        self.named = dict(zip(("cache", "the cache's rope", "the cache's scales"), self.parts, strict=True))
        """The parts, as errors call them."""
        self.identity = object()
        """Stands for this pool in the key of another's cached launch, without keeping its memory alive."""
        if not self.format.scaled:
            self.scale = 1.0
        if max(self.num_pages, self.page_size) > checks.LONGEST:
            raise ValueError(f"cache: expected at most 2**30 pages of at most 2**30 rows, got {self.latent.shape[:2]}")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the rows, and no cached launch."""
        return Pool, (self.format, *self.parts, self.dtype, self.scale, self.tokens_per_row, self.page_tokens)

    def rows_of(self, length: int) -> int:
        """That a sequence of so many tokens has."""
        return self.tokens_per_row and length // self.tokens_per_row

    def slots_of(self, pages: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Where these rows of the sequence with those pages lie."""
        columns, tokens = np.divmod((rows + 1) * self.tokens_per_row - 1, self.page_tokens)
        return np.asarray(pages[columns].astype(np.int64) * self.page_size + tokens // max(self.tokens_per_row, 1))

    def all_slots(self, pages: np.ndarray, length: int) -> np.ndarray:
        """Of all the rows of a sequence with those pages, which are int64."""
        if self.tokens_per_row == 1 and self.page_tokens == self.page_size:  # which needs no division
            return np.asarray(pages[:, None] * self.page_size + np.arange(self.page_size)).reshape(-1)[:length]
        return self.slots_of(pages, np.arange(self.rows_of(length)))


def _read_dtype(format: Format, dtype: object) -> str:
    if dtype is None:
        return format.name if format.name in FLOATS else "bfloat16"
    return checks.float_dtype(dtype, "dtype")


def _split_pages(rows: Array, format: Format, latent_dim: int, dtype: str, scale: float) -> Pool:
    """Find the parts of pages whose scales lie apart. The array's rows only count the bytes of a page."""
    format.check_widths(latent_dim, 0)
    (pages, page_size, width), page_stride = rows.shape, rows.strides[0]
    if width != (expected := format.row_bytes(latent_dim, 0, dtype)):
        raise ValueError(f"rows: expected {expected} bytes for a {format.name} latent of {latent_dim}, got {width}")
    if (page_size > 1 and rows.strides[1] != width) or (pages > 1 and abs(page_stride) < page_size * width):
        raise ValueError(
            f"rows: expected each page in {page_size * width} contiguous bytes of its own, since format {format.name} "
            f"puts a page's scales after all its rows, got byte strides {rows.strides}"
        )
    parts = format.parts(latent_dim, 0, dtype)
    cut = parts["scales"].first_byte
    values = replace(rows, strides=(page_stride, cut, 1))
    scales = replace(rows, strides=(page_stride, width - cut, 1)).columns(page_size * cut, *parts["scales"][1:])
    return Pool(format, values.columns(*parts["latent"]), values.columns(*parts["rope"]), scales, dtype, scale)


def _split(rows: Array, format: Format, latent_dim: int, dtype: str, scale: float) -> Pool:
    """Find the parts of fused rows. The rope has what the others leave."""
    if format.scales_apart:
        return _split_pages(rows, format, latent_dim, dtype, scale)
    others, rope_dtype = format.row_bytes(latent_dim, 0, dtype), format.rope or dtype
    rope_dim, rest = divmod(rows.shape[2] * ITEM_BYTES[rows.dtype] - others, ITEM_BYTES[rope_dtype])
    if rope_dim < 0 or rest:
        raise ValueError(
            f"rows: expected {others} bytes for a {format.name} latent of {latent_dim}, then a {rope_dtype} rope, "
            f"got rows of {rows.shape[2]} {rows.dtype}"
        )
    parts = {name: rows.columns(*part) for name, part in format.parts(latent_dim, rope_dim, dtype).items()}
    return Pool(format, parts["latent"], parts["rope"], parts["scales"], dtype, scale)


class Memory(NamedTuple):
    """Where a new pool lies."""

    device: int
    provide: Callable[[int, int], Array] | None = None
    """Gives uint8 [pages, bytes], for an owner that holds the memory itself."""

    def pages(self, count: int, size: int) -> Array:
        if self.provide:
            return self.provide(count, size)
        leases.end_leases()
        with ExecContext.on(self.device) as ctx:
            pages = ctx.zeros((count, size), "uint8")
            ctx.synchronize()  # the first write may come on any stream
        return pages


def allocate(
    shape: tuple[int, int], latent_dim: int, rope_dim: int, format: Format, dtype: object, scale: float, memory: Memory
) -> Pool:
    """Fused rows, of zeros unless the memory is provided."""
    format.check_widths(latent_dim, rope_dim)
    read_dtype = _read_dtype(format, dtype)
    row_bytes = format.row_bytes(latent_dim, rope_dim, read_dtype)
    page_bytes = format.page_bytes(shape[1], row_bytes)
    pages = memory.pages(shape[0], page_bytes)
    rows = replace(pages, shape=(*shape, row_bytes), strides=(page_bytes, row_bytes, 1))
    return _split(rows, format, latent_dim, read_dtype, scale)


def another(like: Pool, num_pages: int, page_tokens: int, tokens_per_row: int, memory: Memory) -> Pool:
    """For rows of that pool's kind. Pages of rows that pool several tokens are small, so they are hardly padded."""
    format = (
        like.format if tokens_per_row == 1 else replace(like.format, page_multiple=min(like.format.page_multiple, 64))
    )
    shape = (num_pages, -(-page_tokens // tokens_per_row)) if tokens_per_row else (1, 1)
    parts = allocate(shape, like.latent_dim, like.rope_dim, format, like.dtype, like.scale, memory).parts
    latent, rope, scales = (
        parts if tokens_per_row else (replace(each, shape=(num_pages, 0, each.shape[2])) for each in parts)
    )
    return Pool(like.format, latent, rope, scales, like.dtype, like.scale, tokens_per_row, page_tokens)


def scratch(ctx: ExecContext, like: Pool, rows: int) -> Pool:
    """Room for at least so many rows of another pool's kind, for the length of a call."""
    row_bytes = like.format.row_bytes(like.latent_dim, like.rope_dim, like.dtype)
    pages = ctx.empty((max(-(-rows // 64), 1), like.format.page_bytes(64, row_bytes)), "uint8")
    memory = replace(pages, shape=(pages.shape[0], 64, row_bytes), strides=(pages.strides[0], row_bytes, 1))
    # On a device the context keeps the memory alive, so it needs no lease.
    return _split(
        replace(memory, owner=memory.owner if ctx.on_host else None),
        like.format,
        like.latent_dim,
        like.dtype,
        like.scale,
    )


def _paged(source: object, name: str) -> Array:
    """The caller's array as [pages, page_size, width]."""
    array = runtime.view(source, name)
    if array.library.immutable:
        raise TypeError(f"{name}: expected a mutable array, got a JAX array")
    shape, strides = array.shape, array.strides
    if len(shape) == 4 and shape[2] == 1:
        array = replace(array, shape=(*shape[:2], shape[3]), strides=(*strides[:2], strides[3]))
    if len(array.shape) != 3 or 0 in shape[:2]:
        raise ValueError(
            f"{name}: expected shape [pages, page_size, width] or [pages, page_size, 1, width], got {shape}"
        )
    return checks.in_place(array, name)


def _implied_format(dtype: str, name: str, has_scales: bool) -> Format:
    for format in FORMATS.values():
        if format.latent == dtype and bool(format.group) == has_scales:
            return format
    if dtype in _BYTES:
        raise ValueError(f"format: expected one to be named, since {name} is plain {dtype}, got None")
    if has_scales and dtype in FLOATS:
        raise ValueError(f"scales: expected None beside a {dtype} latent, got an array")
    raise TypeError(f"{name}: expected float32, float16, bfloat16, {E4M3} or bytes, got {dtype}")


def from_rows(source: object, latent_dim: int, format_name: str | None, dtype: object, scale: float) -> Pool:
    rows = _paged(source, "rows")
    if format_name is None and rows.dtype == E4M3:  # in which engines also hold rows that are not plain fp8
        for name, latent, rope in (("fp8_grouped", latent_dim, 64), ("fp8_v4", 512, 0), ("fp8_index", 128, 0)):
            if (latent_dim, rows.shape[2]) == (latent, FORMATS[name].row_bytes(latent, rope, "bfloat16")):
                raise ValueError(
                    f"format: expected one to be named, since rows of {rows.shape[2]} may be {name}, got None"
                )
    format = _implied_format(rows.dtype, "rows", False) if format_name is None else format_named(format_name)
    if rows.dtype not in (format.latent, *_BYTES):
        raise TypeError(f"rows: expected {format.latent} or bytes for format {format.name}, got {rows.dtype}")
    return _split(rows, format, latent_dim, _read_dtype(format, dtype), scale)


def _part(source: object, name: str, dtype: str, latent: Array) -> Array:
    """A part in its stored dtype, or as bytes of it. None is a part of width 0."""
    if source is None:
        return latent.columns(0, 0, dtype)
    array = source if isinstance(source, Array) else _paged(source, name)
    if array.shape[:2] != latent.shape[:2]:
        raise ValueError(f"{name}: expected pages and rows {latent.shape[:2]}, as in latent, got {array.shape[:2]}")
    width, rest = divmod(array.shape[2] * ITEM_BYTES[array.dtype], ITEM_BYTES[dtype])
    if array.dtype not in (dtype, *_BYTES) or rest:
        raise TypeError(f"{name}: expected {dtype} or its bytes, got rows of {array.shape[2]} {array.dtype}")
    return array.columns(0, width, dtype)


def _padded_scales(scales: Array, groups: int, pitch: int) -> Array:
    """Scales of a byte each, given with their pad or without. Kernels may read all `pitch` bytes of a row at once."""
    if scales.shape[2] not in (groups, pitch) or (scales.shape[1] > 1 and scales.strides[1] != pitch):
        raise ValueError(
            f"scales: expected rows of {groups} or {pitch} bytes that are {pitch} bytes apart, "
            f"got shape {scales.shape} with byte strides {scales.strides}"
        )
    return replace(scales, shape=(*scales.shape[:2], groups), strides=(scales.strides[0], pitch, 1))


def from_parts(
    latent_source: object,
    rope_source: object,
    scales_source: object,
    format_name: str | None,
    dtype: object,
    scale: float,
) -> Pool:
    latent, has_scales = _paged(latent_source, "latent"), scales_source is not None
    format = _implied_format(latent.dtype, "latent", has_scales) if format_name is None else format_named(format_name)
    rope = None if rope_source is None else _paged(rope_source, "rope")
    if dtype is None and format.rope is None and rope is not None and rope.dtype in FLOATS:
        dtype = rope.dtype
    read_dtype = _read_dtype(format, dtype)
    latent = _part(latent, "latent", format.latent, latent)
    rope = _part(rope, "rope", format.rope or read_dtype, latent)
    scales = _part(scales_source, "scales", format.scales, latent)
    latent_dim = checks.count(latent.shape[2], "latent's width", 1) + format.tail
    stored = format.parts(format.latent_dim or latent_dim, rope.shape[2] if format.has_rope else 0, read_dtype)
    for name, part in (("latent", latent), ("rope", rope)):
        if part.shape[2] != (width := stored[name].width):
            raise ValueError(f"{name}: expected a width of {width} for format {format.name}, got {part.shape[2]}")
    groups = format.groups(latent_dim)
    if has_scales and format.scale_pitch:
        scales = _padded_scales(scales, groups, format.scale_pitch)
    if scales.shape[2] != groups:
        expected = f"shape {(*latent.shape[:2], groups)}" if groups else "None"
        raise ValueError(
            f"scales: expected {expected} for format {format.name}, got {scales.shape if has_scales else None}"
        )
    ExecContext({"latent": latent, "rope": rope, "scales": scales})  # all on one device
    return Pool(format, latent, rope, scales, read_dtype, scale)
