"""The files of a Hugging Face checkpoint, from a folder or the hub. Only what is asked for is fetched and read."""

from __future__ import annotations

import json
import math
import os
import re
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


class MissingFile(FileNotFoundError, ValueError):
    """Bad input like any other, and what a caller who names a file expects."""


class Checkpoint:
    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"path_or_hub_id: expected a folder or a hub id, got {type(source).__name__}")
        self.name, self._revision, folder = os.fspath(source), revision, Path(source).expanduser()
        self._folder = folder if folder.is_dir() else None
        is_hub_id = isinstance(source, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source)
        if not self._folder and (folder.exists() or not is_hub_id):
            raise MissingFile(f"path_or_hub_id: expected a folder or a hub id, got {self.name!r}")
        self._headers: dict[str, tuple[Path, int, dict[str, Any]]] = {}
        self._files: dict[str, str] | None = None

    def _find(self, file: str) -> Path:
        if self._folder:
            if not (path := self._folder / file).is_file():
                raise MissingFile(f"{self.name} has no {file}")
        else:
            import huggingface_hub  # slow to import

            try:
                path = Path(huggingface_hub.hf_hub_download(self.name, file, revision=self._revision))
            except (huggingface_hub.errors.EntryNotFoundError, huggingface_hub.errors.HfHubHTTPError) as error:
                reason = str(error).strip().splitlines()[0]
                raise MissingFile(f"{self.name} is no folder, and the hub gives no {file} for it: {reason}") from error
        with path.open("rb") as stream:
            if stream.read(64).startswith(b"version https://git-lfs"):
                raise ValueError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
        return path

    def json(self, file: str) -> dict[str, Any]:
        path = self._find(file)
        try:
            content = json.loads(path.read_bytes())  # which finds the encoding, and skips a byte-order mark
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path}: expected a JSON object, got {type(content).__name__}")
        return content

    def _header(self, file: str) -> tuple[Path, int, dict[str, Any]]:
        """A safetensors file, where its data starts, and its tensors."""
        import safetensors

        if file not in self._headers:
            path = self._find(file)
            try:  # It checks the whole layout, but cannot give fp8 to NumPy, so the bytes are read here.
                with safetensors.safe_open(path, "np"):
                    pass
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from None
            with path.open("rb") as stream:
                size = int.from_bytes(stream.read(8), "little")
                self._headers[file] = path, 8 + size, json.loads(stream.read(size))
        return self._headers[file]

    @property
    def files(self) -> dict[str, str]:
        """The file that holds each tensor."""
        if self._files is None:
            try:
                self._files = {name: _SINGLE for name in self._header(_SINGLE)[2] if name != "__metadata__"}
            except MissingFile:
                self._files = self._shards()
        return self._files

    def _shards(self) -> dict[str, str]:
        try:
            shards = self.json(_INDEX).get("weight_map")
        except MissingFile as error:
            raise MissingFile(f"{error}, nor a {_SINGLE}; only safetensors are read") from error
        if not isinstance(shards, dict):
            raise ValueError(f"{_INDEX} of {self.name} has no weight_map")
        for file in shards.values():
            if not isinstance(file, str) or os.path.isabs(file) or ".." in file.replace("\\", "/").split("/"):
                raise ValueError(f"{_INDEX} of {self.name}: expected shards inside the checkpoint, got {file!r}")
        return shards

    def tensor(self, name: str) -> np.ndarray:
        if name not in self.files:
            raise ValueError(f"{self.name} has no tensor {name}")
        path, start, header = self._header(self.files[name])
        if name not in header:
            raise ValueError(f"{path} has no tensor {name}, though the index says so")
        dtype, shape, (offset, _) = (header[name][key] for key in ("dtype", "shape", "data_offsets"))
        if dtype not in _DTYPES:
            raise ValueError(f"{name}: expected one of {', '.join(_DTYPES)}, got {dtype}, an unknown quantisation")
        return np.fromfile(path, _DTYPES[dtype], math.prod(shape), offset=start + offset).reshape(shape)
