"""A close guess at the optimum, by a smoothed fit, and the rows whose side it leaves in doubt.

Nothing here bears on exactness: a poor guess costs only time.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from fedquantile.arrays import Floats, Ints
from fedquantile.quantile.solver.certificate import Sides
from fedquantile.quantile.solver.matrix import SolverMatrix

_MAX_STEPS = 25
_RIDGE = 1e-3  # of the mean curvature, for directions that no row in the window informs
_NARROWEST = 1e-3  # of a large residual
_FAR = 1e12  # in units of `scale`; beyond it only a residual's sign matters
_MAX_PASSES = 6
_FEWEST_TO_SAMPLE = 12_000
_CACHED = 16_384  # numbers whose temporaries stay in a core's cache


class RowBlocks(NamedTuple):
    """Rows in float32, with each one's reach: how far its fitted value moves with the plane."""

    Z: Any  # (parameters, rows)
    reach: Any  # ‖z‖ / √parameters
    weights: Any  # None for all ones


class Guess(NamedTuple):
    """A step towards the optimum, and the residuals after it, divided by their rows' reach."""

    step: Floats
    distances: Any
    width: float  # of the window on those distances, to one side
    settled: bool


def as_rows(Z: Any, weights: Floats | None) -> RowBlocks:
    reach = np.sqrt(np.einsum("ij,ij->j", Z, Z) / len(Z))
    return RowBlocks(Z, reach, None if weights is None else weights.astype(np.float32))


