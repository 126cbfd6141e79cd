"""Additive models: a line and a broken line for each term, by ridge regression.

Each line and each curve has its own prior variance, which MacKay's updates fit to the rows.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.conformal.predictors.cuts import knots
from fedquantile.conformal.predictors.fixed_point import GRID, in_units, on_grid
from fedquantile.conformal.predictors.losses import LogScale, Loss
from fedquantile.disclosure.messages.conformal import KNOTS, Additive
from fedquantile.disclosure.messages.models import MAX_COEFFICIENT, Basis, Smooth
from fedquantile.linear import whitener

INDICATOR_SPREAD = 0.5  # whatever its share, so that rare levels shrink most
_MOST_RAMPS = 200
_KNOTS, _SCALE_KNOTS = 10, 8
_UPDATES = 6
# The first guess at the variance of all the lines together, and of all the curves.
_VARIANCES, _SCALE_VARIANCES = (1.0, 1.8), (0.05, 0.3)
_MANY_ROWS = 2048
RELEASED_FREEDOM = 0.33  # for each person


class Lending(NamedTuple):
    """For a model that leaves the site: how a term's centre and spread may, and those so far."""

    moments: Callable[[Floats], tuple[float, float]]
    centre: Floats
    spread: Floats

    def with_terms(self, X: Floats) -> "Lending":
        centre, spread = np.reshape([self.moments(term) for term in X], (-1, 2)).T
        spread = _usable_spread(X, centre, spread)
        return Lending(self.moments, np.append(self.centre, centre), np.append(self.spread, spread))


class Sample(NamedTuple):
    """The rows that a model learns from, and the limits on it.

    Each person has a weight of 1, times a secret one if the model is lent.
    """

    X: Floats  # (terms, rows), with no empty cell
    weights: Floats
    shares: Floats  # of its person, in each row
    people: Ints  # the position of one row of each who has a say in the knots and thresholds
    folds: Bools
    min_leaf: int  # the fewest people behind a knot, a threshold or a leaf
    budget: float  # the most degrees of freedom
    lending: Lending | None = None

    @property
    def moments(self) -> tuple[Floats, Floats]:
        """Each term's centre and spread."""
        return (
            (self.lending.centre, self.lending.spread)
            if self.lending
            else centre_and_spread(self.X)
        )


class SmoothFit(NamedTuple):
    model: Smooth
    held_out: Floats


def predict_smooth(model: Smooth, X: Floats) -> Floats:
    """The (outputs, rows) scores of X (terms, rows)."""
    basis, (whole, unit) = model.basis, in_units(model.coefficients.T)
    total = whole @ steps(basis, X) if X.shape[1] < _MANY_ROWS else _by_term(basis, whole, X)
    return model.intercept[:, None] + total * (unit / GRID)


def _by_term(basis: Basis, whole: Floats, X: Floats) -> Floats:
    """The same bits, sooner: a value is on one of its term's ramps, and past all those before."""
    total = whole[:, : len(X)] @ _lines(basis, X)
    rates = GRID / (basis.ramp_ends - basis.ramp_starts)
    for term in np.unique(basis.ramp_terms):
        own = np.flatnonzero(basis.ramp_terms == term)
        starts, rises = basis.ramp_starts[own], whole[:, len(X) + own]
        past = (X[term] > starts[1:, None]).view(np.uint8)
        on = past.sum(axis=0, dtype=np.min_scalar_type(len(own))).astype(np.intp)
        rising = (X[term] - starts.take(on)) * rates[own].take(on)
        total += rises.take(on, axis=1) * np.rint(rising.clip(0.0, GRID))
        total += (GRID * (rises.cumsum(axis=1) - rises)).take(on, axis=1)
    return total


def predict_additive(model: Additive, inputs: Floats) -> Floats:
    """A tabulated model at standardised (inputs, rows)."""
    total = np.full(inputs.shape[1], model.constant)
    for j in np.flatnonzero(model.effects.any(axis=1)):
        total += np.interp(inputs[j], KNOTS, model.effects[j])
    return total


