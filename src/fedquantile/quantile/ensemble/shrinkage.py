"""Sites' sparsities, each drawn towards what the other sites suggest for it."""

from collections.abc import Sequence

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.disclosure.messages.quantile import QuantilePart
from fedquantile.quantile.between_sites import shrunk

# The variance of the logarithm of each estimate, times the rows behind it.
_SPARSITY_NOISE = 1.2
_SPREAD_NOISE = 0.7


def shrunk_sparsity(parts: Sequence[QuantilePart], rows: Sequence[int]) -> Floats:
    """The (sites, quantiles) sparsities, by empirical Bayes on the log scale.

    A sparsity is the site's spread, which rests on all its rows, times a shape, which rests on the
    few near the fit. Each is shrunk to the sites' mean as far as the sites agree on it. The result
    is the root of the posterior mean square, so that standardised errors have variance one.
    """
    near = np.array([part.sparsity_rows for part in parts])
    spare = np.array([[max(n - len(p.terms) - 1, 1)] for p, n in zip(parts, rows, strict=True)])
    spread = np.log([part.spread for part in parts])
    shape = np.log([part.sparsity for part in parts]) - spread
    spread_noise = np.broadcast_to(_SPREAD_NOISE / spare, near.shape)
    shape_noise = np.maximum(_SPARSITY_NOISE / near - spread_noise, 0.3 / near)
    return _root_mean_square(spread, spread_noise) * _root_mean_square(shape, shape_noise)


def _root_mean_square(logarithms: Floats, noise: Floats) -> Floats:
    # The logarithm of an unbiased estimate is low by half its variance.
    mean, variance = shrunk(logarithms + noise / 2, noise)
    return np.exp(mean + variance)
