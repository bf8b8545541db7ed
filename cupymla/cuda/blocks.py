"""Launches blocks.cu."""

from __future__ import annotations

from ..arrays import Array, Side
from . import loader
from .loader import Module, Target

THREADS = 256
_ARGUMENTS = loader.Arguments("4q")


def module(target: Target) -> Module:
    return loader.module("blocks.cu", target, THREADS=THREADS)


DEFAULT = module(Target())


def edit_table(side: Side, table: Array, indices: Array, pages: Array) -> None:
    kernel = module(loader.target_of(side.device)).kernel("edit_table", side.device)
    if count := indices.shape[0]:
        kernel.launch(side.stream, -(-count // THREADS), _ARGUMENTS.pack(table.ptr, indices.ptr, pages.ptr, count))
