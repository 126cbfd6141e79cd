"""The outcome's density given a row's terms, by which imputation chooses among donors."""

from typing import TypeAlias

import numpy as np
from scipy.special import expit

from fedquantile.arrays import Bools, Floats, Ints

_GRID = np.linspace(-6, 6, 241)  # of the inverse hyperbolic sine of a standardised error


class OutcomeDensity:
    """A plane, a log-linear scale and a kernel estimate of the errors' shape.

    With less than these, imputed rows would pull the slopes at all quantiles towards each other.
    """

    def __init__(self, terms: Floats, y: Floats, weights: Floats) -> None:
        self._y, known = y, ~np.isnan(y)
        terms, y, weights = terms[known], y[known], weights[known]
        self._centre, self._spread, self._middle = terms.mean(0), terms.std(0), np.median(y)
        matrix, y = with_constant(terms, self._centre, self._spread), y - self._middle
        self._log_scale, errors, scale = np.zeros(matrix.shape[1]), y, np.ones(len(y))
        for step in range(5):
            sizes = np.abs(errors) / scale
            huber = weights / np.square(scale) / np.maximum(sizes / _typical(sizes) / 2, 1)
            self._plane = ridge_solution(matrix.T * huber @ matrix, huber * y @ matrix, len(y))
            errors = y - matrix @ self._plane
            if step in (2, 3):
                self._improve_scale(matrix.clip(-3, 3), np.abs(errors) / scale, weights, step == 3)
                scale = np.exp((matrix.clip(-3, 3) @ self._log_scale).clip(-2.5, 2.5))
        self._unit = 1.5 * _typical(np.abs(errors) / scale)
        self._shape = _log_shape(np.arcsinh(errors / scale / self._unit), weights)

    def logarithm(self, terms: Floats, rows: Ints, changed: Ints, trials: Floats) -> Floats:
        """(rows, trials), less a constant. `trials` has other values of the `changed` terms."""
        y = self._y[rows]
        matrix = with_constant(terms, self._centre, self._spread)
        matrix[:, changed] = 0
        flat = trials.reshape(-1, len(changed))
        tried = with_constant(flat, self._centre[changed], self._spread[changed])[:, :-1]

        def linear(slopes: Floats, bound: float) -> Floats:
            varying = (tried.clip(-bound, bound) @ slopes[changed]).reshape(len(y), -1)
            return np.asarray((matrix.clip(-bound, bound) @ slopes)[:, None] + varying)

        log_scale = linear(self._log_scale, 3).clip(-2.5, 2.5)
        errors = (y[:, None] - self._middle - linear(self._plane, np.inf)) / np.exp(log_scale)
        return np.asarray(
            np.interp(np.arcsinh(errors / self._unit), _GRID, self._shape) - log_scale
        )

    def _improve_scale(self, matrix: Floats, sizes: Floats, weights: Floats, last: bool) -> None:
        """A step of the gamma regression of `sizes`. The `last` is shrunk, by James and Stein."""
        sizes = np.minimum(sizes / _typical(sizes), 5) + 1e-9
        score = sizes / np.average(sizes, weights=weights) - 1
        gram = matrix.T * weights @ matrix
        self._log_scale[:-1] += ridge_solution(gram, weights * score @ matrix, len(sizes))[:-1]
        if last:
            noise = len(gram) * score.var() * (weights @ weights) / weights.sum()
            signal = max(self._log_scale @ gram @ self._log_scale, noise, 1e-100)
            self._log_scale *= 1 - noise / signal


class TimeDensity:
    """The same for times that may be censored: a plane with logistic errors.

    Beyond the follow-up no shape can be estimated, so one is assumed.
    """

    def __init__(self, terms: Floats, y: Floats, event: Bools, weights: Floats) -> None:
        # In the plane over the scale, and the scale's reciprocal, the likelihood is concave.
        given, self._y, self._event = np.column_stack([terms, y]), y, event
        self._centre, self._spread = given.mean(axis=0), given.std(axis=0)
        matrix, time = with_constant(given, self._centre, self._spread), terms.shape[1]
        self._slopes = np.eye(time + 2)[time]
        events = weights @ event + 1
        for _ in range(10):
            chance = expit(matrix @ self._slopes)
            gradient = weights * (event - (1 + event) * chance) @ matrix - self._slopes / 4
            curvature = matrix.T * (weights * (1 + event) * chance * (1 - chance)) @ matrix
            gradient[time] += events / self._slopes[time]
            curvature[time, time] += events / self._slopes[time] ** 2
            step = np.linalg.solve(curvature + np.eye(time + 2) / 4, gradient)
            damping = max(1, np.std(matrix @ step), -2 * step[time] / self._slopes[time])
            self._slopes += step / damping

    def logarithm(self, terms: Floats, rows: Ints, changed: Ints, trials: Floats) -> Floats:
        """For a censored row, of the chance of outliving its time."""
        y, event = self._y[rows], self._event[rows]
        given = np.column_stack([terms, y])
        errors = _tried(given, changed, trials, self._centre, self._spread) @ self._slopes
        return np.asarray(event[:, None] * errors - (1 + event[:, None]) * np.logaddexp(0, errors))


