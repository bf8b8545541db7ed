"""FlashMLA's functions, in a module of the name that it gives them. `ops/flash_mla.py` checks the tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ops import flash_mla as ops
from ..specs import checks

_SPARSE_ONLY = "attn_sink", "topk_length", "extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"


@dataclass
class FlashMLASchedMeta:
    """Stays empty, since our kernels divide their work themselves. So one serves calls of any shapes and lengths."""

    have_initialized: bool = False
    config: Any = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """What `flash_mla_with_kvcache` takes as `tile_scheduler_metadata` and `num_splits`. No argument is used."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Decodes on a paged cache: over whole sequences, or with `indices` over the rows that each query names.

    Args:
        q: [B, n, H, D].
        k_cache: [pages, page_size, kv_heads, D]. A row is a key, and its first `head_dim_v` columns are the value.
        block_table: [B, pages]; unused with `indices`, as is `cache_seqlens [B]`.
        softmax_scale: by default 1 / sqrt(D).
        causal: of n queries on L keys, query j sees keys 0 to L - n + j. Not with `indices`.
        is_fp8_kvcache: rows are 656 bytes in the format `fp8_grouped` if D is 576, or 584 in `fp8_v4` if D is 512.
        indices: [B, n, k] slots. Those that lie outside the cache are skipped. The arguments below need it.
        attn_sink: float32 [H], logits that join the softmax's denominator, but not `lse`.
        extra_k_cache: a second cache like the first, with `extra_indices_in_kvcache` and `extra_topk_length`.
        topk_length: [B], how many leading indices count, for each query of a sequence.

    Returns:
        `out [B, n, H, head_dim_v]`, and float32 `lse [B, H, n]` as a transposed view. A query that sees no key gives
        0 and +inf.
    """
    if not isinstance(tile_scheduler_metadata, FlashMLASchedMeta):
        got = type(tile_scheduler_metadata).__name__
        raise TypeError(f"tile_scheduler_metadata: expected the FlashMLASchedMeta from get_mla_metadata, got {got}")
    if num_splits is not None:
        raise TypeError(f"num_splits: expected None, as get_mla_metadata gives, got {type(num_splits).__name__}")
    _require_tensor(q, "q")
    options = ops.Options(
        checks.count(head_dim_v, "head_dim_v"), _scale(softmax_scale), bool(causal), bool(is_fp8_kvcache)
    )
    extra = extra_k_cache, extra_indices_in_kvcache, extra_topk_length
    if indices is not None:
        if causal:
            raise ValueError("causal: expected False, since indices say what each query sees, got True")
        out, lse = _eager(ops.sparse_decode)(options, q, attn_sink, k_cache, indices, topk_length, *extra)
    else:
        for name, value in zip(_SPARSE_ONLY, (attn_sink, topk_length, *extra), strict=True):
            if value is not None:
                raise ValueError(f"{name}: expected None, since indices is None, got {type(value).__name__}")
        out, lse = _eager(ops.dense_decode)(options, q, k_cache, block_table, cache_seqlens)
    return out, lse.transpose(1, 2)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attends with each query of a prompt to the rows that it names.

    Args:
        q: [T, H, D].
        kv: [S, kv_heads, D]. A row is a key, and its first `d_v` columns are the value.
        indices: [T, kv_heads, k]. Those that are not from 0 to S - 1 are skipped.
        attn_sink: float32 [H], logits that join the softmax's denominator, and change nothing but `out`.
        topk_length: [T], how many leading indices count.

    Returns:
        `out [T, H, d_v]`; float32 `max_logits [T, H]`, the largest scaled scores; and float32 `lse [T, H]`. A query
        that sees no key gives 0, -inf and +inf.
    """
    _require_tensor(q, "q")
    options = ops.Options(checks.count(d_v, "d_v"), checks.real(sm_scale, "sm_scale"))
    out, max_logits, lse = _eager(ops.sparse_prefill)(options, q, kv, indices, attn_sink, topk_length)
    return out, max_logits, lse


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_qo: Tensor, cu_seqlens_kv: Tensor, max_seqlen_qo: int,
    max_seqlen_kv: int, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    deterministic: bool = False, is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`cupymla.attention`, in which k and v may have fewer heads than q. It has no backward pass and no dropout.

    The longest lengths are not needed, and results are always deterministic. With `is_varlen=False` the sequences are
    of equal lengths, and the totals only tell how many there are.
    """
    names = "q", "k", "v", "cu_seqlens_qo", "cu_seqlens_kv"
    return _varlen(names, dropout_p, softmax_scale, causal, is_varlen, q, k, v, cu_seqlens_qo, cu_seqlens_kv)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, head_dim_qk: int, dropout_p: float = 0.0,
    softmax_scale: float | None = None, causal: bool = False, deterministic: bool = False, is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`flash_attn_varlen_func` on [T, H, width] that holds a query, a key and a value side by side."""
    names, parts = ("qkv",) * 3 + ("cu_seqlens",) * 2, _unpacked(qkv, "qkv", head_dim_qk, 2)
    return _varlen(names, dropout_p, softmax_scale, causal, is_varlen, *parts, cu_seqlens, cu_seqlens)


def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_qo: Tensor, cu_seqlens_kv: Tensor, max_seqlen_qo: int, max_seqlen_kv: int,
    head_dim_qk: int, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    deterministic: bool = False, is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`flash_attn_varlen_func` on [S, kv_heads, width] that holds a key and a value side by side."""
    names, parts = ("q", "kv's keys", "kv", "cu_seqlens_qo", "cu_seqlens_kv"), _unpacked(kv, "kv", head_dim_qk, 1)
    return _varlen(names, dropout_p, softmax_scale, causal, is_varlen, q, *parts, cu_seqlens_qo, cu_seqlens_kv)


def _require_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a torch tensor, got {type(value).__name__}")


def _scale(value: object) -> float | None:
    return None if value is None else checks.real(value, "softmax_scale")


def _eager(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile cannot trace our launches, so it has to end its graph before them."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def _unpacked(rows: Tensor, name: str, head_dim_qk: int, before_value: int) -> Any:
    _require_tensor(rows, name)
    width = checks.count(head_dim_qk, "head_dim_qk", 1)
    if rows.ndim != 3 or rows.shape[2] <= before_value * width:
        raise ValueError(
            f"{name}: expected shape (tokens, heads, over {before_value * width}), since head_dim_qk is {width}, "
            f"got {tuple(rows.shape)}"
        )
    return rows.split([*[width] * before_value, rows.shape[2] - before_value * width], 2)


class _ForwardOnly(torch.autograd.Function):  # type: ignore[misc]
    """Keeps the results in autograd's graph, where a missing gradient would go unnoticed."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        return ops.varlen(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError("cupymla's flash_attn_varlen functions have no backward pass: they are for inference")


def _varlen(
    names: tuple[str, ...], dropout_p: Any, scale: Any, causal: Any, is_varlen: Any, *sources: Any
) -> tuple[Tensor, Tensor]:
    if checks.real(dropout_p, "dropout_p"):
        raise ValueError(f"dropout_p: expected 0, since there is no dropout, got {dropout_p}")
    for name, each in zip(names, sources[:3], strict=False):
        _require_tensor(each, name)
    in_autograd = torch.is_grad_enabled() and any(each.requires_grad for each in sources[:3])
    run = _eager(_ForwardOnly.apply if in_autograd else ops.varlen)
    out, lse = run(names, _scale(scale), bool(causal), bool(is_varlen), *sources)
    return out, lse
