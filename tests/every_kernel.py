"""Small calls that launch every kernel in its main variants, for scripts/sanitize. It imports no torch.

every_kernel.py I/N     runs every Nth job, from the Ith
every_kernel.py names   lists the kernels of the sources
"""

import functools
import re
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import cupymla
from cupymla.cuda.jit import compiler
from cupymla.ops import norm_rope
from cupymla.runtime import toolkit
from tests.families import family_layer
from tests.prologs import Model
from tests.support import Batch, Place, every_prefix_shared, get, launched_kernels, random_layer
from tests.v4 import v4_layer


def kernels_of_the_sources():
    text = "".join(path.read_text(encoding="utf-8") for path in sorted(compiler.SOURCES.glob("*/*.cu*")))
    text = re.sub(r"(?m)^#.*|//.*", "", text)
    return set(re.findall(r"(?:__global__|CLUSTERED_KERNEL)\s[^{;]*?\b(?!__)(\w+)\((?:const )?__grid_constant__", text))


def _normal(place, rng, *shape, dtype="bfloat16"):
    return place.put(rng.standard_normal(shape, np.float32), dtype)


def decode(place, rng, heads=(16, 32), dtype="bfloat16", **settings):
    """A sequence that is split, a short one, an empty one and padding."""
    for count in heads:
        yield from Batch(place, rng, [300, 9, 0], [1, 2, 1], count, dtype, padding=1, **settings).decode()


def decode_with_options(place, rng):
    batch = Batch(place, rng, [600, 140, 130], 2)
    yield from batch.decode(tree_mask=np.uint64([1, 2] * 3))
    batch.table[:, :2] = batch.table[0, :2]
    yield from batch.decode(batch_invariant=True)
    with every_prefix_shared():
        yield from batch.decode(shared_prefix=128)


def decode_of_fp8_queries(place, rng):
    yield from Batch(place, rng, [300, 9], 1, 64, format="fp8").decode(fp8_queries=True)


def sparse_decode(place, rng, dtype="bfloat16", **settings):
    """With fixed splits; and planned, with a second cache and sinks."""
    for heads in (16, 64):
        batch = Batch(place, rng, [64], 2, heads, dtype, **settings)
        slots = np.where(rng.random((2, 200)) < 0.8, batch.table[0, 0] * 64 + rng.integers(64, size=(2, 200)), -1)
        arguments = *batch.arguments()[:3], place.put(slots)
        yield from cupymla.sparse_decode(*arguments, scale=batch.scale)
        more = {"extra_cache": batch.cache, "extra_slots": slots[:, :70], "lens": [200, 31], "batch_invariant": True}
        sinks = _normal(place, rng, heads, dtype="float32")
        yield from cupymla.sparse_decode(*arguments, scale=batch.scale, sinks=sinks, **more)


def select_slots(place, rng):
    """Small integers make the scores exact, and so the selection."""
    keys, size = place.cache(8, latent_dim=128, rope_dim=0, format="fp8"), (500, 128)
    keys.write(place.put(rng.integers(-2, 3, size), np.float32), None, range(500))
    q, weights = place.put(rng.integers(-2, 3, (9, 64, 128)), "bfloat16"), place.put(np.ones((9, 64), np.float32))
    yield cupymla.select_slots(q, weights, keys, [range(8), range(8)], [500, 300], 40, cu_q_lens=[0, 8, 9])


def attention(place, rng, dtype="bfloat16"):
    q, k, v = (_normal(place, rng, *shape, dtype=dtype) for shape in ((140, 1, 192), (300, 1, 192), (300, 1, 128)))
    for causal in (True, False):
        yield from cupymla.attention(q, k, v, [0, 130, 139], [0, 280, 300], scale=0.1, causal=causal)


