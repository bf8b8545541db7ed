"""The adapter's launches on the stand-in for the driver, where the arrays are CuPy's. No GPU is needed."""

import functools
import weakref

import numpy as np
import pytest

from cupymla.ops import flash_mla as ops
from cupymla.runtime import LaunchCache
from tests.cuda import test_replays
from tests.cuda.test_replays import assert_replays, launched

gpu = test_replays.gpu


@pytest.fixture(autouse=True)
def no_earlier_calls(monkeypatch):
    for name in ("_decodes", "_prefills"):
        monkeypatch.setattr(ops, name, LaunchCache())


def dense(gpu, kv_heads=1, gap=0):
    arrays = gpu.array("q", 3, 2 + gap, 6, 576)[:, :2], gpu.array("k_cache", 9, 64, kv_heads, 576)
    arrays += gpu.array("table", 3, 4, dtype="i"), gpu.array("lens", 3, dtype="i")
    return ops.dense_decode, ops.Options(512, None, True), *arrays


def sparse(gpu, width=576, row_bytes=656, gap=0):
    arrays = [gpu.array("q", 3, 2, 6, width), gpu.array("sinks", 6, dtype="f")]
    for pages, page_size, k in ((9, 64, 70), (20, 2, 30)):
        arrays.append(gpu.array("k_cache", pages, page_size, 1, row_bytes, dtype="B"))
        arrays += gpu.array("indices", 3, 2 + gap, k, dtype="i")[:, :2], gpu.array("lens", 3, dtype="i")
    return ops.sparse_decode, ops.Options(512, 0.1, fp8=True), *arrays


def prefill(gpu, kv_heads=1):
    arrays = (
        gpu.array("q", 5, 6, 576),
        gpu.array("kv", 90, kv_heads, 576),
        gpu.array("slots", 5, kv_heads, 70, dtype="i"),
    )
    return ops.sparse_prefill, ops.Options(512, 0.1), *arrays, gpu.array("sinks", 6, dtype="f"), None


def varlen(gpu, kv_heads=6):
    arrays = gpu.array("q", 5, 6, 192), gpu.array("k", 9, kv_heads, 192), gpu.array("v", 9, kv_heads, 128)
    return ops.varlen, tuple("qkvab"), None, True, True, *arrays, *[gpu.array("totals", 3, dtype="i")] * 2


CALLS = [
    (dense, {}, 0),
    (dense, {"kv_heads": 3, "gap": 1}, 3),
    (sparse, {}, 0),
    (sparse, {"width": 512, "row_bytes": 584, "gap": 1}, 2),
    (prefill, {}, 0),
    (prefill, {"kv_heads": 2}, 2),
    (varlen, {}, 0),
    (varlen, {"kv_heads": 2}, 1),
]


@pytest.mark.parametrize(("make", "settings", "copies"), CALLS)
def test_a_call_is_replayed_on_other_caches_and_keeps_none_alive(gpu, make, settings, copies):
    watched = []

    def new_call():
        function, *arguments = make(gpu, **settings)
        watched.extend(weakref.ref(each) for each in arguments if hasattr(each, "strides"))
        return lambda: function(*arguments)

    assert_replays(gpu, new_call)
    assert [each.kernel for each in launched(gpu, new_call())[1]].count("copy_strided") == copies
    assert all(each() is None for each in watched)


@pytest.mark.parametrize("make", [dense, sparse, prefill])
def test_calls_without_queries_or_without_rows(gpu, make):
    function, options, *arrays = make(gpu)
    tokens = len(arrays[0])
    for of_queries in (True, False):
        cut = [each is not None and each.dtype != "f" and (len(each) == tokens) == of_queries for each in arrays]
        given = [each[:0] if empty else each for each, empty in zip(arrays, cut, strict=True)]
        assert bool(launched(gpu, functools.partial(function, options, *given))[1]) != of_queries


def test_widths_that_no_kernel_takes(gpu):
    function, options, *arrays = dense(gpu)
    with pytest.raises(ValueError, match="q and head_dim_v: expected widths that are multiples of 16"):
        function(options._replace(value_dim=256), *arrays)
    function, *arguments, v, _, _ = varlen(gpu)
    with pytest.raises(ValueError, match="v: expected a width that is a multiple of 16"):
        function(*arguments, v[..., :40], np.array([0, 5]), np.array([0, 9]))
