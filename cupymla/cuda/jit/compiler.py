"""From a .cu file to a cubin, through cuda.core and NVRTC. No GPU is needed.

CuPy's own compiler would add its own `-arch`, which cannot name sm_90a, and `-ftz`.
"""

from __future__ import annotations

import functools
import importlib
import io
import re
import threading
from pathlib import Path
from typing import Any, NamedTuple

from ...runtime import toolkit
from ...runtime.diagnosis import LEAST_NVRTC, dotted, first_line

_PACKAGE = Path(__file__).resolve().parents[2]
SOURCES = _PACKAGE / "kernels_cu" if (_PACKAGE / "kernels_cu").is_dir() else _PACKAGE.parent / "kernels_cu"
"""Inside the package once it is installed, and beside it in a checkout."""

OPTIONS = {"std": "c++17", "device_as_default_execution_space": True, "ptxas_options": "-v"}
_importing = threading.Lock()
_INCLUDE = re.compile(r'#include "(.+)"')


class Compiled(NamedTuple):
    cubin: bytes
    log: str
    """With ptxas's report of registers and spills."""


def _inline(root: Path, file: str, seen: set[str]) -> list[str]:
    if file in seen:
        return []
    seen.add(file)
    lines, conditions = [f'#line 1 "{file}"'], 0
    for number, line in enumerate((root / file).read_text(encoding="utf-8").splitlines(), 1):
        conditions += line.startswith("#if") - line.startswith("#endif")
        if match := _INCLUDE.match(line):  # what one branch of an #if includes, another has not seen
            lines += [*_inline(root, match[1], set(seen) if conditions else seen), f'#line {number + 1} "{file}"']
        else:
            lines.append("" if line == "#pragma once" else line)
    return lines


@functools.cache
def with_headers(root: Path, file: str) -> str:
    """All that the compiler reads, in one string, so that a hash of it notices a changed header."""
    return "\n".join(_inline(root, file, set()))


def version() -> tuple[int, int]:
    """NVRTC's. Raises if there is none that can compile the kernels."""
    found = toolkit.nvrtc_version()
    if isinstance(found, Exception) or found < LEAST_NVRTC:
        raise RuntimeError(str(toolkit.machine().of_nvrtc()))
    return found


def cuda_core() -> Any:
    """Importing it takes 0.2 s, which a process whose kernels are all on disk is spared."""
    try:
        with _importing:  # it replaces its own __spec__, so Python would hand a second thread the half-made module
            return importlib.import_module("cuda.core")
    except ImportError as error:
        raise RuntimeError(f"cuda.core cannot be imported ({first_line(error)}); {toolkit.machine().install}") from None


def compile_source(text: str, name: str, arch: str) -> Compiled:
    # NVRTC's own cache, new in 12.9, would only hold second copies, and gives no report on a hit.
    uncached = version() >= (12, 9) or None
    core, log = cuda_core(), io.StringIO()
    options = core.ProgramOptions(name=name, arch=arch, no_cache=uncached, **OPTIONS)
    try:
        cubin = core.Program(text, "c++", options).compile("cubin", logs=log).code
    except Exception as error:  # of a class that cuda.core does not export
        raise RuntimeError(f"NVRTC {dotted(version())} cannot compile {name} for {arch}:\n{error}") from None
    return Compiled(bytes(cubin), log.getvalue())
