"""Whole steps of vLLM's engine in its default compiled mode, on each back end. The weights are dummies.

The V3 and V3.2 models are as one rank in eight holds them: 16 heads, and an eighth of every MLP. They have enough
layers that a step takes the GPU longer than vLLM's Python, and 32 experts, so that all their engines fit at once.
"""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

OURS = "CUPYMLA"
STEPS, WARM_STEPS = 100, 10
PROMPT_TOKENS = 50000
"""A prompt is timed until about so many tokens have passed, and at least three times."""
CASES = (
    *(f"V2-Lite,decode,{each}" for each in ("1,1000", "1,65000", "16,skew", "64,~3000")),
    *(f"V2-Lite,first token,1,{each}" for each in (1000, 16000)),
    *(f"V3,decode,{each}" for each in ("8,1000", "1,120000", "16,skew", "64,~3000")),
    "V3,first token,1,16000",
    *(f"V3,3 drafts,{each}" for each in ("1,120000", "32,~6000")),
    *(f"V3.2,decode,{each}" for each in ("1,120000", "64,~3000", "8,32000")),
    *(f"V3.2,first token,1,{each}" for each in (1000, 32000)),
)
"""The model, the kind of step, the batch, and the length: of all, or the median of log-normal ones."""

_SHARED = {
    "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "num_attention_heads": 16,
    "num_key_value_heads": 16, "first_k_dense_replace": 1, "max_position_embeddings": 163840, "dtype": "bfloat16",
}  # fmt: skip
_V2_LITE = _SHARED | {
    "model_type": "deepseek_v2", "architectures": ["DeepseekV2ForCausalLM"], "num_hidden_layers": 27,
    "hidden_size": 2048, "q_lora_rank": None, "intermediate_size": 10944, "moe_intermediate_size": 1408,
    "n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "n_group": 1, "topk_group": 1,
    "vocab_size": 102400,
}  # fmt: skip
_V3 = _SHARED | {
    "model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "num_hidden_layers": 16,
    "hidden_size": 7168, "q_lora_rank": 1536, "intermediate_size": 18432 // 8, "moe_intermediate_size": 2048 // 8,
    "n_routed_experts": 32, "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4,
    "topk_method": "noaux_tc", "scoring_func": "sigmoid", "vocab_size": 129280 // 8,
}  # fmt: skip
_V32 = _V3 | {
    "model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"], "index_topk": 2048, "index_n_heads": 64,
    "index_head_dim": 128, "num_hidden_layers": 12,
}  # fmt: skip


class Model(NamedTuple):
    config: dict[str, Any]
    peers: tuple[str, ...]
    at_once: int
    """Engines that fit an otherwise empty H100. They start together, since that takes longer than the measurements."""
    options: dict[str, Any]


_OPTIONS = {"max_model_len": 131072, "max_num_seqs": 64}
_DENSE, _SPARSE = ("FLASH_ATTN_MLA", "FLASHMLA"), ("FLASHMLA_SPARSE", "FLASH_ATTN_MLA_SPARSE")
MODELS = {
    "V2-Lite": Model(_V2_LITE, _DENSE, 1, _OPTIONS | {"kv_cache_memory_bytes": 10 << 30}),
    "V3": Model(_V3, _DENSE, 3, _OPTIONS | {"kv_cache_memory_bytes": 5 << 30}),
    "V3.2": Model(_V32, (*_SPARSE, "FLASHINFER_MLA_SPARSE_SM90"), 4, _OPTIONS | {"kv_cache_memory_bytes": 4 << 30}),
}


class Workload(NamedTuple):
    model: str
    drafts: int
    is_prompt: bool
    lengths: list[int]

    @classmethod
    def of(cls, case: str) -> Workload:
        model, kind, count, length = case.split(",")
        batch, drafts = int(count), int(kind.split()[0]) if kind.endswith("drafts") else 0
        if length == "skew":
            lengths = [60000] + [500] * (batch - 1)
        elif length.startswith("~"):
            lengths = np.random.default_rng(0).lognormal(np.log(int(length[1:])), 0.6, batch).astype(int).tolist()
        else:
            lengths = [int(length)] * batch
        return cls(model, drafts, kind == "first token", lengths)


_llm: Any = None
"""In an engine's own process."""


