"""The intercept of the model on all columns.

Missing columns add noise, which moves every quantile, so only sites that hold all columns identify
it. It is the mean of their intercepts, weighted by rows. Without such a site it is the mean over
all sites, each with its missing columns' means imputed, and is only an approximation.
"""

from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.quantile.ensemble.projection import Projection
from fedquantile.quantile.linear import inverse


class Anchor(NamedTuple):
    """The intercept is Σ shares[m] (site m's quantile at its means − means[m] · β)."""

    shares: Floats
    means: Floats
    identified: bool
    column_mean: Floats
    mean_covariance: Floats  # of the error that imputing puts in Σ shares[m] means[m]

    @property
    def centre(self) -> Floats:
        result: Floats = self.shares @ self.means
        return result


def anchor(projection: Projection) -> Anchor:
    """The sites that set the intercept, and their means of all terms."""
    sites, size = projection.sites, projection.size
    precision, total = np.zeros((size, size)), np.zeros(size)
    for site in sites:
        weight = site.block.rows * projection.solve_held(site, np.eye(len(site.held)))
        precision[np.ix_(site.held, site.held)] += weight
        total[site.held] += weight @ site.mean
    error = inverse(precision)
    mean = error @ total
    complete = np.array([len(site.held) == size for site in sites])
    shares = np.array([site.rows for site in sites]) * (complete if complete.any() else 1.0)
    shares = shares / shares.sum()
    means, imputed = np.empty((len(sites), size)), np.eye(size)
    for m, (site, onto) in enumerate(zip(sites, projection.maps, strict=True)):
        means[m] = mean + (site.mean - mean[site.held]) @ onto
        means[m, site.held] = site.mean
        imputed[site.held] -= shares[m] * onto
    return Anchor(shares, means, bool(complete.any()), mean, imputed.T @ error @ imputed)
