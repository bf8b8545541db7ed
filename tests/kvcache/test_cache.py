import numpy as np
import pytest

from cupymla import PagedCache
from tests.support import BF16, E4M3, FLOATS, FORMATS, Place, assert_close, get

E4M3_VALUES = np.arange(127, dtype=np.uint8).view(E4M3).astype(np.float64)


def nearest_e4m3(values):
    """By search among all its values; a tie goes to the even code."""
    distance = np.abs(np.minimum(np.abs(values), 448)[..., None].astype(np.float64) - E4M3_VALUES)
    codes = np.argmax((distance == distance.min(-1, keepdims=True)) * (2 - np.arange(127) % 2), -1)
    return np.copysign(E4M3_VALUES[codes], values).astype(np.float32)


def after_storing(format, latent, rope, scale, dtype="bfloat16"):
    """The documented arithmetic, a group at a time."""
    if format in FLOATS:
        return latent.astype(format), rope.astype(format)
    if format == "fp8":
        return [nearest_e4m3(part / np.float32(scale)) * np.float32(scale) for part in (latent, rope)]
    latent = latent.copy()
    for row in latent:
        for start in range(0, len(row), 128):
            group = row[start : start + 128]
            if top := np.abs(group).max():
                if format == "int8_grouped":
                    group[:] = np.rint(group * (np.float32(127) / top)) * (top / np.float32(127))
                else:
                    group[:] = nearest_e4m3(group / (top / np.float32(448))) * (top / np.float32(448))
    return latent, rope.astype(dtype if format == "int8_grouped" else "bfloat16")


def raw(cache):
    parts = [part for part in (cache.latent, cache.rope, cache.scales) if part is not None]
    return np.concatenate([np.array(get(part)).view(np.uint8) for part in parts], -1).reshape(
        cache.num_pages * cache.page_size, -1
    )


def fill(place, rng, cache):
    """Random rows in every slot; returns them as they read."""
    slots = np.arange(cache.num_pages * cache.page_size)
    cache.write(
        *(place.put(rng.standard_normal((len(slots), n), "f")) for n in (cache.latent_dim, cache.rope_dim)), slots
    )
    return [get(part) for part in cache.read(slots)]


@pytest.mark.parametrize(("latent_dim", "rope_dim", "page_size"), [(512, 64, 16), (144, 0, 1), (261, 7, 5)])
@pytest.mark.parametrize("format", FORMATS)
def test_rows_read_back_as_their_format_says(place, rng, format, latent_dim, rope_dim, page_size):
    cache = place.cache(40, page_size, latent_dim=latent_dim, rope_dim=rope_dim, format=format, scale=0.3)
    latent, rope = (
        rng.standard_normal((37, n), "f") * rng.lognormal(0, 2, (37, 1)).astype("f") for n in (latent_dim, rope_dim)
    )
    latent[0], latent[1, 128:256], latent[2, 5] = 0, 0, -1000
    slots = rng.permutation(40 * page_size)[:37]
    cache.write(place.put(latent), place.put(rope), place.put(slots))
    for got, want in zip(
        cache.read(place.put(slots), dtype="float32"), after_storing(format, latent, rope, 0.3), strict=True
    ):
        assert got.shape == want.shape
        assert_close(got, want)


@pytest.mark.parametrize("dtype", FLOATS)
def test_input_and_output_types(place, rng, dtype):
    cache, rows = place.cache(1, format="int8_grouped", dtype=dtype), rng.standard_normal((9, 576)).astype(dtype)
    placed = place.put(rows)
    cache.write(placed[:, :512], placed[:, 512:], range(9))
    want = after_storing("int8_grouped", *np.split(rows.astype("f"), [512], 1), 1, dtype)
    for got, part in zip(cache.read(range(9)), want, strict=True):
        assert got.dtype == rows.dtype == cache.rope.dtype
        assert_close(got, part.astype(dtype))


