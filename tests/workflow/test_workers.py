"""How many processes `run` starts."""

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq
from fedquantile.steps import run
from fedquantile.tables.arguments import rows_by_site
from fedquantile.tables.rows import make_rows


@pytest.mark.parametrize(
    ("sites", "each", "cores", "asked", "expected"),
    [
        (5, 100, 16, None, 1),
        (40, 100, 2, None, 1),
        (40, 100, 16, None, 4),
        (40, 5000, 2, None, 2),
        (40, 5000, 64, None, 8),
        (40, 5000, 1, None, 1),
        (5, 100, 2, 3, 3),
    ],
)
def test_workers_start_only_if_asked_for_or_worth_their_imports(
    monkeypatch, sites, each, cores, asked, expected
):
    monkeypatch.setattr(run, "cpu_count", lambda: cores)
    study, values = fq.Study(outcome="y", columns=[fq.Column("x")]), np.arange(sites * each)
    plan = run.RunPlan(
        study=study,
        rows=make_rows(pd.DataFrame({"x": values}), values, study=study, task=study.task),
        sites=rows_by_site(values % sites, len(values)),
        policy=fq.Policy(),
        n_jobs=asked,
    )
    assert plan.processes == expected
