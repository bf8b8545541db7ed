import collections

import numpy as np
import pytest

from cupymla import accept, adjust_logits, sample
from cupymla.runtime.toolkit import cupy
from tests.support import FLOATS, assert_close, get

PENALTIES = {
    "repetition_penalty": [1.3, 1, 0.6, 1, 1, 2],
    "presence_penalty": [0.7, 0, -2, 1.5, 0, 0],
    "frequency_penalty": [0.2, 0, -0.1, 0, 0.4, 0],
}
"""Of six requests."""


def formula(logits, prompt, output, repetition, presence, frequency, bias, words):
    """One row in float64, a token at a time. Also the size of the terms, to which rounding is in proportion."""
    values, counts = logits.astype(np.float64), collections.Counter(output)
    for token, value in bias:
        if token != -1:
            values[token] += value
    sizes = np.abs(values) + np.abs(logits.astype(np.float64))
    for token in {*prompt, *output} - {-1}:
        values[token] = values[token] / repetition if values[token] > 0 else values[token] * repetition
        values[token] -= frequency * counts[token] + presence * (counts[token] > 0)
        sizes[token] = 2 * sizes[token] + abs(frequency) * counts[token] + abs(presence)
    tokens = np.arange(len(values))
    return np.where(words[tokens // 32] >> tokens % 32 & 1, values, -np.inf), sizes


def requests(rng, vocabulary, rows_each=1, length=700):
    """Tokens repeat, lie at the ends of the row and of a kernel's tile, and have padding anywhere among them."""
    common = np.r_[
        -1, -1, -1, 0, vocabulary - 1, np.array([8191, 8192]) % vocabulary, rng.integers(vocabulary, size=99)
    ]
    biased = np.stack([rng.permutation(np.unique(common))[:9] for _ in range(6)])
    return {
        "prompt_tokens": rng.choice(np.r_[common[:50], rng.integers(vocabulary, size=length)], (6, 3 * length)),
        "output_tokens": rng.choice(common, (6, length)),
        "bias": (biased, np.where(biased == -1, np.nan, 5 * rng.standard_normal(biased.shape)).astype(np.float32)),
        "bitmask": rng.integers(-(2**31), 2**31, (6 * rows_each, -(-vocabulary // 32)), np.int32),
        **{name: np.float32(each) for name, each in PENALTIES.items()},
    }


def placed(place, given):
    return {name: tuple(map(place.put, each)) if name == "bias" else place.put(each) for name, each in given.items()}


def assert_right(got, logits, given, roundoff=0.0):
    got, logits = (each.reshape(-1, logits.shape[-1]) for each in (get(got).astype(np.float64), logits))
    rows_each = len(logits) // 6
    for row, (request, position) in enumerate(np.ndindex(6, rows_each)):
        output = given["output_tokens"][request].tolist()
        output = output[: len(output) - (rows_each - 1 - position)]
        penalties = (float(given[name][request]) for name in PENALTIES)
        bias = zip(given["bias"][0][request], given["bias"][1][request], strict=True)
        prompt = given["prompt_tokens"][request].tolist()
        want, sizes = formula(logits[row], prompt, output, *penalties, bias, given["bitmask"][row])
        kept = np.isfinite(want)
        assert_close(got[row, ~kept], -np.inf)
        assert (np.abs(got[row, kept] - want[kept]) <= 2**-22 * sizes[kept] + roundoff * np.abs(want[kept])).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("vocabulary", "rows_each"), [(1, 1), (33, 4), (8192, 1), (9001, 3), (129280, 1)])
def test_mixed_requests_follow_the_formula(place, rng, dtype, vocabulary, rows_each):
    logits = (3 * rng.standard_normal((6, rows_each, vocabulary))).astype(dtype)
    given = requests(rng, vocabulary, rows_each)
    got = adjust_logits(source := place.put(logits), **placed(place, given))
    assert (got.dtype, got.shape) == (np.float32, logits.shape)
    assert_right(got, logits, given)
    assert_close(source, logits)
    assert_close(adjust_logits(source.reshape(-1, vocabulary), **given), got.reshape(-1, vocabulary))


def test_worked_by_hand(place):
    """The bias comes first, and changes the sign by which the repetition penalty goes. Only the output is counted."""
    got = adjust_logits(
        place.put([[4, -4, 4, -1, 4, 4, 4, 4]], np.float32), prompt_tokens=[[0, 0, 1, -1]], output_tokens=[[2, 3, 2]],
        repetition_penalty=2, presence_penalty=0.25, frequency_penalty=1, bitmask=np.int32([[0b10111111]]),
        bias=([[3, 4, 4, 5, 6]], [[5, 1, 2, -np.inf, 100]]),
    )  # fmt: skip
    assert_close(got, [[2, -8, -0.25, 0.75, 7, -np.inf, -np.inf, 4]])


def test_with_no_adjustment_only_the_type_changes(place):
    logits = np.array([[1.5, -np.inf, np.inf, 0, -3]], np.float16)
    assert_close(adjust_logits(place.put(logits)), logits)
    assert_close(
        adjust_logits(place.put(logits), prompt_tokens=[[]], output_tokens=[[0, 1, 2]], bias=([[]], [[]])), logits
    )
    assert adjust_logits(place.put(logits[:0]), output_tokens=[]).shape == (0, 5)


def test_nan_stays_unless_it_is_masked(place):
    logits = place.put([[np.nan, np.nan, 1]], np.float32)
    got = get(adjust_logits(logits, output_tokens=[[0, 1, 2]], presence_penalty=1, bitmask=np.uint32([[0b101]])))
    assert np.isnan(got[0, 0]) and got[0, 1:].tolist() == [-np.inf, 0]


def test_a_token_may_occur_more_often_than_16_bits_count(place):
    history, logits = place.put(np.ones((1, 70000), np.int32)), place.put(np.zeros((1, 3), np.float32))
    got = adjust_logits(logits, prompt_tokens=history, output_tokens=history, repetition_penalty=2, frequency_penalty=1)
    assert_close(got, [[0, -70000, 0]])


def test_drafts_give_the_tokens_of_plain_decoding(place, rng):
    """The model ignores its context, so only the penalties keep it from repeating one token."""
    model = rng.standard_normal((3, 1, 12), np.float32)
    penalties = {"repetition_penalty": [1.5, 1, 1.1], "presence_penalty": 0.3, "frequency_penalty": [0.1, 0.5, 0.2]}
    plain = np.empty((3, 0), int)
    for _ in range(8):
        adjusted = adjust_logits(place.put(model), output_tokens=plain, **penalties)
        plain = np.hstack([plain, get(sample(adjusted, temperature=0))])
    counts = np.array([4, 0, 2])
    candidates = np.where(np.arange(5) <= counts[:, None], plain[:, 2:7], -1)
    history = np.hstack([plain[:, :3], np.full((3, 6), -1), candidates[:, 1:]])
    adjusted = adjust_logits(place.put(model.repeat(5, 1)), output_tokens=history, **penalties)
    got = accept(candidates, adjusted, temperature=0)
    assert len({*plain[0]}) > 2
    assert_close(got.num_correct, counts)
    assert_close(got.bonus, plain[np.arange(3), 3 + counts])


@pytest.mark.parametrize(("dtype", "roundoff"), [("float32", 0), ("float16", 2**-11), ("bfloat16", 2**-8)])
def test_in_place_and_into_a_strided_out(place, rng, dtype, roundoff):
    logits, given = (1 + rng.random((12, 9000))).astype(dtype), requests(rng, 9000, 2, 50)
    source, wide = place.put(logits), place.put(np.full((12, 9003), np.nan), dtype)
    out = wide[::-1, 1:-2]
    assert adjust_logits(source, out=out, **given) is out
    assert adjust_logits(source, out=source, **given) is source
    assert_right(source, logits, given, roundoff)
    assert_close(get(wide)[::-1, 1:-2], source)
    assert np.isnan(get(wide)[:, [0, -2, -1]].astype(np.float32)).all()


def test_the_repetition_penalty_agrees_with_transformers(place, rng):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    logits, tokens = 3 * rng.standard_normal((4, 500), np.float32), rng.integers(500, size=(4, 300))
    biases = transformers.SequenceBiasLogitsProcessor({(int(token),): 4.0 for token in range(0, 500, 7)})
    processors = transformers.LogitsProcessorList([biases, transformers.RepetitionPenaltyLogitsProcessor(1.25)])
    want = processors(torch.tensor(tokens), torch.tensor(logits))
    given = {"prompt_tokens": tokens[:, :200], "output_tokens": tokens[:, 200:], "repetition_penalty": 1.25}
    bias = np.tile(np.arange(0, 500, 7), (4, 1)), np.full((4, 72), 4)
    assert_close(adjust_logits(place.put(logits), bias=bias, **given), want, 0, 2**-22)


def test_a_graph_reads_everything_anew(gpu, rng):
    logits, given = rng.standard_normal((6, 2, 9001), np.float32), requests(rng, 9001, 2)
    source, on_device = gpu.put(logits), placed(gpu, given)
    adjust_logits(source, **on_device)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        got = adjust_logits(source, **on_device)
        graph, given = stream.end_capture(), requests(rng, 9001, 2)
        given |= {name: given[name][::-1].copy() for name in PENALTIES}
        for name, values in given.items():
            for array, each in (
                zip(on_device[name], values, strict=True) if name == "bias" else [(on_device[name], values)]
            ):
                array.set(each)
        graph.launch()
        assert_right(got, logits, given)


def test_device_tokens_outside_the_vocabulary_are_padding(gpu):
    tokens = gpu.put([[-(2**63), -2, 5, 8191, 2**31, 2**32 + 1, 2**63 - 1, 3]])
    given = {"prompt_tokens": tokens, "output_tokens": tokens, "bias": (tokens, np.ones((1, 8)))}
    got = adjust_logits(gpu.put(np.ones((1, 5), np.float32)), repetition_penalty=4, frequency_penalty=1, **given)
    assert_close(got, [[1, 1, 1, -0.5, 1]])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"prompt_tokens": [[0], [40]]}, r"prompt_tokens: expected tokens from 0 to 39, or -1 .* got 40 at \[1, 0\]"),
        ({"output_tokens": [[0, -2]] * 4}, "output_tokens: expected tokens from 0 to 39"),
        ({"output_tokens": [[0, 1], [2]]}, "output_tokens: expected rows of equal length"),
        ({"output_tokens": [0, 1, 2, 3]}, "output_tokens: expected 2 axes"),
        ({"output_tokens": [[0]] * 3}, "output_tokens: expected requests that share 4 rows equally, got 3"),
        ({"output_tokens": [[0, 1]]}, "output_tokens: expected at least 3 columns, for the drafts"),
        ({"prompt_tokens": [[0]] * 4, "output_tokens": [[0]] * 2}, r"output_tokens: expected shape \(4, length\)"),
        ({"prompt_tokens": [[0]] * 4, "presence_penalty": [1, 2]}, "presence_penalty: expected a scalar or 4 values"),
        ({"repetition_penalty": 0}, "repetition_penalty: expected values finite and above 0, got 0"),
        ({"presence_penalty": np.nan}, "presence_penalty: expected values that are finite"),
        ({"frequency_penalty": [0, -np.inf]}, "frequency_penalty: expected values that are finite"),
        ({"bias": {3: 1.0}}, "bias: expected a pair"),
        ({"bias": ([[1]] * 4, None)}, "bias: expected a pair"),
        ({"bias": ([[40]] * 4, [[1]] * 4)}, "bias tokens: expected tokens from 0 to 39"),
        ({"bias": ([[1]] * 4, [[1, 2]] * 4)}, r"bias values: expected shape \(4, 1\)"),
        ({"bias": ([[1]] * 4, [[np.inf]] * 4)}, "bias values: expected finite numbers or -inf, got inf"),
        ({"bitmask": np.ones((4, 40), bool)}, "bitmask: expected int32 or uint32, got bool"),
        ({"bitmask": np.ones((4, 1), np.int32)}, r"bitmask: expected shape \(4, 2\), with a bit for each of the 40"),
        ({"out": np.zeros((4, 39), np.float32)}, "out: expected shape"),
        ({"out": np.zeros((4, 40))}, "out: expected float32"),
    ],
)
def test_bad_input_changes_nothing(given, message):
    logits = np.ones((4, 40), np.float32)
    with pytest.raises((TypeError, ValueError), match=message):
        adjust_logits(logits, **{"out": logits, "bitmask": np.zeros((4, 2), np.int32), **given})
    assert_close(logits, 1)


def test_out_may_not_overlap_the_logits_in_part(place):
    logits = place.put(np.zeros((2, 9), np.float32))
    with pytest.raises(ValueError, match="out: expected logits itself or memory of its own"):
        adjust_logits(logits[:, 1:], out=logits[:, :-1])
