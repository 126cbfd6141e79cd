import numpy as np
import pytest
from sklearn.ensemble import GradientBoostingRegressor

from fedquantile.conformal.predictors.losses import Huber
from fedquantile.conformal.predictors.site_models import make_sample
from fedquantile.conformal.predictors.trees import boost, predict_trees


def rows(n, rng):
    X = rng.normal(size=(4, n))
    return X, (2 * (X[0] > 0) * (X[1] > -0.5) + np.sin(2 * X[2]) + 0.2 * rng.normal(size=n))[None]


def boosted(X, y, *, min_leaf=10):
    rng = np.random.default_rng(0)
    sample = make_sample(X, np.arange(X.shape[1]), rng)._replace(min_leaf=min_leaf)
    return boost(sample, y, Huber(), 0.0, rng)


def walk(model, X):
    """Each row's leaf in each tree, one node at a time."""
    node = np.zeros((len(model.nodes), X.shape[1]), int)
    while node.max() < model.nodes.shape[1]:
        cut = np.take_along_axis(model.nodes, node, axis=1)
        above = X[model.cut_terms[cut], np.arange(X.shape[1])] > model.thresholds[cut]
        node = 2 * node + 1 + (above & (cut >= 0))
    return node - model.nodes.shape[1]


@pytest.fixture(scope="module")
def site():
    X, y = rows(300, np.random.default_rng(0))
    return X, y, boosted(X, y, min_leaf=14)


@pytest.mark.parametrize("count", [1, 9, 700])
def test_predictions_are_those_of_a_plain_walk(site, count):
    model, X = site[2].model, rows(count, np.random.default_rng(1))[0]
    leaves = np.take_along_axis(model.leaves[..., 0], walk(model, X), axis=1)
    expected = model.intercept + model.step * leaves.sum(axis=0)
    np.testing.assert_array_equal(predict_trees(model, X)[0], expected)


def test_every_leaf_has_its_rows_and_no_threshold_is_a_value(site):
    X, _, fitted = site
    counts = np.array([np.bincount(leaf, minlength=64) for leaf in walk(fitted.model, X)])
    assert counts[counts > 0].min() == fitted.model.fewest_rows >= 14
    assert not np.isin(fitted.model.thresholds, X).any()


def test_the_degrees_of_freedom_bound_the_hat_matrix_trace(site):
    X, _, fitted = site
    left = np.eye(300) - 1 / 300
    for leaf in walk(fitted.model, X):
        same = leaf[:, None] == leaf
        left -= 0.2 * same / (same.sum(axis=1, keepdims=True) + 1) @ left
    trace = 300 - np.trace(left)
    assert 15 < trace <= fitted.model.degrees_of_freedom


def test_it_predicts_as_well_as_scikit_learn():
    rng = np.random.default_rng(2)
    (X, y), (new, truth) = rows(600, rng), rows(3000, rng)
    peer = GradientBoostingRegressor(min_samples_leaf=10, random_state=0).fit(X.T, y[0])
    fitted = boosted(X, y)
    error = np.abs(predict_trees(fitted.model, new) - truth).mean()
    assert error < 1.1 * np.abs(peer.predict(new.T) - truth).mean()
    assert np.abs(fitted.held_out - y).mean() == pytest.approx(error, rel=0.25)


def test_constant_columns_give_no_trees():
    assert boosted(np.ones((2, 50)), np.arange(50.0)[None]) is None
