"""Building and evaluating the features of linear and smooth models."""

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.predictor.cuts import knots
from fedquantile.predictor.fixed_point import GRID, on_grid, product
from fedquantile.release.messages.models import MAX_FREQUENCY, Basis, Smooth

_FREQUENCY_UNIT = 256
_MOST_RAMPS = 400


def predict_smooth(model: Smooth, X: Floats) -> Floats:
    """The (outputs, rows) scores of X (terms, rows)."""
    return model.intercept[:, None] + product(model.coefficients.T, steps(model.basis, X))


def steps(basis: Basis, X: Floats) -> Floats:
    """The (features, rows) features, in whole steps of the grid."""
    terms, ramps = len(X), len(basis.ramp_terms)
    result = np.empty((basis.size, X.shape[1]))
    result[:terms] = on_grid((X - basis.centre[:, None]) / basis.spread[:, None])
    if ramps:
        rising = result[terms : terms + ramps]
        np.take(X, basis.ramp_terms, axis=0, out=rising, mode="clip")
        rising -= basis.ramp_starts[:, None]
        rising *= (GRID / (basis.ramp_ends - basis.ramp_starts))[:, None]
        np.rint(np.clip(rising, 0, GRID, out=rising), out=rising)
    if len(basis.phases):
        # Whole numbers below 2^53 throughout, so this product is exact too.
        turns = basis.frequencies.astype(float) @ _positions(basis, result)
        angles = turns.astype(np.float32)
        angles *= np.float32(1 / GRID / _FREQUENCY_UNIT)
        angles += basis.phases.astype(np.float32)[:, None]
        np.cos(angles, out=angles)
        angles *= np.float32(GRID)
        result[terms + ramps :] = np.rint(angles, out=angles)
    return result


def lines(X: Floats) -> Basis:
    """The basis of a linear model. Indicators are not scaled up, so rare levels shrink most."""
    offsets = X - X[:, :1]
    spread = np.where(is_indicator(X), 0.5, offsets.std(axis=1))
    nothing, none = np.zeros(0), np.zeros(0, np.int64)
    return Basis(
        centre=X[:, 0] + offsets.mean(axis=1),
        spread=np.where(spread > 1e-140, spread, 1.0),
        ramp_terms=none,
        ramp_starts=nothing,
        ramp_ends=nothing,
        frequencies=none.reshape(0, len(X)),
        phases=nothing,
    )


def with_ramps(basis: Basis, X: Floats, most: int, min_rows: int) -> Basis:
    """Add ramps between at most `most` knots of each term that is not an indicator."""
    numeric = np.flatnonzero(~is_indicator(X))
    most = min(most, 1 + _MOST_RAMPS // max(len(numeric), 1))
    found = {j: k for j in numeric if most > 2 and len(k := knots(X[j], most, min_rows)) > 2}
    if not found:
        return basis
    return replace(
        basis,
        ramp_terms=np.concatenate([np.full(len(k) - 1, j) for j, k in found.items()]),
        ramp_starts=np.concatenate([k[:-1] for k in found.values()]),
        ramp_ends=np.concatenate([k[1:] for k in found.values()]),
    )


def with_cosines(basis: Basis, X: Floats, rates: Floats, rng: np.random.Generator) -> Basis:
    """Add random Fourier features of a Gaussian kernel; no row serves as a centre.

    `rates` (cosines, terms) are the frequencies' spreads, in radians per spread of the position.
    """
    spread = np.maximum(_positions(basis, steps(basis, X)).std(axis=1) / GRID, 0.5)
    frequencies = rng.standard_normal(rates.shape) * rates / spread * _FREQUENCY_UNIT
    return replace(
        basis,
        frequencies=np.rint(np.clip(frequencies, -MAX_FREQUENCY, MAX_FREQUENCY)).astype(np.int64),
        phases=np.round(rng.uniform(0, 2 * np.pi, len(rates)), 2),
    )


def feature_terms(basis: Basis) -> Ints:
    """The term of each line and ramp."""
    return np.concatenate([np.arange(len(basis.centre)), basis.ramp_terms])


def is_indicator(X: Floats) -> Bools:
    """Which terms take only the values 0 and 1."""
    indicator: Bools = ((X == 0) | (X == 1)).all(axis=1)
    return indicator


def _positions(basis: Basis, features: Floats) -> Floats:
    terms, ramps = len(basis.centre), len(basis.ramp_terms)
    positions = features[:terms].copy()
    ramped = np.unique(basis.ramp_terms)
    belongs = (ramped[:, None] == basis.ramp_terms).astype(float)
    positions[ramped] = belongs @ features[terms : terms + ramps]
    return positions
