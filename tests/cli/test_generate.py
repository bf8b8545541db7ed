"""`python -m cupymla generate` on small random models, and scripts/perplexity on one."""

import copy
import itertools
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from cupymla.__main__ import main
from cupymla.layers.attention import LatentAttention
from tests import checkpoints

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
tokenizers, safetensors = pytest.importorskip("tokenizers"), pytest.importorskip("safetensors.torch")

ROOT = Path(__file__).parents[2]
WORDS = ["?", "user", "assistant", "the", "a", "of", "is", "in", "and", "to", "if", "for", "are", "be", "as", "or"]
TEMPLATE = "user {{ messages[0].content }}{% if add_generation_prompt %} assistant{% endif %}"


def save(folder, name="DeepSeek-V3", chat_template=None):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=chat_template).save_pretrained(folder)
    model = checkpoints.whole(name)
    model.config.tie_word_embeddings = False
    model.save_pretrained(folder)
    return model


def unpatched_answer(model, prompt):
    tokens = torch.tensor([[WORDS.index(word) for word in prompt.split()]])
    out = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=6, eos_token_id=None)
    return [WORDS[each] for each in out[0, tokens.shape[1] :]]


def generate(folder, *options):
    return main(["generate", "--model", str(folder), "--prompt", "the a of", "--max-new-tokens", "6", *options])


@pytest.mark.parametrize("name", checkpoints.MODELS | checkpoints.SPARSE_MODELS | checkpoints.NEWER_MODELS)
def test_every_family_gives_the_unpatched_answer(place, tmp_path, capsys, name):
    wanted = unpatched_answer(save(tmp_path, name), "the a of")
    capsys.readouterr()
    assert generate(tmp_path, "--device", place.device) == 0
    out, err = capsys.readouterr()
    assert out.split() == wanted
    assert err.startswith(f"Loading {tmp_path}")
    assert re.fullmatch(r"Prompt of 3 tokens in [\d.]+ s; answer of 6 at [\d,.]+ tokens/s", err.splitlines()[-1])


def test_the_experts_are_batched_after_the_prompt():
    from cupymla.cli.generate import _batch_experts_after_prompt

    model, seen = copy.deepcopy(checkpoints.build("DeepSeek-V3")[0]), []
    before = model.config._experts_implementation
    model.model.register_forward_hook(lambda *_: seen.append(model.config._experts_implementation))
    _batch_experts_after_prompt(model)
    model.generate(torch.tensor([[3, 4]]), max_new_tokens=3, min_new_tokens=3)
    assert seen == [before, *["batched_mm" if before == "auto" else before] * 2]
    assert not model._forward_hooks


def test_a_chat_model_is_given_a_turn(tmp_path, capsys):
    wanted = unpatched_answer(save(tmp_path, chat_template=TEMPLATE), "user the a of assistant")
    assert generate(tmp_path) == 0
    out, err = capsys.readouterr()
    assert out.split() == wanted and "Prompt of 5 tokens" in err


def test_it_streams_from_a_cache_of_the_format(tmp_path, capsys, monkeypatch):
    save(tmp_path)
    seen, call = [], LatentAttention.__call__

    def spy(self, x, cache, *rest):
        seen.append((cache.format, capsys.readouterr().out))
        return call(self, x, cache, *rest)

    monkeypatch.setattr(LatentAttention, "__call__", spy)
    assert generate(tmp_path, "--format", "fp8_grouped") == 0
    assert {format for format, _ in seen} == {"fp8_grouped"}
    assert len("".join(text for _, text in seen).split()) >= 3


def test_an_fp8_cache_takes_the_checkpoints_calibrated_scale(tmp_path, monkeypatch):
    save(tmp_path)
    file, scales, call = tmp_path / "model.safetensors", set(), LatentAttention.__call__
    calibrated = {"model.layers.1.self_attn.k_scale": torch.tensor(0.25)}
    safetensors.save_file(safetensors.load_file(file) | calibrated, file, {"format": "pt"})
    monkeypatch.setattr(LatentAttention, "__call__", lambda *given: scales.add(given[2].scale) or call(*given))
    assert generate(tmp_path, "--format", "fp8") == 0
    assert scales == {1, 0.25}


def test_one_token(tmp_path, capsys):
    save(tmp_path)
    assert generate(tmp_path, "--max-new-tokens", "1") == 0
    assert "answer of 1 at" in capsys.readouterr().err


def tensors(change):
    def damage(folder):
        weights = {name: each.clone() for name, each in safetensors.load_file(folder / "model.safetensors").items()}
        change(weights)
        safetensors.save_file(weights, folder / "model.safetensors", {"format": "pt"})

    return damage


def settings(**changes):
    return lambda folder: checkpoints.rewrite_config(folder, lambda config: config | changes)


DAMAGE = {
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
    "is not valid JSON": lambda folder: (folder / "config.json").write_text("{"),
    "is not an MLA model": lambda folder: (folder / "config.json").write_text(json.dumps({"model_type": "llama"})),
    "tokenizer": lambda folder: [path.unlink() for path in folder.glob("tokenizer*")],
    "no file named model.safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    "Safetensor": lambda folder: os.truncate(folder / "model.safetensors", 1000),
    "context of 8": settings(max_position_embeddings=8),
    "expected shape (17, 160)": settings(vocab_size=17),
    "has no tensor model.norm.weight": tensors(lambda weights: weights.pop("model.norm.weight")),
    "self_attn.mystery": tensors(lambda weights: weights.update({"model.layers.1.self_attn.mystery": torch.ones(2)})),
}


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_bad_checkpoint_gives_its_reason_and_no_answer(tmp_path, capsys, reason):
    save(tmp_path)
    DAMAGE[reason](tmp_path)
    with pytest.raises(SystemExit) as stopped:
        generate(tmp_path)
    out, err = capsys.readouterr()
    last = err.splitlines()[-1].replace(str(tmp_path), "")
    assert stopped.value.code and not out and last.startswith("python -m cupymla: error: ") and reason in last


def test_the_perplexity_script(tmp_path):
    model = save(tmp_path)
    text = re.findall(r"\w+|[^\w\s]+", topics["compound"])
    tokens = torch.tensor([WORDS.index(word) if word in WORDS else 0 for word in text[:41]])
    rows = torch.stack([tokens[start : end + 1] for start, end in itertools.pairwise((0, 20, 40))])
    wanted = math.exp(model(rows, labels=rows).loss)

    options = ["--sequences", "2", "--length", "20", "--formats", "float32", "fp8", "--device", "cpu"]
    command = [ROOT / "scripts" / "perplexity", "--model", tmp_path, *options]
    done = subprocess.run(command, env={**os.environ, "CUPYMLA_PYTHON": sys.executable}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    got = {name: float(value) for name, value, _ in map(str.split, done.stdout.splitlines()[1:])}
    assert got["unpatched"] == pytest.approx(wanted, rel=1e-4) and got["float32"] == pytest.approx(wanted, rel=1e-4)
    assert 1e-4 < abs(got["fp8"] / wanted - 1) < 0.1
