"""A site's own models: linear, smooth and trees, each with its out-of-fold scores."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace as replace_fields

from fedquantile.arrays import Bools, Floats
from fedquantile.predictor.boosting import boost
from fedquantile.predictor.fixed_point import GRID
from fedquantile.predictor.losses import Loss, Softmax
from fedquantile.predictor.ridge import Prior, Ridge
from fedquantile.predictor.smooth import (
    feature_terms,
    lines,
    predict_smooth,
    steps,
    with_cosines,
    with_ramps,
)
from fedquantile.predictor.trees import predict_trees
from fedquantile.release.messages.models import MAX_COEFFICIENT, Basis, Model, Smooth, Trees

# Averaging over sites removes variance but not bias, so released models are shrunk less.
_LOOSEN = 3.0  # times the prior variances that suit the site itself
_OVERRUN = 2.5  # times its best number of trees
_RATES = (0.8, 1.8)  # of the slow and the fast cosines
_MOST_TREE_CLASSES = 32


class Limits(NamedTuple):
    """What a model may rest on. The defaults are for models that stay at the site."""

    min_leaf: int = 5
    min_cell: int = 3
    budget: float = np.inf  # effective degrees of freedom
    trees: bool = True
    for_release: bool = False


@dataclass(frozen=True)
class LearningProblem:
    X: Floats  # (terms, rows)
    y: Floats  # (outputs, rows)
    loss: Loss
    folds: Bools
    limits: Limits
    seed: int


class CrossFitted(NamedTuple):
    model: Model
    released: Model  # shrunk less, for others to average
    held_out: Floats


class _Tuned(NamedTuple):
    basis: Basis
    ridge: Ridge
    variances: Floats
    weights: Floats  # of the last fit in tuning


def scores_of(model: Model, X: Floats) -> Floats:
    """A model's (outputs, rows) scores at X (terms, rows)."""
    return predict_trees(model, X) if isinstance(model, Trees) else predict_smooth(model, X)


def fit_families(problem: LearningProblem) -> list[CrossFitted | None]:
    """The linear, smooth and tree models; None for one that the rows or limits rule out."""
    one_class = isinstance(problem.loss, Softmax) and len(problem.y) == 1
    if one_class or not len(problem.X) or problem.limits.budget < max(len(problem.y), 2) - 0.5:
        return [None, None, None]
    return [fit_linear(problem), fit_smooth(problem), fit_trees(problem)]


def fit_on_residuals(problem: LearningProblem, offset: Floats) -> list[CrossFitted | None]:
    """Smooth and tree models of what the scores `offset` leave unexplained."""
    if not len(problem.X):
        return []
    trees = fit_trees(problem, offset)
    trees = trees and trees._replace(held_out=trees.held_out - offset)
    if isinstance(problem.loss, Softmax):
        return [trees]
    return [fit_smooth(replace(problem, y=problem.y - offset)), trees]


def fit_linear(problem: LearningProblem) -> CrossFitted:
    basis = lines(problem.X)
    return _cross_fit(problem, lambda X, y: _tune(basis, X, y, pull=2.0, rounds=4))


def fit_curves(problem: LearningProblem, knots: int) -> CrossFitted:
    """An additive model: a line and a curve for each term."""
    basis = with_ramps(lines(problem.X), problem.X, knots, problem.limits.min_leaf)
    return _cross_fit(problem, lambda X, y: _tune(basis, X, y, pull=0.5, rounds=3), loosen=1)


