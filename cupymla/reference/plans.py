"""The list of each sequence's tiles of cached tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..specs.chunks import attended, totals_of


def plan_tiles(cached_lens: Any, new_lens: Any, tile_size: int, plan: Sequence[np.ndarray]) -> None:
    cu_kv_lens, batch_ids, tile_ids, num_tiles, num_tokens = plan
    cached = attended(cached_lens, new_lens)
    tiles = -(-cached // tile_size)
    owners = np.repeat(np.arange(len(tiles)), tiles)
    cu_kv_lens[:] = totals_of(cached + new_lens)
    batch_ids[:] = tile_ids[:] = -1
    batch_ids[: len(owners)], tile_ids[: len(owners)] = owners, np.arange(len(owners)) - totals_of(tiles)[owners]
    num_tiles[0], num_tokens[0] = len(owners), cu_kv_lens[-1]
