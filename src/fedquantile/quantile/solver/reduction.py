"""One quantile's exact fit: find the few rows whose side is in doubt, solve on them, verify."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Floats, Ints
from fedquantile.errors import SolverError
from fedquantile.quantile.solver.certificate import (
    GAP_TOLERANCE,
    Certificate,
    Dual,
    Sides,
    check_loss,
)
from fedquantile.quantile.solver.interior import inner_dual, interior_point, least_squares, simplex
from fedquantile.quantile.solver.matrix import SolverMatrix
from fedquantile.quantile.solver.pilot import Band, Known, Pilot, robust_start

# Below either, finding a band costs more than it saves.
_DIRECT_CELLS = 7000
_DIRECT_ROWS_PER_PARAMETER = 20


class PlaneFit(NamedTuple):
    """One quantile's optimum, on the design's own coordinates and weights."""

    plane: Floats
    residuals: Floats
    loss: float
    certificate: Certificate
    noise: float  # a residual below it is rounding error


class Problem:
    """A design and an outcome, with what their fits at several quantiles share."""

    def __init__(self, design: SolverMatrix, y: Floats) -> None:
        self.design = design
        sample = np.sort(y[:: max(1, len(y) // 200)])
        self._level = sample[len(sample) // 2]
        self.y = y - self._level
        # A spread that outliers do not inflate, and that ties do not bring to zero.
        spread = (sample[-1 - len(sample) // 10] - sample[len(sample) // 10]) / 2
        self._spread = float(spread or np.abs(self.y).mean())
        self._sides = Sides(design)
        self._has_ties = np.count_nonzero(sample[1:] == sample[:-1]) > len(sample) // 10

    def fit(self, tau: float) -> PlaneFit:
        """The certified optimum, or a `SolverError`."""
        design = self.design
        if self._spread == 0:
            fit = PlaneFit(np.zeros(design.size), self.y.copy(), 0.0, Certificate(0.0, 0.0), 0.0)
        elif design.n_rows <= max(
            _DIRECT_CELLS / (design.size + 2), _DIRECT_ROWS_PER_PARAMETER * design.size
        ):
            fit = self._fit_all_rows(tau)
        elif perfect := self._perfect_fit(tau):
            fit = perfect
        else:
            band = self._pilot.band(tau, self._sides)
            fit = self._fit_on_ties(tau, band) or self._fit_band(tau, band)
            self._pilot.remember(Known(tau, fit.plane, fit.residuals))
        plane = fit.plane.copy()
        plane[0] += self._level
        return fit._replace(plane=plane)

    @cached_property
    def _pilot(self) -> Pilot:
        return Pilot(self.design, self.y, self._spread)

    @cached_property
    def _all_rows(self) -> Floats:
        return self.design.rows(slice(None))

    def _perfect_fit(self, tau: float) -> PlaneFit | None:
        """If a plane passes through all rows, a dual of zero proves it, and there is no band."""
        plane = self._pilot.perfect_plane()
        if plane is None:
            return None
        fit = self._judged(tau, plane, Dual(np.zeros(self.design.n_rows), 0.0), None)
        return fit if fit.certificate.holds else None

    def _fit_all_rows(self, tau: float) -> PlaneFit:
        design, Z, weights = self.design, self._all_rows, self.design.weights
        weighted = Z if weights is None else Z * weights
        fence = 20 * self._spread
        plane = robust_start(lambda y: weighted.dot(y) / len(y), Z, self.y, fence)
        r = self.y - plane.dot(Z)
        plane[0] += np.partition(r, rank := int(tau * len(r)))[rank]
        nothing = np.zeros(design.size)
        # Each run starts at the last one's answer, on the scale of its residuals.
        for method in (interior_point, interior_point, simplex, simplex):
            r = self.y - plane.dot(Z)
            typical = float(np.minimum(np.abs(r), fence).mean())
            scale = 0.3 * max(typical, 1e-14 * self._spread)
            optimum = method(weighted, r if weights is None else r * weights, tau, nothing, scale)
            plane = plane + optimum.step
            fit = self._judged(tau, plane, Dual.of(optimum.dual, tau, weighted, nothing), None)
            if fit.certificate.holds:
                return fit
        raise SolverError(
            f"The fit at quantile {tau} could not be certified as optimal (relative gap "
            f"{fit.certificate.gap:.1e}, infeasibility {fit.certificate.infeasibility:.1e}). "
            "Look for weights or values of extreme size."
        )

    def _fit_on_ties(self, tau: float, band: Band) -> PlaneFit | None:
        """If the nearest rows lie on one plane, only a dual that proves it is left to find."""
        if not self._has_ties:
            return None
        design, some = self.design, band.rows[:: len(band.rows) // (40 * self.design.size) + 1]
        Z = design.rows(some)
        r = self.y[some] - band.plane.dot(Z)
        near = np.abs(r) <= np.median(np.abs(r))
        step, noise = least_squares(Z[:, near], r[near]), 1e-11 * self._spread
        if step is None or np.abs(r - step.dot(Z))[near].max() > noise:
            return None
        plane, sides = band.plane + step, Sides(design)
        index = (np.abs(sides.reset(self.y, plane)) <= noise).nonzero()[0]
        Z = design.rows(index)
        if design.weights is not None:
            Z *= design.weights[index]
        linear = sides.score(tau) - Z.dot(tau - sides.below[index])
        if (dual := inner_dual(Z, tau, linear)) is None:
            return None
        held, self._sides = self._sides, sides
        fit = self._judged(tau, plane, Dual.of(dual, tau, Z, linear), index)
        self._sides = sides if fit.certificate.holds else held
        return fit if fit.certificate.holds else None

    def _fit_band(self, tau: float, band: Band) -> PlaneFit:
        """Solve with the other rows held to their sides, and take in those that object."""
        design, sides = self.design, self._sides
        plane, index, width = band
        while len(index) < 0.9 * design.n_rows:
            Z = design.rows(index)
            r = self.y[index] - plane.dot(Z)
            if design.weights is not None:
                Z *= design.weights[index]
                r *= design.weights[index]
            linear = sides.score(tau) - Z.dot(tau - sides.below[index])
            optimum = interior_point(Z, r, tau, linear, 0.1 * width, radius=30 * width)
            fit = self._judged(
                tau, plane + optimum.step, Dual.of(optimum.dual, tau, Z, linear), index
            )
            if fit.certificate.holds:
                return fit
            crossed = self._crossed(fit.residuals, index)
            if optimum.dual is not None and 0 < len(crossed) <= len(index) // 10:
                index = np.concatenate([index, crossed])
            else:
                plane, index, width = self._widened(Band(plane, index, width), fit.residuals)
        return self._fit_all_rows(tau)

    def _widened(self, band: Band, overshot: Floats) -> Band:
        """Add the rows that a failed step crossed first, and as many of the nearest."""
        count = len(band.rows)
        residuals = self._sides.reset(self.y, band.plane)
        crossed = self._crossed(overshot, band.rows)
        reached = residuals[crossed] / (residuals[crossed] - overshot[crossed])
        distances = np.abs(residuals)
        distances[band.rows] = -1
        distances[crossed[np.argsort(reached)[: count // 2]]] = -1
        last = min(math.ceil(2.5 * count), len(distances) - 1)
        order = distances.argpartition(last)
        return Band(band.plane, order[: last + 1], max(2 * band.width, distances[order[last]]))

    def _crossed(self, residuals: Floats, index: Ints) -> Ints:
        """The rows outside `index` that are not on the side to which they were held."""
        crossed = (residuals < 0) != self._sides.below
        crossed[index] = False
        return crossed.nonzero()[0]

    def _judged(self, tau: float, plane: Floats, dual: Dual | None, index: Ints | None) -> PlaneFit:
        """The plane's loss and certificate, from the residuals of all rows computed afresh.

        The dual is the given one on the rows of `index`, and τ − [below] on the others.
        """
        design, weights = self.design, self.design.weights
        residuals = design.residuals(self.y, plane)
        if dual is None:
            return PlaneFit(plane, residuals, np.inf, Certificate(np.inf, np.inf), 0.0)
        scaled = residuals if weights is None else residuals * weights
        loss = check_loss(scaled, tau)
        solved = scaled if index is None else scaled[index]
        gap = solved.dot(tau - (solved < 0) - dual.values)
        if index is not None:
            gap += np.abs(scaled[self._crossed(residuals, index)]).sum()
        rounding = 8 * design.rounding(plane) + 1e-15 * self._spread
        relative = gap / (loss + design.n_rows * rounding / GAP_TOLERANCE)
        certificate = Certificate(float(relative), dual.imbalance / design.n_rows)
        noise = 1e3 * rounding + 8e-16 * abs(self._level) + 1e-11 * self._spread
        return PlaneFit(plane, residuals, loss, certificate, noise)
