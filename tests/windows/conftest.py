"""A Windows Python under Wine, into which fedquantile is installed as at a site with no network."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.conftest import cli, patients  # noqa: F401

ROOT = Path(__file__).parents[2]


def succeed(*command, **settings):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, **settings)
    assert done.returncode == 0, (done.stdout + done.stderr).decode("cp1252", "replace")


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    """The folder of the installed programs, and the environment in which Wine runs them."""
    if absent := [name for name in ("wine", "micromamba", "ld") if not shutil.which(name)]:
        pytest.exit(f"The Windows tests need {' and '.join(absent)} on the PATH.", 1)
    home = tmp_path_factory.mktemp("windows")
    python = home / "python"
    succeed(
        *("micromamba", "create", "--yes", "--platform", "win-64", "--prefix", python),
        *("--override-channels", "--channel", "conda-forge", "python=3.11"),
    )
    # micromamba puts its own pip here, which on Windows would be the same folder as Lib.
    shutil.rmtree(python / "lib", ignore_errors=True)
    succeed(sys.executable, ROOT / "tools/wheels.py", "windows", "-o", home / "wheels")
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "LANG": "C.UTF-8",
        "WINEPREFIX": str(home / "wine"),
        "WINEPATH": f"Z:{python}/Library/bin",
        "WINEDEBUG": "-all",
        # No offer to download Mono or Gecko; and Python's own C library, as Wine's lacks functions.
        "WINEDLLOVERRIDES": "mscoree=;mshtml=;ucrtbase=n,b",
    }
    succeed("wine", python / "python.exe", "-m", "venv", "site", cwd=home, env=environment)
    # Wine 8 lacks the library from which `cryptography` takes random bytes. An older one has them.
    if not (library := home / "wine/drive_c/windows/system32/bcryptprimitives.dll").exists():
        (home / "forward.def").write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
        succeed("ld", "-m", "i386pep", "--shared", "-e", "0", "-o", library, home / "forward.def")
    programs = home / "site/Scripts"
    install = "-m pip install --disable-pip-version-check --no-compile -r wheels/requirements.txt"
    succeed("wine", programs / "python.exe", *install.split(), cwd=home, env=environment)
    return programs, environment


@pytest.fixture
def windows(machine, cli):  # noqa: F811
    """Runs a command on Windows, in the folder in which `cli` runs one here."""
    programs, environment = machine

    def run(*arguments, program="fedquantile", ok=True):
        command = ["wine", programs / f"{program}.exe", *arguments]
        # The same key and log as here, so that the same rows get the same noise.
        own = environment | {"FEDQUANTILE_HOME": f"Z:{os.environ['FEDQUANTILE_HOME']}"}
        done = subprocess.run(command, env=own, input=b"", capture_output=True)
        said = (done.stdout + done.stderr).decode("cp1252")
        assert (done.returncode == 0) == ok, said
        assert "unforeseen" not in said
        assert "Traceback" not in said
        return said

    return run
