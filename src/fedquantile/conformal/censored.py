"""Bounds on a time that may be censored.

The models are of the observed time, which is never later than the true one. So a lower bound that
holds for it holds for the true time, whatever the censoring. An upper bound is given only to rows
like those that were hardly ever censored, and a censored row among them counts as a miss.
"""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.conformal.ranks import as_fraction, group_thresholds, thresholds
from fedquantile.conformal.state import UpperBounds

_FEWEST_RANKS = 2  # that the fitting rows with an upper bound would leave above it


def upper_bounds(points: Floats, event: Bools, confidence_level: float) -> UpperBounds:
    """From the fitting rows' held-out `points`: up to which of them few enough are censored."""
    order, tail = np.argsort(points, kind="stable"), (1 - confidence_level) / 2
    count, points = np.arange(1, len(points) + 1), points[order]
    allowed = (np.cumsum(~event[order]) <= count * tail / 2) & (
        count * tail >= _FEWEST_RANKS - 1e-9
    )
    allowed &= np.diff(points, append=np.inf) > 0
    rows = int(count[allowed].max(initial=0))
    # Halfway between two rows' predictions, so that it is neither.
    horizon = (np.append(-np.inf, points)[rows] + np.append(points, np.inf)[rows]) / 2
    return UpperBounds(np.array([horizon]), rows / len(points), censored=not event.all())


def time_limits(
    lows: Floats,
    highs: Floats,
    groups: Ints,
    share: float,
    confidence_levels: Sequence[float],
    assurance: float | None,
) -> Floats:
    """(levels, 2) limits on the calibration rows' least and greatest possible standard values.

    The `share` of rows that get an upper bound leave half of their misses to it.
    """
    limits = []
    # With two tails, each may fail to reach its level half as often.
    each = (1 + assurance) / 2 if assurance and share else assurance
    codes = np.unique(groups, return_inverse=True)[1]
    for level in confidence_levels:
        missed = 1 - as_fraction(level)
        late = missed * Fraction(share).limit_denominator(1000) / 2
        limits.append(
            [
                -_threshold(-lows, codes, 1 - missed + late, each),
                _threshold(highs, codes, 1 - late, each) if late else np.inf,
            ]
        )
    return np.array(limits)


def weighted_lower(values: Floats, weights: Floats, missed: float) -> float:
    """The highest limit below which the events, each standing for `weights` rows, are few enough.

    It stays under the median, beyond which too few rows are followed for misses to be seen.
    """
    order = np.argsort(values, kind="stable")
    fits = (np.cumsum(weights[order]) <= missed * (len(values) + 1) + 1e-9) & (weights[order] > 0)
    return float(min(values[order][fits].max(initial=-np.inf), np.median(values)))


def _threshold(values: Floats, groups: Ints, level: Fraction, assurance: float | None) -> float:
    if groups.max(initial=-1) + 1 < len(groups):
        return float(group_thresholds(values, groups, [level])[0])
    return float(thresholds(values, [float(level)], assurance)[0])
