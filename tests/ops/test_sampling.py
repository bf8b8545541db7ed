import contextlib

import numpy as np
import pytest

from cupymla import sample, softmax
from cupymla.reference import philox
from cupymla.runtime.toolkit import cupy
from tests import draws
from tests.support import FLOATS, assert_close, get

SETTINGS = [
    (1, 0, 1, 0),
    (0, 5, 0.5, 0.1),
    (0.7, 50, 0.9, 0),
    (0.7, 0, 0.9, 0),
    (3, 0, 0.5, 0),
    (1.5, 1, 1, 0),
    (1, 3000, 1, 0),
    (2, 100000, 0.99, 0.001),
    (1, -1, 1, 0.05),
    (1e-6, 0, 0.999, 0),
    (1, 2, 0.01, 1),
    (50, 7, 0.7, 0),
]
"""Temperature, top-k, top-p, min-p."""


def by_name(settings):
    return dict(
        zip(("temperature", "top_k", "top_p", "min_p"), map(np.array, zip(*settings, strict=True)), strict=True)
    )


def check(place, rng, logits, settings, placed=None):
    placed, uniforms = place.put(logits) if placed is None else placed, rng.random(len(logits))
    given = {name: place.put(each) for name, each in by_name(settings).items()}
    got = get(softmax(placed, **given))
    tokens, logprobs = map(get, sample(placed, uniforms=place.put(uniforms), return_logprobs=True, **given))
    assert (got.dtype, tokens.dtype, logprobs.dtype, got.shape) == (np.float32, np.int64, np.float32, logits.shape)
    compared = 0
    for row, setting in enumerate(settings):
        with contextlib.suppress(draws.TooClose):
            want = draws.probabilities(logits[row], *setting)
            assert_close(got[row], want, 1e-36, 2e-5)
            assert tokens[row] in draws.possible_draws(want, uniforms[row])
            assert_close(
                logprobs[row], np.log((want if setting[0] else draws.probabilities(logits[row]))[tokens[row]]), 2e-5
            )
            compared += 1
    assert compared >= 0.75 * len(settings)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("vocabulary", [1, 2, 7, 129, 1000, 4099, 32000, 50257, 129280, 300001])
def test_mixed_requests_follow_the_formula(place, rng, dtype, vocabulary):
    check(place, rng, (3 * rng.standard_normal((len(SETTINGS), vocabulary))).astype(dtype), SETTINGS)


@pytest.mark.parametrize("kind", ["masked", "few values", "equal", "negative", "huge", "rising", "signed zeros"])
def test_awkward_rows(place, rng, kind):
    logits = rng.standard_normal((len(SETTINGS), 20000))
    logits = {
        "masked": np.where(rng.random(logits.shape) < np.geomspace(0.001, 0.9, len(logits))[:, None], logits, -np.inf),
        "few values": np.round(logits),
        "equal": np.full_like(logits, 2.5),
        "negative": logits - 1000,
        "huge": logits * 5e37,
        "rising": np.sort(logits),
        "signed zeros": np.where(logits > 3.5, 1e-44, np.copysign(0, logits)),
    }[kind]
    check(place, rng, logits.astype(np.float32), SETTINGS)


@pytest.mark.parametrize("kind", ["flat", "falling", "heavy tail", "masked by a number"])
def test_rows_in_which_many_tokens_are_in_question(place, rng, kind):
    """On a GPU these overflow the list of candidates, or need a lower bound than the first one tried."""
    logits = rng.standard_normal((len(SETTINGS), 70000))
    logits = {
        "flat": np.round(logits / 4, 2),
        "falling": -np.sort(3 * logits),
        "heavy tail": np.where(logits > 3.3, logits + 6, np.round(logits / 8, 2)),
        "masked by a number": np.where(logits > 2, 3 * logits, np.finfo(np.float32).min),
    }[kind]
    check(place, rng, logits.astype(np.float32), SETTINGS)


def test_a_million_tokens(place, rng):
    check(place, rng, 3 * rng.standard_normal((2, 2**20 + 3), np.float32), SETTINGS[2:4])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_strided_rows(place, rng, dtype):
    wide = (3 * rng.standard_normal((len(SETTINGS), 3, 6001))).astype(dtype)
    for view in (lambda x: x[:, -1, 1:], lambda x: x[::-1, 0, :4096], lambda x: x[:, 1, ::2]):
        check(place, rng, view(wide), SETTINGS, view(place.put(wide)))


def test_filters_agree_with_transformers(place, rng):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    logits = 2 * rng.standard_normal((16, 5000), np.float32)
    for temperature, top_k, top_p, min_p in (
        (0.7, 50, 0.9, 0),
        (1.3, 5000, 0.6, 0),
        (1, 300, 0.95, 0.02),
        (2, 9, 1, 0.5),
    ):
        warpers = transformers.TemperatureLogitsWarper(float(temperature)), transformers.TopKLogitsWarper(top_k)
        warpers += transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)
        want = transformers.LogitsProcessorList(warpers)(None, torch.tensor(logits).double()).softmax(-1)
        assert_close(softmax(place.put(logits), temperature, top_k=top_k, top_p=top_p, min_p=min_p), want, 0, 2e-5)


