"""A site's rows with their roles. Every frame and file becomes `Rows` here, and nowhere else."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.errors import InputError, naming, quoted
from fedquantile.study.column import Column
from fedquantile.study.names import level_text, match_levels
from fedquantile.study.study import Study, Task
from fedquantile.tables.arguments import (
    as_groups,
    as_ids,
    as_labels,
    as_outcome,
    as_series,
    as_weights,
    time_and_event,
)
from fedquantile.tables.checks.cells import refuse_codes
from fedquantile.tables.checks.identifiers import (
    named_as,
    refuse_other_order,
    refuse_repeated_people,
)
from fedquantile.tables.events import (
    marks_censoring,
    refuse_undeclared_event,
    study_events,
    table_events,
    warn_of_negative_times,
)
from fedquantile.tables.readers.cells import FRAME, RawTable
from fedquantile.tables.readers.frames import raw_column, raw_table, to_pandas
from fedquantile.tables.table import Table, recode
from fedquantile.tables.typing import (
    as_numbers,
    as_table,
    column_levels,
    column_values,
    found_levels,
    row_labels,
)

UNKNOWN = object()  # as `y`: the rows are to be predicted
IN_TABLE = object()  # as `y`: it is the column of `X` that the study names
_FEW_ROWS = 30  # in so few, as in scikit-learn's checks of a regressor, two values show nothing


class Predictions(NamedTuple):
    """A predictor's output: points (n,), or quantiles or probabilities (n, several)."""

    values: Floats
    scale: Floats | None = None  # the expected error, if the predictor knows it
    names: tuple[Any, ...] | None = None  # of the columns, if they came in a frame

    def take(self, rows: Ints | Bools | slice) -> "Predictions":
        scale = None if self.scale is None else self.scale[rows]
        return Predictions(self.values[rows], scale, self.names)


@dataclass(frozen=True, kw_only=True)
class Rows:
    """Explanatory columns, and for each row its outcome, weight, person and prediction."""

    table: Table
    y: Any  # floats, NaN where missing; or positions in `classes`, −1 where missing
    task: Task = "regression"
    classes: tuple[str, ...] = ()
    label_type: type = str  # in which the user gave the classes
    event: Bools | None = None  # if `y` is a time: False where it is censored
    weights: Floats  # sampling weights; ones if there are none
    people: Ints  # 0, 1, ...: whose row it is. Without an id, each row is another person
    ids: np.ndarray | None = None  # the people's names, as text
    strata: Ints | None = None  # of a survey
    clusters: Ints | None = None  # numbered across the strata
    predictions: Predictions | None = None
    study: Study | None = None
    other_outcomes: Table | None = None  # those of the study's models that the site has
    labels: pd.Index | None = None  # a frame's index, or a file's lines under the name "line"
    invalid: Bools | None = None  # new rows for which no prediction would be valid

    def __len__(self) -> int:
        return self.table.n_rows

    @property
    def has_outcome(self) -> Bools:
        known: Bools = self.y >= 0 if self.task == "classification" else ~np.isnan(self.y)
        return known

    @property
    def usable(self) -> Bools:
        """The rows with an outcome and, if there are weights, a positive one."""
        return self.has_outcome & (self.weights > 0)

    @property
    def n_people(self) -> int:
        return int(self.people.max(initial=-1)) + 1

    @property
    def weighted(self) -> bool:
        """Whether the weights differ."""
        return len(self) > 0 and bool(np.ptp(self.weights))

    @property
    def groups(self) -> Ints | None:
        """The people, if the rows came with ids."""
        return None if self.ids is None else self.people

    @property
    def places(self) -> pd.Index:
        """How a message names each row."""
        return pd.RangeIndex(len(self)) if self.labels is None else self.labels

    @property
    def predicted(self) -> Predictions:
        """The predictions, where there must be some."""
        assert self.predictions is not None
        return self.predictions

    @property
    def occurring_classes(self) -> tuple[str, ...]:
        if not self.classes:
            return ()
        return tuple(self.classes[j] for j in np.unique(self.y[self.y >= 0]))

    def take(self, rows: Ints | Bools | slice) -> "Rows":
        """These rows, with the people numbered again."""
        people = self.people[rows]
        return Rows(
            table=self.table.take(rows),
            y=self.y[rows],
            task=self.task,
            classes=self.classes,
            label_type=self.label_type,
            event=None if self.event is None else self.event[rows],
            weights=self.weights[rows],
            ids=None if self.ids is None else self.ids[rows],
            people=np.arange(len(people)) if self.ids is None else as_groups(people),
            strata=None if self.strata is None else self.strata[rows],
            clusters=None if self.clusters is None else self.clusters[rows],
            predictions=None if self.predictions is None else self.predictions.take(rows),
            study=self.study,
            other_outcomes=None if self.other_outcomes is None else self.other_outcomes.take(rows),
            labels=None if self.labels is None else self.labels[rows],
            invalid=None if self.invalid is None else self.invalid[rows],
        )

    def with_classes(self, classes: tuple[str, ...]) -> "Rows":
        """The outcome as positions in `classes`: −1 for any other label."""
        y = recode(self.y, match_levels(self.classes, classes)) if classes else self.y
        return replace(self, y=y, classes=classes)


