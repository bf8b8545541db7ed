"""Launches rope.cu."""

from __future__ import annotations

from ..runtime import ExecContext, Integers
from ..specs.projections import Rotary, Tokens
from . import inputs
from .inputs import INTEGERS
from .jit import loader
from .jit.loader import Module, Target

THREADS = 128
_ARGUMENTS = loader.Arguments(f"{INTEGERS * 3}4q4q2fi")


def module(target: Target, dtype: str = "bfloat16") -> Module:
    return loader.module("gemm/rope.cu", target, T=dtype, THREADS=THREADS)


DEFAULT = module(Target())


def fill(
    ctx: ExecContext, rotary: Rotary, positions: Integers, seq_lens: Integers, cu_q_lens: Integers, tokens: Tokens
) -> None:
    count, (kinds, pairs) = positions.shape[0], rotary.frequencies.shape
    if count * pairs:
        kernel = module(loader.target_of(ctx.device), tokens.cos.dtype).kernel("rope_angles", ctx.device)
        arguments = _ARGUMENTS.pack(
            *(field for fields in inputs.integers(ctx, positions, seq_lens, cu_q_lens) for field in fields),
            *map(inputs.address, (rotary.frequencies, tokens.cos, tokens.sin, tokens.factors)),
            count, pairs, seq_lens.shape[0], rotary.original, rotary.amplitude, rotary.growth, kinds > 1,
        )  # fmt: skip
        kernel.launch(ctx.stream, -(-count * pairs // THREADS), arguments)
