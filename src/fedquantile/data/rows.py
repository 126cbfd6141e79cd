"""A site's rows with their roles. Every frame and file becomes `Rows` here, and nowhere else."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.data.events import (
    marks_censoring,
    refuse_undeclared_event,
    study_events,
    warn_of_negative_times,
)
from fedquantile.data.meaning.codes import refuse_codes
from fedquantile.data.meaning.identifiers import refuse_other_order, refuse_repeated_people
from fedquantile.data.names import level_text, match_levels, named
from fedquantile.data.plan import outcome_of
from fedquantile.data.study import Column, Role, Study, Task
from fedquantile.data.table import Table, as_levels, as_numbers, as_table, recode, to_pandas
from fedquantile.data.vectors import (
    as_groups,
    as_ids,
    as_labels,
    as_outcome,
    as_series,
    as_weights,
    time_and_event,
)
from fedquantile.errors import InputError, naming, quoted

UNKNOWN = object()  # as `y`: the rows are to be predicted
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
    """Explanatory columns, and for each row its outcome, weight, group and prediction."""

    table: Table
    y: Any  # floats, NaN where missing; or positions in `classes`, −1 where missing
    task: Task = "regression"
    classes: tuple[str, ...] = ()
    label_type: type = str  # in which the user gave the classes
    event: Bools | None = None  # if `y` is a time: False where it is censored
    weights: Floats | None = None
    ids: np.ndarray | None = None  # text
    groups: Ints | None = None  # 0, 1, ..., one for each id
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
        return self.has_outcome if self.weights is None else self.has_outcome & (self.weights > 0)

    @property
    def units(self) -> Ints:
        """What is independent: each row's group, or with no ids its own position."""
        return np.arange(len(self)) if self.groups is None else self.groups

    @property
    def n_units(self) -> int:
        return int(self.units.max(initial=-1)) + 1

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
        """These rows, with the groups numbered again."""
        return Rows(
            table=self.table.take(rows),
            y=self.y[rows],
            task=self.task,
            classes=self.classes,
            label_type=self.label_type,
            event=None if self.event is None else self.event[rows],
            weights=None if self.weights is None else self.weights[rows],
            ids=None if self.ids is None else self.ids[rows],
            groups=None if self.groups is None else as_groups(self.groups[rows]),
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
    with naming(None if site is None else f"Site {level_text(site)!r}"):
        X = to_pandas(X)
        y, event = time_and_event(y, event)
        table = as_table(X, study) if table is None else table
        n, labels = table.n_rows, task == "classification"
        refuse_other_order(
            X,
            y=y,
            sample_weight=sample_weight,
            groups=groups,
            event=event,
            predictions=predictions,
            sites=sites,
        )
        if new := y is UNKNOWN:
            y = np.full(n, np.nan)
        outcome, classes = _outcome(y, n, study, labels=labels)
        happened = None if new else _events(X, event, n, study, labels=labels)
        if happened is not None:
            outcome = np.where(np.isnan(happened), np.nan, outcome)
        weight = _role(
            X, sample_weight, "sample_weight", study.weight if study and weighted else None
        )
        group = _role(X, groups, "groups", study.id if study else None)
        ids = as_ids(group[0], n, group[1])
        rows = Rows(
            table=table,
            y=outcome,
            task=task,
            classes=classes,
            label_type=_label_type(as_series(y, n, "y")) if labels else str,
            event=None if happened is None else happened == 1,
            weights=as_weights(weight[0], n, weight[1]),
            ids=ids,
            groups=as_groups(ids),
            predictions=as_predictions(predictions, n),
            study=study,
            other_outcomes=_other_outcomes(X, study),
            labels=X.index if isinstance(X, pd.DataFrame) else None,
        )
        if not new:
            name = study.outcome if study else _name_of(y) or "y"
            if isinstance(X, pd.DataFrame):
                if groups is None and (study is None or study.id is None):
                    within = None if sites is None else as_labels(sites, n, name="sites")[0]
                    refuse_repeated_people(X, within)
                if event is None and not labels and (study is None or study.event is None):
                    refuse_undeclared_event(X, name)
            _check_cells(rows, study.outcome_column if study else Column(name))
        return rows


def frame_rows(frame: Any, study: Study, **more: Any) -> Rows:
    """The rows of a frame that holds the outcome too, under the study's name for it."""
    frame = to_pandas(frame)
    if (y := _column(frame, study.outcome)) is None:
        raise InputError(f"The table must be a frame with the study's outcome, {study.outcome!r}.")
    return make_rows(frame, y, study=study, task=study.task, **more)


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


def named_predictions(
    numbers: Callable[[str], Floats | None], name: str, classes: Sequence[str]
) -> Any:
    """The predictions in a table's column `name`, whose `numbers` are None if it is not there.

    Probabilities are in NAME_class for each class; of two classes, NAME alone is the second's.
    """
    each = {label: numbers(f"{name}_{label}") for label in classes}
    if classes and all(values is not None for values in each.values()):
        return pd.DataFrame(each)
    if len(classes) > 2 or (values := numbers(name)) is None:
        wanted = quoted([f"{name}_{label}" for label in classes] or [name])
        what = "a probability for each class" if classes else "the predictions"
        raise InputError(f"The table needs {what}, in {wanted}.")
    return pd.DataFrame({classes[0]: 1 - values, classes[1]: values}) if classes else values


def frame_predictions(frame: Any, name: str, classes: Sequence[str]) -> Any:
    """`named_predictions` of a frame."""
    if not isinstance(name, str):
        raise InputError("predictions must be the name of the table's column that holds them.")

    def numbers(column: str) -> Floats | None:
        cells = _column(to_pandas(frame), column)
        return None if cells is None else as_numbers(cells, f"Column {column!r}")

    return named_predictions(numbers, name, classes)


def _outcome(y: Any, n: int, study: Study | None, *, labels: bool) -> tuple[Any, tuple[str, ...]]:
    column = study.outcome_column if study else Column("y")
    if labels:
        return as_levels(as_series(y, n, "y"), column)
    coded = column.missing_codes
    values = as_numbers(as_series(y, n, "y"), "y", coded) if coded else as_outcome(y, n)
    return values, ()


def _events(X: Any, given: Any, n: int, study: Study | None, *, labels: bool) -> Floats | None:
    values, where = _role(X, given, "event", study.event if study else None)
    if values is None:
        return None
    if labels:
        raise InputError("A classification has no censored times. Leave out event=.")
    if study is not None and not study.event:
        raise InputError(
            'The study names no event, so it takes no event=. Add event = "..." to it.'
        )
    name = str(study.event) if study and given is None else _event_name(X, given)
    return study_events(
        values, n, f"{where} ({name!r})" if given is not None and name else where, study, name
    )


def _event_name(X: Any, event: Any) -> str:
    """The name of the `event` argument, unless it is left over from a column that was turned."""
    name, cells = _name_of(event), np.asarray(to_pandas(event)).ravel()
    if not marks_censoring(name):
        return ""
    if (own := _column(X, name)) is not None:
        return name if len(own) != len(cells) or (own.to_numpy() == cells).any() else ""
    # CDISC's CNSR holds numbers, so these come from a comparison such as CNSR == 0.
    return "" if cells.dtype == bool and name.casefold() == "cnsr" else name


def _name_of(values: Any) -> str:
    values = to_pandas(values)
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    return name if isinstance(name := getattr(values, "name", None), str) else ""


def _other_outcomes(X: Any, study: Study | None) -> Table | None:
    if study is None or not study.other_outcomes or not isinstance(X, pd.DataFrame):
        return None
    return as_table(X, like=study.other_outcomes)


def _check_cells(rows: Rows, outcome: Column) -> None:
    """Refuse the cells that would plainly give a wrong result."""
    table, others = rows.table, rows.other_outcomes
    for column, values in zip(table.columns, table.values, strict=True):
        if not column.levels:
            refuse_codes(column, values)
    if rows.task == "classification":
        return
    _check_outcome(outcome, rows.y, declared=rows.study is not None)
    models = rows.study.models if rows.study else ()
    fitted = {outcome_of(model, rows.study).column for model in models if rows.study}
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
    if (
        (low, high) in ((0, 1), (1, 2), (-1, 1))
        and not could_be_more
        and ((known == low) | (known == high)).all()
    ):
        raise InputError(
            f"The outcome {column.name!r} has only two values, and each of its quantiles is one of "
            'them. Treat it as classes: task = "classification" in a study, or a classifier. If it '
            "is a count that can be larger, say so in the study, as with bounds = [0, inf]."
        )


def _role(X: Any, given: Any, argument: str, column: Role) -> tuple[Any, str]:
    """The argument's values, or else those of the study's column; and their name in messages."""
    if given is False:
        if column:
            raise InputError(f"{argument}=False contradicts the study, which names {column!r}.")
        return None, argument
    if given is not None or not column:
        return given, argument
    if (values := _column(X, column)) is None:
        # Without its weights or ids, a site's standard errors and coverage would be wrong.
        role = {"groups": "id", "sample_weight": "weight"}.get(argument, argument)
        raise InputError(
            f"The study's {role} is the column {column!r}, "
            f"which X lacks. Add that column, or pass {argument}= where the method takes it."
        )
    return values, f"Column {column!r}"


def _column(X: Any, name: str) -> pd.Series | None:
    found = named(list(map(str, X.columns)), name) if isinstance(X, pd.DataFrame) else []
    return X.iloc[:, found[0]] if found else None


def _label_type(y: pd.Series) -> type:
    seen = list(y.dropna().unique()) or ([y.dtype.type(0)] if y.dtype.kind in "biuf" else [""])
    kinds = {bool: (bool, np.bool_), int: (numbers.Integral,), float: (numbers.Real,)}
    return next((t for t, kind in kinds.items() if all(isinstance(x, kind) for x in seen)), str)
