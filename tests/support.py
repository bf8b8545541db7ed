"""What the tests share: arrays on either side, random paged batches, and attention by the plain formula."""

import contextlib
import json
from unittest import mock

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

import cupymla
from cupymla.cuda.jit.kernel import Kernel
from cupymla.models.geometry import Geometry
from cupymla.runtime.toolkit import cupy

BF16, E4M3 = np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.float8_e4m3fn)
FLOATS = ("float32", "float16", "bfloat16")
FORMATS = (*FLOATS, "fp8", "int8_grouped", "fp8_grouped")
TOLERANCE = {"float32": 1e-3, "float16": 5e-3, "bfloat16": 5e-2}
FP8_SUMS = 2**-9
"""Hopper's tensor cores keep about 13 bits of each of a step's 128 products, relative to the largest."""


class Place:
    def __init__(self, device):
        self.device, self.on_gpu = device, device != "cpu"

    def put(self, array, dtype=None):
        array = np.array(array, dtype, order="C")
        if not self.on_gpu:
            return array
        return cupy.asarray(array.view(np.uint8) if array.dtype == E4M3 else array)

    def cache(self, num_pages, page_size=64, **settings):
        return cupymla.PagedCache(num_pages, page_size, device=self.device, **settings)


def get(array):
    """Any library's array in NumPy."""
    if hasattr(array, "detach"):
        array = array.detach().cpu()
        return array.float().numpy() if array.is_floating_point() else array.numpy()
    if cupy and isinstance(array, cupy.ndarray):
        return array.view(f"u{array.itemsize}").get().view(array.dtype)
    return np.asarray(array)


@contextlib.contextmanager
def launched_kernels():
    """Collects their names."""
    names, start = set(), Kernel.start

    def recording(kernel, *arguments):
        names.add(kernel.name)
        start(kernel, *arguments)

    with mock.patch.object(Kernel, "start", recording):
        yield names


def every_prefix_shared():
    """`decode` would take a small shared prefix the plain way, which is quicker."""
    return mock.patch("cupymla.cuda.decode.LEAST_SAVING", 1)


def assert_close(got, want, atol=0.0, rtol=0.0):
    """Fails on NaN, and on an infinity that is not matched."""
    got = get(got).astype(np.float64)
    want = np.broadcast_to(get(want).astype(np.float64), got.shape)
    np.testing.assert_allclose(got, want, atol=atol, rtol=rtol, equal_nan=False)


def rms(values):
    return float(np.sqrt(np.mean(np.square(values)))) if values.size else 0.0


def attend(q, rows, latent_dim, scale, visible, rounded=lambda x: x):
    """q [n, H, D] on rows [L, D] in float64. `rounded` is applied where a plain implementation would round."""
    q, rows = q.astype(np.float64), rows.astype(np.float64)
    products = (q.reshape(-1, q.shape[2]) @ rows.T).reshape(*q.shape[:2], len(rows))
    scores = np.where(visible[:, None], rounded(products) * scale, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1, initial=-np.inf)
    weights = rounded(np.exp(scores - np.where(np.isinf(lse), 0, lse)[..., None]))
    out = weights.reshape(lse.size, len(rows)) @ rows[:, :latent_dim]
    return rounded(out.reshape(*lse.shape, latent_dim)), lse


def visibility(queries, length, causal=True, masks=None):
    visible, first = np.ones((queries, length), bool), max(queries - length, 0)
    for query in range(queries):
        for token in range(first, queries) if masks is not None else ():
            visible[query, length - queries + token] = int(masks[query]) >> token & 1
        if causal and masks is None:
            visible[query, max(length - queries + query + 1, 0) :] = False
    return visible