def smooth_fit(
    rows: RowBlocks,
    r: Floats,
    tau: float,
    *,
    window: int,
    tolerance: float,
    grain: float,
    linear: Floats | None = None,
    radius: float = np.inf,
) -> Guess:
    """Approach the minimum of Σ w ρ_τ(r − Zᵀb) − linearᵀb, with ρ rounded near zero.

    The rounding covers the `window` nearest rows, and at least `grain`. It stops once a step is
    below `tolerance` window widths, or the steps leave `radius`.
    """
    Z, reach, weights = rows
    total = np.zeros(len(Z))
    distances = r / reach
    # Without a floor, the window would close in on a block of tied rows for ever.
    grain = max(grain, _NARROWEST * _nearest(distances[::7], len(r) // 8))
    scale = max(_nearest(distances, window), grain)
    distances = (distances / scale).clip(-_FAR, _FAR).astype(np.float32)
    width, settled = 1.0, False
    for _ in range(_MAX_STEPS):
        score = _score(distances, width, tau, weights)
        gradient = Z.dot(score) if linear is None else Z.dot(score) + linear
        step = _newton_step(rows, distances, width, gradient)
        move = step.astype(np.float32).dot(Z)
        length = _line_search(rows, distances, width, tau, move, score, float(gradient.dot(step)))
        distances -= move * (length / reach)
        total += (length * scale) * step
        settled = max(length, 1) ** 2 * step.dot(step) < (tolerance * width) ** 2
        if settled or total.dot(total) > radius * radius:
            break
        width = max(_nearest(distances, window), 0.1 * width, grain / scale)
    return Guess(total, distances * np.float64(scale), width * scale, settled)


def _nearest(distances: Any, count: int) -> float:
    sizes = np.abs(distances)
    count = min(count, len(sizes) - 1)
    sizes.partition(count)
    return float(sizes[count])


def _score(distances: Any, width: float, tau: float, weights: Any) -> Any:
    score = distances * (0.5 / width)
    np.minimum(np.maximum(score, -0.5, out=score), 0.5, out=score)
    score += tau - 0.5
    return score if weights is None else score * weights


def _newton_step(rows: RowBlocks, distances: Any, width: float, gradient: Any) -> Floats:
    inside = (np.abs(distances) <= width * 1.0001).nonzero()[0]
    near = rows.Z.take(inside, axis=1)
    curvature = (1 if rows.weights is None else rows.weights[inside]) / rows.reach[inside]
    hessian = (near * curvature).dot(near.T).astype(float)
    diagonal = hessian.ravel()[:: len(hessian) + 1]
    diagonal += _RIDGE * diagonal.sum() / len(hessian) + 1e-30
    step: Floats = lapack.dposv(hessian.T, gradient * (2 * width), 1, 1)[1]
    return step


def _line_search(
    rows: RowBlocks, distances: Any, width: float, tau: float, move: Any, score: Any, descent: float
) -> float:
    """A length at which the loss's slope along the move is at most half what it was."""
    shift = move / rows.reach
    short, long, at_short, at_long, length = 0.0, np.inf, descent, 0.0, 1.0
    for _ in range(12):
        moved = _score(distances - length * shift, width, tau, rows.weights)
        left = descent + float(move.dot(moved - score))
        if abs(left) <= 0.5 * descent:
            break
        if left > 0:
            short, at_short = length, left
        else:
            long, at_long = length, left
        if long < np.inf:
            share = at_short / (at_short - at_long)
            length = short + (long - short) * min(max(share, 0.1), 0.9)
        elif length < 30:
            length *= 3
        else:
            break
    return length


class Band(NamedTuple):
    """The rows within `width` of `plane`, each on the scale of its reach."""

    plane: Floats
    rows: Ints
    width: float


class Known(NamedTuple):
    """The exact fit at another quantile."""

    tau: float
    plane: Floats
    residuals: Floats


class _Start(NamedTuple):
    plane: Floats
    residuals: Floats
    width: float  # of the band in which rows may yet change sides


class Pilot:
    """A start from a sample or from lower quantiles, then a smoothed fit on the rows near it."""

    def __init__(self, design: SolverMatrix, y: Floats, spread: float) -> None:
        self._design, self._y, self._grain = design, y, 1e-13 * spread
        self._reach: Floats | None = None
        self._index: Ints | None = None
        self._known: list[Known] = []
        squares = 1.0 if design.weights is None else design.weights.dot(design.weights) / len(y)
        self._unevenness = min(math.sqrt(squares), 2.5)
        self._smooth = partial(smooth_fit, tolerance=0.25, grain=self._grain)
        count = round(1.2 * (design.n_rows**2 * design.size) ** (1 / 3) + 20 * design.size)
        if design.n_rows > max(8 * count, _FEWEST_TO_SAMPLE):
            self._index, self._sample = self._draw(count)
        else:
            self._sample = self._rows(None)
        # In standard errors: wide enough that most likely no row outside it changes sides.
        self._margin = 3.3 if self._index is None else 1.6 + 0.5 * math.log10(len(y))
        self._outcome = y if self._index is None else y[self._index]
        fit = partial(_least_squares, self._sample, whole=self._index is None)
        self._plane = robust_start(fit, self._sample.Z, self._outcome, 20 * spread)

    def perfect_plane(self) -> Floats | None:
        """The least-squares plane of all rows, if the sample's leaves next to no residual."""
        design, some = self._design, slice(None, None, 1 + len(self._outcome) // 50)
        y = self._outcome[some]
        if np.abs(y - self._plane @ self._sample.Z[:, some]).max() > 1e-4 * np.abs(y).max():
            return None
        plane = design.total(self._y) / design.n_rows
        return plane + design.total(design.residuals(self._y, plane)) / design.n_rows

    def remember(self, fit: Known) -> None:
        self._known, self._plane = [*self._known[-1:], fit], fit.plane

    def band(self, tau: float, sides: Sides) -> Band:
        """The rows to solve on. `sides` is left holding the others' sides."""
        if start := self._extrapolated(tau):
            sides.follow(start.residuals)
            return self._on_near_rows(tau, sides, start)
        r = self._design.residuals(self._outcome, self._plane, self._index)
        shift = _quantile(r, tau, self._sample.weights)
        window = self._window(len(r) * tau * (1 - tau), len(r), self._margin)
        guess = self._smooth(self._sample, r - shift, tau, window=window)
        plane = self._plane + guess.step
        plane[0] += shift
        if self._index is not None:
            start = _Start(plane, sides.reset(self._y, plane), guess.width)
            return self._on_near_rows(tau, sides, start)
        sides.follow(guess.distances)
        return self._narrowed(plane, np.arange(len(r)), self._sample, guess, window)

    def _extrapolated(self, tau: float) -> _Start | None:
        """Carry on from the last two fits until a share τ of the rows lies below the plane.

        That is right in any location-scale model, and its error is that of the few rows between.
        """
        if self._index is None or len(self._known) < 2:
            return None
        first, last = self._known
        ahead, behind, n = tau - last.tau, last.tau - first.tau, len(self._y)
        if not 0 < ahead < 2.5 * behind or n * behind < 50 * self._design.size:
            return None
        rise = first.residuals - last.residuals
        some = slice(None, None, 1 + int(ahead * self._design.size * 2))
        weights = None if self._design.weights is None else self._design.weights[some]
        factor = _quantile(last.residuals[some] / np.maximum(rise[some], self._grain), tau, weights)
        if not 0.2 < factor * behind / ahead < 5:
            return None  # ties, or planes that cross
        rise *= -factor
        residuals = np.add(rise, last.residuals, out=rise)
        some = slice(None, None, 1 + n // 20_000)
        sizes = np.abs(residuals[some]) / (1 if self._reach is None else self._reach[some])
        share = self._window(n * ahead * (1 + ahead / behind), n, self._margin) / n
        plane = last.plane + factor * (last.plane - first.plane)
        return _Start(plane, residuals, max(_quantile(sizes, share, None), self._grain))

    def _on_near_rows(self, tau: float, sides: Sides, start: _Start) -> Band:
        """Refit on the rows near the start; again if the fit moves so far that others matter."""
        plane, residuals, width = start
        for _ in range(_MAX_PASSES):
            near = self._within(residuals, width)
            rows = self._rows(near)
            score = (tau - sides.below[near]).astype(np.float32)
            own = rows.Z.dot(score if rows.weights is None else score * rows.weights)
            window = self._window(len(near) / 5, 2 * len(near) // 3, 3.0)
            linear = sides.score(tau) - own
            guess = self._smooth(
                rows, residuals[near], tau, window=window, linear=linear, radius=width
            )
            moved = math.sqrt(guess.step.dot(guess.step))
            if moved < 0.45 * width and guess.settled:
                sides.follow(guess.distances, near)
                return self._narrowed(plane + guess.step, near, rows, guess, window)
            plane = plane + guess.step * min(1, width / (moved or width))
            residuals, width = sides.reset(self._y, plane), width * 1.5
        return Band(plane, near, width)

    def _within(self, residuals: Floats, width: float) -> Ints:
        inside = np.empty(len(residuals), bool)
        for start in range(0, len(residuals), _CACHED):
            part = slice(start, start + _CACHED)
            sizes = np.abs(residuals[part])
            inside[part] = (sizes if self._reach is None else sizes / self._reach[part]) <= width
        near = inside.nonzero()[0]
        fewest = 10 * self._design.size
        return near if len(near) >= fewest else np.abs(residuals).argpartition(fewest)[:fewest]

    def _narrowed(
        self, plane: Floats, index: Ints, rows: RowBlocks, guess: Guess, window: int
    ) -> Band:
        """Smoothing over k rows misplaces the plane by about √(parameters · k) / 3 rows."""
        sizes, size = np.abs(guess.distances), len(plane)
        # The more rows, the more a second try costs, and the wider the margin.
        keep = 2.6 * math.sqrt(size * window) + 2 * size + 0.6 * math.sqrt(len(self._y))
        keep = min(round(keep * self._unevenness), len(sizes) - 1)
        width = float(np.partition(sizes, keep)[keep])
        if np.count_nonzero(sizes <= guess.width) > 1.5 * window or width < 0.02 * guess.width:
            # Tied rows crowd the window, and all of them may lie on the optimal plane.
            width = max(width, guess.width)
        # A rare level's few rows alone fix its coefficient, however far they now lie.
        lonely = rows.reach**2 > max(len(self._y) / (20 * size), 6)
        return Band(plane, index[(sizes <= width) | lonely], max(width, self._grain))

    def _window(self, variance: float, count: int, errors: float) -> int:
        """How many of `count` rows lie within so many standard `errors` of a plane.

        `variance` is that of the number of rows below the true plane.
        """
        size = self._design.size
        return round(
            min(
                max(2 * errors * math.sqrt(size * variance), 6 * size) * self._unevenness, count / 2
            )
        )

    def _rows(self, index: Ints | None, weights: Floats | None = None) -> RowBlocks:
        design = self._design
        Z = np.empty((design.size, design.n_rows if index is None else len(index)), np.float32)
        for part in design.blocks(Z.shape[1]):
            Z[:, part] = design.rough_rows(part if index is None else index[part])
        if weights is None and design.weights is not None:
            weights = design.weights if index is None else design.weights[index]
        return as_rows(Z, weights)

    def _draw(self, count: int) -> tuple[Ints, RowBlocks]:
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
        running = (
            importance.astype(float) if design.weights is None else importance * design.weights
        )
        running.cumsum(out=running)
        index, draws = np.unique(running.searchsorted(places * running[-1]), return_counts=True)
        weights = draws / importance[index]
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


def _is_even(sample: RowBlocks) -> bool:
    """Whether no sampled row has much leverage, and the sample lacks no direction."""
    variances = np.einsum("ij,ij->i", sample.Z, sample.Z) / len(sample.reach)
    return bool(sample.reach.max() ** 2 < 10 + 16 / len(sample.Z) and variances.min() > 0.7)


def _least_squares(rows: RowBlocks, y: Floats, *, whole: bool) -> Floats:
    scale = np.abs(y).max() or 1.0
    weighted = rows.Z if rows.weights is None else rows.Z * rows.weights
    sums: Floats = weighted.dot((y / scale).astype(np.float32)).astype(float) * scale
    if whole:  # the design's columns are orthonormal
        return sums / len(y)
    gram = weighted.dot(rows.Z.T).astype(float)
    gram.ravel()[:: len(gram) + 1] += 1e-6 * len(y)
    plane: Floats = np.linalg.solve(gram, sums)
    return plane


def _quantile(values: Floats, tau: float, weights: Any) -> float:
    if weights is None:
        return float(np.partition(values, rank := int(tau * len(values)))[rank])
    order = values.argsort()
    running = weights[order].cumsum(dtype=float)
    return float(values[order[running.searchsorted(tau * running[-1])]])
