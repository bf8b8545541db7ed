"""examples/convert_to_mla.py: its algebra, in the cases where it is exact, and the trained model that it makes."""

import math
import runpy
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import pytest

from cupymla.__main__ import main
from tests.examples.test_serving import serve, serving
from tests.support import assert_close

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
hf = pytest.importorskip("cupymla.hf")
example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "convert_to_mla.py")))
CALIBRATION, TOKENS = torch.randint(200, (2, 2, 96), generator=torch.Generator().manual_seed(0))


def llama(kv_heads, **changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 200, "hidden_size": 96, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 64}
    sizes |= {
        "num_attention_heads": 6,
        "num_key_value_heads": kv_heads,
        "rms_norm_eps": 1e-6,
        "initializer_range": 0.15,
    }
    config = transformers.LlamaConfig(**sizes | changes, rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    return transformers.LlamaForCausalLM(config).eval().requires_grad_(False)


@torch.no_grad()
def error(source, calibration=CALIBRATION, **inputs):
    """The largest in the converted model's logits, over their root-mean-square size."""
    converted = example.convert(source, calibration, torch.float32)
    got, want = (each(TOKENS, attention_mask=torch.ones_like(TOKENS), **inputs).logits for each in (converted, source))
    return float((got - want).abs().max() / want.square().mean().sqrt())


EXACT = 1e-3
"""The latent's norm is linear to about 5e-5, which two layers of sharp attention magnify."""


def test_it_is_exact_when_all_channels_keep_their_rotation():
    assert error(llama(1)) < EXACT


@pytest.mark.parametrize("kv_heads", [2, 3])
def test_it_is_exact_when_one_mix_of_the_keys_carries_them_all(kv_heads):
    """At each frequency every kv head's key is a complex multiple of the first's, which the PCA must find."""
    source = llama(kv_heads, tie_word_embeddings=True)
    for layer in source.model.layers:
        real, imaginary = layer.self_attn.k_proj.weight.view(kv_heads, 2, 32, -1).unbind(1)
        keys = torch.complex(real[0], imaginary[0]) * torch.randn(kv_heads, 32, 1, dtype=torch.complex64)
        real[:], imaginary[:] = keys.real, keys.imag
    assert error(source) < EXACT


@pytest.mark.parametrize("kv_heads", [2, 3])
def test_only_the_rotation_is_approximated(kv_heads):
    """It is exact where no distance is more than 0, in calibration and afterwards."""
    source = llama(kv_heads)
    assert error(source, CALIBRATION.view(-1, 1), position_ids=torch.zeros_like(TOKENS)) < EXACT
    assert error(source) > 100 * EXACT


@pytest.mark.parametrize(
    "changes", [{"head_dim": 32}, {"num_key_value_heads": 6}, {"attention_bias": True}, {"mlp_bias": True}], ids=str
)
def test_what_does_not_fit_is_refused_by_name(changes):
    with pytest.raises(ValueError, match=f"^{next(iter(changes))}: expected"):
        example.convert(llama(3, **changes), CALIBRATION)


def test_a_folder_is_never_overwritten(tmp_path):
    with pytest.raises(FileExistsError):
        example.write(example.SOURCE, tmp_path)


def test_the_trained_model(tmp_path, capsys):
    try:
        source = transformers.AutoModelForCausalLM.from_pretrained(example.SOURCE, dtype=torch.float32)
    except OSError as reason:
        pytest.skip(f"needs {example.SOURCE}: {reason}")
    example.write(example.SOURCE, folder := tmp_path / "converted")
    question = ["--prompt", "What is the capital of France?", "--max-new-tokens", "8"]
    assert main(["generate", "--model", str(folder), *question]) == 0
    assert "Paris" in capsys.readouterr().out

    served = serving.Pretrained(folder, "cpu")
    requests = [
        serving.Request(
            served.encode(
                "You are a helpful assistant, and you answer each question briefly.", f"What is the capital of {each}?"
            ),
            8,
        )
        for each in ("France", "Italy")
    ]
    assert serve(served, requests).counts["tokens reused"] == 16
    assert ["Paris" in served.decode(requests[0].output), "Rome" in served.decode(requests[1].output)] == [True, True]

    text = topics["compound"][:2000]
    assert text[:200] not in example.CALIBRATION_TEXT
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids[:, :192]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert (model.config.model_type, model.config.kv_lora_rank) == ("deepseek_v3", 512)
    assert model.config.rope_interleave and not model.config.tie_word_embeddings, "as vLLM assumes"
    with torch.no_grad():
        original, converted = (math.exp(each(tokens, labels=tokens).loss) for each in (source, model))
        patched = math.exp(hf.patch(model)(tokens, labels=tokens).loss)
    assert converted < 1.15 * original
    assert_close(patched, converted, rtol=1e-4)
