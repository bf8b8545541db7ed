"""The steps around attention, for an engine that multiplies by the large matrices itself. None has a public name.

`rope_table` is [positions, rope], with the cos of each pair and then the sin of each. A rotated pair keeps its columns.
`slots` may be shorter than the tokens. The tokens past it, and those whose slot is negative, are not cached.
"""

from __future__ import annotations

from typing import Any

from .. import runtime
from ..cuda import head_gemm as cuda_gemm
from ..cuda import norm_rope as cuda
from ..kvcache.cache import PagedCache, pool_of
from ..reference import gemm as reference_gemm
from ..reference import norm_rope as reference
from ..runtime import Array, ExecContext, Integers
from ..specs import checks
from ..specs.formats import E4M3
from ..specs.pool import Pool
from ..specs.projections import KeyNorm, RopeTable

FEW_ROWS = cuda_gemm.FEW_ROWS


def takes_widths(nope: int, rope: int, latent: int) -> bool:
    """Whether `norm_rope` does."""
    return rope in cuda.ROPE_WIDTHS and nope % 8 == latent % 8 == 0


def takes_weights(weights: Any) -> bool:
    """Whether `head_gemm` does, and `norm_rope` as its `w_uk`."""
    return cuda_gemm.takes(checks.floats(weights, "weights", ("heads", "inner", "outer")))


def _weights(source: Any, name: str, rows: Array, inner: int, outer: int | str) -> Array:
    weights = checks.floats(source, name, (rows.shape[1], inner, outer), rows.dtype)
    if not cuda_gemm.takes(weights):
        raise ValueError(
            f"{name}: expected aligned 16-bit matrices of whole tiles, got {weights.dtype} of shape {weights.shape} "
            f"with byte strides {weights.strides}"
        )
    return weights


def _aligned_output(array: Array, name: str) -> Array:
    if checks.writable(array, name).alignment < 16:
        raise ValueError(f"{name}: expected rows that are aligned to 16 bytes, got {array.alignment}")
    return array


def _rope_table(rows: Any, positions: Any, interleaved: bool, q: Array) -> RopeTable:
    table = checks.floats(rows, "rope_table", ("positions", "rope"))
    if table.shape[1] not in cuda.ROPE_WIDTHS or not table.shape[0]:
        raise ValueError(f"rope_table: expected rows whose width is one of {cuda.ROPE_WIDTHS}, got shape {table.shape}")
    return RopeTable(
        table, checks.axes(runtime.integers(positions, "positions"), "positions", q.shape[:1]), interleaved
    )


def _check_values(ctx: ExecContext, table: RopeTable, pool: Pool, slots: Integers) -> None:
    checks.count(slots.shape[0], "the number of slots", most=table.positions.shape[0])
    checks.slots(ctx, slots, pool.num_pages * pool.page_size)
    if (positions := checks.known(ctx, table.positions, "positions")) is not None:
        checks.within(positions, "positions", 0, table.rows.shape[0] - 1, "the rows of rope_table")


