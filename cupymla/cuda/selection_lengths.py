"""Launches selection_lengths.cu, which precedes a sparse decode."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..runtime import Array, ExecContext
from ..specs.metadata import Selection
from . import views
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import Value, struct_named

_ARGS, _SLOT_LIST = struct_named("LengthsArgs"), struct_named("SlotList")


def module(target: Target) -> Module:
    return loader.module("sparse/selection_lengths.cu", target, THREADS=64)


DEFAULT = module(Target())


def _slot_list(selection: Selection) -> Value:
    pool, slots, lens = selection
    assert isinstance(slots, Array) and isinstance(lens, Array | None)
    return _SLOT_LIST(
        slots=views.table(slots),
        lens=views.integers(lens),
        capacity=pool.num_pages * pool.page_size,
        tokens_each=slots.shape[0] // lens.shape[0] if lens else 0,
    )


def find(ctx: ExecContext, selections: Sequence[Selection], max_logits: Array | None) -> Array:
    """The `seq_lens` of the decode kernels, from selections that are on the device. It also resets `max_logits`."""
    tokens = selections[0].slots.shape[0]
    lengths = ctx.empty((tokens, 2), "int32")
    args = _ARGS(
        lists=[*map(_slot_list, selections), None][:2],
        lengths=lengths,
        max_logits=max_logits,
        heads=max_logits.shape[1] if max_logits else 0,
    )
    module(loader.target_of(ctx.device)).kernel("selection_lengths", ctx.device).launch(ctx, tokens, args=args)
    return replace(lengths, shape=(tokens,), strides=lengths.strides[:1])
