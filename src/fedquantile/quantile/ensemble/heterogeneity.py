"""How the sites differ: random slopes, each site's influence, and the moments of its columns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Floats
from fedquantile.linear import correlation, inverse
from fedquantile.quantile.between_sites import between_variance
from fedquantile.quantile.ensemble.align import AlignedSite
from fedquantile.quantile.ensemble.covariance import pair_counts
from fedquantile.quantile.ensemble.estimate import Estimate
from fedquantile.quantile.ensemble.projection import Projection
from fedquantile.quantile.model import SiteMoments

# A site's moments are unusual if they are off by this much, and by four standard errors.
_SPREAD_RATIO = 1.5
_CORRELATION_GAP = 0.25


class RandomSlopes(NamedTuple):
    """Each slope's variance over sites, and each site's standardised gap from each slope."""

    variances: Floats
    gaps: Floats


def widened(projection: Projection, covariances: Sequence[Floats], between: Floats) -> list[Floats]:
    """The weights (Vₘ + TₘΨTₘᵀ)⁻¹, for slopes that vary over sites with diagonal covariance Ψ."""
    pairs = zip(covariances, projection.designs, strict=True)
    return [inverse(covariance + design * between @ design.T) for covariance, design in pairs]


def random_slopes(projection: Projection, q: int, common: Floats) -> RandomSlopes:
    """From each site's gap to what the `common` slopes lead one to expect of it."""
    gaps = np.zeros((len(projection.sites), projection.size))
    variances = np.full(gaps.shape, np.inf)
    for m, site in enumerate(projection.sites):
        slopes, errors = site.own_slopes
        gaps[m, site.held] = slopes[q] - projection.maps[m] @ common
        variances[m, site.held] = np.square(errors[q])
    between = between_variance(gaps, variances)
    return RandomSlopes(between, gaps / np.sqrt(variances + between))


def dispensable(projection: Projection) -> Bools:
    """For each site, whether the others see every pair of terms that it does and they need."""
    seen, needed = np.zeros((2, projection.size, projection.size), dtype=np.int64)
    for site in projection.sites:
        together, wanted = pair_counts(site.block, projection.size)
        seen += together
        needed += wanted
    result = []
    for site in projection.sites:
        together, wanted = pair_counts(site.block, projection.size)
        lost = together & (seen == 1)
        result.append(not (lost & (needed > wanted) & projection.estimated).any())
    return np.array(result)


def shift_without(
    projection: Projection, slopes: Floats, estimate: Estimate, m: int
) -> Floats | None:
    """The change in β̂ when site m's slopes are left out, the covariance and weights unchanged."""
    design, influence = projection.designs[m], estimate.influence[m]
    rest = np.eye(len(design)) - design @ influence
    try:
        undo = np.linalg.inv(rest)
    except np.linalg.LinAlgError:
        return None
    if np.abs(undo).max(initial=0) > 1e8:
        return None
    return -influence @ (undo @ (slopes - design @ estimate.slopes))


def compare_moments(
    site: AlignedSite, projection: Projection, mean: Floats, unit: Floats
) -> SiteMoments:
    """A site's moments against the joined `mean` and covariance. `unit` is each term's own."""
    held, own, rows = site.held, site.block.covariance, site.block.rows
    joined = projection.covariance[np.ix_(held, held)]
    spread = np.sqrt(np.diag(own))
    ratio = spread / np.sqrt(np.diag(joined))
    gaps = np.abs(correlation(own) - correlation(joined)) * np.outer(spread > 0, spread > 0)
    gap = gaps.max(axis=1, initial=0)
    # The spread of a 0/1 term is as uncertain as its mean. Others may have a kurtosis of 9.
    share = site.mean * unit[held]
    binary = np.isclose(np.square(spread * unit[held]), share * (1 - share), rtol=1e-6, atol=1e-12)
    distance = np.where(binary, site.mean - mean[held], (ratio - 1) / np.sqrt(2))
    off = (ratio > _SPREAD_RATIO) | (ratio < 1 / _SPREAD_RATIO)
    unusual = off & (np.abs(distance) * np.sqrt(rows) > 4)
    unusual |= (gap > _CORRELATION_GAP) & (gap * np.sqrt(rows) > np.where(binary, 6, 4.5))
    return SiteMoments(mean=share, spread=spread * unit[held], correlation_gap=gap, unusual=unusual)
