"""Linear algebra on symmetric matrices that the ensemble's files share."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from fedquantile.arrays import Floats

# A term is collinear with others if they leave less than this share of its variance.
COLLINEAR = 1e-10


def symmetric(matrices: Floats) -> Floats:
    """The symmetric part of each matrix."""
    return (matrices + np.swapaxes(matrices, -1, -2)) / 2


def solve_definite(matrix: Floats, right: Floats) -> Floats:
    """matrix⁻¹ right, or a `LinAlgError` unless the matrix is positive definite."""
    if not len(matrix):
        return np.zeros_like(right)
    solution: Floats = cho_solve(cho_factor(matrix, check_finite=False), right, check_finite=False)
    return solution


def inverse(matrix: Floats) -> Floats:
    """The inverse of a positive definite matrix."""
    return symmetric(solve_definite(matrix, np.eye(len(matrix))))


def correlation(covariance: Floats) -> Floats:
    """The correlations, zero for a term that does not vary."""
    spread = np.sqrt(np.diag(covariance))
    bound = np.outer(spread, spread)
    result: Floats = np.divide(covariance, bound, out=np.zeros_like(bound), where=bound > 0)
    return result


def conjugate_gradients(
    apply: Callable[[Floats], Floats], right: Floats, diagonal: Floats, tolerance: float
) -> Floats | None:
    """Solve apply(X) = right for a matrix X, or give None if `apply` is not positive definite.

    SciPy's solver cannot report indefiniteness, which a Newton step must know of.
    """
    solution, residual = np.zeros_like(right), right.copy()
    direction = residual / diagonal
    size = first = np.vdot(residual, direction)
    for _ in range(2 * right.size + 10):
        if size <= tolerance**2 * first:
            break
        image = apply(direction)
        curvature = np.vdot(direction, image)
        if curvature <= 0:
            return None
        solution += size / curvature * direction
        residual -= size / curvature * image
        scaled = residual / diagonal
        size, previous = np.vdot(residual, scaled), size
        direction = scaled + size / previous * direction
    return solution
