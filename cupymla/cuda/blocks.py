"""Launches blocks.cu."""

from __future__ import annotations

from ..arrays import Array, Side
from . import loader
from .loader import Module, Target

THREADS = 256
_ARGUMENTS = loader.Arguments("5q")


def module(target: Target) -> Module:
    return loader.module("blocks.cu", target, THREADS=THREADS)


DEFAULT = module(Target())


def copy_runs(
    side: Side, source: Array, target: Array, source_starts: Array, target_starts: Array, counts: Array
) -> None:
    kernel = module(loader.target_of(side.device)).kernel("copy_runs", side.device)
    if runs := counts.shape[-1]:
        arguments = _ARGUMENTS.pack(source.ptr, target.ptr, source_starts.ptr, target_starts.ptr, counts.ptr)
        kernel.launch(side.stream, runs, arguments)