def tabulated(model: Smooth, centre: Floats, spread: Floats) -> Additive:
    """The model as a table of each term's effect, from 3 spreads below its centre to 3 above."""
    basis, terms = model.basis, len(centre)
    features = steps(basis, centre[:, None] + spread[:, None] * KNOTS) / GRID
    effects = np.zeros((terms, len(KNOTS)))
    np.add.at(effects, _owners(basis), model.coefficients * features)
    middle = effects[:, len(KNOTS) // 2]
    return Additive(float(model.intercept[0] + middle.sum()), effects - middle[:, None])


def steps(basis: Basis, X: Floats) -> Floats:
    """The (lines and ramps, rows) features, in whole steps of the grid."""
    terms = len(X)
    result = np.empty((terms + len(basis.ramp_terms), X.shape[1]))
    result[:terms] = _lines(basis, X)
    if len(basis.ramp_terms):
        rising = np.take(X, basis.ramp_terms, axis=0, out=result[terms:], mode="clip")
        rising -= basis.ramp_starts[:, None]
        rising *= (GRID / (basis.ramp_ends - basis.ramp_starts))[:, None]
        np.rint(rising.clip(0.0, GRID, out=rising), out=rising)
    return result


def _lines(basis: Basis, X: Floats) -> Floats:
    return on_grid((X - basis.centre[:, None]) / basis.spread[:, None])


def centre_and_spread(X: Floats) -> tuple[Floats, Floats]:
    """Of each term's known cells."""
    known = ~np.isnan(X)
    count = np.maximum(known.sum(axis=1), 1)
    centre = np.where(known, X, 0).sum(axis=1) / count
    spread = np.sqrt(np.square(np.where(known, X - centre[:, None], 0)).sum(axis=1) / count)
    return centre, _usable_spread(X, centre, spread)


def _usable_spread(X: Floats, centre: Floats, spread: Floats) -> Floats:
    flat = spread <= np.maximum(1e-14 * np.abs(centre), 1e-140)
    spread = np.where(flat, np.maximum(np.abs(centre), 1), spread)
    return np.where(((X == 0) | (X == 1) | np.isnan(X)).all(axis=1), INDICATOR_SPREAD, spread)


def fit_smooth(sample: Sample, y: Floats, loss: Loss, offset: Floats | float = 0.0) -> SmoothFit:
    """The model of what `offset` leaves of y (outputs, rows), and its out-of-fold scores."""
    weights, of_scale = sample.weights, isinstance(loss, LogScale)
    basis = _basis(sample, _SCALE_KNOTS if of_scale else _KNOTS)
    F = steps(basis, sample.X) / GRID
    means = F @ weights / weights.sum()
    F -= means[:, None]
    # The folds' Gram matrices add up to the whole, and a matrix times itself costs half.
    scaled = (F.compress(fold, axis=1) * np.sqrt(weights[fold]) for fold in sample.folds)
    grams = np.array([one @ one.T for one in scaled])
    gram, owners = grams.sum(axis=0), _owners(basis)
    curved = (np.arange(len(F)) >= len(sample.X)).astype(np.int64)
    parts = np.unique(2 * owners + curved, return_inverse=True)[1]
    # A curve is a random walk whose whole variance does not depend on its number of ramps.
    shares = 1 / np.bincount(parts)[parts] / max(len(sample.X), 1)
    usual = np.array(_SCALE_VARIANCES if of_scale else _VARIANCES)
    variances = usual[curved] * shares
    constant = loss.constant(y, weights) - np.mean(offset + 0 * y, axis=1, keepdims=True)
    coefficients = np.zeros((len(F), len(y)))
    freedom, known = max(len(y) - 1, 1), np.zeros(len(F))
    budget = min(sample.budget, RELEASED_FREEDOM * weights.sum()) if sample.lending else np.inf
    for update in range(_UPDATES + 1):
        slope, curvature = loss.newton(y, offset + constant + coefficients.T @ F)
        noise = 1.0
        if len(y) == 1:
            noise = float(np.square(slope[0]) @ weights / weights.sum()) + 1e-12
            noise /= max(1 - known.sum() / weights.sum(), 0.3)
            noise = max(noise, 1.0) if of_scale else noise
        mass = curvature @ weights / weights.sum()
        allowed = (budget / freedom - 1) * len(y)
        values, vectors = _spectrum(gram / noise, variances, mass, allowed)
        shrink = _within(np.outer(values, mass), allowed)
        values, vectors, variances = values * shrink, vectors * np.sqrt(shrink), variances * shrink
        # Classes take damped steps, since one curvature stands for all of a class's rows.
        bound = mass if len(y) == 1 else np.minimum(0.5, 3 * mass + 0.02)
        for _ in range(1 if len(y) == 1 else 4):
            constant = constant + (slope @ weights / weights.sum() / bound)[:, None]
            projected = F @ (slope * weights).T / noise - coefficients / variances[:, None]
            coefficients += vectors @ (vectors.T @ projected / (1 + np.outer(values, bound)))
            slope = loss.newton(y, offset + constant + coefficients.T @ F)[0]
        left = (np.square(vectors) @ (1 / (1 + np.outer(values, mass)))) / variances[:, None]
        known = (1 - left).sum(axis=1)
        if update < _UPDATES:
            squares = np.square(coefficients).sum(axis=1) / shares
            family = _averaged(squares, known, curved, usual[curved])
            variances = np.maximum(_averaged(squares, known, parts, family) * shares, 1e-12)
    scores = constant + coefficients.T @ F
    held_out = np.empty_like(scores)
    for fold, own in zip(sample.folds, grams, strict=True):
        # One Newton step away from the fold's rows.
        part, kept = F.compress(fold, axis=1), weights[~fold].sum()
        values, vectors = _spectrum((gram - own) / noise, variances, mass)
        pull = slope[:, fold] * weights[fold]
        step = vectors @ (vectors.T @ (part @ pull.T) / noise / (1 + np.outer(values, mass)))
        level = pull.sum(axis=1) / (kept * mass + 0.5)
        held_out[:, fold] = scores[:, fold] - step.T @ part - level[:, None]
    intercept = constant[:, 0] - means @ coefficients
    bounded = (np.clip(one, -MAX_COEFFICIENT, MAX_COEFFICIENT) for one in (intercept, coefficients))
    spent = max(freedom * (1 + float(known.sum()) / len(y)), 0.0)
    return SmoothFit(Smooth(basis, next(bounded), next(bounded), spent), held_out)


def _basis(sample: Sample, most: int) -> Basis:
    X, (centre, spread) = sample.X[:, sample.people], sample.moments
    numeric = np.flatnonzero(~((X == 0) | (X == 1)).all(axis=1))
    most = min(most, 1 + _MOST_RAMPS // max(len(numeric), 1))
    found = {
        j: k
        for j in numeric
        if most > 2 and len(k := knots(X[j], most, sample.min_leaf, (centre[j], spread[j]))) > 2
    }
    nothing, none = np.zeros(0), np.zeros(0, np.int64)
    return Basis(
        centre,
        spread,
        ramp_terms=np.concatenate([none, *(np.full(len(k) - 1, j) for j, k in found.items())]),
        ramp_starts=np.concatenate([nothing, *(k[:-1] for k in found.values())]),
        ramp_ends=np.concatenate([nothing, *(k[1:] for k in found.values())]),
        frequencies=none.reshape(0, len(X)),
        phases=nothing,
    )


def _owners(basis: Basis) -> Ints:
    """The term of each line and ramp."""
    return np.concatenate([np.arange(len(basis.centre)), basis.ramp_terms])


def _spectrum(
    gram: Floats, variances: Floats, curvatures: Floats, budget: float = np.inf
) -> tuple[Floats, Floats]:
    """λ and V such that the posterior's covariance, at curvature c, is V diag(1 / (1 + cλ)) Vᵀ."""
    root = np.sqrt(variances)
    scaled = gram * np.outer(root, root)
    if len(curvatures) == 1:
        # One curvature needs only Cholesky's factor, unless the fit must shrink to its budget.
        with suppress(np.linalg.LinAlgError):
            half = whitener(curvatures[0] * scaled + np.eye(len(root)))
            if len(root) - np.square(half).sum() <= budget:
                return np.zeros(len(root)), root[:, None] * half.T
    values, vectors = np.linalg.eigh(scaled)
    return np.maximum(values, 0), root[:, None] * vectors


def _within(values: Floats, budget: float) -> float:
    """The factor on the prior's variances that keeps the degrees of freedom within the budget."""
    factor = 1.0
    while factor > 1e-30 and (1 - 1 / (1 + factor * values)).sum() > max(budget, 1e-6):
        factor *= 0.8
    return factor


def _averaged(squares: Floats, known: Floats, parts: Ints, usual: Floats) -> Floats:
    """Each part's variance from its coefficients, with `usual` counting as one more of them."""
    total, count = (np.bincount(parts, values)[parts] for values in (squares, known))
    return (total + usual) / (np.maximum(count, 0) + 1)
