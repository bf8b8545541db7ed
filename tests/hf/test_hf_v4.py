"""DeepSeek-V4 against transformers: its checkpoints in each spelling, and the patched model."""

import copy
import functools

import numpy as np
import pytest
from safetensors.numpy import save_file

import cupymla
from cupymla import MLALayer
from cupymla.models.config import Config
from tests import checkpoints, v4
from tests.support import Place, assert_close

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
hf = pytest.importorskip("cupymla.hf")
TOKENS = torch.randint(1, 64, (2, 300), generator=torch.Generator().manual_seed(0))
CLOSE, CPU = 2e-3, Place("cpu")


@functools.cache
def _model(top_k=v4.CONFIG["index_topk"]):
    """Its attention has the weights of `v4.tensors_of`, as transformers itself renames them."""
    small = {"vocab_size": 64, "moe_intermediate_size": 16, "n_routed_experts": 4, "num_experts_per_tok": 2}
    settings = copy.deepcopy(v4.CONFIG) | small | {"index_topk": top_k, "mlp_layer_types": ["moe"] * 3}
    torch.manual_seed(0)
    config = transformers.DeepseekV4Config(**settings, eos_token_id=None, pad_token_id=0, attn_implementation="eager")
    made = transformers.DeepseekV4ForCausalLM(config)
    tensors = {name: each for name, each in made.state_dict().items() if ".self_attn." not in name}
    tensors["model.embed_tokens.weight"].normal_()
    tensors["lm_head.weight"].normal_(std=0.1)
    for index, ratio in enumerate(v4.RATIOS):
        tensors |= {
            f"model.layers.{index}.attn.{name}": torch.tensor(each) for name, each in v4.tensors_of(ratio).items()
        }
    model, report = type(made).from_pretrained(None, config=config, state_dict=tensors, output_loading_info=True)
    assert not [name for name in (*report["missing_keys"], *report["unexpected_keys"]) if "attn." in name]
    return model.eval().requires_grad_(False)


def model_on(place):
    return copy.deepcopy(_model()).to(place.device)


@functools.cache
def seen_by_attention(length=300, top_k=v4.CONFIG["index_topk"]):
    """Each layer's input and output in transformers."""
    found, model = [], _model(top_k)

    def note(module, arguments, keywords, output):
        found.append(([*arguments, keywords.get("hidden_states")][0][0].numpy(), output[0][0].numpy()))

    hooks = [each.self_attn.register_forward_hook(note, with_kwargs=True) for each in model.model.layers]
    model(torch.randint(64, (1, length), generator=torch.Generator().manual_seed(0)))
    for hook in hooks:
        hook.remove()
    return found


@pytest.mark.parametrize("spelling", ["DeepSeek's", "saved", "in memory", "module"])
def test_each_kind_of_layer_in_each_spelling(place, tmp_path, spelling):
    if spelling == "DeepSeek's":
        v4.write(tmp_path)
    elif spelling != "module":
        _model().save_pretrained(tmp_path)
    if spelling == "in memory":
        save_file({name: each.numpy() for name, each in _model().state_dict().items()}, tmp_path / "model.safetensors")
    for index, (x, want) in enumerate(seen_by_attention()):
        if spelling == "module":
            layer = MLALayer.from_module(model_on(place).model.layers[index].self_attn)
        else:
            layer = MLALayer.from_pretrained(tmp_path, index, device=place.device)
        assert_close(v4.run(layer, place, x, [130, 131]), want, 3e-4)


def test_a_sequence_that_overflows_the_real_selection(place):
    """Where two scores at the selection's edge are within rounding of each other, either row may be taken."""
    (x, want), layer = seen_by_attention(2300, 512)[1], v4.v4_layer(4, place.device, index_topk=512)
    errors = np.abs(v4.run(layer, place, x, [2200], 256) - want).max(1)
    assert errors.max() < 0.1 and (errors > 1e-3).sum() <= 2
    assert np.abs(v4.run(v4.v4_layer(4, place.device, index_topk=600), place, x, [], 256) - want)[2200:].max() > 0.1


