"""What each site's slopes estimate: Tₘβ, the full slopes projected on the columns that it holds."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from fedquantile.arrays import Bools, Floats
from fedquantile.linear import inverse, solve_definite, submatrix
from fedquantile.quantile.density import normal_density
from fedquantile.quantile.ensemble.align import AlignedSite
from fedquantile.quantile.ensemble.covariance import (
    linear_relations,
    loosened,
    maximise,
    merge_patterns,
    unseen_pairs,
)
from fedquantile.quantile.ensemble.information import Information
from fedquantile.quantile.losses import CheckLoss, own_intercepts


class Projection:
    """The covariance Σ of `size` terms, estimated from the sites unless `given`, and its uses.

    `maps[m]` is Σₘₘ⁻¹Σₘ·, from all slopes to those of the terms that site m holds, and
    `designs[m]` is Tₘ, from all slopes to the combinations that it estimates. Only the missing
    terms pass through Σ: a term that is held but constant is simply in no combination.
    """

    def __init__(
        self, sites: Sequence[AlignedSite], size: int, given: Floats | None = None
    ) -> None:
        self.sites, self.size = sites, size
        merged = merge_patterns(site.block for site in sites)
        self.relations = linear_relations(merged, size)
        self._blocks = loosened(merged, self.relations)
        self.estimated = given is None
        self.unseen: Bools = unseen_pairs(merged, size) & self.estimated
        self.covariance = maximise(self._blocks, size) if given is None else given
        self.lacking = [m for m, site in enumerate(sites) if len(site.held) < size]
        self.maps = [self._map(site) for site in sites]
        self.designs = [s.combinations @ one for s, one in zip(sites, self.maps, strict=True)]

    @cached_property
    def information(self) -> Information:
        return Information(self._blocks, self.covariance, self.unseen)

    @property
    def uncertain(self) -> bool:
        """Whether any Tₘ rests on an estimate."""
        return self.estimated and bool(self.lacking)

    def solve_held(self, site: AlignedSite, right: Floats) -> Floats:
        """Σₘₘ⁻¹ right."""
        return solve_definite(submatrix(self.covariance, site.held), right)

    def unexplained(self, m: int, slopes: Floats) -> Floats:
        """v such that vᵀx is the part of the full prediction that site m's terms do not explain."""
        rest = slopes.copy()
        rest[self.sites[m].held] -= self.maps[m] @ slopes
        return rest

    def _map(self, site: AlignedSite) -> Floats:
        result = np.zeros((len(site.held), self.size))
        result[:, site.held] = np.eye(len(site.held))
        lacks = np.delete(np.arange(self.size), site.held)
        if len(lacks):
            result[:, lacks] = self.solve_held(site, self.covariance[np.ix_(site.held, lacks)])
        return result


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


def marginal_shift(
    projection: Projection, base: Anchor, slopes: Floats, quantiles: Floats
) -> Floats:
    """From the mean intercept to that of all sites' people together, whose spread is wider.

    Near each quantile, every site's errors are taken to be normal.
    """
    used = np.flatnonzero(base.shares)
    sites = [projection.sites[m] for m in used.tolist()]
    shares, scores = base.shares[used], ndtri(quantiles)
    apart = np.array([site.fits[:, 0] for site in sites]) - base.means[used] @ slopes.T
    apart -= shares @ apart
    noise = (shares * (1 - shares)) @ [site.covariances[:, 0, 0] for site in sites]
    apart *= np.sqrt(np.clip(1 - noise / np.maximum(shares @ np.square(apart), 1e-300), 0, 1))
    scales = np.array([site.sparsity for site in sites]) * normal_density(scores)
    below = CheckLoss(quantiles[:, None] - 1, 1.0, scales.T)
    centres = (apart - scores * scales).T
    return own_intercepts(below, centres, np.zeros((len(quantiles), 1)), shares)[:, 0]
