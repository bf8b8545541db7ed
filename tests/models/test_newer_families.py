"""Kimi K3 against its formula, and the spellings of the newer families' released checkpoints."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from cupymla import BlockManager, MLALayer
from cupymla.models.geometry import Geometry
from tests import checkpoints
from tests.checkpoints import WINDOW, rewrite_config, whole
from tests.layers.test_families import check, load, theirs, traced
from tests.models import test_checkpoint
from tests.support import Place, assert_close

torch = pytest.importorskip("torch")
copy = test_checkpoint.copy
HOST, FEW_TURNS = Place("cpu"), [(70, 5), (1, 1)]


def random_checkpoint(folder, rng, config, heads, extra):
    """Block 3 of a model with K3's widths of heads and latents."""
    shapes = Geometry(96, heads, 48, 512, 128, 64, 128).shapes(False) | extra
    tensors = {
        name: np.float32(rng.normal(0, 1.7 * shape[1] ** -0.5, shape) if shape[1:] else rng.uniform(0.5, 3, shape))
        for name, shape in shapes.items()
    }
    save_file(
        {f"language_model.model.layers.3.self_attn.{n}": w for n, w in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(config))
    return {name.removesuffix(".weight"): each.astype(np.float64) for name, each in tensors.items()}


def unrotated_mla(w, x, heads, eps, window=None):
    """Expanded attention without RoPE, in float64, with whichever of a gate and sinks the weights have."""

    def norm(values, name):
        return values / np.sqrt(np.square(values).mean(1, keepdims=True) + eps) * w[name]

    q = (norm(x @ w["q_a_proj"].T, "q_a_layernorm") @ w["q_b_proj"].T).reshape(len(x), heads, 192)
    latent, shared = np.split(x @ w["kv_a_proj_with_mqa"].T, [512], 1)
    k, v = np.split((norm(latent, "kv_a_layernorm") @ w["kv_b_proj"].T).reshape(len(x), heads, 256), 2, 2)
    scores = np.einsum("thd,shd->hts", q, np.dstack([k, shared[:, None].repeat(heads, 1)]), optimize=True) / 192**0.5
    behind = np.subtract.outer(*[np.arange(len(x))] * 2)
    weights = np.exp(scores) * ((behind >= 0) & (behind < (window or len(x))))
    totals = weights.sum(2, keepdims=True) + np.exp(w.get("sinks", np.full(heads, -np.inf)))[:, None, None]
    values = np.einsum("hts,shd->thd", weights / totals, v, optimize=True)
    gates = 1 / (1 + np.exp(-(x @ w["g_proj"].T).reshape(len(x), heads, -1)))
    return (values * gates).reshape(len(x), -1) @ w["o_proj"].T


def check_formula(place, folder, x, want):
    layer = MLALayer.from_pretrained(folder, 3, device=place.device)
    manager = BlockManager(cache := layer.new_cache(4))
    for span in np.split(np.arange(len(x)), [80, 81, 84, 160]):
        assert_close(layer(place.put(x[span], "f"), cache, manager.advance({0: len(span)})), want[span], 2e-4)


def test_kimi_k3(place, tmp_path, rng):
    text = {"model_type": "kimi_linear", "num_attention_heads": 96, "mla_use_output_gate": True, "rms_norm_eps": 0.1}
    text |= {
        "linear_attn_config": {"kda_layers": [1, 2, 3]},
        "quantization_config": {"quant_method": "compressed-tensors"},
    }
    config, x = {"model_type": "kimi_k3", "text_config": text}, rng.standard_normal((161, 96))
    weights = random_checkpoint(tmp_path, rng, config, 96, {"g_proj.weight": (96 * 128, 96)})
    check_formula(place, tmp_path, x, unrotated_mla(weights, x, 96, 0.1))
    with pytest.raises(ValueError, match="it is linear_attention"):
        MLALayer.from_pretrained(tmp_path, 2, device=place.device)


@pytest.mark.parametrize(
    ("settings", "gates", "window"),
    [
        ({"gated_mla": True, "gating_type": "headwise"}, 3, None),
        ({"gated_attention_proj_granularity_type": "element_wise"}, 3 * 128, None),
        ({"attention_gate_type": "headwise", "layer_types": ["sliding_attention"] * 4, "sliding_window": 30}, 3, 30),
    ],
)
def test_settings_switch_parts_on_in_any_family(place, tmp_path, rng, settings, gates, window):
    config = {"model_type": "deepseek_v3", "num_attention_heads": 3, "mla_use_nope": True, "learnable_sink": True}
    weights = random_checkpoint(tmp_path, rng, config | settings, 3, {"g_proj.weight": (gates, 96), "sinks": (3,)})
    x = rng.standard_normal((161, 96))
    check_formula(place, tmp_path, x, unrotated_mla(weights, x, 3, 1e-6, window))


def test_a_gate_of_the_other_width(tmp_path, rng):
    random_checkpoint(tmp_path, rng, {"model_type": "kimi_k3", "num_attention_heads": 3}, 3, {"g_proj.weight": (3, 96)})
    with pytest.raises(ValueError, match=r"g_proj.weight: expected shape \(384, 96\)"):
        MLALayer.from_pretrained(tmp_path, 3, device="cpu")


def test_kimi_k3s_gate_in_a_patched_model():
    """transformers has no class for K3, so the gate is added to its Kimi Linear."""
    from cupymla.hf import patch

    ours, plain, ids = whole("Kimi Linear"), whole("Kimi Linear"), torch.arange(80)[None] % 15 + 1
    gate, attention, logits = torch.nn.Linear(160, 5 * 128, bias=False), plain.model.layers[1].self_attn, []
    ours.model.layers[1].self_attn.g_proj, ours.config.mla_use_output_gate = gate, True
    attention.register_forward_pre_hook(
        lambda _, __, given: logits.append(gate(given["hidden_states"])), with_kwargs=True
    )
    attention.o_proj.register_forward_pre_hook(lambda _, given: given[0] * logits.pop().sigmoid())
    assert_close(patch(ours)(ids).logits, plain(ids).logits, 1e-3)


def test_hy4_rotates_neighbours_whatever_transformers_does(copy):
    """Weights for pairs that are halves, moved to be neighbours."""
    folder, order = copy("Hy4"), np.arange(64).reshape(2, 32).T.ravel()
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    widths = {"q_b_proj": 256, "kv_a_proj_with_mqa": 576, "wq_b": 128, "wk": 128, "k_norm": 128}
    for name, each in tensors.items() if config.get("rope_interleave") is False else ():
        if width := widths.get(name.split(".")[-2]):
            last = each.reshape(len(each) // width, width, -1)[:, -64:]
            last[...] = last[:, order]
    save_file(tensors, folder / "model.safetensors")
    rewrite_config(
        folder, lambda config: config | dict.fromkeys(("rope_interleave", "indexer_rope_interleave", "indexer_types"))
    )
    assert any("linear_gate" in name for name in tensors) and any("learnable_sink_param" in name for name in tensors)
    check(HOST, load(folder, range(3), HOST), theirs("Hy4"), FEW_TURNS)


def test_a_patched_hy4_follows_its_class_and_says_so():
    from cupymla.hf import patch

    ours, ids = whole("Hy4"), torch.arange(40)[None] % 15 + 1
    if not hasattr(ours.config, "rope_interleave"):
        pytest.skip("this transformers rotates Hy4's neighbouring channels")
    del ours.config.rope_interleave, ours.config.indexer_rope_interleave
    with pytest.warns(UserWarning, match="rotates the two halves"):
        assert_close(patch(ours)(ids).logits, whole("Hy4")(ids).logits, 1e-3)


def test_dots3_as_released(copy):
    dropped = dict.fromkeys(("per_layer_config", "rope_parameters", "sliding_window"))
    released = {"model_type": "dots3_note", "layer_types": ["full_attention", "sliding_attention", "full_attention"]}
    released |= {"swa_num_attention_heads": 3, "swa_q_lora_rank": 32, "sliding_window_size": WINDOW}
    rewrite_config(folder := copy("dots3"), lambda config: config | dropped | released)
    check(HOST, load(folder, range(3), HOST), theirs("dots3"), FEW_TURNS)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("dots3", {"use_dsa": False, "layer_types": None, "rope_scaling": checkpoints.YARN_WITH_MSCALE}),
        ("Ling 3.0", {"q_lora_rank": 48, "partial_rotary_factor": 0.5}),
        ("Mistral Large 4", {"no_rope_layers": None, "no_rope_layer_interval": 2}),
    ],
)
def test_what_a_config_leaves_to_its_class(tmp_path, name, changes):
    stem, usual = checkpoints.NEWER_MODELS[name]
    (model := checkpoints.sharpened(checkpoints.new_model(stem, usual | changes))).save_pretrained(tmp_path)

    def as_given(config):
        text = config.get("text_config", config)
        text |= {"layer_types": None} | {key: value for key, value in changes.items() if key != "rope_scaling"}
        return config

    rewrite_config(tmp_path, as_given)
    seen = traced(model, 80)
    check(HOST, load(tmp_path, seen, HOST), seen, FEW_TURNS)


def test_sarvam_as_released(copy):
    def released(config):
        rope = config.pop("rope_parameters")
        del rope["rope_type"]
        return config | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope | {"type": "deepseek_yarn"}}

    rewrite_config(folder := copy("Sarvam"), released)
    check(HOST, load(folder, [1], HOST), theirs("Sarvam"), FEW_TURNS)
