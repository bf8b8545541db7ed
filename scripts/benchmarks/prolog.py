"""The cases of the prolog and of a whole layer at DeepSeek-V3's size: our calls, and the same steps in torch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import cupymla
from cupymla import runtime
from cupymla.models.config import Config

from . import decode, timing
from .decode import LATENT, ROPE, SCALE, assert_near
from .prefill import NOPE, VALUE, Call

CASES = "8", "128", "4096"
"""Tokens."""
LAYER_CASES = "8,4096", "128,4096"
"""Sequences that each decode a token, and their length."""
HIDDEN, Q_RANK, HEADS, EPS = 7168, 1536, 128, 1e-6
_normal = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)


class Weights(NamedTuple):
    """Matrices are [out, in]. Both down projections are one, which is the better for torch."""

    down: torch.Tensor
    up: torch.Tensor
    kv_b_proj: torch.Tensor
    gamma_q: torch.Tensor
    gamma_kv: torch.Tensor

    @classmethod
    def random(cls) -> Weights:
        shapes = (Q_RANK + LATENT + ROPE, HIDDEN), (HEADS * (NOPE + ROPE), Q_RANK), (HEADS, NOPE + VALUE, LATENT)
        return cls(
            *(_normal(shape) * shape[-1] ** -0.5 for shape in shapes), *(1 + _normal(n) / 8 for n in (Q_RANK, LATENT))
        )


def _rotate(values: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    even, odd = values.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.cat([even, odd], -1) * cos + torch.cat([-odd, even], -1) * sin


def in_torch(x: Any, cos: Any, sin: Any, rows: Any, slots: Any, weights: Weights) -> tuple[Any, Any]:
    norm = functools.partial(torch.nn.functional.rms_norm, eps=EPS)
    c, latent, rope = torch.nn.functional.linear(x, weights.down).split([Q_RANK, LATENT, ROPE], -1)
    rows[slots] = torch.cat([norm(latent, [LATENT], weights.gamma_kv), _rotate(rope, cos, sin)], -1)
    q = torch.nn.functional.linear(norm(c, [Q_RANK], weights.gamma_q), weights.up).unflatten(1, (HEADS, -1))
    q_latent = torch.bmm(q[..., :NOPE].transpose(0, 1), weights.kv_b_proj[:, :NOPE]).transpose(0, 1)
    return q_latent, _rotate(q[..., NOPE:], cos[:, None], sin[:, None])


class Prolog:
    def __init__(self, case: str) -> None:
        tokens = int(case)
        self.inputs = _normal(tokens, HIDDEN), _normal(tokens, ROPE), _normal(tokens, ROPE)
        self.rows, self.slots = _normal(2 * 4096, LATENT + ROPE), torch.randperm(2 * 4096, device="cuda")[:tokens]
        weights = HIDDEN * (Q_RANK + LATENT + ROPE) + HEADS * (Q_RANK * (NOPE + ROPE) + NOPE * LATENT)
        self.copies = [Weights.random() for _ in range(timing.copies(weights))]  # enough for int8 too
        self.bytes, self.flop = 2 * (weights + tokens * (HIDDEN + (HEADS + 1) * (LATENT + ROPE))), 2 * tokens * weights

    def ours(self, weights: Weights, int8: tuple[str, ...] = ()) -> Callable[[], Any]:
        given = {"w_dq": weights.down[:Q_RANK].T, "w_dkv": weights.down[Q_RANK:].T, "w_uq": weights.up.T}
        for name in int8:
            given[f"w_{name}"], given[f"{name}_scale"] = cupymla.quantise_channels(given[f"w_{name}"])
        gammas = {"gamma_q": weights.gamma_q, "gamma_kv": weights.gamma_kv}
        made = cupymla.PrologWeights(w_uk=weights.kv_b_proj[:, :NOPE], eps=EPS, **gammas, **given)
        cache, (x, cos, sin) = cupymla.PagedCache.from_rows(self.rows.unflatten(0, (-1, 64))), self.inputs
        self.rows.zero_()
        return lambda: cupymla.prolog(x, made, cos, sin, cache, self.slots)[:2]

    def theirs(self, weights: Weights, function: Callable[..., Any] = in_torch) -> Callable[[], Any]:
        self.rows.zero_()
        return lambda: function(*self.inputs, self.rows, self.slots, weights)

    def check(self, name: str, queries: Any) -> None:
        rows, last = torch.empty_like(self.rows, dtype=torch.float32), slice(-256, None)
        wide = Weights(*(each.float() for each in self.copies[0]))
        want = in_torch(*(each[last].float() for each in self.inputs), rows, self.slots[last], wide)  # type: ignore[call-arg]
        for got, right in zip((*queries, self.rows[self.slots]), (*want, rows[self.slots[last]]), strict=True):
            assert_near(name, got[last], right, 0.03 if "int8" in name else 0.01)


class Layer:
    """A step of decoding, from the positions to the output projection."""

    def __init__(self, case: str) -> None:
        batch, length = map(int, case.split(","))
        self.paged = paged = decode.Workload(f"{batch},{HEADS},1,{length}")
        self.x, self.positions = _normal(batch, HIDDEN), torch.full((batch,), length - 1, device="cuda")
        self.slots = paged.table[:, (length - 1) // 64].long() * 64 + (length - 1) % 64
        self.frequencies = 1e4 ** (-torch.arange(0, ROPE, 2, device="cuda") / ROPE)
        self.o_proj, self.weights = _normal(HIDDEN, HEADS * VALUE) / 128, Weights.random()
        self.copies = paged.copies[:1]  # a step reads several times L2 of weights alone
        weights = self.o_proj.numel() + sum(each.numel() for each in self.weights)
        self.bytes, self.flop = 2 * weights + paged.copies[0].nbytes, 2 * batch * weights + paged.flop

    def ours(self, pool: torch.Tensor) -> Call:
        down, up, kv_b_proj, gamma_q, gamma_kv = self.weights
        tensors = {
            "q_a_proj": down[:Q_RANK],
            "kv_a_proj_with_mqa": down[Q_RANK:],
            "q_b_proj": up,
            "o_proj": self.o_proj,
        }
        tensors |= {"kv_b_proj": kv_b_proj.flatten(0, 1), "q_a_layernorm": gamma_q, "kv_a_layernorm": gamma_kv}
        config = Config({"model_type": "deepseek_v3", "num_attention_heads": HEADS})
        layer = cupymla.MLALayer(config, {f"{name}.weight": runtime.view(each, name) for name, each in tensors.items()})
        paged, cache = self.paged, cupymla.PagedCache.from_rows(pool)
        vectors = paged.table, paged.seq_lens, paged.cu_q_lens, self.slots, self.positions
        step = cupymla.Step(*vectors, None, cupymla.Step(*(each.cpu() for each in vectors), None))  # type: ignore[call-arg]
        return lambda: layer(self.x, cache, step)

    def before(self, rows: torch.Tensor) -> torch.Tensor:
        angles = (self.positions[:, None] * self.frequencies).repeat(1, 2)
        return torch.cat(
            in_torch(self.x, angles.cos().bfloat16(), angles.sin().bfloat16(), rows, self.slots, self.weights), -1
        )

    def after(self, mixed: torch.Tensor) -> torch.Tensor:
        values = torch.bmm(mixed.transpose(0, 1), self.weights.kv_b_proj[:, NOPE:].transpose(1, 2))
        return torch.nn.functional.linear(values.transpose(0, 1).flatten(1), self.o_proj)

    def check(self, name: str, out: torch.Tensor) -> None:
        pool = self.copies[0].clone()
        q = self.before(pool.flatten(0, 1))[-1].float()
        rows = pool[self.paged.table[-1].long()].flatten(0, 1).float()
        mixed = (q @ rows.T * SCALE).softmax(-1) @ rows[:, :LATENT]
        assert_near(name, out[-1:], self.after(mixed[None].bfloat16()).float(), 0.02)
