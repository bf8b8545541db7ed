"""Projections in fp8 and with LoRA, against the formula in float64."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg

from cupymla import runtime
from cupymla.cuda import linear_fp8
from cupymla.cuda.jit import loader
from cupymla.cuda.linear import linear as on_gpu
from cupymla.layers.parts import Linear
from cupymla.layers.stacked import Grouped
from cupymla.ops import internal
from cupymla.specs.projections import Blocks, LowRank, Projection
from tests.support import E4M3, FP8_SUMS, assert_close, get, rms

ROUNDING = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-20}


def view(place, values, dtype=None):
    values = np.array(values, dtype)
    return replace(runtime.view(place.put(values), ""), dtype=values.dtype.name)


class Fp8:
    """Neighbouring blocks have very different scales, so that a wrong one shows."""

    def __init__(self, place, rng, outer, inner, block=(128, 128), dtype="bfloat16", bias=False, rank=0):
        self.place, self.dtype, self.block = place, dtype, (block[0] or outer, block[1] or inner)
        values = (100 * rng.standard_normal((outer, inner), "f")).clip(-448, 448).astype(E4M3)
        grid = [-(-size // each) for size, each in zip((outer, inner), self.block, strict=True)]
        scales = np.float32(2 ** rng.uniform(-2, 2, grid) / 100 / inner**0.5)
        self.matrix = values.astype("d") * scales.repeat(self.block[0], 0).repeat(self.block[1], 1)[:outer, :inner]
        self.bias = rng.standard_normal(outer).astype(dtype) * bias
        self.pair = [(rng.standard_normal(each) / 8).astype(dtype) for each in ((rank, inner), (outer, rank))]
        self.projection = Projection(
            view(place, values),
            bias=view(place, self.bias, dtype) if bias else None,
            blocks=Blocks(view(place, scales), *self.block),
            low_rank=LowRank(*(view(place, each) for each in self.pair)) if rank else None,
        )

    def tokens(self, rng, count):
        """Their sizes differ by token and by group."""
        inner = self.matrix.shape[1]
        sizes = 2 ** rng.uniform(-2, 1, (count, -(-inner // 128))).repeat(128, 1)[:, :inner]
        return (rng.standard_normal((count, inner)) * sizes).astype(self.dtype)

    def poisoned(self, count, dtype=None):
        return view(self.place, np.full((count + 1, len(self.matrix)), np.nan), dtype or self.dtype)

    def run(self, x, dtype=None):
        out, given = self.poisoned(len(x), dtype), view(self.place, x)
        with runtime.ExecContext({"x": given}) as ctx:
            internal.linear(ctx, given, self.projection, out[:-1])
        return out

    def goes_to_cublas(self, x, rounds):
        if not self.place.on_gpu or (rounds and loader.target_of(0).hopper):
            return False
        return not linear_fp8.can_stream(self.projection, len(x), self.dtype)

    def assert_right(self, x, out, rounds):
        *rows, guard = get(out.owner).astype("d")
        wide, matrix = x.astype("d"), self.matrix
        if rounds and (not self.place.on_gpu or loader.target_of(0).hopper):
            groups = x.astype("f").reshape(len(x), -1, 128)
            scales = np.abs(groups).max(2, keepdims=True) / np.float32(448)
            want, of_sums = ((groups / scales).astype(E4M3).astype("d") * scales).reshape(x.shape) @ matrix.T, FP8_SUMS
        else:
            matrix = matrix.astype("f").astype(self.dtype).astype("d") if self.goes_to_cublas(x, rounds) else matrix
            want, of_sums = wide @ matrix.T, 2**-15
        added = wide @ self.pair[0].astype("d").T @ self.pair[1].astype("d").T
        want, rounding = want + added + self.bias.astype("d"), ROUNDING[out.dtype]
        allowed = of_sums * np.abs(want).max() + (4 * ROUNDING[self.dtype] * np.abs(want).max() if added.any() else 0)
        if self.bias.any() and self.goes_to_cublas(x, rounds):  # which rounds the product before it adds the bias
            allowed += rounding * np.abs(want - self.bias.astype("d")).max()
        assert_close(np.array(rows), want, allowed, rounding)
        assert np.isnan(guard).all()


@pytest.mark.parametrize("count", [1, 8, 9, 16, 17, 33, 64, 70, 128, 300])
@pytest.mark.parametrize("shape", [(576, 384), (200, 2304)])
def test_blocks_of_128(place, rng, shape, count):
    case = Fp8(place, rng, *shape)
    case.assert_right(x := case.tokens(rng, count), case.run(x), rounds=count > 16)


@pytest.mark.parametrize("count", [5, 40, 150])
@pytest.mark.parametrize(
    ("shape", "block", "rounds"),
    [
        ((328, 256), (1, None), True),
        ((328, 256), (None, None), True),
        ((328, 512), (64, 256), True),
        ((328, 256), (1, 128), False),
        ((328, 256), (32, 32), False),
        ((328, 256), (48, 24), False),
        ((328, 208), (128, 128), False),
        ((37, 256), (128, 128), False),
        ((37, 50), (16, 4), False),
    ],
)
def test_other_scales_and_shapes(place, rng, shape, block, rounds, count):
    case = Fp8(place, rng, *shape, block, "float16", bias=True)
    case.assert_right(x := case.tokens(rng, count), case.run(x), rounds and count > 16)


@pytest.mark.parametrize("count", [3, 100])
@pytest.mark.parametrize(("dtype", "result"), [("bfloat16", "float32"), ("float32", None), ("float16", None)])
def test_dtypes_and_lora(place, rng, dtype, result, count):
    case = Fp8(place, rng, 136, 256, dtype=dtype, rank=12)
    case.assert_right(x := case.tokens(rng, count), case.run(x, result), count > 16 and dtype != "float32")


def test_rounding_the_tokens_costs_what_e4m3_must(place, rng):
    case = Fp8(place, rng, 128, 1024)
    want = (x := case.tokens(rng, 100)).astype("d") @ case.matrix.T
    assert rms(get(case.run(x).owner)[:-1].astype("d") - want) < 2**-5 * rms(want)


@pytest.mark.parametrize("count", [4, 100])
def test_a_token_of_zeros_or_nan_spoils_no_other(place, rng, count):
    case = Fp8(place, rng, 128, 256)
    x = case.tokens(rng, count)
    before, x[0], x[2, 130] = get(case.run(x).owner)[:-1], 0, np.nan
    after = get(case.run(x).owner)[:-1]
    assert not after[0].astype("f").any() and np.isnan(after[2].astype("f")).all()
    assert_close(np.delete(after, [0, 2], 0), np.delete(before, [0, 2], 0))


def test_a_matrix_is_widened_in_bands(gpu, rng, monkeypatch):
    monkeypatch.setattr(linear_fp8, "WIDENED_BYTES", 1)
    case = Fp8(gpu, rng, 300, 96, (48, 24), bias=True)
    case.assert_right(x := case.tokens(rng, 7), case.run(x), rounds=False)


def two_at_once(gpu, rng, count, widths, inner):
    cases = [Fp8(gpu, rng, outer, inner) for outer in widths]
    x, outs = cases[0].tokens(rng, count), [cases[0].poisoned(count), cases[1].poisoned(count, "float32")]
    with runtime.ExecContext({"x": (given := view(gpu, x))}) as ctx:
        on_gpu(ctx, given, [each.projection for each in cases], [each[:-1] for each in outs])
    for case, out in zip(cases, outs, strict=True):
        case.assert_right(x, out, rounds=count > 16 and inner % 128 == 0)


@pytest.mark.parametrize("count", [7, 16, 30])
@pytest.mark.parametrize(("outer", "inner"), [(100, 2192), (3400, 1168), (6500, 1168)])
def test_every_block_of_the_stream(gpu, rng, outer, inner, count):
    """Rows that are no multiple of 128 keep all the counts exact."""
    two_at_once(gpu, rng, count, (outer, 72), inner)


@pytest.mark.parametrize("count", [17, 41, 1101])
@pytest.mark.parametrize("tile", linear_fp8.TILES, ids=str)
def test_every_tile(gpu, rng, monkeypatch, tile, count):
    """The largest count gives blocks several tiles, and the pipeline several rounds."""
    monkeypatch.setattr(linear_fp8, "choose_tile", lambda *_: tile)
    two_at_once(gpu, rng, count, (4168, 200), 1280)


@pytest.mark.parametrize("count", [3, 20, 50, 140, 1100])
@pytest.mark.parametrize("block", [(128, 128), (1, None), (32, 32)])
def test_each_group_of_rows_has_its_own_columns(place, rng, block, count):
    case = Fp8(place, rng, 3 * 256, 384, block)
    case.projection.groups, inputs = 3, [case.tokens(rng, count) for _ in range(3)]
    case.matrix = scipy.linalg.block_diag(*np.split(case.matrix, 3))
    case.pair[0] = np.tile(case.pair[0], 3)
    case.assert_right(x := np.hstack(inputs), case.run(x), rounds=count > 16 and block != (32, 32))


@pytest.mark.parametrize("count", [3, 40])
def test_a_layers_groups_in_one_launch_are_those_in_a_launch_each(place, rng, count):
    own = (case := Fp8(place, rng, 2 * 256, 128)).projection
    grouped = Grouped(Linear(own.matrix, blocks=own.blocks), 2)
    x = view(place, np.hstack([case.tokens(rng, count) for _ in range(2)]))
    with runtime.ExecContext({"x": x}) as ctx:
        whole = ctx.result(grouped(ctx, x))
        parts = [ctx.result(each(ctx, x.narrowed(1, 128 * at, 128))) for at, each in enumerate(grouped.linears())]
    assert_close(whole, np.hstack([get(each) for each in parts]), 1e-5, ROUNDING["bfloat16"] * 2)


@pytest.mark.parametrize("block", [(128, 128), (1, None)])
def test_a_narrow_matrix_with_long_rows(place, rng, block):
    """It has more k-steps than a warp has lanes to hold their scales."""
    case = Fp8(place, rng, 136, 128 * 150, block, bias=True)
    case.assert_right(x := case.tokens(rng, 70), case.run(x), rounds=True)


def test_dequantise(place, rng):
    for shape, block in (((130, 256), (128, 128)), ((9, 50), (4, 12))):
        case = Fp8(place, rng, *shape, block)
        out = view(place, np.zeros(shape), "bfloat16")
        with runtime.ExecContext({"out": out}) as ctx:
            internal.dequantise(ctx, case.projection, out)
        assert_close(out.owner, case.matrix.astype("f").astype("bfloat16"))
