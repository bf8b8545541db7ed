"""Every setting and tensor of attention is honoured, on whichever family it turns up, or refused by name."""

import re

import numpy as np
import pytest

from cupymla import MLALayer
from tests import checkpoints
from tests.checkpoints import ORIGINAL, Sequence, rewrite_config, whole
from tests.models import test_checkpoint
from tests.models.test_checkpoint import PREFIX, output, rewrite_tensors
from tests.support import assert_close

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
from cupymla.hf import patch  # noqa: E402

copy = test_checkpoint.copy
X = np.random.default_rng(0).standard_normal((60, 160))
"""What `output` gives a layer."""
IDS = torch.randint(1, 16, (2, 70), generator=torch.Generator().manual_seed(0))


def theirs(name, **attributes):
    sequence = Sequence(*checkpoints.build(name))
    vars(sequence.attention).update(attributes)
    return sequence(X)


def change_config(folder, changes):
    rewrite_config(folder, lambda config: config | changes)
    return folder


def add_tensors(folder, added, prefix=PREFIX):
    rewrite_tensors(folder, lambda tensors: tensors | {prefix + name: each for name, each in added.items()})
    return folder


_MISTRAL = checkpoints.MODELS["Mistral Small 4"][1]["rope_parameters"]
_V3 = checkpoints.MODELS["DeepSeek-V3"][1]["rope_parameters"]
_LONGROPE = checkpoints.MODELS["MiniCPM3"][1]["rope_parameters"]


@pytest.mark.parametrize(
    ("name", "model_type", "changes"),
    [
        ("DeepSeek-V3.2", "glm_moe_dsa", {"indexer_rope_interleave": False}),
        ("GLM-5", "deepseek_v32", {"indexer_rope_interleave": True}),
        ("DeepSeek-V3.2", "deepseek_v3", {}),  # its index_topk makes it sparse
        ("MiniCPM3", "deepseek_v2", {"rope_interleave": False}),
        ("Youtu-LLM", "minicpm3", {"rope_interleave": True}),
        ("Kimi Linear", "deepseek_v3", {"mla_use_nope": True}),
        ("Mistral Small 4", "deepseek_v3", {"rope_parameters": _MISTRAL}),
        (
            "Mistral Small 4",
            "deepseek_v3",
            {"rope_parameters": _V3, "llama_4_scaling": {"beta": 0.3, "original_max_position_embeddings": ORIGINAL}},
        ),
        ("DeepSeek-V3", "deepseek_v3", {"rope_parameters": _V3 | {"rope_type": "deepseek_yarn"}}),
        ("MiniCPM3", "minicpm3", {"rope_parameters": _LONGROPE | {"rope_type": "su"}}),
    ],
)
def test_a_setting_is_followed_on_any_family(copy, name, model_type, changes):
    """One family's weights under another's name, with the settings in which the two differ."""
    assert_close(output(change_config(copy(name), changes | {"model_type": model_type})), theirs(name), 2e-4)


@pytest.mark.parametrize("key", ["mla_scale_q_lora", "mla_scale_kv_lora"])
def test_each_of_longcats_factors_can_be_switched_off(copy, key):
    folder = change_config(copy("LongCat-Flash"), {key: False})
    assert_close(output(folder), theirs("LongCat-Flash", **{key: 1.0}), 2e-4)


@pytest.mark.parametrize("keys", [("mla_scale_q_lora", "mla_scale_kv_lora"), ("apply_mla_qkv_lora_rescale",)])
def test_longcats_factors_on_another_family(copy, keys):
    folder = change_config(copy("LongCat-Flash"), dict.fromkeys(keys, True) | {"model_type": "deepseek_v3"})
    rewrite_tensors(folder, lambda all: {n.replace("0.self_attn.1.", "1.self_attn."): w for n, w in all.items()})
    assert_close(output(folder), theirs("LongCat-Flash"), 2e-4)


