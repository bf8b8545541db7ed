"""Argument checks that several operations share. Each error names the argument, what was expected and what came."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import numpy as np

from .. import runtime
from ..runtime import ITEM_BYTES, Array, ExecContext, Integers
from ..runtime.switches import options
from .formats import FLOATS

LONGEST = 2**30
"""Tokens in one sequence: the kernels count them in 32 bits."""
_Shaped = TypeVar("_Shaped", bound="Integers")


def count(value: Any, name: str, least: int = 0, most: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: expected an integer, got {value!r}") from None
    if number < least:
        raise ValueError(f"{name}: expected at least {least}, got {number}")
    if most is not None and number > most:
        raise ValueError(f"{name}: expected at most {most}, got {number}")
    return number


def real(value: Any, name: str) -> float:
    """A host scalar that is finite in float32."""
    if type(value) is not float:
        try:
            if isinstance(value, str | bytes) or np.ndim(value) or np.iscomplexobj(value):
                raise TypeError
            value = float(np.asarray(value))
        except (TypeError, ValueError):
            raise TypeError(f"{name}: expected a number on the host, got {type(value).__name__}") from None
    if not -3.4e38 < value < 3.4e38:
        raise ValueError(f"{name}: expected a finite number, got {value}")
    return value  # type: ignore[no-any-return]


def float_dtype(dtype: object, name: str) -> str:
    found = runtime.dtype_name(dtype)
    if found not in FLOATS:
        raise TypeError(f"{name}: expected float32, float16 or bfloat16, got {found}")
    return found


def shape(array: Integers, name: str, expected: tuple[int, ...]) -> None:
    if array.shape != expected:
        raise ValueError(f"{name}: expected shape {expected}, got {array.shape}")


def axes(array: _Shaped, name: str, sizes: tuple[int | str, ...]) -> _Shaped:
    """An axis with a name instead of a size may have any."""
    if len(array.shape) != len(sizes) or any(
        want != size for want, size in zip(sizes, array.shape, strict=True) if type(want) is not str
    ):
        raise ValueError(f"{name}: expected shape ({', '.join(map(str, sizes))}), got {array.shape}")
    return array


def floats(source: object, name: str, sizes: tuple[int | str, ...], dtype: str | None = None) -> Array:
    """Floating data with those `axes`, of `dtype` if that is given."""
    array = runtime.view(source, name)
    if dtype and array.dtype != dtype:
        raise TypeError(f"{name}: expected {dtype}, got {array.dtype}")
    float_dtype(array.dtype, name)
    return axes(array, name, sizes)


def output(source: object, name: str, dtype: str | None, sizes: tuple[int, ...]) -> Array | None:
    """An optional array to write into."""
    return None if source is None else writable(floats(source, name, sizes, dtype), name)


def rope_part(source: object, name: str, latent: Array, width: int) -> Array:
    """The rope that goes with `latent`. It may be None where there is no rope."""
    if source is None and width == 0:
        return latent.columns(0, 0, latent.dtype)
    return floats(source, name, (*latent.shape[:-1], width), latent.dtype)


def in_place(array: Array, name: str) -> Array:
    """Memory that is used where it lies."""
    if not array.last_axis_contiguous:
        raise ValueError(f"{name}: expected a contiguous last axis, got byte strides {array.strides}")
    return array


def mutable(array: Array, name: str) -> Array:
    if not array.writable:
        raise TypeError(f"{name}: expected a writable array, got a read-only one (JAX arrays are immutable)")
    if 0 not in array.shape and _layout_repeats(array.shape, array.strides, ITEM_BYTES[array.dtype]):
        got = "a broadcast array" if 0 in array.strides else "an array that overlaps itself"
        raise ValueError(f"{name}: expected distinct elements, got {got} with byte strides {array.strides}")
    return array


@functools.lru_cache(maxsize=1024)
def _layout_repeats(shape: tuple[int, ...], strides: tuple[int, ...], item_bytes: int) -> bool:
    """Whether some axes, from the narrowest on, have more elements than fit in the bytes that they span."""
    needed = spanned = item_bytes
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        needed, spanned = needed * size, spanned + (size - 1) * stride
        if needed > spanned:
            return True
    return False


def apart(name: str, out: Array | None, others: Mapping[str, object], may_be: Collection[str] = ()) -> None:
    """`out` shares no memory with the arrays among `others`, unless it is one of `may_be`, element for element."""
    if out is None:
        return
    for other_name, other in others.items():
        if type(other) is Array and not (other_name in may_be and out.is_same_as(other)) and out.overlaps(other):
            allowed = f"{other_name} itself or " if other_name in may_be else ""
            raise ValueError(f"{name}: expected {allowed}memory of its own, got memory that overlaps {other_name}")


def writable(array: Array, name: str) -> Array:
    return in_place(mutable(array, name), name)


def known(ctx: ExecContext, values: Integers | None, name: str) -> np.ndarray | None:
    """Metadata's values, if they are on the host or the debug switch fetches them."""
    if type(values) is Array:
        return ctx.download(values, name) if options.debug else None
    return values  # type: ignore[return-value]


