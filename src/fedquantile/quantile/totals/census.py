"""Table 1 from exact totals.

The total of a group of one person would be that person's row. So the sites first seal each group's
size and sign it. The next request brings those back, and each site adds them up for itself.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.disclosure.describing import MAX_EXPOSURE_LEVELS, exposure_groups
from fedquantile.disclosure.messages.description import (
    EVENT_LEVELS,
    Described,
    Description,
    Group,
    SurvivalCurve,
)
from fedquantile.disclosure.messages.fits import OutcomeScale
from fedquantile.disclosure.rules import count_people, usual_value
from fedquantile.disclosure.screen import ScreenedRows
from fedquantile.study.column import Column
from fedquantile.study.study import Study
from fedquantile.tables.design import Design

_BINS = 384  # of a number's grid; one more at each end holds the rest
_FARTHEST = 1e5  # steps from the centre
_QUARTILES = np.array([0.25, 0.5, 0.75])
_TIMES_AT_RISK = 6


def described_columns(study: Study) -> list[Column]:
    """In the order of Table 1."""
    event = [Column(study.event, "categorical", EVENT_LEVELS)] if study.event else []
    return [*study.columns, study.outcome_column, *event]


def grid_of(scale: OutcomeScale, *, from_zero: bool = False) -> tuple[float, float]:
    """A centre and the bins' mean width. That of a time is round, for the curves' sake."""
    span = scale.mean + 2.5 * scale.spread if from_zero else 6 * scale.spread
    least = (span if span > 0 else 2 * max(abs(scale.mean), 1)) / _BINS
    power = 10.0 ** math.floor(math.log10(least))
    digits = (1, 2, 5, 10) if from_zero else range(1, 11)
    step = next(digit * power for digit in digits if digit * power >= least)
    return (_BINS // 2 if from_zero else round(scale.mean / step)) * step, step


def _edges(centre: float, step: float, *, even: bool) -> Floats:
    """Bins widen away from zero, since a long tail makes the SD far larger than the quartiles."""
    edges = centre + step * (np.arange(_BINS + 1) - _BINS // 2 - 0.5)
    return edges if even else np.linspace(np.cbrt(edges[0]), np.cbrt(edges[-1]), _BINS + 1) ** 3


class Census:
    """The layout of the counts and the figures, which the study and the roster fix."""

    def __init__(self, study: Study | None, sets: int) -> None:
        self._study, self._sets = study, sets
        self._columns = described_columns(study) if study else []
        listed = (c for c in self._columns if study and c.name in study.exposures)
        self._exposures = [c for c in listed if len(c.levels) <= MAX_EXPOSURE_LEVELS]
        # An exposure's last group is the rows that are in none of the others.
        self._groups = [("", "")] + [
            (c.name, level) for c in self._exposures for level in (*(c.levels or ("0", "1")), "")
        ]
        self._pairs = [
            (g, h)
            for g, h in combinations(range(1, len(self._groups)), 2)
            if self._groups[g][0] != self._groups[h][0]
        ]

    def counts(self, data: ScreenedRows, sets: Sequence[tuple[int, int]]) -> Floats:
        """The people behind each figure. `sets` has the site's rows and people in each set."""
        groups = self._members(data)
        known = [np.ones(len(data), bool), *(~np.isnan(values) for values in self._values(data))]
        cells = [group & seen for group in groups for seen in known] + [
            groups[g] & groups[h] for g, h in self._pairs
        ]
        return np.array(
            [count_people(cell, data.groups) for cell in cells] + [people for _, people in sets],
            float,
        )

    def allowed(self, counts: Floats, min_cell: int) -> tuple[Bools, Bools]:
        """Which figures of each group, and of each set, leave no few people by subtraction."""
        safe = (counts == 0) | (counts >= min_cell)
        cells, pairs, sets = np.split(
            safe, np.cumsum([len(self._groups) * (1 + len(self._columns)), len(self._pairs)])
        )
        cells, names = (
            cells.reshape(len(self._groups), -1),
            np.array([name for name, _ in self._groups]),
        )
        for name in dict.fromkeys(names):
            apart = all(
                ok for ok, (_, h) in zip(pairs, self._pairs, strict=True) if names[h] == name
            )
            cells[names == name] = cells[names == name].all(axis=0) & cells[0] & apart
        return cells & cells[:, :1], sets

    def figures(
        self,
        data: ScreenedRows,
        sets: Sequence[tuple[int, int]],
        grids: Mapping[str, tuple[float, float]],
        allowed: tuple[Bools, Bools],
        alone: Collection[str],
    ) -> Floats:
        """A site's part of the totals. A column that it holds `alone` has no histogram."""
        parts: list[Any] = [np.ravel(np.reshape(sets, (-1, 2)) * allowed[1][:, None])]
        values, held, members = self._values(data), {*data.table.names}, self._members(data)
        # With no histogram, only the site can tell that a mean would rest on a few people.
        withheld = {
            column.name
            for column, own in zip(self._columns, values, strict=True)
            if column.name in alone
            and not column.levels
            and any(_few_differ(data, own, group) for group in members)
        }
        for group, given in zip(members, allowed[0], strict=True):
            parts.append(np.array([group.sum(), count_people(group, data.groups)]) * given[0])
            for j, (column, own) in enumerate(zip(self._columns, values, strict=True)):
                at = group & ~np.isnan(own) & given[1 + j]
                holds = column.name in held or self._study is None or j >= len(self._study.columns)
                weights, empty = (
                    data.weights[at],
                    (group & np.isnan(own)).sum() * holds * given[1 + j],
                )
                parts.append([at.sum(), empty, weights.sum()])
                if column.levels:
                    parts += [
                        np.bincount(own[at].astype(int), w, len(column.levels))
                        for w in (None, weights)
                    ]
                    continue
                centre, step = grids.get(column.name, (0.0, 1.0))
                # Bounded, or a refusal for overflow would tell of the values.
                places = np.clip((own[at] - centre) / step, -_FARTHEST, _FARTHEST)
                # A lone person's exact weight in two histograms would link their two values.
                blur = (
                    data.noise.of("histogram", j).weights(data.people)[at] if data.weighted else 1
                )
                in_bins = weights * blur * (column.name not in alone)
                edges = _edges(centre, step, even=self._is_time(column))
                bins = np.searchsorted(edges, own[at], side="right")
                if column.name in withheld:
                    places = np.full(len(places), _FARTHEST)  # read as wild values, with no mean
                parts += [
                    [
                        weights @ places,
                        weights @ np.square(places),
                        np.count_nonzero(own[at] % 1),
                        np.sum(np.abs(places) == _FARTHEST),
                        count_people(at & (own != 0), data.groups),
                    ],
                    np.bincount(bins, in_bins, _BINS + 2),
                ]
                if self._is_time(column) and data.event is not None:
                    parts.append(np.bincount(bins, in_bins * data.event[at], _BINS + 2))
        return np.concatenate(parts, dtype=float)

    def size(self) -> int:
        each = (
            3 + (2 * len(c.levels) or 5 + (_BINS + 2) * (1 + self._is_time(c)))
            for c in self._columns
        )
        return 2 * self._sets + len(self._groups) * (2 + sum(each))

    def read(
        self, totals: Floats, grids: Mapping[str, tuple[float, float]], min_cell: int
    ) -> tuple[Description | None, Ints]:
        """Table 1 without its small counts; and each set's rows and people, or 0 if not given."""
        position, curves, few = 0, [], set()
        found: list[tuple[str, str, int, int, dict[str, Described]]] = []

        def take(count: int) -> Floats:
            nonlocal position
            position += count
            return totals[position - count : position]

        sets, weighted = (
            np.rint(take(2 * self._sets)).astype(int).reshape(-1, 2),
            bool(self._study and self._study.weight),
        )
        for exposure, level in self._groups:
            (rows, people), described = np.rint(take(2)).astype(int).tolist(), {}
            for column in self._columns:
                known, empty, weight = take(3)
                if column.levels:
                    fields = _of_levels(
                        column.levels,
                        take(len(column.levels)),
                        take(len(column.levels)),
                        min_cell,
                        weighted,
                    )
                else:
                    sums, histogram, grid = (
                        take(5),
                        take(_BINS + 2),
                        grids.get(column.name, (0.0, 1.0)),
                    )
                    fields = {}
                    if known > 0.5:
                        edges = _edges(*grid, even=self._is_time(column))
                        fields = _moments(sums, weight, *grid)
                        others = known * (1 - histogram.max() / (histogram.sum() or 1))
                        varies = fields.get("spread", 0) > 1e-4 * grid[1]
                        if varies and min(others, sums[4]) < min_cell - 0.5:
                            few.add((exposure, column.name))
                        fields["centiles"] = _quartiles(histogram, edges, whole=sums[2] < 0.5)
                    events = take(_BINS + 2) if self._is_time(column) else None
                    if events is not None and known > 0.5 and (level or not exposure):
                        curves.append(
                            _curve(
                                exposure,
                                level,
                                histogram * known / weight,
                                events * known / weight,
                                grid,
                                min_cell,
                            )
                        )
                if known > 0.5 and column.name != exposure:
                    described[column.name] = Described(
                        empty=round(empty),
                        known=round(known),
                        weight=float(weight) if weighted else None,
                        **fields,
                    )
            found.append((exposure, level, rows, people, described))
        groups = []
        for exposure, level, rows, people, described in found:
            # If all but a few share a value, a mean and SD give theirs. So would the other groups'.
            for name in described.keys() & {name for within, name in few if within == exposure}:
                described[name] = replace(described[name], mean=None, spread=None)
            if self._study is not None and rows:
                outcome, event = (
                    described.pop(self._study.outcome, Described()),
                    described.pop(
                        str(self._study.event), Described() if self._study.event else None
                    ),
                )
                groups.append(
                    Group(
                        exposure=exposure,
                        level=level,
                        rows=rows,
                        people=people,
                        outcome=outcome,
                        event=event,
                        columns=described,
                    )
                )
        # A number is an exposure with groups only if it is always 0 or 1.
        other = {
            g.exposure
            for g in groups
            if g.exposure
            and not g.level
            and not next(c.levels for c in self._exposures if c.name == g.exposure)
        }
        groups = [g for g in groups if g.exposure not in other and (g.level or not g.exposure)]
        return Description(
            tuple(groups), tuple(c for c in curves if c.exposure not in other)
        ) if groups else None, sets

    def _is_time(self, column: Column) -> bool:
        return bool(self._study and self._study.event and column.name == self._study.outcome)

    def _members(self, data: ScreenedRows) -> list[Bools]:
        groups = [np.ones(len(data), bool)]
        for column in self._exposures:
            none = np.zeros(len(data), bool)
            split = exposure_groups(data, column) or dict.fromkeys(
                column.levels or ("0", "1"), none
            )
            groups += [*split.values(), ~np.any([*split.values()], axis=0)]
        return groups

    def _values(self, data: ScreenedRows) -> list[Floats]:
        """Each column's cells, as they were given; a level is its position in the study's list."""
        if self._study is None:
            return []
        values = []
        for column in self._study.columns:
            held = data.observed.select([column.name])
            cells = (
                Design([column]).conformed(held).values[0]
                if held.columns
                else np.full(len(data), np.nan)
            )
            values.append(np.where(cells < 0, np.nan, cells) if column.levels else cells)
        y = data.with_classes(self._study.classes).y
        values.append(np.where(y < 0, np.nan, y) if self._study.classes else y)
        return values + ([] if data.event is None else [data.event.astype(float)])


