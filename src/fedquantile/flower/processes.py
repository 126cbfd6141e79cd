"""The servers that a command starts, none of which outlives it."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path
from typing import TypeVar

from fedquantile.disclosure import codec
from fedquantile.files import write_atomic
from fedquantile.flower import guard
from fedquantile.flower.environment import LOOPBACK, LiveError

T = TypeVar("T")
POLL_SECONDS = 0.25
START_SECONDS = 300


class Server:
    """A child process in a group of its own, with its output in `log`."""

    def __init__(self, name: str, command: Sequence[str], log: Path) -> None:
        self.name = name
        self.log = log
        with log.open("wb") as output:
            self._guard = subprocess.Popen(
                [sys.executable, "-I", "-S", guard.__file__, *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def running(self) -> bool:
        return self._guard.poll() is None

    def require_running(self) -> None:
        if not self.running:
            taken = "address already in use" in self.log.read_text(errors="replace").lower()
            cause = ", because another program has its port" if taken else ""
            raise LiveError(f"{self.name} stopped{cause}. Its log is {self.log}.")

    def wait_for(self, ready: Callable[[], T]) -> T:
        """The first true value of `ready`, while the server starts."""
        deadline = time.monotonic() + START_SECONDS
        while not (value := ready()):
            self.require_running()
            if time.monotonic() > deadline:
                raise LiveError(f"{self.name} did not start. Its log is {self.log}.")
            time.sleep(POLL_SECONDS)
        return value

    def close(self) -> None:
        """Stop the server and all its children, and wait until they are gone."""
        if self._guard.stdin is not None:
            self._guard.stdin.close()
        self._guard.wait()


def flower_command(program: str) -> list[str]:
    """`flower-superlink` or `flower-supernode` of this interpreter, whatever is on the path."""
    entry = f"flower_{program}"
    module = "fedquantile.flower.supernode" if program == "supernode" else f"flwr.{program}.cli"
    # -P: a module in the working folder must not stand in for an installed one.
    return [sys.executable, "-P", "-c", f"from {module} import {entry}; {entry}()"]


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def find_nginx() -> str:
    # Debian puts it in a folder that is on root's path only.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/usr/local/sbin"])
    nginx = shutil.which("nginx", path=path)
    if nginx is None:
        raise LiveError(
            "The coordinator needs nginx, which keeps sites away from Flower's control API. "
            "Install it, as with: apt-get install nginx"
        )
    return nginx


def start_proxy(nginx: str, home: Path, *, listen: str, superlink: str) -> Server:
    """Start nginx, as this user and apart from any other nginx on the machine."""
    text = resources.files(__package__).joinpath("nginx.conf").read_text(encoding="utf-8")
    # The margin is for the envelope around the largest message.
    values = {"listen": listen, "superlink": superlink, "max_bytes": codec.MAX_BYTES + 2**20}
    for name, value in values.items():
        text = text.replace(f"{{{{{name}}}}}", str(value))
    configuration = home / "nginx.conf"
    write_atomic(configuration, text.encode())
    (home / "nginx.pid").unlink(missing_ok=True)
    command = [nginx, "-e", "stderr", "-p", str(home), "-c", str(configuration)]
    return Server(f"The proxy (nginx on {listen})", command, home / "nginx.log")