def within(values: np.ndarray, name: str, low: int, high: int, why: str) -> None:
    bad = np.flatnonzero((values < low) | (values > high))
    if bad.size:
        raise ValueError(
            f"{name}: expected values from {low} to {high} ({why}), got {values[bad[0]]} at index {bad[0]}"
        )


def some_totals(source: object, name: str) -> Integers:
    """Running totals, whose length says how many sequences there are."""
    values = runtime.integers(source, name)
    if not values.shape[0]:
        raise ValueError(f"{name}: expected totals that start at 0, got none")
    return values


def totals(values: np.ndarray, name: str, room: int) -> np.ndarray:
    """Check running totals that index `room` rows, and return the counts between them."""
    if values[0] != 0:
        raise ValueError(f"{name}: expected totals that start at 0, got {values[0]}")
    if (falls := np.flatnonzero(values[1:] < values[:-1])).size:
        raise ValueError(
            f"{name}: expected totals that never fall, got {values[falls[0] + 1]} after {values[falls[0]]}"
        )
    if values[-1] > room:
        raise ValueError(f"{name}: expected totals of at most {room}, got {values[-1]}")
    return np.diff(values)


def table_capacity(table: Integers, page_size: int) -> int:
    """The tokens that one row of a block table can hold."""
    return min(table.shape[1] * page_size, LONGEST)


def pages(table: np.ndarray, starts: np.ndarray | int, ends: np.ndarray, page_size: int, num_pages: int) -> None:
    """Check the entries that hold tokens `starts[b]` to `ends[b]`. The others may be anything."""
    first_token = np.arange(table.shape[1]) * page_size
    starts, ends = np.reshape(starts, (-1, 1)), ends[:, None]
    used = (first_token < ends) & (first_token + page_size > starts) & (starts < ends)
    for row, column in np.argwhere(used & ((table < 0) | (table >= num_pages)))[:1]:
        entry = table[row, column]
        got = "a number that is no int64" if entry == runtime.metadata.NOT_AN_INTEGER else entry
        raise ValueError(f"block_table: expected pages from 0 to {num_pages - 1}, got {got} at [{row}, {column}]")


def batch(table: Integers, seq_lens: Integers, cu_q_lens: Integers | None) -> int:
    """The number of sequences, on which these must agree."""
    size = seq_lens.shape[0]
    if table.shape[0] != size:
        raise ValueError(f"block_table: expected {size} rows, one for each of seq_lens, got shape {table.shape}")
    if cu_q_lens is not None:
        shape(cu_q_lens, "cu_q_lens", (size + 1,))
    return size


def sequences(
    ctx: ExecContext, table: Integers, seq_lens: Integers, page_size: int, num_pages: int, name: str = "seq_lens"
) -> None:
    """Check that the table holds sequences of these lengths, as far as the values are known."""
    if (lengths := known(ctx, seq_lens, name)) is not None:
        within(lengths, name, 0, table_capacity(table, page_size), "what a row of block_table holds")
        if (entries := known(ctx, table, "block_table")) is not None:
            pages(entries, 0, lengths, page_size, num_pages)


def slots(ctx: ExecContext, given: Integers, size: int, name: str = "slots") -> None:
    """Check that slots are padding or lie in a cache of `size` rows, as far as the values are known."""
    values = known(ctx, given, name)
    if values is not None and values.max(initial=-1) >= size:
        raise ValueError(f"{name}: expected values under {size}, the size of the cache, got {values.max()}")
