"""Steps that no engine makes without a GPU: padded as for a CUDA graph, or on one rank's share of the context."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support import assert_close, attend, visibility

HEADS, PAGE, SCALE = 3, 16, 0.1
WIDTHS = {"q_lora_rank": None, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
WIDTHS |= {"qk_head_dim": 192, "v_head_dim": 128, "head_size": 576, "num_heads": HEADS, "num_kv_heads": 1}


@pytest.fixture
def make_impl(monkeypatch):
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config

    from cupymla.vllm import dense

    def make(invariant=False, **settings):
        monkeypatch.setattr(dense, "envs", SimpleNamespace(VLLM_BATCH_INVARIANT=invariant))
        usual = {"scale": SCALE, "kv_cache_dtype": "auto", "kv_b_proj": None, "attn_type": "decoder"}
        with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
            return dense.DenseImpl(**WIDTHS | usual | settings)

    monkeypatch.setattr(dense, "_INVARIANT_ROWS", 4 * HEADS)
    return make


def stepped(impl, q, sequences, counts):
    """Through shuffled pages, whose unused rows are NaN."""
    from cupymla.vllm.dense import Decodes

    table = np.random.default_rng(0).permutation(4 * len(counts)).reshape(-1, 4)
    pool = torch.full((table.size, PAGE, 576), torch.nan, dtype=torch.float16)
    for pages, rows in zip(table, sequences, strict=True):
        slots = torch.tensor((pages[:, None] * PAGE + np.arange(PAGE)).ravel()[: len(rows)])
        padded = torch.tensor(np.pad(rows, ((0, 2), (0, 0)), constant_values=np.nan))
        impl.do_kv_cache_update(padded[:, :512], padded[:, None, 512:], pool, slots, "auto", None)
    parts = table, [len(each) for each in sequences], np.cumsum([0, *counts])
    table, lengths, totals = (torch.tensor(each, dtype=torch.int32) for each in parts)
    return impl.forward_mqa(torch.tensor(q), pool, SimpleNamespace(decode=Decodes(table, lengths, None, totals)), None)


@pytest.mark.parametrize("invariant", [False, True])
def test_drafts_of_unequal_number_before_padding(make_impl, rng, invariant):
    counts, lengths = [1, 4, 2, 3, 0, 0], [50, 4, 17, 33, 0, 0]
    q = rng.standard_normal((sum(counts) + 3, HEADS, 576)).astype(np.float16)
    sequences = [rng.standard_normal((length, 576)).astype(np.float16) for length in lengths]
    out, _ = stepped(make_impl(invariant), q, sequences, counts)
    *own, padding = np.split(np.arange(len(q)), np.cumsum(counts))
    for tokens, rows in zip(own, sequences, strict=True):
        assert_close(
            out.numpy()[tokens], attend(q[tokens], rows, 512, SCALE, visibility(len(tokens), len(rows)))[0], 5e-3
        )
    assert_close(out.numpy()[padding], 0)


def test_ranks_that_share_a_context_can_merge_by_lse(make_impl, rng):
    """The second rank has none of the first sequence."""
    q, impl = rng.standard_normal((2, HEADS, 576)).astype(np.float16), make_impl()
    sequences = [rng.standard_normal((length, 576)).astype(np.float16) for length in (1, 77)]
    ranks = [stepped(impl, q, [each[rank::2] for each in sequences], [1, 1]) for rank in range(2)]
    outs, lses = (torch.stack(each).float() for each in zip(*ranks, strict=True))
    assert impl.can_return_lse_for_decode and impl.lse_base_on_e
    for token, rows in enumerate(sequences):
        want, _ = attend(q[[token]], rows, 512, SCALE, visibility(1, len(rows)))
        assert_close((lses.softmax(0)[..., None] * outs).sum(0)[token].numpy(), want[0], 5e-3)


@pytest.mark.parametrize("name", ["sinks", "sliding_window", "logits_soft_cap", "kv_sharing_target_layer_name"])
def test_a_setting_that_changes_the_arithmetic_is_refused_by_name(make_impl, name):
    with pytest.raises(NotImplementedError, match=name):
        make_impl(**{name: 1})
