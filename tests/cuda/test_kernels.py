"""Compiles every kernel for the oldest, the tuned and the newest architecture. No GPU is needed."""

import re

import pytest

from cupymla import PagedCache
from cupymla.cuda import (
    adjust_logits,
    attention,
    blocks,
    cache,
    decode,
    head_gemm,
    indexer,
    inputs,
    key_pools,
    linear_fp8,
    logprobs,
    merge,
    norm_rope,
    plans,
    prefix_groups,
    prolog,
    prolog_sm90,
    quantise,
    rings,
    rope,
    row_ops,
    sampling,
    sparse,
    sparse_decode,
    transfer,
    window,
)
from cupymla.cuda.decode_kernels import Kind
from cupymla.cuda.jit import compiler
from cupymla.cuda.jit.loader import Target
from cupymla.cuda.prolog_sm90 import Shape
from cupymla.cuda.row_type import RowType
from cupymla.kvcache.cache import pool_of
from tests.support import FLOATS, FORMATS

SHARED_LIMIT = {False: 99 * 1024, True: 227 * 1024}  # sm_86, sm_89 and sm_120; Hopper


def row_of(format, latent_dim=512, rope_dim=64):
    return RowType.of(pool_of(PagedCache(2, 8, latent_dim=latent_dim, rope_dim=rope_dim, format=format, device="cpu")))


def prolog_modules(target):
    yield from (rope.module(target), quantise.module(target), quantise.module(target, "float32", 100))
    int8 = {"dq": "int8", "dkv": "int8", "uq": "int8"}
    yield prolog.module(target, row_of("bfloat16"), Shape(), few_tokens=target.hopper)
    yield prolog.module(target, row_of("int8_grouped"), Shape(**int8))
    yield prolog.module(target, row_of("fp8_v4", 512, 0), Shape(rope=0))
    yield prolog.module(target, row_of("fp8", 37, 6), Shape("float32", 50, 0, 5, 6, 37, *["float32"] * 4, False))
    if target.hopper:
        for shape in (
            Shape(),
            Shape(**int8),
            Shape(nope=192, uq="int8"),
            Shape(nope=192, uq="int8", angles="float32"),
            Shape(nope=64, rope=32, interleaved=False),
            Shape(rope=0),
        ):
            yield from prolog_sm90.modules(target, shape)


def norm_rope_modules(target):
    weights = (
        head_gemm.Shape(),
        head_gemm.Shape(512, 128, True),
        head_gemm.Shape(512, 256),
        head_gemm.Shape(96, 48, True),
    )
    yield from (head_gemm.module(target, "bfloat16", each) for each in weights)
    usual, other = norm_rope.Rotation(), norm_rope.Rotation("float16", "float32", 32, False)
    yield from (norm_rope.module(target, row_of(each), usual, weights[0]) for each in ("bfloat16", "fp8_grouped"))
    yield norm_rope.module(target, row_of("fp8", 48, 32), other, weights[3])
    yield from (norm_rope.index_module(target, row_of("fp8_index", 128, 0), each) for each in (usual, other))


def optional_modules(target):
    yield from (window.module(target), row_ops.module(target), row_ops.module(target, "float32", 1))
    yield from (key_pools.module(target), key_pools.module(target, "float32"))
    yield from (
        indexer.module(target, row_of("bfloat16", 128, 0), **own) for own in ({"rope": 0}, {"first_rotated": 64})
    )
    yield from (prefix_groups.module(target), prefix_groups.module(target, "float32", 80, 0, 4))
    yield transfer.module(target)


def v4_modules(target):
    rows, keys = row_of("fp8_v4", 512, 0), row_of("fp8_index", 128, 0)
    yield from (rings.compress_module(target, row) for row in (rows, keys))
    yield rings.compress_module(target, rows, ratio=128, overlaps=False)
    yield from (rings.window_module(target, rows, rank=1536), rings.head_module(target))
    yield from (sparse.scores_module(target, keys, fp8_queries=each, tokens_per_key=4) for each in (False, True))
    yield sparse.scores_module(target, row_of("bfloat16", 128, 0), tokens_per_key=4)


