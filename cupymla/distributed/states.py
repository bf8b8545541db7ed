"""Attention over keys that lie on several ranks: each attends to its own, and the states are merged."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import cupymla

from .. import runtime
from ..kvcache.cache import pool_of
from ..runtime import ExecContext
from ..specs import checks
from ..specs.metadata import AttentionMetadata
from ..specs.trees import LARGEST_TREE
from .groups import as_tensor, place_in, require_tensor
from .pages import SpreadCache, spread


def merge_ranks(out: Tensor, lse: Tensor, group: Any = None) -> tuple[Tensor, Tensor]:
    """`merge_states` over the ranks, which attended the same queries to disjoint keys. Every rank gets the result.

    `out` is [T, H, D] and `lse` float32 [T, H]. Where `lse` is -inf, `out` may hold anything. Sums run in float32.
    """
    require_tensor(out, "out")
    require_tensor(lse, "lse")
    values = checks.floats(out, "out", ("tokens", "heads", "width"))
    ExecContext({"out": values, "lse": checks.floats(lse, "lse", values.shape[:2], "float32")})  # both on one device
    out, lse = out.detach(), lse.detach()
    everyone = lse.new_empty((place_in(group)[1], *lse.shape))
    dist.all_gather(list(everyone), lse.contiguous(), group)
    total = everyone.logsumexp(0)
    share = torch.where((lse == -torch.inf)[..., None], 0, (lse - total).exp()[..., None] * out).contiguous()
    dist.all_reduce(share, group=group)
    return share.to(out.dtype), total


def decode(
    q_latent: Tensor, q_rope: Tensor | None, cache: SpreadCache, block_table: Any, seq_lens: Any, *, scale: float,
    cu_q_lens: Any = None, causal: bool = True, tree_mask: Any = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`cupymla.decode` on a `SpreadCache`. The table lists wide pages, and the lengths are those of whole sequences."""
    require_tensor(q_latent, "q_latent")
    q = checks.floats(q_latent, "q_latent", ("tokens", "heads", spread(cache).local.latent_dim))
    sources = block_table, seq_lens, cu_q_lens, tree_mask
    checked = AttentionMetadata.read(*sources)
    with ExecContext({"q_latent": q, "cache": pool_of(cache.local).latent, **checked._asdict()}) as ctx:
        # On whole sequences, so that all ranks raise or none does.
        wide: Any = SimpleNamespace(page_size=cache.page_size, num_pages=cache.local.num_pages)
        checked.check_shapes(q.shape[0], "q_latent")
        checked.check_values(ctx, wide, q.shape[0])

    device = q_latent.device if any(isinstance(each, runtime.Array) for each in checked) else "cpu"
    table, lens, totals, masks = (
        None if each is None else as_tensor(each, source).to(device)
        for each, source in zip(checked, sources, strict=True)
    )
    tokens, batch = q.shape[0], checked[1].shape[0]
    if batch and tokens and (masks is not None or (causal and (totals is not None or tokens > batch))):
        if totals is None:
            totals = torch.arange(batch + 1, device=device) * (tokens // batch)
        if masks is None and tokens > LARGEST_TREE and (cu_q_lens is not None or tokens > batch * LARGEST_TREE):
            table, lens, totals = _in_pieces(table, lens, totals, tokens)
        masks = _local_masks(cache, lens, totals, masks, tokens)
    state = cupymla.decode(
        q_latent,
        q_rope,
        cache.local,
        table,
        cache.held(lens),
        scale=scale,
        cu_q_lens=totals,
        causal=False,
        tree_mask=masks,
    )
    return merge_ranks(*state, cache.group)


def _sequence_of(totals: Tensor, tokens: Tensor) -> Tensor:
    """Padding counts to the last sequence."""
    return torch.searchsorted(totals[1:-1].contiguous(), tokens, right=True)


def _in_pieces(table: Tensor, lens: Tensor, totals: Tensor, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """The same causal step, with sequences cut so that a mask can describe the new tokens of each."""
    cuts = torch.arange(LARGEST_TREE, tokens, LARGEST_TREE, device=totals.device).minimum(totals[-1])
    cuts = torch.cat([totals, cuts]).sort().values
    sequences = _sequence_of(totals, cuts[:-1])
    return table[sequences], (lens - totals[1:])[sequences] + cuts[1:], cuts


def _local_masks(cache: SpreadCache, lens: Tensor, totals: Tensor, masks: Tensor | None, tokens: int) -> Tensor:
    """Masks for this rank's keys, from the caller's, or from None for causal ones.

    A mask speaks of a sequence's last n keys, where n is the number of its queries. Here only some of the new tokens
    are among those: each takes the bit of its place, and the older keys before them are seen.
    """
    query, bits = (torch.arange(count, device=lens.device) for count in (tokens, LARGEST_TREE))
    sequence = _sequence_of(totals, query)
    first, new, length = (each[sequence, None] for each in (totals, totals.diff(), lens))
    keys = length - new + bits
    seen = bits <= query[:, None] - first if masks is None else masks[:, None] >> bits & 1 == 1
    hidden = ~seen & (bits < new) & (keys >= 0) & (cache.rank_of(keys) == cache.rank)
    places = (new - cache.held(length) + cache.held(keys)).clamp(0, LARGEST_TREE - 1)
    return ~(hidden.long() << places).sum(1)
