"""Calls that reach every launcher, and what they launch as text. Sizes differ, so that no two can be swapped unseen.

After a change to a launcher or to a kernel's parameters, pass the GPU tests, rewrite the recordings with
`python -m tests.cuda.launches`, and read their diff.
"""

import itertools
import tempfile
import textwrap
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

import cupymla
from cupymla import runtime
from cupymla.cuda import linear_fp8
from cupymla.kvcache.cache import pool_of
from cupymla.ops import internal, norm_rope
from cupymla.ops.sparse import run_sparse_decode
from cupymla.specs.formats import E4M3
from cupymla.specs.metadata import DecodeArrays, Selection
from cupymla.specs.options import SparseOptions
from cupymla.specs.projections import Blocks, LowRank, Projection
from tests.cuda.recording_gpu import RecordingGpu
from tests.families import FAMILIES, HIDDEN, family_layer
from tests.support import every_prefix_shared, random_layer
from tests.v4 import v4_layer

FOLDER = Path(__file__).with_name("recorded")
CALLS = {}


def on(*capabilities):
    def register(function):
        CALLS.update({f"{function.__name__}_sm{each}": (function, each) for each in capabilities})
        return function

    return register


def new_cache(gpu, name="cache", pages=50, page_size=64, **settings):
    cache = cupymla.PagedCache(pages, page_size, device=gpu.device, **settings)
    gpu.name(cache.latent.data.ptr, name)
    return cache


def queries(gpu, tokens, heads, dtype="bfloat16"):
    return gpu.array("q_latent", tokens, heads, 512, dtype=dtype), gpu.array("q_rope", tokens, heads, 64, dtype=dtype)


def metadata(gpu, batch=3):
    return gpu.array("block_table", batch, 9, dtype="int32")[:, :7], gpu.array("seq_lens", batch, dtype="int64")


def ragged(gpu, tokens, batch=3):
    totals, masks = gpu.array("cu_q_lens", batch + 1, dtype="int32"), gpu.array("tree_mask", tokens, dtype="uint64")
    return {"cu_q_lens": totals, "tree_mask": masks}


@on(90, 80)
def decode(gpu):
    cache = new_cache(gpu)
    cupymla.decode(*queries(gpu, 6, 5), cache, *metadata(gpu), scale=0.25)
    out = gpu.array("out", 11, 128, 512)
    cupymla.decode(*queries(gpu, 11, 128), cache, *metadata(gpu), scale=0.5, out=out, **ragged(gpu, 11))


@on(90)
def decode_options(gpu):
    cache = new_cache(gpu, format="fp8", scale=0.125)
    table = gpu.array("block_table", 3, 40, dtype="int32")
    keywords = {"scale": 0.25, "batch_invariant": True, "fp8_queries": True, "causal": False}
    cupymla.decode(*queries(gpu, 6, 40), cache, table, gpu.array("seq_lens", 3, dtype="int16"), **keywords)
    with every_prefix_shared():
        for prefix in (130, 5):
            cupymla.decode(*queries(gpu, 6, 5), cache, [[4, 2, 1]] * 3, [140, 150, 160], scale=1, shared_prefix=prefix)


@on(90, 80)
def sparse_decode(gpu):
    cache = new_cache(gpu, format="fp8_grouped")
    cupymla.sparse_decode(*queries(gpu, 6, 5), cache, gpu.array("slots", 6, 200, dtype="int32"), scale=0.25)
    first, second = new_cache(gpu), new_cache(gpu, "extra_cache", 31, 3)
    more = {"lens": gpu.array("lens", 300, dtype="int32"), "sinks": gpu.array("sinks", 5, dtype="float32")}
    more |= {"extra_slots": gpu.array("extra_slots", 300, 90, dtype="int64"), "extra_cache": second}
    more |= {"extra_lens": gpu.array("extra_lens", 300, dtype="int64")}
    cupymla.sparse_decode(*queries(gpu, 300, 5), first, gpu.array("slots", 300, 70, dtype="int32"), scale=0.5, **more)


