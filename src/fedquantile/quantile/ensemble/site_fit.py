"""The site's step of the one-shot ensemble: its own fit, on the terms that it can estimate."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import UNSET
from scipy.linalg import block_diag, solve_triangular
from scipy.special import ndtri

from fedquantile.arrays import Floats, Ints
from fedquantile.disclosure.messages.quantile import QuantilePart
from fedquantile.disclosure.policy import parameter_budget, require_opt_in
from fedquantile.disclosure.screen import ScreenedRows
from fedquantile.errors import InputError, PolicyError, SolverError
from fedquantile.notes import option
from fedquantile.quantile.density import hall_sheather, normal_density
from fedquantile.quantile.ensemble.site_density import (
    Kernel,
    Sparsity,
    noise_scale,
    powell,
    sparsity,
)
from fedquantile.quantile.ensemble.site_scores import independent_rows, summed_scores
from fedquantile.quantile.ensemble.smoothing import (
    narrowed,
    outcome_step,
    relative_width,
    smoothed_fit,
    smoothed_score_covariance,
)
from fedquantile.quantile.linear import correlation, independent_terms, symmetric
from fedquantile.quantile.solver.exact import solve
from fedquantile.study.limits import MAX_JOINT_COEFFICIENTS, require_at_most
from fedquantile.tables.design import Design

_STEP_WIDTH = 0.35  # of the outcome's step


class Whitened(NamedTuple):
    terms: Ints
    centred: Floats
    root: Floats  # of the moments of (1, centred)
    white: Floats  # (1, centred) with unit moments


class _QuantileFit(NamedTuple):
    plane: Floats  # the fit at the means, then the slopes
    errors: Floats  # over each row's relative scale
    sparsity: Sparsity
    widths: Floats | None = None  # of each row's kernel, if the fit is smoothed


def quantile_part(data: ScreenedRows, quantiles: Sequence[float]) -> QuantilePart:
    """Fit each quantile, and describe the fits' covariance. It raises no warning.

    The fits are smoothed, unless the site has opted in to order statistics.
    """
    assert data.event is None
    n, taus = data.table.n_rows, np.array(quantiles, dtype=float)
    shares = data.weights / data.weights.sum()
    groups = None if data.groups is None or data.groups.max() + 1 == n else data.groups
    design = whitened_design(data, shares)
    size, rows = len(design.root), 1 / np.square(shares).sum()
    require_support(data, size, groups)
    if dependent := groups is not None or np.ptp(shares) > 0:
        owner, what = (
            f"With weights or an id, site {data.site!r}",
            "coefficients over all quantiles",
        )
        require_at_most(
            size * len(taus), MAX_JOINT_COEFFICIENTS, owner, what, "Use fewer quantiles."
        )
    planes, errors, scale = _exact_fits(data, design, shares, quantiles)
    inverse_scale = np.ones(n) if scale is None else 1 / scale / (shares @ (1 / scale))
    fits = [
        _QuantileFit(plane, row, _sparsity(data, design, shares, row, tau))
        for plane, row, tau in zip(planes, errors * inverse_scale, taus, strict=True)
    ]
    correction = _finite_sample(taus, size / n)
    exact = data.policy.allow_order_statistics and not data.completions
    width = 0.0 if exact else relative_width(rows, size)
    if width:
        fits = _smoothed(data.y, design, shares, inverse_scale, fits, taus, width)
        correction = np.full(len(taus), np.sqrt(1 - size / n))
    kernels = [
        _kernel(data, design, shares, fit, inverse_scale, hall_sheather(rows, tau))
        for fit, tau in zip(fits, taus, strict=True)
    ]
    density = design.white.T * (shares * inverse_scale) @ design.white
    kernel = density + np.array([one.difference for one in kernels])
    scores = None
    if dependent:
        cell = data.policy.min_cell
        summed = summed_scores(design.white, shares, errors, taus, groups, width, cell)
        scores = in_units(summed, block_diag(*[design.root] * len(taus)))
    planes, added = np.array([fit.plane for fit in fits]), None
    if data.completions:
        planes, added = _over_completions(data, design, shares, fits, narrowed(taus, width))
    return QuantilePart(
        quantiles=taus,
        terms=design.terms,
        at_mean=planes[:, 0],
        slopes=planes[:, 1:],
        smoothing=width or UNSET,
        sparsity=correction * [fit.sparsity.value for fit in fits],
        sparsity_rows=np.array([fit.sparsity.rows for fit in fits]),
        spread=correction * [fit.sparsity.spread for fit in fits],
        tied=(errors == 0).sum(axis=1) - size > max(size, 0.02 * n),
        density=None if scale is None else in_units(density, design.root),
        kernel=in_units(kernel, design.root) if any(one.trust for one in kernels) else None,
        kernel_trust=np.array([one.trust for one in kernels]),
        kernel_rows=int(min(data.n_people, *(one.rows for one in kernels))),
        scores=scores,
        imputation=UNSET if added is None else added,
        weighted=data.weighted,
        clusters=None if groups is None else int(groups.max()) + 1,
        independent_rows=independent_rows(design.white, shares, groups),
    )


def _exact_fits(
    data: ScreenedRows, design: Whitened, shares: Floats, quantiles: Sequence[float]
) -> tuple[Floats, Floats, Floats | None]:
    """Each quantile's plane and errors, and each row's scale of noise if that varies."""
    # The median's errors show best how the noise's scale varies.
    fitted = [*quantiles] if 0.5 in quantiles else [*quantiles, 0.5]
    try:
        solution = solve(design.centred, data.y, np.array(fitted), weights=data.weights)
    except SolverError:
        raise SolverError(
            f"At site {data.site!r} the fit did not reach a certified optimum. Look for nearly "
            "collinear columns or extreme values."
        ) from None
    values = solution.coef @ design.centred.T + solution.intercept[:, None]
    errors, middle = _errors(data.y, values, len(design.root)), fitted.index(0.5)
    centre = values[middle]
    if not data.policy.allow_order_statistics:
        # The released density could be solved for this plane, so one Huber step moves it off rows.
        bound = _typical_distance(errors[middle])
        centre = centre + design.white @ (
            shares * errors[middle].clip(-bound, bound) @ design.white
        )
    scale = noise_scale(design.centred, errors[middle], centre)
    planes = np.column_stack([solution.intercept, solution.coef])
    return planes[: len(quantiles)], errors[: len(quantiles)], scale


def _smoothed(
    y: Floats,
    design: Whitened,
    shares: Floats,
    inverse_scale: Floats,
    exact: list[_QuantileFit],
    quantiles: Floats,
    width: float,
) -> list[_QuantileFit]:
    """The smoothed fits, from the exact ones, which give the start and the noise's scale."""
    # A plane must not feel the steps of an outcome in whole numbers.
    floor = _STEP_WIDTH * outcome_step(y)
    variances = np.diag(smoothed_score_covariance(quantiles, width))
    fits, spare = [], 1 - len(design.root) / len(y)
    for pilot, tau, variance in zip(exact, quantiles, variances, strict=True):
        # The scale near the quantile suits a skewed law, and the overall one is steadier.
        scale = np.sqrt(pilot.sparsity.value * pilot.sparsity.spread) * normal_density(ndtri(tau))
        # Both are small at a spike in the outcome, where the other rows must give the scale.
        off = np.abs(pilot.errors[pilot.errors != 0])
        if len(off):
            scale = max(scale, 2 * (spare - len(off) / len(y)) * np.median(off))
        widths = np.hypot(width * scale / inverse_scale, floor)
        errors = pilot.errors / inverse_scale
        fit = smoothed_fit(design.white, errors, shares, float(narrowed(tau, width)), widths)
        value = max(np.sqrt(fit.score_variance / variance), 0.1) / fit.density
        fits.append(
            _QuantileFit(
                pilot.plane + np.linalg.solve(design.root.T, fit.plane),
                fit.held_out * inverse_scale,
                Sparsity(value, max(fit.rows * spare, 1), pilot.sparsity.spread),
                widths,
            )
        )
    return fits


