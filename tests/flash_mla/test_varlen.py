"""The three `flash_attn_varlen` functions against the plain formula, and the signatures of the whole adapter."""

import itertools
import re
from unittest import mock

import numpy as np
import pytest

from cupymla.runtime import ExecContext
from tests import interface
from tests.flash_mla.cases import Case, put
from tests.support import Place, attend_heads

torch = pytest.importorskip("torch")
from cupymla import flash_mla  # noqa: E402

CPU = Place("cpu")


class Varlen(Case):
    def __init__(self, place, rng, queries, keys, heads=4, kv_heads=4, widths=(192, 128), dtype="bfloat16", **keywords):
        super().__init__(place, rng, (sum(queries), heads, widths[0]), dtype)
        k, v = (rng.standard_normal((sum(keys), kv_heads, width)).astype(dtype) for width in widths)
        totals = [np.cumsum([0, *each], dtype=np.int32) for each in (queries, keys)]
        names = "k", "v", "cu_seqlens_qo", "cu_seqlens_kv"
        self.arguments |= {name: put(place, each) for name, each in zip(names, (k, v, *totals), strict=True)}
        self.arguments |= {"max_seqlen_qo": max(queries), "max_seqlen_kv": max(keys), **keywords}
        k, v = (each.repeat(heads // kv_heads, 1) for each in (k, v))
        settings = keywords.get("softmax_scale", self.scale), keywords.get("causal", False)
        spans = zip(*([slice(*pair) for pair in itertools.pairwise(each)] for each in totals), strict=True)
        results = [attend_heads(self.q[own], k[seen], v[seen], *settings) for own, seen in spans]
        self.want = [np.concatenate(each) for each in zip(*results, strict=True)]

    def call(self, **changes):
        return flash_mla.flash_attn_varlen_func(**self.arguments | changes)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"causal": True, "softmax_scale": 0.05, "deterministic": True},
        {"causal": True, "heads": 6, "kv_heads": 2},
        {"heads": 3, "kv_heads": 1, "widths": (128, 128), "dtype": "float16"},
    ],
    ids=str,
)
def test_results(place, rng, settings):
    case = Varlen(place, rng, [70, 0, 5, 3, 300], [200, 9, 2, 0, 300], **settings)
    case.assert_right(case.call())


def test_equal_lengths_are_not_read_from_the_totals(place, rng):
    case = Varlen(place, rng, [30] * 3, [50] * 3, kv_heads=2, causal=True, is_varlen=False)
    for _ in range(2):
        case.assert_right(case.call(cu_seqlens_kv=case.arguments["cu_seqlens_kv"] * 0))


def test_packed(place, rng):
    case = Varlen(place, rng, [70, 5], [70, 5], causal=True)
    q, k, v, totals, *_ = case.arguments.values()
    case.assert_right(flash_mla.flash_attn_varlen_qkvpacked_func(torch.cat([q, k, v], 2), totals, 70, 192, causal=True))
    case = Varlen(place, rng, [70, 5], [9, 80], kv_heads=2, softmax_scale=0.05)
    q, k, v, *others, scale = case.arguments.values()
    case.assert_right(flash_mla.flash_attn_varlen_kvpacked_func(q, torch.cat([k, v], 2), *others, 192, 0.0, scale))


@pytest.mark.parametrize("name", "qkv")
def test_a_backward_pass_raises(place, rng, name):
    case = Varlen(place, rng, [7], [9])
    case.arguments[name].requires_grad_()
    case.assert_right(results := case.call())
    for each in results:
        with pytest.raises(NotImplementedError, match="no backward pass"):
            each.sum().backward(retain_graph=True)
    with torch.no_grad():
        assert not case.call()[0].requires_grad


