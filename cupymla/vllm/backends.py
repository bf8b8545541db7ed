"""What the back end declares to vLLM, which refuses everything else as it starts."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend

from ..runtime import toolkit
from . import dense, sparse
from .caches import FORMATS, PageSizes

_SPARSE_MODELS = "deepseek_v32", "glm_moe_dsa"
_DS_MLA = 576, torch.bfloat16
"""The row's width and the dtype that the format fp8_ds_mla is for."""


class DenseBackend(PageSizes, MLACommonBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = list(FORMATS)

    @staticmethod
    def get_name() -> str:
        return "CUPYMLA"

    @staticmethod
    def get_impl_cls() -> type:
        return dense.DenseImpl

    @staticmethod
    def get_builder_cls() -> type:
        return dense.DenseBuilder

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def validate_configuration(cls, **settings: Any) -> list[str]:
        reasons: list[str] = super().validate_configuration(**settings)
        if current_platform.is_cuda() and (missing := toolkit.why_no_gpu()):
            reasons.append(f"cupymla cannot use the GPU: {missing}")
        if settings["kv_cache_dtype"] == "fp8_ds_mla" and (settings["head_size"], settings["dtype"]) != _DS_MLA:
            reasons.append("fp8_ds_mla needs a bfloat16 model with a latent of 512 and a RoPE key of 64")
        if settings.get("use_dcp") and settings.get("use_batch_invariant"):
            reasons.append("batch invariance not supported with decode context parallelism")
        return reasons


class SparseBackend(DenseBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return sparse.SparseImpl

    @staticmethod
    def get_builder_cls() -> type:
        return sparse.SparseBuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def validate_configuration(cls, **settings: Any) -> list[str]:
        reasons, model_type = super().validate_configuration(**settings), _text_config().model_type
        if model_type not in _SPARSE_MODELS:
            reasons.append(f"of sparse models only {' and '.join(_SPARSE_MODELS)} are supported, not {model_type}")
        return reasons


def _text_config() -> Any:
    config: VllmConfig = get_current_vllm_config()
    return config.model_config and config.model_config.hf_text_config


class Backend(AttentionBackend):
    """The class behind the name CUPYMLA.

    In vLLM a back end is either dense or sparse. It validates this class and then loads the one that `full_cls_name`
    names, which lets one name serve both.
    """

    @staticmethod
    def _of_model() -> type[DenseBackend]:
        return SparseBackend if getattr(_text_config(), "index_topk", None) else DenseBackend

    @classmethod
    def validate_configuration(cls, **settings: Any) -> list[str]:
        return cls._of_model().validate_configuration(**settings)

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        return __name__, cls._of_model().__name__
