"""A user's model: asking it, fitting it if it is not fitted, and knowing it again."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fedquantile.arrays import Floats, Ints
from fedquantile.conformal.predictors.cuts import knots
from fedquantile.disclosure.message import Message, require
from fedquantile.errors import InputError
from fedquantile.study.study import Task
from fedquantile.tables.readers.frames import to_pandas
from fedquantile.tables.rows import Rows, as_predictions
from fedquantile.tables.splits import MOST_ROWS, make_folds, one_of_each

_PROBE_ROWS, _FEWEST = 32, 5
_FOLDS = 10


class NotFittedModel(InputError):
    """The user's model cannot predict yet."""


def user_predictions(estimator: Any, X: Any, predictions: Any, task: Task) -> Any:
    """The `predictions`, or the estimator's for `X`, which it gets untouched."""
    if estimator is None:
        return predictions
    if predictions is not None:
        raise InputError("Give an estimator or predictions, not both.")
    if task == "regression":
        if isinstance(estimator, list | tuple):
            return np.column_stack([_call(one, "predict", X) for one in estimator])
        return _call(estimator, "predict", X)
    answer = to_pandas(_call(estimator, "predict_proba", X))
    named = hasattr(estimator, "classes_") and not isinstance(answer, pd.DataFrame)
    if named and np.shape(answer)[1:] == (len(estimator.classes_),):
        return pd.DataFrame(answer, columns=list(estimator.classes_))
    return answer


def _call(estimator: Any, method: str, X: Any) -> Any:
    from sklearn.exceptions import NotFittedError

    if not hasattr(estimator, method):
        raise InputError(f"The estimator has no {method} method. Pass predictions= instead.")
    try:
        if np.shape(X)[:1] == (0,) and method == "predict":
            return np.zeros(0)  # scikit-learn refuses a table without rows
        return getattr(estimator, method)(X)
    except AttributeError as error:
        learnt = any(name.endswith("_") for name in getattr(estimator, "__dict__", ()))
        if not isinstance(error, NotFittedError) and (learnt or not hasattr(estimator, "fit")):
            raise
        raise NotFittedModel(
            "The estimator is not fitted. Fit it first, on rows other than these."
        ) from None


def cross_fitted(
    estimator: Any, X: Any, y: Any, rows: Rows, fitting: Ints, seed: int
) -> tuple[Any, Rows]:
    """A copy that is fitted on the `fitting` rows, and predictions from copies without each row."""
    if len(fitting) < _FEWEST:
        raise InputError(
            f"The estimator is not fitted, and {len(fitting)} rows cannot fit it. Give at least "
            f"{2 * _FEWEST} rows with an outcome, or leave the estimator out."
        )
    outcome, others = _outcome(rows, y), np.setdiff1d(np.arange(len(rows)), fitting)
    rng, most = np.random.default_rng(seed), _FOLDS if len(fitting) <= 300 else None
    folds = make_folds(len(fitting), rows.take(fitting).groups, rng, most)
    model = _fitted_copy(estimator, X, outcome, fitting)
    parts = [
        _asked(_fitted_copy(estimator, X, outcome, fitting[~fold]), X, fitting[fold], rows.task)
        for fold in folds
    ]
    parts += [_asked(model, X, others, rows.task)] if len(others) else []
    # A class that a fold lacks has no probability there.
    every = pd.concat(parts).sort_index()
    given = every.fillna(0) if rows.classes else every.to_numpy()
    return model, replace(rows, predictions=as_predictions(given, len(rows)))


def refuse_training_rows(estimator: Any, X: Any, y: Any, rows: Rows) -> None:
    """Refuse rows that the model has learnt by heart, if a copy that is fitted on them shows it.

    That copy then predicts them as the model does, and a copy that has not seen them does worse.
    """
    at, seen = np.flatnonzero(rows.has_outcome), False
    if estimator is None or not 4 * _FEWEST <= len(at) <= MOST_ROWS:
        return
    with _attempt():
        outcome, given = _outcome(rows, y), _asked(estimator, X, at, rows.task)
        truth = pd.DataFrame(outcome[at], at)
        if rows.classes:
            truth = pd.get_dummies(truth[0], dtype=float)
        elif given.shape[1] > 1:
            truth = pd.concat([truth[0]] * given.shape[1], axis=1, ignore_index=True)

        def apart(one: pd.DataFrame, other: pd.DataFrame) -> float:
            return float(one.sub(other.loc[one.index], fill_value=0).abs().to_numpy().mean())

        again = _asked(_fitted_copy(estimator, X, outcome, at), X, at, rows.task)
        if (distance := apart(again, given)) <= 0.5 * apart(given, truth):
            held = np.random.default_rng(0).permutation(len(at)) % 5 == 0
            fresh = _asked(_fitted_copy(estimator, X, outcome, at[~held]), X, at[held], rows.task)
            error, honest = apart(given.loc[at[held]], truth), apart(fresh, truth)
            # An exact copy is proof. A near one, such as another seed's forest, needs a wide gap.
            ratio = 1.1 if distance <= 1e-6 * honest else 1.5 if len(at) >= 50 else np.inf
            seen = honest > ratio * error + 1e-3 * float(truth.to_numpy().std())
    if seen:
        raise InputError(
            "The estimator was fitted on these very rows, so its errors on them are too small and "
            "the guarantee would be void. Give rows that it has not seen, or give it unfitted, as "
            "sklearn.base.clone(estimator), to fit_conformalize."
        )


