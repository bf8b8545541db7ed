"""The steps that an engine's layer leaves to us, against their formulas in float64. RoPE is a complex product."""

import numpy as np
import pytest

import cupymla
from cupymla.ops.norm_rope import head_gemm, index_norm_rope, norm_rope, takes_weights
from cupymla.ops.sparse import select_slots_into
from tests.support import E4M3, assert_close, get

ULP = {"bfloat16": 2.0**-8, "float16": 2.0**-11}
EPS, POSITIONS = 0.01, 300


def wide(array):
    return get(array).astype(np.float64)


def normal(rng, dtype, *shape):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def rope_table(rng, width, dtype):
    angles = rng.uniform(-3, 3, (POSITIONS, width // 2))
    return (1.25 * np.hstack([np.cos(angles), np.sin(angles)])).astype(dtype)


def rotated(heads, rows, interleaved):
    """The first columns of [tokens, heads, width], by each token's row of the table."""
    half, out = rows.shape[1] // 2, wide(heads)
    real, imaginary = (
        (np.arange(half) * 2, np.arange(half) * 2 + 1) if interleaved else np.arange(2 * half).reshape(2, -1)
    )
    turned = (out[..., real] + 1j * out[..., imaginary]) * (wide(rows)[:, :half] + 1j * wide(rows)[:, half:])[:, None]
    out[..., real], out[..., imaginary] = turned.real, turned.imag
    return out


def some_slots(rng, tokens):
    """Shuffled, with padding among them and none for the last tokens."""
    slots = rng.permutation(tokens + 5)[: max(tokens - 2, 1)]
    slots[3::7] = -1
    return slots


def stored(place, rng, dtype, heads, inner, outer, inner_major):
    """Matrices [heads, inner, outer] among other rows, as kv_b_proj holds them."""
    rows, columns = (outer, inner) if inner_major else (inner, outer)
    part = place.put(normal(rng, dtype, heads, rows + 8, columns))[:, 8:]
    return part.swapaxes(1, 2) if inner_major else part


def product(rows, weights):
    return (wide(rows).swapaxes(0, 1) @ wide(weights)).swapaxes(0, 1)


@pytest.mark.parametrize(
    ("dtype", "angles", "format", "widths", "interleaved", "inner_major"),
    [
        ("bfloat16", "bfloat16", "bfloat16", (128, 64, 512), True, False),
        ("bfloat16", "float32", "fp8_grouped", (192, 64, 512), False, True),
        ("float16", "float16", "fp8", (64, 32, 320), True, False),
        ("float16", "float32", "float16", (32, 16, 48), False, True),
        ("bfloat16", "bfloat16", "bfloat16", (96, 128, 256), False, False),
    ],
)
@pytest.mark.parametrize(("tokens", "heads"), [(1, 16), (19, 5), (300, 1)])
def test_norm_rope(place, rng, dtype, angles, format, widths, interleaved, inner_major, tokens, heads):
    (nope, rope, latent), options = widths, {"eps": EPS, "interleaved": interleaved}
    fused, gamma = normal(rng, dtype, tokens, heads * (nope + rope) + latent + rope), normal(rng, dtype, latent)
    table, positions, slots = (
        rope_table(rng, rope, angles),
        rng.integers(POSITIONS, size=tokens),
        some_slots(rng, tokens),
    )
    w_uk = stored(place, rng, dtype, heads, nope, latent, inner_major)
    settings = {"latent_dim": latent, "rope_dim": rope, "format": format} | ({"scale": 0.25} if format == "fp8" else {})

    def split(rows):
        return rows[:, : -latent - rope].reshape(tokens, heads, -1), rows[:, -latent - rope :]

    def run(*weights):
        (q, kv), cache = split(place.put(fused)), place.cache(20, 16, **settings)
        made = norm_rope(
            q, kv, *map(place.put, (gamma, table, positions)), cache, place.put(slots), *weights, **options
        )
        assert_close(kv, split(fused)[1])
        return made, get(q), cache

    q, kv = map(wide, split(fused))
    (normed, key), q_after, cache = run()
    want = kv[:, :latent] / np.sqrt(np.square(kv[:, :latent]).mean(1, keepdims=True) + EPS) * wide(gamma)
    assert_close(normed, want, 1e-5, 1.01 * ULP[dtype])
    want = rotated(np.hstack([q[..., nope:], kv[:, None, latent:]]), table[positions], interleaved)
    assert_close(np.hstack([q_after[..., nope:], get(key)[:, None]]), want, 1e-5, 1.01 * ULP[dtype])
    assert_close(q_after[..., :nope], q[..., :nope])

    (q_latent,), q_again, cache_again = run(w_uk)
    assert_close(q_latent, product(q[..., :nope], w_uk), 1e-4, 1.01 * ULP[dtype])
    assert_close(q_again, q_after)
    (plain := place.cache(20, 16, **settings)).write(normed[: len(slots)], key[: len(slots)], slots)
    for each in (cache, cache_again):
        for got, want in zip(each.read(range(320)), plain.read(range(320)), strict=True):
            assert_close(got, want)


@pytest.mark.parametrize("dtype", ULP)
@pytest.mark.parametrize("shape", [(512, 128, True), (512, 256, False), (160, 48, True), (32, 64, False)], ids=str)
def test_head_gemm(place, rng, dtype, shape):
    inner, outer, _ = shape
    for tokens, heads in ((0, 2), (1, 16), (8, 3), (9, 1), (50, 5)):
        rows, weights = place.put(normal(rng, dtype, tokens, heads, inner)), stored(place, rng, dtype, heads, *shape)
        out = place.put(np.full((tokens + 1, heads, outer + 8), 7), dtype)
        head_gemm(rows, weights, out[:-1, :, 8:])
        assert_close(out[:-1, :, 8:], product(rows, weights), 1e-4, 1.01 * ULP[dtype])
        assert_close(out[-1], 7)
        assert_close(out[..., :8], 7)


@pytest.mark.parametrize(
    ("dtype", "angles", "rope", "interleaved"), [("bfloat16", "bfloat16", 64, False), ("float16", "float32", 32, True)]
)
@pytest.mark.parametrize(("tokens", "heads"), [(1, 64), (19, 5), (300, 2)])
def test_index_norm_rope(place, rng, dtype, angles, rope, interleaved, tokens, heads):
    q = (rng.standard_normal((tokens, heads, 128)) * rng.choice([0, 0.01, 1, 99], (tokens, heads, 1))).astype(dtype)
    fused, (gamma, beta) = normal(rng, dtype, tokens, 128 + heads) + np.array(2, dtype), normal(rng, "float32", 2, 128)
    table, positions, slots = (
        rope_table(rng, rope, angles),
        rng.integers(POSITIONS, size=tokens),
        some_slots(rng, tokens),
    )
    cache, on_place = place.cache(20, 16, latent_dim=128, format="fp8_index"), place.put(fused)
    q_out, weights = index_norm_rope(
        *(place.put(q), on_place[:, :128], on_place[:, 128:], *map(place.put, (gamma, beta, table, positions))),
        *(cache, place.put(slots)),
        eps=EPS,
        interleaved=interleaved,
    )
    keys = wide(fused[:, :128])
    keys = (keys - keys.mean(1, keepdims=True)) / np.sqrt(keys.var(1, keepdims=True) + EPS) * gamma + beta
    want = rotated(np.hstack([wide(q), keys[:, None]]), table[positions], interleaved)
    scales = 2 ** np.ceil(np.log2(np.maximum(np.abs(want).max(2), 1e-4) / 448))
    within_fp8 = {"atol": 2.0**-10, "rtol": 1.001 * 2.0**-4}
    assert_close(weights, wide(fused[:, 128:]) * scales[:, :-1])
    assert_close(get(q_out).view(E4M3), want[:, :-1] / scales[:, :-1, None], **within_fp8)
    cached = np.flatnonzero(slots >= 0)
    rows = wide(cache.read(range(320), dtype="float32")[0])
    assert_close(rows[slots[cached]] / scales[cached, -1:], want[cached, -1] / scales[cached, -1:], **within_fp8)
    assert_close(np.delete(rows, slots[cached], 0), 0)


def test_slots_are_selected_into_a_buffer(place, rng):
    keys = place.cache(2, latent_dim=128, format="fp8_index")
    keys.write(place.put(normal(rng, "bfloat16", 100, 128)), None, range(100))
    given = (
        place.put(normal(rng, "bfloat16", 3, 32, 128)),
        place.put(normal(rng, "float32", 3, 32)),
        keys,
        [[0, 1]],
        [100],
    )
    select_slots_into((buffer := place.put(np.full((4, 8), 777, np.int32)))[:3], *given, [0, 3])
    assert_close(buffer, np.vstack([get(cupymla.select_slots(*given, 8)), [777] * 8]))
    with pytest.raises(ValueError, match="out: expected dense int32"):
        select_slots_into(buffer[:3, :4], *given, [0, 3])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"positions": [0, POSITIONS]}, "positions: expected values from 0 to 299"),
        ({"slots": [0, 1, 2]}, "the number of slots: expected at most 2"),
        ({"slots": [64]}, "slots: expected values under 64"),
        ({"rope_table": np.zeros((9, 32), "bfloat16")}, r"rope_table: expected shape \(positions, 64\)"),
        ({"q": np.zeros((2, 3, 68), "bfloat16")}, "q: expected rows that are aligned"),
        ({"w_uk": np.zeros((3, 128, 1024), "bfloat16")[..., ::2]}, "w_uk: expected aligned 16-bit matrices"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_input_is_named(changes, message):
    shapes = {"q": (2, 3, 192), "kv": (2, 576), "gamma": (512,), "rope_table": (POSITIONS, 64)}
    usual = {name: np.zeros(shape, "bfloat16") for name, shape in shapes.items()} | {"positions": [0, 1], "slots": [0]}
    with pytest.raises(ValueError, match=message):
        norm_rope(**usual | changes, cache=cupymla.PagedCache(1, 64, device="cpu"), eps=EPS, interleaved=True)


def test_weights_that_no_tile_fits_are_left_to_the_engine():
    shapes = (128, 512), (48, 512), (128, 96), (1024, 128)
    assert [takes_weights(np.zeros((2, *each), "float16")) for each in shapes] == [True, False, False, False]
