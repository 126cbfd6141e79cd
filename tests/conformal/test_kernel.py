import numpy as np
import pytest

from fedquantile.conformal.kernel import NadarayaWatson
from fedquantile.errors import InputError

TAILS = np.array([0.05, 0.5, 0.95])


def test_kernel_gives_weighted_quantiles():
    rng = np.random.default_rng(0)
    features, scores = rng.normal(size=(60, 2)), rng.normal(size=60)
    new = np.array([[0.3, -0.2]])
    weights = np.exp(-np.square(features - new).sum(axis=1) / (2 * 0.7**2))
    expected = np.quantile(scores, TAILS, weights=weights, method="inverted_cdf")
    found = NadarayaWatson(bandwidth=0.7).fit(features, scores).quantiles(new, TAILS)
    np.testing.assert_array_equal(found[0], expected)


def test_kernel_narrows_only_where_the_features_matter():
    rng = np.random.default_rng(0)
    features, noise = rng.normal(size=(300, 1)), rng.normal(size=300)
    assert NadarayaWatson().fit(features, noise + 3 * features[:, 0]).bandwidth < 0.3
    assert NadarayaWatson().fit(features, noise).bandwidth > 0.5
    with pytest.raises(InputError, match="bandwidth"):
        NadarayaWatson(bandwidth=0).fit(features, noise)