def _over_completions(
    data: ScreenedRows, design: Whitened, shares: Floats, fits: list[_QuantileFit], taus: Floats
) -> tuple[Floats, Floats]:
    """Rubin's rules: the mean of the completions' planes, and the variance that they add.

    Only variances leave. The planes' covariance would be spanned by the few rows that differ.
    """
    whole = Design(data.table.columns)
    mean = shares @ whole.encode(data.table)[:, design.terms]
    to_white = solve_triangular(design.root, np.eye(len(design.root)), lower=True).T
    planes = np.empty((len(data.completions), len(fits), len(design.root)))
    for table, found in zip(data.completions, planes, strict=True):
        terms = np.column_stack([np.ones(len(data)), whole.encode(table)[:, design.terms] - mean])
        for q, fit in enumerate(fits):
            assert fit.widths is not None
            errors = data.y - terms @ fit.plane
            step = smoothed_fit(terms @ to_white, errors, shares, taus[q], fit.widths).plane
            found[q] = fit.plane + to_white @ step
    scales = np.square([fit.sparsity.value for fit in fits])
    usual = np.outer(scales * taus * (1 - taus), np.square(to_white).sum(axis=1))
    return planes.mean(axis=0), imputation_variances(data, planes, usual)


def few_imputed(data: ScreenedRows) -> bool:
    """Whether the rows with an imputed cell are those of fewer than `min_leaf` people."""
    return (data.released_counts.imputed or 0) < data.policy.min_leaf * len(data) / data.n_people


