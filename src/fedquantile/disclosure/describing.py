"""A site's noisy figures: its columns' moments, and its part of Table 1."""

from typing import Any

import numpy as np

from fedquantile.arrays import Bools, Floats
from fedquantile.disclosure.messages.description import EVENT_LEVELS, Described, Description, Group
from fedquantile.disclosure.messages.fits import Moments, OutcomeScale
from fedquantile.disclosure.noise import rounded
from fedquantile.disclosure.rules import count_people
from fedquantile.disclosure.screen import ScreenedRows
from fedquantile.errors import InputError
from fedquantile.study.column import Column
from fedquantile.study.limits import LARGEST_VALUE
from fedquantile.tables.design import Design
from fedquantile.tables.time_grid import NO_GRID, TimeGrid, time_grid

MAX_EXPOSURE_LEVELS = 12
_QUARTILES = np.array([0.25, 0.5, 0.75])


def moments_of(data: ScreenedRows) -> Moments:
    """Of the columns and levels that may be named, as if no one had another level."""
    table, weights = Design(data.common_columns).conformed(data.table), data.weights * data.secret
    figures = [np.zeros((2, 0))]
    for column, values in zip(table.columns, table.values, strict=True):
        if np.abs(values).max() > LARGEST_VALUE:
            raise InputError(f"Site {data.site!r} has values beyond {LARGEST_VALUE}. Rescale them.")
        if column.levels:
            totals = np.bincount(values + 1, weights)[1:]
            shares = rounded(totals / totals.sum(), np.sqrt(totals / totals.sum() / len(data)) / 4)
            figures.append(np.stack([shares, (shares * (1 - shares)).clip(0)]))
        else:
            figures.append(np.array(data.moments(values))[:, None] ** [[1], [2]])
    mean, variance = np.hstack(figures)
    outcome = (None, None) if data.classes else data.moments(data.y)
    weight, spread = data.moments(data.weights) if data.weighted else (data.weights[0], 0.0)
    # Those moments are themselves weighted: the first is Σw² / Σw.
    plain = float(f"{np.average(data.weights, weights=data.secret):.2g}") if spread else weight
    return Moments(
        mean=mean,
        variance=variance,
        effective_rows=round(data.released_counts.used * min(plain / weight, 1), 1),
        weight=float(plain),
        outcome_mean=outcome[0],
        outcome_spread=outcome[1],
    )


def outcome_scale(data: ScreenedRows, grid: TimeGrid) -> OutcomeScale | None:
    """Of a model's rows; None if too few have an event."""
    seen = np.ones(len(data), bool) if data.event is None else data.event
    if not (count := data.shown(seen)):
        return None
    mean, spread = data.moments(data.y, seen)
    step = outcome_step(data.y[seen], data.policy.min_cell)
    observed = round(min(count / data.released_counts.used, 1), 2)
    return OutcomeScale(mean, spread, step, observed, grid)


def grid_of_times(data: ScreenedRows) -> TimeGrid:
    """Of all a site's rows: those of two subgroups could differ by one person's time."""
    if (event := data.event) is None:
        return NO_GRID
    return time_grid(data.y[event], data.people[event], data.policy.min_cell)


def outcome_step(y: Floats, fewest_tied: int = 0) -> float:
    """The usual gap between the outcome's values, or between its heaps, such as round tens."""
    values, counts = np.unique(y, return_counts=True)
    if len(values) < 2 or counts[counts > 1].sum() < fewest_tied:
        return 0.0
    order = np.argsort(-counts, kind="stable")
    # The commonest values that hold half of the rows. Two more allow for a floor and a ceiling.
    rest = np.cumsum(counts[order[2:]])
    heaps = order[: 3 + np.searchsorted(rest, rest.max(initial=0) / 2)]
    steps = [np.median(np.diff(values))]
    if counts[heaps].min() > 1:
        steps.append(np.median(np.diff(np.sort(values[heaps]))))
    return float(f"{max(steps):.1g}") if fewest_tied else float(max(steps))


