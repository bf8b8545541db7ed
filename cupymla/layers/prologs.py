"""From hidden states to queries and cached rows: in the fused kernels, or step by step where a model needs more."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..ops import internal, row_ops
from ..ops.prolog import PrologWeights, check_cache, project, weights_of
from ..runtime import Array, ExecContext, Integers, leased
from ..specs.pool import Pool
from ..specs.projections import Tokens
from .parts import Linear, Norm, arrays_of


class Projections(NamedTuple):
    q_down: Linear | None
    """None, with `q_norm`, where queries are not compressed."""
    q_norm: Norm | None
    q_up: Linear
    kv_down: Linear | None
    """To the latent and the rope. None, with `kv_norm`, in a layer that reads another's rows."""
    kv_norm: Norm | None
    w_uk: Array
    """[heads, nope, latent]"""
    rope: int
    rope_pairs: str
    latent_factor: float = 1.0
    """Multiplies the normalised latent."""
    rope_key_norm: Norm | None = None
    gate_in_query: bool = False
    """Whether `q_up` reads the compressed query both normalised and raw, and gives each head a query and a gate."""

    @property
    def can_be_fused(self) -> bool:
        return bool(self.kv_down) and not (self.rope_key_norm or self.gate_in_query)


class Projected(NamedTuple):
    q: Array
    """[T, H, latent] if it was absorbed, otherwise [T, H, nope]."""
    q_rope: Array
    c: Array
    """The normalised, compressed query, or else x. It is in the dtype of x if it was to be kept."""
    gates: Array | None = None


class FusedProlog:
    def __init__(self, own: Projections) -> None:
        assert own.kv_down and own.kv_norm
        given: dict[str, Any] = {"w_dq": None, **own.q_up.for_prolog("uq"), **own.kv_down.for_prolog("dkv")}
        given |= own.q_down.for_prolog("dq") if own.q_down else {}
        prolog = PrologWeights(
            w_uk=own.w_uk,
            gamma_q=own.q_norm and own.q_norm.weight,
            gamma_kv=own.kv_norm.weight,
            eps=((own.q_norm or own.kv_norm).eps, own.kv_norm.eps),
            rope_pairs=own.rope_pairs,
            **given,
        )
        self.weights = weights_of(prolog)
        self.weights.latent_factor = own.latent_factor

    @property
    def w_uk(self) -> Array:
        """Its lease covers all the weights."""
        return self.weights.w_uk

    def __call__(
        self, ctx: ExecContext, tokens: Tokens, pool: Pool, slots: Integers, absorb: bool, keep_c: bool
    ) -> Projected:
        made = project(ctx, tokens, self.weights, pool, slots, absorb, keep_c)
        return Projected(made.q, made.q_rope, made.plain_c or made.c)


class StepwiseProlog:
    """It rounds where the fused one does. It takes no int8 weights, and no `Tokens.factors`."""

    def __init__(self, own: Projections) -> None:
        self._own, self.w_uk = own, leased(own.w_uk, *arrays_of(own))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy gets its own lease."""
        return StepwiseProlog, (self._own,)

    def __call__(
        self, ctx: ExecContext, tokens: Tokens, pool: Pool, slots: Integers, absorb: bool, keep_c: bool
    ) -> Projected:
        assert tokens.factors is None
        own, count, (heads, nope, latent) = self._own, tokens.x.shape[0], self.w_uk.shape
        check_cache(ctx, pool, latent, own.rope, slots, count)
        c, of_queries = self._compressed(ctx, tokens.x)
        whole, interleaved = own.q_up(ctx, of_queries).split(1, heads), own.rope_pairs == "interleaved"
        q, q_rope = (
            whole.narrowed(2, 0, nope),
            row_ops.rope(ctx, whole.narrowed(2, nope, own.rope), tokens, interleaved),
        )
        if absorb:
            internal.gemm(ctx, q, self.w_uk, absorbed := ctx.empty((count, heads, latent), q.dtype))
            q = absorbed
        self._write_rows(ctx, tokens, pool, slots)
        gates = whole.narrowed(2, nope + own.rope, whole.shape[2] - nope - own.rope) if own.gate_in_query else None
        return Projected(q, q_rope, c, gates)

    def _write_rows(self, ctx: ExecContext, tokens: Tokens, pool: Pool, slots: Integers) -> None:
        own, latent = self._own, self.w_uk.shape[2]
        if own.kv_down and own.kv_norm:
            kv = own.kv_down(ctx, tokens.x).split(1, 1)
            rows = row_ops.norm(ctx, kv.narrowed(2, 0, latent), own.kv_norm, own.latent_factor)
            key = kv.narrowed(2, latent, own.rope)
            key = row_ops.norm(ctx, key, own.rope_key_norm) if own.rope_key_norm else key
            rotated = row_ops.rope(ctx, key, tokens, own.rope_pairs == "interleaved")
            internal.write(ctx, pool, rows.at(1, 0), rotated.at(1, 0), slots)

    def _compressed(self, ctx: ExecContext, x: Array) -> tuple[Array, Array]:
        """c, and what `q_up` reads."""
        own = self._own
        if not (own.q_down and own.q_norm):
            return x, x
        (count, rank), parts = (raw := own.q_down(ctx, x)).shape, 1 + own.gate_in_query
        both = ctx.empty((count, parts * rank), x.dtype)
        row_ops.norm(ctx, raw.split(1, 1), own.q_norm, out=(c := both.narrowed(1, 0, rank)).split(1, 1))
        if own.gate_in_query:
            internal.copy(ctx, raw, both.narrowed(1, rank, rank))
        return c, both
