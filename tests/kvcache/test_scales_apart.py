"""`fp8_v4` and `fp8_index`, whose pages hold all their rows and then all their scales."""

import copy
import pickle
from fractions import Fraction

import numpy as np
import pytest

import cupymla
from cupymla import BlockManager, PagedCache
from cupymla.cuda.row_type import RowType
from cupymla.kvcache.cache import pool_of
from tests.kvcache.test_cache import nearest_e4m3
from tests.ops.test_prefill import FORMS, Turn
from tests.ops.test_prolog import check as check_prolog
from tests.prologs import Model
from tests.support import BF16, E4M3, FLOATS, TOLERANCE, Batch, assert_close, attend, get, random_layer

V4, INDEX = {"format": "fp8_v4", "latent_dim": 512}, {"format": "fp8_index", "latent_dim": 128}
ROW_BYTES = {"fp8_v4": 584, "fp8_index": 132}
GUARD = 0xAB
both = pytest.mark.parametrize("settings", [V4, INDEX], ids=ROW_BYTES)


def exponent_of(top):
    """The least e for which max(top, 1e-4) <= 448 * 2**e, in exact arithmetic."""
    top = Fraction(float(max(top, np.float32(1e-4))))
    return next(e for e in range(-127, 128) if top <= 448 * Fraction(2) ** e)


def stored(format, row):
    """A float32 row's bytes among the page's rows, its bytes among the page's scales, and what it reads as."""
    if format == "fp8_index":
        scale = np.abs(row).max() / np.float32(448)
        values = nearest_e4m3(row / scale)
        return values.astype(E4M3).tobytes(), scale.tobytes(), values * scale
    exponents = [exponent_of(np.abs(group).max()) for group in row[:448].reshape(7, 64)]
    scales, tail = np.repeat(2.0 ** np.array(exponents), 64), row[448:].astype(BF16)
    values = nearest_e4m3(row[:448] / scales)
    reads = np.float32([*values * scales, *tail])
    return values.astype(E4M3).tobytes() + tail.tobytes(), bytes([*(127 + e for e in exponents), GUARD]), reads


