"""Numbers such as -999 and 99, which stand for a missing value."""

import math
import re
from collections.abc import Sequence

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.data.meaning.identifiers import name_words
from fedquantile.data.names import level_text
from fedquantile.data.study import Column
from fedquantile.errors import InputError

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


def suspect_codes(values: Floats) -> list[float]:
    """The values that are plainly codes: they look like one, and lie apart from all others."""
    if not len(values):
        return []
    ends = [np.fmin.reduce(values), np.fmax.reduce(values)]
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
    ends = np.column_stack([matrix.min(axis=0), matrix.max(axis=0)])
    sample = np.sort(thinned(matrix, 300).T)
    tied = (sample[:, 1:] == sample[:, :-1]).any(axis=1)
    for j in np.flatnonzero(tied | _is_usual(ends).any(axis=1)).tolist():
        refuse_codes(Column(names[j]), matrix[:, j])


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
