"""Sampling and acceptance. Their operators take the settings by name, each as a tensor or as a number."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.types import Number

import cupymla

from .operators import metadata, operator, require_tensors, signed


def _pack(**settings: Any) -> tuple[str, list[Tensor], list[Number]]:
    """The settings that are given: the names of all, then the tensors, then the numbers."""
    given = {name: value for name, value in settings.items() if value is not None}
    given = {name: value.item() if isinstance(value, np.generic) else value for name, value in given.items()}
    numbers = {name: signed(value) for name, value in given.items() if isinstance(value, int | float)}
    others = {name: value for name, value in given.items() if name not in numbers}
    return " ".join([*others, *numbers]), metadata(**others), list(numbers.values())


def _unpack(names: str, tensors: list[Tensor], numbers: list[Number]) -> dict[str, Any]:
    return dict(zip(names.split(), [*tensors, *numbers], strict=True))


def _draws(logits: Tensor, uniforms: Any, seeds: Any) -> Any:
    """Fresh draws are torch's, since the compiler may take two equal calls of an operator for one."""
    if uniforms is None and seeds is None:
        return torch.rand(logits.shape[:-1].numel(), dtype=torch.float32, device=logits.device)
    return uniforms


@operator(lambda logits, *_: logits.new_empty(logits.shape, dtype=torch.float32))
def _softmax(logits: Tensor, names: str, tensors: list[Tensor], numbers: list[Number]) -> Tensor:
    return cupymla.softmax(logits, **_unpack(names, tensors, numbers))


def softmax(
    logits: Tensor, temperature: Any = 1.0, *, top_k: Any = None, top_p: Any = None, min_p: Any = None
) -> Tensor:
    """`cupymla.softmax`."""
    require_tensors(logits=logits)
    return _softmax(logits, *_pack(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p))


def _tokens(logits: Tensor, return_logprobs: bool, *_: object) -> list[Tensor]:
    dtypes = [torch.int64, torch.float32] if return_logprobs else [torch.int64]
    return [logits.new_empty(logits.shape[:-1], dtype=dtype) for dtype in dtypes]


@operator(_tokens)
def _sample(
    logits: Tensor, return_logprobs: bool, names: str, tensors: list[Tensor], numbers: list[Number]
) -> list[Tensor]:
    results = cupymla.sample(logits, return_logprobs=return_logprobs, **_unpack(names, tensors, numbers))
    return list(results) if return_logprobs else [results]


def sample(
    logits: Tensor, *, temperature: Any = 1.0, top_k: Any = None, top_p: Any = None, min_p: Any = None,
    uniforms: Any = None, seeds: Any = None, offsets: Any = None, return_logprobs: bool = False,
) -> Any:  # fmt: skip
    """`cupymla.sample`. Without `uniforms` or `seeds` it draws from torch's generator."""
    require_tensors(logits=logits)
    settings = _pack(
        temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p,
        uniforms=_draws(logits, uniforms, seeds), seeds=seeds, offsets=offsets,
    )  # fmt: skip
    results = _sample(logits, return_logprobs, *settings)
    return tuple(results) if return_logprobs else results[0]


def _verdict(logits: Tensor, candidates: Tensor, return_logprobs: bool, *settings: Any) -> list[Tensor]:
    given, requests = _unpack(*settings), candidates.shape[:1]
    results = [(requests, dtype) for dtype in (torch.int32, torch.int64, torch.int32, torch.int32)]
    if (prefix := given.get("prefix_lens")) is not None:
        whole = isinstance(prefix, Tensor) and not prefix.is_floating_point() and prefix.dtype != torch.bool
        results.append((requests, prefix.dtype if whole else torch.int64))
    results += [(candidates.shape, torch.int32)] * ("parents" in given)
    results += [(candidates.shape, torch.float32)] * return_logprobs
    return [logits.new_empty(shape, dtype=dtype) for shape, dtype in results]


@operator(_verdict)
def _accept(
    logits: Tensor, candidates: Tensor, return_logprobs: bool, names: str, tensors: list[Tensor], numbers: list[Number]
) -> list[Tensor]:
    results = cupymla.accept(candidates, logits, return_logprobs=return_logprobs, **_unpack(names, tensors, numbers))
    return [each for each in ((*results[0], results[1]) if return_logprobs else results) if each is not None]


def accept(
    candidates: Any, logits: Tensor, *, draft_probs: Tensor | None = None, temperature: Any = 1.0, top_k: Any = None,
    top_p: Any = None, min_p: Any = None, greedy: Any = None, uniforms: Any = None, seeds: Any = None,
    offsets: Any = None, verify_lens: Any = None, prefix_lens: Any = None, parents: Any = None,
    return_logprobs: bool = False,
) -> Any:  # fmt: skip
    """`cupymla.accept`. Without `uniforms` or `seeds` it draws from torch's generator."""
    require_tensors(logits=logits, draft_probs=draft_probs)
    settings = _pack(
        draft_probs=draft_probs, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, greedy=greedy,
        uniforms=_draws(logits, uniforms, seeds), seeds=seeds, offsets=offsets, verify_lens=verify_lens,
        prefix_lens=prefix_lens, parents=parents,
    )  # fmt: skip
    results = _accept(logits, *metadata(candidates=candidates), return_logprobs, *settings)
    seq_lens = None if prefix_lens is None else results[4]
    path = None if parents is None else results[4 if prefix_lens is None else 5]
    accepted = cupymla.Accepted(results[0], results[1], results[2], results[3], seq_lens, path)
    return (accepted, results[-1]) if return_logprobs else accepted
