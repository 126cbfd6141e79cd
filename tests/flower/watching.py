"""Waiting for things, and finding the processes that a test has started."""

import contextlib
import time
from pathlib import Path

# Only a failing test waits this long.
PATIENCE = 90


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the wait ran out"
        time.sleep(0.1)
    return value


def processes_naming(folder):
    """Command lines, by process id, of those that name `folder` or write their errors into it."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            command = (process / "cmdline").read_text(errors="replace").replace("\0", " ")
            # nginx's workers rewrite their command line.
            if str(folder) in command or (process / "fd/2").readlink().is_relative_to(folder):
                found[int(process.name)] = command
    return found
