import numpy as np
import pytest
from scipy import stats

from fedquantile.quantile.inference import fit_with_covariance
from fedquantile.quantile.solver.matrix import SolverMatrix

QUANTILES = (0.25, 0.75)


def covariance(X, y, weights=None, groups=None, method="ker"):
    return fit_with_covariance(SolverMatrix(X, weights), y, QUANTILES, method, groups).covariance


@pytest.mark.parametrize("method", ["iid", "ker"])
def test_the_joint_covariance_tends_to_the_known_one(method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200_000, 1))
    found = covariance(X, X[:, 0] + rng.normal(size=len(X)), method=method) * len(X)
    known = np.array([[3, 1], [1, 3]]) / 16 / stats.norm.pdf(stats.norm.ppf(0.25)) ** 2
    np.testing.assert_allclose(found[1::2, 1::2], known, rtol=0.1)


def test_groups_of_one_row_are_no_groups():
    rng = np.random.default_rng(1)
    X, y, weights = rng.normal(size=(30_000, 2)), rng.normal(size=30_000), rng.random(30_000)
    single = covariance(X, y, weights, rng.permutation(30_000))
    np.testing.assert_allclose(single, covariance(X, y, weights), rtol=1e-9, atol=1e-15)


def test_clustered_errors_do_not_depend_on_the_order_of_rows_or_labels():
    rng = np.random.default_rng(2)
    X, y = rng.normal(size=(50_000, 2)), rng.normal(size=50_000)
    groups = np.minimum(rng.integers(0, 90, 50_000), 29)  # the last spans several blocks
    order = rng.permutation(50_000)
    shuffled = covariance(X[order], y[order], groups=29 - groups[order])
    np.testing.assert_allclose(shuffled, covariance(X, y, groups=groups), rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("kind", ["clusters", "weights"])
def test_intervals_cover_under_clusters_and_informative_weights(kind):
    """Of 300 intervals at 90%. A true rate of 88 to 92% leaves the limits with chance below 1%."""
    rng, covered, naive = np.random.default_rng(3), 0, 0
    for _ in range(300):
        groups = weights = None
        x, noise = rng.normal(size=(2, 1000))
        if kind == "clusters":
            groups = np.arange(1000) // 10
            x, noise = x[groups], 0.8 * rng.normal(size=100)[groups] + 0.6 * noise
        else:
            chance = np.where(noise * x > 0, 0.2, 1.0)
            kept = rng.random(1000) < chance
            x, noise, weights = x[kept], noise[kept], 1 / chance[kept]
        fit = fit_with_covariance(SolverMatrix(x[:, None], weights), noise, [0.3], "ker", groups)
        covered += abs(fit.solution.coef[0, 0]) < 1.645 * np.sqrt(fit.covariance[1, 1])
        naive += abs(fit.solution.coef[0, 0]) < 1.645 * np.sqrt(0.21 / 0.348**2 / len(x))
    assert 0.83 < covered / 300 < 0.96
    assert naive / 300 < 0.83
