"""decode, attention and cache writes inside jax.jit, against the plain formulas."""

import numpy as np
import pytest

import cupymla
from tests.runtime.test_arrays import both_sides, to_jax
from tests.support import BF16, FORMATS, TOLERANCE, Batch, Place, assert_close, attend_heads, get

jax = pytest.importorskip("jax")
from cupymla import jax_ops  # noqa: E402


def stored(batch, device):
    parts = batch.cache.latent, batch.cache.rope, batch.cache.scales
    return [None if each is None else to_jax(np.ascontiguousarray(each), device) for each in parts]


def arguments(batch, device):
    q, rope, table, lengths = *batch.halves(batch.q), batch.table.astype(np.int32), np.int32(batch.lengths)
    return [to_jax(np.ascontiguousarray(each), device) for each in (q, rope, table, lengths)]


@both_sides
@pytest.mark.parametrize("format", FORMATS)
def test_decode_on_every_format(rng, device, format):
    dtype = format if format in TOLERANCE else "bfloat16"
    batch = Batch(Place("cpu"), rng, [200, 0, 5], queries=2, dtype=dtype, format=format, scale=0.5)
    latent, rope, scales = stored(batch, device)
    q, q_rope, table, lengths = arguments(batch, device)
    parts = [get(each).view(np.uint8) for each in (latent, scales, rope) if each is not None]
    rows = to_jax(np.concatenate(parts, -1)[:, :, None], device)

    @jax.jit
    def run(q, q_rope, table, lengths, cache, rows):  # with work of XLA's own before and after
        fused = jax_ops.PagedCache.from_rows(rows, format=format, scale=0.5)
        results = [jax_ops.decode(-q, q_rope, each, table, lengths, scale=batch.scale) for each in (cache, fused)]
        return jax.tree.map(lambda each: -each, results)

    cache = jax_ops.PagedCache.from_parts(latent, rope, scales, scale=0.5)
    with jax.transfer_guard_device_to_host("disallow"):
        results = jax.block_until_ready(run(-q, q_rope, table, lengths, cache, rows))
    for out, lse in results:
        assert (out.dtype, out.device) == (q.dtype, q.device)
        batch.assert_right((-get(out), -get(lse)))


@both_sides
@pytest.mark.parametrize("page_size", [1, 3, 64])
@pytest.mark.parametrize(("format", "width"), [("fp8_v4", 512), ("fp8_index", 128)])
def test_formats_whose_scales_lie_apart(rng, device, format, width, page_size):
    settings = {"format": format, "latent_dim": width}
    rows, q = (rng.standard_normal(shape).astype(BF16) for shape in ((3 * page_size, width), (1, 4, width)))
    given = rows, np.arange(len(rows), dtype=np.int32), q, np.int32([[2, 0, 1]]), np.int32([len(rows)])
    plain = cupymla.PagedCache.from_rows(
        memory := np.zeros((3, page_size, {512: 584, 128: 132}[width]), "B"), **settings
    )
    plain.write(rows, None, given[1])

    @jax.jit
    def run(cache, rows, slots, q, *step):
        cache = cache.write(rows, None, slots)
        return cache, jax_ops.decode(q, None, cache, *step, scale=0.1)[0]

    placed = [to_jax(each, device) for each in given]
    with jax.default_device(placed[0].device):
        cache, out = run(jax_ops.PagedCache.zeros(3, page_size, **settings), *placed)
    np.testing.assert_array_equal(get(cache.arrays[0]), memory)
    assert_close(out, cupymla.decode(q, None, plain, *given[3:], scale=0.1)[0], TOLERANCE["bfloat16"])


@both_sides
def test_ragged_steps_and_trees(rng, device):
    batch = Batch(Place("cpu"), rng, [200, 70], queries=[40, 3], padding=2)
    cache, (*q, table, lengths) = jax_ops.PagedCache.from_parts(*stored(batch, device)), arguments(batch, device)
    masks = rng.integers(0, 2**64, 45, np.uint64)

    def run(totals, masks=None, causal=True):
        settings = {"scale": batch.scale, "cu_q_lens": totals, "tree_mask": masks, "causal": causal}
        return jax_ops.decode(*q, cache, table, lengths, **settings)

    batch.assert_right(run(batch.totals.tolist(), causal=False), causal=False)
    batch.assert_right(run(batch.totals, masks), tree_mask=masks)
    batch.assert_right(run(batch.totals, [int(masks[0]), *[1] * 44]), tree_mask=[masks[0], *[1] * 44])
    batch.assert_right(jax.jit(run)(batch.totals, masks.view(np.uint32).reshape(-1, 2)), tree_mask=masks)
    with jax.enable_x64():
        batch.assert_right(jax.jit(run)(batch.totals, masks), tree_mask=masks)
    with pytest.raises(TypeError, match="tree_mask: expected 64 bits a token"):
        jax.jit(run)(batch.totals, masks)


@both_sides
@pytest.mark.parametrize("keywords", [{"shared_prefix": 128}, {"batch_invariant": True}], ids=str)
def test_keywords_reach_decode(rng, device, keywords, monkeypatch):
    batch = Batch(Place("cpu"), rng, [200, 140])
    batch.table[1, :2], batch.rows[1][:128] = batch.table[0, :2], batch.rows[0][:128]
    cache, (*q, table, lengths) = jax_ops.PagedCache.from_parts(*stored(batch, device)), arguments(batch, device)
    seen, plain = {}, cupymla.decode
    monkeypatch.setattr(cupymla, "decode", lambda *given, **named: seen.update(named) or plain(*given, **named))
    batch.assert_right(jax_ops.decode(*q, cache, table, lengths, scale=batch.scale, **keywords))
    assert {name: seen[name] for name in keywords} == keywords


