"""Checkpoints as people have them, and those that must be refused."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from cupymla import BlockManager, MLALayer
from tests import checkpoints
from tests.checkpoints import rewrite_config
from tests.support import assert_close

PREFIX = "model.layers.1.self_attn."


def output(source, index=1, **settings):
    layer = MLALayer.from_pretrained(source, index, device="cpu", **settings)
    cache, x = layer.new_cache(2), np.random.default_rng(0).standard_normal((60, 160)).astype(layer.dtype)
    return layer(x, cache, BlockManager(cache).advance({0: 60}))


@pytest.fixture
def copy(saved, tmp_path):
    return lambda name="DeepSeek-V3": shutil.copytree(saved(name), tmp_path / "copy")


def rewrite_tensors(folder, change):
    from safetensors.torch import load_file, save_file

    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")


def old_spelling(config):
    rotary = config.pop("rope_parameters")
    theta, kind = rotary.pop("rope_theta"), rotary.pop("rope_type")
    rotary.pop("type", None)
    return config | {"rope_theta": theta, "rope_scaling": None if kind == "default" else rotary | {"type": kind}}


@pytest.mark.parametrize("name", ["DeepSeek-V2-Lite", "Kimi K2", "GLM-4.7-Flash", "MiniCPM3", "Mistral Small 4"])
def test_the_old_spelling_of_rotary_settings(saved, copy, name):
    rewrite_config(folder := copy(name), old_spelling)
    assert_close(output(folder), output(saved(name)))


def with_nulls(config):
    config["rope_parameters"] |= dict.fromkeys(("attention_factor", "beta_fast", "truncate", "type", "factor"))
    absent = "rope_scaling", "rope_theta", "quantization_config", "text_config", "attention_bias", "rope_interleave"
    return config | dict.fromkeys((*absent, "v_head_dim", "qk_nope_head_dim", "kv_lora_rank", "dtype", "layer_types"))


@pytest.mark.parametrize(
    "text",
    [
        lambda config: "\ufeff" + json.dumps(config, indent=2).replace("\n", "\r\n"),
        lambda config: json.dumps(with_nulls(config)),
        lambda config: json.dumps(
            {"model_type": "kimi_k25", "hidden_size": 7, "text_config": config | {"model_type": "kimi_k2"}}
        ),
    ],
    ids=["mark and CRLF", "nulls", "nested"],
)
def test_config_as_people_save_it(saved, copy, text):
    path = copy() / "config.json"
    path.write_bytes(text(json.loads(path.read_text())).encode())
    assert_close(output(str(path.parent)), output(saved("DeepSeek-V3")))


@pytest.mark.parametrize("root", ["", "language_model.model.", "model.language_model."])
def test_a_language_model_within_another(saved, copy, root):
    rewrite_tensors(
        folder := copy(), lambda all: {root + name.removeprefix("model."): each for name, each in all.items()}
    )
    assert_close(output(folder), output(saved("DeepSeek-V3")))


@pytest.mark.parametrize(("name", "scale"), [("DeepSeek-V2-Lite", 0.114721), ("DeepSeek-V3", 0.135234)])
def test_softmax_scale(saved, name, scale):
    assert MLALayer.from_pretrained(saved(name), device="cpu").scale == pytest.approx(scale, abs=1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_dtype_follows_the_checkpoint(saved, copy, dtype):
    torch = pytest.importorskip("torch")
    rewrite_tensors(
        folder := copy(), lambda all: {n: w.to(getattr(torch, dtype)) if w.ndim > 1 else w for n, w in all.items()}
    )
    layer = MLALayer.from_pretrained(folder, device="cpu")
    assert layer.dtype == layer.new_cache(1).format == layer.new_cache(1, format="fp8").dtype == dtype
    assert_close(output(folder), output(saved("DeepSeek-V3"), dtype=dtype))


def test_fp8_with_block_scales(copy, tmp_path):
    """Every block has a scale of its own, and the last of a row or column is short."""
    torch, folder = pytest.importorskip("torch"), copy()
    plain, dequantised = shutil.copytree(folder, tmp_path / "plain"), {}

    def to_fp8(tensors):
        for name in [name for name, each in tensors.items() if name.startswith(PREFIX) and each.ndim == 2]:
            rows, columns = tensors[name].shape
            scales = 2 ** torch.empty(-(-rows // 128), -(-columns // 128)).uniform_(-8, -5)
            spread = torch.kron(scales, torch.ones(128, 128))[:rows, :columns]
            tensors[name], tensors[f"{name}_scale_inv"] = (tensors[name] / spread).to(torch.float8_e4m3fn), scales
            dequantised[name] = tensors[name].float() * spread
        return tensors

    rewrite_tensors(folder, to_fp8)
    rewrite_config(
        folder,
        lambda config: config | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
    )
    rewrite_tensors(plain, lambda tensors: tensors | dequantised)
    assert output(folder).dtype == "bfloat16"
    assert_close(output(folder, dtype="float32"), output(plain))
    rewrite_tensors(folder, lambda tensors: tensors | {f"{PREFIX}o_proj.weight_scale_inv": torch.ones(1, 2)})
    with pytest.raises(ValueError, match=r"o_proj.weight_scale_inv: expected shape \(2, 5\)"):
        output(folder)
    rewrite_tensors(folder, lambda tensors: {name: each for name, each in tensors.items() if "scale_inv" not in name})
    with pytest.raises(ValueError, match=r"no tensor .*weight_scale_inv"):
        output(folder)


@pytest.fixture
def sharded(tmp_path):
    """The folder, and the shards that hold attention module 1."""
    checkpoints.build("DeepSeek-V3")[0].save_pretrained(tmp_path, max_shard_size="500KB")
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {file for name, file in files.items() if name.startswith(PREFIX)}
    assert 1 < len(needed) < len(set(files.values()))
    return tmp_path, needed


def test_only_the_layers_shards_are_needed(saved, sharded):
    folder, needed = sharded
    for path in folder.glob("*.safetensors"):
        path.name in needed or path.unlink()
    assert_close(output(folder), output(saved("DeepSeek-V3")))
    (folder / (lost := min(needed))).unlink()
    with pytest.raises(FileNotFoundError, match=lost):
        output(folder)


def test_a_hub_id_fetches_only_what_it_needs(saved, sharded, monkeypatch):
    import huggingface_hub

    (folder, needed), fetched = sharded, set()

    def download(repository, file, revision):
        assert revision == "v1"
        if repository != "someone/model" or not (folder / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError("404")
        fetched.add(file)
        return folder / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_close(output("someone/model", revision="v1"), output(saved("DeepSeek-V3")))
    assert fetched == {"config.json", "model.safetensors.index.json", *needed}
    with pytest.raises(ValueError, match="someone/else is no folder, and the hub gives no config"):
        output("someone/else", revision="v1")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama", "kv_lora_rank": None}, "'llama' is not an MLA model"),
        ({"model_type": "next_years_mla"}, "'next_years_mla' is an MLA family that is not supported"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type .* got 'dynamic'"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "short_factor .* 32 positive numbers"),
        ({"rope_parameters": {"rope_theta": "big"}}, "rope_theta .* got 'big'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"attention_bias": True}, r"no tensor .*\.bias"),
        ({"num_attention_heads": 4}, r"weight: expected shape"),
        ({"num_attention_heads": None}, "num_attention_heads"),
        ({"text_config": []}, "text_config"),
    ],
)
def test_a_config_is_refused_by_name(copy, changes, message):
    rewrite_config(folder := copy(), lambda config: config | changes)
    with pytest.raises(ValueError, match=message):
        output(folder)


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda content: content[:-1], r"model.safetensors is truncated"),
        ("model.safetensors", lambda content: content[:5], r"model.safetensors is truncated"),
        ("model.safetensors", lambda content: POINTER, r"model.safetensors is a Git LFS pointer"),
        ("model.safetensors", None, r"no model.safetensors.index.json, nor a model.safetensors"),
        ("config.json", lambda content: content[:-9], r"config.json is not valid JSON"),
        ("config.json", lambda content: b"[]", r"config.json: expected a JSON object"),
        ("config.json", None, r"has no config.json"),
    ],
)
def test_a_damaged_file_is_refused_by_name(copy, file, damage, message):
    path = copy() / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(ValueError, match=message):
        output(path.parent)


def test_a_missing_or_integer_tensor_is_refused_by_name(copy):
    folder, name = copy(), f"{PREFIX}kv_b_proj.weight"
    rewrite_tensors(folder, lambda tensors: tensors | {name: tensors[name].char()})
    with pytest.raises(ValueError, match=f"{name}: .* got I8"):
        output(folder)
    rewrite_tensors(folder, lambda tensors: {key: each for key, each in tensors.items() if key != name})
    with pytest.raises(ValueError, match=f"no tensor {name}"):
        output(folder)


def test_shards_stay_inside_the_checkpoint(sharded):
    (sharded[0] / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(ValueError, match="shards inside the checkpoint"):
        output(sharded[0])


def test_bad_arguments(saved, tmp_path):
    for source, settings, message in (
        (saved("Kimi Linear"), {"layer": 0}, "layer: expected an MLA layer, got 0"),
        (saved("LongCat-Flash"), {"layer": 2}, "layer: expected 0 to 1"),
        (saved("Youtu-LLM"), {"layer": -1}, "layer"),
        (saved("Youtu-LLM"), {"dtype": "int8"}, "dtype"),
        (saved("Youtu-LLM"), {"int8": True}, "int8"),
        (saved("Youtu-LLM") / "config.json", {}, "path_or_hub_id"),
        (tmp_path / "nothing", {}, "path_or_hub_id"),
        (None, {}, "path_or_hub_id"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            MLALayer.from_pretrained(source, device="cpu", **settings)


def test_loading_needs_no_torch(saved):
    program = "import sys, cupymla; cupymla.MLALayer.from_pretrained(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, saved("DeepSeek-V3")], check=True)
