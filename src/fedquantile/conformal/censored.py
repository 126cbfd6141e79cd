"""Bounds on a time that may be censored.

The models are of the observed time, which is never later than the true one. So a lower bound that
holds for it holds for the true time, whatever the censoring. An upper bound is given only to rows
like those that were hardly ever censored, and a censored row among them counts as a miss.
"""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.conformal.calibrators import (
    Batch,
    CalibrationSample,
    FoundLimits,
    GroupLimits,
    Residuals,
)
from fedquantile.conformal.predictors.ridge import Ridge
from fedquantile.conformal.ranks import as_fraction, threshold
from fedquantile.conformal.scores import IntervalRule
from fedquantile.disclosure.message import require
from fedquantile.errors import InputError
from fedquantile.tables.design import Design
from fedquantile.tables.table import Table

_FEWEST_RANKS = 2  # that the fitting rows with an upper bound would leave above it
LEAST_FOLLOWED = 0.05  # no row stands for more than twenty
_PRECISION = 4.0  # of the prior on each standardised term's log hazard ratio
_MOST_TERMS = 200
_STEPS = 8


class Times(Residuals, tag=True, kw_only=True):
    """Bounds on a time to an event. The fitting rows suggested which rows get an upper one."""

    horizon: Floats  # one number: the greatest prediction of such a row
    share: float  # of the fitting rows
    censored: bool  # whether any fitting row was

    def __post_init__(self) -> None:
        self.expect("horizon", (1,), finite=False)
        require(0 <= self.share <= 1, "a share is out of range")

    @classmethod
    def of(cls, errors: Ridge | None, points: Floats, event: Bools, level: float) -> "Times":
        """From the fitting rows' held-out `points`: up to which of them few enough are censored."""
        order, tail = np.argsort(points, kind="stable"), (1 - level) / 2
        count, points = np.arange(1, len(points) + 1), points[order]
        allowed = np.cumsum(~event[order]) <= count * tail / 2
        allowed &= (count * tail >= _FEWEST_RANKS - 1e-9) & (np.diff(points, append=np.inf) > 0)
        rows = int(count[allowed].max(initial=0))
        # Halfway between two rows' predictions, so that it is neither.
        horizon = (np.append(-np.inf, points)[rows] + np.append(points, np.inf)[rows]) / 2
        return cls(
            errors, horizon=np.array([horizon]), share=rows / len(points), censored=not event.all()
        )

    def limits(self, sample: CalibrationSample) -> FoundLimits:
        rows, rule = sample.rows, sample.rule
        assert rows.event is not None
        if not self.censored and rows.event.all():
            return super().limits(sample)
        values = self._residuals(sample)
        bounded = sample.joined(lambda batch: rule.point(batch.predicted)) <= self.horizon
        lows = np.where(rule.nonnegative & (rows.y < 0), -np.inf, values)
        highs = np.where(bounded, np.where(rows.event, values, np.inf), -np.inf)
        limits = [
            np.array(
                [
                    self.ends(lows[at], highs[at], rows.people[at], level, sample.assurance)
                    for level in sample.levels
                ]
            )
            for at in sample.groups
        ]
        if sample.censoring == "independent":
            if rows.n_people < len(rows):
                raise InputError("censoring='independent' takes no groups of rows. Leave it out.")
            followed = CensoringModel(rows.table, rows.y, rows.event).followed(rows.y)
            weights = rows.event / followed.clip(LEAST_FOLLOWED)
            for at, pairs in zip(sample.groups, limits, strict=True):
                for level, pair in zip(sample.levels, pairs, strict=True):
                    missed = (1 - level) * (1 - self.share / 2)
                    pair[0] = max(pair[0], weighted_lower(lows[at], weights[at], missed))
        return FoundLimits(
            limits, values, 0.0 if rule.nonnegative else -np.inf, censoring=sample.censoring
        )

    def regions(self, batch: Batch, rule: IntervalRule, group: GroupLimits) -> Floats:
        bounds = super().regions(batch, rule, group)
        if group.censored:
            bounds[rule.point(batch.predicted) > self.horizon, 1] = rule.bounds[1]
            bounds = np.maximum(bounds, group.floors)
        return bounds

    def ends(
        self, lows: Floats, highs: Floats, people: Ints, level: float, assurance: float | None
    ) -> list[float]:
        """Limits on the rows' least and greatest possible residuals.

        The rows that get an upper bound leave half of their misses to it.
        """
        # With two tails, each may fail to reach its level half as often.
        each = (1 + assurance) / 2 if assurance and self.share else assurance
        missed = 1 - as_fraction(level)
        late = missed * Fraction(self.share).limit_denominator(1000) / 2
        upper = threshold(highs, people, 1 - late, each) if late else np.inf
        return [-threshold(-lows, people, 1 - missed + late, each), upper]


