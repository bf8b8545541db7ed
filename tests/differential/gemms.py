"""Cases of the GEMMs that have kernels of our own."""

import numpy as np

from cupymla.ops import internal, norm_rope
from cupymla.specs.projections import GROUP, GROUPED_ROWS, Blocks, LowRank, Projection
from tests.support import E4M3, FP8_SUMS

from .trial import STEP, assert_rounded_alike

_BLOCKS = [(128, 128)] * 6 + [(1, None), (None, None), (64, 256), (1, 128), (32, 32), (48, 24)]
"""The rows and columns that share a scale. None is all of them."""
_PARTS = "matrix", "scales", "bias", "down", "up"


def _in_fp8(values):
    return np.clip(values, -448, 448).astype(E4M3)


def _tokens(trial, count, width):
    """Values that the rounding to fp8 leaves as they are, since only some kernels round them."""
    values = _in_fp8(100 * trial.normal(count, width, dtype="float32")).astype(np.float32)
    values[:, ::GROUP] = 448
    sizes = 2.0 ** trial.rng.integers(-9, -5, (count, -(-width // GROUP)))
    return (values * sizes.repeat(GROUP, 1)[:, :width]).astype(trial.profile.dtype)


def _weights(trial, outer, inner):
    """The size of a block, and the arrays of a projection. Neighbouring scales differ, so that a wrong one shows."""
    block = [each or size for each, size in zip(trial.pick(*_BLOCKS), (outer, inner), strict=True)]
    scales = 2 ** trial.rng.uniform(-2, 2, (-(-outer // block[0]), -(-inner // block[1]))) / 100 / inner**0.5
    matrix = _in_fp8(100 * trial.normal(outer, inner, dtype="float32")).view(np.uint8)
    return block, {"matrix": trial.in_place(matrix), "scales": trial.dense(np.float32(scales))}


def fp8_weights(trial):
    """One projection, which may have groups of rows, a bias or an adapter; or two that share a launch."""
    dtype, tokens = trial.profile.dtype, trial.pick(trial.size(16), trial.size(70), trial.size(600))
    inner = GROUP * trial.size(18, 1) if trial.chance(0.8) else trial.pick(16, 1) * trial.size(100, 1)
    widths = [trial.pick(8, 8, 8, 1) * trial.size(trial.pick(100, 100, 900), 1) for _ in range(trial.pick(1, 1, 2))]
    groups = trial.pick(2, 3) if len(widths) == 1 and inner % GROUP == 0 and trial.chance(0.2) else 1
    widths = [groups * GROUPED_ROWS * trial.pick(1, 2)] if groups > 1 else widths
    arrays, blocks = {"x": trial.data(_tokens(trial, tokens, groups * inner))}, []
    results = [trial.pick(dtype, dtype, "float32") for _ in widths]
    for index, outer in enumerate(widths):
        block, own = _weights(trial, outer, inner)
        own["bias"] = trial.dense(trial.normal(outer)) if results[index] == dtype and trial.chance(0.3) else None
        if groups == 1 and trial.chance(0.15):
            shapes = {"down": (rank := trial.size(40, 1), inner), "up": (outer, rank)}
            own |= {name: trial.data((trial.normal(*shape) / 16).astype(dtype)) for name, shape in shapes.items()}
        arrays |= {f"{name}{index}": values for name, values in own.items()}
        blocks.append(block)

    def multiply(ctx, x, **views):
        def projection(index):
            matrix, scales, bias, down, up = (views.get(f"{name}{index}") for name in _PARTS)
            return Projection(matrix, None, bias, Blocks(scales, *blocks[index]), down and LowRank(down, up), groups)

        outs = [ctx.empty((tokens, outer), result) for outer, result in zip(widths, results, strict=True)]
        internal.linears(ctx, x, [*map(projection, range(len(widths)))], outs)
        return outs

    # cuBLAS gets the weights rounded to the dtype, and a bias or an adapter is added to a rounded product.
    share = STEP[dtype] + (0 if dtype == "float32" else FP8_SUMS)
    for got, want in zip(*trial.step(multiply, **arrays), strict=True):
        assert_rounded_alike(got, want, of_largest=share, least=share)  # the sums have a deviation of about 1


def head_gemm(trial):
    (inner, outer), heads = trial.profile.widths, trial.pick(1, 3, 16)
    tokens = trial.size(norm_rope.FEW_ROWS // heads)
    out, weights = trial.out(tokens, heads, outer, optional=False), trial.matrices(heads, inner, outer)
    trial.both(norm_rope.head_gemm, trial.data(trial.normal(tokens, heads, inner)), weights, out)
    assert_rounded_alike(out.after, out.wanted)
