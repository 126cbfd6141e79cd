"""Whether a predictor's new rows still behave like its calibration rows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedquantile.arrays import Bools, Floats
from fedquantile.conformal import drift
from fedquantile.conformal.censored import TimeCoverage
from fedquantile.conformal.fitted import FittedConformal, predictor_state
from fedquantile.conformal.predicting import cells_of
from fedquantile.conformal.ranks import ranks_outside
from fedquantile.conformal.state import Calibration, PredictorState
from fedquantile.errors import InputError
from fedquantile.files import FilePath
from fedquantile.notes import remark
from fedquantile.steps.predict import PredictedTable, predict_table
from fedquantile.study.names import level_text, match_levels, named
from fedquantile.tables.design import Design
from fedquantile.tables.readers.cells import RawTable
from fedquantile.tables.table import Table


class DriftTest(NamedTuple):
    """One test, row by row. It raises an alarm where its `evidence` first reaches 1."""

    name: str
    event: str
    happened: Bools
    counted: Bools
    allowed: tuple[float, float]  # the event's probability, if nothing has changed
    evidence: Floats  # the log of the bets' wealth, over the log of what an alarm needs

    @property
    def alarm(self) -> int | None:
        """The row, counted from 1."""
        return int(np.argmax(self.evidence >= 1)) + 1 if (self.evidence >= 1).any() else None

    @property
    def share(self) -> float:
        return float(self.happened.sum() / self.counted.sum()) if self.counted.any() else np.nan


class Monitored(NamedTuple):
    rows: int
    coverage: list[DriftTest]
    columns: list[DriftTest]  # each column's strongest
    times: dict[float, TimeCoverage]  # if they are censored


def monitor(fitted: Any, path: FilePath, **reading: Any) -> Monitored:
    """Test the table's rows in their order. `reading` goes to `predict_table`."""
    if not isinstance(fitted, FittedConformal):
        raise InputError("Only a predictor can be monitored. Give the output of personalize.")
    state = predictor_state(fitted)
    predicted = predict_table(fitted, path, **reading)
    calibration, table = (
        state.calibration,
        Design(state.columns).read(predicted.frame, study=state.whole_study).table,
    )
    assert calibration is not None
    first = _first_of_each(predicted.raw, state)
    coverage = list(_coverage(state, calibration, predicted, table, first))
    columns = [_column(one, table, first, len(calibration.columns)) for one in calibration.columns]
    if not coverage and not columns:
        raise InputError(
            f"There is nothing to test: {predicted.raw.source} has no outcome, and the predictor "
            "keeps no record of its columns. Add the outcome."
        )
    if not predicted.covered:
        remark(f"No row of {predicted.raw.source} has the outcome, so coverage is not tested.")
    if state.columns and not columns:
        remark("This predictor keeps no record of its columns. Personalize again to test them.")
    return Monitored(table.n_rows, coverage, columns, predicted.times or {})


def _first_of_each(raw: RawTable, state: PredictorState) -> Bools:
    """Only each person's first row counts, since the tests need independent rows."""
    study = state.whole_study
    if not state.grouped:
        return np.ones(raw.n_rows, bool)
    if not (study and study.id and (found := named(raw.header, study.id))):
        remark("The predictor's rows came in groups. Give one row of each, or alarms may be false.")
        return np.ones(raw.n_rows, bool)
    ids = pd.Series(list(raw.columns[found[0]]), dtype=str).str.strip()
    return (~ids.duplicated() | (ids == "")).to_numpy()


def _coverage(
    state: PredictorState,
    calibration: Calibration,
    predicted: PredictedTable,
    table: Table,
    first: Bools,
) -> Iterator[DriftTest]:
    """At each confidence level, in each group that has a guarantee of its own."""
    known, cells = predicted.outcome.notna().to_numpy(), calibration.cells
    if calibration.class_units is not None:
        labels = [level_text(label) for label in state.labels]
        codes = np.array(match_levels(map(str, predicted.outcome), labels))
        groups = [
            (f", class {c!r}", n) for c, n in zip(labels, calibration.class_units, strict=True)
        ]
    else:
        codes = cells_of(table, calibration.column, [cell.level for cell in cells])
        names = (f", {calibration.by} {cell.level or 'empty'}" for cell in cells)
        groups = [
            (name * bool(calibration.by), c.units) for name, c in zip(names, cells, strict=True)
        ]
    share = drift.SHARE / max(len(groups) * len(predicted.covered), 1)
    for level, hits in predicted.covered.items():
        covered = np.zeros(len(known), bool)
        covered[known] = hits
        for j, (name, units) in enumerate(groups):
            counted = known & first & (codes == j)
            outside = ranks_outside(level, int(units), calibration.assurance)
            bound = drift.most_misses(int(units), outside, share)
            evidence = drift.log_evidence(~covered, counted, bound) / -np.log(share)
            what = "not shown missed" if predicted.times else "covered"
            yield DriftTest(
                f"{level}{name}", what, covered & counted, counted, (1 - bound, 1), evidence
            )


def _column(reference: drift.Reference, table: Table, first: Bools, columns: int) -> DriftTest:
    """The event that raised an alarm first, or else came nearest to it."""
    events = drift.events_of(table, reference.column, reference.cuts, reference.levels)
    needed, checks = -np.log(drift.SHARE / columns / reference.bounds.size), []
    for name, happened, counts, (low, high) in zip(
        reference.names, *events, reference.bounds.T, strict=True
    ):
        counted = counts & first
        more, fewer = (
            drift.log_evidence(*one)
            for one in ((happened, counted, high), (~happened, counted, 1 - low))
        )
        evidence = np.maximum(more, fewer) / needed
        checks.append(
            DriftTest(reference.column, name, happened & counted, counted, (low, high), evidence)
        )
    return min(checks, key=lambda one: (one.alarm or np.inf, -one.evidence.max(initial=0)))
