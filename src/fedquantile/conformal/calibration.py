"""From calibration rows to a predictor's limits, overall or in each group of `coverage_by`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.conformal.cells import FEWEST_IN_CELL, cells_of, column_for, levels_in
from fedquantile.conformal.censored import (
    LEAST_FOLLOWED,
    CensoringModel,
    time_limits,
    weighted_lower,
)
from fedquantile.conformal.curves import tabulate
from fedquantile.conformal.full import (
    NOTICE,
    CalibrationRows,
    Tails,
    limits_without_rows,
    passing,
    ranked,
)
from fedquantile.conformal.learning import Models
from fedquantile.conformal.predicting import Chunk, FittedPredictor, cell_tails
from fedquantile.conformal.ranks import as_fraction, group_thresholds, rows_needed, thresholds
from fedquantile.conformal.rules import IntervalRule
from fedquantile.conformal.settings import Settings
from fedquantile.conformal.state import Calibration, Cell
from fedquantile.disclosure.codec import digest
from fedquantile.errors import CalibrationWarning, InputError
from fedquantile.notes import warn
from fedquantile.tables.rows import Rows
from fedquantile.tables.splits import one_of_each

_FEWEST_FOR_TABLE = 20  # rows that give a group its own distribution, or show that none is negative
_MOST_NAMED = 8


class Calibrated(NamedTuple):
    calibration: Calibration
    private: CalibrationRows | None


def calibrate(
    predictor: FittedPredictor, settings: Settings, rows: Rows, models: Models | None = None
) -> Calibrated:
    """With `models`, the rows are those after their pilot, and have entered their fit."""
    state, column = predictor.state, None
    if settings.coverage_by is not None and not settings.by_class:
        column = column_for(settings.coverage_by, state.columns, rows.table)
    if settings.assurance is not None and rows.n_people < len(rows):
        # The beta law is that of independent rows.
        rows = rows.take(one_of_each(rows.people, settings.seed))
        grouped = True
    else:
        grouped = rows.n_people < len(rows)
    work = _Work(predictor, settings, rows, models)
    listed = work.listed_levels(column)
    cells = cells_of(rows.table, column, listed)
    members = [np.flatnonzero(cells == j) for j in range(len(listed))]
    private = table = class_units = None
    upper = state.upper_bounds
    censored = upper is not None and (upper.censored or not np.all(rows.event))
    if state.labels:
        found = work.sets(members)
        if settings.by_class:
            class_units = np.array([work.units(rows.y == c) for c in range(len(state.labels))])
            work.warn_of_few("classes", zip(map(repr, state.labels), class_units, strict=True))
    elif censored:
        found, values = work.times(members), None
    else:
        found, values = work.intervals(members)
        table = None if values is None else tabulate(values)
        private = work.private_rows(cells)
    made = []
    for level, at, (limits, floors) in zip(listed, members, found, strict=True):
        own = table is not None and column is not None and len(at) >= _FEWEST_FOR_TABLE
        more = {"table": tabulate(values[at])} if own and values is not None else {}
        made.append(Cell(level=level, units=work.units(at), limits=limits, floors=floors, **more))
    enough = len(rows) + state.rows >= _FEWEST_FOR_TABLE
    calibration = Calibration(
        rows=len(rows),
        groups=rows.n_people if grouped else None,
        notes=(),
        cells=tuple(made),
        table=table,
        nonnegative=bool(state.nonnegative and enough and rows.y.min() >= 0),
        by=column or settings.coverage_by,
        assurance=settings.assurance,
        class_units=class_units,
        full=models is not None,
        censoring=settings.censoring if censored else None,
        private_rows=None if private is None else digest(private),
    )
    return Calibrated(calibration, private)


@dataclass(frozen=True)
class _Work:
    predictor: FittedPredictor
    settings: Settings
    rows: Rows
    models: Models | None

    def units(self, at: Ints | Bools) -> int:
        return len(np.unique(self.rows.people[at]))

    def listed_levels(self, column: str | None) -> list[str | None]:
        """The groups that have limits, with a warning for those that have too few rows."""
        if column is None:
            if not self.settings.by_class:
                self._warn_of_few_rows()
            return [None]
        codes, levels = levels_in(self.rows.table, column)
        counts = {level: self.units(codes == j) for j, level in enumerate(levels)}
        known = next(c.levels for c in self.predictor.state.columns if c.name == column)
        shown = dict.fromkeys(known, 0) | {k: n for k, n in counts.items() if n}
        names = (
            (
                "an empty cell"
                if k is None
                else repr(k)
                if k in known or n >= FEWEST_IN_CELL
                else "a rare level",
                n,
            )
            for k, n in shown.items()
        )
        self.warn_of_few(f"levels of {column!r}", names)
        needed = rows_needed(min(self.settings.confidence_levels), self.settings.assurance)
        return [level for level, count in counts.items() if count >= max(needed, FEWEST_IN_CELL)]

    def warn_of_few(self, what: str, counts: Iterable[tuple[str, int]]) -> None:
        counts = list(counts)
        result = "are in every set" if self.settings.by_class else "get the whole range"
        for level in self.settings.confidence_levels:
            needed = rows_needed(level, self.settings.assurance)
            if few := [f"{name} ({count})" for name, count in counts if count < needed]:
                more = f" and {len(few) - _MOST_NAMED} more" if len(few) > _MOST_NAMED else ""
                warn(
                    CalibrationWarning,
                    f"{self._needs(level)} in each group. These {what} have fewer, and {result} "
                    f"at that level: {', '.join(few[:_MOST_NAMED])}{more}.",
                )

    def intervals(self, members: list[Ints]) -> tuple[list[tuple[Floats, Floats]], Floats | None]:
        """Each cell's limits and floors, and the rows' standard values if they have any."""
        predictor, y, rule = self.predictor, self.rows.y, self.predictor.rule
        assert isinstance(rule, IntervalRule)
        if predictor.state.reads_layer:
            errors, spare = self._errors()
            return [self._layer_limits(errors, spare, at) for at in members], errors / np.sqrt(
                spare
            )
        values, standard = np.empty((2, len(y)))
        has_table = rule.two_sided or (predictor.localizer is None and rule.form.magnitude)
        for chunk in self._chunks():
            values[chunk.rows] = rule.conformity(chunk.curve, y[chunk.rows], chunk.predicted)
            standard[chunk.rows] = predictor.standard(chunk, y[chunk.rows]) if has_table else 0
        found = [(self._thresholds(values, at)[:, None], self._no_floors) for at in members]
        return found, standard if has_table else None

    def times(self, members: list[Ints]) -> list[tuple[Floats, Floats]]:
        """The same where some times are censored."""
        rows, state, settings = self.rows, self.predictor.state, self.settings
        upper, levels = state.upper_bounds, settings.confidence_levels
        assert upper is not None and rows.event is not None
        values, bounded = self._errors()[0], self.predictor.predictions(rows) <= upper.horizon
        lows = np.where(state.nonnegative & (rows.y < 0), -np.inf, values)
        highs = np.where(bounded, np.where(rows.event, values, np.inf), -np.inf)
        found = [
            time_limits(
                lows[at], highs[at], rows.people[at], upper.share, levels, settings.assurance
            )
            for at in members
        ]
        if settings.censoring == "independent":
            if rows.n_people < len(rows):
                raise InputError("censoring='independent' takes no groups of rows. Leave it out.")
            followed = CensoringModel(rows.table, rows.y, rows.event).followed(rows.y)
            weights = rows.event / followed.clip(LEAST_FOLLOWED)
            for at, limits in zip(members, found, strict=True):
                for level, pair in zip(levels, limits, strict=True):
                    missed = (1 - level) * (1 - upper.share / 2)
                    pair[0] = max(pair[0], weighted_lower(lows[at], weights[at], missed))
        floors = np.zeros(len(levels)) if state.nonnegative else self._no_floors
        return [(limits, floors) for limits in found]

    def sets(self, members: list[Ints]) -> list[tuple[Floats, Floats]]:
        """Each cell's thresholds for each class."""
        y, classes = self.rows.y, range(len(self.predictor.state.labels))
        values = np.empty((len(classes) if self.models else 1, len(y)))
        for chunk in self._chunks():
            for c in range(len(values)):
                every = self.predictor.class_values(chunk, c if self.models else None)
                values[c, chunk.rows] = every[np.arange(len(every)), y[chunk.rows]]
        values = np.where(y < 0, np.inf, values)
        if self.models is not None:
            # Had such a row been the new one, no set could have held its class.
            for c in self.models.lone_classes:
                values[np.ix_(np.arange(len(classes)) != c, y == c)] = np.inf
        found, by_class = [], self.settings.by_class
        values = np.broadcast_to(values, (len(classes), len(y)))
        for at in members:
            if by_class or self.models is not None:
                each = [
                    self._thresholds(values[c], at[y[at] == c] if by_class else at) for c in classes
                ]
            else:
                each = [self._thresholds(values[0], at)] * len(classes)
            found.append((np.column_stack(each), self._no_floors))
        if self.settings.coverage_by is None:
            self._warn_of_classes(values[y, np.arange(len(y))], found[0][0])
        return found

    def private_rows(self, cells: Ints) -> CalibrationRows | None:
        if self.models is None:
            return None
        ridge, own = self.models.last_layer.ridge, slice(self.models.pilot, None)
        pulls, negative = ridge.whitened[:, own].T @ ridge.root, self.rows.y < 0
        return CalibrationRows(NOTICE, ridge.root, pulls, *self._errors(), cells, negative)

    def _chunks(self) -> Iterable[Chunk]:
        every = np.arange(len(self.rows))
        if (models := self.models) is None:
            return self.predictor.chunks(self.rows, every)
        assert models.log_odds is not None
        own = slice(models.pilot, None)
        return [Chunk(every, models.rows.predicted.take(own), log_odds=models.log_odds[:, own])]

    def _errors(self) -> tuple[Floats, Floats]:
        """Of a layer, with one less each row's leverage."""
        if (models := self.models) is not None:
            ridge = models.last_layer.ridge
            return ridge.errors[models.pilot :], ridge.spare[models.pilot :]
        errors = np.empty(len(self.rows))
        for chunk in self._chunks():
            errors[chunk.rows] = self.predictor.standard(chunk, self.rows.y[chunk.rows])
        return errors, np.ones(len(errors))

    def _layer_limits(self, errors: Floats, spare: Floats, at: Ints) -> tuple[Floats, Floats]:
        units, negative = self.units(at), self.rows.y[at] < 0
        by_level = cell_tails(self.predictor.state, units, negative, self.settings.assurance)
        limits = []
        for level, tails in zip(self.settings.confidence_levels, by_level, strict=True):
            if self.models is not None:
                limits.append(limits_without_rows(errors[at], spare[at], tails).ravel())
                continue
            ends = passing(errors[at], spare[at], [spare[at]], tails)
            whole = units == len(at)
            limits.append(
                ranked(*ends, tails) if whole else self._of_groups(ends, at, level, tails)
            )
        return np.array(limits), np.array([tails.floor for tails in by_level])

    def _of_groups(
        self, ends: tuple[Floats, Floats], at: Ints, level: float, tails: Tails
    ) -> Floats:
        share = level if tails.shift is not None else (1 + as_fraction(level)) / 2
        groups = np.unique(self.rows.people[at], return_inverse=True)[1]
        low, high = (group_thresholds(one, groups, [share])[0] for one in (-ends[0], ends[1]))
        return np.array([-low, high])

    def _thresholds(self, values: Floats, at: Ints) -> Floats:
        levels, groups = self.settings.confidence_levels, self.rows.people[at]
        if self.units(at) == len(at):
            return thresholds(values[at], levels, self.settings.assurance)
        return group_thresholds(values[at], np.unique(groups, return_inverse=True)[1], levels)

    @property
    def _no_floors(self) -> Floats:
        return np.full(len(self.settings.confidence_levels), -np.inf)

    def _needs(self, level: float) -> str:
        assurance = self.settings.assurance
        units = "rows" if self.rows.n_people == len(self.rows) else "groups"
        return (
            f"Confidence level {level}{f' with assurance {assurance}' if assurance else ''} needs "
            f"at least {rows_needed(level, assurance)} calibration {units}"
        )

    def _warn_of_few_rows(self) -> None:
        labels, count = self.predictor.state.labels, self.rows.n_people
        whole = "Every set holds all labels" if labels else "Intervals are unbounded"
        for level in self.settings.confidence_levels:
            if count < rows_needed(level, self.settings.assurance):
                text = f"{self._needs(level)}, but there are {count}. {whole} at that level."
                warn(CalibrationWarning, text)

    def _warn_of_classes(self, values: Floats, limits: Floats) -> None:
        """Name each class whose calibration rows are covered far less often than the level."""
        levels, y = self.settings.confidence_levels, self.rows.y
        level, found = max(levels), []
        for c, label in enumerate(self.predictor.state.labels):
            hits = values[y == c] <= limits[levels.index(level), c]
            count = int(hits.sum())
            if count < (level - 0.25) * len(hits) and bdtr(count, len(hits), level) < 0.002:
                found.append(f"{label!r} in {count} of its {len(hits)} calibration rows")
        if found:
            warn(
                CalibrationWarning,
                f"Coverage of {level} holds over all classes together, but the sets hold "
                f"{'; '.join(found[:_MOST_NAMED])}. To guarantee it for each class, set "
                "coverage_by='class' (--coverage-by class).",
            )
