"""Full conformal prediction for a ridge regression, in closed form.

The method is that of Vovk, Gammerman and Shafer.
Let t be a new row's studentised residual. If that row joined the fit, calibration row i's would be

    (eᵢ − ηt) / √(aᵢ + η²),   η = fᵀCfᵢ / √v,

for its error eᵢ, one less its leverage aᵢ, and the new row's variance inflation v. With
q = √(aᵢ + η²) + η, the two are equal at t = eᵢ / q. Split conformal is the case aᵢ = q = 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy.special import ndtri

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.conformal.predictors.fixed_point import precise_product
from fedquantile.conformal.predictors.ridge import Features, Prior, inflation
from fedquantile.conformal.ranks import ranks_outside
from fedquantile.disclosure.message import Message, require

# Values of √(1 − 1/v) at which limits are tabulated for use without the rows.
REACHES = np.geomspace(0.05, 1, 24)
_EACH_TAIL = 10  # with this many ranks to leave out, each tail gets its own half of them
_SOURCES_WORTH = 6  # in the target's rows, for the size of its errors
_CELLS = 2**16  # of the matrices that are worked on at once


class Tails(NamedTuple):
    """How many of the calibration rows' ranks are left out below the interval, and above it.

    With a `shift`, rows are ranked by their distance from it, and both counts are the whole number
    left out. `lone` marks a row that is ranked as the most extreme.
    """

    below: int
    above: int
    shift: float | None
    lone: Bools
    floor: float  # no outcome below it is in the interval


def tails_of(outside: int, level: float, prior: Prior, negative: Bools | None) -> Tails:
    """`negative` marks the negative outcomes, if such outcomes are to be taken as strange.

    Among the calibration rows and the new one, a row that is the only negative one then ranks
    last. That treats all alike, and stops the intervals of a positive outcome at zero.
    """
    lone, floor = np.zeros(0, bool), -np.inf
    if negative is not None and outside > 1:
        lone = negative if np.count_nonzero(negative) == 1 else lone
        floor = floor if negative.any() else 0.0
    if outside >= _EACH_TAIL:
        return Tails(outside // 2, outside - outside // 2, None, lone, floor)
    # The middle of the equal-tailed interval, by Cornish and Fisher's first term.
    shift = 1.25 * prior.size * prior.skew * (ndtri((1 + level) / 2) ** 2 - 1) / 2
    return Tails(outside, outside, float(shift), lone, floor)


def tails_at(
    levels: Sequence[float],
    people: int,
    assurance: float | None,
    prior: Prior,
    negative: Bools | None,
) -> list[Tails]:
    return [tails_of(ranks_outside(one, people, assurance), one, prior, negative) for one in levels]


def passing(
    errors: Floats, variances: Floats, qs: list[Floats], tails: Tails
) -> tuple[Floats, Floats]:
    """The lower and upper t at which the new row's score equals each calibration row's.

    Both are (..., calibration rows). With two `qs` they hold for any q between them.
    """
    low, high = _ends([errors / q for q in qs])
    if tails.shift is not None:
        # The row's mirror image in the shift: a sum of two terms that are each monotone in q.
        first = _ends([tails.shift * (q * q / variances + 1) for q in qs])
        second = _ends([q * (-errors / variances) for q in qs])
        low, high = np.minimum(low, first[0] + second[0]), np.maximum(high, first[1] + second[1])
    if tails.lone.any():
        low = np.where(tails.lone, -np.inf, low)
        high = high if tails.shift is None else np.where(tails.lone, np.inf, high)
    return low, high


def ranked(low: Floats, high: Floats, tails: Tails) -> Floats:
    """(2, ...): the limits on t."""
    if not tails.below:
        return np.multiply.outer([-np.inf, np.inf], np.ones(low.shape[:-1]))
    lower = np.sort(low)
    upper = lower if high is low else np.sort(high)
    return np.stack([lower[..., tails.below - 1], upper[..., -tails.above]])


def limits_without_rows(errors: Floats, variances: Floats, tails: Tails) -> Floats:
    """(2, REACHES): limits that hold the exact ones, since η² ≤ (1 − aᵢ)(1 − 1/v).

    They are rounded outward, so that none is a row's own value.
    """
    limits = ranked(
        *passing(errors, variances, _q_range(variances, REACHES[:, None]), tails), tails
    )
    return rounded_up(np.maximum(limits * [[-1], [1]], 0)) * [[-1], [1]]


def rounded_up(values: Floats) -> Floats:
    """Rounded up to seven significant bits, which is by less than 2%."""
    fraction, exponent = np.frexp(values)
    rounded: Floats = np.ldexp(np.ceil(fraction * 128) / 128, exponent)
    return rounded


def estimated_law(prior: Prior, t: Floats, probabilities: Floats) -> Floats:
    """Quantiles of t, from the errors that the sources expect and a few of the target's own."""
    variance = (_SOURCES_WORTH * (1.25 * prior.size) ** 2 + t @ t) / (_SOURCES_WORTH + len(t))
    z, g = ndtri(probabilities), prior.skew or 1e-9
    # Tukey's law, with a mean of 0 and a variance of 1.
    law = (np.exp(g * z - g * g / 2) - 1) / np.copysign(np.sqrt(np.expm1(g * g)), g)
    quantiles: Floats = np.sqrt(variance) * law
    return quantiles


