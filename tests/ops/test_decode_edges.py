"""decode on the inputs that break attention kernels, with answers known in closed form, and on bad input."""

import math
import tracemalloc

import numpy as np
import pytest

import cupymla
from cupymla import PagedCache, decode
from cupymla.cuda.jit import loader
from cupymla.runtime.toolkit import cupy
from tests.support import BF16, FLOATS, Batch, Place, assert_close, get


def zero_queries(place, tokens, heads=16, dtype=BF16):
    """With these the output is the mean of the visible latents, and lse the log of their count."""
    return place.put(np.zeros((tokens, heads, 512), dtype)), place.put(np.zeros((tokens, heads, 64), dtype))


def cache_of(place, values, pages, dtype=BF16):
    """Token t holds values[t] in every column, and the rest is NaN."""
    rows = np.full((pages * 64, 576), np.nan, np.float32)
    rows[: len(values)] = np.reshape(values, (-1, 1))
    return PagedCache.from_rows(place.put(rows.reshape(pages, 64, 576), dtype))


def by_token(values):
    return np.reshape(values, (-1, 1, 1))


@pytest.mark.parametrize("dtype", FLOATS)
def test_poison_in_a_pages_tail(place, dtype):
    out, lse = decode(*zero_queries(place, 1, dtype=dtype), cache_of(place, [1] * 13, 1, dtype), [[0]], [13], scale=1)
    assert_close(out, 1)
    assert_close(lse, 2.5649, 1e-4)


def test_padded_batch(place):
    out = place.put(np.full((4, 16, 512), np.nan, BF16))
    table, lengths = place.put([[0], [7], [-1], [0]]), place.put([3, 0, 0, 0])
    result, lse = decode(*zero_queries(place, 4), cache_of(place, [2] * 3, 1), table, lengths, scale=1, out=out)
    assert result is out
    assert_close(out, by_token([2, 0, 0, 0]))
    assert_close(lse, [[math.log(3)], [-np.inf], [-np.inf], [-np.inf]], 1e-6)


@pytest.mark.parametrize("others", [0, 1, 2, 40, 200])
def test_unequal_splits(place, others):
    """The other sequences move the points at which the first is split."""
    cache, table = cache_of(place, [0] * 3072 + [1] * 1024, 64), np.tile(np.arange(64), (1 + others, 1))
    out, lse = decode(*zero_queries(place, 1 + others), cache, table, [4096] + [500] * others, scale=1)
    assert_close(out, by_token([0.25] + [0] * others))
    assert_close(lse[0], math.log(4096), 1e-5)


def test_parts_that_see_no_key(place):
    """The last parts of the sequence are masked for the first queries; and all parts of a tree's root."""
    cache, table = cache_of(place, [3] * 1024, 16), [np.arange(16)]
    out, lse = decode(*zero_queries(place, 1000, heads=1), cache, table, [1024], scale=1)
    assert_close(out, 3)
    assert_close(lse[:, 0], np.log(np.arange(25, 1025)), 1e-5)
    out, lse = decode(*zero_queries(place, 64, 1, "float32"), cache, table, [64], scale=1, tree_mask=[0] * 63 + [2**63])
    assert_close(out, by_token([0] * 63 + [3]))
    assert_close(lse[:, 0], [-np.inf] * 63 + [0], 1e-6)


def test_last_page_of_a_pool_over_9_gib(gpu, rng):
    if cupy.cuda.Device().mem_info[0] < 11 * 2**30:
        pytest.skip("needs 11 GiB of free GPU memory")
    cache, rows = gpu.cache(131074), gpu.put(rng.standard_normal((50, 576)), BF16)
    for page in (0, 131073):
        cache.write(rows[:, :512], rows[:, 512:], gpu.put(page * 64 + np.arange(50)))
    q = gpu.put(np.tile(rng.standard_normal((1, 16, 576)), (2, 1, 1)), BF16)
    out, _ = decode(q[..., :512], q[..., 512:], cache, gpu.put([[0], [131073]]), [50, 50], scale=0.1)
    assert_close(out[1], out[0])
    assert get(out).any()
    assert_close(cache.gather([[131073]], [0, 50], [0])[0], rows[:, :512])
    del cache
    cupy.get_default_memory_pool().free_all_blocks()


