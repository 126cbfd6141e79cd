"""Linear and logistic models, columns of the site and surveys, against R's pooled fits."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq

pytestmark = pytest.mark.filterwarnings("ignore::fedquantile.FedQuantileWarning")

ROWS = pd.read_csv(Path(__file__).parent / "survey" / "rows.csv")
EXPECTED = pd.read_csv(Path(__file__).parent / "survey" / "expected.csv").set_index(
    ["model", "term"]
)
COLUMNS = [fq.Column("age"), fq.Column("arm"), fq.Column("size")]
LINEAR = {"formula": "y ~ age + arm", "family": "linear"}
LOGISTIC = {"formula": "dead ~ age + arm", "family": "logistic"}
SURVEY = {"weight": "w", "strata": "stratum", "cluster": "psu", "site_intercepts": False}
CASES = {
    "linear": (LINEAR, {}),
    "logistic": (LOGISTIC, {}),
    "by_site": (LINEAR | {"formula": "y ~ age + arm + size"}, {"site_intercepts": False}),
    "survey": (LINEAR, SURVEY),
    "survey_logistic": (LOGISTIC, SURVEY),
}


def fitted(model, rows=ROWS, **design):
    study = fq.Study(outcome="y", columns=COLUMNS, models={"m": model}, **design)
    return fq.FederatedQuantileRegressor(study=study).fit(rows, rows.y, sites=rows.site)["m"]


@pytest.mark.parametrize("name", CASES)
def test_slopes_and_errors_are_those_of_the_pooled_rows(name):
    model, design = CASES[name]
    expected = EXPECTED.loc[name]
    found = fitted(model, **design).coef_table().set_index("term").loc[expected.index]
    assert (np.abs(found.estimate - expected.estimate) < 0.5 * expected.std_error).all()
    np.testing.assert_allclose(found.std_error, expected.std_error, rtol=0.15)


def test_a_column_of_the_site_is_told_which_setting_it_needs():
    with pytest.raises(fq.InputError, match="site_intercepts"):
        fitted(LINEAR | {"formula": "y ~ size"})


def test_a_site_with_no_event_counts():
    model = fitted(LOGISTIC, ROWS.assign(dead=ROWS.dead * (ROWS.site != "s01")))
    assert (len(model.sites_), model.n_rows_) == (24, 2400)


def test_a_logistic_model_leaves_out_a_site_that_lacks_a_column():
    model = fitted(LOGISTIC, ROWS.assign(age=ROWS.age.mask(ROWS.site == "s02")))
    assert "logistic" in model.sites_left_out_["s02"]


def test_separation_is_named():
    model = fitted(LOGISTIC, ROWS.assign(dead=ROWS.dead * ROWS.arm))
    assert np.isnan(model.coef_table().set_index("term").estimate["arm"])
    assert any("separat" in note for note in model.notes_)


def test_centiles_are_those_of_all_sites_people_together():
    rng = np.random.default_rng(0)
    site, age = np.arange(6000) % 12, rng.uniform(2, 18, 6000)
    X, y = pd.DataFrame({"age": age}), age + np.linspace(-2, 2, 12)[site] + rng.normal(size=6000)
    model = fq.FederatedQuantileRegressor([0.1, 0.5, 0.9]).fit(X[:3000], y[:3000], site[:3000])
    centiles = model.predict_cdf(X[3000:], y[3000:])
    assert [(centiles < q).mean() for q in (0.1, 0.5, 0.9)] == pytest.approx(
        [0.1, 0.5, 0.9], abs=0.025
    )


@pytest.mark.parametrize("size", [1, 1000])
def test_a_number_that_is_zero_for_nearly_everyone_at_sites_with_no_summary(size):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"age": rng.normal(size=900), "rare": size * (np.arange(900) % 31 == 0)})
    y = X.age + 2 * X.rare / size + rng.normal(size=900)
    found = fq.FederatedQuantileRegressor(0.5).fit(X, y, np.arange(900) // 18).coef_table().iloc[2]
    assert abs(found.estimate - 2 / size) < 3 * found.std_error < found.estimate


def test_intercepts_for_many_small_sites_do_not_inflate_an_odds_ratio():
    rng = np.random.default_rng(0)
    site = np.arange(6000) // 12
    rows = pd.DataFrame({"site": site, "age": rng.normal(size=6000), "arm": np.arange(6000) % 2.0})
    odds = rows.age + rng.normal(0, 0.5, 500)[site] + rng.logistic(size=6000)
    rows = rows.assign(dead=1.0 * (odds > 0), y=odds, size=1.0)
    age = fitted(LOGISTIC, rows).coef_table().set_index("term").loc["age"]
    # With an indicator for each site, the pooled fit is about 1.12, or 3 standard errors off.
    assert abs(age.estimate - 1) < 2 * age.std_error < 0.08


def test_a_rare_level_is_not_stepped_over():
    rng, errors = np.random.default_rng(0), []
    for _ in range(25):
        X = pd.DataFrame({"age": rng.normal(size=480), "frail": 1.0 * (np.arange(480) % 25 == 0)})
        y = X.age + 3 * X.frail + rng.exponential(size=480)
        model = fq.FederatedQuantileRegressor(0.8).fit(X, y, np.arange(480) // 40)
        errors.append(model.coef_[1] - 3)
    # The pooled fit's standard error is 0.45.
    assert np.sqrt(np.mean(np.square(errors))) < 0.65


@pytest.mark.parametrize("size", [15, 250])
def test_a_mean_difference_of_costs_is_not_cut_down_with_the_largest(size):
    gaps, n = [], 1000
    for seed in range(8):
        rng = np.random.default_rng(seed)
        rows = pd.DataFrame({"age": rng.normal(size=n), "arm": 1.0 * (rng.random(n) < 0.15)})
        rows["y"], rows["site"] = rng.lognormal(7 + rows.arm, 1.2), np.arange(n) // size
        ours = fitted(LINEAR, rows.assign(size=0.0)).coef_table().set_index("term").loc["arm"]
        within = rows - rows.groupby("site").transform("mean")
        pooled = np.linalg.lstsq(within[["arm", "age"]], within.y)[0][0]
        gaps.append((ours.estimate - pooled) / ours.std_error)
    assert abs(np.mean(gaps)) < 0.7, gaps


def test_a_low_quantile_of_costs_at_tiny_sites_has_a_usable_intercept():
    errors = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        X, costs = rng.normal(size=(900, 1)), rng.lognormal(7, 1.8, 900)
        model = fq.FederatedQuantileRegressor(0.1).fit(X, costs, np.arange(900) // 15)
        errors.append(model.coef_table().std_error[0])
    assert max(errors) < 3 * np.median(errors), errors


def test_a_level_far_from_the_first_plane_is_not_taken_for_a_long_tail():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"age": rng.normal(size=2000), "arm": 1.0 * (np.arange(2000) % 25 == 0)})
    rows["y"], rows["site"] = 20 * rows.arm + rng.normal(size=2000), np.arange(2000) // 200
    age = fitted(LINEAR, rows.assign(size=0.0)).coef_table().set_index("term").loc["age"]
    assert age.std_error < 2 / np.sqrt(2000)
