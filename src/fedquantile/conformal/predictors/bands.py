"""Mending a large site's own model along the columns where a band of its rows is clearly off."""

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.conformal.predictors.cuts import knots
from fedquantile.conformal.predictors.fixed_point import GRID
from fedquantile.conformal.predictors.losses import LogScale, Loss
from fedquantile.conformal.predictors.smooth import Sample, centre_and_spread, fit_smooth, steps
from fedquantile.disclosure.messages.models import Basis, Smooth

FEWEST_TO_MEND = 400
_CLEAR = 3.0  # standard errors of a band's mean
_AT_ENDS = 1.5  # those bands are few and the likeliest to be off, so less evidence will do
_MOST_COLUMNS = 4
_FEWEST_AT_KNOT = 6
_LARGEST = 1e3  # of a ramp's rise


def mend(sample: Sample, y: Floats, loss: Loss, offset: Floats) -> tuple[Smooth | None, Floats]:
    """A correction on many knots, if one is needed, and its values out of fold.

    `y` are the held-out errors; or, for a model of their scale, their sizes, with the logarithms
    that it expects as the `offset`.
    """
    n, of_scale = len(y), isinstance(loss, LogScale)
    if len(sample.people) < FEWEST_TO_MEND:
        return None, np.zeros(n)
    misfit = loss.newton(y[None], offset[None])[0][0] * np.sqrt(sample.weights)
    misfit = (misfit - misfit.mean()) / (misfit.std() + 1e-300)
    worst = np.array([_worst_band(values, misfit) for values in sample.X])
    chosen = [j for j in np.argsort(-worst)[:_MOST_COLUMNS] if worst[j] > _CLEAR]
    found = {
        j: at for j in sorted(chosen) if len(at := _fine_knots(sample.X[j, sample.people])) > 1
    }
    if not found:
        return None, np.zeros(n)
    lines = len(sample.X)
    basis = Basis(
        *centre_and_spread(sample.X),
        ramp_terms=np.concatenate([np.full(len(at) - 1, j) for j, at in found.items()]),
        ramp_starts=np.concatenate([at[:-1] for at in found.values()]),
        ramp_ends=np.concatenate([at[1:] for at in found.values()]),
        frequencies=np.zeros((0, lines), np.int64),
        phases=np.zeros(0),
    )
    ramps = steps(basis, sample.X)[lines:] / GRID
    # Each ramp enters as a line with a variance of its own, and gets no knots itself.
    fine = sample._replace(X=ramps, weights=sample.weights / sample.weights.mean(), min_leaf=n)
    unit = 1.0 if of_scale else 5 * float(np.abs(y).mean()) + 1e-300
    fit, held_out = fit_smooth(fine, y[None] / unit, loss, offset[None])
    slopes = (unit * fit.coefficients / fit.basis.spread[:, None]).clip(-_LARGEST, _LARGEST)
    intercept = unit * fit.intercept - fit.basis.centre @ slopes
    coefficients = np.vstack([np.zeros((lines, 1)), slopes])
    return Smooth(basis, intercept, coefficients, fit.degrees_of_freedom), unit * held_out[0]


def _worst_band(values: Floats, misfit: Floats) -> float:
    """The largest standardised mean in bands of 1, 2 and 5% of the rows, with ties together."""
    below, worst = np.searchsorted(np.sort(values), values), 0.0
    for bands in (100, 50, 20):
        band = below * bands // len(values)
        sizes = np.abs(np.bincount(band, misfit)) / np.sqrt(np.bincount(band).clip(15))
        sizes[[0, -1]] *= _AT_ENDS
        worst = max(worst, float(sizes.max()))
    return worst


def _fine_knots(values: Floats) -> Floats:
    """Closest at the two ends, where a curve is often steep and the rows are sparse."""
    ordered, end = np.sort(values), len(values) // 25
    cuts = np.searchsorted(ordered, ordered[[end, 3 * end, -3 * end, -end]])
    parts = zip(np.split(ordered, cuts), (6, 4, 20, 4, 6), strict=True)
    found = [
        knots(part, most, _FEWEST_AT_KNOT) for part, most in parts if len(part) >= _FEWEST_AT_KNOT
    ]
    at = np.unique(np.concatenate(found))
    if len(at) > 2:  # a knot is a mean, so the outermost slopes must go on beyond theirs
        at[[0, -1]] += at[[0, -1]] - at[[1, -2]]
    return at
