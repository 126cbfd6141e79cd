"""A design matrix seen in orthonormal coordinates, without a copy of it."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
from scipy.linalg import lapack

from fedquantile.arrays import Floats, Ints
from fedquantile.errors import InputError, NotIdentifiedError, quoted

_EPSILON = 2.0**-52
_BLOCK_CELLS = 32_000  # a block and its temporaries stay in a core's cache
_MAX_OFFSET = 30.0  # in spreads; a column further from zero is shifted before any product
_SAFE_PIVOT = 1e-7  # below it the Gram matrix has lost too many digits, and QR takes over
_COLLINEAR = 1e-7  # the least part of a column's spread that the others must leave unexplained


class NotFinite(InputError):
    """The matrix holds NaN, an infinity, or a number whose square overflows."""


class SolverMatrix:
    """The rows z = M (1, x − shift), where M makes Σ w z zᵀ = n I and the weights average 1.

    Working with z frees every tolerance from the columns' units. A "plane" is a vector of
    coefficients on z. Sets of rows are returned as (parameters, rows) matrices.
    """

    def __init__(
        self, X: Floats, weights: Floats | None = None, names: Sequence[str] | None = None
    ) -> None:
        self.X = X
        self.n_rows, self.size = len(X), X.shape[1] + 1
        self.weights = None if weights is None else weights / weights.mean()
        if self.n_rows < self.size:
            raise NotIdentifiedError(
                f"There are {self.n_rows} usable rows (n_samples={self.n_rows}) for {self.size} "
                "coefficients. Add rows, or leave out columns."
            )
        self._names = names
        with np.errstate(over="ignore", invalid="ignore"):
            self._shift = _shift_for(X)
            roots = None if self.weights is None else np.sqrt(self.weights)
            gram = self._raw_gram(roots, None) / self.n_rows
        if not np.isfinite(gram).all():
            raise NotFinite("X holds NaN, infinite or overlarge values. Correct or rescale them.")
        factor, failed = lapack.dpotrf(gram, 1)
        if failed or (factor.diagonal() ** 2 < _SAFE_PIVOT * gram.diagonal()).any():
            factor = self._factor_by_qr()
        self._factor = factor
        self._map: Floats = lapack.dtrtri(factor, 1)[0]
        self._sizes = np.sqrt(np.square(factor).sum(axis=1))
        # Far from collinear, and in float32's range: products may then be taken before the map.
        tame = (factor.diagonal() > 1e-2 * self._sizes) & (np.abs(np.log(self._sizes)) < 40)
        self._rough_map = self._map.astype(np.float32) if tame.all() else None
        self.sums: Floats = self._map @ factor[:, 0] * (factor[0, 0] * self.n_rows)  # Σ w z

    def moments(self) -> tuple[list[float], list[float]]:
        """The columns' weighted means and standard deviations."""
        means = self._factor[1:, 0] + (0 if self._shift is None else self._shift)
        return means.tolist(), np.linalg.norm(self._factor[1:, 1:], axis=1).tolist()

    def blocks(self, count: int | None = None) -> Iterator[slice]:
        """Runs of rows that fit in the cache, over all rows or the first `count`."""
        step = max(_BLOCK_CELLS // self.size, 4 * self.size)
        starts = range(0, self.n_rows if count is None else count, step)
        return (slice(start, start + step) for start in starts)

    def rows(self, index: Ints | slice) -> Floats:
        """The z of these rows."""
        rows = self._map[:, 1:] @ self._shifted(index).T
        rows += self._map[:, :1]
        return rows

    def rough_rows(self, index: Ints | slice) -> Any:
        """The same in float32, at half the cost."""
        if self._rough_map is None:
            return self.rows(index).astype(np.float32)
        rows = self._rough_map[:, 1:] @ self._shifted(index).astype(np.float32).T
        rows += self._rough_map[:, :1]
        return rows

    def residuals(self, y: Floats, plane: Floats, index: Ints | None = None) -> Floats:
        """y − planeᵀz, for all rows or for those of `index`, whose outcomes `y` then holds."""
        coef = plane.dot(self._map)
        residuals = y - coef[0]
        for part in self.blocks(len(y)):
            residuals[part] -= self._shifted(part if index is None else index[part]) @ coef[1:]
        return residuals

    def sweep(self, y: Floats, plane: Floats) -> tuple[Floats, Floats]:
        """The residuals, and Σ w z over the rows below the plane, in one reading of the rows."""
        coef = plane.dot(self._map)
        residuals, raw = y - coef[0], np.zeros(self.size)
        for part in self.blocks():
            block, r = self._shifted(part), residuals[part]
            r -= block @ coef[1:]
            below = (r < 0).astype(float) if self.weights is None else (r < 0) * self.weights[part]
            raw[0] += below.sum()
            raw[1:] += below @ block
        return residuals, self._map.dot(raw)

    def total(self, values: Floats, index: Ints | None = None) -> Floats:
        """Σ w · value · z, over all rows or over `index`."""
        if self.weights is not None:
            values = values * (self.weights if index is None else self.weights[index])
        raw = np.zeros(self.size)
        raw[0] = values.sum()
        for part in self.blocks(len(values)):
            raw[1:] += values[part] @ self._shifted(part if index is None else index[part])
        return self._map.dot(raw)

    def gram(self, roots: Floats, index: Ints) -> Floats:
        """Σ root² · z zᵀ over the rows of `index`. The weights are not applied."""
        if self._rough_map is not None:
            return self._map @ self._raw_gram(roots, index) @ self._map.T
        gram = np.zeros((self.size, self.size))
        for part in self.blocks(len(index)):
            rows = self.rows(index[part]) * roots[part]
            gram += rows @ rows.T
        return gram

    def leverages(self) -> Any:
        """‖z‖² / parameters for every row, in float32; their weighted mean is 1."""
        squares = np.empty(self.n_rows, dtype=np.float32)
        mean = np.full(self.size, 1 / self.size, np.float32)
        for part in self.blocks():
            rows = self.rough_rows(part)
            np.dot(mean, np.square(rows, out=rows), out=squares[part])
        return squares

    def to_columns(self) -> Floats:
        """The matrix that turns a plane into the intercept and slopes of the given columns."""
        matrix = self._map.T.copy()
        if self._shift is not None:
            matrix[0] -= self._shift @ matrix[1:]
        return matrix

    def rounding(self, plane: Floats) -> float:
        """About the rounding error of a fitted value."""
        return float(_EPSILON * np.abs(plane.dot(self._map)).dot(self._sizes))

    def _shifted(self, index: Ints | slice) -> Floats:
        if isinstance(index, slice):
            block = self.X[index]
        elif self.X.flags.c_contiguous:
            block = self.X.take(index, axis=0)
        elif self.X.flags.f_contiguous:
            block = self.X.T.take(index, axis=1).T
        else:
            block = self.X[index]
        return block if self._shift is None else block - self._shift

    def _raw_gram(self, roots: Floats | None, index: Ints | None) -> Floats:
        """Σ root² (1, x − shift)(1, x − shift)ᵀ."""
        count = self.n_rows if index is None else len(index)
        squares, sums = np.zeros((self.size - 1,) * 2), np.zeros(self.size - 1)
        for part in self.blocks(count):
            block = self._shifted(part if index is None else index[part])
            if roots is None:
                sums += np.ones(len(block)) @ block
            else:
                block = np.einsum("ij,i->ij", block, roots[part])
                sums += roots[part] @ block
            squares += block.T @ block
        gram = np.empty((self.size, self.size))
        gram[0, 0] = count if roots is None else roots.dot(roots)
        gram[1:, 0] = gram[0, 1:] = sums
        gram[1:, 1:] = squares
        return gram

    def _factor_by_qr(self) -> Floats:
        """The Gram matrix's lower factor to full accuracy, unless columns are collinear."""
        self._shift = self.X[0 if self.weights is None else self.weights.argmax()].copy()
        upper = np.zeros((self.size, self.size))
        for rows in self.blocks():
            block = self._shifted(rows)
            block = np.column_stack([np.ones(len(block)), block])
            if self.weights is not None:
                block *= np.sqrt(self.weights[rows])[:, None]
            upper[:] = np.linalg.qr(np.vstack([upper, block]), mode="r")
        upper *= np.where(upper.diagonal() < 0, -1, 1)[:, None] / np.sqrt(self.n_rows)
        names = self._names or [f"x{j}" for j in range(self.size - 1)]
        _refuse_collinear(upper[1:, 1:], np.abs(self._shift), names)
        return upper.T


def _shift_for(X: Floats) -> Floats | None:
    """Typical values to subtract, unless every column is near enough to zero as it is."""
    sample = X[:: max(1, len(X) // 32)]
    first = sample[0]
    if (np.abs(first) <= _MAX_OFFSET * np.abs(sample - first).mean(axis=0)).all():
        return None
    return np.sort(sample, axis=0)[len(sample) // 2]


def _refuse_collinear(upper: Floats, offsets: Floats, names: Sequence[str]) -> None:
    """`upper` is the triangular factor of the centred columns' covariance."""
    spreads = np.sqrt(np.square(upper).sum(axis=0))
    noise = 4 * _EPSILON * offsets
    if (constant := spreads <= noise).any():
        raise NotIdentifiedError(
            "Constant in the rows used, and so no different from the intercept: "
            f"{quoted(compress(names, constant))}. Leave such columns out."
        )
    dependent = np.flatnonzero(upper.diagonal() <= _COLLINEAR * spreads + noise)
    if len(dependent):
        last = dependent[0]
        unit = upper / spreads
        shares = np.abs(np.linalg.solve(unit[:last, :last], unit[:last, last]))
        involved = np.append(np.flatnonzero(shares > 1e-6 * shares.max()), last).tolist()
        raise NotIdentifiedError(
            f"Columns {quoted((names[j] for j in involved), most=24)} are collinear: with the "
            "intercept, the others determine any one of them. Leave one out."
        )
