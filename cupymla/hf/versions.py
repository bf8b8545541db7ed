"""The versions of transformers that we know. Its minor versions rename arguments, which `**kwargs` would hide."""

from __future__ import annotations

import inspect
import re

import torch
import transformers

OLDEST, NEWEST = (5, 17), (5, 27)
_CACHE = {"past_key_values", "cache"}
"""Its name up to 5.23, and from 5.24 on."""
_OF_DECODER = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache"}
_OF_ATTENTION = {"hidden_states", "attention_mask", "position_embeddings", "position_ids", "prev_topk_indices"}
_OF_ATTENTION |= {"shared_kv_states"}


def check_version() -> None:
    oldest, newest = (f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2])) <= NEWEST:
        raise RuntimeError(
            f"transformers: expected a version from {oldest} to {newest}, got {transformers.__version__}, on which "
            f"a patched model is untested and could be wrong. Install 'transformers=={newest}.*'"
        )


def decoder_arguments(decoder: torch.nn.Module) -> list[str]:
    """The names of its arguments in order, which must be just those that we read."""
    return _arguments(decoder, _OF_DECODER, _OF_DECODER)


def check_attention(module: torch.nn.Module) -> None:
    _arguments(module, {"hidden_states"}, _OF_ATTENTION)


def _arguments(module: torch.nn.Module, needed: set[str], known: set[str]) -> list[str]:
    kind = type(module)
    if not (source := kind.forward.__module__).startswith("transformers.models."):
        raise TypeError(
            f"model: expected transformers' own {kind.__name__}, got that of {source}. "
            "Load the model without trust_remote_code"
        )
    _, *parameters = inspect.signature(kind.forward).parameters.values()
    names = [each.name for each in parameters if each.kind != each.VAR_KEYWORD]
    if len(_CACHE.intersection(names)) != 1 or not needed <= set(names) - _CACHE <= known:
        raise TypeError(
            f"model: expected {kind.__name__}.forward to take one of {sorted(_CACHE)} and otherwise "
            f"{'just' if needed == known else 'only some of'} {sorted(known)}, got {names}"
        )
    return names
