"""A fitted conformal predictor at work: calibrating it, and its regions for new rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.conformal.outcomes import OutcomeKind, new_rows
from fedquantile.conformal.ranks import group_thresholds, rows_needed, thresholds
from fedquantile.conformal.rules import IntervalRule, Rule
from fedquantile.conformal.score_model.curves import Curve
from fedquantile.conformal.score_model.localizer import Localizer
from fedquantile.conformal.state import PredictorState
from fedquantile.data.design import Design
from fedquantile.data.rows import Predictions, Rows
from fedquantile.data.table import Table
from fedquantile.errors import CalibrationWarning, DataWarning, quoted
from fedquantile.notes import warn

_CHUNK_ROWS = 8_192
_STACK_ROWS = 4 * _CHUNK_ROWS


class _Chunk(NamedTuple):
    rows: slice
    predicted: Predictions
    curve: Curve | None


@dataclass(frozen=True)
class FittedPredictor:
    """The saved state, with the objects that compute it."""

    state: PredictorState
    kind: OutcomeKind
    rule: Rule
    localizer: Localizer | None
    estimator: Any

    def read(self, X: Any, y: Any, predictions: Any, **roles: Any) -> Rows:
        """New rows, typed as the fitting rows were. `roles` go to `make_rows`."""
        if isinstance(X, Rows):
            return X
        state = self.state
        table = Design(state.columns).read(X, state.given)
        return new_rows(
            self.kind, state.uses, self.estimator, X, y, predictions, table=table, **roles
        )

    def thresholds(self, new: Rows, confidence_levels: tuple[float, ...]) -> Floats:
        """From calibration rows as `calibration_rows` gives them."""
        y, groups, count, levels = new.y, new.groups, new.n_units, confidence_levels
        values = np.empty(len(y))
        for rows, predicted, curve in self._chunks(new):
            values[rows] = self.rule.conformity(curve, y[rows], predicted)
        if groups is None or count == len(y):
            limits, units = thresholds(values, levels), "rows"
        else:
            limits, units = group_thresholds(values, groups, levels), "groups"
        whole = "Every set holds all labels" if self.state.labels else "Intervals are unbounded"
        for level in levels:
            if count < rows_needed(level):
                warn(
                    CalibrationWarning,
                    f"Confidence level {level} needs at least {rows_needed(level)} calibration "
                    f"{units}, but there are {count}. {whole} at that level.",
                )
        return limits

    def regions(self, new: Rows, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's point, or position of its likeliest class, and its region at each limit."""
        n, intervals = len(new), isinstance(self.rule, IntervalRule)
        points = np.empty(n, float if intervals else np.int64)
        shape = (n, len(self.state.labels) or 2, len(limits))
        regions = np.empty(shape, float if intervals else bool)
        for rows, predicted, curve in self._chunks(new, curves=bool(len(limits))):
            points[rows] = self.rule.point(predicted)
            regions[rows] = self.rule.regions(curve, limits, predicted)
        return points, regions

    def note_unseen_levels(self, table: Table) -> None:
        known = {c.name: c.levels for c in self.state.columns}
        for column, codes in zip(table.columns, table.values, strict=True):
            new = [j for j, level in enumerate(column.levels) if level not in known[column.name]]
            if new and column.name not in self.state.open_ended:
                warn(
                    DataWarning,
                    f"In {np.count_nonzero(np.isin(codes, new))} rows, column {column.name!r} has "
                    f"a level never seen in fitting: {quoted(column.levels[j] for j in new)}. "
                    "It counts as an empty cell.",
                )

    def _chunks(self, new: Rows, curves: bool = True) -> Iterator[_Chunk]:
        for first in range(0, len(new), _STACK_ROWS):
            block = slice(first, first + _STACK_ROWS)
            table = new.table.take(block)
            predicted = self._own(table) if new.predictions is None else new.predictions.take(block)
            for start in range(0, table.n_rows, _CHUNK_ROWS):
                rows = slice(start, min(start + _CHUNK_ROWS, table.n_rows))
                part, curve = predicted.take(rows), None
                if curves and self.localizer is not None:
                    curve = self.localizer.curve(table.take(rows), self.rule.derived(part))
                yield _Chunk(slice(first + rows.start, first + rows.stop), part, curve)

    def _own(self, table: Table) -> Predictions:
        assert self.state.stack is not None
        prediction = self.state.stack.predict(table)
        return Predictions(prediction.point, prediction.scale)