def weighted_lower(values: Floats, weights: Floats, missed: float) -> float:
    """The highest limit below which the events, each standing for `weights` rows, are few enough.

    It stays under the median, beyond which too few rows are followed for misses to be seen.
    """
    order = np.argsort(values, kind="stable")
    fits = (np.cumsum(weights[order]) <= missed * (len(values) + 1) + 1e-9) & (weights[order] > 0)
    return float(min(values[order][fits].max(initial=-np.inf), np.median(values)))


class CensoringModel:
    """Cox's model of the time to censoring, with Breslow's baseline and a light ridge."""

    def __init__(self, table: Table, y: Floats, event: Bools) -> None:
        terms = _standardised(table)
        self._times, rank = np.unique(y, return_inverse=True)
        censored, slopes = np.bincount(rank, ~event), np.zeros(terms.shape[1])
        for _ in range(_STEPS):
            self._risks = np.exp((terms @ slopes).clip(-10, 10))
            at_risk = _from_here_on(np.asarray(np.bincount(rank, self._risks), float))
            self._hazard = np.append(0, np.cumsum(censored / at_risk))
            expected = self._risks * self._hazard[rank + 1]
            sums = np.zeros((len(at_risk), len(slopes)))
            np.add.at(sums, rank, terms * self._risks[:, None])
            means = _from_here_on(sums) / at_risk[:, None]
            information = terms.T * expected @ terms - means.T * censored @ means
            score = (~event - expected) @ terms - _PRECISION * slopes
            step = np.linalg.solve(information + _PRECISION * np.eye(len(slopes)), score)
            slopes += step / max(np.abs(step).max(initial=0), 1)

    def followed(self, times: Floats) -> Floats:
        """Each row's chance of not being censored before its entry in `times`."""
        chances: Floats = np.exp(-self._risks * self._hazard[self._times.searchsorted(times)])
        return np.where(times > self._times[-1], 0.0, chances)


class TimeCoverage(NamedTuple):
    """Whether bounds hold the true times. A censored row can leave that open."""

    surely: Bools
    possibly: Bools
    estimate: float  # by weighting with a `CensoringModel`; NaN if the follow-up is too short


def shown_covered(y: Floats, event: Bools, lower: Floats, upper: Floats) -> tuple[Bools, Bools]:
    """The rows whose true time is surely within the bounds, and those for which it may be."""
    surely = (y >= lower) & np.where(event, y <= upper, np.isposinf(upper))
    return surely, np.where(event, surely, y < upper)


def time_coverage(
    model: CensoringModel, y: Floats, event: Bools, lower: Floats, upper: Floats
) -> TimeCoverage:
    """For the rows to which `model` was fitted."""
    surely, possibly = shown_covered(y, event, lower, upper)
    bounded = np.isfinite(upper)
    at_limit = model.followed(np.where(bounded, upper, lower))
    seen = np.where(y < lower, model.followed(y), at_limit).clip(LEAST_FOLLOWED)
    estimate = np.clip(1 - np.mean(~possibly / seen), surely.mean(), possibly.mean())
    # Beyond the follow-up no miss can be seen, and no weight makes up for that.
    short = np.mean(at_limit < LEAST_FOLLOWED) > 0.05
    return TimeCoverage(surely, possibly, np.nan if short else float(estimate))


def _standardised(table: Table) -> Floats:
    """An empty cell is at the mean. Columns of very many levels are left out."""
    columns = [column for column in table.columns if len(column.levels) <= _MOST_TERMS]
    terms = np.ma.masked_invalid(Design(columns).encode(table))
    scaled: Floats = np.ma.filled((terms - terms.mean(axis=0)) / terms.std(axis=0), 0)
    return scaled.clip(-4, 4)


def _from_here_on(sums: Floats) -> Floats:
    return sums[::-1].cumsum(axis=0)[::-1]
