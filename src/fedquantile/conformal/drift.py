"""Tests that new rows still behave like the calibration rows, valid however often they are run.

Each check is of an event: a miss, a level, an empty cell, or a value above a cut. The calibration
rows bound its probability. A bet against that bound is a supermartingale while the bound holds, so
by Ville's inequality it ever reaches 1 / α with probability at most α.
"""

import numpy as np
import pandas as pd
from scipy.special import betaincinv, expit, logit

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.conformal.predictors.cuts import thresholds
from fedquantile.disclosure.message import Message, require
from fedquantile.metrics import binomial_interval
from fedquantile.study.column import Column
from fedquantile.study.names import match_levels, named
from fedquantile.tables.table import Table, recode

FALSE_ALARM = 0.05
# Coverage and the columns have half of that each, shared between the bounds and the bets.
SHARE = FALSE_ALARM / 4
_CUTS, _FEWEST_ROWS = 5, 3
_MOST_LEVELS = 20
_STAKES = np.array([0.1, 0.25, 0.5, 1.0, 2.0, 4.0])  # the rival rates, in log-odds from the bound
_SHUFFLES = 999  # an update finds a change where there is none once in a thousand times
_MOST_COMPARED = 4000


class Drift(Message):
    """What the updates have seen since the first change."""

    rows: int = 0  # that were predicted before they were learnt from
    covered: int = 0  # of them, at the highest confidence level
    factor: float = (
        0.8  # on the misses to allow; at first below 1, since drift seldom stops at once
    )

    def __post_init__(self) -> None:
        require(0 <= self.covered <= self.rows and 0 < self.factor <= 1, "a share is out of range")

    def after(self, hits: Bools, level: float) -> "Drift":
        """A step of adaptive conformal inference (Gibbs and Candès, 2021), within limits."""
        missed = min((1 - hits.mean()) / (1 - level), 4)
        factor = np.clip(self.factor + min(len(hits), 250) / 500 * (1 - missed), 0.1, 1)
        return Drift(self.rows + len(hits), self.covered + int(hits.sum()), float(factor))


def working_levels(levels: tuple[float, ...], drift: Drift | None, units: int) -> tuple[float, ...]:
    """The levels at which to calibrate: raised after misses, but not beyond what rows can bound."""
    if drift is None or drift.factor == 1:
        return levels
    raised = (min(round(1 - drift.factor * (1 - one), 5), units / (units + 1)) for one in levels)
    return tuple(map(max, levels, raised))


def change_point(scores: Floats, places: Ints, first: int) -> int | None:
    """The place, from `first` on, at which the scores' level or spread most clearly changed.

    The scores are in the order of their places. If they are exchangeable, so are their shuffles.
    """
    ranks, places = pd.Series(scores[-_MOST_COMPARED:]).rank().to_numpy(), places[-_MOST_COMPARED:]
    n = len(ranks)
    if not len(cuts := np.flatnonzero(places[1:] >= first) + 1):
        return None
    values = np.stack([ranks, np.square(ranks - ranks.mean())])
    values -= values.mean(axis=1, keepdims=True)
    values /= values.std(axis=1, keepdims=True) + 1e-12

    def sizes(order: Ints) -> Floats:
        sums: Floats = np.abs(values[:, order].cumsum(axis=1)[:, cuts - 1]).max(axis=0)
        return sums / np.sqrt(cuts * (n - cuts) / n)

    found, rng = sizes(np.arange(n)), np.random.default_rng(0)
    if any(sizes(rng.permutation(n)).max() >= found.max() - 1e-9 for _ in range(_SHUFFLES)):
        return None
    return int(places[cuts[found.argmax()]])


class Reference(Message):
    """Bounds on the probability of each of a column's events."""

    column: str
    cuts: Floats
    levels: tuple[str, ...]
    bounds: Floats  # (2, events): an empty cell, then each cut, or each level and any other

    def __post_init__(self) -> None:
        events = 1 + len(self.expect("cuts", (None,))) + len(self.levels) + bool(self.levels)
        low, high = self.expect("bounds", (2, events))
        require(bool(((low >= 0) & (low <= high) & (high <= 1)).all()), "a share is out of range")

    @property
    def names(self) -> list[str]:
        levels = [*map(repr, self.levels), "another level"] if self.levels else []
        return ["empty", *(f"above {cut:.4g}" for cut in self.cuts), *levels]


def references(table: Table, columns: tuple[Column, ...]) -> tuple[Reference, ...]:
    """From independent rows. The bounds are rounded outward, and no cut is a row's value."""
    found, share = [], SHARE / max(len(columns), 1)
    for column in columns:
        cuts, levels = np.zeros(0), column.levels[:_MOST_LEVELS]
        if not levels and (held := named(table.names, column.name)):
            values = table.values[held[0]]
            if len(values := values[~np.isnan(values)]) >= 2 * _FEWEST_ROWS:
                cuts = thresholds(np.clip(values, -1e90, 1e90), _CUTS, _FEWEST_ROWS)
        happened, counted = events_of(table, column.name, cuts, levels)
        hits, rows = happened.sum(axis=1), counted.sum(axis=1)
        parts = len(hits) if levels else 2
        bounds = np.array(binomial_interval(hits, rows - hits, 1 - share / parts))
        if len(cuts):
            # The cuts were chosen from these rows: Dvoretzky, Kiefer and Wolfowitz allow for that.
            reach = np.sqrt(np.log(4 / share) / (2 * rows[1]))
            bounds[:, 1:] = np.clip(hits[1:] / rows[1:] + [[-reach], [reach]], 0, 1)
        rounded = np.stack([np.floor(bounds[0] * 50), np.ceil(bounds[1] * 50)]) / 50
        found.append(Reference(column.name, cuts, levels, rounded))
    return tuple(found)


def events_of(
    table: Table, name: str, cuts: Floats, levels: tuple[str, ...]
) -> tuple[Bools, Bools]:
    """(events, rows): whether each happened, and whether the row counts for it."""
    empty, values = np.ones(table.n_rows, bool), np.full(table.n_rows, -1)
    if held := named(table.names, name):
        empty, values = table.empty_cells(held[0]), table.values[held[0]]
        if levels:
            values = recode(values, match_levels(table.columns[held[0]].levels, levels))
    filled = (
        values == np.append(np.arange(len(levels)), -1)[:, None]
        if levels
        else values > cuts[:, None]
    )
    counted = np.vstack([np.ones(table.n_rows, bool), np.broadcast_to(~empty, filled.shape)])
    return np.vstack([empty, filled]) & counted, counted


def most_misses(units: int, outside: int, share: float) -> float:
    """The miss rate that a calibration exceeds, by bad luck alone, with probability `share`."""
    return float(betaincinv(outside, units + 1 - outside, 1 - share)) if outside else 1.0


def log_evidence(happened: Bools, counted: Bools, bound: float) -> Floats:
    """After each row, the log of the bets' wealth against a probability of at most `bound`.

    Half is staked from the first row, and the rest a little at each later one, so that a change
    after a long quiet time shows soon.
    """
    n = len(happened)
    if not 0 < bound < 1:
        return np.zeros(n)
    unstaked = 100 / (200.0 + np.arange(n))
    stakes, total = np.log(-np.diff(unstaked, prepend=1) / len(_STAKES)), np.log(unstaked)
    for rival in expit(logit(bound) + _STAKES):
        gains = np.where(happened, np.log(rival / bound), np.log((1 - rival) / (1 - bound)))
        gains *= counted
        sums = np.cumsum(gains)
        total = np.logaddexp(total, sums + np.logaddexp.accumulate(stakes - sums + gains))
    result: Floats = total
    return result
