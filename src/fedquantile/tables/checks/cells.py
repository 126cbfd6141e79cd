"""Columns whose cells do not mean what they seem to: missing codes, labels and dates."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.errors import InputError
from fedquantile.study.column import Column
from fedquantile.study.names import level_text
from fedquantile.study.toml import toml_value
from fedquantile.tables.checks.identifiers import FEW_VALUES, name_words, named_as

_NINES = [10.0**digits - 1 for digits in range(1, 10)] + [99.9, 99.99, 999.9, 999.99, 9999.9]
# Surveys tell "refused" and "not asked" from "unknown" by 77, 88, 97 and 98.
_COMPANIONS = [c for n in _NINES[1:5] for c in (n - 1, n - 2, n // 9 * 8, n // 9 * 7)]
_POSITIVE = [*_NINES, *_COMPANIONS]
_NEGATIVE = [-1.0, -7.0, -8.0, -(2.0**15), -(2.0**31)]  # the last is R's NA among integers
USUAL_CODES = np.sort([*_POSITIVE, *(-code for code in _POSITIVE), *_NEGATIVE])
_INVENTED = re.compile(r"(\d)\1{2,}|-[1-9]0{2,}|-(\d)\2+")  # 5555, -1000 or -66
_NEVER_ZERO = re.compile(
    r"(^|_)(chol(esterol)?|glucose|[sd]?bp|trestbps|systolic|diastolic|blood_pressure|bmi|height"
    r"|creatinine|albumin|ha?emoglobin|pulse|heart_rate|age|weight)($|_)"
)
_SAMPLE = 4000  # rows that are looked at, besides the least and the greatest value
_FOLDED = 64
_TIME = re.compile("time|date|stamp|epoch|_at$")
_DATE = re.compile(
    r"date|datum|fecha|(^|_)(dt|dob|dod|born|admitted|discharged)($|_)|(_on|dt|birth)$"
)
_CATEGORY = re.compile(
    r"(^|_)(code|cd|type|group|category|icd\d*|drg|race|ethnicity|marital|occupation|hhmm)$"
)
_QUANTITY = re.compile(
    r"count|size|number|years|days|hours|hrs|weeks|months|minutes|score|dura|total|times|dose"
    r"|population|beds|enrol|income|price|cost"
    r"|(^|_)(n|num|age|yrs|year|children|kids|parity)($|_)"
)
_SERIAL_DAYS = 32_874, 54_789  # 1990 and 2050, as a spreadsheet counts
_UNIX_SECONDS = 6.3e8, 2.5e9
_MOST_CODES = 60


def suspect_codes(values: Floats) -> list[float]:
    """The values that are plainly codes: they look like one, and lie apart from all others."""
    if not len(values):
        return []
    ends = [np.fmin.reduce(values), np.fmax.reduce(values)]
    return _codes_among(values, ends)


def _codes_among(values: Floats, ends: Sequence[float] | Floats) -> list[float]:
    if ends[0] > -1 and ends[1] < 9:  # no code lies between
        return []
    sample = values if len(values) <= _SAMPLE else np.append(thinned(values), ends)
    distinct, counts = np.unique(sample[~np.isnan(sample)], return_counts=True)
    usual = _is_usual(distinct)
    for j in (0, -1) if len(distinct) > 6 else ():
        usual[j] |= counts[j] > 3 and bool(_INVENTED.fullmatch(level_text(distinct[j])))
    others, ties = distinct[~usual], counts[~usual]
    if len(others) < 2:
        return []
    codes = []
    for j in np.flatnonzero(usual).tolist():
        if _is_code(float(distinct[j]), int(counts[j]), others, ties):
            codes.append(float(distinct[j]))
        elif distinct[j] > others[-1]:  # as a saturation runs on from 96 to 97, 98 and 99
            if distinct[j] in _COMPANIONS and distinct[j] > 1.2 * others[-1]:
                continue
            others, ties = np.append(others, distinct[j]), np.append(ties, counts[j])
    if codes and codes[-1] > others[-1]:
        codes += distinct[usual & (distinct > others[-1])].tolist()
    return sorted(set(codes))


def unexplained_codes(column: Column, values: Floats) -> list[float]:
    """The suspect codes, except on a side where the column's range says what is plausible."""
    low, high = column.range or (-math.inf, math.inf)
    codes = suspect_codes(values)
    if _NEVER_ZERO.search(name_words(column.name)) and _zero_lies_apart(values):
        codes = sorted([0.0, *codes])
    return [c for c in codes if math.isinf(high if c > 0 else low) and c != column.otherwise]


