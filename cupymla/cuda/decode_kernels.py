"""Which decode kernels serve a cache, and at what parameters."""

from __future__ import annotations

from typing import NamedTuple

from ..runtime import ITEM_BYTES
from ..specs.pool import Pool
from . import tensor_maps
from .jit import loader
from .jit.loader import HOPPER_SHARED_BYTES, Module, Target
from .row_type import RowType

HOPPER, PORTABLE, FLOAT32 = "decode_sm90", "decode", "decode_float32"
GATHER = "decode_gather_sm90"
WIDEST_ON_TENSOR_CORES, WIDEST = 512, 1024
"""Of a latent. A wider one than the first takes the float32 kernel, whatever the queries' dtype."""


class Variant(NamedTuple):
    """A decode kernel at one size of block, with the combine kernel for its workspace."""

    attend: Module
    combine: Module

    @property
    def rows(self) -> int:
        """Of one sequence, that it attends at once."""
        return int(self.attend.parameters["ROWS"] * self.attend.parameters["CLUSTER"])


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
    """Whether Hopper's kernels copy each row by itself, and not boxes of pages."""
    fp8_queries: bool = False
    """Whether Hopper's kernel for 64 rows rounds them."""
    extra_cache: bool = False
    """Whether a sparse decode reads a second cache."""
    gathers: bool = False
    """Whether TMA can load a sparse decode's rows, which Hopper's kernel for few heads needs."""
    float32_partials: bool = False
    """Whether the results of splits are kept in float32, and so rounded only once."""

    @property
    def partial_dtype(self) -> str:
        return "float32" if self.float32_partials else self.dtype

    def _variant(self, name: str, rows: int, combiners: int = 1024, **own: int) -> Variant:
        shared = {"T": self.dtype, "OUT_ALIGN": self.alignment, "ROWS": rows}
        shared |= {"PARTIAL_T": self.partial_dtype, "SPARSE": int(self.sparse), "EXTRA_CACHE": int(self.extra_cache)}
        any_pool = RowType(self.row.latent_dim).parameters()
        shared["EARLY_SPLITS"] = int(self.name == HOPPER and not self.by_rows and rows == 64)
        return Variant(
            loader.module(f"decode/{name}.cu", self.target, **self.row.parameters(), **shared, **own),
            loader.module("decode/decode_combine.cu", self.target, **any_pool, **shared, THREADS=combiners),
        )

    def _portable(self, rows: int) -> Variant:
        row = self.row
        narrow = ITEM_BYTES[row.latent] == 1 and row.latent_dim in (128, 256, 512) and _rope_fits(row, self.dtype)
        narrow = narrow and not row.tail and row.alignment == 16 and rows == 16
        pitch, threads = -(-(row.latent_dim + row.rope_dim) // 64) * 128, min(8 * rows, 256)
        if narrow:
            pitch = ((row.latent_dim + row.rope_dim * ITEM_BYTES[row.rope]) // 16 + 1 | 1) * 16
        return self._variant(
            PORTABLE, rows, THREADS=threads, CLUSTER=1, SHARED_BYTES=64 * pitch + 64 * threads, NARROW=int(narrow)
        )

    def _hopper(self, name: str, rows: int, other_bytes: int, combiners: int = 1024, **own: int) -> Variant:
        row = self.row
        tile = 64 * (row.latent_dim * ITEM_BYTES[row.latent] + (256 if row.tail else 128) + (16 if row.group else 0))
        stages = min((HOPPER_SHARED_BYTES - other_bytes) // tile, 4)
        own |= {"STAGES": stages, "BY_ROWS": int(self.by_rows), "SHARED_BYTES": stages * tile + other_bytes}
        return self._variant(name, rows, combiners, **own)

    def _transposed(self, rows: int) -> Variant:
        # With 256 threads of 48 registers, decode_combine fits beside a block of 104.
        combiners, registers = (256, 104) if rows == 32 and not self.by_rows else (1024, 128)
        rounds = self.fp8_queries and rows == 64
        other_bytes = rows * (self.row.latent_dim * (1 if rounds else 2) + 128) + (5 if rows == 64 else 4) * 1024
        return self._hopper(
            "decode_transposed_sm90",
            rows,
            other_bytes,
            combiners,
            THREADS=512,
            CLUSTER=1,
            REGISTERS=registers,
            FP8_QUERIES=int(rounds),
        )

    def _gather(self) -> Variant:
        tile = 32 * (2 * self.row.latent_dim + 128)
        stages = (HOPPER_SHARED_BYTES - 1024) // tile
        return self._variant(GATHER, 16, THREADS=384, CLUSTER=1, STAGES=stages, SHARED_BYTES=stages * tile + 1024)

    def variants(self) -> list[Variant]:
        """From the one for the fewest query rows up. Each takes at least twice as many as the last."""
        if self.name == FLOAT32:
            width = self.row.latent_dim + self.row.rope_dim
            rows = 16 if self.row.latent_dim <= WIDEST_ON_TENSOR_CORES else 8  # which leaves a thread more registers
            return [self._variant(FLOAT32, rows, THREADS=32 * rows, CLUSTER=1, SHARED_BYTES=16 * 4 * width)]
        if self.name == PORTABLE:
            return [self._portable(rows) for rows in (16, 32, 64)]
        if self.row.latent != self.dtype:
            return [self._transposed(32), self._transposed(64)]
        clusters, other_bytes = (1,) if self.by_rows else (1, 2), 1024 * (11 if self.row.latent_dim == 512 else 12)
        few_rows = [self._gather()] if self.gathers else [] if self.sparse else [self._transposed(32)]
        return [
            *few_rows,
            *(self._hopper(HOPPER, 64, other_bytes, THREADS=384, CLUSTER=n) for n in clusters),
        ]


def _rope_fits(row: RowType, dtype: str) -> bool:
    """Whether the kernels that copy rows as they are stored take the rope."""
    width = row.rope_dim + row.tail
    return width <= 64 and (ITEM_BYTES[row.rope] == 1 or row.rope == dtype or not width)


DEFAULT = [
    *Kind(HOPPER, Target()).variants(),
    *Kind(HOPPER, Target(), sparse=True, by_rows=True, gathers=True).variants(),
    *Kind(PORTABLE, Target()).variants(),
    *Kind(FLOAT32, Target(), RowType(latent="float32", rope="float32"), "float32").variants(),
]


def takes(pool: Pool) -> bool:
    return pool.latent_dim % 16 == pool.rope_dim % 16 == 0 and pool.latent_dim <= WIDEST and pool.rope_dim <= 128


def check_widths(pool: Pool) -> None:
    if not takes(pool):
        raise ValueError(
            f"cache: expected widths that are multiples of 16, up to {WIDEST} + 128, for decode on a GPU, "
            f"got {pool.latent_dim} + {pool.rope_dim}"
        )


def choose(
    target: Target,
    pool: Pool,
    dtype: str,
    alignment: int = 16,
    sparse: bool = False,
    fp8_queries: bool = False,
    extra: Pool | None = None,
) -> Kind:
    """The kernel for queries of `dtype` and an output of that alignment."""
    check_widths(pool)
    row = RowType.of(pool)
    if extra:
        row = row._replace(alignment=min(row.alignment, RowType.of(extra).alignment))
    name = FLOAT32 if dtype == "float32" or pool.latent_dim > WIDEST_ON_TENSOR_CORES else PORTABLE
    kind = Kind(name, target, row, dtype, alignment, sparse, extra_cache=bool(extra))
    latent_fits = (ITEM_BYTES[row.latent] == 1 or row.latent == dtype) and row.latent_dim in (256, 512)
    fits = latent_fits and _rope_fits(row, dtype) and row.alignment == alignment == 16
    if kind.name == PORTABLE and target.hopper and fits:
        by_rows = sparse or bool(row.tail) or not tensor_maps.can_describe(pool)
        gathers = sparse and all(tensor_maps.can_describe_rows(each) for each in (pool, extra) if each)
        return kind._replace(
            name=HOPPER, by_rows=by_rows, gathers=gathers, fp8_queries=fp8_queries and row.rope_dim % 32 == 0
        )
    return kind
