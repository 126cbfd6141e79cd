"""A close guess at the optimum, and the band of rows whose side it leaves in doubt.

Nothing here bears on exactness: a poor guess costs only time.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fedquantile.arrays import Floats, Ints
from fedquantile.quantile.solver.certificate import Sides
from fedquantile.quantile.solver.design import Design
from fedquantile.quantile.solver.smooth import Guess, Rows, as_rows, smooth_fit

_MAX_PASSES = 6


class Band(NamedTuple):
    """The rows within `width` of `plane`, each on the scale of its reach."""

    plane: Floats
    index: Ints
    width: float


class Pilot:
    """Smoothed fits on a sample of the rows, then on the rows near the sample's plane."""

    def __init__(self, design: Design, y: Floats, spread: float) -> None:
        self._design, self._y, self._grain = design, y, 1e-13 * spread
        self._reach: Floats | None = None
        self._index: Ints | None = None
        count = round(0.5 * (design.n_rows**2 * design.size) ** (1 / 3) + 40 * design.size)
        if design.n_rows > 5 * count:
            self._index, self._sample = self._draw(count)
        else:
            self._sample = self._rows(np.arange(design.n_rows))
        self._outcome = y if self._index is None else y[self._index]
        self._plane = robust_start(
            partial(_least_squares, self._sample), self._sample.Z, self._outcome, 20 * spread
        )

    def band(self, tau: float, sides: Sides) -> Band:
        """The rows to solve on. `sides` is left holding the others' sides."""
        design = self._design
        r = self._outcome - self._plane.astype(np.float32).dot(self._sample.Z)
        level = _quantile(r, tau, self._sample.weights)
        window = self._window(tau, len(r), 7.0 if self._index is not None else 6.0)
        guess = smooth_fit(
            self._sample, r - level, tau, window=window, tolerance=0.25, grain=self._grain
        )
        self._plane = self._plane + guess.step
        self._plane[0] += level
        if self._index is None:
            sides.follow(guess.distances)
            return _narrowed(self._plane, np.arange(design.n_rows), guess, window, design.size)
        return self._on_near_rows(tau, sides, guess.width)

    def _on_near_rows(self, tau: float, sides: Sides, width: float) -> Band:
        """Refit on all rows within `width`; again if the fit moves so far that others matter."""
        design = self._design
        for _ in range(_MAX_PASSES):
            residuals = design.residuals(self._y, self._plane)
            sides.follow(residuals)
            limit = width if self._reach is None else width * self._reach
            near = (np.abs(residuals) <= limit).nonzero()[0]
            if len(near) < 10 * design.size:
                near = np.sort(np.abs(residuals).argpartition(10 * design.size)[: 10 * design.size])
            rows = self._rows(near)
            score = (tau - sides.below[near]).astype(np.float32)
            own = rows.Z.dot(score if rows.weights is None else score * rows.weights)
            window = min(len(near) // 3, self._window(tau, len(near), 6.0))
            guess = smooth_fit(
                rows,
                residuals[near],
                tau,
                window=window,
                tolerance=0.25,
                grain=self._grain,
                linear=sides.score(tau) - own,
                radius=width,
            )
            moved = math.sqrt(guess.step.dot(guess.step))
            if moved < 0.5 * width and guess.settled:
                break
            self._plane = self._plane + guess.step * min(1, width / (moved or width))
            width *= 1.5
        else:
            return Band(self._plane, near, width)
        sides.follow(guess.distances, near)
        self._plane = self._plane + guess.step
        return _narrowed(self._plane, near, guess, window, design.size)

    def _window(self, tau: float, count: int, errors: float) -> int:
        """How many of `count` rows lie within `errors` / 2 standard errors of their own fit."""
        size = self._design.size
        wanted = errors * math.sqrt(size * count * tau * (1 - tau))
        return round(min(max(wanted, 6 * size), count / 2))

    def _rows(self, index: Ints, weights: Floats | None = None) -> Rows:
        design = self._design
        Z = np.empty((design.size, len(index)), dtype=np.float32)
        for part in design.blocks(len(index)):
            Z[:, part] = design.rows(index[part])
        if weights is None and design.weights is not None:
            weights = design.weights[index]
        return as_rows(Z, weights)

    def _draw(self, count: int) -> tuple[Ints, Rows]:
        """One row from each of `count` strata, which favour rows of much weight or leverage."""
        design = self._design
        places = (np.arange(count) + np.random.default_rng(0).random(count)) / count
        if design.weights is None:
            index = np.minimum((places * design.n_rows).astype(np.int64), design.n_rows - 1)
            if _is_even(sample := self._rows(index)):
                return index, sample
        squares = design.leverages()
        self._reach = np.sqrt(squares)
        importance = squares + self._reach
        if design.weights is not None:
            importance *= design.weights
        running = importance.cumsum()
        index, draws = np.unique(running.searchsorted(places * running[-1]), return_counts=True)
        weights = draws / (squares[index] + self._reach[index])
        return index, self._rows(index, weights / weights.mean())


def robust_start(
    least_squares: Callable[[Floats], Floats], Z: Any, y: Floats, fence: float
) -> Floats:
    """Least squares, on the outcome clipped at ± `fence` if that has less absolute error."""
    plane = least_squares(y)
    if np.abs(y).max() <= fence:
        return plane
    clipped = least_squares(y.clip(-fence, fence))
    return clipped if (np.abs(y - clipped @ Z) - np.abs(y - plane @ Z)).sum() < 0 else plane


def _is_even(sample: Rows) -> bool:
    """Whether no sampled row has much leverage, and the sample lacks no direction."""
    variances = np.einsum("ij,ij->i", sample.Z, sample.Z) / len(sample.reach)
    return bool(sample.reach.max() ** 2 < 3 + 16 / len(sample.Z) and variances.min() > 0.7)


def _least_squares(rows: Rows, y: Floats) -> Floats:
    scale = np.abs(y).max() or 1.0
    weighted = rows.Z if rows.weights is None else rows.Z * rows.weights
    gram = weighted.dot(rows.Z.T).astype(float)
    gram.ravel()[:: len(gram) + 1] += 1e-6 * len(y)
    plane: Floats = np.linalg.solve(gram, weighted.dot((y / scale).astype(np.float32)))
    return plane * scale


def _quantile(values: Floats, tau: float, weights: Any) -> float:
    if weights is None:
        return float(np.partition(values, rank := int(tau * len(values)))[rank])
    order = values.argsort()
    running = weights[order].cumsum(dtype=float)
    return float(values[order[running.searchsorted(tau * running[-1])]])


def _narrowed(plane: Floats, index: Ints, guess: Guess, window: int, size: int) -> Band:
    """Smoothing over k rows misplaces the plane by about √(parameters · k) / 3 rows."""
    sizes = np.abs(guess.distances)
    keep = min(round(3.0 * math.sqrt(size * window)) + 2 * size, len(sizes) - 1)
    width = float(np.partition(sizes, keep)[keep])
    if np.count_nonzero(sizes <= guess.width) > 1.5 * window or width < 0.02 * guess.width:
        # Tied rows crowd the window, and all of them may lie on the optimal plane.
        width = max(width, guess.width)
    return Band(plane, index[sizes <= width], width)
