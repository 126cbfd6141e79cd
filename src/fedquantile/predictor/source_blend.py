"""The first layer of the stack: one predictor from all the sources' models.

A few rows cannot weigh many sources one by one. So each family is averaged over the sources that
fit the target's rows, and single sources enter beside those averages under strong shrinkage.
"""

from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Floats
from fedquantile.predictor.blend import WeightPrior, blend
from fedquantile.predictor.families import LearningProblem
from fedquantile.predictor.losses import Loss, Softmax, softmax
from fedquantile.predictor.stack import MOST_SOURCES

_SHARPNESS = 5.0  # a weight falls as this power of the loss, or a lower one on few rows
_FAMILY_SD = 0.35
_SINGLE_SD = 0.08
_TRIAL_SLOPE = 0.4  # a source must beat a constant when its scores are shrunk by this factor
_LEAST_WEIGHT = 0.05


class SourceScores(NamedTuple):
    scores: Floats  # (sources, families, outputs, rows)
    present: Bools  # (sources, families)
    rows: Floats  # (sources,)


class SourceBlend(NamedTuple):
    intercept: Floats
    weights: Floats  # (sources, families)
    shared_weights: Floats  # of the candidates that rest on all sources
    held_out: Floats


def prior_weights(offers: SourceScores, y: Floats, loss: Loss) -> Floats:
    """Each source's prior weight, at most 1, and zero if it does not help on these rows."""
    shares = offers.present / offers.present.sum(axis=1, keepdims=True)
    scores = np.einsum("sf,sfkn->skn", shares, offers.scores)
    scores -= scores.mean(axis=2, keepdims=True)
    baseline = _mean_losses(np.zeros((1, *y.shape)), y, loss)
    helps = _mean_losses(_TRIAL_SLOPE * scores, y, loss) < 0.995 * baseline
    if not helps.any():
        return np.zeros(len(helps))
    errors = _mean_losses(scores, y, loss) + 1e-12
    fit = (
        np.minimum(errors[helps].min() / errors, 1) ** min(_SHARPNESS, y.shape[1] / 12 + 1) * helps
    )
    weights: Floats = np.where(fit >= _LEAST_WEIGHT, fit, 0) * np.sqrt(offers.rows)
    return weights / weights.max()


def blend_sources(
    offers: SourceScores, shared: Floats, problem: LearningProblem
) -> SourceBlend | None:
    """Weigh the sources' models and the `shared` candidates. None if no source helps."""
    y, loss = problem.y, problem.loss
    whole = _weigh(offers, shared, y, loss)
    if not whole.weights.any() and not whole.shared_weights.any():
        return None
    held_out = np.empty_like(y)
    for fold in problem.folds:
        # Choosing among the sources is part of the fit, so it is redone in each fold.
        inside = offers._replace(scores=offers.scores[..., ~fold])
        fitted = _weigh(inside, shared[..., ~fold], y[:, ~fold], loss)
        held_out[:, fold] = (
            fitted.intercept
            + np.tensordot(fitted.weights, offers.scores[..., fold], 2)
            + np.tensordot(fitted.shared_weights, shared[..., fold], 1)
        )
    return whole._replace(held_out=held_out)


def _weigh(offers: SourceScores, shared: Floats, y: Floats, loss: Loss) -> SourceBlend:
    weighted = prior_weights(offers, y, loss)
    kept = np.argsort(-weighted, kind="stable")[: min(np.count_nonzero(weighted), MOST_SOURCES)]
    weights = np.zeros(offers.present.shape)
    if not len(kept):
        return SourceBlend(loss.constant(y), weights, np.zeros(len(shared)), y)
    present = offers.present[kept]
    families = np.eye(present.shape[1])[present.any(axis=0)]
    averages = families[:, None] * (present * weighted[kept, None])
    singles = np.eye(len(kept))[:, :, None] * present if len(kept) > 1 else averages[:0]
    mixes = np.concatenate([averages, singles])
    mixes /= mixes.sum(axis=(1, 2), keepdims=True)
    candidates = np.concatenate([np.tensordot(mixes, offers.scores[kept], 2), shared])
    counts = [len(averages), len(singles), len(shared)]
    prior = WeightPrior(
        np.repeat([1 / len(averages), 0, 0], counts),
        np.repeat([_FAMILY_SD, _SINGLE_SD, _FAMILY_SD], counts),
    )
    fitted = blend(candidates, y, loss, prior)
    weights[kept] = np.tensordot(fitted.weights[: len(mixes)], mixes, 1)
    return SourceBlend(fitted.intercept, weights, fitted.weights[len(mixes) :], y)


def _mean_losses(scores: Floats, y: Floats, loss: Loss) -> Floats:
    """Of centred scores (sources, outputs, rows), each at about its best intercept."""
    constant = loss.constant(y)
    scores = scores + constant
    if isinstance(loss, Softmax):
        for _ in range(3):
            scores += constant - np.log(softmax(scores).mean(axis=2, keepdims=True))
    means: Floats = loss.of(y, scores).mean(axis=1)
    return means
