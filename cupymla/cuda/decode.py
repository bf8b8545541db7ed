"""Chooses and launches a decode kernel, followed by decode_combine.cu."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import checks, toolkit
from ..arrays import ITEM_BYTES, Array, Integers, Repeat, Side
from ..pool import Pool
from ..settings import options
from . import inputs, loader, tensor_maps
from .loader import Block, Kernel, Module, Target
from .pool import RowType, describe

HOPPER, PORTABLE, FLOAT32 = "decode_sm90", "decode", "decode_float32"
# DecodeArgs. Each array is its address, then the rest of its Tensor, BlockTable or Integers as bytes.
_ARGUMENTS = loader.Arguments(f"{'q16s' * 3} 2q q32s {'q16s' * 3} 24s f", blocks=2)


class Variant(NamedTuple):
    """A decode kernel at one size of block, with the combine kernel for its workspace."""

    attend: Module
    combine: Module


class Kind(NamedTuple):
    """All that is settled at compile time."""

    name: str
    target: Target
    row: RowType = RowType()
    dtype: str = "bfloat16"
    alignment: int = 16
    """Of the output."""
    sparse: bool = False
    by_rows: bool = False
    """Whether Hopper's kernel copies each row by itself, and not boxes of pages."""

    def _variant(self, name: str, rows: int, **own: int) -> Variant:
        slot_bytes = -(-(32 + 4 * rows) // 128) * 128 + 4 * rows * self.row.latent_dim
        shared = {"T": self.dtype, "OUT_ALIGN": self.alignment, "ROWS": rows, "SLOT_BYTES": slot_bytes}
        any_pool = RowType(self.row.latent_dim).parameters()
        return Variant(
            loader.module(f"{name}.cu", self.target, **self.row.parameters(), **shared, SPARSE=int(self.sparse), **own),
            loader.module("decode_combine.cu", self.target, **any_pool, **shared, SPARSE=0, THREADS=1024),
        )

    def _portable(self, rows: int) -> Variant:
        row = self.row
        narrow = ITEM_BYTES[row.latent] == 1 and row.latent_dim in (128, 256, 512) and _rope_fits(row, self.dtype, 16)
        narrow, pitch = narrow and row.alignment == 16 and rows == 16, 2 * (row.latent_dim + row.rope_dim) + 16
        if narrow:
            pitch = ((row.latent_dim + row.rope_dim * ITEM_BYTES[row.rope]) // 16 + 1 | 1) * 16
        return self._variant(
            PORTABLE, rows, THREADS=8 * rows, CLUSTER=1, SHARED_BYTES=64 * pitch + 512 * rows, NARROW=int(narrow)
        )

    def variants(self) -> list[Variant]:
        """One for sequences with few query rows, then perhaps one that takes more at once."""
        if self.name == FLOAT32:
            width = self.row.latent_dim + self.row.rope_dim
            return [self._variant(FLOAT32, 16, THREADS=512, CLUSTER=1, SHARED_BYTES=16 * 4 * width)]
        if self.name == PORTABLE:
            return [self._portable(16), self._portable(32)]
        tile, rest, staged = 128 * (self.row.latent_dim + 64), 11 * 1024, self.row.latent != self.dtype
        stages = 2 if staged else min((loader.HOPPER_SHARED_BYTES - rest) // tile, 3 if self.by_rows else 4)
        own = {"STAGES": stages, "BY_ROWS": int(self.by_rows), "STAGED": int(staged)}
        own["SHARED_BYTES"] = (stages + staged) * tile + rest
        lone = self._variant(HOPPER, 64, THREADS=384, CLUSTER=1, **own)
        if self.row.group:
            return [self._variant(HOPPER, 32, THREADS=512, CLUSTER=1, **own), lone]
        return [lone] if self.by_rows else [lone, self._variant(HOPPER, 64, THREADS=384, CLUSTER=2, **own)]


def _rope_fits(row: RowType, dtype: str, narrow_multiple: int) -> bool:
    """Whether the kernels that copy rows as they are stored take the rope."""
    if ITEM_BYTES[row.rope] == 1:
        return row.rope_dim <= 64 and row.rope_dim % narrow_multiple == 0
    return row.rope_dim <= 64 and (row.rope == dtype or not row.rope_dim)


DEFAULT = [
    *Kind(HOPPER, Target()).variants(),
    *Kind(PORTABLE, Target()).variants(),
    *Kind(FLOAT32, Target(), RowType(latent="float32", rope="float32"), "float32").variants(),
]


def takes(pool: Pool) -> bool:
    return pool.latent_dim % 16 == pool.rope_dim % 16 == 0 and pool.latent_dim <= 512 and pool.rope_dim <= 128


def check_widths(pool: Pool) -> None:
    if not takes(pool):
        raise ValueError(
            "cache: expected widths that are multiples of 16, up to 512 + 128, for decode on a GPU, "
            f"got {pool.latent_dim} + {pool.rope_dim}"
        )


def choose(target: Target, pool: Pool, dtype: str, alignment: int = 16, sparse: bool = False) -> Kind:
    """The kernel for queries of `dtype` and an output of that alignment."""
    check_widths(pool)
    row, _ = describe(pool)
    kind = Kind(FLOAT32 if dtype == "float32" else PORTABLE, target, row, dtype, alignment, sparse)
    latent_fits = (ITEM_BYTES[row.latent] == 1 or row.latent == dtype) and row.latent_dim in (256, 512)
    fits = latent_fits and _rope_fits(row, dtype, 32) and row.alignment == alignment == 16
    if kind.name == PORTABLE and target.hopper and fits:
        return kind._replace(name=HOPPER, by_rows=sparse or not tensor_maps.can_describe(pool))
    return kind


@dataclass(slots=True)
class _Launch:
    attend: Kernel
    combine: Kernel
    blocks: int
    workspace_bytes: int


@dataclass(slots=True)
class _Route:
    """All that calls on one pool with one dtype share."""

    narrow: _Launch
    wide: _Launch
    rows: int
    """That the narrow variant takes at once."""
    most_odd_groups: int
    """The wide variant takes such groups in pairs, which wastes too much of an odd number up to this."""
    pool: Block
    maps: Block


def _load(variant: Variant, device: int) -> _Launch:
    name, parameters = variant.attend.file.removesuffix(".cu"), variant.attend.parameters
    attend = variant.attend.kernel(name, device)
    blocks = toolkit.multiprocessors(device) * (1 if name == HOPPER else min(attend.blocks_per_multiprocessor(), 2))
    blocks -= blocks % parameters["CLUSTER"]
    return _Launch(
        attend, variant.combine.kernel("decode_combine", device), blocks, 2 * blocks * parameters["SLOT_BYTES"]
    )


def _route(device: int, pool: Pool, dtype: str, alignment: int, sparse: bool) -> _Route:
    """Builds every variant now, so that no later batch has to wait for the compiler."""
    kind, (_, pool_struct) = choose(loader.target_of(device), pool, dtype, alignment, sparse), describe(pool)
    name, choices = kind.name, kind.variants()
    loader.build_together(*{module for variant in choices for module in variant})
    launches = [_load(variant, device) for variant in choices]
    maps = tensor_maps.pool_maps(pool) if name == HOPPER and not kind.by_rows else pool_struct  # which is not read
    narrow = choices[0].attend.parameters
    return _Route(launches[0], launches[-1], narrow["ROWS"], 1 if narrow.get("STAGED") else 5, pool_struct, maps)


class Call:
    """A decode, ready but for its addresses and its scale."""

    repeat: Repeat
    """Given to a call that is kept."""

    def __init__(self, route: _Route, launch: _Launch, fields: list[tuple[int, ...]], sizes: tuple[int, ...]) -> None:
        self._launch = launch
        self._pool, self._maps = route.pool.address, route.maps.address
        self._layouts = [struct.pack(f"{len(each) - 1}q", *each[1:]) for each in fields]
        self._sizes = struct.pack("6i", *sizes)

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

    def again(self, addresses: list[int], scale: float, out: Any) -> tuple[Any, Any] | None:
        """(out, lse) for arrays of the same layouts, or None if the short cut cannot be taken now."""
        prepared = self.repeat.prepare(self._launch.workspace_bytes)
        if prepared is None:
            return None
        new_out, new_lse = self.repeat.makers
        if out is None:
            out, addresses[6] = new_out()
        lse, lse_address = new_lse()
        self.launch(prepared[0], addresses, lse_address, prepared[1], scale)
        return out, lse


def decode(
    side: Side,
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
) -> Call | None:
    """Returns the call if it read every array where the caller has it, so that it can be repeated.

    Without `seq_lens` the call is sparse: the table holds each query's slots.
    """
    (tokens, heads), batch, sparse = lse.shape, table.shape[0], seq_lens is None
    if sparse and pool.num_pages * pool.page_size >= 2**32:
        raise ValueError(f"cache: expected under 2**32 slots on a GPU, got {pool.num_pages} x {pool.page_size}")
    if not inputs.count_rows(tokens, heads, "q_latent"):
        return None
    key = out.dtype, out.alignment, options.portable, sparse
    if key not in pool.prepared:
        pool.prepared[key] = _route(side.device, pool, out.dtype, out.alignment, sparse)
    route: _Route = pool.prepared[key]
    groups = -(-tokens * heads // (route.rows * (batch or 1)))
    launch = route.wide if groups % 2 == 0 or groups > route.most_odd_groups else route.narrow

    given = q_latent, q_rope, table, seq_lens, cu_q_lens, tree_mask, out
    tensors = [inputs.tensor(each) for each in (inputs.rows(side, q_latent), inputs.rows(side, q_rope), out)]
    fields = [*tensors[:2], *inputs.integers(side, table, seq_lens, cu_q_lens, tree_mask), tensors[2]]
    sizes = (
        batch,
        tokens,
        heads,
        causal,
        tokens // (batch or 1),
        checks.table_capacity(table, 1 if sparse else pool.page_size),
    )
    call = Call(route, launch, fields, sizes)
    addresses = [each[0] for each in fields]
    call.launch(side.stream, addresses, lse.ptr, side.workspace(launch.workspace_bytes), scale)
    return call if addresses == [each.ptr if isinstance(each, Array) else 0 for each in given] else None
