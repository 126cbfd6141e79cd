"""Restoring the differences between quantiles, which missing columns distort.

To a site, the columns that it lacks are further noise, of some variance v. If its errors have the
variance s², the true noise has the share κ² = 1 − v/s² of it. The differences of its slopes between
quantiles are then about κ times the true ones, and those of its intercepts 1/κ times.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from fedquantile.arrays import Floats
from fedquantile.linear import correlation
from fedquantile.quantile.between_sites import shrunk
from fedquantile.quantile.ensemble.estimate import Estimate
from fedquantile.quantile.ensemble.projection import Projection
from fedquantile.quantile.inference import score_covariance
from fedquantile.quantile.joint import JointCovariance

_LEAST_SHARE = 0.25  # of the differences that must survive, at two standard errors below
_CHEAP_SHARE = 0.6  # below it, restoring adds so much error that some slope must call for it


class Restored(NamedTuple):
    """The fits, and what was done to them."""

    fits: Floats
    kappas: Floats  # of each site
    centre: Floats  # the weights over quantiles that give the median's fit
    survived: float  # the mean share of the slopes' differences
    slopes: bool  # whether those are restored, or only the intercepts'


class _Noise(NamedTuple):
    """At the sites that lack columns, and the standard errors of a shift in all of `true`."""

    true: Floats
    added: Floats
    error: float
    error_from_added: float


def restore(
    projection: Projection,
    quantiles: Floats,
    estimates: Sequence[Estimate],
    fits: Floats,
    joint: JointCovariance,
    shares: Floats,
) -> Restored | None:
    """None if the summaries do not identify the differences. Otherwise `joint` is changed too.

    Each of `fits` is the mean by `shares` of the sites' fitted quantiles, and then the slopes.
    The quantiles that have `median_weights` must be linked.
    """
    lacking, centre = projection.lacking, median_weights(quantiles)
    if not lacking or not centre.any():
        return None
    middle, linked = centre @ fits, joint.linked
    at_centre = np.einsum("a,aibj,b->ij", centre[linked], joint.strip[linked], centre[linked])
    noise = _noise(projection, quantiles, middle[1:], at_centre[1:, 1:])
    # The combined differences are Σ κₘAₘTₘ times the true ones.
    shifts = np.array([0, noise.error, noise.error_from_added, -2 * noise.error])
    true = np.maximum(noise.true + shifts[:, None], 0)
    totals = np.maximum(true + noise.added, 1e-300)
    kappas = np.sqrt(1 - noise.added / totals)
    maps = np.tile(np.eye(fits.shape[1]), (len(shifts), len(fits), 1, 1))
    for q, estimate in enumerate(estimates):
        parts = np.array([estimate.influence[m] @ projection.designs[m] for m in lacking])
        maps[:, q, 1:, 1:] -= np.tensordot(1 - kappas, parts, 1)
    if np.linalg.eigvals(maps[-1]).real.min() < _LEAST_SHARE:
        return None
    survived = float(np.einsum("qii->qi", maps[0])[:, 1:].mean())
    if not (slopes := survived > _CHEAP_SHARE or _slopes_differ(quantiles, fits, joint)):
        maps[:], kappas[:] = np.eye(fits.shape[1]), 1
    maps = np.asarray(np.linalg.inv(maps[:-1]), dtype=float)
    if shares[lacking].any():
        ratios = np.sqrt(true[:-1]) @ shares[lacking] / (np.sqrt(totals[0]) @ shares[lacking])
        maps[:, :, 0, 0] = ratios[:, None]
    restored, moved, moved_by_added = middle + (maps @ (fits - middle)[..., None])[..., 0]
    # κ comes from the fitted quantiles themselves, so an error in those counts 1/κ times.
    maps[0, :, 0, 0] = 1 / maps[0, :, 0, 0]
    joint.transform(maps[0], centre[linked])
    errors = np.column_stack([moved_by_added[:, 0], moved[:, 1:]]) - restored
    joint.add(errors[..., None], errors[..., None])
    every = np.ones(len(shares))
    every[lacking] = kappas[0]
    return Restored(restored, every, centre, survived, slopes)


def median_weights(quantiles: Floats) -> Floats:
    """Those that interpolate at the median. All are zero unless it lies among several quantiles."""
    if len(quantiles) < 2 or not quantiles.min() <= 0.5 <= quantiles.max():
        return np.zeros(len(quantiles))
    order = np.argsort(quantiles)
    scores = ndtri(quantiles[order])
    return np.array([np.interp(0, scores, unit[order]) for unit in np.eye(len(quantiles))])


def _slopes_differ(quantiles: Floats, fits: Floats, joint: JointCovariance) -> bool:
    """Whether any slope has a trend over the quantiles, at 5% for all of them together."""
    scores = ndtri(quantiles[joint.linked])
    scores -= scores.mean()
    variances = np.einsum("a,aibi,b->i", scores, joint.strip[joint.linked], scores)[1:]
    trends = np.abs(scores @ fits[joint.linked, 1:])
    return bool((trends > -ndtri(0.025 / len(trends)) * np.sqrt(variances)).any())


def _noise(projection: Projection, quantiles: Floats, slopes: Floats, covariance: Floats) -> _Noise:
    """s is the slope of a site's fitted quantiles against normal scores."""
    sites = [projection.sites[m] for m in projection.lacking]
    scores = ndtri(quantiles) - ndtri(quantiles).mean()
    scores /= scores @ scores
    linkage = correlation(score_covariance(quantiles))
    scales = np.array([scores @ site.fits[:, 0] for site in sites])
    variances = np.array([site.variance_at_mean(scores, linkage) for site in sites])
    rows = np.array([site.rows for site in sites])
    added, mean, whole = np.empty(len(sites)), np.zeros_like(covariance), projection.covariance
    squares = np.outer(slopes, slopes) - covariance
    for j, (m, site) in enumerate(zip(projection.lacking, sites, strict=True)):
        unexplained = whole - whole[:, site.held] @ projection.maps[m]
        added[j] = max(float(np.vdot(unexplained, squares)), 0)
        mean += unexplained * (site.rows / rows.sum())
    holders = np.zeros(len(slopes))
    for site in projection.sites:
        holders[site.held] += site.block.rows
    from_added = float(4 * slopes @ mean @ covariance @ mean @ slopes)
    from_added += 2 * np.average(added, weights=rows) ** 2 / holders.min()
    # Weighted by the noise expected at each site: by its own, small scales would count for more.
    own = np.square(scales) - variances - added
    expected = added + max(
        np.average(own, weights=rows), 0.01 * np.average(scales, weights=rows) ** 2
    )
    noise = 4 * np.square(expected) * variances / np.maximum(np.square(scales), variances)
    true = shrunk(own[:, None], noise[:, None])[0][:, 0]
    return _Noise(true, added, np.sqrt(1 / np.sum(1 / noise) + from_added), np.sqrt(from_added))
