"""From calibration rows to a predictor's limits, overall or in each group of `coverage_by`."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.conformal.calibrators import CalibrationSample
from fedquantile.conformal.curves import tabulate
from fedquantile.conformal.drift import Drift, working_levels
from fedquantile.conformal.full import CalibrationRows
from fedquantile.conformal.predicting import (
    FEWEST_IN_CELL,
    FittedPredictor,
    cells_of,
    column_for,
    levels_in,
)
from fedquantile.conformal.ranks import rows_needed
from fedquantile.conformal.settings import Settings
from fedquantile.conformal.state import Calibration, Cell
from fedquantile.errors import CalibrationWarning
from fedquantile.notes import warn
from fedquantile.study.column import Column
from fedquantile.tables.rows import Rows
from fedquantile.wording import counted

_FEWEST_FOR_TABLE = 20  # rows that give a group its own distribution, or show that none is negative
_MOST_NAMED = 8


def sample_of(
    predictor: FittedPredictor, settings: Settings, rows: Rows, **more: Any
) -> CalibrationSample:
    """Without `more` there are no groups, so that a calibrator gives only the rows' scores."""
    asked: dict[str, Any] = {"groups": [], "levels": settings.confidence_levels, "censoring": "any"}
    return CalibrationSample(
        rows=rows,
        batches=lambda: (batch for _, batch in predictor.batches(rows, np.arange(len(rows)))),
        rule=predictor.rule,
        assurance=settings.assurance,
        by_class=settings.by_class,
        ridge=predictor.state.ridge,
        predictor=predictor.state.predictor,
        **asked | more,
    )


def calibrate(
    predictor: FittedPredictor,
    settings: Settings,
    rows: Rows,
    *,
    full: bool = False,
    exact: CalibrationRows | None = None,
    drift: Drift | None = None,
) -> tuple[Calibration, CalibrationRows | None, Floats]:
    """The limits, what the exact ones need, and the rows' scores. If `full`, these fitted too."""
    state, column, grouped = predictor.state, None, rows.n_people < len(rows)
    if settings.coverage_by is not None and not settings.by_class:
        column = column_for(settings.coverage_by, state.columns, rows.table)
    model = state.ridge.prior if state.ridge else state.predictor
    estimated: tuple[float, ...] = ()
    if full and getattr(model, "sources", None) and settings.may_estimate(rows):
        estimated = tuple(one for one in settings.confidence_levels if len(rows) < rows_needed(one))
    class_units = None
    if settings.by_class:
        class_units = np.array([_people(rows, rows.y == c) for c in range(len(state.labels))])
        _warn_of_few(
            settings, rows, "classes", zip(map(repr, state.labels), class_units, strict=True)
        )
    elif estimated:
        text = f"The site has {counted(state.rows, 'row')} with an outcome, too few for a guarantee"
        needed = rows_needed(max(estimated)) + state.rows - len(rows) + (not state.rows)
        warn(
            CalibrationWarning,
            f"{text} at {max(estimated)}, which needs {needed}. Until then the limits are "
            "estimated from the sources, and are NOT GUARANTEED. Add rows with update.",
            topic=f"Its rows are too few, so its limits at {max(estimated)} are NOT GUARANTEED.",
        )
    elif column is None:
        _warn_of_few_rows(settings, rows)
    listed = [None] if column is None else _listed_levels(settings, rows, column, state.columns)
    cells = cells_of(rows.table, column, listed)
    groups = [np.flatnonzero(cells == j) for j in range(len(listed))]
    sizes = [_people(rows, at) for at in groups] if class_units is None else class_units.tolist()
    exact = exact and replace(exact, cells=cells)
    sample = sample_of(
        predictor,
        settings,
        rows,
        groups=groups,
        levels=working_levels(settings.confidence_levels, drift, min(sizes, default=0)),
        censoring=settings.censoring,
        own_fit=exact,
        full=full,
        estimated=estimated,
        lone_classes=state.lone_classes if full else (),
    )
    found = state.calibrator.limits(sample)
    floors = np.broadcast_to(found.floors, (len(listed), len(sample.levels)))
    made = []
    for level, at, limits, least in zip(listed, sample.groups, found.limits, floors, strict=True):
        own = column is not None and len(at) >= _FEWEST_FOR_TABLE
        table = tabulate(found.standard[at]) if own and found.standard is not None else None
        made.append(
            Cell(level=level, units=_people(rows, at), limits=limits, floors=least, table=table)
        )
    enough = len(rows) + state.rows >= _FEWEST_FOR_TABLE
    calibration = Calibration(
        rows=len(rows),
        groups=rows.n_people if grouped or (settings.assurance and state.grouped) else None,
        notes=(),
        cells=tuple(made),
        table=None if found.standard is None else tabulate(found.standard),
        nonnegative=bool(state.nonnegative and enough and (rows.y >= 0).all()),
        by=column or settings.coverage_by,
        assurance=settings.assurance,
        class_units=class_units,
        full=sample.full,
        censoring=found.censoring,
        estimated=estimated,
        drift=drift,
    )
    return calibration, exact, found.scores


def _people(rows: Rows, at: Ints | Bools) -> int:
    return len(np.unique(rows.people[at]))


def _listed_levels(
    settings: Settings, rows: Rows, column: str, columns: Sequence[Column]
) -> list[str | None]:
    """The groups that have limits, with a warning for those that have too few rows."""
    codes, levels = levels_in(rows.table, column)
    counts = {level: _people(rows, codes == j) for j, level in enumerate(levels)}
    known = next(c.levels for c in columns if c.name == column)
    names = []
    for level, count in (dict.fromkeys(known, 0) | {k: n for k, n in counts.items() if n}).items():
        name = repr(level) if level in known or count >= FEWEST_IN_CELL else "a rare level"
        names.append(("an empty cell" if level is None else name, count))
    _warn_of_few(settings, rows, f"levels of {column!r}", names)
    needed = rows_needed(min(settings.confidence_levels), settings.assurance)
    return [level for level, count in counts.items() if count >= max(needed, FEWEST_IN_CELL)]


def _warn_of_few(
    settings: Settings, rows: Rows, what: str, counts: Iterable[tuple[str, int]]
) -> None:
    counts = list(counts)
    result = "are in every set" if settings.by_class else "get the whole range"
    for level in settings.confidence_levels:
        needed = rows_needed(level, settings.assurance)
        if few := [f"{name} ({count})" for name, count in counts if count < needed]:
            more = f" and {len(few) - _MOST_NAMED} more" if len(few) > _MOST_NAMED else ""
            warn(
                CalibrationWarning,
                f"{_needs(settings, rows, level)} in each group. These {what} have fewer, and "
                f"{result} at that level: {', '.join(few[:_MOST_NAMED])}{more}.",
            )


def _warn_of_few_rows(settings: Settings, rows: Rows) -> None:
    whole = "Every set holds all labels" if rows.classes else "Intervals are unbounded"
    for level in settings.confidence_levels:
        if rows.n_people < rows_needed(level, settings.assurance):
            text = f"{_needs(settings, rows, level)}, but there are {rows.n_people}."
            topic = f"{whole} at {level}, for want of calibration rows."
            warn(CalibrationWarning, f"{text} {whole} at that level.", topic=topic)


def _needs(settings: Settings, rows: Rows, level: float) -> str:
    assurance, units = settings.assurance, "rows" if rows.n_people == len(rows) else "groups"
    return (
        f"Confidence level {level}{f' with assurance {assurance}' if assurance else ''} needs "
        f"at least {rows_needed(level, assurance)} calibration {units}"
    )
