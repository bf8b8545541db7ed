"""`flash_mla_with_kvcache` and `flash_mla_sparse_fwd` against the plain formula."""

import gc
import re
import weakref
from unittest import mock

import numpy as np
import pytest

from cupymla.runtime import ExecContext
from tests.flash_mla.cases import Dense, Prefill, Sparse, padded
from tests.support import Place, assert_close

torch = pytest.importorskip("torch")
from cupymla import flash_mla  # noqa: E402

CPU = Place("cpu")


def call(case, **changes):
    if isinstance(case, Prefill):
        return flash_mla.flash_mla_sparse_fwd(**case.arguments | changes)
    meta, splits = flash_mla.get_mla_metadata()
    arguments = {"tile_scheduler_metadata": meta, "num_splits": splits, **case.arguments, **changes}
    return flash_mla.flash_mla_with_kvcache(**arguments)


def check(case, **changes):
    """The kernels may round scaled rows to the queries' dtype."""
    case.assert_right(call(case, **changes), 5e-2 if case.arguments.get("is_fp8_kvcache") else 2e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"causal": False, "tokens": 3, "dtype": "float16"},
        {"tokens": 1, "heads": 128},
        {"heads": 6, "kv_heads": 3},
        {"heads": 2, "kv_heads": 2, "tokens": 4},
        {"widths": (512, 512), "page_size": 16},
        {"widths": (288, 256), "page_size": 5, "dtype": "float32"},
        {"format": "fp8"},
        {"format": "fp8", "widths": (512, 512)},
    ],
    ids=str,
)
def test_dense(place, rng, settings):
    check(Dense(place, rng, [700, 0, 1, 64, 65], **settings))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"width": 512},
        {"width": 512, "heads": 64, "tokens": 3, "with_lens": False},
        {"caches": [(3, 64, 300)], "with_sinks": False, "with_lens": False, "heads": 128, "tokens": 1},
        {"format": "bfloat16"},
        {"format": "float16", "dtype": "float16", "kv_heads": 2, "width": 512},
    ],
    ids=str,
)
def test_sparse(place, rng, settings):
    check(Sparse(place, rng, **settings))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"width": 512, "heads": 64, "with_lens": False},
        {"heads": 128, "with_sinks": False, "scale": -0.03},
        {"kv_heads": 3, "dtype": "float16"},
        {"tokens": 2, "keys": 3000, "k": 2048},
    ],
    ids=str,
)
def test_sparse_prefill(place, rng, settings):
    check(Prefill(place, rng, **settings))


def dense(place, rng, lengths=(130, 0, 64), **settings):
    return Dense(place, rng, list(lengths), columns=4, **settings)


def grouped(place, rng, **settings):
    return dense(place, rng, kv_heads=2, **settings)


def sparse_v4(place, rng):
    return Sparse(place, rng, width=512)


each_kind = pytest.mark.parametrize("make", [dense, grouped, Sparse, sparse_v4, Prefill])


def tensors(case):
    return {name: each for name, each in case.arguments.items() if isinstance(each, torch.Tensor)}


@each_kind
def test_any_strides(place, rng, make):
    case = make(place, rng)
    check(case, **{name: padded(each) for name, each in tensors(case).items() if each.itemsize > 1})
    check(case, q=case.arguments["q"].transpose(0, -1).contiguous().transpose(0, -1))


@each_kind
def test_no_queries(place, rng, make):
    case = make(place, rng)
    of_queries = [name for name in tensors(case) if name not in ("k_cache", "extra_k_cache", "kv", "attn_sink")]
    case.want = [each[:0] for each in case.want]
    check(case, **{name: case.arguments[name][:0] for name in of_queries})


def test_caches_without_rows(place, rng):
    for case in (dense(place, rng, [0, 0]), Sparse(place, rng), sparse_v4(place, rng), Prefill(place, rng)):
        empty = {name: each[:0] for name, each in tensors(case).items() if name in ("k_cache", "extra_k_cache", "kv")}
        out, *_, lse = call(case, **empty)
        assert_close(out, 0)
        assert_close(lse, np.inf)


