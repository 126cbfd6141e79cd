"""A distribution function for each row, as a strictly rising broken line on the log-odds scale.

Arrays are (nodes, rows). Only elementwise arithmetic is used, so that a row's result has the same
bits in any batch.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from fedquantile.arrays import Floats

_UPPER_LOGITS = np.array([0.7, 1.4, 2.2, 2.95, 3.7, 4.6, 5.8, 7.5])
LOGITS = np.concatenate([-_UPPER_LOGITS[::-1], [0.0], _UPPER_LOGITS])
PROBABILITIES: Floats = expit(LOGITS)

_EPS = np.finfo(float).eps


class Curve(NamedTuple):
    """logit F(s | x) at some scores s. It goes on rising, in a straight line, beyond both ends."""

    scores: Floats
    logits: Floats

    def at(self, scores: Floats) -> Floats:
        """The log-odds at (m, rows) scores."""
        return _interpolate(scores, self.scores, self.logits)

    def inverse(self, logits: Floats, *, outward: int = 0) -> Floats:
        """The scores at (m, rows) finite log-odds.

        With `outward` = 1 the result is no less than any score that `at` maps to those log-odds
        or lower, whatever was rounded on the way; −1 is the mirror image.
        """
        scores = _interpolate(logits + outward * 1e-10 * (1 + np.abs(logits)), *self[::-1])
        reach = np.abs(self.scores[0]) + np.abs(self.scores[-1]) + np.abs(scores)
        return scores + outward * 8 * _EPS * reach

    def density(self, scores: Floats, step: Floats) -> Floats:
        """The mean density within `step` of each row's score."""
        below, above = expit(self.at(np.stack([scores - step, scores + step])))
        return (above - below) / (2 * step)


def curve_through(quantiles: Floats, unit: float, logits: Floats = LOGITS) -> Curve:
    """The curve through (rows, m) quantiles. Crossings are sorted, and ties are drawn apart.

    `unit` is the scores' typical size.
    """
    scores = np.array(quantiles.T, dtype=float, order="C")
    if (scores[1:] < scores[:-1]).any():
        scores.sort(axis=0)
    gap = 1e-4 * (scores[-1] - scores[0]) + 1e-6 * unit
    return Curve(drawn_apart(scores, gap), np.repeat(logits[:, None], scores.shape[1], axis=1))


def drawn_apart(ordered: Floats, gap: Floats | float = 0.0) -> Floats:
    """Make sorted nodes rise strictly, by at least `gap` and by more than rounding can undo."""
    gap = gap + 1e-13 * (np.abs(ordered[0]) + np.abs(ordered[-1]))
    return ordered + (np.arange(len(ordered)) - len(ordered) // 2)[:, None] * gap


def _interpolate(points: Floats, xs: Floats, ys: Floats) -> Floats:
    nodes, rows = xs.shape
    passed = np.zeros(points.shape, np.int16)
    for node in xs:
        passed += points >= node
    # Beyond the ends, the mean slope of that half: the last segment alone may be a tie.
    middle = nodes // 2
    slopes = np.empty((nodes + 1, rows))
    np.divide(ys[1:] - ys[:-1], xs[1:] - xs[:-1], out=slopes[1:-1])
    slopes[0] = (ys[middle] - ys[0]) / (xs[middle] - xs[0])
    slopes[-1] = (ys[-1] - ys[middle]) / (xs[-1] - xs[middle])
    segment = passed.astype(np.int64) * rows + np.arange(rows)
    start = segment - rows * (passed > 0)
    return ys.take(start) + slopes.take(segment) * (points - xs.take(start))
