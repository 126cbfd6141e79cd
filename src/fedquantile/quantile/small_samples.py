"""One table's standard errors where large-sample theory fails: ties, few groups and rare levels."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.disclosure.describing import outcome_step
from fedquantile.quantile.inference import Inference
from fedquantile.quantile.solver.matrix import SolverMatrix

_MOST_TIED_SHARE = 0.02
_MANY_GROUPS = 50


def allowing_for_ties(
    fitted: Callable[[Floats], Inference], design: SolverMatrix, y: Floats, event: Bools | None
) -> Inference:
    """The fit of `y`. If it lies on many tied rows, its errors are those of a jittered outcome.

    Such a fit snaps to the outcome's values, so its distance from the jittered fit is error too.
    """
    fit = fitted(y)
    tied = fit.on_plane > design.size + max(3, _MOST_TIED_SHARE * len(y))
    if not tied.any() or len(np.unique(y)) in (1, len(y)):
        return fit
    jitter = np.random.default_rng(0).uniform(-0.5, 0.5, len(y))
    # A row that is censored on a day outlived the events of that day.
    jitter = jitter if event is None else np.where(event, jitter, 0.5)
    other = fitted(y + outcome_step(y) * jitter)
    snap = (fit.values - other.values).ravel()
    return replace(
        other, solution=fit.solution, covariance=other.covariance + np.outer(snap, snap), tied=True
    )


def allowing_for_few_groups(fit: Inference, design: SolverMatrix, groups: Ints) -> Inference:
    """Undo the part of the groups' scores that the fit absorbs, and count the groups behind a term.

    The factor is exact for least squares on independent rows, and the degrees of freedom are
    Satterthwaite's, as in Bell and McCaffrey (2002). A term that one group decides has no error.
    """
    count = int(groups.max()) + 1
    if count >= _MANY_GROUPS:
        return replace(fit, df=np.minimum(fit.df, count - 1))
    roots = np.ones(len(groups)) if design.weights is None else np.sqrt(design.weights)
    members = (np.flatnonzero(groups == group) for group in range(count))
    moments = np.array([design.gram(roots[rows], rows) for rows in members]) / len(groups)
    left, axes = np.linalg.eigh((moments - moments @ moments).sum(axis=0) * count / (count - 1))
    to_columns, lost = design.to_columns(), left < 1e-8
    contrasts = to_columns @ (axes / np.sqrt(np.where(lost, 1, left))) @ axes.T
    df = []
    for contrast in contrasts:
        scores = moments @ contrast
        form = np.diag(scores @ contrast) - scores @ scores.T
        df.append(max(form.trace() ** 2 / max(np.square(form).sum(), 1e-300), 1))
    widen = block_diag(*[contrasts @ np.linalg.inv(to_columns)] * len(fit.values))
    covariance = np.where(
        np.isnan(fit.covariance), np.nan, widen @ np.nan_to_num(fit.covariance) @ widen.T
    )
    alone = np.linalg.norm(to_columns @ axes[:, lost], axis=1)
    return replace(
        fit,
        covariance=covariance,
        df=np.minimum(fit.df, df),
        unsupported=fit.unsupported | (alone > 1e-6 * np.linalg.norm(to_columns, axis=1)),
    )


def rare_terms(design: SolverMatrix, quantiles: Floats) -> Bools:
    """(quantiles, coefficients): the indicators of which not one row is expected beyond the fit."""
    mean, spread = map(np.array, design.moments())
    indicator = np.isclose(np.square(spread), mean * (1 - mean), atol=0)
    rows = design.n_rows * np.append(1, np.where(indicator, np.minimum(mean, 1 - mean), 1))
    rare: Bools = np.outer(np.minimum(quantiles, 1 - quantiles), rows) < 1 - 1e-9
    return rare


def without_unsupported(fit: Inference) -> Inference:
    """With no error for the coefficients that rest on too few rows or groups for one."""
    covariance, unsupported = fit.covariance.copy(), fit.unsupported.ravel()
    covariance[unsupported] = covariance[:, unsupported] = np.nan
    return replace(fit, covariance=covariance)
