"""A site's step of pooled quantile regression. The request is untrusted: the policy decides."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from fedquantile.arrays import Floats
from fedquantile.data.design import Design
from fedquantile.data.names import column_key
from fedquantile.errors import PolicyError, quoted
from fedquantile.quantile.density import effective_rows
from fedquantile.release.door import Steps
from fedquantile.release.messages.sums import Matrices, Sums, SumsRequest
from fedquantile.release.policy import parameter_budget, require_opt_in
from fedquantile.release.screen import ScreenedRows

_ROOT_PI = math.sqrt(math.pi)
_ROOT_2_PI = math.sqrt(2 * math.pi)
_MOST_ROWS_SHARE = 0.9  # no window can count on more of a site's effective rows


class Window(NamedTuple):
    """A Gaussian kernel about a smoothed quantile of the residuals."""

    width: float
    kernel: Floats  # w φ((r − centre) / width)
    scores: Floats  # τ − Φ((centre − r) / width); their weighted sum is zero


def site_step(data: ScreenedRows, request: SumsRequest) -> Sums:
    """The site's sums at the requested slopes.

    Whatever is asked, a smoothed sum stands for at least `min_leaf` effective rows, a matrix for
    twice as many rows as it has terms, and an intercept for `min_cell` rows.
    """
    policy = data.policy
    if not request.smoothed:
        require_opt_in(policy, "allow_unsmoothed_rounds", data.site, "unsmoothed gradients")
    X = _design(data, request)
    unit = 1.0 if data.weights is None else float(data.weights.mean())
    weights = np.ones(len(X)) if data.weights is None else data.weights / unit
    # About the first row, so that a constant column's sums are exactly zero.
    shifted = X - X[0]
    fewest, parameters = max(policy.min_leaf, policy.min_cell), 1 + shifted.any(axis=0).sum()
    rows = _require_rows(data, weights, fewest, parameters)
    residuals = data.y - request.slopes @ shifted.T

    def windows(least: float) -> list[Window]:
        counts = np.clip(request.window * rows, least, None).clip(None, _MOST_ROWS_SHARE * rows)
        each = zip(residuals, request.quantiles, counts, strict=True)
        return [_window(r, weights, tau, count, data) for r, tau, count in each]

    narrow = windows(fewest)
    each = list(zip(residuals, request.quantiles, strict=True))
    if request.smoothed:
        scores = np.array([window.scores for window in narrow])
    else:
        scores = np.array([_unsmoothed_scores(r, weights, tau) for r, tau in each])
    matrices = intercepts = None
    if request.with_matrices:
        matrices = _matrices(X, weights, windows(max(fewest, 2 * parameters)), scores)
    if request.with_intercepts:
        exact = policy.allow_order_statistics or not request.smoothed
        cell = 1 if exact else policy.min_cell
        at_origin = np.array([_intercept(r, weights, tau, cell) for r, tau in each])
        intercepts = at_origin - request.slopes @ X[0]
    return Sums(
        rows=len(X),
        weight=unit * len(X),
        independent=bool(
            np.ptp(weights) == 0 and (data.groups is None or data.groups.max() + 1 == len(X))
        ),
        gradient=unit * (scores * weights) @ shifted,
        density=unit * np.array([_density(window) for window in narrow]),
        intercepts=intercepts,
        matrices=matrices,
    )


def _design(data: ScreenedRows, request: SumsRequest) -> Floats:
    if data.classes:
        raise PolicyError(f"Site {data.site!r} has classes, which have no quantiles.")
    # With its type changed, a numeric column could be made to single out a row.
    held = {column_key(column.name): column.type for column in data.table.columns}
    if lacking := [c.name for c in request.columns if held.get(column_key(c.name)) != c.type]:
        raise PolicyError(
            f"Site {data.site!r} does not hold, or withholds, {quoted(lacking)}. Rounds need the "
            "same columns at all sites: leave those out, or use the one-shot method."
        )
    X = Design(request.columns, reference=True).encode(data.table)
    if np.isnan(X).any():
        raise PolicyError(f"Site {data.site!r} has levels that the request does not list.")
    return X


def _require_rows(data: ScreenedRows, weights: Floats, fewest: int, parameters: int) -> float:
    """The site's effective rows, if they are enough for its policy."""
    if parameters > parameter_budget(data.policy, len(weights)):
        raise PolicyError(
            f"Site {data.site!r} has {len(weights)} rows, too few for {parameters} coefficients "
            "(max_parameters_per_row). Leave out columns, or join it to another site."
        )
    rows = effective_rows(weights)
    if _MOST_ROWS_SHARE * rows < fewest:
        raise _too_concentrated(data)
    return rows


def _too_concentrated(data: ScreenedRows) -> PolicyError:
    return PolicyError(
        f"At site {data.site!r} the sums would stand for too few rows (min_leaf, min_cell). Add "
        "rows, trim the sampling weights, or ask for a less extreme quantile."
    )


