"""MAPIE and crepes at the target alone, around the same point network.

A method that learns a scale or bins does so on the target's score rows, and calibrates on its
calibration rows. One that learns nothing calibrates on both.
"""

import numpy as np
from crepes import ConformalClassifier, ConformalPredictiveSystem, ConformalRegressor
from crepes.extras import DifficultyEstimator, hinge
from mapie.classification import SplitConformalClassifier
from mapie.conformity_scores import AbsoluteConformityScore, ResidualNormalisedScore
from mapie.regression import SplitConformalRegressor
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import GammaRegressor

from benchmarks.papers.ours import LEVEL
from benchmarks.protocols import Draw, Rows


class _GivenPoints(RegressorMixin, BaseEstimator):
    """Reads the network's prediction from the last column."""

    def fit(self, X, y):
        self.n_features_in_ = X.shape[1]
        return self

    def predict(self, X):
        return X[:, -1]


class _GivenProbabilities(ClassifierMixin, BaseEstimator):
    def fit(self, X, y):
        self.n_features_in_, self.classes_ = X.shape[1], np.arange(X.shape[1])
        return self

    def predict_proba(self, X):
        return X

    def predict(self, X):
        return X.argmax(axis=1)


class _Scale(RegressorMixin, BaseEstimator):
    """`model` of the absolute residual, on the columns and the standardised prediction."""

    def __init__(self, model):
        self.model = model

    def fit(self, X, y):
        self.centre_, self.spread_ = X.mean(axis=0), X.std(axis=0) + 1e-12
        self.model.fit(self._inputs(X), y)
        self.n_features_in_ = X.shape[1]
        return self

    def predict(self, X):
        return self.model.predict(self._inputs(X))

    def _inputs(self, X):
        return np.clip((X - self.centre_) / self.spread_, -3, 3)


def _inputs(rows: Rows) -> np.ndarray:
    return rows.predictions if rows.predictions.ndim == 2 else np.c_[rows.X, rows.predictions]


def _residuals(rows: Rows) -> np.ndarray:
    return rows.y - rows.predictions


def _held_out(draw: Draw) -> Rows:
    return draw.target.score.join(draw.calibration)


def _mapie(cls, draw: Draw, rows: Rows, **settings) -> np.ndarray:
    model = (_GivenProbabilities() if draw.classes else _GivenPoints()).fit(_inputs(rows), rows.y)
    cp = cls(estimator=model, confidence_level=LEVEL, **settings)
    cp.conformalize(_inputs(rows), rows.y)
    predict = cp.predict_set if draw.classes else cp.predict_interval
    found = predict(_inputs(draw.test))[1][:, :, 0]
    return found.astype(bool) if draw.classes else np.sort(found, axis=1)


def _normalised(draw: Draw, model) -> np.ndarray:
    rows = draw.target.score
    scale = _Scale(model).fit(_inputs(rows), np.abs(_residuals(rows)) + 1e-9)
    score = ResidualNormalisedScore(scale, prefit=True)
    return _mapie(SplitConformalRegressor, draw, draw.calibration, conformity_score=score)


def _crepes_normalised(draw: Draw, cls) -> np.ndarray:
    rows, calibration, test = draw.target.score, draw.calibration, draw.test
    difficulty = DifficultyEstimator().fit(rows.X, residuals=_residuals(rows))
    cp = cls().fit(_residuals(calibration), sigmas=difficulty.apply(calibration.X))
    return cp.predict_int(test.predictions, sigmas=difficulty.apply(test.X), confidence=LEVEL)


def _bins(draw: Draw, rows: Rows) -> np.ndarray:
    """Thirds of the prediction, or of the highest probability, over the held-out rows."""

    def key(part: Rows) -> np.ndarray:
        return part.predictions.max(axis=1) if draw.classes else part.predictions

    return np.digitize(key(rows), np.quantile(key(_held_out(draw)), [1 / 3, 2 / 3]))


def _crepes_mondrian(draw: Draw) -> np.ndarray:
    rows = _held_out(draw)
    cp = ConformalRegressor().fit(_residuals(rows), bins=_bins(draw, rows))
    return cp.predict_int(draw.test.predictions, bins=_bins(draw, draw.test), confidence=LEVEL)


def _crepes_sets(draw: Draw, mondrian: bool) -> np.ndarray:
    rows = _held_out(draw)
    own, new = (_bins(draw, part) if mondrian else None for part in (rows, draw.test))
    cp = ConformalClassifier().fit(hinge(rows.predictions)[np.arange(len(rows)), rows.y], bins=own)
    sets = cp.predict_set(hinge(draw.test.predictions), bins=new, confidence=LEVEL, seed=draw.seed)
    return sets.astype(bool)


INTERVALS = {
    "MAPIE absolute": lambda d: _mapie(SplitConformalRegressor, d, _held_out(d)),
    "MAPIE two-sided": lambda d: _mapie(
        SplitConformalRegressor, d, _held_out(d), conformity_score=AbsoluteConformityScore(False)
    ),
    "MAPIE normalised, linear": lambda d: _normalised(d, GammaRegressor(alpha=1.0)),
    "MAPIE normalised, forest": lambda d: _normalised(
        d, ExtraTreesRegressor(30, min_samples_leaf=5, max_features=0.5, random_state=0)
    ),
    "crepes normalised": lambda d: _crepes_normalised(d, ConformalRegressor),
    "crepes predictive system": lambda d: _crepes_normalised(d, ConformalPredictiveSystem),
    "crepes Mondrian": _crepes_mondrian,
}
SETS = {
    "MAPIE lac": lambda d: _mapie(SplitConformalClassifier, d, _held_out(d)),
    "MAPIE aps": lambda d: _mapie(
        SplitConformalClassifier, d, _held_out(d), conformity_score="aps"
    ),
    "crepes hinge": lambda d: _crepes_sets(d, False),
    "crepes Mondrian": lambda d: _crepes_sets(d, True),
}
