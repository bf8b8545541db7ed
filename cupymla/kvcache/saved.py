"""A sequence's rows on the host, apart from any page size or device, and their way there and back."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..cuda import transfer as cuda
from ..reference import transfer as reference
from ..runtime import ExecContext
from ..specs.pool import Pool
from . import state_file
from .sequences import LiveSequence
from .state_file import Contents
from .states import Ring


class SequenceState:
    """All that the caches hold of one sequence. It comes from `BlockManager.export` or `SequenceState.load`."""

    def __init__(self, contents: Contents, pinned: cuda.Pinned | None = None) -> None:
        """Not public. With `pinned`, the rows of `contents` are views of it."""
        self._contents, self._pinned = contents, pinned

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy lies in ordinary memory."""
        return SequenceState, (self._contents,)

    def _in_pinned_memory(self) -> cuda.Pinned:
        """The rows move there, if they are not there yet."""
        if self._pinned is None:
            pinned = cuda.Pinned.copy_of(self._contents.rows)
            self._contents, self._pinned = self._contents._replace(rows=pinned.rows()), pinned
        return self._pinned

    @property
    def length(self) -> int:
        return self._contents.length

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for parts in self._contents.rows for part in parts)

    def __repr__(self) -> str:
        return f"<SequenceState of {self.length} tokens in {len(self._contents.kinds)} caches, {self.nbytes} bytes>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. If that fails, whatever was at `path` stays as it was."""
        state_file.write(self._contents, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> SequenceState:
        """Read a file that `save` wrote. One that is damaged raises `ValueError`."""
        return cls(state_file.read(path))


def _kind(pool: Pool, reach: int | None) -> dict[str, Any]:
    """All that gives a cache's bytes their meaning. It is stored in files."""
    return {
        "format": pool.format.name,
        "latent_dim": pool.latent_dim,
        "rope_dim": pool.rope_dim,
        "rope_dtype": pool.rope.dtype if pool.rope.shape[2] else None,
        "scale": pool.scale,
        "tokens_per_row": pool.tokens_per_row,
        "reach": reach,
    }


def _kinds(pools: Sequence[Pool], rings: Sequence[Ring]) -> list[dict[str, Any]]:
    return [*(_kind(pool, None) for pool in pools), *(_kind(ring.pool, ring.reach) for ring in rings)]


def _first_kept(ring: Ring, earliest: int) -> int:
    return max(earliest - ring.reach, 0)


def _slots(pools: Sequence[Pool], rings: Sequence[Ring], sequence: LiveSequence) -> Iterator[tuple[Pool, np.ndarray]]:
    """Of the sequence's rows in each cache, in the order of their tokens. Caches of one layout share an array."""
    pages, known = np.array(sequence.pages, np.int64), {}
    for pool in pools:
        if pool.tokens_per_row not in known:
            known[pool.tokens_per_row] = pool.all_slots(pages, sequence.length)
        yield pool, known[pool.tokens_per_row]
    for ring in rings:
        tokens, size = np.arange(_first_kept(ring, sequence.earliest), sequence.length), ring.pool.page_size
        yield ring.pool, sequence.state * size + tokens % size


def export(ctx: ExecContext, pools: Sequence[Pool], rings: Sequence[Ring], sequence: LiveSequence) -> SequenceState:
    places = list(_slots(pools, rings, sequence))
    with contextlib.nullcontext() if ctx.on_host else cuda.fetching(ctx, places) as pinned:
        rows = pinned.rows() if pinned else [reference.fetch(*each) for each in places]
        return SequenceState(Contents(sequence.length, sequence.earliest, _kinds(pools, rings), rows), pinned)


def check(state: object, pools: Sequence[Pool], rings: Sequence[Ring]) -> tuple[int, int]:
    """Refuses a state from other caches. Gives its length, and the least to which it can be shortened."""
    if not isinstance(state, SequenceState):
        raise TypeError(f"state: expected a SequenceState, got {type(state).__name__}")
    (length, earliest, kinds, rows), own = state._contents, _kinds(pools, rings)
    if len(kinds) != len(own):
        raise ValueError(f"state: expected the rows of {len(own)} caches, as this manager has, got {len(kinds)}")
    counts = [*(pool.rows_of(length) for pool in pools), *(length - _first_kept(ring, earliest) for ring in rings)]
    for index, pool in enumerate([*pools, *(ring.pool for ring in rings)]):
        for key, value in own[index].items() if kinds[index] != own[index] else ():
            if (got := kinds[index].get(key)) != value:
                raise ValueError(f"state: expected {key} {value!r} in cache {index}, as this manager has, got {got!r}")
        shapes = [(counts[index], width) for width in pool.part_bytes]
        if (got := [part.shape for part in rows[index]]) != shapes:
            raise ValueError(f"state: expected bytes of shapes {shapes} in cache {index}, got {got}")
    return length, earliest


def restore(
    ctx: ExecContext, pools: Sequence[Pool], rings: Sequence[Ring], sequence: LiveSequence, state: SequenceState
) -> None:
    """Rings that allow a shorter rollback take only the last of the saved rows."""
    places = list(_slots(pools, rings, sequence))
    if ctx.on_host:
        for place, parts in zip(places, state._contents.rows, strict=True):
            reference.store(*place, parts)
    else:
        cuda.store(ctx, places, state._in_pinned_memory())
