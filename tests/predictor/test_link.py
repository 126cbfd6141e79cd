import numpy as np
import pytest

from fedquantile.conformal.predictors.losses import backward, choose_link, forward, stretch
from fedquantile.disclosure.rules import winsorised


def chosen(X, y):
    return choose_link(X.T, y, winsorised(y, 3))


@pytest.mark.parametrize(
    ("outcome", "bent"),
    [
        (lambda x, rng: np.exp(x + 0.5 * rng.normal(size=len(x))), True),
        (lambda x, rng: 50 + x + rng.normal(size=len(x)), False),
        (lambda x, rng: x + rng.standard_t(1.5, len(x)), False),
    ],
)
def test_only_a_skewed_outcome_is_bent_in_any_units(outcome, bent):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 2))
    y = outcome(X[:, 0], rng)
    link, scaled = chosen(X, y), chosen(X, y * 1e9)
    assert (link.bend is not None) == bent
    np.testing.assert_allclose(forward(scaled, y * 1e9), forward(link, y), atol=1e-9)
    np.testing.assert_allclose(backward(link, forward(link, y)), y, atol=1e-9)
    slope = (backward(link, forward(link, y) + 1e-6) - y) / 1e-6
    np.testing.assert_allclose(stretch(link, y), slope, rtol=1e-4)


def test_an_outliers_size_does_not_show_in_the_link():
    rng = np.random.default_rng(1)
    X, y = rng.normal(size=(50, 2)), rng.normal(size=49)
    assert chosen(X, np.append(y, 1e3)) == chosen(X, np.append(y, 1e9))
