"""Estimates of a score's distribution, and the protocols for distributions and scores of your own.

Pass one as a conformal estimator's `distribution=` or `conformity_score=`. `FederatedNetworks` is
passed to `fit` as `sources`.
"""

from fedquantile.conformal.kernel import NadarayaWatson
from fedquantile.conformal.neural.engression import Engression
from fedquantile.conformal.neural.server import FederatedNetworks
from fedquantile.conformal.protocols import (
    ConditionalDistribution,
    FittedDistribution,
    IntervalScore,
    SetScore,
)

__all__ = [
    "ConditionalDistribution",
    "Engression",
    "FederatedNetworks",
    "FittedDistribution",
    "IntervalScore",
    "NadarayaWatson",
    "SetScore",
]
