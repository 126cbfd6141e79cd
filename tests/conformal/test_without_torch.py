"""What the network methods do before they need PyTorch, and when it is absent."""

import sys

import numpy as np
import pytest

import fedquantile as fq
from fedquantile.distributions import Engression, FederatedNetworks
from fedquantile.errors import MissingExtraError

X = np.random.default_rng(0).standard_normal((40, 2))
ROWS = {"X": X, "y": X[:, 0], "predictions": X[:, 1]}


@pytest.fixture(autouse=True)
def no_torch(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr(sys, "meta_path", [Absent, *sys.meta_path])


class Absent:
    @staticmethod
    def find_spec(name, *_):
        if name == "torch":
            raise ModuleNotFoundError(name)


def test_the_message_names_the_extra():
    cp = fq.PersonalizedConformalRegressor(
        distribution=Engression(), policy=fq.Policy(allow_networks=True)
    )
    with pytest.raises(MissingExtraError, match=r"pip install .*\[neural\]"):
        cp.fit(**ROWS)
    with pytest.raises(MissingExtraError, match=r"pip install .*\[neural\]"):
        FederatedNetworks().add(cp, **ROWS, site="south")


def test_a_source_must_opt_in():
    with pytest.raises(fq.PolicyError, match=r"'south'.*allow_networks"):
        FederatedNetworks().add(fq.PersonalizedConformalRegressor(), **ROWS, site="south")


@pytest.mark.parametrize(
    "settings", [{"units": 0}, {"steps": 2.5}, {"learning_rate": -1}, {"random_state": None}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(fq.InputError, match=next(iter(settings))):
        Engression(**settings).fit(X, X[:, 0])
