"""From a .cu file and its parameters to a cubin, through NVRTC. No GPU is needed.

NVRTC is called directly because CuPy would add its own `-arch`, which cannot name sm_90a, and `-ftz`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ...runtime import toolkit
from ...runtime.diagnosis import LEAST_NVRTC, dotted
from ...runtime.toolkit import check, nvrtc

_PACKAGE = Path(__file__).resolve().parents[2]
SOURCES = _PACKAGE / "kernels_cu" if (_PACKAGE / "kernels_cu").is_dir() else _PACKAGE.parent / "kernels_cu"
"""Inside the package once it is installed, and beside it in a checkout."""

OPTIONS = ("--std=c++17", "-default-device", "--ptxas-options=-v")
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
def _with_headers(root: Path, file: str) -> str:
    return "\n".join(_inline(root, file, set()))


def source(file: str, parameters: Mapping[str, object]) -> str:
    """All that the compiler reads, in one string, so that a hash of it notices a changed header."""
    return "".join(f"#define {name} {value}\n" for name, value in parameters.items()) + _with_headers(SOURCES, file)


def version() -> tuple[int, int]:
    """NVRTC's. Raises if there is none that can compile the kernels."""
    found = toolkit.nvrtc_version()
    if isinstance(found, Exception) or found < LEAST_NVRTC:
        raise RuntimeError(str(toolkit.machine().of_nvrtc()))
    return found


def compile_source(text: str, name: str, arch: str) -> Compiled:
    # NVRTC's own cache, new in 12.9, would only hold second copies, and gives no report on a hit.
    uncached = ["--no-cache"] if version() >= (12, 9) else []
    program = check(nvrtc.nvrtcCreateProgram(text.encode(), name.encode(), 0, [], []))
    try:
        options = [each.encode() for each in (f"--gpu-architecture={arch}", *OPTIONS, *uncached)]
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        buffer = bytearray(check(nvrtc.nvrtcGetProgramLogSize(program)))
        check(nvrtc.nvrtcGetProgramLog(program, buffer))
        log = buffer.decode(errors="replace").strip("\0")
        if failed:
            raise RuntimeError(f"NVRTC {dotted(version())} cannot compile {name} for {arch}:\n{log}")
        buffer = bytearray(check(nvrtc.nvrtcGetCUBINSize(program)))
        check(nvrtc.nvrtcGetCUBIN(program, buffer))
        return Compiled(bytes(buffer), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
