"""Small models whose logits depend on their attention, and what transformers makes of an answer."""

import copy
from typing import NamedTuple

import numpy as np
import torch
import transformers

from tests.checkpoints import sharpen

VOCABULARY, TOP_K = 32, 128
QUANTILES = 0.5, 0.9
ROPE_KEY = "the RoPE key"
_SMALL = {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 128, "q_lora_rank": 128}
_SMALL |= {"num_attention_heads": 5, "num_key_value_heads": 5, "num_hidden_layers": 2, "rms_norm_eps": 1e-6}
_SMALL |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0) | {"max_position_embeddings": 2048}
_INDEXER = {"index_topk": TOP_K, "index_n_heads": 32}
FAMILIES = {
    "DeepseekV3": {},
    "DeepseekV32": _INDEXER,
    "GlmMoeDsa": _INDEXER | {"num_hidden_layers": 3, "indexer_types": ["full", "full", "shared"]},
}
FAMILIES["GlmMoeDsa"]["indexer_rope_interleave"] = True  # transformers always does, and vLLM only if told


def _through_fp8(module, arguments, out):
    scale = 2 ** (out.abs().max() / 448).log2().ceil()
    return (out / scale).to(torch.float8_e4m3fn).to(out.dtype) * scale


def build(family, folder, k_scale=None, **changes):
    """With a `k_scale`, the latents are so large that an fp8 cache would clip them at a scale of 1."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        **_SMALL | FAMILIES[family] | changes, attn_implementation="eager"
    )
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval().requires_grad_(False)
    for layer in model.model.layers:
        sharpen(layer.self_attn)
    model.model.embed_tokens.weight.normal_()
    model.lm_head.weight.normal_(std=2 * config.hidden_size**-0.5)
    for weight in model.parameters():  # so that no dtype rounds them again
        weight.copy_(weight.bfloat16().half())
    for attention in (layer.self_attn for layer in model.model.layers if k_scale):
        attention.kv_a_layernorm.weight *= 64 * k_scale
        attention.kv_b_proj.weight /= 64 * k_scale
    model.save_pretrained(folder)
    return model


class _RoundsRopeKeys(transformers.DynamicCache):
    def update(self, latent, rope, *arguments, **keywords):
        return super().update(latent, _through_fp8(None, None, rope), *arguments, **keywords)


def logprobs(model, tokens, dtype=torch.float32, fp8=()):
    """[tokens - 1, vocabulary]. The outputs of the modules whose names end as in `fp8` are rounded to it.

    It may also name `ROPE_KEY`, which no module gives.
    """
    model = copy.deepcopy(model)
    for weight in model.parameters():  # and not RoPE's frequencies
        weight.data = weight.data.to(dtype)
    for name, module in model.named_modules():
        if name.endswith(tuple(fp8)):
            module.register_forward_hook(_through_fp8)
    cache = _RoundsRopeKeys(config=model.config) if ROPE_KEY in fp8 else None
    return model(torch.tensor([tokens[:-1]]), past_key_values=cache).logits[0].float().log_softmax(-1).numpy()


class Allowed(NamedTuple):
    prompt_errors: np.ndarray
    """At QUANTILES."""
    near_tie: float


def assert_within_rounding(model, prompts, answers, **rounding):
    """Against float32, vLLM's log-probabilities are off by about as much as transformers' with that rounding.

    Quantiles are compared, since a few tokens of a sparse model are far off on both sides, where a selection differs.
    """
    errors, regrets, near_tie = {"prompt_logprobs": [], "logprobs": []}, [], 0
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = prompt + answer["tokens"]
        exact, rounded = logprobs(model, tokens), logprobs(model, tokens, **rounding)
        for name, rows in zip(errors, np.split(np.arange(len(exact)), [len(prompt) - 1]), strict=True):
            chosen = rows, np.array(tokens)[rows + 1]
            if answer[name] is not None:
                errors[name] += [*np.abs(np.stack([answer[name], rounded[chosen]], 1) - exact[chosen][:, None])]
        regrets += [*exact[rows].max(1) - exact[chosen]]
        best = np.arange(len(exact)), exact.argmax(1)
        near_tie = max(near_tie, 2 * np.abs(rounded - exact)[best].max())  # either of two tokens may be off
    allowed = {}
    for name, pairs in errors.items():
        found, plain = np.quantile(pairs, QUANTILES, axis=0).T
        allowed[name] = 3 * plain
        assert (found <= allowed[name]).all(), (name, found, plain)
    assert np.max(regrets) <= near_tie, "a token was chosen that is not nearly the best"
    return Allowed(allowed["prompt_logprobs"], near_tie)
