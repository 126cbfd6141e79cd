"""How well the sites determine the covariance Σ, and what its error does to their projections.

An error is written Σ̂ − Σ = F X Fᵀ for a symmetric X. Its observed information is the operator
X ↦ Σₘ nₘ sym(KₘX(Zₘ − Kₘ/2)), with Kₘ = FᵀΣₘₘ⁻¹F and Zₘ = FᵀΣₘₘ⁻¹SₘΣₘₘ⁻¹F. Unlike the expected
information, it knows that a site where a term hardly varies says little about that term.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve, solve_triangular

from fedquantile.arrays import Bools, Floats
from fedquantile.linear import (
    conjugate_gradients,
    inverse,
    solve_definite,
    submatrix,
    symmetric,
    whitener,
)
from fedquantile.quantile.ensemble.covariance import HeldCovariance, barrier_rows

# Up to here one factorisation (at most 220 MB) beats a solve for each term; beyond, memory rules.
MAX_DENSE_TERMS = 102
# Beyond this, single precision is tried first: it is three times as fast, and ample for variances.
MAX_DOUBLE_TERMS = 64
_LEAST_PIVOT = 1e-3
_CHUNK_ROWS = 256
_MAX_EXACT_PROBES = 300
_PROBES = 128


class Coupling(NamedTuple):
    """What the sites' slopes add to the information: X ↦ Σₘ sym(matrices[m] X uₘuₘᵀ)."""

    matrices: Floats
    vectors: Floats


class Solved(NamedTuple):
    """Solutions, and matrices whose outer products sum to the operator's inverse.

    The sum is exact up to 24 terms. Beyond, it is a sketch that only `site_slopes` relies on.
    """

    solutions: Floats
    probes: Floats


class Information:
    """The information operator, for the blocks that gave `covariance`.

    Pairs in `independent` keep a zero in Σ⁻¹, which has no error.
    """

    def __init__(
        self, blocks: list[HeldCovariance], covariance: Floats, independent: Bools
    ) -> None:
        self._free = ~independent
        self._matrices: dict[bool, Any] = {}
        precision = inverse(covariance)
        if independent.any():
            self.root = covariance * np.sqrt(np.diag(precision))
        else:
            # Whitened and rotated, so that the operator is close to its diagonal.
            root: Floats = np.asarray(np.linalg.cholesky(covariance), dtype=float)
            lacks = [_lacking(b, root, precision) * np.sqrt(b.rows) for b in blocks]
            self.root = root @ np.linalg.eigh(sum(u @ u.T for u in lacks)).eigenvectors
        # Each Kₘ is this whole less a matrix of low rank. The barrier is one more, whole, block.
        self._whole = self.root.T @ precision @ self.root
        self._lacks = [_lacking(block, self.root, precision) for block in blocks]
        self._lacks.append(np.zeros((len(precision), 0)))
        self._right = np.empty((len(blocks) + 1, *precision.shape))
        for m, block in enumerate(blocks):
            held = block.held
            solved = solve_definite(submatrix(covariance, held), self.root[held])
            self._right[m] = (
                block.rows * solved.T @ (block.covariance @ solved - self.root[held] / 2)
            )
        self._right[-1] = barrier_rows(blocks, len(precision)) / 2 * self._whole

    def solve(self, right: Floats, coupling: Coupling | None = None) -> Solved:
        """The X that the operator, with `coupling` added, takes to each matrix of `right`."""
        if len(self.root) <= MAX_DENSE_TERMS:
            return self._solve_dense(right, coupling)
        return self._solve_iteratively(right * self._free, coupling)

    def _solve_dense(self, right: Floats, coupling: Coupling | None) -> Solved:
        i, j = np.nonzero(np.triu(self._free))
        factor = self._factor(coupling, single=True) if len(self.root) > MAX_DOUBLE_TERMS else None
        if factor is None and (factor := self._factor(coupling, single=False)) is None:
            raise np.linalg.LinAlgError("The information is not positive definite")
        packed = right[:, i, j].T
        unit = np.maximum(np.abs(packed).max(axis=0), 1e-300)
        solution = cho_solve(
            (factor, False), (packed / unit).astype(factor.dtype), check_finite=False
        )
        probes = np.eye(len(i)) if len(i) <= _MAX_EXACT_PROBES else _signs((_PROBES, len(i))).T
        probes = solve_triangular(factor, probes.astype(factor.dtype), check_finite=False)
        unpacked = np.zeros((len(right) + probes.shape[1], *self.root.shape))
        unpacked[:, i, j] = np.hstack([solution * unit, probes]).T
        return Solved(*np.split(symmetric(unpacked), [len(right)]))

    def _factor(self, coupling: Coupling | None, *, single: bool) -> Floats | None:
        """The upper Cholesky factor, or None if this precision does not give a good one."""
        dtype: Any = np.float32 if single else np.float64
        a, b = np.triu_indices(len(self.root))
        if single not in self._matrices:
            left = np.array([(self._whole - u @ u.T)[a, b] for u in self._lacks], dtype=dtype)
            own = np.zeros((np.count_nonzero(np.triu(self._free)),) * 2, dtype=dtype)
            _add_products(own, left, self._right[:, a, b].astype(dtype), self._free)
            self._matrices = {single: own}
        matrix = self._matrices[single].copy()
        if coupling is not None:
            # Unit vectors, so that single precision's range is enough in any units.
            lengths = np.maximum(np.linalg.norm(coupling.vectors, axis=1, keepdims=True), 1e-100)
            units, scaled = coupling.vectors / lengths, coupling.matrices[:, a, b] * lengths**2
            outer = units[:, a] * units[:, b]
            _add_products(matrix, scaled.astype(dtype), outer.astype(dtype), self._free)
        diagonal = matrix.diagonal().copy()
        try:
            factor: Floats = cho_factor(matrix.T, overwrite_a=True, check_finite=False)[0]
        except np.linalg.LinAlgError:
            return None
        poor = single and not (np.square(factor.diagonal()) > _LEAST_PIVOT * diagonal).all()
        return None if poor else factor

    def _solve_iteratively(self, right: Floats, coupling: Coupling | None) -> Solved:
        whole, total = self._whole, self._right.sum(axis=0)
        pairs = list(zip(self._lacks, self._right, strict=True))
        left = np.array([np.diag(whole) - np.square(u).sum(axis=1) for u in self._lacks])
        diagonal = symmetric(left.T @ np.abs(np.einsum("mii->mi", self._right)))
        if coupling is not None:
            diagonal += symmetric(np.einsum("mii->im", coupling.matrices) @ coupling.vectors**2)

        def apply(x: Floats) -> Floats:
            image = whole @ x @ total - sum(u @ (u.T @ x @ other) for u, other in pairs)
            if coupling is not None:
                moved = coupling.matrices @ (coupling.vectors @ x)[:, :, None]
                image += moved[:, :, 0].T @ coupling.vectors
            return symmetric(image) * self._free

        solutions = [conjugate_gradients(apply, one, diagonal, 1e-5) for one in right]
        if any(solution is None for solution in solutions):
            raise np.linalg.LinAlgError("The information is not positive definite")
        probes = symmetric(_signs((_PROBES, *whole.shape))) * self._free / np.sqrt(diagonal)
        return Solved(np.array(solutions), probes)