def test_one_layer_of_a_strided_pool_is_not_copied(place):
    pool = np.full((4, 2, 64, 576), np.nan, BF16)
    pool[:, 0] = 1
    pool = place.put(pool)
    cache = PagedCache.from_rows(pool[:, 0])
    assert_close(decode(*zero_queries(place, 1), cache, [[3, 1]], [100], scale=1)[0], 1)
    pool[3, 0], pool[1, 0] = [place.put(np.full((64, 576), 2, BF16))] * 2
    assert_close(decode(*zero_queries(place, 1), cache, [[3, 1]], [100], scale=1)[0], 2)


def test_several_queries_align_at_the_end(place):
    out, _ = decode(*zero_queries(place, 6), cache_of(place, range(5), 1), [[0], [0]], [5, 5], scale=1)
    assert_close(out, by_token([1, 1.5, 2] * 2))


def test_more_queries_than_keys(place):
    out, lse = decode(*zero_queries(place, 1024), cache_of(place, [1] * 256, 4), [range(4)], [256], scale=1)
    assert_close(out, by_token([0] * 768 + [1] * 256))
    assert_close(lse, np.r_[[-np.inf] * 768, np.log(np.arange(1, 257))][:, None], 1e-5)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_caches_scale_reaches_every_path(place, dtype):
    cache, rows = place.cache(1, format="fp8", scale=0.5), place.put(np.full((1, 576), 2, dtype))
    cache.write(rows[:, :512], rows[:, 512:], [0])
    for part in (*cache.read([0]), *cache.gather([[0]], [0, 1], [0])):
        assert_close(part, 2)
    q = place.put(np.ones((1, 16, 576), dtype))
    out, lse = decode(q[..., :512], q[..., 512:], cache, [[0]], [1], scale=0.01)
    assert_close(out, 2)
    assert_close(lse, 11.52, 1e-4)


@pytest.mark.parametrize("scale", [0.1, 1, np.float64(0.1), np.array(0.1), np.int32(1)], ids=repr)
def test_python_scalars(place, rng, scale):
    batch = Batch(place, rng, [70])
    for got, want in zip(batch.decode(scale=scale), batch.decode(scale=np.float32(scale)), strict=True):
        assert_close(got, want)


def test_a_nan_query_spoils_only_its_own_row(place, rng):
    batch = Batch(place, rng, [900, 10], heads=20)
    clean = get(batch.decode()[0]).astype(np.float32)
    batch.q[0, 3, 7] = clean[0, 3] = np.nan
    np.testing.assert_array_equal(get(batch.decode()[0]).astype(np.float32), clean)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("shift", "pad"), [(0, 8), (1, 3), (4, 4)])
def test_strided_and_ill_aligned_arrays(place, rng, dtype, shift, pad):
    def inside_poison(values):
        whole = np.full((*values.shape[:-1], shift + values.shape[-1] + pad), np.nan, dtype)
        whole[..., shift:-pad] = values
        whole = place.put(whole)
        return whole, whole[..., shift:-pad]

    batch = Batch(place, rng, [700, 30], queries=2, dtype=dtype)
    cache = PagedCache.from_parts(*(inside_poison(get(part))[1] for part in (batch.cache.latent, batch.cache.rope)))
    q_latent = inside_poison(batch.q[..., :512].swapaxes(0, 1))[1].swapaxes(0, 1)
    q_rope = place.put(batch.q[::-1, :, 512:].swapaxes(1, 2)).swapaxes(1, 2)[::-1]
    whole, out = inside_poison(np.full((4, 16, 512), np.nan))
    table, lengths = place.put(batch.table.T).T, place.put(np.repeat(batch.lengths, 2), np.int16)[::2]
    batch.assert_right(decode(q_latent, q_rope, cache, table, lengths, scale=batch.scale, out=out))
    assert np.isnan(get(whole).astype(np.float32)).sum() == 4 * 16 * (shift + pad)


