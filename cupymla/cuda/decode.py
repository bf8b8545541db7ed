"""Launches a decode kernel, followed by decode_combine.cu."""

from __future__ import annotations

import functools
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..runtime import ITEM_BYTES, Array, ExecContext, Integers, Repeat, toolkit
from ..runtime.switches import options
from ..specs import checks
from ..specs.pool import Pool
from . import inputs, merge, tensor_maps
from .decode_kernels import FLOAT32, HOPPER, MOST_PIECES, PORTABLE, Variant, check_widths, choose, takes
from .jit import loader
from .jit.loader import Block, Kernel
from .pool import describe

__all__ = ["FLOAT32", "HOPPER", "PORTABLE", "check_widths", "choose", "decode", "decode_on_prefix", "takes"]

# DecodeArgs. Each array is its address, then the rest of its Tensor, BlockTable or Integers as bytes.
_ARGUMENTS = loader.Arguments(f"{'q16s' * 3} 2q q32s {'q16s' * 3} 36s f", blocks=2)
_PART_BYTES = 32
_DOUBLING = 1.7
"""What a variant's pass over a sequence costs, beside that of the one with half its rows."""
LEAST_SAVING = 2**15
"""Tokens that need not be read again, for a shared prefix to pay for its three further kernels."""
_BUSY_ROWS = 128
"""With so many query rows a sequence the tensor cores set the pace, and reading less gains nothing."""


@dataclass(slots=True)
class _Launch:
    attend: Kernel
    combine: Kernel
    blocks: int
    rows: int
    partials: int
    """Rows of the workspace that the blocks' slots take."""


