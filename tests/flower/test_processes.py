import socket
import subprocess
import sys

import pytest

from fedquantile.flower.environment import LiveError
from fedquantile.flower.processes import Server
from tests.flower.watching import processes_naming, until

# A server whose own child ignores SIGTERM. Both name the folder, and so can be found.
FAMILY = """
import os, pathlib, signal, sys, time
if os.fork() == 0:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pathlib.Path(sys.argv[1], "ready").touch()
time.sleep(600)
"""
OWNER = """
import pathlib, sys, time
from fedquantile.flower.processes import Server
folder = pathlib.Path(sys.argv[1])
server = Server("it", [sys.executable, "-c", sys.stdin.read(), str(folder)], folder / "log")
time.sleep(600)
"""


def test_closing_ends_the_whole_family(tmp_path):
    server = Server("it", [sys.executable, "-c", FAMILY, str(tmp_path)], tmp_path / "log")
    server.wait_for((tmp_path / "ready").exists)
    assert len(processes_naming(tmp_path)) == 3
    server.close()
    assert until(lambda: not processes_naming(tmp_path))


def test_nothing_outlives_an_owner_that_is_killed_outright(tmp_path):
    with subprocess.Popen([sys.executable, "-c", OWNER, tmp_path], stdin=subprocess.PIPE) as owner:
        owner.stdin.write(FAMILY.encode())
        owner.stdin.close()
        until((tmp_path / "ready").exists)
        assert len(processes_naming(tmp_path)) == 4
        owner.kill()
    assert until(lambda: not processes_naming(tmp_path))


def test_a_server_that_fails_to_start_is_named_with_the_cause_and_its_log(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code = f"import socket; socket.create_server({taken.getsockname()})"
        server = Server("The thing", [sys.executable, "-c", code], tmp_path / "log")
        with pytest.raises(LiveError, match=r"The thing stopped.*has its port\. Its log is .*log"):
            server.wait_for(lambda: False)
    server.close()
