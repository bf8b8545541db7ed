"""Layers whose weights stay in fp8, against transformers on the same weights, dequantised."""

import copy
import json
import pickle

import numpy as np
import pytest

from cupymla import BlockManager, MLALayer
from cupymla.layers.parts import arrays_of
from cupymla.models.layer import placed, read_layer
from cupymla.runtime import HOST
from tests import checkpoints
from tests.checkpoints import Sequence, in_fp8
from tests.support import assert_close, get, random_layer, rms

BLOCKS = {"blocks": (128, 128), "small blocks": (32, 16), "channels": (1, None), "tensors": (None, None)}


def saved_in_fp8(folder, name, block):
    """A model with the dequantised weights, and its attention module 1."""
    from safetensors.torch import save_file

    model = copy.deepcopy(checkpoints.build(name)[0])
    attention, tensors = model.model.layers[1].self_attn, {}
    for key, weight in attention.named_parameters():
        tensors[key] = weight
        if weight.ndim == 2 and "weights_proj" not in key:
            tensors[key], scales = in_fp8(weight, block)
            tensors[f"{key}_scale_inv" if block[1] else f"{key}_scale"] = scales
    save_file({f"model.layers.1.self_attn.{key}": each for key, each in tensors.items()}, folder / "model.safetensors")
    quantisation = {"quant_method": "fp8"} | ({"weight_block_size": block} if block[1] else {})
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | {"quantization_config": quantisation}))
    return model, attention


def outputs(place, layer, turns):
    manager = BlockManager(cache := layer.new_cache(4))
    steps = (layer(place.put(x, layer.dtype), cache, manager.advance({0: len(x)})) for x in turns)
    return np.concatenate([get(each).astype("d") for each in steps])


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
@pytest.mark.parametrize("name", ["DeepSeek-V2-Lite", "V3, biases, half-split", "DeepSeek-V3.2"])
def test_in_float32_it_is_the_dequantised_model(place, rng, tmp_path, name, block):
    theirs, turns = Sequence(*saved_in_fp8(tmp_path, name, block)), [rng.normal(size=(n, 160)) for n in (70, 1, 3)]
    layer = MLALayer.from_pretrained(tmp_path, 1, dtype="float32", device=place.device, weights="fp8")
    assert_close(outputs(place, layer, turns), np.concatenate([theirs(x) for x in turns]), 2e-4)


@pytest.mark.parametrize("name", ["DeepSeek-V2-Lite", "V3, biases, half-split", "Mistral Small 4"])
def test_few_tokens_are_as_accurate_as_on_widened_weights(place, rng, tmp_path, name):
    theirs = Sequence(*saved_in_fp8(tmp_path, name, (128, 128)))
    turns = [rng.normal(size=(count, 160)).astype("bfloat16") for count in (16, 1, 9, 8)]
    want = np.concatenate([theirs(x) for x in turns])
    kept, widened = (MLALayer.from_pretrained(tmp_path, 1, device=place.device, weights=each) for each in ("fp8", None))
    assert kept.dtype == "bfloat16"
    assert rms(outputs(place, kept, turns) - want) <= 1.2 * rms(outputs(place, widened, turns) - want)


@pytest.mark.parametrize("top_k", [None, 512])
def test_a_plain_checkpoint_is_quantised(place, rng, tmp_path, top_k):
    """Four roundings of weights and four of tokens, each of 2.7% of an element, are amplified by the softmax."""
    settings = {"top_k": top_k, "hidden": 384, "q_rank": 256}
    plain, kept = (random_layer(tmp_path, place.device, weights=each, **settings) for each in (None, "fp8"))
    turns = [rng.normal(size=(count, 384)) for count in (150, 40, 1, 1, 1)]
    want = outputs(place, plain, turns)
    assert 0.02 * rms(want) < rms(outputs(place, kept, turns) - want) < 0.2 * rms(want)


def test_copies_are_equal(place, rng, tmp_path):
    layer, turns = random_layer(tmp_path, place.device, top_k=8, weights="fp8"), [rng.normal(size=(20, 320))]
    want, copies = outputs(place, layer, turns), (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)))
    del layer
    for each in copies:
        assert_close(outputs(place, each, turns), want)


def test_only_kv_b_proj_is_widened(tmp_path):
    saved_in_fp8(tmp_path, "DeepSeek-V3.2", (128, 128))
    tensors, _ = placed(*read_layer(tmp_path, 1, None, "cpu", None, "fp8", None)[1:], HOST)
    wide = {name for name, each in tensors.items() if len(each.shape) == 2 and each.dtype != "float8_e4m3fn"}
    assert wide == {"kv_b_proj.weight", "indexer.weights_proj.weight"}
    attention = MLALayer.from_pretrained(tmp_path, 1, device="cpu", weights="fp8")._attention
    held = [
        attention._prolog.weights.dq.matrix,
        attention._prolog.weights.uq.matrix,
        *arrays_of((attention._out_proj,)),
    ]
    assert [each.dtype for each in held] == [*["float8_e4m3fn"] * 3, "float32"]


def test_bad_choices(saved):
    with pytest.raises(ValueError, match="weights: expected \"fp8\" or None, got 'int4'"):
        MLALayer.from_pretrained(saved("DeepSeek-V3"), weights="int4")
    with pytest.raises(ValueError, match="int8: expected None beside"):
        MLALayer.from_pretrained(saved("DeepSeek-V3"), weights="fp8", int8="all")


@pytest.mark.parametrize("block", [(128, 128), (48, 40), (1, None), (None, None)], ids=str)
def test_each_rank_gets_the_scales_of_its_heads(tmp_path, block):
    pytest.importorskip("torch")
    from cupymla.distributed.heads import _share
    from cupymla.models.quantisation import dequantised

    saved_in_fp8(tmp_path, "DeepSeek-V3", block)
    kept, widened = (read_layer(tmp_path, 1, "float32", "cpu", None, each, None)[2] for each in ("fp8", None))
    for heads in (range(2), range(2, 3), range(3, 5)):
        share, want = _share(kept, heads, 5), _share(widened, heads, 5).tensors
        for name in ("q_b_proj", "o_proj"):
            got = dequantised(share.tensors[f"{name}.weight"], share.scales[name], "float32")
            assert_close(got, want[f"{name}.weight"])