def test_out_may_be_the_queries(place, rng):
    batch = Batch(place, rng, [3000, 30], heads=128)
    q_latent, *others = batch.arguments()
    batch.assert_right(decode(q_latent, *others, scale=batch.scale, out=q_latent))


def test_host_metadata_of_any_type(place, rng):
    batch = Batch(place, rng, [70, 3], [2, 1])
    table = batch.table.astype(np.float64)
    table[1, 1:] = np.nan, 1e30
    masks = [1, 2**63 + 3, -1]
    result = decode(
        *batch.arguments()[:3], table, [70.0, 3.0], scale=batch.scale, cu_q_lens=np.uint8([0, 2, 3]), tree_mask=masks
    )
    batch.assert_right(result)


def test_nothing_to_do(place):
    cache = place.cache(1)
    out, lse = decode(*zero_queries(place, 0), cache, [], [], scale=1)
    assert (out.shape, lse.shape) == ((0, 16, 512), (0, 16))
    for table, lengths, totals in (([], [], [0]), ([[], []], [0, 0], None)):
        out, lse = decode(*zero_queries(place, 2), cache, table, lengths, scale=1, cu_q_lens=totals)
        assert_close(out, 0)
        assert_close(lse, -np.inf)


def test_no_rope_may_be_none(place, rng):
    batch = Batch(place, rng, [70], rope_dim=0)
    q_latent, _, *others = batch.arguments()
    batch.assert_right(decode(q_latent, None, *others, scale=batch.scale))


@pytest.mark.parametrize(("heads", "dtype"), [(16, "bfloat16"), (128, "bfloat16"), (16, "float32")])
@pytest.mark.parametrize("integer", [np.int32, np.int64])
def test_wild_device_values_stay_inside_the_arrays(gpu, rng, heads, dtype, integer):
    cache, limits = cache_of(gpu, [1] * 256, 4, dtype), np.iinfo(integer)
    wild = np.array([limits.min, -7, -1, 0, 1, 2, 3, 4, 5, 100, 300, 2**31 - 1, limits.max], integer)
    for _ in range(10):
        guarded = gpu.put(np.full((8, heads, 512), 7, dtype))
        table, lengths, totals = (gpu.put(rng.choice(wild, shape)) for shape in ((5, 6), 5, 6))
        q = zero_queries(gpu, 6, heads, dtype)
        decode(*q, cache, table, lengths, scale=1, cu_q_lens=totals, out=guarded[1:-1])
        assert_close(get(guarded)[[0, -1]], 7)
    out, _ = decode(*zero_queries(gpu, 1, heads, dtype), cache, gpu.put([[0, limits.max]], integer), [128], scale=1)
    assert_close(out, 0.5)  # a page that does not exist reads as zeros


def test_the_debug_switch_checks_device_values(gpu):
    cupymla.options.debug = True
    arguments = *zero_queries(gpu, 1), gpu.cache(2)
    with pytest.raises(ValueError, match=r"block_table: expected pages from 0 to 1, got 2 at \[0, 1\]"):
        decode(*arguments, gpu.put([[0, 2]]), gpu.put([65]), scale=1)
    with pytest.raises(ValueError, match="seq_lens"):
        decode(*arguments, gpu.put([[0, 1]]), gpu.put([129]), scale=1)
    assert_close(decode(*arguments, gpu.put([[0, 2]]), gpu.put([64]), scale=1)[1], math.log(64), 1e-5)


