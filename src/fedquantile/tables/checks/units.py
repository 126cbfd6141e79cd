"""Whether a column is in other units: between sites, or between fitting rows and new ones."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Floats
from fedquantile.errors import DataWarning, InputError, UnitsWarning, quoted
from fedquantile.notes import either, warn
from fedquantile.study.column import Column
from fedquantile.study.names import level_text
from fedquantile.tables.checks.cells import USUAL_CODES, thinned, unexplained_codes
from fedquantile.tables.checks.identifiers import name_words
from fedquantile.tables.table import Table, outside_range, range_fault

_POUND, _INCH, _FOOT = 2.2046, 2.54, 3.281
_FAR = 5.0  # in spreads; no distribution has over 4% of its rows beyond
_VERY_FAR = 15.0
_FEWEST_ROWS, _FEWEST_IF_SKEWED = 5, 20  # for a mean and a spread to be compared


class Extent(NamedTuple):
    """A numeric column's mean and standard deviation."""

    mean: float
    spread: float


class _Quantity(NamedTuple):
    """The factors by which a quantity's units differ, and its populations hardly do."""

    names: str
    factors: tuple[float, ...] = ()
    least: float = 6.3  # and any factor from this one on
    least_if_skewed: float = 10.5


_QUANTITIES = (
    _Quantity(
        r"cost|price|income|wage|salary|earn|spend|expen|pay|sales|revenue"
        r"|popul|count|number|(^|_)(rent|charges?|n|num|pop|inc|cnt)($|_)",
        least=70,
        least_if_skewed=70,
    ),
    _Quantity(r"weight|mass|(^|_)(wt|wgt|bw|kg|lbs?)($|_)", (_POUND,), 14, 14),
    _Quantity(r"height|length|waist|circumf|stature|(^|_)(ht|hgt|cm|hip)($|_)", (_INCH, _FOOT)),
    _Quantity(r"(?<!gestational_)(?<![a-z])age", (12,), 40, 40),
    _Quantity(r"time|day|week|month|year|hour|duration|stay|follow|(^|_)los($|_)", (7,)),
)


def unit_changes(
    one: Mapping[str, Extent], other: Mapping[str, Extent], rows: float
) -> dict[str, float]:
    """The columns that are plainly in other units in `one`, each with its factor.

    `rows` are those of the smaller sample. Where some other column shows that the two are quite
    different people, as children and adults are, only a very large factor counts.
    """
    shared = [name for name in one if name in other]
    factors = {name: _factor(name, one[name], other[name], rows) for name in shared}
    unlike = any(
        not factors[name]
        and abs(one[name].mean - other[name].mean) > 2 * max(one[name].spread, other[name].spread)
        and min(one[name].spread, other[name].spread) > 0
        and not is_indicator(other[name])
        for name in shared
    )
    return {n: f for n, f in factors.items() if f and not (unlike and 1 / 70 < f < 70)}


