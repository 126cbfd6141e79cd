"""Smoothed quantiles of a site's residuals, each over a window of enough people."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from fedquantile.arrays import Floats, Ints
from fedquantile.quantile.density import effective_rows

_ROOT_PI = math.sqrt(math.pi)
_ROOT_2_PI = math.sqrt(2 * math.pi)
_REACH = 20.0  # widths


class Jitter(NamedTuple):
    """The law that smooths each residual: normal, plus uniform over a whole number's `step`."""

    width: float
    step: float

    @property
    def spread(self) -> float:
        return math.sqrt(self.width**2 + self.step**2 / 12)

    def density(self, residuals: Floats) -> Floats:
        return self._integral(residuals, 0) / self.width

    def below(self, residuals: Floats) -> Floats:
        """The chance that a jittered residual is negative."""
        tail = self._integral(residuals, 1)
        return np.where(residuals < 0, 1 - tail, tail)

    def loss(self, residuals: Floats, tau: float) -> Floats:
        """The mean check loss of a jittered residual."""
        return residuals * (tau - (residuals < 0)) + self.width * self._integral(residuals, 2)

    def _integral(self, residuals: Floats, order: int) -> Floats:
        """The law's density integrated `order` times, from the far tail to −|residual|."""
        z, half = -np.abs(residuals) / self.width, self.step / 2 / self.width
        if half < 0.01:
            return _normal_integral(z, order)
        upper, lower = (_normal_integral(z + side, order + 1) for side in (half, -half))
        return (upper - lower) / (2 * half)


class Window(NamedTuple):
    """A kernel about the smoothed quantile `centre`."""

    jitter: Jitter
    centre: float
    kernel: Floats  # each row's weight times the jitter's density
    people: float  # the effective number under the kernel


class RoundResiduals(NamedTuple):
    """What is the same at every point and quantile: the rows' weights, people and least jitter."""

    weights: Floats
    units: Ints | None  # each row's person; None if all differ
    least: Jitter

    def people(self, values: Floats) -> float:
        """The effective number of people in a sum of the rows' `values`."""
        if self.units is not None:
            values = np.asarray(np.bincount(self.units, values), dtype=float)
        return effective_rows(values + 1e-99)

    def window(self, r: Floats, tau: float, count: float, cell: int) -> Window | None:
        """About the narrowest window of `count` people, with `cell` on either side, if any."""
        ranked, n, share = np.sort(r), len(r), count / self.people(self.weights)
        centre, step = float(ranked[int(tau * n)]), self.least.step
        # A normal kernel's effective rows are those within √π widths. Ties must not close it.
        nearest = np.partition(np.abs(r - centre), rank := min(int(share * n), n - 1))[rank]
        spread = (ranked[-1 - n // 10] - ranked[n // 10]) / 2.56
        guess = math.sqrt(max((0.75 * nearest / _ROOT_PI) ** 2 - step**2 / 12, 0))
        width = max(guess, 0.3 * spread * share, self.least.width)
        for attempt in range(80):
            jitter = Jitter(width, step)
            centre = self.centre(r, tau, jitter, centre)
            below, kernel = jitter.below(r - centre), self.weights * jitter.density(r - centre)
            sides = min(self.people(self.weights * side) for side in (below, 1 - below))
            people = self.people(kernel * width)
            enough = min(people / count, sides / cell)
            # In a gap between residuals the kernel may be even, but it says nothing of the density.
            gap = (np.abs(r - centre).min() - step / 2) / width
            if enough >= 1 and gap < max(3, 1 + abs(ndtri(tau))):
                return Window(jitter, centre, kernel, people)
            width *= min(max(1.02 / enough, 1.02), 1.5) if attempt < 30 else 3
        return None

    def centre(self, r: Floats, tau: float, jitter: Jitter, start: float) -> float:
        """The jittered residuals' quantile, by Newton's method inside a shrinking bracket."""
        wanted, low, high, centre = tau * self.weights.sum(), -math.inf, math.inf, start
        for attempt in range(200):
            excess = float(self.weights @ jitter.below(r - centre)) - wanted
            step = -excess / (float(self.weights @ jitter.density(r - centre)) + 1e-200)
            if abs(step) < 1e-3 * jitter.width:
                return centre + step
            low, high = (low, centre) if excess > 0 else (centre, high)
            centre += math.copysign(min(abs(step), 2.0**attempt * jitter.spread), step)
            if not low < centre < high:
                centre = (low + high) / 2
        return centre


def _normal_integral(z: Floats, order: int) -> Floats:
    """The standard normal density, integrated `order` times."""
    z = np.maximum(z, -_REACH)
    if order == 1:
        return np.asarray(ndtr(z))
    density: Floats = np.exp(-0.5 * np.minimum(z * z, _REACH**2)) / _ROOT_2_PI
    if order == 0:
        return density
    below: Floats = ndtr(z)
    return z * below + density if order == 2 else ((z * z + 1) * below + z * density) / 2
