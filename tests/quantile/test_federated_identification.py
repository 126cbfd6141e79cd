import numpy as np
import pandas as pd
import pytest

import fedquantile as fq
from tests.quantile.federations import (
    COVARIANCE,
    NAMES,
    SLOPES,
    fitted,
    noted,
    rows,
    summaries,
    z_scores,
)

APART = rows(0, (3000, 3000), ["a", "d"])
EFFECTS = {"p": 0.0, "q": 2.0, "r": -3.0}


def with_levels(seed, levels, lacks=()):
    """Site m has only `levels[m]` of a column g, and its own intercept 10 m."""
    X, y, sites = rows(seed, [600] * len(levels), lacks)
    rng = np.random.default_rng(seed)
    X["g"] = np.concatenate([rng.choice(list(own), 600) for own in levels])
    return X, y + X.g.map(EFFECTS).to_numpy() + 10 * (np.arange(len(y)) // 600), sites


def test_a_pair_never_held_together_is_named_and_only_site_models_remain(tmp_path):
    with pytest.warns(fq.InferenceWarning, match=r"\('a', 'd'\).*covariance=.*conditional_indep"):
        fq.FederatedQuantileRegressor(0.5).fit(*APART).save(tmp_path / "model.json")
    model, fresh = fq.load(tmp_path / "model.json"), rows(1, [2000])
    assert not model.identified_
    assert "('a', 'd')" in str(model)
    for ask in (lambda: model.coef_, model.coef_table, lambda: model.predict(fresh.X)):
        with pytest.raises(fq.NotIdentifiedError, match=r"\('a', 'd'\)"):
            ask()
    truth = fresh.X[NAMES[1:]] @ [-0.4, 0.5, 2]
    assert np.abs(model.predict(fresh.X, site="s0") - truth).mean() < 0.08


@pytest.mark.parametrize(
    ("settings", "note"),
    [
        ({"conditional_independence": True}, "not testable"),
        ({"covariance": COVARIANCE}, "supplied"),
    ],
)
def test_either_way_on_gives_the_slopes_and_is_carried(settings, note):
    # In this covariance, a and d are indeed independent given b and c.
    model = fitted(APART, **settings)
    assert np.abs(z_scores(model, SLOPES)).max() < 3.5
    assert model.coef_table().std_error[1:].max() < 0.07
    assert noted(model, note)
    assert noted(model, "Intercept, and predictions without site=, assume")


@pytest.mark.parametrize("levels", [("pqr", "pq"), ("pqr", "qr"), ("pq", "qr"), ("pqr", "r")])
def test_absent_levels_leave_slopes_and_site_intercepts_right(levels):
    X, y, sites = with_levels(2, levels)
    model = fq.FederatedQuantileRegressor(0.5).fit(X, y, sites)
    assert model.terms_ == (*NAMES, "g[q]", "g[r]")
    assert np.abs(z_scores(model, [*SLOPES, 2, -3])).max() < 3.5
    assert model.site_intercepts_ == pytest.approx({"s0": 0, "s1": 10}, abs=0.5)
    every_level = pd.DataFrame({**dict.fromkeys(NAMES, 0.0), "g": list(EFFECTS)})
    assert model.predict(every_level, site="s1") == pytest.approx([10, 12, 7], abs=0.5)


def test_absent_levels_and_missing_columns_together():
    model = fitted(with_levels(3, ("pqr", "qr", "pq"), ["", "a", "d"]))
    assert np.abs(z_scores(model, [*SLOPES, 2, -3])).max() < 3.5
    own = model.site_slopes().set_index(["site", "term"]).own_estimate
    assert own.isna()[[("s1", "g[q]"), ("s1", "g[r]"), ("s2", "g[r]")]].all()
    assert own["s2", "g[q]"] == pytest.approx(2, abs=0.7)


def test_a_column_constant_or_collinear_at_one_site_is_not_projected():
    X, y, sites = rows(4, (300, 3000, 3000))
    noise = y - X @ SLOPES
    X.loc[sites == "s1", "d"] = 1.0
    X.loc[sites == "s2", "c"] = X.a - X.b
    model = fq.FederatedQuantileRegressor(0.5).fit(X, X @ SLOPES + noise, sites)
    assert np.abs(z_scores(model, SLOPES)).max() < 3.5
    assert "delta" not in model.standard_errors_
    assert model.column_map().d.tolist() == ["held", "constant", "held"]
    assert model.lack_of_fit().df[0] == 4 + 3 + 3 - 4


@pytest.mark.parametrize("lacks", [(), ("a", "b")])
def test_columns_collinear_everywhere_are_named(lacks):
    X, y, sites = rows(5)
    X["sum"] = X.a + X.b
    X = X.fillna(0).mask(rows(5, lacks=lacks).X.reindex(columns=X.columns, fill_value=0).isna())
    model = fitted((X, y, sites))
    with pytest.raises(fq.NotIdentifiedError, match="'a', 'b', 'sum' are collinear"):
        model.coef_table()
    assert np.abs(model.predict(X[:400], site="s0") - y[:400]).mean() < 0.9


def test_nearly_collinear_columns_are_named():
    X, y, sites = rows(6, lacks=["d"])
    X["twin"] = X.a + 0.005 * np.random.default_rng(0).normal(size=len(X))
    assert noted(fitted((X, y, sites)), "'a', 'twin' are nearly collinear")


def test_a_site_level_column_goes_into_the_intercepts():
    X, y, sites = rows(7)
    X["beds"], X["kind"] = (sites == "s1") * 5.0, np.where(sites == "s2", "rural", "city")
    with pytest.warns(
        fq.InferenceWarning, match=r"'beds', 'kind\[rural\]': too few.* constant within"
    ):
        model = fq.FederatedQuantileRegressor(0.5).fit(X, y + X.beds, sites)
    assert model.terms_ == tuple(NAMES)
    assert model.site_intercepts_["s1"] == pytest.approx(5, abs=0.3)
    assert model.predict(X[NAMES], site="s1").shape == (1200,)


def test_the_study_sets_the_reference_and_what_no_site_has_is_named():
    levels = fq.Column("g", "categorical", ("z", "r", "p", "q"))
    study = fq.Study(outcome="y", columns=[levels, *map(fq.Column, [*NAMES, "nowhere"])])
    model = fitted(with_levels(8, ("pqr", "pq")), study=study)
    assert model.terms_ == ("g[p]", "g[q]", *NAMES)
    assert np.abs(z_scores(model, [3, 5, *SLOPES])).max() < 3.5
    assert noted(model, "Level 'z' of 'g' has too few people, or none")
    assert noted(model, "No site holds 'nowhere'")
    assert (model.column_map().nowhere == "absent").all()


def test_columns_are_matched_by_name_in_any_order_or_case():
    data, model = rows(9, lacks=["b"]), fq.FederatedQuantileRegressor(0.5)
    plain = summaries(model, data)
    expected = model.combine(plain).coef_
    odd = model.summarize(
        data.X.iloc[800:, ::-1].rename(columns=str.upper), data.y[800:], site="s2"
    )
    found = dict(zip(model.combine([*plain[:2], odd]).terms_, model.coef_, strict=True))
    assert [found[name] for name in NAMES] == pytest.approx(expected, abs=0.02)


def test_a_column_in_other_units_is_refused():
    X, y, sites = rows(10)
    X.loc[sites == "s1", "c"] *= 100
    with pytest.raises(fq.InputError, match="site 's1', 'c' seems to be in other units"):
        fq.FederatedQuantileRegressor(0.5).fit(X, y, sites)
