"""Learning how large the errors are, from out-of-fold residuals and the sources' scale models."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace as replace_fields

from fedquantile.arrays import Floats
from fedquantile.data.design import Design
from fedquantile.predictor.blend import WeightPrior, cross_blend
from fedquantile.predictor.families import LearningProblem, fit_curves
from fedquantile.predictor.inputs import PredictorInputs, completed
from fedquantile.predictor.link import backward
from fedquantile.predictor.losses import LogScale
from fedquantile.predictor.stack import Point, Scale, point_scores, sources_log_scale
from fedquantile.release.messages.models import Link, Smooth

# The prior weight of the site's own model is a half at this many rows.
_HALF_TRUST_ALONE, _HALF_TRUST_BORROWING = 50, 300
_SOURCE_WEIGHT = 0.8
_PRIOR_SD = 0.22
_DAMPING = 0.4  # keeps errors near zero from dominating their logarithms
_LEAST_ERROR = 1e-7
_MOST_SCALE_SOURCES = 8
_FEWEST_ROWS = 12


class FittedScale(NamedTuple):
    scale: Scale
    held_out: Floats  # log scales


def fit_scale(problem: LearningProblem, link: Link, point: Point, held_out: Floats) -> FittedScale:
    """Stack the site's own model of the errors of `held_out` with the mean of the sources'."""
    errors = np.abs(problem.y - held_out) + _LEAST_ERROR
    predicted = backward(link, held_out[0])
    rows = len(predicted)
    of_sources = _scale_weights(point)
    candidates, means = [], []
    own = None
    if rows >= _FEWEST_ROWS and problem.limits.budget > 2:
        damped = np.log(errors / errors.mean() + _DAMPING)
        on_errors = replace(problem, X=np.vstack([problem.X, predicted]), y=damped)
        own = fit_curves(on_errors, min(rows // 20, 10))
        candidates.append(own.held_out)
        means.append(
            rows / (rows + (_HALF_TRUST_BORROWING if of_sources.any() else _HALF_TRUST_ALONE))
        )
    if of_sources.any():
        candidates.append(
            sources_log_scale(point.sources, of_sources, problem.X, predicted, link)[None]
        )
        means.append(_SOURCE_WEIGHT)
    prior = WeightPrior(np.array(means), np.full(len(means), _PRIOR_SD))
    stacked = np.array(candidates).reshape(len(means), 1, rows)
    blend, logs = cross_blend(stacked, errors, LogScale(), prior, problem.folds)
    intercept, model = float(blend.intercept[0, 0]), None
    if own is not None and isinstance(own.released, Smooth) and (weight := blend.weights[0]) > 0:
        # The intercept goes into the model, so that a source can release the model as it is.
        model = replace_fields(
            own.released,
            intercept=weight * own.released.intercept + np.clip(intercept, -1e5, 1e5),
            coefficients=weight * own.released.coefficients,
        )
        intercept = 0.0
    weights = of_sources * blend.weights[-1] if of_sources.any() else of_sources
    typical = float(np.log(errors.mean()))
    return FittedScale(Scale(typical, intercept, model, weights, np.zeros(0)), logs[0])


def gap_errors(inputs: PredictorInputs, point: Point, link: Link, X: Floats) -> Floats:
    """For each column, at its first term: how far emptying it moves the prediction, on average.

    It is zero for a flagged column, whose empty cells the scale model has learnt from.
    """
    places = [p for p in Design(inputs.columns).places if p.start not in inputs.flagged]
    gaps = np.zeros(len(inputs.mean))
    if not places:
        return gaps
    count = min(int(np.clip(600 // len(places), 4, 40)), X.shape[1])
    some = X[: len(gaps), np.linspace(0, X.shape[1] - 1, count).astype(int)]
    copies = np.repeat(some[:, None], len(places) + 1, axis=1)
    for j, place in enumerate(places):
        copies[place, j] = np.nan
    filled = completed(inputs, copies.reshape(len(gaps), -1)).X
    scores = point_scores(point, filled, link).reshape(-1, count)
    moved = np.abs(scores[:-1] - scores[-1]).mean(axis=1)
    gaps[[place.start for place in places]] = np.minimum(moved, 1e6)
    return gaps


def _scale_weights(point: Point) -> Floats:
    """Weights that sum to one, on the scale models of the sources that count most."""
    has_scale = np.array([source.part.scale is not None for source in point.sources])
    weights = np.sqrt(point.source_weights.sum(axis=1)) * has_scale
    weights[np.argsort(-weights, kind="stable")[_MOST_SCALE_SOURCES:]] = 0
    return weights / weights.sum() if weights.any() else weights