def test_ties_with_the_last_token_stay(place):
    logits = place.put(np.log([[0.2, 0.4, 0.2, 0.1, 0.1]]), np.float32)
    for settings in ({"top_p": 0.5}, {"top_k": 2}, {"min_p": 0.3}):
        assert_close(softmax(logits, **settings), [0.25, 0.5, 0.25, 0, 0], 1e-6)
    assert get(sample(place.put([[1, 3, 3, 0]], np.float32), temperature=0)).tolist() == [1]


@pytest.mark.parametrize("vocabulary", [6, 70000])
def test_the_ends_of_the_unit_interval(place, vocabulary):
    logits = np.zeros((3, vocabulary), np.float32)
    logits[:, :2] = logits[:, -2:] = -np.inf
    logits[:, 2] = -60
    for dtype in (np.float32, np.float64):
        uniforms = place.put([0, np.nextafter(dtype(1), dtype(0)), 1e-20], dtype)
        assert get(sample(place.put(logits), uniforms=uniforms)).tolist()[:2] == [2, vocabulary - 3]


def test_a_broken_row_gives_its_first_largest_logit_and_spoils_no_other(place):
    logits = np.full((5, 9000), -np.inf, np.float32)
    logits[0], logits[1, 7], logits[3], logits[4] = np.nan, 0, 1, np.nan
    logits[3, [40, 8000]], logits[4, 12] = np.inf, -5
    for settings in ({}, {"top_k": 3, "top_p": 0.5, "min_p": 0.1}, {"temperature": 0}):
        tokens, logprobs = sample(place.put(logits), return_logprobs=True, **settings)
        assert get(tokens).tolist() == [0, 7, 0, 40, 12]
        assert_close(logprobs, [-np.inf, 0, -np.inf, 0, 0], 1e-6)
        assert_close(softmax(place.put(logits), **settings), np.arange(9000) == get(tokens)[:, None])


def test_philox_gives_its_published_answers():
    def top_bits(first, second):
        return ((first << 32 | second) >> 11) * 2.0**-53

    assert philox.uniforms([0], 0, 0, 0) == top_bits(0x6627E8D5, 0xE169C58D)
    key, offset = np.array([0x299F31D0_A4093822], np.uint64), np.array([0x85A308D3_243F6A88], np.uint64)
    assert philox.uniforms(key, offset, 0x13198A2E, 0x03707344) == top_bits(0xD16CFE09, 0x94FDCCEB)


def test_seeds_give_the_same_numbers_on_both_sides(place, rng):
    seeds, offsets = rng.integers(2**64, size=40, dtype=np.uint64), rng.integers(2**62, size=40)
    logits = place.put(np.zeros((40, 3, 4096), np.float32))
    want = (philox.uniforms(seeds[:, None], offsets[:, None], np.arange(3), 0) * 4096).astype(int)
    assert_close(sample(logits, seeds=place.put(seeds), offsets=place.put(offsets)), want)
    assert_close(sample(logits.reshape(120, -1), seeds=seeds.tolist(), offsets=offsets[:, None]), want.ravel())
    assert_close(sample(logits[:1], seeds=int(seeds[0]), offsets=int(offsets[0])), want[:1])


def test_a_request_depends_on_neither_its_row_nor_its_neighbours(place, rng):
    """On a GPU the batch decides which kernel first reads a row, and how many blocks write it."""
    logits, settings = 2 * rng.standard_normal((144, 24000), np.float32), by_name(SETTINGS * 12)
    settings["seeds"] = np.arange(144)

    def run(rows):
        own = {name: each[rows] for name, each in settings.items()}
        tokens, logprobs = sample(place.put(logits[rows]), return_logprobs=True, **own)
        del own["seeds"]
        return get(tokens), get(logprobs), get(softmax(place.put(logits[rows]), **own))

    together = run(np.arange(144))
    for rows in (rng.permutation(144), rng.permutation(144)[:20], [3], [7, 2]):
        for got, want in zip(run(rows), together, strict=True):
            assert_close(got, want[rows])


@pytest.mark.parametrize("setting", [(1, 0, 1, 0), (0.8, 12, 0.9, 0.05)])
@pytest.mark.parametrize("varied", ["seeds", "offsets", "neither"])
def test_draws_follow_the_distribution(place, rng, setting, varied):
    logits, count = rng.standard_normal(30, np.float32), 20000
    given = {"seeds": {"seeds": np.arange(count)}, "offsets": {"seeds": 5, "offsets": np.arange(count)}, "neither": {}}
    tokens = get(sample(place.put(np.tile(logits, (count, 1))), **by_name([setting]), **given[varied]))
    assert draws.fit(tokens, draws.probabilities(logits, *setting)) > (1e-9 if varied == "neither" else 1e-3)


def test_fresh_draws_differ(place):
    logits = place.put(np.zeros((8, 50000), np.float32))
    assert len({*get(sample(logits)), *get(sample(logits))}) > 13


