"""Timing: CPU seconds at one thread, where other work disturbs them least."""

import os
import statistics
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
MOST_REPEATS = 21

# A child's peak memory starts from its parent's, so commands are launched by a small process.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
done = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
if done.returncode:
    sys.exit(done.stderr)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, time.perf_counter() - start, usage.ru_maxrss / 1e3)
"""


class Timing(NamedTuple):
    seconds: float  # the median
    result: Any


def timed(work: Callable[[], Any], budget: float = 1.0, least: int = 1) -> Timing:
    """Repeat `work` at least `least` times, and until `budget` seconds are spent."""
    times: list[float] = []
    while len(times) < least or (sum(times) < budget and len(times) < MOST_REPEATS):
        start = time.process_time()
        result = work()
        times.append(time.process_time() - start)
    return Timing(statistics.median(times), result)


def extra_megabytes(work: Callable[[], Any]) -> float:
    """The most that Python and NumPy hold at once during `work`, beyond what they held before."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def environment() -> dict[str, str]:
    return {**os.environ, **dict.fromkeys(THREAD_VARIABLES, "1")}


def command_cost(command: Sequence[object], env: dict[str, str], folder: Path) -> dict[str, float]:
    """A command's CPU and elapsed seconds, and its peak resident megabytes."""
    launch = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    output = subprocess.check_output(launch, env=env, cwd=folder, text=True)
    return dict(zip(("cpu", "elapsed", "megabytes"), map(float, output.split()), strict=True))