def test_any_sparse_family_shares_selections(copy):
    """The shared layer still has the indexer that it was trained with."""
    folder = change_config(copy("DeepSeek-V3.2"), {"index_topk_pattern": "FS"})
    assert [MLALayer.from_pretrained(folder, index, device="cpu").needs_selection for index in (0, 1)] == [False, True]


@pytest.mark.parametrize(
    "sharing", [{"indexer_types": ["full"]}, {"indexer_types": None, "index_topk_freq": 4, "index_skip_topk_offset": 1}]
)
def test_a_draft_layer_has_its_own_indexer(copy, sharing):
    folder = change_config(copy("GLM-5"), {"num_hidden_layers": 1, "num_nextn_predict_layers": 1} | sharing)
    assert_close(output(folder), theirs("GLM-5"), 2e-4)


REFUSED = [
    ({"mla_use_output_gate": True}, "g_proj.weight, which mla_use_output_gate calls for"),
    ({"gated_mla": True}, "g_proj.weight, which gated_mla calls for"),
    ({"attention_gate_type": "headwise"}, "g_proj.weight, which attention_gate_type calls for"),
    ({"gated_mla": True, "gating_type": "blockwise"}, "gating_type .* got 'blockwise'"),
    ({"learnable_sink": True}, "sinks, which learnable_sink calls for"),
    ({"sliding_window": 16}, "sliding_window .* a sliding window"),
    ({"attention_chunk_size": 16}, "attention_chunk_size"),
    ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types .* 'sliding_attention' for layer 1"),
    ({"layer_types": ["full_attention", "indexed_attention"]}, "layer_types .* no index_topk"),
    ({"is_causal": False}, "is_causal"),
    ({"index_topk": 8}, "indexer.wq_b.weight, which index_topk calls for"),
    ({"index_kpool": 4}, "index_topk .* a multiple of index_kpool"),
    ({"index_kpool": 4, "index_topk": 8}, "index_kpool .* not supported with RoPE"),
    ({"dsa_config": {"index_topk": 8}}, "dsa_config"),
    ({"no_rope_layers": [1]}, "no_rope_layers .* for layer 1"),
    ({"no_rope_layers": [1, 0]}, "kv_a_proj_with_mqa.weight: expected shape .* qk_rope_head_dim=0"),
    ({"kv_source_layers": [0, 0]}, r"nothing reads .*1\.self_attn\.kv_a_layernorm"),
    ({"kv_source_layers": [0, 2, 2]}, "kv_source_layers .* nearest earlier layer .* got 2"),
    ({"ssmax_scaling": True}, "ssmax_scaling"),
    ({"rotary_pct": 0.5}, "rotary_pct"),
    ({"rotary_emb_base": 5e5}, "rotary_emb_base"),
    ({"rope_parameters": _V3 | {"mrope_section": [8, 12, 12]}}, "mrope_section .* multimodal RoPE"),
    ({"rope_parameters": _V3 | {"rope_dim": 32}}, "rope_dim"),
    ({"rope_parameters": _V3 | {"long_mscale": 1.2}}, "long_mscale"),
    ({"rope_parameters": {"sliding_attention": _V3}}, "rope_parameters: .* one for each of .*sliding_attention"),
]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *REFUSED,
        ({"per_layer_config": {"1": {"sliding_window": 16}}}, "sliding_window .* a sliding window"),
        ({"per_layer_config": {"last": {}}}, "per_layer_config"),
        ({"lerope": True}, "rotary_emb.alpha or lerope.alpha, which lerope calls for"),
        ({"num_hidden_layers": 1, "mtp_layer_types": ["sliding_attention"]}, "mtp_layer_types .* 'sliding_attention'"),
        ({"model_type": "kimi_linear", "mla_use_nope": False}, "mla_use_nope"),
        ({"model_type": "hy_v4_vl_text"}, "'hy_v4_vl_text' .* needs multimodal RoPE"),
        ({"model_type": "kimi_k31", "text_config": {"model_type": "kimi_linear"}}, "'kimi_k31' .* needs an indexer"),
        *(
            ({"model_type": name}, f"'{name}' .* needs .*an implementation in transformers")
            for name in ("deepseek_v41", "hy_v4_flash", "pangu_ultra_moe")
        ),
        (
            {"model_type": "deepseek_v4", "layer_types": []},
            "layer_types in config.json: expected an entry for layer",
        ),
        ({"model_type": None, "architectures": ["LlamaForCausalLM"]}, "no model_type.*LlamaForCausalLM"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(copy, changes, message):
    with pytest.raises(ValueError, match=message):
        output(change_config(copy(), changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"mla_use_output_gate": False, "is_causal": True, "index_kpool": 1, "sliding_window": None, "unheard_of": 3},
        {"sliding_window": 16, "use_sliding_window": False},
        {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
        {"sliding_window": 40 * ORIGINAL},
        {"kv_lora_rank": 512.0, "rotary_emb_base": 1e4},
    ],
)
def test_settings_that_ask_for_nothing(copy, changes):
    assert_close(output(change_config(copy(), changes)), theirs("DeepSeek-V3"), 2e-4)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("DeepSeek-V3", "kv_lora_rank", 512.9),
        ("DeepSeek-V3", "num_attention_heads", 5.5),
        ("DeepSeek-V3.2", "index_topk", 24.5),
        ("DeepSeek-V3.2", "index_n_heads", 32.5),
        ("GLM-5", "num_hidden_layers", 2.5),
        ("DeepSeek-V3", "rope_theta", 1),
        ("DeepSeek-V3", "rope_theta", 10**400),
        ("Youtu-LLM", "rope_theta", 1e-300),
        ("DeepSeek-V3", "factor", 10**400),
        ("DeepSeek-V3", "beta_fast", 1e-320),
        ("DeepSeek-V3", "mscale_all_dim", 1e30),
        ("DeepSeek-V3", "original_max_position_embeddings", 47.5),
        ("Mistral Small 4", "original_max_position_embeddings", 2**40),
        ("MiniCPM3", "original_max_position_embeddings", 1),
        ("MiniCPM3", "long_factor", [float("inf")] * 16),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_number_out_of_range_is_refused_by_name(copy, name, key, value):
    def change(config):
        (config if key in config else config["rope_parameters"])[key] = value
        return config

    rewrite_config(folder := copy(name), change)
    with pytest.raises(ValueError, match=key):
        output(folder)


@pytest.mark.parametrize(
    "name",
    ["sinks", "q_norm.weight", "o_proj.bias", "q_proj.weight", "o_proj.weight_scale", "indexer.wk.weight"],
)
def test_a_tensor_that_nothing_reads_is_refused_in_its_layer_alone(saved, copy, name):
    folder = add_tensors(copy(), {name: torch.ones(160)})
    with pytest.raises(ValueError, match=re.escape(f"nothing reads {PREFIX}{name}")):
        output(folder)
    assert_close(output(folder, 0), output(saved("DeepSeek-V3"), 0))


def test_a_tensor_between_longcats_two_modules(copy):
    folder = add_tensors(copy("LongCat-Flash"), {"mix": torch.ones(2)}, "model.layers.0.self_attn.")
    with pytest.raises(ValueError, match=r"nothing reads model.layers.0.self_attn.mix"):
        output(folder)


def test_harmless_buffers(copy):
    names = "rotary_emb.inv_freq", "rotary_emb.cos_cached", "o_proj.input_scale", "v_scale", "attn.q_scale"
    added = {name: torch.rand(3) for name in names} | {"k_zero_point": torch.zeros(1)}
    assert_close(output(add_tensors(copy(), added)), theirs("DeepSeek-V3"), 2e-4)


def configured(name, changes):
    model = whole(name)
    for key, value in changes.items():
        setattr(model.config, key, value)
    return model


@pytest.mark.parametrize(("changes", "message"), REFUSED)
def test_patch_refuses_the_same_settings(changes, message):
    with pytest.raises(ValueError, match=message):
        patch(configured("DeepSeek-V3", changes))


@pytest.mark.parametrize("patched_first", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda module: module.add_module("g_proj", torch.nn.Linear(160, 640)), r"self_attn\.g_proj.* an output gate"),
        (lambda module: module.register_parameter("sinks", torch.nn.Parameter(torch.ones(5))), r"self_attn\.sinks"),
        (lambda module: module.o_proj.register_buffer("weight_scale", torch.ones(1)), r"o_proj\.weight_scale"),
        (lambda module: setattr(module.kv_b_proj, "bias", torch.nn.Parameter(torch.ones(1280))), r"kv_b_proj\.bias"),
        (lambda module: setattr(module.kv_a_layernorm, "variance_epsilon", 0.1), "kv_a_layernorm: .* epsilon"),
    ],
)
def test_patch_refuses_what_it_would_not_read(change, message, patched_first):
    model = patch(whole("DeepSeek-V3")) if patched_first else whole("DeepSeek-V3")
    change(model.model.layers[1].self_attn)
    with pytest.raises(ValueError, match=message):
        model(IDS) if patched_first else patch(model)


