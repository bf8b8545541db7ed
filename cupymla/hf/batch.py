"""One call of a model: its tokens, packed, and their places in the cache."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch

from ..kvcache.cache import PagedCache
from ..kvcache.steps import Step


def read_mask(mask: object, rows: int, columns: int) -> np.ndarray:
    """A copy on the host, as booleans. Like transformers, it ignores columns past the last token."""
    if mask is None:
        return np.ones((rows, columns), bool)
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2 or len(mask) != rows or mask.shape[1] < columns:
        got = f"shape {tuple(mask.shape)}" if isinstance(mask, torch.Tensor) else f"a {type(mask).__name__}"
        raise ValueError(
            f"attention_mask: expected shape ({rows}, {columns}), for the cached tokens and the new ones, got {got}"
        )
    return np.asarray((mask[:, :columns] != 0).cpu())


def packed_lengths(positions: torch.Tensor, rows: int) -> list[int]:
    """Of the sequences that lie end to end in the rows: one starts wherever a position is not the next."""
    values = positions.expand(rows, -1).cpu().numpy()
    starts = np.flatnonzero(np.diff(values, prepend=values[:, :1]) != 1)
    return np.diff(starts, append=values.size).tolist()  # type: ignore[no-any-return]


def cos_and_sin(embeddings: Any, pack: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
    """From the model's own RoPE, if it has one."""
    if isinstance(embeddings, torch.Tensor):  # one complex number for each pair
        embeddings = [torch.cat([part, part], -1) for part in (embeddings.real, embeddings.imag)]
    return [pack(each) for each in embeddings] if embeddings else [None, None]


def _addresses(embeddings: Any) -> tuple[int, ...]:
    return tuple(each.data_ptr() for each in ((embeddings,) if torch.is_tensor(embeddings) else embeddings or ()))


class Batch:
    """Sequences that lie end to end in one row. It travels to the attention modules among the call's keywords."""

    ignores_positions = False
    """Whether the model's are made up, and count padding, which its groups of tokens leave out."""

    def __init__(self, caches: Mapping[int, PagedCache], steps: Mapping[str, Step], absorbs: bool = False) -> None:
        """By layer, and by device."""
        self.caches, self._steps, self.absorbs = caches, steps, absorbs
        self._by_place: dict[Hashable, tuple[Step, Sequence[Any], object]] = {}

    def finish(self) -> None:
        """After the last layer."""

    def pack(self, values: torch.Tensor) -> torch.Tensor:
        return values.flatten(0, 1)

    def unpack(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens[None]

    def for_layer(
        self, index: int, dtype: torch.dtype, embeddings: Any, positions: torch.Tensor | None
    ) -> tuple[PagedCache, Step, Sequence[Any]]:
        """Types of layers may have their own `embeddings`, or none."""
        device, positions = self.caches[index].device, None if self.ignores_positions else positions
        if (key := (device, dtype, _addresses(embeddings), positions is None)) not in self._by_place:
            step = self._steps[device]
            if positions is not None:
                step = replace(step, positions=self.pack(positions.to(device, torch.int64)))
            angles = cos_and_sin(embeddings, lambda each: self.pack(each.to(device, dtype)))
            self._by_place[key] = step, angles, embeddings  # which keeps their addresses from being reused
        return self.caches[index], *self._by_place[key][:2]


class Rows(Protocol):
    """A cache as transformers sees it: a row for each sequence, and a column for each token, padding included."""

    @property
    def columns(self) -> int: ...

    @property
    def caches(self) -> Mapping[int, PagedCache]: ...

    def show(self, mask: np.ndarray) -> None: ...

    def advance(self, counts: Sequence[int]) -> dict[str, Step]: ...

    def commit(self, mask: np.ndarray) -> None: ...


class PaddedBatch(Batch):
    """Rows of one length, in which a mask hides the padding."""

    def __init__(self, store: Rows, mask: np.ndarray, lengths: list[int] | None = None) -> None:
        """`lengths` are those of the sequences, if these are not the rows."""
        cached, new = np.split(mask, [store.columns], 1)
        store.show(cached)
        self._store, self._mask = store, mask
        self._shape, self._shown = new.shape, None if new.all() else torch.from_numpy(np.flatnonzero(new))
        steps = store.advance(lengths or new.sum(1).tolist())
        super().__init__(store.caches, steps)

    def finish(self) -> None:
        self._store.commit(self._mask)

    def _shown_on(self, device: torch.device) -> torch.Tensor | None:
        if self._shown is not None:
            self._shown = self._shown.to(device)
        return self._shown

    def pack(self, values: torch.Tensor) -> torch.Tensor:
        """From [rows or 1, columns, ...] to [tokens, ...], without the padding."""
        if len(values) != self._shape[0]:
            values = values.expand(*self._shape, *values.shape[2:]).contiguous()
        shown = self._shown_on(values.device)
        return values.flatten(0, 1) if shown is None else values.flatten(0, 1)[shown]

    def unpack(self, tokens: torch.Tensor) -> torch.Tensor:
        """Padding becomes zeros."""
        if (shown := self._shown_on(tokens.device)) is not None:
            tokens = tokens.new_zeros((self._shape[0] * self._shape[1], tokens.shape[1])).index_copy_(0, shown, tokens)
        return tokens.view(*self._shape, tokens.shape[1])
