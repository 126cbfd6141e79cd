"""The conformal order statistic, in exact arithmetic."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np

from fedquantile.arrays import Floats, Ints

_FITTING_RESERVE = 10
_MAX_CALIBRATION = 2_000  # coverage then varies by under 0.007 at 0.9


def as_fraction(confidence_level: float) -> Fraction:
    """The fraction that a float stands for: 0.07 is 7/100, and 1 - 0.3 is 7/10."""
    exact = Fraction(confidence_level)
    simple = exact.limit_denominator(10**7)
    return simple if 0 < simple < 1 and abs(simple - exact) < 1e-15 else exact


def conformal_rank(confidence_level: float, n: int) -> int:
    """⌈level · (n + 1)⌉, which exceeds n when the rows are too few.

    >>> conformal_rank(0.9, 9), conformal_rank(0.07, 99), conformal_rank(0.9, 8)
    (9, 7, 9)
    """
    return math.ceil(as_fraction(confidence_level) * (n + 1))


def rows_needed(confidence_level: float) -> int:
    """The fewest calibration rows that give a finite threshold."""
    level = as_fraction(confidence_level)
    return math.ceil(level / (1 - level))


def calibration_size(units: int, share: float, confidence_level: float) -> int:
    """About `share` of the rows or groups, at most 2,000, moved to where the rank wastes least.

    It is raised to what the level needs, if 10 are then left for fitting. At 0.9 the best sizes
    are 9, 19, 29 and so on, where coverage is exactly 0.9.
    """
    needed = rows_needed(confidence_level)
    aim = min(round(share * units), max(_MAX_CALIBRATION, 20 * needed))
    if units - needed < _FITTING_RESERVE:
        return aim
    reach = min(aim // 6, 50)
    sizes = range(max(aim - reach, needed), min(aim + reach, units - _FITTING_RESERVE) + 1)
    return min(
        sizes,
        key=lambda n: (round(conformal_rank(confidence_level, n) / (n + 1), 9), abs(n - aim)),
        default=max(needed, min(aim, units - _FITTING_RESERVE)),
    )


def thresholds(values: Floats, confidence_levels: Sequence[float]) -> Floats:
    """For each level, the value of conformal rank; infinity where that exceeds their number."""
    ordered = np.append(np.sort(values), np.inf)
    return ordered[[conformal_rank(level, len(values)) - 1 for level in confidence_levels]]


def group_thresholds(values: Floats, groups: Ints, confidence_levels: Sequence[float]) -> Floats:
    """Thresholds for a row of a new group (hierarchical conformal; Lee, Barber and Willett).

    Each of the K groups has mass 1/(K + 1), shared by its rows, and infinity has the rest.
    `groups` are 0, ..., K − 1. With one row to a group, these are `thresholds`.
    """
    sizes = np.bincount(groups)
    whole = math.lcm(*np.unique(sizes).tolist())
    order = np.argsort(values)
    # Python's integers, since the common denominator can exceed 64 bits.
    masses = list(accumulate(whole // size for size in sizes[groups[order]].tolist()))
    needed = [as_fraction(level) * (len(sizes) + 1) * whole for level in confidence_levels]
    return np.append(values[order], np.inf)[[bisect_left(masses, mass) for mass in needed]]
