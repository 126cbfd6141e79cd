"""Pooled quantile regression by rounds of sums: common slopes, and an intercept for each site.

Each site sets its own intercept, so the server takes Newton steps in the slopes alone. They are on
a smoothed loss (He, Pan, Tan and Zhou's convolution smoothing) or on the check loss itself.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.data.design import Design
from fedquantile.data.study import Column
from fedquantile.errors import (
    InferenceWarning,
    InputError,
    NotIdentifiedError,
    SourceWarning,
    SummaryError,
    quoted,
)
from fedquantile.notes import warn
from fedquantile.quantile.density import hall_sheather
from fedquantile.release.federation import Federation
from fedquantile.release.messages.sums import Matrices, Sums, SumsRequest

DEFAULT_ROUNDS = 7  # after the round of summaries
FEWEST_SITES_AS_CLUSTERS = 20

_SETTLED = 0.02  # standard errors
_UNSETTLED = 0.5
_BIAS_IN_GAPS = 0.3


@dataclass(frozen=True)
class PooledFit:
    """The result of the rounds, on the sites that answered all of them."""

    sites: tuple[str, ...]
    slopes: Floats  # (quantiles, terms)
    site_intercepts: Floats  # (sites, quantiles)
    intercept: Floats  # (quantiles,): the sites' intercepts, averaged over rows
    covariance: Floats  # of each quantile's intercept and slopes, one quantile after another
    df: float
    standard_errors: str  # the method, in words
    rounds: int


def fit_in_rounds(
    federation: Federation,
    rows: Mapping[str, int],
    columns: Sequence[Column],
    quantiles: Sequence[float],
    start: Floats,
    *,
    smoothed: bool,
    rounds: int = DEFAULT_ROUNDS,
) -> PooledFit:
    """Refine the slopes `start` (quantiles, terms) at the sites that `rows` counts.

    The last of at most `rounds` rounds takes no step: it fetches the intercepts and the standard
    errors. A site that misses a round is not asked again.
    """
    if not isinstance(rounds, int | np.integer) or rounds < 2:
        raise InputError(f"rounds must be a whole number from 2; got {rounds!r}.")
    taus, names = np.array(quantiles, dtype=float), Design(columns, reference=True).terms
    window = np.array([min(2 * hall_sheather(sum(rows.values()), t), t, 1 - t) for t in taus])
    slopes, sites = np.array(start, dtype=float), list(rows)
    newton, settled = _Newton(names), False
    for done in range(1, rounds + 1):
        last = settled or done == rounds
        request = SumsRequest(
            columns=tuple(columns),
            quantiles=taus,
            slopes=slopes,
            window=window,
            smoothed=smoothed,
            with_matrices=last or done == 1,
            with_intercepts=last,
        )
        replies = _ask(federation, request, sites)
        sites = list(replies)
        step = newton.step(replies)
        if last:
            break
        slopes = slopes + step
        settled = smoothed and newton.distance(step, taus) < _SETTLED
    if lost := [site for site in rows if site not in replies]:
        text = f"Sites {quoted(lost)} dropped out of the rounds, and are not in the result."
        warn(SourceWarning, text)
    _warn_of_caveats(replies, taus, newton.distance(step, taus), done)
    return _result(replies, slopes, newton.inverses, done)


def _ask(federation: Federation, request: SumsRequest, sites: list[str]) -> dict[str, Sums]:
    answered = federation.ask(request, Sums, sites)
    replies = {site: answered[site] for site in sites if site in answered}
    if not replies:
        raise NotIdentifiedError(f"None of the sites {quoted(sites)} answered. See their logs.")
    for site, reply in replies.items():
        sent = reply.gradient.shape, reply.matrices is not None, reply.intercepts is not None
        if sent != (request.slopes.shape, request.with_matrices, request.with_intercepts):
            raise SummaryError(f"Site {site!r} did not send the sums that were asked for.")
    if not _independent(replies) and len(replies) < FEWEST_SITES_AS_CLUSTERS:
        raise InputError(
            "With sampling weights or groups, the rounds take their standard errors from the "
            f"differences between sites, which needs {FEWEST_SITES_AS_CLUSTERS} sites; there are "
            f"{len(replies)}. Use the one-shot method."
        )
    return replies


class _Newton:
    """Steps by H⁻¹ Σ gradient, where H = Σ density × the covariance of the rows near the quantile.

    A secant along the last step rescales the next (Barzilai and Borwein). That mends a wrong H,
    and shortens unsmoothed steps once they hop about the optimum.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._matrices: dict[str, Matrices] = {}
        self._sites: list[str] = []
        self._last: tuple[Floats, Floats] | None = None  # the gradient, and the step from it

    def step(self, replies: Mapping[str, Sums]) -> Floats:
        self._matrices |= {s: r.matrices for s, r in replies.items() if r.matrices is not None}
        pairs = [(reply, self._matrices[site]) for site, reply in replies.items()]
        self._spread = np.sum([r.weight**2 / r.rows * m.covariance for r, m in pairs], axis=0)
        if self._sites != list(replies):
            _require_identified(self._spread, self._names)
            self._sites, self._last = list(replies), None
        hessians: Any = sum(r.density[:, None, None] * m.near_covariance for r, m in pairs)
        # A trace of all rows' covariance, for a rare level that no window reaches.
        hessians += 1e-6 * sum(r.density[:, None, None] * m.covariance for r, m in pairs)
        self.inverses = _inverses(hessians)
        gradient = np.sum([reply.gradient for reply in replies.values()], axis=0)
        if self._last is None:
            self._gains = np.ones(len(gradient))
        else:
            before, after = ((g * self._last[1]).sum(axis=1) for g in (self._last[0], gradient))
            left = np.divide(after, before, out=np.zeros_like(after), where=before > 0)
            self._gains = np.minimum(self._gains / (1 - left).clip(0.6, 10), 2.0)
        step: Floats = self._gains[:, None] * np.einsum("qij,qj->qi", self.inverses, gradient)
        self._last = gradient, step
        return step

    def distance(self, step: Floats, taus: Floats) -> float:
        """A step's largest entry, in rough standard errors."""
        variances = ((self.inverses @ self._spread) * self.inverses).sum(axis=2)
        return float(np.max(np.abs(step) / np.sqrt((taus * (1 - taus))[:, None] * variances)))


