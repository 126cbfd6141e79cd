"""Whether a column is in other units: between sites, or between fitting rows and new ones."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.data.meaning.codes import USUAL_CODES
from fedquantile.data.names import level_text
from fedquantile.errors import UnitsWarning, quoted
from fedquantile.notes import warn

# Populations seldom differ by these factors; pounds against kilograms and days against weeks do.
_FACTOR = 2.0
_FACTOR_IF_SKEWED = 6.0  # counts and costs, whose spread grows with their mean
_FACTOR_OF_SPREADS = 20.0  # whatever the means are
_AGREEMENT = 0.3  # between the logarithms of the means' and the spreads' ratios
_SHIFT = 25.0  # in spreads: Fahrenheit against Celsius, but not the old against children
_FAR = 5.0  # in spreads; no distribution has over 4% of its rows beyond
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


def warn_of_unlike_rows(name: str, values: Floats, fitted: Extent) -> None:
    """Warn if a column of new rows is in other units than in fitting, or holds a missing code."""
    values = values[~np.isnan(values)]
    if not len(values) or not fitted.spread > 0 or is_indicator(fitted):
        return
    distance = np.abs(values - fitted.mean) / fitted.spread
    far = distance > _FAR
    usual = f"the fitting rows had mean {fitted.mean:.3g} and spread {fitted.spread:.3g}"
    # A skewed column reaches 99 or 999 honestly, but then has other values as far out.
    coded = far & np.isin(values, USUAL_CODES)
    coded &= (distance > 2 * distance[~coded].max(initial=0)) | (values < min(-1, -fitted.mean))
    if coded.any():
        shown = ", ".join(map(level_text, np.unique(values[coded])))
        warn(
            UnitsWarning,
            f"Column {name!r} has {shown} in {np.count_nonzero(coded):,} new rows, where {usual}. "
            f"Their predictions are not valid. If it is a code, put missing_codes = [{shown}] in "
            "the site's mapping, or empty those cells.",
        )
        values, far = values[~coded], far[~coded]
    if not len(values):
        return
    with np.errstate(over="ignore"):
        new = Extent(float(values.mean()), float(values.std()))
    # New rows may honestly be a narrow group, so a small spread alone says nothing.
    moved = abs(new.mean - fitted.mean) > min(fitted.spread, abs(fitted.mean) * 0.9)
    if far.mean() > 0.2 or (len(values) >= _FEWEST_ROWS and moved and _rescaled(new, fitted)):
        warn(
            UnitsWarning,
            f"Column {name!r} may be in other units: the new rows have mean {new.mean:.3g} and "
            f"spread {new.spread:.3g}, where {usual}. Their predictions are not valid. If so, "
            "convert it, or give its factor in the site's mapping.",
        )


def is_indicator(extent: Extent) -> bool:
    """Whether it is a column of 0 and 1, which has no units, however its share differs."""
    return math.isclose(extent.spread**2, extent.mean * (1 - extent.mean), rel_tol=0.05)


def _rescaled(new: Extent, fitted: Extent) -> bool:
    shrunk = abs(new.mean) < abs(fitted.mean) / _FACTOR
    return (shrunk or new.spread > fitted.spread) and in_other_units(new, fitted)


def _lies_between(extent: Extent, odd: Extent, usual: Extent) -> bool:
    """Whether a site is nearer the odd one than the usual: sizes then form a range, not units."""
    size, there, here = (math.log(math.hypot(*one)) for one in (extent, odd, usual))
    return abs(size - there) < abs(size - here) and abs(there - here) > math.log(_FACTOR)
