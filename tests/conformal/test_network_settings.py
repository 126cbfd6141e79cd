import numpy as np
import pytest

import fedquantile as fq
from fedquantile.conformal.neural.engression import Engression
from fedquantile.conformal.neural.server import FederatedNetworks

X = np.random.default_rng(0).standard_normal((40, 2))
ROWS = {"X": X, "y": X[:, 0], "predictions": X[:, 1]}


def test_a_source_must_opt_in():
    with pytest.raises(fq.PolicyError, match=r"'south'.*allow_networks"):
        FederatedNetworks().add(fq.PersonalizedConformalRegressor(), **ROWS, site="south")


@pytest.mark.parametrize(
    "settings", [{"units": 0}, {"steps": 2.5}, {"learning_rate": -1}, {"random_state": None}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(fq.InputError, match=next(iter(settings))):
        Engression(**settings).fit(X, X[:, 0])
