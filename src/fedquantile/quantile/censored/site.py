"""A site's step of the one-shot ensemble, where its times may be censored."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace as replace_fields
from scipy.linalg import block_diag, solve_triangular

from fedquantile.arrays import Bools, Floats
from fedquantile.disclosure import rules
from fedquantile.disclosure.messages.quantile import FollowUp, QuantilePart
from fedquantile.disclosure.policy import parameter_budget
from fedquantile.disclosure.screen import ScreenedRows
from fedquantile.errors import PolicyError
from fedquantile.quantile.censored.errors import PathErrors, path_errors
from fedquantile.quantile.censored.path import CensoredRows, PathFit, fit_path, last_quantile
from fedquantile.quantile.ensemble import site_fit
from fedquantile.quantile.ensemble.site_scores import independent_rows
from fedquantile.quantile.ensemble.smoothing import outcome_step
from fedquantile.quantile.rounds.blur import noise_scales, secret_draws
from fedquantile.tables.design import Design

_BLUR = 0.5  # as the width of an uncensored site's kernel, with a row's leverage for the mean one
_UNKNOWN = 5.0  # in sparsities, the standard error of the fit at a level whose events have run out


def censored_part(data: ScreenedRows, quantiles: Sequence[float]) -> QuantilePart:
    """Fit each quantile that the follow-up reaches. It raises no warning.

    The times have secret noise, unless the site has opted in to order statistics.
    """
    assert data.event is not None
    if data.event.all():
        part = site_fit.quantile_part(replace(data, event=None), quantiles)
        return replace_fields(part, follow_up=FollowUp(tuple(quantiles), 1.0))
    n = len(data)
    weights = data.weights / data.weights.mean()
    groups = None if data.n_people == n else data.groups
    design = site_fit.whitened_design(data, weights / n)
    size = len(design.root)
    to_white = solve_triangular(design.root, np.eye(size), lower=True).T
    site_fit.require_support(data, size, groups)
    _require_events(data, data.event, size)
    y, blur = data.y, 0.0
    if not data.policy.allow_order_statistics:
        y, blur = _blurred(data, data.event, design.white)
    times, fitted = CensoredRows(design.white, y, data.event, weights), _in_levels_with_events(data)
    end = last_quantile(data.y, data.event, weights)
    path = fit_path(times, quantiles, fitted, end)
    whole = Design(data.table.columns)
    mean = weights @ whole.encode(data.table)[:, design.terms] / n
    others = []
    for table in data.completions if path.fits else ():
        terms = np.column_stack([np.ones(n), whole.encode(table)[:, design.terms] - mean])
        others.append(fit_path(times._replace(white=terms @ to_white), quantiles, fitted, end))
    reach = min(one.reach for one in (path, *others))
    path = path._replace(fits=[fit for fit in path.fits if fit.quantile <= reach])
    taus, count = np.array([fit.quantile for fit in path.fits]), len(path.fits)
    errors = path_errors(times, path, groups) if count else PathErrors(np.zeros((0, 0)), [])
    sparsity = np.array([one.sparsity for one in errors.densities])
    covariance = _with_unknown(errors.covariance, path.fits, sparsity)
    to_scores = np.kron(np.diag(1 / sparsity), design.root)
    planes = [[f.plane for f in one.fits if f.quantile <= reach] for one in others or [path]]
    planes = np.reshape(planes, (len(planes), count, size)) @ to_white.T
    return QuantilePart(
        quantiles=taus,
        terms=design.terms,
        at_mean=planes.mean(axis=0)[:, 0],
        slopes=planes.mean(axis=0)[:, 1:],
        smoothing=blur or UNSET,
        sparsity=sparsity,
        sparsity_rows=np.array([one.near for one in errors.densities]),
        spread=np.array([one.spread for one in errors.densities]),
        tied=np.array([(fit.above == 0.5).sum() > 2 * size + 0.02 * n for fit in path.fits], bool),
        kernel_trust=np.zeros(count),
        kernel_rows=data.n_people,
        scores=site_fit.in_units(covariance, to_scores) if count else None,
        imputation=_added(data, planes, covariance, to_white) if others and count else UNSET,
        weighted=data.weighted,
        clusters=None if groups is None else data.n_people,
        independent_rows=independent_rows(design.white, weights / n, groups),
        follow_up=FollowUp(tuple(quantiles), reach),
    )


def _require_events(data: ScreenedRows, event: Bools, parameters: int) -> None:
    events = rules.count_people(event, data.groups)
    if parameters > parameter_budget(data.policy, events):
        raise PolicyError(
            f"Site {data.site!r} has {events} {rules.counted(data.groups)} with the event for "
            f"{parameters} coefficients, and its policy allows {data.policy.max_parameters_per_row}"
            " for each (max_parameters_per_row). Use fewer columns or levels there, or join it to "
            "another site."
        )


def _in_levels_with_events(data: ScreenedRows) -> Bools:
    """The rows of levels in which `min_cell` people had the event. Other slopes would be times."""
    assert data.event is not None
    kept, groups = (
        np.ones(len(data), bool),
        None if data.groups is None else data.groups[data.event],
    )
    for codes in rules.coded_columns(data.table).values():
        people = rules.people_by_code(codes[data.event], groups)
        kept &= np.isin(codes, np.flatnonzero(people >= data.policy.min_cell))
    return kept


def _blurred(data: ScreenedRows, event: Bools, white: Floats) -> tuple[Floats, float]:
    """The times with noise, since the planes pass through them; and its usual share of their scale.

    An event in a rare level decides its own fitted value, so the noise grows with leverage.
    Censored times get the same, which keeps the hazard as it is where follow-up ends.
    """
    rng, place = secret_draws(data)
    y = data.y.copy()
    counts = np.unique(y[event], return_counts=True)[1]
    tied = 2 * counts[counts > 1].sum() > counts.sum() and len(counts) > 1
    if step := outcome_step(y[event]) if tied else float(not (y % 1).any()):
        # A row that is censored on a day, or at a visit, outlived the events of that one.
        y += step * np.where(event, rng.uniform(-0.5, 0.5, len(y))[place], 0.5)
    leverage = (white @ np.linalg.pinv(white[event].T @ white[event], 1e-9) * white).sum(axis=1)
    shares, order = _BLUR * leverage.clip(0, 1) ** 0.4, np.argsort(y[event])
    scales = noise_scales(y[event], white[event, 1:] - white[event, 1:].mean(axis=0))
    y += shares * np.interp(y, y[event][order], scales[order]) * rng.standard_normal(len(y))[place]
    return y, float(f"{np.median(shares[event]):.1g}")


def _with_unknown(covariance: Floats, fits: Sequence[PathFit], sparsity: Floats) -> Floats:
    """With so large a variance for each slope that the events do not fix that it has no weight."""
    blocks = [np.zeros((0, 0))]
    for fit, scale in zip(fits, sparsity, strict=True):
        blocks.append(fit.unknown @ fit.unknown.T * (~fit.fitted).mean() * (_UNKNOWN * scale) ** 2)
    return np.asarray(covariance + block_diag(*blocks))


def _added(data: ScreenedRows, planes: Floats, covariance: Floats, to_white: Floats) -> Floats:
    units = block_diag(*[to_white] * planes.shape[1])
    within = (units @ covariance * units).sum(axis=1).reshape(planes.shape[1:])
    return site_fit.imputation_variances(data, planes, within)
