"""Small models of every family, built and saved by transformers, and their own attention's output."""

import copy
import functools
import json

import numpy as np
import pytest

ORIGINAL = 48
"""The context length past which the rotations change."""
_YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": ORIGINAL, "rope_theta": 1e4}
_LONGROPE = {
    "rope_type": "longrope",
    "factor": 40.0,
    "original_max_position_embeddings": ORIGINAL,
    "short_factor": np.linspace(1, 2, 16).tolist(),
    "long_factor": np.linspace(1.5, 30, 16).tolist(),
}
_SMALL = {"vocab_size": 16, "hidden_size": 160, "num_hidden_layers": 2, "max_position_embeddings": 40 * ORIGINAL}
_SMALL |= dict.fromkeys(("intermediate_size", "moe_intermediate_size", "q_lora_rank"), 48)
_SMALL |= dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 5) | {"rms_norm_eps": 0.1}
_SMALL |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0) | {"n_routed_experts": 8}

MODELS = {
    "DeepSeek-V2-Lite": (
        "DeepseekV2",
        {
            "q_lora_rank": None,
            "num_experts_per_tok": 2,
            "rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
        },
    ),
    "DeepSeek-V3": ("DeepseekV3", {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    "V3, biases, half-split": (
        "DeepseekV3",
        {"attention_bias": True, "rope_interleave": False, "rope_parameters": _YARN},
    ),
    "Kimi K2": (
        "DeepseekV3",
        {"rope_parameters": _YARN | {"rope_theta": 5e4, "beta_fast": 1.0, "mscale": 1.0, "mscale_all_dim": 0.5}},
    ),
    "Kimi Linear": (
        "KimiLinear",
        {
            "q_lora_rank": None,
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_heads": 2,
            "num_experts": 8,
        },
    ),
    "GLM-4.7-Flash": ("Glm4MoeLite", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "LongCat-Flash": (
        "LongcatFlash",
        {"num_layers": 1, "ffn_hidden_size": 16, "expert_ffn_hidden_size": 16, "zero_expert_num": 8},
    ),
    "MiniCPM3": ("MiniCPM3", {"rope_parameters": _LONGROPE}),
    "Youtu-LLM": ("Youtu", {}),
    "Mistral Small 4": (
        "Mistral4",
        {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}},
    ),
}
"""Each has its family's widths of heads and latents. Attention module 1 is the one that is tested."""
TOP_K = 24
_INDEXER = {"index_topk": TOP_K, "index_n_heads": 32}  # with few heads scores tie at 0, and theirs choose at will
SPARSE_MODELS = {
    "DeepSeek-V3.2": ("DeepseekV32", _INDEXER | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    "GLM-5": ("GlmMoeDsa", _INDEXER | {"num_hidden_layers": 3, "indexer_types": ["full", "full", "shared"]}),
}

WINDOW = 20
YARN_WITH_MSCALE = _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
_SCALED = {"rope_parameters": YARN_WITH_MSCALE}
_DOTS3 = {"layer_types": ["indexed_attention", "sliding_attention", "indexed_attention"], "num_hidden_layers": 3}
_DOTS3 |= {"swa_num_attention_heads": 3, "swa_num_key_value_heads": 3, "swa_q_lora_rank": 32, "sliding_window": WINDOW}
_SHARING = {"num_hidden_layers": 3, "indexer_types": ["full", "full", "shared"]}
_GLM_FLASH = {"num_hidden_layers": 3, "layer_types": ["linear_attention", *["full_attention"] * 2], "index_kpool": 4}
_GLM_FLASH |= {"indexer_types": _SHARING["indexer_types"], "linear_num_heads": 2, "linear_head_dim": 16}
_MISTRAL_SHARING = {"num_hidden_layers": 4, "no_rope_layers": [1, 0, 1, 0], "kv_source_layers": [0, 1, 0, 1]}
_MISTRAL_SHARING |= {"q_lora_rank": None, "indexer_types": ["full", "full", "full", "shared"]}
NEWER_MODELS = {
    "A.X-K1": ("AXK1", _SCALED | {"n_group": 1, "topk_group": 1}),
    "A.X-K2": ("AXK2", _INDEXER | _SCALED | {"attention_bias": True}),
    "Hy4": ("HYV4", _INDEXER | _SHARING),
    "GLM-5.3-Flash": ("Glm5Next", _INDEXER | _GLM_FLASH),
    "Ling 3.0": ("BailingHybrid", {"q_lora_rank": None, "layer_group_size": 2, "num_local_experts": 8, "head_dim": 16}),
    "Sarvam": ("SarvamMLA", _SCALED | {"q_lora_rank": None}),
    "Mistral Large 4": ("MistralLarge4", _INDEXER | _SHARING | {"q_lora_rank": None, "no_rope_layers": [0, 1, 0]}),
    "Mistral Large 4, shared caches": ("MistralLarge4", _INDEXER | _MISTRAL_SHARING),
    "dots3": ("Dots3NoteText", _INDEXER | _DOTS3 | {"shared_experts_intermediate_size": 16}),
}
"""With gates, sinks or windows, or absent from the oldest transformers. All their attention modules are tested."""
_VISION = {
    "Glm5Next": {
        "hidden_size": 16,
        "intermediate_size": 16,
        "depth": 1,
        "num_heads": 2,
        "out_hidden_size": 160,
        "projection_intermediate_size": 16,
    },
    "MistralLarge4": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
}
"""Of the families that transformers has only with a vision tower."""
_CLASSES = {"SarvamMLA": "DeepseekV3ForCausalLM", "Dots3NoteText": "Dots3NoteForCausalLM"}


def new_model(stem, changes):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    if not hasattr(transformers, f"{stem}Config"):
        pytest.skip(f"needs a transformers that has {stem}")
    torch.manual_seed(0)
    settings = json.loads(json.dumps(_SMALL | changes))
    if stem == "HYV4" and not hasattr(transformers.models.hy_v4.modeling_hy_v4, "apply_rotary_pos_emb_interleave"):
        settings |= {"rope_interleave": False, "indexer_rope_interleave": False}  # what it computes, though unasked
    if stem in _VISION:
        settings = {"text_config": settings, "vision_config": _VISION[stem]}
    config = getattr(transformers, f"{stem}Config")(**settings, attn_implementation="eager")
    kind = f"{stem}ForConditionalGeneration" if stem in _VISION else _CLASSES.get(stem, f"{stem}ForCausalLM")
    return getattr(transformers, kind)(config).eval().requires_grad_(False)


@functools.cache
def build(name):
    """The model, and its attention module 1."""
    stem, changes = (MODELS | SPARSE_MODELS | NEWER_MODELS)[name]
    model = new_model(stem, changes)
    if name in NEWER_MODELS:
        return sharpened(model), attention_modules(model)[1]
    attention = model.model.layers[0].self_attn[1] if stem == "LongcatFlash" else model.model.layers[1].self_attn
    for module in (attention, *(each.self_attn for each in model.model.layers[2:])):
        sharpen(module)
    return model, attention


def attention_modules(model):
    return {module.layer_idx: module for module in model.modules() if hasattr(module, "kv_b_proj")}


def sharpened(model):
    for module in attention_modules(model).values():
        sharpen(module)
    for key, weight in model.named_parameters():
        if key.endswith("rotary_emb.alpha"):
            weight.normal_(std=0.5)
    return model


def sharpen(attention):
    for key, weight in attention.named_parameters():
        if key == "sinks":
            weight.normal_(6, 2)  # about as heavy as all the keys
        elif key.endswith("compress_ape"):
            weight.normal_()
        elif key == "softmax_scaling.bias":
            weight.uniform_(0.5, 1)
        elif weight.ndim == 2:
            weight.normal_(
                std=weight.shape[1] ** -0.5
                * (3 / attention.scaling / attention.qk_head_dim**0.5 if key[:3] in ("q_b", "q_p", "q_g") else 1)
            )
        else:
            weight.uniform_(0.5, 1.5) if "norm" in key else weight.normal_(std=0.3)


def in_fp8(weight, block, powers_of_two=False):
    """The values and scales of a torch matrix, which is set to their product. None is a block's whole axis."""
    import torch

    sizes = [each or size for each, size in zip(block, weight.shape, strict=True)]
    largest = torch.nn.functional.max_pool2d(weight.detach().float().abs()[None], sizes, ceil_mode=True)[0]
    scales = largest / 448 * 2 ** torch.rand(largest.shape, device=weight.device).mul(3)
    scales = 2 ** scales.log2().ceil() if powers_of_two else scales
    spread = torch.kron(scales, scales.new_ones(sizes))[: len(weight), : weight.shape[1]]
    values = (weight.detach() / spread).to(torch.float8_e4m3fn)
    weight.data.copy_(values.float() * spread)
    return values, scales if block[0] else scales.reshape(())


class Sequence:
    """One sequence through a model's own attention, with transformers' cache."""

    def __init__(self, model, attention, dtype="float32"):
        import torch
        from transformers import DynamicCache

        self.dtype = getattr(torch, dtype)
        attention = copy.deepcopy(attention).to(self.dtype)
        self.model, self.attention, self.cache, self.length = (
            model,
            attention,
            DynamicCache(config=model.config if hasattr(attention, "indexer") else None),
            0,
        )

    def __call__(self, x, **extra):
        import torch
        import transformers.masking_utils

        x, new = torch.tensor(x.astype(np.float32))[None].to(self.dtype), len(x)
        positions = self.length + torch.arange(new)[None]
        rotary = getattr(self.model.model, "rotary_emb", None)
        mask = torch.full((1, 1, new, self.length + new), -torch.inf, dtype=self.dtype).triu(self.length + 1)
        if hasattr(self.attention, "indexer") and hasattr(transformers.masking_utils, "build_attention_mask_from_topk"):
            mask = torch.arange(self.length + new + 1)[None]  # from 5.26 on it takes running counts of tokens
        out, weights, *self.selection = self.attention(
            hidden_states=x,
            position_embeddings=rotary and rotary(x, positions),
            attention_mask=mask,
            position_ids=positions,
            past_key_values=self.cache,
            **extra,
        )
        self.length += new
        self.sharpness = float(weights[0, :, -1].amax(-1).mean())
        return out[0].float().numpy()


def rewrite_config(folder, change):
    path = folder / "config.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@functools.cache
def _whole(name):
    import torch

    model = copy.deepcopy(build(name)[0])
    torch.manual_seed(1)
    sharpened(model).get_input_embeddings().weight.normal_(std=1 / getattr(model.config, "scale_emb", 1))
    model.lm_head.weight = torch.nn.Parameter(torch.randn(16, 160) * 0.15 * getattr(model.config, "logits_scaling", 1))
    model.generation_config.eos_token_id = None
    return model.requires_grad_(False)


def whole(name, device="cpu"):
    """A new copy of a model whose logits are of about unit size, and depend on all of its attention modules."""
    return copy.deepcopy(_whole(name)).to(device)