@both_sides
@pytest.mark.parametrize("causal", [True, False])
def test_attention_under_vmap(rng, device, causal):
    q, k, v = (rng.standard_normal(shape).astype(BF16) for shape in ((2, 9, 3, 192), (2, 80, 3, 192), (2, 80, 3, 128)))

    def run(q, k, v):
        return jax_ops.attention(q, k, v, [0, 4, 9], np.array([0, 70, 80]), scale=0.2, causal=causal)

    out, lse = jax.jit(jax.vmap(run))(*(to_jax(each, device) for each in (q, k, v)))
    for copy in range(2):
        for queries, keys in ((slice(4), slice(70)), (slice(4, 9), slice(70, 80))):
            want, want_lse = attend_heads(q[copy, queries], k[copy, keys], v[copy, keys], 0.2, causal)
            assert_close(get(out)[copy, queries], want, TOLERANCE["bfloat16"])
            assert_close(get(lse)[copy, queries], want_lse, 1e-3)


@both_sides
@pytest.mark.parametrize("format", ["bfloat16", "fp8_grouped"])
def test_a_loop_that_writes_in_place_and_decodes(device, format):
    """Token t holds 7 * (t + 1), which both formats store exactly, and a zero query takes the mean."""
    table, q = to_jax(np.int32([[2, 0]]), device), to_jax(np.zeros((1, 16, 576), BF16), device)

    def step(cache, token):
        row, slot = (7 * (token + 1) + 0 * q[:, 0]).astype(BF16), table[:, token // 16] * 16 + token % 16
        cache = cache.write(row[:, :512], row[:, 512:], slot)
        return cache, jax_ops.decode(q[..., :512], q[..., 512:], cache, table, token[None] + 1, scale=1)[0]

    with jax.default_device(q.device):
        cache = jax_ops.PagedCache.zeros(3, 16, format=format)
        address = cache.arrays[0].unsafe_buffer_pointer()
        cache, means = jax.jit(lambda cache: jax.lax.scan(step, cache, np.arange(20)), donate_argnums=0)(cache)
    assert_close(means, 3.5 * np.arange(2, 22).reshape(20, 1, 1, 1), rtol=2**-7)
    assert cache.arrays[0].unsafe_buffer_pointer() == address
    assert_close(cupymla.PagedCache.from_rows(np.array(cache.arrays[0]), format=format).read([3])[0], 140, rtol=1e-6)


@both_sides
def test_a_write_leaves_the_old_cache_as_it_was(device):
    old = jax_ops.PagedCache.from_parts(*(to_jax(np.zeros((1, 16, width), BF16), device) for width in (512, 64)))
    new = old.write(np.ones((2, 512), BF16), np.ones((2, 64), BF16), [3, -1])
    assert [get(each).astype(float).sum() for each in (*old.arrays, *new.arrays)] == [0, 0, 512, 64]


@pytest.mark.gpu
def test_kernels_wait_for_xlas_slow_work(rng):
    batch = Batch(Place("cpu"), rng, [300])
    cache, (q, *rest) = jax_ops.PagedCache.from_parts(*stored(batch, "cuda")), arguments(batch, "cuda")

    @jax.jit
    def run(q, identity):
        for _ in range(20):
            identity = identity @ identity
        return jax_ops.decode(q * identity[0, 0], rest[0], cache, *rest[1:], scale=batch.scale)

    identity = jax.numpy.eye(8192, dtype=BF16)
    run(0 * q, identity)  # which compiles, and leaves wrong queries in XLA's buffers
    batch.assert_right(run(q, identity))


def test_empty_steps():
    cache, q = jax_ops.PagedCache.zeros(1, 4, rope_dim=0), np.zeros((0, 2, 512), BF16)
    out, lse = jax_ops.decode(q, None, cache.write(q[:, 0], None, []), np.zeros((0, 1), int), [], scale=1)
    assert (out.shape, lse.shape) == ((0, 2, 512), (0, 2))


def test_bad_shapes_are_refused_while_tracing():
    cache, q = jax_ops.PagedCache.zeros(2, 4, rope_dim=0), np.zeros((1, 2, 512), BF16)

    def decode(q, cache=cache, lengths=(2,), scale=1):
        return jax_ops.decode(q, None, cache, [[0]], lengths, scale=scale)

    for error, message, function in [
        (ValueError, "q_latent: expected shape", lambda q: decode(q[..., :64])),
        (TypeError, "q_latent: expected float32, float16 or bfloat16, got int32", lambda q: decode(q.astype("i"))),
        (ValueError, "block_table: expected 2 rows", lambda q: decode(q, lengths=[1, 1])),
        (TypeError, "scale: expected a number on the host", lambda q: decode(q, scale=q[0, 0, 0])),
        (TypeError, "cache: expected a jax_ops.PagedCache, got a cupymla", lambda q: decode(q, Place("cpu").cache(1))),
        (ValueError, "cache: expected the arrays that", lambda q: decode(q, jax.tree.map(lambda x: x[:1], cache))),
        (ValueError, "v: expected shape", lambda q: jax_ops.attention(q, q, q[:, :1], [0, 1], [0, 1], scale=1)),
        (ValueError, "slots: expected shape", lambda q: cache.write(q[0], None, [0])),
        (ValueError, "format: expected one to be named", lambda q: jax_ops.PagedCache.from_rows(cache.arrays[0])),
    ]:
        with pytest.raises(error, match=message):
            jax.eval_shape(function, q)


def test_a_slot_of_64_bits_is_not_cut_to_another():
    (slots,) = jax_ops.callbacks.operands(slots=np.array([2**32 + 1, 1 - 2**32, 7]))
    assert get(slots).tolist() == [2**31 - 1, -(2**31), 7]
