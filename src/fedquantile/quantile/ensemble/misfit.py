"""Sites that do not share one set of slopes: the test, the site at fault, and the weights to use.

Inverse covariances are the best weights for common slopes. Otherwise they estimate a mean that no
pooled analysis would give, and one site that seems very precise can set it. The pooled fit weights
each site by its Hessian, and its loss bounds each row's influence. So do the weights here.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc, ndtri

from fedquantile.arrays import Floats
from fedquantile.linear import inverse
from fedquantile.quantile.density import normal_density
from fedquantile.quantile.ensemble.estimate import Estimate, Evidence, normal_matrix, point_estimate
from fedquantile.quantile.ensemble.projection import Projection

# Between these, the weights move from the inverse covariances to the pooled fit's.
_MISFIT_SCORES = (2.0, 4.0)  # the test's p-value as a normal score
_NARROWNESS = (3.0, 5.0)  # how many times less a site's outcome varies than the usual site's
_MAX_STEPS = 100


class Weighting(NamedTuple):
    """Each site's weight matrix, and what misfit does to the errors."""

    weights: list[Floats]
    widening: Floats  # of each site's standard errors
    stretch: Floats  # of the combined slopes' errors


class Misfit(NamedTuple):
    """The test's statistic, and how far it would fall without each site."""

    statistic: float
    falls: Floats

    @property
    def parts(self) -> Floats:
        """Shared out by the fall without each site, as an influential one has a small residual."""
        return np.asarray(self.statistic * self.falls / max(self.falls.sum(), 1e-300))


def misfit_df(projection: Projection) -> int:
    slopes = sum(len(site.combinations) for site in projection.sites)
    return max(slopes - projection.size + len(projection.relations), 0)


def misfit_error_df(projection: Projection) -> Floats:
    """The denominator's degrees of freedom at each quantile, for the error in the weights."""
    counts = np.array([len(site.combinations) for site in projection.sites])
    noise = np.square(counts / counts.sum()) @ [site.uncertainty for site in projection.sites]
    return np.asarray(2 / noise)


def misfit_of(projection: Projection, evidence: Evidence, best: Estimate) -> Misfit:
    """That of the `best` estimate for common slopes, with its error in Σ kept as it is."""
    sites = projection.sites
    pairs = zip(sites, best.at_sites, evidence.slopes, strict=True)
    errors = [b - site.combinations @ at.values for site, at, b in pairs]
    weights = evidence.weights
    before = sum(error @ w @ error for error, w in zip(errors, weights, strict=True))
    again = point_estimate(projection, Evidence(errors, weights))
    weighted = [t.T @ w for t, w in zip(projection.designs, weights, strict=True)]
    each = list(zip(weighted, projection.designs, errors, strict=True))
    normals = _others(np.array([one @ t for one, t, _ in each]))
    scores = _others(np.array([one @ (error - t @ again.slopes) for one, t, error in each]))
    # The others may say nothing of some direction.
    ridge = 1e-9 * np.einsum("mii->mi", normals) + 1e-100
    moves = np.linalg.solve(normals + ridge[:, None] * np.eye(projection.size), scores[..., None])
    falls = np.maximum(again.misfit, 0) + (moves[..., 0] * scores).sum(axis=1)
    return Misfit(max(best.misfit.sum() - before + again.misfit.sum(), 0), falls)