def _window(r: Floats, weights: Floats, tau: float, count: float, data: ScreenedRows) -> Window:
    """About the narrowest window of `count` effective rows, with `min_cell` on either side."""
    ranked = np.sort(r)
    n = len(r)
    r = r - ranked[int(tau * n)]
    # A Gaussian kernel's effective rows are those within √π widths. Ties must not close it.
    nearest = np.partition(np.abs(r), rank := min(int(count), n - 1))[rank]
    spread = (ranked[-1 - n // 10] - ranked[n // 10]) / 2.56 or np.abs(r).mean()
    width = max(0.75 * nearest / _ROOT_PI, 0.3 * spread * count / n, 1e-80)
    centre = 0.0
    for attempt in range(80):
        centre = width * _smoothed_quantile(r / width, weights, tau, centre / width)
        gaps = ((centre - r) / width).clip(-20, 20)
        below, kernel = ndtr(gaps), weights * np.exp(-0.5 * np.square(gaps))
        sides = min(effective_rows(weights * below), effective_rows(weights * (1 - below) + 1e-99))
        enough = min(effective_rows(kernel) / count, sides / data.policy.min_cell)
        # In a gap between residuals the kernel may be even, but it says nothing of the density.
        if enough >= 1 and np.abs(gaps).min() < max(3, 1 + abs(ndtri(tau))):
            return Window(width, kernel, weights @ below / weights.sum() - below)
        width *= min(max(1.02 / enough, 1.02), 1.5) if attempt < 30 else 3
    raise _too_concentrated(data)


def _smoothed_quantile(r: Floats, weights: Floats, tau: float, start: float) -> float:
    """The root a of Σ w Φ(a − r) = τ Σ w, by Newton's method inside a shrinking bracket."""
    wanted, low, high, centre = tau * weights.sum(), -math.inf, math.inf, start
    for attempt in range(200):
        gaps = (centre - r).clip(-20, 20)
        excess = float(weights.dot(ndtr(gaps))) - wanted
        step = -excess * _ROOT_2_PI / float(weights.dot(np.exp(-0.5 * gaps * gaps)))
        if abs(step) < 1e-3:
            return centre + step
        low, high = (low, centre) if excess > 0 else (centre, high)
        centre += math.copysign(min(abs(step), 2.0**attempt), step)
        if not low < centre < high:
            centre = (low + high) / 2
    return centre


def _density(window: Window) -> float:
    """Σ w f, less the one and a half rows' worth that fitting the centre and the width use up."""
    total = window.kernel.sum()
    free = total - 1.5 * window.kernel.dot(window.kernel) / total
    return float(max(free, 0.1 * total) / (window.width * _ROOT_2_PI))


def _unsmoothed_scores(r: Floats, weights: Floats, tau: float) -> Floats:
    """ψ = τ − [below the quantile], the rows at it sharing what makes Σ w ψ zero."""
    _, rank_of = np.unique(r, return_inverse=True)
    mass = np.bincount(rank_of, weights)
    below = (tau * mass.sum() - (mass.cumsum() - mass)) / mass
    scores: Floats = tau - below.clip(0, 1)[rank_of]
    return scores


def _intercept(r: Floats, weights: Floats, tau: float, cell: int) -> float:
    """The residuals' quantile, averaged over ranks until it stands for `cell` effective rows.

    With `cell` = 1 it is the exact optimum, and the middle of an interval of them.
    """
    order = r.argsort()
    edges = np.append(0, weights[order].cumsum()) / weights.sum()
    ranked = r[order]
    if cell > 1:
        # A far outlier would show through any average.
        low, high = ranked[1], ranked[-2]
        ranked = ranked.clip(2 * low - high, 2 * high - low)
    half = 1e-9 if cell == 1 else 0.55 * cell / len(r)
    while True:
        centre = min(max(tau, half / 2), 1 - half / 2)
        place = ((edges - centre) / half).clip(-1, 1)
        shares = np.diff(place * (2 - np.abs(place)))  # of a triangle over the ranks
        if effective_rows(shares) >= cell * (1 - 1e-9) or half > 1:
            return float(shares @ ranked / shares.sum())
        half *= 1.03


def _matrices(X: Floats, weights: Floats, wide: list[Window], scores: Floats) -> Matrices:
    mean, covariance = _moments(X, weights)
    near = [_moments(X, window.kernel) for window in wide]
    return Matrices(
        mean=mean,
        covariance=covariance,
        near_mean=np.array([moments[0] for moments in near]),
        near_covariance=np.array([moments[1] for moments in near]),
        score_covariance=(scores * weights) @ scores.T / weights.sum(),
    )


def _moments(X: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """The weighted mean, and the covariance without its bias."""
    shares = weights / weights.sum()
    offset = shares @ (X - X[0])
    centred = (X - X[0] - offset) * np.sqrt(shares)[:, None]
    return X[0] + offset, centred.T @ centred / max(1 - shares.dot(shares), 0.1)


SUMS_STEPS: Steps = {SumsRequest: site_step}