def random_rows(rng, count, width):
    """Each 64 columns have a size of their own."""
    return np.float32(rng.standard_normal((count, width)) * rng.lognormal(0, 4, (count, width // 64)).repeat(64, 1))


def filled(place, rng, cache):
    count = cache.num_pages * cache.page_size
    cache.write(place.put(random_rows(rng, count, cache.latent_dim)), None, range(count))
    return cache


def contents(cache):
    return get(cache.read(range(cache.num_pages * cache.page_size), dtype="float32")[0])


@both
@pytest.mark.parametrize(("page_size", "shift", "gap"), [(64, 0, 64), (4, 0, 0), (1, 0, 0), (5, 0, 0), (3, 1, 2)])
def test_the_bytes_of_a_page(place, rng, settings, page_size, shift, gap):
    format, size = settings["format"], page_size * ROW_BYTES[settings["format"]]
    rows = random_rows(rng, 3 * page_size, settings["latent_dim"])
    values, scales, reads = zip(*(stored(format, row) for row in rows), strict=True)
    want = np.full((3, shift + size + gap), GUARD, np.uint8)
    for page, first in zip(want, range(0, len(rows), page_size), strict=True):
        own = slice(first, first + page_size)
        page[shift : shift + size] = np.frombuffer(b"".join(values[own] + scales[own]), np.uint8)

    def over(memory):
        return PagedCache.from_rows(memory[:, shift : shift + size].reshape(3, page_size, 1, -1), **settings)

    assert_close(contents(over(place.put(want))), np.stack(reads))
    memory, order = place.put(np.full_like(want, GUARD)), rng.permutation(len(rows))
    over(memory).write(place.put(rows[[0, *order]]), None, place.put([-1, *order]))
    np.testing.assert_array_equal(get(memory), want)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, E4M3])
def test_the_584_byte_row(place, dtype):
    memory = place.put(np.zeros((1, 2, 584), dtype))
    row = np.float32([*np.repeat([448, 224, -896, 0, 1, 449, -(2**-20)], 64), *[1, -2] * 32])
    PagedCache.from_rows(memory, format="fp8_v4").write(place.put(row[None]), None, [1])
    values = np.repeat(np.uint8([0x7E, 0x7E, 0xFE, 0x00, 0x78, 0x76, 0xC8]), 64).tobytes()
    tail, scales = bytes.fromhex("803f00c0") * 32, bytes([127, 126, 128, 105, 119, 128, 105, 0])
    assert get(memory).tobytes() == bytes(576) + values + tail + bytes(8) + scales


def test_the_132_byte_key(place):
    memory = place.put(np.zeros((1, 2, 132), np.uint8))
    PagedCache.from_rows(memory, **INDEX).write(place.put(np.float32([[-224, 112] * 64])), None, [1])
    assert get(memory).tobytes() == bytes(128) + bytes.fromhex("fe76") * 64 + bytes(4) + bytes.fromhex("0000003f")


def test_the_scale_is_exact_on_both_sides_of_every_step(place):
    steps = np.ldexp(np.float32(448), np.arange(-26, 120)).astype("f")
    tops = np.float32([*np.nextafter(steps, 0), *steps, *np.nextafter(steps, np.inf), 0, 1e-45, 1e-4, 3.2e38])
    cache, rows = place.cache(1, len(tops), **V4), np.zeros((len(tops), 512), "f")
    rows[:, 447] = -tops
    cache.write(place.put(rows), None, range(len(tops)))
    assert get(cache.scales)[0].tolist() == [[105] * 6 + [127 + exponent_of(top)] for top in tops]
    assert_close(contents(cache), rows, 2**-32, 2**-4)


def test_every_scale_byte_is_read(place):
    page = np.concatenate([np.full(256 * 576, 0x38), np.arange(256).repeat(8)]).astype(np.uint8)  # 0x38 is 1
    got = contents(PagedCache.from_rows(place.put(page.reshape(1, 256, 584)), **V4))[:, :448]
    assert_close(got[:255], 2.0 ** np.arange(-127, 128)[:, None])
    assert np.isnan(got[255]).all()


@pytest.mark.parametrize("odd", [np.nan, -np.nan, np.inf, -np.inf])
def test_odd_values_stay_in_their_group_or_their_column_of_the_tail(place, odd):
    cache, row = place.cache(1, 1, **V4), np.ones((1, 512), "f")
    row[0, [70, 450]] = odd
    cache.write(place.put(row), None, [0])
    row[0, 64:128] = np.nan
    np.testing.assert_array_equal(contents(cache), row)
    assert get(cache.scales).ravel().tolist() == [119, 255, 119, 119, 119, 119, 119]
    assert get(cache.latent)[0, 0, 64:128].tobytes() == b"\x7f" * 64


@pytest.mark.parametrize("dtype", FLOATS)
def test_an_own_cache(place, rng, dtype):
    cache, rows = place.cache(3, format="fp8_v4", dtype=dtype), rng.standard_normal((9, 512)).astype(dtype)
    assert (cache.latent_dim, cache.rope_dim) == (512, 0)
    parts = cache.latent, cache.rope, cache.scales
    assert [(each.shape[2], *each.strides[:2]) for each in parts] == [
        (448, 37440, 576),
        (64, 37440, 576),
        (7, 37440, 8),
    ]
    assert (cache.rope.dtype, cache.scales.dtype) == (BF16, np.uint8)
    cache.write(place.put(rows), None, range(124, 133))
    want = np.stack([stored("fp8_v4", row)[2] for row in rows.astype("f")]).astype(dtype)
    for latent, rope in (cache.read(range(124, 133)), cache.gather([[1, 2]], [0, 9], [60])):
        assert (latent.dtype, rope.shape) == (rows.dtype, (9, 0))
        assert_close(latent, want)
    assert_close(cache.read([-1, 0])[0], 0)


@pytest.mark.parametrize("width", [128, 200, 512])
def test_fp8_index_has_the_values_of_fp8_grouped(place, rng, width):
    rows = place.put(rng.standard_normal((15, width), "f"))
    caches = [place.cache(3, 5, latent_dim=width, rope_dim=0, format=each) for each in ("fp8_index", "fp8_grouped")]
    for cache in caches:
        cache.write(rows, None, range(15))
    assert_close(*map(contents, caches))


@pytest.mark.parametrize(
    ("settings", "shape", "alignment"),
    [(V4, (3, 64), 16), (V4, (3, 2), 16), (V4, (3, 1), 8), (V4, (1, 5), 16), (INDEX, (3, 4), 16), (INDEX, (3, 5), 4)],
)
def test_alignment(settings, shape, alignment):
    width = ROW_BYTES[settings["format"]]
    dense = PagedCache.from_rows(np.zeros((*shape, width), np.uint8), **settings)
    assert RowType.of(pool_of(dense)).alignment == alignment
    assert RowType.of(pool_of(PagedCache(*shape, **settings, device="cpu"))).alignment == 16


@both
@pytest.mark.parametrize("stride", [0, 1, 7, -9999])
def test_an_axis_of_one_element_may_have_any_stride(rng, settings, stride):
    width, rows = ROW_BYTES[settings["format"]], random_rows(rng, 3, settings["latent_dim"])
    for shape, strides in (((1, 3), (stride, width)), ((3, 1), (width, stride))):
        memory = np.zeros((*shape, width), np.uint8)
        odd = np.lib.stride_tricks.as_strided(memory, (*shape, 1, width), (*strides, stride, 1))
        PagedCache.from_rows(odd, **settings).write(rows, None, range(3))
        for cache in (PagedCache.from_rows(memory, **settings), copy.copy(PagedCache.from_rows(odd, **settings))):
            assert_close(contents(cache), np.stack([stored(settings["format"], row)[2] for row in rows]))


@both
@pytest.mark.parametrize("page_size", [1, 5, 64])
def test_its_parts_and_its_copies_hold_the_same_rows(place, rng, settings, page_size):
    def of_parts(cache):
        return PagedCache.from_parts(cache.latent, cache.rope if settings is V4 else None, cache.scales, format=format)

    cache, format = filled(place, rng, place.cache(3, page_size, **settings)), settings["format"]
    want, twins = contents(cache), [copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))]
    assert_close(contents(of_parts(cache)), want)
    filled(place, rng, cache)
    for twin in (*twins, *map(of_parts, twins)):
        assert repr(twin) == repr(cache) and RowType.of(pool_of(twin)) == RowType.of(pool_of(cache))
        assert_close(contents(twin), want)


