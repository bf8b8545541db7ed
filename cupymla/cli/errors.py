"""How a command ends when it cannot finish: with one line, and no traceback."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import NoReturn

from ..runtime.switches import options

PROGRAM = "python -m cupymla"
_INTERRUPTED, _READER_LEFT = 130, 141
"""What a shell reports for SIGINT and SIGPIPE."""


def _fail(status: int, message: str) -> NoReturn:
    print(f"{PROGRAM}: error: {' '.join(message.split())}", file=sys.stderr)
    sys.exit(status)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _fail(2, f"{message} (see {self.prog} --help)")


def _flush() -> None:
    """If it fails, Python's own flush at exit must not fail again."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


@contextlib.contextmanager
def in_one_line() -> Iterator[None]:
    try:
        try:
            yield
        finally:
            _flush()
    except BrokenPipeError:
        sys.exit(_READER_LEFT)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except Exception as error:
        if options.debug:
            raise
        if isinstance(error, ValueError | OSError):
            _fail(2, str(error))
        _fail(1, f"{type(error).__name__}: {error} (CUPYMLA_DEBUG=1 shows the traceback)")
