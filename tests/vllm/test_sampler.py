"""adjust_logits and logprobs against the kernels of vLLM's sampler, called as the benchmark calls them."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import cupymla
from tests.pages import ROOT
from tests.support import assert_close
from tests.vllm import engine


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    result = tmp_path_factory.mktemp("sampler") / "result.pt"
    path = os.pathsep.join(filter(None, [str(ROOT / "scripts"), os.environ.get("PYTHONPATH")]))
    command, variables = [sys.executable, "-m", "tests.vllm.sampler", result], engine.OFFLINE | {"PYTHONPATH": path}
    done = subprocess.run(command, env=os.environ | variables, cwd=ROOT, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return torch.load(result)


def penalties(work):
    given = {f"{name}_penalty": work[name] for name in ("repetition", "presence", "frequency")}
    return {"prompt_tokens": work["prompt"], **given}


def test_mask_bias_and_penalties(place, theirs):
    work, want = theirs["adjust"]
    given = {"output_tokens": work["output"], "bias": work["bias"], "bitmask": work["bitmask"], **penalties(work)}
    assert_close(cupymla.adjust_logits(place.put(work["copies"][0].numpy()), **given), want, 2e-6, 3e-7)


def test_drafts(place, theirs):
    (work, _), (drafts, want) = theirs["adjust"], theirs["drafts"]
    logits, output = work["copies"][0].numpy()[:, None].repeat(4, 1), np.hstack([work["output"], drafts])
    assert_close(cupymla.adjust_logits(place.put(logits), output_tokens=output, **penalties(work)), want, 2e-6, 3e-7)


def test_logprobs(place, theirs):
    work, want = theirs["logprobs"]
    got = cupymla.logprobs(place.put(work["copies"][0].numpy()), work["tokens"], top=work["top"])
    for ours, its in zip(got, want, strict=True):
        assert_close(ours, its, 2e-6, 3e-7)
