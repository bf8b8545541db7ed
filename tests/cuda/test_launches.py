"""Every launcher against a recording of what it launches, down to the grid, shared memory and packed bytes."""

import itertools
from collections import defaultdict

import pytest

from cupymla.cuda.jit import compiler, structs
from tests.cuda import launches
from tests.every_kernel import kernels_of_the_sources

pytest.importorskip("cupy")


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
