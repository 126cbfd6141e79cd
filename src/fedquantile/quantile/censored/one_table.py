"""A censored fit on one table, with its covariance."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from scipy.linalg import block_diag

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.errors import NotIdentifiedError, quoted
from fedquantile.quantile.censored.errors import path_errors
from fedquantile.quantile.censored.path import CensoredRows, fit_path, free_directions
from fedquantile.quantile.inference import Inference
from fedquantile.quantile.solver.certificate import Certificate
from fedquantile.quantile.solver.exact import Solution
from fedquantile.quantile.solver.matrix import SolverMatrix

METHOD = "Portnoy's censored fit, by the delta method along its path"
_FEWEST_EVENTS = 5  # beyond a fit, behind each coefficient


def censored_fit(
    design: SolverMatrix,
    y: Floats,
    event: Bools,
    quantiles: Sequence[float],
    groups: Ints | None,
    terms: Sequence[str],
) -> Inference:
    """Portnoy's estimate at each quantile, or a refusal of those that are not reached."""
    weights = np.ones(len(y)) if design.weights is None else design.weights
    times = CensoredRows(design.rows(slice(None)).T, y, event, weights)
    to_columns = design.to_columns()
    if not event.any():
        raise NotIdentifiedError("No row has the event, so no quantile of the time is known.")
    if not np.ptp(y):
        raise NotIdentifiedError("Every time is the same. Check the outcome's column.")
    path = fit_path(times, quantiles)
    if beyond := [f"{tau:g}" for tau in quantiles if tau > path.reach]:
        text = f"The follow-up does not reach quantile {', '.join(beyond)}"
        text += f": {1 - event.mean():.0%} of the times are censored. "
        if path.reach:
            text += f"The highest that can be had is {path.reach:g}."
        else:
            text += "There are too few events for any quantile."
        if path.cut_short:
            few = _thin(times.white[event & (path.grid[-1].above > 0)], to_columns)[1:]
            if few.any() and not few.all():
                text += f" The events run out first for {quoted(compress(terms, few))}."
        raise NotIdentifiedError(text)
    units = block_diag(*[to_columns] * len(quantiles))
    white_covariance, sparsities = path_errors(times, path, groups)
    covariance = units @ white_covariance @ units.T
    values = np.array([fit.plane for fit in path.fits]) @ to_columns.T
    unknown = np.array([_moved(to_columns, fit.unknown) for fit in path.fits])
    # Where the path stays on tied times, they have no density.
    flat = sparsities[:, None] < 1e-6 * np.ptp(y)
    undefined = (unknown | flat).ravel()
    values[unknown] = covariance[undefined] = covariance[:, undefined] = np.nan
    proofs = tuple(Certificate(fit.gap, 0.0) for fit in path.fits)
    beyond_fits = (times.white[event & (fit.above > 0)] for fit in path.fits)
    return Inference(
        solution=Solution(values[:, 0], values[:, 1:], np.full(len(values), np.nan), proofs),
        covariance=covariance,
        on_plane=np.array([np.count_nonzero(fit.above == 0.5) for fit in path.fits]),
        unsupported=np.array([_thin(white, to_columns) for white in beyond_fits]) & ~unknown,
    )


def _moved(to_columns: Floats, directions: Floats) -> Bools:
    """Which coefficients change along these directions."""
    change = np.linalg.norm(to_columns @ directions, axis=1)
    moved: Bools = change > 1e-6 * np.linalg.norm(to_columns, axis=1)
    return moved


def _thin(white: Floats, to_columns: Floats) -> Bools:
    """Which coefficients of a least-squares fit to these rows would rest on few, or none."""
    influence = np.square(to_columns @ np.linalg.pinv(white, 1e-6))
    few: Bools = np.square(influence.sum(axis=1)) < _FEWEST_EVENTS * np.square(influence).sum(
        axis=1
    )
    return few | _moved(to_columns, free_directions(white))
