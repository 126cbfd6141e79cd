"""The `fedquantile` command as a process of its own."""

import os
import subprocess
import sys

from tests.flower.watching import PATIENCE

MAIN = "from fedquantile.cli.main import main; main()"


class Command:
    """Started at once, in `folder`. `before` is Python that runs first in the same process."""

    def __init__(self, folder, name, *arguments, before=""):
        self._output = folder / f"{name}.out"
        with self._output.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"{before}\n{MAIN}", *map(str, arguments)],
                cwd=folder,
                stdout=output,
                stderr=output,
                env=os.environ | {"FEDQUANTILE_HOME": str(folder / f"{name}.home")},
            )

    @property
    def output(self):
        return self._output.read_text()

    @property
    def running(self):
        return self._process.poll() is None

    def status(self):
        return self._process.wait(PATIENCE)

    def close(self):
        self._process.terminate()
        try:
            self._process.wait(PATIENCE)
        finally:
            self._process.kill()


def site_command(folder, site, *options, keys=None, **settings):
    keys = keys or site
    arguments = ["live", "site", "study.toml", f"{site}.csv", "--site", site, "--keys", keys]
    return Command(folder, keys, *arguments, "-o", f"{keys}.predictor.json", *options, **settings)