def pieces(place, rng):
    out, lse = _normal(place, rng, 2, 9, 3, 128), _normal(place, rng, 2, 9, 3, dtype="float32")
    yield from cupymla.merge_states(out[0], lse[0], out[1], lse[1], cu_q_lens=[0, 2, 5, 8], ops=[0, 1, 2])
    yield from cupymla.plan_tiles(place.put([8, 400, 2], np.int16), place.put([2, 3, 0]), 512, 4)
    yield from cupymla.quantise_channels(_normal(place, rng, 320, 5))


def pages(place, rng, format="bfloat16"):
    cache = place.cache(4, 16, format=format)
    manager = cupymla.BlockManager(cache)
    cache.write(_normal(place, rng, 20, 512), _normal(place, rng, 20, cache.rope_dim), manager.advance({0: 20}).slots)
    manager.fork(0, 1)
    step = manager.advance({1: 3}, parents=[[-1, 0, 0]])
    manager.keep(1, [0, 2])
    yield from (*cache.read([3, -1]), *cache.gather(step.block_table, [0, 20], [2]))


def prolog(place, rng, format="bfloat16", counts=(3, 70, 260), **settings):
    model, cache = Model(heads=2, **settings), place.cache(5, format=format)
    weights = model.weights(place.put)
    for count in counts:
        x, cos, sin = map(place.put, model.tokens(count))
        yield from cupymla.prolog(x, weights, cos, sin, cache, np.arange(count) - 1)[:3]


def engine_prolog(place, rng, tokens=19, heads=3):
    cache, keys = place.cache(1), place.cache(1, latent_dim=128, format="fp8_index")
    rope, slots = (_normal(place, rng, tokens, 64), np.arange(tokens)), np.arange(tokens - 2) - 1
    w_uk, w_uv = (place.put(rng.standard_normal((heads, 128, 512)) / 20, "bfloat16") for _ in range(2))
    for weights in (None, w_uk):
        given = [_normal(place, rng, *shape) for shape in ((tokens, heads, 192), (tokens, 576), (512,))]
        yield from (made := norm_rope.norm_rope(*given, *rope, cache, slots, weights, eps=1e-6, interleaved=True))
    norm_rope.head_gemm(made[0], w_uv.swapaxes(1, 2), out := _normal(place, rng, tokens, heads, 128))
    shapes = (tokens, heads, 128), (tokens, 128), (tokens, heads), (128,), (128,)
    given = [_normal(place, rng, *shape) for shape in shapes]
    yield from (out, norm_rope.index_norm_rope(*given, *rope, keys, slots, eps=1e-6, interleaved=False)[1])


def sparse_layer(place, rng):
    """The last calls are alike, so that they are recorded and replayed."""
    with tempfile.TemporaryDirectory() as folder:
        layer = random_layer(folder, place.device, top_k=4)
    cache = layer.new_cache(2)
    manager = cupymla.BlockManager(cache)
    for count in (6, 1, 1, 1):
        yield layer(_normal(place, rng, count, layer.hidden_size), cache, manager.advance({0: count}))


def fp8_layer(place, rng):
    with tempfile.TemporaryDirectory() as folder:
        layer = random_layer(folder, place.device, weights="fp8", hidden=384, q_rank=256)
    manager = cupymla.BlockManager(cache := layer.new_cache(4))
    for count in (150, 40, 3):
        yield layer(_normal(place, rng, count, layer.hidden_size), cache, manager.advance({0: count}))


def sampling(place, rng, dtype="float32"):
    """A row that its block summarises, and one for which a kernel does."""
    for vocabulary in (301, 33001):
        logits = _normal(place, rng, 2, vocabulary, dtype=dtype)
        yield cupymla.softmax(logits, [0.5, 1], top_p=[0.9, 1])
        yield cupymla.sample(logits, temperature=[0, 1], top_k=40, top_p=0.9, min_p=0.01, seeds=[None, 2])


