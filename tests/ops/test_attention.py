import numpy as np
import pytest

from cupymla import attention
from cupymla.ops.attention import shared_rope_attention
from cupymla.runtime.toolkit import cupy
from tests.support import BF16, FLOATS, TOLERANCE, assert_close, attend_heads, get, rms, rounding_to

QUERIES, KEYS = [1, 64, 0, 65, 300, 5, 129, 513], [1, 64, 9, 200, 300, 0, 700, 257]


class Problem:
    """Random ragged sequences. The tokens after the last totals are NaN."""

    def __init__(self, place, rng, queries=QUERIES, keys=KEYS, heads=2, widths=(192, 128), dtype="bfloat16"):
        self.place, self.dtype, self.scale = place, dtype, 3 / np.sqrt(widths[0])
        self.totals = np.cumsum([0, *queries]), np.cumsum([0, *keys])
        shapes = (sum(queries), widths[0]), (sum(keys), widths[0]), (sum(keys), widths[1])
        self.data = [rng.standard_normal((n + 3, heads, width), "f").astype(dtype) for n, width in shapes]
        for array in self.data:
            array[-3:] = np.nan

    def run(self, data=None, **keywords):
        data = data or map(self.place.put, self.data)
        return attention(*data, *map(self.place.put, self.totals), **{"scale": self.scale, **keywords})

    def expected(self, scale, causal, rounded=lambda x: x):
        q, k, v = (np.split(array, self.totals[index > 0][1:]) for index, array in enumerate(self.data))
        k[-1], v[-1] = k[-1][:0], v[-1][:0]
        parts = [attend_heads(np.nan_to_num(a), b, c, scale, causal, rounded) for a, b, c in zip(q, k, v, strict=True)]
        return [np.concatenate(each) for each in zip(*parts, strict=True)]

    def check(self, data=None, **keywords):
        out, lse = self.run(data, **keywords)
        settings = keywords.get("scale", self.scale), keywords.get("causal", True)
        want, want_lse = self.expected(*settings)
        assert (out.shape, out.dtype, lse.shape, lse.dtype) == (want.shape, self.data[0].dtype, want_lse.shape, "f")
        assert_close(out, want, TOLERANCE[self.dtype])
        assert_close(lse, want_lse, 2e-4, 1e-6)
        if self.dtype != "float32":
            plain, _ = self.expected(*settings, rounding_to(self.dtype))
            assert rms(get(out).astype(np.float64) - want) <= 2 * rms(plain - want)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("widths", [(192, 128), (256, 256), (128, 128), (96, 64)], ids=str)
def test_tuned_widths(place, rng, widths, dtype):
    problem = Problem(place, rng, widths=widths, dtype=dtype)
    problem.check()
    problem.check(causal=False)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("widths", [(16, 16), (80, 208), (240, 48), (144, 144)], ids=str)
def test_other_widths(place, rng, widths, dtype):
    Problem(place, rng, widths=widths, dtype=dtype).check()


@pytest.mark.parametrize(
    ("queries", "keys", "heads"),
    [([1100], [1100], 30), ([40], [5000], 3), ([3] * 500, [7, 130, 0, 60] * 125, 1), ([260, 30], [260, 500], 140)],
    ids=["sections of heads", "long", "many sequences", "many heads"],
)
def test_ways_of_dividing_the_work(place, rng, queries, keys, heads):
    Problem(place, rng, queries, keys, heads, widths=(96, 64)).check()


@pytest.mark.parametrize("scale", [0, -0.1, np.float64(0.1), 1])
def test_any_scale(place, rng, scale):
    Problem(place, rng, [70, 200], [300, 200], widths=(16, 16)).check(scale=scale)


def test_more_queries_than_keys(place):
    q, kv = place.put(np.zeros((1024, 2, 128), BF16)), place.put(np.ones((256, 2, 128), BF16))
    out, lse = attention(q, kv, kv, [0, 1024], [0, 256], scale=1)
    assert_close(out, np.reshape([0] * 768 + [1] * 256, (-1, 1, 1)))
    assert_close(lse, np.r_[[-np.inf] * 768, np.log(np.arange(1, 257))][:, None], 1e-5)


