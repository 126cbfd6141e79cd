import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pandas as pd

ROOT = Path(__file__).parents[1]


def test_the_installed_wheel_runs_outside_the_checkout(tmp_path):
    def run(*command):
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    (wheel,) = tmp_path.glob("*.whl")
    run(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-index", "--no-deps", wheel
    )
    # Lend it the dependencies, to need no network. Their folder's own .pth files, one of which
    # points into the checkout, are not read this way.
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert str(packages) in run(python, "-c", "import fedquantile; print(fedquantile.__file__)")

    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"site": np.repeat(["a", "b"], 120), "x": rng.normal(size=240)})
    rows.assign(y=3 * rows.x + rng.normal(size=240)).to_csv(tmp_path / "rows.csv", index=False)
    options = ["--outcome", "y", "--site-column", "site", "-o", "out"]
    run(tmp_path / "env/bin/fedquantile", "run", "rows.csv", *options)
    slopes = pd.read_csv(tmp_path / "out/coefficients.csv").query("term == 'x'")["estimate"]
    np.testing.assert_allclose(slopes, 3, atol=0.5)
    assert (tmp_path / "out/report.html").exists()
