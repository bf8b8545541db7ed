"""Models as people load them: in fp8, with LoRA adapters, and offloaded."""

import copy

import numpy as np
import pytest

from cupymla import BlockManager, MLALayer
from cupymla.hf import patch, unpatch
from cupymla.ops import decode
from cupymla.specs.projections import EXACT_TOKENS
from tests.checkpoints import Sequence, in_fp8, whole
from tests.hf.test_hf import ATOL, assert_same, device, generate, one_thread, prompts, torch, transformers  # noqa: F401
from tests.hf.test_hf_static import compiled, fresh_compiler  # noqa: F401
from tests.support import assert_close, get, rms

# ruff: noqa: F811
PROJECTIONS = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
OF_INDEXER = ["wq_b", "wk", "weights_proj"]


def fp8_pair(name, device, block=(128, 128), dtype=torch.float32, scale_fmt="float"):
    """A model with transformers' fp8 modules in its attention, and one with the same weights dequantised."""
    from transformers.integrations.finegrained_fp8 import FP8Linear

    ours, theirs = whole(name, device).to(dtype), whole(name, device).to(dtype)
    for path, plain in theirs.named_modules():
        if "self_attn" in path and type(plain) is torch.nn.Linear and "weights_proj" not in path:
            module = FP8Linear(plain.in_features, plain.out_features, block, scale_fmt=scale_fmt, has_bias=True)
            values, scales = in_fp8(plain.weight, block or (None, None), powers_of_two=scale_fmt == "ue8m0")
            module.weight.data, module.bias = values, copy.deepcopy(plain.bias)
            module.weight_scale_inv.data = scales.to(module.weight_scale_inv.dtype)
            ours.set_submodule(path, module.requires_grad_(False).eval())
    return ours, theirs


@pytest.mark.parametrize(
    ("name", "block", "scale_fmt"),
    [
        ("DeepSeek-V3", (128, 128), "float"),
        ("V3, biases, half-split", None, "float"),
        ("DeepSeek-V2-Lite", (32, 16), "float"),
        ("DeepSeek-V3.2", (128, 128), "ue8m0"),
        ("Hy4", (128, 128), "float"),
        ("A.X-K2", (32, 16), "float"),
    ],
)
def test_fp8_weights(device, name, block, scale_fmt):
    (ours, theirs), given = fp8_pair(name, device, block, scale_fmt=scale_fmt), prompts(device, 70, 9)
    before = {key: (each.data_ptr(), each.dtype) for key, each in ours.state_dict().items()}
    assert_same(generate(patch(ours), **given), want := generate(theirs, **given))
    assert {key: (each.data_ptr(), each.dtype) for key, each in ours.state_dict().items()} == before
    if name == "DeepSeek-V3":
        assert_same(generate(ours, **given, **compiled()), want)


def test_few_tokens_on_fp8_weights_in_bfloat16(device):
    ours, theirs = fp8_pair("DeepSeek-V3", device, dtype=torch.bfloat16)
    ids = prompts(device, EXACT_TOKENS)["input_ids"]
    plain, want = get(theirs(ids).logits), get(theirs.float()(ids).logits)
    assert rms(get(patch(ours)(ids).logits) - want) <= 2 * rms(plain - want)


def test_changed_scales_are_used_by_the_next_call(device):
    (ours, theirs), ids = fp8_pair("DeepSeek-V3", device), prompts(device, 9)["input_ids"]
    patch(ours)(ids)
    for name in ("kv_b_proj", "o_proj"):
        ours.model.layers[1].self_attn.get_submodule(name).weight_scale_inv.data *= -2
        theirs.model.layers[1].self_attn.get_submodule(name).weight.data *= -2
        assert_close(ours(ids).logits, theirs(ids).logits, ATOL)


def adapted(model, targets, **settings):
    peft = pytest.importorskip("peft")
    torch.manual_seed(5)
    configs = [
        peft.LoraConfig(r=r, lora_alpha=2, target_modules=targets, init_lora_weights=False, **settings) for r in (4, 3)
    ]
    wrapped = peft.get_peft_model(model, configs[0], "first")
    wrapped.add_adapter("second", configs[1])
    return wrapped.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *(("DeepSeek-V3.2", each) for each in PROJECTIONS + OF_INDEXER),
        ("Hy4", "self_attn.gate_proj"),
        ("A.X-K2", "q_gate_proj"),
    ],
)
def test_lora_on_each_projection(device, name, target):
    ours, theirs = (adapted(whole(name, device), [target]) for _ in range(2))
    given, base = prompts(device, 70, 9), whole(name, device)
    assert_same(generate(patch(ours), **given), generate(theirs, **given))
    assert (ours(**given).logits - base(**given).logits)[0].abs().max() > 20 * ATOL


@pytest.mark.parametrize("mode", ["eager", "compiled", "fp8"])
def test_lora_is_switched(device, mode):
    """The model is patched before it gets its adapters."""
    ours, theirs = (
        fp8_pair("DeepSeek-V3", device) if mode == "fp8" else (whole("DeepSeek-V3", device) for _ in range(2))
    )
    models, given, seen = [adapted(patch(ours), PROJECTIONS), adapted(theirs, PROJECTIONS)], prompts(device, 9, 5), []

    of_adapters = {key: each for key, each in models[1].state_dict().items() if "lora_" in key}
    models[0].load_state_dict(of_adapters, strict=False)  # PEFT rounds new ones to the base's fp8

    def change_in_place(model):
        model.base_model.model.model.layers[1].self_attn.kv_b_proj.lora_B["first"].weight.data *= -3

    changes = [
        lambda model: None,
        lambda model: model.set_adapter("second"),
        lambda model: model.base_model.set_adapter(["first", "second"]),
        change_in_place,
        lambda model: model.base_model.disable_adapter_layers(),
        lambda model: model.base_model.enable_adapter_layers(),
    ]
    for change in changes:
        for model in models:
            change(model)
        settings = compiled() if mode == "compiled" else {}
        assert_same(generate(models[0], **given, **settings), want := generate(models[1], **given))
        seen.append(want.logits[0])
        assert len(seen) == 1 or (seen[-1] - seen[-2]).abs().max() > 20 * ATOL
    if mode == "eager":
        models[0].merge_adapter()
        assert_same(generate(models[0], **given), want)


