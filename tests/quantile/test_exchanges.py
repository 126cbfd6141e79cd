"""When the exchanges of totals stop, and the errors that they leave."""

import contextlib

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fedquantile as fq
from benchmarks.grid.cells import Cell
from benchmarks.grid.studies import fit, simulate
from fedquantile.quantile.combined import model_state

pytestmark = pytest.mark.filterwarnings("ignore::fedquantile.FedQuantileWarning")


def test_most_studies_take_three_exchanges():
    sites, exchanges = np.repeat(range(5), (90, 60, 12, 7, 15)), []
    for seed in range(40):
        rng, n = np.random.default_rng(seed), len(sites)
        X = pd.DataFrame({"age": rng.normal(55, 10, n), "smoker": 1.0 * (rng.random(n) < 0.4)})
        y = 0.1 * X.age + 2 * X.smoker + rng.normal(size=n)
        exchanges.append(model_state(fq.FederatedQuantileRegressor(0.5).fit(X, y, sites)).rounds)
    assert np.mean(np.array(exchanges) == 3) > 0.8 and max(exchanges) <= 5


def test_a_rare_levels_slope_does_not_stay_short_of_the_pooled_one():
    """The planes of censored times start flat, two spreads from that level's people."""
    cell, gaps = Cell("rare-level", "unlike", "none", "weighted", "censored", "totals"), []
    for repeat in range(20):
        rows = simulate(cell, repeat).query("site < 4")
        ours, pooled = (
            fit(one, rows)["slopes"]["ward[c]"] for one in (cell, cell._replace(route="one-table"))
        )
        gaps.append((ours[0] - pooled[0]) / pooled[1])
    assert abs(np.nanmean(gaps)) < 0.35 and np.sqrt(np.nanmean(np.square(gaps))) < 0.85, gaps


def test_the_error_of_a_rare_and_mostly_censored_levels_slope_is_not_too_small():
    found, n = [], 600
    for seed in range(80):
        rng = np.random.default_rng(seed)
        X = pd.DataFrame({"frail": 1.0 * (rng.random(n) < 0.04), "dose": rng.normal(size=n)})
        times, ends = X.dose + 2 * X.frail + rng.normal(size=n), X.dose + rng.normal(1.2, 1.5, n)
        given = {"event": times <= ends, "sample_weight": rng.uniform(1, 3, n)}
        model = fq.FederatedQuantileRegressor(0.3)
        with contextlib.suppress(fq.NotIdentifiedError):
            model.fit(X, np.minimum(times, ends), np.arange(n) % 3, **given)
            found.append(model.coef_table().set_index("term").loc["frail"])
    slopes = pd.DataFrame(found).dropna()
    assert len(slopes) > 70 and 0.95 < slopes.std_error.mean() / slopes.estimate.std() < 1.6
    assert (slopes.lower.lt(2) & slopes.upper.gt(2)).mean() > 0.87


@pytest.mark.parametrize("spread", [0.3, 3])
def test_a_group_mostly_lost_before_any_event_has_no_bias_and_the_known_error(spread):
    found, n = [], 8000
    for seed in range(10):
        rng = np.random.default_rng(seed)
        group = rng.random(n) < 0.5
        times = rng.normal(size=n) * np.where(group, spread, 1)
        seen = ~group | (rng.random(n) < 0.3)
        model = fq.FederatedQuantileRegressor(0.5)
        model.fit(1.0 * group[:, None], np.where(seen, times, -20), np.arange(n) % 3, event=seen)
        known = np.sqrt(np.pi / 2 * (1 / np.sum(~group) + spread**2 / np.sum(group & seen)))
        found.append(model.coef_table().loc[1, ["estimate", "std_error"]] / known)
    bias, error = np.mean(found, axis=0)
    assert abs(bias) < 1 and 0.8 < error < 1.2


@pytest.mark.parametrize("settings", [{}, {"site_intercepts": True, "method": "one-shot"}])
def test_many_rows_under_heavy_censoring_stay_near_the_pooled_fit(settings):
    gaps, n = [], 20_000
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X, times = 1.0 * (rng.random((n, 1)) < 0.5), np.log(rng.exponential(size=n))
        early = np.where(rng.random(n) < 0.3, -12, np.log(rng.exponential(size=n)))
        ends = np.where(X[:, 0], early, 20)
        y, event = np.minimum(times, ends), times <= ends
        ours = fq.FederatedQuantileRegressor(0.5, **settings)
        ours.fit(X, y, np.arange(n) % 3, event=event)
        pooled = fq.QuantileRegressor(0.5).fit(X, y, event=event).coef_table().iloc[1]
        gaps.append((ours.coef_[0] - pooled.estimate) / pooled.std_error)
    assert abs(np.mean(gaps)) < 0.6, gaps


