"""Launches top_k.cu and the indexer's kernels of scores. Sparse attention itself is a variant of decode."""

from __future__ import annotations

from ..runtime import ITEM_BYTES, Array, ExecContext, Integers, toolkit
from ..specs import checks
from ..specs.metadata import AttentionMetadata
from ..specs.pool import Pool
from . import inputs, tensor_maps, views
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import struct_named
from .row_type import RowType

SCORE_BYTES = 256 << 20
"""Of one piece of queries."""
THREADS = 256
_TILE_KEYS = 64
_PIECE_TOKENS = 4096
"""Hopper's kernel plans its work in shared memory, for up to so many."""
_LEAST_PART = 4096
"""Scores for a block of top_k.cu. With fewer, a larger cluster costs more than it saves."""
_TOP_K_ARGS, _INDEX_ARGS = struct_named("TopKArgs"), struct_named("IndexArgs")


def top_k_module(target: Target, dtype: str = "float32") -> Module:
    return loader.module("sparse/top_k.cu", target, T=dtype, THREADS=512, MOST_BLOCKS=8 if target.hopper else 1)


def _query_bytes(width: int, dtype: str, heads: int) -> int:
    return -(-heads // 8) * 8 * (-(-width // 32) * 32 * max(ITEM_BYTES[dtype], 2) + 4)


def scores_module(
    target: Target, row: RowType, dtype: str = "bfloat16", heads: int = 64, fp8_queries: bool = False,
    tokens_per_key: int = 1,
) -> Module:  # fmt: skip
    shared, key_bytes = {**row.parameters(), "T": dtype, "HEADS": heads}, ITEM_BYTES[row.latent]
    shared |= {"TOKENS_PER_KEY": tokens_per_key} if tokens_per_key > 1 else {}
    types_fit = dtype != "float32" and (key_bytes == 1 or row.latent == dtype) and row.group in (0, 128)
    if target.hopper and types_fit and row.latent_dim == 128 and heads <= 128 and row.alignment >= 4:
        rounds = fp8_queries and ITEM_BYTES[dtype] == 2
        stages, query_bytes = 12 // key_bytes, 1 if rounds else ITEM_BYTES[dtype]
        size = stages * _TILE_KEYS * (128 * key_bytes + 4) + 3 * 128 * 128 * query_bytes + 4 * _PIECE_TOKENS + 3072
        return loader.module(
            "sparse/index_scores_sm90.cu", target, **shared, FP8_QUERIES=int(rounds), STAGES=stages,
            MOST_TOKENS=_PIECE_TOKENS, THREADS=512, SHARED_BYTES=size,
        )  # fmt: skip
    size = _query_bytes(row.latent_dim, dtype, heads)
    queries = min(loader.PORTABLE_SHARED_BYTES // size, 8)
    return loader.module(
        "sparse/index_scores.cu", target, **shared, QUERIES=queries, THREADS=THREADS, SHARED_BYTES=queries * size
    )


DEFAULT = top_k_module(Target()), *(scores_module(Target(portable=each), RowType(128, 0)) for each in (False, True))


def _top_k_blocks(rows: int, width: int, held: int, room: int, most: int) -> int:
    """For each row: enough to hold it in registers, up to four, and more while the GPU has `room` for them."""
    blocks = 1
    while 2 * blocks <= most and (
        (blocks < 4 and width > blocks * held) or (2 * blocks * rows <= room and width >= 2 * blocks * _LEAST_PART)
    ):
        blocks *= 2
    return blocks


def _top_k(
    ctx: ExecContext,
    scores: Array,
    lens: Array | None,
    out: Array,
    pool: Pool | None = None,
    table: Array | None = None,
    sequences: Array | None = None,
    skips_nan: bool = False,
) -> None:
    """With a pool, its table and each row's sequence, the result is slots instead of positions."""
    (count, width), kernels = scores.shape, top_k_module(loader.target_of(ctx.device), scores.dtype)
    kernel = kernels.kernel("top_k", ctx.device)
    held, room = 32 * kernel.threads, toolkit.multiprocessors(ctx.device)
    blocks = _top_k_blocks(count, width, held, room, min(kernels.parameters["MOST_BLOCKS"], kernel.largest_cluster))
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
        skips_nan=skips_nan,
        unshared=held if count * blocks > room else 2 * _LEAST_PART,
    )
    kernel.launch(ctx, count * blocks, cluster=blocks, args=args)


def select_top_k(ctx: ExecContext, scores: Array, lens: Integers | None, out: Array) -> None:
    if max(scores.shape[1], out.shape[1]) > checks.LONGEST:
        raise ValueError(f"scores and k: expected at most 2**30 on a GPU, got {scores.shape[1]} and {out.shape[1]}")
    if 0 not in out.shape:
        _top_k(ctx, inputs.long_rows(ctx, scores), inputs.integers(ctx, lens)[0], out)


def check_keys(pool: Pool, dtype: str, heads: int) -> None:
    width = pool.latent_dim
    if width % 8 or width > 256 or _query_bytes(width, dtype, heads) > loader.PORTABLE_SHARED_BYTES:
        raise ValueError(
            f"q: expected keys of a multiple of 8 up to 256, and at most 96 KB a query, on a GPU, got {heads} x {width}"
        )
    if pool.num_pages * pool.page_size >= 2**31:
        raise ValueError(f"cache: expected under 2**31 slots, got {pool.num_pages} x {pool.page_size}")


def select_slots(
    ctx: ExecContext, q: Array, weights: Array, pool: Pool, metadata: AttentionMetadata, out: Array, fp8_queries: bool
) -> None:
    """Scores are made and used a piece of queries at a time, each with room for all that the table can hold."""
    tokens, heads, _ = q.shape
    check_keys(pool, q.dtype, heads)
    if not inputs.count_rows(tokens, 1, "q") * out.shape[1]:
        return
    batch = metadata.block_table.shape[0]
    longest = pool.rows_of(checks.table_capacity(metadata.block_table, pool.page_tokens))
    target = loader.target_of(ctx.device)
    kernels = scores_module(target, RowType.of(pool), q.dtype, heads, fp8_queries, pool.tokens_per_row)
    kernel, pitch = kernels.kernel(kernels.name, ctx.device), max(-(-longest // 32) * 32, 32)
    step = min(max(SCORE_BYTES // (4 * pitch), 1), _PIECE_TOKENS, tokens)
    scores, lens, sequences = ctx.empty((step, pitch), "float32"), *(ctx.empty((step,), "int32") for _ in range(2))
    q, weights = inputs.rows(ctx, q), inputs.long_rows(ctx, weights)
    table, seq_lens, cu_q_lens, tree_mask = inputs.integers(ctx, *metadata)
    maps = {} if "QUERIES" in kernels.parameters else {"pages": tensor_maps.key_pages(pool, _TILE_KEYS)}

    for first in range(0, tokens, step):
        end = min(first + step, tokens)
        blocks, span = toolkit.multiprocessors(ctx.device), 0
        if queries := kernels.parameters.get("QUERIES"):  # the portable kernel, which is not persistent
            # Spans are as long as leaves each multiprocessor several blocks, since each block loads its queries anew.
            runs = -(-(end - first) // queries)
            span = THREADS * min(max(runs * pitch // (THREADS * 8 * blocks), 1), 16)
            blocks = runs * -(-pitch // span)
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
        kernel.launch(ctx, blocks, cluster=1, args=args, pool=views.pool(pool), **maps)
        _top_k(ctx, scores[: end - first], lens, out[first:end], pool, table, sequences, tree_mask is not None)
