"""From hidden states to absorbed queries and cached rows."""

from __future__ import annotations

import copy
import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .. import runtime
from ..cuda import prolog as cuda
from ..cuda import quantise as cuda_quantise
from ..kvcache.cache import PagedCache, pool_of
from ..reference import prolog as reference
from ..runtime import Array, ExecContext, Integers
from ..specs import checks
from ..specs.pool import Pool
from ..specs.projections import Projection, Results, Tokens, Weights


class Queries(NamedTuple):
    q_latent: Any
    """[T, H, latent]"""
    q_rope: Any
    """[T, H, rope], rotated."""
    q_norm: Any
    """[T, q_rank]: the normalised, compressed query; int8 if `w_uq` is."""
    q_norm_scale: Any
    """float32 [T, 1] beside an int8 `q_norm`, otherwise None."""


class PrologWeights:
    """What `prolog` multiplies by. Matrices are [in, out], in the dtype of `w_uk` or int8.

    Arrays are kept, not copied. On a GPU, a matrix that is not the transpose of an aligned [out, in] array,
    as a torch Linear's `weight.T` is, is copied into that layout once.

    Args:
        w_dq: [hidden, q_rank]; None, with `gamma_q`, where queries are not compressed.
        w_uq: [q_rank, H * (nope + rope)].
        w_uk: [H, nope, latent].
        w_dkv: [hidden, latent + rope].
        gamma_q: [q_rank], of any floating dtype, as are `gamma_kv`, `smooth` and the biases.
        gamma_kv: [latent].
        dq_scale, uq_scale, dkv_scale: float32 [out], for each int8 matrix. See `quantise_channels`.
        smooth: [q_rank]; multiplies c before it is quantised for an int8 `w_uq` that was divided by it.
        dq_bias, dkv_bias: [out].
        eps: of the norms; or a pair, (query, latent).
        rope_pairs: "interleaved" if neighbouring entries rotate together, "half" if the two halves do.
    """

    def __init__(
        self,
        w_dq: Any,
        w_uq: Any,
        w_uk: Any,
        w_dkv: Any,
        gamma_q: Any,
        gamma_kv: Any,
        *,
        dq_scale: Any = None,
        uq_scale: Any = None,
        dkv_scale: Any = None,
        smooth: Any = None,
        dq_bias: Any = None,
        dkv_bias: Any = None,
        eps: float | tuple[float, float] = 1e-5,
        rope_pairs: str = "interleaved",
    ) -> None:
        if rope_pairs not in ("interleaved", "half"):
            raise ValueError(f'rope_pairs: expected "interleaved" or "half", got {rope_pairs!r}')
        read = _Reader(checks.floats(w_uk, "w_uk", ("heads", "nope", "latent")))
        heads, nope, latent = read.w_uk.shape
        if 0 in read.w_uk.shape:
            raise ValueError(f"w_uk: expected no empty axis, got shape {read.w_uk.shape}")
        dkv = read.projection("dkv", w_dkv, ("hidden", "latent + rope"), dkv_scale, dkv_bias)
        rope, hidden = dkv.matrix.shape[0] - latent, dkv.matrix.shape[1]
        if rope < 0 or rope % 2:
            raise ValueError(f"w_dkv: expected {latent} latent columns and an even rope, got {latent + rope} columns")
        if w_dq is None:
            for name, source in {"gamma_q": gamma_q, "dq_scale": dq_scale, "dq_bias": dq_bias}.items():
                if source is not None:
                    raise ValueError(f"{name}: expected None, since w_dq is, got {type(source).__name__}")
        dq = None if w_dq is None else read.projection("dq", w_dq, (hidden, "q_rank"), dq_scale, dq_bias)
        q_rank = dq.matrix.shape[0] if dq else hidden
        uq = read.projection("uq", w_uq, (q_rank, heads * (nope + rope)), uq_scale, None)
        if smooth is not None and not uq.int8:
            raise ValueError(f"smooth: expected None beside a {uq.matrix.dtype} w_uq, got an array")
        vectors = (
            read.vector(gamma_q, "gamma_q", q_rank) if dq else None,
            read.vector(gamma_kv, "gamma_kv", latent),
            None if smooth is None else read.vector(smooth, "smooth", q_rank),
        )
        self._weights = Weights(dq, uq, dkv, read.w_uk, *vectors, _epsilons(eps), rope_pairs == "interleaved")
        with ExecContext(read.seen) as ctx:
            if not ctx.on_host:
                self._weights = cuda.lay_out(ctx, self._weights)

    def __copy__(self) -> PrologWeights:
        """As for an array, a copy has memory of its own."""
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        names = ("hidden", "q_rank", "heads", "nope", "rope", "latent", "dtype")
        return f"<PrologWeights {', '.join(f'{name} {getattr(self._weights, name)}' for name in names)}>"


