"""Whether a column is in other units: between sites, or between fitting rows and new ones."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.data.meaning.codes import USUAL_CODES, thinned, unexplained_codes
from fedquantile.data.names import level_text
from fedquantile.data.study import Column
from fedquantile.data.table import Table
from fedquantile.errors import UnitsWarning, quoted
from fedquantile.notes import warn

# Populations seldom differ by these factors; pounds against kilograms and days against weeks do.
_FACTOR = 2.0
_FACTOR_IF_SKEWED = 6.0  # counts and costs, whose spread grows with their mean
_FACTOR_OF_SPREADS = 20.0  # whatever the means are
_AGREEMENT = 0.3  # between the logarithms of the means' and the spreads' ratios
_SHIFT = 25.0  # in spreads: Fahrenheit against Celsius, but not the old against children
_FAR = 5.0  # in spreads; no distribution has over 4% of its rows beyond
_VERY_FAR = 15.0  # the same for a single row
_FEWEST_ROWS = 20  # for a spread to be compared


class Extent(NamedTuple):
    """A numeric column's mean and standard deviation."""

    mean: float
    spread: float


def in_other_units(one: Extent, other: Extent) -> bool:
    """Whether the two differ as a change of units would make them, and populations would not."""
    if not (one.spread > 0 and other.spread > 0):
        return False
    spreads = math.log(one.spread) - math.log(other.spread)
    apart = abs(one.mean - other.mean)
    if abs(spreads) > math.log(_FACTOR_OF_SPREADS) or apart > _SHIFT * max(
        one.spread, other.spread
    ):
        return True
    located = min(abs(one.mean) / one.spread, abs(other.mean) / other.spread)
    if located < 0.5 or one.mean * other.mean < 0:
        # Such a mean is mostly noise. A rare count's spread says little either.
        centred = max(abs(one.mean) / one.spread, abs(other.mean) / other.spread) < 0.25
        return centred and abs(spreads) > math.log(_FACTOR_IF_SKEWED)
    means = math.log(abs(one.mean)) - math.log(abs(other.mean))
    least = _FACTOR if located > 2 else _FACTOR_IF_SKEWED
    return abs(means) > math.log(least) and abs(means - spreads) < _AGREEMENT * max(1, abs(means))


def warn_of_sites_units(by_column: Mapping[str, Mapping[str, Extent]]) -> None:
    """One warning for each column in which some sites stand apart. Keys name it in the text."""
    for name, by_site in by_column.items():
        if len(by_site) < 2:
            continue
        # The site of middling size is the yardstick; of two sites, both are named.
        ranked = sorted(by_site, key=lambda site: math.hypot(*by_site[site]))
        middle = ranked[(len(ranked) - 1) // 2]
        usual = by_site[middle]
        unlike = [site for site in by_site if in_other_units(by_site[site], usual)]
        rest = [extent for site, extent in by_site.items() if site not in unlike]
        odd = [s for s in unlike if not any(_lies_between(e, by_site[s], usual) for e in rest)]
        if not odd:
            continue
        first, several = by_site[odd[0]], len(odd) > 1
        warn(
            UnitsWarning,
            f"Site{'s' * several} {quoted(odd, 20)} may record {name} in other units: "
            f"{'at the first, ' * several}its mean and spread are {first.mean:.3g} and "
            f"{first.spread:.3g}, where site {middle!r} has {usual.mean:.3g} and "
            f"{usual.spread:.3g}. If so, give its factor in the mapping, and summarize again.",
        )


def extents_of(table: Table) -> dict[str, Extent]:
    """Of each numeric column's filled cells."""
    numeric = (pair for pair in zip(table.columns, table.values, strict=True) if not pair[0].levels)
    extents = {column.name: _extent(values[~np.isnan(values)]) for column, values in numeric}
    return {name: extent for name, extent in extents.items() if math.isfinite(sum(extent))}


def warn_of_unlike_rows(table: Table, fitted: Mapping[str, Extent]) -> None:
    """Warn of each column of new rows that holds a missing code, or is in other units."""
    for column, cells in zip(table.columns, table.values, strict=True):
        extent = fitted.get(column.name)
        if extent is None or column.levels or not extent.spread > 0:
            continue
        usual = f"the fitting rows had mean {extent.mean:.3g} and spread {extent.spread:.3g}"
        values = thinned(cells)
        if codes := _codes_among_new(column, cells, extent):
            shown = ", ".join(map(level_text, codes))
            warn(
                UnitsWarning,
                f"Column {column.name!r} has {shown} in {np.isin(cells, codes).sum():,} new rows, "
                f"where {usual}. If that is a code, their predictions are not valid: put "
                f"missing_codes = [{shown}] in the site's mapping, or empty those cells.",
            )
            values = values[~np.isin(values, codes)]
        if len(values := values[~np.isnan(values)]) and _is_unlike(values, extent):
            new = _extent(values)
            warn(
                UnitsWarning,
                f"Column {column.name!r} may be in other units: the new rows have mean "
                f"{new.mean:.3g} and spread {new.spread:.3g}, where {usual}. If so, their "
                "predictions are not valid: convert it, or give its factor in the site's mapping.",
            )


def is_indicator(extent: Extent) -> bool:
    """Whether it is a column of 0 and 1, which has no units, however its share differs."""
    return math.isclose(extent.spread**2, extent.mean * (1 - extent.mean), rel_tol=0.05)


def _extent(values: Floats) -> Extent:
    with np.errstate(over="ignore", invalid="ignore"):
        return Extent(float(values.mean()), float(values.std()))


def _codes_among_new(column: Column, values: Floats, fitted: Extent) -> list[float]:
    """Those that the new rows show by themselves, or that lie far from the fitting rows."""
    codes = set(unexplained_codes(column, values))
    # A skewed column reaches 99 or 999 honestly, but not -99.
    reach = _FAR if abs(fitted.mean) > 2 * fitted.spread else _VERY_FAR
    for end in (np.fmin.reduce(values), np.fmax.reduce(values)):
        distance = abs(end - fitted.mean) / fitted.spread
        if end in USUAL_CODES and not column.range and distance > (reach if end > 0 else _FAR):
            codes.add(float(end))
    # A zero in the midst of the fitting rows was there too.
    return sorted(code for code in codes if code or fitted.mean > 2.5 * fitted.spread)


def _is_unlike(values: Floats, fitted: Extent) -> bool:
    if is_indicator(fitted):  # as 1 and 2, where it was 0 and 1
        return bool(values.min() < 0 or values.max() > 1) and len(np.unique(values)) == 2
    few = len(values) < _FEWEST_ROWS
    far = np.abs(values - fitted.mean) > fitted.spread * (_VERY_FAR if few else _FAR)
    if far.mean() > 0.2 or few:
        return bool(far.mean() > 0.2)
    # New rows may honestly be a narrow group, so a small spread alone says nothing.
    new = _extent(values)
    moved = abs(new.mean - fitted.mean) > min(fitted.spread, abs(fitted.mean) * 0.9)
    rescaled = abs(new.mean) < abs(fitted.mean) / _FACTOR or new.spread > fitted.spread
    return moved and rescaled and in_other_units(new, fitted)


def _lies_between(extent: Extent, odd: Extent, usual: Extent) -> bool:
    """Whether a site is nearer the odd one than the usual: sizes then form a range, not units."""
    size, there, here = (math.log(math.hypot(*one)) for one in (extent, odd, usual))
    return abs(size - there) < abs(size - here) and abs(there - here) > math.log(_FACTOR)
