"""The models that a site fits to its own rows: an additive one, trees, and the errors' size."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.conformal.predictors.fixed_point import GRID, on_grid
from fedquantile.conformal.predictors.losses import Huber, LogScale, Loss
from fedquantile.conformal.predictors.smooth import (
    INDICATOR_SPREAD,
    Sample,
    SmoothFit,
    fit_smooth,
    predict_smooth,
)
from fedquantile.conformal.predictors.trees import boost, predict_trees
from fedquantile.disclosure.messages.models import LentModel, Smooth, Trees
from fedquantile.tables.splits import make_folds

_OWN_MIN_LEAF = 5
_MOST_TREE_CLASSES = 32
_SKEW_PER_L_SKEW = 2.05


class SiteModels(NamedTuple):
    smooth: Smooth
    trees: Trees | None
    held_out: Floats  # (models, outputs, rows)


def make_sample(X: Floats, units: Ints, rng: np.random.Generator) -> Sample:
    """For models that stay at the site."""
    _, people, codes, sizes = np.unique(units, True, True, True)
    shares = 1 / sizes[codes]
    return Sample(
        X, shares, shares, people, make_folds(len(units), codes, rng), _OWN_MIN_LEAF, np.inf
    )


def fit_models(
    sample: Sample,
    y: Floats,
    loss: Loss,
    rng: np.random.Generator,
    *,
    offset: Floats | float = 0.0,
    trees: bool = True,
) -> SiteModels:
    """Models of what `offset` leaves of y (outputs, rows)."""
    smooth = fit_smooth(sample, y, loss, offset)
    if sample.lending and isinstance(loss, Huber):
        # A target averages the two models over many sources, which leaves mostly their bias.
        # So the trees aim at what makes that average right, and make up for the smooth model.
        y = 2 * y - offset - smooth.held_out
    grow = trees and len(y) <= _MOST_TREE_CLASSES
    if grow and (boosted := boost(sample, y, loss, offset, rng)):
        return SiteModels(
            smooth.model, boosted.model, np.stack([smooth.held_out, boosted.held_out])
        )
    return SiteModels(smooth.model, None, smooth.held_out[None])


def fit_scale(sample: Sample, errors: Floats, offset: Floats | float = 0.0) -> SmoothFit:
    """A model of the log of the errors' mean size, less `offset`."""
    sizes = np.abs(errors) + 0.02 * np.average(np.abs(errors), weights=sample.weights) + 1e-9
    return fit_smooth(sample, sizes[None], LogScale(), offset)


def with_scale_inputs(sample: Sample, point: Floats) -> Sample:
    """A scale model reads the terms, the prediction and the row's `distance`."""
    far = distance(sample.X, *sample.moments)
    return with_input(with_input(sample, point), far)


def predict_scale(model: Smooth, X: Floats, point: Floats) -> Floats:
    inputs, basis = [X, point], model.basis
    if model.terms > len(X) + 1:  # format 1 has no distance
        inputs.append(distance(X, basis.centre[: len(X)], basis.spread[: len(X)]))
    logs: Floats = np.clip(predict_smooth(model, np.vstack(inputs))[0], -30, 30)
    return logs


def distance(X: Floats, centre: Floats, spread: Floats) -> Floats:
    """Each row's mean distance from the centre, in spreads. Predictors are worse far from it."""
    apart = np.abs(X - centre[:, None]) / np.where(spread > 0, spread, np.inf)[:, None]
    total: Floats = on_grid(np.minimum(apart, 3)).sum(axis=0)
    return total / (GRID * max(len(X), 1))


def with_input(sample: Sample, values: Floats) -> Sample:
    lending = sample.lending and sample.lending.with_terms(values[None])
    return sample._replace(X=np.vstack([sample.X, values]), lending=lending)


def predict_model(model: LentModel, X: Floats) -> Floats:
    """A model's (outputs, rows) scores at X (terms, rows)."""
    return predict_trees(model, X) if isinstance(model, Trees) else predict_smooth(model, X)


def predict_models(models: Sequence[LentModel], X: Floats, empty: Bools) -> list[Floats]:
    """The scores of a smooth model and of any trees. X has the mean where a cell is `empty`.

    A tree would take an empty level for one of the others, so there the smooth model stands in.
    """
    scores = [predict_model(model, X) for model in models]
    if len(models) > 1 and isinstance(smooth := models[0], Smooth):
        levels = smooth.basis.spread[: len(empty)] == INDICATOR_SPREAD
        scores[-1] = np.where(empty[levels].any(axis=0), scores[0], scores[-1])
    return scores


def skew_of(errors: Floats) -> float:
    """The g of the law (exp(gz) − 1) / g, of a normal z, that has the errors' L-skewness."""
    ranks = (np.arange(len(errors)) + 0.5) / len(errors)
    ordered = np.sort(errors) - errors.mean()
    scale, skew = ordered @ (2 * ranks - 1), ordered @ (6 * ranks * (ranks - 1) + 1)
    return float(np.clip(_SKEW_PER_L_SKEW * skew / scale, -1.5, 1.5)) if scale > 0 else 0.0
