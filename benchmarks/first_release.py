"""The first release in an environment of its own, as the baseline of other benchmarks."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

COMMIT = "277a6c1"
ROOT = Path(__file__).parents[1]


def python() -> Path:
    """Its interpreter: $FEDQUANTILE_FIRST_RELEASE, or one that is installed on first use."""
    if given := os.environ.get("FEDQUANTILE_FIRST_RELEASE"):
        return Path(given)
    folder = ROOT / ".venv-first-release"
    interpreter = folder / "bin/python"
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        with tempfile.TemporaryDirectory() as source:
            subprocess.run(["git", "clone", "-q", ROOT, source], check=True)
            subprocess.run(["git", "checkout", "-q", COMMIT], cwd=source, check=True)
            install = [interpreter, "-m", "pip", "install", "-q", "-c", "constraints.txt"]
            subprocess.run([*install, ".[demo]"], cwd=source, env=environment(), check=True)
        (folder / "installed").touch()
    return interpreter


def environment() -> dict[str, str]:
    """This process's variables, less one that could put today's code in front."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


class FirstRelease:
    """Calls functions of a benchmark's module in one process of the first release.

    That module must import only public names. Arguments and results travel as JSON.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def call(self, module: str, function: str, *arguments: Any) -> Any:
        if self._process is None:
            self._process = subprocess.Popen(
                [python(), "-m", "benchmarks.first_release"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                cwd=ROOT,
                env=environment(),
            )
        print(json.dumps([module, function, arguments]), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            raise RuntimeError(f"{module}.{function} failed in the first release: see above.")
        return json.loads(answer)


if __name__ == "__main__":
    from importlib import import_module

    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        module, function, arguments = json.loads(line)
        result = getattr(import_module(module), function)(*arguments)
        print(json.dumps(result, default=lambda value: value.tolist()), file=answers, flush=True)