BAD = [
    ("q_latent", lambda p: p.put(np.zeros((2, 16, 512))), TypeError, "q_latent: expected float32.*got float64"),
    ("q_latent", lambda p: p.put(np.zeros((2, 16, 576), BF16)), ValueError, r"q_latent: .*512\), got \(2, 16, 576\)"),
    ("q_latent", lambda p: [[[0.0] * 512]], TypeError, "q_latent: expected a NumPy.*got list"),
    ("q_rope", lambda p: p.put(np.zeros((2, 8, 64), BF16)), ValueError, r"q_rope: expected shape \(2, 16, 64\)"),
    ("q_rope", lambda p: p.put(np.zeros((2, 16, 64), np.float16)), TypeError, "q_rope: expected bfloat16, got float16"),
    ("q_rope", lambda p: None, TypeError, "q_rope: .*got NoneType"),
    ("cache", lambda p: np.zeros((2, 64, 576)), TypeError, "cache: expected a PagedCache"),
    ("block_table", lambda p: [[0]], ValueError, "block_table: expected 2 rows"),
    ("block_table", lambda p: [0, 1], ValueError, "block_table: expected 2 axes"),
    ("block_table", lambda p: [[0], [0, 1]], ValueError, "block_table: expected rows of equal length"),
    ("block_table", lambda p: [[0], [2]], ValueError, r"block_table: expected pages from 0 to 1, got 2 at \[1, 0\]"),
    ("block_table", lambda p: [[-1], [0]], ValueError, "block_table: .*got -1"),
    ("block_table", lambda p: [[0.5], [0]], ValueError, "block_table: .*no int64"),
    ("seq_lens", lambda p: [3, 65], ValueError, "seq_lens: expected values from 0 to 64.*got 65 at index 1"),
    ("seq_lens", lambda p: [-1, 3], ValueError, "seq_lens: .*got -1"),
    ("seq_lens", lambda p: [1.5, 3], ValueError, "seq_lens: expected whole numbers.*1.5"),
    ("seq_lens", lambda p: [2**70, 3], ValueError, "seq_lens: expected whole numbers"),
    ("seq_lens", lambda p: ["a", "b"], TypeError, "seq_lens: expected integers"),
    ("seq_lens", lambda p: None, TypeError, "seq_lens: .*got NoneType"),
    ("cu_q_lens", lambda p: [0, 2], ValueError, r"cu_q_lens: expected shape \(3,\)"),
    ("cu_q_lens", lambda p: [1, 1, 2], ValueError, "cu_q_lens: .*start at 0"),
    ("cu_q_lens", lambda p: [0, 2, 1], ValueError, "cu_q_lens: .*never fall"),
    ("cu_q_lens", lambda p: [0, 1, 3], ValueError, "cu_q_lens: .*at most 2, got 3"),
    ("tree_mask", lambda p: [1], ValueError, r"tree_mask: expected shape \(2,\)"),
    ("tree_mask", lambda p: [1, 2**64], ValueError, "tree_mask: expected numbers of 64 bits"),
    ("scale", lambda p: math.nan, ValueError, "scale: expected a finite number"),
    ("scale", lambda p: "0.1", TypeError, "scale: expected a number"),
    ("scale", lambda p: None, TypeError, "scale: expected a number"),
    ("out", lambda p: p.put(np.zeros((2, 16, 512), np.float32)), TypeError, "out: expected bfloat16"),
    ("out", lambda p: p.put(np.zeros((2, 16, 1024), BF16))[..., ::2], ValueError, "out: expected a contiguous last"),
]


@pytest.mark.parametrize(("name", "make", "error", "message"), BAD, ids=[f"{row[0]}{i}" for i, row in enumerate(BAD)])
def test_bad_input_is_named_before_anything_is_written(place, name, make, error, message):
    out, (q_latent, q_rope) = place.put(np.full((2, 16, 512), 7, BF16)), zero_queries(place, 2)
    good = dict(q_latent=q_latent, q_rope=q_rope, cache=place.cache(2), block_table=[[0], [1]], seq_lens=[3, 3])
    with pytest.raises(error, match=message):
        decode(**{**good, "scale": 1.0, "out": out, name: make(place)})
    assert_close(out, 7)


