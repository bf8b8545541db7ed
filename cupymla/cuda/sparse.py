"""Launches top_k.cu and index_scores.cu. Sparse attention itself is a variant of decode."""

from __future__ import annotations

from ..runtime import ITEM_BYTES, Array, ExecContext, Integers, toolkit
from ..specs import checks
from ..specs.metadata import AttentionMetadata
from ..specs.pool import Pool
from . import clusters, inputs, views
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import struct_named
from .row_type import RowType

SCORE_BYTES = 256 << 20
"""Of one piece of queries."""
THREADS = 256
_TOP_K_ARGS, _INDEX_ARGS = struct_named("TopKArgs"), struct_named("IndexArgs")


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


def _top_k(
    ctx: ExecContext,
    scores: Array,
    lens: Array | None,
    out: Array,
    pool: Pool | None = None,
    table: Array | None = None,
    sequences: Array | None = None,
) -> None:
    """With a pool, its table and each row's sequence, the result is slots instead of positions."""
    (count, width), kernels = scores.shape, top_k_module(loader.target_of(ctx.device), scores.dtype)
    args = _TOP_K_ARGS(
        scores=views.matrix(scores),
        lens=views.integers(lens),
        out=out,
        table=views.table(table),
        sequences=sequences,
        pages=pool.num_pages if pool else 0,
        page_size=pool.page_size if pool else 0,
        width=width,
        k=out.shape[1],
    )
    clusters.launch(ctx, kernels, "top_k", count, width * ITEM_BYTES[scores.dtype], args)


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
    ctx: ExecContext, q: Array, weights: Array, pool: Pool, metadata: AttentionMetadata, out: Array
) -> None:
    """Scores are made and used a piece of queries at a time, each with room for all that the table can hold."""
    tokens, heads, _ = q.shape
    check_keys(pool, q.dtype, heads)
    if not inputs.count_rows(tokens, 1, "q") * out.shape[1]:
        return
    batch, longest = metadata.block_table.shape[0], checks.table_capacity(metadata.block_table, pool.page_size)
    kernels = scores_module(loader.target_of(ctx.device), RowType.of(pool), q.dtype, heads)
    kernel, queries = kernels.kernel("index_scores", ctx.device), kernels.parameters["QUERIES"]
    pitch = max(-(-longest // 4) * 4, 4)
    step = min(max(SCORE_BYTES // (4 * pitch), 1), tokens)
    scores, lens, sequences = ctx.empty((step, pitch), "float32"), *(ctx.empty((step,), "int32") for _ in range(2))
    q, weights = inputs.rows(ctx, q), clusters.rows(ctx, weights)
    table, seq_lens, cu_q_lens, tree_mask = inputs.integers(ctx, *metadata)

    for first in range(0, tokens, step):
        end = min(first + step, tokens)
        runs = -(-(end - first) // queries)
        # Spans are as long as leaves each multiprocessor several blocks, since each block loads its queries anew.
        span = THREADS * min(max(runs * pitch // (THREADS * 8 * toolkit.multiprocessors(ctx.device)), 1), 16)
        args = _INDEX_ARGS(
            q=views.tensor(q),
            weights=views.matrix(weights),
            table=views.table(table),
            seq_lens=views.integers(seq_lens),
            cu_q_lens=views.integers(cu_q_lens),
            tree_mask=views.integers(tree_mask),
            scores=scores,
            lens=lens,
            sequences=sequences,
            first=first,
            end=end,
            batch=batch,
            queries_each=max(tokens // max(batch, 1), 1),
            longest=longest,
            pitch=pitch,
            span=span,
        )
        kernel.launch(ctx, runs * -(-pitch // span), args=args, pool=views.pool(pool))
        _top_k(ctx, scores[: end - first], lens, out[first:end], pool, table, sequences)
