"""What both ways of sharing work ask of torch."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ..runtime import Integers


def place_in(group: Any) -> tuple[int, int]:
    """This process's rank in the group, and the number of ranks. None is the default group."""
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError("group: expected torch.distributed.init_process_group to have been called, and it has not")
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError(f"group: expected one that has this process, rank {dist.get_rank()}, got one without it")
    return rank, dist.get_world_size(group)


def require_tensor(value: object, name: str) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name}: expected a torch tensor, which is what ranks exchange, got {type(value).__name__}")


def as_tensor(checked: Integers, source: Any) -> torch.Tensor:
    """An argument that `arrays.integers` made `checked` of, as an int64 tensor on the same device."""
    if isinstance(checked, np.ndarray):
        return torch.from_numpy(checked.copy())
    return (source if isinstance(source, torch.Tensor) else torch.from_dlpack(source)).long()