def modules_for(target):
    yield from (*optional_modules(target), *v4_modules(target))
    yield from norm_rope_modules(target)
    yield from (*linear_fp8.modules(target), *linear_fp8.modules(target, "float16")[::4])
    yield from linear_fp8.modules(target, "float32")
    yield from prolog_modules(target)
    yield from (sparse.top_k_module(target), sparse.top_k_module(target, "bfloat16"))
    for format, dtype in (("bfloat16", "bfloat16"), ("fp8_grouped", "float16"), ("float32", "float32")):
        yield from (make(target, row_of(format, 128, 0), dtype) for make in (sparse.scores_module, indexer.module))
    index_keys = row_of("fp8_index", 128, 0)
    yield from (sparse.scores_module(target, index_keys, "float8_e4m3fn", heads) for heads in (32, 64, 128))
    yield from (sparse.scores_module(target, index_keys, "bfloat16", 32, rounds) for rounds in (False, True))
    yield sparse.scores_module(target, row_of("fp8_grouped", 128, 0), "bfloat16", 32)
    yield sparse_decode.lengths_module(target)
    yield from (sampling.module(target), sampling.module(target, "float16"), sampling.accept_module(target))
    yield from (sampling.accept_module(target, "bfloat16", "float32"), sampling.summaries_module(target, "bfloat16"))
    yield from (adjust_logits.module(target), adjust_logits.module(target, "bfloat16", "float16"))
    yield from (logprobs.module(target), logprobs.module(target, "bfloat16"))
    yield from (blocks.module(target), inputs.module(target), inputs.module(target, "short", "i64"))
    yield from (plans.module(target), merge.module(target), merge.module(target, 7, FLOATS, 2, pairs=True))
    for widths in (
        (192, 0, 128),
        (256, 0, 256),
        (128, 0, 128),
        (96, 0, 64),
        (128, 64, 128),
        (192, 64, 256),
        (64, 32, 64),
    ):
        yield attention.module(target, attention.Widths(*widths))
    for settings in (("float16", 16, False), ("float16", 2), ("float32",)):
        yield attention.module(target, attention.Widths(), *settings)
    yield from (cache.module(target, row_of(each), each if each in FLOATS else "bfloat16") for each in FORMATS)
    yield cache.module(target, row_of("int8_grouped", 261, 7), "float32", 4)
    v4 = row_of("fp8_v4", 512, 0)
    yield from (cache.module(target, v4), cache.module(target, v4._replace(alignment=1), "float32", 4))
    yield from (module for kind in decode_kinds(target) for variant in kind.variants() for module in variant)


def decode_kinds(target):
    yield Kind(decode.FLOAT32, target, row_of("bfloat16", 1024), sparse=True)
    yield Kind(decode.FLOAT32, target, row_of("fp8_grouped", 1024, 128), "float32")
    yield Kind(decode.PORTABLE, target, row_of("bfloat16", 80, 16)._replace(alignment=2), "bfloat16", 2)
    for format in FORMATS:
        dtype = format if format in FLOATS else "bfloat16"
        name = decode.FLOAT32 if dtype == "float32" else decode.PORTABLE
        yield Kind(name, target, row_of(format), dtype, sparse=format in ("float32", "fp8_grouped"))
        if target.hopper and dtype != "float32":
            yield from (
                Kind(decode.HOPPER, target, row_of(format), dtype, 16, sparse, True) for sparse in (False, True)
            )
    v4 = row_of("fp8_v4", 512, 0)
    yield from (Kind(decode.PORTABLE, target, v4, sparse=True), Kind(decode.FLOAT32, target, v4, "float32"))
    yield Kind(decode.PORTABLE, target, v4._replace(alignment=8), "float16")
    as_flash_mla = {"sparse": True, "float32_partials": True}
    yield Kind(decode.PORTABLE, target, row_of("fp8_v4", 512, 0), extra_cache=True, **as_flash_mla)
    yield Kind(decode.PORTABLE, target, RowType(512, 128))
    yield Kind(decode.FLOAT32, target, RowType(512, 128), "float32")
    if target.hopper:
        yield from (Kind(decode.HOPPER, target, row_of(format)) for format in ("fp8", "fp8_grouped", "int8_grouped"))
        sparse = Kind(decode.HOPPER, target, sparse=True, by_rows=True, gathers=True)
        for row in (RowType(), RowType(512, 0), RowType(256, 32), row_of("fp8_grouped"), row_of("fp8_v4", 512, 0)):
            yield from (sparse._replace(row=row), sparse._replace(row=row, extra_cache=True, **as_flash_mla))
        yield from (sparse._replace(row=row, **as_flash_mla) for row in (RowType(), row_of("fp8_grouped")))
        yield Kind(decode.HOPPER, target, row_of("fp8_v4", 512, 0), by_rows=True)
        yield Kind(decode.HOPPER, target, float32_partials=True)
        yield Kind(decode.HOPPER, target, row_of("float16"), "float16")
        yield Kind(decode.HOPPER, target, row_of("fp8"), fp8_queries=True)
        yield Kind(decode.HOPPER, target, row_of("fp8", 256, 32), "float16", by_rows=True, fp8_queries=True)
        yield Kind(decode.HOPPER, target, row_of("fp8_grouped", 256, 32)._replace(alignment=16), by_rows=True)
        yield Kind(decode.HOPPER, target, row_of("int8_grouped", 512, 0))
        yield Kind(decode.HOPPER, target, row_of("fp8", 256, 32), "float16", by_rows=True)
        yield Kind(decode.HOPPER, target, row_of("bfloat16", 256, 0), by_rows=True)
        yield from (Kind(decode.HOPPER, target, RowType(latent, rope)) for latent in (256, 512) for rope in (0, 32, 64))


