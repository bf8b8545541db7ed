"""Compiled kernels on disk.

An entry is a cubin followed by a digest of itself and its name, so a damaged one is noticed and made
again. It appears by an atomic rename, so processes need no lock and never see half of one.

cuda.core has a cache too, but a hit there costs the 0.2 s of importing it, against 0.01 s for a whole first decode
from here. It also returns a damaged entry as it is, and gives no path, which a RawModule needs.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

_DIGEST_BYTES = 32


def directory() -> Path:
    """Where entries go if they can."""
    if chosen := os.environ.get("CUPYMLA_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "cupymla"


@functools.cache
def _private_directory() -> Path:
    path = tempfile.mkdtemp(prefix="cupymla-")
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return Path(path)


def _directories() -> Iterator[Path]:
    yield directory()
    if hasattr(os, "getuid"):  # under a read-only home, one that outlasts the process, if nobody else can write to it
        spare = Path(tempfile.gettempdir()) / f"cupymla-{os.getuid()}"
        with contextlib.suppress(OSError):
            spare.mkdir(mode=0o700, exist_ok=True)
            status = spare.lstat()
            if status.st_uid == os.getuid() and not status.st_mode & 0o077:
                yield spare
    yield _private_directory()


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _is_whole(path: Path) -> bool:
    try:
        entry = path.read_bytes()
    except OSError:
        return False
    return entry[-_DIGEST_BYTES:] == _digest(path.name, entry[:-_DIGEST_BYTES])


def _store(path: Path, make: Callable[[], bytes]) -> bool:
    draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()  # before the slow step, as the next directory may hold the entry already
        content = make()
        draft.write_bytes(content + _digest(path.name, content))
        draft.replace(path)
        return True
    except OSError:
        return False
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def entry(name: str, make: Callable[[], bytes]) -> Path:
    """The path of a whole entry, which `make` provides if there is none."""
    make = functools.cache(make)
    for folder in _directories():
        if _is_whole(folder / name) or _store(folder / name, make):
            return folder / name
    raise RuntimeError(f"a compiled kernel cannot be written to {directory()} or to a temporary directory")
