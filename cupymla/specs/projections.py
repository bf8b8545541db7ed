"""Projections, and the prolog's weights and results."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from ..runtime import Array, Integers, leased

GROUP = 128
"""Columns of a token that share a scale, where tokens are rounded to fp8."""
EXACT_TOKENS = 16
"""Up to so many tokens, a GEMM on fp8 weights mostly waits for the weights, so rounding the tokens gains little."""
GROUPED_ROWS = 256
"""So that no tile of a GEMM spans two groups."""
WHOLE_AXIS = 31
"""As a shift."""


class Blocks(NamedTuple):
    """The scales of an fp8 matrix. A channel's block is one row, and a tensor's is the whole matrix."""

    scales: Array
    """float32, dense: one for each block, of which the last along each axis may be smaller."""
    rows: int
    columns: int


class LowRank(NamedTuple):
    """A LoRA adapter, which adds x . down^T . up^T. Both are in the dtype of x."""

    down: Array
    up: Array


@dataclass(eq=False)
class Projection:
    matrix: Array
    """[out, in], as a checkpoint has it."""
    scale: Array | None = None
    """float32 [out], if the matrix is int8."""
    bias: Array | None = None
    blocks: Blocks | None = None
    """If the matrix is e4m3."""
    low_rank: LowRank | None = None
    groups: int = 1
    """Of an fp8 matrix's rows, each a multiple of `GROUPED_ROWS`. A token then has `in` columns for each group."""

    @property
    def int8(self) -> bool:
        return self.scale is not None

    @property
    def arrays(self) -> list[Array | None]:
        return [self.matrix, self.scale, self.bias, self.blocks and self.blocks.scales, *(self.low_rank or ())]

    @property
    def shifts(self) -> list[int] | None:
        """For each axis of an fp8 matrix, the shift from an index to its block; None if there is no such shift."""
        assert self.blocks
        sizes = list(zip(self.blocks[1:], self.matrix.shape, strict=True))
        if any(block < size and block.bit_count() > 1 for block, size in sizes):
            return None
        return [block.bit_length() - 1 if block < size else WHOLE_AXIS for block, size in sizes]

    def rounds_tokens(self, tokens: int, dtype: str) -> bool:
        """Whether, with fp8 arithmetic at hand, a call on this fp8 matrix rounds its tokens to fp8."""
        (outer, inner), shifts = self.matrix.shape, self.shifts
        if tokens <= EXACT_TOKENS or dtype == "float32" or inner % GROUP or outer % 8 or not shifts:
            return False
        return shifts[1] == WHOLE_AXIS or (1 << shifts[0] >= 64 and 1 << shifts[1] >= GROUP)


@dataclass(eq=False)
class Weights:
    dq: Projection | None
    uq: Projection
    dkv: Projection
    w_uk: Array
    gamma_q: Array | None
    gamma_kv: Array
    smooth: Array | None
    eps: tuple[float, float]
    interleaved: bool
    latent_factor: float = 1.0
    """Multiplies `gamma_kv`."""

    def __post_init__(self) -> None:
        self.dtype, (self.heads, self.nope, self.latent) = self.w_uk.dtype, self.w_uk.shape
        self.rope, self.hidden = self.dkv.matrix.shape[0] - self.latent, self.dkv.matrix.shape[1]
        self.q_rank = self.uq.matrix.shape[1]
        """The width of c, which is `hidden` where queries are not compressed."""
        self.identity = object()
        """Stands for these weights in the key of a cached launch, which must not keep them alive."""
        projections = [each for each in (self.dq, self.uq, self.dkv) if each]
        self.are_plain = not any(each.blocks or each.low_rank for each in projections)
        others = [array for each in projections for array in each.arrays]
        self.w_uk = leased(self.w_uk, self.gamma_q, self.gamma_kv, self.smooth, *others)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy gets its own lease and identity."""
        return Weights, tuple(getattr(self, each.name) for each in fields(self))


class Norm(NamedTuple):
    """An RMSNorm, or with a bias a LayerNorm."""

    weight: Array
    eps: float
    bias: Array | None = None


class PositionScale(NamedTuple):
    """Each head's query is multiplied by slope * ln(position + 1) + offset."""

    slopes: Array
    offsets: Array


class Rotary(NamedTuple):
    """From positions to `Tokens`."""

    frequencies: Array
    """float32 [1, rope / 2]; or [2, rope / 2], with those of sequences longer than `original`."""
    amplitude: float
    """Of cos and sin."""
    original: int
    growth: float
    """A query's factor is 1 + growth * ln(1 + position // original)."""


class Tokens(NamedTuple):
    """What the prolog reads of each token."""

    x: Array
    cos: Array
    sin: Array
    factors: Array | None = None
    """float32 [T]: each query is multiplied by its own before it is rounded."""


class Results(NamedTuple):
    """Dense arrays."""

    q: Array
    """[T, H, latent] if `absorbed`, otherwise [T, H, nope]."""
    q_rope: Array
    c: Array
    c_scale: Array | None
    plain_c: Array | None
    """c before it is quantised, if it is and that is wanted."""
    absorbed: bool
    unrotated: Array | None = None
    """[T, H * (nope + rope)], if `q` is not dense but lies in this, where a GEMM can write it."""


class KeyNorm(NamedTuple):
    """The indexer's LayerNorm of its keys, and how they are then rotated."""

    gamma: Array
    beta: Array
    eps: float
    interleaved: bool
    first_rotated: int = 0
    """The column at which RoPE starts, in a key and in each head of a query."""


class RopeTable(NamedTuple):
    """RoPE as engines hold it. A rotated pair keeps its columns."""

    rows: Array
    """[positions, rope]: the cos of each pair, and then the sin of each."""
    positions: Integers
    interleaved: bool
