"""The site's step of the one-shot ensemble: its own fit, on the terms that it can estimate."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from fedquantile.arrays import Floats, Ints
from fedquantile.data.design import Design
from fedquantile.errors import InputError, PolicyError, SolverError
from fedquantile.quantile.density import hall_sheather
from fedquantile.quantile.ensemble.site_density import (
    Kernel,
    Sparsity,
    noise_scale,
    powell,
    sparsity,
)
from fedquantile.quantile.ensemble.site_scores import independent_rows, summed_scores
from fedquantile.quantile.linear import COLLINEAR, correlation, symmetric
from fedquantile.quantile.solver.exact import solve
from fedquantile.release.messages.quantile import MAX_QUANTILES, QuantilePart
from fedquantile.release.policy import parameter_budget, require_opt_in
from fedquantile.release.screen import ScreenedRows


class _Whitened(NamedTuple):
    terms: Ints
    centred: Floats
    root: Floats  # of the moments of (1, centred)
    white: Floats  # (1, centred) with unit moments


def quantile_part(data: ScreenedRows, quantiles: Sequence[float]) -> QuantilePart:
    """Fit each quantile, and describe the fits' covariance. It raises no warning."""
    if len(quantiles) > MAX_QUANTILES:
        raise InputError(f"Ask for at most {MAX_QUANTILES} quantiles.")
    n, taus = data.table.n_rows, np.array(quantiles, dtype=float)
    shares = np.full(n, 1 / n) if data.weights is None else data.weights / data.weights.sum()
    groups = None if data.groups is None or data.groups.max() + 1 == n else data.groups
    design = _design(data, shares)
    _require_support(data, len(design.terms) + 1, groups)
    # The median's errors show best how the noise's scale varies.
    fitted = [*quantiles] if 0.5 in quantiles else [*quantiles, 0.5]
    try:
        solution = solve(design.centred, data.y, np.array(fitted), weights=data.weights)
    except SolverError:
        raise SolverError(
            f"At site {data.site!r} the fit did not reach a certified optimum. Look for nearly "
            "collinear columns or extreme values."
        ) from None
    planes = solution.coef @ design.centred.T + solution.intercept[:, None]
    errors = _errors(data.y, planes, len(design.terms) + 1)
    middle = fitted.index(0.5)
    scale = noise_scale(design.centred, errors[middle], planes[middle])
    inverse_scale = np.ones(n) if scale is None else 1 / scale / (shares @ (1 / scale))
    errors = errors[: len(taus)] * inverse_scale
    found = [_sparsity(data, design, shares, e, tau) for e, tau in zip(errors, taus, strict=True)]
    correction = _finite_sample(taus, (len(design.terms) + 1) / n)
    rows = 1 / np.square(shares).sum()
    kernels = [
        _kernel(data, design, shares, row, inverse_scale, 2 * hall_sheather(rows, tau) * one.value)
        for row, tau, one in zip(errors, taus, found, strict=True)
    ]
    density = design.white.T * (shares * inverse_scale) @ design.white
    kernel = density + np.array([one.difference for one in kernels])
    plain = groups is None and np.ptp(shares) == 0
    scores = None if plain else summed_scores(design.white, shares, errors, taus, groups)
    return QuantilePart(
        quantiles=taus,
        terms=design.terms,
        at_mean=solution.intercept[: len(taus)],
        slopes=solution.coef[: len(taus)],
        sparsity=correction * [one.value for one in found],
        sparsity_rows=np.array([one.rows for one in found]),
        spread=correction * [one.spread for one in found],
        tied=(errors == 0).sum(axis=1) - len(design.root) > max(len(design.root), 0.02 * n),
        density=None if scale is None else _in_units(density, design.root),
        kernel=_in_units(kernel, design.root) if any(one.trust for one in kernels) else None,
        kernel_trust=np.array([one.trust for one in kernels]),
        kernel_rows=int(min(n, *(one.rows for one in kernels))),
        scores=None
        if scores is None
        else _in_units(scores, block_diag(*[design.root] * len(taus))),
        weighted=data.weights is not None,
        clusters=None if groups is None else int(groups.max()) + 1,
        independent_rows=independent_rows(design.white, shares, groups),
    )


def _in_units(white: Floats, root: Floats) -> Floats:
    return symmetric(root @ white @ root.T)


