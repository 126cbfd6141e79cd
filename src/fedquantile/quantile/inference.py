"""The covariance of one table's quantile regression coefficients, within and across quantiles."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.linear import inverse
from fedquantile.quantile.density import (
    effective_rows,
    held_out_sparsity,
    kernel_width,
    normal_density,
    quantile_step,
    sparsity,
    uncrowded,
)
from fedquantile.quantile.solver.exact import Solution, solve_design
from fedquantile.quantile.solver.matrix import SolverMatrix
from fedquantile.quantile.solver.reduction import PlaneFit

ErrorMethod: TypeAlias = Literal["auto", "ker", "iid", "nid", "bootstrap"]

BOOTSTRAP_DRAWS = 400

_KERNEL_REACH = 5.5  # widths; the Gaussian's mass beyond is 4e-8
_OWN_ROWS_SHARE = 0.6
_LEAST_DENSITY = 0.01  # of the mean over directions
_FEWEST_TAIL_ROWS = 10
_FAR_TAIL, _FEWEST_FAR_TAIL_ROWS = 0.1, 100


@dataclass(frozen=True)
class Inference:
    """A fit with its covariance. Coefficients run intercept first, quantile by quantile."""

    solution: Solution
    covariance: Floats  # (quantiles × parameters, quantiles × parameters); NaN without a density
    on_plane: Ints  # (quantiles,): rows whose residual is zero
    unsupported: Bools  # (quantiles, parameters): too few rows near the plane to tell the density
    df: Floats | float = math.inf  # of the errors; it broadcasts to `values`
    tied: bool = False  # whether the errors allow for ties

    @property
    def values(self) -> Floats:
        """(quantiles, parameters)."""
        return np.column_stack([self.solution.intercept, self.solution.coef])


class _Bread(NamedTuple):
    matrix: Floats  # turns the summed score on z into the coefficients' error
    on_plane: int
    unsupported: Bools
    df: float = math.inf


def has_thin_tail(n: float, size: int, tau: float) -> bool:
    """Whether so few of `n` rows lie beyond a fit of `size` that its density is overstated."""
    tail = min(tau, 1 - tau) + 1e-9
    far = tail < _FAR_TAIL and n * tail < _FEWEST_FAR_TAIL_ROWS
    return far or n * tail < max(_FEWEST_TAIL_ROWS, size)


def score_covariance(quantiles: Sequence[float] | Floats) -> Floats:
    """Cov(ψ_s, ψ_t) = min(s, t) − s t, where ψ_τ = τ − [y is below its τ-quantile]."""
    covariance: Floats = np.minimum.outer(quantiles, quantiles) - np.outer(quantiles, quantiles)
    return covariance


def fit_with_covariance(
    design: SolverMatrix,
    y: Floats,
    quantiles: Sequence[float],
    method: ErrorMethod,
    groups: Ints | None,
    seed: int | None = 0,
) -> Inference:
    """The exact fit, and the sandwich H_s⁻¹ J_st H_t⁻¹ for each pair of quantiles s, t.

    H = Σ w f z zᵀ, with f Powell's Gaussian kernel at each residual ("ker"), one density for all
    rows ("iid"), or Hendricks and Koenker's from the fits on either side ("nid"). J_st is
    (min(s, t) − s t) Σ z zᵀ; with weights or `groups` (codes from 0) it is instead the observed
    covariance of the rows' or groups' scores w ψ z. A "bootstrap" takes the sandwich's place.
    "auto" is "ker", narrowed where a skewed outcome ends, and corrected in a thin tail.
    """
    if method == "bootstrap":
        return _bootstrapped(design, y, quantiles, groups, seed)
    count, size = len(quantiles), design.size
    observed = groups is not None or design.weights is not None
    signs = np.empty((count, design.n_rows if observed else 0), dtype=np.int8)
    to_columns = design.to_columns()
    breads: dict[int, _Bread] = {}
    bread: Callable[[SolverMatrix, PlaneFit, float, Floats], _Bread] = partial(_nid_bread, y)
    if method != "nid":
        bread = {"auto": _auto_bread, "ker": _kernel_bread, "iid": _iid_bread}[method]

    def on_fit(position: int, fit: PlaneFit) -> None:
        breads[position] = bread(design, fit, quantiles[position], to_columns)
        if observed:
            signs[position] = np.sign(fit.residuals) * (np.abs(fit.residuals) > fit.noise)

    solution = solve_design(design, y, quantiles, on_fit)
    ordered = [breads[j] for j in range(count)]
    matrices = np.stack([bread.matrix for bread in ordered])
    if observed:
        meat = _observed_meat(design, np.asarray(quantiles), signs, groups)
        blocks = meat.reshape(count, size, count, size).transpose(0, 2, 1, 3)
        blocks = matrices[:, None] @ blocks @ matrices.transpose(0, 2, 1)
        covariance = blocks.transpose(0, 2, 1, 3).reshape(meat.shape)
    else:
        stacked = matrices.reshape(-1, size)
        scores = score_covariance(quantiles).repeat(size, axis=0).repeat(size, axis=1)
        covariance = stacked.dot(stacked.T) * (design.n_rows * scores)
    return Inference(
        solution=solution,
        covariance=covariance,
        on_plane=np.array([bread.on_plane for bread in ordered]),
        unsupported=np.array([bread.unsupported for bread in ordered]),
        df=np.array([[bread.df] for bread in ordered]),
    )


def _bootstrapped(
    design: SolverMatrix,
    y: Floats,
    quantiles: Sequence[float],
    groups: Ints | None,
    seed: int | None,
) -> Inference:
    # The kernel still tells which terms rest on too few rows for any method.
    fit = fit_with_covariance(design, y, quantiles, "ker", None)
    rng, draws = np.random.default_rng(seed), []
    units = np.arange(design.n_rows) if groups is None else groups
    for _ in range(BOOTSTRAP_DRAWS):
        # Unlike resampling, a random weight for each row or group never loses a rare level.
        factors = rng.standard_exponential(units.max() + 1)[units]
        weights = factors if design.weights is None else factors * design.weights
        solution = solve_design(SolverMatrix(design.X, weights), y, quantiles)
        draws.append(np.column_stack([solution.intercept, solution.coef]).ravel())
    covariance = np.atleast_2d(np.cov(draws, rowvar=False))
    return replace(fit, covariance=np.where(np.isnan(fit.covariance), np.nan, covariance))


def _nid_bread(
    y: Floats, design: SolverMatrix, fit: PlaneFit, tau: float, to_columns: Floats
) -> _Bread:
    weights = design.weights
    h = quantile_step(design.n_rows if weights is None else effective_rows(weights), tau)
    lower, upper = solve_design(design, y, [tau - h, tau + h]).residuals(design.X, y)
    rise = lower - upper
    # Where the two planes meet or cross, they say nothing of the density.
    apart = (rise > fit.noise + 1e-9 * np.abs(rise).mean()).nonzero()[0]
    on_plane = int(np.count_nonzero(np.abs(fit.residuals) <= fit.noise))
    density = 2 * h / rise[apart] * (1 if weights is None else weights[apart])
    hessian = design.gram(np.sqrt(density), apart)
    spectrum = np.linalg.eigvalsh(hessian)
    unsupported = np.zeros(design.size, dtype=bool)
    if not spectrum[0] > 1e-12 * spectrum[-1]:
        return _Bread(to_columns * math.nan, on_plane, unsupported)
    return _Bread(to_columns @ inverse(hessian), on_plane, unsupported)


def _iid_bread(design: SolverMatrix, fit: PlaneFit, tau: float, to_columns: Floats) -> _Bread:
    slope = sparsity(fit.residuals, tau, design.size, fit.noise)
    matrix = to_columns * (slope / design.n_rows if slope > fit.noise else math.nan)
    on_plane = int(np.count_nonzero(np.abs(fit.residuals) <= fit.noise))
    return _Bread(matrix, on_plane, np.zeros(design.size, dtype=bool))


def _auto_bread(design: SolverMatrix, fit: PlaneFit, tau: float, to_columns: Floats) -> _Bread:
    """In a thin tail, Powell's matrix is scaled to the density of the leave-one-out residuals.

    His kernel takes in the crowded centre, and the rows that the fit has drawn to itself.
    """
    n, width = design.n_rows, kernel_width(fit.residuals, tau, design.weights, fit.noise)
    rows = n if design.weights is None else effective_rows(design.weights)
    width = uncrowded(width, fit.residuals, tau, rows, fit.noise)
    bread = _kernel_bread(design, fit, tau, to_columns, width)
    if not has_thin_tail(rows, design.size, tau) or np.isnan(bread.matrix).any():
        return bread
    if n < design.size + 2:
        return bread._replace(unsupported=np.ones(design.size, bool))
    shares = (np.ones(n) if design.weights is None else design.weights) / n
    errors = fit.residuals * (np.abs(fit.residuals) > fit.noise)
    held_out, near = held_out_sparsity(errors, shares, tau, design.size)
    factor = held_out * (shares @ normal_density(errors / width)) / width
    return bread._replace(matrix=bread.matrix * factor, df=max(near / 2, 1))


def _kernel_bread(
    design: SolverMatrix, fit: PlaneFit, tau: float, to_columns: Floats, width: float = 0
) -> _Bread:
    width = width or kernel_width(fit.residuals, tau, design.weights, fit.noise)
    if width == 0:
        return _Bread(to_columns * math.nan, design.n_rows, np.zeros(design.size, dtype=bool))
    reach = _KERNEL_REACH * width
    near = ((fit.residuals < reach) & (fit.residuals > -reach)).nonzero()[0]
    residuals = fit.residuals[near]
    roots = np.exp(np.square(residuals * (0.5 / width)) * -1.0)
    if design.weights is not None:
        roots *= np.sqrt(design.weights[near])
    kernel = design.gram(roots, near)
    mean = kernel.trace() / design.size or 1.0
    kernel.ravel()[:: design.size + 1] += 1e-12 * mean
    directions = np.linalg.solve(kernel, to_columns.T).T
    # The rows that the plane passes through are there by construction, and say nothing of f.
    on_plane = (np.abs(residuals) <= fit.noise).nonzero()[0]
    basis = on_plane[:: max(1, len(on_plane) // design.size)][: design.size]
    own = np.square(directions @ design.rows(near[basis]) * roots[basis]).sum(axis=1)
    whole = (directions * to_columns).sum(axis=1)
    thin = whole < _LEAST_DENSITY * mean * np.square(directions).sum(axis=1)
    matrix = directions * (width * math.sqrt(2 * math.pi))
    return _Bread(matrix, len(on_plane), thin | (own > _OWN_ROWS_SHARE * whole))


def _observed_meat(
    design: SolverMatrix, taus: Floats, signs: NDArray[np.int8], groups: Ints | None
) -> Floats:
    """G / (G − 1) Σ s sᵀ over the G groups' (or rows') scores s, all quantiles stacked.

    A row on the plane counts as above or below it with equal chance: its ψ is τ − ½, and it adds
    a variance of ¼. Giving it one side, or no score, makes the errors too small in the tails.
    """
    size, width = design.size, len(taus) * design.size
    weights = np.ones(design.n_rows) if design.weights is None else design.weights
    order = np.arange(design.n_rows) if groups is None else groups.argsort(kind="stable")
    meat, carried = np.zeros((width, width)), np.zeros(width)
    for part in design.blocks():
        index = order[part]
        psi = (taus[:, None] + 0.5 * (signs[:, index] - 1)) * weights[index]
        scores = (psi[:, None, :] * design.rows(index)).reshape(width, -1).T
        if groups is not None:
            # A block's last group may go on in the next, so its sum is carried over.
            before = groups[order[max(part.start - 1, 0)]]
            codes = groups[index] - before
            member = sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))
            scores = member @ scores
            scores[0] += carried
            scores, carried = scores[:-1], scores[-1]
        meat += scores.T @ scores
    meat += np.outer(carried, carried)
    for j, row in enumerate(signs):
        index, own = (row == 0).nonzero()[0], slice(j * size, (j + 1) * size)
        meat[own, own] += design.gram(0.5 * weights[index], index)
    count = design.n_rows if groups is None else int(groups.max()) + 1
    return meat * (count / max(count - 1, 1))