@pytest.mark.parametrize("spelling", ["None", "seeded"])
def test_seeded_and_unseeded_requests_in_one_batch(place, spelling):
    logits, seeded = place.put(np.zeros((24, 50000), np.float32)), np.arange(24) % 3 == 0
    seeds = [2**64 - 1 - row if seeded[row] else 5 for row in range(24)]
    alone = get(sample(logits, seeds=seeds, offsets=9))
    given = {"seeds": [each if kept else None for each, kept in zip(seeds, seeded, strict=True)]}
    if spelling == "seeded":
        given = {"seeds": place.put(seeds, np.uint64), "seeded": place.put(seeded)}
    first, second = (get(sample(logits, offsets=9, **given)) for _ in range(2))
    assert_close(first[seeded], alone[seeded])
    assert_close(second[seeded], alone[seeded])
    assert len({*first[~seeded], *second[~seeded]}) > 28


def test_a_graph_reads_anew_which_requests_are_seeded(gpu):
    logits, seeded = gpu.put(np.zeros((8, 50000), np.float32)), gpu.put(np.zeros(8, np.int32))
    seeds = gpu.put(np.arange(8))
    want = get(sample(logits, seeds=seeds))
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        tokens = sample(logits, seeds=seeds, seeded=seeded)
        graph, seen = stream.end_capture(), set()
        seeded[:4] = 1
        for _ in range(4):
            graph.launch()
            assert_close(tokens[:4], want[:4])
            seen.update(get(tokens[4:]))
        assert len(seen) > 13


def test_a_graph_draws_afresh_and_reads_its_settings_anew(gpu):
    logits, temperature = gpu.put(np.zeros((8, 50000), np.float32)), gpu.put(np.ones(8, np.float16))
    sample(logits)
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        tokens = sample(logits, temperature=temperature, top_k=[0] * 8)
        graph, seen = stream.end_capture(), set()
        for _ in range(3):
            graph.launch()
            seen.update(get(tokens))
        temperature[...] = 0
        graph.launch()
        assert len(seen) > 20 and not get(tokens).any()


def test_wild_device_settings_give_tokens_in_range(gpu, rng):
    wild = np.array([np.nan, np.inf, -np.inf, -1, 0, 1e-45, 1e38, 2], np.float32)
    settings = {name: gpu.put(rng.choice(wild, 200)) for name in ("temperature", "top_p", "min_p", "uniforms")}
    top_k = gpu.put(rng.choice([-(2**63), 2**63 - 1, 2**32 + 1, 3], 200))
    tokens = get(sample(gpu.put(rng.standard_normal((200, 777), np.float32)), top_k=top_k, **settings))
    assert ((tokens >= 0) & (tokens < 777)).all()


def test_torch_tensors_and_no_rows(place):
    torch = pytest.importorskip("torch")
    if place.on_gpu and not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    logits = torch.eye(4, device=place.device, dtype=torch.bfloat16) * 50
    assert sample(logits, temperature=torch.ones(2, 1, device=place.device), top_k=torch.tensor(2)).tolist() == [
        0,
        1,
        2,
        3,
    ]
    assert sample(logits[:0]).shape == (0,) and softmax(logits[:0]).shape == (0, 4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": -0.1}, "temperature: expected values finite and at least 0, got -0.1"),
        ({"temperature": [1, np.nan]}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": [1, 1, 1]}, "temperature: expected requests that share 4 rows equally, got 3"),
        ({"temperature": [1, 1], "top_k": [1, 2, 3, 4]}, "top_k: expected a scalar or 2 values"),
        ({"temperature": np.ones((2, 2))}, "temperature: expected a scalar, or shape"),
        ({"top_p": 0}, r"top_p: expected values in \(0, 1\]"),
        ({"top_p": [1, 1.01]}, "top_p"),
        ({"min_p": 2}, "min_p"),
        ({"top_k": 2.5}, "top_k"),
        ({"uniforms": [0, 0, 0, 1]}, "uniforms: expected values"),
        ({"uniforms": [0, 0]}, "uniforms: expected shape"),
        ({"uniforms": [0] * 4, "seeds": 1}, "uniforms: expected None beside seeds"),
        ({"offsets": 1}, "offsets"),
        ({"seeds": 2**64}, "seeds"),
        ({"seeded": [True] * 4}, "seeded: expected None without seeds"),
        ({"seeds": [1, None], "seeded": [1, 0]}, "seeded: expected None beside seeds of which some are None"),
        ({"seeds": [1, 2], "seeded": [1, 0, 0, 0]}, "seeded: expected a scalar or 2 values"),
        ({"logits": np.zeros(5, np.float32)}, "logits: expected shape"),
        ({"logits": np.zeros((4, 0), np.float32)}, "logits"),
        ({"logits": np.zeros((4, 5))}, "logits: expected float32"),
    ],
)
def test_bad_input(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sample(**{"logits": np.zeros((4, 5), np.float32), **settings})


def test_the_debug_switch_checks_device_settings(gpu, monkeypatch):
    monkeypatch.setattr("cupymla.options.debug", True)
    with pytest.raises(ValueError, match=r"top_p: .* got 1.5"):
        softmax(gpu.put(np.zeros((2, 5), np.float32)), top_p=gpu.put([0.5, 1.5]))
