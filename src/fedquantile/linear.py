"""Linear algebra on symmetric matrices."""

import math
from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack

from fedquantile.arrays import Floats, Ints

# A term is collinear with others if they leave less than this share of its variance.
COLLINEAR = 1e-10


def symmetric(matrices: Floats) -> Floats:
    """The symmetric part of each matrix."""
    return (matrices + np.swapaxes(matrices, -1, -2)) / 2


def whitener(matrix: Floats) -> Floats:
    """The lower triangular A with AᵀA = matrix⁻¹, or a `LinAlgError` unless that is definite."""
    if not len(matrix):
        return matrix
    # LAPACK directly: for matrices this small, SciPy's checks cost more than the work.
    factor, failed = lapack.dpotrf(matrix, lower=True)
    if failed:
        raise np.linalg.LinAlgError("The matrix is not positive definite")
    result: Floats = lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
    return result


def solve_definite(matrix: Floats, right: Floats) -> Floats:
    """matrix⁻¹ right, for a positive definite matrix."""
    half = whitener(matrix)
    return half.T @ (half @ right)


def inverse(matrix: Floats) -> Floats:
    """The inverse of a positive definite matrix."""
    half = whitener(matrix)
    return half.T @ half


def submatrix(matrix: Floats, kept: Ints) -> Floats:
    """The rows and columns at `kept`."""
    return matrix.take(kept, axis=0).take(kept, axis=1)


def correlation(covariance: Floats) -> Floats:
    """The correlations, zero for a term that does not vary."""
    spread = np.sqrt(np.diag(covariance))
    bound = np.outer(spread, spread)
    result: Floats = np.divide(covariance, bound, out=np.zeros_like(bound), where=bound > 0)
    return result


def independent_terms(correlations: Floats) -> list[int]:
    """The terms that are neither constant nor linear in earlier ones."""
    left, kept = correlations.copy(), []
    for j in range(len(left)):
        if left[j, j] > COLLINEAR:
            kept.append(j)
            left[j:, j:] -= np.outer(left[j:, j], left[j, j:] / left[j, j])
    return kept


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


def scatter(terms: Floats, weights: Floats) -> Floats:
    """The weighted covariance, which is exactly zero for a constant term."""
    centred = terms - terms[0]
    centred -= np.average(centred, axis=0, weights=weights)
    covariance: Floats = centred.T * weights @ centred / weights.sum()
    return covariance


def whitened(terms: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """(1, the centred terms) with unit weighted moments, and the lower root that undoes that."""
    covariance, root = scatter(terms, weights), np.eye(terms.shape[1] + 1)
    spread = np.sqrt(covariance.diagonal())
    root[1:, 1:] = spread[:, None] * np.linalg.cholesky(correlation(covariance))
    white = np.ones((len(terms), len(root)), order="F")
    centred = (terms - np.average(terms, axis=0, weights=weights)) / spread
    white[:, 1:] = centred @ whitener(correlation(covariance)).T
    return white, root


def packed(matrices: Floats) -> Floats:
    """The lower triangle of each symmetric matrix, row by row."""
    return matrices[(..., *np.tril_indices(matrices.shape[-1]))]


def unpacked(triangles: Floats) -> Floats:
    size = math.isqrt(2 * triangles.shape[-1])
    rows, columns = np.tril_indices(size)
    matrices = np.zeros((*triangles.shape[:-1], size, size))
    matrices[..., rows, columns] = matrices[..., columns, rows] = triangles
    return matrices


def power(matrices: Floats, exponent: float, least: Floats | float = 0.0) -> Floats:
    """Of each symmetric matrix, with its eigenvalues raised to `least` first."""
    values, vectors = np.linalg.eigh(symmetric(matrices))
    result: Floats = (
        vectors * np.maximum(values, least)[..., None, :] ** exponent @ np.swapaxes(vectors, -1, -2)
    )
    return result
