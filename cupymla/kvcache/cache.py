"""The paged cache of latent rows."""

from __future__ import annotations

import copy
import functools
from typing import Any

import numpy as np

from .. import runtime
from ..cuda import cache as cuda
from ..reference import cache as reference
from ..runtime import Array, ExecContext, Integers
from ..specs import checks
from ..specs import pool as pools
from ..specs.formats import format_named
from .states import Ring


class _Default(int):
    """Tells an argument that was left out from the same number given."""


_ROPE_DIM = _Default(64)


class PagedCache:
    """One layer's cached rows, a latent and a rope part for each token, in pages of `page_size`.

    A slot is `page * page_size + row`. `format` is how rows are stored, and `dtype` what they read as:
    by default the format itself, or bfloat16 for the quantised ones. Only `fp8` uses `scale`.
    `fp8_v4` and `fp8_index` store no rope part, so there `rope_dim` defaults to 0.
    `device` is "cpu", "cuda" or "cuda:N"; None takes the GPU if there is one.
    """

    index_keys: PagedCache | None = None
    """In a cache from a sparse `MLALayer`, the indexer's keys. A BlockManager moves them with the rows."""
    _rings: tuple[Ring, ...] = ()

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        *,
        latent_dim: int = 512,
        rope_dim: int = _ROPE_DIM,
        format: str = "bfloat16",
        dtype: Any = None,
        scale: float = 1.0,
        device: Any = None,
    ) -> None:
        self._scale = _positive(scale)
        most = checks.LONGEST
        shape = checks.count(num_pages, "num_pages", 1, most), checks.count(page_size, "page_size", 1, most)
        stored = format_named(format)
        if rope_dim is _ROPE_DIM and not stored.has_rope:
            rope_dim = 0
        widths = checks.count(latent_dim, "latent_dim", 1), checks.count(rope_dim, "rope_dim")
        memory = pools.Memory(runtime.parse_device(device))
        self._pool = pools.allocate(shape, *widths, stored, dtype, self._scale, memory)

    @classmethod
    def from_rows(
        cls, rows: Any, *, latent_dim: int = 512, format: str | None = None, scale: float = 1.0, dtype: Any = None
    ) -> PagedCache:
        """Use the caller's fused rows, [pages, page_size, width] or [pages, page_size, 1, width], in place.

        In `fp8_v4` and `fp8_index` a page's scales follow all its rows, so each page must be contiguous.
        """
        cache = cls.__new__(cls)
        cache._scale = _positive(scale)
        cache._pool = pools.from_rows(rows, checks.count(latent_dim, "latent_dim", 1), format, dtype, cache._scale)
        return cache

    @classmethod
    def from_parts(
        cls,
        latent: Any,
        rope: Any,
        scales: Any = None,
        *,
        format: str | None = None,
        scale: float = 1.0,
        dtype: Any = None,
    ) -> PagedCache:
        """Use the caller's separate arrays, each [pages, page_size, width], in place. `rope` may be None."""
        cache = cls.__new__(cls)
        cache._scale = _positive(scale)
        cache._pool = pools.from_parts(latent, rope, scales, format, dtype, cache._scale)
        return cache

    @property
    def num_pages(self) -> int:
        return self._pool.num_pages

    @property
    def page_size(self) -> int:
        return self._pool.page_tokens

    @property
    def latent_dim(self) -> int:
        return self._pool.latent_dim

    @property
    def rope_dim(self) -> int:
        return self._pool.rope_dim

    @property
    def format(self) -> str:
        return self._pool.format.name

    @property
    def dtype(self) -> str:
        return self._pool.dtype

    @property
    def scale(self) -> float:
        return self._scale

    @property
    def device(self) -> str:
        return runtime.place_name(self._pool.latent.device)

    @property
    def nbytes(self) -> int:
        """The memory that it spans, with its index keys and its states."""
        extents = [
            [part.extent() for part in pool.parts if 0 not in part.shape]
            for pool in (*map(memory_of, group_of(self)), *(ring.pool for ring in self._rings))
        ]
        return sum(map(_covered, extents))

    @property
    def latent(self) -> Any:
        """The stored latents, [pages, page_size, latent_dim], as a view. CuPy shows fp8 as uint8.

        In `fp8_v4` these are the 448 quantised columns, and `rope` holds the other 64.
        """
        return _wrap(self._pool.latent)

    @property
    def rope(self) -> Any:
        """The stored rope parts, [pages, page_size, rope_dim], as a view."""
        return _wrap(self._pool.rope)

    @property
    def scales(self) -> Any:
        """The group scales, [pages, page_size, groups], as a view; None if the format has none. E8M0 is uint8."""
        return _wrap(self._pool.scales) if self._pool.format.group else None

    def __copy__(self) -> PagedCache:
        """As for an array, a copy has memory of its own."""
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        names = ("latent_dim", "rope_dim", "format", "dtype", "scale", "device")
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"PagedCache({self.num_pages}, {self.page_size}, {settings})"

    def write(self, latent: Any, rope: Any, slots: Any) -> None:
        """Store `latent [T, latent_dim]` and `rope [T, rope_dim]` in `slots [T]`, skipping negative slots."""
        pool = self._pool
        pool.launches.call(functools.partial(_write, pool), (latent, rope, slots), "write", (pool.latent,))

    def read(self, slots: Any, *, dtype: Any = None) -> tuple[Any, Any]:
        """The dequantised (latent, rope) of `slots [T]`. A negative slot gives zeros."""
        pool = self._pool
        slots = runtime.integers(slots, "slots")
        dtype = self._read_dtype(dtype)
        with ExecContext({"cache": pool.latent, "slots": slots}, shared=True) as ctx:
            checks.slots(ctx, slots, pool.num_pages * pool.page_size)
            latent, rope = self._empty_rows(ctx, slots.shape[0], dtype)
            if ctx.on_host:
                reference.read(pool, slots, latent.numpy(), rope.numpy())
            else:
                cuda.read(ctx, pool, slots, latent, rope)
            return ctx.result(latent), ctx.result(rope)

    def gather(
        self, block_table: Any, cu_lens: Any, offsets: Any, *, dtype: Any = None, out: tuple[Any, Any] | None = None
    ) -> tuple[Any, Any]:
        """The dequantised (latent, rope) of `cu_lens[b + 1] - cu_lens[b]` tokens a sequence, from `offsets[b]` on.

        `out` is a pair of arrays; their rows past the last total become zeros. Without it, device
        `cu_lens` must be fetched to size the result, which synchronises.
        """
        pool = pool_of(self)
        table = runtime.integers(block_table, "block_table", 2, lenient=True)
        cu_lens, offsets = runtime.integers(cu_lens, "cu_lens"), runtime.integers(offsets, "offsets")
        checks.shape(cu_lens, "cu_lens", (table.shape[0] + 1,))
        checks.shape(offsets, "offsets", table.shape[:1])
        given = {} if out is None else self._output_rows(out, dtype)
        dtype = self._read_dtype(dtype)
        arguments = {**given, "cache": pool.latent, "block_table": table, "cu_lens": cu_lens, "offsets": offsets}
        for name, each in given.items():
            checks.apart(name, each, {**arguments, **pool.named, name: None})
        with ExecContext(arguments, shared=out is None) as ctx:
            if out is None:
                totals = ctx.download(cu_lens, "cu_lens")
                self._check_gather(
                    ctx, table, totals, offsets, table.shape[0] * checks.table_capacity(table, pool.page_size)
                )
                latent, rope = self._empty_rows(ctx, int(totals[-1]), dtype)
            else:
                latent, rope = given.values()
                self._check_gather(ctx, table, checks.known(ctx, cu_lens, "cu_lens"), offsets, latent.shape[0])
            if ctx.on_host:
                reference.gather(pool, table, cu_lens, offsets, latent.numpy(), rope.numpy())
            else:
                cuda.gather(ctx, pool, table, cu_lens, offsets, latent, rope)
            return (ctx.result(latent), ctx.result(rope)) if out is None else (out[0], out[1])

    def _read_dtype(self, dtype: object) -> str:
        return self.dtype if dtype is None else checks.float_dtype(dtype, "dtype")

    def _empty_rows(self, ctx: ExecContext, rows: int, dtype: str) -> tuple[Array, Array]:
        return ctx.empty((rows, self.latent_dim), dtype), ctx.empty((rows, self.rope_dim), dtype)

    def _output_rows(self, out: Any, dtype: object) -> dict[str, Array]:
        if not isinstance(out, tuple | list) or len(out) != 2:
            raise TypeError(f"out: expected a pair (latent, rope), got {type(out).__name__}")
        latent = checks.floats(
            out[0], "out[0]", ("tokens", self.latent_dim), None if dtype is None else self._read_dtype(dtype)
        )
        rope = checks.rope_part(out[1], "out[1]", latent, self.rope_dim)
        return {"out[0]": checks.writable(latent, "out[0]"), "out[1]": checks.writable(rope, "out[1]")}

    def _check_gather(
        self, ctx: ExecContext, table: Integers, totals: np.ndarray | None, offsets: Integers, room: int
    ) -> None:
        if totals is None:
            return
        counts, capacity = checks.totals(totals, "cu_lens", room), checks.table_capacity(table, self.page_size)
        starts = checks.known(ctx, offsets, "offsets")
        if starts is None:
            return
        starts = np.where(counts > 0, starts, 0)
        checks.within(starts, "offsets", 0, capacity, "what a row of block_table holds")
        checks.within(starts + counts, "offsets plus lengths", 0, capacity, "what a row of block_table holds")
        if (entries := checks.known(ctx, table, "block_table")) is not None:
            checks.pages(entries, starts, starts + counts, self.page_size, self.num_pages)