@on(90)
def as_flash_mla(gpu):
    results = gpu.array("out", 6, 40, 512), *(gpu.array(name, 6, 40, dtype="float32") for name in ("lse", "max_logits"))
    q, rope, out, lse, max_logits = (runtime.view(each, "") for each in (*queries(gpu, 6, 40), *results))
    slots, lens = runtime.view(gpu.array("slots", 6, 200, dtype="int32"), ""), np.array([7, 9])
    call, pool = DecodeArrays(q, rope, out, lse, None, max_logits, True), pool_of(new_cache(gpu))
    with runtime.ExecContext({"q": q}) as ctx:
        run_sparse_decode(ctx, call, [Selection(pool, slots, lens)], SparseOptions(0.25))


@on(80)
def float32(gpu):
    cupymla.decode(*queries(gpu, 6, 5, "float32"), new_cache(gpu, format="float32"), *metadata(gpu), scale=0.25)
    q, k, v = (gpu.array(name, count, 5, 32, dtype="float32") for name, count in zip("qkv", (7, 11, 11), strict=True))
    cupymla.attention(q, k, v, [0, 7], [0, 11], scale=0.5)


@on(90, 80)
def attention(gpu):
    q, k, v = gpu.array("q", 70, 5, 192), gpu.array("k", 300, 5, 192), gpu.array("v", 300, 5, 128)
    totals = gpu.array("cu_q_lens", 4, dtype="int32"), gpu.array("cu_kv_lens", 4, dtype="int64")
    cupymla.attention(q, k, v, *totals, scale=0.25, out=gpu.array("out", 70, 5, 136)[..., :128])


@on(90)
def prefill(gpu):
    q = gpu.array("q_nope", 14, 5, 128), gpu.array("q_rope", 14, 5, 64)
    weights = gpu.array("w_uk", 5, 128, 512), gpu.array("w_uv", 5, 128, 512).swapaxes(1, 2)
    arguments = *q, *weights, new_cache(gpu), metadata(gpu, 2)[0], [100, 30], [0, 9, 12]
    cupymla.prefill(*arguments, scale=0.25, budget=200, form="expanded")
    cupymla.prefill(*arguments, scale=0.25, form="absorbed", out=gpu.array("out", 14, 5, 129)[..., 1:])


@on(90)
def merge_and_plans(gpu):
    states = [gpu.array("out_a", 9, 5, 96, dtype="float32"), gpu.array("lse_a", 9, 5, 2, dtype="float32")]
    states += gpu.array("out_b", 9, 5, 96), gpu.array("lse_b", 5, 9, 2, dtype="float32").swapaxes(0, 1)
    totals, ops = gpu.array("cu_q_lens", 4, dtype="int32"), gpu.array("ops", 3, dtype="int64")
    cupymla.merge_states(*states, cu_q_lens=totals, ops=ops, out=gpu.array("out", 9, 5, 96, dtype="float16"))
    cupymla.plan_tiles(gpu.array("cached", 3, dtype="int32"), gpu.array("new", 3, dtype="int64"), 1000, 4)
    cupymla.quantise_channels(gpu.array("matrix", 320, 5))


@on(90)
def cache(gpu):
    cache = new_cache(gpu, page_size=16, format="int8_grouped")
    cache.write(gpu.array("latent", 21, 512), gpu.array("rope", 21, 64), gpu.array("slots", 21, dtype="int64"))
    cache.read(gpu.array("slots", 13, dtype="int32"), dtype="float32")
    places = metadata(gpu)[0], gpu.array("cu_lens", 4, dtype="int32"), gpu.array("offsets", 3, dtype="int64")
    cache.gather(*places, out=(gpu.array("latent", 30, 512), gpu.array("rope", 30, 64)))
    manager = cupymla.BlockManager(cache)
    manager.advance({"a": 20, "b": 3})
    manager.fork("a", "c")
    manager.advance({"b": 0, "c": 4}, parents=[[], [-1, 0, 0, 2]])
    manager.keep("c", [0, 2, 3])