def _few_differ(data: ScreenedRows, values: Floats, group: Bools) -> bool:
    at = group & ~np.isnan(values)
    if len(np.unique(values[at])) < 2:
        return False
    return usual_value(values[at], data.policy.min_cell, data.people[at]) is not None


def _of_levels(
    levels: Sequence[str], counts: Floats, weights: Floats, min_cell: int, weighted: bool
) -> dict[str, Any]:
    shown = [j for j, count in enumerate(np.rint(counts)) if not 0 < count < min_cell]
    return {
        "counts": {levels[j]: round(counts[j]) for j in shown},
        "weights": {levels[j]: max(float(weights[j]), 0) for j in shown if weighted},
    }


def _moments(sums: Floats, weight: float, centre: float, step: float) -> dict[str, Any]:
    if sums[3] > 0.5:  # a wild value was cut off
        return {}
    mean, square = sums[:2] / weight
    spread = step * np.sqrt(max(square - mean**2, 0))
    return {"mean": float(centre + step * mean), "spread": float(spread)}


def _quartiles(histogram: Floats, edges: Floats, *, whole: bool) -> tuple[float, ...]:
    shares, found = np.cumsum(histogram) / max(histogram.sum(), 1e-9), []
    for quartile, j in zip(_QUARTILES, np.searchsorted(shares, _QUARTILES - 1e-9), strict=True):
        if not 0 < j <= _BINS:
            return ()
        low, high = edges[j - 1 : j + 1].tolist()
        value = np.interp(quartile, shares[j - 1 : j + 1], [low, high])
        if histogram[j] > 3 * min(histogram[j - 1], histogram[j + 1]):
            # A heap or a floor is one value, most likely the roundest in its bin.
            roundings = (round((low + high) / 2, places) for places in range(-99, 99))
            value = next((one for one in roundings if low <= one < high), value)
        if whole:
            value = np.clip(np.rint(value), np.ceil(low), np.ceil(high) - 1)
        found.append(float(f"{value:z.12g}"))
    return tuple(found)


