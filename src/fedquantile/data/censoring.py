"""How long rows are followed, and what censored times can show of bounds on the true ones."""

from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Floats
from fedquantile.data.design import Design
from fedquantile.data.table import Table

LEAST_FOLLOWED = 0.05  # no row stands for more than twenty
_PRECISION = 4.0  # of the prior on each standardised term's log hazard ratio
_MOST_TERMS = 200
_STEPS = 8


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