@on(90)
def scales_apart(gpu):
    for format, width in (("fp8_v4", 512), ("fp8_index", 128)):
        cache = new_cache(gpu, format=format, latent_dim=width)
        cache.write(gpu.array("latent", 21, width), None, gpu.array("slots", 21, dtype="int64"))
        cupymla.decode(gpu.array("q_latent", 3, 5, width), None, cache, *metadata(gpu), scale=0.25)


def _prolog(gpu, tokens, int8):
    def matrix(name, inputs, outputs):
        return gpu.array(name, outputs, inputs, dtype="int8" if name in int8 else "bfloat16").T

    sizes = {"dq": (320, 208), "uq": (208, 5 * 192), "dkv": (320, 576)}
    given = {f"w_{name}": matrix(name, *size) for name, size in sizes.items()}
    given |= {f"{name}_scale": gpu.array(f"{name}_scale", sizes[name][1], dtype="float32") for name in int8}
    if int8:
        given |= {"smooth": gpu.array("smooth", 208, dtype="float32")}
        given |= {f"{name}_bias": gpu.array(f"{name}_bias", sizes[name][1], dtype="float16") for name in ("dq", "dkv")}
    gammas = {"gamma_q": gpu.array("gamma_q", 208), "gamma_kv": gpu.array("gamma_kv", 512, dtype="float32")}
    weights = cupymla.PrologWeights(w_uk=gpu.array("w_uk", 5, 128, 512), eps=(0.5, 0.25), **gammas, **given)
    angles = gpu.array("cos", tokens, 64), gpu.array("sin", tokens, 72)[:, :64]
    slots = gpu.array("slots", tokens, dtype="int64")
    cupymla.prolog(gpu.array("x", tokens, 320), weights, *angles, new_cache(gpu), slots)


@on(90, 80)
def prolog(gpu):
    _prolog(gpu, 3, ())
    _prolog(gpu, 300, ("uq", "dkv"))


@on(90)
def engine_prolog(gpu):
    rope, slots = (
        (gpu.array("rope_table", 99, 64), gpu.array("positions", 21, dtype="int64")),
        gpu.array("slots", 19, dtype="i"),
    )
    given = gpu.array("q", 21, 5, 192), gpu.array("kv", 21, 600)[:, 24:], gpu.array("gamma", 512), *rope, new_cache(gpu)
    w_uk, w_uv = (gpu.array(name, 5, 128, 512) for name in ("w_uk", "w_uv"))
    for weights in (None, w_uk):
        made = norm_rope.norm_rope(*given, slots, weights, eps=0.25, interleaved=True)
    norm_rope.head_gemm(made[0], w_uv.swapaxes(1, 2), gpu.array("out", 21, 5, 128))
    shapes = {"index_q": (21, 7, 128), "index_k": (21, 128), "weights": (21, 7), "gamma": (128,), "beta": (128,)}
    given = [gpu.array(name, *shape) for name, shape in shapes.items()]
    keys = new_cache(gpu, "keys", latent_dim=128, format="fp8_index")
    norm_rope.index_norm_rope(*given, *rope, keys, slots, eps=0.5, interleaved=False)


@on(90)
def sparse_layer(gpu):
    with tempfile.TemporaryDirectory() as folder:
        layer = random_layer(folder, gpu.device, top_k=24)
    cache = layer.new_cache(50)
    step = cupymla.BlockManager(cache).advance({0: 4, 1: 3})
    layer(gpu.array("x", 7, 320), cache, step, return_selection=True)


@on(90, 80)
def layer(gpu):
    """With LongRoPE, queries that grow with their position, and biases."""
    rope = {"rope_type": "longrope", "factor": 4, "short_factor": [1] * 32, "long_factor": [2] * 32}
    rope |= {"original_max_position_embeddings": 100, "llama_4_scaling_beta": 0.125}
    with tempfile.TemporaryDirectory() as folder:
        layer = random_layer(folder, gpu.device, rope_parameters=rope, attention_bias=True)
    cache = layer.new_cache(50)
    layer(gpu.array("x", 7, 320), cache, cupymla.BlockManager(cache).advance({0: 4, 1: 3}))