def exposure_groups(data: ScreenedRows, exposure: Column) -> dict[str, Bools]:
    """The rows of each level of an exposure, as it is imputed; of a number, those of 0 and of 1."""
    held = data.table.select([exposure.name])
    if not held.columns or len(exposure.levels) > MAX_EXPOSURE_LEVELS:
        return {}
    values = Design([exposure]).conformed(held).values[0]
    return {level: values == j for j, level in enumerate(exposure.levels or ("0", "1"))}


def description_of(data: ScreenedRows) -> Description:
    """The figures of all the rows, and of each level of an exposure that has enough of them."""
    groups = [_group(data, np.ones(len(data), bool))]
    for column in data.common_columns:
        if data.study and column.name in data.study.exposures:
            split = exposure_groups(data, column)
            if column.levels or np.any([*split.values()], axis=0).all():
                groups += [
                    _group(data, at, column.name, level)
                    for level, at in split.items()
                    if data.shown(at)
                ]
    return Description(tuple(groups))


def _group(data: ScreenedRows, at: Bools, exposure: str = "", level: str = "") -> Group:
    table, rows = data.observed, data.shown(at) if exposure else data.released_counts.used
    columns = {
        column.name: _described(data, table.values[j], column.levels, at, table.empty_cells(j))
        for j, column in enumerate(table.columns)
        if column.name != exposure
    }
    none = np.zeros(len(data), bool)
    outcome, event = _described(data, data.y, data.classes, at, none, outcome=True), None
    if data.event is not None:
        event = _described(data, data.event.astype(np.int64), EVENT_LEVELS, at, none, outcome=True)
    people = min(data.noise.count(count_people(at, data.groups), 1), rows)
    return Group(
        exposure=exposure,
        level=level,
        rows=rows,
        people=people,
        outcome=outcome,
        columns=columns,
        event=event,
    )


def _described(
    data: ScreenedRows,
    values: Any,
    levels: tuple[str, ...],
    group: Bools,
    empty: Bools,
    *,
    outcome: bool = False,
) -> Described:
    at, fewest = group & ~empty, data.policy.min_cell
    if not data.shown(at):
        return Described(empty=data.shown(group & empty))
    weights = data.weights[at] * data.secret_within(at)
    fields: dict[str, Any] = {"empty": data.shown(group & empty)}
    if data.weighted:
        fields["weight"] = float(f"{weights.sum():.2g}")
    if levels:
        counts = {lv: n for j, lv in enumerate(levels) if (n := data.shown(at & (values == j)))}
        # One class alone would be nearly everyone's.
        fields["counts"] = counts = {} if outcome and len(counts) < 2 else counts
        if data.weighted:
            fields["weights"] = {
                lv: float(f"{weights @ (values[at] == levels.index(lv)):.2g}") for lv in counts
            }
        return Described(**fields)
    mean, spread = data.moments(values, at)
    # All but a few share one value, which may be said of a column but not of the outcome.
    if spread or not outcome:
        fields |= {"mean": mean, "spread": spread}
    if spread and count_people(at, data.groups) >= 3 * fewest and len(np.unique(values[at])) > 2:
        fields["centiles"] = _quartiles(
            values[at], weights, fewest / count_people(at, data.groups), spread
        )
    return Described(**fields)


def _quartiles(values: Floats, weights: Floats, window: float, spread: float) -> tuple[float, ...]:
    """Each is the mean of a window of the sorted values, so that it is no one's own."""
    order, half = np.argsort(values), max(window, 0.02) / 2
    edges = np.append(0, weights[order].cumsum() / weights.sum())
    within = np.diff(np.clip(edges, (_QUARTILES - half)[:, None], (_QUARTILES + half)[:, None]))
    means = within @ values[order] / within.sum(axis=1)
    between = means[2] - means[0] or spread
    return tuple(np.sort(rounded(means, np.full(3, between / np.sqrt(len(values))))).tolist())