@pytest.mark.parametrize("weights", [None, "fp8"])
def test_the_published_fp8_checkpoint(place, tmp_path, weights):
    products = []

    def quantised(tensors):
        products.append(dict(tensors))
        for name in (f"{each}.weight" for each in v4.IN_FP8 if f"{each}.weight" in tensors):
            tensors[name], tensors[name.replace(".weight", ".scale")], products[-1][name] = v4.in_fp8(tensors[name])
        return tensors

    quantisation = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    v4.write(tmp_path, quantised, quantization_config=quantisation)
    x = seen_by_attention()[0][0][:140]
    for index, ratio in enumerate([*v4.RATIOS, 0]):  # the last is the draft layer
        layer = MLALayer.from_pretrained(tmp_path, index, dtype="float32", device=place.device, weights=weights)
        assert_close(v4.run(layer, place, x, [135]), v4.plain(products[index], ratio, x), 3e-4)
    assert MLALayer.from_pretrained(tmp_path, 1, device="cpu", weights=weights).dtype == "bfloat16"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"compress_ratios": [0, 2, 128]}, r"compress_ratios in config.json: expected one of \[0, 4, 128\]"),
        ({"compress_ratios": [0]}, "expected an entry for layer 1"),
        ({"compress_ratios": [0, 128, 128]}, "nothing reads .*indexer"),
        ({"compress_ratios": [0, 0, 0]}, "nothing reads .*compressor"),
        ({"compress_rate_csa": 8}, "position_bias: expected shape"),
        ({"o_lora_rank": 64}, "o_a_proj.weight: expected shape"),
        ({"num_key_value_heads": 2}, "num_key_value_heads"),
        ({"qk_rope_head_dim": 256}, "qk_rope_head_dim"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mla_use_nope": True}, "mla_use_nope"),
        ({"kv_source_layer_ids": [0]}, "V4.1"),
        ({"attn_logit_softcapping": 30}, "soft cap"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_type"),
        ({"rope_scaling": v4.CONFIG["rope_scaling"] | {"mscale_all_dim": 1}}, "mscale_all_dim"),
    ],
    ids=str,
)
def test_settings_that_are_refused(tmp_path, settings, words):
    checkpoints.rewrite_config(v4.write(tmp_path), lambda config: config | settings)
    with pytest.raises(ValueError, match=words):
        MLALayer.from_pretrained(tmp_path, 1, device="cpu")


def test_what_does_not_take_it_says_so(tmp_path):
    torch_ops = pytest.importorskip("cupymla.torch_ops")
    with pytest.raises(ValueError, match="int8: expected None"):
        MLALayer.from_pretrained(v4.write(tmp_path), device="cpu", int8="all")
    with pytest.raises(ValueError, match="torch_ops has no caches for DeepSeek-V4"):
        torch_ops.MLALayer.from_pretrained(tmp_path, device="cpu")
    model = hf.patch(model_on(CPU))
    with pytest.raises(ValueError, match="expected a DynamicCache"):
        model(TOKENS, past_key_values=transformers.cache_utils.Cache([transformers.StaticLayer(400)] * 3))
    with pytest.raises(ValueError, match="use a Step"):
        model.init_continuous_batching()


@functools.cache
def logits():
    return _model()(TOKENS).logits


def test_a_patched_model_in_one_call_and_in_several(place):
    model, tokens = hf.patch(model_on(place)), TOKENS.to(place.device)
    assert logits().std() > 0.3
    assert_close(model(tokens, use_cache=False).logits, logits(), CLOSE)
    cache = transformers.DynamicCache(config=model.config)
    for first, end in ((0, 3), (3, 127), (127, 128), (128, 250), (250, 300)):
        cache = copy.deepcopy(cache)
        assert_close(model(tokens[:, first:end], past_key_values=cache).logits, logits()[:, first:end], CLOSE)
    with pytest.raises(ValueError, match="only the last 64 tokens"):
        cache.crop(-65)
    cache.crop(-64)
    assert_close(model(tokens[:, 236:], past_key_values=cache).logits, logits()[:, 236:], CLOSE)
    assert_close(hf.unpatch(model)(tokens).logits, logits(), CLOSE)


def test_a_long_call_that_fails_adds_nothing(place):
    model, tokens = hf.patch(model_on(place)), TOKENS.to(place.device)
    model(tokens[:, :100], past_key_values=(cache := transformers.DynamicCache(config=model.config)))
    hook = model.model.norm.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(tokens.flip(1), past_key_values=cache)
    hook.remove()
    assert_close(model(tokens[:, 100:], past_key_values=cache).logits, logits()[:, 100:], CLOSE)


@pytest.mark.parametrize("beams", [1, 2])
def test_generate_gives_a_padded_row_the_tokens_that_it_gets_alone(place, beams):
    """Some versions of transformers pool the padding into groups, so the reference has none. Nor has it a cache."""
    model, mask = hf.patch(model_on(place)), torch.arange(124) >= torch.tensor([[0], [3]])
    inputs, settings = (TOKENS[:, :124] * mask).to(place.device), {"max_new_tokens": 9, "num_beams": beams}
    got = model.generate(inputs, attention_mask=mask.to(place.device), **settings)[:, 124:]
    want = [
        _model().generate(row[None], use_cache=False, **settings)[0, -9:] for row in (TOKENS[0, :124], TOKENS[1, 3:124])
    ]
    assert got.tolist() == [each.tolist() for each in want]
    assert_close(
        model(inputs, attention_mask=mask.to(place.device)).logits[1, 3:], _model()(TOKENS[1:, 3:124]).logits[0], CLOSE
    )


