import tracemalloc

import numpy as np
import pytest

from cupymla import PagedCache, prefill
from cupymla.cuda import prefill as cuda_prefill
from cupymla.reference import prefill as reference_prefill
from cupymla.runtime.toolkit import cupy
from cupymla.specs import chunks
from tests.support import BF16, FLOATS, FORMATS, TOLERANCE, Batch, assert_close, attend_heads, get, rms, rounding_to

FORMS = ["expanded", "absorbed"]


class Turn:
    """New tokens on cached ones, on poisoned pages, with the expanded formula in float64."""

    def __init__(self, place, rng, cached, new, heads=2, dtype="bfloat16", widths=(128, 128), padding=0, **settings):
        self.batch = batch = Batch(place, rng, np.add(cached, new), new, 1, dtype, **settings)
        self.place, self.dtype, self.nope = place, dtype, widths[0]
        latent, width = batch.latent_dim, widths[0] + batch.cache.rope_dim
        self.scale = 2 / np.sqrt(width)
        self.q = rng.standard_normal((sum(new) + padding, heads, width), "f").astype(dtype)
        shapes = (heads, widths[0], latent), (heads, latent, widths[1])
        self.weights = [(rng.standard_normal(shape, "f") / np.sqrt(latent)).astype(dtype) for shape in shapes]
        self.want, self.want_lse = self.expected(lambda x: x)
        self.plain_error = rms(self.expected(rounding_to(dtype))[0] - self.want)

    def expected(self, rounded):
        parts, (w_uk, w_uv) = [], (each.astype("d") for each in self.weights)
        for q, rows in zip(
            np.split(self.q, self.batch.totals[1:]), [*self.batch.rows, self.batch.rows[0][:0]], strict=True
        ):
            latent, rope = self.batch.halves(rounded(rows.astype("d")))
            k, v = (rounded((latent @ each).swapaxes(0, 1)) for each in (w_uk.swapaxes(1, 2), w_uv))
            k = np.concatenate([k, rope[:, None].repeat(len(w_uk), 1)], 2)
            parts.append(attend_heads(q, k, v, self.scale, True, rounded))
        return [np.concatenate(each) for each in zip(*parts, strict=True)]

    def arguments(self):
        batch, put = self.batch, self.place.put
        q, (w_uk, w_uv) = put(self.q), map(put, self.weights)
        data = dict(q_nope=q[..., : self.nope], q_rope=q[..., self.nope :], w_uk=w_uk, w_uv=w_uv, cache=batch.cache)
        return dict(
            data, block_table=put(batch.table), seq_lens=batch.lengths, cu_q_lens=batch.totals, scale=self.scale
        )

    def assert_right(self, result):
        out, lse = result
        assert (out.shape, out.dtype, lse.dtype) == (self.want.shape, self.q.dtype, np.float32)
        assert_close(out, self.want, TOLERANCE[self.dtype])
        assert_close(lse, self.want_lse, TOLERANCE[self.dtype])
        if self.dtype != "float32":
            assert rms(get(out).astype("d") - self.want) <= 2 * self.plain_error

    def check(self, **changes):
        result = prefill(**{**self.arguments(), **changes})
        self.assert_right(result)
        return get(result[0]).astype("d")


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_chunked_equals_unchunked(place, rng, dtype, fp8):
    """With nothing cached, nothing new and neither. A budget of 1 is 261 rounds, and must round no worse."""
    settings = {"format": "fp8", "scale": 0.5} if fp8 else {}
    turn = Turn(place, rng, [130, 0, 50, 0, 1, 130], [9, 70, 0, 0, 1, 140], dtype=dtype, padding=2, **settings)
    whole = turn.check(budget=10**6, form="expanded")
    for budget in (1, 7, 130, 260, 261, 262):
        out = turn.check(budget=budget, form="expanded")
        assert_close(out, whole, TOLERANCE[dtype])
        assert dtype == "float32" or rms(out - turn.want) <= 1.2 * rms(whole - turn.want)


