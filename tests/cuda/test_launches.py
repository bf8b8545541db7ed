"""Every launcher against a recording of what it launches, down to the grid, shared memory and packed bytes."""

import contextlib
import ctypes
import itertools
from collections import defaultdict

import numpy as np
import pytest

import cupymla
from cupymla.cuda import views
from cupymla.cuda.jit import compiler, structs
from cupymla.ops.attention import shared_rope_attention
from tests import differential
from tests.cuda import launches
from tests.cuda.recording_gpu import RecordingGpu
from tests.every_kernel import kernels_of_the_sources

cupy = pytest.importorskip("cupy")


@pytest.fixture(autouse=True)
def default_switches(monkeypatch):
    monkeypatch.setattr("cupymla.options.portable", False)
    monkeypatch.setattr("cupymla.options.debug", False)


@pytest.mark.parametrize("name", launches.CALLS)
def test_a_call_launches_what_was_recorded(name):
    recorded = (launches.FOLDER / f"{name}.txt").read_text(encoding="utf-8")
    assert launches.as_text(launches.record(name)).splitlines() == recorded.splitlines(), launches.__doc__


def test_the_recordings_would_show_any_two_members_swapped():
    """Every kernel is launched, and any two members of a parameter differ in some launch."""
    assert {path.stem for path in launches.FOLDER.iterdir()} == set(launches.CALLS)
    kernels = {
        name: signature
        for path in compiler.SOURCES.glob("*/*.cu")
        for name, signature in structs.signatures(compiler.SOURCES, f"{path.parent.name}/{path.name}").items()
    }
    seen, columns = set(), defaultdict(lambda: defaultdict(list))
    for launch in (each for name in launches.CALLS for each in launches.record(name).launches):
        seen.add(launch.kernel)
        for parameter in kernels[launch.kernel].members if launch.kernel != "cublas" else ():
            for member in parameter.kind.members:
                prefix = f"{parameter.name}.{member.name}."
                values = [
                    value for path, value in launch.values.items() if f"{path}.".replace("[", ".").startswith(prefix)
                ]
                columns[parameter.kind.name][member.name].append(values)
    assert seen == {"cublas", *kernels_of_the_sources()} == {"cublas", *kernels}
    pairs = [(name, *pair) for name, members in columns.items() for pair in itertools.combinations(members, 2)]
    alike = [(name, one, other) for name, one, other in pairs if columns[name][one] == columns[name][other]]
    assert not alike, f"no call of launches.py tells these apart: {alike}"


def test_a_call_with_no_token_launches_nothing():
    with RecordingGpu(90).installed() as gpu:
        cache, keys = launches.new_cache(gpu), launches.new_cache(gpu, latent_dim=128, rope_dim=0)
        (q, rope), step, lse = launches.queries(gpu, 0, 5), launches.metadata(gpu), gpu.array("lse", 0, 5, dtype="f")
        assert cupymla.decode(q, rope, cache, *step, scale=1)[0].shape == (0, 5, 512)
        cupymla.attention(rope, rope, rope, [0], [0], scale=1)
        cupymla.merge_states(q, lse, q, lse)
        cupymla.select_slots(gpu.array("q", 0, 5, 128), lse, keys, *step, 4)
        cupymla.accept(np.zeros((0, 2), int), gpu.array("logits", 0, 9))
        cupymla.adjust_logits(gpu.array("logits", 0, 9))
        cupymla.logprobs(gpu.array("logits", 0, 9), top=2)
    assert gpu.launches == []


def test_the_launchers_take_the_differential_cases(monkeypatch):
    """Their odd layouts make launchers copy and allocate, which can fail before any kernel runs."""

    def to_device(values):
        made = cupy.ndarray(values.shape, values.dtype)
        ctypes.memmove(made.data.ptr, values.ctypes.data, values.nbytes)
        return made

    def compare_nothing(arena):
        raise differential.Survived

    def checked_matrix(array, describe=views.matrix):
        misread = bool(array) and len(array.shape) == 2 and not array.last_axis_contiguous
        assert not misread, "the kernel takes no stride along a row"
        return describe(array)

    monkeypatch.setattr(views, "matrix", checked_matrix)
    monkeypatch.setattr(cupy, "asarray", to_device)
    monkeypatch.setattr("tests.differential.trial.guarded_allocations", contextlib.nullcontext)
    monkeypatch.setattr("tests.differential.memory.Arena.close", compare_nothing)
    launched = set()
    for seed in range(14 * len(differential.PROFILES)):
        with RecordingGpu(90).installed() as gpu:
            differential.run(seed, on_gpu=True)
        launched |= {(each.kernel, each.macros.get("TO_T")) for each in gpu.launches}
    assert ("copy_strided", "u8") in launched  # of fp8 queries, for which CuPy has no dtype
    assert {kernel for kernel, _ in launched} - {"cublas"} == kernels_of_the_sources()


def test_a_shared_rope_key_is_read_in_place():
    with RecordingGpu(90).installed() as gpu:
        q, expanded, rows = gpu.array("q", 9, 3, 192), gpu.array("expanded", 20, 3, 256), gpu.array("rows", 20, 576)
        parts = expanded[..., :128], rows[:, 512:], expanded[..., 128:]
        shared_rope_attention(q, *parts, [0, 9], [0, 20], scale=1, causal=True)
    assert [each.kernel for each in gpu.launches] == ["attention_plan", "attention_sm90"]
    maps = {name: gpu.launches[1].values[f"maps.{name}"] for name in ("q", "q_rope", "k", "k_rope", "v")}
    assert {
        name: (gpu.describe(start), shape[0], strides[0]) for name, (start, shape, strides, *_) in maps.items()
    } == {
        "q": ("q", 128, 1152),
        "q_rope": ("q+256", 64, 1152),
        "k": ("expanded", 128, 1536),
        "k_rope": ("rows+1024", 64, 1152),
        "v": ("expanded+256", 128, 1536),
    }


def test_what_no_kernel_takes_is_refused_before_any_launch():
    with RecordingGpu(80).installed() as gpu:
        odd, step = launches.new_cache(gpu, latent_dim=500, rope_dim=0), launches.metadata(gpu)
        q, weights, k = gpu.array("q", 3, 5, 500), gpu.array("weights", 3, 5, dtype="f"), gpu.array("k", 3, 5, 64)
        for message, call in {
            "cache: expected widths that are multiples of 16": lambda: cupymla.decode(q, None, odd, *step, scale=1),
            "q: expected a width that is": lambda: cupymla.attention(q, q, k, [0, 3], [0, 3], scale=1),
            "v: expected a width that is": lambda: cupymla.attention(k, k, q, [0, 3], [0, 3], scale=1),
            "q: expected keys of a multiple of 8": lambda: cupymla.select_slots(q, weights, odd, *step, 4),
            "logits: expected a vocabulary of at most": lambda: cupymla.sample(gpu.array("logits", 1, 2**23 + 1)),
        }.items():
            with pytest.raises(ValueError, match=message):
                call()
    assert gpu.launches == []
