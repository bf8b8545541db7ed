"""decode and prefill on real input: what transformers' own attention computes."""

import functools
import itertools

import numpy as np
import pytest

from cupymla import BlockManager, PagedCache, decode, prefill
from tests import activations
from tests.support import FLOATS, FORMATS, TOLERANCE, assert_close, attend, get, rms, rounding_to, visibility

TOKENS = 150


@functools.cache
def deepseek(heads):
    """DeepseekV3Attention on two sequences: its queries and rows, w_uk and w_uv, the module, and its output."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as modeling

    torch.manual_seed(heads)
    config = transformers.DeepseekV3Config(
        hidden_size=512,
        q_lora_rank=192,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        attn_implementation="eager",
    )
    module = modeling.DeepseekV3Attention(config, 0).requires_grad_(False)
    for linear in (module.q_a_proj, module.q_b_proj, module.kv_a_proj_with_mqa, module.kv_b_proj, module.o_proj):
        linear.weight.normal_(std=linear.in_features**-0.5 * (3 if linear is module.q_b_proj else 1))
    x = torch.randn(2, TOKENS, 512)
    cos, sin = modeling.DeepseekV3RotaryEmbedding(config)(x, torch.arange(TOKENS)[None])
    want, weights = module(x, (cos, sin), torch.full((1, 1, TOKENS, TOKENS), -torch.inf).triu(1))
    assert weights[:, :, -1].amax(-1).mean() > 0.3, "the softmax should be far from uniform"

    q = module.q_b_proj(module.q_a_layernorm(module.q_a_proj(x))).unflatten(-1, (heads, 192))
    latent, rope = module.kv_a_proj_with_mqa(x).split([512, 64], -1)
    q_rope, rope = modeling.apply_rotary_pos_emb_interleave(q[..., 128:], rope[:, :, None], cos, sin, unsqueeze_dim=2)
    w_uk, w_uv = module.kv_b_proj.weight.view(heads, 256, 512).split(128, 1)
    inputs = q[..., :128], q_rope, module.kv_a_layernorm(latent), rope[:, :, 0]
    return inputs, (w_uk, w_uv.transpose(1, 2)), module, want


def run_turns(place, heads, dtype, ends, attend):
    """`attend(q_nope, q_rope, (w_uk, w_uv), cache, step, scale)` gives each head's values, at each of `ends`."""
    torch = pytest.importorskip("torch")
    if place.on_gpu and not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    inputs, weights, module, want = deepseek(heads)
    inputs, weights = ([each.to(place.device, getattr(torch, dtype)) for each in group] for group in (inputs, weights))
    cache = PagedCache.from_rows(inputs[0].new_full((24, 16, 576), torch.nan))
    manager = BlockManager(cache)
    for before, after in itertools.pairwise([(0, 0), *ends]):
        step = manager.advance({b: after[b] - before[b] for b in range(2)})
        *q, latent, rope, expected = (
            torch.cat([x[b, before[b] : after[b]] for b in range(2)]) for x in (*inputs, want)
        )
        cache.write(latent, rope, step.slots)
        values = attend(*q, weights, cache, step, module.scaling)
        assert (values.dtype, values.device) == (q[0].dtype, q[0].device)
        assert_close(module.o_proj(values.float().cpu().flatten(1)), expected, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("heads", [16, 128])
def test_decode_gives_deepseek_v3s_attention(place, heads, dtype):
    def absorbed(q_nope, q_rope, weights, cache, step, scale):
        q_latent = (q_nope.transpose(0, 1) @ weights[0]).transpose(0, 1)
        out, _ = decode(q_latent, q_rope, cache, step.block_table, step.seq_lens, scale=scale, cu_q_lens=step.cu_q_lens)
        return (out.transpose(0, 1) @ weights[1]).transpose(0, 1)

    prompts, mixed, single, drafts = (100, 37), (101, 140), (102, 141), (106, 145)
    run_turns(place, heads, dtype, [prompts, mixed, single, drafts, (TOKENS, TOKENS)], absorbed)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("heads", "form"), [(16, "expanded"), (16, "absorbed"), (128, "expanded")])
def test_prefill_gives_deepseek_v3s_attention_on_a_second_turn(place, heads, form, dtype):
    def chunked(q_nope, q_rope, weights, cache, step, scale):
        metadata = step.block_table, step.host.seq_lens, step.host.cu_q_lens
        return prefill(q_nope, q_rope, *weights, cache, *metadata, scale=scale, budget=48, form=form)[0]

    run_turns(place, heads, dtype, [(100, 37), (TOKENS, TOKENS)], chunked)


def trained(layer, dtype):
    """A row holds SmolLM2's three key heads, then its three value heads; a query is zero outside its key head."""
    try:
        real = activations.load(layer)
    except (ImportError, OSError) as error:
        pytest.skip(f"needs {activations.MODEL}: {error}")
    assert layer == 0 or real["on_first_token"] > 0.3, "later layers should have an attention sink"
    tokens = len(real["q"])
    rows, q = np.zeros((tokens, 512), dtype), np.zeros((tokens, 9, 8, 64), dtype)
    rows[:, :384] = np.hstack([real["k"], real["v"]]).reshape(tokens, 384)
    q[:, range(9), np.arange(9) // 3] = real["q"]
    return q.reshape(tokens, 9, 512), rows, float(real["scale"]), real["out"]


def values(out):
    return get(out).astype(np.float64).reshape(-1, 9, 8, 64)[:, range(9), 3 + np.arange(9) // 3]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("layer", activations.LAYERS)
def test_trained_activations(place, layer, format):
    dtype = format if format in FLOATS else "bfloat16"
    q, rows, scale, want = trained(layer, dtype)
    tokens = len(rows)
    cache = place.cache(8, rope_dim=0, format=format)
    manager, outs = BlockManager(cache), []
    for start, end in itertools.pairwise([0, *range(tokens - 5, tokens + 1)]):
        step = manager.advance({0: end - start})
        cache.write(place.put(rows[start:end]), None, step.slots)
        outs.append(get(decode(place.put(q[start:end]), None, cache, step.block_table, step.seq_lens, scale=scale)[0]))
    got = values(np.concatenate(outs))

    if dtype == "float32":
        assert_close(got, want, TOLERANCE[dtype])
        return
    # Rounding the inputs moves the result; we may add no more than a plain implementation in that type does.
    stored, causal = get(cache.read(range(tokens), dtype="float32")[0]), visibility(tokens, tokens)
    exact = values(attend(q, stored, 512, scale, causal)[0])
    plain = values(attend(q, stored, 512, scale, causal, rounding_to(dtype))[0])
    assert rms(got - exact) <= 2 * rms(plain - exact)
    if format == dtype:
        assert rms(got - want) <= TOLERANCE[dtype] * rms(want)
