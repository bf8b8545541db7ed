"""A paged cache as a pytree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from ..kvcache import borrowed
from ..kvcache import cache as plain
from ..runtime import HOST, Array
from ..runtime.array import dense_strides
from ..runtime.libraries import NUMPY
from ..specs import checks
from . import callbacks


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class PagedCache:
    """JAX arrays and how to read them. It can be an argument or a result of a jitted function, or a loop's carry.

    Make one with `zeros`, `from_rows` or `from_parts`, whose arguments are those of `cupymla.PagedCache`.
    """

    arrays: tuple[jax.Array, ...]
    """The rows; or the latent, and the rope and the scales where there are any."""
    _layout: borrowed.Layout = field(metadata={"static": True}, repr=False)

    @classmethod
    def zeros(cls, num_pages: int, page_size: int, **settings: Any) -> PagedCache:
        """Fused rows of bytes, on JAX's default device."""
        shape = checks.count(num_pages, "num_pages", 1), checks.count(page_size, "page_size", 1)
        width, settings = borrowed.row_bytes(**settings)
        return cls.from_rows(jax.numpy.zeros((*shape, width), "uint8"), **settings)

    @classmethod
    def from_rows(cls, rows: Any, **settings: Any) -> PagedCache:
        return cls._of(plain.PagedCache.from_rows, settings, rows=rows)

    @classmethod
    def from_parts(cls, latent: Any, rope: Any, scales: Any = None, **settings: Any) -> PagedCache:
        return cls._of(plain.PagedCache.from_parts, settings, latent=latent, rope=rope, scales=scales)

    @classmethod
    def _of(cls, make: Callable[..., plain.PagedCache], settings: dict[str, Any], **sources: Any) -> PagedCache:
        """The plain cache over arrays at address 0, each with its number for an owner, tells the layout."""
        given: list[jax.Array] = []

        def numbered(name: str, array: Any) -> Array:
            given.append(array)
            shape = (*array.shape[:2], array.shape[3]) if array.shape[2:-1] == (1,) else array.shape
            dtype = NUMPY.view(callbacks.stand_in(array), name).dtype
            return Array(0, shape, dense_strides(shape, dtype), dtype, HOST, NUMPY, len(given) - 1)

        parts = zip(sources, callbacks.operands(**sources), strict=True)
        model = make(*(None if array is None else numbered(name, array) for name, array in parts), **settings)
        return cls(tuple(given), borrowed.Layout.of(model, lambda part: (part.owner, part.ptr)))

    def write(self, latent: Any, rope: Any, slots: Any) -> PagedCache:
        """The cache with these rows stored, as by `cupymla.PagedCache.write`.

        XLA writes in place if the old cache is not used again, and is donated where it is a function's argument.
        """
        latent, rope, slots = callbacks.operands(latent=latent, rope=rope, slots=slots)
        plain.check_rows(plain.pool_of(model_of(self)), *map(callbacks.stand_in, (latent, rope, slots)))
        return _write(self, latent, rope, slots)  # type: ignore[no-any-return]


@jax.jit
def _write(cache: PagedCache, *rows: Any) -> PagedCache:
    def run(memory: Sequence[Array], *given: Any) -> None:
        joined(memory, layout).write(*given[len(memory) :])

    layout, aliases = cache._layout, {number: number for number in range(len(cache.arrays))}
    return PagedCache(callbacks.call(run, cache.arrays, *cache.arrays, *rows, aliases=aliases), layout)


def model_of(cache: object) -> plain.PagedCache:
    """A plain cache of the same layout without memory, for checks."""
    if not isinstance(cache, PagedCache):
        kind = "a cupymla.PagedCache" if isinstance(cache, plain.PagedCache) else type(cache).__name__
        raise TypeError(f"cache: expected a jax_ops.PagedCache, got {kind}")
    for part in cache._layout.parts:  # a transformation of the pytree may have changed its arrays
        array, size = cache.arrays[part.buffer], part.shape[0] * part.strides[0]
        if array.shape[:2] != part.shape[:2] or array.size * array.dtype.itemsize != size:
            raise ValueError(
                f"cache: expected the arrays that it was made of, with {part.shape[0]} pages of {part.shape[1]} rows "
                f"in {size} bytes, got {array.dtype} of shape {array.shape}"
            )
    return borrowed.cache_at(cache._layout, (0,) * len(cache.arrays), HOST, NUMPY)


def joined(memory: Sequence[Array], layout: borrowed.Layout) -> plain.PagedCache:
    return borrowed.cache_at(layout, tuple(each.ptr for each in memory), memory[0].device, memory[0].library)
