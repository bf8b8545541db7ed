"""One call of a model: its padded rows as packed tokens, and their places in the cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..kvcache.cache import PagedCache
from ..kvcache.steps import Step
from .cache import Store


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


class Batch:
    """It travels to the attention modules among the call's keywords."""

    def __init__(self, store: Store, mask: np.ndarray, lengths: list[int] | None = None) -> None:
        """`lengths` are those of the sequences, if these are not the rows."""
        store.show(mask[:, : store.columns])
        self._store, self._mask, new = store, mask, mask[:, store.columns :]
        self._shape, self._shown = new.shape, None if new.all() else torch.from_numpy(np.flatnonzero(new))
        self._steps = store.advance(lengths or new.sum(1).tolist())
        self._by_place: dict[tuple[str, torch.dtype], tuple[Step, Sequence[Any]]] = {}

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

    def for_layer(
        self, index: int, dtype: torch.dtype, position_embeddings: Any, positions: torch.Tensor | None
    ) -> tuple[PagedCache, Step, Sequence[Any]]:
        """A layer's cache, the step, and cos and sin from the model's own RoPE, if it has one."""
        device = self._store.kinds[index].device
        if (device, dtype) not in self._by_place:
            step = self._steps[device]
            if positions is not None:
                step = replace(step, positions=self.pack(positions.to(device, torch.int64)))
            if isinstance(position_embeddings, torch.Tensor):  # one complex number for each pair
                position_embeddings = [
                    torch.cat([part, part], -1) for part in (position_embeddings.real, position_embeddings.imag)
                ]
            angles = (
                [self.pack(each.to(device, dtype)) for each in position_embeddings]
                if position_embeddings
                else (None, None)
            )
            self._by_place[device, dtype] = step, angles
        return self._store.pages[device].caches[index], *self._by_place[device, dtype]
