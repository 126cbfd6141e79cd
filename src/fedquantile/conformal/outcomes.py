"""Outcomes and a user's predictions, checked and put in the order that the scores need."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from fedquantile.arrays import Floats, Ints
from fedquantile.conformal.scores import IntervalRule, Quantile, SetRule, Signed
from fedquantile.conformal.users_model import user_predictions
from fedquantile.disclosure.message import Message
from fedquantile.disclosure.screen import ScreenedRows
from fedquantile.errors import CalibrationWarning, InputError, quoted
from fedquantile.notes import warn
from fedquantile.study.names import level_text, match_levels, sorted_levels
from fedquantile.study.study import Task
from fedquantile.tables.rows import Predicted, Predictions, Rows, make_rows

Uses: TypeAlias = Literal["estimator", "predictions", "own"]
Label: TypeAlias = str | bool | int | float
_LARGEST = 1e45
_SUM_TOLERANCE = 0.02  # probabilities in files are often rounded
_ROWS_FOR_FLOOR = 20


@dataclass(frozen=True)
class Regression:
    """A numeric outcome, its score and its declared bounds."""

    score: Any
    bounds: tuple[float, float]
    task: ClassVar[Task] = "regression"
    classes = ()
    labels = ()
    ordered = True

    def outcomes(self, rows: Rows) -> Rows:
        """The rows, if their outcomes are possible."""
        y = _moderate(rows.y, "y")
        if outside := np.count_nonzero((y < self.bounds[0]) | (y > self.bounds[1])):
            raise InputError(
                f"y is outside the declared bounds {list(self.bounds)} in {outside} rows. "
                "Correct those rows, or the bounds."
            )
        return rows

    def arranged(self, given: Predictions) -> Predictions:
        """The points, or the quantiles in order."""
        width = _width(given)
        if not isinstance(self.score, Quantile):
            if width != 1:
                shape = given.values.shape
                raise InputError(f"predictions must have one value for each row; got {shape}.")
            return Predictions(given.values)
        if width not in (2, 3):
            raise InputError(
                "The 'quantile' score needs two or three predicted quantiles for each row, but got "
                f"{width}. Give (n, 2) or (n, 3) predictions, or a list of estimators."
            )
        return Predictions(np.sort(given.values, axis=1))

    def rule(self, y: Floats) -> IntervalRule:
        """The rule for fitting rows with these outcomes."""
        nonnegative = isinstance(self.score, Signed) and len(y) >= _ROWS_FOR_FLOOR and y.min() >= 0
        return IntervalRule(self.score, self.bounds, bool(nonnegative))


@dataclass(frozen=True)
class Classification:
    """The classes, as the user spells them, and the score."""

    score: Any
    labels: tuple[Label, ...]
    ordered: bool = True  # the user gave their order, so that an array's columns are known
    task: ClassVar[Task] = "classification"
    bounds = (-np.inf, np.inf)

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(map(level_text, self.labels))

    @property
    def label_array(self) -> np.ndarray:
        return np.array(
            self.labels, dtype=None if len(set(map(type, self.labels))) == 1 else object
        )

    def rule(self, y: Ints) -> SetRule:
        return SetRule(self.score)

    def outcomes(self, rows: Rows) -> Rows:
        """The rows with positions in these classes, −1 for any other label."""
        return rows.with_classes(self.classes)

    def arranged(self, given: Predictions) -> Predictions:
        """The probabilities in the order of the classes."""
        if given.names is None and not self.ordered:
            raise InputError(
                "An array of probabilities does not say which column is which class. Pass "
                "classes=[...] in the columns' order, or a frame whose columns are the classes."
            )
        names, values = given.names or self.labels, given.values.reshape(-1, _width(given))
        if _width(given) != len(names):
            raise InputError(
                f"The probabilities need one column for each of the classes {quoted(names)}, "
                f"but have {_width(given)}."
            )
        places = match_levels(map(level_text, names), self.classes)
        if min(places, default=-1) < 0 or len(set(places)) < len(places):
            raise InputError(
                f"The probabilities are for {quoted(names)}, but the classes are "
                f"{quoted(self.classes)}. Name each column after one class."
            )
        improper = ((values < 0) | (values > 1 + 1e-6)).any(axis=1)
        improper |= np.abs(values.sum(axis=1) - 1) > max(_SUM_TOLERANCE, 0.005 * len(names))
        if improper.any():
            raise InputError(
                f"In {np.count_nonzero(improper)} rows the predictions are not probabilities: "
                "they must lie from 0 to 1 and add up to 1."
            )
        # A class that the model does not know has probability zero.
        probabilities = np.zeros((len(values), len(self.labels)))
        probabilities[:, places] = values
        return Predictions(probabilities)


OutcomeKind: TypeAlias = Regression | Classification


def conformed(kind: OutcomeKind, rows: Rows) -> Rows:
    """The rows with their outcomes and predictions as the scores need them."""
    rows = kind.outcomes(rows)
    if rows.predictions is None:
        return rows
    given = kind.arranged(rows.predictions)
    gaps = np.isnan(_moderate(given.values, "predictions"))
    if missing := np.count_nonzero(gaps if gaps.ndim == 1 else gaps.any(axis=1)):
        raise InputError(f"The prediction is missing in {missing} rows. Fill it in, or drop them.")
    return replace(rows, predictions=given)


def source_rows(kind: OutcomeKind, data: ScreenedRows) -> Rows:
    """The same at a source, all of whose labels must be among the classes."""
    rows = conformed(kind, data)
    if not rows.has_outcome.all():
        raise InputError(
            f"Site {data.site!r} has labels that are not among the classes. "
            "List every label in classes=."
        )
    return rows


def calibration_rows(kind: OutcomeKind, given: Rows) -> Rows:
    """The same for calibration, which cannot leave a row out."""
    if missing := np.count_nonzero(~given.has_outcome):
        raise InputError(
            f"y is missing in {missing} of the {len(given)} calibration rows. Drop those rows; "
            "the guarantee is then for rows whose outcome is known."
        )
    if not len(given):
        raise InputError("There are no calibration rows. Give some that fit has not seen.")
    return warn_of_unlisted(conformed(kind, given))


def warn_of_unlisted(rows: Rows) -> Rows:
    """The calibration rows, whose outcomes were all known before they were `conformed`."""
    if unknown := np.count_nonzero(~rows.has_outcome):
        warn(
            CalibrationWarning,
            f"{unknown} calibration rows have a label that is not among the classes. They "
            "score infinity, which enlarges the sets. List every label in classes=.",
        )
    return rows


def new_rows(
    kind: OutcomeKind, uses: Uses, estimator: Any, X: Any, y: Any, predictions: Any, **roles: Any
) -> Rows:
    """Rows after fitting, which must come with what the fit had. `roles` go to `make_rows`."""
    if uses == "predictions" and predictions is None:
        raise InputError("This was fitted around given predictions, so pass predictions= too.")
    if uses != "predictions" and predictions is not None:
        around = "an estimator" if uses == "estimator" else "the library's own predictor"
        raise InputError(f"This was fitted around {around}. Leave predictions out, or fit again.")
    given = user_predictions(estimator if uses == "estimator" else None, X, predictions, kind.task)
    return make_rows(X, y, task=kind.task, predictions=given, weighted=False, **roles)


def choose_classes(
    score: Any, rows: Rows, *, classes: Any, estimator: Any, others: Iterable[str] = ()
) -> Classification:
    """`classes`, else the study's, else the estimator's, else all that occur anywhere, sorted."""
    ordered = True
    if classes is not None:
        if isinstance(classes, str) or not isinstance(classes, Iterable):
            raise InputError(f"classes must be a list of labels; got {classes!r}.")
        labels = tuple(map(_plain, classes))
    elif rows.study is not None:
        labels = _typed(rows.study.classes, rows.label_type)
    elif hasattr(estimator, "classes_"):
        labels = tuple(map(_plain, estimator.classes_))
    else:
        labels, ordered = _typed(_occurring(rows, others), rows.label_type), False
        if rows.label_type is float and len(labels) > max(len(rows) / 2, 10):
            raise InputError("y seems to be continuous. Use the regressor, or pass classes=[...].")
    kind = Classification(score, labels, ordered)
    if len(set(kind.classes)) < max(len(labels), 2):
        raise InputError(
            f"The classes are {quoted(labels)}, but at least two are needed, none listed twice. "
            "Pass classes=[...]."
        )
    return kind


def _occurring(rows: Rows, others: Iterable[str]) -> tuple[str, ...]:
    found, more = rows.occurring_classes, set(others)
    if rows.predictions is not None and rows.predictions.names is not None:
        named = [level_text(name) for name in rows.predictions.names]
        if found and max(match_levels(named, found), default=-1) < 0:
            raise InputError(
                f"The probabilities' columns {quoted(named)} name none of the labels. "
                "Name each column after its class."
            )
        more.update(named)
    return sorted_levels([*found, *(text for text in more if match_levels([text], found) == [-1])])


def _typed(texts: Sequence[str], label_type: type) -> tuple[Label, ...]:
    """Classes known only as text, as numbers or flags if the user's labels are."""
    if label_type is bool:
        places = match_levels(texts, ("False", "True"))
        return tuple(map(bool, places)) if sorted(places) in ([0], [1], [0, 1]) else tuple(texts)
    try:
        typed = tuple(map(label_type, texts))
    except ValueError:
        return tuple(texts)
    return typed if tuple(map(level_text, typed)) == tuple(texts) else tuple(texts)


def _width(given: Predictions) -> int:
    return 1 if given.values.ndim == 1 else given.values.shape[1]


def _plain(label: Any) -> Label:
    label = label.item() if isinstance(label, np.generic) else label
    return label if isinstance(label, str | bool | int | float) else level_text(label)


def _moderate(values: Floats, name: str) -> Floats:
    if huge := np.count_nonzero(np.abs(values) > _LARGEST):
        raise InputError(f"{name} has {huge} values beyond {_LARGEST}. Rescale or correct them.")
    return values


class UsersModel(Message, tag=True):
    """It is not saved: its predictions come with the rows."""

    def at(self, rows: Rows) -> Predicted:
        return Predicted(rows.predicted)
