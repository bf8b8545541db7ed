"""Runs many cases in several processes. A process takes all cases of a profile, so that it compiles each once."""

import argparse
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import time
import traceback

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that are started

from cupymla.runtime import toolkit
from tests.support import launched_kernels

from . import PROFILES, is_wild, profile_of, run

PATIENCE = 120
"""Seconds after which a case counts as hung. It may have to compile."""
_REPORTS = 2
"""Of failures in full, for each profile."""


def _failure(seed, why):
    wild = ", wild" if is_wild(seed) else ""
    print(f"FAILED: scripts/differential --seed {seed}  ({profile_of(seed)}{wild})\n{why}", flush=True)


def _briefly(error):
    ours = [each for each in traceback.extract_tb(error.__traceback__) if "/lib/" not in each.filename]
    places = " > ".join(f"{os.path.basename(each.filename)}:{each.lineno}" for each in ours[2:][-6:])
    lines = [line for line in f"{type(error).__name__}: {error}".splitlines() if line]
    return "\n".join(f"  {line}" for line in (places, *lines[:6]))


def _work(tasks, taken, current, passed, on_gpu):
    while True:
        with taken.get_lock():
            index, taken.value = taken.value, taken.value + 1
        if index >= len(tasks):
            return
        start, failures = time.monotonic(), []
        with launched_kernels() as kernels:
            for current.value in tasks[index]:
                faulthandler.dump_traceback_later(PATIENCE, exit=True)
                try:
                    run(current.value, on_gpu)
                    passed[index] += 1
                except Exception as error:
                    failures.append(current.value)
                    if len(failures) <= _REPORTS:
                        _failure(current.value, _briefly(error))
                    if on_gpu:
                        toolkit.cupy.cuda.Device().synchronize()  # after a fault this raises, and ends the process
        outcome = f"{len(failures)} failed, such as {failures[:8]}" if failures else "passed"
        summary = f"{len(tasks[index])} cases in {time.monotonic() - start:.1f} s"
        print(f"{outcome}: {profile_of(current.value)}: {summary}", *sorted(kernels), flush=True)


def _run_all(tasks, processes, on_gpu):
    """Returns how many cases passed. A process that ends in a case is replaced."""
    context, running = multiprocessing.get_context("spawn"), {}
    taken, passed = context.Value("i", 0), context.Array("i", len(tasks), lock=False)

    def start():
        current = context.Value("q", -1, lock=False)
        process = context.Process(target=_work, args=(tasks, taken, current, passed, on_gpu), daemon=True)
        process.start()
        running[process.sentinel] = process, current

    for _ in range(min(processes, len(tasks))):
        start()
    while running:
        for sentinel in multiprocessing.connection.wait(list(running)):
            process, current = running.pop(sentinel)
            process.join()
            if process.exitcode and current.value >= 0:
                _failure(current.value, f"Its process faulted or hung, and ended with {process.exitcode}.")
                start()
    return sum(passed)


def main():
    parser = argparse.ArgumentParser(prog="scripts/differential", description="Kernels against references.")
    parser.add_argument(
        "--cases", type=int, default=100 * len(PROFILES), help="of which a sixth are wild (default: %(default)s)"
    )
    parser.add_argument("--first", type=int, default=0, help="the first seed (default: %(default)s)")
    parser.add_argument("--seed", type=int, help="run this case alone, in this process")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="keep the profiles that contain one")
    parser.add_argument("--processes", type=int, default=min(os.cpu_count(), 14), help="(default: %(default)s)")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tries the references alone")
    arguments = parser.parse_args()
    if on_gpu := arguments.device == "cuda":
        toolkit.require_gpu()
    if arguments.seed is not None:
        run(arguments.seed, on_gpu)
        return print(f"passed: {profile_of(arguments.seed)}")
    start, seeds = time.monotonic(), range(arguments.first, arguments.first + arguments.cases)
    tasks = [seeds[(index - seeds.start) % len(PROFILES) :: len(PROFILES)] for index in range(len(PROFILES))]
    tasks = [task for task in tasks if task and any(text in str(profile_of(task[0])) for text in arguments.only)]
    passed, cases = _run_all(tasks, arguments.processes, on_gpu), sum(map(len, tasks))
    wild = sum(is_wild(seed) for task in tasks for seed in task)
    print(f"{passed} of {cases} cases passed in {time.monotonic() - start:.0f} s; {wild} were wild")
    return int(not cases or passed < cases)
