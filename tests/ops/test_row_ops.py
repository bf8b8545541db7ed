"""The steps that some models add around attention, against their formulas in float64."""

import numpy as np
import pytest

from cupymla import runtime
from cupymla.ops import row_ops
from cupymla.specs.projections import Norm, PositionScale, Tokens
from tests.support import FLOATS, assert_close

EPSILON = {"float32": 2e-6, "float16": 2**-10, "bfloat16": 2**-7}
pytestmark = [pytest.mark.parametrize("dtype", FLOATS), pytest.mark.parametrize("width", [6, 64, 1030])]


class Case:
    """Its rows [300, 3, width] lie among poison."""

    def __init__(self, place, rng, dtype, width):
        self.place, self.rng, self.dtype = place, rng, dtype
        whole = np.full((300, 3, width + 5), np.nan, dtype)
        whole[..., 3:-2] = rng.normal(0.5, 1, (300, 3, width))
        self.values, self.whole = whole[..., 3:-2].astype(np.float64), place.put(whole)
        self.rows = runtime.view(self.whole, "rows").narrowed(2, 3, width)
        self.ctx = runtime.ExecContext({"rows": self.rows})

    def random(self, *shape, dtype=None):
        made = self.rng.standard_normal(shape).astype(dtype or self.dtype)
        return made.astype(np.float64), runtime.view(self.place.put(made), "")

    def check(self, got, want):
        assert_close(self.ctx.fetch(got), want, 1e-5, EPSILON[self.dtype])
        whole = self.ctx.fetch(runtime.view(self.whole, "")).astype(np.float32)
        assert np.isnan(whole[..., :3]).all() and np.isnan(whole[..., -2:]).all()


@pytest.fixture
def case(place, rng, dtype, width):
    made = Case(place, rng, dtype, width)
    with made.ctx:
        yield made


@pytest.mark.parametrize("has_bias", [False, True])
def test_norm(case, width, has_bias):
    (gamma, weight), (beta, bias) = case.random(width, dtype="float32"), case.random(width)
    centred = case.values - has_bias * case.values.mean(2, keepdims=True)
    want = centred / np.sqrt(np.square(centred).mean(2, keepdims=True) + 0.25) * gamma * 1.5 + has_bias * beta
    case.check(row_ops.norm(case.ctx, case.rows, Norm(weight, 0.25, bias if has_bias else None), 1.5), want)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope(case, width, interleaved):
    (cos, of_cos), (sin, of_sin) = case.random(300, width), case.random(300, width)
    a, b = (case.values[..., ::2], case.values[..., 1::2]) if interleaved else np.split(case.values, 2, 2)
    want = np.dstack([a, b]) * cos[:, None] + np.dstack([-b, a]) * sin[:, None]
    case.check(row_ops.rope(case.ctx, case.rows, Tokens(of_cos, of_cos, of_sin), interleaved), want)


def test_scale(case):
    (slopes, of_slopes), (offsets, of_offsets) = case.random(3), case.random(3, dtype="float32")
    positions = np.arange(300) ** 2
    row_ops.scale(case.ctx, case.rows, PositionScale(of_slopes, of_offsets), positions)
    case.check(case.rows, case.values * (np.log(positions + 1.0)[:, None] * slopes + offsets)[..., None])


@pytest.mark.parametrize(("has_sinks", "by_column"), [(False, False), (True, True)])
def test_gate(case, width, has_sinks, by_column):
    (lse, of_lse), (sinks, of_sinks) = case.random(300, 3, dtype="float32"), case.random(3, dtype="float32")
    gates, of_gates = case.random(300, 3, width if by_column else 1)
    row_ops.gate(case.ctx, case.rows, of_lse, of_sinks if has_sinks else None, of_gates)
    total = np.logaddexp(lse, sinks) if has_sinks else lse
    case.check(case.rows, case.values * np.exp(lse - total)[..., None] / (1 + np.exp(-gates)))
    assert_close(case.ctx.fetch(of_lse), total, 1e-6)
