"""The rarer kinds of file, as each release wrote them. Never edit them.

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

FIRST, SECOND = FOLDERS = [Path(__file__).parent / f"v{version}/more" for version in (1, 2)]
EXPECTED = {folder: json.loads((folder / "expected.json").read_text()) for folder in FOLDERS}
ROWS = pd.read_csv(FIRST.parent / "rows.csv")
X = ROWS[["age", "bmi", "smoker"]]
OPEN = fq.Policy(allow_order_statistics=True)
SITES = ("north", "south", "west")

pytestmark = pytest.mark.filterwarnings("ignore::fedquantile.errors.FedQuantileWarning")


def short(path):
    return f"{path.parts[-3]}-{path.name}"


def each(kind):
    paths = [folder / name for folder in FOLDERS for name in EXPECTED[folder][kind]]
    return pytest.mark.parametrize("path", paths, ids=short)


def opened(path):
    constant = DummyRegressor(strategy="constant", constant=12.0).fit(X, ROWS.cost)
    return fq.load(path, estimator=constant if "estimator" in path.name else None)


@each("regions")
def test_a_predictor_gives_the_same_results(path, tmp_path):
    expected = EXPECTED[path.parent]["regions"][path.name]
    if path.parent == FIRST:
        expected = {"regions": expected, "given": "pair" if "quantile" in path.name else None}
    rows = ROWS[: len(expected["regions"])]
    high = 1 / (1 + np.exp(12 - rows.model))
    given = {
        "point": rows.model,
        "pair": np.c_[rows.model - 1, rows.model + 1],
        "odds": pd.DataFrame({"False": 1 - high, "True": high}),
    }.get(expected["given"])
    opened(path).save(again := tmp_path / path.name)
    for cp in map(opened, (path, again)):
        regions = cp.predict_set if hasattr(cp, "predict_set") else cp.predict_interval
        found = {"regions": regions(rows[list(X)], predictions=given)[1]}
        if "probabilities" in expected:
            found["probabilities"] = cp.predict_proba(rows[list(X)], predictions=given)
        if "quantiles" in expected:
            found["quantiles"] = cp.predict_quantiles(rows[list(X)], [0.2, 0.7], predictions=given)
            found["centiles"] = cp.predict_cdf(rows[list(X)], rows.cost, predictions=given)
        for name, values in found.items():
            np.testing.assert_allclose(values, expected[name], rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("folder", FOLDERS, ids=short)
def test_an_uncalibrated_predictor_can_be_calibrated(folder):
    cp = fq.load(folder / "predictor-uncalibrated.json")
    cp.conformalize(X, ROWS.cost, predictions=ROWS.model)
    bounds = cp.predict_interval(X, predictions=ROWS.model)[1]
    assert fq.metrics.covered(ROWS.cost, bounds).sum() == 55  # ⌈0.9 · 61⌉


@each("models")
def test_a_model_gives_the_same_table_and_quantiles(path, tmp_path):
    expected = EXPECTED[path.parent]["models"][path.name]
    fq.load(path).save(tmp_path / "again.json")
    for model in map(fq.load, (path, tmp_path / "again.json")):
        one = model[model.models_[0]] if model.models_ else model
        rows, site = (X[:8], "south") if path.parent == FIRST else (X[:4], "west")
        np.testing.assert_allclose(one.predict(rows, site=site), expected["quantiles"], 1e-9)
        assert model.identified_ == (expected["coefficients"] is not None)
        if model.identified_:
            table = model.coef_table()[["estimate", "std_error", "lower", "upper"]]
            np.testing.assert_allclose(table, expected["coefficients"], rtol=1e-9)


def test_a_strict_summary_with_no_study_combines_and_lends():
    path = FIRST / "summary-strict.json"
    assert fq.FederatedQuantileRegressor().combine([path]).terms_ == ("age", "bmi", "smoker[yes]")
    cp = fq.PersonalizedConformalRegressor().fit(X, ROWS.cost, sources=[path], site="west")
    assert cp.source_weights_["predictor_weight"].sum() > 0.2


def test_summaries_of_a_formula_of_times_and_of_scores_still_serve():
    model = fq.FederatedQuantileRegressor().combine([SECOND / "summary-formula.json"])
    assert model.terms_ == ("smoker[yes]", "age", "smoker[yes]:age")
    model = fq.FederatedQuantileRegressor(study=SECOND / "times.toml")
    table = model.combine(sorted(SECOND.glob("times-*.json"))).coef_table()
    saved = fq.load(SECOND / "model-times.json").coef_table()
    assert ((table.estimate - saved.estimate).abs() < saved.std_error).all()
    cp, sources = fq.PersonalizedConformalRegressor(), [SECOND / "summary-scores.json"]
    cp.fit_conformalize(X, ROWS.cost, sources=sources, site="west", predictions=ROWS.model)
    assert list(cp.source_hashes_) == ["north"]


@pytest.mark.parametrize("study", ["cost", "plan"])
def test_combine_goes_on_from_stored_answers(study, tmp_path):
    files = [str(SECOND / f"{study}-{site}{n}.json") for site in SITES for n in ("", "-1")]
    output = ["-o", str(tmp_path / "model.json"), "--request", str(tmp_path / "request.json")]
    assert run_command(["combine", str(SECOND.parent / f"{study}.toml"), *files, *output]) == 0
    found = fq.load(tmp_path / "model.json").coef_table()
    saved = fq.load(SECOND / f"model-{study}-rounds.json").coef_table()
    assert ((found.estimate - saved.estimate).abs() < found.std_error).all()


def test_a_mapping_and_a_policy_keep_their_meaning():
    rows = pd.read_csv(SECOND / "west.csv")
    own = rows.rename(columns={"age": "months"}).assign(
        months=rows.age * 12, smoker=np.where(rows.smoker == "yes", 1, 2)
    )
    study, model = SECOND.parent / "cost.toml", fq.FederatedQuantileRegressor()
    plain = model.combine([fq.summarize(study, rows, site="west")]).coef_
    mapped = fq.summarize(study, own, site="west", mapping=SECOND / "mapping.toml")
    np.testing.assert_allclose(model.combine([mapped]).coef_, plain, rtol=1e-3)
    policy = fq.Policy.load(SECOND / "policy.toml")
    assert (policy.min_rows, policy.min_cell, policy.allow_trees) == (25, 4, False)


@pytest.mark.parametrize("folder", FOLDERS, ids=short)
def test_the_baselines_read_their_summaries_and_ratio(folder):
    given, expected = {"predictions": ROWS.model}, EXPECTED[folder]
    cp = fq.baselines.FedCP(policy=OPEN)
    cp.fit(X, ROWS.cost, sources=[folder / "scores-fedcp.json"], site="west", **given)
    assert cp.conformalize(X, ROWS.cost, **given).thresholds_.tolist() == expected["fedcp"]
    cp = fq.baselines.CPhet(policy=OPEN)
    cp.fit(X, ROWS.cost, sources=[folder / "scores-cphet.json"], site="west", **given)
    second = cp.summarize(X, ROWS.cost, site="east", ratio=folder / "ratio-cphet.json", **given)
    assert second.sketch.masses.sum() == pytest.approx(expected["cphet"])


@pytest.mark.parametrize(
    ("log", "table", "site"),
    [(FIRST, FIRST.parent / "rows.csv", "west"), (SECOND, SECOND / "north.csv", "north")],
)
def test_a_release_log_is_still_compared_with(log, table, site, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(log / "releases.jsonl", "log")
    pd.read_csv(table)[1:].to_csv("rows.csv", index=False)
    Path("policy.toml").write_text("max_releases = 1")
    flags = ["--site", site, "-o", "s.json", "--log", "log", "--policy", "policy.toml"]
    assert run_command(["summarize", str(log.parent / "cost.toml"), "rows.csv", *flags]) != 0
    said = capsys.readouterr().err
    assert "max_releases" in said and "damaged" not in said


@pytest.mark.parametrize(
    "path",
    [path for folder in FOLDERS for path in sorted(folder.glob("[cmpt]*.json"))],
    ids=short,
)
def test_inspect_opens_it(path):
    assert run_command(["inspect", str(path)]) == 0