def _design(data: ScreenedRows, shares: Floats) -> _Whitened:
    """The terms that are neither constant nor linear in earlier ones, less each first level."""
    columns = data.table.columns
    firsts = [p.start for c, p in Design(columns).by_column if c.levels]
    positions = np.delete(np.arange(len(Design(columns).terms)), firsts)
    centred = Design(columns, reference=True).encode(data.table)
    centred -= centred[0].copy()
    centred -= shares @ centred
    covariance = centred.T * shares @ centred
    kept = _independent(correlation(covariance))
    if len(kept) < len(positions):
        centred, covariance = centred[:, kept], covariance[np.ix_(kept, kept)]
    root = np.eye(len(kept) + 1)
    root[1:, 1:] = np.linalg.cholesky(covariance)
    spread = np.sqrt(np.diag(covariance))
    white = np.ones((len(centred), len(root)), order="F")
    white[:, 1:] = centred @ (np.linalg.inv(root[1:, 1:] / spread[:, None]) / spread).T
    return _Whitened(positions[kept], centred, root, white)


def _independent(correlations: Floats) -> list[int]:
    left, kept = correlations.copy(), []
    for j in range(len(left)):
        if left[j, j] > COLLINEAR:
            kept.append(j)
            left[j:, j:] -= np.outer(left[j:, j], left[j, j:] / left[j, j])
    return kept


def _require_support(data: ScreenedRows, parameters: int, groups: Ints | None) -> None:
    site, n, policy = data.site, data.table.n_rows, data.policy
    listed = len(Design(data.table.columns, reference=True).terms) + 1
    if listed > parameter_budget(policy, n):
        raise PolicyError(
            f"Site {site!r} has {n} usable rows for {listed} coefficients, and its policy allows "
            f"{policy.max_parameters_per_row} a row (max_parameters_per_row). Use fewer columns "
            "or levels there, or join it to another site."
        )
    if parameters == 1:
        what = "a quantile of its outcome (no column varies there, so that is one row's value)"
        require_opt_in(policy, "allow_order_statistics", site, what)
    if n < parameters + 2:
        raise InputError(
            f"Site {site!r} has {n} rows for {parameters} coefficients, too few for standard "
            "errors. Use fewer columns there, or join it to another site."
        )
    if groups is not None and groups.max() + 1 < max(policy.min_cell, 3):
        raise PolicyError(
            f"Site {site!r} has {groups.max() + 1} groups, and standard errors need at least "
            f"{max(policy.min_cell, 3)} (3, or min_cell). Groups are clusters within a site; if "
            "each site is one cluster, use random_effects=True instead."
        )


def _errors(y: Floats, planes: Floats, parameters: int) -> Floats:
    """The residuals, exactly zero for the rows that lie on each fit."""
    errors: Floats = y - planes
    step = _typical_distance(y)
    for row, plane in zip(errors, planes, strict=True):
        sizes = np.abs(row)
        defining = np.partition(sizes, parameters - 1)[parameters - 1]
        rounding = 1e-13 * np.abs(plane).max() + 1e-10 * step + 1e-7 * np.median(sizes)
        row[sizes <= max(defining, rounding)] = 0
    return errors


def _sparsity(
    data: ScreenedRows, design: _Whitened, shares: Floats, errors: Floats, quantile: float
) -> Sparsity:
    found = sparsity(errors, shares, quantile, len(design.root))
    if found.value > 0:
        return found
    # An outcome that is exactly linear still needs a finite weight.
    floor = max(1e-9 * _typical_distance(data.y), 1e-90)
    return found._replace(value=floor, spread=max(found.spread, floor))


def _typical_distance(y: Floats) -> float:
    """The median distance from the median among the rows that are not on it."""
    distances = np.abs(y - np.median(y))
    return float(np.median(distances[distances > 0])) if distances.any() else 0.0


def _finite_sample(quantiles: Floats, ratio: float) -> Floats:
    """The factor on the sparsity of leave-one-out errors, at `ratio` parameters a row.

    With κ = ratio, a fit's covariance is s² (τ(1 − τ) − κ/6) (1 − κ) (XᵀX)⁻¹: the rows on the fit
    have scores between τ − 1 and τ, and (XᵀX)⁻¹ already counts the parameters.
    """
    variance = quantiles * (1 - quantiles)
    result: Floats = np.sqrt(np.maximum(1 - ratio / 6 / variance, 0.5) * (1 - ratio))
    return result


def _kernel(
    data: ScreenedRows,
    design: _Whitened,
    shares: Floats,
    errors: Floats,
    inverse_scale: Floats,
    bandwidth: float,
) -> Kernel:
    """Powell's matrix, unless so few rows are near the fit that their moments would reveal them."""
    kernel = powell(design.white, shares, errors, inverse_scale, bandwidth)
    if len(design.root) <= min(parameter_budget(data.policy, int(kernel.rows)), kernel.rows / 4):
        return kernel
    return Kernel(np.zeros_like(design.root), 0.0, len(shares))