def _signs(shape: tuple[int, ...]) -> Floats:
    """Fixed random vectors along the first axis, whose outer products sum to about the identity."""
    signs: Floats = np.random.default_rng(0).choice([-1.0, 1.0], shape) / np.sqrt(shape[0])
    return signs


def _lacking(block: HeldCovariance, root: Floats, precision: Floats) -> Floats:
    """U such that Kₘ = FᵀΣ⁻¹F − UUᵀ, with a column for each term that the block lacks."""
    lacks = np.delete(np.arange(len(root)), block.held)
    return (whitener(submatrix(precision, lacks)) @ (precision[lacks] @ root)).T


def _add_products(matrix: Floats, left: Floats, right: Floats, free: Bools) -> None:
    """Add the matrix of X ↦ Σₘ sym(AₘXBₘ), given the upper triangles of each Aₘ and Bₘ.

    X is the symmetric part of the upper triangular matrix of the unknowns.
    """
    upper = np.triu_indices(len(free))
    place = np.zeros(free.shape, dtype=np.intp)
    place[upper] = place.T[upper] = np.arange(len(upper[0]))
    products = left.T @ right
    for start in range(0, len(products), _CHUNK_ROWS):
        band, rest = slice(start, start + _CHUNK_ROWS), slice(start, None)
        mean = (products[band, rest] + products[rest, band].T) / 2
        products[band, rest], products[rest, band] = mean, mean.T
    first, second = np.nonzero(np.triu(free))
    # Unknowns (i, j) and (k, l) meet in A[i, k] B[j, l] and in A[i, l] B[j, k].
    width = len(products)
    direct, crossed = first * width + place[:, second], second * width + place[:, first]
    starts = np.searchsorted(first, np.arange(len(free) + 1))
    for i in range(len(free)):
        rows = slice(starts[i], starts[i + 1])
        of_i, j = products[place[i]].ravel() / 2, second[rows]
        matrix[rows] += of_i.take(direct[j]) + of_i.take(crossed[j])
