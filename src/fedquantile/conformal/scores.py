"""Conformity scores, and the rules that turn a threshold on one into an interval or a label set.

An interval's score is inverted so that no outcome within a limit is rounded out. A set's is not
randomised, and tied classes get the same score. V is a score's place in its distribution at the
row, the `curve`; or the score itself, in plain split conformal prediction. A region holds every
outcome whose V is at most the threshold.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.conformal.curves import Curve
from fedquantile.conformal.predictors.choosing import Modelled
from fedquantile.conformal.protocols import SetScore
from fedquantile.errors import InputError
from fedquantile.tables.rows import Predictions

_EDGE = 1e-12
# The inputs that are derived from a predictor's output.
PREDICTION, LOG_SCALE, CONFIDENCE = "prediction", "log scale", "confidence"
# The V of a negative outcome where the fitting rows had none: that of a tail of 1 in 400.
_NEGATIVE = 6.0
_SET_SLACK = 1e-9  # a tie with a calibration row holds on a processor that rounds otherwise
_SIDES = np.array([[-1.0], [1.0]])


class Absolute:
    """|y − prediction|."""

    modelled: ClassVar = Modelled(outcome=False, located=False, magnitude=True)

    def scores(self, y: Floats, predictions: Floats) -> Floats:
        return np.abs(y - predictions)

    def interval(self, limits: Floats, predictions: Floats) -> tuple[Floats, Floats]:
        return _below(predictions, limits), _above(predictions, limits)


class Quantile:
    """max(lower − y, y − upper), for sorted (n, 2) or (n, 3) quantiles (Romano et al., 2019)."""

    modelled: ClassVar = Modelled(outcome=False)

    def scores(self, y: Floats, predictions: Floats) -> Floats:
        return np.maximum(predictions[:, 0] - y, y - predictions[:, -1])

    def interval(self, limits: Floats, predictions: Floats) -> tuple[Floats, Floats]:
        return _below(predictions[:, 0], limits), _above(predictions[:, -1], limits)


class Signed:
    """y − prediction. Both its tails are bad, and its distribution gives each its own limit."""

    modelled: ClassVar = Modelled(outcome=False)

    def scores(self, y: Floats, predictions: Floats) -> Floats:
        return y - predictions


class Outcome:
    """y itself, with both tails bad: distributional conformal prediction."""

    modelled: ClassVar = Modelled(outcome=False)

    def scores(self, y: Floats, predictions: Floats) -> Floats:
        return y


INTERVAL_SCORES = {"signed": Signed, "absolute": Absolute, "outcome": Outcome, "quantile": Quantile}


def _above(start: Floats, limits: Floats) -> Floats:
    # If y − start rounds to at most the limit, the exact difference is below the next float.
    return start + np.where(limits == 0, 0, np.nextafter(limits, np.inf))


def _below(start: Floats, limits: Floats) -> Floats:
    return -_above(-start, limits)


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


@dataclass(frozen=True)
class IntervalRule:
    """Regions are (n, 2, levels) bounds."""

    score: Any  # one of INTERVAL_SCORES, or an IntervalScore
    bounds: tuple[float, float] = (-np.inf, np.inf)
    nonnegative: bool = False

    @property
    def two_sided(self) -> bool:
        return isinstance(self.score, Signed | Outcome)

    @property
    def modelled(self) -> Modelled:
        built_in = type(self.score) in INTERVAL_SCORES.values()
        return self.score.modelled if built_in else Modelled(outcome=False)

    def point(self, predicted: Predictions) -> Floats:
        """The prediction within the bounds; of quantiles, the middle one or the midpoint."""
        values = self._bounded(predicted)
        if values.ndim == 1:
            return values
        return values[:, 1] if values.shape[1] == 3 else (values[:, 0] + values[:, 1]) / 2

    def derived(self, predicted: Predictions) -> dict[str, Floats]:
        derived = {PREDICTION: self.point(predicted)}
        if predicted.scale is not None:
            derived[LOG_SCALE] = np.log(np.maximum(predicted.scale, 1e-300))
        return derived

    def skill(self, y: Any, predicted: Predictions) -> float:
        return _correlation(_ranks(y), _ranks(self.point(predicted)))

    def modelled_around(self, predicted: Predictions) -> Modelled:
        """The library's predictor, which gives a scale, has already learnt what moves the mean."""
        learnt = predicted.scale is not None and isinstance(self.score, Signed)
        return self.modelled._replace(located=False) if learnt else self.modelled

    def scores(self, y: Any, predicted: Predictions) -> Floats:
        return checked(self.score.scores(y, self._bounded(predicted)), y.shape, "conformity_score")

    def conformity(self, curve: Curve | None, y: Any, predicted: Predictions) -> Floats:
        scores = self.scores(y, predicted)
        if curve is None:
            return scores
        logits = curve.at(scores[None])[0]
        if not isinstance(self.score, Signed):
            return np.abs(logits) if self.two_sided else logits
        # Each side of the prediction is judged by its own tail, so the prediction is always inside.
        values = np.where(scores == 0, -np.inf, np.sign(scores) * logits)
        return np.where(y < self._floor(predicted), np.maximum(values, _NEGATIVE), values)

    def regions(self, curve: Curve | None, thresholds: Floats, predicted: Predictions) -> Floats:
        point = self.point(predicted)
        regions = np.empty((len(point), 2, len(thresholds)))
        for level, threshold in enumerate(thresholds):
            if np.isinf(threshold):
                lower, upper = (point, point) if threshold < 0 else (-threshold, threshold)
            else:
                lower, upper = self._interval(curve, np.full(len(point), threshold), predicted)
            # An empty interval becomes the prediction alone.
            empty = lower > upper
            regions[:, 0, level] = np.where(empty, point, lower)
            regions[:, 1, level] = np.where(empty, point, upper)
        return np.clip(regions, *self.bounds) + 0.0  # adding zero turns −0 into 0

    def standard(self, curve: Curve | None, y: Floats, predicted: Predictions) -> Floats:
        """The log-odds of a two-sided score; or with no curve, the signed error."""
        if curve is None:
            return y - self.point(predicted)
        logits: Floats = curve.at(self.scores(y, predicted)[None])[0]
        return logits

    def outcomes(self, curve: Curve | None, standard: Floats, predicted: Predictions) -> Floats:
        """The inverse of `standard`, for (m, rows) values."""
        scores = standard if curve is None else curve.inverse(standard)
        return scores if isinstance(self.score, Outcome) else self.point(predicted) + scores

    def _interval(
        self, curve: Curve | None, threshold: Floats, predicted: Predictions
    ) -> tuple[Floats, Floats]:
        values = self._bounded(predicted)
        if curve is None or not self.two_sided:
            high = threshold if curve is None else curve.inverse(threshold[None], outward=1)[0]
            ends = checked(self.score.interval(high, values), (2, len(high)), "interval", inf=True)
            if type(self.score) not in INTERVAL_SCORES.values():
                reach = np.abs(ends) + np.abs(self.point(predicted))
                ends = ends + 1e-14 * _SIDES * np.where(np.isinf(ends), 0, reach)
            return ends[0], ends[1]
        low, high = curve.inverse(_SIDES * threshold, outward=_SIDES)
        if not isinstance(self.score, Signed):
            return low, high
        lower, upper = _below(values, -np.minimum(low, 0)), _above(values, np.maximum(high, 0))
        floor = np.where(threshold < _NEGATIVE, self._floor(predicted), -np.inf)
        return np.maximum(lower, floor), upper

    def _bounded(self, predicted: Predictions) -> Floats:
        return np.clip(predicted.values, *self.bounds)

    def _floor(self, predicted: Predictions) -> Floats | float:
        return np.minimum(self.point(predicted), 0) if self.nonnegative else -np.inf


