import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone

import fedquantile as fq
from fedquantile.baselines.unweighted import naive_local, naive_osfl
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

MIXED = rows(0, (900, 600, 600, 300), ["a", "bc", "d"])
TABLES = ["coef_table", "equal_slopes_test", "site_table", "column_map", "site_slopes"]
TABLES += ["lack_of_fit", "moment_check", "leave_one_site_out"]


@pytest.fixture(scope="module")
def model():
    return fq.FederatedQuantileRegressor([0.75, 0.25]).fit(*MIXED)


def test_recovers_slopes_where_averaging_does_not(model):
    assert model.terms_ == tuple(NAMES)
    assert np.abs(z_scores(model, SLOPES)).max() < 3.5
    assert np.abs(model.coef_ - SLOPES).max() < 0.2
    assert model.intercept_ == pytest.approx([0.674, -0.674], abs=0.25)
    assert np.abs(naive_osfl(summaries(model, MIXED))[NAMES] - SLOPES).max(axis=None) > 0.4


def test_one_site_that_opts_in_gives_its_own_exact_fit():
    data = rows(1, [300])
    alone = fq.QuantileRegressor(0.31).fit(data.X, data.y)
    model = fitted(data, 0.31, policy=fq.Policy(allow_order_statistics=True))
    assert model.coef_ == pytest.approx(alone.coef_, abs=1e-6)
    assert model.intercept_ == pytest.approx(alone.intercept_, abs=1e-6)
    assert (model.coef_.shape, model.coef_covariance_.shape) == ((4,), (4, 4))
    assert model.predict(data.X, site="s0") == pytest.approx(alone.predict(data.X), abs=1e-5)
    assert np.isnan(model.lack_of_fit().p_value[0])
    local = naive_local(summaries(model, data)).to_numpy()
    assert local[0] == pytest.approx([alone.intercept_, *alone.coef_], abs=1e-6)


def test_the_naive_fits_name_a_site_that_sent_no_fit():
    data, model = rows(1, [300]), fq.FederatedQuantileRegressor(0.5)
    with pytest.warns(fq.DisclosureWarning, match="holds no figure"):
        sent = [model.summarize(data.X[:n], data.y[:n], site=f"of {n}") for n in (8, 300)]
    with pytest.raises(fq.InputError, match="'of 8' hold no fit"):
        naive_local(sent)


def test_each_site_predicts_its_own_quantiles_from_its_own_columns(model):
    fresh, slopes = rows(2, [20_000]), model.site_slopes()
    for site, held in (("s0", "bcd"), ("s1", "ad"), ("s3", "abcd")):
        predicted = model.predict(fresh.X[list(held)], site=site)
        assert (fresh.y[:, None] < predicted).mean(axis=0) == pytest.approx([0.75, 0.25], abs=0.07)
        own = slopes[(slopes.site == site) & (slopes["quantile"] == 0.75)]
        by_hand = fresh.X[own.term] @ own.estimate.to_numpy() + model.site_intercepts_[site][0]
        assert predicted[:, 0] == pytest.approx(by_hand.to_numpy())
        at = [NAMES.index(name) for name in held]
        truth = np.linalg.solve(COVARIANCE[np.ix_(at, at)], COVARIANCE[at] @ SLOPES)
        assert (np.abs(own.estimate - truth) < 3.5 * own.std_error).all()
        assert (own.std_error < own.own_std_error).all()


def test_predictions_never_cross(model):
    predicted = model.predict(50 * rows(3).X)
    assert (predicted[:, 0] >= predicted[:, 1]).all()


def test_an_empty_cell_is_filled_with_a_warning_and_an_absent_column_refused(model):
    X = rows(4, [3]).X
    with pytest.warns(fq.DataWarning, match="3 rows have an empty cell .* in 'a'"):
        filled = model.predict(X.assign(a=np.nan))
    assert filled[:, 1] == pytest.approx(model.predict(X.assign(a=0.6 * X.b))[:, 1], abs=0.3)
    with pytest.raises(fq.InputError, match="lacks the columns 'a'"):
        model.predict(X.drop(columns="a"))
    with pytest.raises(fq.InputError, match="'elsewhere' is not in the model"):
        model.predict(X, site="elsewhere")