@dataclass(slots=True)
class _Route:
    """All that calls on one pool with one dtype share."""

    launches: list[_Launch]
    pool: Block
    maps: Block

    def cheapest(self, rows: int) -> _Launch:
        """For sequences of this many query rows."""
        costs = [-(-rows // each.rows) * _DOUBLING**index for index, each in enumerate(self.launches)]
        if rows > self.launches[0].rows:  # on Hopper several passes of the first are never the quickest
            costs[0] *= 1.5
        return self.launches[costs.index(min(costs))]


def _load(variant: Variant, device: int) -> _Launch:
    name, parameters = variant.attend.name, variant.attend.parameters
    attend = variant.attend.kernel(name, device)
    blocks = toolkit.multiprocessors(device) * (1 if "sm90" in name else min(attend.blocks_per_multiprocessor(), 2))
    blocks -= blocks % parameters["CLUSTER"]
    combine = variant.combine.kernel("decode_combine", device)
    return _Launch(attend, combine, blocks, variant.rows, 2 * blocks * parameters["ROWS"])


def _route(device: int, pool: Pool, dtype: str, alignment: int, sparse: bool, fp8_queries: bool) -> _Route:
    """Builds every variant now, so that no later batch has to wait for the compiler."""
    kind, (_, pool_struct) = (
        choose(loader.target_of(device), pool, dtype, alignment, sparse, fp8_queries),
        describe(pool),
    )
    choices = kind.variants()
    loader.build_together(*{module for variant in choices for module in variant})
    by_tma = kind.name == HOPPER and not kind.by_rows
    maps = tensor_maps.pool_maps(pool) if by_tma else Block(bytes(448))  # which is not read
    return _Route([_load(variant, device) for variant in choices], pool_struct, maps)


class Call:
    """A decode, ready but for its addresses and its scale."""

    repeat: Repeat
    """Given to a call that is kept."""

    def __init__(
        self, route: _Route, launch: _Launch, fields: list[tuple[int, ...]], sizes: tuple[int, ...], row_bytes: int
    ) -> None:
        """`sizes` are DecodeArgs' from `batch` to `partials`."""
        self._launch = launch
        self.workspace_bytes = sizes[-1] * (row_bytes + 4) + 2 * launch.blocks * _PART_BYTES
        self._pool, self._maps = route.pool.address, route.maps.address
        self._layouts = [struct.pack(f"{len(each) - 1}q", *each[1:]) for each in fields]
        self._sizes = struct.pack("9i", *sizes)

    def launch(self, stream: int, addresses: list[int], lse: int, workspace: int, scale: float) -> None:
        """`addresses` are those of q_latent, q_rope, the table, seq_lens, cu_q_lens, tree_mask and out."""
        q, rope, table, lens, totals, masks, out = addresses
        q_rest, rope_rest, table_rest, lens_rest, totals_rest, masks_rest, out_rest = self._layouts
        _ARGUMENTS.write(
            self._pool, self._maps, q, q_rest, rope, rope_rest, out, out_rest, lse, workspace,
            table, table_rest, lens, lens_rest, totals, totals_rest, masks, masks_rest, self._sizes, scale,
        )  # fmt: skip
        launch, arguments = self._launch, _ARGUMENTS.address
        launch.attend.launch(stream, launch.blocks, arguments)
        launch.combine.launch(stream, launch.blocks, arguments)

    def again(self, sources: tuple[Any, ...], addresses: list[int], scale: float) -> tuple[Any, Any] | None:
        """(out, lse) for arrays of the same layouts, or None if the short cut cannot be taken now."""
        prepared, out = self.repeat.prepare(addresses, self.workspace_bytes), sources[-1]
        if prepared is None:
            return None
        new_out, new_lse = self.repeat.makers
        if out is None:
            out, addresses[6] = new_out()
        lse, lse_address = new_lse()
        self.launch(prepared[0], addresses, lse_address, prepared[1], scale)
        self.repeat.finish(sources, prepared[0])
        return out, lse


def _pieces(tokens: int, heads: int, longest: int) -> tuple[int, int]:
    """The least tokens in a fixed piece, so that its result is small beside them; and the rows of all results."""
    piece = min(max(-(-heads // 4) * 64, 512), 2048)
    partials = -(-min(-(-longest // piece), MOST_PIECES) * tokens * heads // 8) * 8 if longest > piece else 0
    if partials >= 2**31:
        raise ValueError(
            f"q_latent: expected under 2**26 tokens times heads if batch_invariant, got {tokens} x {heads}"
        )
    return piece, partials


def decode(
    ctx: ExecContext,
    q_latent: Array,
    q_rope: Array,
    pool: Pool,
    table: Integers,
    seq_lens: Integers | None,
    cu_q_lens: Integers | None,
    tree_mask: Integers | None,
    scale: float,
    causal: bool,
    out: Array,
    lse: Array,
    *,
    invariant: bool = False,
    fp8_queries: bool = False,
    skipped: int = 0,
    sparse: bool = False,
) -> Call | None:
    """Returns the call if it read every array where the caller has it, so that it can be repeated.

    Without `seq_lens` the sequences fill the table; if `sparse`, with each query's slots. `skipped` tokens of each
    sequence lie before the table's first column, and are not attended.
    """
    (tokens, heads), batch = lse.shape, table.shape[0]
    if sparse and pool.num_pages * pool.page_size >= 2**32:
        raise ValueError(f"cache: expected under 2**32 slots on a GPU, got {pool.num_pages} x {pool.page_size}")
    if not inputs.count_rows(tokens, heads, "q_latent"):
        return None
    key = out.dtype, out.alignment, options.portable, sparse, fp8_queries
    if key not in pool.prepared:
        pool.prepared[key] = _route(ctx.device, pool, out.dtype, out.alignment, sparse, fp8_queries)
    route: _Route = pool.prepared[key]
    launch = route.cheapest(heads if invariant else -(-tokens * heads // (batch or 1)))
    longest = min(checks.table_capacity(table, 1 if sparse else pool.page_size), checks.LONGEST - skipped)
    piece, partials = _pieces(tokens, heads, longest) if invariant else (0, launch.partials)

    given = q_latent, q_rope, table, seq_lens, cu_q_lens, tree_mask, out
    tensors = [inputs.tensor(each) for each in (inputs.rows(ctx, q_latent), inputs.rows(ctx, q_rope), out)]
    fields = [*tensors[:2], *inputs.integers(ctx, table, seq_lens, cu_q_lens, tree_mask), tensors[2]]
    sizes = batch, tokens, heads, causal, tokens // (batch or 1), longest, skipped, piece, partials
    call = Call(route, launch, fields, sizes, pool.latent_dim * ITEM_BYTES[out.dtype])
    addresses = [each[0] for each in fields]
    call.launch(ctx.stream, addresses, lse.ptr, ctx.workspace(call.workspace_bytes), scale)
    return call if addresses == [each.ptr if isinstance(each, Array) else 0 for each in given] else None


def decode_on_prefix(
    ctx: ExecContext,
    q_latent: Array,
    q_rope: Array,
    pool: Pool,
    table: Integers,
    seq_lens: Integers,
    cu_q_lens: Integers | None,
    tree_mask: Integers | None,
    scale: float,
    causal: bool,
    out: Array,
    lse: Array,
    *,
    prefix: int,
    fp8_queries: bool,
) -> None:
    """All queries attend to the first `prefix` tokens as if of one sequence, and each sequence to the rest alone."""
    batch, pages, rest = table.shape[0], prefix // pool.page_size, (seq_lens, cu_q_lens, tree_mask, scale, causal)
    attend = functools.partial(decode, ctx, q_latent, q_rope, pool, fp8_queries=fp8_queries)
    merging = merge.module(loader.target_of(ctx.device), pool.latent_dim, (out.dtype,) * 3, out.alignment)
    merging.kernel("merge", ctx.device)  # now, so that no later batch has to wait for the compiler
    if (batch - 1) * pages * pool.page_size < LEAST_SAVING or lse.shape[0] * lse.shape[1] >= _BUSY_ROWS * batch:
        attend(table, *rest, out, lse)
        return
    table = ctx.upload([table])[0] if isinstance(table, np.ndarray) else table
    front = ctx.empty(out.shape, out.dtype), ctx.empty(lse.shape, "float32")
    attend(table[:1].narrowed(1, 0, pages), None, None, None, scale, False, *front)
    attend(table.narrowed(1, pages, table.shape[1] - pages), *rest, out, lse, skipped=pages * pool.page_size)
    merge.merge_states(ctx, out, lse, *front, cu_q_lens, None, out, lse)
