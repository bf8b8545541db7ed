"""Projections in fp8 and with LoRA, against the formula in float64."""

from dataclasses import replace

import numpy as np
import pytest

from cupymla import runtime
from cupymla.cuda import linear_fp8
from cupymla.cuda.jit import loader
from cupymla.cuda.linear import linear as on_gpu
from cupymla.ops import internal
from cupymla.specs.projections import Blocks, LowRank, Projection
from tests.support import E4M3, assert_close, get, rms

ROUNDING = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-20}
FP8_SUMS = 2**-9
"""Hopper's tensor cores keep about 13 bits of each of a step's 128 products, relative to the largest."""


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

    def assert_right(self, x, out, rounds):
        *rows, guard = get(out.owner).astype("d")
        wide, matrix = x.astype("d"), self.matrix
        if rounds and (not self.place.on_gpu or loader.target_of(0).hopper):
            groups = x.astype("f").reshape(len(x), -1, 128)
            scales = np.abs(groups).max(2, keepdims=True) / np.float32(448)
            want, of_sums = ((groups / scales).astype(E4M3).astype("d") * scales).reshape(x.shape) @ matrix.T, FP8_SUMS
        else:
            want, of_sums = wide @ matrix.astype("f").astype(self.dtype).astype("d").T, 2**-15
        added = wide @ self.pair[0].astype("d").T @ self.pair[1].astype("d").T
        want, rounding = want + added + self.bias.astype("d"), ROUNDING[out.dtype]
        allowed = of_sums * np.abs(want).max() + (4 * ROUNDING[self.dtype] * np.abs(want).max() if added.any() else 0)
        assert_close(np.array(rows), want, allowed, rounding)
        assert np.isnan(guard).all()


@pytest.mark.parametrize("count", [1, 8, 9, 17, 32, 33, 64, 70, 128, 300])
@pytest.mark.parametrize("shape", [(576, 384), (200, 2304)])
def test_blocks_of_128(place, rng, shape, count):
    case = Fp8(place, rng, *shape)
    case.assert_right(x := case.tokens(rng, count), case.run(x), rounds=count > 32)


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
    case.assert_right(x := case.tokens(rng, count), case.run(x), rounds and count > 32)


@pytest.mark.parametrize("count", [3, 100])
@pytest.mark.parametrize(("dtype", "result"), [("bfloat16", "float32"), ("float32", None), ("float16", None)])
def test_dtypes_and_lora(place, rng, dtype, result, count):
    case = Fp8(place, rng, 136, 256, dtype=dtype, rank=12)
    case.assert_right(x := case.tokens(rng, count), case.run(x, result), count > 32 and dtype != "float32")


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
        case.assert_right(x, out, rounds=count > 32)


@pytest.mark.parametrize("count", [7, 16, 30])
@pytest.mark.parametrize("outer", [100, 3400, 6500])
def test_every_block_of_the_stream(gpu, rng, outer, count):
    two_at_once(gpu, rng, count, (outer, 72), 1168)


@pytest.mark.parametrize("count", [41, 1100])
@pytest.mark.parametrize("tile", linear_fp8.TILES, ids=str)
def test_every_tile(gpu, rng, monkeypatch, tile, count):
    """The larger count gives blocks several tiles, and the pipeline several rounds."""
    monkeypatch.setattr(linear_fp8, "TILES", [tile])
    two_at_once(gpu, rng, count, (4168, 200), 1280)


def test_dequantise(place, rng):
    for shape, block in (((130, 256), (128, 128)), ((9, 50), (4, 12))):
        case = Fp8(place, rng, *shape, block)
        out = view(place, np.zeros(shape), "bfloat16")
        with runtime.ExecContext({"out": out}) as ctx:
            internal.dequantise(ctx, case.projection, out)
        assert_close(out.owner, case.matrix.astype("f").astype("bfloat16"))
