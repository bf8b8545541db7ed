"""Real processes on loopback. Each group is started once, and runs everything in ranks.py."""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cupymla
from tests import checkpoints
from tests.support import assert_close, rms

torch = pytest.importorskip("torch")
from cupymla import distributed  # noqa: E402
from tests.distributed import ranks  # noqa: E402

LAYERS = {"DeepSeek-V2-Lite": (1,), "V3, biases, half-split": (1,), "LongCat-Flash": (1,), "GLM-5": (1, 2)}
LAYERS["DeepSeek-V3"], DTYPES = (1,), {"DeepSeek-V3": "bfloat16"}
ON_GPU = {"DeepSeek-V3", "GLM-5"}
GROUPS = [
    (2, "cpu", "gloo", "torchrun"),
    (4, "cpu", "gloo", "plain"),
    pytest.param((2, "cuda", "gloo", "plain"), marks=pytest.mark.gpu),
    pytest.param((1, "cuda", "nccl", "torchrun"), marks=pytest.mark.gpu),
]


def turns():
    rng, counts = np.random.default_rng(0), [{"a": 70, "b": 5}, {"a": 1, "b": 1}, {"b": 3, "a": 1}]
    return [{key: rng.standard_normal((count, 160), np.float32) for key, count in each.items()} for each in counts]


def start(folder, size, device, backend, launcher):
    """Each rank's results."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    root = str(Path(cupymla.__file__).parents[1])
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([root, *sys.path]), "OMP_NUM_THREADS": "1"}
    variables |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo" if sys.platform == "linux" else "lo0")
    program = [ranks.__file__, str(folder), device, backend]
    if launcher == "torchrun":
        options = [f"--nproc-per-node={size}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        commands = [([sys.executable, "-m", "torch.distributed.run", *options, *program], variables)]
    else:
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": str(size)}
        commands = [([sys.executable, *program], variables | {"RANK": str(rank)}) for rank in range(size)]
    with (folder / "log").open("w") as log:
        processes = [subprocess.Popen(command, env=env, stdout=log, stderr=log) for command, env in commands]
    try:
        codes = [process.wait(300) for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert not any(codes), (folder / "log").read_text()[-6000:]
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(size)]


def transformers_outputs(name, dtype="float32"):
    """In the order of `ranks.sharded`."""
    model, attention = checkpoints.build(name)
    modules = [attention, model.model.layers[2].self_attn] if name == "GLM-5" else [attention]
    sequences = {key: [checkpoints.Sequence(model, module, dtype) for module in modules] for key in "ab"}
    for turn in turns():
        outs = []
        for key, x in turn.items():
            first, *later = sequences[key]
            outs.append([first(x), *(each(x, prev_topk_indices=first.selection[0]) for each in later)])
        yield from map(np.concatenate, zip(*outs, strict=True))


@pytest.mark.parametrize("group", GROUPS, ids=lambda group: "-".join(map(str, group)))
def test_a_group(saved, tmp_path, group):
    size, device, *_ = group
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    names = [name for name in LAYERS if device == "cpu" or name in ON_GPU]
    (tmp_path / "layers.pickle").write_bytes(
        pickle.dumps({name: (saved(name), LAYERS[name], DTYPES.get(name, "float32"), turns()) for name in names})
    )
    results = start(tmp_path, *group)

    for scenario in ranks.SCENARIOS:  # which each rank has checked against the formula
        for result in results:
            np.testing.assert_equal(result[scenario.__name__], results[0][scenario.__name__])
    for name in names:
        heads, sizes, outs = zip(*(result[name] for result in results), strict=True)
        assert [len(each) for each in heads] == {1: [5], 2: [3, 2], 4: [2, 1, 1, 1]}[size]
        assert [head for each in heads for head in each] == [0, 1, 2, 3, 4]
        assert sum(sizes) == checkpoints.build(name)[1].kv_b_proj.weight.nbytes // (2 if name in DTYPES else 1)
        got, *of_others = map(np.concatenate, outs)
        for each in of_others:
            assert_close(each, got)
        want = np.concatenate([*transformers_outputs(name)])
        if name in DTYPES:
            assert rms(got - want) <= 2 * rms(np.concatenate([*transformers_outputs(name, DTYPES[name])]) - want)
        else:
            assert_close(got, want, 2e-4)


def test_without_a_group(saved):
    with pytest.raises(ValueError, match=r"group: expected torch\.distributed\.init_process_group"):
        distributed.ShardedLayer.from_pretrained(saved("DeepSeek-V3"))


def test_more_ranks_than_heads(saved, monkeypatch):
    monkeypatch.setattr(distributed.heads, "place_in", lambda group: (0, 6))
    with pytest.raises(ValueError, match="group: expected at most 5 ranks"):
        distributed.ShardedLayer.from_pretrained(saved("DeepSeek-V3"), device="cpu")
