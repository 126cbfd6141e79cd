"""The rarer kinds of file of format 1, as the first release wrote them. Never edit them.

`more/expected.json` holds what that release computed from the first rows of `rows.csv`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyRegressor

import fedquantile as fq
from fedquantile.cli.main import run_command

MORE = Path(__file__).parent / "v1/more"
EXPECTED = json.loads((MORE / "expected.json").read_text())
ROWS = pd.read_csv(MORE.parent / "rows.csv")
X = ROWS[["age", "bmi", "smoker"]]
OPEN = fq.Policy(allow_order_statistics=True)

pytestmark = pytest.mark.filterwarnings("ignore::fedquantile.errors.FedQuantileWarning")


@pytest.mark.parametrize("name", EXPECTED["regions"])
def test_a_predictor_gives_the_same_regions(name):
    constant = DummyRegressor(strategy="constant", constant=12.0).fit(X, ROWS.cost)
    cp = fq.load(MORE / name, estimator=constant if "estimator" in name else None)
    given = np.c_[ROWS.model - 1, ROWS.model + 1][:8] if "quantile" in name else None
    predict = cp.predict_set if hasattr(cp, "predict_set") else cp.predict_interval
    found = predict(X[:8], predictions=given)[1]
    np.testing.assert_allclose(found, EXPECTED["regions"][name], rtol=1e-5)


def test_an_uncalibrated_predictor_can_be_calibrated():
    cp = fq.load(MORE / "predictor-uncalibrated.json")
    cp.conformalize(X, ROWS.cost, predictions=ROWS.model)
    bounds = cp.predict_interval(X, predictions=ROWS.model)[1]
    assert fq.metrics.covered(ROWS.cost, bounds).sum() == 55  # ⌈0.9 · 61⌉


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_a_model_gives_the_same_table_and_quantiles(name):
    model, expected = fq.load(MORE / name), EXPECTED["models"][name]
    np.testing.assert_allclose(model.predict(X[:8], site="south"), expected["quantiles"], 1e-9)
    assert model.identified_ == (expected["coefficients"] is not None)
    if model.identified_:
        table = model.coef_table()[["estimate", "std_error", "lower", "upper"]]
        np.testing.assert_allclose(table, expected["coefficients"], rtol=1e-9)


def test_a_strict_summary_with_no_study_combines_and_lends():
    path = MORE / "summary-strict.json"
    assert fq.FederatedQuantileRegressor().combine([path]).terms_ == ("age", "bmi", "smoker[yes]")
    cp = fq.PersonalizedConformalRegressor().fit(X, ROWS.cost, sources=[path], site="west")
    assert cp.source_weights_["predictor_weight"].sum() > 0.2


def test_the_baselines_read_their_summaries_and_ratio():
    given = {"predictions": ROWS.model}
    cp = fq.baselines.FedCP(policy=OPEN)
    cp.fit(X, ROWS.cost, sources=[MORE / "scores-fedcp.json"], site="west", **given)
    assert cp.conformalize(X, ROWS.cost, **given).thresholds_.tolist() == EXPECTED["fedcp"]
    cp = fq.baselines.CPhet(policy=OPEN)
    cp.fit(X, ROWS.cost, sources=[MORE / "scores-cphet.json"], site="west", **given)
    second = cp.summarize(X, ROWS.cost, site="east", ratio=MORE / "ratio-cphet.json", **given)
    assert second.sketch.masses.sum() == pytest.approx(EXPECTED["cphet"])


def test_a_release_log_is_still_compared_with(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(MORE / "releases.jsonl", "log")
    ROWS[1:].to_csv("rows.csv", index=False)
    flags = ["--site", "west", "-o", "s.json", "--log", "log"]
    assert run_command(["summarize", str(MORE.parent / "cost.toml"), "rows.csv", *flags]) == 0
    said = capsys.readouterr().err
    assert "nearly identical" in said and "damaged" not in said


@pytest.mark.parametrize("path", sorted(MORE.glob("[mp]*.json")), ids=lambda path: path.name)
def test_inspect_opens_it(path):
    assert run_command(["inspect", str(path)]) == 0