def test_token_counts_that_do_not_fit(place):
    with pytest.raises(ValueError, match="q_latent: expected as many tokens for each of 2"):
        decode(*zero_queries(place, 3), place.cache(1), [[0], [0]], [3, 3], scale=1)
    with pytest.raises(ValueError, match="tree_mask: expected at most 64 new tokens a sequence, got 65"):
        decode(*zero_queries(place, 65), place.cache(2), [[0, 1]], [70], scale=1, tree_mask=[1] * 65)


def test_widths_that_no_kernel_takes(gpu):
    q = gpu.put(np.zeros((1, 1, 24), BF16))
    with pytest.raises(ValueError, match=r"cache: expected widths that are multiples of 16.*got 24 \+ 0"):
        decode(q, None, gpu.cache(1, latent_dim=24, rope_dim=0), [[0]], [1], scale=1)


def test_the_host_takes_any_width(rng):
    Batch(Place("cpu"), rng, [70], latent_dim=23, rope_dim=5).check()


def test_working_memory_does_not_grow_with_length(place):
    cache, q = cache_of(place, [1] * 64, 1), zero_queries(place, 1)
    table = place.put(np.zeros((1, 2048), np.int32))

    def peak(length):
        arguments = *q, cache, table, place.put([length])
        if place.on_gpu:
            pool = cupy.cuda.MemoryPool()
            with cupy.cuda.using_allocator(pool.malloc):
                assert_close(decode(*arguments, scale=1)[0], 1)
            return pool.total_bytes()
        tracemalloc.start()
        assert_close(decode(*arguments, scale=1)[0], 1)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    decode(*q, cache, table, [1], scale=1)  # the thread keeps its workspace
    assert peak(131072) <= 1.01 * peak(8192)


def test_lengths_that_an_overlapping_kernel_still_writes(gpu, rng):
    """Hopper's kernel plans before the one ahead of it has ended, and must notice when that was too early."""
    if not loader.target_of(0).hopper:
        pytest.skip("only Hopper's kernels start early")
    source = r"""extern "C" __global__ void late(int* to, const int* from) {
      asm volatile("griddepcontrol.launch_dependents;");
      for (long long start = clock64(); clock64() - start < 2000000;) {}
      to[threadIdx.x] = from[threadIdx.x];
    }"""
    batch, late = Batch(gpu, rng, [3000, 70, 900]), cupy.RawKernel(source, "late")
    *arguments, right = batch.arguments()
    for before in ([3000, 70, 900], [3000, 70, 900], [1, 70, 5], [3000, 70, 64]):
        lengths = gpu.put(before, np.int32)
        late((1,), (3,), (lengths, right))
        batch.assert_right(decode(*arguments, lengths, scale=batch.scale))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("operation", ["causal", "tree", "attention", "expanded", "absorbed"])
def test_a_hidden_token_that_is_not_finite_spoils_no_query_of_the_reference(rng, operation, poison):
    rows, q = rng.standard_normal((1, 8, 48), "f"), rng.standard_normal((4, 2, 48), "f")
    weights, cache = rng.standard_normal((2, 2, 32, 32), "f"), cupymla.PagedCache.from_rows(rows, latent_dim=32)

    def call():
        if operation == "attention":
            return cupymla.attention(q[:, :1], rows[0, :, None], rows[0, :, None], [0, 4], [0, 8], scale=0.1)[0]
        if operation in ("expanded", "absorbed"):
            arguments = q[..., :32], q[..., 32:], *weights, cache, [[0]], [8], [0, 4]
            return cupymla.prefill(*arguments, scale=0.1, form=operation)[0]
        masks = [1, 3, 5, 11] if operation == "tree" else None
        return cupymla.decode(q[..., :32], q[..., 32:], cache, [[0]], [8], scale=0.1, tree_mask=masks)[0]

    want, blind = call(), [0, 1, 3] if operation == "tree" else [0, 1]
    rows[0, 6] = poison  # the third new token
    got = call()
    assert_close(got[blind], want[blind])
    assert not np.isfinite(got[2]).any()