def test_fp8_rounds_every_float16_rightly_and_saturates(place):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(128, 512)
    cache = place.cache(2, format="fp8", rope_dim=0)
    cache.write(place.put(values), None, range(128))
    want = np.where(np.isnan(values), np.nan, nearest_e4m3(np.nan_to_num(values)))
    np.testing.assert_array_equal(get(cache.read(range(128), dtype="float32")[0]), want)


def test_int8_ties_go_to_even(place):
    cache, latent = place.cache(1, format="int8_grouped", rope_dim=0), np.zeros((1, 512), "f")
    latent[0, :6] = 127, 0.5, 1.5, 2.5, -0.5, -3.5
    cache.write(place.put(latent), None, [0])
    assert get(cache.latent)[0, 0, :6].tolist() == [127, 0, 2, 2, 0, -4]
    assert get(cache.scales)[0, 0].tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("format", ["int8_grouped", "fp8_grouped"])
def test_odd_values_stay_in_their_group(place, format):
    cache, latent = place.cache(1, format=format, rope_dim=0), np.ones((1, 512), "f")
    latent[0, 3], latent[0, 128:256], latent[0, 130] = np.nan, 1e-38, 0
    cache.write(place.put(latent), None, [0])
    got = get(cache.read([0], dtype="float32")[0])[0]
    assert np.isnan(got[:128]).all()
    assert_close(got[128:], latent[0, 128:], 1e-40, 1e-3)


def test_the_656_byte_row(place):
    rows = place.put(np.zeros((1, 2, 1, 656), np.uint8))
    cache = PagedCache.from_rows(rows, format="fp8_grouped")
    latent, rope = np.repeat(np.float32([[448, 224, -896, 0]]), 128, 1), np.arange(64, dtype="f")[None]
    cache.write(place.put(latent), place.put(rope), [1])
    want = (
        bytes([0x7E] * 256 + [0xFE] * 128 + [0] * 128)
        + np.float32([1, 0.5, 2, 0]).tobytes()
        + rope.astype(BF16).tobytes()
    )
    assert get(rows).tobytes() == bytes(656) + want


@pytest.mark.parametrize("format", FORMATS)
def test_a_padded_write_changes_one_slot(place, rng, format):
    cache = place.cache(2, 8, format=format)
    fill(place, rng, cache)
    before = raw(cache)
    cache.write(place.put(np.ones((2, 512), "f")), place.put(np.ones((2, 64), "f")), place.put([7, -1]))
    assert np.flatnonzero((raw(cache) != before).any(1)).tolist() == [7]
    assert_close(cache.read(place.put([-1, 7, -9]))[1], [[0], [1], [0]])


