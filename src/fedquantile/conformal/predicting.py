"""A fitted conformal predictor at work on new rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.conformal.cells import FEWEST_IN_CELL, cells_of
from fedquantile.conformal.curves import Curve, curve_of_table
from fedquantile.conformal.full import REACHES, CalibrationRows, Tails, tails_of
from fedquantile.conformal.localizer import Localizer
from fedquantile.conformal.outcomes import OutcomeKind, new_rows
from fedquantile.conformal.predictors.class_model import probabilities
from fedquantile.conformal.predictors.layer import Placed
from fedquantile.conformal.predictors.terms import with_numbers
from fedquantile.conformal.ranks import ranks_outside, rows_needed
from fedquantile.conformal.rules import IntervalRule, Rule, SetRule
from fedquantile.conformal.state import Calibration, PredictorState
from fedquantile.errors import CalibrationWarning, DataWarning, StepError, quoted
from fedquantile.notes import warn
from fedquantile.tables.design import Design
from fedquantile.tables.rows import UNKNOWN, Predictions, Rows
from fedquantile.tables.table import Table

_CHUNK_ROWS = 8192


class Chunk(NamedTuple):
    """Some rows, and what the models say of them."""

    rows: Ints
    predicted: Predictions
    curve: Curve | None = None
    placed: Placed | None = None
    log_odds: Floats | None = None


@dataclass(frozen=True)
class FittedPredictor:
    """The saved state, with the objects that compute it."""

    state: PredictorState
    kind: OutcomeKind
    rule: Rule
    localizer: Localizer | None
    estimator: Any
    private: CalibrationRows | None = None

    def read(self, X: Any, y: Any, predictions: Any, **roles: Any) -> Rows:
        """New rows, typed as the fitting rows were. `roles` go to `make_rows`."""
        if isinstance(X, Rows):
            return X
        state = self.state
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
        for chunk in self.chunks(new, np.arange(len(new)), whole=False):
            values[chunk.rows] = (
                chunk.predicted.values if labels else self.rule.point(chunk.predicted)
            )
        return _unless_invalid(new, values)

    def regions(self, new: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Each row's point, or position of its likeliest class, and its region at each level."""
        n, labels, levels = len(new), len(self.state.labels), len(self.state.confidence_levels)
        points = np.empty(n, np.int64 if labels else float)
        regions = np.empty((n, labels or 2, levels), bool if labels else float)
        for cell, chunk in self._by_cell(new, warns=True):
            points[chunk.rows] = self.rule.point(chunk.predicted)
            if cell < 0:
                regions[chunk.rows] = True if labels else self.state.bounds[:, None]
            else:
                regions[chunk.rows] = (
                    self._sets(cell, chunk) if labels else self._bounds(cell, chunk)
                )
        if new.invalid is not None:
            regions[new.invalid] = True if labels else self.state.bounds[:, None]
        return points if labels else _unless_invalid(new, points), regions

    def quantiles(self, new: Rows, wanted: Floats) -> Floats:
        """(rows, probabilities) of the predictive distribution."""
        result, rule = np.empty((len(new), len(wanted))), self._interval_rule
        for cell, chunk in self._by_cell(new):
            values = curve_of_table(self._table(cell), 1).inverse(logit(wanted)[:, None])
            values = np.broadcast_to(values, (len(wanted), len(chunk.rows)))
            if chunk.placed is not None:
                outcomes = chunk.placed.outcomes(values)
            else:
                outcomes = rule.outcomes(chunk.curve, values, chunk.predicted)
            result[chunk.rows] = np.clip(outcomes, *self._support).T
        order = np.argsort(wanted)
        result[:, order] = np.maximum.accumulate(result[:, order], axis=1)  # against rounding
        return _unless_invalid(new, result)

    def cdf(self, new: Rows) -> Floats:
        """The predictive probability of an outcome no greater than each row's; NaN without one."""
        y, result = np.nan_to_num(new.y), np.empty(len(new))
        for cell, chunk in self._by_cell(new):
            curve = curve_of_table(self._table(cell), len(chunk.rows))
            result[chunk.rows] = expit(curve.at(self.standard(chunk, y[chunk.rows])[None])[0])
        low, high = self._support
        result = np.where(y < low, 0, np.where(y < high, result, 1))
        return _unless_invalid(new, np.where(new.has_outcome, result, np.nan))

    def standard(self, chunk: Chunk, y: Floats) -> Floats:
        """The outcomes on a scale on which all rows should have one distribution."""
        if chunk.placed is not None:
            return chunk.placed.studentised(y)
        return self._interval_rule.standard(chunk.curve, y, chunk.predicted)

    def class_values(self, chunk: Chunk, candidate: int | None = None) -> Floats:
        """(rows, classes) values of V, with one more row of the `candidate` class in the counts."""
        assert isinstance(self.rule, SetRule)
        predicted = chunk.predicted
        if candidate is not None:
            assert self.state.class_model is not None and chunk.log_odds is not None
            counts = self.state.class_model.counts + (np.arange(len(chunk.log_odds)) == candidate)
            predicted = Predictions(probabilities(chunk.log_odds, counts[:, None]))
        return self.rule.values(chunk.curve, predicted, self.state.method != "split")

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

    def chunks(self, new: Rows, rows: Ints, whole: bool = True) -> Iterator[Chunk]:
        """Without `whole`, only the predictions are computed."""
        state = self.state
        for start in range(0, len(rows), _CHUNK_ROWS):
            some = rows[start : start + _CHUNK_ROWS]
            table = new.table if len(some) == len(new) else new.table.take(some)
            if new.predictions is not None:
                chunk = Chunk(some, new.predictions.take(some))
            elif state.layer is not None:
                placed = state.layer.at(table)
                chunk = Chunk(
                    some, placed.predictions, placed=placed if state.reads_layer else None
                )
            elif state.class_model is not None:
                odds = state.class_model.log_odds(table)
                shares = probabilities(odds, state.class_model.counts[:, None])
                chunk = Chunk(some, Predictions(shares), log_odds=odds)
            else:
                assert state.stack is not None
                chunk = Chunk(some, state.stack.predict(table))
            if whole and state.error_layer is not None:
                inputs = with_numbers(table, self.rule.derived(chunk.predicted))
                placed = state.error_layer.at(inputs, self._interval_rule.point(chunk.predicted))
                chunk = chunk._replace(placed=placed)
            elif whole and self.localizer is not None:
                curve = self.localizer.curve(table, self.rule.derived(chunk.predicted))
                chunk = chunk._replace(curve=curve)
            yield chunk

    @property
    def _calibration(self) -> Calibration:
        assert self.state.calibration is not None
        return self.state.calibration

    @property
    def _interval_rule(self) -> IntervalRule:
        assert isinstance(self.rule, IntervalRule)
        return self.rule

    @property
    def _support(self) -> tuple[float, float]:
        low, high = self.state.bounds
        return (max(low, 0) if self._calibration.nonnegative else low), high

    def _by_cell(self, new: Rows, warns: bool = False) -> Iterator[tuple[int, Chunk]]:
        calibration = self._calibration
        listed = [cell.level for cell in calibration.every_cell]
        cells = cells_of(new.table, calibration.column, listed)
        if warns and (count := np.count_nonzero(cells < 0)):
            needed = rows_needed(min(self.state.confidence_levels), calibration.assurance)
            warn(
                CalibrationWarning,
                f"{count} rows get the whole range, since their level of {calibration.column!r} "
                f"had fewer than the {max(needed, FEWEST_IN_CELL)} calibration rows that it needs.",
            )
        for cell in np.unique(cells).tolist():
            for chunk in self.chunks(new, np.flatnonzero(cells == cell)):
                yield cell, chunk

    def _table(self, cell: int) -> Floats:
        calibration = self._calibration
        if calibration.censoring:
            raise StepError(
                "Censored times have bounds, but no predictive distribution. Fit their quantiles "
                "with FederatedQuantileRegressor, or combine."
            )
        if calibration.table is None:
            raise StepError(
                "This predictor has no predictive distribution. "
                + (
                    "An earlier release calibrated it: personalize or conformalize again."
                    if calibration.thresholds is not None
                    else f"Its score, {self.state.score!r}, has one tail: use 'signed'."
                )
            )
        own = calibration.cells[cell].table if cell >= 0 else None
        return calibration.table if own is None else own

    def _sets(self, cell: int, chunk: Chunk) -> Bools:
        assert isinstance(self.rule, SetRule)
        if self._calibration.full:
            classes = range(len(self.state.labels))
            values = np.column_stack([self.class_values(chunk, c)[:, c] for c in classes])
        else:
            values = self.class_values(chunk)
        limits = self._thresholds(cell).T
        return self.rule.sets(values, limits, chunk.predicted)

    def _bounds(self, cell: int, chunk: Chunk) -> Floats:
        found, placed, rule = self._calibration.every_cell[cell], chunk.placed, self._interval_rule
        if placed is None:
            return rule.regions(chunk.curve, self._thresholds(cell)[:, 0], chunk.predicted)
        limits = found.limits.reshape(len(found.limits), 2, -1)
        if self.private is not None:
            limits = self.private.limits(placed.rows, cell, self._tails[cell])
            limits *= placed.rows.scale / placed.unit
        elif self._calibration.full:
            reach = np.sqrt(1 - np.square(placed.rows.scale / placed.unit))
            limits = limits[:, :, np.searchsorted(REACHES[:-1], reach)]
        bounds, point = placed.outward(limits), rule.point(chunk.predicted)
        bounds[:, 0] = np.minimum(np.maximum(bounds[:, 0], found.floors[:, None]), point)
        bounds[:, 1] = np.maximum(bounds[:, 1], point)
        if self._calibration.censoring and (upper := self.state.upper_bounds):
            bounds[:, 1, point > upper.horizon] = np.inf
            bounds = np.maximum(bounds, found.floors[:, None, None])
        # Each level has its own shift, so a narrower interval could stick out of a wider one.
        order = np.argsort(self.state.confidence_levels)
        bounds[order, 0] = np.minimum.accumulate(bounds[order, 0])
        bounds[order, 1] = np.maximum.accumulate(bounds[order, 1])
        result: Floats = np.clip(bounds.T, *self.state.bounds) + 0.0
        return result

    def _thresholds(self, cell: int) -> Floats:
        """Format 1's cosines depend on the processor, and tied rows must stay covered."""
        limits = self._calibration.every_cell[cell].limits
        if self.state.stack is None:
            return limits
        size = np.nan_to_num(np.abs(limits), posinf=0) + (self.localizer is not None)
        moved: Floats = limits + 3e-6 * size
        return moved

    @cached_property
    def _tails(self) -> list[list[Tails]]:
        layer, private = self.state.error_layer or self.state.layer, self.private
        assert layer is not None and private is not None
        return [
            cell_tails(self.state, cell.units, private.negative[private.cells == j], None)
            for j, cell in enumerate(self._calibration.cells)
        ]


def _unless_invalid(new: Rows, values: Floats) -> Floats:
    if new.invalid is not None:
        values[new.invalid] = np.nan
    return values


def cell_tails(
    state: PredictorState, units: int, negative: Bools, assurance: float | None
) -> list[Tails]:
    """At each confidence level, for a cell whose `negative` outcomes are marked."""
    layer = state.error_layer or state.layer
    assert layer is not None
    # The beta law behind an assurance is for a score that does not depend on the other rows.
    marked = negative if state.nonnegative and assurance is None else None
    return [
        tails_of(ranks_outside(level, units, assurance), level, layer.prior, marked)
        for level in state.confidence_levels
    ]
