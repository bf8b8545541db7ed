"""Chooses and launches a decode kernel, followed by decode_combine.cu."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import checks, toolkit
from ..arrays import Array, Integers, Repeat, Side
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


def _variant(name: str, target: Target, row: RowType, dtype: str, alignment: int, rows: int, **own: object) -> Variant:
    slot_bytes = -(-(32 + 4 * rows) // 128) * 128 + 4 * rows * row.latent_dim
    shared = {"T": dtype, "OUT_ALIGN": alignment, "ROWS": rows, "SLOT_BYTES": slot_bytes}
    any_pool = RowType(row.latent_dim).parameters()
    return Variant(
        loader.module(f"{name}.cu", target, **row.parameters(), **shared, **own),
        loader.module("decode_combine.cu", target, **any_pool, **shared, THREADS=1024),
    )


def variants(name: str, target: Target, row: RowType, dtype: str = "bfloat16", alignment: int = 16) -> list[Variant]:
    """A kernel's variants: one for sequences with few query rows, then perhaps one that takes twice as many at once."""
    common, width = (name, target, row, dtype, alignment), row.latent_dim + row.rope_dim
    if name == FLOAT32:
        return [_variant(*common, 16, THREADS=512, CLUSTER=1, SHARED_BYTES=16 * 4 * width)]
    if name == PORTABLE:
        tiles = 2 * 32 * (2 * width + 16)
        return [
            _variant(*common, rows, THREADS=8 * rows, CLUSTER=1, SHARED_BYTES=tiles + 512 * rows) for rows in (16, 32)
        ]
    tile, rest = 128 * (row.latent_dim + 64), 11 * 1024
    stages = min((loader.HOPPER_SHARED_BYTES - rest) // tile, 4)
    return [
        _variant(*common, 64, THREADS=384, CLUSTER=n, STAGES=stages, SHARED_BYTES=stages * tile + rest) for n in (1, 2)
    ]


DEFAULT = [
    *variants(HOPPER, Target(), RowType()),
    *variants(PORTABLE, Target(), RowType()),
    *variants(FLOAT32, Target(), RowType(latent="float32", rope="float32"), "float32"),
]


def takes(pool: Pool) -> bool:
    return pool.latent_dim % 16 == pool.rope_dim % 16 == 0 and pool.latent_dim <= 512 and pool.rope_dim <= 128


def choose(target: Target, pool: Pool, dtype: str, alignment: int = 16) -> str:
    """The kernel for queries of `dtype` and an output of that alignment."""
    row, _ = describe(pool)
    if not takes(pool):
        raise ValueError(
            "cache: expected widths that are multiples of 16, up to 512 + 128, for decode on a GPU, "
            f"got {row.latent_dim} + {row.rope_dim}"
        )
    if dtype == "float32":
        return FLOAT32
    tuned = row.latent == row.rope == dtype and row.latent_dim in (256, 512) and row.rope_dim <= 64
    aligned = row.alignment == alignment == 16 and tensor_maps.can_describe(pool)
    return HOPPER if target.hopper and tuned and aligned else PORTABLE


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
    pool: Block
    maps: Block


def _load(name: str, variant: Variant, device: int) -> _Launch:
    attend, parameters = variant.attend.kernel(name, device), variant.attend.parameters
    blocks = toolkit.multiprocessors(device) * min(attend.blocks_per_multiprocessor() if name != HOPPER else 1, 2)
    blocks -= blocks % parameters["CLUSTER"]
    return _Launch(
        attend, variant.combine.kernel("decode_combine", device), blocks, 2 * blocks * parameters["SLOT_BYTES"]
    )


def _route(device: int, pool: Pool, dtype: str, alignment: int) -> _Route:
    """Builds every variant now, so that no later batch has to wait for the compiler."""
    target, (row, pool_struct) = loader.target_of(device), describe(pool)
    name = choose(target, pool, dtype, alignment)
    choices = variants(name, target, row, dtype, alignment)
    loader.build_together(*{module for variant in choices for module in variant})
    launches = [_load(name, variant, device) for variant in choices]
    maps = tensor_maps.pool_maps(pool) if name == HOPPER else pool_struct  # which the other kernels do not read
    return _Route(launches[0], launches[-1], choices[0].attend.parameters["ROWS"], pool_struct, maps)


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
    seq_lens: Integers,
    cu_q_lens: Integers | None,
    tree_mask: Integers | None,
    scale: float,
    causal: bool,
    out: Array,
    lse: Array,
) -> Call | None:
    """Returns the call if it read every array where the caller has it, so that it can be repeated."""
    (tokens, heads), batch = lse.shape, seq_lens.shape[0]
    if not inputs.count_rows(tokens, heads, "q_latent"):
        return None
    key = out.dtype, out.alignment, options.portable
    if key not in pool.prepared:
        pool.prepared[key] = _route(side.device, pool, out.dtype, out.alignment)
    route: _Route = pool.prepared[key]
    # The wide variant takes groups of rows in pairs, which wastes too much of a small odd number.
    groups = -(-tokens * heads // (route.rows * (batch or 1)))
    launch = route.wide if groups % 2 == 0 or groups > 5 else route.narrow

    given = q_latent, q_rope, table, seq_lens, cu_q_lens, tree_mask, out
    tensors = [inputs.tensor(each) for each in (inputs.rows(side, q_latent), inputs.rows(side, q_rope), out)]
    fields = [*tensors[:2], *inputs.integers(side, table, seq_lens, cu_q_lens, tree_mask), tensors[2]]
    sizes = batch, tokens, heads, causal, tokens // (batch or 1), checks.table_capacity(table, pool.page_size)
    call = Call(route, launch, fields, sizes)
    addresses = [each[0] for each in fields]
    call.launch(side.stream, addresses, lse.ptr, side.workspace(launch.workspace_bytes), scale)
    return call if addresses == [each.ptr if isinstance(each, Array) else 0 for each in given] else None
