"""Launches top_k.cu and index_scores.cu. Sparse attention itself is a variant of decode."""

from __future__ import annotations

from collections.abc import Sequence

from ..runtime import ITEM_BYTES, Array, ExecContext, Integers, toolkit
from ..specs import checks
from ..specs.pool import Pool
from . import clusters, inputs
from .inputs import INTEGERS
from .jit import loader
from .jit.loader import Module, Target
from .pool import TABLE, RowType, describe

SCORE_BYTES = 256 << 20
"""Of one piece of queries."""
THREADS = 256
_TOP_K = loader.Arguments(f"2q{INTEGERS}q{TABLE}q4i")
_SCORES = loader.Arguments(f"3q2q{TABLE}{INTEGERS * 3}3q7i", blocks=1)


def top_k_module(target: Target, dtype: str = "float32") -> Module:
    return clusters.module("sparse/top_k.cu", target, dtype)


def _query_bytes(width: int, dtype: str, heads: int) -> int:
    return -(-heads // 8) * 8 * (-(-width // 32) * 32 * ITEM_BYTES[dtype] + 4)


def scores_module(target: Target, row: RowType, dtype: str = "bfloat16", heads: int = 64) -> Module:
    size = _query_bytes(row.latent_dim, dtype, heads)
    queries = min(loader.PORTABLE_SHARED_BYTES // size, 8)
    return loader.module(
        "sparse/index_scores.cu", target, **row.parameters(), T=dtype, HEADS=heads, QUERIES=queries, THREADS=THREADS,
        SHARED_BYTES=queries * size,
    )  # fmt: skip


DEFAULT = top_k_module(Target()), scores_module(Target(), RowType(128, 0))


def _top_k(ctx: ExecContext, scores: Array, lens: Sequence[int], out: Array, pages: Sequence[int] = (0,) * 8) -> None:
    (count, width), kernels = scores.shape, top_k_module(loader.target_of(ctx.device), scores.dtype)
    arguments = _TOP_K.pack(*inputs.matrix(scores), *lens, out.ptr, *pages, width, out.shape[1])
    clusters.launch(ctx, kernels, "top_k", count, width * ITEM_BYTES[scores.dtype], arguments)


def select_top_k(ctx: ExecContext, scores: Array, lens: Integers | None, out: Array) -> None:
    if max(scores.shape[1], out.shape[1]) > checks.LONGEST:
        raise ValueError(f"scores and k: expected at most 2**30 on a GPU, got {scores.shape[1]} and {out.shape[1]}")
    if 0 not in out.shape:
        _top_k(ctx, clusters.rows(ctx, scores), inputs.integers(ctx, lens)[0], out)


def check_keys(pool: Pool, dtype: str, heads: int) -> None:
    width = pool.latent_dim
    if width % 8 or width > 256 or _query_bytes(width, dtype, heads) > loader.PORTABLE_SHARED_BYTES:
        raise ValueError(
            f"q: expected keys of a multiple of 8 up to 256, and at most 96 KB a query, on a GPU, got {heads} x {width}"
        )
    if pool.num_pages * pool.page_size >= 2**31:
        raise ValueError(f"cache: expected under 2**31 slots, got {pool.num_pages} x {pool.page_size}")


def select_slots(
    ctx: ExecContext,
    q: Array,
    weights: Array,
    pool: Pool,
    table: Integers,
    seq_lens: Integers,
    cu_q_lens: Integers | None,
    tree_mask: Integers | None,
    out: Array,
) -> None:
    """Scores are made and used a piece of queries at a time, each with room for all that the table can hold."""
    (tokens, heads, _), batch, longest = q.shape, table.shape[0], checks.table_capacity(table, pool.page_size)
    check_keys(pool, q.dtype, heads)
    if not inputs.count_rows(tokens, 1, "q") * out.shape[1]:
        return
    (row, pool_struct), pitch = describe(pool), max(-(-longest // 4) * 4, 4)
    kernels = scores_module(loader.target_of(ctx.device), row, q.dtype, heads)
    kernel, queries = kernels.kernel("index_scores", ctx.device), kernels.parameters["QUERIES"]
    step = min(max(SCORE_BYTES // (4 * pitch), 1), tokens)
    scores, lens, sequences = ctx.empty((step, pitch), "float32"), *(ctx.empty((step,), "int32") for _ in range(2))
    given = [*inputs.tensor(inputs.rows(ctx, q)), *inputs.matrix(clusters.rows(ctx, weights))]
    metadata = inputs.integers(ctx, table, seq_lens, cu_q_lens, tree_mask)
    given += [*(field for fields in metadata for field in fields), scores.ptr, lens.ptr, sequences.ptr]

    for first in range(0, tokens, step):
        end = min(first + step, tokens)
        runs = -(-(end - first) // queries)
        # Spans are as long as leaves each multiprocessor several blocks, since each block loads its queries anew.
        span = THREADS * min(max(runs * pitch // (THREADS * 8 * toolkit.multiprocessors(ctx.device)), 1), 16)
        sizes = first, end, batch, max(tokens // max(batch, 1), 1), longest, pitch, span
        kernel.launch(ctx.stream, runs * -(-pitch // span), _SCORES.pack(pool_struct.address, *given, *sizes))
        pages = *metadata[0], sequences.ptr, pool.num_pages, pool.page_size
        _top_k(ctx, scores[: end - first], inputs.integers(ctx, lens)[0], out[first:end], pages)
