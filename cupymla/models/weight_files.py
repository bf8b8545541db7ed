"""One file of tensors, in safetensors' format or torch's. Only the tensors that are asked for are read."""

from __future__ import annotations

import importlib.util
import json
import math
import pickle
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

_DTYPES: dict[str, Any] = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "U8": np.uint8,
}
_TORCH_DTYPES = {f"torch.{np.dtype(each).name}": each for each in _DTYPES.values()}


def _dtype(name: str, stored: str, known: Mapping[str, Any]) -> Any:
    if stored not in known:
        raise ValueError(f"{name}: expected one of {', '.join(known)}, got {stored}, an unknown quantisation")
    return known[stored]


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        import safetensors

        try:  # It checks the whole layout, but cannot give fp8 to NumPy, so the bytes are read here.
            with safetensors.safe_open(path, "np") as opened:
                self.names: list[str] = opened.keys()
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from None
        with path.open("rb") as stream:
            size = int.from_bytes(stream.read(8), "little")
            self._path, self._start, self._header = path, 8 + size, json.loads(stream.read(size))

    def tensor(self, name: str) -> np.ndarray:
        stored, shape, (offset, _) = (self._header[name][key] for key in ("dtype", "shape", "data_offsets"))
        dtype = _dtype(name, stored, _DTYPES)
        return np.fromfile(self._path, dtype, math.prod(shape), offset=self._start + offset).reshape(shape)


class TorchFile:
    """A pickle, of which only weights are loaded: none of its code runs."""

    def __init__(self, path: Path) -> None:
        if importlib.util.find_spec("torch") is None:
            raise ValueError(f"{path} can only be read with torch: install that, or convert the file to safetensors")
        import torch

        try:
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, struct.error) as error:
            raise ValueError(f"{path} is truncated, or holds more than weights, which is unsafe to load") from error
        if not isinstance(content, Mapping):
            raise ValueError(f"{path}: expected tensors by name, got a {type(content).__name__}")
        self._tensors = {str(name): each for name, each in content.items() if isinstance(each, torch.Tensor)}
        self.names = list(self._tensors)

    def tensor(self, name: str) -> np.ndarray:
        import torch

        stored = self._tensors[name].detach()
        dtype = _dtype(name, str(stored.dtype), _TORCH_DTYPES)
        copied: np.ndarray = stored.contiguous().view(-1).view(torch.uint8).numpy().view(dtype).copy()
        return copied.reshape(stored.shape)
