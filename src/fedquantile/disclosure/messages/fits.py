"""The parts of a summary that describe a site's columns, and its fit of each model."""

from collections.abc import Sequence

import numpy as np

from fedquantile.arrays import Floats, Ints
from fedquantile.disclosure.message import Message, check_covariance, require
from fedquantile.disclosure.screen import RowCounts
from fedquantile.linear import symmetric, unpacked
from fedquantile.study.column import Column
from fedquantile.study.limits import MAX_FORMULA_LENGTH, MAX_QUANTILES, MAX_TERMS
from fedquantile.tables.design import Design
from fedquantile.tables.time_grid import MOST_UNEVEN, NO_GRID, TimeGrid


class Moments(Message, kw_only=True):
    """Of each column and level, under the sampling weights."""

    mean: Floats
    variance: Floats
    effective_rows: float  # Kish's (Σw)² / Σw²
    weight: float = 1.0  # the mean sampling weight
    outcome_mean: float | None = None
    outcome_spread: float | None = None

    def __post_init__(self) -> None:
        size = len(self.expect("mean", (None,)))
        require(bool((self.expect("variance", (size,)) >= 0).all()), "a variance is negative")
        require(
            0 <= self.effective_rows < 1e12 and 0 < self.weight < 1e100, "a weight is out of range"
        )
        require(
            (self.outcome_mean is None) == (self.outcome_spread is None)
            and abs(self.outcome_mean or 0) < 1e100
            and 0 <= (self.outcome_spread or 0) < 1e100,
            "the outcome's mean or spread is out of range",
        )


class OutcomeScale(Message, array_like=True):
    """A model's outcome, roughly, as a start for the totals. Of a time, it is the events'."""

    mean: float
    spread: float
    step: float = 0.0  # between its values, if many are tied
    observed: float = 1.0  # the share that is not censored
    grid: TimeGrid = NO_GRID

    def __post_init__(self) -> None:
        sizes = (abs(self.mean), self.spread, self.step, self.observed)
        require(all(0 <= size < 1e100 for size in sizes), "an outcome's scale is out of range")
        check_grid(self.grid)


def check_grid(grid: TimeGrid) -> None:
    gaps = [grid.step or 1, *(gap for _, gap in grid.uneven)]
    valid = all(1e-90 < gap < 1e90 for gap in gaps) and all(abs(t) < 1e90 for t, _ in grid.uneven)
    require(valid and len(grid.uneven) <= MOST_UNEVEN, "the grid of the times is out of range")


class FitPart(Message, frozen=True, kw_only=True):
    """One fit for each quantile, on an intercept and the centred `terms`.

    `terms` are positions among the model's terms, with every level's indicator. Those left out are
    constant at the site, or linear in the ones listed, and the covariance says how.
    """

    asked: tuple[float, ...]
    quantiles: Floats  # with the median, and without any that the follow-up does not reach
    terms: Ints
    at_mean: Floats  # the fitted quantile at the terms' means
    slopes: Floats
    errors: Floats  # the lower triangle of the covariance of those two
    sparsity: Floats  # the reciprocal of the errors' mean density at the quantile
    sparsity_rows: Floats  # the rows that it rests on
    spread: float  # the errors' scale, from nearly all rows
    errors_rows: float  # what the shape of `errors` is worth
    smoothed: bool
    tied: bool = False  # whether many rows lie exactly on the unsmoothed fit
    weighted: bool = False
    clusters: int | None = None
    reach: float = 1.0  # of a time that may be censored, the highest quantile that can be fitted

    def __post_init__(self) -> None:
        quantiles = self.expect("quantiles", (None,))
        count, size = len(quantiles), len(self.expect("terms", (None,)))
        few = len(self.asked) <= MAX_QUANTILES and count - 1 <= MAX_QUANTILES
        require(bool(self.asked) and few, "there are no quantiles, or too many")
        inside = all(0 < quantile < 1 for quantile in (*quantiles, *self.asked))
        require(inside and len(set(quantiles)) == count, "a quantile is repeated or out of range")
        require(bool((np.diff(self.terms, prepend=-1) > 0).all()), "terms are not in order")
        self.expect("at_mean", (count,))
        self.expect("slopes", (count, size))
        self.expect("errors", (count, (size + 1) * (size + 2) // 2))
        check_covariance(self.covariances, "errors")
        scales = np.append(self.expect("sparsity", (count,)), self.spread)
        require(bool(((scales > 1e-100) & (scales < 1e100)).all()), "a sparsity is not positive")
        rows = np.append(
            self.expect("sparsity_rows", (count,)), [self.errors_rows, self.clusters or 1]
        )
        require(bool(((rows >= 1) & (rows < 1e12)).all()), "a count of rows is out of range")
        require(0 <= self.reach <= 1 and self.clusters != 1, "a figure of the fit is out of range")

    @property
    def covariances(self) -> Floats:
        return unpacked(self.errors)


class ModelPart(Message, frozen=True, kw_only=True):
    """A site's fit of one model, on that model's own rows.

    `terms` are what the formula makes of `columns`, whose first levels are the references.
    """

    formula: str  # empty for all the study's columns
    rows: RowCounts
    columns: tuple[Column, ...]
    terms: tuple[Column, ...]
    adjusted: tuple[str, ...] = ()  # fitted columns, of which not all slopes are released
    withheld: tuple[str, ...] = ()  # columns and effects that are not in the fit
    mean: Floats  # of the terms, with every level's indicator
    covariance: Floats  # its lower triangle, given the terms that are not released
    covariance_rows: float  # what that is worth, given the noise, the weights and the clusters
    fit: FitPart

    def __post_init__(self) -> None:
        require(len(self.formula) <= 4 * MAX_FORMULA_LENGTH, "a formula is too long")
        names = Design(self.terms).terms
        require(len(set(names)) == len(names) <= MAX_TERMS, "a model's terms repeat, or are many")
        self.expect("mean", (len(names),))
        triangle = self.expect("covariance", (len(names) * (len(names) + 1) // 2,))
        check_covariance(unpacked(triangle), "covariance")
        require(
            1 <= self.covariance_rows < 1e12 and self.rows.used > 0,
            "a count of rows is out of range",
        )
        require(bool((self.fit.terms < len(names)).all()), "the fit does not match the terms")


def with_references(
    terms: Sequence[Column], mean: Floats, covariance: Floats
) -> tuple[Floats, Floats, Ints]:
    """From moments that lack each first level to those with it; and where the given terms lie."""
    whole, design = Design(terms), Design(terms, reference=True)
    places = design.positions_in(whole)
    coding, first = np.zeros((len(whole.terms), len(mean))), np.zeros(len(whole.terms))
    coding[places, np.arange(len(mean))] = 1
    for column, place, own in zip(terms, whole.places, design.places, strict=True):
        if column.levels:
            coding[place.start, own], first[place.start] = -1, 1
    full = symmetric(coding @ covariance @ coding.T)
    # What rounding leaves of a variance of zero.
    varies = full.diagonal() > 1e-12 * (np.abs(coding) @ covariance.diagonal())
    return first + coding @ mean, full * np.outer(varies, varies), places
