"""The shape of standardised scores: Tukey's g-and-h law, fitted by its L-moments.

Four numbers give separate tails without revealing any order statistic, and few rows suffice.
"""

from functools import cache

import numpy as np
from scipy.special import ndtr, ndtri

from fedquantile.arrays import Floats
from fedquantile.release.messages.conformal import MAX_SKEW, MAX_TAIL, Shape

_SKEWS, _TAILS = (
    grid.ravel()
    for grid in np.meshgrid(np.linspace(-MAX_SKEW, MAX_SKEW, 121), np.linspace(0, MAX_TAIL, 21))
)
_Z = np.linspace(-4, 4, 161)
_MASS = np.exp(-np.square(_Z) / 2) / np.exp(-np.square(_Z) / 2).sum()
_SKEW_PRIOR = 0.12
_TAIL_PRIOR = 0.15


def shape_quantiles(shape: Shape, probabilities: Floats) -> Floats:
    """The law's quantiles."""
    return shape.centre + shape.spread * _g_and_h(ndtri(probabilities), shape.skew, shape.tail)


def fit_shape(values: Floats, *, usual_skew: float = 0.0, centred: bool = False) -> Shape:
    """The posterior mean of skew and tail, given the values' L-skewness and L-kurtosis.

    The skew's prior is a Cauchy law about `usual_skew`: it ignores noise and yields to evidence.
    """
    n = len(values)
    moments = _l_moments(values)
    skew, tail = usual_skew, 0.0
    if moments[1] > 0:
        ratios, variances, prior = _grid(usual_skew)
        misfit = np.square(ratios - (moments[2:] / moments[1])[:, None]) / variances
        evidence = prior - n * (misfit[0] + misfit[1]) / 2
        posterior = np.exp(evidence - evidence.max())
        skew, tail = (float(grid @ posterior / posterior.sum()) for grid in (_SKEWS, _TAILS))
    return place_shape(values, skew, tail, centred=centred)


def place_shape(values: Floats, skew: float, tail: float, *, centred: bool = False) -> Shape:
    """The law of this skew and tail that has the values' mean and L-scale.

    If `centred`, the mean is shrunk towards zero unless it is clearly not.
    """
    skew, tail = float(np.clip(skew, -MAX_SKEW, MAX_SKEW)), float(np.clip(tail, 0, MAX_TAIL))
    mean, scale = _l_moments(values)[:2]
    if centred and mean:
        mean *= mean**2 / (mean**2 + 6 * values.var() / len(values))
    standard = _g_and_h(_Z, skew, tail) @ _legendre_weights()
    spread = max(float(scale / standard[1]), 0.0)
    return Shape(float(mean - spread * standard[0]), spread, skew, tail)


def _g_and_h(z: Floats, skew: Floats | float, tail: Floats | float) -> Floats:
    skew = np.where(np.abs(skew) < 1e-9, 1e-9, skew)
    return np.expm1(skew * z) / skew * np.exp(tail * np.square(z) / 2)


def _l_moments(values: Floats) -> Floats:
    """The first four, by the unbiased estimator."""
    n, ordered = len(values), np.sort(values)
    weights, means = np.ones(n), [0.0]
    for order in (1, 2, 3):
        weights = weights * (np.arange(n) + 1 - order) / max(n - order, 1)
        means.append(weights @ (ordered - ordered.mean()) / n)
    _, b1, b2, b3 = means
    return np.array([ordered.mean(), 2 * b1, 6 * b2 - 6 * b1, 20 * b3 - 30 * b2 + 12 * b1])


@cache
def _legendre_weights() -> Floats:
    return np.polynomial.legendre.legvander(2 * ndtr(_Z) - 1, 3) * _MASS[:, None]


@cache
def _grid(usual_skew: float) -> tuple[Floats, Floats, Floats]:
    """At each skew and tail: the two ratios, n times their variances, and the log prior."""
    moments = (_g_and_h(_Z, _SKEWS[:, None], _TAILS[:, None]) @ _legendre_weights()).T
    ratios = np.ascontiguousarray(moments[2:] / moments[1])
    # Those of normal rows, whose L-kurtosis is 0.123, grown roughly as heavier tails make them.
    variances = np.outer([0.19, 0.1], (ratios[1] / 0.123) ** 1.7)
    prior = -np.log1p(np.square((_SKEWS - usual_skew) / _SKEW_PRIOR)) - _TAILS / _TAIL_PRIOR
    return ratios, variances, prior - np.log(variances).sum(axis=0) / 2