def make_rows(
    X: Any,
    y: Any,
    *,
    study: Study | None = None,
    task: Task = "regression",
    sample_weight: Any = None,
    groups: Any = None,
    event: Any = None,
    predictions: Any = None,
    weighted: bool = True,
    table: Table | None = None,
    site: object = None,
    sites: Any = None,
) -> Rows:
    """The rows that an estimator's arguments stand for. `Rows` given as `X` pass through.

    The study's weight, id and event are read from `X`, unless the arguments give them. A step that
    is not `weighted` has no use for weights. `table` is `X` if it is typed already, and `site` is
    named in any refusal. A row whose event is not known has no outcome. `sites` has each row's,
    if they are of several.
    """
    if isinstance(X, Rows):
        return X
    if study is not None and study.task != task:
        raise InputError(f"The study's task is {study.task}, but this estimator is for {task}.")
    raw = raw_table(X, study.columns if study else None)
    n, labels, frame = raw.n_rows, task == "classification", to_pandas(X)
    place = None if site is None else f"Site {level_text(site)!r}"
    with naming(raw.source if raw.unit == "line" else place):
        y, event = time_and_event(y, event)
        given = {"sample_weight": sample_weight, "groups": groups, "event": event, "sites": sites}
        refuse_other_order(frame, y=y, predictions=predictions, **given)
        table = as_table(raw, study) if table is None else table
        outcome, classes = _outcome(raw, y, study, labels=labels)
        happened = None if y is UNKNOWN else _events(raw, event, study, labels=labels)
        if happened is not None:
            outcome = np.where(np.isnan(happened), np.nan, outcome)
        weights = _weights(raw, sample_weight, study if weighted else None)
        ids = _ids(raw, groups, study)
        others = study.other_outcomes if study else ()
        rows = Rows(
            table=table,
            y=outcome,
            task=task,
            classes=classes,
            label_type=_label_type(raw, y) if labels else str,
            event=None if happened is None else happened == 1,
            weights=weights,
            people=np.arange(n) if ids is None else as_groups(ids),
            ids=ids,
            **(_design(raw, study, ids) if study and weighted and y is not UNKNOWN else {}),
            predictions=as_predictions(predictions, n),
            study=study,
            other_outcomes=as_table(raw, like=others) if others else None,
            labels=row_labels(raw),
        )
        if y is not UNKNOWN:
            name = study.outcome if study else _name_of(y) or "y"
            if groups is None and (study is None or study.id is None):
                within = None if sites is None else as_labels(sites, n, name="sites")[0]
                refuse_repeated_people(_likely_people(raw), within)
            if event is None and not labels and (study is None or study.event is None):
                refuse_undeclared_event(raw, name)
            _check_cells(rows, study.outcome_column if study else Column(name))
        return rows


def table_rows(table: Any, study: Study, predictions: str | None = None, **more: Any) -> Rows:
    """The rows of a file or frame that holds the outcome too, and perhaps `predictions`."""
    raw = raw_table(table)
    if raw.options.mapping is not None:
        with naming(raw.source):
            raw.options.mapping.check(study, predictions, raw.header)
    if raw.source != FRAME:  # a file's header may have been misread
        weight = study.weight if more.get("weighted", True) else None
        for name in filter(None, (study.outcome, weight, study.id, study.event)):
            raw.require(str(name))
    given = None if predictions is None else read_predictions(raw, predictions, study.classes)
    return make_rows(raw, IN_TABLE, study=study, task=study.task, predictions=given, **more)


