"""How an operator gets at a Python object: by a ticket, an empty tensor whose length is the object's number.

An integer would do, but the compiler takes those that it finds on modules for constants, and would compile a block
again for each layer. Importing this imports torch.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

_holders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count(2)  # lengths of 0 and 1 are never dynamic


def issue(holder: object, device: str) -> Tensor:
    _holders[number := next(_numbers)] = holder
    ticket = torch.empty(number, 0, device=device)
    torch._dynamo.maybe_mark_dynamic(ticket, 0)
    return ticket


class Ticketed:
    """A base for objects with a `_ticket`, which names one object in one process. A copy gets its own."""

    _ticket: Tensor

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore = getattr(super(), "__setstate__", vars(self).update)
        restore(state)
        self._ticket = issue(self, str(self._ticket.device))


def holder(ticket: Tensor) -> Any:
    if (found := _holders.get(ticket.shape[0])) is None:
        raise ValueError("ticket: expected that of a live cache, layer or PrologWeights, got that of none")
    return found
