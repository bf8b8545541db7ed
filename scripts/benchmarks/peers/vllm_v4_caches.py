"""A `V4Layer`'s history in vLLM's layouts, and what vLLM works out once a step for all layers."""

from __future__ import annotations

from typing import NamedTuple

import torch

import cupymla

from ..sparse import V4_ROW_BYTES
from ..v4_layer import KEY_BYTES, PAGE_TOKENS, V4Layer
from ..v4_model import Model

WINDOW_PAGE, PAGE_ALIGNMENT, LIST_ALIGNMENT = 64, 576, 128
STATE_PAGES = {4: 4, 128: 8}
"""By the ratio, the tokens on a page of open groups."""


class Pool(NamedTuple):
    memory: torch.Tensor
    """uint8 [pages, rows, bytes]"""
    cache: cupymla.PagedCache
    """The same, for filling and checking it."""

    @classmethod
    def empty(cls, pages: int, rows: int, width: int, device: str) -> Pool:
        format, size = {512: ("fp8_v4", V4_ROW_BYTES), 128: ("fp8_index", KEY_BYTES)}[width]
        padded = torch.zeros(pages, rows * size + -rows * size % PAGE_ALIGNMENT, dtype=torch.uint8, device=device)
        memory = padded[:, : rows * size].unflatten(1, (rows, size))
        return cls(memory, cupymla.PagedCache.from_rows(memory, latent_dim=width, format=format))


class Sliding:
    """Pages for each sequence's new tokens and the `reach` before them."""

    def __init__(self, work: V4Layer, page_size: int, reach: int) -> None:
        each = -(-(reach + work.new) // page_size) + 1
        starts, first = each * work.arange(work.batch)[:, None], work.earlier(reach)[:, :1] // page_size
        self.page_size, self.pages, self._offsets = page_size, work.batch * each, (starts - first) * page_size
        self.table = (starts + (work.arange(-(-work.length // page_size)) - first).clamp(0, each - 1)).int()
        self.earlier, self.new = (self.slots(own).flatten() for own in (work.earlier(reach), work.positions))

    def slots(self, positions: torch.Tensor) -> torch.Tensor:
        """Of [batch, n]."""
        return self._offsets + positions


class OpenGroups(NamedTuple):
    states: torch.Tensor
    """float32 [pages, tokens, values and logits]. The logits include their bias."""
    paging: Sliding


class Caches:
    def __init__(self, work: V4Layer, model: Model) -> None:
        self._work, ratio, reach = work, work.ratio, work.window.shape[1]
        self.window_paging = paging = Sliding(work, WINDOW_PAGE, reach)
        self.window = Pool.empty(paging.pages, WINDOW_PAGE, work.sizes.head_dim, work.device)
        self.window.cache.write(work.window.flatten(0, 1), None, paging.earlier)

        widths = work.sizes.compressors.values()
        self.compressed = [Pool.empty(work.table.numel(), PAGE_TOKENS // ratio, each, work.device) for each in widths]
        work.fill([each.cache for each in self.compressed])
        self.open_groups = []
        for compressor, inputs in zip(model.compressors, work.open_groups, strict=True):
            paging, (values, logits) = Sliding(work, STATE_PAGES[ratio], compressor.reach), inputs.chunk(2, 2)
            biased = torch.cat([values, logits + compressor.bias[work.earlier(compressor.reach) % ratio]], 2)
            states = inputs.new_zeros(paging.pages, paging.page_size, inputs.shape[2])
            states.flatten(0, 1)[paging.earlier] = biased.flatten(0, 1)
            self.open_groups.append(OpenGroups(states, paging))

    def new_rows(self) -> torch.Tensor:
        """For each token, the slot of the compressed row that it closes, or -1."""
        work = self._work
        return torch.where(
            (work.positions + 1) % work.ratio == 0, work.slots(work.positions // work.ratio), -1
        ).flatten()

    def windows(self) -> torch.Tensor:
        """For one new token a sequence, the slots [batch, 1, window] that it sees."""
        work = self._work
        return self.window_paging.slots(work.positions + work.arange(-work.window.shape[1], 1)).int()[:, None]

    def all_rows(self, as_slots: bool) -> torch.Tensor:
        """[tokens, a power of two]: the compressed rows that each token sees, and then -1."""
        work = self._work
        rows = work.arange(max(1 << (work.length // work.ratio - 1).bit_length(), LIST_ALIGNMENT))
        listed = work.slots(torch.minimum(rows, work.visible - 1)) if as_slots else rows
        return torch.where(rows < work.visible.view(-1, 1), listed, -1).int()
