import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedquantile.conformal.predictors.fixed_point import GRID, on_grid, product


@given(st.integers(1, 700), st.integers(0, 10**6), st.floats(-30, 30))
def test_a_product_is_accurate_and_has_the_same_bits_in_any_batch(features, seed, power):
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=(3, features)) * 10**power
    steps = on_grid(rng.normal(size=(features, 37)) * 20)
    whole = product(weights, steps)
    np.testing.assert_allclose(whole, weights @ steps / GRID, atol=1e-5 * features * 10**power)
    np.testing.assert_array_equal(product(weights, steps[:, 5:6]), whole[:, 5:6])
    np.testing.assert_array_equal(product(weights[:, ::-1], steps[::-1]), whole)
