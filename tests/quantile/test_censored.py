"""Censored times on one table."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import fedquantile as fq
from tests.quantile.federations import censored_rows, z_scores

FOLDER = Path(__file__).with_name("quantreg")


def fit(rows, quantile=0.5, **more):
    return fq.QuantileRegressor(quantile).fit(rows.X, rows.y, event=rows.event, **more)


def test_the_estimates_and_errors_are_those_of_crq():
    rows, stored = (pd.read_csv(FOLDER / name) for name in ("censored-rows.csv", "censored.csv"))
    model = fq.QuantileRegressor(stored["quantile"].unique())
    table = model.fit(rows[["age", "dose", "arm"]], rows.time, event=rows.event).coef_table()
    for method in ("portnoy", "peng_huang"):
        apart = (table.estimate - stored[method]).abs() / stored.bootstrap
        assert apart.median() < 0.15 and apart.max() < 0.4
    ratios = table.std_error / stored.bootstrap
    assert 0.9 < ratios.median() < 1.1  # singly, crq's own are too noisy to compare
    assert f"with {rows.event.sum()} events" in str(model) and "censored" in model.standard_errors_


def test_without_censoring_below_it_the_fit_is_the_ordinary_one():
    X, y, *_ = censored_rows(0, [501], follow_up=[99])
    unique = [0.251, 0.501]  # quantiles with just one optimum
    plain = fq.QuantileRegressor(unique).fit(X, y)
    same = fq.QuantileRegressor(unique).fit(X, y, event=np.ones(501))
    pd.testing.assert_frame_equal(same.coef_table(), plain.coef_table())
    limit = plain.predict(X)[:, 1] + 1
    cut = fq.QuantileRegressor(unique).fit(X, np.minimum(y, limit), event=y <= limit)
    np.testing.assert_allclose(cut.coef_, plain.coef_, atol=1e-6)


def test_each_of_two_groups_has_its_kaplan_meier_median_and_greenwoods_error():
    rng, n = np.random.default_rng(0), 10_000
    arm = np.arange(2 * n) % 2
    times, limits = rng.exponential(1 + arm), rng.exponential(1 + arm)
    y, event = np.minimum(times, limits), times <= limits
    table = fq.QuantileRegressor().fit(arm[:, None], y, event=event).coef_table()
    medians = []
    for own in (arm == 0, arm == 1):
        curve = stats.ecdf(stats.CensoredData(y[own & event], right=y[own & ~event])).sf
        medians.append(curve.quantiles[curve.probabilities <= 0.5][0])
    np.testing.assert_allclose(table.estimate.cumsum(), medians, rtol=3e-3)
    # The variance is ∫ λ / (S G) up to the median, over n λ².
    np.testing.assert_allclose(table.std_error, np.sqrt([1.5 / n, 7.5 / n]), rtol=0.15)


def test_intervals_cover_where_censoring_depends_on_the_columns():
    """Of 240 intervals at 90%."""
    scores = []
    for seed in range(40):
        rows = censored_rows(seed, [300])
        scores.append(z_scores(fit(rows, [0.25, 0.5]), rows.slopes))
    assert 0.85 < np.mean(np.abs(scores) < 1.645) < 0.96


@settings(max_examples=5)
@given(seed=st.integers(0, 99), factor=st.sampled_from([1e-6, 365.0, 1e9]))
def test_units_and_the_order_of_rows_change_nothing(seed, factor):
    rows = censored_rows(seed, [300])
    other = rows._replace(
        X=rows.X[::-1] / factor, y=(rows.y[::-1] + 9) * factor, event=rows.event[::-1]
    )
    one, two = fit(rows), fit(other)
    np.testing.assert_allclose(two.coef_ / factor**2, one.coef_, atol=1e-5)
    np.testing.assert_allclose(two.coef_covariance_ / factor**4, one.coef_covariance_, atol=1e-4)


def test_weights_repeat_rows_and_groups_undo_that():
    rows = censored_rows(0, [800])
    counts = 1 + 3 * (rows.y > rows.X.age).to_numpy()
    copies = np.arange(800).repeat(counts)
    repeated = rows._replace(X=rows.X.iloc[copies], y=rows.y[copies], event=rows.event[copies])
    weighted, grouped = fit(rows, sample_weight=counts), fit(repeated, groups=copies)
    np.testing.assert_allclose(weighted.coef_, grouped.coef_, atol=0.01)
    errors = [one.coef_table().std_error for one in (weighted, grouped, fit(repeated))]
    np.testing.assert_allclose(errors[0], errors[1], rtol=0.3)
    assert (errors[1] > 1.4 * errors[2]).all()


def test_a_quantile_beyond_the_follow_up_is_refused_with_the_highest_that_can_be_had():
    X, y, *_ = censored_rows(0, [2000], follow_up=[99])
    end = np.quantile(y, 0.2)
    roles = {"X": X, "y": np.minimum(y, end), "event": y <= end}
    with pytest.raises(fq.NotIdentifiedError, match=r"quantile 0.5: 80% .* had is 0.18\."):
        fq.QuantileRegressor([0.1, 0.5]).fit(**roles)
    assert np.isfinite(fq.QuantileRegressor(0.18).fit(**roles).coef_).all()
    with pytest.raises(fq.NotIdentifiedError, match="No row has the event"):
        fq.QuantileRegressor().fit(X, y, event=np.zeros(2000))


@pytest.mark.parametrize("every", [50, 3])
def test_a_level_without_events_has_no_slope_or_if_it_is_common_ends_the_fit(every):
    rows = censored_rows(0, [1000])
    spared = np.arange(1000) % every == 0
    more = rows._replace(X=rows.X.assign(spared=spared * 1.0), event=rows.event & ~spared)
    if every == 3:
        with pytest.raises(fq.NotIdentifiedError, match="run out first for 'spared'"):
            fit(more)
        return
    with pytest.warns(fq.InferenceWarning, match="do not determine 'spared'"):
        model = fit(more)
    rest = fit(rows._replace(X=rows.X[~spared], y=rows.y[~spared], event=rows.event[~spared]))
    np.testing.assert_allclose(model.coef_, [*rest.coef_, np.nan], atol=1e-6)
    np.testing.assert_allclose(model.coef_covariance_[:3, :3], rest.coef_covariance_, atol=2e-4)
    assert (np.isnan(model.predict(more.X)) == spared).all()
    assert (model.predict_band(more.X).lower.isna() == spared).all()


def test_a_formula_transforms_the_time_and_empty_cells_leave_with_their_events():
    rows = censored_rows(0, [400])
    X = rows.X.assign(age=rows.X.age.mask(np.arange(400) < 9))
    model = fq.QuantileRegressor(formula="log(y) ~ arm + age + dose")
    with pytest.warns(fq.DataWarning, match="9 of 400"):
        model.fit(X, np.exp(rows.y), event=rows.event)
    rest = fit(rows._replace(X=rows.X[9:], y=rows.y[9:], event=rows.event[9:]))
    np.testing.assert_allclose(model.coef_, rest.coef_, atol=1e-6)


def test_what_would_ignore_the_censoring_is_refused():
    rows = censored_rows(0, [300])
    with pytest.raises(fq.InputError, match="no score"):
        fit(rows).score(rows.X, rows.y)
    with pytest.raises(fq.InputError, match="standard_errors"):
        fq.QuantileRegressor(standard_errors="nid").fit(rows.X, rows.y, event=rows.event)
    with pytest.raises(fq.InputError, match="not clear"):
        fit(rows._replace(event=rows.event + 1))


def test_a_few_late_events_do_not_extend_the_reach():
    X, y, *_ = censored_rows(0, [2000], follow_up=[99])
    end, late = np.quantile(y, 0.2), y > np.sort(y)[-16]
    with pytest.raises(fq.NotIdentifiedError, match=r"had is 0.18\."):
        fq.QuantileRegressor(0.3).fit(
            X, np.where(late, y, y.clip(max=end)), event=late | (y <= end)
        )
