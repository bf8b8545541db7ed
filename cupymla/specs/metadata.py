"""Which keys a step's queries see: the metadata of `decode`, `select_slots` and a layer, and its checks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .. import runtime
from ..runtime import Array, ExecContext, Integers
from . import checks
from .pool import Pool
from .trees import LARGEST_TREE


class DecodeArrays(NamedTuple):
    """The queries of a dense or sparse decode, and its results."""

    q_latent: Array
    q_rope: Array
    out: Array
    lse: Array
    sinks: Array | None = None
    """A float32 logit for each head, which joins the softmax's denominator."""
    max_logits: Array | None = None
    """Sparse only, on a cache of the queries' dtype: each row's largest scaled score, shaped like `lse`."""
    as_flash_mla: bool = False
    """Whether to follow FlashMLA: `lse` leaves the sinks out and is +inf for a row that sees no key, and the partial
    results of splits are kept in float32."""
    query_eps: float = 0.0
    """Sparse only, and only where `normalises_queries`: that of an RMSNorm of the queries, which has no weights."""


class Selection(NamedTuple):
    """The rows of one cache that each query of a sparse decode attends to."""

    pool: Pool
    slots: Integers
    """[tokens, k]. Those that lie outside the pool are skipped."""
    lens: Integers | None = None
    """How many leading slots count. If there are n tokens for each entry, n adjacent tokens share it."""


class AttentionMetadata(NamedTuple):
    block_table: Integers
    seq_lens: Integers
    cu_q_lens: Integers | None
    tree_mask: Integers | None

    @classmethod
    def read(cls, block_table: object, seq_lens: object, cu_q_lens: object, tree_mask: object) -> AttentionMetadata:
        return cls(
            runtime.integers(block_table, "block_table", 2, lenient=True),
            runtime.integers(seq_lens, "seq_lens"),
            None if cu_q_lens is None else runtime.integers(cu_q_lens, "cu_q_lens"),
            None if tree_mask is None else runtime.bit_masks(tree_mask, "tree_mask"),
        )

    def check_shapes(self, tokens: int, name: str) -> None:
        """For that many tokens in the argument `name`. No value is read."""
        batch = checks.batch(self.block_table, self.seq_lens, self.cu_q_lens)
        if self.cu_q_lens is None and (tokens % batch if batch else tokens):
            raise ValueError(
                f"{name}: expected as many tokens for each of {batch} sequences, or cu_q_lens, got {tokens}"
            )
        if self.tree_mask is not None:
            checks.shape(self.tree_mask, "tree_mask", (tokens,))
            if self.cu_q_lens is None:
                _check_tree(tokens // max(batch, 1))

    def check_values(self, ctx: ExecContext, pool: Pool, tokens: int) -> None:
        """As far as they are known, once the shapes have passed."""
        if (new := self._new_tokens(ctx, tokens)) is not None and self.tree_mask is not None:
            _check_tree(new.max(initial=0))
        checks.sequences(ctx, self.block_table, self.seq_lens, pool.page_size, pool.num_pages)

    def check_prefix(self, ctx: ExecContext, pool: Pool, tokens: int, prefix: int) -> None:
        """The first sequence, and every one that has queries, must start with the same `prefix` older tokens."""

        def at_most(limit: int, why: str) -> None:
            if prefix > limit:
                raise ValueError(f"shared_prefix: expected at most {limit}, {why}, got {prefix}")

        at_most(checks.table_capacity(self.block_table, pool.page_size), "what a row of block_table holds")
        new = self._new_tokens(ctx, tokens)
        if new is None or not new.size:
            return
        rows = np.union1d([0], np.flatnonzero(new))
        if (lengths := checks.known(ctx, self.seq_lens, "seq_lens")) is not None:
            at_most((lengths - new)[rows].min(), "the fewest tokens before new ones")
        if (table := checks.known(ctx, self.block_table, "block_table")) is not None:
            pages = table[rows, : prefix // pool.page_size]
            for column, row in np.argwhere((pages != pages[0]).T)[:1]:
                at_most(column * pool.page_size, f"where sequences 0 and {rows[row]} part")

    def check_groups(self, ctx: ExecContext, pool: Pool, tokens: int, groups: Integers) -> None:
        """Each sequence must start with the same older tokens as its group's leader, which leads itself."""
        if (values := checks.known(ctx, groups, "prefix_groups")) is None:
            return
        leaders, shared = values.reshape(-1, 2).T
        checks.within(leaders, "prefix_groups", -1, len(leaders) - 1, "a row of the batch, for a leader")
        new, lengths = self._new_tokens(ctx, tokens), checks.known(ctx, self.seq_lens, "seq_lens")
        table = checks.known(ctx, self.block_table, "block_table")
        for row in np.flatnonzero(leaders >= 0):
            leader, pages = leaders[row], slice(max(shared[row], 0) // pool.page_size)
            if (leaders[leader], shared[leader]) != (leader, shared[row]) or shared[row] < 0:
                raise ValueError(
                    f"prefix_groups: expected the same entry for sequence {row} as for its leader {leader}"
                )
            if new is not None and lengths is not None and shared[row] > (older := lengths[row] - new[row]):
                raise ValueError(
                    f"prefix_groups: expected at most the {older} older tokens of sequence {row}, got {shared[row]}"
                )
            if table is not None and (table[row, pages] != table[leader, pages]).any():
                raise ValueError(f"prefix_groups: expected sequences {leader} and {row} to share {shared[row]} tokens")

    def _new_tokens(self, ctx: ExecContext, tokens: int) -> np.ndarray | None:
        if self.cu_q_lens is None:
            batch = self.seq_lens.shape[0]
            return np.full(batch, tokens // max(batch, 1))
        totals = checks.known(ctx, self.cu_q_lens, "cu_q_lens")
        return None if totals is None else checks.totals(totals, "cu_q_lens", tokens)


def read_prefix_groups(groups: object, batch: int) -> Integers | None:
    if groups is None:
        return None
    checks.shape(values := runtime.integers(groups, "prefix_groups"), "prefix_groups", (2 * batch,))
    return values


def _check_tree(new_tokens: int) -> None:
    if new_tokens > LARGEST_TREE:
        raise ValueError(f"tree_mask: expected at most {LARGEST_TREE} new tokens a sequence, got {new_tokens}")