class CalibrationRows(Message):
    """What the exact limits need. It holds rows, and is saved apart from the predictor."""

    root: Floats  # C = rootᵀ · root
    influence: Floats  # (rows, features): Cfᵢ
    errors: Floats
    variances: Floats
    cells: Ints  # each row's group under `coverage_by`
    negative: Bools

    def __post_init__(self) -> None:
        features = len(self.expect("root", (None, None)))
        self.expect("root", (features, features))
        rows = len(self.expect("influence", (None, features)))
        for name in ("errors", "variances", "cells", "negative"):
            self.expect(name, (rows,))
        require(
            bool(((self.variances > 0) & (self.variances <= 1)).all()), "a leverage is out of range"
        )

    def of_group(self, group: int) -> "CalibrationRows":
        at = self.cells == group
        by_row = ("influence", "errors", "variances", "cells", "negative")
        return replace(self, **{name: getattr(self, name)[at] for name in by_row})

    def limits(self, new: Features, by_level: list[Tails]) -> Floats:
        """(levels, 2, new rows): limits on the residual over the row's scale."""
        root = np.sqrt(inflation(self.root, new))
        reach = np.sqrt(1 - 1 / root.max(initial=1) ** 2)
        limits = np.empty((len(by_level), 2, len(root)))
        for level, tails in enumerate(by_level):
            rows = self._contenders(reach, tails)
            tails = tails._replace(lone=tails.lone[rows[: len(tails.lone)]])
            errors, variances = self.errors[rows], self.variances[rows]
            step = _CELLS // (len(errors) + 1) + 1
            for start in range(0, len(root), step):
                some = slice(start, start + step)
                eta = np.ascontiguousarray(
                    precise_product(self.influence[rows], new.steps[:, some]).T
                )
                eta /= (new.scale[some] * root[some])[:, None]
                q = np.sqrt(variances + eta * eta) + eta
                limits[level, :, some] = ranked(*passing(errors, variances, [q], tails), tails)
        return limits * root

    def _contenders(self, reach: float, tails: Tails) -> Bools:
        """The rows that can be among the most extreme. Leaving the rest out changes no bit."""
        errors, variances = self.errors, self.variances
        qs = _q_range(variances, reach * 1.000001)
        low, high = passing(errors, variances, qs, tails)
        # For any q, the ends are at least as far out as the t at which the scores are equal.
        least, most = _ends([errors / q for q in qs])
        inner = ranked(most, least, tails)
        kept: Bools = (low <= inner[0]) | (high >= inner[1])
        return kept


def _q_range(variances: Floats, reach: Floats | float) -> list[Floats]:
    eta = np.sqrt(1 - variances) * reach
    largest = np.sqrt(variances + eta * eta) + eta
    return [variances / largest, largest]


def _ends(values: list[Floats]) -> tuple[Floats, Floats]:
    if len(values) == 1:
        return values[0], values[0]
    return np.minimum(*values), np.maximum(*values)
