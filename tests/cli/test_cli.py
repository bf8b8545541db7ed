"""The command line, in the checkout and installed elsewhere."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cupymla import MLALayer, PagedCache, options
from cupymla.__main__ import main
from cupymla.runtime import toolkit
from tests.support import FORMATS

ROOT = Path(__file__).parents[2]


def run(*command, **keywords):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_demo(place, capsys):
    assert main(["demo", "--device", place.device, "--heads", "16"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert list(lines) == ["device", "layer", "batch", "cache", "kernel", "error", "rate"]
    assert ("tensor cores" if place.on_gpu else "NumPy") in lines["kernel"]


@pytest.mark.parametrize("format", ["float16", "fp8_grouped"])
def test_demo_of_a_checkpoint(place, saved, capsys, format):
    folder = str(saved("Kimi Linear"))
    assert main(["demo", "--device", place.device, "--model", folder, "--layer", "1", "--format", format]) == 0
    assert f"1 of {folder}" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["demo", "--model", folder])
    assert "linear_attention" in capsys.readouterr().err


def test_demo_fails_on_a_wrong_result(monkeypatch):
    right = MLALayer.__call__
    monkeypatch.setattr(
        MLALayer, "__call__", lambda self, *rest: right(self, *rest) * (1 if self.dtype == "float32" else 1.1)
    )
    assert main(["demo", "--device", "cpu", "--heads", "1"]) == 1


@pytest.mark.parametrize("factor", [1.1, np.nan])
def test_demo_fails_on_wrong_rows_though_the_output_fits_them(monkeypatch, factor):
    read = PagedCache.read

    def wrong(self, *arguments, **keywords):
        is_reference = self.dtype == "float32"
        return [part * (factor if is_reference else 1) for part in read(self, *arguments, **keywords)]

    monkeypatch.setattr(PagedCache, "read", wrong)
    assert main(["demo", "--device", "cpu", "--heads", "1", "--format", "fp8"]) == 1


@pytest.mark.parametrize("format", FORMATS)
def test_demo_of_one_head(place, format):
    assert main(["demo", "--device", place.device, "--heads", "1", "--format", format]) == 0


def test_demo_of_a_sparse_layer(saved):
    assert main(["demo", "--device", "cpu", "--model", str(saved("DeepSeek-V3.2")), "--format", "float32"]) == 0


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("", "required: command"),
        ("dmeo", "invalid choice: 'dmeo'"),
        ("demo --device cuda:99", "got 'cuda:99'"),
        ("demo --format fp4", "invalid choice: 'fp4'"),
        ("demo --heads many", "invalid int value: 'many'"),
        ("demo --heads 0", "--heads: expected"),
        ("demo --heads 100000", "--heads: expected at most"),
        (f"demo --heads {10**30}", "--heads: expected"),
        ("demo --heads 2 --model .", "--heads: expected none beside --model"),
        ("demo --model /no/such/folder", "/no/such/folder"),
        (f"demo --model /{'x' * 5000}", "xxx"),
        ("generate --prompt Hello", "required: --model"),
        ("generate --model . --prompt=", "--prompt: expected some text"),
        ("generate --model . --prompt Hello --max-new-tokens 0", "--max-new-tokens: expected"),
    ],
    ids=lambda text: text[:60],
)
def test_bad_input_gives_one_line(capsys, arguments, reason):
    with pytest.raises(SystemExit) as stopped:
        main(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 2 and reason in line


def test_a_failure_gives_one_line_unless_debugging(monkeypatch, capsys):
    def fail(*arguments):
        raise MemoryError("no room\nat all")

    monkeypatch.setattr(MLALayer, "__call__", fail)
    monkeypatch.setattr(options, "debug", False)
    with pytest.raises(SystemExit) as stopped:
        main(["demo", "--device", "cpu", "--heads", "1"])
    (line,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 1 and "MemoryError: no room at all" in line
    monkeypatch.setattr(options, "debug", True)
    with pytest.raises(MemoryError):
        main(["demo", "--device", "cpu", "--heads", "1"])


def start(arguments, stdout):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    command = [sys.executable, "-m", "cupymla", *arguments.split()]
    return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=stdout, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("arguments", ["doctor", "demo --device cpu --heads 1", "--help"])
def test_a_reader_that_leaves_early(arguments):
    """As in `doctor | head -1`, but without the race."""
    reader, writer = os.pipe()
    os.close(reader)
    process = start(arguments, writer)
    os.close(writer)
    assert (process.communicate()[1], process.returncode) == ("", 141)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_output_to_a_full_disk():
    with open("/dev/full", "w") as full:
        (line,) = start("doctor", full).communicate()[1].splitlines()
    assert "No space left" in line


def test_ctrl_c(monkeypatch, capsys):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(MLALayer, "__call__", interrupt)
    with pytest.raises(SystemExit) as stopped:
        main(["demo", "--device", "cpu", "--heads", "1"])
    assert (capsys.readouterr().err, stopped.value.code) == ("", 130)


def test_generate_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SystemExit):
        main(["generate", "--model", ".", "--prompt", "Hello"])
    (line,) = capsys.readouterr().err.splitlines()
    assert 'pip install ".[hf]"' in line


def test_doctor(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert all(name in report for name in ("driver", "CuPy", "NVRTC", "headers", "GPU"))
    assert ("still runs on host arrays" if toolkit.why_no_gpu() else "give the right result") in report


def test_without_any_cuda_package():
    program = """if True:
        import sys
        sys.modules["cupy"] = sys.modules["cuda"] = None
        from cupymla.__main__ import main
        print("doctor exits with", main(["doctor"]))
        sys.exit(main(["demo", "--heads", "2"]))
    """
    report, machine = run(sys.executable, "-c", program), toolkit.machine()
    assert "missing  CuPy" in report and 'pip install ".[cuda1' in report and "the NumPy reference" in report
    assert f"doctor exits with {machine.has_gpu:d}" in report  # it is a failure only if a GPU goes unused


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_when_installed_elsewhere(tmp_path, source):
    pytest.importorskip("build")
    if source == "git" and not shutil.which("git"):
        pytest.skip("needs git")
    copy, installed = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__"))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", copy)  # by way of the source archive
        (wanted,) = (copy / "dist").glob("*.whl")
    else:
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
        for command in (["init"], ["add", "."], ["commit", "-m", "copy"]):
            run(*git, *command, cwd=copy)
        wanted = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", installed, wanted)
    shutil.rmtree(copy)

    shipped = {path.name for path in (installed / "cupymla" / "kernels_cu").glob("*/*.cu*")}
    assert shipped == {path.name for path in (ROOT / "kernels_cu").glob("*/*.cu*")}
    # -S keeps an editable install of the checkout from filling in for anything that was not shipped.
    path = os.pathsep.join([str(installed), *site.getsitepackages()])
    elsewhere = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": path}}
    assert run(sys.executable, "-S", "-c", "import cupymla; print(cupymla.__file__)", **elsewhere).startswith(
        str(installed)
    )
    assert "rate" in run(sys.executable, "-S", "-m", "cupymla", "demo", "--heads", "16", **elsewhere)
