"""Measures in a second process, and starts another if it dies.

A kernel's fault spoils CUDA for the whole process, and some peers end the process on an error.
"""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import NamedTuple

from .results import Results


class Turn(NamedTuple):
    """What is about to run."""

    op: str
    case: str
    contender: str | None = None
    """One that the case can be measured without, if the turn is its alone."""


class Failure(NamedTuple):
    text: str


Event = Turn | Failure | Results


class Reporter:
    """The measuring process's end."""

    def __init__(self, pipe: Connection, begun: set[tuple[str, str]], barred: set[tuple[str, str]]) -> None:
        self._pipe, self._begun, self._barred = pipe, begun, barred
        self._turn: Turn | None = None

    def begins(self, op: str, case: str) -> bool:
        """False if an earlier process has measured the case, or died of it."""
        if (op, case) in self._begun:
            return False
        self._turn = Turn(op, case)
        self._pipe.send(self._turn)
        return True

    def lets_run(self, contender: str | None) -> bool:
        """False if an earlier process died of this contender, in any case of this op."""
        assert self._turn
        if (self._turn.op, contender) in self._barred:
            return False
        self._pipe.send(self._turn._replace(contender=contender))
        return True

    def failed(self, text: str) -> None:
        self._pipe.send(Failure(f"{self._turn.op} {self._turn.case}: {text}" if self._turn else text))

    def measured(self, part: Results) -> None:
        self._pipe.send(part)

    def ends(self) -> None:
        self._pipe.send(None)


def _serve(work: Callable[[Reporter], None], reporter: Reporter) -> None:
    work(reporter)
    reporter.ends()


def _received(pipe: Connection) -> Iterator[Event | None]:
    try:
        while True:
            yield pipe.recv()
    except EOFError:
        return


def events(work: Callable[[Reporter], None]) -> Iterator[Event]:
    """What `work` reports, and a failure for each death."""
    begun: set[tuple[str, str]] = set()
    barred: set[tuple[str, str]] = set()
    while True:
        context, turn = multiprocessing.get_context("spawn"), None
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_serve, args=(work, Reporter(sender, begun, barred)))
        process.start()
        sender.close()
        try:
            for event in _received(receiver):
                if event is None:
                    return
                if isinstance(event, Turn):
                    turn = event
                    begun.add(turn[:2])
                yield event
        finally:
            receiver.close()
            process.join(timeout=5)
            process.kill()
        if turn is None:
            yield Failure("the run ended before a case began")
            return
        if turn.contender:
            barred.add((turn.op, turn.contender))
            begun.remove(turn[:2])
            yield Failure(f"{turn.op} {turn.case}: {turn.contender} ended the process, and is left out of this table")
        else:
            yield Failure(f"{turn.op} {turn.case}: the process ended")