def imputation_variances(data: ScreenedRows, planes: Floats, usual: Floats) -> Floats:
    """What the completions' `planes` add to variances that are in proportion to `usual`."""
    added: Floats = (1 + 1 / len(planes)) * planes.var(axis=0, ddof=1)
    if few_imputed(data):
        # Even the variances would tell of so few rows, so one ratio stands for them all.
        added = usual * np.mean(added / usual)
    return added


def in_units(white: Floats, root: Floats) -> Floats:
    return symmetric(root @ white @ root.T)


def whitened_design(data: ScreenedRows, shares: Floats) -> Whitened:
    """The terms that are neither constant nor linear in earlier ones, less each first level."""
    columns = data.table.columns
    firsts = [p.start for c, p in Design(columns).by_column if c.levels]
    positions = np.delete(np.arange(len(Design(columns).terms)), firsts)
    centred = Design(columns, reference=True).encode(data.table)
    centred -= centred[0].copy()
    centred -= shares @ centred
    covariance = centred.T * shares @ centred
    kept = independent_terms(correlation(covariance))
    if len(kept) < len(positions):
        centred, covariance = centred[:, kept], covariance[np.ix_(kept, kept)]
    root = np.eye(len(kept) + 1)
    root[1:, 1:] = np.linalg.cholesky(covariance)
    spread = np.sqrt(np.diag(covariance))
    white = np.ones((len(centred), len(root)), order="F")
    white[:, 1:] = centred @ (np.linalg.inv(root[1:, 1:] / spread[:, None]) / spread).T
    return Whitened(positions[kept], centred, root, white)


def require_support(data: ScreenedRows, parameters: int, groups: Ints | None) -> None:
    site, n, policy = data.site, data.table.n_rows, data.policy
    listed = len(Design(data.table.columns, reference=True).terms) + 1
    if listed > parameter_budget(policy, data.n_people):
        raise PolicyError(
            f"Site {site!r} has {data.n_people} {'usable rows' if groups is None else 'people'} "
            f"for {listed} coefficients, and its policy allows {policy.max_parameters_per_row} "
            "for each (max_parameters_per_row). Use fewer columns or levels there, or join it to "
            "another site."
        )
    if np.ptp(data.y) == 0:
        raise PolicyError(
            f"At site {site!r} the outcome is constant, so a fit would give every row's value, and "
            "tell nothing of the slopes. Check the outcome's column there."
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
            f"each site is one cluster, use {option('random_effects', True)} instead."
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
    data: ScreenedRows, design: Whitened, shares: Floats, errors: Floats, quantile: float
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
    design: Whitened,
    shares: Floats,
    fit: _QuantileFit,
    inverse_scale: Floats,
    window: float,
) -> Kernel:
    """Powell's matrix, unless someone who knows the rows' columns could solve it for their weights.

    A weight gives a residual. So the rows must outnumber the matrix's entries twice over, and a
    level with fewer rows than there are terms, which high leverage marks, has no say in it.
    """
    size, counted = len(design.root), np.ones(len(shares), dtype=bool)
    nothing = Kernel(np.zeros_like(design.root), 0.0, len(shares))
    if not data.policy.allow_order_statistics:
        counted = np.einsum("ij,ij->i", design.white, design.white) * shares * size < 1
        if np.count_nonzero(counted) < size * (size + 1):
            return nothing
    bandwidth = 2 * window * fit.sparsity.value
    kernel = powell(design.white, shares, fit.errors, inverse_scale, bandwidth, counted)
    people = int(min(kernel.rows, data.n_people))
    supported = size <= min(parameter_budget(data.policy, people), kernel.rows / 4)
    return kernel if supported else nothing