def refuse_codes(column: Column, values: Floats, *, outcome: bool = False) -> None:
    """Refuse a column that has unexplained codes."""
    if found := unexplained_codes(column, values):
        shown, count = ", ".join(map(level_text, found)), np.isin(values, found).sum()
        raise InputError(
            f"{'The outcome' if outcome else 'Column'} {column.name!r} has {shown} in {count:,} "
            "rows, which looks like a code for a missing value. If it is one, put missing_codes = "
            f"[{shown}] in the study or the site's mapping, or empty those cells. If it is a true "
            f"value, give {'bounds' if outcome else 'the column a range'} in the study."
        )


def refuse_codes_in(matrix: Floats, names: Sequence[str]) -> None:
    """The same for each column of a complete matrix, at little cost for most columns."""
    ends = _column_ends(matrix)
    sample = np.sort(thinned(matrix, 300).T)
    tied = (sample[:, 1:] == sample[:, :-1]).any(axis=1)
    for j in np.flatnonzero(tied | _is_usual(ends).any(axis=1)).tolist():
        if _codes_among(matrix[:, j], ends[j]) or _NEVER_ZERO.search(name_words(names[j])):
            refuse_codes(Column(names[j]), matrix[:, j])


def _column_ends(matrix: Floats) -> Floats:
    """(columns, 2). NumPy is slow along short rows, so many rows are taken as one."""
    rows, width = matrix.shape
    if matrix.flags.c_contiguous and (whole := rows - rows % _FOLDED):
        long = matrix[:whole].reshape(-1, _FOLDED * width)
        ends = np.reshape([long.min(axis=0), long.max(axis=0)], (-1, width))
        matrix = np.vstack([ends, matrix[whole:]])
    return np.column_stack([matrix.min(axis=0), matrix.max(axis=0)])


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


def _is_code(code: float, count: int, others: Floats, ties: np.ndarray) -> bool:
    """Whether `count` rows of this value are out of place among `others`, which have `ties`."""
    low, high = float(others[0]), float(others[-1])
    gap, width = max(low - code, code - high), high - low
    if code < 0 <= low:
        if code == -1:  # unlike a scale from -1 to 2, or the end of a tail
            return count > 2 and high > 5 and (low > 0 or count >= 0.02 * ties.sum())
        return count > 1 or code <= -77
    if abs(code) < 77:
        scale = width == len(others) - 1  # such as 1 to 5, unlike the doses 1, 3 and 9
        return code != -1 and count > 2 and gap >= max(width, 3) and (scale or code < 0)
    if abs(code) not in _NINES:
        return gap > max(width, 0.2 * abs(code)) and (count > 2 or gap > 5 * width)
    if count <= 2:
        return gap > max(width * (2 if 0 < code < 999 else 1), 0.1 * abs(code))
    if len(others) >= 20:
        # A heap counts if it dwarfs all others, or else stands beyond the end of a thin tail.
        rivals = ties[-5:] if code > high + 2 else ties[others != 0]
        if count >= 4 * rivals.max() + 4:
            return True
    return gap > max(width / 4, 0.1 * abs(code))


def _zero_lies_apart(values: Floats) -> bool:
    others = values[values > 0]
    return bool(
        0 < np.count_nonzero(values == 0) < len(others)
        and others.min() > 0.25 * others.mean()
        and len(np.unique(others)) >= 20
    )


class Doubt(NamedTuple):
    """What a numeric column may be instead, and what to change in the study if it is."""

    what: str
    remedy: str
    lines: tuple[str, ...] = ()


def not_a_quantity(name: str, values: Floats) -> str:
    """Why these numbers cannot be a quantity, or nothing if they may be."""
    known = _known(values)
    if not len(known) or (known != np.round(known)).any():
        return ""
    if _are_dates(np.unique(known)):
        return "it holds dates such as 20240131; turn them into a number, such as days"
    if len(known) == len(values) and _counts_rows(known, bool(_TIME.search(name_words(name)))):
        return "it looks like an identifier or a row number"
    return ""


