"""The manual's page for R, run by R."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_the_pages_examples_give_the_right_results(tmp_path):
    assert shutil.which("Rscript"), "These tests need R, with reticulate and quantreg."
    page = (HERE.parents[1] / "docs/r.md").read_text("utf-8")
    blocks = re.findall(r"^```r\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    (tmp_path / "page.R").write_text("\n".join([*blocks, (HERE / "checks.R").read_text("utf-8")]))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"RETICULATE_PYTHON": sys.executable, "PATH": path}
    done = subprocess.run(
        ["Rscript", "page.R"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "arning" not in done.stderr
