"""Runs the code blocks of the README and the docs. The Python blocks of one page continue each other."""

import configparser
import fnmatch
import inspect
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import cupymla

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LONG = {f"scripts/{name}" for name in ("benchmark", "chat", "differential", "endurance", "perplexity", "sanitize")}
"""They need a GPU for a minute or more, or a download. Other tests run slices of their work."""


def blocks(page, language=r"\w*"):
    found = re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```$", page.read_text(encoding="utf-8"))
    return [text for kind, text in found if re.fullmatch(language, kind)]


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").replace("&&", "\n").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def run(words):
    """As a user would in the checkout, but with this interpreter, so that nothing is installed."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "CUPYMLA_PYTHON": sys.executable, "PYTHONPATH": path}
    program = {"python": [sys.executable], "torchrun": [sys.executable, "-m", "torch.distributed.run"]}
    words = [*program.get(words[0], words[:1]), *words[1:]]
    done = subprocess.run(words, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_block_is_of_a_kind_that_is_tested(page):
    assert blocks(page) == blocks(page, "python|sh|text")
    assert 2 * len(blocks(page)) == page.read_text(encoding="utf-8").count("```")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_examples(place, page):
    program = "\n".join(blocks(page, "python"))
    for library in re.findall(r"(?m)^(?:import|from) (torch|jax|transformers)\b", program):
        pytest.importorskip(library)
    if place.on_gpu:
        program = program.replace('xp, device = np, "cpu"', 'import cupy\nxp, device = cupy, "cuda"')
    names = {}
    exec(compile(program, page.name, "exec"), names)
    assert names["device"] == place.device


@pytest.mark.parametrize("words", [words for page in PAGES for words in commands(page)], ids=" ".join)
def test_commands(words):
    """Each is run, but for those that install, download or take long, which are checked in a cheaper way."""
    program, *arguments = words
    if program == "pip":  # test_cli.py really installs the package
        setup = configparser.ConfigParser()
        setup.read(ROOT / "setup.cfg")
        assert arguments[0] in ("install", "download")
        for wanted in (each for each in arguments[1:] if not each.startswith("-")):
            wanted = Requirement(re.sub(r"^\.", "cupymla", wanted))
            assert wanted.name != "cupymla" or wanted.extras <= {*setup["options.extras_require"]}
    elif program == "unzip":  # of a download
        downloads = [each[-1] for page in PAGES for each in commands(page) if each[:2] == ["pip", "download"]]
        names = [f"{each.replace('==', '-')}-py3-none-any.whl" for each in downloads]
        assert any(fnmatch.filter(names, each) for each in arguments)
    elif program == "scripts/test":  # which would run this test
        assert "test_commands" in run([*words, "--collect-only", "-q", __file__])
    elif program in LONG or "generate" in arguments or "examples/convert_to_mla.py" in arguments:
        pytest.importorskip("rich" if program == "scripts/benchmark" else "transformers")
        known = run([*(words if program == "python" else [program]), "--help"])
        assert [
            each for each in arguments if each.startswith("--") and each not in re.findall(r"--[\w-]+", known)
        ] == []
    else:
        run(words)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "text")], ids=lambda page: page.name)
def test_signatures(page):
    """Text blocks hold signatures, formulas and calls that need a download. Their keywords must exist."""
    owners = {"": cupymla, "cache": cupymla.PagedCache, "manager": cupymla.BlockManager, "layer": cupymla.MLALayer}
    owners |= {name: getattr(cupymla, name) for name in cupymla.__all__} | {"cupymla": cupymla}
    for owner, name, inside in re.findall(r"(?:(\w+)\.)?(\w+)\(([^()]*)\)", "".join(blocks(page, "text"))):
        function = cupymla.MLALayer.__call__ if name == "layer" else getattr(owners.get(owner), name, None)
        assert function or owner not in owners or not owner, f"{owner}.{name}"
        if inspect.isroutine(function) or inspect.isclass(function):
            assert {*re.findall(r"(\w+)=", inside)} <= {*inspect.signature(function).parameters}, name


def test_every_public_name_is_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [name for name in cupymla.__all__ if not re.search(rf"\b{name}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
