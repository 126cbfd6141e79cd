"""The conformal order statistic, in exact arithmetic."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from itertools import accumulate

import numpy as np
from scipy.special import bdtr

from fedquantile.arrays import Floats, Ints

_FITTING_RESERVE = 10
_MAX_CALIBRATION = 2_000  # coverage then varies by under 0.007 at 0.9


@cache
def as_fraction(confidence_level: float | Fraction) -> Fraction:
    """The fraction that a float stands for: 0.07 is 7/100, and 1 - 0.3 is 7/10."""
    exact = Fraction(confidence_level)
    simple = exact.limit_denominator(10**7)
    return simple if 0 < simple < 1 and abs(simple - exact) < 1e-15 else exact


def conformal_rank(confidence_level: float | Fraction, n: int) -> int:
    """⌈level · (n + 1)⌉, which exceeds n when the rows are too few.

    >>> conformal_rank(0.9, 9), conformal_rank(0.07, 99), conformal_rank(0.9, 8)
    (9, 7, 9)
    """
    return math.ceil(as_fraction(confidence_level) * (n + 1))


def ranks_outside(
    confidence_level: float | Fraction, n: int, assurance: float | None = None
) -> int:
    """How many of the n + 1 ranks of a new row may be left out.

    With `assurance`, the coverage of this one calibration, which has a beta law, reaches the level
    with that probability.

    >>> ranks_outside(0.9, 99), ranks_outside(0.9, 99, assurance=0.9)
    (10, 6)
    """
    most = n + 1 - conformal_rank(confidence_level, n)
    if assurance is None or not most:
        return most
    return int(
        np.count_nonzero(bdtr(np.arange(most), n, 1 - float(confidence_level)) <= 1 - assurance)
    )


def rows_needed(confidence_level: float, assurance: float | None = None) -> int:
    """The fewest calibration rows that give a finite threshold."""
    level = as_fraction(confidence_level)
    fewest = math.ceil(level / (1 - level))
    if assurance is None:
        return fewest
    near = max(fewest, math.floor(math.log(1 - assurance) / math.log(confidence_level)))
    return near if ranks_outside(confidence_level, near, assurance) else near + 1


def calibration_size(
    units: int, share: float, confidence_level: float, assurance: float | None = None
) -> int:
    """About `share` of the rows or groups, at most 2,000, moved to where the rank wastes least.

    It is raised to what the level needs, if 10 are then left for fitting. At 0.9 the best sizes
    are 9, 19, 29 and so on, where coverage is exactly 0.9.
    """
    needed = rows_needed(confidence_level, assurance)
    aim = min(round(share * units), max(_MAX_CALIBRATION, 20 * needed))
    if units - needed < _FITTING_RESERVE:
        return aim
    reach = min(aim // 6, 50)
    sizes = range(max(aim - reach, needed), min(aim + reach, units - _FITTING_RESERVE) + 1)
    default = max(needed, min(aim, units - _FITTING_RESERVE))
    return _least_wasteful(sizes or [default], aim, confidence_level, assurance)


def pilot_size(rows: int, wanted: int, fewest: int, confidence_level: float) -> int:
    """About `wanted` rows that do not calibrate; down to `fewest`, if the level needs the rest."""
    needed = rows_needed(confidence_level)
    if rows - fewest < needed:
        return min(wanted, rows)
    aim = max(rows - wanted, needed)
    sizes = range(max(aim - needed, needed), min(aim + needed, rows - fewest) + 1)
    return rows - _least_wasteful(sizes, aim, confidence_level, None)


def _least_wasteful(sizes: Sequence[int], aim: int, level: float, assurance: float | None) -> int:
    def waste(n: int) -> tuple[float, int]:
        return -round(ranks_outside(level, n, assurance) / (n + 1), 9), abs(n - aim)

    return min(sizes, key=waste)


def threshold(
    values: Floats, people: Ints, level: float | Fraction, assurance: float | None = None
) -> float:
    """The value of conformal rank; infinity where that exceeds the number of people.

    With several rows to a person it is that for a row of a new person (hierarchical conformal; Lee,
    Barber and Willett): each of the K has mass 1/(K + 1), shared by their rows.
    """
    _, codes, sizes = np.unique(people, return_inverse=True, return_counts=True)
    order = np.argsort(values)
    ordered = np.append(values[order], np.inf)
    if len(sizes) == len(values):
        return float(ordered[-1 - ranks_outside(level, len(values), assurance)])
    # Python's integers, since the common denominator can exceed 64 bits.
    whole = math.lcm(*np.unique(sizes).tolist())
    masses = list(accumulate(whole // size for size in sizes[codes[order]].tolist()))
    return float(ordered[bisect_left(masses, as_fraction(level) * (len(sizes) + 1) * whole)])
