"""What patching does to a model: its weights and memory, its undoing, and what it refuses."""

import configparser
import copy
import gc
import inspect
import pickle
import sys
import weakref
from pathlib import Path

import pytest

from cupymla import PagedCache
from cupymla.hf import patch, unpatch
from cupymla.hf.pages import RowKind
from cupymla.hf.versions import NEWEST, OLDEST
from tests.checkpoints import whole
from tests.hf.test_hf import ATOL, assert_same, device, generate, one_thread, pair, prompts, torch, transformers  # noqa: F401
from tests.support import assert_close

# ruff: noqa: F811


def decoding(model, device, steps=4):
    """Logits of enough steps that the last are replayed on a GPU."""
    return torch.stack(generate(model, steps, **prompts(device, 9, 5)).logits)


def attention(model):
    return model.model.layers[1].self_attn


def _in_place(module):
    module.kv_b_proj.weight.mul_(-1.5)


def _behind_autograds_back(module):
    module.kv_b_proj.weight.data[::2] *= 2
    module.kv_a_layernorm.weight.data[::2] *= -1


def _new_parameter(module):
    module.kv_b_proj.weight = torch.nn.Parameter(module.kv_b_proj.weight.flip(0), requires_grad=False)


def _new_data(module):
    module.q_b_proj.weight.data = module.q_b_proj.weight.data.flip(1)


def _new_module(module):
    module.o_proj = copy.deepcopy(module.o_proj)
    module.o_proj.weight.data.neg_()


def _new_strides(module):
    module.kv_b_proj.weight.data = -module.kv_b_proj.weight.data.T.contiguous().T


def test_changed_weights_are_used_by_the_next_call(device):
    """One cache serves throughout, so that each change meets a layer that is being replayed."""
    models, ids = pair("DeepSeek-V3", device), prompts(device, 4, 4)["input_ids"]
    caches = [model(ids).past_key_values for model in models]

    def step():
        logits = [model(ids[:, :1], past_key_values=cache).logits for model, cache in zip(models, caches, strict=True)]
        assert_close(*logits, ATOL)
        for cache in caches:
            cache.crop(-1)
        return logits[0]

    for change in (_in_place, _behind_autograds_back, _new_parameter, _new_data, _new_module, _new_strides, _in_place):
        before = [step() for _ in range(3)][-1]
        for model in models:
            change(attention(model))
        assert (step() - before).abs().max() > 0.1, change.__name__


def test_a_model_is_moved_after_patching(device):
    ours, theirs = pair("DeepSeek-V3", "cpu")
    earlier = ours(**prompts("cpu", 5)).past_key_values
    for model in (ours, theirs):
        model.to(device, torch.float16)
    given = prompts(device, 5)
    assert_close(ours(**given).logits, theirs(**given).logits, 0.05)
    with pytest.raises(ValueError, match="past_key_values: expected a cache of this model's layers, device, dtype"):
        ours(given["input_ids"], past_key_values=earlier)
    assert_close(*(decoding(model.to("cpu", torch.float32), "cpu") for model in (ours, theirs)), ATOL)


@pytest.mark.gpu
def test_layers_on_two_devices():
    def moving_to(device):
        def move(value):
            return value.to(device) if isinstance(value, torch.Tensor) else value

        return lambda module, *given: torch.utils._pytree.tree_map(move, given)

    models = pair("GLM-5", "cpu")
    for model in models:
        model.model.layers[2].cuda().register_forward_pre_hook(moving_to("cuda"), with_kwargs=True)
        model.model.norm.register_forward_pre_hook(moving_to("cpu"), with_kwargs=True)
    assert_same(*(generate(model, **prompts("cpu", 40, 7), num_beams=2) for model in models))


def test_an_indexer_that_is_partly_in_float32(device):
    models, given = [model.half() for model in pair("GLM-5", device)], prompts(device, 60)
    for _ in range(2):
        for model in models:
            attention(model).indexer.weights_proj.float().weight.neg_()
        got, want = (model(**given).logits.float() for model in models)
        assert (got - want).abs().amax(-1).median() < 0.03  # rounding swaps a few keys at the edge of the selection


