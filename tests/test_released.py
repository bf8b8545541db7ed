"""Programs written against commit 9e83dcd keep working: all that released.txt lists is still there. Additions pass."""

import inspect
import re
from pathlib import Path

import pytest

import cupymla
from tests import interface

ROOT = Path(__file__).parents[1]
LINES = (ROOT / "tests" / "released.txt").read_text(encoding="utf-8").splitlines()
NAMES = dict(re.fullmatch(r"([\w.]+)(.*)", line).groups() for line in LINES if line.startswith("cupymla."))
NEW_DEFAULTS = {
    ("cupymla.MLALayer.new_cache", "scale"): None,
    ("cupymla.distributed.ShardedLayer.new_cache", "scale"): None,  # the same method, inherited
}
"""Allowed beside the released ones. None takes the checkpoint's calibrated scale, and 1 if it has none."""


def parameters(signature):
    return inspect.signature(eval(f"lambda {signature[1:-1]}: None")).parameters


def breaks(name, released, current):
    """How a call that fitted the `released` signature could fail or change under the `current` one."""
    if current is None or (released and not current):
        return [f"{name} is gone"]
    if not released:
        return [f"{name} has become a method"] if current and name.split(".")[-2][0].isupper() else []
    old, new, found = parameters(released), parameters(current), []
    for position, (key, was) in enumerate(old.items()):
        if (now := new.get(key)) is None:
            found.append(f"{name}: {key} is gone")
        elif now.kind != was.kind or (was.kind < was.KEYWORD_ONLY and list(new).index(key) != position):
            found.append(f"{name}: {key} has another kind or position")
        elif was.default is not was.empty:
            allowed = was.default, NEW_DEFAULTS.get((name, key), was.default)
            if repr(now.default) not in map(repr, allowed):
                found.append(f"{name}: {key} has another default")
    for key, now in new.items():
        if key not in old and now.default is now.empty and now.kind not in (now.VAR_POSITIONAL, now.VAR_KEYWORD):
            found.append(f"{name}: {key} is new and required")
    return found


def module_of(name):
    return max((each for each in interface.MODULES if name.startswith(f"{each}.")), key=len)


@pytest.mark.parametrize("module", interface.MODULES)
def test_names_and_parameters(module):
    if module != "cupymla":
        pytest.importorskip("jax" if "jax" in module else "torch")
    released, current = {name: NAMES[name] for name in NAMES if module_of(name) == module}, interface.names(module)
    assert released
    assert [each for name in released for each in breaks(name, released[name], current.get(name))] == []


def test_results_still_unpack():
    """A tuple is the one thing to which nothing can be added."""
    for name in ("Accepted", "ChunkPlan", "Queries", "TilePlan"):
        assert getattr(cupymla, name)._fields == tuple(parameters(NAMES[f"cupymla.{name}"]))


def test_the_version_and_the_exception():
    assert re.match(r"\d+\.\d+", cupymla.__version__)
    assert issubclass(cupymla.OutOfPages, RuntimeError)


@pytest.mark.parametrize("command", interface.COMMANDS)
def test_flags(command):
    if command == "scripts/benchmark":
        pytest.importorskip("rich")
    released = {line.partition(": ")[2] for line in LINES if line.startswith(f"{command}: ")}
    usage = interface.usage(command, ROOT)
    assert released and released - {"--help", *interface.flags(usage)} == set()
    assert interface.flags(re.sub(r"\[.*?\]", "", usage)) == [], "no flag was required"


@pytest.mark.parametrize(
    ("current", "problem"),
    [
        ("(a, b=1, *, c=None)", None),
        ("(a=0, b=1, d=2, *, e=3, c=None, **rest)", None),
        (None, "f is gone"),
        ("", "f is gone"),
        ("(a, b=1)", "c is gone"),
        ("(a, d=2, b=1, *, c=None)", "b has another kind or position"),
        ("(a, *, b=1, c=None)", "b has another kind or position"),
        ("(a, b=1.0, *, c=None)", "b has another default"),
        ("(a, b, *, c=None)", "b has another default"),
        ("(a, b=1, *, c=None, d)", "d is new and required"),
    ],
)
def test_the_comparison(current, problem):
    assert [each.split(": ")[-1] for each in breaks("f", "(a, b=1, *, c=None)", current)] == [problem] * bool(problem)