def test_the_scale_and_what_sparse_attention_does_not_read(place, rng):
    case = dense(place, rng)
    check(case, q=case.arguments["q"] * 2, softmax_scale=case.scale / 2)
    case = Sparse(place, rng)
    check(
        case,
        block_table=torch.empty(0),
        cache_seqlens=torch.empty(0),
        k_cache=case.arguments["k_cache"].view(torch.int8),
    )


def test_one_metadata_serves_any_call(rng):
    meta, splits = flash_mla.flash_mla_interface.get_mla_metadata(torch.ones(3), 128, 1, is_fp8_kvcache=True)
    assert isinstance(meta, flash_mla.FlashMLASchedMeta) and splits is None
    for case in (dense(CPU, rng), dense(CPU, rng, [5]), Sparse(CPU, rng)):
        check(case, tile_scheduler_metadata=meta)


@each_kind
def test_calls_keep_no_memory_alive(place, rng, make):
    case = make(place, rng)
    watched = [weakref.ref(each) for each in (*tensors(case).values(), *call(case))]
    del case
    gc.collect()
    assert [each() for each in watched] == [None] * len(watched)


@each_kind
def test_a_repeated_call_on_other_caches_is_replayed_without_torchs_kernels(gpu, rng, make):
    from torch.utils._python_dispatch import TorchDispatchMode

    class OnlyViewsAndAllocations(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            assert operator.is_view or "empty" in operator.__name__
            return operator(*arguments, **keywords or {})

    cases = [make(gpu, rng) for _ in range(3)]
    with OnlyViewsAndAllocations():
        call(cases[0])
    for case in cases * 2:
        views = {name: each[:] for name, each in tensors(case).items()}
        if "attn_sink" in views:
            views["attn_sink"] = torch.nn.Parameter(views["attn_sink"])
        with mock.patch.object(ExecContext, "__init__", None):
            check(case, **views)


@each_kind
def test_a_graph_replays_on_other_values(gpu, rng, make):
    case, graph = make(gpu, rng), torch.cuda.CUDAGraph()
    case.arguments["q"] = padded(case.arguments["q"])
    call(case)
    with torch.cuda.graph(graph):
        results = call(case)
    for lengths in ([1, 200, 0], [256, 63, 129]):
        other = make(gpu, rng, lengths=lengths) if make in (dense, grouped) else make(gpu, rng)
        for name, each in tensors(case).items():
            each.view(torch.uint8).copy_(other.arguments[name].view(torch.uint8))
        graph.replay()
        other.assert_right(results, 5e-2)


@pytest.mark.parametrize("make", [dense, Sparse, Prefill])
def test_the_compiler_steps_around_a_call(place, rng, make):
    torch._dynamo.reset()
    case = make(place, rng)
    compiled = torch.compile(lambda q: [each * 1 for each in call(case, q=q / 2)], backend="eager")
    for _ in range(2):
        case.assert_right(compiled(case.arguments["q"] * 2), 5e-2)


def changed(name, change):
    return lambda given: {name: change(given[name])}


BAD = [
    (dense, {"tile_scheduler_metadata": None}, TypeError, "tile_scheduler_metadata: expected the FlashMLASchedMeta"),
    (dense, {"num_splits": torch.ones(4)}, TypeError, "num_splits: expected None"),
    (dense, {"q": np.zeros((3, 2, 6, 576))}, TypeError, "q: expected a torch tensor, got ndarray"),
    (dense, changed("q", lambda q: q[0]), ValueError, "q: expected shape (batch, tokens, heads, width)"),
    (dense, changed("q", torch.Tensor.double), TypeError, "q: expected float32, float16 or bfloat16"),
    (dense, changed("k_cache", torch.Tensor.half), TypeError, "k_cache: expected bfloat16, as in q"),
    (dense, changed("k_cache", lambda k: k[..., :512]), ValueError, "k_cache: expected shape"),
    (dense, changed("k_cache", lambda k: k.expand(-1, -1, 4, -1)), ValueError, "k_cache: expected a number of heads"),
    (grouped, changed("k_cache", lambda k: k.mT.contiguous().mT), ValueError, "k_cache: expected a contiguous last"),
    (dense, {"is_fp8_kvcache": True}, TypeError, "k_cache: expected float8_e4m3fn, uint8 or int8, since is_fp8_kv"),
    (dense, {"head_dim_v": 577}, ValueError, "head_dim_v: expected at most 576"),
    (dense, {"head_dim_v": 512.0}, TypeError, "head_dim_v: expected an integer"),
    (dense, {"softmax_scale": np.nan}, ValueError, "softmax_scale: expected a finite number"),
    (dense, {"block_table": None}, TypeError, "block_table: expected an array"),
    (dense, changed("block_table", lambda table: table[:2]), ValueError, "block_table: expected shape (3, pages)"),
    (dense, changed("block_table", lambda table: table + 12), ValueError, "block_table: expected pages from 0 to 11"),
    (dense, {"cache_seqlens": None}, TypeError, "cache_seqlens: expected an array"),
    (dense, {"cache_seqlens": torch.tensor([1, 257, 1])}, ValueError, "cache_seqlens: expected values from 0 to 256"),
    *[
        (dense, {name: torch.ones(6)}, ValueError, f"{name}: expected None, since indices is None")
        for name in ("attn_sink", "topk_length", *Sparse.NAMES[1])
    ],
    (Sparse, {"causal": True}, ValueError, "causal: expected False"),
    (Sparse, {"k_cache": None}, TypeError, "k_cache: expected a"),
    (Sparse, {"is_fp8_kvcache": False}, TypeError, "k_cache: expected bfloat16, as in q, since is_fp8_kvcache"),
    (Sparse, {"head_dim_v": 256}, ValueError, "q and head_dim_v: expected widths of 576 or 512"),
    (
        Sparse,
        changed("q", lambda q: q[..., :512]),
        ValueError,
        "k_cache: expected shape (pages, page_size, kv_heads, 584)",
    ),
    (sparse_v4, changed("k_cache", lambda k: k[:, ::2]), ValueError, "k_cache: expected contiguous pages"),
    (Sparse, changed("indices", lambda slots: slots[:, :1]), ValueError, "indices: expected shape (4, 2, topk)"),
    (Sparse, {"topk_length": torch.ones(8, dtype=torch.int32)}, ValueError, "topk_length: expected shape (4)"),
    (Sparse, {"extra_topk_length": torch.ones(4, 2)}, ValueError, "extra_topk_length: expected 1 axes"),
    (Sparse, changed("attn_sink", torch.Tensor.half), TypeError, "attn_sink: expected float32"),
    (Sparse, changed("attn_sink", lambda sinks: sinks[:1]), ValueError, "attn_sink: expected shape (6)"),
    (Sparse, {"extra_k_cache": None}, ValueError, "extra_k_cache: expected one"),
    (Sparse, {"extra_indices_in_kvcache": None}, ValueError, "extra_indices_in_kvcache: expected a tensor"),
    (Sparse, changed("extra_k_cache", lambda k: k.expand(-1, -1, 2, -1)), ValueError, "extra_k_cache: expected shape"),
    (Prefill, {"sm_scale": None}, TypeError, "sm_scale: expected a number"),
    (Prefill, {"d_v": 0}, ValueError, "d_v: expected at least 1"),
    (Prefill, changed("kv", torch.Tensor.half), TypeError, "kv: expected bfloat16"),
    (Prefill, changed("kv", lambda kv: kv[:, 0]), ValueError, "kv: expected shape (keys, kv_heads, 576)"),
    (Prefill, changed("indices", lambda slots: slots[:, 0]), ValueError, "indices: expected 3 axes"),
    (Prefill, changed("topk_length", lambda lens: lens[:1]), ValueError, "topk_length: expected shape (7)"),
]


@pytest.mark.parametrize(("make", "changes", "error", "message"), BAD, ids=[each[3] for each in BAD])
def test_bad_input(rng, make, changes, error, message):
    case = make(CPU, rng)
    with pytest.raises(error, match=f"^{re.escape(message)}"):
        call(case, **changes(case.arguments) if callable(changes) else changes)