def test_an_error_that_rests_on_ten_sites_has_about_their_degrees_of_freedom():
    rng, sites = np.random.default_rng(0), np.repeat(range(13), [60] * 10 + [800] * 3)
    X = pd.DataFrame(rng.normal(size=(len(sites), 2)), columns=["a", "b"])
    y = X.a + rng.normal(size=len(sites)) + 2 * rng.normal(size=13)[sites] * (sites < 10)
    X.loc[sites >= 10, "b"] = np.nan
    model = fq.FederatedQuantileRegressor(0.5, site_intercepts=False).fit(X, y, sites)
    intercept = model.coef_table().iloc[0]
    assert 2.08 < (intercept.upper - intercept.estimate) / intercept.std_error < 2.5


def test_the_exact_method_claims_no_noise():
    policy = fq.Policy(allow_unsmoothed_rounds=True)
    for seed in range(4):
        X = np.random.default_rng(seed).normal(size=(2000, 3))
        model = fq.FederatedQuantileRegressor(0.5, method="exact", policy=policy)
        model.fit(X[:, :2], X[:, 0] + X[:, 2] * np.exp(X[:, 1]), np.arange(2000) % 3)
        assert not model_state(model).result.noise.any()


@pytest.mark.parametrize("form", [lambda days: days, lambda days: np.log(days / 50)])
def test_skewed_days_with_many_lost_at_once_stay_near_the_pooled_fit(form):
    gaps, n = [], 10_000
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X = 1.0 * (rng.random((n, 1)) < 0.5)
        days = np.ceil(100 * np.exp(X[:, 0] / 2) * rng.weibull(0.6, n))
        ends = np.where(rng.random(n) < X[:, 0] / 2, 0.5, np.ceil(rng.exponential(1200, n)))
        y, event = form(np.minimum(days, ends)), days <= ends
        ours = fq.FederatedQuantileRegressor(0.5).fit(X, y, np.arange(n) % 5, event=event)
        pooled = fq.QuantileRegressor(0.5).fit(X, y, event=event).coef_table().iloc[1]
        gaps.append((ours.coef_[0] - pooled.estimate) / pooled.std_error)
    # All are lost within the path's first step, where only the tail of a normal law places them.
    assert abs(np.mean(gaps)) < 1.2, gaps


@pytest.mark.parametrize(
    ("left", "form", "sites", "settings"),
    [
        ("y", lambda days: days, 5, {}),
        ("log(y)", lambda days: days * 7 / 365.25, 5, {}),
        ("log(y)", lambda days: days, 400, {}),
        ("y", np.log, 400, {}),
        ("y", lambda days: days - 0.5, 400, {}),
        ("y", lambda days: np.log10(days).round(3), 5, {}),
        ("y", lambda days: (days / 12).round(2), 5, {}),
        ("y", lambda days: days * 30, 5, {"site_intercepts": True, "method": "one-shot"}),
    ],
)
def test_censoring_on_the_days_of_events_gives_an_arm_no_effect(left, form, sites, settings):
    scores, n = [], 8000
    for seed in range(3):
        rng = np.random.default_rng(seed)
        X = pd.DataFrame({"arm": 1.0 * (rng.random(n) < 0.5)})
        times, ends = form(np.ceil(rng.exponential([6 + 0 * X.arm, 40 - 35 * X.arm])))
        model = fq.FederatedQuantileRegressor(0.5, formula=f"{left} ~ arm", **settings)
        model.fit(X, np.minimum(times, ends), np.arange(n) % sites, event=times <= ends)
        arm = model.coef_table().iloc[1]
        scores.append(arm.estimate / arm.std_error)
    assert abs(np.mean(scores)) < 2 / np.sqrt(3), scores


def test_one_round_follows_skewed_days_from_their_start():
    gaps, n = [], 10_000
    for seed in range(3):
        rng = np.random.default_rng(seed)
        X, days = 1.0 * (rng.random((n, 1)) < 0.5), 100 * rng.weibull(0.6, n)
        ends = np.where(rng.random(n) < X[:, 0] / 2, 0.5, rng.exponential(1200, n))
        y, event = np.minimum(days, ends), days <= ends
        ours = fq.FederatedQuantileRegressor(0.5, site_intercepts=True, method="one-shot")
        ours.fit(X, y, np.arange(n) % 5, event=event)
        pooled = fq.QuantileRegressor(0.5).fit(X, y, event=event).coef_table().iloc[1]
        gaps.append((ours.coef_[0] - pooled.estimate) / pooled.std_error)
    assert abs(np.mean(gaps)) < 0.8, gaps


