"""Runs the Python examples of the README and the docs. Those of one page continue each other."""

import re
from pathlib import Path

import pytest

import cupymla

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"(?s)```python\n(.*?)```", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples(place, page):
    program = "\n".join(examples(page))
    if place.on_gpu:
        program = program.replace('xp, device = np, "cpu"', 'import cupy\nxp, device = cupy, "cuda"')
    names = {}
    exec(compile(program, page.name, "exec"), names)
    assert names["device"] == place.device


def test_every_public_name_is_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [name for name in cupymla.__all__ if not re.search(rf"\b{name}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