def test_the_compiler_steps_around_a_call(place, rng):
    torch._dynamo.reset()
    case = Varlen(place, rng, [7], [9])
    case.assert_right(torch.compile(lambda q: case.call(q=q / 2), backend="eager")(case.arguments["q"] * 2))


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_replays_and_graphs_at_other_lengths(gpu, rng, kv_heads):
    case, graph = Varlen(gpu, rng, [70, 30], [100, 200], kv_heads=kv_heads, causal=True), torch.cuda.CUDAGraph()
    other = Varlen(gpu, rng, [1, 99], [170, 130], kv_heads=kv_heads, causal=True)
    case.call()
    with mock.patch.object(ExecContext, "__init__", None):
        other.assert_right(other.call())
    with torch.cuda.graph(graph):
        results = case.call()
    for name in list(case.arguments)[:5]:
        case.arguments[name].copy_(other.arguments[name])
    graph.replay()
    other.assert_right(results)


def test_equal_lengths_can_be_captured(gpu, rng):
    case, graph = Varlen(gpu, rng, [30] * 3, [50] * 3, is_varlen=False), torch.cuda.CUDAGraph()
    case.call()
    with torch.cuda.graph(graph):
        results = case.call()
    graph.replay()
    case.assert_right(results)


def test_bad_input(rng):
    case = Varlen(CPU, rng, [3, 4], [5, 5])
    q, k, v, totals, *_ = case.arguments.values()
    for changes, error, message in [
        ({"dropout_p": 0.1}, ValueError, "dropout_p: expected 0"),
        ({"v": None}, TypeError, "v: expected a torch tensor"),
        ({"k": k.half()}, TypeError, "k: expected bfloat16"),
        ({"k": k[:, :3], "v": v[:, :3]}, ValueError, "k: expected a number of heads that divides the queries' 4"),
        ({"v": v[:, :2]}, ValueError, "v: expected shape (10, 4, width)"),
        ({"cu_seqlens_qo": totals + 1}, ValueError, "cu_seqlens_qo: expected totals that start at 0"),
        ({"cu_seqlens_kv": totals * 2}, ValueError, "cu_seqlens_kv: expected totals of at most 10"),
        ({"cu_seqlens_kv": totals[:2]}, ValueError, "cu_seqlens_kv: expected shape (3)"),
        ({"is_varlen": False}, ValueError, "is_varlen: expected True, since cu_seqlens_qo cuts 7 tokens into 2"),
    ]:
        with pytest.raises(error, match=f"^{re.escape(message)}"):
            case.call(**changes)
    with pytest.raises(ValueError, match=r"qkv: expected shape .*over 192.* since head_dim_qk is 96"):
        flash_mla.flash_attn_varlen_qkvpacked_func(q, totals, 4, 96)
    with pytest.raises(ValueError, match=r"kv's keys: expected shape \(keys, kv_heads, 192\)"):
        flash_mla.flash_attn_varlen_kvpacked_func(q, k, totals, totals, 4, 4, 128)


def test_the_signatures_are_those_of_flash_mla_at_9241ae3():
    last = "dropout_p=0.0, softmax_scale=None, causal=False, deterministic=False, is_varlen=True)"
    lengths = "cu_seqlens_qo, cu_seqlens_kv, max_seqlen_qo, max_seqlen_kv"
    assert {name: interface.signature(getattr(flash_mla, name)) for name in flash_mla.__all__} == {
        "FlashMLASchedMeta": "(have_initialized=False, config=None, tile_scheduler_metadata=None, num_splits=None)",
        "get_mla_metadata": "(*args, **kwargs)",
        "flash_mla_with_kvcache": "(q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, "
        "num_splits=None, softmax_scale=None, causal=False, is_fp8_kvcache=False, indices=None, attn_sink=None, "
        "extra_k_cache=None, extra_indices_in_kvcache=None, topk_length=None, extra_topk_length=None)",
        "flash_mla_sparse_fwd": "(q, kv, indices, sm_scale, d_v=512, attn_sink=None, topk_length=None)",
        "flash_attn_varlen_func": f"(q, k, v, {lengths}, {last}",
        "flash_attn_varlen_qkvpacked_func": f"(qkv, cu_seqlens, max_seqlen, head_dim_qk, {last}",
        "flash_attn_varlen_kvpacked_func": f"(q, kv, {lengths}, head_dim_qk, {last}",
    }
