"""What one call allocates and launches, noted so that a `CachedLaunch` can do the same for other arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from .array import Array
from .libraries import Library

Locate = Callable[[Array], tuple[int, int]]
"""Gives a place in the list of addresses that a replay is handed, and an array's distance from that address."""


class Replay(NamedTuple):
    """A launch that keeps no memory alive, and whose arrays can be moved."""

    relocate: Callable[[Sequence[int]], None]
    """Takes that list."""
    run: Callable[[int], None]
    """Takes the stream."""


class Launch(Protocol):
    """One piece of work for a GPU: a kernel, or a GEMM of cuBLAS."""

    def run(self, stream: int) -> None: ...

    def relocatable(self, locate: Locate) -> Replay: ...


class Recording:
    """An `ExecContext` fills it. Any use of the stream but to run a `Launch` makes it `refused`."""

    def __init__(self) -> None:
        self.origins: list[Array | None] = []
        """The arguments, and then what the call allocated."""
        self.workspaces: list[Array] = []
        self.results: list[tuple[Any, Array]] = []
        """The allocations that went to the caller, each after the object that it went as."""
        self.launches: list[Launch] = []
        self.place: tuple[int, int, Library] | None = None
        """The device, stream and library of the call."""
        self.refused = False

    def track(self, array: Array | None) -> None:
        """From now on, views of the array tell where they came from."""
        if array:
            array.origin = len(self.origins)
        self.origins.append(array)