def test_nan_in_one_sequence_stays_there(place, rng):
    problem = Problem(place, rng, [70, 10, 70], [70, 10, 70])
    clean = get(problem.run()[0]).astype("f")
    for array in (*problem.data, clean):
        array[70:80] = np.nan
    np.testing.assert_array_equal(get(problem.run()[0]).astype("f"), clean)


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_strided_arrays(place, rng, dtype, shift):
    problem = Problem(place, rng, [70, 200], [300, 200], heads=3, widths=(128, 128), dtype=dtype)
    q, k, v = problem.data
    kv, by_head = place.put(np.stack([k, v], 1)), place.put(q.swapaxes(0, 1))
    whole = place.put(np.full((len(q), 3, 136), 7, dtype))
    problem.check([by_head.swapaxes(0, 1), kv[:, 0], kv[:, 1]], out=whole[..., shift : shift + 128])
    assert_close(whole[..., shift + 128 :], 7)
    k[:] = k[:, :1]
    xp = cupy if place.on_gpu else np
    problem.check([place.put(q[::-1])[::-1], xp.broadcast_to(place.put(k[:, :1]), k.shape), kv[:, 1]])


def test_nothing_to_do(place):
    q, nothing = place.put(np.ones((2, 1, 16), BF16)), place.put(np.ones((0, 1, 16), BF16))
    assert attention(nothing, q, q, [0, 0], [0, 2], scale=1)[0].shape == (0, 1, 16)
    for totals in (([0, 2], [0, 0]), ([0], [0])):
        out, lse = attention(q, nothing, nothing, *totals, scale=1)
        assert_close(out, 0)
        assert_close(lse, -np.inf)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_wild_device_totals_stay_inside_the_arrays(gpu, rng, dtype):
    data, wild = gpu.put(np.ones((300, 2, 128), dtype)), [-(2**63), -1, 0, 1, 70, 299, 300, 301, 2**31, 2**63 - 1]
    for _ in range(10):
        guarded = gpu.put(np.full((302, 2, 128), 7, dtype))
        attention(data, data, data, *(gpu.put(rng.choice(wild, 6)) for _ in range(2)), scale=1, out=guarded[1:-1])
        assert_close(get(guarded)[[0, -1]], 7)


def test_bad_input_is_named_before_anything_is_written(place):
    def zeros(*shape, dtype=BF16):
        return place.put(np.zeros(shape, dtype))

    out = place.put(np.full((4, 2, 16), 7, BF16))
    good = dict(q=zeros(4, 2, 32), k=zeros(6, 2, 32), v=zeros(6, 2, 16), cu_q_lens=[0, 1, 4], cu_kv_lens=[0, 3, 6])
    for changes, error, message in [
        ({"q": zeros(4, 64)}, ValueError, "q: expected shape"),
        ({"k": zeros(6, 1, 32)}, ValueError, r"k: expected shape \(keys, 2, 32\), got \(6, 1, 32\)"),
        ({"v": zeros(5, 2, 16)}, ValueError, "v: expected shape"),
        ({"v": zeros(6, 2, 16, dtype="f")}, TypeError, "v: expected bfloat16, got float32"),
        ({"cu_q_lens": [0, 3, 2]}, ValueError, "cu_q_lens: .*never fall"),
        ({"cu_q_lens": [1, 2, 4]}, ValueError, "cu_q_lens: .*start at 0"),
        ({"cu_q_lens": []}, ValueError, "cu_q_lens: .*start at 0"),
        ({"cu_kv_lens": [0, 3, 7]}, ValueError, "cu_kv_lens: .*at most 6, got 7"),
        ({"cu_kv_lens": [0, 6]}, ValueError, r"cu_kv_lens: expected shape \(3,\)"),
        *[({"q": zeros(4, 2, 24), "k": zeros(6, 2, 24)}, ValueError, "q: .*multiple of 16")] * place.on_gpu,
    ]:
        with pytest.raises(error, match=message):
            attention(**{**good, **changes}, scale=1, out=out)
    assert_close(out, 7)


@pytest.mark.parametrize(("nope", "rope"), [(128, 64), (192, 64), (128, 0)])
@pytest.mark.parametrize("causal", [True, False])
def test_keys_whose_rope_part_all_heads_share(place, rng, nope, rope, causal):
    """Keys and values are halves of one array, and the RoPE keys the end of another, as in a model."""
    problem = Problem(place, rng, heads=3, widths=(nope + rope, 128))
    q, k, v = problem.data
    k[..., nope:] = k[:, :1, nope:]
    q, expanded, rows = map(place.put, (q, np.concatenate([k[..., :nope], v], 2), k[:, 0]))
    parts = expanded[..., :nope], rows[:, nope:], expanded[..., nope:]
    got = shared_rope_attention(q, *parts, *map(place.put, problem.totals), scale=problem.scale, causal=causal)
    out, lse = problem.expected(problem.scale, causal)
    assert_close(got[0], out, TOLERANCE["bfloat16"])
    assert_close(got[1], lse, 2e-4, 1e-6)
