"""The file of a saved sequence. docs/reuse.md defines the format; every later release must read every version."""

from __future__ import annotations

import json
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

VERSION = 1
_FORMAT, _PARTS = "cupymla.SequenceState", ("latent", "rope", "scales")


class Contents(NamedTuple):
    length: int
    earliest: int
    """The least length to which the sequence can be shortened."""
    kinds: list[dict[str, Any]]
    rows: list[list[np.ndarray]]
    """For each cache, the bytes [rows, width] of each part."""


def _checksum(description: str, rows: list[list[np.ndarray]]) -> str:
    value = zlib.crc32(description.encode())
    for part in (part for parts in rows for part in parts):
        value = zlib.crc32(part.reshape(-1).data, zlib.crc32(str(part.shape).encode(), value))
    return f"{value:08x}"


def write(contents: Contents, path: str | os.PathLike[str]) -> None:
    import safetensors.numpy

    description = json.dumps({"length": contents.length, "earliest": contents.earliest, "caches": contents.kinds})
    metadata = {"format": _FORMAT, "version": str(VERSION), "sequence": description}
    metadata["crc32"] = _checksum(description, contents.rows)
    tensors = {
        f"{index}.{name}": part
        for index, parts in enumerate(contents.rows)
        for name, part in zip(_PARTS, parts, strict=True)
    }
    target = Path(path).resolve()
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
        whole = Path(folder) / "whole"
        try:
            safetensors.numpy.save_file(tensors, whole, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"{target} could not be written: {error}") from None
        with whole.open("r+b") as stream:
            os.fsync(stream.fileno())
        whole.replace(target)


def read(path: str | os.PathLike[str]) -> Contents:
    import safetensors

    with Path(path).open("rb"):  # for the usual errors of a file that is missing or unreadable
        pass
    try:
        with safetensors.safe_open(path, "np") as opened:
            metadata, names = opened.metadata() or {}, opened.keys()
            if metadata.get("format") != _FORMAT:
                raise ValueError(f"{path} is damaged, or is a safetensors file that holds no saved sequence")
            if (version := metadata.get("version")) != str(VERSION):
                raise ValueError(f"{path} has format version {version}, and this cupymla reads only version {VERSION}")
            if any(opened.get_slice(name).get_dtype() != "U8" for name in names):
                raise ValueError(f"{path} is damaged: its tensors are not all bytes")
            rows = [[opened.get_tensor(f"{index}.{name}") for name in _PARTS] for index in range(len(names) // 3)]
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a safetensors file: {error}") from None
    if metadata.get("crc32") != _checksum(description := metadata.get("sequence", ""), rows):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum")
    sequence = json.loads(description)
    return Contents(sequence["length"], sequence["earliest"], sequence["caches"], rows)