def as_predictions(given: Any, n_rows: int) -> Predictions | None:
    """A user's predictions as floats, NaN where missing. One column gives shape (n,)."""
    if given is None:
        return None
    given = to_pandas(given)
    if isinstance(given, list | tuple):
        given = np.array(given, dtype=object)
    if np.ndim(given) != 2:
        return Predictions(as_outcome(given, n_rows, "predictions"))
    names = tuple(given.columns) if isinstance(given, pd.DataFrame) else None
    frame = pd.DataFrame(given)
    if len(frame) != n_rows:
        raise InputError(
            f"predictions must have one row for each row of X; got {len(frame)} and {n_rows}."
        )
    values = np.empty(frame.shape)
    for j in range(frame.shape[1]):
        values[:, j] = as_numbers(frame.iloc[:, j], "predictions")
    return Predictions(values[:, 0] if frame.shape[1] == 1 else values, names=names)


def read_predictions(raw: RawTable, name: str, classes: Sequence[str]) -> Any:
    """The predictions in a table's column `name`.

    Probabilities are in NAME_class for each class; of two classes, NAME alone is the second's.
    """
    if not isinstance(name, str):
        raise InputError("predictions must be the name of the table's column that holds them.")

    def numbers(column: str) -> Any:
        return column_values(raw, raw.require(column), Column(column), site_codes=False)

    each = {label: f"{name}_{label}" for label in classes}
    if not classes:
        return numbers(name)
    if all(map(raw.positions, each.values())):
        return pd.DataFrame({label: numbers(column) for label, column in each.items()})
    if len(classes) > 2 or not raw.positions(name):
        raise InputError(
            f"The table needs a probability for each class, in {quoted(each.values())}."
        )
    return pd.DataFrame({classes[0]: 1 - numbers(name), classes[1]: numbers(name)})


def _outcome(
    raw: RawTable, y: Any, study: Study | None, *, labels: bool
) -> tuple[Any, tuple[str, ...]]:
    column = study.outcome_column if study else Column("y")
    if y is UNKNOWN:
        return np.full(raw.n_rows, -1 if labels else np.nan), column.levels
    if y is not IN_TABLE and not labels and not column.missing_codes:
        return as_outcome(y, raw.n_rows), ()
    if y is IN_TABLE:
        position = raw.require(column.name)
    else:
        raw, position = raw_column(as_series(y, raw.n_rows, "y"), "y"), 0
    if not labels:
        return column_values(raw, position, column), ()
    if study:
        cells = column_values(raw, position, column)
    else:
        cells = column_levels(raw, 0, found_levels(raw, 0))
    return cells.codes.astype(np.int64), tuple(cells.categories)


def _weights(raw: RawTable, given: Any, study: Study | None) -> Floats:
    name = "sample_weight"
    if (position := _role(raw, given, name, study and study.weight)) is not None:
        name, column = f"Column {raw.name(position)!r}", Column(raw.header[position])
        given = column_values(raw, position, column, site_codes=False)
    return as_weights(None if given is False else given, raw.n_rows, name)


def _ids(raw: RawTable, given: Any, study: Study | None) -> np.ndarray | None:
    name = "groups"
    if (position := _role(raw, given, name, study and study.id)) is not None:
        name, given = f"Column {raw.name(position)!r}", column_levels(raw, position)
    return as_ids(None if given is False else given, raw.n_rows, name)


def _design(raw: RawTable, study: Study, ids: np.ndarray | None) -> dict[str, Any]:
    """A survey's strata and clusters. Without a column of clusters, each person is one."""
    if not (study.strata or study.cluster):
        return {}

    def codes(name: str | None, otherwise: Ints) -> Ints:
        if name is None:
            return otherwise
        ids = as_ids(column_levels(raw, raw.require(name)), raw.n_rows, f"Column {name!r}")
        return otherwise if ids is None else as_groups(ids)

    strata = codes(study.strata, np.zeros(raw.n_rows, np.int64))
    clusters = codes(study.cluster, np.arange(raw.n_rows) if ids is None else as_groups(ids))
    return {"strata": strata, "clusters": as_groups(strata * raw.n_rows + clusters)}


def _likely_people(raw: RawTable) -> dict[str, pd.Series]:
    """The columns whose names say that they are of people, and a frame's index if its name does."""
    named = (j for j, name in enumerate(raw.header) if named_as(name) == "person")
    found = {raw.header[j]: pd.Series(column_levels(raw, j)) for j in named}
    if named_as(name := str(row_labels(raw).name)) == "person":
        found[name] = raw.lines.to_series()
    return found


