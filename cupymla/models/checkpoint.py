"""The files of a Hugging Face checkpoint, from a folder or the hub. Only what is asked for is fetched and read."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from .weight_files import SafetensorsFile, TorchFile

_WEIGHTS = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"
"""In the order in which transformers prefers them."""


class MissingFile(FileNotFoundError, ValueError):
    """Bad input like any other, and what a caller who names a file expects."""


class _Absent(MissingFile):
    """Just this file, so that another is worth trying. A model that is gated or does not exist gives none."""


class Checkpoint:
    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"path_or_hub_id: expected a folder or a hub id, got {type(source).__name__}")
        self.name, self._revision, folder = os.fspath(source), revision, Path(source).expanduser()
        self._folder = folder if folder.is_dir() else None
        is_hub_id = isinstance(source, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source)
        if not self._folder and (folder.exists() or not is_hub_id):
            raise MissingFile(f"path_or_hub_id: expected a folder or a hub id, got {self.name!r}")
        self._opened: dict[str, SafetensorsFile | TorchFile] = {}

    def _download(self, file: str) -> Path:
        import huggingface_hub  # slow to import

        errors = huggingface_hub.errors
        try:
            path = Path(huggingface_hub.hf_hub_download(self.name, file, revision=self._revision))
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            kind = _Absent if isinstance(error, errors.EntryNotFoundError) else MissingFile
            reason = " ".join(str(error).split())
            raise kind(f"{self.name} is no folder, and the hub gives no {file} for it: {reason}") from error
        if path.parent.parent.name == "snapshots":  # then the commit, to which all later files are held
            self._revision = path.parent.name
        return path

    def _find(self, file: str) -> Path:
        path = self._folder / file if self._folder else self._download(file)
        if not path.is_file():
            raise _Absent(f"{self.name} has no {file}")
        with path.open("rb") as stream:
            if stream.read(64).startswith(b"version https://git-lfs"):
                raise ValueError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
        return path

    def _json(self, file: str) -> dict[str, Any]:
        path = self._find(file)
        try:
            content = json.loads(path.read_bytes())  # which finds the encoding, and skips a byte-order mark
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path}: expected a JSON object, got {type(content).__name__}")
        return content

    def config(self) -> dict[str, Any]:
        try:
            return self._json("config.json")
        except _Absent:
            with contextlib.suppress(_Absent):
                self._find("params.json")
                raise MissingFile(
                    f"{self.name} has no config.json but a params.json: it is in Mistral's own format, which is not "
                    "read. Use the model's release in Hugging Face's format, or convert it with transformers"
                ) from None
            raise

    def _open(self, file: str) -> SafetensorsFile | TorchFile:
        if file not in self._opened:
            self._opened[file] = (TorchFile if file.endswith(".bin") else SafetensorsFile)(self._find(file))
        return self._opened[file]

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """The file that holds each tensor."""
        reasons = []
        for file in _WEIGHTS:
            try:
                return self._shards(file) if file.endswith(".json") else dict.fromkeys(self._open(file).names, file)
            except _Absent as error:
                reasons.append(error)
        raise MissingFile(f"{reasons[1]}, nor a {_WEIGHTS[0]}, {_WEIGHTS[2]} or {_WEIGHTS[3]}") from reasons[1]

    def _shards(self, index: str) -> dict[str, str]:
        shards = self._json(index).get("weight_map")
        if not isinstance(shards, dict):
            raise ValueError(f"{index} of {self.name} has no weight_map")
        for file in shards.values():
            if not isinstance(file, str) or os.path.isabs(file) or ".." in file.replace("\\", "/").split("/"):
                raise ValueError(f"{index} of {self.name}: expected shards inside the checkpoint, got {file!r}")
        return shards

    def names_under(self, prefix: str) -> list[str]:
        """Without the prefix. Like transformers, it counts what their shards hold and the index leaves out."""
        for file in sorted({file for name, file in self.files.items() if name.startswith(prefix)}):
            for name in self._open(file).names:
                self.files.setdefault(name, file)
        return [name.removeprefix(prefix) for name in self.files if name.startswith(prefix)]

    def tensor(self, name: str) -> np.ndarray:
        opened = self._open(self.files[name])
        if name not in opened.names:
            raise ValueError(f"{self.files[name]} of {self.name} has no tensor {name}, though the index says so")
        return opened.tensor(name)
