"""The steps of a layer that keeps a state. They have no public names, and their arguments have been checked."""

from __future__ import annotations

from ..cuda import rings as cuda
from ..cuda.sparse_decode import normalises_queries
from ..reference import rings as reference
from ..runtime import Array, ExecContext, Integers
from ..specs import checks
from ..specs import pool as pools
from ..specs.metadata import Selection
from ..specs.pool import Pool
from ..specs.projections import Rotary
from ..specs.rings import AllPooled, Pooling, Sequences, Window, WindowInputs


def check_limits(ctx: ExecContext, written: list[Pool], rotated: int, rank: int) -> None:
    if not ctx.on_host:
        cuda.check_limits(written, rotated, rank)


def rotate_heads(
    ctx: ExecContext, heads: Array, rotary: Rotary, positions: Integers, sign: int = 1, eps: float | None = None
) -> None:
    """Rotates the last columns of dense `heads [T, H, width]` in place; with `eps`, after a plain RMSNorm."""
    if ctx.on_host:
        reference.rotate_heads(heads.numpy(), rotary, positions, sign, eps)
    elif heads.shape[0]:
        cuda.rotate_heads(ctx, heads, rotary, positions, sign, eps)


def attention_normalises(ctx: ExecContext, q: Array, seen: list[Selection], rotary: Rotary) -> bool:
    """Whether the queries' RMSNorm can be left to attention, after their RoPE."""
    return not ctx.on_host and rotary.amplitude == 1 and normalises_queries(ctx, q, seen)


def compress(
    ctx: ExecContext, values: Array, logits: Array, pooling: Pooling, dtype: str, ring: Pool, pool: Pool,
    sequences: Sequences,
) -> None:  # fmt: skip
    """Keeps the tokens' values and logits in the ring. Each group that ends gives a row, rounded to `dtype`.

    It must come straight after `window_rows` or another `compress`, since on a GPU they all run at once.
    """
    if ctx.on_host:
        reference.compress(values.numpy(), logits.numpy(), pooling, dtype, ring, pool, sequences)
    elif values.shape[0]:
        cuda.compress(ctx, values, logits, pooling, dtype, ring, pool, sequences)


def window_rows(
    ctx: ExecContext, given: WindowInputs, ring: Pool, reach: int, fits: bool, paged: Pool, lists_paged: bool,
    sequences: Sequences,
) -> list[Selection]:  # fmt: skip
    """Caches the new rows. Gives each token's window, and if it `lists_paged` all the compressed rows that it sees.

    `fits` says that no sequence has more new tokens than the ring has room for beyond its `reach`.
    """
    tokens, pooled = given.c.shape[0], None
    scratch = None if fits else pools.scratch(ctx, ring, tokens + reach * sequences.seq_lens.shape[0])
    window = Window(ring, reach, scratch, ctx.empty((tokens, reach + 1), "int32"))
    if lists_paged:
        most = max(paged.rows_of(checks.table_capacity(sequences.block_table, paged.page_tokens)), 1)
        pooled = AllPooled(paged, ctx.empty((tokens, most), "int32"), ctx.empty((tokens,), "int32"))
    if ctx.on_host:
        reference.window_rows(given, window, pooled, sequences)
    elif tokens:
        cuda.window_rows(ctx, given, window, pooled, sequences, paged.page_tokens)
    found = [selection(ctx, scratch or ring, window.slots)]
    return [*found, selection(ctx, *pooled)] if pooled else found


def selection(ctx: ExecContext, pool: Pool, slots: Array, lens: Array | None = None) -> Selection:
    """Of arrays that this call made."""
    return Selection(pool, slots.numpy(), lens and lens.numpy()) if ctx.on_host else Selection(pool, slots, lens)