class _Reader:
    """Checks the constructor's arrays, and keeps them by name."""

    def __init__(self, w_uk: Array) -> None:
        self.w_uk = w_uk
        self.seen: dict[str, Integers | None] = {"w_uk": w_uk}

    def vector(self, source: object, name: str, size: int, dtype: str | None = None) -> Array:
        array = runtime.view(source, name)
        if array.shape in ((1, size), (size, 1)):
            array = replace(array, shape=(size,), strides=(array.strides[array.shape.index(size)],))
        self.seen[name] = array
        return checks.floats(array, name, (size,), dtype)

    def projection(self, name: str, source: object, axes: tuple[int | str, ...], scale: Any, bias: Any) -> Projection:
        if isinstance(source, Projection):  # a layer's, which has checked it
            self.seen[f"w_{name}"] = source.matrix
            return source
        self.seen[f"w_{name}"] = matrix = runtime.view(source, f"w_{name}")
        if matrix.dtype not in ("int8", self.w_uk.dtype):
            raise TypeError(f"w_{name}: expected int8 or {self.w_uk.dtype}, as w_uk is, got {matrix.dtype}")
        checks.axes(matrix, f"w_{name}", axes)
        if 0 in matrix.shape:
            raise ValueError(f"w_{name}: expected no empty axis, got shape {matrix.shape}")
        if (scale is None) == (matrix.dtype == "int8"):
            wanted, got = ("float32 scales", "None") if scale is None else ("None", "an array")
            raise ValueError(f"{name}_scale: expected {wanted}, since w_{name} is {matrix.dtype}, got {got}")
        return Projection(
            matrix.transposed(),
            None if scale is None else self.vector(scale, f"{name}_scale", matrix.shape[1], "float32"),
            None if bias is None else self.vector(bias, f"{name}_bias", matrix.shape[1]),
        )


def _epsilons(eps: Any) -> tuple[float, float]:
    pair = [checks.real(each, "eps") for each in (eps if isinstance(eps, tuple | list) else (eps, eps))]
    if len(pair) != 2 or not all(np.float32(each) > 0 for each in pair):
        raise ValueError(f"eps: expected a positive number or a pair of them, got {eps}")
    return pair[0], pair[1]


def weights_of(weights: object) -> Weights:
    if not isinstance(weights, PrologWeights):
        raise TypeError(f"weights: expected PrologWeights, got {type(weights).__name__}")
    return weights._weights


def quantise_channels(matrix: Any) -> tuple[Any, Any]:
    """A floating matrix [in, out] as int8 [in, out], and a float32 scale for each output channel, [out].

    A channel becomes round-half-even(w * (127 / max|w|)), with the scale max|w| / 127.
    """
    source = checks.floats(matrix, "matrix", ("in", "out")).transposed()
    if 0 in source.shape:
        raise ValueError(f"matrix: expected no empty axis, got shape {source.shape[::-1]}")
    with ExecContext({"matrix": source}) as ctx:
        values, scales = ctx.empty(source.shape, "int8"), ctx.empty(source.shape[:1], "float32")
        if ctx.on_host:
            for start in range(0, source.shape[0], reference.TOKENS):
                span = slice(start, start + reference.TOKENS)
                values.numpy()[span], scales.numpy()[span, None] = reference.quantise_rows(source.numpy()[span])
        else:
            cuda_quantise.quantise_rows(ctx, source, values, scales)
        return ctx.result(values).T, ctx.result(scales)