def test_patch_refuses_selections_that_the_model_does_not_pass_on():
    with pytest.raises(ValueError, match=r"index_topk_pattern makes layers.1.self_attn share a selection"):
        patch(configured("DeepSeek-V3.2", {"index_topk_pattern": "FS"}))


def test_patch_follows_the_indexers_flag():
    ours = configured("DeepSeek-V3.2", {"indexer_rope_interleave": True})
    settings = {key: value for key, value in ours.config.to_dict().items() if key != "model_type"}
    glm = transformers.GlmMoeDsaForCausalLM(transformers.GlmMoeDsaConfig(**settings, attn_implementation="eager"))
    glm.load_state_dict(ours.state_dict())
    assert_close(patch(ours)(IDS).logits, glm.eval().requires_grad_(False)(IDS).logits, 1e-3)


def test_patch_follows_mla_use_nope():
    unrotated = whole("Youtu-LLM")
    unrotated.model.rotary_emb.inv_freq.zero_()
    assert_close(patch(configured("Youtu-LLM", {"mla_use_nope": True}))(IDS).logits, unrotated(IDS).logits, 1e-3)


def test_patch_follows_queries_that_grow_with_the_given_positions():
    ours = configured("Youtu-LLM", {"llama_4_scaling": {"beta": 0.3, "original_max_position_embeddings": 16}})
    scaled, positions = whole("Youtu-LLM"), 30 + torch.arange(70)[None]
    factors = 1 + 0.3 * torch.log1p(positions // 16)[..., None]
    for layer in scaled.model.layers:
        layer.self_attn.q_b_proj.register_forward_hook(lambda module, arguments, q: q * factors)
    assert_close(*(model(IDS, position_ids=positions).logits for model in (patch(ours), scaled)), 1e-3)


def test_patch_takes_none_for_rope_interleave_as_the_model_does():
    ours, plain = (configured("DeepSeek-V3", {"rope_interleave": None}) for _ in "12")
    assert_close(patch(ours)(IDS).logits, plain(IDS).logits, 1e-3)


@pytest.mark.parametrize("method", ["compressed-tensors", "awq", "mxfp4"])
def test_patch_takes_a_model_whose_attention_is_not_quantised(method):
    ours = configured("DeepSeek-V3", {"quantization_config": {"quant_method": method}})
    assert_close(patch(ours)(IDS).logits, whole("DeepSeek-V3")(IDS).logits, 1e-3)


@pytest.mark.parametrize(("format", "scale"), [("fp8", 0.02), (None, 1)])
def test_patch_takes_a_calibrated_scale(format, scale):
    model = whole("DeepSeek-V3")
    model.model.layers[1].self_attn.register_buffer("k_scale", torch.tensor(0.02))
    patch(model, format=format)
    scales = [layer.self_attn.forward.bind().traits.rows.parts[0][1]["scale"] for layer in model.model.layers]
    assert scales == pytest.approx([1, scale])
