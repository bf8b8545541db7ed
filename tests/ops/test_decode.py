"""decode against the float64 formula, over the shapes, formats and masks that it takes."""

import numpy as np
import pytest

from tests.support import FLOATS, FORMATS, Batch, assert_close, get

LENGTHS = [1, 63, 64, 65, 0, 700, 31, 1500]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("heads", [1, 5, 16, 20, 40, 64, 128, 200])
def test_head_counts(place, rng, heads, dtype):
    Batch(place, rng, LENGTHS, heads=heads, dtype=dtype).check()


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("page_size", [1, 3, 8, 16, 24, 32, 48, 100, 128, 256])
def test_page_sizes(place, rng, page_size, heads):
    Batch(place, rng, LENGTHS, heads=heads, page_size=page_size).check()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_with_every_query_type(place, rng, format, dtype):
    Batch(place, rng, [5, 300, 129], queries=2, dtype=dtype, format=format, scale=0.3).check()


@pytest.mark.parametrize(
    ("latent_dim", "rope_dim"),
    [(512, 0), (512, 32), (256, 0), (256, 32), (256, 64), (256, 48), (16, 0), (80, 16), (400, 112), (512, 128)],
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_widths(place, rng, latent_dim, rope_dim, dtype):
    for heads in (12, 128):
        Batch(place, rng, [70, 900, 3], heads=heads, dtype=dtype, latent_dim=latent_dim, rope_dim=rope_dim).check()


@pytest.mark.parametrize("format", ["int8_grouped", "fp8_grouped"])
@pytest.mark.parametrize("latent_dim", [256, 336])
def test_grouped_rows_that_are_not_16_bytes_apart(place, rng, format, latent_dim):
    Batch(place, rng, [70, 200], format=format, latent_dim=latent_dim, rope_dim=32).check()


@pytest.mark.parametrize(
    "settings",
    [
        {"format": "fp8", "scale": 0.3},
        {"format": "fp8", "dtype": "float16", "latent_dim": 256, "rope_dim": 32},
        {"format": "fp8_grouped", "page_size": 5},
        {"format": "int8_grouped", "dtype": "float16", "rope_dim": 32},
        {"format": "int8_grouped", "rope_dim": 0},
        {"format": "fp8_grouped", "page_size": 48},
        {"format": "fp8", "page_size": 8},
        {"page_size": 1},
    ],
    ids=str,
)
def test_8_bit_rows_and_odd_pages(gpu, rng, settings):
    """On Hopper these run several tiles, and so several short sequences, ahead."""
    Batch(gpu, rng, [9000, 70, 0, 2000], [1, 3, 1, 2], 128, padding=1, **settings).check()
    Batch(gpu, rng, rng.integers(100, size=1300), heads=2, **{"page_size": 16, **settings}).check()
    Batch(gpu, rng, [9000, 70, 0, 2000], [1, 3, 1, 0], 21, **settings).check()
    batch = Batch(gpu, rng, [300, 64, 7], [64, 5, 7], 3, **settings)
    batch.check(tree_mask=rng.integers(0, 2**64, len(batch.q), np.uint64))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("heads", [5, 16, 128])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_ragged_queries_and_padding_tokens(place, rng, heads, causal, dtype):
    lengths, queries = [200, 64, 9, 0, 130, 1000, 2, 66], [1, 4, 0, 2, 21, 3, 5, 4]
    Batch(place, rng, lengths, queries, heads, dtype, padding=3).check(causal=causal)


@pytest.mark.parametrize(
    ("queries", "heads"), [(2, 16), (4, 16), (3, 40), (3, 64), (2, 128), (3, 128), (4, 128), (6, 128), (8, 128)]
)
@pytest.mark.parametrize("lengths", [[641, 641], [1025, 70, 258]], ids=["even", "uneven"])
def test_several_queries(place, rng, lengths, queries, heads):
    Batch(place, rng, lengths, queries, heads).check()


def test_whole_prompts(place, rng):
    Batch(place, rng, [300, 450], [300, 200], heads=4).check()


@pytest.mark.parametrize("mask_type", [np.uint64, np.int64])
@pytest.mark.parametrize(("heads", "dtype"), [(3, "bfloat16"), (32, "float16"), (3, "float32")])
def test_tree_masks(place, rng, heads, dtype, mask_type):
    batch = Batch(place, rng, [300, 64, 100, 7, 3, 129], [64, 64, 5, 7, 6, 1], heads, dtype)
    masks = rng.integers(0, 2**64, len(batch.q), np.uint64)
    masks[[0, 64, 133]] = 0  # only older keys, or none at all
    batch.check(tree_mask=masks.view(mask_type))


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize(
    "lengths",
    [[20000], [9000] + [70] * 30, [130] * 140, [64] * 300, [1000] * 16, [2100] * 5],
    ids=["one long", "skewed", "many", "many short", "even", "few"],
)
def test_ways_of_dividing_the_work(place, rng, lengths, heads):
    Batch(place, rng, lengths, heads=heads).check()


@pytest.mark.parametrize("seed", range(8))
def test_random_batches(place, seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(1, 70)
    lengths, queries = rng.lognormal(4.5, 1.3, count).astype(int), rng.integers(0, 4, count)
    heads, page_size = rng.choice([4, 16, 40, 128]), rng.choice([8, 16, 64, 96])
    Batch(place, rng, lengths, queries, heads, FLOATS[1 + seed % 2], page_size, padding=seed % 3).check()


@pytest.mark.parametrize("scale", [0.0, -0.1, 40.0])
def test_any_scale(place, rng, scale):
    batch = Batch(place, rng, [5, 700], queries=2)
    batch.q = (batch.q.astype(np.float32) / 16).astype(batch.dtype)
    out, lse = batch.decode(scale=scale)
    batch.assert_right((out, lse), scale=scale)


@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("format", ["bfloat16", "fp8", "fp8_grouped"])
def test_scores_that_keep_rising(place, rng, format, heads):
    """Every tile raises some rows' maxima by far, and leaves others."""
    batch = Batch(place, rng, [900] * 3, heads=heads, format=format)
    for index, rows in enumerate(batch.rows):
        rows[:, -1] = np.arange(900) / 4
        rewrite(batch, index, rows)
    batch.check()


@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
@pytest.mark.parametrize("format", ["int8_grouped", "fp8_grouped"])
def test_8_bit_rows_keep_the_range_of_bfloat16(place, rng, format, size):
    """Hopper multiplies them in float16. Rows and groups differ in size, one row is zeros, and one query is huge."""
    batch = Batch(place, rng, [700, 90], format=format)
    for index, rows in enumerate(batch.rows):
        rows[:, :512] *= (2.0 ** rng.integers(-12, 1, (len(rows), 4))).repeat(128, 1)
        rows[5] = 0
        rewrite(batch, index, rows * np.float32(size))
    batch.q = (batch.q.astype(np.float32) / np.float32(size)).astype(batch.dtype)
    want, want_lse = batch.expected()
    batch.q[0, 3] *= 2.0**50
    out, lse = (np.delete(get(each).astype(np.float64), 3, 1) for each in batch.decode())
    assert_close(out / size, np.delete(want, 3, 1) / size, 0.01)
    assert_close(lse, np.delete(want_lse, 3, 1), 0.01)


def rewrite(batch, index, rows):
    slots = (batch.table[index, :, None] * 64 + np.arange(64)).ravel()[: len(rows)]
    batch.cache.write(*batch.halves(batch.place.put(rows)), slots)
    batch.rows[index] = np.hstack([get(part) for part in batch.cache.read(slots, dtype="float32")])