def doubt_of(name: str, values: Floats) -> Doubt | None:
    """What else than a quantity these numbers may well be."""
    known, words = _known(values), name_words(name)
    distinct, counts = np.unique(known, return_counts=True)
    if len(distinct) < 3:
        return None
    whole, low, high = (distinct == np.round(distinct)).all(), distinct[0], distinct[-1]
    # A quantity of this size varies by more than a fifth.
    serial = any(a < low and high < min(b, 1.2 * low) for a, b in (_SERIAL_DAYS, _UNIX_SECONDS))
    short = whole and len(distinct) > 30 and high < 1e6 and _are_dates(distinct + 2e7)  # 240131
    if serial or short or (_DATE.search(words) and np.median(known) > 3000):
        return Doubt("dates", "remove the column, unless for a trend")
    if _QUANTITY.search(words):
        return None
    named = _CATEGORY.search(words) or named_as(name) == "place"
    if (named and 5 * len(distinct) < len(known)) or (whole and _are_codes(distinct, counts)):
        if len(distinct) > _MOST_CODES:
            return Doubt("codes", "remove the column, or group its values")
        levels = toml_value([level_text(value) for value in distinct])
        lines = 'type = "categorical"', f"levels = {levels}"
        return Doubt("codes for categories", "give the column levels", lines)
    if whole and len(distinct) == len(known) >= 50 and low > 0:
        one_length = low >= 1e5 and len(f"{low:.0f}") == len(f"{high:.0f}")
        if (np.diff(known) > 0).all() or (one_length and len(known) >= 100):
            return Doubt("serial numbers", "remove the column")
    return None


def answering_groups(empty: Bools, groups: Ints) -> Ints | None:
    """The groups that have answers, if the others plainly have none by design. -1 is no group."""
    known = groups >= 0
    sizes, gaps = np.bincount(groups[known]), np.bincount(groups[known], empty[known])
    silent = gaps >= 0.98 * sizes
    unasked, asked = sizes[silent].sum(), sizes[~silent].sum()
    if not (unasked and asked) or gaps[~silent].sum() > 0.4 * asked:
        return None
    # The log of the chance that so many gaps, placed at random, would fill those groups.
    steps = np.arange(gaps[silent].sum())
    chance = np.log((gaps.sum() - steps) / (sizes.sum() - steps)).sum()
    return np.flatnonzero(~silent) if chance < np.log(1e-9) else None


def _are_codes(distinct: Floats, counts: np.ndarray) -> bool:
    """Whether whole numbers are a few small ones, or some odd ones that many rows share."""
    low, high, rows = distinct[0], distinct[-1], counts.sum()
    if len(distinct) <= FEW_VALUES and low >= -1 and high <= 2 * FEW_VALUES:
        # A count of things tails off, and a score starts at zero.
        return len(distinct) <= 6 or not (counts[-2:].max() < 0.02 * rows or low == 0 < high - 6)
    scattered = low > 0 and np.median(np.diff(distinct)) > 10 and np.mean(distinct % 5 == 0) < 0.5
    return bool(scattered and 5 <= len(distinct) <= _MOST_CODES and np.median(counts) >= 5)


def _known(values: Floats) -> Floats:
    return values[~np.isnan(values) & ~np.isin(values, suspect_codes(values))]


def _are_dates(distinct: Floats) -> bool:
    """Whether all read as 202401, 20240131 or 20240131235959, or all as 31012024 or 1312024."""
    if len(distinct) < 3 or distinct[0] < 1e5:
        return False
    digits = len(f"{distinct[-1]:.0f}")
    days = distinct * 100 + 1 if digits == 6 else distinct // 10.0 ** max(digits - 8, 0)
    readings = [
        (days // 10_000, days // 100 % 100, days % 100),
        (distinct % 10_000, distinct // 10_000 % 100, distinct // 1e6),
        (distinct % 10_000, distinct // 1e6, distinct // 10_000 % 100),
    ]
    return any(
        ((year >= 1900) & (year < 2100)).all()
        and ((month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)).all()
        for year, month, day in readings
    )


def _counts_rows(values: Floats, may_be_time: bool) -> bool:
    """Whether whole numbers, all different, run on one by one or are long and of one length."""
    if len(values) < 20 or may_be_time:
        return False
    distinct = np.unique(values)
    if len(distinct) < len(values) or distinct[0] < 0 or 1800 < distinct[0] < distinct[-1] < 2200:
        return False
    one_length = distinct[0] >= 1e7 and len(f"{distinct[0]:.0f}") == len(f"{distinct[-1]:.0f}")
    return bool(one_length or np.mean(np.diff(distinct) == 1) > 0.9)