def accept(place, rng):
    for vocabulary, parents in ((301, None), (33001, [[-1, 0, 0]] * 2)):
        logits = _normal(place, rng, 2, 3, vocabulary, dtype="float32")
        probabilities = place.put(cupymla.softmax(get(logits)[:, :2]))
        keywords = {"temperature": [0, 1], "top_k": 50, "seeds": [1, 2], "parents": parents}
        candidates = np.pad(get(logits)[:, :2].argmax(2), ((0, 0), (1, 0)))
        yield from cupymla.accept(candidates, logits, draft_probs=probabilities, **keywords)[:4]


def adjust_logits(place, rng):
    """Whole and aligned tiles, and a last one that is neither."""
    for vocabulary, dtype in ((301, "bfloat16"), (9000, "float32")):
        logits, tokens = _normal(place, rng, 2, 2, vocabulary, dtype=dtype), rng.integers(-1, vocabulary, (3, 2, 300))
        bitmask = rng.integers(2**32, size=(4, -(-vocabulary // 32)), dtype=np.uint32)
        given = {"prompt_tokens": tokens[0], "output_tokens": place.put(tokens[1], np.int32), "bitmask": bitmask}
        given |= {"bias": (tokens[2], rng.random((2, 300))), "repetition_penalty": [1, 2], "frequency_penalty": 0.5}
        yield cupymla.adjust_logits(logits, **given)


def logprobs(place, rng):
    """With fewer groups than tokens to list, and with more."""
    for vocabulary, dtype in ((301, "bfloat16"), (9000, "float32")):
        yield from cupymla.logprobs(_normal(place, rng, 2, vocabulary, dtype=dtype), [-1, vocabulary - 1], top=5)


def top_k(place, rng):
    for width in (301, 9001):
        yield cupymla.select_top_k(_normal(place, rng, 2, width, dtype="float32"), 40, lens=[width, 30])


def optional_parts(place, rng, family):
    """All keys are selected, so that rounding cannot change the choice."""
    layer = family_layer(family, place.device, top_k=64)
    manager = cupymla.BlockManager(cache := layer.new_cache(2))
    for count in (30, 1, 1, 1):
        yield layer(_normal(place, rng, count, layer.hidden_size), cache, manager.advance({0: count}))


def deepseek_v4(place, rng, ratio):
    """Likewise. Then the sequence goes on in a copy of itself."""
    layer = v4_layer(ratio, place.device, "float16", index_topk=64)
    manager = cupymla.BlockManager(cache := layer.new_cache(8, num_states=3))
    for count in (60, 66, 3):
        if count == 3:
            manager.restore(1, manager.export(0))
        yield layer(_normal(place, rng, count, 128, dtype="float16"), cache, manager.advance({int(count == 3): count}))


def prefix_groups(place, rng):
    batch = Batch(place, rng, [200, 140, 130], 2)
    batch.table[2, :2] = batch.table[0, :2]
    yield from batch.decode(prefix_groups=[0, 128, -1, 0, 0, 128])


class Job(NamedTuple):
    calls: Callable
    portable: bool
    kernels: set
    """That it must launch. Those of Hopper are left out on other GPUs."""

    def __str__(self):
        settings = [f"{name}={value}" for name, value in self.calls.keywords.items()]
        return " ".join([self.calls.func.__name__, *settings, *["portable"] * self.portable])

    def run(self, place):
        """Returns its results, on the host."""
        before, cupymla.options.portable = cupymla.options.portable, self.portable
        try:
            with launched_kernels() as launched:
                results = [get(each) for each in self.calls(place, np.random.default_rng(0))]
        finally:
            cupymla.options.portable = before
        if place.on_gpu:
            of_hopper = {name for name in self.kernels if "_sm90" in name or name == "quantise_groups"}
            missing = self.kernels - launched - (set() if toolkit.capability(0) == 90 else of_hopper)
            assert not missing, f"{self} launched {sorted(launched)}, but not {sorted(missing)}"
        return results


def _job(calls, kernels, portable=False, **settings):
    return Job(functools.partial(calls, **settings), portable, set(kernels.split()))


JOBS = [
    _job(decode, "decode_transposed_sm90 decode_sm90 decode_combine", heads=(16, 32, 128)),
    _job(decode, "decode_transposed_sm90 decode_sm90", page_size=3),
    _job(decode, "decode_transposed_sm90", format="fp8"),
    _job(decode, "decode_transposed_sm90", format="fp8_grouped"),
    _job(decode, "decode_transposed_sm90", format="int8_grouped"),
    _job(decode_of_fp8_queries, "decode_transposed_sm90"),
    _job(decode_with_options, "decode_transposed_sm90 merge"),
    _job(sparse_decode, "selection_lengths decode_gather_sm90 decode_sm90"),
    _job(sparse_decode, "decode_transposed_sm90", format="fp8_grouped"),
    _job(sparse_decode, "decode_transposed_sm90", format="fp8_v4"),
    _job(select_slots, "index_scores_sm90 top_k"),
    _job(attention, "attention_plan attention_sm90"),
    _job(prolog, "prolog_down_sm90 prolog_rows prolog_up_sm90"),
    _job(prolog, "prolog_up_sm90 quantise_rows", format="int8_grouped", counts=(3, 70), int8=("dq", "uq", "dkv")),
    _job(engine_prolog, "norm_rope norm_rope_absorb head_gemm index_norm_rope"),
    _job(sparse_layer, "rope_angles indexer index_scores_sm90 top_k"),
    _job(fp8_layer, "linear_fp8 quantise_groups linear_fp8_sm90"),
    _job(optional_parts, "indexer gate_rows", family="hy_v4"),
    _job(optional_parts, "norm_rows rope_rows gate_rows window_slots decode_float32", family="dots3_note"),
    _job(optional_parts, "scale_rows norm_rows", family="mistral_large4"),
    _job(optional_parts, "close_pools list_pools", family="glm5_next"),
    _job(deepseek_v4, "ring_rows compress normalise_heads rotate_heads transfer_rows index_scores_sm90", ratio=4),
    _job(deepseek_v4, "ring_rows compress", ratio=128),
    _job(prefix_groups, "split_groups join_groups"),
    _job(sampling, "summarise softmax sample"),
    _job(accept, "summarise accept"),
    _job(adjust_logits, "adjust_logits"),
    _job(logprobs, "logprobs_groups logprobs"),
    _job(top_k, "top_k"),
    _job(decode, "decode decode_combine", portable=True, heads=(4, 16)),
    _job(decode, "decode", portable=True, format="fp8_grouped", heads=(4, 16)),
    _job(decode, "decode", portable=True, format="fp8_v4", heads=(4, 16)),
    _job(decode_with_options, "decode merge", portable=True),
    _job(sparse_decode, "decode", portable=True),
    _job(attention, "attention", portable=True),
    _job(prolog, "prolog_rows prolog_heads", portable=True, counts=(3,)),
    _job(fp8_layer, "linear_fp8 dequantise_blocks", portable=True),
    _job(sampling, "summarise softmax sample", portable=True),
    _job(accept, "summarise accept", portable=True),
    _job(top_k, "top_k", portable=True),
    _job(select_slots, "index_scores top_k", portable=True),
    _job(decode, "decode_float32", dtype="float32", heads=(5,)),
    _job(attention, "attention_float32", dtype="float32"),
    _job(pieces, "merge count_tiles list_tiles copy_strided quantise_rows"),
    _job(pages, "cache_write cache_read cache_move copy_runs"),
    _job(pages, "cache_write cache_read cache_move", format="int8_grouped"),
    _job(pages, "cache_write cache_read cache_move", format="fp8_v4"),
]


def main(argument):
    if argument == "names":
        return print("|".join(sorted(kernels_of_the_sources())))
    toolkit.require_gpu()
    toolkit.cupy.cuda.set_allocator(None)  # every array gets an allocation of its own, so that an overrun is seen
    index, count = map(int, argument.split("/"))
    for job in JOBS[index - 1 :: count]:
        start = time.monotonic()
        job.run(Place("cuda"))
        print(f"{job}: {time.monotonic() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
