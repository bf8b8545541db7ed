"""Runs a model in vLLM, in a process of its own: python -m tests.vllm.engine JOB.json RESULT.json"""

import collections
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.pages import ROOT
from tests.vllm import on_cpu

OFFLINE = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
OFFLINE |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"}


def generate(folder, where, model, rounds, new_tokens=12, environment=(), **options):
    """Greedy tokens for rounds of prompts. `where` is cpu, cuda or portable, and `options` go to vLLM."""
    job, result = folder / "job.json", folder / "result.json"
    options = {"attention_backend": "CUPYMLA", "model": str(model), **options}
    job.write_text(json.dumps({"on_cpu": where == "cpu", "rounds": rounds, "new_tokens": new_tokens, **options}))
    variables = os.environ | OFFLINE | {"CUPYMLA_PORTABLE": str(int(where == "portable"))} | dict(environment)
    command = [sys.executable, "-m", __name__, job, result]
    done = subprocess.run(command, env=variables, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode:
        raise RuntimeError(done.stdout[-6000:])
    return json.loads(result.read_text())


def _spy_on_operations():
    from cupymla.vllm import launches

    calls, cached = collections.Counter(), launches._launches.call

    def counted_launch(function, sources, key, kept):
        calls.update([key[0].__name__])
        return cached(function, sources, key, kept)

    launches._launches.call = counted_launch
    return calls


def _calibrate(k_scale):
    """In place of a quantised checkpoint, whose scales vLLM also sets at this point."""
    from vllm.model_executor.layers.attention import MLAAttention

    def after_loading(layer, plain=MLAAttention.process_weights_after_loading):
        plain(layer)
        layer._k_scale.fill_(k_scale)
        layer._k_scale_float = k_scale

    MLAAttention.process_weights_after_loading = after_loading


def _answer(output):
    (completion,), of_prompt = output.outputs, output.prompt_logprobs
    tokens = list(completion.token_ids)
    return {
        "tokens": tokens,
        "logprobs": [each[token].logprob for each, token in zip(completion.logprobs, tokens, strict=True)],
        "prompt_logprobs": of_prompt
        and [each[token].logprob for each, token in zip(of_prompt[1:], output.prompt_token_ids[1:], strict=True)],
        "cached": output.num_cached_tokens,
    }


def _run(on_cpu_alone, rounds, new_tokens, options):
    usual = {"skip_tokenizer_init": True, "max_model_len": 2048, "max_num_seqs": 8, "disable_log_stats": False}
    usual |= {"kv_cache_memory_bytes": 2**24 if on_cpu_alone else 2**29, "gpu_memory_utilization": 0.05}
    if on_cpu_alone:
        on_cpu.install()
        usual |= on_cpu.OPTIONS
    import vllm

    if "k_scale" in options:
        _calibrate(options.pop("k_scale"))
    calls, llm, answers = _spy_on_operations(), vllm.LLM(**usual | options), []
    calls.clear()
    for index, prompts in enumerate(rounds):
        # A request for the prompt's log-probabilities cannot hit the prefix cache.
        wanted = {"logprobs": 0, "prompt_logprobs": None if index else 0}
        sampling = vllm.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, **wanted)
        answers += map(
            _answer, llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)
        )
    counters = {each.name: each.value for each in llm.get_metrics() if hasattr(each, "value")}
    return {"answers": answers, "calls": calls, "drafts": counters.get("vllm:spec_decode_num_draft_tokens", 0)}


if __name__ == "__main__":
    settings = json.loads(Path(sys.argv[1]).read_text())
    found = _run(*map(settings.pop, ("on_cpu", "rounds", "new_tokens")), settings)
    Path(sys.argv[2]).write_text(json.dumps(found))
    os._exit(0)  # vLLM's threads may outlive the engine
