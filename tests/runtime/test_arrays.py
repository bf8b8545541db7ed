"""Every array library in and out, in place."""

import gc
import subprocess
import sys

import numpy as np
import pytest

from cupymla import (
    BlockManager,
    PagedCache,
    attention,
    decode,
    merge_states,
    options,
    plan_chunks,
    plan_tiles,
    prefill,
    softmax,
)
from cupymla.runtime.toolkit import cupy
from tests.support import BF16, E4M3, FLOATS, Batch, Place, assert_close, get


class Unknown:
    """An array of a library that cupymla has never heard of."""

    def __init__(self, inner):
        self.inner = inner

    def __dlpack__(self, **keywords):
        return self.inner.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()


class Old(Unknown):
    """The same, from before DLPack 1.0."""

    def __dlpack__(self, stream=None):
        return self.inner.__dlpack__(stream=stream)


def to_torch(array, device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    array = np.ascontiguousarray(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}").copy()).view(getattr(torch, array.dtype.name)).to(device)


def to_jax(array, device):
    jax = pytest.importorskip("jax")
    if device == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")
    return jax.device_put(array, jax.devices("gpu" if device == "cuda" else "cpu")[0])


CONVERT = {
    "torch": to_torch,
    "jax": to_jax,
    "unknown": lambda array, device: Unknown(to_torch(array, device)),
    "old": lambda array, device: Old(to_torch(array, device)),
}
both_sides = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@both_sides
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("library", CONVERT)
def test_results_are_of_the_queries_kind(rng, library, dtype, device):
    batch = Batch(Place(device), rng, [200, 5], queries=2, dtype=dtype)
    *q, table, lengths = (
        CONVERT[library](each, device)
        for each in (*batch.halves(batch.q), batch.table.astype(np.int32), np.int32(batch.lengths))
    )
    out, lse = decode(*q, batch.cache, table, lengths, scale=batch.scale)
    assert type(out) is type(lse) is type(batch.place.put([0]) if isinstance(q[0], Unknown) else q[0])
    assert str(out.dtype).endswith(dtype)
    if not isinstance(q[0], Unknown):
        assert out.device == q[0].device
    batch.assert_right((out, lse))


@both_sides
@pytest.mark.parametrize("library", ["torch", "jax", "unknown"])
def test_prefill_and_its_pieces_take_any_library(rng, library, device):
    batch = Batch(Place(device), rng, [90])
    q, k, w_uk, w_uv = (
        (rng.standard_normal(shape) / 8).astype(BF16) for shape in ((5, 2, 64), (9, 2, 64), (2, 64, 512), (2, 512, 64))
    )
    lse, lengths = rng.standard_normal((5, 2), "f"), np.int32([7, 3])
    for call in (
        lambda put: attention(put(q), put(k), put(k), put(np.int32([0, 5])), [0, 9], scale=1),
        lambda put: merge_states(put(q), put(lse), put(k[:5]), put(-lse)),
        lambda put: plan_tiles(put(lengths), [1, 1], 8, 2),
        lambda put: plan_chunks(put(lengths), put(lengths), 4),
        lambda put: prefill(*map(put, (q, q, w_uk, w_uv)), batch.cache, batch.table, [90], [0, 5], scale=1, budget=50),
    ):
        results = call(lambda array: CONVERT[library](array, device))
        kind = type(batch.place.put(lse) if library == "unknown" else CONVERT[library](lse, device))
        for got, want in zip(results, call(batch.place.put), strict=True):
            assert type(got) is kind
            assert_close(got, want)


@both_sides
@pytest.mark.parametrize("library", CONVERT)
def test_rows_and_slots_from_any_library(rng, library, device):
    cache, rows = Place(device).cache(1), rng.standard_normal((3, 576)).astype(BF16)
    cache.write(*(CONVERT[library](each, device) for each in (rows[:, :512], rows[:, 512:], np.int32([5, 1, 9]))))
    gc.collect()
    assert_close(cache.read(CONVERT[library](np.int32([5, 1, 9]), "cpu"))[0], rows[:, :512])


@both_sides
@pytest.mark.parametrize("wrap", [lambda tensor: tensor, Unknown], ids=["torch", "unknown"])
@pytest.mark.parametrize(("dtype", "format"), [(BF16, "bfloat16"), (E4M3, "fp8")], ids=["bfloat16", "fp8"])
def test_a_callers_pool_and_output_are_used_in_place(device, wrap, dtype, format):
    pool = to_torch(np.zeros((3, 2, 8, 1, 576), dtype), device)
    cache = PagedCache.from_rows(wrap(pool[:, 1]))
    manager = BlockManager(cache)
    step = manager.advance({"a": 10})
    rows = to_torch(np.full((10, 576), 3, BF16), device)
    cache.write(rows[:, :512], rows[:, 512:], step.slots)
    assert cache.format == format and get(pool).sum() == 3 * 10 * 576 and get(pool)[0, 1].min() == 3

    manager.fork("a", "b")
    step = manager.advance({"b": 1, "a": 0})
    cache.write(14 + 0 * rows[:1, :512], rows[:1, 512:], step.slots)
    q, out = to_torch(np.zeros((2, 4, 576), BF16), device), to_torch(np.zeros((4, 2, 512), BF16), device)
    given = wrap(out.transpose(0, 1))
    assert decode(q[..., :512], q[..., 512:], cache, step.block_table, step.seq_lens, scale=1, out=given)[0] is given
    assert_close(out, [[4], [3]])
    kind = type(Place(device).put([0]) if wrap is Unknown else pool)
    assert {type(each) for each in (step.block_table, step.slots, cache.latent, cache.read([0])[1])} == {kind}


@both_sides
def test_torch_views_of_fused_bytes(device):
    pool = to_torch(np.zeros((2, 4, 656), np.uint8), device)
    cache = PagedCache.from_rows(pool, format="fp8_grouped")
    cache.write(to_torch(np.full((1, 512), 896, "f"), device), to_torch(np.full((1, 64), 5, "f"), device), [6])
    for part, dtype, value in (
        (cache.latent, "float8_e4m3fn", 448),
        (cache.scales, "float32", 2),
        (cache.rope, "bfloat16", 5),
    ):
        assert str(part.dtype) == f"torch.{dtype}"
        assert_close(part[1, 2], value)


@both_sides
def test_tensors_that_require_grad(rng, device):
    batch = Batch(Place(device), rng, [9])
    q = to_torch(batch.q, device).requires_grad_()
    batch.assert_right(decode(*batch.halves(q), *batch.arguments()[2:], scale=batch.scale))


@both_sides
def test_jax_arrays_are_never_written(device):
    rows, q = to_jax(np.zeros((1, 4, 576), BF16), device), to_jax(np.zeros((1, 4, 512), BF16), device)
    with pytest.raises(TypeError, match="rows: expected a mutable array, got a JAX array"):
        PagedCache.from_rows(rows)
    cache = Place(device).cache(1, rope_dim=0)
    with pytest.raises(TypeError, match="out: expected a writable array"):
        decode(q, None, cache, [[0]], [1], scale=1, out=q)
    with pytest.raises(TypeError, match="q_latent: expected a concrete JAX array"):
        sys.modules["jax"].jit(lambda q: decode(q, None, cache, [[0]], [1], scale=1))(q)


@both_sides
def test_a_cache_and_its_views_keep_their_memory(device):
    latent = PagedCache.from_rows(Place(device).put(np.ones((64, 64, 576), BF16))).latent
    gc.collect()
    others = [Place(device).put(np.zeros((64, 64, 576), BF16)) for _ in range(3)]
    assert_close(latent[::8], 1)
    assert not any(get(each).any() for each in others)


def test_data_on_two_devices(gpu):
    on_host, on_gpu = np.zeros((1, 1, 512), BF16), cupy.zeros((1, 1, 512), BF16)
    for q, cache, lengths, message in [
        (on_host, gpu.cache(1, rope_dim=0), [1], "cache: expected data on cpu, where q_latent is, got data on cuda:0"),
        (on_gpu, Place("cpu").cache(1, rope_dim=0), [1], "cache: expected data on cuda:0, where q_latent is"),
        (on_host, Place("cpu").cache(1, rope_dim=0), gpu.put([1]), "seq_lens: expected data on cpu"),
    ]:
        with pytest.raises(ValueError, match=message):
            decode(q, None, cache, [[0]], lengths, scale=1)


def test_unsupported_arrays_are_refused():
    torch, cache = pytest.importorskip("torch"), Place("cpu").cache(1, rope_dim=0)
    freed = torch.zeros(2, 512)[1:]  # which, like a DTensor, has its offset for an address
    freed.untyped_storage().resize_(0)
    for rows, message in [
        (torch.zeros(1, 512, device="meta"), "latent: expected a CPU or CUDA tensor"),
        (torch.zeros(1, 512).to_sparse(), "latent: expected a strided tensor"),
        (torch.zeros(1, 512, dtype=torch.float8_e5m2), "latent: .*got torch.float8_e5m2"),
        (Unknown(torch.zeros(1, 512, dtype=torch.complex64)), "latent: expected an array of"),
        (freed, "latent: expected a tensor with memory of its own"),
        (torch.zeros(1, 512, dtype=torch.complex64).conj().imag, "latent: .*got a negated view"),
        (Unknown(torch.zeros(1, 512, requires_grad=True)), "latent: expected an array that DLPack can share"),
        (np.zeros((1, 512), ">f4"), "latent: .*got >f4"),
    ]:
        with pytest.raises(TypeError, match=message):
            cache.write(rows, None, [0])


@both_sides
@pytest.mark.parametrize("library", CONVERT)
def test_a_setting_without_axes(monkeypatch, library, device):
    monkeypatch.setattr(options, "debug", True)  # which fetches it from a device
    temperature = CONVERT[library](np.float32([0.5]), device)
    temperature = type(temperature)(temperature.inner[0]) if isinstance(temperature, Unknown) else temperature[0]
    assert_close(softmax(Place(device).put(np.log([[1, 3]]), "f"), temperature), [[0.1, 0.9]], 1e-6)


def test_no_other_library_is_imported():
    program = "import sys, cupymla; assert not {'torch', 'jax', 'transformers', 'scipy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
