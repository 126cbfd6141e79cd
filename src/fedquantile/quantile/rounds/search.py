"""The pooled fit of sites that hold the same columns: common slopes, and an intercept for each.

Each site sets its own intercept, so the server takes Newton steps in the slopes alone. They are on
a smoothed loss (He, Pan, Tan and Zhou's convolution smoothing) or on the check loss itself.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.disclosure.messages.sums import Query, Sums
from fedquantile.quantile.linear import correlation, independent_terms, inverse

# In standard errors, the longest last step, which is taken without asking again. The first step's
# curvature is untested, so it must be shorter.
_TRUSTED_FIRST, _TRUSTED = 0.5, 2.0
_SETTLED_UNSMOOTHED = 0.02
_FEWEST_NEAR = 3.0
_BIAS_IN_GAPS = 0.3


class PooledFit(NamedTuple):
    """The estimate so far. Only the slopes at `free` are determined; others keep their start."""

    sums: dict[str, Sums]  # the last of each site
    free: Ints
    slopes: Floats  # (quantiles, terms)
    at_means: Floats  # (sites, quantiles): each site's fitted quantile at its column means
    shares: Floats  # (sites,): of all the weight
    covariance: Floats  # (quantiles, 1 + free) twice: of the mean of `at_means`, and the slopes
    left: float  # the further step that was too long to take on trust, in standard errors

    @property
    def query(self) -> Query:
        return next(iter(self.sums.values())).query

    @property
    def method(self) -> str:
        """How the covariance was found, in words."""
        sums = self.sums.values()
        parts = ["ker (kernel sandwich from the sites' sums)"]
        parts += ["sampling weights"] * any(one.weight != one.rows for one in sums)
        parts += ["clusters within sites"] * any(one.people < one.rows for one in sums)
        parts += ["Rubin's rules"] * any(one.imputed is not None for one in sums)
        return "; ".join(parts)

    @property
    def unsupported(self) -> Bools:
        """(quantiles, terms): the levels with too few rows near the fit to tell their density."""
        sums = list(self.sums.values())
        near = sum(one.near_people * np.einsum("qii->qi", one.near_covariance) for one in sums)
        levels = self.free[_indicators(sums, self.free)]
        return np.isin(np.arange(self.slopes.shape[1]), levels) & (near < _FEWEST_NEAR)

    @property
    def df(self) -> int:
        sums = self.sums.values()
        return max(sum(one.people - 1 for one in sums) - len(self.free), 1)


class Search:
    """Steps from the point of least loss so far. All that it knows comes from the sites' sums."""

    def __init__(self, first: Query) -> None:
        self.query: Query | None = first  # None once the slopes have settled
        self.fit: PooledFit | None = None
        self.first = first
        self.sites = list(first.sites)  # that have not left
        self.answered = 0

    def receive(self, answered: Mapping[str, Sums]) -> None:
        """Take the sums at one query's points. A site that is not among them has left."""
        self.sites = list(answered)
        self.answered += 1
        self.query = self.fit = None
        if not (sums := list(answered.values())):
            return
        points, smoothed = sums[0].query.points, sums[0].query.smoothed
        within = np.sum([one.weight * one.covariance for one in sums], axis=0)
        free = np.array(independent_terms(correlation(within)), np.int64)
        gradients = np.sum([one.gradient for one in sums], axis=0)[..., free]
        best = np.sum([one.loss for one in sums], axis=0).argmin(axis=0)
        each = np.arange(len(best))
        moved, change = points[-1][:, free] - points[0][:, free], gradients[0] - gradients[-1]
        hessians = _hessians(sums, free)
        shares = np.array([one.weight for one in sums]) / sum(one.weight for one in sums)
        meat, covariance = _covariance(sums, shares, free, hessians)
        slopes, step = points[best, each], np.zeros(points.shape[1:])
        pull = np.zeros(len(best))
        for q, gradient in enumerate(gradients[best, each]):
            step[q, free] = inverse(_updated(hessians[q], moved[q], change[q])) @ gradient
            precision = inverse(meat[q, 1:, q, 1:])
            pull[q] = np.abs(precision @ gradient / np.sqrt(precision.diagonal())).max(initial=0)
        errors = np.sqrt(np.einsum("qiqi->qi", covariance)[:, 1:])
        # Far from the optimum the errors are too large. The gradient beside its own noise is not.
        left = np.maximum(np.abs(step[:, free] / errors).max(axis=1, initial=0), pull)
        trusted = _TRUSTED if len(points) > 1 else _TRUSTED_FIRST
        settled = left < (trusted if smoothed else _SETTLED_UNSMOOTHED)
        if not settled.all():
            self.query = replace(
                self.first,
                sites={site: self.first.sites[site] for site in answered},
                points=np.array([slopes, slopes + step]),
            )
        taken = step * (settled & smoothed)[:, None]
        at_means = [
            one.intercepts[best, each]
            + slopes @ one.mean
            + ((one.mean - one.near_mean) * taken).sum(1)
            for one in sums
        ]
        self.fit = PooledFit(
            sums=dict(answered),
            free=free,
            slopes=slopes + taken,
            at_means=np.array(at_means),
            shares=shares,
            covariance=covariance,
            left=float(left[left >= trusted].max(initial=0)),
        )


