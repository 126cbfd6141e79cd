"""Censored regression quantiles, fitted one after another from the lowest.

The estimator is Portnoy's, "Censored regression quantiles" (2003), on a grid. A censored row that
the fit passes at quantile t had its event at a quantile that is uniform from t to 1. So at τ its
score is (1 − τ)(a − 1), where a = 1 / (1 − min(τ, t)) grows only while the row is above the fit.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import null_space

from fedquantile.arrays import Bools, Floats
from fedquantile.errors import NotIdentifiedError, SolverError
from fedquantile.quantile.density import effective_rows
from fedquantile.quantile.solver.exact import solve
from fedquantile.study.limits import MAX_JOINT_COEFFICIENTS, require_at_most
from fedquantile.tables.events import kaplan_meier

STEP = 0.025  # of arcsin √τ, in which a quantile's sampling error is the same everywhere
_FAR = 30.0  # ranges of the outcome
_MOST_JUMP = 0.08  # of the Kaplan–Meier curve at one event
_MOST_ROWS_FOR_ONE = 50  # for whom a row that is still followed may stand
_MOST_UNFITTED = 0.1  # of the rows


class CensoredRows(NamedTuple):
    """The rows. `white` is the design with its intercept first, and has unit weighted moments."""

    white: Floats
    y: Floats
    event: Bools
    weights: Floats  # of mean one


class PathFit(NamedTuple):
    """The fit at one quantile. Every step is kept, so the rows' arrays are small."""

    quantile: float
    plane: Floats
    above: NDArray[np.float16]  # 1 for a row above the plane, ½ on it and 0 below
    carried: NDArray[np.float32]  # each row's a
    fitted: Bools  # all rows but those of rare levels whose events have run out
    unknown: Floats  # (parameters, any): the directions of the plane that those rows would fix
    gap: float = 0.0  # the solver's certificate


class Path(NamedTuple):
    """The fits on the grid from 0, those asked for that are reached, and the highest that is."""

    grid: list[PathFit]
    fits: list[PathFit]
    reach: float
    cut_short: bool  # whether the events ran out for some term before the Kaplan–Meier curve ended


def last_quantile(y: Floats, event: Bools, weights: Floats) -> float:
    """Where the Kaplan–Meier curve ends, or so few rows are left that each would make it jump."""
    times, surviving = kaplan_meier(y, event, weights)
    at_risk = len(y) - np.sort(y).searchsorted(times)
    jump = max(min(_MOST_JUMP, _MOST_ROWS_FOR_ONE / len(y)), 3 / len(y))
    steady = np.append(1, surviving[:-1]) <= at_risk * jump
    return float(1 - surviving[np.logical_and.accumulate(steady)][-1])


def fit_path(times: CensoredRows, quantiles: Sequence[float]) -> Path:
    """Follow the grid to the `last_quantile`, or as far as the events fix the plane."""
    n, size = times.white.shape
    what, count = "coefficients over all quantiles", size * len(quantiles)
    require_at_most(count, MAX_JOINT_COEFFICIENTS, "A censored fit", what, "Use fewer quantiles.")
    end = angle_of(last_quantile(times.y, times.event, times.weights))
    # A row that is censored at the time of an event outlived that event.
    times = times._replace(y=times.y + 1e-7 * np.ptp(times.y) * ~times.event)
    above, carried, fitted = np.ones(n, np.float16), np.ones(n, np.float32), np.ones(n, bool)
    grid = [PathFit(0.0, np.zeros(size), above, carried, fitted, free_directions(times.white))]
    steps = min(math.ceil(end / STEP), int(math.pi / 2 / STEP))
    while len(grid) <= steps and (
        fit := _next_fit(times, grid[-1], math.sin(len(grid) * STEP) ** 2)
    ):
        grid.append(fit)
    # Two standard errors short of the end, which some samples would pass by luck alone.
    end = min(end, angle_of(grid[-1].quantile)) - effective_rows(times.weights) ** -0.5
    reach, fits = math.sin(max(end, 0)) ** 2, []
    for tau in sorted(quantiles):
        last = next(fit for fit in reversed(grid) if fit.quantile < tau)
        if tau <= reach and (fit := _next_fit(times, last, tau)):
            fits.append(fit)
        else:
            reach = min(reach, last.quantile) if tau <= reach else reach
    parts = 100 if reach > 0.1 else 1000
    reach = max([math.floor(parts * reach) / parts, *(fit.quantile for fit in fits)])
    fits.sort(key=lambda fit: quantiles.index(fit.quantile))
    return Path(grid, fits, reach, cut_short=len(grid) < steps)


def free_directions(white: Floats) -> Floats:
    """As orthonormal columns, the changes of a plane that move it at none of these rows."""
    values, vectors = np.linalg.eigh(white.T @ white)
    return np.asarray(vectors[:, values < 1e-6])


def angle_of(quantile: float) -> float:
    return math.asin(math.sqrt(quantile))


def _next_fit(times: CensoredRows, last: PathFit, tau: float) -> PathFit | None:
    """The fit at `tau`, from the one before it; None if the events do not fix it."""
    while np.average(~last.fitted, weights=times.weights) <= _MOST_UNFITTED:
        try:
            fit = _solved(times, last, tau)
        except (SolverError, NotIdentifiedError):
            return None
        # With no event on or above it in some direction, a plane could rise there at no cost.
        free = free_directions(times.white[times.event & (fit.above > 0)])
        fitted = last.fitted & (np.abs(times.white @ free) < 1e-6).all(axis=1)
        if (fitted == last.fitted).all():
            return fit
        last = last._replace(fitted=fitted, unknown=free)
    return None


def _solved(times: CensoredRows, last: PathFit, tau: float) -> PathFit:
    white, y, event, weights = times
    fitted, unknown = last.fitted, last.unknown
    # By the trapezoid rule, half of this step's growth in a hangs on the new fit itself.
    half = max((1 / (1 - tau) - 1 / (1 - last.quantile)) / 2, 1e-7)
    carried = last.carried + half * last.above.astype(float)
    own = (1 - tau) * half
    terms = null_space(unknown[1:].T) if unknown.size else np.eye(len(unknown) - 1)
    X, outcome = white[:, 1:] @ terms if unknown.size else white[:, 1:], y
    shares = weights * fitted * np.where(event, 1, own)
    # The rest of the censored rows' scores is that of one row far above every fit.
    rest = ((1 - tau) * (carried + half - 1) / tau - own) * weights * (fitted & ~event)
    if total := rest.sum():
        X, shares = np.vstack([X, rest @ X / total]), np.append(shares, total)
        outcome = np.append(y, y.max() + _FAR * np.ptp(y))
    solution = solve(X, outcome, [tau], shares)
    plane = np.append(solution.intercept, terms @ solution.coef[0])
    if unknown.size:
        # At the other rows the plane rises as it does on average, which keeps it in range.
        rise = white @ (plane - last.plane)
        plane += unknown @ np.linalg.lstsq(white @ unknown, rise[fitted].mean() - rise)[0]
    residuals = y - white @ plane
    above = fitted * (1 + np.sign(residuals) * (np.abs(residuals) > 1e-9 * np.ptp(y))) / 2
    return last._replace(
        quantile=tau,
        plane=plane,
        above=above.astype(np.float16),
        carried=(carried + half * above).astype(np.float32),
        gap=solution.certificates[0].gap,
    )
