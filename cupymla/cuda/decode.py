"""Chooses and launches a decode kernel, followed by decode_combine.cu."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from .. import checks, toolkit
from ..arrays import Array, Integers, Side
from ..pool import Pool
from ..settings import options
from . import inputs, loader, tensor_maps
from .inputs import INTEGERS
from .loader import Block, Kernel, Module, Target
from .pool import TABLE, RowType, describe

HOPPER, PORTABLE, FLOAT32 = "decode_sm90", "decode", "decode_float32"
_ARGUMENTS = loader.Arguments(f"9q2q{TABLE}{INTEGERS}{INTEGERS}{INTEGERS}6if", blocks=2)
_MOST_ROWS = 2**30
_HOPPER_SHARED_BYTES = 227 * 1024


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
    stages = min((_HOPPER_SHARED_BYTES - rest) // tile, 4)
    tune = {f"TUNE_{k}": v for k, v in tensor_maps.TUNE.items()}
    return [
        _variant(*common, 64, THREADS=384, CLUSTER=n, STAGES=stages, SHARED_BYTES=stages * tile + rest, **tune)
        for n in (1, 2)
    ]


DEFAULT = [
    *variants(HOPPER, Target(), RowType()),
    *variants(PORTABLE, Target(), RowType()),
    *variants(FLOAT32, Target(), RowType(latent="float32", rope="float32"), "float32"),
]


def choose(target: Target, pool: Pool, dtype: str, alignment: int = 16) -> str:
    """The kernel for queries of `dtype` and an output of that alignment."""
    row, _ = describe(pool)
    if row.latent_dim % 16 or row.rope_dim % 16 or row.latent_dim > 512 or row.rope_dim > 128:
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
) -> None:
    (tokens, heads), batch = lse.shape, seq_lens.shape[0]
    if not 0 < tokens * heads <= _MOST_ROWS:
        if tokens * heads:
            raise ValueError(f"q_latent: expected at most 2**30 tokens times heads on a GPU, got {tokens} x {heads}")
        return
    key = out.dtype, out.alignment, options.portable
    route = pool.prepared.get(key)
    if route is None:
        route = pool.prepared[key] = _route(side.device, pool, key[0], key[1])
    # The wide variant takes groups of rows in pairs, which wastes too much of a small odd number.
    groups = -(-tokens * heads // (route.rows * (batch or 1)))
    launch = route.wide if groups % 2 == 0 or groups > 5 else route.narrow

    q_latent, q_rope = inputs.rows(side, q_latent), inputs.rows(side, q_rope)
    table_fields, lens_fields, totals_fields, mask_fields = inputs.integers(side, table, seq_lens, cu_q_lens, tree_mask)
    arguments = _ARGUMENTS.pack(
        route.pool.address, route.maps.address,
        q_latent.ptr, q_latent.strides[0], q_latent.strides[1],
        q_rope.ptr, q_rope.strides[0], q_rope.strides[1],
        out.ptr, out.strides[0], out.strides[1],
        lse.ptr, side.workspace(launch.workspace_bytes),
        *table_fields, *lens_fields, *totals_fields, *mask_fields,
        batch, tokens, heads, causal, tokens // (batch or 1), checks.table_capacity(table, pool.page_size), scale,
    )  # fmt: skip
    launch.attend.launch(side.stream, launch.blocks, arguments)
    launch.combine.launch(side.stream, launch.blocks, arguments)