def refuse_other_units(
    by_site: Mapping[str, Mapping[str, Extent]], rows: Mapping[str, int]
) -> None:
    """Refuse sites that have some column in other units than the site of middling size has."""
    for name in dict.fromkeys(name for extents in by_site.values() for name in extents):
        sizes = {s: math.log(math.hypot(*one[name])) for s, one in by_site.items() if name in one}
        middle = sorted(sizes, key=sizes.__getitem__)[(len(sizes) - 1) // 2]
        usual = by_site[middle]
        unlike = [
            site
            for site in sizes
            if _factor(name, by_site[site][name], usual[name], n := min(rows[site], rows[middle]))
            and name in unit_changes(by_site[site], usual, n)
        ]
        # Units make two clusters of sites. True sizes spread out, and so fill the gap.
        rest = [size for site, size in sizes.items() if site not in unlike]
        low, high = np.quantile(rest, [0.1, 0.9])
        odd = [
            site
            for site in unlike
            if min(abs(sizes[site] - size) for size in rest)
            > max(abs(sizes[site] - sizes[middle]) / 2, high - low)
        ]
        if odd:
            first, several = by_site[odd[0]][name], len(odd) > 1
            raise InputError(
                f"At site{'s' * several} {quoted(odd, 20)}, {name!r} seems to be in other units: "
                f"{'at the first, ' * several}its mean and spread are {first.mean:.3g} and "
                f"{first.spread:.3g}, where site {middle!r} has {usual[name].mean:.3g} and "
                f"{usual[name].spread:.3g}. If so, convert it, or give its factor in the site's "
                "mapping, and summarize again. If the difference is real, put units_agree = true "
                f"in the study{either('', ' (for run, --units-agree)')}."
            )


def extents_of(table: Table) -> dict[str, Extent]:
    """Of each numeric column's filled cells."""
    numeric = (pair for pair in zip(table.columns, table.values, strict=True) if not pair[0].levels)
    extents = {column.name: extent_of(values) for column, values in numeric}
    return {name: extent for name, extent in extents.items() if math.isfinite(sum(extent))}


def extent_of(values: Floats) -> Extent:
    """Of the filled cells; NaN if there are none."""
    if not len(known := values[~np.isnan(values)]):
        return Extent(math.nan, math.nan)
    with np.errstate(over="ignore", invalid="ignore"):
        return Extent(float(known.mean()), float(known.std()))


def is_indicator(extent: Extent) -> bool:
    """Whether it is a column of 0 and 1, which has no units, however its share differs."""
    return math.isclose(extent.spread**2, extent.mean * (1 - extent.mean), rel_tol=0.05)


class NewTable(NamedTuple):
    """Rows to be predicted, with an empty cell for each value that cannot be taken as it is."""

    table: Table
    emptied: Bools  # the rows that had such a value
    other_units: Bools  # those among them whose value was in other units


def without_doubtful_cells(
    table: Table, fitted: Mapping[str, Extent], *, units_agree: bool = False
) -> NewTable:
    """Empty the values outside a range, the missing codes, and those in other units."""
    values, emptied = list(table.values), np.zeros(table.n_rows, bool)
    other_units = emptied.copy()
    numeric = {j: column for j, column in enumerate(table.columns) if not column.levels}
    known = {j: c for j, c in numeric.items() if c.name in fitted and fitted[c.name].spread > 0}

    def empty(j: int, cells: Bools) -> None:
        values[j] = np.where(cells, np.nan, values[j])
        emptied[cells] = True

    for j, column in numeric.items():
        values[j] = np.ascontiguousarray(values[j])
        if len(rows := outside_range(column, values[j])):
            fault = range_fault(column, len(rows), level_text(values[j][rows[0]]))
            warn(DataWarning, f"{fault} They count as empty. Check the units.")
            empty(j, np.isin(np.arange(table.n_rows), rows))
        if j in known and (codes := _codes_among_new(column, values[j], fitted[column.name])):
            empty(j, cells := np.isin(values[j], codes))
            warn(
                UnitsWarning,
                f"Column {column.name!r} has {', '.join(map(level_text, codes))} in "
                f"{cells.sum():,} new rows, which is taken for a missing code, so those cells "
                "count as empty. If it is a true value, give the column a range in the study.",
            )
    new = {column.name: extent_of(thinned(values[j])) for j, column in known.items()}
    for j, column in {} if units_agree else known.items():
        extent, filled = fitted[column.name], ~np.isnan(values[j])
        rescaled = _factor(column.name, new[column.name], extent, count := int(filled.sum()))
        whole = rescaled and column.name in unit_changes(new, fitted, count)
        if whole and any(one.spread > 2 * abs(one.mean) for one in (extent, new[column.name])):
            # One outlier can make such a spread, so most rows must be out of place.
            whole = bool(np.nanmedian(np.abs(values[j] - extent.mean)) > _FAR * extent.spread)
        if (cells := filled if whole else _far_out(column, values[j], extent)).any():
            warn(
                UnitsWarning,
                f"Column {column.name!r} seems to be in other units in {cells.sum():,} new rows: "
                f"their mean is {extent_of(values[j][cells]).mean:.3g}, where the fitting rows had "
                f"mean {extent.mean:.3g} and spread {extent.spread:.3g}. Those cells count as "
                "empty. Convert them, or give the factor in the site's mapping. If the difference "
                "is real, put units_agree = true in the study.",
            )
            empty(j, cells)
            other_units |= cells
    if emptied.any():
        table = replace(table, values=tuple(values)).take(slice(None))
    return NewTable(table, emptied, other_units)


@lru_cache(maxsize=4096)
def _quantity_of(name: str) -> _Quantity:
    return next(
        (quantity for quantity in _QUANTITIES if re.search(quantity.names, name_words(name))),
        _Quantity(""),
    )


def _factor(name: str, one: Extent, other: Extent, rows: float) -> float | None:
    """The size of `one` over the other's, if its mean and spread both show a change of units."""
    if rows < _FEWEST_ROWS or not all(0 < e.spread < math.inf for e in (one, other)):
        return None
    small, large = sorted((one, other), key=lambda extent: math.hypot(*extent))
    if is_indicator(small):
        return None
    factor = _enlargement(name, small, large, rows)
    return factor and (factor if large is one else 1 / factor)


def _enlargement(name: str, small: Extent, large: Extent, rows: float) -> float | None:
    spreads, quantity = large.spread / small.spread, _quantity_of(name)

    def near(ratio: float, factor: float, tolerance: float, noise: float) -> bool:
        return abs(math.log(ratio / factor)) < tolerance + 2 * noise / math.sqrt(rows)

    celsius = "temp" in name.casefold() or (35 < small.mean < 40 and small.spread < 2)
    off = abs(large.mean - 32 - 1.8 * small.mean)
    if celsius and off < 2 * large.spread < (large.mean - small.mean) / 1.5:
        return 1.8
    variation = max(e.spread / abs(e.mean) if e.mean else math.inf for e in (small, large))
    skewed = variation > 0.5
    # The mean of a few skewed values may be off by a factor of ten, but not of a hundred.
    if skewed and rows < _FEWEST_IF_SKEWED and (variation > 2 or large.mean / small.mean < 100):
        return None
    if variation > 2 or small.mean * large.mean < 0:
        # Such a mean is mostly noise, and a rare count's spread varies widely by itself.
        centred = all(
            abs(e.mean) < e.spread / 10 + 2 * e.spread / rows**0.5 for e in (small, large)
        )
        scaled = centred or abs(large.mean) > abs(small.mean) * spreads / 2
        return spreads if scaled and spreads > (70 if centred else 300) else None
    means = large.mean / small.mean
    if means > (quantity.least_if_skewed if skewed else quantity.least):
        return means if near(spreads, means, 0.22 * math.log(means), 1) else None
    factors = quantity.factors
    if not quantity.names and variation < 0.3:  # under any name, adults' kilograms and inches
        usual = {_POUND: (55, 95), _INCH: (60, 72)}
        factors = tuple(f for f, (low, high) in usual.items() if low < small.mean < high)
    fits = (f for f in factors if near(means, f, 0.15, variation) and near(spreads, f, 0.25, 1))
    return None if skewed and means < 5 else next(fits, None)


def _codes_among_new(column: Column, values: Floats, fitted: Extent) -> list[float]:
    """Those that the new rows show by themselves, or that lie far from the fitting rows."""
    low, high = column.range or (-math.inf, math.inf)
    shown, codes = unexplained_codes(column, values), []
    ends = [float(end.reduce(values, initial=np.nan)) for end in (np.fmin, np.fmax)]
    # A skewed column reaches 99 or 999 honestly, but not -99.
    reach = _FAR if abs(fitted.mean) > 2 * fitted.spread else _VERY_FAR
    usual = [code for code in ends if code in USUAL_CODES]
    for code in sorted({*shown, *usual}):
        distance = abs(code - fitted.mean) / fitted.spread
        if code > 0:
            found = math.isinf(high) and code > max(fitted.mean, 9) and distance > reach
        else:
            positive = code <= -99 and fitted.mean > fitted.spread / 2
            found = math.isinf(low) and code < fitted.mean and (distance > _FAR or positive)
        # A few new rows can make a code of a value that was usual in fitting.
        if found or (code in shown and (code < 0 or distance > 2.5)):
            codes.append(code)
    return codes


def _far_out(column: Column, values: Floats, fitted: Extent) -> Bools:
    """The cells that show other units without a spread to compare, as a single row can."""
    known, none = ~np.isnan(values), np.zeros(len(values), bool)
    if is_indicator(fitted):
        return known if set(np.unique(values[known])) == {1, 2} else none
    if fitted.mean < 2 * fitted.spread or (column.range and math.isfinite(column.range[1])):
        return none
    large = values > max(fitted.mean + _VERY_FAR * fitted.spread, 6 * fitted.mean)
    small = (values > 0) & (values < min(fitted.mean - _FAR * fitted.spread, fitted.mean / 14))
    # A chart's grid may run down to zero, so small values count only if all are small.
    cells: Bools = large | (small if small.sum() == known.sum() else none)
    return cells
