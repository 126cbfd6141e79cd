"""Knots for a spline, which a site can put in a study without giving a row's value away."""

import math

import numpy as np

from fedquantile.arrays import Floats, Ints
from fedquantile.disclosure.policy import Policy
from fedquantile.errors import InputError
from fedquantile.study.formula import Formula
from fedquantile.study.variables import Variable
from fedquantile.tables.checks.cells import suspect_codes

# Harrell's placements for a restricted cubic spline. The outer two are the boundary.
_FOUR, _THREE = (0.05, 0.35, 0.65, 0.95), (0.1, 0.5, 0.9)
_PEOPLE_FOR_FOUR = 100


def suggested_spline(name: str, values: Floats, people: Ints, policy: Policy) -> str:
    """A formula's term for a spline of this column."""
    known = ~np.isnan(values) & ~np.isin(values, suspect_codes(values))
    if knots := suggested_knots(values[known], people[known], policy):
        return Formula(None, ((Variable(name, knots=knots),),)).text
    raise InputError(
        f"Column {name!r} has too few rows or different values for knots that pass the policy. "
        "Leave it out of --knots, or draft at a larger site."
    )


def suggested_knots(values: Floats, people: Ints, policy: Policy) -> tuple[float, ...]:
    """Round numbers near set quantiles, boundary included; none if the values are too few.

    Enough people lie between any two, and beyond the boundary. A knot is the value of nobody, or
    of at least `min_cell` people.
    """
    count, least = len(np.unique(people)), max(policy.min_cell, policy.min_leaf)
    if count < 4 * least:
        return ()

    def heads(rows: np.ndarray) -> int:
        return len(np.unique(people[rows]))

    edge = min(1.5 * least / count, 0.25)
    for shares in (_FOUR, _THREE)[count < _PEOPLE_FOR_FOUR :]:
        aims = np.quantile(values, np.clip(shares, edge, 1 - edge))
        gaps = np.diff(aims, prepend=-np.inf, append=np.inf)
        knots = [-math.inf]
        for aim, gap in zip(aims, np.minimum(gaps[:-1], gaps[1:]), strict=True):
            passing = (
                knot
                for knot in _round_numbers(aim, gap)
                if not 0 < heads(values == knot) < policy.min_cell
                and heads((values > knots[-1]) & (values <= knot)) >= least
                and heads(values > knot) >= least
            )
            if (knot := next(passing, None)) is not None:
                knots.append(knot)
        if len(knots) > len(shares):
            return tuple(knots[1:])
    return ()


def _round_numbers(aim: float, gap: float) -> list[float]:
    """Those near `aim`, nearest first, in steps of 1, 2 or 5 that are a fraction of `gap`."""
    if not gap > 0:
        return []
    power = math.floor(math.log10(gap / 3))
    digit = max(digit for digit in (1, 2, 5) if digit == 1 or digit * 10.0**power <= gap / 3)
    middle = round(aim / (digit * 10.0**power))
    near = (float(f"{digit * multiple}e{power}") for multiple in range(middle - 2, middle + 3))
    return sorted(near, key=lambda number: abs(number - aim))
