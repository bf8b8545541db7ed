import functools
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU
os.environ.setdefault("OPENBLAS_NUM_THREADS", "2")  # the tests run in several processes
os.environ.setdefault("OMP_NUM_THREADS", "2")

import numpy as np
import pytest

import cupymla
from cupymla.runtime import toolkit
from tests import checkpoints
from tests.support import Place


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, instead of skipping, where there is no GPU")
    parser.addoption("--require-nvrtc", action="store_true", help="fail, instead of skipping, where there is no NVRTC")


@pytest.fixture(autouse=True)
def gpu_or_skip(request):
    if request.node.get_closest_marker("gpu") and (reason := toolkit.why_no_gpu()):
        if request.config.getoption("--require-gpu"):
            pytest.fail(f"--require-gpu, but {reason}", pytrace=False)
        pytest.skip(f"needs a GPU: {reason}")


@pytest.fixture
def nvrtc(request):
    try:
        return cupymla.cuda.jit.compiler.version()
    except RuntimeError as error:
        (pytest.fail if request.config.getoption("--require-nvrtc") else pytest.skip)(f"needs NVRTC: {error}")


_ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "portable")]


def _place(request, monkeypatch):
    monkeypatch.setattr(cupymla.options, "portable", request.param == "portable")
    monkeypatch.setattr(cupymla.options, "debug", False)
    return Place("cpu" if request.param == "cpu" else "cuda")


@pytest.fixture(params=["cpu", *_ON_GPU])
def place(request, monkeypatch, gpu_or_skip):
    """Runs a test in NumPy, on the GPU's best kernels, and on the portable ones."""
    return _place(request, monkeypatch)


@pytest.fixture(params=_ON_GPU)
def gpu(request, monkeypatch, gpu_or_skip):
    return _place(request, monkeypatch)


@pytest.fixture
def rng():
    return np.random.default_rng(2026)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a model of `checkpoints.MODELS`, by its name. Do not change what it holds."""

    @functools.cache
    def folder(name):
        made = tmp_path_factory.mktemp("checkpoint")
        checkpoints.build(name)[0].save_pretrained(made)
        return made

    return folder