def test_a_patched_model_on_a_step(place):
    model = hf.patch(model_on(place))
    manager = cupymla.BlockManager(*(caches := hf.new_caches(model, 4, 256, num_states=4, rollback=8)))
    for first, end in ((0, 200), (200, 204)):
        step = manager.advance({0: end - first, 1: end - first})
        got = model(TOKENS[:, first:end].reshape(1, -1).to(place.device), step=step, caches=caches).logits
        assert_close(got.view(2, end - first, -1), logits()[:, first:end], CLOSE)


@pytest.mark.parametrize(("dtype", "format"), [("bfloat16", None), ("float16", None), ("bfloat16", "fp8_v4")])
def test_a_model_that_is_loaded_in_16_bits(place, tmp_path, dtype, format):
    _model(128).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype).to(place.device)
    if model.model.layers[0].input_layernorm(model.lm_head.weight).dtype != model.dtype:
        model.to(model.dtype)  # older versions keep norms in float32, whose outputs their own layers then refuse
    with torch.no_grad():
        got, want = hf.patch(model, format=format)(TOKENS.to(place.device)).logits.cpu(), _model(128)(TOKENS).logits
    assert (got - want).square().mean() < (0.3 if format else 0.1) ** 2 * want.square().mean()


def test_fp8_modules_and_lora_are_read_in_place(place):
    from transformers.integrations.finegrained_fp8 import FP8GroupedLinear, FP8Linear

    peft = pytest.importorskip("peft")
    plain = model_on(place)
    model = copy.deepcopy(plain)
    for ours, theirs in zip(model.model.layers, plain.model.layers, strict=True):
        for name in ("q_a_proj", "q_b_proj", "kv_proj", "o_a_proj", "o_b_proj"):
            weight = getattr(theirs.self_attn, name).weight
            made = (functools.partial(FP8GroupedLinear, n_groups=2) if name == "o_a_proj" else FP8Linear)(
                *weight.shape[::-1], block_size=(128, 128)
            )
            made.weight.data, made.weight_scale_inv.data = checkpoints.in_fp8(weight, (128, 128))
            setattr(ours.self_attn, name, made)
    model.config.dtype, tokens = torch.float32, TOKENS[:1, :140].to(place.device)
    with torch.no_grad():
        assert_close(hf.patch(model.eval())(tokens).logits, before := plain(tokens).logits, CLOSE)
        lora = peft.LoraConfig(target_modules=["kv_proj", "q_b_proj", "o_b_proj"], init_lora_weights=False)
        want = (adapted := peft.get_peft_model(plain, lora).eval())(tokens).logits
        assert_close(hf.patch(adapted)(tokens).logits, want, CLOSE)
    assert (want - before).abs().max() > 100 * CLOSE


def test_the_models_own_formats_and_rounded_index_queries(place):
    model = copy.deepcopy(_model(128)).to(place.device)
    with pytest.raises(ValueError, match="fp8_queries: expected False, since the index_format is float32"):
        hf.patch(model, fp8_queries=True)
    hf.patch(model, index_format="fp8_index", fp8_queries=True)  # all rows are selected, so nothing changes
    assert_close(model(TOKENS.to(place.device)).logits, _model(128)(TOKENS).logits, CLOSE)
    assert hf.new_caches(model, 2)[1].index_keys.format == "fp8_index"
    with pytest.raises(ValueError, match="page_size: expected a multiple of the 4"):
        hf.new_caches(model, 2, 6)


@pytest.mark.parametrize("owner", ["rotary_emb", "layers.2.self_attn.compressor.rotary_emb"])
def test_frequencies_that_the_config_does_not_give_are_refused(owner):
    model = model_on(CPU)
    model.model.get_submodule(owner).compress_inv_freq.mul_(0.25)
    with pytest.raises(ValueError, match="RoPE frequencies"):
        hf.patch(model)


def test_settings_are_read_as_transformers_reads_them(tmp_path):
    """It ignores an original length outside RoPE's settings, and has a default for the kinds of layer."""
    changes = {"original_max_position_embeddings": 64, "compress_ratios": None}
    checkpoints.rewrite_config(v4.write(tmp_path), lambda config: config | changes)
    kinds = transformers.DeepseekV4Config(num_hidden_layers=8).layer_types
    ours = [Config({"model_type": "deepseek_v4"}, layer).compressed.compress_ratio for layer in range(8)]
    assert ours == [{"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}[each] for each in kinds]
    x, want = seen_by_attention()[2]
    assert_close(v4.run(MLALayer.from_pretrained(tmp_path, 2, device="cpu"), CPU, x), want, 3e-4)
    assert "compress_ratio 0" in repr(MLALayer.from_pretrained(tmp_path, 3, device="cpu"))