@on(90, 80)
def fp8_layer(gpu):
    """Few tokens, then many."""
    with tempfile.TemporaryDirectory() as folder:
        layer = random_layer(folder, gpu.device, weights="fp8", hidden=384, q_rank=256, attention_bias=True)
    manager = cupymla.BlockManager(cache := layer.new_cache(50))
    for counts in ({0: 4, 1: 3}, {0: 60, 1: 50, 2: 41}):
        layer(gpu.array("x", sum(counts.values()), 384), cache, manager.advance(counts))


@on(90)
def widened_weights_and_lora(gpu):
    def array(name, *shape, dtype="bfloat16"):
        return runtime.view(gpu.array(name, *shape, dtype=dtype), name)

    pair = LowRank(array("down", 8, 50), array("up", 300, 8))
    blocks = Blocks(array("scales", 7, 3, dtype="float32"), 48, 24)
    projection = Projection(replace(array("weights", 300, 50, dtype="uint8"), dtype=E4M3), None, None, blocks, pair)
    with runtime.ExecContext({"x": (x := array("x", 5, 50))}) as ctx, mock.patch.object(linear_fp8, "WIDENED_BYTES", 1):
        internal.linear(ctx, x, projection, array("out", 5, 300))


@on(90, 80)
def selection(gpu):
    cupymla.select_top_k(gpu.array("scores", 3, 9001, dtype="float32"), 40, lens=gpu.array("lens", 3, dtype="int32"))
    keys = new_cache(gpu, "keys", page_size=15, latent_dim=128, rope_dim=0)
    q, weights = gpu.array("q", 11, 32, 128), gpu.array("weights", 11, 32, dtype="float32")
    cupymla.select_slots(q, weights, keys, *metadata(gpu), 24, **ragged(gpu, 11))
    keys = new_cache(gpu, "keys", latent_dim=128, format="fp8_index")
    table, lens = gpu.array("block_table", 11, 700, dtype="int32"), gpu.array("seq_lens", 11, dtype="int32")
    cupymla.select_slots(q, weights, keys, table, lens, 24, fp8_queries=True)


@on(90, 80)
def sampling(gpu):
    logits = gpu.array("logits", 3, 2, 33001, dtype="float32")
    cupymla.softmax(logits, 0.5, top_k=40, top_p=0.75, min_p=0.125)
    dtypes = {"temperature": "float16", "top_k": "int32", "top_p": "float64", "min_p": "int8", "seeds": "uint64"}
    settings = {name: gpu.array(name, 3, dtype=dtype) for name, dtype in dtypes.items()}
    cupymla.sample(logits, offsets=np.arange(3), return_logprobs=True, **settings)
    cupymla.sample(logits, seeds=settings["seeds"], seeded=gpu.array("seeded", 3, dtype="int32"))
    cupymla.softmax(gpu.array("short rows", 2, 9001, dtype="float32"))


@on(90, 80)
def adjust_logits(gpu):
    logits, bitmask = gpu.array("logits", 6, 9001), gpu.array("bitmask", 6, 290, dtype="int32")[:, :282]
    given = {"prompt_tokens": gpu.array("prompt_tokens", 3, 70, dtype="int32"), "bitmask": bitmask}
    given |= {"output_tokens": gpu.array("output_tokens", 3, 11, dtype="int64"), "presence_penalty": 0.5}
    given |= {"bias": (gpu.array("bias_tokens", 3, 5, dtype="int32"), gpu.array("bias_values", 3, 5, dtype="float16"))}
    given |= {"repetition_penalty": gpu.array("repetition_penalty", 3, dtype="float32"), "frequency_penalty": [1, 2, 3]}
    cupymla.adjust_logits(logits, **given)
    cupymla.adjust_logits(logits, bitmask=np.zeros((6, 282), np.int32), out=logits)


