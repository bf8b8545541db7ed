import numpy as np
import pytest

from cupymla import merge_states
from tests.support import BF16, FLOATS, assert_close, get

ROUNDING = {"float32": 2e-6, "float16": 2**-10, "bfloat16": 2**-7}


def state(scores, values, pairs=False):
    """Attention over these keys alone, in float64."""
    top = scores.max(-1)
    weights = np.exp(scores - top[..., None])
    total = weights.sum(-1)
    out = np.einsum("thk,thkd->thd", weights / total[..., None], values)
    return out, np.stack([top, total], -1) if pairs else top + np.log(total)


@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize(
    ("heads", "width", "dtype"),
    [
        *((16, 128, dtype) for dtype in FLOATS),
        (128, 128, "bfloat16"),
        (128, 512, "float16"),
        (5, 7, "float32"),
        (1, 600, "float32"),
    ],
)
def test_two_halves_give_the_whole(place, rng, heads, width, dtype, pairs):
    scores, values = 4 * rng.standard_normal((9, heads, 6)), rng.standard_normal((9, heads, 6, width))
    scores[0] += 200  # beyond what exp can hold
    a, b = (state(scores[..., keys], values[:, :, keys], pairs) for keys in (slice(2), slice(2, 6)))
    out, lse = merge_states(place.put(a[0], dtype), place.put(a[1], "f"), place.put(b[0], dtype), place.put(b[1], "f"))
    want, want_lse = state(scores, values, pairs)
    assert (out.dtype, lse.dtype, lse.shape) == (np.dtype(dtype), np.float32, want_lse.shape)
    assert_close(out, want, 4 * ROUNDING[dtype] + 5e-5)
    assert_close(lse, want_lse, 5e-5, 2e-5)


@pytest.mark.parametrize("pairs", [False, True])
def test_empty_states(place, pairs):
    def filled(value, lse):
        statistics = [[[lse, lse == 0]]] if pairs else [[lse]]
        return place.put(np.full((1, 1, 128), value, BF16)), place.put(statistics, "f")

    empty = merge_states(*filled(0, -np.inf), *filled(np.nan, -np.inf))
    for got, want in zip(empty, filled(0, -np.inf), strict=True):
        assert_close(got, want)
    for sides in ((*empty, *filled(3, 0)), (*filled(3, 0), *empty)):
        for got, want in zip(merge_states(*sides), filled(3, 0), strict=True):
            assert_close(got, want)


@pytest.mark.parametrize("pairs", [False, True])
def test_ops_in_place_with_poison_on_the_unused_side(place, pairs):
    def side(values, lse):
        lse = np.repeat(np.float32(lse)[:, None], 3, 1)
        statistics = np.stack([lse, np.where(np.isnan(lse), lse, 1)], -1) if pairs else lse
        return np.broadcast_to(np.reshape(values, (-1, 1, 1)), (6, 3, 128)), place.put(statistics)

    nan = np.nan
    (a, of_a), (b, of_b) = (
        side([1, 1, 1, nan, nan, nan], [2, 2, 0, nan, nan, nan]),
        side([nan, nan, 3, 5, 5, nan], [nan, nan, 0, 4, 4, nan]),
    )
    a, b = place.put(a, "f"), place.put(b, BF16)
    metadata = dict(cu_q_lens=place.put([0, 2, 2, 3, 5]), ops=place.put([0, 1, 1, 2]))
    out, lse = merge_states(a, of_a, b, of_b, **metadata, out=a, lse_out=of_a)
    assert out is a and lse is of_a
    assert_close(out, np.reshape([1, 1, 2, 5, 5, 0], (-1, 1, 1)))
    with np.errstate(divide="ignore"):
        lse = get(lse)[..., 0] + np.log(get(lse)[..., 1]) if pairs else lse
    assert_close(lse, np.reshape([2, 2, np.log(2), 4, 4, -np.inf], (-1, 1)), 1e-6)


def test_a_float32_accumulator_does_not_pile_up_rounding(place, rng):
    values, lse = rng.standard_normal((300, 2, 4, 128)).astype(BF16), rng.standard_normal((300, 2, 4), "f")
    out, total = place.put(values[0], "f"), place.put(lse[0])
    for part in zip(values[1:], lse[1:], strict=True):
        merge_states(out, total, *map(place.put, part), out=out, lse_out=total)
    assert_close(out, state(np.moveaxis(lse, 0, -1).astype("d"), np.moveaxis(values, 0, 2).astype("d"))[0], 1e-5)


def test_strided_arrays_and_a_narrower_output(place, rng):
    (a, b), (of_a, of_b) = rng.standard_normal((2, 5, 3, 128), "f"), rng.standard_normal((2, 5, 3), "f")
    want, want_lse = state(np.stack([of_a, of_b], -1), np.stack([a, b], 2))
    whole, lse = place.put(np.full((5, 3, 130), 7, np.float16)), place.put(np.zeros((3, 5), "f")).T
    turned = place.put(b.swapaxes(0, 2)).swapaxes(0, 2)
    merge_states(place.put(a), place.put(of_a.T).T, turned, place.put(of_b), out=whole[..., 1:-1], lse_out=lse)
    assert_close(whole[..., 1:-1], want, 2e-3)
    assert_close(get(whole)[..., [0, -1]], 7)
    assert_close(lse, want_lse, 1e-5)


def test_bad_input_is_named_before_anything_is_written(place):
    out, lse = place.put(np.full((4, 2, 16), 7, "f")), place.put(np.zeros((4, 2), "f"))
    good = dict(out_a=out, lse_a=lse, out_b=place.put(np.zeros((4, 2, 16), "f")), lse_b=lse, out=out)
    for changes, error, message in [
        ({"out_b": out[:3]}, ValueError, r"out_b: expected shape \(4, 2, 16\)"),
        ({"lse_a": lse.T}, ValueError, r"lse_a: expected shape \(4, 2\)"),
        ({"lse_b": out[..., :2]}, ValueError, r"lse_b: expected shape \(4, 2\)"),
        ({"lse_a": place.put(np.zeros((4, 2), BF16))}, TypeError, "lse_a: expected float32"),
        ({"ops": [1]}, ValueError, "cu_q_lens: expected running totals"),
        ({"cu_q_lens": [0, 4], "ops": [3]}, ValueError, "ops: expected values from 0 to 2.*got 3"),
        ({"cu_q_lens": [0, 4], "ops": [-1]}, ValueError, "ops: .*got -1"),
        ({"cu_q_lens": [0, 4], "ops": [1, 1]}, ValueError, r"ops: expected shape \(1,\)"),
        ({"cu_q_lens": [0, 5], "ops": [1]}, ValueError, "cu_q_lens: .*at most 4"),
    ]:
        with pytest.raises(error, match=message):
            merge_states(**{**good, **changes})
    assert_close(out, 7)