def _inverses(matrices: Floats) -> Floats:
    scale = np.sqrt(np.diagonal(matrices, axis1=1, axis2=2))
    units = scale[:, :, None] * scale[:, None, :]
    inverses: Floats = np.linalg.inv(matrices / units) / units
    return inverses


def _require_identified(within: Floats, names: Sequence[str]) -> None:
    scale = np.sqrt(within.diagonal())
    involved = scale == 0
    if not involved.any():
        spectrum, axes = np.linalg.eigh(within / np.outer(scale, scale))
        involved = (np.abs(axes[:, spectrum < 1e-12]) > 1e-5).any(axis=1)
    if involved.any():
        raise NotIdentifiedError(
            f"Within the sites that answered, {quoted(np.array(names)[involved])} are constant or "
            "collinear, so their slopes cannot be told from the site intercepts. Leave one out."
        )


def _independent(replies: Mapping[str, Sums]) -> bool:
    return all(reply.independent for reply in replies.values())


def _warn_of_caveats(replies: Mapping[str, Sums], taus: Floats, left: float, rounds: int) -> None:
    if left > _UNSETTLED:
        text = (
            f"After {rounds} rounds the slopes are still moving, by {left:.2g} standard errors a "
            "round. Allow more with rounds=."
        )
        warn(InferenceWarning, text)
    tail = min(taus.min(), 1 - taus.max())
    if small := [site for site, reply in replies.items() if reply.rows * tail < 2 - 1e-9]:
        text = (
            f"Sites {quoted(small)} have fewer than 2 rows beyond the most extreme quantile, so "
            "their intercepts there lie too near the middle. Use less extreme quantiles."
        )
        warn(InferenceWarning, text)


def _result(
    replies: Mapping[str, Sums], slopes: Floats, inverses: Floats, rounds: int
) -> PooledFit:
    sums = list(replies.values())
    matrices = [reply.matrices for reply in sums if reply.matrices is not None]
    shares = np.array([reply.weight for reply in sums]) / sum(reply.weight for reply in sums)
    intercepts = np.array([reply.intercepts for reply in sums])
    count, size = slopes.shape
    if _independent(replies):
        mean_variance, meat = _within_sites(sums, matrices, shares)
        df = sum(reply.rows - 1 for reply in sums) - size
        method = "ker (kernel sandwich from the sites' sums)"
    else:
        mean_variance, meat = _between_sites(sums, intercepts, shares)
        df, method = len(sums) - 1, f"kernel sandwich, clustered in {len(sums):,} sites"
    # At the centre of its window, a site's fitted value is uncorrelated with the slopes.
    centre = np.einsum("s,sqj->qj", shares, [m.near_mean for m in matrices])
    bread = np.concatenate([-centre[:, None] @ inverses, inverses], axis=1)
    covariance = np.einsum("sai,sitj,tbj->satb", bread, meat, bread, optimize=True)
    covariance[:, 0, :, 0] += mean_variance
    return PooledFit(
        sites=tuple(replies),
        slopes=slopes,
        site_intercepts=intercepts,
        intercept=shares @ intercepts,
        covariance=covariance.reshape(count * (size + 1), -1),
        df=float(max(df, 1)),
        standard_errors=method,
        rounds=rounds,
    )


def _within_sites(
    sums: list[Sums], matrices: list[Matrices], shares: Floats
) -> tuple[Floats, Floats]:
    """The covariances of the mean fitted value and of the gradient, for independent rows."""
    scores = np.array(
        [r.weight**2 / r.rows * m.score_covariance for r, m in zip(sums, matrices, strict=True)]
    )
    apart = np.array([m.near_mean - m.mean for m in matrices])
    meat = np.einsum("mst,mij->sitj", scores, [m.covariance for m in matrices], optimize=True)
    meat += np.einsum("mst,msi,mtj->sitj", scores, apart, apart)
    reach = shares[:, None] / [reply.density for reply in sums]
    # A small site's quantile is off by a part of the gap between residuals, and that does not
    # average out over sites.
    bias = _BIAS_IN_GAPS * np.array([reply.weight / reply.rows for reply in sums]) @ reach
    return np.einsum("ms,mst,mt->st", reach, scores, reach) + np.outer(bias, bias), meat


def _between_sites(sums: list[Sums], intercepts: Floats, shares: Floats) -> tuple[Floats, Floats]:
    """The same from the scatter between sites, which holds for any weights and groups."""
    gradients = np.array([reply.gradient for reply in sums])
    gradients -= shares[:, None, None] * gradients.sum(axis=0)
    apart = shares[:, None] * (intercepts - shares @ intercepts)
    factor = len(sums) / (len(sums) - 1)
    return factor * apart.T @ apart, factor * np.tensordot(gradients, gradients, axes=(0, 0))
