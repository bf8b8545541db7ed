"""The same answers as through the back end that vLLM would choose, in its default compiled mode with CUDA graphs."""

import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers

from tests.pages import ROOT
from tests.vllm import engine, models
from tests.vllm.test_engine import INDEXER, NGRAM, rounds

pytestmark = pytest.mark.gpu
TRAINED = ROOT / ".cache" / "SmolLM2-135M-Instruct-MLA"
QUESTIONS = "What is the capital of France, and what is it known for?", "Count from one to twenty, twice."


def trained():
    if not TRAINED.exists():
        subprocess.run([sys.executable, ROOT / "examples" / "convert_to_mla.py", TRAINED], check=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TRAINED)
    model = transformers.AutoModelForCausalLM.from_pretrained(TRAINED, dtype=torch.float32).requires_grad_(False)
    chats = [[{"role": "user", "content": each}] for each in QUESTIONS]
    questions = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    text = tokenizer(topics["compound"][:4000]).input_ids[:700]
    return model, ([text, *questions], [text[:500] + text[:150]])


def compare(folder, where, path, model, batches, fp8, **options):
    options |= {"dtype": "bfloat16", "max_num_batched_tokens": 320, "speculative_config": NGRAM}
    ours = engine.generate(folder, where, path, batches, 40, **options)
    theirs = engine.generate(folder, "cuda", path, batches, 40, attention_backend=None, **options)
    assert ours["calls"] and ours["drafts"] and ours["answers"][-1]["cached"] and not theirs["calls"]
    prompts = [prompt for batch in batches for prompt in batch]
    allowed = models.assert_within_rounding(model, prompts, ours["answers"], dtype=torch.bfloat16, fp8=fp8)
    differences = []
    for prompt, mine, other in zip(prompts, ours["answers"], theirs["answers"], strict=True):
        differences += [*np.subtract(mine["prompt_logprobs"] or [], other["prompt_logprobs"] or [])]
        for at in np.flatnonzero(np.not_equal(mine["tokens"], other["tokens"]))[:1]:
            exact = models.logprobs(model, prompt + mine["tokens"][: at + 1])[-1]
            assert abs(exact[mine["tokens"][at]] - exact[other["tokens"][at]]) <= allowed.near_tie
    assert (np.quantile(np.abs(differences), models.QUANTILES) <= allowed.prompt_errors).all()


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_the_trained_model(tmp_path, cache):
    """An fp8 cache rounds both parts of a row. In this model the RoPE key's rounding costs by far the more."""
    rounded = ["kv_a_layernorm", models.ROPE_KEY] if cache == "fp8" else []
    compare(tmp_path, "cuda", TRAINED, *trained(), rounded, kv_cache_dtype=cache)


@pytest.mark.parametrize("where", ["cuda", "portable"])
def test_a_sparse_model(tmp_path, where):
    """With the counts of heads and keys that vLLM's kernels take."""
    heads = {"num_attention_heads": 16, "num_key_value_heads": 16, "index_n_heads": 64, "index_topk": 512}
    model = models.build("DeepseekV32", tmp_path / "model", **heads)
    compare(tmp_path, where, tmp_path / "model", model, rounds(1500), INDEXER)
