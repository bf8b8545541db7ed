"""Converts a Llama with grouped-query attention into an ordinary `deepseek_v3` checkpoint, with no training.

    python examples/convert_to_mla.py FOLDER [--source PATH_OR_ID]

The idea is TransMLA's (Meng et al., 2025). Take each RoPE pair as a complex number: the kv heads then give several keys
at each frequency, and any invertible mix of those, undone in the queries, changes no score. PCA on some text finds the
mix whose first component carries the most. That one becomes MLA's rope key. The others join the values in the latent,
and their rotation gives way to its mean over distances, which is the approximation.

The result has DeepSeek-V3's latent of 512, heads of 128 + 64 and values of 128, and dense MLPs. Run it in bfloat16 or
float32: the latent before its norm is too small for float16.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALIBRATION_TEXT = topics["types"]
"""The section "The standard type hierarchy" of Python's manual, which comes with Python."""
CALIBRATION_SEQUENCES, CALIBRATION_LENGTH = 4, 512
LATENT, NOPE, ROPE, VALUE = 512, 128, 64, 128
INTERLEAVED = torch.arange(ROPE).view(2, -1).T.flatten()
"""Llama pairs the halves of a head, and DeepSeek neighbouring channels."""
NORM_EPS, SHRINK = 1e-6, 1e-5
"""An RMSNorm is linear on input so small that its eps dominates. vLLM takes the latent's eps from `rms_norm_eps`."""


