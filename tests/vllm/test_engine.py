"""Whole engines against transformers. A second round of prompts starts with tokens of the first."""

import numpy as np
import pytest
import torch

from tests.vllm import engine, models

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 2, "prompt_lookup_max": 3}
INDEXER = "indexer.k_norm", "indexer.wq_b"
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 256}
YARN |= {"mscale": 1.0, "mscale_all_dim": 0.7}


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "portable"))])
def where(request):
    return request.param


def rounds(longest):
    def tokens(count):
        return rng.integers(models.VOCABULARY, size=count).tolist()

    rng = np.random.default_rng(0)
    first = [tokens(count) for count in (longest, 3, longest // 10)]
    return first, [first[0][: longest // 2] + tokens(longest // 2 - 9), first[0] + tokens(2)]


def checked(folder, where, family, longest, fp8=(), dtype="bfloat16", changes=(), **options):
    model, (first, second) = models.build(family, folder / "model", **dict(changes)), rounds(longest)
    result = engine.generate(folder, where, folder / "model", [first, second], dtype=dtype, **options)
    models.assert_within_rounding(model, first + second, result["answers"], dtype=getattr(torch, dtype), fp8=fp8)
    assert all(each["cached"] for each in result["answers"][len(first) :])
    assert bool(result["drafts"]) == ("speculative_config" in options)
    return set(result["calls"])


def test_a_dense_model_with_chunked_prompts_and_drafts(tmp_path, where):
    options = {"max_num_batched_tokens": 320, "speculative_config": NGRAM}
    calls = checked(tmp_path, where, "DeepseekV3", 700, dtype="float16", **options)
    assert calls >= {"norm_rope", "decode", "shared_rope_attention", "merge_states"} and "write" not in calls


@pytest.mark.parametrize("changes", [{"q_lora_rank": None}, {"rope_parameters": YARN}], ids=["no query latent", "YaRN"])
def test_other_prologs(tmp_path, where, changes):
    assert "norm_rope" in checked(tmp_path, where, "DeepseekV3", 200, changes=changes, block_size=16)


def test_a_module_that_is_not_adopted_keeps_vllms_prolog(tmp_path, where):
    options = {"compilation_config": {"custom_ops": ["none"], "pass_config": {"fuse_attn_quant": True}}}
    calls = checked(tmp_path, where, "DeepseekV3", 200, block_size=16, **options)
    assert calls - {"write"} == {"decode"}  # on a GPU the write is replayed in a graph


def test_an_fp8_cache_takes_the_layers_scale(tmp_path, where):
    options = {"max_num_batched_tokens": 320, "kv_cache_dtype": "fp8", "block_size": 16}
    options |= {"k_scale": 8.0, "changes": {"k_scale": 8.0}}
    assert "merge_states" in checked(tmp_path, where, "DeepseekV3", 600, ["kv_a_layernorm"], **options)


def test_batch_invariant_mode_decodes_the_prompts_too(tmp_path, where):
    """In float16, since this mode's GEMMs are in Triton, whose interpreter cannot multiply bfloat16."""
    options = {"max_num_batched_tokens": 280, "environment": {"VLLM_BATCH_INVARIANT": "1"}, "new_tokens": 6}
    options |= {"dtype": "float16", "changes": {"num_hidden_layers": 1}}
    assert checked(tmp_path, where, "DeepseekV3", 300, **options) == {"norm_rope", "decode"}


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["DeepseekV3", "DeepseekV32"])
def test_batch_invariant_mode_gives_the_same_bits_however_a_prompt_is_cut(tmp_path, family):
    models.build(family, tmp_path / "model")
    prompts, options = rounds(1500)[0], {"dtype": "bfloat16", "environment": {"VLLM_BATCH_INVARIANT": "1"}}
    alone, among_others = (
        engine.generate(tmp_path, "cuda", tmp_path / "model", [batch], max_num_batched_tokens=budget, **options)
        for batch, budget in ((prompts[:1], 2048), (prompts[::-1], 333))
    )
    assert alone["answers"][0] == among_others["answers"][-1]


def test_a_sparse_model(tmp_path, where):
    calls = checked(tmp_path, where, "DeepseekV32", 400, INDEXER, max_num_batched_tokens=100)
    assert calls >= {"select_slots_into", "sparse_decode", "head_gemm", "shared_rope_attention"}


def test_short_prompts_of_a_sparse_model_are_dense_after_a_prefix_hit_too(tmp_path, where):
    calls = checked(tmp_path, where, "DeepseekV32", 100, INDEXER, block_size=16, new_tokens=1)
    assert "shared_rope_attention" in calls and "sparse_decode" not in calls


def test_shared_selections_and_drafts_on_a_grouped_fp8_cache(tmp_path, where):
    options = {"max_num_batched_tokens": 250, "kv_cache_dtype": "fp8_ds_mla", "speculative_config": NGRAM}
    checked(tmp_path, where, "GlmMoeDsa", 400, [*INDEXER, "kv_a_layernorm"], **options)


@pytest.mark.parametrize("family", ["DeepseekV3", "DeepseekV32"])
def test_a_kv_connector_loads_and_saves_every_layer(tmp_path, family):
    models.build(family, tmp_path / "model", num_hidden_layers=2)
    connector = {"kv_connector": "Recorder", "kv_connector_module_path": "tests.vllm.connector", "kv_role": "kv_both"}
    connector |= {"kv_connector_extra_config": {"log": str(tmp_path / "log")}}
    engine.generate(
        tmp_path, "cpu", tmp_path / "model", [[[1, 2, 3]]], 2, dtype="bfloat16", kv_transfer_config=connector
    )
    step = [f"{verb} model.layers.{index}.self_attn.attn" for index in range(2) for verb in ("load", "save")]
    assert (tmp_path / "log").read_text(encoding="utf-8").splitlines() == 2 * step


def test_a_refusal_comes_at_start_up_with_its_reason(tmp_path, where):
    models.build("DeepseekV3", tmp_path / "model")
    with pytest.raises(RuntimeError, match="kv_cache_dtype not supported"):
        engine.generate(tmp_path, where, tmp_path / "model", [], dtype="bfloat16", kv_cache_dtype="fp8_e5m2")


def test_a_sparse_draft_layer_reuses_its_selection(tmp_path, where):
    """transformers has no such layer, so the weights are dummies."""
    draft = {"num_nextn_predict_layers": 1, "index_share_for_mtp_iteration": True, "moe_intermediate_size": 64}
    draft |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    models.build("DeepseekV32", tmp_path / "model", num_hidden_layers=1, **draft)
    options = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}, "enforce_eager": True}
    options |= {"dtype": "bfloat16", "load_format": "dummy"}
    result = engine.generate(tmp_path, where, tmp_path / "model", [[[1, 2, 3] * 50]], 5, **options)
    second_drafts = result["drafts"] // 2  # each attends, and selects nothing
    assert result["calls"]["sparse_decode"] - result["calls"]["select_slots_into"] >= second_drafts > 0