def test_separate_scales_may_come_with_their_pad(place, rng):
    parts = [place.put(np.zeros((2, 3, width), dtype)) for width, dtype in ((448, E4M3), (64, BF16), (8, np.uint8))]
    caches = PagedCache.from_parts(*parts, format="fp8_v4"), place.cache(2, 3, **V4)
    assert_close(*(contents(filled(place, np.random.default_rng(0), each)) for each in caches))
    assert caches[0].scales.shape == (2, 3, 7) and not get(parts[2])[..., 7].any()


@both
@pytest.mark.parametrize("page_size", [1, 3, 16])
def test_forks_trees_and_truncation(place, rng, settings, page_size):
    cache, rows = place.cache(40, page_size, **settings), random_rows(rng, 16, settings["latent_dim"])
    manager = BlockManager(cache)
    cache.write(place.put(rows[:10]), None, manager.advance({"a": 10}).slots)
    manager.fork("a", "b")
    manager.truncate("a", 7)
    cache.write(place.put(rows[10:12]), None, manager.advance({"a": 2}).slots)
    cache.write(place.put(rows[12:]), None, manager.advance({"b": 4}, parents=[[-1, 0, 0, 2]]).slots)
    manager.keep("b", [0, 2, 3])
    got, _ = cache.gather(manager.advance({"a": 0, "b": 0}).block_table, [0, 9, 22], [0, 0], dtype="float32")
    order = [*range(7), 10, 11, *range(10), 12, 14, 15]
    assert_close(got, np.stack([stored(settings["format"], row)[2] for row in rows[order]]))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("heads", "page_size"), [(4, 64), (16, 3), (64, 1)])
def test_decode(place, rng, dtype, heads, page_size):
    Batch(place, rng, [300, 9, 0, 65], [1, 2, 1, 3], heads, dtype, page_size, **V4).check()


@pytest.mark.parametrize("width", [128, 512])
def test_decode_on_fp8_index(place, rng, width):
    Batch(place, rng, [300, 9], format="fp8_index", latent_dim=width).check()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("heads", [5, 64])
