"""Chooses an attention kernel, and launches it after attention_plan."""

from __future__ import annotations

from typing import NamedTuple

from ..runtime import Array, ExecContext, Integers, toolkit
from ..specs.options import AttentionOptions
from . import inputs, tensor_maps, views
from .jit import loader
from .jit.loader import HOPPER_SHARED_BYTES, PORTABLE_SHARED_BYTES, Module, Target
from .jit.structs import struct_named

_ARGS, _MAPS = struct_named("AttentionArgs"), struct_named("Maps")
_CLUSTER, _STAGES = 2, 2
_QUEUE_BYTES, _SEQUENCE_BYTES = 36, 20  # of the structs in attention_plan.cuh
LEAST_SCALE = 1e-30
"""Above it the tuned kernel may scale the scores after it has found their maximum."""


class Widths(NamedTuple):
    nope: int = 192
    rope: int = 0
    """Of a part of the keys that all heads share, and that lies apart."""
    value: int = 128

    def check(self, keys: str, values: str) -> None:
        if self.nope % 16 or self.rope % 16 or not 0 < self.nope <= 256 - self.rope:
            got = f"{self.nope} + {self.rope}" if self.rope else self.nope
            raise ValueError(f"{keys}: expected a width that is a multiple of 16, up to 256, on a GPU, got {got}")
        if self.value % 16 or not 0 < self.value <= 256:
            raise ValueError(
                f"{values}: expected a width that is a multiple of 16, up to 256, on a GPU, got {self.value}"
            )


def _hopper(widths: Widths) -> dict[str, int]:
    key_atoms = -(-widths.nope // 64) + -(-widths.rope // 64)
    value_atoms = 4 if widths.value > 128 else -(-widths.value // 64)
    keys = 128 if key_atoms <= 3 and value_atoms <= 2 else 64
    shared_bytes = 128 * (128 * key_atoms + _STAGES * keys * (key_atoms + value_atoms)) + 17 * 1024
    shape = {"THREADS": 384, "CLUSTER": _CLUSTER, "ITEM_ROWS": 128 * _CLUSTER, "KEYS": keys, "STAGES": _STAGES}
    return {**shape, "SHARED_BYTES": shared_bytes}


def module(
    target: Target, widths: Widths, dtype: str = "bfloat16", alignment: int = 16, positive_scale: bool = True
) -> Module:
    """The best kernel for these widths, and an output of that alignment."""
    common = {"NOPE": widths.nope, "ROPE": widths.rope, "VALUE": widths.value, "T": dtype, "OUT_ALIGN": alignment}
    if dtype == "float32":
        return loader.module(
            "attention/attention_float32.cu", target, **common, THREADS=512, ITEM_ROWS=16, SHARED_BYTES=64 * sum(widths)
        )
    if target.hopper and alignment == 16 and (tuned := _hopper(widths))["SHARED_BYTES"] <= HOPPER_SHARED_BYTES:
        return loader.module(
            "attention/attention_sm90.cu", target, **common, **tuned, POSITIVE_SCALE=int(positive_scale)
        )
    row_bytes = -(-sum(widths) // 64) * 128
    keys = 64 if 2 * 64 * row_bytes < PORTABLE_SHARED_BYTES - 1024 else 32
    return loader.module(
        "attention/attention.cu",
        target,
        **common,
        THREADS=256,
        ITEM_ROWS=128,
        KEYS=keys,
        SHARED_BYTES=2 * keys * row_bytes,
    )


DEFAULT = module(Target(), Widths()), module(Target(80), Widths()), module(Target(), Widths(), "float32")


def attention(
    ctx: ExecContext,
    q: tuple[Array, Array | None],
    k: tuple[Array, Array | None],
    v: Array,
    cu_q_lens: Integers,
    cu_kv_lens: Integers,
    options: AttentionOptions,
    out: Array,
    lse: Array,
) -> None:
    """Queries and keys may have a second part: [T, H, rope], and [S, 1, rope] for all heads."""
    (tokens, heads), key_tokens, batch = lse.shape, v.shape[0], cu_q_lens.shape[0] - 1
    widths = Widths(q[0].shape[2], q[1].shape[2] if q[1] else 0, v.shape[2])
    widths.check("q", "v")
    inputs.count_rows(key_tokens, 1, "k")
    if not inputs.count_rows(tokens, heads, "q"):
        return
    kernels = module(loader.target_of(ctx.device), widths, out.dtype, out.alignment, options.scale > LEAST_SCALE)
    plan, attend = (kernels.kernel(name, ctx.device) for name in ("attention_plan", kernels.name))
    parts = {
        name: inputs.rows(ctx, each, forward=True) if each and each.shape[2] else None
        for name, each in zip(("q", "q_rope", "k", "k_rope", "v"), (*q, *k, v), strict=True)
    }
    cluster, by_tma = kernels.parameters.get("CLUSTER", 1), {}
    if cluster > 1:
        box_rows = {name: 64 if name[0] == "q" else kernels.parameters["KEYS"] // cluster for name in parts}
        by_tma["maps"] = _MAPS(**{name: tensor_maps.token_map(parts[name], box_rows[name], out) for name in parts})
    workers = toolkit.multiprocessors(ctx.device) * (1 if by_tma else attend.blocks_per_multiprocessor()) // cluster
    q_totals, kv_totals = map(views.integers, inputs.integers(ctx, cu_q_lens, cu_kv_lens))
    args = _ARGS(
        **{name: views.tensor(each or out) for name, each in parts.items()},
        out=views.tensor(out),
        lse=lse,
        queue=ctx.workspace(_QUEUE_BYTES + _SEQUENCE_BYTES * batch),
        cu_q_lens=q_totals,
        cu_kv_lens=kv_totals,
        batch=batch,
        tokens=tokens,
        key_tokens=key_tokens,
        heads=heads,
        causal=options.causal,
        workers=workers,
        scale=options.scale,
    )
    plan.launch(ctx, 1, args=args)
    attend.launch(ctx, workers * cluster, 1, args=args, **by_tma)  # the kernel's source fixes its cluster
