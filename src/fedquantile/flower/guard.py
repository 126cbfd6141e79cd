"""Run a command, and end its whole process group when standard input closes.

The caller holds the pipe's other end, so nothing outlives it, even if it is killed outright.
This file is run as a script, and imports only the standard library so as to start at once.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading

GRACE_SECONDS = 10


def main(command: list[str]) -> int:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)

    def signal_group(number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, number)

    def watch() -> None:
        while os.read(0, 1024):
            continue
        signal_group(signal.SIGTERM)
        threading.Event().wait(GRACE_SECONDS)
        signal_group(signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    status = child.wait()
    signal_group(signal.SIGKILL)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
