"""Launches a sparse decode: selection_lengths.cu unless the batch is small, and then the decode kernels."""

from __future__ import annotations

from collections.abc import Sequence

from ..runtime import Array, ExecContext
from ..specs import checks
from ..specs.metadata import DecodeArrays, Selection
from ..specs.options import SparseOptions
from . import decode_launch, inputs, views
from .decode_kernels import HOPPER, choose
from .decode_launch import Loaded
from .jit import loader
from .jit.loader import Module, Target
from .jit.structs import Value, struct_named

_LENGTHS_ARGS, _SLOT_LIST = struct_named("LengthsArgs"), struct_named("SlotList")
_WARPS = 4
FIXED_KEYS = 1024
"""Up to so many keys for a block, a balanced plan costs about as much as it can save, and the splits are fixed."""
_FEW_KEYS = 640
"""Up to so many, a variant of fewer rows makes up for its extra passes by starting and ending sooner."""


def lengths_module(target: Target) -> Module:
    return loader.module("sparse/selection_lengths.cu", target, THREADS=32 * _WARPS)


DEFAULT = lengths_module(Target())


def _slot_list(ctx: ExecContext, selection: Selection) -> Value:
    slots, lens = inputs.integers(ctx, selection.slots, selection.lens)
    return _SLOT_LIST(
        slots=views.table(slots),
        lens=views.integers(lens),
        capacity=selection.pool.num_pages * selection.pool.page_size,
        tokens_each=slots.shape[0] // lens.shape[0] if lens else 0,
    )


def _fixed_splits(variants: Sequence[Loaded], tokens: int, heads: int, keys: int) -> tuple[Loaded, int]:
    """A variant, and the blocks that share each query's keys. If that is 0, the kernel has to plan its work."""
    usual = decode_launch.cheapest(variants, heads)
    for variant in variants[: variants.index(usual) + 1]:
        teams = tokens * -(-heads // variant.rows)
        splits = min(variant.blocks // teams, max(-(-keys // 64), 1))
        if splits and keys <= splits * (FIXED_KEYS if variant is usual else _FEW_KEYS):
            return variant._replace(blocks=teams * splits), splits
    return usual, 0


def _check_sizes(selections: Sequence[Selection]) -> None:
    for name, (pool, _, _) in zip(("cache", "extra_cache"), selections, strict=False):
        if pool.num_pages * pool.page_size >= 2**32:
            raise ValueError(f"{name}: expected under 2**32 slots on a GPU, got {pool.num_pages} x {pool.page_size}")
    if (width := sum(each.slots.shape[1] for each in selections)) > checks.LONGEST:
        raise ValueError(f"slots: expected at most 2**30 for each query on a GPU, got {width}")


def normalises_queries(ctx: ExecContext, q: Array, selections: Sequence[Selection]) -> bool:
    """Whether the kernel for a decode in place on `q` takes a `query_eps`."""
    pool, extra = selections[0].pool, selections[1].pool if len(selections) > 1 else None
    kind = choose(loader.target_of(ctx.device), pool, q.dtype, q.alignment, sparse=True, extra=extra)
    return kind.name == HOPPER and bool(kind.row.tail)


def sparse_decode(
    ctx: ExecContext, call: DecodeArrays, selections: Sequence[Selection], options: SparseOptions
) -> None:
    _check_sizes(selections)
    tokens, heads = call.lse.shape
    if not inputs.count_rows(tokens, heads, "q_latent"):
        return
    (pool, slots, _), extra = selections[0], selections[1] if len(selections) > 1 else None
    target = loader.target_of(ctx.device)
    kind = choose(target, pool, call.out.dtype, call.out.alignment, sparse=True, extra=extra and extra.pool)
    assert not call.max_logits or pool.latent.dtype == call.out.dtype  # the transposed kernel does not track them
    variants = decode_launch.load(kind._replace(float32_partials=call.as_flash_mla), ctx.device)
    find_lengths = lengths_module(target).kernel("selection_lengths", ctx.device)  # so that no later batch compiles

    longest = -(-slots.shape[1] // 64) * 64 + extra.slots.shape[1] if extra else slots.shape[1]
    if options.batch_invariant or call.max_logits:
        variant, splits = decode_launch.cheapest(variants, heads), 0
    else:
        variant, splits = _fixed_splits(variants, tokens, heads, longest)
    if call.sinks and (call.sinks.strides[0] != 4 or call.sinks.ptr % 4):
        call = call._replace(sinks=inputs.dense(ctx, call.sinks))
    lists = _slot_list(ctx, selections[0]), extra and _slot_list(ctx, extra)
    lengths: Array | None = None
    if not splits:
        lengths = ctx.empty((tokens, 2), "int32")
        args = _LENGTHS_ARGS(lists=lists, lengths=lengths, max_logits=call.max_logits, tokens=tokens, heads=heads)
        find_lengths.launch(ctx, -(-tokens // _WARPS), args=args)
    decode_launch.launch(
        ctx,
        variant,
        call,
        pool,
        *options,
        batch=tokens,
        longest=longest,
        combines=splits != 1,
        lists=lists,
        extra_pool=extra and extra.pool,
        lengths=lengths,
        fixed_splits=splits,
    )