def test_lora_switched_between_compiled_steps():
    ours, theirs = (adapted(whole("DeepSeek-V3"), ["o_proj", "kv_b_proj"]) for _ in range(2))
    ids, caches = (
        prompts("cpu", 5)["input_ids"],
        [transformers.StaticCache(ours.config, 16), transformers.DynamicCache()],
    )
    calls = torch.compile(patch(ours).base_model.model, backend="aot_eager", fullgraph=True), theirs
    for model, cache in zip((ours, theirs), caches, strict=True):
        model(ids, past_key_values=cache)
    for name in ("first", "second", "second", "first"):
        for model in (ours, theirs):
            model.set_adapter(name)
        with torch.no_grad():
            assert_close(
                *(call(ids[:, :1], past_key_values=cache).logits for call, cache in zip(calls, caches, strict=True)),
                ATOL,
            )


def test_lora_that_cannot_work():
    ids = prompts("cpu", 5)["input_ids"]
    with pytest.raises(TypeError, match="o_proj: expected plain LoRA in adapter 'first', got Dora"):
        patch(adapted(whole("DeepSeek-V3"), ["o_proj"], use_dora=True))
    with pytest.raises(ValueError, match="expected no lora_bias"):
        patch(adapted(whole("V3, biases, half-split"), ["o_proj"], lora_bias=True))
    model = patch(adapted(whole("DeepSeek-V3"), ["o_proj"], lora_dropout=0.5))
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"would drop out inputs: call model.eval"):
        model.train()(ids)
    model.eval().set_adapter("second")
    with pytest.raises(RuntimeError, match="attention has no gradient"):
        model(ids, labels=ids).loss.backward()
    with pytest.raises(ValueError, match="expected no forward hook"):
        model(ids, adapter_names=["second"])


@pytest.mark.parametrize("name", ["DeepSeek-V3", "GLM-5"])
def test_a_device_map_that_offloads(device, tmp_path, name):
    (theirs := whole(name, device)).save_pretrained(tmp_path)
    places = {f"model.{key}": device for key in ("embed_tokens", "rotary_emb", "norm", "layers.0")} | {
        "lm_head": device
    }
    places |= {"model.layers.1": "disk"} | {f"model.layers.{at}": "cpu" for at in range(2, len(theirs.model.layers))}
    ours = type(theirs).from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offload", use_kernels=False
    )
    ours.generation_config.eos_token_id, given = None, prompts(device, 40, 7)
    assert_same(generate(patch(ours), **given), want := generate(theirs, **given))
    assert all(each.is_meta for each in ours.model.layers[1].self_attn.parameters())
    assert_same(generate(ours, **given, cache_implementation="static"), want)
    assert_same(generate(unpatch(ours), **given), want)


def test_the_options_reach_the_cache_and_decode(monkeypatch):
    seen, run = [], decode.run
    monkeypatch.setattr(decode, "run", lambda *given: seen.append((given[2].scale, given[4])) or run(*given))
    model = patch(whole("DeepSeek-V3").bfloat16(), format="fp8", scale=0.25, fp8_queries=True, batch_invariant=True)
    model(**prompts("cpu", 3))
    assert seen and all(scale == 0.25 and each.fp8_queries and each.batch_invariant for scale, each in seen)
    with pytest.raises(ValueError, match='fp8_queries: expected format="fp8"'):
        patch(model, fp8_queries=True)
    with pytest.raises(ValueError, match="scale: expected"):
        patch(model, scale=0.5)


@pytest.mark.parametrize("kind", ["plain", "fp8", "LoRA"])
def test_a_layer_from_a_module(device, rng, kind):
    models = fp8_pair("DeepSeek-V3", device) if kind == "fp8" else [whole("DeepSeek-V3", device) for _ in range(2)]
    if kind == "LoRA":
        wrappers = [adapted(each, PROJECTIONS) for each in models]
    ours, theirs = models[0].model.layers[1].self_attn, models[1].cpu().model.layers[1].self_attn
    layer, x = MLALayer.from_module(ours), rng.standard_normal((70, 160), np.float32)

    def check(layer, module):
        cache = layer.new_cache(2)
        got = layer(torch.tensor(x, device=device), cache, BlockManager(cache).advance({0: 70}))
        assert_close(got, Sequence(models[1], module)(x), ATOL)

    check(layer, theirs)
    twin, earlier = copy.deepcopy(layer), copy.deepcopy(theirs)
    getattr(ours.kv_b_proj, "weight_scale_inv" if kind == "fp8" else "weight").data *= -2
    theirs.kv_b_proj.weight.data *= -2
    check(layer, theirs)
    check(twin, earlier)
    if kind == "LoRA":
        wrappers[0].set_adapter("second")
    else:
        ours.o_proj = copy.deepcopy(ours.o_proj)
    with pytest.raises(RuntimeError, match="call from_module again"):
        check(layer, theirs)
    with pytest.raises(TypeError, match="attention: expected an MLA module of transformers, got DeepseekV3Model"):
        MLALayer.from_module(models[0].model)