def _covered(extents: list[tuple[int, int]]) -> int:
    total = end = 0
    for low, size in sorted(extents):
        total, end = total + max(low + size - max(low, end), 0), max(end, low + size)
    return total


def cache_of(pool: pools.Pool, scale: float) -> PagedCache:
    cache = PagedCache.__new__(PagedCache)
    cache._pool, cache._scale = pool, scale
    return cache


def pool_of(cache: object, name: str = "cache") -> pools.Pool:
    """Of a cache with a row for each token."""
    if (pool := memory_of(cache, name)).tokens_per_row != 1:
        raise ValueError(f"{name}: expected a row for each token, got a compressed cache, which only its layer reads")
    return pool


def rings_of(cache: PagedCache) -> tuple[Ring, ...]:
    return cache._rings


def memory_of(cache: object, name: str = "cache") -> pools.Pool:
    if not isinstance(cache, PagedCache):
        raise TypeError(f"{name}: expected a PagedCache (see PagedCache.from_rows), got {type(cache).__name__}")
    return cache._pool


def group_of(cache: PagedCache) -> list[PagedCache]:
    """All the paged caches of one layer, which share a block table."""
    return [cache, cache.index_keys] if cache.index_keys else [cache]


def check_rows(pool: pools.Pool, latent: Any, rope: Any, slots: Any) -> tuple[Array, Array, Integers]:
    """The checks of `write` that read no array."""
    latent = checks.floats(latent, "latent", ("tokens", pool.latent_dim))
    rope = checks.rope_part(rope, "rope", latent, pool.rope_dim)
    slots = runtime.integers(slots, "slots")
    checks.shape(slots, "slots", latent.shape[:1])
    return latent, rope, slots


def _write(pool: pools.Pool, *sources: Any) -> tuple[()]:
    latent, rope, slots = check_rows(pool, *sources)
    for part in pool.parts:
        checks.writable(part, "cache")
    with ExecContext({"latent": latent, "rope": rope, "slots": slots, "cache": pool.latent}) as ctx:
        checks.slots(ctx, slots, pool.num_pages * pool.page_size)
        if ctx.on_host:
            reference.write(pool, latent.numpy(), rope.numpy(), slots)
        else:
            cuda.write(ctx, pool, latent, rope, slots)
    return ()


def _wrap(part: Array) -> Any:
    return part.library.wrap(part)


def _positive(scale: object) -> float:
    value = checks.real(scale, "scale")
    if not np.float32(value) > 0:
        raise ValueError(f"scale: expected a positive number, got {scale}")
    return value