@dataclass(frozen=True)
class SetRule:
    """Regions are (n, classes, levels) flags. Outcomes are positions in the classes, or −1."""

    score: SetScore
    nonnegative = False

    def modelled_around(self, predicted: Predictions) -> Modelled:
        return Modelled(outcome=False)

    def point(self, predicted: Predictions) -> Ints:
        """The position of the likeliest class; of tied ones, the first."""
        return predicted.values.argmax(axis=1)

    def derived(self, predicted: Predictions) -> dict[str, Floats]:
        top = predicted.values.max(axis=1)
        return {CONFIDENCE: np.log((top + 1e-3) / (np.maximum(1 - top, 0) + 1e-3))}

    def skill(self, y: Any, predicted: Predictions) -> float:
        hits = y[:, None] == np.arange(predicted.values.shape[1])
        return _correlation(hits.astype(float), predicted.values)

    def scores(self, y: Any, predicted: Predictions) -> Floats:
        return self.all_scores(predicted)[np.arange(len(y)), y]

    def sets(self, values: Floats, thresholds: Floats, predicted: Predictions) -> Bools:
        """For (rows, classes) values of V, and thresholds (levels,) or (classes, levels)."""
        sets: Bools = values[:, :, None] <= thresholds + _SET_SLACK
        # An empty set becomes the likeliest class alone.
        sets[np.arange(len(sets)), self.point(predicted)] |= ~sets.any(axis=1)
        return sets

    def all_scores(self, predicted: Predictions) -> Floats:
        values = predicted.values
        return checked(self.score.scores(values), values.shape, "conformity_score")

    def values(self, curve: Curve | None, predicted: Predictions, likeliest_first: bool) -> Floats:
        """(rows, classes). If the likeliest class is always in, other sets can be smaller."""
        values = self.all_scores(predicted).copy()
        if curve is not None:
            values = curve.at(np.ascontiguousarray(values.T)).T
        if likeliest_first:
            values[np.arange(len(values)), self.point(predicted)] = -np.inf
        return values


Rule: TypeAlias = IntervalRule | SetRule


def checked(values: Any, shape: tuple[int, ...], what: str, *, inf: bool = False) -> Floats:
    """What a swappable part returned, as floats, if it is usable."""
    array = np.asarray(values, dtype=float)
    if array.shape != shape:
        raise InputError(f"The {what} gave shape {array.shape}, where {shape} is needed.")
    if bad := np.count_nonzero(np.isnan(array) if inf else ~np.isfinite(array)):
        raise InputError(f"The {what} gave {bad} values that are not finite. Correct it.")
    return array


def _ranks(values: Floats) -> Floats:
    ordered = np.sort(values)
    return (ordered.searchsorted(values) + ordered.searchsorted(values, "right")) / 2


def _correlation(first: Floats, second: Floats) -> float:
    first, second = first - first.mean(axis=0), second - second.mean(axis=0)
    size = np.linalg.norm(first) * np.linalg.norm(second)
    return float(np.clip((first * second).sum() / size, -1, 1)) if size > 1e-12 else 0.0
