"""Columns that are not what they seem: dates, serial numbers, codes, and questions not asked."""

import re
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.data.meaning.codes import suspect_codes
from fedquantile.data.meaning.identifiers import FEW_VALUES, name_words, named_as
from fedquantile.data.names import level_text
from fedquantile.data.toml_file import toml_value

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
        (
            (year >= 1900) & (year < 2100) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)
        ).all()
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