class ModelProbe(Message):
    """Made-up rows, and a few weighted sums of a model's predictions for them.

    Single predictions are not kept, since a nearest neighbour's would be a row's outcome.
    """

    names: tuple[str | int, ...] | None  # None for an array
    types: tuple[str, ...]
    columns: tuple[tuple[str | float | bool | None, ...], ...]
    sums: Floats
    tolerance: float

    def __post_init__(self) -> None:
        self.expect("sums", (3,))
        require(len(self.types) == len(self.columns), "the made-up rows are incomplete")

    @classmethod
    def of(cls, estimator: Any, X: Any, rows: Rows) -> "ModelProbe | None":
        """None if the model refuses such rows, or answers at random."""
        if estimator is None:
            return None
        with _attempt():
            X, rng, task = to_pandas(X), np.random.default_rng(0), rows.task
            frame = pd.DataFrame(X).iloc[one_of_each(rows.people, 0)[:MOST_ROWS]]
            names = tuple(frame.columns.tolist()) if isinstance(X, pd.DataFrame) else None
            cells = tuple(_made_up(column, rng) for _, column in frame.items())
            blank = cls(names, tuple(map(str, frame.dtypes)), cells, np.zeros(3), 0.0)
            values = blank._predictions(estimator, task)
            tolerance = float(1e-4 * values.std() + 1e-6 * np.abs(values).mean())
            probe = cls(blank.names, blank.types, cells, _sums(values), tolerance)
            if all(isinstance(n, str | int) for n in names or ()) and probe.fits(estimator, task):
                return probe
        return None

    def fits(self, estimator: Any, task: Task) -> bool:
        with _attempt():
            sums = _sums(self._predictions(estimator, task))
            return bool((np.abs(sums - self.sums) <= self.tolerance).all())
        return False

    def _predictions(self, estimator: Any, task: Task) -> Floats:
        parts = {
            name: pd.array(cells, kind) if kind == "category" else pd.Series(cells, dtype=kind)
            for name, kind, cells in zip(
                self.names or range(len(self.types)), self.types, self.columns, strict=True
            )
        }
        X = pd.DataFrame(parts) if self.names else pd.DataFrame(parts).to_numpy()
        return np.asarray(user_predictions(estimator, X, None, task), float).ravel()


def _sums(values: Floats) -> Floats:
    weights = np.sin(np.outer([1.1, 2.3, 3.7], np.arange(1, len(values) + 1) ** 2))
    return weights @ values / np.sqrt(len(values))


def _made_up(column: pd.Series, rng: np.random.Generator) -> tuple[Any, ...]:
    """Values that several people share, or else means of several people's."""
    counts, kind = column.value_counts(), column.dtype.kind
    values: list[Any] = counts.index[counts >= _FEWEST].tolist()
    if kind in "iuf" and len(counts) and counts[counts >= _FEWEST].sum() < counts.sum() / 2:
        means = knots(column.dropna().to_numpy(float), 8, _FEWEST)
        values = (means if kind == "f" else np.rint(means)).tolist()
    values = [one for one in values if isinstance(one, str | int | float)] or [None]
    return tuple(values[j] for j in rng.integers(len(values), size=_PROBE_ROWS))


@contextmanager
def _attempt() -> Iterator[None]:
    """A check that asks a model what it was never meant to answer may fail in any way."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        yield


def _outcome(rows: Rows, y: Any) -> np.ndarray:
    return np.asarray(to_pandas(y)).ravel() if rows.classes else np.asarray(rows.y)


def _fitted_copy(estimator: Any, X: Any, y: np.ndarray, at: Ints) -> Any:
    from sklearn.base import clone
    from sklearn.utils import _safe_indexing

    if isinstance(estimator, list | tuple):
        return [_fitted_copy(one, X, y, at) for one in estimator]
    if (copy := clone(estimator)) is estimator:
        raise InputError("The estimator is frozen, and cannot be fitted.")
    copy.fit(_safe_indexing(X, at), pd.Series(y[at]).infer_objects().to_numpy())
    return copy


def _asked(estimator: Any, X: Any, at: Ints, task: Task) -> pd.DataFrame:
    from sklearn.utils import _safe_indexing

    answer = user_predictions(estimator, _safe_indexing(X, at), None, task)
    return pd.DataFrame(answer if task == "classification" else np.asarray(answer)).set_axis(at)
