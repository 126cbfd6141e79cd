"""Small studies with hostile names, for the report's tests here and in a browser."""

import warnings

import numpy as np
import pandas as pd

import fedquantile as fq
from fedquantile.steps.run import RunPlan, run_study
from fedquantile.tables.arguments import rows_by_site
from fedquantile.tables.rows import make_rows

SCRIPT = "<script>document.title='run'</script>"
IMAGE = '"><img src="picture.png">'
FORMULA = r"$\frac{$ {{ 7*7 }} 病院"
LONG = "W" * 150


def small_run(*, classes=(), sizes=(150, 120, 90), level=0.8):
    """Three sites around given predictions; the last lacks a column."""
    rng = np.random.default_rng(0)
    sites = np.repeat([SCRIPT, LONG, FORMULA], sizes)
    X = pd.DataFrame({IMAGE: rng.normal(size=len(sites)), "age": rng.normal(size=len(sites))})
    mean = 2 * X[IMAGE] + X["age"]
    y, predictions = mean + rng.normal(size=len(sites)), mean
    if classes:
        y, chance = (
            (y > 0).map(dict(zip((False, True), classes, strict=True))),
            1 / (1 + np.exp(-mean)),
        )
        predictions = pd.DataFrame(dict(zip(classes, (1 - chance, chance), strict=True)))
    X.loc[sites == FORMULA, "age"] = np.nan
    study = fq.Study(
        name=f"</title>{SCRIPT}",
        outcome="cost",
        columns=[fq.Column(IMAGE), fq.Column("age", unit=SCRIPT)],
        task="classification" if classes else "regression",
        classes=classes,
        quantiles=(0.25, 0.5),
        confidence_levels=(level,),
    )
    plan = RunPlan(
        study=study,
        rows=make_rows(X, y, study=study, task=study.task, predictions=predictions),
        sites=rows_by_site(sites, len(sites)),
        policy=fq.Policy(),
        left_out={SCRIPT: "it is free text"},
    )
    with warnings.catch_warnings(action="ignore", category=fq.FedQuantileWarning):
        return run_study(plan, lambda what, done: None)
