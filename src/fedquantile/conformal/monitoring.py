"""Whether a predictor's new rows still behave like its calibration rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Floats
from fedquantile.conformal import drift
from fedquantile.conformal.censored import TimeCoverage
from fedquantile.conformal.predicting import cells_of
from fedquantile.conformal.ranks import ranks_outside
from fedquantile.conformal.state import PredictorState
from fedquantile.document import Block, Grid, Text, to_notebook, to_text
from fedquantile.errors import InputError, quoted
from fedquantile.notes import remark
from fedquantile.study.names import level_text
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


@dataclass(frozen=True, eq=False, repr=False)
class Monitored:
    """The tests of some new rows."""

    rows: int
    coverage: list[DriftTest]
    columns: list[DriftTest]  # each column's strongest
    times: dict[float, TimeCoverage] = field(default_factory=dict)  # if they are censored

    @property
    def coverage_fell(self) -> bool:
        return any(one.alarm for one in self.coverage)

    @property
    def drifted(self) -> list[str]:
        return [one.name for one in self.columns if one.alarm]

    @property
    def alarm(self) -> bool:
        return self.coverage_fell or bool(self.drifted)

    def __repr__(self) -> str:
        return to_text(self.blocks())

    def _repr_html_(self) -> str:
        return to_notebook(self.blocks())

    def blocks(self) -> Iterator[Block]:
        if self.coverage:
            yield _grid("confidence level", self.coverage)
            none = "There is no sign that coverage has fallen."
            yield Text("", "Coverage HAS FALLEN." if self.coverage_fell else none)
        else:
            yield Text("No row has the outcome, so coverage is not tested.")
        if self.columns:
            yield _grid("column", self.columns)
            none = "No column has clearly drifted."
            yield Text("", f"DRIFTED: {quoted(self.drifted, 30)}." if self.drifted else none)
        if self.alarm:
            yield Text("Look for a change in how rows are recorded. If there is none, use update.")
        yield Text(
            f"{self.rows:,} rows were tested. If nothing changes, the chance of ever raising an "
            "alarm is at most 5%, however often this is run on the growing table."
        )


def _grid(what: str, checks: list[DriftTest]) -> Grid:
    rows = [
        [
            one.name,
            one.event,
            f"{one.counted.sum():,}",
            f"{one.share:.1%}" if one.counted.any() else "",
            "{:.0%} to {:.0%}".format(*one.allowed),
            f"at row {one.alarm:,}" if one.alarm else "",
        ]
        for one in checks
    ]
    return Grid([what, "share that is", "rows", "found", "expected", "alarm"], "nn", rows)


def monitored(
    state: PredictorState,
    table: Table,
    known: Bools,
    labels: Any,
    hits: dict[float, Bools],
    first: Bools,
) -> Monitored:
    """Test the rows in their order. Only each person's `first` counts, as the tests need.

    `hits` are of the rows whose outcome is `known`, and `labels` are positions in the classes.
    """
    assert state.calibration is not None
    kept = state.calibration.columns
    coverage = list(_coverage(state, table, known, labels, hits, first))
    columns = [_column(one, table, first, len(kept)) for one in kept]
    if not coverage and not columns:
        raise InputError(
            "There is nothing to test: the rows have no outcome, and the predictor keeps no record "
            "of its columns. Add the outcome."
        )
    if state.columns and not columns:
        remark("This predictor keeps no record of its columns. Personalize again to test them.")
    return Monitored(table.n_rows, coverage, columns)


def _coverage(
    state: PredictorState,
    table: Table,
    known: Bools,
    codes: Any,
    by_level: dict[float, Bools],
    first: Bools,
) -> Iterator[DriftTest]:
    """At each confidence level, in each group that has a guarantee of its own."""
    calibration = state.calibration
    assert calibration is not None
    cells = calibration.cells
    if calibration.class_units is not None:
        labels = [level_text(label) for label in state.labels]
        groups = [
            (f", class {c!r}", n) for c, n in zip(labels, calibration.class_units, strict=True)
        ]
    else:
        codes = cells_of(table, calibration.column, [cell.level for cell in cells])
        names = (f", {calibration.by} {cell.level or 'empty'}" for cell in cells)
        groups = [
            (name * bool(calibration.by), c.units) for name, c in zip(names, cells, strict=True)
        ]
    share = drift.SHARE / max(len(groups) * len(by_level), 1)
    for level, hits in by_level.items():
        covered = np.zeros(len(known), bool)
        covered[known] = hits
        for j, (name, units) in enumerate(groups):
            counted = known & first & (codes == j)
            outside = ranks_outside(level, int(units), calibration.assurance)
            bound = drift.most_misses(int(units), outside, share)
            if level in calibration.estimated:
                bound = min(2 * (1 - level), 1 - level / 2)  # what an estimate may well miss
            evidence = drift.log_evidence(~covered, counted, bound) / -np.log(share)
            what = "not shown missed" if calibration.censoring else "covered"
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