def test_few_events_do_not_weight_down_the_far_end_of_a_skewed_column():
    gaps, n = [], 8000
    for seed in range(3):
        rng = np.random.default_rng(seed)
        X = rng.poisson(rng.gamma(0.6, 4, (n, 1))).astype(float)
        # The effect is curved, so the slope depends on who counts fully.
        times = 3 - np.log1p(X[:, 0]) / 2 + np.log(rng.exponential(size=n))
        y, event = np.minimum(times, 1.6), times <= 1.6
        ours = fq.FederatedQuantileRegressor(0.15).fit(X, y, np.arange(n) % 5, event=event)
        pooled = fq.QuantileRegressor(0.15).fit(X, y, event=event).coef_table().iloc[1]
        gaps.append((ours.coef_[0] - pooled.estimate) / pooled.std_error)
    assert abs(np.mean(gaps)) < 0.5, gaps


@pytest.mark.parametrize("size", [12, 35])
def test_an_upper_quantile_of_costs_at_small_sites_is_the_pooled_one(size):
    n = 1400
    for seed in range(3):
        rng = np.random.default_rng(seed)
        X = 1.0 * (rng.random((n, 1)) < 0.5)
        costs = np.exp(7 + 0.3 * X[:, 0] + 1.2 * rng.normal(size=n))
        model = fq.FederatedQuantileRegressor(0.95, site_intercepts=False)
        ours = model.fit(X, costs, np.arange(n) // size).coef_table()
        pooled = fq.QuantileRegressor(0.95).fit(X, costs).coef_table()
        assert (abs(ours.estimate - pooled.estimate) < 1.5 * pooled.std_error).all()
        assert (ours.std_error / pooled.std_error).between(1 / 3, 3).all()


@pytest.mark.parametrize("method", ["one-shot", "auto"])
def test_a_sites_plane_in_a_gap_between_costs_does_not_spoil_the_intercept(method):
    rng = np.random.default_rng(0)
    X, costs = rng.normal(size=(1400, 1)), np.exp(1.2 * rng.normal(size=1400))
    model = fq.FederatedQuantileRegressor(0.95, method=method)
    assert model.fit(X, costs, np.arange(1400) % 40).intercept_ == pytest.approx(7.2, rel=0.4)


def test_a_plane_that_is_still_far_from_the_rows_is_refused():
    rng = np.random.default_rng(0)
    X, costs = rng.normal(size=(1200, 1)), np.exp(2 * rng.normal(size=1200))
    model = fq.FederatedQuantileRegressor(0.95, site_intercepts=False, rounds=3)
    with pytest.raises(fq.NotIdentifiedError, match="far from settled"):
        model.fit(X, costs, np.arange(1200) // 12)


def test_sites_too_small_for_their_own_intercepts_are_told_at_which_quantiles():
    rng = np.random.default_rng(0)
    X, y, sites = rng.normal(size=(900, 1)), rng.normal(size=900), np.arange(900) // 15
    own = fq.FederatedQuantileRegressor([0.5, 0.75, 0.9]).fit(X, y, sites)
    assert any("own intercepts at quantile 0.9." in note for note in own.notes_)
    shared = fq.FederatedQuantileRegressor(0.9, site_intercepts=False).fit(X, y, sites)
    assert not any("own intercepts" in note for note in shared.notes_)


@pytest.mark.parametrize("quantiles", [[0.9], [0.1, 0.9]])
def test_intervals_allow_for_what_tiny_sites_intercepts_take_from_an_outer_slope(quantiles):
    rng = np.random.default_rng(0)
    arm, sites = 1.0 * (rng.random(1200) < 0.5), np.arange(1200) // 6
    y = rng.normal(size=200)[sites] + (1 + arm) * rng.normal(size=1200)
    model = fq.FederatedQuantileRegressor(quantiles).fit(arm[:, None], y, sites)
    slopes = model.coef_table().query("term != 'Intercept'")
    truth = np.sign(np.array(quantiles) - 0.5) * 1.2816
    assert slopes["quantile"].tolist() == quantiles
    assert ((slopes.lower < truth) & (truth < slopes.upper)).all()
    assert (slopes.std_error < 1).all()


@pytest.mark.parametrize(("size", "widest"), [(12, 1.5), (40, 0.6)])
def test_a_median_in_a_heap_of_zeros_does_not_spoil_an_upper_quantile(size, widest):
    rng = np.random.default_rng(0)
    arm = 1.0 * (rng.random(1200) < 0.5)
    costs = (rng.random(1200) < 0.35) * rng.lognormal(size=1200) * (1 + arm)
    model = fq.FederatedQuantileRegressor(0.9).fit(arm[:, None], costs, np.arange(1200) // size)
    slope = model.coef_table().iloc[1]
    assert slope.lower < np.exp(stats.norm.ppf(1 - 0.1 / 0.35)) < slope.upper
    assert slope.std_error < widest


def test_a_step_that_is_long_only_by_noise_does_not_cost_a_small_study_its_fit():
    notes = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(120, 6))
        model = fq.FederatedQuantileRegressor([0.1, 0.5, 0.9], method="iterative")
        notes += model.fit(X, 3 * X[:, 0] + rng.normal(size=120), np.arange(120) % 2).notes_
    assert not any("far from settled" in note for note in notes)
