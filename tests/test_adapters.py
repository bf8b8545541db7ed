"""An adapter's function takes the arguments of cupymla's own, and hands every option on."""

import inspect
from unittest import mock

import numpy as np
import pytest

import cupymla
from cupymla.specs.options import AttentionOptions, DecodeOptions, PrefillOptions, SparseOptions

LEFT_OUT = {"torch_ops": set(), "jax_ops": {"out"}}
"""JAX's arrays cannot be written to."""


def parameters(function):
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", LEFT_OUT)
def test_the_signatures_are_the_same(name):
    adapter = pytest.importorskip(f"cupymla.{name}")
    functions = [each for each in adapter.__all__ if inspect.isfunction(getattr(adapter, each))]
    assert "decode" in functions
    for each in functions:
        wanted = [parameter for parameter in parameters(getattr(cupymla, each)) if parameter[0] not in LEFT_OUT[name]]
        assert parameters(getattr(adapter, each)) == wanted, each


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (cupymla.decode, DecodeOptions),
        (cupymla.sparse_decode, SparseOptions),
        (cupymla.attention, AttentionOptions),
        (cupymla.prefill, PrefillOptions),
    ],
)
def test_every_keyword_that_is_no_array_is_an_option(function, options):
    keywords = [name for name, kind, _ in parameters(function) if kind is inspect.Parameter.KEYWORD_ONLY]
    arrays = "cu_q_lens", "tree_mask", "out", "lens", "sinks", "extra_cache", "extra_slots", "extra_lens"
    arrays += ("prefix_groups",)
    assert tuple(name for name in keywords if name not in arrays) == options._fields


@pytest.mark.parametrize("name", LEFT_OUT)
@pytest.mark.parametrize(
    "option",
    [{"causal": False}, {"shared_prefix": 2}, {"batch_invariant": True}, {"fp8_queries": True}, {"window": 2}],
    ids=str,
)
def test_decodes_options_reach_the_launcher(name, option):
    adapter = pytest.importorskip(f"cupymla.{name}")
    convert = pytest.importorskip("torch").from_numpy if name == "torch_ops" else np.asarray
    with pytest.importorskip("jax").default_device("cpu") if name == "jax_ops" else np.errstate():
        cache = adapter.PagedCache.from_rows(convert(np.zeros((2, 2, 32), np.uint8)), latent_dim=16, format="fp8")
        q = convert(np.zeros((1, 1, 16), np.float32))
        with mock.patch("cupymla.ops.decode.run", wraps=cupymla.ops.decode.run) as run:
            np.asarray(adapter.decode(q, q, cache, [[0, 1]], [3], scale=0.5, **option)[0])
    assert run.call_args.args[-2] == DecodeOptions(0.5, **option)


def test_the_sparse_options_reach_the_launcher():
    adapter, torch = map(pytest.importorskip, ("cupymla.torch_ops", "torch"))
    cache, q = adapter.PagedCache(2, 2, latent_dim=16, rope_dim=0, format="fp8", device="cpu"), torch.zeros(1, 1, 16)
    with mock.patch("cupymla.ops.sparse.run_sparse_decode") as run:
        adapter.sparse_decode(q, None, cache, [[0]], scale=0.5, batch_invariant=True)
    assert run.call_args.args[-1] == SparseOptions(0.5, batch_invariant=True)
    with mock.patch("cupymla.ops.sparse.run_select_slots", wraps=cupymla.ops.sparse.run_select_slots) as run:
        adapter.select_slots(q, q[..., 0], cache, [[0, 1]], [3], 2, fp8_queries=True)
    assert run.call_args.args[-2] is True