def test_sparse_decode(place, rng, dtype, heads):
    batch = Batch(place, rng, [300], 3, heads, dtype, 20, **V4)
    tokens = rng.integers(300, size=(3, 150))
    slots = np.where(rng.random(tokens.shape) < 0.8, batch.table[0, tokens // 20] * 20 + tokens % 20, -1)
    out, lse = cupymla.sparse_decode(place.put(batch.q), None, batch.cache, place.put(slots), scale=batch.scale)
    for index, own in enumerate(tokens):
        want = attend(batch.q[[index]], batch.rows[0][own], 512, batch.scale, slots[[index]] >= 0)
        for got, part in zip((out, lse), want, strict=True):
            assert_close(got[index], part[0], TOLERANCE[dtype])


@pytest.mark.parametrize("form", FORMS)
def test_prefill(place, rng, form):
    Turn(place, rng, [200, 3], [5, 66], **V4).check(budget=100, form=form)


@pytest.mark.parametrize("tokens", [3, 300])
def test_prolog(place, tokens):
    check_prolog(place, Model(rope=0), tokens, "fp8_v4")


def test_a_sparse_layer_selects_as_with_fp8_grouped(place, rng, tmp_path):
    layer, x = random_layer(tmp_path, place.device, top_k=8), place.put(rng.standard_normal((41, 320)), BF16)

    def results(index_format):
        cache = layer.new_cache(4, 16, index_format=index_format)
        manager = BlockManager(cache)
        assert cache.index_keys.format == index_format
        prompt = layer(x[:40], cache, manager.advance({0: 40}))
        manager.fork(0, 1)
        return prompt, layer(x[40:], cache, manager.advance({1: 1}))

    for got, want in zip(results("fp8_index"), results("fp8_grouped"), strict=True):
        assert_close(got, want, 0.02)
    with pytest.raises(ValueError, match=r"rope_dim: expected 0, since format fp8_v4 .*got 64"):
        layer.new_cache(4, 16, "fp8_v4")


def zeros(*shape, dtype=np.uint8):
    return np.zeros(shape, dtype)


def from_parts(*widths, format="fp8_v4"):
    return PagedCache.from_parts(*(width and zeros(2, 4, width) for width in widths), format=format)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PagedCache(1, 4, format="fp8_v4", rope_dim=64), "rope_dim: expected 0, .*latent's last 64, got 64"),
        (lambda: PagedCache(1, 4, format="fp8_index", rope_dim=64), "rope_dim: expected 0, .*no RoPE key, got 64"),
        (lambda: PagedCache(1, 4, format="fp8_v4", latent_dim=448), "latent_dim: expected 512 .*got 448"),
        (lambda: PagedCache.from_rows(zeros(2, 4, 584), latent_dim=448, format="fp8_v4"), "latent_dim: expected 512"),
        (lambda: PagedCache.from_rows(zeros(2, 4, 656), **V4), "rows: expected 584 bytes .*got 656"),
        (lambda: PagedCache.from_rows(zeros(2, 4, 132), format="fp8_index"), "rows: .*latent of 512, got 132"),
        (lambda: PagedCache.from_rows(zeros(2, 4, 592)[..., :584], **V4), "rows: .*2336 contiguous bytes"),
        (lambda: PagedCache.from_rows(zeros(2, 4, 584)[:, ::-1], **V4), "rows: .*contiguous bytes"),
        (lambda: PagedCache.from_rows(zeros(4, 2, 132).swapaxes(0, 1), **INDEX), "rows: .*contiguous bytes"),
        (lambda: PagedCache.from_rows(np.broadcast_to(zeros(4, 132), (2, 4, 132)), **INDEX), "rows: .*of its own"),
        (lambda: PagedCache.from_rows(zeros(2, 4, 584, dtype=E4M3)), "format: .*may be fp8_v4"),
        (lambda: PagedCache.from_rows(zeros(2, 4, 132, dtype=E4M3), latent_dim=128), "format: .*may be fp8_index"),
        (lambda: from_parts(512, 128, 8), "latent: expected a width of 448 .*got 512"),
        (lambda: from_parts(448, None, 8), "rope: expected a width of 64 .*got 0"),
        (lambda: from_parts(448, 128, None), r"scales: expected shape \(2, 4, 7\) .*got None"),
        (lambda: from_parts(448, 128, 7), "scales: expected rows of 7 or 8 bytes that are 8 bytes apart"),
        (lambda: from_parts(128, 128, 4, format="fp8_index"), "rope: expected a width of 0 .*got 64"),
    ],
)
def test_what_cannot_be_stored_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