def _hessians(sums: Sequence[Sums], free: Ints) -> Floats:
    """Σ density × the covariance of the rows near each quantile.

    Few rows lie there, so it leans on the covariance of all rows, as if that were one more near
    row for each term. A single share keeps the result the same in any units and basis.
    """
    near, even = (
        np.sum([one.density[:, None, None] * getattr(one, field) for one in sums], axis=0)
        for field in ("near_covariance", "covariance")
    )
    share = len(free) / (len(free) + sum(one.near_people for one in sums))
    return np.asarray((1 - share) * near + share * even)[:, free[:, None], free]


def _indicators(sums: Sequence[Sums], free: Ints) -> Ints:
    """The places in `free` of the terms whose moments are those of zeros and ones."""
    means = np.array([one.mean[free] for one in sums])
    variances = np.array([one.covariance.diagonal()[free] for one in sums])
    return np.flatnonzero(np.isclose(variances, means * (1 - means), 0.2, 1e-12).all(axis=0))


def _updated(hessian: Floats, moved: Floats, change: Floats) -> Floats:
    """With the curvature that was met along the last step (BFGS, with Powell's damping)."""
    expected = hessian @ moved
    if not (curvature := moved @ expected) > 0:
        return hessian
    if (met := moved @ change) < 0.2 * curvature:
        change = expected + 0.8 * curvature / (curvature - met) * (change - expected)
    gained, lost = change / (moved @ change), expected / curvature
    return hessian + np.outer(change, gained) - np.outer(expected, lost)


def _covariance(
    sums: Sequence[Sums], shares: Floats, free: Ints, hessians: Floats
) -> tuple[Floats, Floats]:
    """The scores' covariance, and the sandwich.

    At the centre of its window, a site's fit moves with its own Σ w ψ alone.
    """
    count, kept = len(hessians), np.append(0, 1 + free)
    meat = np.zeros((count, len(kept)) * 2)
    apart = np.zeros((count, len(free)))
    bias = np.zeros(count)
    for one, share in zip(sums, shares, strict=True):
        scale = np.ones((count, len(kept)))
        scale[:, 0] = share / one.density
        own = _score_covariance(one)[:, kept][..., kept]
        meat += own * np.multiply.outer(scale, scale)
        apart += share * (one.mean - one.near_mean)[:, free]
        # A small site's quantile is off by a part of the gap between residuals, and that does not
        # average out over sites.
        bias += _BIAS_IN_GAPS * one.weight / one.people * scale[:, 0]
    meat[:, 0, :, 0] += np.outer(bias, bias)
    bread = np.zeros((count, len(kept), len(kept)))
    bread[:, 1:, 1:] = [inverse(hessian) for hessian in hessians]
    bread[:, 0, 0], bread[:, 0, 1:] = 1, np.einsum("qi,qij->qj", apart, bread[:, 1:, 1:])
    return meat, np.einsum("sai,sitj,tbj->satb", bread, meat, bread, optimize=True)


def _score_covariance(one: Sums) -> Floats:
    """Of a site's Σ w ψ (1, x − near_mean), with Rubin's term for imputed cells."""
    count, size = one.near_mean.shape
    if one.scores is None:
        means = np.column_stack([np.ones(count), one.mean - one.near_mean])
        moments = np.multiply.outer(means, means)
        moments[:, 1:, :, 1:] += one.covariance[:, None]
        total = moments * (one.weight**2 / one.rows * one.sign_covariance[:, None, :, None])
    else:
        total = one.scores.reshape((count, size + 1) * 2)
    if one.imputed is not None:
        between = np.cov(one.imputed.reshape(len(one.imputed), -1), rowvar=False)
        total = total + (1 + 1 / len(one.imputed)) * between.reshape(total.shape)
    return np.asarray(total)
