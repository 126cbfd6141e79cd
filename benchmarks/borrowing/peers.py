"""Tuned LightGBM at the target alone, with each of MAPIE's methods."""

import itertools

import numpy as np
import pandas as pd
from lightgbm import Dataset, LGBMRegressor, cv, train
from mapie.classification import SplitConformalClassifier
from mapie.conformity_scores import AbsoluteConformityScore
from mapie.regression import ConformalizedQuantileRegressor, CrossConformalRegressor
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.model_selection import KFold

from benchmarks.borrowing.cases import Case, joined

FIXED = {"learning_rate": 0.1, "n_jobs": 1, "verbose": -1, "min_data_in_bin": 1, "seed": 0}
GRID = [
    {"num_leaves": leaves, "min_child_samples": rows, "colsample_bytree": share}
    for (leaves, share), rows in itertools.product([(3, 0.5), (12, 0.8)], [3, 10])
]
CQR_ROWS = 21  # MAPIE refuses to calibrate on fewer at 90%
FOLDS = KFold(5, shuffle=True, random_state=0)


class _Booster(ClassifierMixin, BaseEstimator):
    """A fitted booster that gives every class a probability, also one that it has not seen."""

    def __init__(self, booster, classes: int):
        self.booster, self.classes = booster, classes

    def fit(self, X, y):
        self.n_features_in_, self.classes_ = X.shape[1], np.arange(self.classes)
        return self

    def predict_proba(self, X):
        return self.booster.predict(X, num_threads=1)

    def predict(self, X):
        return self.predict_proba(X).argmax(axis=1)


def tuned(X: np.ndarray, y: np.ndarray, **task) -> dict:
    """The settings and number of trees with the least five-fold error."""
    trials = []
    for settings in GRID:
        settings = FIXED | settings | task
        found = cv(
            settings | {"early_stopping_round": 20},
            Dataset(X, y),
            num_boost_round=300,
            folds=list(FOLDS.split(X)),
        )
        errors = next(iter(found.values()))
        trials.append((errors[-1], settings | {"n_estimators": len(errors)}))
    return min(trials, key=lambda trial: trial[0])[1]


def mapie_regions(case: Case, level: float) -> dict[str, np.ndarray]:
    """Each method's intervals (rows, 2) or sets (rows, classes) at the test rows."""
    rows = joined(case.fitting, case.calibration, case.test)
    known, fitting = len(rows.y) - len(case.test.y), len(case.fitting.y)
    X = pd.get_dummies(rows.X).astype(float)
    X = X.fillna(X.iloc[:fitting].median()).fillna(0).to_numpy()
    if case.classes:
        y = np.searchsorted(case.classes, rows.y[:known])
        return _sets(X, y, fitting, len(case.classes), level)
    return _intervals(X, rows.y[:known], fitting, level)


def _intervals(X: np.ndarray, y: np.ndarray, fitting: int, level: float) -> dict[str, np.ndarray]:
    X, test = np.split(X, [len(y)])
    settings = tuned(X, y, objective="regression")
    methods = {
        name: CrossConformalRegressor(
            LGBMRegressor(**settings), level, AbsoluteConformityScore(symmetric), cv=FOLDS
        ).fit_conformalize(X, y)
        for name, symmetric in [("CV+", True), ("CV+, two-sided", False)]
    }
    quantiles = LGBMRegressor(**settings | {"objective": "quantile", "alpha": 0.5})
    fitting = min(fitting, len(y) - CQR_ROWS)
    cqr = ConformalizedQuantileRegressor(quantiles, level).fit(X[:fitting], y[:fitting])
    cqr.conformalize(X[fitting:], y[fitting:])
    regions = {name: method.predict_interval(test)[1] for name, method in methods.items()}
    regions["CQR"] = cqr.predict_interval(test, symmetric_correction=True)[1]
    return {name: np.sort(bounds[:, :, 0], axis=1) for name, bounds in regions.items()}


def _sets(X: np.ndarray, y: np.ndarray, fitting: int, classes: int, level: float) -> dict:
    settings = tuned(X[:fitting], y[:fitting], objective="multiclass", num_class=classes)
    rounds = settings.pop("n_estimators")
    model = _Booster(train(settings, Dataset(X[:fitting], y[:fitting]), rounds), classes).fit(X, y)
    regions = {}
    # MAPIE refuses APS if the calibration rows have only two classes.
    for score in ("lac", "aps") if len(set(y[fitting:])) > 2 else ("lac",):
        cp = SplitConformalClassifier(model, level, conformity_score=score)
        cp.conformalize(X[fitting : len(y)], y[fitting:])
        sets = cp.predict_set(X[len(y) :])[1][:, :, 0].astype(bool)
        # Like ours, a set is never empty.
        sets[np.arange(len(sets)), model.predict(X[len(y) :])] |= ~sets.any(axis=1)
        regions[score.upper()] = sets
    return regions
