"""Which tables there are: their cases, and who takes part in them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import cupymla

from . import decode, formats, fp8_weights, logits, prefill, prolog, sampling, selection, sparse, v4_layer


class Contender(NamedTuple):
    work: Any
    prepare: Callable[..., Any]
    """From the workload and one of its copies, if it has any, to the call that is timed."""


@contextlib.contextmanager
def _portable() -> Iterator[None]:
    before, cupymla.options.portable = cupymla.options.portable, True
    try:
        yield
    finally:
        cupymla.options.portable = before


def _portably(prepare: Callable[..., Any]) -> Callable[..., Any]:
    """The same call, on the kernels that GPUs other than Hopper run."""
    return _portable()(lambda *arguments: _portable()(prepare(*arguments)))


def _decode_variations(case: str) -> dict[str, Contender]:
    changes: dict[str, dict[str, int]] = {
        "pages of 16": {"page_size": 16},
        "pages of 64": {},
        "pages of 128": {"page_size": 128},
        "512+0": {"rope": 0},
        "256+64": {"latent": 256},
        "256+32": {"latent": 256, "rope": 32},
    }
    made = {name: Contender(decode.Workload(case, **each), decode.ours) for name, each in changes.items()}
    invariant = functools.partial(decode.ours, batch_invariant=True)
    return made | {"batch-invariant": Contender(made["pages of 64"].work, invariant)}


def _decode_formats(case: str) -> dict[str, Contender]:
    return {name: Contender(formats.Stored(case, name), formats.Stored.ours) for name in formats.ROW_BYTES}


def _indexer_variations(case: str) -> dict[str, Contender]:
    changes: dict[str, dict[str, str]] = {
        "fp8 queries": {},
        "rounded queries": {"queries": "rounded"},
        "exact queries": {"queries": "exact"},
        "fp8_grouped keys": {"keys": "fp8_grouped"},
        "bfloat16 keys": {"keys": "bfloat16", "queries": "exact"},
    }
    made = {name: Contender(selection.Indexer(case, **each), selection.Indexer.ours) for name, each in changes.items()}
    return made | {"portable": Contender(made["fp8 queries"].work, _portably(selection.Indexer.ours))}


def _forms(case: str) -> dict[str, Contender]:
    work, forms = prefill.Prefill(case), {"expanded": "expanded", "absorbed": "absorbed", "by default": None}
    return {name: Contender(work, functools.partial(prefill.Prefill.ours, form=form)) for name, form in forms.items()}


def _prolog_variations(case: str) -> dict[str, Contender]:
    work, kinds = prolog.Prolog(case), {"bfloat16": (), "int8 w_uq": ("uq",), "all int8": ("dq", "uq", "dkv")}
    made = {name: Contender(work, functools.partial(prolog.Prolog.ours, int8=int8)) for name, int8 in kinds.items()}
    return made | {"portable": Contender(work, _portably(prolog.Prolog.ours))}


RACES: dict[str, tuple[Sequence[str], Any, Callable[..., Any]]] = {
    "decode": (decode.CASES + decode.RAGGED_CASES, decode.Workload, decode.ours),
    "decode_sweep": (decode.SWEEP_CASES, decode.Sweep, decode.ours),
    "decode_portable": (decode.CASES, decode.Portable, _portably(decode.ours)),
    "shared_prefix": (decode.PREFIX_CASES, decode.SharedPrefix, decode.SharedPrefix.ours),
    "decode_fp8": (formats.FP8_CASES, formats.Fp8, formats.Fp8.ours),
    "decode_fp8_exact": (formats.EXACT_CASES, formats.ExactFp8, formats.ExactFp8.ours),
    "sparse": (sparse.CASES, sparse.Sparse, sparse.Sparse.ours),
    "sparse_prefill": (sparse.PROMPT_CASES, sparse.Prompt, sparse.Prompt.ours),
    "sparse_v4": (sparse.V4_CASES, sparse.V4, sparse.V4.ours),
    "top_k": (selection.TOP_K_CASES, selection.TopK, selection.TopK.ours),
    "indexer": (selection.INDEXER_CASES, selection.Indexer, selection.Indexer.ours),
    "attention": (prefill.ATTENTION_CASES + prefill.RAGGED_CASES, prefill.Attention, prefill.Attention.ours),
    "attention_widths": (prefill.WIDTH_CASES, prefill.Attention, prefill.Attention.ours),
    "attention_portable": (
        prefill.ATTENTION_CASES + prefill.RAGGED_CASES + prefill.WIDTH_CASES,
        prefill.PortableAttention,
        _portably(prefill.Attention.ours),
    ),
    "merge": (prefill.MERGE_CASES, prefill.Merge, prefill.Merge.ours),
    "gather": (prefill.GATHER_CASES, prefill.Gather, prefill.Gather.ours),
    "prefill": (prefill.PREFILL_CASES, prefill.Prefill, prefill.Prefill.ours),
    "prolog": (prolog.CASES, prolog.Prolog, prolog.Prolog.ours),
    "layer": (prolog.LAYER_CASES, prolog.Layer, prolog.Layer.ours),
    "gemm_fp8": (fp8_weights.GEMM_CASES, fp8_weights.Gemm, fp8_weights.Gemm.ours),
    "layer_fp8": (fp8_weights.LAYER_CASES, fp8_weights.Fp8Layer, fp8_weights.Fp8Layer.ours),
    "layer_v4": (v4_layer.CASES, v4_layer.V4Layer, v4_layer.V4Layer.ours),
    "layer_v4_million": (v4_layer.MILLION_CASES, v4_layer.V4Layer, v4_layer.V4Layer.ours),
    "softmax": (sampling.SOFTMAX_CASES, sampling.Softmax, sampling.Softmax.ours),
    "sample": (sampling.SAMPLE_CASES, sampling.Sample, sampling.Sample.ours),
    "sample_trained": (sampling.TRAINED_CASES, sampling.TrainedSample, sampling.Sample.ours),
    "sample_portable": (sampling.PORTABLE_CASES, sampling.Sample, _portably(sampling.Sample.ours)),
    "accept": (sampling.ACCEPT_CASES, sampling.Accept, sampling.Accept.ours),
    "adjust_logits": (logits.ADJUST_CASES, logits.Adjust, logits.Adjust.ours),
    "logprobs": (logits.LOGPROBS_CASES, logits.Logprobs, logits.Logprobs.ours),
}
"""Against the peers: an operation's cases, its workload and our call."""
COMPARISONS: dict[str, tuple[Sequence[str], Callable[[str], dict[str, Contender]]]] = {
    "decode_variations": (decode.CASES, _decode_variations),
    "decode_formats": (formats.CASES, _decode_formats),
    "indexer_variations": (selection.INDEXER_CASES, _indexer_variations),
    "prefill_forms": (prefill.FORM_CASES, _forms),
    "prolog_variations": (prolog.CASES, _prolog_variations),
}
"""Among our own settings."""
