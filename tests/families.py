"""Random layers with the optional parts, at their families' widths. They need no transformers."""

import json
import tempfile

import numpy as np
from safetensors.numpy import save_file

import cupymla
from cupymla.models.geometry import Geometry

HIDDEN, HEADS = 320, 5
_DOTS3_WINDOWS = {"swa_num_attention_heads": HEADS, "swa_q_lora_rank": 208, "sliding_window": 20}
_SCALES = {
    f"{part}softmax_scaling.{name}": (n,) for part, n in (("", HEADS), ("indexer.", 32)) for name in ("scale", "bias")
}
FAMILIES = {
    "hy_v4": ((208, 512, 192, 64, 256), {}, {"g_proj.weight": (HEADS * 256, HIDDEN), "sinks": (HEADS,)}),
    "axk2": ((208, 128, 64, 32, 64), {}, {}),
    "dots3_note": (
        (208, 1024, 192, 64, 128),
        _DOTS3_WINDOWS | {"layer_types": ["sliding_attention"]},
        {"g_proj.weight": (HEADS, HIDDEN), "k_rope_only_layernorm.weight": (64,)},
    ),
    "mistral_large4": (
        (None, 512, 128, 0, 128),
        {"no_rope_layers": [0]},
        _SCALES | {f"indexer.q_input_norm.{name}": (HIDDEN,) for name in ("weight", "bias")},
    ),
    "glm5_next": (
        (208, 512, 256, 0, 256),
        {"layer_types": ["full_attention"], "index_kpool": 4},
        {"indexer.index_kpool_compress_gate": (128, HIDDEN), "indexer.index_kpool_compress_ape": (4, 128)},
    ),
}
"""The widths, as in `Geometry`; the settings; and the shapes of further tensors."""


def family_layer(name, device, dtype="bfloat16", top_k=24, **keywords):
    (widths, settings, extra), rng = FAMILIES[name], np.random.default_rng(0)
    shapes = Geometry(HIDDEN, HEADS, *widths).shapes(False, gate_in_query=name == "axk2") | extra
    if name != "dots3_note":
        own = {"wq_b.weight": (32 * 128, widths[0] or HIDDEN), "wk.weight": (128, HIDDEN)}
        own |= {"weights_proj.weight": (32, HIDDEN), "k_norm.weight": (128,), "k_norm.bias": (128,)}
        shapes |= {f"indexer.{key}": shape for key, shape in own.items()}
    tensors = {
        f"layers.0.self_attn.{key}": np.float32(
            rng.normal(0, shape[1] ** -0.5, shape) if shape[1:] else rng.uniform(0.25, 0.75, shape)
        )
        for key, shape in shapes.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, f"{folder}/model.safetensors")
        with open(f"{folder}/config.json", "w", encoding="utf-8") as file:
            json.dump({"model_type": name, "num_attention_heads": HEADS, "index_topk": top_k} | settings, file)
        return cupymla.MLALayer.from_pretrained(folder, dtype=dtype, device=device, **keywords)