MODULES = list(dict.fromkeys(module for capability in (80, 90, 120) for module in modules_for(Target(capability))))


def label(module):
    return "-".join([module.name, module.target.arch, *map(str, module.parameters.values())])


def test_every_source_is_covered():
    assert {module.name for module in MODULES} == {path.stem for path in compiler.SOURCES.glob("*/*.cu")}


def test_no_parameter_replaces_a_name_that_the_source_declares():
    """As a macro, T=bfloat16 would turn `template <class T>` into one whose every type seems to be bfloat16."""
    for module in MODULES:
        declared = re.findall(r"[<,] ?(?:class|int|bool) ([A-Z_]+)\b(?=[,>])", module.source)
        assert not {*declared} & {*module.parameters}, module.file


@pytest.mark.compiles
@pytest.mark.parametrize("module", MODULES, ids=label)
def test_compiles_within_its_budget(nvrtc, module):
    log, tuned = module.compile().log, module.file.endswith("_sm90.cu")
    assert "warning" not in log.lower() and "Performance Loss" not in log, log
    static = max(map(int, re.findall(r"(\d+) bytes smem", log)), default=0)
    assert static + module.parameters.get("SHARED_BYTES", 0) <= SHARED_LIMIT[module.target.hopper]
    local_bytes = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
    assert local_bytes, "ptxas gave no report"
    if tuned:
        assert set(local_bytes) == {"0"}, log
        if re.search(r"set_registers<\w", module.source) and module.parameters["THREADS"] > 256:
            each = module.parameters.get("REGISTERS", 65536 // module.parameters["THREADS"] // 8 * 8)
            assert f"Used {each} registers" in log, "setmaxnreg would wait for ever for registers that the block lacks"


@pytest.mark.parametrize(
    ("settings", "dtype", "target", "kernel"),
    [
        ({}, "bfloat16", Target(90), decode.HOPPER),
        (
            {"page_size": 8, "latent_dim": 256, "rope_dim": 32, "format": "float16"},
            "float16",
            Target(90),
            decode.HOPPER,
        ),
        ({"rope_dim": 0, "page_size": 128}, "bfloat16", Target(90), decode.HOPPER),
        ({}, "bfloat16", Target(90, portable=True), decode.PORTABLE),
        ({}, "bfloat16", Target(120), decode.PORTABLE),
        ({}, "float16", Target(90), decode.PORTABLE),
        ({"page_size": 1}, "bfloat16", Target(90), decode.HOPPER),
        ({"format": "fp8"}, "float16", Target(90), decode.HOPPER),
        ({"format": "int8_grouped"}, "bfloat16", Target(90), decode.HOPPER),
        ({"format": "fp8_grouped"}, "float16", Target(90), decode.PORTABLE),
        ({"format": "fp8_v4"}, "bfloat16", Target(90), decode.HOPPER),
        ({}, "float32", Target(90), decode.FLOAT32),
    ],
)
def test_choice_of_kernel(settings, dtype, target, kernel):
    made = PagedCache(**{"num_pages": 2, "page_size": 64, "device": "cpu", **settings})
    assert decode.choose(target, pool_of(made), dtype).name == kernel
