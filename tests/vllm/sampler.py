"""Runs the kernels of vLLM's sampler in Triton's interpreter, which needs a process of its own.

python -m tests.vllm.sampler RESULT.pt
"""

import sys

import torch

from tests.vllm import on_cpu

VOCABULARY = 9001


def with_drafts(work, drafts):
    """The penalised logits of each request's rows, as [requests, rows each, vocabulary]."""
    from benchmarks.peers.vllm_sampler import packed
    from vllm.v1.worker.gpu.sample.penalties import apply_penalties

    count, width = len(drafts), drafts.shape[1] + 1
    logits, rows = work.copies[0].repeat_interleave(width, 0), torch.arange(count * width)
    candidates = torch.nn.functional.pad(drafts, (1, 0)).flatten()
    state = packed(work.counts(work.prompt) > 0), work.counts(work.output)
    apply_penalties(
        logits, rows // width, candidates, rows % width, work.repetition, work.frequency, work.presence, *state
    )
    return logits.view(count, width, -1)


def main(result):
    on_cpu.install()
    from benchmarks.logits import Adjust, Logprobs
    from benchmarks.peers.vllm_sampler import CALLS

    torch.manual_seed(0)
    found = {}
    for name, kind, case in (("adjust", Adjust, "4,900,300"), ("logprobs", Logprobs, "4,20")):
        work = kind(f"{case},float32", VOCABULARY, "cpu")
        work.check("vLLM", out := CALLS[kind]["vLLM"](work, work.copies[0])())
        found[name] = vars(work), out
        if kind is Adjust:
            drafts = torch.tensor([[0, 0, 9000], [8192, 1, 8192], [7000, 7001, 7002], [5, 6, 5]])
            found["drafts"] = drafts, with_drafts(work, drafts)
    torch.save(found, result)


if __name__ == "__main__":
    main(sys.argv[1])