def _events(raw: RawTable, given: Any, study: Study | None, *, labels: bool) -> Floats | None:
    if (position := _role(raw, given, "event", study and study.event)) is not None:
        assert study is not None
        return table_events(raw, position, study)
    if given is None or given is False:
        return None
    if labels:
        raise InputError("A classification has no censored times. Leave out event=.")
    if study is not None and not study.event:
        raise InputError(
            'The study names no event, so it takes no event=. Add event = "..." to it.'
        )
    name = _event_name(raw, given)
    return study_events(given, raw.n_rows, f"event ({name!r})" if name else "event", study, name)


def _event_name(raw: RawTable, event: Any) -> str:
    """The name of the `event` argument, unless it is left over from a column that was turned."""
    name, cells = _name_of(event), np.asarray(to_pandas(event)).ravel()
    if not marks_censoring(name):
        return ""
    if (position := raw.find(name)) is not None:
        own = raw.columns[position].stored
        return name if own is None or len(own) != len(cells) or (own == cells).any() else ""
    # CDISC's CNSR holds numbers, so these come from a comparison such as CNSR == 0.
    return "" if cells.dtype == bool and name.casefold() == "cnsr" else name


def _name_of(values: Any) -> str:
    values = to_pandas(values)
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    return name if isinstance(name := getattr(values, "name", None), str) else ""


def _check_cells(rows: Rows, outcome: Column) -> None:
    """Refuse the cells that would plainly give a wrong result."""
    table, others = rows.table, rows.other_outcomes
    for column, values in zip(table.columns, table.values, strict=True):
        if not column.levels:
            refuse_codes(column, values)
    if rows.task == "classification":
        return
    plan = rows.study.plan if rows.study else ()
    fitted = {
        model.formula.outcome.column
        for model in plan
        if model.formula.outcome and model.family != "logistic"
    }
    if not plan or outcome.name in fitted or all(m.family != "logistic" for m in plan):
        _check_outcome(outcome, rows.y, declared=rows.study is not None)
    for column, values in zip(others.columns, others.values, strict=True) if others else ():
        if column.name in fitted:
            _check_outcome(column, values, declared=True)
        else:
            refuse_codes(column, values, outcome=True)
    if rows.event is not None:
        warn_of_negative_times(rows.y, outcome.name)


def _check_outcome(column: Column, y: Floats, *, declared: bool) -> None:
    refuse_codes(column, y, outcome=True)
    known = y[~np.isnan(y)]
    if len(known) <= (_FEW_ROWS // 3 if declared else _FEW_ROWS):
        return
    low, high = known.min(), known.max()
    could_be_more = column.range is not None and column.range[1] > high
    two_values = (low, high) in ((0, 1), (1, 2), (-1, 1)) and np.isin(known, (low, high)).all()
    if two_values and not could_be_more:
        raise InputError(
            f"The outcome {column.name!r} has only two values, and each of its quantiles is one of "
            'them. In a study, fit family = "logistic" for odds ratios, or predict classes with '
            'task = "classification". Without a study, use a classifier. If it is a count that can '
            "be larger, say so in the study, as with bounds = [0, inf]."
        )


def _role(raw: RawTable, given: Any, argument: str, column: Any) -> int | None:
    """The position of the study's column for this role, unless the argument gives its values."""
    if given is False and column:
        raise InputError(f"{argument}=False contradicts the study, which names {column!r}.")
    if given is not None or not column:
        return None
    if (position := raw.find(column)) is None:
        # Without its weights or ids, a site's standard errors and coverage would be wrong.
        role = {"groups": "id", "sample_weight": "weight"}.get(argument, argument)
        raise InputError(
            f"The study's {role} is the column {column!r}, "
            f"which X lacks. Add that column, or pass {argument}= where the method takes it."
        )
    return position


def _label_type(raw: RawTable, given: Any) -> type:
    if given is UNKNOWN or given is IN_TABLE:
        return str
    y = as_series(given, raw.n_rows, "y")
    seen = list(y.dropna().unique()) or ([y.dtype.type(0)] if y.dtype.kind in "biuf" else [""])
    kinds = {bool: (bool, np.bool_), int: (numbers.Integral,), float: (numbers.Real,)}
    return next((t for t, kind in kinds.items() if all(isinstance(x, kind) for x in seen)), str)


class Predicted(NamedTuple):
    """What a predictor says of some rows, where it has nothing but the predictions to say."""

    predictions: Predictions
