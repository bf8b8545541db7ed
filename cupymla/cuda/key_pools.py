"""Launches key_pools.cu."""

from __future__ import annotations

from ..runtime import Array, ExecContext, Integers
from ..specs.pool import Pool
from . import inputs, views
from .jit import loader
from .jit.kernel import Kernel
from .jit.loader import Module, Target
from .jit.structs import struct_named

THREADS = 128
_CLOSE_ARGS, _LIST_ARGS = map(struct_named, ("ClosePoolsArgs", "ListPoolsArgs"))


def module(target: Target, dtype: str = "bfloat16") -> Module:
    return loader.module("sparse/key_pools.cu", target, T=dtype, THREADS=THREADS)


DEFAULT = module(Target())


def _kernel(ctx: ExecContext, keys: Pool, name: str) -> Kernel:
    return module(loader.target_of(ctx.device), keys.latent.dtype).kernel(name, ctx.device)


def close(ctx: ExecContext, keys: Pool, bias: Array, slots: Integers) -> None:
    if count := slots.shape[0]:
        args = _CLOSE_ARGS(
            keys=views.tensor(keys.latent),
            logits=views.tensor(keys.rope),
            bias=views.matrix(inputs.rows(ctx, bias)),
            slots=views.integers(*inputs.integers(ctx, slots)),
            capacity=keys.num_pages * keys.page_size,
            page_size=keys.page_size,
            size=bias.shape[0],
            width=keys.latent_dim,
        )
        _kernel(ctx, keys, "close_pools").launch(ctx, count, args=args)


def list_tokens(ctx: ExecContext, keys: Pool, chosen: Array, slots: Integers, size: int, out: Array) -> None:
    if count := slots.shape[0]:
        args = _LIST_ARGS(
            chosen=chosen,
            slots=views.integers(*inputs.integers(ctx, slots)),
            out=out,
            capacity=keys.num_pages * keys.page_size,
            size=size,
            count=chosen.shape[1],
            tail=out.shape[1] - chosen.shape[1] * size,
        )
        _kernel(ctx, keys, "list_pools").launch(ctx, count, args=args)
