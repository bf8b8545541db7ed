import numpy as np
import pytest
from scipy import special

from cupymla import logprobs, sample
from cupymla.runtime.toolkit import cupy
from tests.support import FLOATS, assert_close, get


def assert_right(got, logits, tokens, top):
    logits = logits.astype(np.float64)
    logs, likeliest = special.log_softmax(logits, -1), np.argsort(-logits, axis=-1, kind="stable")[..., :top]
    assert [each.dtype for each in got] == [np.float32, np.int64, np.float32]
    assert [each.shape for each in got] == [tokens.shape, likeliest.shape, likeliest.shape]
    assert_close(got.top_tokens, likeliest)
    assert_close(got.top_values, np.take_along_axis(logs, likeliest, -1), 2e-6, 2e-7)
    chosen = np.take_along_axis(logs, tokens[..., None], -1)[..., 0]
    assert_close(got.chosen, np.where(tokens == -1, 0, chosen), 2e-6, 2e-7)


def check(place, rng, logits, top, placed=None):
    tokens = rng.integers(logits.shape[-1], size=logits.shape[:-1])
    tokens.flat[:2] = -1, logits.shape[-1] - 1
    got = logprobs(place.put(logits) if placed is None else placed, place.put(tokens), top=top)
    assert_right(got, logits, tokens, top)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("vocabulary", "top"), [(1, 1), (7, 7), (513, 100), (4099, 9), (50257, 0), (129280, 20), (262144, 1), (300001, 100)]
)
def test_it_follows_the_formula(place, rng, dtype, vocabulary, top):
    check(place, rng, (3 * rng.standard_normal((3, vocabulary))).astype(dtype), top)


@pytest.mark.parametrize("top", [5, 100])
@pytest.mark.parametrize("kind", ["masked", "few values", "equal", "negative", "huge", "rising", "falling", "zeros"])
def test_awkward_rows(place, rng, kind, top):
    logits = rng.standard_normal((3, 60000))
    logits = {
        "masked": np.where(np.arange(60000) % [[20000], [2000], [2]] == 1, logits, -np.inf),
        "few values": np.round(logits),
        "equal": np.full_like(logits, 2.5),
        "negative": logits - 1000,
        "huge": logits * 2e37,
        "rising": np.sort(logits),
        "falling": -np.sort(logits),
        "zeros": np.where(logits > 3.5, 1e-44, np.copysign(0, logits)),
    }[kind]
    check(place, rng, logits.astype(np.float32), top)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_prompts_and_strided_rows(place, rng, dtype):
    wide = (3 * rng.standard_normal((3, 5, 6001))).astype(dtype)
    for view in (lambda x: x[:, :-1], lambda x: x[:, -1, 1:], lambda x: x[::-1, 0, :4096], lambda x: x[:, 1, ::2]):
        check(place, rng, view(wide), 4, view(place.put(wide)))


def test_a_row_depends_on_no_other_and_agrees_with_sample(place, rng):
    logits = place.put(3 * rng.standard_normal((9, 20000), np.float32))
    tokens, drawn = sample(logits, seeds=np.arange(9), return_logprobs=True)
    together = logprobs(logits, tokens, top=3)
    assert_close(together.chosen, drawn, 2e-5)
    for got, want in zip(logprobs(logits[4:5], tokens[4:5], top=3), together, strict=True):
        assert_close(got, want[4:5])


def test_broken_rows(place):
    logits = np.full((4, 9000), -np.inf, np.float32)
    logits[0], logits[2], logits[3] = np.nan, 1, np.nan
    logits[2, [40, 8000]], logits[3, [12, 700]] = np.inf, -5
    got = logprobs(place.put(logits), [0, 1, 2, 3], top=3)
    assert get(got.top_tokens).tolist() == [[0, 1, 2], [0, 1, 2], [40, 8000, 0], [12, 700, 0]]
    assert_close(
        got.top_values, [[-np.inf] * 3, [-np.inf] * 3, [0, 0, -np.inf], [-np.log(2), -np.log(2), -np.inf]], 1e-6
    )
    assert_close(got.chosen, -np.inf)


def test_what_is_not_asked_for(place):
    logits = place.put(np.log([[0.25, 0.75]]), np.float32)
    got = logprobs(logits, top=1)
    assert got.chosen is None
    assert_close(got.top_values, np.log(0.75), 1e-6)
    assert [each.shape for each in logprobs(logits)[1:]] == [(1, 0), (1, 0)]
    assert [each.shape for each in logprobs(logits[:0], [], top=2)] == [(0,), (0, 2), (0, 2)]


def test_a_graph_reads_everything_anew(gpu, rng):
    logits, tokens = gpu.put(np.zeros((4, 9001), np.float32)), gpu.put(np.zeros(4, np.int32))
    logprobs(logits, tokens, top=5)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        got = logprobs(logits, tokens, top=5)
        graph = stream.end_capture()
        for _ in range(2):
            logits.set(rng.standard_normal(logits.shape, np.float32))
            tokens.set(rng.integers(-1, 9001, 4, np.int32))
            graph.launch()
            assert_right(got, get(logits), get(tokens), 5)


def test_device_tokens_outside_the_vocabulary_are_impossible(gpu):
    got = logprobs(gpu.put(np.zeros((5, 1), np.float32)), gpu.put([-(2**63), -2, 1, 2**32, 0]))
    assert_close(got.chosen, [-np.inf] * 4 + [0])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tokens": [0, 200]}, r"tokens: expected tokens from 0 to 199, or -1 for padding, got 200 at \[1\]"),
        ({"tokens": [-100, 0]}, "tokens: expected tokens from 0 to 199"),
        ({"tokens": [0, 1, 2]}, r"tokens: expected shape \(2\)"),
        ({"tokens": [[0], [1]]}, "tokens: expected 1 axes"),
        ({"top": 101}, "top: expected at most 100, got 101"),
        ({"top": -1}, "top: expected at least 0"),
        ({"top": [1, 2]}, "top: expected an integer"),
        ({"logits": np.zeros((2, 5), np.float32), "top": 6}, "top: expected at most 5, got 6"),
        ({"logits": np.zeros((2, 5))}, "logits: expected float32"),
    ],
)
def test_bad_input(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        logprobs(**{"logits": np.zeros((2, 200), np.float32), **given})
