"""Attention of a few new tokens over the paged cache, in the absorbed form."""

from __future__ import annotations

from typing import Any

from .. import arrays, checks
from ..arrays import Integers, Repeat, Side
from ..blocks import LARGEST_TREE
from ..cache import PagedCache, pool_of
from ..cuda import decode as cuda
from ..pool import Pool
from ..reference import decode as reference
from ..settings import options

_MOST_LAYOUTS = 256


def decode(
    q_latent: Any,
    q_rope: Any,
    cache: PagedCache,
    block_table: Any,
    seq_lens: Any,
    *,
    scale: float,
    cu_q_lens: Any = None,
    causal: bool = True,
    tree_mask: Any = None,
    out: Any = None,
) -> tuple[Any, Any]:
    """softmax(scale * (q_latent . latent + q_rope . rope)) . latent over each sequence's cached rows.

    Args:
        q_latent: [T, H, latent], the new tokens of all sequences, packed in order.
        q_rope: [T, H, rope]; may be None if the cache has no rope part.
        cache: holds the new tokens already.
        block_table: [B, pages], each sequence's pages.
        seq_lens: [B], the new tokens included.
        scale: of the scores.
        cu_q_lens: [B + 1] running totals of new tokens; by default each sequence has T / B.
            Tokens past the last total see no key.
        causal: of n queries on L keys, query j sees keys 0 to L - n + j.
        tree_mask: [T] masks of 64 bits that replace `causal`: a query sees every older key, and
            its sequence's new token i if bit i is set.
        out: [T, H, latent], written in place.

    Returns:
        `out` in the queries' dtype, and float32 `lse [T, H]`, the natural log of the sum of
        exp(scale * score). A query that sees no key gives 0 and -inf.
    """
    pool, scale, causal = pool_of(cache), checks.real(scale, "scale"), bool(causal) and tree_mask is None
    layouts, addresses = arrays.glance(q_latent, q_rope, block_table, seq_lens, cu_q_lens, tree_mask, out)
    key = (layouts, causal, options.portable) if layouts and not options.debug else None
    if (earlier := pool.decodes.get(key)) and (results := earlier.again(addresses, scale, out)):
        return results  # type: ignore[no-any-return]

    q = checks.floats(q_latent, "q_latent", ("tokens", "heads", pool.latent_dim))
    rope = checks.rope_part(q_rope, "q_rope", q, pool.rope_dim)
    given = checks.output(out, "out", q.dtype, q.shape)
    table = arrays.integers(block_table, "block_table", 2, lenient=True)
    lens = arrays.integers(seq_lens, "seq_lens")
    totals = None if cu_q_lens is None else arrays.integers(cu_q_lens, "cu_q_lens")
    masks = None if tree_mask is None else arrays.bit_masks(tree_mask, "tree_mask")

    side = Side(
        {
            "q_latent": q,
            "q_rope": rope,
            "cache": pool.latent,
            "out": given,
            "block_table": table,
            "seq_lens": lens,
            "cu_q_lens": totals,
            "tree_mask": masks,
        }
    )
    with side:
        check_metadata(side, pool, q.shape[0], table, lens, totals, masks)
        result = given or side.empty(q.shape, q.dtype)
        lse = side.empty(q.shape[:2], "float32")
        if side.on_host:
            reference.decode(
                q.numpy(), rope.numpy(), pool, table, lens, totals, masks, scale, causal, result.numpy(), lse.numpy()
            )
        else:
            call = cuda.decode(side, q, rope, pool, table, lens, totals, masks, scale, causal, result, lse)
            if call and key and not earlier:
                if len(pool.decodes) >= _MOST_LAYOUTS:
                    pool.decodes.clear()
                call.repeat, pool.decodes[key] = Repeat(side, result, lse), call
        return out if given else side.result(result), side.result(lse)


def check_metadata(
    side: Side,
    pool: Pool,
    tokens: int,
    table: Integers,
    lens: Integers,
    totals: Integers | None,
    masks: Integers | None,
    name: str = "q_latent",
) -> None:
    batch = checks.batch(table, lens, totals)
    if totals is None:
        if tokens % batch if batch else tokens:
            raise ValueError(
                f"{name}: expected as many tokens for each of {batch} sequences, or cu_q_lens, got {tokens}"
            )
        most_queries = tokens // batch if batch else 0
    else:
        values = checks.known(side, totals, "cu_q_lens")
        most_queries = 0 if values is None else checks.totals(values, "cu_q_lens", tokens).max(initial=0)
    if masks is not None:
        checks.shape(masks, "tree_mask", (tokens,))
        if most_queries > LARGEST_TREE:
            raise ValueError(f"tree_mask: expected at most {LARGEST_TREE} new tokens a sequence, got {most_queries}")
    checks.sequences(side, table, lens, pool.page_size, pool.num_pages)
