import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.linear_model import Ridge as PeerRidge

from fedquantile.predictor.losses import softmax
from fedquantile.predictor.ridge import Prior, Ridge


@pytest.mark.parametrize("features", [5, 90])
def test_the_fit_and_its_degrees_of_freedom_are_ridge_regressions(features):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(features, 40)), rng.normal(size=(1, 40))
    ridge = Ridge(X, y)
    fit = ridge.solve(np.full(features, 0.25))
    peer = PeerRidge(alpha=4).fit(X.T, y[0])
    np.testing.assert_allclose(fit.weights[0], peer.coef_, atol=1e-10)
    np.testing.assert_allclose(fit.intercept, peer.intercept_, atol=1e-10)
    hat = PeerRidge(alpha=4).fit(X.T, np.eye(40)).predict(X.T)
    assert ridge.freedom(fit.freedom) == pytest.approx(np.trace(hat))
    lowered = ridge.within(np.full(features, 0.25), 4.0)
    assert 2 < ridge.freedom(ridge.solve(lowered).freedom) <= 4


def test_the_evidence_finds_each_groups_variance():
    rng = np.random.default_rng(1)
    groups = np.repeat([0, 1], 60)
    X, weights = rng.normal(size=(120, 500)), rng.normal(size=120) * np.array([1.0, 0.1])[groups]
    ridge = Ridge(X, (weights @ X + rng.normal(size=500))[None])
    variances, _ = ridge.tune(Prior(groups, np.arange(2), np.full(120, 0.1), 0.3), rounds=8)
    np.testing.assert_allclose(np.log(variances[[0, -1]]), np.log([1, 0.01]), atol=0.8)


def test_with_a_flat_prior_the_logistic_fit_is_maximum_likelihood():
    rng = np.random.default_rng(2)
    X = rng.normal(size=(4, 600))
    labels = (rng.normal(size=(3, 4)) @ X + rng.gumbel(size=(3, 600))).argmax(axis=0)
    fit = Ridge(X, np.eye(3)[labels].T).logistic(np.full(4, 1e4), np.zeros((3, 1)))
    peer = LogisticRegression(C=1e6).fit(X.T, labels).predict_proba(X.T)
    np.testing.assert_allclose(softmax(fit.intercept[:, None] + fit.weights @ X).T, peer, atol=0.02)
