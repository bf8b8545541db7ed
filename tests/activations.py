"""Queries, keys and values of a trained model, with its own attention output. Recorded once, into .cache/.

Run this file to make the recording ahead of time, for a machine that cannot reach the model.
"""

import os
from pathlib import Path

import numpy as np

MODEL, LAYERS = "HuggingFaceTB/SmolLM2-135M-Instruct", (0, 12, 28)
RECORDING = Path(__file__).parents[1] / ".cache" / "smollm2-attention.npz"
QUESTION = "A lighthouse keeper climbs 112 steps every {} hours. How many steps does she climb in a week?"
ANSWER = "A week has 168 hours, so she makes {} climbs. At 112 steps a climb, that comes to {:,} steps."


def _record():
    import torch
    import transformers
    from transformers.models.llama.modeling_llama import eager_attention_forward

    found = {}

    def spy(module, q, k, v, _, **settings):
        mask = torch.full((q.shape[2],) * 2, -torch.inf).triu(1)
        out, weights = eager_attention_forward(module, q, k, v, mask[None, None], **settings)
        if module.layer_idx in LAYERS:
            tensors = {"q": q[0].transpose(0, 1), "k": k[0].transpose(0, 1), "v": v[0].transpose(0, 1), "out": out[0]}
            tensors |= {"scale": torch.tensor(settings["scaling"]), "on_first_token": weights[0, :, 100:, 0].mean()}
            found.update({f"{name} {module.layer_idx}": tensor.numpy() for name, tensor in tensors.items()})
        return out, weights

    transformers.AttentionInterface.register("spy", spy)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="spy")
    turns = [
        {"role": role, "content": text}
        for hours in (4, 6, 7, 12)
        for role, text in (("user", QUESTION.format(hours)), ("assistant", ANSWER.format(168 // hours, 18816 // hours)))
    ]
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL).apply_chat_template(turns, return_tensors="pt")
    with torch.no_grad():
        model(tokens["input_ids"])
    RECORDING.parent.mkdir(exist_ok=True)
    draft = RECORDING.with_suffix(f".{os.getpid()}.npz")
    np.savez(draft, **found)
    draft.replace(RECORDING)


def load(layer):
    """q and out [tokens, 9, 64], k and v [tokens, 3, 64], and two scalars. OSError if the model is out of reach."""
    if not RECORDING.exists():
        _record()
    with np.load(RECORDING) as stored:
        return {name.split()[0]: stored[name] for name in stored if name.endswith(f" {layer}")}


if __name__ == "__main__":
    _record()