def test_only_paged_latents_are_kept(device):
    model = whole("DeepSeek-V3", device)
    before = {name: each.data_ptr() for name, each in model.state_dict().items()}
    allocated = torch.cuda.memory_allocated if device == "cuda" else int
    gc.collect()
    start = allocated()
    patch(model)
    assert (
        allocated() - start < 16384 and {name: each.data_ptr() for name, each in model.state_dict().items()} == before
    )

    cache = model(**prompts(device, 600, 100)).past_key_values
    assert not [each for layer in cache.layers for each in vars(layer).values() if isinstance(each, torch.Tensor)]
    (pages,) = cache.layers[0].store.pages.values()
    assert len(pages.caches) == 2 and pages.caches[0].num_pages - pages.manager.free_pages == 10 + 2
    assert pages.caches[0].latent.untyped_storage().nbytes() <= 16 * 64 * 576 * 4
    cache.batch_repeat_interleave(8)
    assert pages.caches[0].num_pages - pages.manager.free_pages == 10 + 2


def test_model_and_cache_are_freed_without_the_collector(device):
    model = patch(whole("DeepSeek-V3", device))
    gc.disable()
    try:
        cache = generate(model, **prompts(device, 9)).past_key_values
        (pages,) = cache.layers[0].store.pages.values()
        held = [weakref.ref(each) for each in (attention(model).o_proj.weight, pages._memory[0][0])]
        del cache, pages
        assert held[1]() is None
        del model
        assert held[0]() is None
    finally:
        gc.enable()


def test_unpatching_patching_again_and_copies():
    ours, theirs = pair("DeepSeek-V3", "cpu")
    want, given = decoding(theirs, "cpu"), prompts("cpu", 7)
    cache = ours(**given).past_key_values
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_close(decoding(twin, "cpu"), want, ATOL)
        _in_place(attention(twin))
        assert (decoding(twin, "cpu") - want).abs().max() > 0.1
        assert unpatch(twin)(**given).past_key_values.layers[0].keys is not None
    assert_close(decoding(ours, "cpu"), want, ATOL)

    (pages,) = patch(ours, format="fp8_grouped")(**given).past_key_values.layers[0].store.pages.values()
    assert pages.caches[0].format == "fp8_grouped"
    assert unpatch(unpatch(ours)) is ours and torch.equal(decoding(ours, "cpu"), want)
    assert vars(ours.model).keys() == vars(theirs.model).keys() and not ours.model._forward_pre_hooks
    with pytest.raises(ValueError, match="got one that a patched model filled"):
        ours(given["input_ids"], past_key_values=cache)


@pytest.mark.parametrize("patched_first", [False, True])
def test_beside_accelerates_hooks(patched_first):
    hooks, model = pytest.importorskip("accelerate.hooks"), whole("DeepSeek-V3")
    want = decoding(model, "cpu")
    hooks.attach_execution_device_hook(patch(model) if patched_first else model, "cpu", ["past_key_values"])
    hooks.add_hook_to_module(attention(model), hooks.AlignDevicesHook("cpu"))
    assert_close(decoding(model if patched_first else patch(model), "cpu"), want, ATOL)
    assert torch.equal(decoding(unpatch(model), "cpu"), want)


def test_other_ways_to_call():
    ours, theirs = pair("DeepSeek-V3", "cpu")
    given = prompts("cpu", 12, 12)
    ids, want = given["input_ids"], theirs(**given, output_hidden_states=True)
    assert_close(ours.model(*given.values())[0], want.hidden_states[-1], ATOL)
    assert_close(ours(ids, output_hidden_states=True).hidden_states[1], want.hidden_states[1], ATOL)
    assert_close(ours(inputs_embeds=ours.model.embed_tokens(ids), return_dict=False)[0], want.logits, ATOL)
    assert_close(torch.compile(ours, backend="eager")(ids).logits, want.logits, ATOL)
    cache = transformers.DynamicCache()
    ours(ids[:1], past_key_values=cache)
    cache.reset()
    assert_close(ours(ids, past_key_values=cache).logits, want.logits, ATOL)
    with torch.autocast("cpu"):
        assert_close(ours(ids).logits, want.logits, 0.1)


