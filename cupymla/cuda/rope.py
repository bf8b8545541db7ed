"""Launches rope.cu."""

from __future__ import annotations

from ..runtime import ExecContext, Integers
from ..specs.projections import Rotary, Tokens
from . import inputs, views
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import struct_named

THREADS = 128
_ARGS = struct_named("RopeArgs")


def module(target: Target, dtype: str = "bfloat16") -> Module:
    return loader.module("gemm/rope.cu", target, T=dtype, THREADS=THREADS)


DEFAULT = module(Target())


def fill(
    ctx: ExecContext, rotary: Rotary, positions: Integers, seq_lens: Integers, cu_q_lens: Integers, tokens: Tokens
) -> None:
    count, (kinds, pairs) = positions.shape[0], rotary.frequencies.shape
    if count * pairs:
        kernel = module(loader.target_of(ctx.device), tokens.cos.dtype).kernel("rope_angles", ctx.device)
        places, lengths, totals = map(views.integers, inputs.integers(ctx, positions, seq_lens, cu_q_lens))
        args = _ARGS(
            positions=places,
            seq_lens=lengths,
            cu_q_lens=totals,
            frequencies=rotary.frequencies,
            cos=tokens.cos,
            sin=tokens.sin,
            factors=tokens.factors,
            tokens=count,
            pairs=pairs,
            batch=seq_lens.shape[0],
            original=rotary.original,
            amplitude=rotary.amplitude,
            growth=rotary.growth,
            has_long=kinds > 1,
        )
        kernel.launch(ctx, -(-count * pairs // THREADS), args=args)