@pytest.mark.parametrize("form", [*FORMS, None])
@pytest.mark.parametrize("dtype", FLOATS)
def test_sixteen_random_sequences(place, rng, dtype, form):
    cached, new = rng.integers(0, 300, 16) * (np.arange(16) % 5 > 0), rng.integers(0, 40, 16) * (np.arange(16) % 7 > 0)
    Turn(place, rng, cached, new, heads=16, dtype=dtype, page_size=16).check(budget=256, form=form)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("format", FORMATS)
def test_every_format(place, rng, format, form):
    Turn(place, rng, [200, 3], [5, 66], format=format, scale=0.3).check(budget=100, form=form)


@pytest.mark.parametrize(
    ("latent_dim", "rope_dim", "widths"),
    [
        (512, 64, (192, 256)),
        (256, 32, (64, 64)),
        (256, 64, (64, 128)),
        (512, 0, (128, 128)),
        (40, 112, (144, 144)),
        (48, 16, (80, 16)),
    ],
    ids=str,
)
def test_geometries(place, rng, latent_dim, rope_dim, widths):
    turn = Turn(place, rng, [200, 3], [300, 1], 3, widths=widths, latent_dim=latent_dim, rope_dim=rope_dim)
    for form in ("expanded", None):
        turn.check(budget=128, form=form)


def test_each_sequence_takes_its_cheaper_form(place, rng, monkeypatch):
    turn, seen, runs = Turn(place, rng, [900, 0, 0, 800, 700], [1, 0, 600, 2, 1], padding=1), [], chunks.runs

    def without_fixed_costs(cached, new, geometry, budget, rates, form):
        seen.extend(runs(cached, new, geometry, budget, rates._replace(round_us=0, workers=1), form))
        return seen

    monkeypatch.setattr(chunks, "runs", without_fixed_costs)
    turn.check(budget=500)
    assert [(run.absorbed, run.tokens) for run in seen] == [
        (True, slice(0, 1)),
        (False, slice(1, 601)),
        (True, slice(601, 604)),
    ]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shift", [0, 1])
def test_strided_arrays_and_device_lengths(place, rng, form, shift):
    turn = Turn(place, rng, [200, 3], [5, 66], heads=3)
    kv_b_proj = place.put(np.concatenate([turn.weights[0], turn.weights[1].swapaxes(1, 2)], 1))
    weights = {"w_uk": kv_b_proj[:, :128], "w_uv": kv_b_proj[:, 128:].swapaxes(1, 2)}
    if shift:
        weights = {"w_uk": place.put(turn.weights[0].T).T, "w_uv": place.put(turn.weights[1][::-1])[::-1]}
    whole = place.put(np.full((71, 3, 136), 7, BF16))
    lengths = {"seq_lens": place.put(turn.batch.lengths), "cu_q_lens": place.put(turn.batch.totals, np.int16)}
    q_nope = place.put(turn.q[..., :128].swapaxes(0, 1)).swapaxes(0, 1)
    out = whole[..., shift : shift + 128]
    turn.check(**weights, **lengths, q_nope=q_nope, block_table=turn.batch.table, out=out, budget=64, form=form)
    assert_close(out, turn.want, TOLERANCE["bfloat16"])
    assert_close(whole[..., shift + 128 :], 7)


@pytest.mark.parametrize("form", FORMS)
def test_the_caches_scale_reaches_both_forms(place, form):
    cache, rows = place.cache(1, format="fp8", scale=0.5), place.put(np.full((3, 576), 2, BF16))
    cache.write(rows[:, :512], rows[:, 512:], range(3))
    q, w_uk, w_uv = (
        place.put(np.full(shape, value, BF16))
        for shape, value in (((1, 16, 128), 0), ((16, 128, 512), 0), ((16, 512, 128), 1 / 512))
    )
    out, lse = prefill(q, q[..., :64], w_uk, w_uv, cache, [[0]], [3], [0, 1], scale=1, budget=1, form=form)
    assert_close(out, 2)
    assert_close(lse, np.log(3), 1e-6)