def test_files_in_any_order_give_what_fit_gives(model, tmp_path):
    fresh = clone(model)
    paths = [tmp_path / f"{m}.json" for m in range(4)]
    for summary, path in zip(summaries(fresh, MIXED), paths, strict=True):
        summary.save(path)
    with pytest.raises(fq.FedQuantileError, match="not fitted yet"):
        fresh.coef_table()
    table = fresh.combine(paths).coef_table()
    pd.testing.assert_frame_equal(fresh.combine(paths[::-1]).coef_table(), table)
    # The sites' own keys give other noise than a rehearsal's seed.
    assert np.abs(z_scores(fresh, model.coef_)).max() < 1.5
    one = fq.FederatedQuantileRegressor(0.25).combine(paths)
    assert one.coef_ == pytest.approx(fresh.coef_[1])
    with pytest.raises(fq.SummaryError, match=r"site 's0' has quantiles .* not 0\.5"):
        fq.FederatedQuantileRegressor(0.5).combine(paths)


def test_arrays_and_polars_frames_give_the_same_fit(model):
    for X in (MIXED.X.to_numpy(), pl.DataFrame(MIXED.X.to_dict("list"))):
        assert clone(model).fit(X, MIXED.y, MIXED.sites).coef_ == pytest.approx(model.coef_)
    X = rows(5, [5]).X
    expected = model.predict(X, site="s1")
    for array in (X.to_numpy(), X[["a", "d"]].to_numpy()):
        assert model.predict(array, site="s1") == pytest.approx(expected)


@settings(max_examples=6)
@given(st.sampled_from([1e-6, 1, 1e9]), st.sampled_from([1e-6, 1e9]), st.sampled_from([0, 1e6]))
def test_without_noise_units_and_origins_change_nothing(outcome, column, origin):
    exact = fq.Policy(allow_order_statistics=True)
    model = fitted(MIXED, [0.75, 0.25], policy=exact)
    X = MIXED.X.assign(a=(MIXED.X.a + origin) * column)
    moved = fitted((X, MIXED.y * outcome, MIXED.sites), model.quantile, policy=exact)
    units = np.array([column, 1, 1, 1]) / outcome
    assert moved.coef_ * units == pytest.approx(model.coef_, abs=1e-4)
    assert z_scores(moved, 0) == pytest.approx(z_scores(model, 0), rel=1e-3)


def test_a_loaded_model_gives_the_same_results(tmp_path):
    study = fq.Study(outcome="y", columns=[fq.Column(name) for name in NAMES])
    model = fitted(MIXED, None, study=study, random_effects=True)
    model.save(tmp_path / "model.json")
    loaded = fq.load(tmp_path / "model.json")
    for table in [*TABLES, "between_site_spread"]:
        assert getattr(loaded, table)().equals(getattr(model, table)())
    X = rows(6, [5]).X
    assert (loaded.predict(X, site="s1") == model.predict(X, site="s1")).all()
    assert (str(loaded), loaded.study, loaded.quantiles_) == (str(model), study, (0.1, 0.5, 0.9))


def test_parallel_sites_give_the_same_result_and_warnings():
    data = rows(7, (200, 200, 12), ["a"])
    data.X.loc[:4, "b"] = np.nan
    results = []
    for n_jobs in (None, 2):
        with pytest.warns(fq.FedQuantileWarning) as caught:
            model = fq.FederatedQuantileRegressor(0.5, n_jobs=n_jobs).fit(*data)
        results.append((model.coef_.tolist(), [(w.category, str(w.message)) for w in caught]))
    assert results[0] == results[1]
    assert fq.DataWarning in [kind for kind, _ in results[0][1]]
    assert model.sites_ == ("s0", "s1", "s2")
    assert model.n_rows_ == 407


