import os
import subprocess
import sys

from tests.pages import ROOT
from tests.vllm import engine


def test_the_layer_of_vllms_kernels_passes_the_benchmarks_check():
    cases = [f"{ratio},{step},256" for ratio in (0, 4, 128) for step in ("2,1", "1,5")]
    path = os.pathsep.join(filter(None, [str(ROOT / "scripts"), os.environ.get("PYTHONPATH")]))
    command, variables = [sys.executable, "-m", "tests.vllm.v4_peer", *cases], engine.OFFLINE | {"PYTHONPATH": path}
    done = subprocess.run(command, env=os.environ | variables, cwd=ROOT, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[-6000:]