class BinaryDensity:
    """The same for an outcome of two values: a logistic regression."""

    def __init__(self, terms: Floats, y: Floats, weights: Floats) -> None:
        known, self._y = ~np.isnan(y), np.where(np.isnan(y), np.nan, y > np.nanmin(y))
        self._centre, self._spread = terms.mean(axis=0), terms.std(axis=0)
        matrix, weights = with_constant(terms, self._centre, self._spread)[known], weights[known]
        self._slopes = np.zeros(matrix.shape[1])
        for _ in range(6):
            chance = expit(matrix @ self._slopes)
            gradient = weights * (self._y[known] - chance) @ matrix - self._slopes / 4
            curvature = matrix.T * (weights * chance * (1 - chance)) @ matrix
            self._slopes += np.linalg.solve(curvature + np.eye(len(curvature)) / 4, gradient)

    def logarithm(self, terms: Floats, rows: Ints, changed: Ints, trials: Floats) -> Floats:
        odds = _tried(terms, changed, trials, self._centre, self._spread) @ self._slopes
        return np.asarray(self._y[rows, None] * odds - np.logaddexp(0, odds))


Density: TypeAlias = OutcomeDensity | TimeDensity | BinaryDensity


def _tried(terms: Floats, changed: Ints, trials: Floats, centre: Floats, spread: Floats) -> Floats:
    """(rows, trials, terms `with_constant`)."""
    given = terms[:, None].repeat(trials.shape[1], axis=1)
    given[:, :, changed] = trials
    flat = with_constant(given.reshape(-1, given.shape[2]), centre, spread)
    return flat.reshape(*given.shape[:2], -1)


def with_constant(matrix: Floats, centre: Floats, spread: Floats) -> Floats:
    """The standardised terms, and a last one of ones."""
    varies = spread > 1e-12 * np.abs(centre)
    scaled = (matrix - centre) / np.where(varies, spread, np.inf)
    return np.column_stack([scaled, np.ones(len(matrix))])


def residualiser(matrix: Floats, last: int) -> Floats:
    """The map to what is left of each of the `last` terms, given those before it."""
    spread = matrix.std(axis=0)
    scaled = with_constant(matrix, matrix.mean(axis=0), spread)[:, :-1]
    root = np.linalg.cholesky(scaled.T @ scaled / len(scaled) + 1e-12 * np.eye(len(spread)))
    whitening = np.linalg.inv(root).T / np.where(spread > 0, spread, np.inf)[:, None]
    # Of a term that the others explain, only rounding would be left.
    return np.asarray((whitening * (root.diagonal() > 1e-5))[:, -last:])


def ridge_solution(gram: Floats, right: Floats, rows: int) -> Floats:
    """Least squares on terms `with_constant`. The penalty tells only where the rows are few."""
    penalty = gram[-1, -1] * max((len(gram) / rows) ** 2 / 4, 1e-9)
    penalised = gram + np.diag(np.append(np.full(len(gram) - 1, penalty), 0))
    return np.asarray(np.linalg.solve(penalised, right), dtype=float)


def _typical(sizes: Floats) -> float:
    """The median, unless most are nearly zero."""
    return float(max(np.median(sizes), sizes.mean() / 10, 1e-100))


def _log_shape(values: Floats, weights: Floats) -> Floats:
    """The log density on the grid, of the errors whose inverse hyperbolic sines are `values`."""
    width, middle = 0.8 * len(values) ** -0.2, np.average(values, weights=weights)
    variance = np.average(np.square(values - middle), weights=weights)
    # Drawn in by as much as the kernel spreads them out.
    values = middle + (values - middle) * np.sqrt(1 - width**2 / max(variance, 2 * width**2))
    counts = np.bincount(np.searchsorted(_GRID[1:] + _GRID[:-1], 2 * values), weights, len(_GRID))
    smooth = np.convolve(counts, np.exp(-0.5 * np.square(_GRID / width)), "same")
    result: Floats = np.log((smooth + 0.1 / np.cosh(_GRID)) / np.cosh(_GRID))
    return result
