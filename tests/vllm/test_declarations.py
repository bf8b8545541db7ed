"""How vLLM finds the back end, and what the back end tells it."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

USUAL = {"head_size": 576, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": None, "use_mla": True}
LOAD_PLUGINS = """
import sys, vllm.plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum
"""


def printed(program):
    return subprocess.check_output([sys.executable, "-c", LOAD_PLUGINS + program], text=True).splitlines()[-1]


def test_the_entry_point_adds_one_name_and_imports_nothing_else():
    program = """
before, names = set(sys.modules), set(AttentionBackendEnum.__members__)
vllm.plugins.load_plugins_by_group("vllm.general_plugins")["cupymla"]()
sys.modules["_cupymla_vllm"].register()  # vLLM may load its plugins twice
print(set(AttentionBackendEnum.__members__) - names, [each for each in sys.modules.keys() - before if "cupy" in each])
"""
    assert printed(program) == "{'CUPYMLA'} ['_cupymla_vllm']"


def test_an_untried_version_is_refused_only_when_the_back_end_is_chosen():
    program = """
vllm.__version__ = "0.36.1+cu130"
vllm.plugins.load_general_plugins()
try:
    AttentionBackendEnum["CUPYMLA"].get_class()
except ImportError as error:
    print(error)
"""
    assert printed(program).startswith("vllm: expected version 0.35.0 or 0.36.0, got 0.36.1+cu130")


@pytest.fixture
def reasons(monkeypatch):
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.selector import AttentionSelectorConfig

    from cupymla.vllm import backends

    def validate(model_type="deepseek_v3", capability=(9, 0), **changes):
        model = SimpleNamespace(model_type=model_type, index_topk=2048 * changes.get("use_sparse", False))
        monkeypatch.setattr(backends, "_text_config", lambda: model)
        settings = AttentionSelectorConfig(**USUAL | changes)._asdict()
        found = backends.Backend.validate_configuration(device_capability=DeviceCapability(*capability), **settings)
        return found or backends.Backend.full_cls_name()[1]

    return validate


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"capability": (8, 0), "kv_cache_dtype": "fp8", "block_size": 16},
        {"capability": (12, 0), "dtype": torch.float16, "head_size": 320},
        {"use_dcp": True, "use_kv_connector": True, "use_adaptive_verification": True},
        {"use_batch_invariant": True},
    ],
    ids=str,
)
def test_dense_models_that_are_served(reasons, changes):
    assert reasons(**changes) == "DenseBackend"


@pytest.mark.parametrize("model_type", ["deepseek_v32", "glm_moe_dsa"])
def test_sparse_models_are_served_under_the_same_name(reasons, model_type):
    assert reasons(model_type, (8, 0), use_sparse=True, kv_cache_dtype="fp8_ds_mla") == "SparseBackend"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"use_mla": False}, "non-MLA"),
        ({"capability": (7, 5)}, "compute capability"),
        ({"dtype": torch.float32}, "dtype"),
        ({"head_size": 1088}, "head_size"),
        ({"kv_cache_dtype": "nvfp4_ds_mla"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "fp8_ds_mla", "head_size": 512}, "RoPE key of 64"),
        ({"has_sliding_window": True}, "sliding window"),
        ({"has_sink": True}, "sinks"),
        ({"use_non_causal": True}, "non-causal"),
        ({"use_pcp": True}, "PCP"),
        ({"use_dcp": True, "use_batch_invariant": True}, "batch invariance"),
        ({"model_type": "hy_v4", "use_sparse": True}, "not hy_v4"),
        ({"model_type": "deepseek_v32", "use_sparse": True, "use_dcp": True}, "DCP"),
        ({"model_type": "deepseek_v32", "use_sparse": True, "use_hisparse": True}, "HiSparse"),
    ],
    ids=str,
)
def test_what_is_refused(reasons, changes, reason):
    (given,) = reasons(**changes)
    assert reason in given