@pytest.mark.parametrize("method", ["iterative", "exact"])
def test_further_rounds_reach_the_pooled_fit(method, tmp_path):
    X, y, sites = rows(9, [100] * 8)
    y = y + 3 * (sites == "s1")
    policy = fq.Policy(allow_unsmoothed_rounds=True)
    model = fitted((X, y, sites), method=method, policy=policy)
    pooled = fq.QuantileRegressor(0.5).fit(X.assign(site=sites), y)
    assert np.abs(z_scores(model, pooled.coef_[:4])).max() < (1 if method == "iterative" else 0.3)
    assert np.median(y[100:200] - model.predict(X[100:200], site="s1")) == pytest.approx(0, abs=0.2)
    model.save(tmp_path / "model.json")
    assert str(fq.load(tmp_path / "model.json")) == str(model)


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"quantile": 1.5}, "quantile must lie"),
        ({"method": "pooled"}, "method must be"),
        ({"weights": np.ones(3)}, "weights must be"),
        ({"weights": {"s0": 1}}, "no entry for site 's1'"),
        ({"covariance": np.eye(3)}, "4 terms"),
        ({"covariance": np.ones((4, 4))}, "positive definite"),
        ({"covariance": pd.DataFrame(np.eye(2))}, "a row and a column for 'a'"),
        ({"covariance": np.eye(4), "conditional_independence": True}, "not both"),
        ({"method": "iterative", "random_effects": True}, "takes no weights"),
        ({"method": "exact"}, "allow_unsmoothed_rounds"),
        ({"random_effects": "yes"}, "True or False"),
        ({"rounds": 1}, "rounds must be"),
        ({"n_jobs": 0}, "n_jobs must be"),
        ({"policy": fq.Policy(min_rows=500), "method": "one-shot"}, "fewer than 500"),
    ],
)
def test_refused_settings(settings, text):
    with pytest.raises(fq.InputError, match=text):
        fq.FederatedQuantileRegressor(**{"quantile": 0.5, **settings}).fit(*rows(10, (90, 90)))


def test_small_sites_go_on_to_totals_or_are_told_to():
    small = rows(11, (150, 150))
    with pytest.warns(fq.InferenceWarning, match="sites are too small for their own fits"):
        fq.FederatedQuantileRegressor(0.02, method="one-shot").fit(*small)
    model = fitted(small, 0.02)
    assert "sealed totals" in model.standard_errors_
    assert np.abs(z_scores(model, SLOPES)).max() < 3.5


def test_ties_leave_a_usable_standard_error():
    X, y, sites = rows(11, (150, 1000))
    tied = fitted(((X > 0).astype(int), np.round(y / 4), sites))
    assert tied.coef_table().std_error.between(1e-3, 1).all()


def test_a_site_with_too_many_terms_for_its_rows_sends_no_fit(model):
    X, y, _ = rows(11, (21,))
    with pytest.warns(fq.DataWarning, match="max_parameters_per_row"):
        summary = model.summarize(pd.concat([X, X.add_suffix("2") ** 2], axis=1), y, site="tiny")
    assert not summary.models


def test_an_outcome_without_noise_is_fitted_exactly():
    assert fitted(rows(12, lacks=["a"], noise=0)).coef_ == pytest.approx(SLOPES, abs=1e-5)


def test_the_printed_model_has_its_method_and_notes_and_keeps_names_as_text():
    model = fitted((MIXED.X.rename(columns={"a": "<b>\x1b"}), MIXED.y, MIXED.sites))
    assert "delta method" in str(model)
    assert "3 of 4 sites lack columns" in str(model)
    assert "\x1b" not in str(model)
    assert "&lt;b&gt;" in model._repr_mimebundle_()["text/html"]


def test_a_row_with_an_empty_cell_gets_the_quantiles_given_its_other_cells():
    X, y, sites = rows(12, (2000, 2000))
    model, empty = fitted((X, y, sites), quantile=[0.1, 0.5, 0.9]), X[:2000].assign(a=np.nan)
    with pytest.warns(fq.DataWarning, match="assume that such a cell is normal"):
        below = (np.asarray(y)[:2000, None] < model.predict(empty, site="s0")).mean(axis=0)
    np.testing.assert_allclose(below, [0.1, 0.5, 0.9], atol=0.025)
    with pytest.warns(fq.DataWarning, match="NaN"):
        assert np.isnan(fitted((X, y, sites), quantile=0.9).predict(empty)).all()


def test_where_noise_would_hide_the_totals_the_summaries_serve_or_the_cause_is_named():
    rng = np.random.default_rng(0)
    X, sites = pd.DataFrame(rng.normal(size=(160, 20))), np.arange(160) % 2
    y = X.sum(axis=1) + rng.normal(size=160)
    model = fitted((X, y, sites), method="iterative")
    assert noted(model, "result is from the summaries") and np.abs(z_scores(model, 1)).max() < 4
    with pytest.raises(fq.NotIdentifiedError, match="Use fewer columns"):
        fitted((X, y, np.arange(160) % 16))