def prolog(x: Any, weights: PrologWeights, cos: Any, sin: Any, cache: PagedCache, slots: Any) -> Queries:
    """Project, normalise and rotate a step's tokens: write their rows to the cache, and return their queries.

    Args:
        x: [T, hidden], in the dtype of the weights.
        weights: the matrices and norms.
        cos: [T, rope], of any floating dtype. Both halves are used. It may be None where there is no rope.
        sin: like `cos`.
        cache: of any format.
        slots: [T], where each row goes; a negative one is skipped.
    """
    own, pool = weights_of(weights), pool_of(cache)
    run, key = functools.partial(_prolog, own, pool), ("prolog", own.identity)
    return Queries(*pool.launches.call(run, (x, cos, sin, slots), key, (own.w_uk, pool.latent)))


def _prolog(own: Weights, pool: Pool, x: Any, cos: Any, sin: Any, slots: Any) -> tuple[Any, ...]:
    rows = checks.floats(x, "x", ("tokens", own.hidden), own.dtype)
    if own.rope == 0 and cos is None:
        cos = rows.narrowed(1, 0, 0)
    cosines = checks.floats(cos, "cos", (rows.shape[0], own.rope))
    sines = checks.floats(cosines if sin is None and not own.rope else sin, "sin", cosines.shape, cosines.dtype)
    places = runtime.integers(slots, "slots")
    with ExecContext(
        {"x": rows, "weights": own.w_uk, "cos": cosines, "sin": sines, "cache": pool.latent, "slots": places}
    ) as ctx:
        made = project(ctx, Tokens(rows, cosines, sines), own, pool, places)
        return tuple(each and ctx.result(each) for each in (made.q, made.q_rope, made.c, made.c_scale))


def check_cache(ctx: ExecContext, pool: Pool, latent: int, rope: int, slots: Integers, count: int) -> None:
    """That so many rows of these widths can be written to it."""
    if (pool.latent_dim, pool.rope_dim) != (latent, rope):
        raise ValueError(f"cache: expected rows of {latent} + {rope}, got {pool.latent_dim} + {pool.rope_dim}")
    for part in pool.parts:
        checks.writable(part, "cache")
    checks.shape(slots, "slots", (count,))
    checks.slots(ctx, slots, pool.num_pages * pool.page_size)


def project(
    ctx: ExecContext,
    tokens: Tokens,
    weights: Weights,
    pool: Pool,
    slots: Integers,
    absorb: bool = True,
    keep_c: bool = False,
) -> Results:
    """The prolog on tokens that have been checked. Without `absorb`, it leaves out the GEMM with `w_uk`."""
    count, heads, int8 = tokens.x.shape[0], weights.heads, weights.uq.int8
    check_cache(ctx, pool, weights.latent, weights.rope, slots, count)
    if absorb or int8 or weights.are_plain:
        unrotated, q = None, ctx.empty((count, heads, weights.latent if absorb else weights.nope), weights.dtype)
    else:
        unrotated = ctx.empty((count, weights.uq.matrix.shape[0]), weights.dtype)
        q = unrotated.split(1, heads).narrowed(2, 0, weights.nope)
    results = Results(
        q,
        ctx.empty((count, heads, weights.rope), weights.dtype),
        ctx.empty((count, weights.q_rank), "int8" if int8 else weights.dtype),
        ctx.empty((count, 1), "float32") if int8 else None,
        ctx.empty((count, weights.q_rank), weights.dtype) if int8 and keep_c else None,
        absorb,
        unrotated,
    )
    if ctx.on_host:
        reference.prolog(tokens, weights, pool, slots, results)
    elif count:
        cuda.prolog(ctx, tokens, weights, pool, slots, results)
    return results