def test_every_way_to_pass_the_cache():
    (ours, theirs), ids = pair("DeepSeek-V3", "cpu"), prompts("cpu", 9)["input_ids"]
    want = theirs.model(ids)[0]
    for name in {"past_key_values", "cache"} & {"past_key_values", *inspect.signature(ours.model.forward).parameters}:
        cache = transformers.DynamicCache(config=ours.config)
        parts = [ours.model(part, **{name: cache})[0] for part in ids[:, :6].split(3, 1)]
        assert_close(torch.cat([*parts, ours.model(ids[:, 6:], None, None, cache)[0]], 1), want, ATOL)


def test_a_call_that_fails_leaves_the_cache_as_it_was():
    (ours, theirs), ids = pair("DeepSeek-V3", "cpu"), prompts("cpu", 300)["input_ids"]
    cache = ours(ids[:, :10]).past_key_values

    def interrupt(*_):
        raise KeyboardInterrupt

    with ours.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        ours(ids[:, 10:], past_key_values=cache)
    assert_close(ours(ids[:, 10:15], past_key_values=cache).logits, theirs(ids[:, :15]).logits[:, 10:], ATOL)


def test_training_says_that_it_cannot_work():
    model, ids = patch(whole("DeepSeek-V3")), prompts("cpu", 6)["input_ids"]
    for trained in (model.model.embed_tokens, attention(model).kv_b_proj):
        model.requires_grad_(False), trained.requires_grad_(True)
        with pytest.raises(RuntimeError, match="attention has no gradient"):
            model(ids, labels=ids).loss.backward()
    with pytest.raises(RuntimeError, match="cannot be trained"):
        model.train()(ids)
    unpatch(model)(ids, labels=ids).loss.backward()
    assert attention(model).kv_b_proj.weight.grad.abs().max() > 0


def test_calls_that_cannot_work_say_so():
    (ours, theirs), given = pair("DeepSeek-V3", "cpu"), prompts("cpu", 6, 4)
    ids, cache = given["input_ids"], ours(**given).past_key_values
    sliding = transformers.cache_utils.DynamicSlidingWindowLayer(sliding_window=4)
    for message, keywords in {
        "output_attentions: expected False": {"output_attentions": True},
        "is_causal: expected True": {"is_causal": False},
        "cu_seq_lens_q: expected None": {"cu_seq_lens_q": ids},
        r"attention_mask: expected shape \(2, 6\)": {"attention_mask": torch.ones(2, 1, 6, 6)},
        r"attention_mask: expected shape \(2, 12\)": {"attention_mask": torch.ones(2, 6), "past_key_values": cache},
        r"attention_mask: expected 0 at \[1, 0\]": {"past_key_values": cache},
        "expected a cache of 1 sequences, got 2": {"input_ids": ids[:1], "past_key_values": cache},
        "got an unpatched model's": {"past_key_values": theirs(ids).past_key_values},
        "got one of DynamicSlidingWindowLayers": {"past_key_values": transformers.Cache(layers=[sliding] * 2)},
        "expected a DynamicCache .* got tuple": {"past_key_values": ()},
        "exactly one of input_ids or inputs_embeds": {"input_ids": None},
    }.items():
        with pytest.raises(ValueError, match=message):
            ours(**{"input_ids": ids} | keywords)
    assert cache.get_seq_length() == 6
    with pytest.raises(RuntimeError, match="runs only within a call of its model"):
        attention(ours)(torch.ones(1, 1, 160))
    with attention(ours).o_proj.register_forward_hook(print), pytest.raises(ValueError, match="no forward hook"):
        ours(ids)


