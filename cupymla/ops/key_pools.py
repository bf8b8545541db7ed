"""Index keys that each stand for a pool of adjacent tokens. The arguments have been checked.

Their cache has a row for each token, with its key as the latent and its logits in the place of the rope. Only a pool's
last token has the pooled key instead of its own. So nothing that a shortened sequence needs is ever overwritten, and
pages can be shared, copied and cut like any others.
"""

from __future__ import annotations

from dataclasses import replace

from ..cuda import key_pools as cuda
from ..reference import key_pools as reference
from ..runtime import Array, ExecContext, Integers
from ..specs.pool import Pool


def close(ctx: ExecContext, keys: Pool, bias: Array, slots: Integers) -> None:
    """Pools the keys of each pool that ends at one of these slots. `bias` is float32 [tokens of a pool, width]."""
    if ctx.on_host:
        reference.close(keys, bias, slots)
    else:
        cuda.close(ctx, keys, bias, slots)


def pooled(keys: Pool, size: int) -> Pool:
    """A view of the pooled keys alone, which does not keep the memory alive."""

    def last_rows(part: Array) -> Array:
        return replace(part.split(1, keys.page_size // size).at(2, size - 1), owner=None, lease=None)

    latent, rope, scales = map(last_rows, (keys.latent, keys.rope.narrowed(2, 0, 0), keys.scales))
    return Pool(keys.format, latent, rope, scales, keys.dtype, keys.scale, size, keys.page_size)


def list_tokens(ctx: ExecContext, keys: Pool, chosen: Array, slots: Integers, size: int, tail: int) -> Array:
    """The slots of `tail` tokens of each query's open pool, and then of all tokens of its `chosen` pooled keys."""
    out = ctx.empty((chosen.shape[0], tail + chosen.shape[1] * size), "int32")
    if ctx.on_host:
        reference.list_tokens(chosen.numpy(), slots, size, out.numpy())
    else:
        cuda.list_tokens(ctx, keys, chosen, slots, size, out)
    return out