def _start(model: Model, backend: str, drafts: int) -> int:
    """Returns the number of weights that every token is multiplied by."""
    global _llm
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    import vllm

    # A random prompt holds few longer n-grams.
    ngram = {"method": "ngram", "num_speculative_tokens": drafts, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    speculation = ngram if drafts else None
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(model.config), encoding="utf-8")
        _llm = vllm.LLM(
            folder, load_format="dummy", skip_tokenizer_init=True, attention_backend=backend,
            enable_prefix_caching=False, gpu_memory_utilization=0.05, speculative_config=speculation, **model.options,
        )  # fmt: skip
    (weights,) = _llm.apply_model(lambda module: dict(module.named_parameters()))
    for name, each in weights.items():
        if name.endswith("norm.weight"):  # or all tokens pick the same experts, and the indexer's scores nearly vanish
            each.data.fill_(1)
    return sum(each.numel() for name, each in weights.items() if each.ndim == 2 and "embed" not in name)


def _microseconds(work: Workload) -> float:
    import vllm

    def seconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    engine, random = _llm.llm_engine, np.random.default_rng(0)
    vocabulary, longest = engine.model_config.get_vocab_size(), engine.model_config.max_model_len
    prompts = [{"prompt_token_ids": random.integers(vocabulary, size=each).tolist()} for each in work.lengths]
    sampling = functools.partial(vllm.SamplingParams, temperature=0, ignore_eos=True, detokenize=False)
    if work.is_prompt:
        answer = functools.partial(_llm.generate, prompts, sampling(max_tokens=1), use_tqdm=False)
        repeats = max(PROMPT_TOKENS // sum(work.lengths), 3)
        return 1e6 * statistics.median([seconds(answer) for _ in range(1 + min(repeats, STEPS))][1:])
    names = [str(index) for index in range(len(prompts))]
    for name, prompt in zip(names, prompts, strict=True):
        engine.add_request(name, prompt, sampling(max_tokens=longest - max(work.lengths)))
    waiting = set(names)
    while waiting:
        waiting -= {each.request_id for each in engine.step()}
    times = [seconds(engine.step) for _ in range(WARM_STEPS + STEPS)][WARM_STEPS:]
    if engine.get_num_unfinished_requests() != len(names):
        raise RuntimeError("a request ended before the last timed step")
    engine.abort_request(names)
    return 1e6 * statistics.median(times)


class Measured(NamedTuple):
    times: dict[str, dict[str, float]]
    """By case and back end."""
    weights: int
    failures: list[str]
    """Of peers that did not start."""


def measure(model: Model, cases: Sequence[str], prepare: Callable[[], None] | None = None) -> Measured:
    """The cases must have one number of drafts. No engine is timed while another starts or works."""
    times: dict[str, dict[str, float]] = {case: {} for case in cases}
    failures, weights, drafts = [], 0, Workload.of(cases[0]).drafts
    backends, context = iter((OURS, *model.peers)), multiprocessing.get_context("spawn")
    while wave := list(itertools.islice(backends, model.at_once)):
        engines = {name: concurrent.futures.ProcessPoolExecutor(1, context, prepare) for name in wave}
        try:
            starts = {name: each.submit(_start, model, name, drafts) for name, each in engines.items()}
            failed = {name: error for name, start in starts.items() if (error := start.exception())}
            weights = starts[OURS].result() if OURS in wave else weights
            failures += [f"{name} did not start: {error}" for name, error in failed.items()]
            for case, name in itertools.product(cases, (each for each in wave if each not in failed)):
                times[case][name] = round(engines[name].submit(_microseconds, Workload.of(case)).result(), 1)
        finally:
            for each in engines.values():
                each.shutdown()
    return Measured(times, weights, failures)


def least_work(case: str, weights: int) -> tuple[int, int]:
    """The bytes and the FLOP of a step without its routed experts, whose share depends on the routing."""
    work = Workload.of(case)
    config = MODELS[work.model].config
    seen = sum(min(length, config.get("index_topk", length)) for length in work.lengths)
    cached = config["num_hidden_layers"] * (1152 * seen + 132 * sum(work.lengths) * ("index_topk" in config))
    tokens = sum(work.lengths) if work.is_prompt else len(work.lengths) * (1 + work.drafts)
    return 2 * weights + cached, 2 * (weights - config["vocab_size"] * config["hidden_size"]) * tokens