def test_models_that_cannot_be_patched_are_left_alone():
    class Adapted(torch.nn.Linear):
        pass

    class Remote(type(attention(whole("DeepSeek-V3")))):
        def forward(self):
            pass

    for message, change in {
        "q_a_proj: expected a plain Linear": lambda module: setattr(module.q_a_proj, "__class__", Adapted),
        "no tensor .*kv_b_proj.weight_scale_inv": lambda module: module.kv_b_proj.to(torch.float8_e4m3fn),
        "kv_b_proj.weight: expected float32, .* got float8": lambda module: module.kv_b_proj.to(torch.float8_e5m2),
        "kv_b_proj.weight: expected torch.float32 on cpu": lambda module: module.kv_b_proj.half(),
        "got them on meta": lambda module: module.to("meta"),
        "without trust_remote_code": lambda module: setattr(module, "__class__", Remote),
    }.items():
        model = whole("DeepSeek-V3")
        change(attention(model))
        with pytest.raises((TypeError, ValueError), match=message):
            patch(model)
        assert not any("forward" in vars(each) or each._forward_pre_hooks for each in model.modules())
    sizes = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1}
    with pytest.raises(ValueError, match="'llama' is not an MLA model"):
        patch(transformers.LlamaModel(transformers.LlamaConfig(**sizes, num_attention_heads=2)))
    with pytest.raises(TypeError, match="model: expected a transformers model, got str"):
        patch("deepseek-ai/DeepSeek-V3")
    with pytest.raises(ValueError, match="format: expected one of"):
        patch(whole("DeepSeek-V3"), format="int4")
    with pytest.raises(ValueError, match="rope_dim: expected 0, since format fp8_index"):
        patch(whole("DeepSeek-V3"), format="fp8_index")
    with pytest.raises(ValueError, match="format: expected one that stores a row in one piece"):
        RowKind.of(PagedCache(1, 1, format="fp8_v4", device="cpu"))


@pytest.mark.parametrize("version", ["4.57.6", "5.2.0", "5.16.1", f"{NEWEST[0]}.{NEWEST[1] + 1}.0.dev0", "6.20.0"])
def test_an_untested_version_of_transformers_is_refused(monkeypatch, version):
    """Before any import that such a version could break."""
    model = whole("DeepSeek-V3")
    monkeypatch.setattr("cupymla.hf.versions.transformers.__version__", version)
    monkeypatch.setitem(sys.modules, "cupymla.hf.model", None)
    with pytest.raises(RuntimeError, match=f"transformers: expected a version from 5.17 to .*, got {version}"):
        patch(model)


def test_the_tested_versions_are_those_that_are_stated():
    root, setup = Path(__file__).parents[2], configparser.ConfigParser()
    setup.read(root / "setup.cfg")
    oldest = f"{OLDEST[0]}.{OLDEST[1]}"
    assert f"transformers>={oldest},<{NEWEST[0]}.{NEWEST[1] + 1}" in setup["options.extras_require"]["test"].split()
    assert f"transformers {oldest} to {NEWEST[0]}.{NEWEST[1]}" in (root / "docs/transformers.md").read_text("utf-8")


@pytest.mark.parametrize(("part", "place"), [("model", 4), ("model", 2), ("model.layers.1.self_attn", 2)])
def test_a_renamed_argument_is_refused(monkeypatch, part, place):
    model = whole("DeepSeek-V3")
    forward = type(model.get_submodule(part)).forward
    parameters = list(inspect.signature(forward).parameters.values())
    parameters[place] = parameters[place].replace(name="renamed")
    monkeypatch.setattr(forward, "__signature__", inspect.Signature(parameters), raising=False)
    with pytest.raises(TypeError, match=r"model: expected DeepseekV3\w+.forward to take .* got .*'renamed'"):
        patch(model)


def test_a_patched_models_cache_is_never_taken_for_keys_and_values():
    ours, theirs = pair("DeepSeek-V3", "cpu")
    given, more = prompts("cpu", 7), prompts("cpu", 2, seed=1)["input_ids"]
    cache = ours(**given).past_key_values
    for call in (lambda: transformers.DynamicCache(cache), lambda: list(cache), lambda: cache.layers[0].values):
        with pytest.raises(TypeError, match=r"a patched model's cache holds pages of latents.*copy\.deepcopy"):
            call()
    with pytest.raises(TypeError, match="a patched model's cache cannot be offloaded"):
        cache.offload(0)
    want = theirs(more, past_key_values=theirs(**given).past_key_values).logits
    for each in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache):
        assert_close(ours(more, past_key_values=each).logits, want, ATOL)
