"""Checkpoints as they are published: their names, files and quantisations, and the hub."""

import functools
import hashlib
import http.server
import json
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

from cupymla import BlockManager, MLALayer
from tests import checkpoints
from tests.checkpoints import Sequence
from tests.models import test_checkpoint
from tests.models.test_checkpoint import PREFIX, output, rewrite_tensors
from tests.models.test_settings import X, add_tensors, change_config, theirs, torch, transformers
from tests.support import assert_close, rms

copy, sharded = test_checkpoint.copy, test_checkpoint.sharded


def groups(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


def blocks(*sizes):
    return {"quant_method": "fp8", "weight_block_size": list(sizes)}


@pytest.mark.parametrize(
    ("quantisation", "block", "suffix", "store"),
    [
        ({"quant_method": "fp8"}, (None, None), "weight_scale", lambda scales: scales.reshape(())),
        (groups(strategy="tensor"), (None, None), "weight_scale", lambda scales: scales.reshape(1)),
        (blocks(128, 128), (None, None), "weight_scale_inv", lambda scales: scales.reshape(())),
        (groups(strategy="channel"), (1, None), "weight_scale", lambda scales: scales.bfloat16()),
        ({"quant_method": "quark"}, (1, None), "weight_scale", lambda scales: scales.flatten()),
        (groups(strategy="block", block_structure=[96, 64]), (96, 64), "weight_scale", lambda scales: scales),
        (groups(strategy="group", group_size=16), (1, 16), "weight_scale", lambda scales: (scales.log2() + 127).byte()),
        (blocks(128, 128), (128, 128), "weight_scale_inv", lambda scales: (scales.log2() + 127).byte()),
        (blocks(128, 128), (128, 128), "scale", lambda scales: scales.to(torch.float8_e8m0fnu)),
        (blocks(32, 32), (32, 32), "weight_scale", lambda scales: scales.to(torch.float8_e8m0fnu)),
    ],
)
def test_fp8_scales(copy, quantisation, block, suffix, store):
    """Against transformers, on the weights that the fp8 values and their scales stand for."""
    want = Sequence(*checkpoints.build("DeepSeek-V3"))
    stored, random = {}, torch.Generator().manual_seed(0)
    for name, weight in want.attention.named_parameters():
        if weight.ndim == 2:
            (rows, columns), height, width = weight.shape, block[0] or len(weight), block[1] or weight.shape[1]
            scales = 2.0 ** torch.randint(-7, -3, (-(-rows // height), -(-columns // width)), generator=random)
            spread = torch.kron(scales, torch.ones(height, width))[:rows, :columns]
            stored[name], stem = (weight / spread).to(torch.float8_e4m3fn), name.removesuffix("weight")
            stored |= {stem + suffix: store(scales), f"{stem}input_scale": torch.tensor(0.3)}
            weight.copy_(stored[name].float() * spread)
    folder = change_config(add_tensors(copy(), stored), {"quantization_config": quantisation})
    assert_close(output(folder, dtype="float32"), want(X), 2e-4)


@pytest.mark.parametrize(
    ("beside", "message"),
    [
        ({"weight_scale": torch.tensor(torch.nan)}, "o_proj.weight_scale: expected finite scales"),
        ({"weight_scale": torch.tensor(255, dtype=torch.uint8)}, "o_proj.weight_scale: expected finite scales"),
        ({"weight_scale": torch.ones(160, 20)}, r"o_proj.weight_scale: expected shape \(2, 5\)"),
        ({"weight_scale_inv": torch.ones(2, 5), "weight_scale_2": torch.ones(1)}, "reads .*o_proj.weight_scale_2"),
        ({"weight_scale_inv": torch.ones(2, 5), "weight_scale": torch.ones(1)}, "reads .*o_proj.weight_scale,"),
        ({"weight_scale": torch.ones(1), "weight_zero_point": torch.ones(1)}, "weight_zero_point: expected zeros"),
    ],
)
def test_scales_that_cannot_be_applied(copy, beside, message):
    beside = beside | {"weight": torch.ones(160, 640).to(torch.float8_e4m3fn)}
    with pytest.raises(ValueError, match=message):
        output(add_tensors(copy(), beside, f"{PREFIX}o_proj."))


@pytest.mark.parametrize(
    "quantisation",
    [
        groups(strategy="group", group_size=32, num_bits=4, type="int") | {"ignore": ["re:.*self_attn.*"]},
        {"quant_method": "awq", "modules_to_not_convert": ["self_attn"]},
        {"quant_algo": "NVFP4", "weight_block_size": [16]},
    ],
)
def test_only_the_experts_are_quantised(copy, quantisation):
    folder = change_config(copy(), {"quantization_config": quantisation})
    add_tensors(folder, {"weight_packed": torch.ones(4, 4, dtype=torch.int32)}, "model.layers.1.mlp.experts.0.up_proj.")
    assert_close(output(folder), theirs("DeepSeek-V3"), 2e-4)


def test_attention_in_another_quantisation_is_refused(copy):
    def packed(tensors):
        tensors[f"{PREFIX}o_proj.qweight"] = tensors.pop(f"{PREFIX}o_proj.weight").int()
        return tensors

    rewrite_tensors(folder := change_config(copy(), {"quantization_config": {"quant_method": "awq"}}), packed)
    with pytest.raises(ValueError, match=r"o_proj.qweight.* quant_method is 'awq'"):
        output(folder)


@pytest.mark.parametrize(
    "name", ["k_scale", "kv_scale", "attn.k_scale", "kv_a_proj_with_mqa.k_scale", "k_proj.output_scale"]
)
def test_a_calibrated_scale_is_the_default_of_an_fp8_cache(copy, name):
    folder = add_tensors(copy(), {name: torch.tensor(0.02), "v_scale": torch.tensor(0.5)})
    layer, other = (MLALayer.from_pretrained(folder, index, device="cpu") for index in (1, 0))
    assert layer.new_cache(1, format="fp8").scale == pytest.approx(0.02)
    assert layer.new_cache(1, 64, "fp8", 1.0).scale == other.new_cache(1, format="fp8").scale == 1
    assert [layer.new_cache(1, format=format).scale for format in (None, "bfloat16", "fp8_grouped")] == [1, 1, 1]
    assert_close(output(folder), theirs("DeepSeek-V3"), 2e-4)


def test_a_calibrated_scale_keeps_large_latents_from_saturating(copy):
    def enlarged(tensors):
        tensors[f"{PREFIX}kv_a_layernorm.weight"] *= 1024
        tensors[f"{PREFIX}kv_b_proj.weight"] /= 1024
        return tensors | {f"{PREFIX}k_scale": torch.tensor([16.0])}

    rewrite_tensors(folder := copy(), enlarged)
    layer, want, errors = MLALayer.from_pretrained(folder, 1, device="cpu"), theirs("DeepSeek-V3"), []
    for cache in (layer.new_cache(1, format="fp8"), layer.new_cache(1, format="fp8", scale=1.0)):
        errors.append(rms(layer(np.float32(X), cache, BlockManager(cache).advance({0: 60})) - want) / rms(want))
    assert errors[0] < 0.1 and errors[1] > 0.5


@pytest.mark.parametrize("value", [0.0, -1.0, torch.nan])
def test_a_bad_calibrated_scale_is_refused_only_where_it_is_used(copy, value):
    layer = MLALayer.from_pretrained(add_tensors(copy(), {"k_scale": torch.tensor(value)}), 1, device="cpu")
    assert (layer.new_cache(1).scale, layer.new_cache(1, format="fp8", scale=2).scale) == (1, 2)
    with pytest.raises(ValueError, match="k_scale in the checkpoint"):
        layer.new_cache(1, format="fp8")


@pytest.fixture
def pickled(copy):
    """A folder without its weights, and those."""
    (folder := copy("MiniCPM3")).joinpath("model.safetensors").unlink()
    return folder, checkpoints.build("MiniCPM3")[0].state_dict()


@pytest.mark.parametrize("zipped", [True, False])
def test_one_pytorch_file(pickled, zipped):
    folder, tensors = pickled
    strided = {name: each.t().contiguous().t() for name, each in tensors.items()}
    torch.save(strided, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_close(output(folder), theirs("MiniCPM3"), 2e-4)


def test_pytorch_shards_in_bfloat16(saved, pickled):
    folder, tensors = pickled
    files = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save(
            {n: w.bfloat16() if w.ndim == 2 else w for n, w in tensors.items() if files[n] == file}, folder / file
        )
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_close(output(folder), output(saved("MiniCPM3"), dtype="bfloat16"))


def test_a_pytorch_file_runs_no_code(pickled):
    folder, tensors = pickled

    class Copier:
        def __reduce__(self):
            return shutil.copy, (str(folder / "config.json"), str(folder / "ran"))

    torch.save(tensors | {"extra": Copier()}, folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"pytorch_model.bin .* holds more than weights"):
        output(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("size", [0, 3, 20, 300, 5000, -100])
def test_a_truncated_pytorch_file(pickled, size, zipped):
    torch.save(pickled[1], path := pickled[0] / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(ValueError, match=r"pytorch_model.bin is truncated"):
        output(path.parent)


def test_a_pytorch_file_without_torch(pickled):
    torch.save(pickled[1], pickled[0] / "pytorch_model.bin")
    program = "import sys; sys.modules['torch'] = None; import cupymla; cupymla.MLALayer.from_pretrained(sys.argv[1])"
    done = subprocess.run([sys.executable, "-c", program, pickled[0]], capture_output=True, text=True)
    assert "pytorch_model.bin can only be read with torch" in done.stderr


def test_kimi_k25_as_transformers_saves_it(tmp_path):
    text = checkpoints.build("Kimi K2")[0]
    vision = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.Kimi_K25Config(text_config=text.config.to_dict(), vision_config=vision)
    model = transformers.Kimi_K25ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path)
    assert_close(output(tmp_path), theirs("Kimi K2"), 2e-4)


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("LongCat-Flash", "LongcatFlashForCausalLM"),
        ("LongCat-Flash", "LongcatFlashNgramForCausalLM"),
        ("MiniCPM3", "MiniCPM3ForCausalLM"),
    ],
)
def test_architectures_without_a_model_type(copy, name, architecture):
    folder = change_config(copy(name), {"model_type": None, "architectures": [architecture]})
    assert_close(output(folder), theirs(name), 2e-4)


def test_longcats_draft_layer_follows_its_last_block(copy):
    folder, (_, attention) = copy("LongCat-Flash"), checkpoints.build("LongCat-Flash")
    add_tensors(folder, attention.state_dict(), "model.mtp.layers.0.self_attn.")
    assert_close(output(folder, 2), theirs("LongCat-Flash"), 2e-4)
    with pytest.raises(ValueError, match="layer: expected 0 to 2"):
        output(folder, 3)


def test_mistrals_own_format_is_named(copy):
    (folder := copy("Mistral Small 4")).joinpath("config.json").rename(folder / "params.json")
    with pytest.raises(FileNotFoundError, match=r"params.json: .* Mistral's own format.* Hugging Face's format"):
        output(folder)


def test_a_tensor_that_the_index_leaves_out_is_counted(sharded):
    from safetensors.torch import load, save_file

    path = sharded[0] / min(sharded[1])
    save_file(load(path.read_bytes()) | {f"{PREFIX}sinks": torch.ones(5)}, path)
    with pytest.raises(ValueError, match=f"nothing reads {PREFIX}sinks"):
        output(sharded[0])


OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def hub(saved, copy, tmp_path, monkeypatch):
    """huggingface_hub's own client on a local server, whose main branch moves on once config.json is fetched."""
    import huggingface_hub

    rewrite_tensors(newer := copy(), lambda tensors: {name: 2 * each for name, each in tensors.items()})
    commits, branches = {OLD: saved("DeepSeek-V3"), NEW: newer}, {"main": OLD}

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            _, _, model, _, revision, file = self.path.split("/")
            commit = branches.get(revision, revision)
            if model not in ("model", "gated"):
                return 404, {"X-Error-Code": "RepoNotFound"}, b""
            if commit not in commits:
                return 404, {"X-Error-Code": "RevisionNotFound"}, b""
            if model == "gated" and file != "config.json":
                return 403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Accept the licence first."}, b""
            if not (commits[commit] / file).exists():
                return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
            content = (commits[commit] / file).read_bytes()
            return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}, content

        def do_HEAD(self):
            status, headers, content = self.answer()
            self.send_response(status)
            for header in (headers | {"Content-Length": len(content)}).items():
                self.send_header(*header)
            self.end_headers()
            return content

        def do_GET(self):
            content, branches["main"] = self.do_HEAD(), NEW
            self.wfile.write(content)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        local = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path / "hub", "token": False}
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(
            huggingface_hub, "hf_hub_download", functools.partial(huggingface_hub.hf_hub_download, **local)
        )
        yield
        server.shutdown()


def test_all_files_are_of_one_commit(hub):
    assert_close(output("someone/model"), theirs("DeepSeek-V3"), 2e-4)


@pytest.mark.parametrize(
    ("source", "revision", "reason"),
    [
        ("someone/gated", None, "gated repo.*Accept the licence first"),
        ("someone/modle", None, "Repository Not Found"),
        ("someone/model", "mian", "Revision Not Found"),
    ],
)
def test_the_hubs_reason_is_kept(hub, source, revision, reason):
    with pytest.raises(FileNotFoundError, match=reason):
        output(source, revision=revision)
