import functools

import numpy as np
import pytest

import cupymla
from cupymla import PagedCache, prolog, quantise_channels
from cupymla.runtime.toolkit import cupy
from tests.prologs import Model, assert_within, to_int8
from tests.support import FLOATS, FORMATS, assert_close, get, rms

ALL = ("dq", "uq", "dkv")


def check(place, model, tokens, format=None, put=None, angles=None, weights=None):
    put, format = put or place.put, format or model.dtype
    settings = {"latent_dim": model.latent, "rope_dim": model.rope, "format": format, "scale": 0.5}
    settings |= {"dtype": None if format in FLOATS else model.dtype}
    cache, ideal = (
        place.cache(tokens // 16 + 2, 16, **settings),
        PagedCache(tokens // 16 + 2, 16, device="cpu", **settings),
    )
    slots = model.rng.permutation(cache.num_pages * 16)[:tokens]
    slots[2::5] = -1
    x, cos, sin = model.tokens(tokens)
    weights = weights or model.weights(put)
    got = prolog(
        put(x), weights, *(put(each.astype(angles or each.dtype)) for each in (cos, sin)), cache, place.put(slots)
    )

    want = model.formula(x, cos, sin)
    ideal.write(want["latent"].astype(np.float32), want["rope"].astype(np.float32), slots)
    every = np.arange(cache.num_pages * 16)
    pairs = [*zip(cache.read(every, dtype="float32"), ideal.read(every, dtype="float32"), strict=True)]
    pairs += [(each, want[name]) for name, each in got._asdict().items() if want[name] is not None]
    assert (got.q_norm_scale is None) == ("uq" not in model.int8)
    assert str(got.q_norm.dtype).endswith("int8" if "uq" in model.int8 else model.dtype)
    # Another order of summation flips a few roundings: each by a step of its type, and together by far less.
    step = {"float32": 2e-5, "float16": 2**-10, "bfloat16": 2**-7}[model.dtype]
    step = max(step, 2**-7) if model.int8 or format not in FLOATS else step
    for index, (mine, right) in enumerate(pairs):
        mine, right = get(mine).astype(np.float64), right.astype(np.float64)
        assert mine.shape == right.shape
        largest = np.abs(right).max(axis=-1, keepdims=True, initial=0)
        worst = 2**-3 if "fp8" in format and index < 2 else 2 * step
        assert (np.abs(mine - right) <= worst * largest).all(), index
        assert rms(mine - right) <= step / 2 * rms(right), index
    return got


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("int8", [(), ("uq",), ALL], ids=str)
def test_dtypes_and_token_counts(place, dtype, int8):
    model = Model(dtype=dtype, int8=int8)
    weights = model.weights(place.put)
    for tokens in (1, 17, 64, 65, 127, 130, 777):
        check(place, model, tokens, weights=weights)


@pytest.mark.parametrize("format", FORMATS)
def test_every_cache_format(place, format):
    check(place, Model(int8=("uq",), smooth=True), 70, format)


@pytest.mark.parametrize(
    "settings",
    [
        {"q_rank": 0, "heads": 16},
        {"q_rank": 0, "int8": ALL, "smooth": True, "biases": True},
        {"nope": 192, "heads": 3, "biases": True, "eps": (0.5, 0.01)},
        {"nope": 192, "heads": 2, "int8": ("uq",), "rope_pairs": "half"},
        {"nope": 64, "rope": 32, "latent": 256, "heads": 40, "rope_pairs": "half"},
        {"nope": 64, "latent": 256, "int8": ("dq", "dkv"), "heads": 1},
        {"nope": 48, "rope": 48, "latent": 80, "int8": ("dkv",)},
        {"rope": 0, "int8": ("dq",)},
        {"hidden": 2304, "q_rank": 2320, "heads": 140, "nope": 48, "rope": 16, "latent": 144},
        {"hidden": 51, "q_rank": 23, "nope": 5, "rope": 6, "latent": 37, "biases": True},
        {"hidden": 40, "q_rank": 24, "nope": 16, "rope": 8, "latent": 32, "int8": ALL},
    ],
    ids=lambda settings: "-".join(f"{key}={value}" for key, value in settings.items()),
)
def test_geometries(place, settings):
    model = Model(**settings)
    for tokens in (3, 200):
        check(place, model, tokens)


def test_more_tokens_than_one_band_of_tiles(gpu):
    check(gpu, Model(q_rank=0, hidden=8192, heads=3, nope=64, latent=64), 1400)


def test_float32_angles_beside_16_bit_data(place):
    check(place, Model(), 70, angles="float32")


@functools.lru_cache(maxsize=1)
def deepseek_v3(int8):
    model = Model(7168, 1536, 128, int8=int8, smooth=len(int8) == 1)
    tokens = model.tokens(128)
    return model, tokens, model.formula(*tokens)


@pytest.mark.parametrize("int8", [(), ("uq",), ALL], ids=str)
def test_the_accuracy_table_at_full_size(place, int8):
    """Pages of 128 in separate arrays. Smaller steps are repeated until there are 128 tokens to count."""
    model, tokens, want = deepseek_v3(int8)
    weights, xp = model.weights(place.put), cupy if place.on_gpu else np
    parts = [(512, "int8"), (64, "bfloat16"), (4, "float32")] if int8 else [(512, "bfloat16"), (64, "bfloat16")]
    if int8:
        groups, scales = to_int8(want["latent"].reshape(128, 4, 128), axis=2)
        want = {**want, "latent": groups, "scales": scales}
    table = {"q_latent": (0.005, 2**-7), "q_rope": (0.005, 2**-7), "rope": (1e-4, 2**-7)}
    table |= dict.fromkeys(("q_norm", "latent"), (1, 0) if int8 else (1e-4, 2**-7))
    table |= dict.fromkeys(("q_norm_scale", "scales"), (2.5e-5, 0.005)) if int8 else {}

    for batch, new, depth in ((b, n, depth) for b, n in ((4, 2), (64, 2), (128, 1)) for depth in (1024, 65536)):
        pages = depth // 128 * (batch if place.on_gpu else 1) + batch  # on the host the sequences share a prefix
        memory = [xp.full((pages, 128, width * np.dtype(dtype).itemsize), 0x55, np.uint8) for width, dtype in parts]
        cache = PagedCache.from_parts(
            *(each.view(np.dtype(dtype)) for each, (_, dtype) in zip(memory, parts, strict=True))
        )
        last_pages = pages - 1 - model.rng.permutation(pages)[:batch]
        slots = (
            (last_pages[:, None, None] * 128 + np.arange(128 - 128 // batch, 128).reshape(-1, new))
            .swapaxes(0, 1)
            .ravel()
        )
        steps = []
        for span in np.split(np.arange(128), 128 // (batch * new)):
            x, cos, sin = (place.put(each[span]) for each in tokens)
            steps.append(prolog(x, weights, cos, sin, cache, place.put(slots[span])))
        got = {name: np.concatenate([get(getattr(each, name)) for each in steps]) for name in table if name[0] == "q"}
        written = tuple(map(xp.asarray, np.divmod(slots, 128)))
        for name, each, (_, dtype) in zip(("latent", "rope", "scales"), memory, parts, strict=False):
            got[name] = get(each[written]).view(dtype)
            each[written] = 0x55
            assert each.view(np.uint64).min() == each.view(np.uint64).max(), "other slots must keep their bytes"
        for name, tolerance in table.items():
            assert_within(name, got[name], want[name], *tolerance)
        del memory, cache, each
        if place.on_gpu:
            cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize(("int8", "format"), [((), "fp8_grouped"), (ALL, "int8_grouped")], ids=str)
def test_a_zero_token_gives_zeros_and_a_broken_one_spoils_no_other(place, int8, format):
    model, cache = Model(int8=int8), place.cache(1, format=format)
    weights, (x, cos, sin) = model.weights(place.put), model.tokens(4)
    sound = prolog(place.put(x), weights, place.put(cos), place.put(sin), cache, [4, 5, 6, 7])
    x[1], x[2, 7] = 0, np.nan
    got = prolog(place.put(x), weights, place.put(cos), place.put(sin), cache, [0, 1, 2, 3])
    pairs = zip((*got, *cache.read(range(4))), (*sound, *cache.read(range(4, 8))), strict=True)
    for mine, right in ((get(a), get(b)) for a, b in pairs if a is not None):
        assert_close(mine[1], 0)
        assert_close(mine[::3], right[::3])
    assert np.isnan(get(got.q_latent)[2].astype(np.float32)).all()


@pytest.mark.parametrize(("eps", "want"), [(1e-5, 0.3015), (1e-6, 0.7071), ((1e-5, 1e-6), 0.7071)])
def test_epsilon(place, eps, want):
    model, cache = Model(hidden=16, q_rank=16, dtype="float32"), place.cache(1, format="float32")
    model.arrays |= {"w_dkv": np.full((16, 576), 0.001 / 16, np.float32), "gamma_kv": np.ones(512, np.float32)}
    x, angles = place.put(np.ones((1, 16), np.float32)), place.put(np.ones((1, 64), np.float32))
    prolog(x, model.weights(place.put, eps=eps), angles, angles, cache, [3])
    assert_close(cache.read([3])[0], want, atol=1e-4)


@pytest.mark.parametrize("int8", [(), ALL], ids=str)
@pytest.mark.parametrize("layout", ["transposed", "every other", "shifted"])
def test_strided_arrays(place, layout, int8):
    def put(values):
        if layout == "transposed":
            return place.put(values.T).T
        wide = place.put(
            np.repeat(values, 2, axis=-1) if layout == "every other" else np.concatenate([values[..., :1], values], -1)
        )
        return wide[..., ::2] if layout == "every other" else wide[..., 1:]

    check(place, Model(int8=int8, biases=True, smooth=bool(int8)), 20, put=put)


def test_a_checkpoints_layout_is_used_in_place(place):
    model = Model()
    stored = {name: place.put(model.arrays[name].T) for name in ("w_dq", "w_uq", "w_dkv")}
    w_uk = place.put(np.concatenate([model.arrays["w_uk"]] * 2, axis=1))[:, :128]
    weights = model.weights(place.put, w_uk=w_uk, **{name: each.T for name, each in stored.items()})
    check(place, model, 9, weights=weights)
    for name, each in {**stored, "w_uk": w_uk}.items():
        model.arrays[name] = model.uniform(*model.arrays[name].shape, size=0.1)
        each[...] = place.put(model.arrays[name] if name == "w_uk" else model.arrays[name].T)
    check(place, model, 9, weights=weights)


def test_torch_tensors(place):
    torch = pytest.importorskip("torch")
    if place.on_gpu and not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    got = check(
        place, Model(dtype="float16", int8=("uq",)), 9, put=lambda values: torch.tensor(values, device=place.device)
    )
    assert all(isinstance(each, torch.Tensor) for each in got)


def test_no_tokens(place):
    got = check(place, Model(), 1)
    x, cos, sin = (place.put(each) for each in Model().tokens(0))
    empty = prolog(x, Model().weights(place.put), cos, sin, place.cache(1), [])
    assert [each.shape for each in empty[:3]] == [(0, *each.shape[1:]) for each in got[:3]]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1536, 40), (9000, 3), (7, 300)])
def test_quantise_channels(place, rng, dtype, shape):
    matrix = rng.standard_normal(shape).astype(dtype)
    matrix[:, 1] = 0
    values, scales = quantise_channels(place.put(matrix))
    want, want_scales = to_int8(matrix, axis=0)
    assert values.dtype == np.int8 and scales.shape == shape[1:]
    assert_close(values, want)
    assert_close(scales, want_scales[0])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"w_uq": np.zeros((208, 961), "bfloat16")}, ValueError, r"w_uq: expected shape \(208, 960\)"),
        ({"w_dq": np.zeros((320, 208), "float16")}, TypeError, "w_dq: expected int8 or bfloat16"),
        ({"w_dkv": np.zeros((320, 575), "bfloat16")}, ValueError, "w_dkv: .* an even rope"),
        ({"w_uq": np.zeros((208, 960), "int8")}, ValueError, "uq_scale: expected float32 scales"),
        ({"dkv_scale": np.zeros(576, "float32")}, ValueError, "dkv_scale: expected None"),
        ({"w_uq": np.zeros((208, 960), "int8"), "uq_scale": np.ones(208, "float32")}, ValueError, "uq_scale"),
        ({"smooth": np.ones(208, "float32")}, ValueError, "smooth: expected None"),
        ({"w_dq": None}, ValueError, "gamma_q: expected None"),
        ({"gamma_q": None}, TypeError, "gamma_q"),
        ({"dq_bias": np.ones(3, "float32")}, ValueError, "dq_bias"),
        ({"eps": 0}, ValueError, "eps"),
        ({"eps": (1, 2, 3)}, ValueError, "eps"),
        ({"rope_pairs": "neox"}, ValueError, "rope_pairs"),
    ],
)
def test_bad_weights(changes, error, message):
    with pytest.raises(error, match=message):
        Model().weights(np.asarray, **changes)


def test_bad_calls_write_nothing(place):
    model, cache = Model(), place.cache(1)
    x, cos, sin = (place.put(each) for each in model.tokens(2))
    good = {"x": x, "weights": model.weights(place.put), "cos": cos, "sin": sin, "cache": cache, "slots": [0, 1]}
    for name, bad in (
        ("x", x[:, :-1]),
        ("x", x.astype(np.float32)),
        ("weights", model.arrays),
        ("cos", cos[:, :32]),
        ("sin", None),
        ("cache", place.cache(1, rope_dim=32)),
        ("slots", [0]),
        ("slots", [0, 64]),
    ):
        with pytest.raises((TypeError, ValueError), match=f"^{name}:"):
            cupymla.prolog(**{**good, name: bad})
    assert_close(cache.latent, 0)