class Batch:
    """Random sequences on shuffled pages. All memory that they do not use, the table's too, is poison."""

    def __init__(self, place, rng, lengths, queries=1, heads=16, dtype="bfloat16", page_size=64, padding=0, **settings):
        self.place, self.lengths, self.dtype = place, list(lengths), dtype
        self.queries = [queries] * len(lengths) if isinstance(queries, int) else list(queries)
        self.totals = np.cumsum([0, *self.queries])
        self.ragged = padding or not isinstance(queries, int)
        counts = [-(-length // page_size) for length in lengths]
        self.cache = cache = place.cache(sum(counts) + 2, page_size, **{"format": dtype, **settings})
        self.latent_dim, width = cache.latent_dim, cache.latent_dim + cache.rope_dim
        self.scale = 3 / np.sqrt(width)  # scores with a deviation of 3

        order = rng.permutation(cache.num_pages)
        self.table = rng.choice([-1, -(2**31), 2**31 - 1, cache.num_pages], (len(lengths), max(counts) + 1))
        slots = []
        for row, (length, end, count) in enumerate(zip(lengths, np.cumsum(counts), counts, strict=True)):
            self.table[row, :count] = order[end - count : end]
            slots.append((self.table[row, :count, None] * page_size + np.arange(page_size)).ravel()[:length])
        slots = np.concatenate(slots)
        pool = np.full((cache.num_pages * page_size, width), np.nan, np.float32)
        pool[slots] = rng.standard_normal((len(slots), width), np.float32)
        cache.write(*self.halves(place.put(pool)), np.arange(len(pool)))
        stored = np.hstack([get(part) for part in cache.read(slots, dtype="float32")])
        self.rows = np.split(stored, np.cumsum(lengths)[:-1])
        self.q = rng.standard_normal((self.totals[-1] + padding, heads, width), np.float32).astype(dtype)

    def halves(self, array):
        return array[..., : self.latent_dim], array[..., self.latent_dim :]

    def arguments(self):
        put = self.place.put
        return *self.halves(put(self.q)), self.cache, put(self.table, np.int32), put(self.lengths, np.int32)

    def decode(self, tree_mask=None, **keywords):
        put = self.place.put
        keywords = {"scale": self.scale, "cu_q_lens": put(self.totals, np.int32) if self.ragged else None, **keywords}
        return cupymla.decode(*self.arguments(), tree_mask=None if tree_mask is None else put(tree_mask), **keywords)

    def expected(self, causal=True, tree_mask=None, scale=None, rounded=lambda x: x):
        out, lse = np.zeros((*self.q.shape[:2], self.latent_dim)), np.full(self.q.shape[:2], -np.inf)
        scale = self.scale if scale is None else scale
        for rows, first, end in zip(self.rows, self.totals, self.totals[1:], strict=False):
            visible = visibility(end - first, len(rows), causal, None if tree_mask is None else tree_mask[first:end])
            out[first:end], lse[first:end] = attend(self.q[first:end], rows, self.latent_dim, scale, visible, rounded)
        return out, lse

    def assert_right(self, result, **keywords):
        """The documented accuracy: a bound on every element, and one on the root-mean-square error."""
        (out, lse), (want, want_lse) = result, self.expected(**keywords)
        assert lse.shape == want_lse.shape and out.shape == want.shape
        assert_close(out, want, TOLERANCE[self.dtype])
        # Tensor cores take rows in the queries' type; in other cases the scores are exact to float32.
        exact = self.dtype == "float32" or self.cache.format in (self.dtype, "fp8")
        assert_close(lse, want_lse, 2e-4 if exact else TOLERANCE[self.dtype], 1e-6)
        if self.dtype != "float32":
            plain, _ = self.expected(**keywords, rounded=rounding_to(self.dtype))
            assert rms(get(out).astype(np.float64) - want) <= 2 * rms(plain - want)

    def check(self, **keywords):
        result = self.decode(**keywords)
        assert result[0].dtype == self.q.dtype and result[1].dtype == np.float32
        self.assert_right(result, **keywords)


def attend_heads(q, k, v, scale, causal=True, rounded=lambda x: x):
    """One sequence's multi-head attention in float64: each head is `attend` on its own rows [v | k]."""
    visible, out, lse = visibility(len(q), len(k), causal), np.zeros((*q.shape[:2], v.shape[2])), np.zeros(q.shape[:2])
    q = np.concatenate([np.zeros_like(out), q.astype(np.float64)], 2)
    for head in range(q.shape[1] if len(q) else 0):
        rows = np.hstack([v[:, head], k[:, head]])
        out[:, [head]], lse[:, [head]] = attend(q[:, [head]], rows, v.shape[2], scale, visible, rounded)
    return out, lse


def rounding_to(dtype):
    return lambda values: values.astype(dtype).astype(np.float64)


def random_layer(
    folder, device, dtype="bfloat16", top_k=None, int8=None, weights=None, hidden=320, q_rank=208, **settings
):
    """Of DeepSeek-V3's widths, and with `top_k` of V3.2's. It needs no transformers."""
    rng = np.random.default_rng(0)
    shapes = Geometry(hidden, 5, q_rank, 512, 128, 64, 128).shapes(settings.get("attention_bias", False))
    config = {"model_type": "deepseek_v32" if top_k else "deepseek_v3", "num_attention_heads": 5, "index_topk": top_k}
    if top_k:
        own = {"wq_b.weight": (64 * 128, q_rank), "wk.weight": (128, hidden), "weights_proj.weight": (64, hidden)}
        own |= {"k_norm.weight": (128,), "k_norm.bias": (128,)}
        shapes |= {f"indexer.{name}": shape for name, shape in own.items()}
    tensors = {
        f"layers.0.self_attn.{name}": np.float32(
            rng.normal(0, 1.3 * shape[1] ** -0.5, shape) if shape[1:] else rng.uniform(0.5, 1.5, shape)
        )
        for name, shape in shapes.items()
    }
    save_file(tensors, f"{folder}/model.safetensors")
    with open(f"{folder}/config.json", "w", encoding="utf-8") as file:
        json.dump(config | settings, file)
    return cupymla.MLALayer.from_pretrained(folder, dtype=dtype, device=device, int8=int8, weights=weights)
