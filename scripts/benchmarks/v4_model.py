"""An attention layer of DeepSeek-V4-Flash with random weights: as our layer, and as its formula in float32."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

import cupymla
from cupymla import runtime
from cupymla.models import v4
from cupymla.models.assembly import Extras, compressed_rope
from cupymla.models.config import Config
from cupymla.specs.projections import GROUP

from .fp8_weights import Fp8

EPS = 1e-6
FLASH = {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 1,
    "rms_norm_eps": EPS,
    "max_position_embeddings": 2**20,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
}
"""The sizes that a config leaves out are Flash's."""


class Compressor(NamedTuple):
    matrix: torch.Tensor
    """From a token to its values, and then its logits."""
    bias: torch.Tensor
    gamma: torch.Tensor

    @property
    def reach(self) -> int:
        """How many tokens before a group's last one its row pools."""
        return int(self.bias.numel()) // len(self.gamma) - 1


def _fp8(shape: tuple[int, ...], device: str) -> Fp8:
    """With scales that are powers of two, as published."""
    outer, inner = shape
    values = torch.randn(outer, inner, device=device).mul_(100).clamp_(-448, 448).to(torch.float8_e4m3fn)
    exponents = torch.randint(-1, 2, (outer // GROUP, inner // GROUP), device=device)
    return Fp8(values, 2.0 ** (exponents + round(math.log2(inner**-0.5 / 130))), GROUP)


def _norm(values: torch.Tensor, gamma: torch.Tensor | None = None) -> torch.Tensor:
    return torch.nn.functional.rms_norm(values, values.shape[-1:], None if gamma is None else gamma.float(), EPS)


def config_of(ratio: int, changes: Mapping[str, int]) -> Config:
    return Config({**FLASH, "compress_ratios": [ratio], **changes}, 0)


class Model:
    def __init__(self, config: Config, sink: float, device: str) -> None:
        """The sinks' logits are around `sink`."""
        self.config, self.sizes = config, config.compressed
        self.frequencies = torch.tensor(compressed_rope(config).frequencies[0], dtype=torch.float32, device=device)
        sizes, shapes = self.sizes, self.sizes.shapes()

        def gamma(width: int) -> torch.Tensor:
            return (1 + torch.randn(width, device=device) / 4).bfloat16()

        self.down = _fp8((sizes.q_lora_rank + sizes.head_dim, sizes.hidden_size), device)
        self.up, self.out_down, self.out_up = (
            _fp8(shapes[f"{name}.weight"], device) for name in ("q_b_proj", "o_a_proj", "o_b_proj")
        )
        index_columns = sizes.index_n_heads * sizes.index_head_dim
        self.index_up = _fp8((index_columns, sizes.q_lora_rank), device) if index_columns else None
        self.gammas = gamma(sizes.q_lora_rank), gamma(sizes.head_dim)
        self.sinks = sink + torch.randn(sizes.num_attention_heads, device=device)

        biases = [torch.randn(shapes[f"{owner}.position_bias"], device=device) for owner in sizes.compressors]
        rows = [*(2 * bias.shape[1] for bias in biases), sizes.index_n_heads]
        self.pooled = (torch.randn(sum(rows), sizes.hidden_size, device=device) * sizes.hidden_size**-0.5).bfloat16()
        *matrices, self.head_weights = self.pooled.split(rows)
        self.compressors = [*map(Compressor, matrices, biases, map(gamma, sizes.compressors.values()))]
        """That of the rows, and that of the index keys."""

    @property
    def fp8_elements(self) -> int:
        matrices = self.down, self.up, self.index_up, self.out_down, self.out_up
        return sum(each.values.numel() for each in matrices if each)

    def layer(self) -> cupymla.MLALayer:
        """Its matrices in bfloat16 share an allocation, as they do after `from_pretrained`."""
        rank, shapes = self.sizes.q_lora_rank, self.sizes.shapes()
        down = self.down.part(0, rank), self.down.part(rank, len(self.down.values))
        matrices = *down, self.up, self.index_up, self.out_down, self.out_up
        in_fp8 = {name: each for name, each in zip(v4.FP8, matrices, strict=True) if each}
        tensors = {f"{name}.weight": each.values for name, each in in_fp8.items()}
        tensors |= {"q_a_norm.weight": self.gammas[0], "kv_norm.weight": self.gammas[1], "sinks": self.sinks}
        for owner, each in zip(self.sizes.compressors, self.compressors, strict=True):
            tensors |= {f"{owner}.position_bias": each.bias, f"{owner}.kv_norm.weight": each.gamma}
        arrays, first = {name: runtime.view(each, name) for name, each in tensors.items()}, 0
        if self.compressors:
            pooled = runtime.view(self.pooled, "pooled")
            for name in (f"{each}.weight" for each in v4.POOLED if f"{each}.weight" in shapes):
                arrays[name] = pooled[first : (first := first + shapes[name][0])]
        return cupymla.MLALayer(self.config, arrays, Extras({name: each.blocks() for name, each in in_fp8.items()}))

    def angles(self, positions: torch.Tensor) -> torch.Tensor:
        return positions.float()[..., None] * self.frequencies

    def _rotated(self, values: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        angles, rope = self.angles(positions), self.sizes.qk_rope_head_dim
        pairs = torch.complex(values[..., -rope::2], values[..., 1 - rope :: 2])
        turned = torch.view_as_real(pairs * torch.complex(angles.cos(), angles.sin()))
        return torch.cat([values[..., :-rope], turned.flatten(-2)], -1)

    def queries_and_rows(self, x: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The tokens' compressed queries, and their rows for the window."""
        c, rows = (x @ self.down.wide().T).split([len(each) for each in self.gammas], 1)
        return _norm(c, self.gammas[0]), self._rotated(_norm(rows, self.gammas[1]), positions)

    def compressed(self, compressor: Compressor, x: torch.Tensor, earlier: torch.Tensor, cached: int) -> torch.Tensor:
        """The rows of the groups that `x` closes. `earlier` is the values and logits of the `reach` tokens before."""
        ratio, width, reach = len(compressor.bias), len(compressor.gamma), compressor.reach
        starts = ratio * torch.arange(cached // ratio, (cached + len(x)) // ratio, device=x.device)
        tokens = starts[:, None] + torch.arange(ratio - 1 - reach, ratio, device=x.device)
        values, logits = torch.cat([earlier, x @ compressor.matrix.float().T])[tokens - cached + reach].chunk(2, 2)
        logits = (logits + compressor.bias[tokens % ratio]).masked_fill(tokens[..., None] < 0, -math.inf)
        values, logits = (
            torch.cat([each[:, :-ratio, :width], each[:, -ratio:, -width:]], 1) for each in (values, logits)
        )
        return self._rotated(_norm((logits.softmax(1) * values).sum(1), compressor.gamma), starts)

    def scores(self, x: torch.Tensor, c: torch.Tensor, position: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """The indexer's, for one token."""
        assert self.index_up
        queries = self._rotated((self.index_up.wide() @ c).view(-1, keys.shape[1]), position)
        return (self.head_weights.float() @ x) @ (queries @ keys.T).relu()

    def output(self, c: torch.Tensor, position: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """Of one token that sees these rows."""
        width, groups = self.sizes.head_dim, self.sizes.o_groups
        q = self._rotated(_norm((self.up.wide() @ c).view(-1, width)), position)
        weights = torch.cat([q @ rows.T * width**-0.5, self.sinks[:, None]], 1).softmax(1)[:, :-1]
        heads = self._rotated(weights @ rows, -position).view(groups, -1, 1)
        return self.out_up.wide() @ (self.out_down.wide().unflatten(0, (groups, -1)) @ heads).flatten()
