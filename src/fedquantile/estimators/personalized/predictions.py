"""Outcomes and a user's predictions, checked and put in the order that the scores need."""

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from sklearn.exceptions import NotFittedError

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.conformal.rules import IntervalRule, Predicted, SetRule
from fedquantile.conformal.scores import Quantile, Signed
from fedquantile.errors import InputError, quoted
from fedquantile.schema.names import level_text, match_levels, sorted_levels
from fedquantile.schema.study import Study
from fedquantile.schema.table import as_numbers, to_pandas
from fedquantile.schema.vectors import as_labels, as_outcome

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
    classes = ()
    labels = ()
    ordered = True

    def outcomes(self, y: Any, n_rows: int) -> tuple[Floats, Bools]:
        """The outcomes, and which of them are missing."""
        values = _moderate(as_outcome(y, n_rows), "y")
        if outside := np.count_nonzero((values < self.bounds[0]) | (values > self.bounds[1])):
            raise InputError(
                f"y is outside the declared bounds {list(self.bounds)} in {outside} rows. "
                "Correct those rows, or the bounds."
            )
        return values, np.isnan(values)

    def ask(self, estimator: Any, X: Any, n_rows: int) -> Predicted:
        if isinstance(estimator, list | tuple):
            answers = [as_outcome(_call(one, "predict", X), n_rows) for one in estimator]
            return self.read(np.column_stack(answers), n_rows)
        return self.read(_call(estimator, "predict", X), n_rows)

    def read(self, predictions: Any, n_rows: int) -> Predicted:
        if not isinstance(self.score, Quantile):
            return Predicted(as_outcome(predictions, n_rows, "predictions"))
        values = _matrix(predictions, n_rows)
        if values.shape[1] not in (2, 3):
            raise InputError(
                "The 'quantile' score needs two or three predicted quantiles for each row, but got "
                f"{values.shape[1]}. Give (n, 2) or (n, 3) predictions, or a list of estimators."
            )
        return Predicted(np.sort(values, axis=1))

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
    bounds = (-np.inf, np.inf)

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(map(level_text, self.labels))

    def outcomes(self, y: Any, n_rows: int) -> tuple[Ints, Bools]:
        """Positions in the classes, −1 for any other label, and which labels are missing."""
        codes = as_labels(y, n_rows, self.classes)[0]
        return np.where(codes < len(self.labels), codes, -1), codes < 0

    def ask(self, estimator: Any, X: Any, n_rows: int) -> Predicted:
        answer = to_pandas(_call(estimator, "predict_proba", X))
        if hasattr(estimator, "classes_") and not isinstance(answer, pd.DataFrame):
            return self._by_name(_matrix(answer, n_rows), list(estimator.classes_))
        return self.read(answer, n_rows)

    def read(self, predictions: Any, n_rows: int) -> Predicted:
        predictions = to_pandas(predictions)
        values = _matrix(predictions, n_rows)
        if isinstance(predictions, pd.DataFrame):
            return self._by_name(values, list(predictions.columns))
        if not self.ordered:
            raise InputError(
                "An array of probabilities does not say which column is which class. Pass "
                "classes=[...] in the columns' order, or a frame whose columns are the classes."
            )
        return self._by_name(values, self.labels)

    def rule(self, y: Ints) -> SetRule:
        return SetRule(self.score)

    def _by_name(self, values: Floats, names: Sequence[Any]) -> Predicted:
        if values.shape[1] != len(names):
            raise InputError(
                f"The probabilities need one column for each of the classes {quoted(names)}, "
                f"but have {values.shape[1]}."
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
        return Predicted(probabilities)


Task: TypeAlias = Regression | Classification


def what_predicts(estimator: Any, predictions: Any) -> Uses:
    """Where the point predictions come from."""
    if estimator is not None and predictions is not None:
        raise InputError("Give an estimator or predictions, not both.")
    if estimator is not None:
        return "estimator"
    return "own" if predictions is None else "predictions"


def given_predictions(
    task: Task,
    uses: Uses,
    estimator: Any,
    X: Any,
    predictions: Any,
    n_rows: int,
    needed: Ints | slice = slice(None),
) -> Predicted | None:
    """The user's predictions, complete in the `needed` rows, or None if the library predicts."""
    if uses == "predictions" and predictions is None:
        raise InputError("This was fitted around given predictions, so pass predictions= too.")
    if uses != "predictions" and predictions is not None:
        around = "an estimator" if uses == "estimator" else "the library's own predictor"
        raise InputError(f"This was fitted around {around}. Leave predictions out, or fit again.")
    if uses == "own":
        return None
    given = (
        task.ask(estimator, X, n_rows) if uses == "estimator" else task.read(predictions, n_rows)
    )
    gaps = np.isnan(_moderate(given.values[needed], "predictions"))
    if missing := np.count_nonzero(gaps if gaps.ndim == 1 else gaps.any(axis=1)):
        raise InputError(f"The prediction is missing in {missing} rows. Fill it in, or drop them.")
    return given


def choose_classes(
    score: Any,
    *,
    classes: Any,
    study: Study | None,
    estimator: Any,
    y: pd.Series,
    predictions: Any,
    others: Iterable[str],
) -> Classification:
    """`classes`, else the study's, else the estimator's, else all that occur anywhere, sorted."""
    ordered = True
    if classes is not None:
        if isinstance(classes, str) or not isinstance(classes, Iterable):
            raise InputError(f"classes must be a list of labels; got {classes!r}.")
        labels = tuple(map(_plain, classes))
    elif study is not None:
        labels = _typed_like(y, study.classes)
    elif hasattr(estimator, "classes_"):
        labels = tuple(map(_plain, estimator.classes_))
    else:
        labels, ordered = _typed_like(y, _occurring(y, to_pandas(predictions), others)), False
    task = Classification(score, labels, ordered)
    if len(set(task.classes)) < max(len(labels), 2):
        raise InputError(
            f"The classes are {quoted(labels)}, but at least two are needed, none listed twice. "
            "Pass classes=[...]."
        )
    return task


def _occurring(y: pd.Series, predictions: Any, others: Iterable[str]) -> tuple[str, ...]:
    found, more = as_labels(y, len(y))[1], set(others)
    if isinstance(predictions, pd.DataFrame):
        named = [level_text(name) for name in predictions.columns]
        if found and max(match_levels(named, found), default=-1) < 0:
            raise InputError(
                f"The probabilities' columns {quoted(named)} name none of the labels. "
                "Name each column after its class."
            )
        more.update(named)
    return sorted_levels([*found, *(text for text in more if match_levels([text], found) == [-1])])


def _plain(label: Any) -> Label:
    label = label.item() if isinstance(label, np.generic) else label
    return label if isinstance(label, str | bool | int | float) else level_text(label)


def _typed_like(y: pd.Series, texts: Sequence[str]) -> tuple[Label, ...]:
    """Classes known only as text, as numbers or flags if the user's labels are."""
    seen = [_plain(label) for label in y.dropna().unique()]
    if not seen and y.dtype.kind in "biuf":
        seen = [_plain(y.dtype.type(0))]
    if seen and all(isinstance(label, bool) for label in seen):
        places = match_levels(texts, ("False", "True"))
        return tuple(map(bool, places)) if sorted(places) in ([0], [1], [0, 1]) else tuple(texts)
    if seen and all(isinstance(label, numbers.Real) for label in seen):
        kind = int if all(isinstance(label, int) for label in seen) else float
        try:
            typed = tuple(kind(text) for text in texts)
        except ValueError:
            return tuple(texts)
        if tuple(map(level_text, typed)) == tuple(texts):
            return typed
    return tuple(texts)


def _call(estimator: Any, method: str, X: Any) -> Any:
    if not hasattr(estimator, method):
        raise InputError(f"The estimator has no {method} method. Pass predictions= instead.")
    try:
        return getattr(estimator, method)(X)
    except NotFittedError:
        raise InputError(
            "The estimator is not fitted. Fit it first, on rows other than these, or leave it out "
            "to use the library's own predictor."
        ) from None


def _matrix(predictions: Any, n_rows: int) -> Floats:
    frame = to_pandas(predictions)
    if not isinstance(frame, pd.DataFrame):
        array = (
            np.array(frame, dtype=object) if isinstance(frame, list | tuple) else np.asarray(frame)
        )
        if array.ndim not in (1, 2):
            raise InputError(f"predictions must have one row a row, but have shape {array.shape}.")
        frame = pd.DataFrame(array)
    if len(frame) != n_rows:
        raise InputError(f"predictions has {len(frame)} rows, but X has {n_rows}.")
    values = np.empty(frame.shape)
    for j in range(frame.shape[1]):
        values[:, j] = as_numbers(frame.iloc[:, j], "predictions")
    return values


def _moderate(values: Floats, name: str) -> Floats:
    if huge := np.count_nonzero(np.abs(values) > _LARGEST):
        raise InputError(f"{name} has {huge} values beyond {_LARGEST}. Rescale or correct them.")
    return values
