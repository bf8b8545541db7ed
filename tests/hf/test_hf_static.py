"""A patched model on a static cache: eager, compiled whole, and on a GPU replayed."""

import copy

import pytest

from cupymla.hf import patch, unpatch
from tests.checkpoints import whole
from tests.hf.test_hf import (  # noqa: F401
    ATOL,
    assert_same,
    device,
    every_family,
    generate,
    one_thread,
    pair,
    prompts,
    torch,
    transformers,
)
from tests.support import assert_close

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()


def compiled(backend="aot_eager", fullgraph=True):
    mode = "reduce-overhead" if backend == "inductor" else None
    config = transformers.CompileConfig(fullgraph=fullgraph, backend=backend, mode=mode)
    config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": config}


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@every_family
def test_every_family_compiled(device, name):
    (ours, theirs), given = pair(name, device), prompts(device, 44, 7, 1)
    is_whole = name not in ("LongCat-Flash", "MiniCPM3")  # transformers' own experts and LongRoPE ask the host
    assert_same(generate(ours, **given, **compiled(fullgraph=is_whole)), generate(theirs, **given))
    assert graphs() == 1 or not is_whole


@pytest.mark.parametrize("name", ["DeepSeek-V3", "GLM-5"])
def test_through_inductor(device, name):
    """On a GPU the steps are replayed, and a second call has a new cache at other addresses."""
    ours, theirs = pair(name, device)
    ours.set_experts_implementation("batched_mm")  # in float32 the others cannot be captured
    for seed in range(2):
        given = prompts(device, 60, 9, seed=seed)
        assert_same(generate(ours, 12, **given, **compiled("inductor")), generate(theirs, 12, **given))
    assert graphs() == 1
    assert device == "cpu" or not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("settings", [{}, {"num_beams": 3}, {"do_sample": True}, {"prefill_chunk_size": 32}], ids=str)
def test_uncompiled(device, settings):
    (ours, theirs), given = (
        pair("DeepSeek-V3", device),
        prompts(device, 70, 70 if "prefill_chunk_size" in settings else 9),
    )
    got = generate(ours, **given, **settings, cache_implementation="static", disable_compile=True)
    settings = {name: value for name, value in settings.items() if name != "prefill_chunk_size"}
    assert_same(got, generate(theirs, **given, **settings))


def test_more_sequences_than_a_tree_has_tokens(device):
    (ours, theirs), given = pair("DeepSeek-V3", device), prompts(device, *[3, 2] * 35)
    assert_same(generate(ours, 4, **given, **compiled()), generate(theirs, 4, **given))


def test_a_loop_of_ones_own(device):
    """With no mask and no positions, through a crop, a copy and a reset."""
    (ours, theirs), ids = pair("Mistral Small 4", device), prompts(device, 70, 70)["input_ids"]
    want, cache = theirs(ids).logits, transformers.StaticCache(ours.config, 70)
    step = torch.compile(ours, backend="aot_eager", fullgraph=True)

    def decode(cache, first, end):
        logits = [step(ids[:, at : at + 1].clone(), past_key_values=cache).logits for at in range(first, end)]
        assert_close(torch.cat(logits, 1), want[:, first:end], ATOL)

    ours(ids[:, :62], past_key_values=cache)
    decode(cache, 62, 66)
    cache.crop(-3)
    assert_close(ours(ids[:, 63:68], past_key_values=cache).logits, want[:, 63:68], ATOL)
    for each in (copy.deepcopy(cache), cache):
        decode(each, 68, 70)
    cache.reset()
    decode(cache, 0, 3)


def test_changed_weights_reach_compiled_steps(device):
    (ours, theirs), given = pair("DeepSeek-V3", device), prompts(device, 9, 5)
    for _ in range(2):
        assert_same(generate(ours, **given, **compiled()), generate(theirs, **given))
        for model in (ours, theirs):
            projection = model.model.layers[1].self_attn.o_proj
            projection.weight = torch.nn.Parameter(projection.weight.flip(0), requires_grad=False)


def test_what_a_static_cache_cannot_do():
    model, given = patch(whole("DeepSeek-V3")), prompts("cpu", 6, 4)
    ids, cache = given["input_ids"], transformers.StaticCache(model.config, 7)
    model(**given, past_key_values=cache)
    step, mask = torch.compile(model, backend="aot_eager"), torch.cat([given["attention_mask"], ids[:, -1:]], 1)
    for call in (model, step):
        with pytest.raises((ValueError, RuntimeError), match="just the tokens that a static cache's earlier masks"):
            call(ids[:, -1:], past_key_values=cache)
    with pytest.raises(ValueError, match="expected a max_cache_len of at least 8, got 7"):
        model(ids[:, -2:], past_key_values=cache)
    with pytest.raises(ValueError, match="keeps its 2 sequences, and cannot have 4"):
        cache.batch_repeat_interleave(2)
    assert cache.get_seq_length() == 6
    step(ids[:, -1:], attention_mask=mask, past_key_values=cache)
    with pytest.raises(RuntimeError, match="the static cache is full"):
        step(ids[:, -1:], attention_mask=mask, past_key_values=cache)
    cache.crop(-1)
    patch(model, format="fp8_grouped")
    for call in (model, step):
        with pytest.raises(ValueError, match="expected a cache of this model's layers, device, dtype and format"):
            call(ids[:, -1:], attention_mask=mask, past_key_values=cache)


def test_unpatching_gives_generate_its_masks_back():
    (ours, theirs), given = pair("DeepSeek-V3", "cpu"), prompts("cpu", 9, 5)
    assert vars(unpatch(ours)).keys() == vars(theirs).keys()
    assert_same(generate(ours, **given, cache_implementation="static"), generate(theirs, **given))
