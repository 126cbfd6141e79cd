"""A site's commands do not wait for libraries that they have no use for."""

import subprocess
import sys
from dataclasses import replace

import pytest

import fedquantile as fq
from fedquantile.conformal.settings import settings_of, study_settings
from fedquantile.steps.personalizing import predictor_for

SCRIPT = """
import sys
from fedquantile.cli.main import run_command
for line in sys.argv[1:]:
    assert run_command(line.split()) == 0
print({"sklearn", "scipy.stats", "scipy.optimize", "matplotlib", "narwhals"} & set(sys.modules))
"""


def test_init_summarize_and_inspect_import_nothing_slow(cli, patients):
    patients(0, 100).to_csv("t.csv", index=False)
    lines = [
        "init t.csv --outcome cost --include age,smoker",
        "summarize study.toml t.csv --site a -o a.json",
        "inspect a.json",
    ]
    done = subprocess.run([sys.executable, "-c", SCRIPT, *lines], capture_output=True, text=True)
    assert done.stdout.endswith("set()\n"), done.stdout[-80:] + done.stderr


@pytest.mark.parametrize("task", [{}, {"task": "classification", "classes": ["a", "b"]}])
def test_a_summary_has_the_default_estimators_settings(task):
    study = fq.Study(outcome="y", columns=[fq.Column("x")], **task)
    quick, usual = study_settings(study, 3), settings_of(predictor_for(study, seed=3))
    assert replace(quick, score=usual.score) == usual
