"""Conformity scores for intervals and for label sets.

An interval's score is inverted so that no outcome within a limit is rounded out. A set's is not
randomised, and tied classes get the same score.
"""

from typing import ClassVar

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.conformal.predictors.choosing import Form


class Absolute:
    """|y − prediction|."""

    form: ClassVar = Form(outcome=False, located=False, magnitude=True)

    def scores(self, y: Floats, predictions: Floats) -> Floats:
        return np.abs(y - predictions)

    def interval(self, limits: Floats, predictions: Floats) -> tuple[Floats, Floats]:
        return _below(predictions, limits), _above(predictions, limits)


class Quantile:
    """max(lower − y, y − upper), for sorted (n, 2) or (n, 3) quantiles (Romano et al., 2019)."""

    form: ClassVar = Form(outcome=False)

    def scores(self, y: Floats, predictions: Floats) -> Floats:
        return np.maximum(predictions[:, 0] - y, y - predictions[:, -1])

    def interval(self, limits: Floats, predictions: Floats) -> tuple[Floats, Floats]:
        return _below(predictions[:, 0], limits), _above(predictions[:, -1], limits)


class Signed:
    """y − prediction. Both its tails are bad, and its distribution gives each its own limit."""

    form: ClassVar = Form(outcome=False)

    def scores(self, y: Floats, predictions: Floats) -> Floats:
        return y - predictions

    def between(self, low: Floats, high: Floats, predictions: Floats) -> tuple[Floats, Floats]:
        """The outcomes whose scores lie from `low` to `high`."""
        return _below(predictions, -low), _above(predictions, high)


class Outcome:
    """y itself, with both tails bad: distributional conformal prediction."""

    form: ClassVar = Form(outcome=False)

    def scores(self, y: Floats, predictions: Floats) -> Floats:
        return y

    def between(self, low: Floats, high: Floats, predictions: Floats) -> tuple[Floats, Floats]:
        """The outcomes whose scores lie from `low` to `high`."""
        return low, high


INTERVAL_SCORES = {"signed": Signed, "absolute": Absolute, "outcome": Outcome, "quantile": Quantile}


def _above(start: Floats, limits: Floats) -> Floats:
    # If y − start rounds to at most the limit, the exact difference is below the next float.
    return start + np.where(limits == 0, 0, np.nextafter(limits, np.inf))


def _below(start: Floats, limits: Floats) -> Floats:
    return -_above(-start, limits)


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
