"""What the calls of all peers share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

Calls = dict[type, dict[str, Callable[..., Any]]]
"""By workload and name, what prepares a peer's call. Of several named "peer (kernel)", the fastest counts."""


class NotServed(Exception):
    """The peer has no kernel for this case, and is not expected to."""


def serves(condition: bool) -> None:
    if not condition:
        raise NotServed


@functools.cache
def compiled(function: Callable[..., Any]) -> Any:
    return torch.compile(function, dynamic=False, fullgraph=True)
