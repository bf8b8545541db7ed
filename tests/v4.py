"""DeepSeek-V4 at its real widths, window and ratios, but with few heads: checkpoints as DeepSeek publishes them."""

import json
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

import cupymla
from tests.support import get

HIDDEN, RATIOS = 128, [0, 4, 128]
CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "hidden_size": HIDDEN,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "sliding_window": 128,
    "compress_ratios": [*RATIOS, 0],
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 24,
    "rms_norm_eps": 0.05,
    "max_position_embeddings": 2**20,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536, "beta_fast": 32},
}
SMALL_FLASH = {"hidden_size": 128, "num_attention_heads": 4, "q_lora_rank": 128, "o_groups": 2, "o_lora_rank": 128}
SMALL_FLASH |= {"index_n_heads": 32, "index_topk": 48}
"""For the benchmark's layer."""
IN_FP8 = "wq_a", "wq_b", "wkv", "wo_a", "wo_b", "indexer.wq_b"


def tensors_of(ratio, config=CONFIG):
    """By DeepSeek's names within the module."""
    rng, heads, groups = np.random.default_rng(ratio), config["num_attention_heads"], config["o_groups"]
    matrices = {"wq_a": (128, HIDDEN), "wq_b": (heads * 512, 128), "wkv": (512, HIDDEN)}
    matrices |= {"wo_a": (groups * 128, heads * 512 // groups), "wo_b": (HIDDEN, groups * 128)}
    norms, made = {"q_norm": 128, "kv_norm": 512}, {"attn_sink": rng.normal(3, 2, heads)}
    owners = {0: {}, 128: {"compressor": 512}, 4: {"compressor": 512, "indexer.compressor": 128}}[ratio]
    for owner, width in owners.items():
        columns = width * (2 if ratio == 4 else 1)
        matrices |= {f"{owner}.wkv": (columns, HIDDEN), f"{owner}.wgate": (columns, HIDDEN)}
        norms[f"{owner}.norm"], made[f"{owner}.ape"] = width, rng.normal(0, 1, (ratio, columns))
    if ratio == 4:
        matrices |= {"indexer.wq_b": (32 * 128, 128), "indexer.weights_proj": (32, HIDDEN)}
    made |= {f"{name}.weight": rng.normal(0, shape[1] ** -0.5, shape) for name, shape in matrices.items()}
    made |= {f"{name}.weight": rng.uniform(1, 3, width) for name, width in norms.items()}  # for a sharp softmax
    return {name: np.float32(values) for name, values in made.items()}


def in_fp8(matrix):
    """Its values, their E8M0 scale for each block, and their product."""
    blocks = matrix.reshape(len(matrix) // 128, 128, -1, 128)
    exponents = np.ceil(np.log2(np.abs(blocks).max((1, 3)) / 448))
    scales = np.float32(2 ** (exponents + np.arange(exponents.size).reshape(exponents.shape) % 3))
    values = (blocks / scales[:, None, :, None]).astype(ml_dtypes.float8_e4m3fn)
    product = values.astype(np.float32) * scales[:, None, :, None]
    return values.reshape(matrix.shape), scales.astype(ml_dtypes.float8_e8m0fnu), product.reshape(matrix.shape)


def write(folder, change=lambda tensors: tensors, **settings):
    """With a draft layer after the others."""
    config, tensors = CONFIG | settings, {}
    for prefix, ratio in [*((f"layers.{index}", ratio) for index, ratio in enumerate(RATIOS)), ("mtp.0", 0)]:
        tensors |= {f"{prefix}.attn.{name}": values for name, values in change(tensors_of(ratio, config)).items()}
    save_file(tensors, Path(folder) / "model.safetensors")
    (Path(folder) / "config.json").write_text(json.dumps(config))
    return folder


def v4_layer(ratio, device, dtype="float32", weights=None, **settings):
    with tempfile.TemporaryDirectory() as folder:
        keywords = {"dtype": dtype, "device": device, "weights": weights}
        return cupymla.MLALayer.from_pretrained(write(folder, **settings), RATIOS.index(ratio), **keywords)


def run(layer, place, x, cuts=(), page_size=64, **settings):
    """One sequence, in steps that end at `cuts`."""
    cache = layer.new_cache(-(-len(x) // page_size), page_size, num_states=2, **settings)
    manager = cupymla.BlockManager(cache)
    steps = (layer(place.put(part, layer.dtype), cache, manager.advance({0: len(part)})) for part in np.split(x, cuts))
    return np.concatenate([get(each).astype(np.float32) for each in steps])


def plain(tensors, ratio, x, config=CONFIG):
    """The layer's formula in float64, token by token."""
    w, x = {name.removesuffix(".weight"): np.float64(values) for name, values in tensors.items()}, np.float64(x)
    pairs = np.arange(32)
    frequencies = (160000.0 if ratio else 10000.0) ** (-pairs / 32)
    if ratio:  # YaRN: 16 times slower where a pair turns less than once in 65,536 tokens, and unchanged above 32 turns
        fast, slow = (32 * np.log(65536 / (2 * np.pi * turns)) / np.log(160000) for turns in (32, 1))
        frequencies *= 1 - 15 / 16 * np.clip((pairs - np.floor(fast)) / (np.ceil(slow) - np.floor(fast)), 0, 1)

    def norm(values, weight=1):
        return values / np.sqrt(np.square(values).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weight

    def rope(values, position):
        turned = np.ascontiguousarray(values[..., -64:]).view(complex) * np.exp(1j * position * frequencies)
        return np.concatenate([values[..., :-64], turned.view(float)], -1)

    def compressed(owner, width):
        values, logits = (
            x @ w[f"{owner}.wkv"].T,
            x @ w[f"{owner}.wgate"].T + w[f"{owner}.ape"][np.arange(len(x)) % ratio],
        )
        for first in range(0, len(x) - ratio + 1, ratio):
            spans = [np.s_[first : first + ratio, -width:]] + [np.s_[first - 4 : first, :width]] * (ratio == 4 <= first)
            terms, weights = (np.vstack([each[span] for span in spans]) for each in (values, np.exp(logits)))
            yield rope(norm((terms * weights).sum(0) / weights.sum(0), w[f"{owner}.norm"]), first)

    window = np.array([rope(row, t) for t, row in enumerate(norm(x @ w["wkv"].T, w["kv_norm"]))])
    rows = np.reshape([*compressed("compressor", 512)] if ratio else [], (-1, 512))
    keys = np.reshape([*compressed("indexer.compressor", 128)] if ratio == 4 else [], (-1, 128))
    outputs = []
    for t, c in enumerate(norm(x @ w["wq_a"].T, w["q_norm"])):
        chosen = np.arange((t + 1) // ratio if ratio else 0)
        if ratio == 4:
            dots = rope((w["indexer.wq_b"] @ c).reshape(-1, 128), t) @ keys[chosen].T
            chosen = np.argsort(-w["indexer.weights_proj"] @ x[t] @ np.maximum(dots, 0))[: config["index_topk"]]
        seen = np.vstack([window[max(t - 127, 0) : t + 1], rows[chosen]])
        weights = np.exp(rope(norm((w["wq_b"] @ c).reshape(-1, 512)), t) @ seen.T / np.sqrt(512))
        heads = rope(weights @ seen / (weights.sum(1) + np.exp(w["attn_sink"]))[:, None], -t)
        groups = zip(np.split(w["wo_a"], config["o_groups"]), np.split(heads.ravel(), config["o_groups"]), strict=True)
        outputs.append(w["wo_b"] @ np.concatenate([matrix @ part for matrix, part in groups]))
    return np.array(outputs)
