"""The proof that a plane is optimal: a feasible point of the dual problem with no gap."""

from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Floats, Ints
from fedquantile.quantile.solver.matrix import SolverMatrix

GAP_TOLERANCE = 1e-10
FEASIBILITY_TOLERANCE = 1e-9


class Certificate(NamedTuple):
    """For any a with τ−1 ≤ a ≤ τ and Σ w a z = 0, no plane has a loss below Σ w a y.

    `gap` is the loss less that bound, as a share of the loss (plus the residuals' rounding error,
    which matters only in a perfect fit). `infeasibility` is the largest entry of Σ w a z / n.
    """

    gap: float
    infeasibility: float

    @property
    def holds(self) -> bool:
        return self.gap <= GAP_TOLERANCE and self.infeasibility <= FEASIBILITY_TOLERANCE


class Dual(NamedTuple):
    """The values a of the rows that were solved on, and the largest entry of Σ w a z over all."""

    values: Floats
    imbalance: float

    @classmethod
    def of(cls, values: Floats | None, tau: float, rows: Floats, others: Floats) -> "Dual | None":
        """`values` held within their bounds. `rows` are their w z, and `others` the rest's sum."""
        if values is None:
            return None
        values = np.minimum(np.maximum(values, tau - 1), tau)
        return cls(values, float(np.abs(rows.dot(values) + others).max()))


class Sides:
    """Which rows are taken to lie below the plane, and the sum of their w z."""

    def __init__(self, design: SolverMatrix) -> None:
        self._design = design
        self.below = np.zeros(design.n_rows, dtype=bool)
        self._sum = np.zeros(design.size)

    def reset(self, y: Floats, plane: Floats) -> Floats:
        """Take the sides of this plane, and return its residuals."""
        residuals, self._sum = self._design.sweep(y, plane)
        self.below = residuals < 0
        return residuals

    def follow(self, residuals: Floats, index: Ints | None = None) -> None:
        """Take the sides of these residuals: all rows', or those of `index`."""
        below = residuals < 0
        changed = below != (self.below if index is None else self.below[index])
        if index is None and np.count_nonzero(changed) > len(below) // 8:
            self.below, self._sum = below, self._design.total(below.astype(float))
            return
        changed = changed.nonzero()[0]
        rows = changed if index is None else index[changed]
        self.below[rows] = below[changed]
        self._sum += self._design.total(2.0 * below[changed] - 1, rows)

    def score(self, tau: float) -> Floats:
        """Σ w (τ − [below]) z."""
        return tau * self._design.sums - self._sum


def check_loss(residuals: Floats, tau: float) -> float:
    """Σ ρ_τ(r), where ρ_τ(r) = r (τ − [r < 0]). Weights multiply the residuals."""
    parts = (residuals[start : start + 32_768] for start in range(0, len(residuals), 32_768))
    return float(sum(tau * part.sum() - np.minimum(part, 0).sum() for part in parts))
