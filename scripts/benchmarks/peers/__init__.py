"""The other libraries, where they are present. Their planning is done before the timing, if it can be."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..decode import SharedPrefix, Sweep, Workload
from ..formats import ExactFp8, Fp8
from ..sampling import Sample, TrainedSample
from . import deep_gemm, fa2, fa3, flashinfer, flashmla, plain_torch, vllm, vllm_sampler, vllm_v4
from .base import Calls, NotServed

__all__ = ["NotServed", "Peers"]

_LIBRARIES = {
    "_flashmla_C.abi3.so": flashmla.CALLS,
    "_flashmla_extension_C.abi3.so": flashmla.FP8_CALLS,
    "vllm_flash_attn/_vllm_fa3_C.abi3.so": fa3.CALLS,
    "_C_stable_libtorch.abi3.so": vllm.CALLS,
}
"""In the `vllm` package. They are loaded without importing it, so that none of its dependencies is needed."""
_SAME_CALLS: dict[type, type] = {SharedPrefix: Workload, Sweep: Workload, ExactFp8: Fp8, TrainedSample: Sample}


def _version(file: Path) -> str:
    found = file.is_file() and re.search(r"""(?m)^__version__ = .*["'](.+)["']$""", file.read_text(encoding="utf-8"))
    return found[1] if found else "unknown"


class Peers:
    def __init__(self, folder: Path | None) -> None:
        """`folder` is vLLM's package, or its unzipped wheel."""
        self._calls: list[Calls] = []
        self.versions: dict[str, str] = {}
        self.failures: list[str] = []
        if folder:
            self._load_vllm(folder / "vllm" if (folder / "vllm").is_dir() else folder)
        if importlib.util.find_spec("flashinfer"):
            self._calls.append(flashinfer.CALLS)
            self.versions["flashinfer"] = importlib.metadata.version("flashinfer-python")
        if importlib.util.find_spec("vllm"):
            self._calls += vllm_sampler.CALLS, vllm_v4.CALLS
            self.versions.setdefault("vllm", importlib.metadata.version("vllm"))
        self._calls += plain_torch.CALLS, fa2.CALLS

    def _load_vllm(self, package: Path) -> None:
        self.versions["vllm"] = _version(package / "_version.py")
        for name, calls in _LIBRARIES.items():
            try:
                torch.ops.load_library(package / name)
            except OSError as error:
                self.failures.append(f"{name} is left out: {error.__cause__ or error}")
            else:
                self._calls.append(calls)
        if vllm.CALLS in self._calls and (file := package / "third_party" / "deep_gemm" / "__init__.py").is_file():
            self._calls += vllm.indexer_calls(file), deep_gemm.calls(file)
            self.versions["deep_gemm"] = _version(file)

    def of(self, workload: type) -> dict[str, Callable[..., Any]]:
        """By name."""
        kind = _SAME_CALLS.get(workload, workload)
        return {name: call for calls in self._calls for name, call in calls.get(kind, {}).items()}