def test_nothing_new(place, rng):
    for padding in (0, 2):
        Turn(place, rng, [5, 0], [0, 0], padding=padding).check()


@pytest.mark.parametrize("form", FORMS)
def test_with_host_lengths_it_can_be_captured_so_it_never_waits(gpu, rng, form):
    turn = Turn(gpu, rng, [300, 3], [5, 66])
    arguments, on_device = turn.arguments(), gpu.put(turn.batch.lengths)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(ValueError, match="seq_lens: expected values on the host while a graph is captured"):
            prefill(**{**arguments, "seq_lens": on_device})
        result = prefill(**arguments, budget=128, form=form)
        graph = stream.end_capture()
        for _ in range(2):
            graph.launch()
        stream.synchronize()
    turn.assert_right(result)


def peak_bytes(place, cached, new, heads, **keywords):
    """Of one call, its results included. Every page of the sequence is the same one."""
    shapes = (new, heads, 192), (heads, 128, 512), (heads, 512, 128), (1, 64, 576)
    q, w_uk, w_uv, rows = (place.put(np.zeros(shape, BF16)) for shape in shapes)
    table = place.put(np.zeros((1, 2200), np.int32))
    arguments = q[..., :128], q[..., 128:], w_uk, w_uv, PagedCache.from_rows(rows), table, [cached + new], [0, new]
    if place.on_gpu:
        prefill(*arguments, scale=1, **keywords)  # so that both measures find the thread's workspace there
        pool = cupy.cuda.MemoryPool()
        with cupy.cuda.using_allocator(pool.malloc):
            _, lse = prefill(*arguments, scale=1, **keywords)
        used = pool.total_bytes()
    else:
        tracemalloc.start()
        _, lse = prefill(*arguments, scale=1, **keywords)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert_close(lse[-1], np.log(cached + new), 1e-4)
    return used


@pytest.mark.parametrize("form", FORMS)
def test_working_memory_follows_the_budget_not_the_cache(place, form):
    short, long = (peak_bytes(place, cached, 64, 2, budget=4096, form=form) for cached in (13000, 131072))
    assert long <= 1.1 * short


def test_the_default_budget_stays_under_2_gb(gpu):
    assert peak_bytes(gpu, 40000, 4096, 128) < 2e9


def test_bad_input_is_named_before_anything_is_written(place, rng, monkeypatch):
    turn = Turn(place, rng, [70, 3], [2, 2])
    good = turn.arguments()
    for module in (cuda_prefill, reference_prefill):
        monkeypatch.setattr(module, "prefill", None)
    for changes, error, message in [
        ({"cu_q_lens": [0, 3, 2]}, ValueError, "cu_q_lens: .*never fall"),
        ({"cu_q_lens": [1, 2, 4]}, ValueError, "cu_q_lens: .*start at 0"),
        ({"cu_q_lens": [0, 2, 5]}, ValueError, "cu_q_lens: .*at most 4, got 5"),
        ({"budget": 0}, ValueError, "budget: expected at least 1, got 0"),
        ({"block_table": good["block_table"][:, :1]}, ValueError, "seq_lens: .*0 to 64 .*block_table.*got 72"),
        ({"block_table": [[0, 99], [0, 0]]}, ValueError, "block_table: .*got 99"),
        ({"seq_lens": [72, 1]}, ValueError, "seq_lens: expected at least the 2 new tokens at index 1, got 1"),
        ({"w_uk": good["w_uv"]}, ValueError, r"w_uk: expected shape \(2, 128, 512\)"),
        ({"w_uv": place.put(turn.weights[1], "f")}, TypeError, "w_uv: expected bfloat16, got float32"),
        ({"q_rope": good["q_nope"]}, ValueError, "q_rope: expected shape"),
        ({"form": "fast"}, ValueError, "form: .*got 'fast'"),
        *[({"w_uv": good["w_uv"][..., :24]}, ValueError, "w_uv: .*multiple of 16")] * place.on_gpu,
    ]:
        with pytest.raises(error, match=message):
            prefill(**{**good, **changes})