def _curve(
    exposure: str,
    level: str,
    ended: Floats,
    events: Floats,
    grid: tuple[float, float],
    min_cell: int,
) -> SurvivalCurve:
    """Kaplan and Meier's, at times so far apart that no step is that of a few people."""
    times = grid[0] + grid[1] * (np.arange(len(ended)) - _BINS // 2 - 1)
    at_risk = ended[::-1].cumsum()[::-1]
    surviving = np.cumprod(1 - np.clip(events / np.maximum(at_risk, 1e-9), 0, 1))
    # Beyond a tenth at risk, one long step would stand for a curve that is hardly known.
    followed = np.flatnonzero(at_risk[:-1] >= max(min_cell, at_risk[0] / 10) - 1e-6)
    last, so_far, kept = int(followed.max(initial=0)), np.cumsum(events), [0]
    for j in range(1, last):
        if min(so_far[j] - so_far[kept[-1]], so_far[last] - so_far[j]) >= min_cell - 1e-6:
            kept.append(j)
    kept = [*kept[1:], last] if so_far[last] >= min_cell - 1e-6 else []
    every = next(n for n in (1, 2, 5, 10, 20, 30, 50, 100) if n * _TIMES_AT_RISK >= last - 1)
    shown = {f"{times[j]:.12g}": round(at_risk[j]) for j in range(1, last + 1, every)}
    return SurvivalCurve(
        exposure,
        level,
        tuple(float(f"{t:.12g}") for t in times[kept]),
        tuple(surviving[kept].tolist()),
        shown,
    )