def check(config: transformers.PreTrainedConfig) -> None:
    """Refuses a model that does not fit the geometry, or whose arithmetic would not carry over."""
    if config.model_type != "llama":
        raise ValueError(f"model_type: expected 'llama', got {config.model_type!r}")
    for name, got, allowed in (
        ("head_dim", config.head_dim, [ROPE]),
        ("num_key_value_heads", config.num_key_value_heads, list(range(1, 2 + NOPE // ROPE))),
        ("rope_type", config.rope_parameters["rope_type"], ["default"]),
        ("attention_bias", config.attention_bias, [False]),
        ("mlp_bias", config.mlp_bias, [False]),
    ):
        if got not in allowed:
            raise ValueError(f"{name}: expected {' or '.join(map(repr, allowed))}, got {got!r}")


def input_moments(llama: transformers.LlamaForCausalLM, tokens: torch.Tensor) -> list[torch.Tensor]:
    """For each layer, the mean of x xᵀ over its attention's inputs x. Every statistic below follows from it."""
    moments = []

    def record(module: torch.nn.Module, arguments: object, x: torch.Tensor) -> None:
        x = x.flatten(0, 1).double()
        moments.append(x.T @ x / len(x))

    hooks = [layer.input_layernorm.register_forward_hook(record) for layer in llama.model.layers]
    llama.model(tokens, use_cache=False)
    for hook in hooks:
        hook.remove()
    return moments


def as_complex(weight: torch.Tensor) -> torch.Tensor:
    """From [heads · 64, hidden] to [heads, 32 frequencies, hidden]. Llama pairs channel i with i + 32."""
    return torch.complex(*weight.double().unflatten(0, (-1, 2, ROPE // 2)).unbind(1))


def as_real(weight: torch.Tensor) -> torch.Tensor:
    """From [..., heads, 32 frequencies, hidden] to [..., heads · 64, hidden]."""
    return torch.cat([weight.real, weight.imag], -2).flatten(-3, -2)


def output_rms(weight: torch.Tensor, moment: torch.Tensor) -> torch.Tensor:
    """Of each row's output on the calibration text. It is never quite zero, so that it can divide."""
    rms = ((weight @ moment.to(weight.dtype)) * weight.conj()).sum(-1).real.clamp(min=0).sqrt()
    return rms.clamp(min=1e-4 * rms.max())


def mean_rotation(frequencies: torch.Tensor, length: int) -> torch.Tensor:
    """Of a query against a key, if attention falls as 1 / (distance + 1). It is near 1 for the slow frequencies."""
    distances = torch.arange(length, dtype=torch.float64)[:, None]
    shares = 1 / (distances + 1)
    return (shares * torch.exp(1j * distances * frequencies)).sum(0) / shares.sum()


def mix_keys(
    attention: torch.nn.Module, moment: torch.Tensor, rotation: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Queries [heads, kv heads · 64, hidden] and one key [kv heads · 64, hidden], the largest component first."""
    keys = as_complex(attention.k_proj.weight)
    queries = as_complex(attention.q_proj.weight).unflatten(0, (len(keys), -1))
    # An error in a key costs in proportion to the queries that read it.
    importance = output_rms(queries, moment).square().mean(1).sqrt()
    importance = (importance / importance.mean(0))[..., None]
    keys, queries = keys * importance, queries / importance[:, None]
    covariance = torch.einsum("gfx,jfx->fgj", keys @ moment.to(keys.dtype), keys.conj())
    mix = torch.linalg.eigh(covariance).eigenvectors.flip(-1).conj()  # [frequency, kv head, component]
    queries = torch.einsum("fgc,ghfx->ghcfx", mix, queries).flatten(0, 1)
    queries[:, 1:] *= rotation[:, None]
    return as_real(queries), as_real(torch.einsum("fgc,gfx->cfx", mix, keys))


def padded(values: torch.Tensor, width: int) -> torch.Tensor:
    """With zeros along the second axis of three."""
    return torch.nn.functional.pad(values, (0, 0, 0, width - values.shape[1]))


def convert_attention(
    attention: torch.nn.Module, moment: torch.Tensor, rotation: torch.Tensor, random: torch.Generator
) -> dict[str, torch.Tensor]:
    queries, key = mix_keys(attention, moment, rotation)
    heads, kv_heads, unrotated = len(queries), len(key) // ROPE, len(key) - ROPE
    queries = torch.cat([padded(queries[:, ROPE:], NOPE), queries[:, INTERLEAVED]], 1)

    # Channels of unit size, spread evenly over the latent, leave no outliers for an 8-bit cache.
    content = torch.cat([key[ROPE:], attention.v_proj.weight.double()])
    sizes = output_rms(content, moment)[:, None]
    spread = torch.linalg.qr(torch.randn(LATENT, len(content), generator=random, dtype=torch.float64)).Q
    to_latent, from_latent = spread @ (content / sizes), sizes * spread.T

    to_keys = from_latent[:unrotated].expand(heads, -1, -1)
    to_values = from_latent[unrotated:].unflatten(0, (kv_heads, -1)).repeat_interleave(heads // kv_heads, 0)
    return {
        "q_proj": queries.flatten(0, 1) * ((NOPE + ROPE) / ROPE) ** 0.5,  # undoes the wider head's softmax scale
        "kv_a_proj_with_mqa": torch.cat([to_latent * SHRINK, key[INTERLEAVED]]),
        "kv_a_layernorm": torch.full((LATENT,), NORM_EPS**0.5 / SHRINK),
        "kv_b_proj": torch.cat([padded(to_keys, NOPE), padded(to_values, VALUE)], 1).flatten(0, 1),
        "o_proj": padded(attention.o_proj.weight.T.unflatten(0, (heads, -1)), VALUE).flatten(0, 1).T,
    }


@torch.no_grad()
def convert(
    llama: transformers.LlamaForCausalLM, tokens: torch.Tensor, dtype: torch.dtype = torch.bfloat16
) -> transformers.DeepseekV3ForCausalLM:
    """`tokens [sequences, length]` are the calibration text."""
    check(llama.config)
    weights = {name: each.to(dtype, copy=True) for name, each in llama.state_dict().items() if "self_attn" not in name}
    random = torch.Generator().manual_seed(0)
    rotation = mean_rotation(llama.model.rotary_emb.inv_freq, tokens.shape[1])
    for index, moment in enumerate(input_moments(llama, tokens)):
        for name, weight in convert_attention(llama.model.layers[index].self_attn, moment, rotation, random).items():
            weights[f"model.layers.{index}.self_attn.{name}.weight"] = weight.to(dtype).contiguous()

    kept = (
        "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads hidden_act rope_parameters "
        "max_position_embeddings bos_token_id eos_token_id pad_token_id"
    )
    config = transformers.DeepseekV3Config(
        **{name: getattr(llama.config, name) for name in kept.split()},
        num_key_value_heads=llama.config.num_attention_heads,
        first_k_dense_replace=llama.config.num_hidden_layers,
        q_lora_rank=None,
        kv_lora_rank=LATENT,
        qk_nope_head_dim=NOPE,
        qk_rope_head_dim=ROPE,
        v_head_dim=VALUE,
        rope_interleave=True,  # vLLM reads neither this setting nor the next, and takes these values
        tie_word_embeddings=False,
        rms_norm_eps=NORM_EPS,
    )
    model = transformers.DeepseekV3ForCausalLM.from_pretrained(None, config=config, state_dict=weights, dtype=dtype)
    model.generation_config = llama.generation_config
    return model


def write(source: str, folder: Path) -> None:
    """The folder appears only once it is complete."""
    if folder.exists():
        raise FileExistsError(f"{folder} exists already")
    check(transformers.AutoConfig.from_pretrained(source))
    folder.parent.mkdir(parents=True, exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    llama = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    count = CALIBRATION_SEQUENCES * CALIBRATION_LENGTH
    tokens = tokenizer(CALIBRATION_TEXT, return_tensors="pt", verbose=False).input_ids[0, :count]
    print(f"Calibrating on {count:,} tokens", file=sys.stderr)
    model = convert(llama, tokens.view(CALIBRATION_SEQUENCES, CALIBRATION_LENGTH))
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, folder.name)
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        draft.rename(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="to write the checkpoint to")
    parser.add_argument("--source", metavar="PATH_OR_ID", default=SOURCE, help="the Llama (default: %(default)s)")
    arguments = parser.parse_args()
    print(f"Converting {arguments.source} into {arguments.folder}", file=sys.stderr)
    try:
        write(arguments.source, arguments.folder)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: error: {' '.join(str(error).split())}\n")


if __name__ == "__main__":
    main()