def as_pooled(
    projection: Projection, q: int, quantile: float, evidence: Evidence, p_value: float
) -> Weighting | None:
    """The weights nearer the pooled fit's, as far as the evidence asks; None if it does not.

    With normal errors of scale σ, a site's loss at slopes that are off by δ is in proportion to
    √(σ² + δᵀGδ), for the terms' covariance G. That root stands in for σ in its Hessian and errors.
    """
    sites, density = projection.sites, normal_density(ndtri(quantile))
    rows = np.array([site.rows for site in sites])
    scales = density * np.array([site.sparsity[q] for site in sites])
    explained = [b @ site.correlation @ b for b, site in zip(evidence.slopes, sites, strict=True)]
    spreads = np.sqrt(np.square(scales) + explained)
    narrowness = np.quantile(spreads, 0.5, weights=rows, method="inverted_cdf") / spreads
    share = max(
        np.interp(-ndtri(p_value), _MISFIT_SCORES, (0, 1)),
        np.interp(narrowness.max(), _NARROWNESS, (0, 1)),
    )
    if not share:
        return None
    # Missing columns add noise that the pooled fit would not have. So sites are weighted by their
    # Hessians among those with the same columns, and such sets by their precision.
    _, sets = np.unique([site.held.tobytes().hex() for site in sites], return_inverse=True)
    usual = np.bincount(sets, rows) / np.bincount(sets, rows / scales / np.maximum(narrowness, 1))
    hessians, noises = [], []
    for site, ratio in zip(sites, scales / usual[sets], strict=True):
        hessian, covariance = site.correlation, inverse(site.precisions[q])
        noises.append(np.vdot(hessian, covariance))
        # Rows that are tied on the fit make its errors smaller than its density alone would.
        least = quantile * (1 - quantile) * site.sparsity[q] ** 2 / site.rows
        hessians.append(hessian * ratio / max(noises[-1] / len(hessian), least))
    widening = _widening(projection, Evidence(evidence.slopes, hessians), scales, np.array(noises))
    weights = [
        (1 - share) * best / factor**2 + share * hessian / factor
        for best, hessian, factor in zip(evidence.weights, hessians, widening**share, strict=True)
    ]
    stretch = _stretch(projection, Evidence(evidence.slopes, weights), widening**share)
    return Weighting(weights, widening**share, stretch)


def misfit_p_value(projection: Projection, q: int, statistic: float) -> float:
    df = misfit_df(projection)
    return float(fdtrc(df, misfit_error_df(projection)[q], statistic / df)) if df else 1.0


def _widening(projection: Projection, evidence: Evidence, scales: Floats, noises: Floats) -> Floats:
    """√(1 + δᵀGδ/σ²) at the least summed loss, by Weiszfeld's steps. Chance gives δᵀGδ `noises`."""
    size = projection.size
    designs, slopes = _padded(projection.designs, size, size), _padded(evidence.slopes, size)
    moments = _padded([site.correlation for site in projection.sites], size, size)
    weighted = designs.transpose(0, 2, 1) @ _padded(evidence.weights, size, size)
    normals, sums = weighted @ designs, (weighted @ slopes[..., None])[..., 0]
    pinned = projection.relations.T @ projection.relations
    # From weights by rows, so as to start clear of any spike.
    widening = scales.max() / scales
    for _ in range(_MAX_STEPS):
        normal = np.tensordot(1 / widening, normals, 1)
        fit = np.linalg.solve(normal + np.trace(normal) * pinned, 1 / widening @ sums)
        gaps = slopes - designs @ fit
        distances = (gaps * (moments @ gaps[..., None])[..., 0]).sum(axis=1)
        last, widening = widening, np.sqrt(1 + np.maximum(distances - noises, 0) / scales**2)
        if np.abs(np.log(widening / last)).max() < 1e-4:
            break
    return np.asarray(widening)


def _stretch(projection: Projection, evidence: Evidence, widening: Floats) -> Floats:
    """A site's score is bounded, so its curvature is lower in the direction of its own gap."""
    fit = point_estimate(projection, evidence).slopes
    weighted = [t.T @ w for t, w in zip(projection.designs, evidence.weights, strict=True)]
    normal = normal_matrix(projection, weighted)
    curvature = normal.copy()
    for design, b, w, factor in zip(projection.designs, *evidence, widening, strict=True):
        gap = b - design @ fit
        score = design.T @ w @ gap
        curvature -= np.outer(score, score) * min(1 - factor**-2, 0.99) / max(gap @ w @ gap, 1e-300)
    return np.asarray(np.linalg.solve(curvature, normal), dtype=float)


def _padded(arrays: Sequence[Floats], *shape: int) -> Floats:
    stacked = np.zeros((len(arrays), *shape))
    for place, array in zip(stacked, arrays, strict=True):
        place[tuple(map(slice, array.shape))] = array
    return stacked


def _others(parts: Floats) -> Floats:
    """For each part the sum of the others, not by subtraction, which one huge part would spoil."""
    sums = np.zeros_like(parts)
    np.cumsum(parts[:-1], axis=0, out=sums[1:])
    sums[:-1] += np.cumsum(parts[:0:-1], axis=0)[::-1]
    return sums
