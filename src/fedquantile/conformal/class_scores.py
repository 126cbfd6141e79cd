"""Scores for label sets. They are not randomised, and tied classes get the same score."""

import numpy as np

from fedquantile.arrays import Floats

_EDGE = 1e-12


class OneMinusProbability:
    """1 − p, whose sets are smallest if the probabilities are right (Sadinle et al., 2019)."""

    def scores(self, probabilities: Floats) -> Floats:
        return -_log_odds(probabilities)


class Adaptive:
    """The mass of the likelier classes, plus half that of the class and its ties.

    It is the mean of the randomised adaptive score (APS; Romano et al., 2020).
    """

    def scores(self, probabilities: Floats) -> Floats:
        mass = np.zeros(probabilities.shape)
        for other in probabilities.T[:, :, None]:
            mass += other * (1 + np.sign(other - probabilities)) / 2
        return _log_odds(mass)


SET_SCORES = {"lac": OneMinusProbability, "aps": Adaptive}


def _log_odds(scores: Floats) -> Floats:
    """A rising change of scale, on which a location and a scale describe these scores."""
    scores = np.clip(scores, 0, 1)
    return np.log((scores + _EDGE) / (1 - scores + _EDGE))
