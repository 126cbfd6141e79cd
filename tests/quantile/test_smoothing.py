import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import fedquantile as fq
from fedquantile.baselines.unweighted import naive_local
from fedquantile.quantile.ensemble import smoothing
from tests.quantile.federations import SLOPES, fitted, rows, z_scores

MODEL = fq.FederatedQuantileRegressor([0.1, 0.5, 0.9])
EXACT = fq.FederatedQuantileRegressor(MODEL.quantile, policy=fq.Policy(allow_order_statistics=True))


def distances(model, X, y):
    """Each row's distance from the nearest released plane."""
    planes = naive_local([model.summarize(X, y, site="s")])
    terms = pd.get_dummies(X, prefix_sep="[").rename(columns=lambda c: c + "]" * ("[" in c))
    terms = terms.assign(Intercept=1)[planes.columns].to_numpy(float)
    return np.abs(np.asarray(y)[:, None] - terms @ planes.to_numpy().T).min(axis=1)


def test_the_plane_minimises_the_convolved_loss():
    rng = np.random.default_rng(0)
    white, errors = np.column_stack([np.ones(200), rng.normal(size=(200, 2))]), rng.normal(size=200)
    noise = 0.3 * stats.norm.ppf((np.arange(400) + 0.5) / 400)

    def loss(plane):
        residuals = (errors - white @ plane)[:, None] + noise
        return np.mean(residuals * (0.7 - (residuals < 0)))

    found = smoothing.smoothed_fit(white, errors, np.full(200, 1 / 200), 0.7, np.full(200, 0.3))
    assert found.plane == pytest.approx(optimize.minimize(loss, np.zeros(3)).x, abs=2e-3)


def test_the_scores_covariance_is_that_of_simulated_scores():
    quantiles, noise = np.array([0.1, 0.5, 0.55]), stats.norm.ppf((np.arange(9999) + 0.5) / 9999)
    scores = stats.norm.cdf((stats.norm.ppf(quantiles)[:, None] - noise) / 0.3)
    assert scores.mean(axis=1) == pytest.approx(smoothing.narrowed(quantiles, 0.3), abs=1e-4)
    covariance = smoothing.smoothed_score_covariance(quantiles, 0.3)
    assert covariance == pytest.approx(np.cov(scores), abs=1e-4)


@pytest.mark.parametrize("kind", ["continuous", "whole", "spike", "rare levels"])
def test_no_plane_lies_on_a_row(kind):
    for seed in range(4):
        X, y, _ = rows(seed, [60])
        if kind == "whole":
            X, y = (X > 0).astype(float), np.round(y / 2)
        if kind == "spike":
            y = np.maximum(y - np.quantile(y, 0.73), 0)
        if kind == "rare levels":
            X["level"] = ["a"] * 3 + ["b"] * 5 + ["c"] * 52
            y[:8] += 100 * np.random.default_rng(seed).normal(size=8)
        assert distances(MODEL, X, y).min() > 1e-5
        assert np.count_nonzero(distances(EXACT, X, y) < 1e-6) >= 3


def test_members_are_no_nearer_the_planes_than_chance_allows():
    near = np.concatenate([distances(MODEL, *rows(seed, [40])[:2]) for seed in range(15)])
    # Of other rows about 1% lie within 0.007 of one of three planes; of exact fits' rows, a third.
    assert np.mean(near < 0.007) < 0.04


def test_the_kernel_matrix_says_nothing_of_a_rare_levels_outcomes():
    X, y, _ = rows(1, [600])
    X["rare"] = (np.arange(600) < 3).astype(float)
    part = MODEL.summarize(X, y, site="s").models["main"].quantile
    # Less its mean times the first row, the level's row sums its three rows' weighted terms.
    sums = part.kernel[:, -1] + X.rare.mean() * part.kernel[:, 0]
    assert np.ptp(sums, axis=0).max() < 1e-12
    assert MODEL.summarize(X[:40], y[:40], site="s").models["main"].quantile.kernel is None


def test_exact_and_smoothed_summaries_combine():
    X, y, _ = rows(2, [900])
    both = [
        MODEL.summarize(X[:500], y[:500], site="a"),
        EXACT.summarize(X[500:], y[500:], site="b"),
    ]
    assert [one.models["main"].quantile.contents(500)[0].order_statistics for one in both] == [
        False,
        True,
    ]
    assert np.abs(z_scores(fq.FederatedQuantileRegressor().combine(both), SLOPES)).max() < 3.5


def test_a_site_with_a_constant_outcome_is_named_and_left_out():
    X, y, sites = rows(3)
    model = fitted((X, np.where(sites == "s1", 7.0, y), sites))
    assert model.sites_ == ("s0", "s2")
    assert "outcome is constant" in model.sites_left_out_["s1"]
