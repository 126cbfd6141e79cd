"""A fitted conformal predictor at work: calibrating it, and its regions for new rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedquantile.arrays import Ints
from fedquantile.conformal.curves import Curve
from fedquantile.conformal.localizer import Localizer
from fedquantile.conformal.ranks import group_thresholds, rows_needed, thresholds
from fedquantile.conformal.rules import IntervalRule, Predicted, Rule
from fedquantile.errors import CalibrationWarning, DataWarning, InputError, quoted
from fedquantile.estimators.personalized.fitting import Notes
from fedquantile.estimators.personalized.predictions import Task, given_predictions
from fedquantile.estimators.personalized.state import Calibration, State
from fedquantile.schema.names import column_key
from fedquantile.schema.table import Table, as_table, to_pandas

_CHUNK_ROWS = 8_192
_STACK_ROWS = 4 * _CHUNK_ROWS


class NewRows(NamedTuple):
    """Rows after fitting, with the user's predictions unless the library makes its own."""

    table: Table
    given: Predicted | None


class _Chunk(NamedTuple):
    rows: slice
    predicted: Predicted
    curve: Curve | None


@dataclass(frozen=True)
class Predictor:
    """The saved state, with the objects that compute it."""

    state: State
    task: Task
    rule: Rule
    localizer: Localizer | None
    estimator: Any

    def read(self, X: Any, predictions: Any) -> NewRows:
        """Type new rows as the fitting rows were typed."""
        state, frame = self.state, to_pandas(X)
        if not isinstance(frame, pd.DataFrame):
            frame = _named(frame, state.given)
        table = as_table(frame, like=state.columns)
        present = set(map(column_key, table.given))
        if absent := [c.name for c in state.columns if column_key(c.name) not in present]:
            raise InputError(
                f"X lacks {quoted(absent)}, which the fitting rows had. Add those columns; "
                "their cells may be empty."
            )
        given = given_predictions(
            self.task, state.uses, self.estimator, X, predictions, table.n_rows
        )
        return NewRows(table, given)

    def calibrate(
        self, new: NewRows, y: Any, groups: Ints | None, levels: tuple[float, ...], notes: Notes
    ) -> Calibration:
        """The thresholds from these rows, whose outcomes `y` are as `Task.outcomes` gives them."""
        if not len(y):
            raise InputError("There are no calibration rows. Give some that fit has not seen.")
        if self.state.labels and (unknown := np.count_nonzero(y < 0)):
            notes.add(
                CalibrationWarning,
                f"{unknown} calibration rows have a label that is not among the classes. They "
                "score infinity, which enlarges the sets. List every label in classes=.",
            )
        values = np.empty(len(y))
        for rows, predicted, curve in self._chunks(new):
            values[rows] = self.rule.conformity(curve, y[rows], predicted)
        count = len(y) if groups is None else int(groups.max()) + 1
        if groups is None or count == len(y):
            limits, units = thresholds(values, levels), "rows"
        else:
            limits, units = group_thresholds(values, groups, levels), "groups"
        whole = "Every set holds all labels" if self.state.labels else "Intervals are unbounded"
        for level in levels:
            if count < rows_needed(level):
                notes.add(
                    CalibrationWarning,
                    f"Confidence level {level} needs at least {rows_needed(level)} calibration "
                    f"{units}, but there are {count}. {whole} at that level.",
                )
        return Calibration(limits, len(y), count if count < len(y) else None, notes.texts)

    def regions(self, new: NewRows, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's point, or position of its likeliest class, and its region at each limit."""
        n, intervals = new.table.n_rows, isinstance(self.rule, IntervalRule)
        points = np.empty(n, float if intervals else np.int64)
        shape = (n, len(self.state.labels) or 2, len(limits))
        regions = np.empty(shape, float if intervals else bool)
        for rows, predicted, curve in self._chunks(new, curves=bool(len(limits))):
            points[rows] = self.rule.point(predicted)
            regions[rows] = self.rule.regions(curve, limits, predicted)
        return points, regions

    def note_unseen_levels(self, table: Table, notes: Notes) -> None:
        known = {c.name: c.levels for c in self.state.columns}
        for column, codes in zip(table.columns, table.values, strict=True):
            new = [j for j, level in enumerate(column.levels) if level not in known[column.name]]
            if new and column.name not in self.state.open_ended:
                notes.add(
                    DataWarning,
                    f"In {np.count_nonzero(np.isin(codes, new))} rows, column {column.name!r} has "
                    f"a level never seen in fitting: {quoted(column.levels[j] for j in new)}. "
                    "It counts as an empty cell.",
                )

    def _chunks(self, new: NewRows, curves: bool = True) -> Iterator[_Chunk]:
        for first in range(0, new.table.n_rows, _STACK_ROWS):
            block = slice(first, first + _STACK_ROWS)
            table = new.table.take(block)
            predicted = self._own(table) if new.given is None else new.given.take(block)
            for start in range(0, table.n_rows, _CHUNK_ROWS):
                rows = slice(start, min(start + _CHUNK_ROWS, table.n_rows))
                part, curve = predicted.take(rows), None
                if curves and self.localizer is not None:
                    curve = self.localizer.curve(table.take(rows), self.rule.hints(part))
                yield _Chunk(slice(first + rows.start, first + rows.stop), part, curve)

    def _own(self, table: Table) -> Predicted:
        assert self.state.stack is not None
        prediction = self.state.stack.predict(table)
        return Predicted(prediction.point, prediction.scale)


def _named(X: Any, names: tuple[str, ...]) -> pd.DataFrame:
    """An array's columns are those of the fitting rows, by position."""
    array = np.array(X, dtype=object) if isinstance(X, list | tuple) else X
    if not isinstance(array, np.ndarray) or array.ndim != 2 or array.shape[1] != len(names):
        raise InputError(
            f"X must be a frame, or an array of the {len(names)} columns of the fitting rows, but "
            f"it is a {type(X).__name__} of shape {np.shape(array)}."
        )
    return pd.DataFrame(array, columns=list(names), copy=False)
