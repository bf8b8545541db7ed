"""Lets vLLM's wheel for CUDA run its whole engine with no GPU. Call `install` before anything else imports vLLM.

The scheduler, the model runner and the models are those of a GPU. Triton interprets their kernels, the other layers
run in torch, and our attention runs in the NumPy reference. Nothing is compiled, and no CUDA graph is captured.
"""

import os

import ml_dtypes
import numpy as np

OPTIONS = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
OPTIONS["kernel_config"] = {"enable_jit_warmup": False}
_ON_CUDA = dict.fromkeys(("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"), "model:DeepseekV32ForCausalLM")
_ON_CUDA["DeepseekV32MTPModel"] = "mtp:DeepseekV32MTP"
"""The classes of the sparse models, for which vLLM has others on a CPU."""


def _round_as_a_gpu_does():
    """Triton's interpreter truncates to bfloat16, and drops the carry when it rounds to fp8."""
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float
    narrow = {tl.bfloat16: ml_dtypes.bfloat16, tl.float8e4nv: ml_dtypes.float8_e4m3fn}

    def rounded(values, source, target, mode):
        if source != tl.float32 or target not in narrow:
            return convert(values, source, target, mode)
        values = np.clip(values, -448, 448) if target == tl.float8e4nv else values
        return values.astype(narrow[target]).view(f"uint{target.primitive_bitwidth}")

    interpreter._convert_float = rounded


def install():
    os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    import torch
    import vllm.platforms

    _round_as_a_gpu_does()
    vllm.platforms.cpu_platform_plugin = lambda: "tests.vllm.cpu_platform.Platform"
    torch.ops._C.init_cpu_memory_env = lambda nodes: None  # for NUMA, and only in the wheel for CPUs
    torch.cuda.is_current_stream_capturing = lambda: False
    from vllm.model_executor.layers import utils

    pack = utils.dispatch_cpu_unquantized_gemm  # on a GPU a layer keeps its weight
    utils.dispatch_cpu_unquantized_gemm = lambda layer, remove_weight: pack(layer, remove_weight=False)
    for name, path in _ON_CUDA.items():
        vllm.ModelRegistry.register_model(name, f"vllm.models.deepseek_v32.nvidia.{path}")
