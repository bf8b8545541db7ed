"""The cases on fp8 weights at DeepSeek-V3's size: its three GEMMs, and a whole layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

import cupymla
from cupymla import runtime
from cupymla.cuda import linear_fp8
from cupymla.models.assembly import Extras
from cupymla.models.config import Config
from cupymla.specs.projections import EXACT_TOKENS, GROUP, Blocks, Projection

from . import decode, timing
from .decode import LATENT, ROPE, SCALE, assert_near
from .prefill import NOPE, VALUE, Call
from .prolog import EPS, HEADS, HIDDEN, Q_RANK

GEMM_CASES = tuple(
    f"{shape},{tokens}" for shape in ("2112,7168", "24576,1536", "7168,16384") for tokens in (8, 128, 4096)
)
"""Outputs, inputs and tokens."""
LAYER_CASES = "8,1,4096", "128,1,4096", "1,4096,4096"
"""Batch, new tokens, length."""


class Fp8(NamedTuple):
    values: torch.Tensor
    scales: torch.Tensor
    """For each 128 columns of `rows` rows."""
    rows: int

    @classmethod
    def random(cls, outer: int, inner: int, rows: int, size: float) -> Fp8:
        """Its elements are of about that size."""
        values = torch.randn(outer, inner, device="cuda").mul_(100).clamp_(-448, 448).to(torch.float8_e4m3fn)
        scales = torch.empty(-(-outer // rows), inner // GROUP, device="cuda").uniform_(0.7, 1.3) * size / 100
        return cls(values, scales, rows)

    @classmethod
    def weights(cls, outer: int, inner: int) -> Fp8:
        return cls.random(outer, inner, GROUP, inner**-0.5)

    def wide(self) -> torch.Tensor:
        spread = self.scales.repeat_interleave(self.rows, 0)[: len(self.values)].repeat_interleave(GROUP, 1)
        return self.values.float() * spread

    def part(self, first: int, end: int) -> Fp8:
        return Fp8(self.values[first:end], self.scales[first // self.rows : -(-end // self.rows)], self.rows)

    def blocks(self) -> Blocks:
        return Blocks(runtime.view(self.scales, "scales"), self.rows, GROUP)


class Gemm:
    """The tokens are in fp8 already. Where our kernel takes them exact, it gets the same ones in bfloat16."""

    def __init__(self, case: str) -> None:
        outer, inner, self.tokens = map(int, case.split(","))
        self.x = Fp8.random(self.tokens, inner, 1, 1)
        self.scales_by_group = self.x.scales.T.contiguous()
        self.copies = [Fp8.weights(outer, inner) for _ in range(timing.copies(outer * inner))]
        self.out = torch.empty(self.tokens, outer, device="cuda", dtype=torch.bfloat16)
        self.bytes = outer * inner + self.x.values.nbytes + self.out.nbytes
        self.flop = self.tokens * outer * inner  # fp8 has twice the rate of the roofline's bfloat16

    def ours(self, weights: Fp8) -> Call:
        given = self.x.wide().bfloat16(), self.x.values, self.scales_by_group, self.out
        x, values, scales, out = (runtime.view(each, "") for each in given)
        projection = Projection(runtime.view(weights.values, ""), blocks=weights.blocks())
        self.out.zero_()

        def call() -> torch.Tensor:
            with runtime.ExecContext({"x": x}) as ctx:
                if self.tokens <= EXACT_TOKENS:
                    linear_fp8.stream(ctx, x, [projection], [out])
                else:
                    linear_fp8.multiply_quantised(ctx, values, scales, x.dtype, [projection], [out])
            return self.out

        return call

    def check(self, name: str, out: torch.Tensor) -> None:
        assert_near(name, out, self.x.wide() @ self.copies[0].wide().T)


class Fp8Layer:
    """A step from the positions to the output projection. Its RoPE pairs are the two halves."""

    def __init__(self, case: str) -> None:
        self.batch, self.new, self.length = map(int, case.split(","))
        self.paged = paged = decode.Workload(f"{self.batch},{HEADS},1,{self.length}")
        self.copies, tokens = paged.copies[:1], self.batch * self.new  # a step reads several times L2 of weights alone
        own = torch.arange(self.length - self.new, self.length, device="cuda")
        self.positions, self.slots = (
            own.repeat(self.batch),
            (paged.table[:, own // 64].long() * 64 + own % 64).flatten(),
        )
        self.cu_q_lens = paged.cu_q_lens * self.new
        self.x = torch.randn(tokens, HIDDEN, device="cuda", dtype=torch.bfloat16)
        self.down, self.up = Fp8.weights(Q_RANK + LATENT + ROPE, HIDDEN), Fp8.weights(HEADS * (NOPE + ROPE), Q_RANK)
        self.kv_b, self.o_proj = Fp8.weights(HEADS * (NOPE + VALUE), LATENT), Fp8.weights(HIDDEN, HEADS * VALUE)
        self.wide_kv_b = self.kv_b.wide().bfloat16().unflatten(0, (HEADS, -1))
        self.gammas = [(1 + torch.randn(each, device="cuda") / 8).bfloat16() for each in (Q_RANK, LATENT)]
        frequencies = 1e4 ** (-torch.arange(0, ROPE, 2, device="cuda") / ROPE)
        angles = torch.arange(self.length, device="cuda")[:, None] * frequencies
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], 1)

        in_fp8 = sum(each.values.numel() for each in (self.down, self.up, self.o_proj))
        attention = paged.flop if self.new == 1 else HEADS * self.new * self.length * (NOPE + ROPE + VALUE)
        self.bytes = in_fp8 + self.wide_kv_b.nbytes + paged.copies[0].nbytes
        self.flop = tokens * (in_fp8 + 2 * self.wide_kv_b.numel()) + attention

    def ours(self, pool: torch.Tensor) -> Call:
        in_fp8 = {"q_a_proj": self.down.part(0, Q_RANK), "kv_a_proj_with_mqa": self.down.part(Q_RANK, 2112)}
        in_fp8 |= {"q_b_proj": self.up, "o_proj": self.o_proj}
        tensors = {name: each.values for name, each in in_fp8.items()} | {"kv_b_proj": self.wide_kv_b.flatten(0, 1)}
        tensors |= dict(zip(("q_a_layernorm", "kv_a_layernorm"), self.gammas, strict=True))
        layer = cupymla.MLALayer(
            Config({"model_type": "deepseek_v3", "num_attention_heads": HEADS, "rope_interleave": False}),
            {f"{name}.weight": runtime.view(each, name) for name, each in tensors.items()},
            Extras({name: each.blocks() for name, each in in_fp8.items()}),
        )
        vectors = self.paged.table, self.paged.seq_lens, self.cu_q_lens, self.slots, self.positions
        step = cupymla.Step(*vectors, None, cupymla.Step(*(each.cpu() for each in vectors), None))  # type: ignore[call-arg]
        cache = cupymla.PagedCache.from_rows(pool)
        return lambda: layer(self.x, cache, step)

    def _rotation(self, positions: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
        cos, sin = (each.repeat(1, 2) for each in self.cos_sin[positions].chunk(2, 1))
        return lambda values: values * cos + torch.cat([-values[:, ROPE // 2 :], values[:, : ROPE // 2]], 1) * sin

    def check(self, name: str, out: torch.Tensor) -> None:
        """The last token, in float32. Each of three roundings to fp8 costs about 3%."""

        def norm(values: torch.Tensor, gamma: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.rms_norm(values, gamma.shape, gamma.float(), EPS)

        c, latent, rope = (self.x[-self.new :].float() @ self.down.wide().T).split([Q_RANK, LATENT, ROPE], 1)
        rows = self.copies[0][self.paged.table[-1].long()].flatten(0, 1)[: self.length].float()
        rows[-self.new :] = torch.cat(
            [norm(latent, self.gammas[1]), self._rotation(self.positions[-self.new :])(rope)], 1
        )
        q = (self.up.wide() @ norm(c[-1], self.gammas[0])).view(HEADS, -1)
        w_uk, w_uv = self.wide_kv_b.float().split([NOPE, VALUE], 1)
        q = torch.cat([(q[:, None, :NOPE] @ w_uk)[:, 0], self._rotation(self.positions[-1:])(q[:, NOPE:])], 1)
        mixed = (q @ rows.T * SCALE).softmax(-1) @ rows[:, :LATENT]
        is_exact = name == "cupymla" and len(self.x) <= EXACT_TOKENS
        assert_near(name, out[-1], self.o_proj.wide() @ (w_uv @ mixed[:, :, None]).flatten(), 0.02 if is_exact else 0.1)
