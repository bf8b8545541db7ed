"""The operations on logits. Their operators take the settings by name, each as a tensor or as a number."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.types import Number

import cupymla

from ..specs.requests import bias_pair, split_seeds
from .operators import metadata, operator, require_tensors, signed


def _pack(**settings: Any) -> tuple[str, list[Tensor], list[Number]]:
    """The settings that are given: the names of all, then the tensors, then the numbers."""
    given = {name: value for name, value in settings.items() if value is not None}
    given = {name: value.item() if isinstance(value, np.generic) else value for name, value in given.items()}
    numbers = {name: signed(value) for name, value in given.items() if isinstance(value, int | float)}
    others = {name: value for name, value in given.items() if name not in numbers}
    return " ".join([*others, *numbers]), metadata(**others), list(numbers.values())


def _unpack(names: str, tensors: list[Tensor], numbers: list[Number]) -> dict[str, Any]:
    return {name: each for name, each in zip(names.split(), [*tensors, *numbers], strict=True) if name != "nonce"}


def _draws(logits: Tensor, uniforms: Any, seeds: Any, seeded: Any) -> dict[str, Any]:
    """The compiler may take two equal calls of an operator for one, so fresh draws need a random argument.

    Where no request has a seed, that is the uniforms. Where some have, it is a `nonce`, which nothing reads.
    """
    seeds, seeded = split_seeds(seeds, seeded)
    if uniforms is None and seeds is None:
        uniforms = torch.rand(logits.shape[:-1].numel(), dtype=torch.float32, device=logits.device)
    nonce = None if seeded is None else torch.rand(1, device=logits.device)
    return {"uniforms": uniforms, "seeds": seeds, "seeded": seeded, "nonce": nonce}


@operator(lambda *_: None, mutates=("out",))
def _adjust_logits(
    logits: Tensor, prompt_tokens: Tensor | None, output_tokens: Tensor | None, bias_tokens: Tensor | None,
    bias_values: Tensor | None, bitmask: Tensor | None, names: str, tensors: list[Tensor], numbers: list[Number],
    out: Tensor,
) -> None:  # fmt: skip
    cupymla.adjust_logits(
        logits, prompt_tokens=prompt_tokens, output_tokens=output_tokens, bitmask=bitmask, out=out,
        bias=None if bias_tokens is None else (bias_tokens, bias_values), **_unpack(names, tensors, numbers),
    )  # fmt: skip


def adjust_logits(
    logits: Tensor, *, prompt_tokens: Any = None, output_tokens: Any = None, repetition_penalty: Any = 1,
    presence_penalty: Any = 0, frequency_penalty: Any = 0, bias: Any = None, bitmask: Any = None,
    out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`cupymla.adjust_logits`."""
    require_tensors(logits=logits, out=out)
    bias_tokens, bias_values = bias_pair(bias)
    arrays = metadata(
        prompt_tokens=prompt_tokens, output_tokens=output_tokens, bias_tokens=bias_tokens, bias_values=bias_values,
        bitmask=bitmask,
    )  # fmt: skip
    penalties = _pack(
        repetition_penalty=repetition_penalty, presence_penalty=presence_penalty, frequency_penalty=frequency_penalty
    )
    out = logits.new_empty(logits.shape, dtype=torch.float32) if out is None else out
    _adjust_logits(logits, *arrays, *penalties, out)
    return out


def _listed(logits: Tensor, tokens: Tensor | None, top: int) -> list[Tensor]:
    rows = logits.shape[:-1]
    chosen = [] if tokens is None else [logits.new_empty(rows, dtype=torch.float32)]
    return [*chosen, *(logits.new_empty((*rows, top), dtype=dtype) for dtype in (torch.int64, torch.float32))]


@operator(_listed)
def _logprobs(logits: Tensor, tokens: Tensor | None, top: int) -> list[Tensor]:
    return [each for each in cupymla.logprobs(logits, tokens, top=top) if each is not None]


def logprobs(logits: Tensor, tokens: Any = None, *, top: int = 0) -> cupymla.Logprobs:
    """`cupymla.logprobs`."""
    require_tensors(logits=logits)
    results = _logprobs(logits, *metadata(tokens=tokens), top)
    return cupymla.Logprobs(None if tokens is None else results[0], results[-2], results[-1])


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
    uniforms: Any = None, seeds: Any = None, offsets: Any = None, seeded: Any = None, return_logprobs: bool = False,
) -> Any:  # fmt: skip
    """`cupymla.sample`. With no `uniforms` and no `seeds` at all, it draws from torch's generator."""
    require_tensors(logits=logits)
    settings = _pack(
        temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p,
        **_draws(logits, uniforms, seeds, seeded), offsets=offsets,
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
    offsets: Any = None, seeded: Any = None, verify_lens: Any = None, prefix_lens: Any = None, parents: Any = None,
    return_logprobs: bool = False,
) -> Any:  # fmt: skip
    """`cupymla.accept`. With no `uniforms` and no `seeds` at all, it draws from torch's generator."""
    require_tensors(logits=logits, draft_probs=draft_probs)
    settings = _pack(
        draft_probs=draft_probs, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, greedy=greedy,
        **_draws(logits, uniforms, seeds, seeded), offsets=offsets, verify_lens=verify_lens,
        prefix_lens=prefix_lens, parents=parents,
    )  # fmt: skip
    results = _accept(logits, *metadata(candidates=candidates), return_logprobs, *settings)
    seq_lens = None if prefix_lens is None else results[4]
    path = None if parents is None else results[4 if prefix_lens is None else 5]
    accepted = cupymla.Accepted(results[0], results[1], results[2], results[3], seq_lens, path)
    return (accepted, results[-1]) if return_logprobs else accepted
