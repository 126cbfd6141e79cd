"""Stacking (Breiman 1996): non-negative weights on candidates' scores, shrunk towards a prior."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from fedquantile.arrays import Bools, Floats
from fedquantile.predictor.losses import LogScale, Loss, Softmax, softmax


class Blend(NamedTuple):
    intercept: Floats  # (outputs, 1)
    weights: Floats  # (candidates,)

    def scores(self, candidates: Floats) -> Floats:
        return self.intercept + np.tensordot(self.weights, candidates, 1)


class WeightPrior(NamedTuple):
    """The weights' prior means and standard deviations."""

    mean: Floats
    prior_sd: Floats


def blend(candidates: Floats, y: Floats, loss: Loss, prior: WeightPrior) -> Blend:
    """The likeliest intercepts and weights for candidates of shape (candidates, outputs, rows)."""
    count, (outputs, rows) = len(candidates), y.shape
    constant = loss.constant(y)
    if not count:
        return Blend(constant, np.zeros(0))
    centres = candidates.mean(axis=2, keepdims=True)
    centred = candidates - centres
    flat = centred.reshape(count, -1)
    weights, shift = prior.mean, np.zeros(outputs)
    # The intercepts are held only enough to keep a class that never occurs finite.
    hold = 0.3 if isinstance(loss, Softmax) else 1e-9
    for _ in range(6):
        scores = constant + shift[:, None] + (weights @ flat).reshape(outputs, rows)
        slope = loss.newton(y, scores)[0]
        precision = _dispersion(loss, slope) / np.square(prior.prior_sd)
        inner, cross, outer = _curvature(centred, scores, loss)
        outer += hold * np.eye(outputs)
        pull = slope.sum(axis=1) - hold * shift
        solved = np.linalg.solve(outer, np.column_stack([cross.T, pull]))
        matrix = inner - cross @ solved[:, :-1] + np.diag(precision)
        gradient = flat @ slope.ravel() - precision * (weights - prior.mean)
        step = _nonnegative(matrix, matrix @ weights + gradient - cross @ solved[:, -1]) - weights
        move = solved[:, -1] - solved[:, :-1] @ step
        change = np.abs(step @ flat).mean() + np.abs(move).max()
        damping = max(1, change / 1.5) if isinstance(loss, Softmax | LogScale) else 1
        weights, shift = weights + step / damping, shift + move / damping
        if change < 0.01 * np.abs(slope).mean():
            break
    return Blend(constant + shift[:, None] - np.tensordot(weights, centres, 1), weights)


def cross_blend(
    candidates: Floats, y: Floats, loss: Loss, prior: WeightPrior, folds: Bools
) -> tuple[Blend, Floats]:
    """The blend on all rows, and each row's scores from weights that did not see it."""
    held_out = np.empty_like(y)
    for fold in folds:
        fitted = blend(candidates[..., ~fold], y[:, ~fold], loss, prior)
        held_out[:, fold] = fitted.scores(candidates[..., fold])
    return blend(candidates, y, loss, prior), held_out


def even_prior(count: int, prior_sd: float) -> WeightPrior:
    """Equal weights that sum to one."""
    return WeightPrior(np.full(count, 1 / max(count, 1)), np.full(count, prior_sd))


def _dispersion(loss: Loss, slope: Floats) -> float:
    return 1.0 if isinstance(loss, Softmax) else float(np.square(slope).mean()) + 1e-12


def _curvature(centred: Floats, scores: Floats, loss: Loss) -> tuple[Floats, Floats, Floats]:
    """The Hessian's blocks: weights by weights, weights by intercepts, intercepts by intercepts."""
    count, _, rows = centred.shape
    if not isinstance(loss, Softmax):
        return centred[:, 0] @ centred[:, 0].T, np.zeros((count, 1)), np.full((1, 1), float(rows))
    shares = softmax(scores)
    about = centred - (centred * shares).sum(axis=1, keepdims=True)
    weighted = about * shares
    inner = weighted.reshape(count, -1) @ about.reshape(count, -1).T
    return inner, weighted.sum(axis=2), np.diag(shares.sum(axis=1)) - shares @ shares.T


def _nonnegative(matrix: Floats, right: Floats) -> Floats:
    """argmin over w ≥ 0 of ½ wᵀ matrix w − rightᵀ w."""
    unit = np.sqrt(np.diag(matrix))
    root = np.linalg.cholesky(matrix / np.outer(unit, unit) + 1e-10 * np.eye(len(unit)))
    scaled: Floats = nnls(root.T, np.linalg.solve(root, right / unit), maxiter=100 * len(unit))[0]
    return scaled / unit