def fit_smooth(problem: LearningProblem) -> CrossFitted | None:
    """Curves, and cosines along the terms that the curves show to matter."""
    rows = problem.X.shape[1]
    if rows < 3 * problem.limits.min_leaf:
        return None
    basis = with_ramps(lines(problem.X), problem.X, min(rows // 8, 24), problem.limits.min_leaf)
    cosines = min(rows // 2, 128 if rows < 2000 else 256)

    def tune(X: Floats, y: Floats) -> _Tuned:
        additive = _tune(basis, X, y, pull=0.3, rounds=3)
        rates = np.outer(np.resize(_RATES, cosines), np.sqrt(_relevance(additive)))
        whole = with_cosines(basis, X, rates, np.random.default_rng(problem.seed))
        start = np.append(additive.variances, np.full(cosines, 0.5 / cosines))
        return _tune(whole, X, y, pull=0.3, rounds=2, start=start)

    return _cross_fit(problem, tune)


def fit_trees(problem: LearningProblem, offset: Floats | None = None) -> CrossFitted | None:
    limits = problem.limits
    outputs, rows = problem.y.shape
    if not limits.trees or rows < 3 * limits.min_leaf or outputs > _MOST_TREE_CLASSES:
        return None
    boosted = boost(
        problem.X,
        problem.y,
        problem.loss,
        problem.folds,
        offset=offset,
        min_leaf=limits.min_leaf,
        budget=limits.budget,
        overrun=_OVERRUN if limits.for_release else 1.2,
        rng=np.random.default_rng(problem.seed),
    )
    return boosted and CrossFitted(*boosted)


def _tune(
    basis: Basis, X: Floats, y: Floats, *, pull: float, rounds: int, start: Floats | None = None
) -> _Tuned:
    """Each line is a group, as are each term's ramps and the cosines of each rate."""
    terms, cosines = len(X), len(basis.phases)
    groups = [
        np.arange(terms),
        terms + basis.ramp_terms,
        2 * terms + np.arange(cosines) % len(_RATES),
    ]
    families = np.repeat([0, 1, 2], [terms, terms, len(_RATES)])
    if start is None:
        ramps = len(basis.ramp_terms)
        start = np.repeat([1 / terms, 2 / max(ramps, 1)], [terms, ramps])
    ridge = Ridge(steps(basis, X) / GRID, y)
    prior = Prior(np.concatenate(groups), families, start, pull)
    variances, fit = ridge.tune(prior, rounds)
    return _Tuned(basis, ridge, variances, fit.weights)


def _relevance(additive: _Tuned) -> Floats:
    """Each term's share in the additive model, flattened, as interactions need weak terms too."""
    terms = feature_terms(additive.basis)
    belongs = terms == np.arange(terms.max() + 1)[:, None]
    effects = [(belongs * output) @ additive.ridge.features for output in additive.weights]
    sizes = np.sqrt(sum(np.square(effect).mean(axis=1) for effect in effects)) + 1e-12
    relevance: Floats = sizes / sizes.sum()
    return relevance


def _cross_fit(
    problem: LearningProblem, tune: Callable[[Floats, Floats], _Tuned], loosen: float = _LOOSEN
) -> CrossFitted:
    """Penalties are tuned inside each fold, or the stack would trust these models too much."""
    X, y, limits = problem.X, problem.y, problem.limits
    held_out = np.empty_like(y)
    for fold in problem.folds:
        model = _finish(tune(X[:, ~fold], y[:, ~fold]), problem.loss)
        held_out[:, fold] = predict_smooth(model, X[:, fold])
    tuned = tune(X, y)
    model = released = _finish(tuned, problem.loss)
    if limits.for_release:
        variances = tuned.ridge.within(loosen * tuned.variances, limits.budget)
        released = _finish(tuned._replace(variances=variances), problem.loss)
    return CrossFitted(model, released, held_out)


def _finish(tuned: _Tuned, loss: Loss) -> Smooth:
    basis, ridge, variances, _ = tuned
    if isinstance(loss, Softmax):
        fit = ridge.logistic(variances, loss.constant(ridge.y))
    else:
        fit = ridge.solve(variances)
    # Features with next to no effect would only slow the predictions down.
    terms, additive = len(basis.centre), len(feature_terms(basis))
    kept = np.ones(basis.size, bool)
    if fit.freedom[additive:].sum() < 0.5:
        kept[additive:] = False
        curved = np.bincount(basis.ramp_terms, fit.freedom[terms:additive]) > 0.05
        kept[terms:additive] = ramps = curved[basis.ramp_terms]
        basis = replace_fields(
            basis,
            ramp_terms=basis.ramp_terms[ramps],
            ramp_starts=basis.ramp_starts[ramps],
            ramp_ends=basis.ramp_ends[ramps],
            frequencies=basis.frequencies[:0],
            phases=basis.phases[:0],
        )
    intercept = fit.intercept + fit.weights[:, ~kept] @ ridge.mean[~kept]
    return Smooth(
        basis=basis,
        intercept=np.clip(intercept, -MAX_COEFFICIENT, MAX_COEFFICIENT),
        coefficients=np.clip(fit.weights[:, kept].T, -MAX_COEFFICIENT, MAX_COEFFICIENT),
        degrees_of_freedom=ridge.freedom(fit.freedom),
    )
