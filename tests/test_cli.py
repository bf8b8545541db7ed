"""The command line, in the checkout and installed elsewhere."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from cupymla import MLALayer, toolkit
from cupymla.__main__ import main

ROOT = Path(__file__).parents[1]


def run(*command, **keywords):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_demo(place, capsys):
    assert main(["demo", "--device", place.device, "--heads", "16"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert list(lines) == ["device", "layer", "batch", "cache", "kernel", "error", "rate"]
    assert (".cu" if place.on_gpu else "NumPy") in lines["kernel"]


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


def test_demo_explains_a_bad_device(capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--device", "cuda:99"])
    assert "got 'cuda:99'" in capsys.readouterr().err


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
        sys.exit(main(["doctor"]) or main(["demo", "--heads", "2"]))
    """
    report = run(sys.executable, "-c", program)
    assert "missing  CuPy" in report and 'pip install ".[cuda12]"' in report and "the NumPy reference" in report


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

    shipped = {path.name for path in (installed / "cupymla" / "kernels_cu").glob("*.cu*")}
    assert shipped == {path.name for path in (ROOT / "kernels_cu").glob("*.cu*")}
    # -S keeps an editable install of the checkout from filling in for anything that was not shipped.
    path = os.pathsep.join([str(installed), *site.getsitepackages()])
    elsewhere = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": path}}
    assert run(sys.executable, "-S", "-c", "import cupymla; print(cupymla.__file__)", **elsewhere).startswith(
        str(installed)
    )
    assert "rate" in run(sys.executable, "-S", "-m", "cupymla", "demo", "--heads", "16", **elsewhere)
