"""Empty cells: against the full rows, the true slopes, and the rules of disclosure."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq
from fedquantile.disclosure import codec
from fedquantile.study.formula import parse_formula
from fedquantile.tables.design import Design
from fedquantile.tables.imputation import completions
from fedquantile.tables.rows import make_rows
from fedquantile.tables.table import Table
from tests.quantile.federations import z_scores

pytestmark = pytest.mark.filterwarnings("ignore::fedquantile.DataWarning")


def patients(seed, n=300, gaps=0.1):
    rng = np.random.default_rng(seed)
    full = pd.DataFrame(rng.normal(size=(n, 3)) + rng.normal(size=(n, 1)), columns=list("abc"))
    full["ward"] = rng.choice(list("pqr"), n)
    y = full.a - full.b + (full.ward == "q") + rng.normal(size=n)
    return full.mask(rng.random(full.shape) < gaps), y.to_numpy()


def drawn(X, y, formulas=(), count=5, **roles):
    rows = replace(make_rows(X, y), **roles)
    return [
        np.column_stack(t.values)
        for t in islice(completions(rows, formulas, np.random.default_rng(0)), count)
    ]


def test_a_tenth_of_the_cells_of_ten_columns_costs_no_row_and_no_column():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(600, 10)))
    y = X.sum(axis=1) + rng.normal(size=600)
    X = X.mask(rng.random(X.shape) < 0.1)
    model = fq.FederatedQuantileRegressor(0.5).fit(X, y, np.arange(600) % 3)
    assert (model.column_map() == "held").all().all()
    assert model.site_table().rows.sum() == 600
    assert model.site_table().imputed.sum() == pytest.approx(X.isna().any(axis=1).sum(), abs=12)
    assert "missing at random" in " ".join(model.notes_)
    np.testing.assert_allclose(model.coef_, 1, atol=0.25)


def test_intervals_cover_when_the_gaps_depend_on_the_outcome():
    scores, dropped = [], []
    for seed in range(25):
        X, y = patients(seed, 400, gaps=0)
        chance = 0.5 * (y > 0.5)[:, None] * [1, 0, 0, 1]
        X = X.mask(np.random.default_rng([seed, 1]).random(X.shape) < chance)
        for missing, found in (("auto", scores), ("drop", dropped)):
            model = fq.FederatedQuantileRegressor([0.25, 0.75], missing=missing)
            table = model.fit(X, y, np.zeros(400)).coef_table()
            truth = np.array([[z, 1, -1, 0, 1, 0] for z in (-0.6745, 0.6745)]).ravel()
            found.append((table.estimate - truth) / table.std_error)
    assert 0.85 < np.sqrt(np.mean(np.square(scores))) < 1.12
    assert np.abs(np.mean(scores, axis=0)).max() < 0.6 < np.abs(np.mean(dropped, axis=0)).max()


def test_uneven_noise_survives():
    rng = np.random.default_rng(0)
    x = rng.uniform(0.5, 3, 4000)
    y, X = (
        x * rng.normal(size=4000),
        pd.DataFrame({"x": np.where(rng.random(4000) < 0.4, np.nan, x)}),
    )
    model = fq.FederatedQuantileRegressor([0.1, 0.9]).fit(X, y, np.zeros(4000))
    np.testing.assert_allclose(model.coef_.ravel(), [-1.2816, 1.2816], rtol=0.15)


def test_an_interaction_survives_if_its_term_is_given():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 2))
    y = x.prod(axis=1) + rng.normal(size=2000) / 2
    x[:600, 0] = np.nan

    for formulas, expected in (([parse_formula("x0 * x1")], 1), ([], 0.7)):
        slopes = [np.polyfit(one.prod(axis=1), y, 1)[0] for one in drawn(x, y, formulas)]
        assert np.mean(slopes) == pytest.approx(expected, abs=0.07)


@pytest.mark.parametrize("censored", [False, True])
def test_an_interaction_on_the_log_scale_survives(censored):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"arm": rng.integers(0, 2, 6000), "marker": rng.normal(size=6000)})
    times = np.exp(0.6 * X.arm * X.marker + rng.normal(size=6000) / 2)
    followed = rng.exponential(4, 6000) if censored else np.inf
    X.loc[rng.random(6000) < 0.35, "marker"] = np.nan
    model = fq.FederatedQuantileRegressor(0.4, formula="log(t) ~ arm * marker")
    event = times <= followed if censored else None
    model.fit(X, np.minimum(times, followed), np.arange(6000) % 2, event=event)
    assert model.coef_[-1] == pytest.approx(0.6, abs=0.05)


def test_another_outcome_keeps_its_slope():
    rng = np.random.default_rng(0)
    x, y, noise = rng.normal(size=(3, 2000))
    other = np.where(rng.random(2000) < 0.2, np.nan, x + noise)
    outcomes, seen = Table((fq.Column("other"),), (other,), 2000), ~np.isnan(other)
    x[:700] = np.nan
    filled = drawn(x[:, None], y, other_outcomes=outcomes)
    slopes = [np.polyfit(one[seen, 0], other[seen], 1)[0] for one in filled]
    assert np.mean(slopes) == pytest.approx(1, abs=0.07)


@pytest.mark.parametrize("classes", [False, True])
def test_cells_take_seen_values_whatever_the_order_of_rows_and_columns(classes):
    X, y = patients(0, 80, 0.2)
    y, task = (np.where(y > 0, "yes", "no"), "classification") if classes else (y, "regression")
    order = np.random.default_rng(0).permutation(80)
    rows = make_rows(X, y, task=task)
    one = next(completions(rows, (), np.random.default_rng(0)))
    design = Design(one.columns)
    for j, (before, after) in enumerate(zip(rows.table.values, one.values, strict=True)):
        seen = ~rows.table.empty_cells(j)
        assert (before[seen] == after[seen]).all()
        assert np.isin(after, before[seen]).all()
    other = next(
        completions(
            make_rows(X.iloc[order, ::-1], y[order], task=task), (), np.random.default_rng(0)
        )
    )
    np.testing.assert_array_equal(design.encode(other), design.encode(one)[order])


@pytest.mark.parametrize(
    ("empty", "missing", "used"),
    [(5, "auto", 95), (6, "auto", 100), (1, "impute", 100), (15, "auto", 100), (15, "drop", 85)],
)
def test_a_few_incomplete_rows_are_dropped_and_more_are_imputed(empty, missing, used):
    X, y = patients(0, 100, gaps=0)
    X.loc[: empty - 1, "a"] = np.nan
    summary = fq.FederatedQuantileRegressor(missing=missing).summarize(X, y, site="north")
    assert summary.rows.used == used
    assert (summary.rows.imputed or 0) == (15 if (empty, missing) == (15, "auto") else 0)


def test_a_study_sets_the_rule_and_a_saved_model_keeps_it(tmp_path):
    X, y = patients(0, 100)
    plain = fq.Study(outcome="y", columns=[fq.Column("a"), fq.Column("b")])
    fq.Study(outcome="y", columns=plain.columns, missing="drop").save(tmp_path / "study.toml")
    study = fq.Study.load(tmp_path / "study.toml")
    assert study.fingerprint != plain.fingerprint
    summary = fq.summarize(study, X.assign(y=y), site="north", only="coefficients")
    assert summary.rows.used == pytest.approx(len(X[["a", "b"]].dropna()), abs=4)
    for wrong in ({"missing": "mean"}, {"missing": "impute", "study": study}):
        with pytest.raises(fq.InputError, match="missing"):
            fq.FederatedQuantileRegressor(**wrong).summarize(X, y, site="north")
    model = fq.FederatedQuantileRegressor(0.5, missing="drop").fit(X, y, np.zeros(100))
    assert "left out for an empty cell" in " ".join(model.notes_)
    model.save(tmp_path / "model.json")
    assert fq.load(tmp_path / "model.json").missing == "drop"


def test_a_patient_with_a_rare_level_stays_in_and_the_level_is_not_named():
    X, y = patients(0, 100, gaps=0)
    X.loc[0, "ward"] = "secret"
    summary = fq.FederatedQuantileRegressor().summarize(X, y, site="north")
    assert summary.rows.used == 100 and summary.models["main"].adjusted == ("ward",)
    assert b"secret" not in codec.encode(summary)


def test_overlarge_values_are_refused():
    X, y = patients(0, 100)
    with pytest.raises(fq.InputError, match="Rescale"):
        fq.FederatedQuantileRegressor().summarize(X.assign(a=X.a * 1e60), y, site="north")


def test_imputation_does_not_make_a_rare_value_look_common():
    X, y = patients(0, 100, gaps=0)
    X["flag"] = np.r_[1, 1, np.zeros(53), np.full(45, np.nan)]
    X["twice"] = np.r_[500, np.linspace(0, 1, 54), np.full(45, np.nan)]
    summary = fq.FederatedQuantileRegressor().summarize(X, y, site="north")
    assert "flag" in summary.models["main"].adjusted
    # The outlier alone would give a mean of 5 and more.
    assert summary.moments.mean[-2] == 0 and summary.moments.mean[-1] < 2


def test_the_slopes_of_many_small_sites_are_not_flattened():
    """A flaw of a few per cent at each site would be several standard errors in all."""
    rng, sites = np.random.default_rng(0), np.arange(1500) % 125
    X = pd.DataFrame({"a": rng.normal(size=1500)}).assign(b=lambda X: X.a + rng.normal(size=1500))
    y = 2 * X.b + rng.normal(size=1500)
    X["b"] = X.b.mask(rng.random(1500) < 0.3)
    model = fq.FederatedQuantileRegressor(0.5).fit(X, y, sites)
    assert np.abs(z_scores(model, [0, 2])).max() < 3
    assert "left out for an empty cell" in " ".join(model.notes_)


def test_rounds_on_imputed_rows_agree_with_one_round():
    X, y = patients(0, 900, gaps=0.2)
    one, several = (
        fq.FederatedQuantileRegressor(0.5, method=method).fit(X, y, np.arange(900) % 3).coef_table()
        for method in ("one-shot", "iterative")
    )
    assert (np.abs(one.estimate - several.estimate) < one.std_error).all()
    np.testing.assert_allclose(one.std_error, several.std_error, rtol=0.35)


def test_a_subgroup_keeps_slopes_that_are_not_the_other_rows():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"x": rng.normal(size=3000), "women": np.arange(3000) % 2})
    rows["y"] = np.where(rows.women, 2, -2) * rows.x + rng.normal(size=3000)
    rows["x"] = rows.x.mask(rng.random(3000) < 0.3)
    models = {"women": {"formula": "y ~ x", "where": {"women": 1}}}
    study = fq.Study(
        outcome="y", columns=[fq.Column("x"), fq.Column("women")], quantiles=[0.5], models=models
    )
    model = fq.FederatedQuantileRegressor(study=study).fit(rows, rows.y, np.zeros(3000))["women"]
    assert model.coef_.item() == pytest.approx(2, abs=0.12)
