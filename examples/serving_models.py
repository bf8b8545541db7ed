"""The models that serving.py can serve. Each makes its caches, and turns a step's tokens into logits."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

import cupymla

VOCABULARY, HIDDEN, LAYERS = 32, 128, 2


class Pretrained:
    """A transformers model, with its attention patched."""

    def __init__(self, folder: str, device: str | None = None) -> None:
        import torch
        import transformers

        from cupymla import hf

        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        dtype = "float32" if device == "cpu" else "auto"
        self.model = hf.patch(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device))
        self.model.requires_grad_(False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.end: int | None = self.tokenizer.eos_token_id

    def new_caches(self, num_pages: int, page_size: int) -> list[cupymla.PagedCache]:
        from cupymla import hf

        return hf.new_caches(self.model, num_pages, page_size)

    def __call__(self, tokens: list[int], caches: list[cupymla.PagedCache], step: cupymla.Step) -> Any:
        return self.model(step.slots.new_tensor([tokens]), step=step, caches=caches).logits[0]

    def encode(self, system: str, question: str) -> list[int]:
        turns = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        return list(self.tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"])

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))


class Random:
    """Embeddings, `MLALayer`s and an output head, whose tokens mean nothing. A real model also has MLPs."""

    end = None

    def __init__(self, device: str | None = None) -> None:
        random = np.random.default_rng(0)
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(Path(folder), random)
            self.layers = [cupymla.MLALayer.from_pretrained(folder, index, device=device) for index in range(LAYERS)]
        self.xp: Any = np if self.layers[0].device == "cpu" else __import__("cupy")
        self.embeddings = self.xp.asarray(random.standard_normal((VOCABULARY, HIDDEN), np.float32))
        self.head = self.xp.asarray(random.standard_normal((HIDDEN, VOCABULARY), np.float32) / 4)

    def new_caches(self, num_pages: int, page_size: int) -> list[cupymla.PagedCache]:
        return [layer.new_cache(num_pages, page_size) for layer in self.layers]

    def __call__(self, tokens: list[int], caches: list[cupymla.PagedCache], step: cupymla.Step) -> Any:
        """Cache a step's tokens, and return their logits."""
        x = self.embeddings[self.xp.asarray(tokens, dtype=np.int64)]
        for layer, cache in zip(self.layers, caches, strict=True):
            x = x + layer(normalised(x), cache, step)
        return normalised(x) @ self.head

    def encode(self, system: str, question: str) -> list[int]:
        return [byte % VOCABULARY for byte in (system + question).encode()]

    def decode(self, tokens: list[int]) -> str:
        return " ".join(map(str, tokens))


def normalised(x: Any) -> Any:
    return x / (x * x).mean(axis=1, keepdims=True) ** 0.5


def write_checkpoint(folder: Path, random: np.random.Generator) -> None:
    heads, latent, nope, rope, value = 4, 64, 32, 16, 32
    shapes = {
        "q_proj": (heads * (nope + rope), HIDDEN),
        "kv_a_proj_with_mqa": (latent + rope, HIDDEN),
        "kv_b_proj": (heads * (nope + value), latent),
        "o_proj": (HIDDEN, heads * value),
    }
    tensors = {}
    for prefix in (f"model.layers.{index}.self_attn" for index in range(LAYERS)):
        tensors[f"{prefix}.kv_a_layernorm.weight"] = np.ones(latent, np.float32)
        for name, shape in shapes.items():
            tensors[f"{prefix}.{name}.weight"] = random.standard_normal(shape, np.float32) * 1.2 / shape[1] ** 0.5
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "deepseek_v3", "num_attention_heads": heads}))
