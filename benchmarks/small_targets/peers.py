"""Tuned LightGBM at the target alone, with MAPIE's CV+, and a forest with crepes."""

import itertools
import logging

import numpy as np
import pandas as pd
from crepes import ConformalClassifier, WrapRegressor
from crepes.extras import DifficultyEstimator, hinge
from lightgbm import Dataset, LGBMRegressor, cv, train
from mapie.classification import SplitConformalClassifier
from mapie.conformity_scores import AbsoluteConformityScore
from mapie.regression import CrossConformalRegressor
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.model_selection import KFold

from benchmarks.small_targets.draws import LEVEL, classes_of, draw, measure

FIXED = {"learning_rate": 0.1, "n_jobs": 1, "verbose": -1, "min_data_in_bin": 1, "seed": 0}
GRID = [
    {"num_leaves": leaves, "min_child_samples": rows, "colsample_bytree": share}
    for (leaves, share), rows in itertools.product([(3, 0.5), (12, 0.8)], [3, 10])
]
FOREST = {"n_estimators": 60, "min_samples_leaf": 3, "oob_score": True, "random_state": 0}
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


def peers(table: str, size: int, repeat: int, data: str) -> dict[str, dict[str, float]]:
    """Each method's coverage and score."""
    logging.disable(logging.WARNING)
    _, rows, test = draw(table, size, repeat, data)
    X = pd.get_dummies(pd.concat([rows.X, test.X])).astype(float)
    X, new = np.split(X.fillna(X.iloc[:size].median()).fillna(0).to_numpy(), [size])
    if classes := classes_of(table, data):
        found = _sets(X, np.searchsorted(classes, rows.y), new, len(classes))
    else:
        found = _intervals(X, rows.y, new)
    return {name: measure(test, regions, classes) for name, regions in found.items()}


def _intervals(X: np.ndarray, y: np.ndarray, new: np.ndarray) -> dict[str, np.ndarray]:
    model, found = LGBMRegressor(**tuned(X, y, objective="regression")), {}
    for name, symmetric in [("MAPIE CV+", True), ("MAPIE CV+, two-sided", False)]:
        cp = CrossConformalRegressor(model, LEVEL, AbsoluteConformityScore(symmetric), cv=FOLDS)
        found[name] = np.sort(cp.fit_conformalize(X, y).predict_interval(new)[1][:, :, 0], axis=1)
    # Out of bag, so that crepes too has every row both fit and calibrate.
    forest = WrapRegressor(RandomForestRegressor(max_features=0.5, **FOREST))
    forest.fit(X, y)
    hard = DifficultyEstimator().fit(X, learner=forest.learner, scaler=True, oob=True, beta=0.5)
    for name, more in [("crepes", {}), ("crepes, normalised", {"de": hard})]:
        forest.calibrate(X, y, oob=True, **more)
        found[name] = forest.predict_int(new, confidence=LEVEL)
    return found


def _sets(X: np.ndarray, y: np.ndarray, new: np.ndarray, classes: int) -> dict[str, np.ndarray]:
    fitting = 2 * len(y) // 3 + 1
    settings = tuned(X[:fitting], y[:fitting], objective="multiclass", num_class=classes)
    rounds = settings.pop("n_estimators")
    model = _Booster(train(settings, Dataset(X[:fitting], y[:fitting]), rounds), classes).fit(X, y)
    cp = SplitConformalClassifier(model, LEVEL).conformalize(X[fitting:], y[fitting:])
    mapie = cp.predict_set(new)[1][:, :, 0].astype(bool)
    forest = RandomForestClassifier(**FOREST).fit(X, y)
    scores = hinge(forest.oob_decision_function_, forest.classes_, y)
    shares = np.zeros((len(new), classes))
    shares[:, forest.classes_] = forest.predict_proba(new)
    crepes = ConformalClassifier().fit(scores).predict_p(hinge(shares), smoothing=False) > 1 - LEVEL
    # Like ours, a set is never empty.
    for sets, likeliest in ((mapie, model.predict(new)), (crepes, shares.argmax(axis=1))):
        sets[np.arange(len(sets)), likeliest] |= ~sets.any(axis=1)
    return {"MAPIE": mapie, "crepes": crepes}
