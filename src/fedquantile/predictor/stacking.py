"""The second layer of the stack: the site's own models, beside or on top of the borrowed one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace as replace_fields
from scipy.special import ndtr

from fedquantile.arrays import Floats
from fedquantile.predictor.blend import WeightPrior, cross_blend, even_prior
from fedquantile.predictor.families import (
    CrossFitted,
    LearningProblem,
    fit_curves,
    fit_on_residuals,
)
from fedquantile.predictor.losses import Softmax
from fedquantile.predictor.source_blend import SourceBlend
from fedquantile.predictor.source_models import SourceModels
from fedquantile.predictor.stack import Point
from fedquantile.release.messages.models import Model, Smooth, Trees
from fedquantile.release.messages.predictor import FAMILIES

_FEWEST_SHAPE_ROWS = 40
# The prior weights of the sources' blend, each own model, and each model of the blend's residuals.
_BORROWING = np.array([0.82, 0.06, 0.35])
_PRIOR_SD = 0.25
_CREDIT = (
    1.5  # standard errors by which the sources' blend may trail the site's own stack, at even odds
)
_MARGIN = 2.0  # standard errors by which the final stack may


class Stacked(NamedTuple):
    point: Point
    held_out: Floats
    source_shares: Floats  # of all the weight, for each source that was offered
    shared_share: float


def stack_alone(problem: LearningProblem, own: Sequence[CrossFitted]) -> Stacked:
    prior = even_prior(len(own), _PRIOR_SD)
    blend, held_out = cross_blend(
        _scores(own, problem), problem.y, problem.loss, prior, problem.folds
    )
    point = _point(blend.intercept, [fitted.model for fitted in own], blend.weights)
    return _shaped(Stacked(point, held_out, np.zeros(0), 0.0), problem)


def stack_borrowed(
    problem: LearningProblem,
    own: Sequence[CrossFitted],
    alone: Stacked,
    source_blend: SourceBlend,
    sources: Sequence[SourceModels],
    shared: Sequence[Smooth],
) -> Stacked:
    """Weigh the sources' blend, the site's own models and its models of the blend's residuals."""
    repairs = [fitted for fitted in fit_on_residuals(problem, source_blend.held_out) if fitted]
    counts = [1, len(own), len(repairs)]
    chance_no_worse = ndtr(_CREDIT - _excess(source_blend.held_out, alone.held_out, problem))
    means = chance_no_worse * _BORROWING + (1 - chance_no_worse) * np.array(
        [0, 1 / max(len(own), 1), 0]
    )
    prior = WeightPrior(np.repeat(means, counts), np.full(sum(counts), _PRIOR_SD))
    candidates = np.concatenate([source_blend.held_out[None], _scores([*own, *repairs], problem)])
    blend, held_out = cross_blend(candidates, problem.y, problem.loss, prior, problem.folds)
    released = blend.weights[0]
    weights, shared_weights = (
        released * source_blend.weights,
        released * source_blend.shared_weights,
    )
    point = _point(
        blend.intercept + released * source_blend.intercept,
        [*(fitted.model for fitted in [*own, *repairs]), *shared],
        np.append(blend.weights[1:], shared_weights),
    )
    used = np.flatnonzero(weights.any(axis=1))
    point = replace_fields(
        point,
        sources=tuple(_without_unused(sources[j], weights[j]) for j in used.tolist()),
        source_weights=weights[used],
    )
    total = weights.sum() + shared_weights.sum() + blend.weights[1 : 1 + len(own)].sum() + 1e-300
    stacked = Stacked(point, held_out, weights.sum(axis=1) / total, shared_weights.sum() / total)
    return _shaped(stacked, problem)


def clearly_worse(borrowed: Stacked, alone: Stacked, problem: LearningProblem) -> bool:
    """The borrowed stack holds the site's own models too, so a small lead for these is noise."""
    return _excess(borrowed.held_out, alone.held_out, problem) > _MARGIN


def error_of(stacked: Stacked, problem: LearningProblem) -> float:
    return float(problem.loss.of(problem.y, stacked.held_out).mean())


def _excess(scores: Floats, others: Floats, problem: LearningProblem) -> float:
    """By how many standard errors the loss of `scores` is above that of `others`."""
    excess = problem.loss.of(problem.y, scores) - problem.loss.of(problem.y, others)
    return float(excess.mean() / (excess.std() + 1e-300) * np.sqrt(len(excess)))


def _scores(fitted: Sequence[CrossFitted], problem: LearningProblem) -> Floats:
    return np.array([one.held_out for one in fitted]).reshape(len(fitted), *problem.y.shape)


def _point(intercept: Floats, models: Sequence[Model], weights: Floats) -> Point:
    used = [(model, weight) for model, weight in zip(models, weights, strict=True) if weight > 0]
    used.sort(key=lambda pair: isinstance(pair[0], Trees))
    return Point(
        intercept=intercept[:, 0],
        smooth=tuple(model for model, _ in used if isinstance(model, Smooth)),
        trees=tuple(model for model, _ in used if isinstance(model, Trees)),
        weights=np.array([weight for _, weight in used]),
        sources=(),
        source_weights=np.zeros((0, len(FAMILIES))),
        shape=None,
    )


def _without_unused(source: SourceModels, weights: Floats) -> SourceModels:
    unused = {name: None for name, weight in zip(FAMILIES, weights, strict=True) if not weight}
    return replace_fields(source, part=replace_fields(source.part, **unused))


def _shaped(stacked: Stacked, problem: LearningProblem) -> Stacked:
    """Add a curve in the stack's own score, if cross-validation shows that it helps."""
    rows = problem.y.shape[1]
    if isinstance(problem.loss, Softmax) or problem.limits.for_release or rows < _FEWEST_SHAPE_ROWS:
        return stacked
    residuals = replace(problem, X=stacked.held_out, y=problem.y - stacked.held_out)
    curve = fit_curves(residuals, min(rows // 10, 10))
    shaped = stacked._replace(
        point=replace_fields(stacked.point, shape=curve.model),
        held_out=stacked.held_out + curve.held_out,
    )
    return shaped if error_of(shaped, problem) < 0.995 * error_of(stacked, problem) else stacked