@pytest.mark.parametrize("page_size", [1, 7, 16])
@pytest.mark.parametrize("format", ["bfloat16", "fp8", "fp8_grouped"])
def test_gather(place, rng, format, page_size):
    cache = place.cache(300, page_size, format=format, scale=0.5)
    stored, table = fill(place, rng, cache), rng.permutation(300).reshape(4, 75)
    counts, offsets = [40, 0, 1, 33], [3, 10**6, 74, 0]
    slots = [
        table[b, t // page_size] * page_size + t % page_size
        for b in range(4)
        for t in offsets[b] + np.arange(counts[b])
    ]
    table[1], table[2, : 74 // page_size], table[3, 40:] = -1, 10**9, -5
    metadata = table, np.cumsum([0, *counts]), offsets
    out = [place.put(np.full((80, 1 + width), np.nan, "f"))[:, 1:] for width in (512, 64)]
    for arguments in (metadata, [place.put(each, np.int32) for each in metadata]):
        for got, part in zip(cache.gather(*arguments), stored, strict=True):
            assert (got.shape, got.dtype) == ((74, part.shape[1]), BF16)
            assert_close(got, part[slots])
        for got, given, part in zip(cache.gather(*arguments, out=out), out, stored, strict=True):
            assert got is given
            assert_close(get(got)[:74].astype(BF16), part[slots])
            assert_close(got[74:], 0)


def test_nothing_to_do(place):
    cache = place.cache(1)
    cache.write(place.put(np.zeros((0, 512), "f")), place.put(np.zeros((0, 64), "f")), [])
    for latent, rope in (cache.read([]), cache.gather([], [0], []), cache.gather([[0]], [0, 0], [0])):
        assert (latent.shape, rope.shape) == ((0, 512), (0, 64))


@pytest.mark.parametrize("shift", [0, 1, 4])
@pytest.mark.parametrize("format", FORMATS)
def test_bytes_at_any_alignment_hold_the_same_rows(place, format, shift):
    own = Place("cpu").cache(3, 4, format=format, scale=2)
    want = fill(Place("cpu"), np.random.default_rng(0), own)
    width = raw(own).shape[1]
    memory = place.put(np.full((3, 2, 4, width + 2 * shift), 0xAB, np.uint8))
    cache = PagedCache.from_rows(memory[:, 1, :, shift : shift + width], format=format, scale=2)
    for got, part in zip(fill(place, np.random.default_rng(0), cache), want, strict=True):
        assert_close(got, part)
    guards = get(memory).copy()
    guards[:, 1, :, shift : shift + width] = 0xAB
    assert (guards == 0xAB).all()


@pytest.mark.parametrize(
    ("latent", "rope", "groups", "format", "dtype"),
    [
        ("float16", "float16", 0, "float16", "float16"),
        ("int8", "float16", 2, "int8_grouped", "float16"),
        (E4M3, E4M3, 0, "fp8", "bfloat16"),
        (E4M3, BF16, 2, "fp8_grouped", "bfloat16"),
    ],
)
def test_from_parts(place, rng, latent, rope, groups, format, dtype):
    parts = [place.put(np.zeros((5, 3, 1, n), kind)) for n, kind in ((256, latent), (32, rope), (groups, "f"))]
    named = {"format": format} if place.on_gpu and latent == E4M3 else {}  # CuPy holds fp8 as bytes
    cache = PagedCache.from_parts(*parts[: 3 if groups else 2], scale=0.5, **named)
    settings = (
        cache.num_pages,
        cache.page_size,
        cache.latent_dim,
        cache.rope_dim,
        cache.format,
        cache.dtype,
        cache.scale,
    )
    assert settings == (5, 3, 256, 32, format, dtype, 0.5)
    assert cache.device == ("cuda:0" if place.on_gpu else "cpu")
    fill(place, rng, cache)
    assert (cache.scales is None) == (not groups)
    for mine, shown in zip(parts[: 3 if groups else 2], (cache.latent, cache.rope, cache.scales), strict=False):
        assert type(shown) is type(mine) and get(mine).astype("f").any()
        assert get(mine).tobytes() == get(shown).tobytes()


def test_wild_device_slots_and_tables(gpu, rng):
    memory = gpu.put(np.zeros((4, 8, 576), BF16))
    cache, wild = PagedCache.from_rows(memory[1:3]), gpu.put([16, 17, 2**32, 2**63 - 1, -(2**63), -1])
    cache.write(gpu.put(np.ones((6, 512), BF16)), gpu.put(np.ones((6, 64), BF16)), wild)
    assert_close(memory, 0)
    memory[...] = gpu.put(np.ones((4, 8, 576), BF16))
    assert_close(cache.read(wild)[0], 0)
    out = [gpu.put(np.full((20, width), np.nan, BF16)) for width in (512, 64)]
    for _ in range(20):
        cache.gather(*(gpu.put(rng.choice([0, 1, 2, 9, *wild.tolist()], shape)) for shape in ((3, 2), 4, 3)), out=out)
        assert np.isin(get(out[0]).astype("f"), [0, 1]).all()


def zeros(*shape, dtype=BF16):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: PagedCache(0, 64), ValueError, "num_pages: expected at least 1, got 0"),
        (lambda: PagedCache(1, 6.4), TypeError, "page_size: expected an integer, got 6.4"),
        (lambda: PagedCache(1, 64, rope_dim=-1), ValueError, "rope_dim"),
        (lambda: PagedCache(1, 64, format="fp4"), ValueError, "format: expected one of .*got 'fp4'"),
        (lambda: PagedCache(1, 64, format="fp8", scale=0), ValueError, "scale: expected a positive"),
        (lambda: PagedCache(1, 64, format="fp8", dtype=np.int8), TypeError, "dtype: .*got int8"),
        (lambda: PagedCache(1, 64, device="gpu"), ValueError, "device: .*got 'gpu'"),
        (lambda: PagedCache(1, 64, device="cuda:99"), ValueError, "device: .*got 'cuda:99'"),
        (lambda: PagedCache.from_rows(zeros(64, 576)), ValueError, r"rows: expected shape.*got \(64, 576\)"),
        (lambda: PagedCache.from_rows(zeros(1, 64, 2, 576)), ValueError, "rows: expected shape"),
        (lambda: PagedCache.from_rows(zeros(1, 64, 320)), ValueError, "rows: .*latent of 512"),
        (lambda: PagedCache.from_rows(zeros(1, 64, 1152)[..., ::2]), ValueError, "rows: expected a contiguous"),
        (lambda: PagedCache.from_rows(zeros(1, 64, 576, dtype="d")), TypeError, "rows: .*got float64"),
        (lambda: PagedCache.from_rows(zeros(1, 64, 656, dtype="B")), ValueError, "format: expected one to be named"),
        (lambda: PagedCache.from_rows(zeros(1, 64, 656, dtype=E4M3)), ValueError, "format: expected one to be named"),
        (lambda: PagedCache.from_rows(zeros(1, 64, 576), format="float16"), TypeError, "rows: expected float16"),
        (lambda: PagedCache.from_parts(zeros(1, 64, 512), zeros(1, 32, 64)), ValueError, "rope: expected pages"),
        (lambda: PagedCache.from_parts(zeros(1, 4, 512), zeros(1, 4, 64, dtype="e")), TypeError, "rope: expected bf"),
        (lambda: PagedCache.from_parts(zeros(1, 4, 512), None, zeros(1, 4, 4, dtype="f")), ValueError, "scales"),
        (lambda: PagedCache.from_parts(zeros(1, 4, 512, dtype="b"), None, format="int8_grouped"), ValueError, "scales"),
        (
            lambda: PagedCache.from_parts(zeros(1, 4, 512, dtype="b"), None, zeros(1, 4, 3, dtype="f")),
            ValueError,
            "scales",
        ),
    ],
)
def test_bad_settings(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_bad_calls_write_nothing(place):
    cache, latent, rope = place.cache(2, 4), place.put(np.ones((2, 512), BF16)), place.put(np.ones((2, 64), BF16))
    for call, message in [
        (lambda: cache.write(latent, rope, [0, 8]), "slots: expected values under 8.*got 8"),
        (lambda: cache.write(latent, rope, [0]), r"slots: expected shape \(2,\)"),
        (lambda: cache.write(rope, rope, [0, 1]), "latent: expected shape"),
        (lambda: cache.write(latent, rope[:1], [0, 1]), "rope: expected shape"),
        (lambda: cache.read([8]), "slots"),
        (lambda: cache.gather([[0, 2]], [0, 2], [3], out=(latent, rope)), "block_table: .*got 2"),
        (lambda: cache.gather([[0, 1]], [0, 2], [7], out=(latent, rope)), "offsets plus lengths: .*got 9"),
        (lambda: cache.gather([[0, 1]], [0, 2], [-1], out=(latent, rope)), "offsets: .*got -1"),
        (lambda: cache.gather([[0, 1]], [0, 3], [0], out=(latent, rope)), "cu_lens: .*at most 2"),
        (lambda: cache.gather([[0, 1]], place.put([0, -3]), [0]), "cu_lens: .*never fall"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not raw(cache).any()
    assert_close(latent, 1)


def test_read_only_rows_can_only_be_read():
    rows = np.ones((1, 4, 576), "f")
    rows.flags.writeable = False
    cache = PagedCache.from_rows(rows)
    assert_close(cache.read([2])[0], 1)
    with pytest.raises(TypeError, match="cache: expected a writable array"):
        cache.write(*cache.read([2]), [0])
