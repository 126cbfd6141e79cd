"""A fitted conformal predictor at work on new rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace as replace_fields
from scipy.special import expit, logit

from fedquantile.arrays import Floats, Ints
from fedquantile.conformal.calibrators import Batch, GroupLimits, Residuals, Scores, Sets
from fedquantile.conformal.curves import curve_of_table
from fedquantile.conformal.drift import working_levels
from fedquantile.conformal.kept import LabelledRows, PrivateRows
from fedquantile.conformal.outcomes import Classification, OutcomeKind, Regression, new_rows
from fedquantile.conformal.ranks import rows_needed
from fedquantile.conformal.scores import IntervalRule, SetRule
from fedquantile.conformal.state import Calibration, PredictorState
from fedquantile.errors import CalibrationWarning, DataWarning, InputError, StepError, quoted
from fedquantile.notes import either, warn
from fedquantile.study.column import Column
from fedquantile.study.names import match_levels, named
from fedquantile.tables.design import Design
from fedquantile.tables.rows import UNKNOWN, Predictions, Rows
from fedquantile.tables.table import Table, factorize

_BATCH_ROWS = 8192
FEWEST_IN_CELL = 3  # a rarer level, which may be a name, must not reach the predictor's file
_MOST_VALUES = 50


@dataclass(frozen=True)
class FittedPredictor:
    """The saved state, with the objects that are not saved."""

    state: PredictorState
    score: Any
    estimator: Any
    private: PrivateRows | None = None

    @cached_property
    def kind(self) -> OutcomeKind:
        state = self.state
        if state.labels:
            return Classification(self.score, state.labels, state.ordered_labels)
        return Regression(self.score, (float(state.bounds[0]), float(state.bounds[1])))

    @cached_property
    def rule(self) -> Any:
        if self.state.labels:
            return SetRule(self.score)
        return IntervalRule(self.score, self.kind.bounds, self.state.nonnegative)

    def changed(self, **fields: Any) -> "FittedPredictor":
        """With other values in its state."""
        return replace(self, state=replace_fields(self.state, **fields))

    def kept(self, wanted: str) -> tuple[PrivateRows, LabelledRows, Rows]:
        """The site's labelled rows, which something that is `wanted` needs."""
        state, private = self.state, self.private
        if private is None or (kept := private.labelled) is None:
            raise StepError(
                f"{wanted} needs the site's rows, which this predictor does not hold. A pickle or "
                "a copy never does, nor a file of an earlier release. Load a saved predictor that "
                "has its .private-rows file beside it, or "
                f"{either('call fit_conformalize', 'personalize')} again."
            )
        rows = kept.rows(self.kind.task, state.given, self.kind.classes)
        label_type = type(state.labels[0]) if state.labels else str
        return private, kept, replace(rows, study=state.whole_study, label_type=label_type)

    def storable(self, rows: Rows) -> Rows:
        """With only the columns that are used, and any predictions in the order of the classes."""
        given = rows.predictions and self.kind.arranged(rows.predictions)
        return replace(
            rows,
            table=rows.table.select(column.name for column in self.state.columns),
            predictions=given and Predictions(given.values, names=self.kind.classes or None),
        )

    def read(self, X: Any, y: Any, predictions: Any, **roles: Any) -> Rows:
        """New rows, typed as the fitting rows were. `roles` go to `make_rows`."""
        if isinstance(X, Rows):
            return X
        state = self.state
        if state.probe and not state.probe.fits(self.estimator, self.kind.task):
            raise InputError(
                "The estimator has changed since this predictor was fitted around it, which voids "
                "the guarantee. Call fit_conformalize again, on rows that it has not seen."
            )
        fitted = state.extents if y is UNKNOWN else None
        new = Design(state.columns).read(X, state.given, study=state.whole_study, fitted=fitted)
        rows = new_rows(
            self.kind, state.uses, self.estimator, X, y, predictions, table=new.table, **roles
        )
        # A user's model has seen the cells as they were.
        invalid = new.other_units if state.uses == "own" else new.emptied
        if y is UNKNOWN and invalid.any():
            text = (
                f"{invalid.sum():,} rows get the whole range, since such cells leave no guarantee."
            )
            warn(CalibrationWarning, text)
            return replace(rows, invalid=invalid)
        return rows

    def predictions(self, new: Rows) -> Floats:
        """The points, or the classes' probabilities."""
        labels = len(self.state.labels)
        values = np.empty((len(new), labels) if labels else len(new))
        for at, batch in self.batches(new, np.arange(len(new))):
            shown = self._shown(batch)
            values[at] = shown.values if labels else self.rule.point(shown)
        return _unless_invalid(new, values)

    def regions(self, new: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Each row's point, or position of its likeliest class, and its region at each level."""
        state, labels = self.state, len(self.state.labels)
        whole = True if labels else state.bounds[:, None]
        points = np.empty(len(new), np.int64 if labels else float)
        regions = np.full((len(new), labels or 2, len(state.confidence_levels)), whole)
        for cell, at, batch in self._by_cell(new, warns=True):
            points[at] = self.rule.point(self._shown(batch))
            if cell >= 0:
                regions[at] = state.calibrator.regions(batch, self.rule, self._limits[cell])
        if new.invalid is not None:
            regions[new.invalid] = whole
        return points if labels else _unless_invalid(new, points), regions

    def quantiles(self, new: Rows, wanted: Floats) -> Floats:
        """(rows, probabilities) of the predictive distribution."""
        result, calibrator = np.empty((len(new), len(wanted))), self._of_intervals
        for cell, at, batch in self._by_cell(new):
            values = curve_of_table(self._table(cell), 1).inverse(logit(wanted)[:, None])
            values = np.broadcast_to(values, (len(wanted), len(at)))
            result[at] = np.clip(calibrator.outcomes(batch, self.rule, values), *self._support).T
        order = np.argsort(wanted)
        result[:, order] = np.maximum.accumulate(result[:, order], axis=1)  # against rounding
        return _unless_invalid(new, result)

    def cdf(self, new: Rows) -> Floats:
        """The predictive probability of an outcome no greater than each row's; NaN without one."""
        y, result = np.nan_to_num(new.y), np.empty(len(new))
        for cell, at, batch in self._by_cell(new):
            curve = curve_of_table(self._table(cell), len(at))
            result[at] = expit(
                curve.at(self._of_intervals.standard(batch, self.rule, y[at])[None])[0]
            )
        low, high = self._support
        result = np.where(y < low, 0, np.where(y < high, result, 1))
        return _unless_invalid(new, np.where(new.has_outcome, result, np.nan))

    def warn_of_odd_cells(self, table: Table) -> None:
        known = {c.name: c.levels for c in self.state.columns}
        for column, codes in zip(table.columns, table.values, strict=True):
            listed = known.get(column.name, column.levels)
            new = [j for j, level in enumerate(column.levels) if level not in listed]
            if new and column.name not in self.state.open_ended:
                warn(
                    DataWarning,
                    f"In {np.count_nonzero(np.isin(codes, new))} rows, column {column.name!r} has "
                    f"a level never seen in fitting: {quoted(column.levels[j] for j in new)}. "
                    "It counts as an empty cell.",
                )

    def batches(self, new: Rows, positions: Ints) -> Iterator[tuple[Ints, Batch]]:
        for start in range(0, len(positions), _BATCH_ROWS):
            at = positions[start : start + _BATCH_ROWS]
            rows = new if len(at) == len(new) else new.take(at)
            output = self.state.predictor.at(rows)
            yield at, Batch(rows, output.predictions, output)

    def _shown(self, batch: Batch) -> Predictions:
        """A user's fitted model stays the one that predicts, whatever corrects it for the sets."""
        own = self.state.uses == "own" or self.state.trains
        return batch.predicted if own else batch.rows.predicted

    @property
    def _calibration(self) -> Calibration:
        assert self.state.calibration is not None
        return self.state.calibration

    @property
    def _of_intervals(self) -> Residuals | Scores:
        assert not isinstance(self.state.calibrator, Sets)
        return self.state.calibrator

    @property
    def _support(self) -> tuple[float, float]:
        low, high = self.state.bounds
        return (max(low, 0) if self._calibration.nonnegative else low), high

    def _by_cell(self, new: Rows, warns: bool = False) -> Iterator[tuple[int, Ints, Batch]]:
        calibration = self._calibration
        listed = [cell.level for cell in calibration.cells]
        cells = cells_of(new.table, calibration.column, listed)
        if warns and (count := np.count_nonzero(cells < 0)):
            needed = rows_needed(min(self.state.confidence_levels), calibration.assurance)
            warn(
                CalibrationWarning,
                f"{count} rows get the whole range, since their level of {calibration.column!r} "
                f"had fewer than the {max(needed, FEWEST_IN_CELL)} calibration rows that it needs.",
            )
        for cell in np.unique(cells).tolist():
            for at, batch in self.batches(new, np.flatnonzero(cells == cell)):
                yield cell, at, batch

    def _table(self, cell: int) -> Floats:
        calibration = self._calibration
        if calibration.censoring:
            raise StepError(
                "Censored times have bounds, but no predictive distribution. Fit their quantiles "
                "with FederatedQuantileRegressor, or combine."
            )
        if calibration.table is None:
            raise StepError(
                f"This predictor, with the score {self.state.score!r}, has no predictive "
                "distribution. Personalize or conformalize again, with the score 'signed'."
            )
        own = calibration.cells[cell].table if cell >= 0 else None
        return calibration.table if own is None else own

    @cached_property
    def _limits(self) -> list[GroupLimits]:
        found, private = self._calibration, self.private
        rows = private.exact if private and self.state.has_exact_limits else None
        fewest = min((cell.units for cell in found.cells), default=0)
        levels = working_levels(self.state.confidence_levels, found.drift, fewest)
        return [
            GroupLimits(
                cell.limits,
                cell.floors,
                levels,
                found.full,
                bool(found.censoring),
                rows and rows.of_group(j),
            )
            for j, cell in enumerate(found.cells)
        ]


def _unless_invalid(new: Rows, values: Floats) -> Floats:
    if new.invalid is not None:
        values[new.invalid] = np.nan
    return values


def column_for(name: str, columns: Sequence[Column], table: Table) -> str:
    """The fitted column that `coverage_by` names, if it can part these rows into groups."""
    names = [column.name for column in columns]
    if not (found := named(names, name)):
        raise InputError(
            f"coverage_by is {name!r}, but the fitted columns are: {quoted(names) or 'none'}. "
            "Name a column of X whose levels repeat, and set coverage_by before fit."
        )
    column = columns[found[0]]
    if not column.levels and (count := len(levels_in(table, column.name)[1]) - 1) > _MOST_VALUES:
        raise InputError(
            f"coverage_by is {name!r}, which holds {count} different numbers. Cut it into a few "
            "bands first, as a further column."
        )
    return column.name


def levels_in(table: Table, name: str | None) -> tuple[Ints, list[str | None]]:
    """Each row's position in the column's levels. The last is None, for an empty cell."""
    if name is None or not (found := named(table.names, name)):
        return np.zeros(table.n_rows, np.int64), [None]
    codes, levels = table.values[found[0]], table.columns[found[0]].levels
    if not levels:
        codes, levels = factorize(pd.Series(codes))
    return codes % (len(levels) + 1), [*levels, None]


def cells_of(table: Table, name: str | None, listed: Sequence[str | None]) -> Ints:
    """Each row's position in `listed`, or −1."""
    codes, levels = levels_in(table, name)
    texts = [level for level in listed if level is not None]
    places = [*match_levels(map(str, levels[:-1]), texts), len(texts) if None in listed else -1]
    result: Ints = np.array(places)[codes]
    return result
