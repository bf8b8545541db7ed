"""DeepGEMM on fp8 weights, alone and in a layer that is made of vLLM's kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..decode import LATENT, ROPE, SCALE
from ..fp8_weights import Fp8, Fp8Layer, Gemm
from ..prefill import NOPE, VALUE, Call
from ..prolog import EPS, HEADS, Q_RANK
from . import fa3
from .base import Calls, serves
from .vllm import import_deep_gemm

Tokens = tuple[torch.Tensor, torch.Tensor]
"""In fp8, and their scales, whose contiguous axis is the tokens'."""


def _gemm(file: Path, work: Gemm, weights: Fp8) -> Call:
    work.out.zero_()
    return functools.partial(_multiply, file, (work.x.values, work.scales_by_group.T), weights, work.out)


def _multiply(file: Path, tokens: Tokens, weights: Fp8, out: torch.Tensor | None = None) -> torch.Tensor:
    if out is None:
        out = torch.empty(len(tokens[0]), len(weights.values), device="cuda", dtype=torch.bfloat16)
    import_deep_gemm(file).fp8_gemm_nt(tokens, weights[:2], out, disable_ue8m0_cast=True)
    return out


def _room_for(x: torch.Tensor) -> Tokens:
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(
        x.shape[1] // 128, len(x), dtype=torch.float32
    ).T


def _quantised(x: torch.Tensor) -> Tokens:
    torch.ops._C.per_token_group_fp8_quant(x, *(made := _room_for(x)), 128, 1e-10, -448.0, 448.0, False, True, True)
    return made


def _decoder(kernel: str, work: Fp8Layer, pool: torch.Tensor) -> Callable[[torch.Tensor, torch.Tensor], Any]:
    """From both parts of the absorbed queries to the mixed latents."""
    paged = work.paged
    if kernel == "FA3":
        latent, rope = pool[:, :, None].split([LATENT, ROPE], -1)
        paging = {"lengths": paged.seq_lens, "table": paged.table}
        return lambda q_latent, q_rope: fa3.forward(
            q_rope, rope, latent, paged.cu_q_lens, (1, work.length), True, qv=q_latent, **paging
        )[0]
    attend = torch.ops._flashmla_C.dense_decode_fwd
    rest = pool[:, :, None], LATENT, paged.seq_lens, paged.table, SCALE, True
    plan = attend(paged.q[:, None], *rest, None, None, None)[2:]
    return lambda *parts: attend(torch.cat(parts, -1)[:, None], *rest, *plan, None)[0][:, 0]


def _layer(file: Path, kernel: str, work: Fp8Layer, pool: torch.Tensor) -> Call:
    serves(work.new == 1 or kernel == "FA3")
    multiply, decode = functools.partial(_multiply, file), _decoder(kernel, work, pool)
    w_uk, w_uv = (each.contiguous() for each in work.wide_kv_b.split([NOPE, VALUE], 1))
    cos_sin, one = work.cos_sin.bfloat16(), torch.ones(1, device="cuda")

    def call() -> torch.Tensor:
        c, raw, rope = multiply(_quantised(work.x), work.down).split([Q_RANK, LATENT, ROPE], 1)
        (values, scales), latent = _room_for(c), raw.new_empty(raw.shape)
        torch.ops._C.rms_norm_per_block_quant(values, c, work.gammas[0], scales, EPS, None, None, 128, True)
        torch.ops._C.rms_norm(latent, raw, work.gammas[1], EPS)
        q = multiply((values, scales), work.up).unflatten(1, (HEADS, -1))
        torch.ops._C_cache_ops.concat_and_cache_mla_rope_fused(
            work.positions, q[..., NOPE:], rope, latent, cos_sin, True, work.slots, pool, "auto", one
        )
        if work.new == 1:
            mixed = decode(torch.bmm(q[..., :NOPE].transpose(0, 1), w_uk).transpose(0, 1), q[..., NOPE:])
            out = q.new_empty(len(q), HEADS, VALUE)
            torch.bmm(mixed.transpose(0, 1), w_uv.transpose(1, 2), out=out.transpose(0, 1))
        else:
            k, v = multiply(_quantised(latent), work.kv_b).unflatten(1, (HEADS, -1)).split([NOPE, VALUE], -1)
            k = torch.cat([k, rope[:, None].expand(-1, HEADS, -1)], -1)
            out = fa3.forward(q, k, v, work.cu_q_lens, (work.new, work.new), cu_k=work.cu_q_lens)[0]
        return multiply(_quantised(out.flatten(1)), work.o_proj)

    return call


def calls(file: Path) -> Calls:
    """`file` is DeepGEMM's `__init__.py`."""
    layers = {f"vLLM's kernels ({each})": functools.partial(_layer, file, each) for each in ("FlashMLA", "FA3")}
    return {Gemm: {"DeepGEMM": functools.partial(_gemm, file)}, Fp8Layer: {**layers}}