def norm_rope(
    q: Any, kv: Any, gamma: Any, rope_table: Any, positions: Any, cache: PagedCache, slots: Any, w_uk: Any = None, *,
    eps: float, interleaved: bool,
) -> tuple[Any, ...]:  # fmt: skip
    """Rotates `q [T, H, nope + rope]` in place. `kv [T, latent + rope]` is normalised, rotated and cached.

    Returns the latent and the RoPE key that were cached; or, with `w_uk [H, nope, latent]`, only the absorbed queries.
    """
    pool, queries = pool_of(cache), _aligned_output(checks.floats(q, "q", ("tokens", "heads", "width")), "q")
    (tokens, heads, width), latent, rope = queries.shape, pool.latent_dim, pool.rope_dim
    if queries.dtype == "float32" or width < rope or not takes_widths(width - rope, rope, latent):
        raise ValueError(
            f"q and cache: expected 16 bits, multiples of 8, and a rope that is one of {cuda.ROPE_WIDTHS}, "
            f"got {queries.dtype} heads of {width} and rows of {latent} + {rope}"
        )
    rows, weight = (
        checks.floats(kv, "kv", (tokens, latent + rope), queries.dtype),
        checks.floats(gamma, "gamma", (latent,)),
    )
    table, places = _rope_table(rope_table, positions, interleaved, queries), runtime.integers(slots, "slots")
    checks.axes(table.rows, "rope_table", ("positions", rope))
    matrices = None if w_uk is None else _weights(w_uk, "w_uk", queries, width - rope, latent)
    arrays = {"q": queries, "kv": rows, "gamma": weight, "rope_table": table.rows, "w_uk": matrices}
    with ExecContext({**arrays, "positions": table.positions, "cache": pool.latent, "slots": places}) as ctx:
        _check_values(ctx, table, pool, places)
        shapes = [(tokens, heads, latent)] if matrices else [(tokens, latent), (tokens, rope)]
        outs = tuple(ctx.empty(shape, queries.dtype) for shape in shapes)
        if ctx.on_host:
            reference.norm_rope(queries, rows, weight, eps, table, pool, places, matrices, outs)
        elif tokens:
            cuda.norm_rope(ctx, queries, rows, weight, eps, table, pool, places, matrices, outs)
        return tuple(map(ctx.result, outs))


def index_norm_rope(
    q: Any, keys: Any, weights: Any, gamma: Any, beta: Any, rope_table: Any, positions: Any, cache: PagedCache,
    slots: Any, *, eps: float, interleaved: bool,
) -> tuple[Any, Any]:  # fmt: skip
    """Caches the indexer's `keys [T, 128]` after LayerNorm and RoPE, and returns `select_slots`' q and weights.

    RoPE applies to the first columns of the keys and of `q [T, H, 128]`. Both are then rounded to fp8 under scales that
    are powers of two. Those of the queries multiply `weights [T, H]`.
    """
    pool, width = pool_of(cache), cuda.INDEX_WIDTH
    if (pool.format.name, pool.latent_dim) != ("fp8_index", width):
        raise ValueError(f"cache: expected fp8_index keys of {width}, got {pool.format.name} of {pool.latent_dim}")
    queries = checks.floats(q, "q", ("tokens", "heads", width))
    rows = checks.floats(keys, "keys", (queries.shape[0], width), queries.dtype)
    of_heads = checks.floats(weights, "weights", queries.shape[:2], queries.dtype)
    norm = KeyNorm(checks.floats(gamma, "gamma", (width,)), checks.floats(beta, "beta", (width,)), eps, interleaved)
    table, places = _rope_table(rope_table, positions, interleaved, queries), runtime.integers(slots, "slots")
    arrays = {"q": queries, "keys": rows, "weights": of_heads, "gamma": norm.gamma, "beta": norm.beta}
    arrays |= {"rope_table": table.rows, "cache": pool.latent}
    with ExecContext({**arrays, "positions": table.positions, "slots": places}) as ctx:
        _check_values(ctx, table, pool, places)
        outs = ctx.empty(queries.shape, E4M3), ctx.empty(of_heads.shape, "float32")
        if ctx.on_host:
            reference.index_norm_rope(queries, rows, of_heads, norm, table, pool, places, *outs)
        elif queries.shape[0]:
            cuda.index_norm_rope(ctx, queries, rows, of_heads, norm, table, pool, places, *outs)
        return ctx.result(outs[0]), ctx.result(outs[1])


def head_gemm(rows: Any, weights: Any, out: Any) -> None:
    """out [T, H, outer] = rows [T, H, inner] by weights [H, inner, outer]. It is made for few tokens."""
    left = checks.floats(rows, "rows", ("tokens", "heads", "inner"))
    right = _weights(weights, "weights", left, left.shape[2], "outer")
    given = _aligned_output(checks.floats(out, "out", (*left.shape[:2], right.shape[2]), left.dtype), "out")
    checks.apart("out", given, {"rows": left, "weights": right})
    with ExecContext({"rows": left, "weights": right, "out": given}) as ctx:
        if ctx.on_host:
            reference_gemm.gemm(left.numpy(), right.numpy(), given.numpy())
        else:
            cuda_gemm.head_gemm(ctx, left, right, given)
