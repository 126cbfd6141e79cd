"""Numbers such as -999 and 99, which stand for a missing value."""

import math
from collections.abc import Sequence

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.data.names import level_text
from fedquantile.data.study import Column
from fedquantile.errors import DataWarning
from fedquantile.notes import warn

_NINES = [10.0**digits - 1 for digits in range(1, 10)]
# Surveys tell "refused" and "not asked" from "unknown" by 77, 88, 97 and 98.
_COMPANIONS = [c for n in _NINES[1:5] for c in (n - 1, n - 2, n // 9 * 8, n // 9 * 7)]
_POSITIVE = [*_NINES, *_COMPANIONS, 99.9, 99.99, 999.9, 999.99, 9999.9]
_NEGATIVE = [-1.0, -7.0, -8.0, -(2.0**15), -(2.0**31)]  # the last is R's NA among integers
USUAL_CODES = np.sort([*_POSITIVE, *(-code for code in _POSITIVE), *_NEGATIVE])
_SAMPLE = 4000  # rows that are looked at, besides the least and the greatest value
_SPIKE = 2.5  # times as many rows as any neighbouring value has


def suspect_codes(values: Floats) -> list[float]:
    """Values that lie far outside the others, or far outnumber their neighbours, as codes do."""
    if not len(values):
        return []
    ends = [np.fmin.reduce(values), np.fmax.reduce(values)]
    sample = values if len(values) <= _SAMPLE else np.append(thinned(values), ends)
    distinct, counts = np.unique(sample[~np.isnan(sample)], return_counts=True)
    usual = _is_usual(distinct)
    others = distinct[~usual]
    if len(others) < 2:
        return []
    codes = [0.0] if ends[0] == 0 and _zero_lies_apart(sample) else []
    codes += _heaps_far_out(others, counts[~usual])
    low, high = others[0], others[-1]
    for j in np.flatnonzero(usual).tolist():
        if _lies_apart(distinct[j], counts[j], low, high) or _is_spike(j, distinct, counts):
            codes.append(float(distinct[j]))
        else:  # as a saturation runs on from 96 to 97, 98 and 99
            high = max(high, distinct[j])
    return sorted(set(codes))


def unexplained_codes(column: Column, values: Floats) -> list[float]:
    """The suspect codes, except on a side where the column's range says what is plausible."""
    low, high = column.range or (-math.inf, math.inf)
    return [code for code in suspect_codes(values) if math.isinf(high if code > 0 else low)]


def warn_of_codes(column: Column, values: Floats, *, outcome: bool = False) -> str:
    """Warn of unexplained codes, and list them."""
    found = unexplained_codes(column, values)
    if not found:
        return ""
    shown = ", ".join(map(level_text, found))
    name, rows = f"{'The outcome' if outcome else 'Column'} {column.name!r}", np.isin(values, found)
    warn(
        DataWarning,
        f"{name} has {shown} in {np.count_nonzero(rows):,} rows, which looks like a code for a "
        f"missing value, but is used as a number. If it is a code, put missing_codes = [{shown}] "
        "in the study or the site's mapping, or empty those cells. If it is not, state the "
        f"{'bounds' if outcome else 'range'} in the study.",
    )
    return shown


def warn_of_codes_in(matrix: Floats, names: Sequence[str]) -> None:
    """The same for each column of a complete matrix, at almost no cost for most columns."""
    # A few hundred rows show any code that is in a hundredth of them: at an end, or as ties.
    sample = np.sort(thinned(matrix, 300).T)
    distinct = 1 + np.count_nonzero(sample[:, 1:] != sample[:, :-1], axis=1)
    tied = (distinct > 2) & (distinct < sample.shape[1])
    suspects = np.flatnonzero(tied | _is_usual(sample[:, [0, -1]]).any(axis=1)).tolist()
    sample = thinned(matrix) if suspects else sample
    for j in suspects:
        if suspect_codes(sample[:, j].copy()):
            warn_of_codes(Column(names[j]), matrix[:, j])


def thinned(values: Floats, most: int = _SAMPLE) -> Floats:
    """At most `most` of the rows, spread over all."""
    if len(values) <= most:
        return values
    # Steps of the golden ratio fall in with no period of the rows, as a fixed stride can.
    steps = np.arange(most) * 0.6180339887498949
    return values[((steps - np.floor(steps)) * len(values)).astype(np.int64)]


def _is_usual(values: Floats) -> np.ndarray:
    found: np.ndarray = USUAL_CODES.take(USUAL_CODES.searchsorted(values), mode="clip") == values
    return found


def _lies_apart(code: float, count: int, low: float, high: float) -> bool:
    gap = max(low - code, code - high)
    if code < -1 and low >= 0:
        return count > 1 or code <= -77
    if code == -1 and low >= 0:
        return count > 2 and (low > 0 or high > 5)  # unlike a scale from -1 to 2
    if abs(code) < 77:
        return code != -1 and count > 2 and gap >= max(high - low, 3)
    # Several rows on one value beyond all others need less of a gap than a single one.
    return bool(gap > max((high - low) * (0.25 if count > 2 else 1), 2))


def _heaps_far_out(distinct: Floats, counts: np.ndarray) -> list[float]:
    """Codes of the site's own invention: many rows on the least or greatest value, far out."""
    if len(distinct) < 5:
        return []
    low, high, few = distinct[1], distinct[-2], len(distinct) < 20
    far = (high - low) * (50 if few else 1)  # a few doses may well lie far apart
    below = low - distinct[0] > far or (distinct[0] <= -2 and low >= 0 and not few)
    apart = {0: below and distinct[0] != 0, -1: distinct[-1] - high > far}
    many = max(4, 0.005 * counts.sum())
    return [float(distinct[j]) for j in (0, -1) if apart[j] and counts[j] >= many]


def _zero_lies_apart(values: Floats) -> bool:
    """As in a measurement such as cholesterol, which never comes near zero."""
    others, zeros = values[values > 0], np.count_nonzero(values == 0)
    if not 2 < zeros < len(others) or others.min() < 0.3 * others.mean():
        return False
    # A count has its ones and twos.
    distinct = np.unique(others)
    return len(distinct) >= 20 and bool(distinct[0] > 5 * np.median(np.diff(distinct)))


def _is_spike(j: int, distinct: Floats, counts: np.ndarray) -> bool:
    code = distinct[j]
    # Small numbers are heaped for many honest reasons, but not below a column's zero.
    small = abs(code) < 99 and not (j == 0 and code < 0 <= distinct[1])
    if len(distinct) < 10 or small or code in _COMPANIONS:
        return False
    # People round to whole numbers, so the one below is a neighbour too; 100 is rounder still.
    near = (np.abs(np.arange(len(distinct)) - j) <= 2) | (distinct == code - 1)
    around = counts[near & (distinct != code) & (distinct != code + 1)].max()
    by_chance = around + 4 * math.sqrt(max(around, counts.mean()))
    return bool(counts[j] >= max(5, 0.01 * counts.sum(), _SPIKE * around, by_chance))
