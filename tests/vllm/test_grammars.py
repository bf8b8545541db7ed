"""Masks from xgrammar and llguidance. They come with vLLM, which is why their tests are here."""

import json
import runpy

import numpy as np
import pytest
import torch
import transformers

import cupymla
from tests.pages import ROOT
from tests.support import assert_close, get

SCHEMA = {"type": "object", "required": ["country", "in_europe"], "additionalProperties": False}
SCHEMA["properties"] = {"country": {"type": "string"}, "in_europe": {"type": "boolean"}}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    example, folder = runpy.run_path(str(ROOT / "examples" / "convert_to_mla.py")), tmp_path_factory.mktemp("model")
    try:
        example["write"](example["SOURCE"], folder := folder / "converted")
    except OSError as reason:
        pytest.skip(f"needs {example['SOURCE']}: {reason}")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def test_xgrammar_makes_the_trained_model_answer_in_json(place, trained):
    """Two requests ask the same in one batch, and the one whose mask allows everything answers in prose."""
    xgrammar, (model, tokenizer) = pytest.importorskip("xgrammar"), trained
    vocabulary = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=model.config.vocab_size)
    grammar = xgrammar.GrammarCompiler(vocabulary).compile_json_schema(SCHEMA, any_whitespace=False)
    matcher, bitmask = xgrammar.GrammarMatcher(grammar), xgrammar.allocate_token_bitmask(2, model.config.vocab_size)
    turns = [{"role": "user", "content": "Which country is Paris the capital of?"}]
    prompt = tokenizer.apply_chat_template([turns] * 2, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    step, output = model(prompt), np.empty((2, 0), int)
    while not matcher.is_terminated():
        assert output.shape[1] < 40, tokenizer.batch_decode(output)
        matcher.fill_next_token_bitmask(bitmask, 0)
        logits = place.put(step.logits[:, -1].numpy())
        logits = cupymla.adjust_logits(logits, output_tokens=output, frequency_penalty=0.2, bitmask=bitmask)
        tokens = get(cupymla.sample(logits, temperature=0))[:, None]
        assert matcher.accept_token(int(tokens[0, 0]))
        step, output = model(torch.tensor(tokens), past_key_values=step.past_key_values), np.hstack([output, tokens])
    constrained, free = tokenizer.batch_decode(output, skip_special_tokens=True)
    assert {name: type(each) for name, each in json.loads(constrained).items()} == {"country": str, "in_europe": bool}
    assert "France" in constrained and "France" in free and "{" not in free


def test_a_mask_means_what_it_does_to_llguidance(place, rng):
    llguidance = pytest.importorskip("llguidance.numpy")
    logits, bitmask = rng.standard_normal((3, 1001), np.float32), llguidance.allocate_token_bitmask(3, 1001)
    bitmask[1:] = rng.integers(-(2**31), 2**31, bitmask[1:].shape)
    got = cupymla.adjust_logits(place.put(logits), bitmask=bitmask)
    llguidance.apply_token_bitmask_inplace(logits, bitmask)
    assert_close(got, logits)
