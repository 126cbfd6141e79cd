"""Write the newest format's samples: `python tests/formats/write_samples.py`.

Run it only while that format is not yet released. The rows, studies and policy are those of v1.
"""

import json
import os
import shutil
import warnings
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import fedquantile as fq
from fedquantile.disclosure.codec import FORMAT_VERSION

HERE = Path(__file__).parent
Regressor, Classifier = fq.PersonalizedConformalRegressor, fq.PersonalizedConformalClassifier
MODELS = """
[models.adjusted]
formula = "sqrt(cost) ~ smoker * bmi + ns(age, knots=[55], boundary=[30, 80])"
exposure = "smoker"

[models.older]
where = { age = [50, inf] }
quantiles = [0.5]
"""


def site_like(rows, seed):
    rng, n = np.random.default_rng(seed), 200
    site = rows.sample(n, replace=True, random_state=seed).reset_index(drop=True)
    return site.assign(
        age=site.age + rng.integers(-3, 4, n),
        bmi=(site.bmi + rng.normal(size=n)).round(1),
        cost=(site.model + rng.normal(size=n)).round(2).abs(),
        patient=np.arange(n) // 2,
    )


def predictors(rows, costs):
    """Each predictor's file name, estimator, outcome and further arguments."""
    around = {"predictions": rows["model"]}
    kernel = fq.distributions.NadarayaWatson()
    return [
        ("intervals", Regressor(study="cost.toml"), "cost", {"sources": costs}),
        ("sets", Classifier(study="grade.toml"), "grade", {"sources": ["summary-grade.json"]}),
        ("kernel", Regressor(method="glcp", distribution=kernel), "cost", around),
        ("split", Regressor(method="split"), "cost", around),
    ]


def write():
    for name in ("cost.toml", "grade.toml", "policy.toml", "rows.csv"):
        shutil.copy(HERE / "v1" / name, name)
    Path("plan.toml").write_text(Path("cost.toml").read_text() + MODELS)
    rows = pd.read_csv("rows.csv")
    north, south = site_like(rows, 1), site_like(rows, 2).drop(columns="bmi")
    costs = ["summary-cost-north.json", "summary-cost-south.json"]
    fq.summarize("cost.toml", north, site="north").save(costs[0])
    fq.summarize("cost.toml", south, site="south").save(costs[1])
    fq.summarize("grade.toml", north.drop(columns="patient"), site="north").save(
        "summary-grade.json"
    )
    model = fq.FederatedQuantileRegressor(study="cost.toml").combine(costs)
    model.save("model.json")
    plan = fq.Study.load("plan.toml")
    planned = [fq.summarize(plan, one, site=site) for site, one in (("n", north), ("s", south))]
    planned[0].save("summary-plan.json")
    fitted = fq.FederatedQuantileRegressor(study=plan).combine(planned)
    fitted.save("plan.json")
    regions = {}
    for name, cp, outcome, more in predictors(rows, costs):
        X = rows if outcome == "cost" and cp.study else rows[["age", "bmi", "smoker"]]
        cp.fit_conformalize(X, rows[outcome], site="west", **more).save(f"predictor-{name}.json")
        cp = fq.load(f"predictor-{name}.json")
        predict = cp.predict_set if outcome == "grade" else cp.predict_interval
        given = rows["model"][:8] if "predictions" in more else None
        regions[f"predictor-{name}.json"] = predict(X[:8], predictions=given)[1].tolist()
    table = model.coef_table()[["estimate", "std_error", "lower", "upper"]]
    expected = {
        "fingerprints": {n: fq.Study.load(n).fingerprint for n in ("cost.toml", "grade.toml")},
        "coefficients": table.to_numpy().tolist(),
        "quantiles": model.predict(rows[:8], site="south").tolist(),
        "regions": regions,
        "plan": [plan.fingerprint, fitted["adjusted"].predict_band(rows[:4]).to_numpy().tolist()],
    }
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items()]
    Path("expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    folder = HERE / f"v{FORMAT_VERSION}"
    folder.mkdir(exist_ok=True)
    with (
        TemporaryDirectory() as os.environ["FEDQUANTILE_HOME"],
        chdir(folder),
        warnings.catch_warnings(action="ignore", category=fq.FedQuantileWarning),
    ):
        write()
