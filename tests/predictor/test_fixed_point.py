import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedquantile.conformal.predictors.fixed_point import GRID, on_grid, product
from fedquantile.conformal.predictors.smooth import predict_smooth
from fedquantile.disclosure.messages.models import Basis, Smooth


@given(st.integers(1, 700), st.integers(0, 10**6), st.floats(-30, 30))
def test_a_product_is_accurate_and_has_the_same_bits_in_any_batch(features, seed, power):
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=(3, features)) * 10**power
    steps = on_grid(rng.normal(size=(features, 37)) * 20)
    whole = product(weights, steps)
    np.testing.assert_allclose(whole, weights @ steps / GRID, atol=1e-5 * features * 10**power)
    np.testing.assert_array_equal(product(weights, steps[:, 5:6]), whole[:, 5:6])
    np.testing.assert_array_equal(product(weights[:, ::-1], steps[::-1]), whole)


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_smooth_model_is_its_broken_lines_and_has_the_same_bits_in_any_batch(outputs):
    rng = np.random.default_rng(outputs)
    knots = {0: np.sort(rng.normal(size=300)), 2: np.array([-1.0, 0.5])}
    basis = Basis(
        centre=np.zeros(3),
        spread=np.ones(3),
        ramp_terms=np.concatenate([np.full(len(k) - 1, j) for j, k in knots.items()]),
        ramp_starts=np.concatenate([k[:-1] for k in knots.values()]),
        ramp_ends=np.concatenate([k[1:] for k in knots.values()]),
        frequencies=np.zeros((0, 3), np.int64),
        phases=np.zeros(0),
    )
    model = Smooth(basis, np.ones(outputs), rng.normal(size=(basis.size, outputs)), 1.0)
    X = 2 * rng.normal(size=(3, 5000))
    X[0, :300] = knots[0]
    whole = predict_smooth(model, X)
    for scores, weights in zip(whole, model.coefficients.T, strict=True):
        heights = {j: np.append(0, weights[3:][basis.ramp_terms == j].cumsum()) for j in knots}
        curves = sum(np.interp(X[j], k, heights[j]) for j, k in knots.items())
        np.testing.assert_allclose(scores, 1 + weights[:3] @ X + curves, atol=1e-4)
    np.testing.assert_array_equal(predict_smooth(model, X[:, :400]), whole[:, :400])
