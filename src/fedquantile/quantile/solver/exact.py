"""Exact linear quantile regression, with a certificate of optimality."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.errors import InputError
from fedquantile.quantile.solver.certificate import Certificate
from fedquantile.quantile.solver.matrix import SolverMatrix
from fedquantile.quantile.solver.reduction import PlaneFit, Problem


@dataclass(frozen=True)
class Solution:
    """The optimum at each quantile, in the order asked for."""

    intercept: Floats  # (quantiles,)
    coef: Floats  # (quantiles, columns)
    loss: Floats  # (quantiles,): the weighted mean of the check loss
    certificates: tuple[Certificate, ...]

    def residuals(self, X: Floats, y: Floats) -> Floats:
        """(quantiles, rows). Those of the rows on a plane are zero only up to rounding."""
        residuals: Floats = y - self.coef @ X.T - self.intercept[:, None]
        return residuals


def solve(
    X: Floats,
    y: Floats,
    quantiles: Sequence[float] | Floats,
    weights: Floats | None = None,
    *,
    names: Sequence[str] | None = None,
) -> Solution:
    """Minimise Σ w ρ_τ(y − a − bᵀx) at each quantile τ, where ρ_τ(r) = r (τ − [r < 0]).

    `X` is (rows, columns) without a column of ones, and may have no columns. Constant or
    collinear columns raise a `NotIdentifiedError` that calls them by `names`, and an answer that
    cannot be certified a `SolverError`. Where the optimum is not unique, the answer lies inside
    the set of optima.

    >>> solve(np.array([[0.0], [1], [2], [3]]), np.array([1.0, 3, 5, 90]), [0.3]).coef.round(9)
    array([[2.]])
    """
    X, y = np.asarray(X, dtype=float), np.asarray(y, dtype=float)
    if weights is not None:
        weights = np.asarray(weights, dtype=float)
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
            raise InputError("Weights must be finite, not negative, and not all zero.")
        if not weights.all():
            X, y, weights = X[weights > 0], y[weights > 0], weights[weights > 0]
    return solve_design(SolverMatrix(X, weights, names), y, quantiles)


def solve_design(
    design: SolverMatrix,
    y: Floats,
    quantiles: Sequence[float] | Floats,
    on_fit: Callable[[int, PlaneFit], None] | None = None,
) -> Solution:
    """`solve` on a prepared design. `on_fit` sees each quantile's position and its residuals."""
    taus = [float(tau) for tau in quantiles]
    if not all(0 < tau < 1 for tau in taus):
        raise InputError(f"Quantiles must lie strictly between 0 and 1; got {taus}.")
    if not -1e150 < y.min() <= y.max() < 1e150:
        raise InputError("y holds NaN, infinite or overlarge values. Correct or rescale them.")
    problem = Problem(design, y)
    planes, loss = np.empty((len(taus), design.size)), np.empty(len(taus))
    certificates = {}
    # In rising order, so that each fit starts from its neighbour.
    for j in sorted(range(len(taus)), key=taus.__getitem__):
        fit = problem.fit(taus[j])
        planes[j], loss[j], certificates[j] = fit.plane, fit.loss, fit.certificate
        if on_fit is not None:
            on_fit(j, fit)
    coef = planes @ design.to_columns().T
    in_order = tuple(certificates[j] for j in range(len(taus)))
    return Solution(coef[:, 0], coef[:, 1:], loss / design.n_rows, in_order)