@on(90, 80)
def logprobs(gpu):
    cupymla.logprobs(gpu.array("logits", 3, 2, 9001), gpu.array("tokens", 3, 2, dtype="int32"), top=20)
    cupymla.logprobs(gpu.array("logits", 5, 300001, dtype="float32"), range(5))


@on(90)
def accept(gpu):
    candidates, logits = gpu.array("candidates", 3, 5, dtype="int64"), gpu.array("logits", 15, 33001)
    dtypes = {"greedy": "bool", "verify_lens": "int64", "prefix_lens": "int32"}
    settings = {name: gpu.array(name, 3, dtype=dtype) for name, dtype in dtypes.items()}
    settings |= {"draft_probs": gpu.array("draft_probs", 3, 4, 33001, dtype="float32"), "return_logprobs": True}
    settings |= {"uniforms": gpu.array("uniforms", 3, 5, dtype="f"), "parents": gpu.array("parents", 3, 5, dtype="i")}
    cupymla.accept(candidates, logits, **settings)
    cupymla.accept(candidates, logits, seeds=7, offsets=9, verify_lens=2)


@on(90)
def optional_parts(gpu):
    for name in FAMILIES:
        layer = family_layer(name, gpu.device)
        cache = layer.new_cache(50)
        layer(gpu.array("x", 7, HIDDEN), cache, cupymla.BlockManager(cache).advance({0: 4, 1: 3}))


@on(90)
def window_and_sinks(gpu):
    given = *queries(gpu, 11, 5), new_cache(gpu), *metadata(gpu)
    with mock.patch("cupymla.cuda.window.SLOTS", 600):
        cupymla.decode(*given, scale=0.5, window=100, sinks=gpu.array("sinks", 5, dtype="f"), **ragged(gpu, 11))


@on(90)
def prefix_groups(gpu):
    given, groups = (*queries(gpu, 14, 5), new_cache(gpu), *metadata(gpu)), gpu.array("groups", 6, dtype="int32")
    cupymla.decode(*given, scale=0.5, prefix_groups=groups, **ragged(gpu, 14))


@on(90)
def deepseek_v4(gpu):
    for ratio, weights, count in ((4, "fp8", 4), (128, None, 300), (0, None, 4)):
        layer = v4_layer(ratio, gpu.device, "bfloat16", weights)
        cache = layer.new_cache(50, 256, "fp8_v4" if ratio else "bfloat16", index_format="fp8_index", num_states=6)
        layer(gpu.array("x", count + 3, 128), cache, cupymla.BlockManager(cache).advance({0: count, 1: 3}))


@on(90)
def saved_sequences(gpu):
    manager = cupymla.BlockManager(new_cache(gpu, format="fp8_grouped"))
    manager.advance({0: 70})
    manager.restore(1, manager.export(0))


def record(name):
    function, capability = CALLS[name]
    with RecordingGpu(capability).installed() as gpu, mock.patch("secrets.randbits", lambda bits: 12345):
        function(gpu)
    return gpu


def as_text(gpu):
    """Members that are zero are left out."""
    lines, latest = [], {}
    for launch in gpu.launches:
        lines.append(" ".join([launch.kernel, *(f"{name}={value}" for name, value in launch.settings.items())]))
        groups = [("macros", [f"{name}={value}" for name, value in sorted(launch.macros.items())])]
        given = [(*path.partition(".")[::2], value) for path, value in launch.values.items() if value]
        for parameter, members in itertools.groupby(given, lambda each: each[0] if each[1] else "call"):
            words = [f"{path or top}={gpu.describe(value).replace(' ', '')}" for top, path, value in members]
            groups.append((parameter, words))
        for label, words in groups:
            text, latest[label] = "as before" if words and latest.get(label) == words else " ".join(words), words
            lines += textwrap.wrap(text, 120, initial_indent=f"  {label}: ", subsequent_indent="    ")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    for name in CALLS:
        (FOLDER / f"{name}.txt").write_text(as_text(record(name)), encoding="utf-8")
